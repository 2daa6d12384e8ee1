"""Keeps the results of a program's setup for as long as the inputs that it read are unchanged."""

import weakref
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from ._torch import data_ptr, version_of

_MOST_INSTANCES = 256
"""One graph may serve each layer of a model in turn."""


class _Prepared(NamedTuple):
    versions: list[int]
    results: list[Any]
    watchers: list[Any]


class Frozen:
    """A boxed function that calls `run` with the results of `setup` after its own arguments.

    Results are kept under the addresses of the inputs, and dropped when one of their storages dies: so an address
    that is used again cannot be mistaken, and a deleted module leaves nothing behind.
    """

    def __init__(self, setup: Callable[..., Any], run: Callable[..., Any], positions: Sequence[int]) -> None:
        self._setup, self._run, self._positions = setup, run, positions
        self._tensors: list[int] | None = None
        self._numbers: list[int] = []
        self._version: Callable[[torch.Tensor], int] = attrgetter("_version")
        self._prepared: dict[tuple[Any, ...], _Prepared] = {}

    def __call__(self, args: list[Any]) -> Any:
        if self._tensors is None:
            self._numbers = [at for at in self._positions if not isinstance(args[at], torch.Tensor)]
            self._tensors = [at for at in self._positions if at not in self._numbers]
        tensors = list(map(args.__getitem__, self._tensors))
        key = (*map(data_ptr, tensors), *map(args.__getitem__, self._numbers))
        try:
            versions = list(map(self._version, tensors))
        except RuntimeError:  # an inference tensor, which only the slower way can ask
            self._version = version_of
            versions = list(map(version_of, tensors))
        prepared = self._prepared.get(key)
        if prepared is None or prepared.versions != versions:
            del prepared
            prepared = self._prepare(key, versions, tensors, args)
        args += prepared.results
        return self._run(args)

    def _prepare(
        self, key: tuple[Any, ...], versions: list[int], tensors: list[torch.Tensor], args: list[Any]
    ) -> _Prepared:
        kept = self._prepared
        kept.pop(key, None)
        for oldest in list(kept)[: max(len(kept) + 1 - _MOST_INSTANCES, 0)]:
            kept.pop(oldest, None)
        watchers = [weakref.ref(tensor.untyped_storage(), lambda _: kept.pop(key, None)) for tensor in tensors]
        prepared = kept[key] = _Prepared(versions, self._setup(list(args)), watchers)
        return prepared
