"""Describes an attention to the shared routines."""

from __future__ import annotations

import math

from stridewise_codegen_numba.products.cells import Cells
from stridewise_codegen_numba.products.descriptions import (
    multiplier,
    operand_record,
    strides_of,
)
from stridewise_codegen_numba.products.entry import Entry, Parts
from stridewise_codegen_numba.products.epilogue import make_epilogue, window_axes
from stridewise_codegen_numba.products.geometry import FEW_QUERIES
from stridewise_ir import (
    Attention,
    DType,
    Head,
    hint,
    is_nonnegative,
    positions,
)

_FLOATS = Cells(DType.FLOAT32, DType.FLOAT32)


def attention(entry: Entry, form: Attention, head: Head) -> Parts:
    q, k, v, *masks = head.operands
    query, key, value, *mask = (operand_record(entry, x.pointer, strides_of(x)) for x in head.operands)
    axes = window_axes(*(axis.extent for axis in entry.kernel.outer))
    queries, heads_per_key, totals = q.shape[2], q.shape[1] // k.shape[1], head.statistics
    problem = entry.record(
        "Attention",
        launch=entry.launch(make_epilogue(entry.kernel, axes, positions(axes))),
        query=query,
        key=key,
        value=value,
        sequences=q.shape[0],
        heads=q.shape[1],
        heads_per_key=heads_per_key,
        queries=queries,
        keys=k.shape[2],
        key_size=q.shape[3],
        value_size=v.shape[3],
        scale=hint(q.shape[3]) ** -0.5 if form.scale is None else float(form.scale),
        causal=form.causal,
        mask=mask[0] if masks else None,
        statistics=operand_record(entry, totals.pointer, (*totals.strides, 0), is_read=False) if totals else None,
    )

    def in_blocks() -> str:
        return f"{entry.link('attention', 'attention')}({problem}, {multiplier(entry, _FLOATS)})"

    if hint(queries) > FEW_QUERIES or any(x.strides[3] != 1 or not isinstance(x.shape[3], int) for x in (k, v)):
        return entry.parts(in_blocks())
    rows = max(1, hint(heads_per_key * queries))
    height = math.ceil(rows / math.ceil(rows / entry.geometry.tile_queries))
    sizes = {"key_size": hint(k.shape[3]), "value_size": hint(v.shape[3]), "tile_queries": height}
    decode = f"{entry.link('decoding', 'decode', k.pointer.dtype, **sizes)}({problem})"
    if is_nonnegative(FEW_QUERIES - queries):
        return entry.parts(decode)
    return entry.parts(f"if {entry.text(queries)} <= {FEW_QUERIES}:", f"    {decode}", "else:", f"    {in_blocks()}")
