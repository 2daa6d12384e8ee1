"""The types that hand-written routines are annotated with. mypy checks them, and the compiler compiles by them.

A parameter, a result or a field is an `int`, a `bool`, a `float`, a pointer, a record, or a `Callable` of those.
Each takes one 64-bit word. `X | None` may be null.
"""

from __future__ import annotations

from typing import Any, TypeAlias

from stridewise_codegen_numba.vectors.values import Address, float32, int64, uint8

Int: TypeAlias = Any
"""In a primitive's signature: an `int` to the routine that calls it, and a `Value` inside it."""
UNSET: Any = 0
"""The default of a field that is filled in later. A field that is not given is always zero."""


class Floats(Address):
    """Points to float32."""


class Bytes(Address):
    """Points to data of any dtype, so that its strides count bytes."""


class Words(Address):
    """Points to int64."""


POINTERS = {Floats: float32, Bytes: uint8, Words: int64}


class Record:
    """The base of dataclasses that native code passes by address. Calling one makes it in the caller's frame."""


class Setting:
    """A global whose value is given, under the same name, by the source that is being compiled."""


def setting() -> Any:
    return Setting()
