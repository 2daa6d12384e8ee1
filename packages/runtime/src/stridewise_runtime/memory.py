"""Memory for host programs. On a CPU the first touch of a page costs far more than a kernel's work on it."""

import ctypes
import mmap
import os
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, TypeAlias

import torch

from ._torch import empty_cpu, reinterpret, storage_users

POOLED_BYTES = 1 << 17
"""From this size on, malloc may hand freed memory back to the system, so we recycle it ourselves."""
_MOST_KEPT = 1 << 29  # bytes of blocks, and as many of idle arenas
_HUGE = 1 << 26
_LEAST_SLACK, _MOST_SLACK = 1 << 24, 1 << 26  # bytes of blocks, beyond the most that were in use at once
_SWEEP_PERIOD, _LEAST_PATIENCE, _MOST_PATIENCE = 1 << 8, 1 << 10, 1 << 14  # requests
_BYTES_PER_PROBE = 1 << 14
"""Looking at one block for this many bytes costs a tenth of touching them anew, however many blocks there are."""
_MOST_NOTED = 512
_MOST_KEPT_LAYOUTS = 256
_HUGE_PAGE = 1 << 21

_Kind: TypeAlias = tuple[int, torch.dtype, bool]
"""A block's bytes, its dtype, and whether it is for inference tensors."""

_madvise = ctypes.CDLL(None).madvise if hasattr(mmap, "MADV_HUGEPAGE") else None


