"""Writes one pass of attention as a Triton function."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from stridewise_ir import (
    Apply,
    Axis,
    Const,
    Contraction,
    DType,
    Expr,
    Listed,
    Load,
    Op,
    Store,
    ceil_div,
    stride_along,
    substitute,
    walk,
    where,
)

from ..nest import axes_of
from ..operators import filled
from ..source import Source, begin, finish
from ..values import Piece, Setting, Values
from ..variants import Variant
from .passes import Pass
from .splits import SPLIT
from .streams import FIRST_ROW, Stream, Tile

_LOG2_E = math.log2(math.e)
_GRID = "batch", "group", "member"
_DEPTH = Axis(-4, 1 << 20)


def write_pass(own: Pass, variant: Variant, setting: Setting) -> Source:
    values = Values(own.nest(own.attention.stores), variant, setting)
    begin(values, setting)
    _Writer(values, own, setting).write()
    return replace(finish(values, setting), by_warps=not own.suits_warp_groups(variant))


class _Writer:
    def __init__(self, values: Values, own: Pass, setting: Setting) -> None:
        self._values, self._own, self._setting, self._attention = values, own, setting, own.attention
        self._tiling = values.variant.tiling
        weight = self._attention.weight
        self._score = None if weight is None else _unscaled(weight.body)[0]
        self._scale = 1.0 if weight is None else _unscaled(weight.body)[1]
        self._sides = [] if weight is not None else self._attention.other_stores
        self._held: dict[Contraction, list[str]] = {}
        self._sums: dict[Contraction | Store, list[str]] = {}
        self._starts: dict[tuple[Expr, Axis], list[str]] = {}

    def write(self) -> None:
        values, own, attention = self._values, self._own, self._attention
        batch, _, member, *_ = attention.axes
        self._locate()
        with self._over(batch, own.grid[batch]):
            self._held = {dot: self._own_tiles(own.operands(dot)[0], dot.over[0]) for dot in attention.dots}
            for mix in attention.mixes:
                self._sums[mix] = [self._zeros(width) for _, width in self._own.pieces(attention.column(mix))]
            if attention.is_forward:
                values.line(f'top = tl.full([{self._tiling.rows}, 1], float("-inf"), tl.float32)')
                values.line(f"total = tl.zeros([{self._tiling.rows}, 1], tl.float32)")
            with self._over(member, 1 if own.by_keys else member.extent):
                self._prepare()
                for tile in Stream(values, own).tiles():
                    self._take(tile)
                for store in (x for x in self._sides if x in self._sums):
                    self._add(values, store, self._sums[store][0], None)
            self._write_results()

    @contextmanager
    def _over(self, axis: Axis, step: Any) -> Iterator[None]:
        """A loop over those of its positions that programs do not share out."""
        values, name = self._values, _GRID[axis.number]
        if step == axis.extent:
            yield
            return
        first = values.text(axis) if axis in self._own.grid else values.typed(0)
        with values.block(f"for each_{name} in range({first}, {values.typed(axis.extent)}, {step})"):
            values.define(axis, values.name(name, f"tl.cast(each_{name}, {values.index_type})"))
            yield

    def _locate(self) -> None:
        """Late queries and early keys have the most to do under a causal mask, so they start first."""
        values, own, rows = self._values, self._own, self._tiling.rows
        tiles, split = own.tile_count(rows), Axis(SPLIT, own.splits)
        order = [(_GRID[axis.number], axis, count) for axis, count in own.grid.items()]
        order.insert(own.slow_axes, ("tile", FIRST_ROW, tiles))
        for name, axis, count in reversed([*order, ("split", split, own.splits)]):
            size = values.operand(count)
            values.line(
                f"{name} = {values.typed(0)}"
                if count == 1
                else f"program, {name} = program // {size}, program % {size}"
            )
            values.define(axis, name)
        if not own.by_keys and tiles != 1:
            values.line(f"tile = {values.operand(tiles - 1)} - tile")
        stop, is_whole = values.text(own.rows.extent), own.rows.extent % rows == 0
        if own.listed is None or own.is_packed or own.listed.side % rows == 0:
            values.line(f"start = tile * {rows}")
        else:
            side, each = own.listed.side, ceil_div(own.listed.side, rows)
            values.line(f"start = tile // {each} * {side} + tile % {each} * {rows}")
            stop, is_whole = f"tl.minimum((tile // {each} + 1) * {side}, {stop})", False
        values.line(f"stop = tl.minimum(start + {rows}, {stop})")
        values.line(f"row = start + tl.arange(0, {rows})[:, None]")
        values.line(f"lane = tl.arange(0, {self._tiling.width}).to({values.index_type})")
        values.define(FIRST_ROW, "start")
        values.define(own.rows, "row")
        values.row_mask = None if is_whole else values.name("present", "row < stop")

    def _zeros(self, width: int) -> str:
        return self._values.name("sums", f"tl.zeros([{self._tiling.rows}, {width}], tl.float32)")

    def _along_head(self, axis: Axis, start: int, width: int) -> tuple[str, str | None]:
        """The positions of a piece of a head, and those of them that exist if not all do."""
        lanes = f"({start} + tl.arange(0, {width}).to({self._values.index_type}))[None, :]"
        is_whole = isinstance(axis.extent, int) and start + width <= axis.extent
        return lanes, None if is_whole else f"({lanes} < {self._values.text(axis.extent)})"

    def _addresses(self, access: Expr, axis: Axis, down: str | None) -> list[str]:
        """For each piece of a head: its pointers in the program's own rows, or else in the rows `down`."""
        assert isinstance(access, Load)
        values, across = self._values, self._own.across
        row = values.operand(substitute(access.address, {axis: 0, across: 0}))
        if down is not None:
            row += f" + {down} * {values.operand(stride_along(access.address, across))}"
        step, rows = (
            values.operand(stride_along(access.address, axis)),
            self._tiling.width if down else self._tiling.rows,
        )
        offsets = (
            (f"{row} + {self._along_head(axis, *piece)[0]} * {step}", piece[1]) for piece in self._own.pieces(axis)
        )
        return [f"tl.broadcast_to({access.source} + ({offset}), [{rows}, {width}])" for offset, width in offsets]

    def _load(self, addresses: Sequence[str], axis: Axis, rows: str | None) -> list[str]:
        masks = (
            " & ".join(filter(None, [rows, self._along_head(axis, *piece)[1]])) for piece in self._own.pieces(axis)
        )
        loads = (f"tl.load({at}, {mask}, 0.0)" if mask else f"tl.load({at})" for at, mask in zip(addresses, masks))
        return [self._values.name("x", text) for text in loads]

    def _own_tiles(self, access: Load, axis: Axis) -> list[str]:
        return self._load(self._addresses(access, axis, None), axis, self._values.row_mask)

    def _prepare(self) -> None:
        """What is the same for all tiles."""
        values, own, attention = self._values, self._own, self._attention
        streamed = [(own.operands(dot)[1], dot.over[0]) for dot in attention.dots]
        for access, axis in (*streamed, *((mix.right, attention.column(mix)) for mix in attention.mixes)):
            if (key := _whichever_head(access, axis)) not in self._starts:
                self._starts[key] = [values.name("at", text) for text in self._addresses(access, axis, "lane[:, None]")]
        for node in walk(attention.terms, lambda node: isinstance(node, Contraction | Listed)):
            if isinstance(node, Load) and own.across not in node.axes:
                values.text(node)
        for store in self._sides:
            if store.combine and own.across not in axes_of(store.address):
                self._sums[store] = [self._zeros(1)]

    def _take(self, tile: Tile) -> None:
        outer, own, attention = self._values, self._own, self._attention
        exist = tile.stop and outer.name("exist", f"{tile.first} + lane < {tile.stop}")
        loaded: dict[Any, list[str]] = {}

        def streamed(access: Any, axis: Axis) -> list[str]:
            if (key := _whichever_head(access, axis)) not in loaded:
                step = outer.operand(stride_along(access.address, own.across))
                addresses = [f"{start} + {tile.first} * {step}" for start in self._starts[key]]
                loaded[key] = self._load(addresses, axis, exist and f"{exist}[:, None]")
            return loaded[key]

        def known(value: Expr) -> Expr:
            return substitute(value, tile.facts)  # type: ignore[no-any-return]

        terms = [known(mix.left).to(mix.right.dtype) for mix in attention.mixes]
        sides = [
            replace(x, value=known(x.value if x.mask is None or not x.combine else where(x.mask, x.value, 0)))
            for x in self._sides
        ]
        score = None if self._score is None else known(self._score)
        rounded = [x.to(own.dtype) for x in (*terms, *(x.value for x in sides), *([] if score is None else [score]))]
        values = self._values_for([Store(own.kernel.pointers[0], (0,), x) for x in rounded])
        piece = Piece(self._tiling.width, exist and f"{exist}[None, :]")
        values.define(own.across, values.name("across", f"({tile.first} + lane)[None, :]"), piece)

        def take_dot(dot: Contraction) -> None:
            sums = None
            for held, passing in zip(self._held[dot], streamed(own.operands(dot)[1], dot.over[0])):
                sums = values.name("dots", _dot(held, f"tl.trans({passing})", sums, dot.right.dtype))
            values.define(dot, str(sums), piece)

        def visible(value: Expr, otherwise: float = 0.0) -> str:
            text = values.broadcast(values.text(value, piece), value.axes, piece)
            return (
                values.name("v", f"tl.where({piece.mask}, {text}, {filled(otherwise, value.dtype)})")
                if piece.mask
                else text
            )

        for dot in attention.dots:
            take_dot(dot)
        if score is not None and attention.weight is not None:
            weights, fading = f"weights_{tile.first}", f"fading_{tile.first}"
            scores = visible(score, -math.inf)
            step = f"top, total, {scores}, {self._scale * _LOG2_E!r}"
            values.line(f"top, total, {weights}, {fading} = sw.attend_step({step})")
            values.define(known(attention.weight), weights, piece)
            for sums in self._sums[attention.mixes[0]]:
                values.line(f"{sums} *= {fading}")
        elif found := attention.exponential([*terms, *(x.value for x in sides)]):
            exponent = values.operand(found[1] - found[2], piece)
            values.define(found[0], values.name("weights", f"sw.exp2({exponent} * {_LOG2_E!r})"), piece)
        for mix, term in sorted(zip(attention.mixes, terms), key=lambda pair: len(walk([pair[1]]))):
            left = values.name("terms", values.text(term, piece) if mix.left is attention.weight else visible(term))
            for sums, right in zip(self._sums[mix], streamed(mix.right, attention.column(mix))):
                values.line(f"{sums} = {_dot(left, right, sums, term.dtype)}")
        for store, side in zip(self._sides, sides):
            if not store.combine:
                values.store(side, piece)
            elif store in self._sums:
                values.line(f"{self._sums[store][0]} += tl.reduce({visible(side.value)}, 1, sw.add, keep_dims=True)")
            else:
                self._add(
                    values, store, values.broadcast(values.text(side.value, piece), side.value.axes, piece), piece
                )

    def _add(self, values: Values, store: Store, terms: str, piece: Piece | None) -> None:
        """Atomically, which needs no wait for what was there."""
        masks = [values.row_mask, piece.mask if piece else None]
        if self._own.rows not in axes_of(store.address):
            terms = f"tl.where({values.row_mask}, {terms}, 0.0)" if values.row_mask else terms
            terms, masks[0] = values.name("v", f"tl.reduce({terms}, 0, sw.add, keep_dims=True)"), None
        else:
            terms = values.name("v", terms)
        address = f"tl.broadcast_to({store.target} + {values.operand(store.address, piece)}, {terms}.shape)"
        values.line(f'tl.atomic_add({address}, {terms}, {" & ".join(filter(None, masks)) or None}, sem="relaxed")')

    def _values_for(self, stores: Sequence[Store], columns: Axis | None = None) -> Values:
        outer = self._values
        values = Values(self._own.nest(stores, columns), outer.variant, self._setting)
        values.continue_after(outer)
        values.row_mask = outer.row_mask
        return values

    def _write_results(self) -> None:
        attention = self._attention
        for mix in attention.mixes:
            column, rows = attention.column(mix), attention.other_stores if attention.is_forward else []
            for sums, (start, width) in zip(self._sums[mix], self._own.pieces(column)):
                if start == 0 or column not in mix.axes:  # such a mix would be remembered at the last piece's width
                    values = self._values_for([*attention.epilogue(mix), *rows], column)
                    if attention.is_forward:
                        values.define(attention.top, values.name("v", f"top * {self._scale!r}"))
                        values.define(attention.total, "total")
                lanes, mask = self._along_head(column, start, width)
                piece = Piece(width, mask)
                values.define(column, values.name("column", lanes), piece)
                values.define(mix, sums, piece)
                for store in attention.epilogue(mix):
                    values.store(store, piece)
            for store in rows:
                values.store(store, None)


def _whichever_head(access: Expr, axis: Axis) -> tuple[Expr, Axis]:
    """The same for a dot and a mix that read one tensor."""
    return substitute(access, {axis: _DEPTH}), Axis(_DEPTH.number, axis.extent)


def _dot(left: str, right: str, sums: str | None, dtype: DType) -> str:
    """Three products of 11 bits make one of float32."""
    precision = ', input_precision="tf32x3"' if dtype is DType.FLOAT32 else ""
    return f"tl.dot({left}, {right}{f', {sums}' if sums else ''}{precision})"


def _unscaled(score: Expr) -> tuple[Expr, float]:
    """A last factor can wait until the largest score has been taken away, and then costs nothing."""
    match score:
        case Apply(Op.MUL, (rest, Const() as factor) | (Const() as factor, rest)) if 2**-20 < factor.value < 2**20:
            return rest, factor.value
        case Apply(Op.WHERE, (test, shown, Const() as hidden)) if hidden.value == -math.inf:
            rest, scale = _unscaled(shown)
            return where(test, rest, hidden), scale
    return score, 1.0
