"""A model on an NVIDIA GPU. Torch gives it memory and the library's operators, and nothing is traced or compiled."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from . import cuda
from .archive import Archive
from .device import Function, InputError, Launch
from .tensors import Tensor, span

_NEVER = 2**31 - 1
"""The first program of the unused runs in a batched kernel's table."""


class GpuTensor(Tensor):
    """Its owner is a tensor of torch's in the same storage."""

    @staticmethod
    def of(tensor: torch.Tensor) -> GpuTensor:
        return GpuTensor(tensor, tensor.data_ptr(), _dtype_of(tensor), tuple(tensor.shape), tensor.stride())

    def array(self) -> Any:
        view = self.owner.new_empty(0, dtype=getattr(torch, self.dtype))
        if 0 in self.shape:
            return view.as_strided(self.shape, self.strides)
        storage = self.owner.untyped_storage()
        return view.set_(storage, (self.address - storage.data_ptr()) // view.itemsize, self.shape, self.strides)

    def copy(self, strides: tuple[int, ...]) -> GpuTensor:
        source, distinct = self.array(), tuple(slice(None if stride else 1) for stride in strides)
        made = source.new_empty_strided(self.shape, strides)
        made[distinct].copy_(source[distinct])
        return GpuTensor.of(made)


def current_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def features() -> list[str]:
    has_gpu = torch.cuda.is_available() and not torch.version.hip
    return ["sm_{}{}".format(*torch.cuda.get_device_capability())] if has_gpu else []


class Gpu:
    """The device that is current when the model is loaded. A call queues its work on the current stream."""

    def __init__(self, archive: Archive, image: memoryview, layout: Mapping[str, Any]) -> None:
        self._archive, self._layout, self._device = archive, layout, current_device()
        self._storages: set[int] = set()
        with self.entered():
            self._variants = [
                [[cuda.load(bytes(image[slice(*x["cubin"])]), x, self._device.index) for x in y["variants"]] for y in z]
                for z in layout["kernels"]
            ]
        empty = functools.partial(_empty, self._device)
        self.operations: Mapping[str, Callable[..., Any]] = {
            "empty": empty,
            "take_arena": lambda nbytes: empty("uint8", (nbytes + -nbytes % 64,), (1,)),
            "give_back": lambda _: None,
            "device": functools.partial(torch.device, self._device),
            "torch": _named,
            "torch_call": _call,
        }

    @contextmanager
    def entered(self) -> Iterator[None]:
        with torch.cuda.device(self._device), torch.inference_mode(False), torch.no_grad():
            cuda.make_current(self._device.index)
            with torch.autocast(self._device.type, enabled=False):
                yield

    def queue_after(self, queue: Any) -> Any:
        stream = torch.cuda.current_stream()
        if queue is not None and queue != stream:
            stream.wait_stream(queue)
        return stream

    def stored(self, declared: Mapping[str, Any]) -> Tensor:
        device = "cpu" if declared.get("on_host") else self._device
        memory = torch.tensor(np.frombuffer(self._archive.entry(declared["data"]), np.uint8), device=device)
        return GpuTensor(memory, memory.data_ptr(), declared["dtype"], (*declared["shape"],), (*declared["strides"],))

    def constant(self, declared: Mapping[str, Any]) -> Tensor:
        self._storages.add((tensor := self.stored(declared)).address)
        return tensor

    def is_constant(self, tensor: Tensor) -> bool:
        return tensor.owner.untyped_storage().data_ptr() in self._storages

    def chain(self, number: int, formats: str, function: Callable[[int], Function]) -> Launch:
        steps = [
            (_launcher(launch, function(launch["dispatch"]), variants), wires)
            for kernel, wires in self._layout["chains"][number]
            for launch, variants in zip(self._layout["kernels"][kernel], self._variants[kernel])
        ]
        current_stream = torch.cuda.current_stream

        def run(frame: list[Any]) -> int:
            stream = current_stream().cuda_stream
            for launch, wires in steps:
                launch(stream, [add if at is None else frame[at] + add if add else frame[at] for at, add in wires])
            return 0  # a fault is a device assertion

        return run

    def as_array(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.detach()
        if isinstance(value, np.ndarray | np.generic):  # torch takes neither every dtype nor every layout
            dtype = getattr(torch, value.dtype.name, None) if value.dtype.isnative else None
            if not isinstance(dtype, torch.dtype):
                raise TypeError(f"torch lacks the dtype {value.dtype}")
            return torch.from_numpy(np.array(value, order="C").view(f"i{min(value.itemsize, 8)}")).view(dtype)
        return torch.from_dlpack(value)  # type: ignore[attr-defined]

    def dtype_of(self, array: Any) -> str:
        return _dtype_of(array)

    def laid_out(self, name: str, array: Any, order: Sequence[int], is_written: bool) -> tuple[Tensor, bool]:
        if is_written and array.device != self._device:
            raise InputError(f"the model writes to {name}, which must be on {self._device}")
        if array.device == self._device and array.permute(order).is_contiguous() and not array.is_neg():
            return GpuTensor.of(array), False
        dense = torch.empty_permuted(array.shape, list(order), dtype=array.dtype, device=self._device)
        return GpuTensor.of(dense.copy_(array)), True

    def shares_memory(self, first: Any, second: Any) -> bool:
        starts = [x.data_ptr() for x in (first, second)]
        ends = [x.data_ptr() + span(x.shape, x.stride()) * x.itemsize for x in (first, second)]
        return bool(max(starts) < min(ends))


def _launcher(
    launch: Mapping[str, Any], dispatch: Function, variants: Sequence[Callable[..., None]]
) -> Callable[[int, list[Any]], None]:
    width, capacity = launch["width"], launch["runs"]

    def single(stream: int, arguments: list[Any]) -> None:
        variant, programs = dispatch(*arguments)
        if programs > 0:
            variants[variant](stream, programs, *arguments)

    def batched(stream: int, arguments: list[Any]) -> None:
        """Runs that take the same variant share a table, with the first program and the arguments of each."""
        rows = [arguments[start : start + width] for start in range(0, len(arguments), width)]
        planned: list[tuple[Any, ...]] = [(*dispatch(*row), row) for row in rows]
        for number, run in enumerate(variants):
            own = [(programs, row) for variant, programs, row in planned if variant == number]
            for start in range(0, len(own), capacity):
                table, first = [], 0
                for programs, row in (entries := own[start : start + capacity]):
                    table += [first, *row]
                    first += programs
                if first > 0:
                    run(stream, first, *table, *[_NEVER, *[0] * width] * (capacity - len(entries)))

    return batched if capacity else single


def _dtype_of(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _empty(device: torch.device, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    return GpuTensor.of(torch.empty_strided(shape, strides, dtype=_named(dtype), device=device))


@functools.cache
def _named(path: str) -> Any:
    return operator.attrgetter(path)(torch)


def _call(path: str, args: Sequence[Any], keys: Sequence[str], values: Sequence[Any]) -> Any:
    return _from_torch(_named(path)(*_to_torch(args), **dict(zip(keys, _to_torch(values)))))


def _to_torch(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.array()
    return list(map(_to_torch, value)) if isinstance(value, tuple) else value


def _from_torch(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        return GpuTensor.of(value.resolve_conj().resolve_neg())
    return tuple(map(_from_torch, value)) if isinstance(value, list | tuple) else value
