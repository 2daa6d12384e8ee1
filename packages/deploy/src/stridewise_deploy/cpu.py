"""A model on a CPU: NumPy's memory, weights in the mapped file, and the image's threads."""

import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from .archive import Archive
from .arenas import Arenas
from .device import Function, InputError, Launch
from .image import Image
from .tensors import Array, Tensor, address_of, dense_strides, dtype_name, from_dlpack
from .threads import Pool


class Cpu:
    def __init__(
        self, archive: Archive, image: memoryview, layout: Mapping[str, Any], threads: int, seed: int | None
    ) -> None:
        self._archive, self._pool, arenas = archive, Pool(Image(image, layout), threads), Arenas()
        self.operations: Mapping[str, Callable[..., Any]] = {
            "empty": Tensor.empty,
            "take_arena": arenas.take,
            "give_back": arenas.give_back,
            "random": _Random(seed),
        }

    def entered(self) -> AbstractContextManager[None]:
        return nullcontext()

    def queue_after(self, queue: Any) -> None:
        """A call's work is done when it returns."""

    def stored(self, declared: Mapping[str, Any]) -> Tensor:
        memory = np.frombuffer(self._archive.entry(declared["data"]), np.uint8)
        return Tensor(memory, address_of(memory), declared["dtype"], (*declared["shape"],), (*declared["strides"],))

    constant = stored

    def is_constant(self, tensor: Tensor) -> bool:
        return not tensor.owner.flags.writeable

    def chain(self, number: int, formats: str, function: Callable[[int], Function]) -> Launch:
        run, pack = self._pool.run, struct.Struct("<" + formats).pack
        return lambda frame: run(number, pack(*frame))

    def as_array(self, value: Any) -> Array:
        return np.asarray(value) if isinstance(value, np.ndarray | np.generic) else from_dlpack(value)

    def dtype_of(self, array: Array) -> str:
        return dtype_name(array.dtype)

    def laid_out(self, name: str, array: Array, order: Sequence[int], is_written: bool) -> tuple[Tensor, bool]:
        if is_written and not array.flags.writeable:
            raise InputError(f"the model writes to {name}, which is read-only")
        ordered = array.transpose(order)
        if is_copied := not (ordered.flags.c_contiguous and ordered.flags.aligned):
            if is_written and any(n > 1 and not stride for n, stride in zip(array.shape, array.strides)):
                raise InputError(f"the model writes to {name}, whose elements share memory")
            ordered = ordered.copy()
        strides = dense_strides(array.shape, order)
        return Tensor(ordered, address_of(ordered), dtype_name(array.dtype), array.shape, strides), is_copied

    def shares_memory(self, first: Array, second: Array) -> bool:
        return np.shares_memory(first, second)


class _Random:
    def __init__(self, seed: int | None) -> None:
        self._generator = None if seed is None else np.random.default_rng(seed)

    def __call__(self, low: int, high: int, shape: tuple[int, ...]) -> Tensor:
        # Without a seed there is no generator to keep, so a forked child repeats none of its parent's numbers.
        drawn = np.asarray((self._generator or np.random.default_rng()).integers(low, high, shape))
        return Tensor(drawn, address_of(drawn), "int64", shape, dense_strides(shape, range(len(shape))))
