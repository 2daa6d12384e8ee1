"""Multiplies `Patches` by the panels of a `Block`, tile by tile."""

from __future__ import annotations

from stridewise_codegen_numba.products.geometry import SHORT, TALL, UNROLL, Geometry
from stridewise_codegen_numba.products.native.intrinsics import FLOAT_SIZE, as_floats, ceil_div
from stridewise_codegen_numba.products.native.microkernels import (
    Prefetcher,
    Variable,
    deposit,
    hidden,
    loop,
    pinned,
    when,
    zero_sums,
)
from stridewise_codegen_numba.products.native.records import Block, Patches
from stridewise_codegen_numba.products.native.settings import IS_DEPTHWISE, LANES, PANEL
from stridewise_codegen_numba.vectors.annotations import Floats, Int, Words
from stridewise_codegen_numba.vectors.arithmetic import fma
from stridewise_codegen_numba.vectors.extension import primitive
from stridewise_codegen_numba.vectors.memory import load, prefetch_to_write
from stridewise_codegen_numba.vectors.values import Value


def _tile(
    block: Block, patches: Patches, rows: Words, column: Value, panel: Floats, shape: tuple[int, int], is_depthwise: int
) -> None:
    code, (height, vectors) = column.code, shape
    geometry = Geometry.of(code.machine)
    lanes, width = geometry.lanes, geometry.panel if vectors == geometry.vectors else block.panel_width
    left = block.left + (column * FLOAT_SIZE if is_depthwise else 0)
    sources, numbers = [left + rows[2 * r] for r in range(height)], [rows[2 * r + 1] for r in range(height)]
    last_lanes, step = block.columns - column - (vectors - 1) * lanes, patches.step
    sums = zero_sums(code, height, vectors)

    def add_products() -> None:
        across = [load(line.get() + c * lanes, lanes) for c in range(vectors)]
        for source, totals in zip(sources, sums, strict=True):
            at = as_floats(source + offset.get())
            if is_depthwise:
                factors = [
                    load(at + c * lanes, lanes, last_lanes if c == vectors - 1 else None) for c in range(vectors)
                ]
            else:
                factors = [load(at).widen(lanes)] * vectors
            for total, factor, x in zip(totals, factors, across, strict=True):
                total.set(pinned(fma(factor, x, total.get())))
        line.set(line.get() + width)
        offset.set(hidden(offset.get() + step))

    with when(block.results_stride != 0):
        for number in numbers:
            prefetch_to_write(as_floats(block.results + number * block.results_stride) + column, vectors * lanes)
    is_unrolled = height == TALL
    prefetcher = Prefetcher(block, 1 if lanes < 16 or vectors == 1 else UNROLL)
    with loop(0, 3 * patches.segment_count, 3) as position:
        segment = patches.segments + position
        offset, line, depth = Variable(segment[0]), Variable(panel + segment[1] * width), segment[2]
        whole = depth & -UNROLL if is_unrolled else 0
        if is_unrolled:
            with loop(0, whole, UNROLL):
                for turn in range(UNROLL):
                    prefetcher.step(turn)
                    add_products()
                prefetcher.end_turn()
        with loop(whole, depth, 1):
            prefetcher.lone_step()
            add_products()
    prefetcher.save()
    corners = [block.sums + number * block.sums_stride + column for number in numbers]
    deposit(block, corners, [[total.get() for total in totals] for totals in sums])


@primitive
def _any_tile(
    block: Block,
    patches: Patches,
    rows: Words,
    column: Int,
    panel: Floats,
    height: Int,
    vectors: Int,
    is_depthwise: int,
) -> None:
    for tall in range(1, (1 if is_depthwise else TALL) + 1):
        with when(height == tall):
            for wide in range(1, Geometry.of(column.code.machine).vectors + 1):
                with when(vectors == wide):
                    _tile(block, patches, rows, column, panel, (tall, wide), is_depthwise)


def multiply_tiles(block: Block, patches: Patches) -> None:
    """A tile's rows stay in the first cache while the panels stream past."""
    row = 0
    while row < patches.row_count and (patches.segment_count or not block.accumulate):
        left = patches.row_count - row
        height = SHORT if TALL < left <= 2 * SHORT else min(left, TALL)
        panel = block.panels
        for column in range(0, block.columns, PANEL):
            vectors = ceil_div(min(PANEL, block.columns - column), LANES)
            _any_tile(block, patches, patches.rows + 2 * row, column, panel, height, vectors, IS_DEPTHWISE)
            panel += block.panel_stride
        row += height