def _fresh(count: int, dtype: torch.dtype) -> torch.Tensor:
    """A flat tensor, on huge pages where the platform has them."""
    memory = empty_cpu((count,), (1,), dtype)
    start = memory.data_ptr() + -memory.data_ptr() % _HUGE_PAGE
    length = (memory.data_ptr() + memory.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
    if _madvise and length > 0:
        _madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return memory


class Layouts:
    """The dtype, shape, strides and offset of each view that one program takes of an arena."""

    def __init__(self, layouts: Sequence[tuple[Any, ...]]) -> None:
        self.layouts = layouts


class Arena(dict[torch.dtype, torch.Tensor]):
    """A block of bytes for private buffers. `arena[dtype]` is all of it as a flat tensor."""

    def __init__(self, memory: torch.Tensor) -> None:
        self.memory = memory
        self.address = memory.data_ptr()
        self.nbytes = memory.nbytes
        self.is_kept = False
        self.needed = 0
        """When a call last used most of it."""
        self._views: dict[Layouts, list[torch.Tensor]] = {}

    def __missing__(self, dtype: torch.dtype) -> torch.Tensor:
        if torch.is_inference_mode_enabled() and not self.memory.is_inference():
            with torch.inference_mode(False):  # the view would be an inference tensor, and is kept
                return self[dtype]
        typed = self[dtype] = self.memory.view(dtype)
        return typed

    def views(self, wanted: Layouts) -> list[torch.Tensor]:
        """Tensors for library calls, kept from call to call."""
        views = self._views.get(wanted)
        if views is None:
            if len(self._views) >= _MOST_KEPT_LAYOUTS:
                self._views.clear()
            with torch.inference_mode(False):  # inference tensors could not be written in a later call
                views = self._views[wanted] = [reinterpret(self[dtype], *rest) for dtype, *rest in wanted.layouts]
        return views


class _Block:
    """An ordinary storage that we hand out again once nothing else refers to it."""

    def __init__(self, nbytes: int, dtype: torch.dtype) -> None:
        self.memory = _fresh(nbytes // dtype.itemsize, dtype)
        self._storage = self.memory.untyped_storage()
        self._unused = self._state()

    def _state(self) -> tuple[int, int, int, int, bool, int]:
        references, storage = sys.getrefcount(self._storage), self._storage
        watchers = weakref.getweakrefcount(storage)
        return storage_users(storage), references, storage.data_ptr(), storage.nbytes(), storage.resizable(), watchers

    def is_idle(self) -> bool:
        return storage_users(self._storage) == self._unused[0] and sys.getrefcount(self._storage) == self._unused[1]

    def is_reusable(self) -> bool:
        """Idle, and not resized, shared with NumPy or another process, or awaited by a weak reference."""
        return self._state() == self._unused


class _Pool:
    """What the process keeps for later calls: idle arenas, and blocks that it recycles for tensors of equal size.

    Its clock counts requests. Whatever has not been needed for a while is forgotten, so a block that a caller keeps
    becomes that caller's alone.
    """

    def __init__(self) -> None:
        self.arenas: list[Arena] = []
        """Whoever pops one has it, so they need no lock."""
        self.blocks: dict[_Kind, OrderedDict[_Block, int]] = {}
        """When each was last taken, in that order."""
        self.held = 0
        self._lock = threading.RLock()
        self._clock = 0
        self._patience = _LEAST_PATIENCE
        self._most_in_use = 0
        self._slack = _LEAST_SLACK
        self._probes_earned = 0
        self._dropped: OrderedDict[_Kind | None, int] = OrderedDict()
        """When the kinds that were let go had last been needed. None stands for arenas."""

    def new_arena(self, nbytes: int) -> Arena:
        with self._lock, torch.inference_mode(False):  # an inference tensor could not be written outside that mode
            arena = Arena(_fresh(max(nbytes, 1) + -max(nbytes, 1) % 64, torch.uint8))
            arena.needed, arena.is_kept = self._clock, self._is_worth_keeping(None, nbytes)
            return arena

    def take(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, nbytes: int) -> torch.Tensor:
        kind = nbytes, dtype, torch.is_inference_mode_enabled()
        with self._lock:
            now = self.tick()
            alike = self.blocks.get(kind)
            if alike and (latest := next(reversed(alike))).is_reusable():
                alike[latest] = now
                return reinterpret(latest.memory, shape, strides, 0)
            if (block := self._idle_block(kind) or self._new_block(kind)) is None:
                return reinterpret(_fresh(nbytes // dtype.itemsize, dtype), shape, strides, 0)
            self.blocks[kind][block] = now
            self.blocks[kind].move_to_end(block)
            return reinterpret(block.memory, shape, strides, 0)

    def tick(self) -> int:
        now = self._clock = self._clock + 1
        if not now % _SWEEP_PERIOD:
            with self._lock:
                self._forget(now - self._patience)
        return now

    def _idle_block(self, kind: _Kind) -> _Block | None:
        """Temporaries are among the latest taken, and the last step's activations among the earliest."""
        if alike := self.blocks.get(kind):
            for ends in islice(zip(reversed(alike), alike), kind[0] // _BYTES_PER_PROBE):
                for block in ends:
                    if block.is_idle() and block.is_reusable():
                        return block
        return None

    def _new_block(self, kind: _Kind) -> _Block | None:
        nbytes, dtype, _ = kind
        if kind in self._dropped and nbytes < _HUGE:  # as in training, where activations and gradients take turns
            self._slack = min(self._slack + nbytes, _MOST_SLACK)
        if not (self._is_worth_keeping(kind, nbytes) and self._make_room(nbytes)):
            return None
        block = _Block(nbytes, dtype)
        self.blocks[kind] = self.blocks.pop(kind, OrderedDict())
        self.held += nbytes
        return block

    def _is_worth_keeping(self, kind: _Kind | None, nbytes: int) -> bool:
        """Huge memory is, from the second time that it is asked for. What comes back teaches the pool to wait."""
        needed = self._dropped.get(kind)
        if needed is not None and self._clock - needed < _MOST_PATIENCE:
            self._patience = max(self._patience, min(2 * (self._clock - needed), _MOST_PATIENCE))
        if needed is not None or nbytes >= _HUGE:
            self._note_dropped(kind, self._clock)
        return needed is not None or nbytes < _HUGE

    def _make_room(self, nbytes: int) -> bool:
        """Drop idle blocks, oldest kinds first, and say whether a new block may be kept."""
        if self.held + nbytes <= self._allowed():
            return True
        self._probes_earned += nbytes // _BYTES_PER_PROBE
        if self._probes_earned < sum(map(len, self.blocks.values())):
            return False
        self._probes_earned = 0
        idle = [(kind, block) for kind, alike in self.blocks.items() for block in alike if block.is_idle()]
        self._most_in_use = max(self._most_in_use, self.held + nbytes - sum(kind[0] for kind, _ in idle))
        for kind, block in idle:
            if self.held + nbytes > self._allowed() or not block.is_reusable():
                self._drop(kind, block)
        return self.held + nbytes <= self._allowed()

    def _allowed(self) -> int:
        return min(self._most_in_use * 9 // 8 + self._slack, _MOST_KEPT)

    def _forget(self, before: int) -> None:
        with suppress(IndexError):  # other threads take arenas meanwhile
            for _ in range(len(self.arenas)):
                if (arena := self.arenas.pop(0)).needed < before:
                    self._note_dropped(None, arena.needed)
                else:
                    self.arenas.append(arena)
        old = [(kind, block) for kind, alike in self.blocks.items() for block, taken in alike.items() if taken < before]
        for kind, block in old:
            self._drop(kind, block)
        if old:
            self._most_in_use = min(self._most_in_use, self.held)

    def _drop(self, kind: _Kind, block: _Block) -> None:
        taken = self.blocks[kind].pop(block)
        self.held -= kind[0]
        if block.is_idle():
            self._note_dropped(kind, taken)
        if not self.blocks[kind]:
            del self.blocks[kind]

    def _note_dropped(self, kind: _Kind | None, needed: int) -> None:
        self._dropped[kind] = needed
        if len(self._dropped) > _MOST_NOTED:
            self._dropped.popitem(last=False)


_pool = _Pool()


def take_arena(nbytes: int) -> Arena:
    """An arena that nobody else has until it is given back."""
    now = _pool.tick()
    try:
        arena = _pool.arenas.pop()
    except IndexError:
        return _pool.new_arena(nbytes)
    if nbytes > arena.nbytes:
        nbytes = max(nbytes, arena.nbytes * 5 // 4)
        del arena  # before the next is made
        return _pool.new_arena(nbytes)
    if 2 * nbytes >= arena.nbytes:
        arena.needed = now
    return arena


def give_back(arena: Arena) -> None:
    idle = _pool.arenas
    if arena.is_kept and arena.nbytes + (sum(other.nbytes for other in idle) if idle else 0) <= _MOST_KEPT:
        idle.append(arena)


def empty_pooled(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, nbytes: int) -> torch.Tensor:
    """A CPU tensor with a storage of its own, which may have belonged to a tensor that is now dead."""
    if nbytes >= POOLED_BYTES and 0 not in shape:
        return _pool.take(shape, strides, dtype, nbytes)
    if _pool.held > _LEAST_SLACK:
        _pool.tick()
    return empty_cpu(shape, strides, dtype)


def release_memory() -> None:
    """Free the CPU memory that is kept for later calls."""
    global _pool
    _pool = _Pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=release_memory)  # a thread that is gone may hold the lock
