"""Describes attention and its gradient to the shared routines, with kernels of their own for the pointwise work."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from stridewise_codegen_numba.products.cells import FLOATS
from stridewise_codegen_numba.products.descriptions import multiplier, operand_record
from stridewise_codegen_numba.products.entry import Entry, Parts
from stridewise_codegen_numba.products.epilogue import COLUMN, ROW, STRIDE, Windows, window_axes
from stridewise_codegen_numba.products.geometry import FEW_QUERIES, LINE_FLOATS, LONGEST, NEGLIGIBLE, PLANES
from stridewise_codegen_numba.products.placement import has_even_heads
from stridewise_ir import (
    NO_BAND,
    Apply,
    Attention,
    Axis,
    Band,
    Contraction,
    DType,
    Expr,
    Index,
    IndexValue,
    Kernel,
    Listed,
    Load,
    Op,
    Pointer,
    Reduce,
    Store,
    apply,
    block_lists,
    hint,
    is_nonnegative,
    larger,
    load,
    positions,
    rewrite,
    rewrite_stores,
    stride_along,
    substitute,
    value_range,
    where,
)

_PLACE = (ROW * STRIDE + COLUMN,)


def describe(entry: Entry) -> Parts:
    attention = Attention(entry.kernel.outer, entry.kernel.inner, entry.kernel.stores)
    return (_Forward if attention.is_forward else _Backward)(entry, attention).parts()


def _narrowed(node: Any) -> Any:
    """A window's bounds hide how small a position is, and AVX2 converts no vector of int64."""
    match node:
        case Apply(Op.CAST, (IndexValue() as place,), DType.FLOAT32) if max(map(abs, value_range(place.index))) < 2**31:
            return Apply(Op.CAST, (place.to(DType.INT32),), DType.FLOAT32)
    return node


class _Pass:
    def __init__(self, entry: Entry, attention: Attention, planes: int = 0) -> None:
        self.entry, self.attention = entry, attention
        self.batch, self.group, self.member, self.query, self.key = attention.axes
        self.heads = self.group.extent * self.member.extent
        self.planes = [Pointer(len(entry.kernel.pointers) + n, DType.FLOAT32) for n in range(planes)]
        self.windows = Windows((*entry.kernel.pointers, *self.planes))

    def kernel(self, stores: Sequence[Store], known: Mapping[Any, Any], rows: Axis, columns: Axis, name: str) -> Kernel:
        """Over a window of these two axes. `known` is what the routine has computed."""
        per_group = 1 if rows is self.key else self.member.extent
        axes = window_axes(self.batch.extent, self.group.extent * per_group, rows.extent, columns.extent)
        batch, head, row, column = positions(axes)
        at = {
            self.batch: batch,
            self.group: head // per_group,
            self.member: head % per_group,
            rows: row,
            columns: column,
        }
        return self.windows.kernel(rewrite_stores(rewrite_stores(stores, known, _narrowed), at), axes, name)

    def on_scores(self, stores: Sequence[Store], known: Mapping[Any, Any], name: str) -> str:
        return self.entry.generate(name, self.kernel(stores, known, self.query, self.key, name))

    def operand(self, access: Expr, rows: Axis, columns: Axis | None, is_read: bool = True) -> str:
        """Heads count members too, unless the rows are keys."""
        assert isinstance(access, Load) and isinstance(access.source, Pointer)
        axes = *self.attention.axes, *([] if columns is None else [columns])
        step: dict[Axis | None, Any] = {axis: stride_along(access.address, axis) for axis in axes}
        head = step[self.group if rows is self.key or self.member.extent == 1 else self.member]
        start = substitute(access.address, dict.fromkeys(axes, 0))
        return operand_record(
            self.entry, access.source, (step[self.batch], head, step[rows], step.get(columns, 0)), start, is_read
        )

    def limits(self, band: Band) -> dict[str, Index]:
        return {"low": -LONGEST if band.low is None else band.low, "high": LONGEST if band.high is None else band.high}


