"""Measures each step of a program, and the limits of the device under it."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, TypeAlias

import torch

from stridewise_ir import Buffer, Call, DType, Index, Launch, Routine, Step, multiply_adds, total

from . import _torch
from .observing import Stages
from .probes import Probes, with_copies

_RUNS = 5
_HEAD_START = 100_000_000  # cycles of a GPU
_COPIED_BYTES = {"cpu": 1 << 27, "cuda": 1 << 29}  # well beyond the caches
_LARGEST_MATRIX = {"cpu": 2048, "cuda": 8192}
_LONG_ENOUGH = 0.005  # seconds, for one matmul

Measured: TypeAlias = tuple[float, int, int]
"""The seconds, the bytes and the arithmetic operations of a step."""


class Clock:
    """Marks moments on the host, or in a GPU's stream."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._marks: list[Any] = []
        if device != "cpu":
            _torch.hold_stream(device, _HEAD_START)  # the host then runs ahead, so that its own time does not count

    def mark(self) -> None:
        if self._device == "cpu":
            self._marks.append(time.perf_counter())
        else:
            event = torch.cuda.Event(enable_timing=True)
            self._marks.append(torch.cuda.current_stream(self._device).record_event(event))

    def intervals(self) -> list[float]:
        """The seconds from each even mark to the next."""
        pairs = zip(self._marks[::2], self._marks[1::2])
        if self._device == "cpu":
            return [end - start for start, end in pairs]
        torch.cuda.synchronize(self._device)
        return [start.elapsed_time(end) / 1000 for start, end in pairs]


def device_of(stages: Stages) -> str:
    return next((device for device in stages.targets if device.startswith("cuda")), "cpu")


def bytes_moved(step: Launch | Call) -> Index:
    if isinstance(step, Launch):
        return step.nbytes
    if step.routine is Routine.SELECTION:
        return 0
    return total(x.nbytes for x in {*step.uses, *step.defines} if isinstance(x, Buffer))


def measure_steps(stages: Stages, args: Sequence[Any]) -> dict[Step, Measured]:
    """Of each kernel and call. The time is a median, and includes allocation. `args` are not changed."""
    clocks: list[Clock] = []
    sizes: dict[Step, tuple[int, int]] = {}  # only a run tells the sizes that depend on data
    probes, steps = Probes(stages), list[Step]()
    mark = probes.call(lambda: clocks[-1].mark())
    for step in stages.scheduled.steps:
        if isinstance(step, Launch | Call):
            operations = 2 * found[0] if (found := multiply_adds(step)) else 0
            steps += [mark, step, mark, probes.call(partial(sizes.__setitem__, step), (bytes_moved(step), operations))]
        else:
            steps.append(step)
    run = probes.load(steps)
    for _ in range(1 + _RUNS):
        inputs = with_copies(args, stages.scheduled.written_inputs)
        clocks.append(Clock(device_of(stages)))
        with _torch.without_dispatch_modes():
            run(inputs)
    times = zip(*(clock.intervals() for clock in clocks[1:]))
    return {step: (statistics.median(seconds), *sizes[step]) for step, seconds in zip(sizes, times)}


@cache
def bandwidth(device: str, threads: int) -> float:
    """Bytes read and written per second, by the best of a few large copies on this many threads."""
    nbytes = _COPIED_BYTES[device.partition(":")[0]]
    source, target = torch.ones(2, nbytes // 4, dtype=torch.float32, device=device)
    return 2 * nbytes / _best_time(device, partial(torch.neg, source, out=target))


def peak_rate(device: str, dtype: DType, threads: int) -> float:
    """Arithmetic operations per second. Where the device has no instructions for 16-bit floats, kernels widen them."""
    dtypes = {dtype, dtype.computed_as}
    return max(_matmul_rate(device, getattr(torch, str(x)), threads, _torch.matmul_precision(device)) for x in dtypes)


@cache
def _matmul_rate(device: str, dtype: torch.dtype, threads: int, precision: str) -> float:
    """The best that torch reaches on square matrices, which grow until they take long enough."""
    best, size, seconds = 0.0, 128, 0.0
    while size <= _LARGEST_MATRIX[device.partition(":")[0]] and seconds < _LONG_ENOUGH:
        left, right, result = torch.ones(3, size, size, dtype=dtype, device=device)
        seconds = _best_time(device, partial(torch.mm, left, right, out=result))
        if device == "cpu" and dtype is torch.float32:  # MKL reaches half the peak of AMD's processors, unlike oneDNN
            image = left.view(1, -1, 16, size).permute(0, 3, 1, 2)
            seconds = min(seconds, _best_time(device, partial(torch.conv2d, image, right[..., None, None])))
        best, size = max(best, 2 * size**3 / seconds), 2 * size
    return best


def _best_time(device: str, work: Callable[[], object]) -> float:
    clock = Clock(device)
    with torch.autocast("cpu", enabled=False):
        for _ in range(_RUNS):
            clock.mark()
            work()
            clock.mark()
    return min(clock.intervals())
