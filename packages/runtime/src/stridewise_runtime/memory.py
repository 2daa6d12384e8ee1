"""Memory for host programs. On a CPU the first touch of a page costs far more than a kernel's work on it."""

import ctypes
import mmap
import sys
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch

from ._torch import empty_cpu, reinterpret, storage_users

POOLED_BYTES = 1 << 17
"""From this size on, malloc may hand freed memory back to the system, so we recycle it ourselves."""
_POOL_LIMIT = 1 << 29
_LEAST_SLACK, _MOST_SLACK = 1 << 24, 1 << 26
_MOST_BLOCKS = 512
_LARGEST_KEPT_ARENA = 1 << 29
_MOST_KEPT_LAYOUTS = 256
_HUGE_PAGE = 1 << 21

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
        self.nbytes = nbytes
        self.memory = _fresh(nbytes // dtype.itemsize, dtype)
        self._storage = self.memory.untyped_storage()
        self._unused = self._references()
        self._original = self._state()

    def _references(self) -> tuple[int, int]:
        return storage_users(self._storage), sys.getrefcount(self._storage)

    def _state(self) -> tuple[int, int, bool, int]:
        storage = self._storage
        return storage.data_ptr(), storage.nbytes(), storage.resizable(), weakref.getweakrefcount(storage)

    def is_idle(self) -> bool:
        return self._references() == self._unused

    def is_intact(self) -> bool:
        """False if the storage was resized or shared with NumPy or another process, or if someone awaits its death."""
        return self._state() == self._original


class _Pool:
    """Recycles blocks of equal size. It holds little more than was ever in use at once."""

    def __init__(self) -> None:
        self.blocks: dict[tuple[int, torch.dtype, bool], list[_Block]] = {}
        self._most_in_use = 0
        self._slack = _LEAST_SLACK
        self._dropped: deque[tuple[int, torch.dtype, bool]] = deque(maxlen=_MOST_BLOCKS)

    def take(self, nbytes: int, dtype: torch.dtype) -> torch.Tensor:
        kind = nbytes, dtype, torch.is_inference_mode_enabled()
        for block in self.blocks.get(kind, ()):
            if block.is_idle() and block.is_intact():
                return block.memory
        if kind in self._dropped:  # as in training, where activations and gradients take turns
            self._dropped.remove(kind)
            self._slack = min(self._slack + nbytes, _MOST_SLACK)
        if not self._make_room(nbytes):
            return _fresh(nbytes // dtype.itemsize, dtype)
        block = _Block(nbytes, dtype)
        self.blocks[kind] = [*self.blocks.pop(kind, ()), block]
        return block.memory

    def _make_room(self, nbytes: int) -> bool:
        """Drop idle blocks, oldest kinds first, and say whether a new block may be kept."""
        blocks = [(kind, block, block.is_idle()) for kind, same in self.blocks.items() for block in same]
        held, count = nbytes + sum(block.nbytes for _, block, _ in blocks), len(blocks) + 1
        in_use = held - sum(block.nbytes for _, block, idle in blocks if idle)
        self._most_in_use = max(self._most_in_use, in_use)
        allowed = min(self._most_in_use * 9 // 8 + self._slack, _POOL_LIMIT)
        for kind, block, idle in blocks:
            if idle and (held > allowed or count > _MOST_BLOCKS or not block.is_intact()):
                held, count = held - block.nbytes, count - 1
                self.blocks[kind].remove(block)
                self._dropped.append(kind)
                if not self.blocks[kind]:
                    del self.blocks[kind]
        return held <= allowed and count <= _MOST_BLOCKS


class _ThreadMemory(threading.local):
    def __init__(self) -> None:
        self.idle_arenas: list[Arena] = []
        self.pool = _Pool()


_thread = _ThreadMemory()


def take_arena(nbytes: int) -> Arena:
    """This thread's arena, until it is given back. A program that runs meanwhile gets another."""
    idle = _thread.idle_arenas
    if idle:
        if idle[-1].nbytes >= nbytes:
            return idle.pop()
        nbytes = max(nbytes, idle.pop().nbytes * 5 // 4)
    with torch.inference_mode(False):  # an inference tensor could not be written outside that mode
        return Arena(_fresh(max(nbytes, 1) + -max(nbytes, 1) % 64, torch.uint8))


def give_back(arena: Arena) -> None:
    if arena.nbytes <= _LARGEST_KEPT_ARENA:
        _thread.idle_arenas.append(arena)


def empty_pooled(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, nbytes: int) -> torch.Tensor:
    """A CPU tensor with a storage of its own, which may have belonged to a tensor that is now dead."""
    if nbytes < POOLED_BYTES or 0 in shape:
        return empty_cpu(shape, strides, dtype)
    return reinterpret(_thread.pool.take(nbytes, dtype), shape, strides, 0)


def release_memory() -> None:
    """Free the CPU memory that the calling thread keeps for later calls."""
    _thread.idle_arenas = []
    _thread.pool = _Pool()
