"""Functions for `aot_compile`, which torch saves with their guards and loads without tracing."""

from __future__ import annotations

import pickle
from typing import Any, NoReturn

import torch

from ._torch import saving
from .caches import source_digest
from .compiled import StaleEntry
from .guarding import Function


class _NoDetours:
    def __getattr__(self, _: str) -> NoReturn:
        raise RuntimeError(
            "a function that stridewise compiled ahead of time cannot take inputs that overlap, lack memory, carry "
            "forward-mode tangents or have another grad_dtype, nor do without cuDNN's TF32 if it was compiled with it. "
            "Use torch.compile for this call."
        )


class Saveable(saving.SerializableCallable):
    """What `compile_guarded` returns. It is saved with its checks, but without the graph that its detours need."""

    def __init__(self, guarded: Function) -> None:
        if not hasattr(guarded, "checks") or getattr(guarded, "serialize", None) is None:
            raise RuntimeError("stridewise runs this graph in pieces or uncompiled, so it cannot be saved")
        self._guarded: Any = guarded

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._guarded(*args, **kwargs)

    @classmethod
    def serialize_compile_artifacts(cls, fn: Saveable) -> bytes:
        return pickle.dumps((_versions(), pickle.dumps(fn._guarded.checks), saving.serialise(fn._guarded)))

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> Saveable:
        versions, checks, compiled = pickle.loads(data)
        if versions != _versions():
            raise RuntimeError("the function was saved by another version of stridewise or of torch. Compile it again.")
        try:
            return cls(pickle.loads(checks).around(saving.deserialise(compiled), _NoDetours()))
        except StaleEntry:
            raise RuntimeError("the function was compiled for another machine or other libraries") from None


def _versions() -> tuple[str, str]:
    return source_digest(), str(torch.__version__)
