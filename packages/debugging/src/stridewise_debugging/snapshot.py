"""Remembers the user's tensors and random state, and puts them back."""

import random
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn.parameter import is_lazy

from . import _torch
from .probes import has_storage
from .reaching import reachable, slots, tensors_in, trainers


class Snapshot:
    def __init__(self, undo: ExitStack, with_trainers: bool) -> None:
        self._undo = undo
        self._seen: dict[int, Any] = {}
        self._storages: set[int] = set()
        self._edges: list[GradientEdge] = []
        self._lazy: list[Tensor] = []
        self._trainers = trainers() if with_trainers else []

    def edges(self) -> list[GradientEdge]:
        """Where the gradients of the user's tensors went, before any write gave them another history."""
        return self._edges + [get_gradient_edge(x) for x in self._lazy if x.requires_grad and not is_lazy(x)]

    def keep(self, *roots: Any) -> None:
        """Remember what can be reached from `roots`, unless it is remembered already."""
        is_first = not self._seen  # later roots may be results of the function's own graphs
        for value in reachable(roots, self._seen):
            if is_lazy(value):
                self._lazy.append(value)
                self._undo.callback(_restore_lazy_tensor, value, type(value), value.data)
            elif isinstance(value, torch.nn.Module):
                self._keep_module(value)
            elif isinstance(value, Tensor):
                self._keep_tensor(value)
                if value.requires_grad and not value.is_inference() and (is_first or value.is_leaf):
                    with torch.inference_mode(False):
                        self._edges.append(get_gradient_edge(value))
            elif isinstance(value, torch.Generator):
                self._undo.callback(value.set_state, value.get_state())
            elif isinstance(value, np.random.Generator):
                self._undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
            elif type(value) is random.Random:
                self._undo.callback(value.setstate, value.getstate())
            elif isinstance(value, dict | list | deque):
                self._undo.callback(_restore_container, value, _contents(value))
            for name, held in slots(value).items():
                if isinstance(held, Tensor):
                    self._undo.callback(object.__setattr__, value, name, held)
        for trainer, parameters in self._trainers:
            if id(trainer) not in self._seen and any(id(x) in self._seen for x in parameters):
                self.keep(trainer)

    def keep_gradient(self, tensor: Tensor) -> None:
        self._undo.callback(setattr, tensor, "grad", tensor.grad)

    def _keep_module(self, module: torch.nn.Module) -> None:
        """Whole, since its mode and its records belong with its tensors. A lazy one even changes its class."""
        self._undo.callback(object.__setattr__, module, "__class__", type(module))
        for held in vars(module), *vars(module).values():
            if isinstance(held, dict | list | set | deque):
                self._undo.callback(_refill, held, _contents(held))

    def _keep_tensor(self, tensor: Tensor) -> None:
        if not tensor.is_inference():
            self._undo.enter_context(_torch.unchanged_version(tensor))
        if tensor._base is None:  # a view takes its history from its base
            with torch.inference_mode(False), torch.enable_grad():
                self._undo.callback(
                    _restore_history, tensor, tensor.grad_fn, None if tensor.is_leaf else tensor.clone()
                )
        if tensor.is_leaf or tensor.retains_grad:
            self.keep_gradient(tensor)
        if not has_storage(tensor):
            self._undo.callback(_restore_values, tensor, tensor.detach().clone())
            return
        self._undo.callback(_restore_layout, tensor, tensor.data)
        if (key := _torch.storage_key(tensor)) not in self._storages:
            self._storages.add(key)
            self._undo.callback(_restore_memory, tensor.untyped_storage(), tensor.untyped_storage().clone())


@contextmanager
def restoring(with_trainers: bool = False) -> Iterator[Snapshot]:
    """`with_trainers` also keeps the optimizers and schedules of the parameters that are kept."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with ExitStack() as undo, torch.random.fork_rng(gpus):
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        yield Snapshot(undo, with_trainers)


def _contents(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def _restore_container(container: Any, contents: Any) -> None:
    """Undo `self.total = self.total + x`, and the growth of a cache. What holds no tensor is left as it is."""
    if _has_changed(container, contents) and tensors_in(_contents(container), contents):
        _refill(container, contents)


def _has_changed(container: Any, contents: Any) -> bool:
    now, before = (list(map(id, x.values() if isinstance(x, dict) else x)) for x in (container, contents))
    return now != before


def _refill(container: Any, contents: Any) -> None:
    if _has_changed(container, contents):
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(contents)


def _restore_history(tensor: Tensor, grad_fn: Any, copy: Tensor | None) -> None:
    """Autograd records a write in place. Gradients go round that record, by way of a copy from before it."""
    if tensor.grad_fn is not grad_fn:
        tensor.detach_()
        if copy is not None:
            with torch.enable_grad():
                tensor.copy_(copy)


def _restore_lazy_tensor(tensor: Tensor, kind: type[Tensor], empty: Tensor) -> None:
    tensor.grad = None
    # Autograd remembers the shape of a leaf's gradient for as long as a graph lives, unless the leaf's dtype changes.
    tensor.data = empty.float() if empty.dtype == torch.float64 else empty.double()
    tensor.data, tensor.__class__ = empty, kind


def _restore_layout(tensor: Tensor, original: Tensor) -> None:
    if not tensor.is_set_to(original):
        tensor.data = original


def _restore_values(tensor: Tensor, saved: Tensor) -> None:
    if not tensor.is_meta:
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(saved)


def _restore_memory(storage: torch.UntypedStorage, saved: torch.UntypedStorage) -> None:
    now, before = (torch.empty(0, dtype=torch.uint8, device=x.device).set_(x) for x in (storage, saved))
    if not torch.equal(now[: len(before)], before):  # a write would dirty memory that is mapped from a file
        now[: len(before)] = before
