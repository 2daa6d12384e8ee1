"""Runs a scheduled program with calls of our own between its steps."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from stridewise_ir import Call, Handle, Launch, Step

from . import _torch
from .observing import Boxed, Stages


class Probes:
    """The same kernels, calls and memory as the graph has without probes, but no chains and no CUDA graphs."""

    def __init__(self, stages: Stages) -> None:
        self._stages = stages
        self._functions: dict[Any, Any] = {}

    def call(self, function: Callable[..., Any], *values: Any) -> Call:
        """A step that passes these values of the program to `function`."""
        handle = Handle(f"stridewise_probe_{len(self._functions)}")
        self._functions[handle] = function
        return Call(handle, values, effect=True)

    def load(self, steps: Sequence[Step]) -> Boxed:
        """The program with `steps` in place of its own."""
        scheduled = self._stages.scheduled
        constants = {**scheduled.constants, **self._functions}
        return self._stages.load(replace(scheduled, steps=tuple(steps), constants=constants))


def with_copies(args: Sequence[Any], positions: Sequence[int]) -> list[Any]:
    """`args`, with a copy of each tensor that shares memory with one at `positions`."""
    storages = {_torch.storage_key(x): x.untyped_storage().clone() for at in positions if has_storage(x := args[at])}

    def copy(at: int, x: Any) -> Any:
        if has_storage(x) and (storage := storages.get(_torch.storage_key(x))) is not None:
            return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())
        return x.clone() if at in positions and isinstance(x, torch.Tensor) else x

    return [copy(at, x) for at, x in enumerate(args)]


def has_storage(x: Any) -> bool:
    """Whether this is a plain tensor: a view of one block of memory."""
    plain = type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout is torch.strided
    return plain and not (x.is_nested or x.is_quantized or x.is_meta)


def name_of(step: Launch | Call) -> str:
    if isinstance(step, Launch):
        return step.kernel.name
    if isinstance(step.function, str):
        return step.function.removeprefix("torch.ops.").removesuffix(".default")
    return step.origins[0].operator if step.origins else step.function.name
