"""Measures each step of a program, and the bandwidth of the memory under it."""

import statistics
import time
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from stridewise_ir import Call, Launch, Step

from .. import _torch
from ..pipeline import Stages
from .probes import Probes, with_copies

_RUNS = 5
_HEAD_START = 100_000_000  # cycles of a GPU
_COPIED_BYTES = {"cpu": 1 << 27, "cuda": 1 << 29}  # well beyond the caches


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


def time_steps(stages: Stages, args: Sequence[Any]) -> dict[Step, float]:
    """The median seconds of each kernel and call, allocation included. `args` are not changed."""
    clocks: list[Clock] = []
    probes, steps = Probes(stages), list[Step]()
    mark = probes.call(lambda: clocks[-1].mark())
    timed = []
    for step in stages.scheduled.steps:
        if isinstance(step, Launch | Call):
            timed.append(step)
            steps += [mark, step, mark]
        else:
            steps.append(step)
    run = probes.load(steps)
    for _ in range(1 + _RUNS):
        inputs = with_copies(args, stages.scheduled.written_inputs)
        clocks.append(Clock(device_of(stages)))
        run(inputs)
    return dict(zip(timed, map(statistics.median, zip(*(clock.intervals() for clock in clocks[1:])))))


@cache
def bandwidth(device: str, threads: int) -> float:
    """Bytes read and written per second, by the best of a few large copies on this many threads."""
    nbytes = _COPIED_BYTES[device.partition(":")[0]]
    source, target = torch.ones(2, nbytes // 4, dtype=torch.float32, device=device)
    clock = Clock(device)
    for _ in range(_RUNS):
        clock.mark()
        torch.neg(source, out=target)
        clock.mark()
    return 2 * nbytes / min(clock.intervals())