class _Forward(_Pass):
    def parts(self) -> Parts:
        entry, attention = self.entry, self.attention
        [dot], [mix], weight = attention.dots, attention.mixes, attention.weight
        assert weight is not None
        [depth], column, queries = dot.over, attention.column(mix), self.query.extent
        values = self.windows.values
        state_end = ROW * STRIDE + STRIDE
        known = {
            mix: load(values, _PLACE),
            attention.total: load(values, [state_end - 2 * LINE_FLOATS]),
            attention.top: load(values, [state_end - LINE_FLOATS]),
        }
        epilogue = self.kernel(attention.stores, known, self.query, column, "epilogue")
        lists = block_lists([weight.body])
        decodes = self._decodes(dot, mix, list(lists))
        fields: dict[str, Any] = {"block_queries": queries}
        if lists:
            for name, (listed, facts) in zip(("scoring", "other"), lists.items()):
                score = substitute(weight.body, facts)
                band = attention.band(score)
                fields[name] = self._scoring(name, score, band if band.is_certain else NO_BAND, listed)[0]
                fields |= {"block_queries": listed.side, "block_keys": listed.size}
        else:
            band = attention.band(weight.body)
            band = NO_BAND if decodes and not band.is_certain else band
            fields["scoring"], fields["mask"] = self._scoring("scoring", weight.body, band)
            if not band.is_certain:
                fields |= {
                    "other": self._scoring("other", weight.body, NO_BAND, may_mask=False)[0],
                    "floor": band.floor,
                }
        if mix.left is not weight:
            fields["reweigh"] = self.on_scores([Store(values, _PLACE, mix.left)], {weight: known[mix]}, "reweigh")
        problem = entry.record(
            "Attention",
            launch=entry.launch(self.windows.epilogue(epilogue)),
            query=self.operand(dot.left, self.query, depth),
            key=self.operand(dot.right, self.key, depth),
            value=self.operand(mix.right, self.key, column),
            sequences=self.batch.extent,
            heads=self.heads,
            heads_per_key=self.member.extent,
            queries=queries,
            keys=self.key.extent,
            key_size=depth.extent,
            value_size=column.extent,
            **fields,
        )

        def in_blocks() -> str:
            return f"{entry.link('attention', 'attention')}({problem}, {multiplier(entry, FLOATS)})"

        if not decodes:
            return entry.parts(in_blocks())
        rows = max(1, hint(self.member.extent * queries))
        height = math.ceil(rows / math.ceil(rows / entry.geometry.tile_queries))
        sizes = {"key_size": hint(depth.extent), "value_size": hint(column.extent), "tile_queries": height}
        decode = f"{entry.link('decoding', 'decode', dot.right.dtype, **sizes)}({problem})"
        if is_nonnegative(FEW_QUERIES - queries):
            return entry.parts(decode)
        return entry.parts(
            f"if {entry.text(queries)} <= {FEW_QUERIES}:", f"    {decode}", "else:", f"    {in_blocks()}"
        )

    def _decodes(self, dot: Contraction, mix: Contraction, lists: Sequence[Listed]) -> bool:
        """A few queries read rows of the cache in place, and all heads of a group read the same ones."""
        for access, axis in (dot.right, dot.over[0]), (mix.right, self.attention.column(mix)):
            if not isinstance(axis.extent, int) or (self.attention.strides(access, axis) or [0])[-1] != 1:
                return False
        is_shared = all(self.member not in x.axes and x.side >= FEW_QUERIES for x in lists)
        return hint(self.query.extent) <= FEW_QUERIES and is_shared and dot.right.dtype is mix.right.dtype

    def _scoring(
        self, name: str, score: Expr, band: Band, listed: Listed | None = None, may_mask: bool = True
    ) -> tuple[str, str | None]:
        """And the mask, if the routines add that themselves: they then skip what it hides."""
        attention, score = self.attention, substitute(score, band.inside)
        fields: dict[str, Any] = self.limits(band)
        scale, mask = attention.scaled_and_masked(score) or (None, None)
        takes_mask = may_mask and listed is None and band.low is None and band.is_certain
        if scale is None or (
            mask is not None and not (takes_mask and mask.dtype.itemsize in (2, 4) and has_even_heads(attention, mask))
        ):
            values, scale, mask = self.windows.values, 1.0, None
            fields["score"] = self.on_scores(
                [Store(values, _PLACE, score)], {attention.dots[0]: load(values, _PLACE)}, name
            )
        if listed is not None:
            [slot], block = listed.over, Axis(self.query.number, self.query.extent // listed.side + 2)
            counts, entries = (substitute(x, {self.query: block * listed.side}) for x in (listed.count, listed.entry))
            fields |= {
                "counts": self._list(counts, block, slot),
                "entries": self._list(entries, block, slot),
                "slots": slot.extent,
            }
        record = self.entry.record("Scoring", scale=float(scale), **fields)
        return record, None if mask is None else self.operand(mask, self.query, self.key)

    def _list(self, access: Load, block: Axis, slot: Axis) -> str:
        assert isinstance(access.source, Pointer)
        axes = self.batch, self.group if self.member.extent == 1 else self.member, block, slot
        strides: list[Any] = [stride_along(access.address, axis) for axis in axes]
        start = substitute(access.address, dict.fromkeys((*axes, self.group), 0))
        return operand_record(self.entry, access.source, strides, start, is_read=False)


class _Backward(_Pass):
    def __init__(self, entry: Entry, attention: Attention) -> None:
        super().__init__(entry, attention, PLANES)

    def parts(self) -> Parts:
        entry, attention = self.entry, self.attention
        known: dict[Expr, Expr] = {dot: load(plane, _PLACE) for dot, plane in zip(attention.dots, self.planes)}
        if found := attention.exponential(attention.terms):
            gap = rewrite([found[1] - found[2]], known, _narrowed)[0]
            known[found[0]] = apply(Op.EXP, where(gap < NEGLIGIBLE, -math.inf, gap))
        terms = list(dict.fromkeys(mix.left for mix in attention.mixes))
        fields: dict[str, Any] = {}
        for name, dot in zip(("dot", "second_dot"), attention.dots):
            query, key = self.operand(dot.left, self.query, dot.over[0]), self.operand(dot.right, self.key, dot.over[0])
            fields[name] = entry.record("Dot", query=query, key=key, size=dot.over[0].extent)
        epilogues = []
        for mix in attention.mixes:
            is_over_keys, column = mix.over == (self.key,), attention.column(mix)
            name = "over_keys" if is_over_keys else "also_over_queries" if "over_queries" in fields else "over_queries"
            kept, summed = (self.query, self.key) if is_over_keys else (self.key, self.query)
            epilogues.append(
                self.kernel(attention.epilogue(mix), {mix: load(self.windows.values, _PLACE)}, kept, column, "epilogue")
            )
            fields[name] = entry.record(
                "Mix",
                operand=self.operand(mix.right, summed, column),
                size=column.extent,
                plane=terms.index(mix.left),
                epilogue=entry.generate(name, epilogues[-1]),
            )
        stores = [Store(plane, _PLACE, term.to(DType.FLOAT32)) for plane, term in zip(self.planes, terms)]
        sums: dict[str, list[Store]] = {"terms": stores, "row_sums": [], "column_sums": []}
        for store in attention.other_stores:
            name, value = "terms", store.value
            for kind, axis, inner in ("column_sums", self.query, ROW), ("row_sums", self.key, COLUMN):
                if store.combine and axis.extent != 1 and stride_along(store.address, axis) == 0:
                    name, value = kind, Reduce(Op.ADD, (inner,), store.value)
            added = load(store.target, store.indices) + value if store.combine else value
            sums[name].append(replace(store, value=added, combine=None))
        fields |= {name: self.on_scores(stores, known, name) for name, stores in sums.items() if stores}
        band = attention.band_of_terms
        if found and not band.is_certain:
            fields |= {"shifts": self.operand(found[2], self.query, None, is_read=False), "floor": band.floor}
        problem = entry.record(
            "AttentionBackward",
            launch=entry.launch(self.windows.epilogue(epilogues[0]), planes=PLANES),
            multiply=multiplier(entry, FLOATS),
            copy_floats=entry.link("packing", "copy", DType.FLOAT32),
            pack_and_multiply=entry.link("packing_tiles", "pack_and_multiply"),
            sequences=self.batch.extent,
            groups=self.group.extent,
            members=self.member.extent,
            queries=self.query.extent,
            keys=self.key.extent,
            widest=reduce(larger, attention.widths),
            parts=attention.batch_parts,
            may_sweep_twice=not attention.other_stores,
            **self.limits(band),
            **fields,
        )
        return entry.parts(f"{entry.link('attention_backward', 'attention_backward')}({problem})")
