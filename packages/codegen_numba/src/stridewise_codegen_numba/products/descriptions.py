"""The records that more than one kind of product fills in."""

from __future__ import annotations

from collections.abc import Sequence

from stridewise_codegen_numba.products.cells import Cells
from stridewise_codegen_numba.products.entry import Entry
from stridewise_ir import (
    Axis,
    DType,
    Index,
    Pointer,
    Tile,
    ceil_div,
    stride_along,
    substitute,
)

DEPTH_UNIT = 16


def operand_record(
    entry: Entry, pointer: Pointer, strides: Sequence[Index], offset: Index = 0, is_read: bool = True
) -> str:
    """`strides` are those of the batch, the head, the row and the column."""
    batch, head, row, column = (stride * pointer.dtype.itemsize for stride in strides)
    return entry.record(
        "Operand",
        address=entry.address(pointer, offset),
        batch_stride=batch,
        head_stride=head,
        row_stride=row,
        column_stride=column,
        element_size=pointer.dtype.itemsize,
        copy=entry.link("packing", "copy", pointer.dtype) if is_read else None,
        pack=entry.link("packing", "pack", pointer.dtype) if is_read else None,
    )


def panel_strides(tile: Tile, batches: Index, depth: Index, columns: Index) -> tuple[Index, ...]:
    return 0 if batches == 1 else ceil_div(columns, tile.block) * tile.block * depth, 0, tile.block, depth


def result_record(entry: Entry, axes: Sequence[Axis], at: Sequence[Index]) -> str | None:
    """The first store's matrix, if it has rows of float32."""
    store = entry.kernel.stores[0]
    address = substitute(store.address, dict(zip(entry.kernel.outer, at, strict=True)))
    strides = [stride for axis in axes if (stride := stride_along(address, axis)) is not None]
    is_plain = len(strides) == len(axes) and substitute(address, dict.fromkeys(axes, 0)) == 0
    if not is_plain or strides[-1] != 1 or store.target.dtype is not DType.FLOAT32:
        return None
    assert isinstance(store.target, Pointer)
    return operand_record(entry, store.target, strides, is_read=False)


def multiplier(entry: Entry, cells: Cells) -> str:
    return entry.link("tiles", "multiply", cells.left, is_offset=cells.is_offset)


def routines_record(
    entry: Entry,
    cells: Cells,
    dtype: DType,
    multiply_patches: str | None = None,
    gathers_panels: bool = False,
    tiles_copy: bool = False,
) -> str:
    """`dtype` is that of the left operand in memory."""
    return entry.record(
        "MatmulRoutines",
        multiply=multiplier(entry, cells),
        dots=entry.link("packing", "dots", dtype),
        copy_floats=entry.link("packing", "copy", DType.FLOAT32),
        pack_and_multiply=entry.link("packing_tiles", "pack_and_multiply") if tiles_copy else None,
        multiply_patches=multiply_patches,
        gather_panels=entry.link("convolution", "gather_panels") if gathers_panels else None,
    )


def strides_of(tile: Tile) -> list[Index]:
    """With 0 for a dimension that has one element."""
    return [0 if n == 1 else stride for n, stride in zip(tile.shape, tile.strides, strict=True)]
