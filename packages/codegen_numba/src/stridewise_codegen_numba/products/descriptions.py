"""The records that more than one kind of product fills in."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import starmap

from stridewise_codegen_numba.products.cells import Cells
from stridewise_codegen_numba.products.entry import Entry
from stridewise_ir import (
    Axis,
    Contraction,
    DType,
    Index,
    Load,
    Pointer,
    Tile,
    as_affine,
    ceil_div,
    roots_of,
    substitute,
    walk,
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


def prefetched_records(entry: Entry, axes: Sequence[Axis], at: Sequence[Index]) -> dict[str, str | None]:
    """The first store's matrix and one more of the epilogue's, if they have rows of float32."""
    kernel = entry.kernel

    def record(pointer: object, address: Index) -> str | None:
        found = as_affine(substitute(address, dict(zip(kernel.outer, at, strict=True))), axes)
        if not (found and isinstance(pointer, Pointer) and pointer.dtype is DType.FLOAT32):
            return None
        start, strides = found
        has_rows = start == 0 and strides[-1] == 1 and strides[-2] != 0
        return operand_record(entry, pointer, strides, is_read=False) if has_rows else None

    first, *later = kernel.stores
    nodes = walk(roots_of(kernel.stores), lambda node: isinstance(node, Contraction))
    others = [(x.source, x.address) for x in nodes if isinstance(x, Load) and x.source != first.target]
    others += [(store.target, store.address) for store in later]
    return {"result": record(first.target, first.address), "other": next(filter(None, starmap(record, others)), None)}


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
