"""Reads a block mask as runs of keys. What it holds is the user's, so none of it is trusted to be in range."""

from __future__ import annotations

from dataclasses import dataclass

from stridewise_codegen_numba.products.native.records import Attention, Scoring
from stridewise_codegen_numba.vectors.annotations import UNSET, Bytes, Int, Record
from stridewise_codegen_numba.vectors.extension import primitive
from stridewise_codegen_numba.vectors.memory import pointer
from stridewise_codegen_numba.vectors.values import int32


@dataclass(kw_only=True)
class Run(Record):
    """Keys from `begin` to `end`. The list goes on at `slot`."""

    begin: int = 0
    end: int = 0
    entries: Bytes = UNSET
    slot: int = 0
    count: int = 0


@primitive
def _read(address: Bytes) -> Int:
    return pointer(address, int32)[0]


def open_list(run: Run, scoring: Scoring, sequence: int, head: int, block: int) -> None:
    counts = scoring.counts
    entries = scoring.entries
    count = _read(
        counts.address + sequence * counts.batch_stride + head * counts.head_stride + block * counts.row_stride
    )
    run.entries = (
        entries.address + sequence * entries.batch_stride + head * entries.head_stride + block * entries.row_stride
    )
    run.slot = 0
    run.count = max(0, min(count, scoring.slots))


def advance(run: Run, problem: Attention, scoring: Scoring) -> bool:
    """Move on to the next blocks that are neighbours, if any are left."""
    run.begin = 0
    run.end = 0
    while run.slot < run.count:
        begin = _read(run.entries + run.slot * scoring.entries.column_stride) * problem.block_keys
        if run.end > 0 and begin != run.end:
            return True
        if 0 <= begin < problem.keys:
            run.begin = run.begin if run.end > 0 else begin
            run.end = min(begin + problem.block_keys, problem.keys)
        run.slot += 1
    return run.end > 0
