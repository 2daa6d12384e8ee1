"""Memory beside pages that may not be touched, so that a stray read ends the process even if its value is unused."""

import ctypes
import mmap

import torch

FENCE_BYTES = 1 << 20


def fenced(nbytes: int, at_end: bool) -> tuple[torch.Tensor, int]:
    """The bytes between two fences, and where `nbytes` of them start that touch the first fence, or the last."""
    inside = max(nbytes + -nbytes % mmap.PAGESIZE, mmap.PAGESIZE)
    block = torch.frombuffer(mmap.mmap(-1, inside + 2 * FENCE_BYTES, mmap.MAP_PRIVATE), dtype=torch.uint8)
    for fence in block[:FENCE_BYTES], block[-FENCE_BYTES:]:
        if ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.data_ptr()), ctypes.c_size_t(FENCE_BYTES), 0):
            raise OSError("mprotect failed")
    return block[FENCE_BYTES:-FENCE_BYTES], inside - nbytes if at_end else 0


def storage_in(memory: torch.Tensor, start: int, nbytes: int) -> torch.UntypedStorage:
    first = memory.storage_offset() + start
    return memory.untyped_storage()[first : first + nbytes]


def fenced_copy(flat: torch.Tensor, at_end: bool) -> torch.Tensor:
    return flat.new_empty(0).set_(storage_in(*fenced(flat.nbytes, at_end), flat.nbytes)).copy_(flat)
