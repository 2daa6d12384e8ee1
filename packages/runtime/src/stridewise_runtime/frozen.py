"""Keeps the results of a program's setup for as long as the inputs that it read are unchanged."""

import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from ._torch import data_ptr, has_storage, quick_version_of, untraced, version_of

_MOST_INSTANCES = 256
"""One graph may serve each layer of a model in turn."""


class _Prepared(NamedTuple):
    versions: list[int]
    results: list[Any]
    watchers: list[Any]
    """Weak references to the storages of the inputs."""


class Frozen:
    """A boxed function that calls `run` with the results of `setup` after its own arguments.

    Results are kept under the addresses of the inputs, and dropped when one of their storages dies: so an address
    that is used again cannot be mistaken, and a deleted module leaves nothing behind.
    """

    def __init__(self, setup: Callable[..., Any], run: Callable[..., Any], positions: Sequence[int]) -> None:
        self._setup, self._run, self._positions = setup, run, positions
        self._tensors: list[int] | None = None
        self._numbers: list[int] = []
        self._version: Callable[[torch.Tensor], int] = quick_version_of
        self._prepared: dict[tuple[Any, ...], _Prepared] = {}
        _watch_optimizers()
        _instances.append(weakref.ref(self, _instances.remove))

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

    def forget(self, is_changed: Callable[[Any], bool]) -> None:
        """Drop the results that were computed from a storage which `is_changed`."""
        for key, prepared in self._prepared.copy().items():
            if any(is_changed(watcher()) for watcher in prepared.watchers):
                self._prepared.pop(key, None)


_instances: list[weakref.ref[Frozen]] = []


@cache
def _watch_optimizers() -> None:
    """Fused optimizers, and those that write through `.data`, leave the versions of parameters as they were."""
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: Optimizer, *_: object) -> None:
    # A traced step counts its writes, unless it is fused. Only then is this worth a graph break.
    if not torch.compiler.is_compiling() or any(group.get("fused") for group in optimizer.param_groups):
        _forget_parameters(optimizer)


@untraced
def _forget_parameters(optimizer: Optimizer) -> None:
    if not _instances:
        return
    parameters = [x for group in optimizer.param_groups for x in group["params"]]
    # The memory of a subclass is out of sight, so any storage may be part of it.
    are_plain = all(type(x) in (torch.Tensor, torch.nn.Parameter) and has_storage(x) for x in parameters)
    storages = {x.untyped_storage() for x in parameters} if are_plain else None
    for instance in list(_instances):
        if (frozen := instance()) is not None:
            frozen.forget(lambda storage: storages is None or storage in storages)
