"""Decides, call by call, between running a host program and replaying a CUDA graph of it.

A graph is tied to addresses, so each is kept under the addresses that it was captured with, and a call replays
only one that matches. Large tensors are used where they lie, and large outputs are allocated before the replay as
they would be without it: torch's allocator repeats itself, so their addresses recur. Small inputs that keep moving
are copied in instead, and small outputs are copied out.
"""

import logging
import operator
import threading
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any, Literal, TypeAlias

import torch

from stridewise_ir import Buffer, Handle, Scalar, Symbol

from . import _torch
from ._torch import data_ptr, empty_cuda
from .pools import NotNow, Pool
from .recording import Recording, Rehearsal
from .support import on_device
from .tensors import owns_last_gap, span_bytes
from .workload import Workload

Capture: TypeAlias = Literal["never", "auto", "always"]
_Run: TypeAlias = Callable[..., list[Any]]

_log = logging.getLogger("stridewise.cudagraphs")

_LARGEST_COPIED = 1 << 22
_MOST_ADDRESSES = 2
"""A small input that has been seen at more addresses than this is copied in."""
_MOST_RECORDINGS = 128
_MOST_REMEMBERED = 512
_MEMORY_SHARE = {False: 1 / 16, True: 1 / 4}
"""Of a device's memory, for all graphs on it: by default, and when told to capture always."""

# Rough costs in seconds. The rates are for each multiprocessor.
_LAUNCH, _CALL, _REPLAY, _OUTPUT, _DRAW = 10e-6, 30e-6, 50e-6, 3e-6, 45e-6
_GAP = 1e-6  # between two kernels on the device, which a graph closes
_BYTES_A_SECOND, _OPERATIONS_A_SECOND = 23e9, 4.5e12


def with_cuda_graphs(run: _Run, workload: Workload, always: bool) -> _Run:
    if torch.version.hip:  # captures go through NVIDIA's driver
        return run
    is_dynamic = workload.varying or any(isinstance(x, Symbol) for x in workload.inputs)
    return Replayer(run, workload, always) if always or is_dynamic or _is_launch_bound(workload, ()) else run


def _is_launch_bound(workload: Workload, args: Iterable[Any]) -> bool:
    traffic, operations, _, copied = workload.sized(args)
    processors = torch.cuda.get_device_properties(workload.device).multi_processor_count
    device = (traffic / _BYTES_A_SECOND + operations / _OPERATIONS_A_SECOND) / processors
    host = workload.launches * _LAUNCH + workload.calls * _CALL
    replay = _REPLAY + workload.outputs * _OUTPUT + workload.draws * _DRAW
    copying = 2 * copied / _BYTES_A_SECOND / processors
    # Hosts vary, and peaks are not met. So a graph is worth a try, unless it adds much to the device's work.
    if copying < device / 10:
        gaps = (workload.launches + workload.calls) * _GAP - copying
        return host > replay and (device < 2 * host or gaps > device / 100)
    return host > replay and device + copying < host


class _Variant:
    """The calls that have one set of sizes, on one stream."""

    def __init__(self, pinned: list[int], copiable: list[int], placed: dict[int, tuple[Any, ...]]) -> None:
        self.pinned = pinned
        """The positions of the inputs that are used where they lie."""
        self.staged: list[int] = []
        self.placed = placed
        """The layouts of the large outputs, by their turn among the program's allocations."""
        self.declined: bool | None = None
        """None until the sizes recur."""
        self.patience = 2
        """How often a key must come before it is captured. This doubles whenever the moment was wrong."""
        self.recordings: dict[tuple[Any, ...], Recording] = {}
        self._addresses: dict[int, set[int]] = {at: set() for at in copiable}
        self._sightings: dict[tuple[Any, ...], int] = {}

    def sight(self, key: tuple[Any, ...], args: list[Any]) -> int:
        """Learn from a call that has no graph, and say how often its key has come."""
        for at, seen in self._addresses.items():
            seen.add(data_ptr(args[at]))
        if moving := {at for at, seen in self._addresses.items() if len(seen) > _MOST_ADDRESSES}:
            self._addresses = {at: seen for at, seen in self._addresses.items() if at not in moving}
            self.pinned = [at for at in self.pinned if at not in moving]
            self.staged = [*self.staged, *moving]
            self.recordings, self._sightings = {}, {}
            return 0
        if len(self._sightings) >= _MOST_REMEMBERED:
            self._sightings = {}
        self._sightings[key] = self._sightings.get(key, 0) + 1
        return self._sightings[key]


