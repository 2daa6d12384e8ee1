"""Checks on the compiler from within: guards around the CPU memory that it allocates, and the IR's verifier."""

import contextlib
from collections.abc import Callable, Iterator
from unittest import mock

import torch

from stridewise import finishing
from stridewise_ir import verify
from stridewise_runtime.memory import Arena
from stridewise_runtime.support import SUPPORT

from .fences import fenced, storage_in

POISON = 0xFF
"""A NaN in every float type, so that reading memory before it is written shows too."""


@contextlib.contextmanager
def guarded_allocations() -> Iterator[Callable[[], bool]]:
    """Applies to programs that are loaded meanwhile. Yields a function that says whether every guard is intact."""
    slack = []

    def allocate(shape, strides, dtype, _nbytes=None):
        nbytes = torch.empty_strided(shape, strides, dtype=dtype, device="meta").untyped_storage().nbytes()
        memory, start = fenced(nbytes, at_end=len(slack) % 4 == 0)
        memory.fill_(POISON)
        slack.extend([memory[:start], memory[start + nbytes :]])
        return torch.empty(0, dtype=dtype).set_(storage_in(memory, start, nbytes), 0, shape, strides)

    def take_arena(nbytes):
        return Arena(allocate([nbytes + -nbytes % 64], [1], torch.uint8))

    def intact():
        return all((edge == POISON).all() for edge in slack)

    with mock.patch.dict(SUPPORT, empty_cpu=allocate, empty_pooled=allocate, take_arena=take_arena, give_back=id):
        yield intact


def verified_programs() -> contextlib.AbstractContextManager:
    """Verify each program before and after it is scheduled. Unlike an observer, this leaves the graph cache on."""
    schedule = finishing.schedule

    def verifying(lowered, *args, **kwargs):
        verify(lowered)
        verify(scheduled := schedule(lowered, *args, **kwargs))
        return scheduled

    return mock.patch.object(finishing, "schedule", verifying)
