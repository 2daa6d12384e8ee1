"""One CUDA graph of a host program, whose replays take the caller's tensors and give new ones."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, ClassVar
from weakref import WeakSet, WeakValueDictionary

import torch

from ._torch import copy_each, empty_cuda, reinterpret
from .tensors import retype, span_bytes

_COPIED_SINGLY = (torch.uint32, torch.uint64)
_capturing = threading.Lock()
"""Torch allows one capture at a time in a process."""


class CaptureFailed(Exception):
    """Memory ran out, or another thread disturbed the capture. Nothing has run."""


class Pool:
    """The memory of all graphs that replay on one stream.

    They take turns, and what one leaves there is copied out before the next starts, so they can share all of it.
    """

    _pools: ClassVar[WeakValueDictionary[tuple[int, int], Pool]] = WeakValueDictionary()

    def __init__(self, device: int, stream: int) -> None:
        self.turn = threading.Lock()
        self.recordings: WeakSet[Recording] = WeakSet()
        self._key = device, stream
        self._reserved = 0
        self._handle = torch.cuda.graph_pool_handle()
        # Nothing else runs on this stream, so cuBLAS makes its workspace for it during a capture, inside the pool,
        # where it stays valid whoever clears the workspaces.
        self._side = torch.cuda.Stream(device, priority=-1)
        self._first: torch.cuda.CUDAGraph | None = None
        """Torch ends a pool with its last graph, so we keep one."""

    @staticmethod
    def of(device: int, stream: int) -> Pool:
        with _capturing:
            return Pool._pools.get((device, stream)) or Pool._pools.setdefault((device, stream), Pool(device, stream))

    @staticmethod
    def bytes_on(device: int) -> int:
        with _capturing:
            pools = [pool for (number, _), pool in Pool._pools.items() if number == device]
            return sum(pool._reserved + sum(r.staged_bytes for r in pool.recordings) for pool in pools)

    def capture(self, recording: Recording, work: Callable[[], list[Any]]) -> tuple[torch.cuda.CUDAGraph, list[Any]]:
        with _capturing, self.turn:
            before, main = torch.cuda.memory_reserved(), torch.cuda.current_stream()
            self._side.wait_stream(main)  # to begin a capture resets a seed that earlier replays may still read
            try:
                graph, outputs = self._captured(self._handle, work)
            except RuntimeError as error:  # no fault of the program, which has just run
                Pool._pools.pop(self._key, None)
                self._captured(None, list)  # a capture that broke off leaves the generator waiting for its end
                raise CaptureFailed(str(error).splitlines()[0]) from None
            finally:
                main.wait_stream(self._side)
            self._first = self._first or graph
            self._reserved += max(torch.cuda.memory_reserved() - before, 0)
            self.recordings.add(recording)
        return graph, outputs

    def _captured(self, handle: Any, work: Callable[[], list[Any]]) -> tuple[torch.cuda.CUDAGraph, list[Any]]:
        with torch.cuda.stream(self._side), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            with torch.inference_mode(False):  # the generator's tensors are made here, and written by every replay
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(handle, capture_error_mode="relaxed")
            try:
                return graph, work()
            finally:
                graph.capture_end()


class Recording:
    """`run` on `args`, captured but not executed. It keeps none of the caller's tensors.

    A replay needs the `pinned` inputs and the `placed` outputs at the same addresses; `staged` ones may be anywhere.
    """

    def __init__(
        self,
        pool: Pool,
        run: Callable[[list[Any]], list[Any]],
        args: Sequence[Any],
        pinned: Sequence[int],
        staged: Sequence[int],
        placed: Sequence[torch.Tensor],
    ) -> None:
        self._pool = pool
        self._staged = sorted(staged, key=lambda at: str(args[at].dtype))
        self._with_gaps = [n for n, at in enumerate(self._staged) if not args[at].is_contiguous()]
        stand_ins = list(args)
        with torch.inference_mode(False):
            for at in staged:
                stand_ins[at] = empty_cuda(tuple(args[at].shape), args[at].stride(), args[at].dtype)
            self._staging = [x if (x := stand_ins[at]).is_contiguous() else _flat(x) for at in self._staged]
        self._staging_groups = _by_dtype(self._staging)
        self.staged_bytes = sum(tensor.nbytes for tensor in self._staging)
        self._graph, outputs = pool.capture(self, lambda: run(list(stand_ins)))

        given = {at: stand_ins[at] for at in (*pinned, *staged)} | dict(enumerate(placed, len(args)))
        self._results = _left_in_pool(outputs, list(given.values()))
        self._result_groups = _by_dtype(self._results)
        self._result_layouts = [(tuple(x.shape), x.stride(), x.dtype) for x in self._results]
        self._outputs = _locate(outputs, given | dict(enumerate(self._results, len(args) + len(placed))))

    def replay(self, args: list[Any], placed: list[torch.Tensor]) -> list[Any]:
        sources = [args[at] for at in self._staged]
        for n in self._with_gaps:
            sources[n] = reinterpret(sources[n], (len(self._staging[n]),), (1,), 0)
        copies = [empty_cuda(*layout) for layout in self._result_layouts]
        with self._pool.turn:
            _copy(self._staging, sources, self._staging_groups)
            self._graph.replay()
            _copy(copies, self._results, self._result_groups)
        roots = args + placed + copies
        args.clear()
        return [
            rest[0] if root is None else roots[root] if view is None else view(roots[root], *rest)
            for root, view, rest in self._outputs
        ]


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    """The whole of a tensor's storage."""
    count = tensor.untyped_storage().nbytes() // tensor.itemsize
    return reinterpret(tensor, (count,), (1,), -tensor.storage_offset())


