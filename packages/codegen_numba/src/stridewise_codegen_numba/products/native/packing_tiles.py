"""Multiplies a `Block` whose operands are still to be copied. The tile that first needs an element copies it.

A tile is bound by its arithmetic, so its loads and stores cost next to nothing, where a pass of their own would not.
"""

from __future__ import annotations

from stridewise_codegen_numba.products.geometry import TALL
from stridewise_codegen_numba.products.native.intrinsics import FLOAT_SIZE, as_floats, ceil_div
from stridewise_codegen_numba.products.native.microkernels import (
    interleaved_tiles,
    tile_that_interleaves,
    tile_that_packs,
)
from stridewise_codegen_numba.products.native.records import Block, Unpacked
from stridewise_codegen_numba.products.native.settings import LANES, PANEL
from stridewise_codegen_numba.vectors.annotations import Floats


def copy_rows(block: Block, unpacked: Unpacked, row: int, rows: int) -> None:
    target = as_floats(block.left + row * block.left_stride)
    source = unpacked.left + FLOAT_SIZE * row
    unpacked.copy(target, block.left_stride // FLOAT_SIZE, source, FLOAT_SIZE, unpacked.left_stride, rows, block.depth)


def multiply_rest(block: Block, unpacked: Unpacked, top: int, bottom: int, column: int) -> None:
    rows = block.rows
    block.first_row = top
    block.rows = bottom
    block.first_column = column
    unpacked.multiply(block)
    block.first_row = block.first_column = 0
    block.rows = rows


def multiply_kept(block: Block, row: int, begin: int, end: int, panel: Floats, vectors: int) -> None:
    interleaved_tiles(block, row, begin, end, panel, vectors)


def pack_and_multiply(block: Block, unpacked: Unpacked) -> None:
    """The block's panels are `PANEL` wide, and whole afterwards. Its rows have room for a square more, and are scratch:

    the first tile's rows are copied there, then each later tile's are interleaved over them, and last come the rest.
    """
    whole = block.columns // PANEL * PANEL
    last_panel = block.panels + whole // PANEL * block.panel_stride
    top = 0
    if unpacked.copies_right:
        top = min(TALL, block.rows)
        if unpacked.copies_left:
            copy_rows(block, unpacked, 0, top)
        panel = block.panels
        for column in range(0, whole, PANEL):
            tile_that_packs(block, column, panel, unpacked.right + FLOAT_SIZE * column, unpacked.right_stride)
            panel += block.panel_stride
        if whole < block.columns:
            source = unpacked.right + FLOAT_SIZE * whole
            rest = block.columns - whole
            unpacked.copy(last_panel, PANEL, source, unpacked.right_stride, FLOAT_SIZE, block.depth, rest)
            multiply_rest(block, unpacked, 0, top, whole)
    if unpacked.copies_left:
        bottom = top + (block.rows - top) // TALL * TALL if whole else top
        for row in range(top, bottom, TALL):
            tile_that_interleaves(block, row, unpacked.left + FLOAT_SIZE * row, unpacked.left_stride)
            multiply_kept(block, row, PANEL, whole, block.panels + block.panel_stride, PANEL // LANES)
            if whole < block.columns:
                multiply_kept(block, row, whole, block.columns, last_panel, ceil_div(block.columns - whole, LANES))
        copy_rows(block, unpacked, bottom, block.rows - bottom)
        top = bottom
    multiply_rest(block, unpacked, top, block.rows, 0)
