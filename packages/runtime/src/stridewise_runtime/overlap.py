"""Refuses a call in which an input that is written shares memory with another input."""

from __future__ import annotations

from collections.abc import Collection, Container, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from stridewise_ir import Buffer, Handle, Program

from ._torch import data_ptr
from .tensors import span_bytes

_MOST_REMEMBERED = 16
_EXACT_EFFORT = 1 << 20


class OverlapError(RuntimeError):
    """The program takes its written inputs to be apart from all others. Nothing has run."""


class OverlapCheck:
    """Compares address ranges, and elements only where two ranges meet."""

    def __init__(self, lengths: dict[int, int | None], written: Collection[int]) -> None:
        """`lengths` has the bytes that each input spans, by position, or None if that must be measured."""
        self._written = frozenset(written)
        self._fixed = [at for at, length in lengths.items() if length is not None]
        self._fixed_lengths = [length for length in lengths.values() if length is not None]
        self._measured = [at for at, length in lengths.items() if length is None]
        self._apart: set[tuple[Any, ...]] = set()

    @staticmethod
    def of(program: Program, written_later: Collection[int], donated: Collection[int]) -> OverlapCheck | None:
        """The check for a program, if it needs one."""
        lengths = {
            at: x.nbytes if isinstance(x, Buffer) and isinstance(x.nbytes, int) else None
            for at, x in enumerate(program.inputs)
            if (isinstance(x, Buffer | Handle) or at in written_later) and at not in donated and not _lacks_memory(x)
        }
        written = lengths.keys() & {*program.written_inputs, *written_later}
        return OverlapCheck(lengths, written) if written and len(lengths) > 1 else None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_apart": set()}

    def __call__(self, args: Sequence[Any]) -> None:
        starts = tuple(map(data_ptr, map(args.__getitem__, self._fixed)))
        measured = tuple((*_span(args[at]), at) for at in self._measured) if self._measured else ()
        if (starts, measured) in self._apart:
            return
        meeting = _meeting([*zip(starts, self._fixed_lengths, self._fixed), *measured], self._written)
        for first, second in meeting:
            if share_memory(args[first], args[second]):
                raise OverlapError(
                    f"inputs {first} and {second} of a compiled graph (shapes {list(args[first].shape)} and "
                    f"{list(args[second].shape)}) overlap in memory, and one of them is written"
                )
        if not (meeting and measured):  # else the answer depends on strides, which may change
            if len(self._apart) >= _MOST_REMEMBERED:
                self._apart.clear()
            self._apart.add((starts, measured))


def _lacks_memory(declared: object) -> bool:
    """An empty tensor does. So does the token that orders effects, which is traced as one and may arrive as None."""
    return isinstance(declared, Buffer) and 0 in declared.shape


def _meeting(spans: list[tuple[int, int, int]], written: Container[int]) -> list[tuple[int, int]]:
    """The pairs whose ranges intersect, and of which one is written. A span is a start, a length and a position."""
    pairs = []
    reach = 0
    open_spans: list[tuple[int, int]] = []
    for start, length, at in sorted(spans):
        if start and length:
            open_spans = [span for span in open_spans if span[0] > start] if start < reach else []
            others = (other for _, other in open_spans if at in written or other in written)
            pairs += [(min(at, other), max(at, other)) for other in others]
            open_spans.append((start + length, at))
            reach = max(reach, start + length)
    return pairs


def overlapping_tensors(tensors: Sequence[Any]) -> set[int]:
    """The positions of those that have an element in common with another."""
    meeting = _meeting([(*_span(x), at) for at, x in enumerate(tensors)], range(len(tensors)))
    return {at for pair in meeting if share_memory(tensors[pair[0]], tensors[pair[1]]) for at in pair}


def _span(value: Any) -> tuple[int, int]:
    if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested:
        return value.data_ptr(), span_bytes(value)
    return 0, 0


def share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether some byte is in an element of both. NumPy solves this from addresses, and reads no memory."""

    def addresses(tensor: torch.Tensor) -> Any:
        interface = {
            "data": (tensor.data_ptr(), True),
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
            "typestr": f"|V{tensor.itemsize}",
            "version": 3,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    if first.device != second.device:
        return False
    return np.may_share_memory(addresses(first), addresses(second), max_work=_EXACT_EFFORT)  # type: ignore[arg-type]
