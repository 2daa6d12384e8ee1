"""Multiplies a `Block`, tile by tile."""

from __future__ import annotations

from stridewise_codegen_numba.products.geometry import SHORT, TALL
from stridewise_codegen_numba.products.native.intrinsics import ceil_div
from stridewise_codegen_numba.products.native.microkernels import tiles
from stridewise_codegen_numba.products.native.records import Block, Operand
from stridewise_codegen_numba.products.native.settings import ELEMENT, IS_OFFSET, LANES, PANEL
from stridewise_codegen_numba.vectors.annotations import Bytes, Floats


def multiply_rows(block: Block, row: int, begin: int, end: int, panel: Floats, height: int, vectors: int) -> None:
    tiles(block, row, begin, end, panel, height, vectors, ELEMENT, IS_OFFSET)


def multiply(block: Block) -> None:
    """A tile's rows stay in the first cache while the panels stream past."""
    width = block.panel_width
    whole = block.columns // width
    rest = block.columns - whole * width
    first = block.first_column
    first_panel = block.panels + first // width * block.panel_stride
    row = block.first_row
    while row < block.rows:
        left = block.rows - row
        is_short = left <= SHORT or TALL < left <= 2 * SHORT or block.depth_stride != PANEL
        height = SHORT if is_short else TALL
        if first < whole * width:
            multiply_rows(block, row, first, whole * width, first_panel, height, width // LANES)
        if rest:
            panel = block.panels + whole * block.panel_stride
            multiply_rows(block, row, whole * width, block.columns, panel, height, ceil_div(rest, LANES))
        row += height


def plan_prefetch(block: Block, start: Bytes, run: int, stride: int, runs: int, turns: int) -> None:
    """Have the next `turns` turns of the tiles' loops prefetch `runs` runs of memory."""
    if run * runs == 0:
        run = 0
    elif run == stride:
        run *= runs
        runs = 1
    block.ahead = start
    block.ahead_end = start + max(1, run)
    block.ahead_run = run
    block.ahead_stride = stride
    block.ahead_pace = ceil_div(run, max(1, turns // max(1, runs)))


def prefetch_operand(block: Block, operand: Operand, start: Bytes, rows: int, columns: int, turns: int) -> None:
    """Prefetch a block of an operand, along whichever way it is contiguous."""
    if operand.column_stride == operand.element_size:
        plan_prefetch(block, start, columns * operand.element_size, operand.row_stride, rows, turns)
    else:
        plan_prefetch(block, start, rows * operand.element_size, operand.column_stride, columns, turns)