def _by_dtype(tensors: Sequence[torch.Tensor]) -> list[slice]:
    """Runs that one kernel can copy."""
    runs = groupby(range(len(tensors)), key=lambda n: n if tensors[n].dtype in _COPIED_SINGLY else tensors[n].dtype)
    return [slice(run[0], run[-1] + 1) for run in (list(members) for _, members in runs)]


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor], groups: Sequence[slice]) -> None:
    for group in groups:
        if group.stop - group.start == 1:
            targets[group.start].copy_(sources[group.start])
        else:
            copy_each(targets[group], sources[group])


def _is_on_device(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cuda


def _left_in_pool(outputs: Sequence[Any], given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """A dense tensor over each storage that the outputs use and the caller does not have."""
    known = {tensor.untyped_storage() for tensor in given}
    results = []
    for output in filter(_is_on_device, outputs):
        if (storage := output.untyped_storage()) not in known:
            known.add(storage)
            results.append(output if output.is_contiguous() and output.nbytes == storage.nbytes() else _flat(output))
    return sorted(results, key=lambda result: str(result.dtype))


def _locate(outputs: Sequence[Any], roots: dict[int, torch.Tensor]) -> list[tuple[int | None, Any, tuple[Any, ...]]]:
    """Each output as a root's number, a function that views it and that function's arguments; or as a constant."""
    sharing: dict[torch.UntypedStorage, list[int]] = {}
    for number, root in roots.items():
        sharing.setdefault(root.untyped_storage(), []).append(number)

    def start(tensor: torch.Tensor) -> int:
        return int(tensor.storage_offset()) * tensor.itemsize

    def locate(output: Any) -> tuple[int | None, Any, tuple[Any, ...]]:
        if not _is_on_device(output):
            return None, None, (output,)
        candidates = sharing[output.untyped_storage()]
        same = [n for n in candidates if roots[n] is output]
        if same:
            return same[0], None, ()
        around = [n for n in candidates if 0 <= start(output) - start(roots[n]) < span_bytes(roots[n])]
        number = (around or candidates)[0]
        layout = tuple(output.shape), output.stride(), (start(output) - start(roots[number])) // output.itemsize
        return (
            (number, reinterpret, layout)
            if output.dtype is roots[number].dtype
            else (number, retype, (*layout, output.dtype))
        )

    return [locate(output) for output in outputs]