class Replayer:
    """A boxed function that gives what `run` gives."""

    def __init__(self, run: _Run, workload: Workload, always: bool) -> None:
        self._run, self._workload, self._always = run, workload, always
        inputs = list(enumerate(workload.inputs))
        self._sizes = [at for at, x in inputs if isinstance(x, Symbol)]
        self._scalars = [at for at, x in inputs if isinstance(x, Scalar)]
        self._on_host = [at for at, x in inputs if isinstance(x, Buffer) and x.device == "cpu"]
        self._on_device = [at for at, x in inputs if isinstance(x, Buffer | Handle) and at not in self._on_host]
        self._variants: dict[tuple[Any, ...], _Variant] = {}
        self._learning = threading.Lock()
        self._captures = 0

    def __call__(self, args: list[Any]) -> list[Any]:
        workload = self._workload
        if _torch.current_device() != workload.device:
            return on_device(workload.device, self, args)  # type: ignore[no-any-return]
        if _torch.is_capturing():
            return self._run(args)
        stream = _torch.current_stream(workload.device)
        sizes = [args[at] for at in self._sizes] + [(args[at].shape, args[at].stride()) for at in workload.varying]
        gaps = [owns_last_gap(args[at]) for at in workload.padded]
        signature = (stream, _torch.library_switches(), *sizes, *gaps)
        variant = self._variants.get(signature)
        if variant is None:
            return self._run_first(signature, args)
        if variant.declined is None:  # before anything else, as placing outputs early raises the peak of memory
            variant.declined = not (self._always or _is_launch_bound(workload, args))
        if variant.declined:
            return self._run(args)
        placed = [empty_cuda(*layout) for layout in variant.placed.values()]
        # As text, since -0.0 equals 0.0 and NaN does not equal itself.
        values = [repr(args[at]) for at in self._scalars] + [repr(args[at].item()) for at in self._on_host]
        key = (*map(data_ptr, map(args.__getitem__, variant.pinned)), *map(data_ptr, placed), *values)
        recording = variant.recordings.get(key)
        if recording is None:
            return self._run_and_learn(variant, key, args, placed, stream)
        if workload.overlap:
            workload.overlap(args)
        return recording.replay(args, placed)

    def _run_first(self, signature: tuple[Any, ...], args: list[Any]) -> list[Any]:
        # Attention may hand its gradient a placeholder on the CPU, which nothing reads.
        pinned = [at for at in self._on_device if args[at].is_cuda]
        copiable = [at for at in pinned if at not in self._workload.written and span_bytes(args[at]) <= _LARGEST_COPIED]
        placed, turns = {}, count()

        def allocate(*layout: Any) -> torch.Tensor:
            tensor, turn = empty_cuda(*layout), next(turns)
            if tensor.nbytes > _LARGEST_COPIED:
                placed[turn] = layout
            return tensor

        outputs = self._run(args, allocate)
        if len(self._variants) >= _MOST_REMEMBERED:
            self._variants = {s: variant for s, variant in list(self._variants.items()) if variant.recordings}
        self._variants.setdefault(signature, _Variant(pinned, copiable, placed))
        return outputs

    def _run_and_learn(
        self, variant: _Variant, key: tuple[Any, ...], args: list[Any], placed: list[torch.Tensor], stream: int
    ) -> list[Any]:
        """A capture comes after an ordinary run, which gives the results and warms this thread's libraries."""

        def run(inputs: list[Any], draw: Callable[..., Any] = operator.call) -> list[Any]:
            ready, turns = dict(zip(variant.placed, placed)), count()

            def allocate(*layout: Any) -> torch.Tensor:
                return ready[turn] if (turn := next(turns)) in ready else empty_cuda(*layout)

            return self._run(inputs, allocate, draw)

        if not self._learning.acquire(blocking=False):
            return run(args)
        try:
            # The more graphs there have been, the surer we want to be that this one will be used.
            recurs = variant.sight(key, args) >= variant.patience + self._captures // 16
            if recurs and self._has_room(variant, args):
                rehearsal = Rehearsal()
                outputs = run(list(args), rehearsal.draw)
                self._capture(variant, key, run, args, placed, stream, rehearsal)
                args.clear()
                return outputs
        finally:
            self._learning.release()
        return run(args)

    def _has_room(self, variant: _Variant, args: list[Any]) -> bool:
        device = self._workload.device
        cap = torch.cuda.get_device_properties(device).total_memory * _MEMORY_SHARE[self._always]
        needed = self._workload.sized(args)[2] + sum(span_bytes(args[at]) for at in variant.staged)
        if Pool.bytes_on(device) + needed > cap:
            _log.info("not captured: %d MB more would pass the cap of %d MB", needed >> 20, int(cap) >> 20)
            variant.declined = not variant.recordings
            return False
        return True

    def _capture(
        self,
        variant: _Variant,
        key: tuple[Any, ...],
        run: _Run,
        args: list[Any],
        placed: list[Any],
        stream: int,
        rehearsal: Rehearsal,
    ) -> None:
        try:
            pool = Pool.of(self._workload.device, stream)
            recording = Recording(
                pool, run, args, variant.pinned, variant.staged, placed, rehearsal, self._workload.multiplies
            )
        except NotNow as reason:
            variant.patience *= 2
            _log.info("not captured: %s", reason)
        except RuntimeError as error:  # no fault of the program, which has just run: memory ran out, most likely
            variant.declined = True
            _log.warning("a graph runs without CUDA graphs, as its capture failed: %s", str(error).partition("\n")[0])
        else:
            kept = [(each.recordings, old) for each in list(self._variants.values()) for old in each.recordings]
            if len(kept) >= _MOST_RECORDINGS:
                recordings, oldest = kept[0]
                del recordings[oldest]
            variant.recordings[key], variant.patience = recording, 2
            self._captures += 1
            _log.info("captured, with %d inputs copied in and %d outputs in place", len(variant.staged), len(placed))
