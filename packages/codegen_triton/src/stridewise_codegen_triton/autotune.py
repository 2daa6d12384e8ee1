"""Times candidate tilings on scratch memory, so that no user's tensor is involved."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_float, c_size_t, c_uint64, c_void_p
from typing import Any

from stridewise_ir import Indirect, Require, Symbol, hint, size_bound, value_range

from . import driver
from .nest import GridNest

_FEWEST_ELEMENTS = 1 << 22
"""Smaller kernels take about as long as their launch, whatever the tiling."""
_NON_BLOCKING = 1
_FILLER = 0x3C003C00
"""A small ordinary number in every floating type."""
_ROUNDS, _LAUNCHES = 3, 8


def scratch_bytes(nest: GridNest) -> list[int] | None:
    """How much memory each pointer needs at the typical sizes, or None if the kernel is not to be timed."""
    if nest.kernel.batched or any(isinstance(node, Indirect | Require) for node in nest.nodes):
        return None  # made-up data would be neither typical nor safe
    if hint(nest.size) < _FEWEST_ELEMENTS:
        return None
    if not all(value_range(s)[0] <= s.hint <= value_range(s)[1] for s in nest.kernel.numbers if isinstance(s, Symbol)):
        return None
    reach = dict.fromkeys(nest.kernel.pointers, 1)
    for access in nest.accesses:
        last = size_bound(access.address, upper=True)
        if last is None:
            return None
        reach[access.pointer] = max(reach[access.pointer], hint(last) + 1)
    return [count * pointer.dtype.itemsize for pointer, count in reach.items()]


def time_candidates(
    nest: GridNest, candidates: Sequence[tuple[driver.Binary, int]], sizes: Sequence[int], index: int
) -> list[float]:
    """Microseconds for each pair of code and number of programs. All are 0 if there is no room to time them."""
    with driver.current(index), ExitStack() as stack:
        free = c_size_t()
        driver.call("cuMemGetInfo_v2", byref(free), byref(c_size_t()))
        if 2 * sum(sizes) > free.value:
            return [0.0] * len(candidates)
        stream = stack.enter_context(_owned(c_void_p, "cuStreamCreate", "cuStreamDestroy_v2", _NON_BLOCKING))
        start, end = (stack.enter_context(_owned(c_void_p, "cuEventCreate", "cuEventDestroy_v2", 0)) for _ in "se")
        arguments: list[float] = []
        for size in sizes:
            words = size // 4 + 1
            memory = stack.enter_context(_owned(c_uint64, "cuMemAlloc_v2", "cuMemFree_v2", c_size_t(4 * words)))
            driver.call("cuMemsetD32Async", memory, _FILLER, c_size_t(words), stream)
            arguments.append(memory.value)
        arguments += [number.hint if isinstance(number, Symbol) else 1 for number in nest.kernel.numbers]

        def measure(binary: driver.Binary, programs: int) -> float:
            run = driver.load(binary, index)
            for turn in range(_LAUNCHES + 1):
                run((stream.value,), programs, *arguments)
                if turn == 0:
                    driver.call("cuEventRecord", start, stream)
            driver.call("cuEventRecord", end, stream)
            driver.call("cuEventSynchronize", end)
            return float(driver.ask(c_float, "cuEventElapsedTime", start, end).value) * 1000 / _LAUNCHES

        rounds = [[measure(*candidate) for candidate in candidates] for _ in range(_ROUNDS)]
    return [min(times) for times in zip(*rounds)]


@contextmanager
def _owned(kind: Any, create: str, destroy: str, *arguments: Any) -> Iterator[Any]:
    handle = driver.ask(kind, create, *arguments)
    try:
        yield handle
    finally:
        driver.call(destroy, handle)
