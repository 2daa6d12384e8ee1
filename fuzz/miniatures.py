"""Targets to which small tensors seem large, so that quick programs meet what is kept for long ones."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from unittest import mock

import stridewise_codegen_numba.tuning
from stridewise import replanning
from stridewise_codegen_numba import NumbaTarget
from stridewise_codegen_triton import TritonTarget

SHRINKING = 4096
SIZES = [
    "THREAD_WORK",
    "TASK_WORK",
    "FEW_ROWS_THREAD_WORK",
    "DIRECT_THREAD_WORK",
    "LEAST_UNROLLED_WORK",
    "FEWEST_UNROLLED_POSITIONS",
    "CACHED_BYTES",
    "UNCACHED_BYTES",
    "SQUARE_TILE_BYTES",
    "SHORTEST_STREAM",
    "LONGEST_UNBANDED",
    "SHORT_STENCIL_LINE",
    "FEWEST_PLAIN_WEIGHTS",
]


class Miniature:
    """Its reductions are cut into blocks, and its results overwrite dead operands."""

    def __init__(self, device, options):
        super().__init__(device, options)
        self.traits = replace(self.traits, least_block=16, largest_planned=self.traits.largest_planned >> 14)
        self.fingerprint = f"a miniature of {self.fingerprint}"


class MiniatureNumba(Miniature, NumbaTarget):
    pass


class MiniatureTriton(Miniature, TritonTarget):
    pass


MINIATURES = {"numba": MiniatureNumba, "triton": MiniatureTriton}


@contextlib.contextmanager
def shrunken_tuning() -> Iterator[None]:
    table = stridewise_codegen_numba.tuning
    with (
        mock.patch.multiple(table, **{name: getattr(table, name) // SHRINKING + 2 for name in SIZES}),
        mock.patch.multiple(replanning, _LEAST_BYTES=0, _LEAST_BYTES_IN_SHORT_ROWS=0),
    ):
        yield
