"""The loops that multiply, as Numba source whose entry is `tasks(begin, end, args)`.

They fill a contraction's sums from its weights and from the copy of its small operand. `args` holds the address of the
faults, those of the copy and of the sums, the number of columns, and then the weights' own pointers and numbers.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from stridewise_codegen_numba import tuning
from stridewise_codegen_numba.few_rows.emitter import WeightEmitter
from stridewise_codegen_numba.few_rows.lanes import LANE, lane_pattern
from stridewise_codegen_numba.few_rows.plan import RowsPlan
from stridewise_codegen_numba.few_rows.tables import Lookup, unpacked
from stridewise_codegen_numba.generator import module
from stridewise_codegen_numba.generator.emitter import Lanes, Term, call
from stridewise_codegen_numba.generator.loops import loop
from stridewise_codegen_numba.generator.printing import element, literal
from stridewise_codegen_numba.machine import LINE_BYTES
from stridewise_ir import (
    Axis,
    Expr,
    Index,
    Load,
    Node,
    Pointer,
    Scalar,
    Symbol,
    ceil_div,
    hint,
    larger,
    load,
    masked,
    nonnegative,
    product,
    rewrite,
    smaller,
    stride_along,
    substitute,
    terms,
    total,
    unflatten,
    walk,
    where,
)

_IMPORT = "from stridewise_codegen_numba.few_rows.primitives import *"
_BEGIN, _END, _COLUMNS, _UNKNOWN = (
    Symbol(f"tiles_{name}", 0, None, 1024) for name in ("begin", "end", "columns", "any")
)
_BAND_BYTES = 128 << 10
_PAGE_BYTES = 4096
_SUMS_BYTES = 64 << 10


@dataclass(frozen=True)
class Tiles:
    """`source` needs `pointers`, each moved by so many elements, and `numbers`. It runs `count` tasks."""

    source: str
    pointers: tuple[tuple[Pointer, int], ...]
    numbers: tuple[Symbol | Scalar, ...]
    count: Index


def write_tiles(plan: RowsPlan) -> Tiles:
    """Equal layers, and the pieces of a wide one, get the same source."""
    starts: dict[Pointer, int] = {}
    for node in walk([plan.operands.weight]):
        if isinstance(node, Load) and isinstance(node.source, Pointer):
            start = dict(terms(node.address)).get((), 0)
            starts[node.source] = min(start, starts.get(node.source, start))

    def moved(node: Node) -> Node:
        if not isinstance(node, Load) or not isinstance(node.source, Pointer):
            return node
        return load(node.source, [node.address - starts[node.source]], node.mask)

    [weight] = rewrite([plan.operands.weight], rule=moved)
    numbers = [n for n in walk([weight, *(axis.extent for axis in plan.axes)]) if isinstance(n, Symbol | Scalar)]
    writer = (_Dots if plan.along_depth else _Updates)(plan, weight, list(starts), numbers)
    count = product(writer.parts) * ceil_div(plan.operands.column.extent, plan.task_columns)
    return Tiles(writer.source(), tuple(starts.items()), tuple(numbers), count)


def _stride(access: Load, axis: Index) -> Index:
    """0 where it is not fixed. To work out a later address, indices might be loaded from beyond their end."""
    stride = stride_along(access.address, axis) if isinstance(axis, Axis) else None
    return 0 if stride is None else stride


class _Writer:
    """A part is a span of the depth, a batch and a pass over the rows. A thread takes a range of a part's columns."""

    def __init__(self, plan: RowsPlan, weight: Expr, pointers: list[Pointer], numbers: list[Symbol | Scalar]) -> None:
        self.plan, self.weight = plan, weight
        self.batch, self.row, self.column, self.depth = plan.axes
        self.height, self.width = plan.tile
        self.parts = plan.splits, self.batch.extent, ceil_div(plan.operands.rows, plan.rows_a_pass)
        self.factors, self.sums = Pointer(-1, plan.dtype), Pointer(-2, plan.operands.accumulator)
        self.code = code = WeightEmitter()
        self._axis_numbers = iter(range(LANE + 2, 2 * LANE))
        code.parameters.update({_BEGIN: Term("begin"), _END: Term("end"), "faults": Term("pointer(args[0], int64)")})
        for slot, x in enumerate([self.factors, self.sums, _COLUMNS, *pointers, *numbers], 1):
            if isinstance(x, Scalar):
                code.parameters[x] = call("load", call("pointer", f"args + {slot}", element(x.dtype)))
            else:
                word = f"args[{slot}]"
                code.parameters[x] = call("pointer", word, element(x.dtype)) if isinstance(x, Pointer) else Term(word)
        code.define(plan.lane, Term("0"))
        code.lanes = Lanes(plan.lane, plan.lanes)

    def source(self) -> str:
        plan, each = self.plan, larger(ceil_div(_COLUMNS, self.plan.task_columns), 1)
        with self.loop(product(self.parts), _BEGIN // each, ceil_div(_END, each), "part") as part:
            split, batch, rows = unflatten(part, self.parts)
            self.weight = substitute(self.weight, {self.batch: self.named(self.batch.extent, batch, "batch")})
            tiles, each_pass = plan.padded_rows // self.height, plan.rows_a_pass // self.height
            self.row_tiles = tiles, rows * each_pass, smaller((rows + 1) * each_pass, tiles)
            self.factor_rows = batch * plan.padded_rows
            self.sums_rows = (split * self.batch.extent + batch) * plan.padded_rows
            blocks = ceil_div(self.depth.extent, plan.block)
            span = ceil_div(blocks, plan.splits)
            first = self.named(None, larger(_BEGIN - part * each, 0), "first")
            last = self.named(None, smaller(_END - part * each, each), "last")
            self.multiply(first, last, split * span, smaller((split + 1) * span, blocks))
        return module(("def tasks(begin, end, args):", self.code.scopes[0].lines), imports=[_IMPORT])

    def multiply(self, first: Index, last: Index, first_block: Index, last_block: Index) -> None:
        """These tasks, over these blocks of the depth."""
        raise NotImplementedError

    def axis(self, extent: Index | None) -> Axis:
        return Axis(next(self._axis_numbers), _UNKNOWN if extent is None else extent)

    def named(self, extent: Index | None, index: Index, name: str) -> Index:
        """The index as a variable, which is known to be below `extent`."""
        if isinstance(index, int):
            return index
        axis = self.axis(extent)
        self.code.define(axis, self.code.variable(self.code.index(index), name))
        return axis

    @contextmanager
    def loop(self, extent: Index | None, start: Index, stop: Index, name: str) -> Iterator[Axis]:
        with loop(self.code, axis := self.axis(extent), (start, stop), name=name):
            yield axis

    def vectors(self, positions: Sequence[tuple[Index, Index]], inside: Sequence[Expr] = ()) -> list[Expr]:
        """The weights at these columns and depths, or zero where they are not `inside`."""
        weights = [substitute(self.weight, {self.column: n, self.depth: k}).to(self.plan.dtype) for n, k in positions]
        if inside:
            weights = [where(mask, masked(weight, mask), 0) for weight, mask in zip(weights, inside, strict=True)]
        return unpacked(weights, self.plan.lane, self.plan.machine)

    def accumulate(self, weights: Sequence[Expr], tile: Index, depth: Index, sums: list[list[Term]]) -> None:
        """Multiply a vector of weights for each accumulator by the small operand, in each row of a tile."""
        code = self.code
        named = [code.variable(code.value(weight), "weight", code.depth) for weight in weights]
        for row, totals in enumerate(sums):
            at = (self.factor_rows + tile * self.height + row) * self.plan.factor_pitch + depth
            factor = code.value(load(self.factors, [at]))
            for weight, running in zip(named, totals, strict=True):
                code.line(f"{running.text} = {call('multiply_add', weight, factor, running).text}")
        if self.height <= 2 and self.plan.machine.registers < 32:
            for running in itertools.chain(*sums):
                code.line(f"{running.text} = {call('pinned', running).text}")

    def streams(self, weights: Sequence[Expr], along: Axis) -> list[Load]:
        """The loads that move on with that axis, those of tables included."""
        tables = [node.table for node in walk(weights) if isinstance(node, Lookup)]
        loads = (node for node in walk([*weights, *tables]) if isinstance(node, Load) and node.mask is None)
        return [x for x in loads if along in x.axes and lane_pattern(x.address, self.plan.lane)]

    def prefetch(self, loads: Sequence[Load], ahead: Sequence[Index], level: int) -> None:
        """Ask for each line of those loads, so many elements further on."""
        lines: dict[tuple[object, Index, int], tuple[Load, Index]] = {}
        for access, distance in zip(loads, ahead, strict=True):
            offset = dict(terms(access.address)).get((), 0)
            line = access.source, access.address - offset, offset * access.dtype.itemsize // LINE_BYTES
            lines.setdefault(line, (access, distance))
        for access, distance in lines.values():
            address = substitute(access.address, {self.plan.lane: 0}) + distance
            self.code.line(call("prefetch", self.code.place(access.source, address), level).text)


class _Dots(_Writer):
    """Vectors along the depth. A tile's columns lie far apart, so that each is one long stream through memory."""

    def multiply(self, first: Index, last: Index, first_block: Index, last_block: Index) -> None:
        plan, count = self.plan, last - first
        self.blocks = first_block, last_block
        span_bytes = max(hint(self.depth.extent) * plan.cross_period * plan.weight_bytes / plan.splits, 1)
        if self.row_tiles[0] == 1:
            self.turns_ahead = math.ceil(tuning.WEIGHT_PREFETCH_BYTES / span_bytes)
            with self.loop(None, 0, count, "turn") as turn:
                self._tile(first, count, turn, 0)
            return
        # A band of weights waits in the second cache while each tile of rows has its time in the first.
        self.turns_ahead = each = math.ceil(_BAND_BYTES * plan.cross_period / (self.width * span_bytes))
        with (
            self.loop(None, 0, ceil_div(count, each), "band") as band,
            self.loop(*self.row_tiles, "tile") as tile,
            self.loop(None, band * each, smaller(band * each + each, count), "turn") as turn,
        ):
            self._tile(first, count, turn, tile)

    def _tile(self, first: Index, count: Index, turn: Index, tile: Index) -> None:
        plan, code, packed = self.plan, self.code, self.plan.cross_period
        streams, length = self.width // packed, self.depth.extent
        # The last columns are repeated to fill the last tiles.
        units = (smaller(first * streams + n * count + turn, _COLUMNS // packed - 1) for n in range(streams))
        self.units = [self.named(self.column.extent // packed, unit, "column") for unit in units]
        columns = [packed * unit + field for unit in self.units for field in range(packed)]
        zero = Term(literal(0, self.sums.dtype, True, plan.machine.vector_bytes // self.sums.dtype.itemsize))
        sums = [[code.variable(zero, "sum", code.depth) for _ in columns] for _ in range(self.height)]
        whole, (start, stop) = length // plan.block, self.blocks
        if whole != 0:
            with self.loop(whole, start, smaller(stop, whole), "block") as block:
                self._block(columns, tile, sums, block)
        if length % plan.block != 0:
            with self.loop(whole + 1, larger(start, whole), stop, "rest") as block:
                self._block(columns, tile, sums, block, is_cut=True)
        self._store(columns, tile, sums)

    def _block(
        self, columns: list[Index], tile: Index, sums: list[list[Term]], block: Axis, is_cut: bool = False
    ) -> None:
        plan, start = self.plan, block * self.plan.block
        depths = plan.vectors(start, plan.block // plan.step)
        positions = [(column, depth) for depth in depths for column in columns]
        weights = self.vectors(positions, [nonnegative(self.depth.extent - 1 - k) for _, k in positions if is_cut])
        loads = self.streams(weights, block)
        if plan.splits == 1 and tile == 0:  # each column follows the one before, and the hardware keeps up with scales
            loads = [x for x in loads if plan.lane in x.axes]
            self.prefetch(loads, [tuning.WEIGHT_PREFETCH_BYTES // x.dtype.itemsize for x in loads], 1)
        else:
            self.prefetch(loads, [self._ahead(access, tile, block) for access in loads], 1 if tile == 0 else 2)
        for number in range(len(depths)):
            these = weights[number * self.width : (number + 1) * self.width]
            self.accumulate(these, tile, start + number * plan.lanes + plan.lane, sums)

    def _ahead(self, access: Load, tile: Index, block: Axis) -> Index:
        """How far it is to what a later turn loads. The tiles of rows each fetch a share, so memory is never idle."""
        across = total(_stride(access, unit) for unit in self.units)
        (start, stop), (_, top, bottom) = self.blocks, self.row_tiles
        shared = block if tile == 0 else start + ((tile - top) * (stop - start) + block - start) // (bottom - top)
        return across * self.turns_ahead + _stride(access, block) * (shared - block)

    def _store(self, columns: list[Index], tile: Index, sums: list[list[Term]]) -> None:
        code, lanes = self.code, self.plan.machine.vector_bytes // self.sums.dtype.itemsize
        rows = [(self.sums_rows + tile * self.height + row) * _COLUMNS for row in range(self.height)]
        places = [(row + column, x) for row, totals in zip(rows, sums) for column, x in zip(columns, totals)]
        for start in range(0, len(places), lanes):
            group = places[start : start + lanes]
            totals = code.variable(call("totals", *(x for _, x in group)), "totals", code.depth)
            for position, (address, _) in enumerate(group):
                code.line(call("store", code.place(self.sums, address), call("lane", totals, position)).text)


class _Updates(_Writer):
    """Vectors along the columns. A few rows of weights at a time are streamed past the sums, which wait in a cache."""

    def multiply(self, first: Index, last: Index, first_block: Index, last_block: Index) -> None:
        plan, code, width = self.plan, self.code, self.plan.task_columns
        rows = min(max(hint(plan.padded_rows), 1), plan.rows_a_pass)
        each = math.ceil(_SUMS_BYTES / (rows * width * self.sums.dtype.itemsize))
        whole = self.column.extent // width
        with self.loop(None, 0, ceil_div(last - first, each), "band") as band:
            start = self.named(None, first + band * each, "start")
            stop = self.named(None, smaller(start + each, last), "stop")
            _, top, bottom = self.row_tiles
            with self.loop(None, top * self.height, bottom * self.height, "row") as row:
                place = code.place(self.sums, (self.sums_rows + row) * plan.sums_pitch + start * width)
                zero = literal(0, self.sums.dtype, True, plan.lanes)
                code.line(call("fill", place, zero, code.index((stop - start) * width)).text)
            with self.loop(ceil_div(self.depth.extent, plan.block), first_block, last_block, "block") as block:
                if whole != 0:
                    with self.loop(whole, start, smaller(stop, whole), "strip") as strip:
                        self._tile(strip * width, block)
                if self.column.extent % width != 0:
                    with self.loop(whole + 1, larger(start, whole), stop, "rest") as strip:
                        self._tile(strip * width, block, is_cut=True)

    def _tile(self, start: Index, block: Axis, is_cut: bool = False) -> None:
        plan, code, packed = self.plan, self.code, self.plan.cross_period
        columns = plan.vectors(start, self.width // plan.period)
        turns = plan.block // packed
        left = (
            turns
            if self.depth.extent % plan.block == 0
            else smaller(self.depth.extent // packed - block * turns, turns)
        )
        with self.loop(*self.row_tiles, "tile") as tile:
            rows = [(self.sums_rows + tile * self.height + row) * plan.sums_pitch + start for row in range(self.height)]
            places = [[code.place(self.sums, row + n * plan.lanes) for n in range(self.width)] for row in rows]
            sums = [[code.variable(call("load", x, plan.lanes), "sum", code.depth) for x in row] for row in places]
            with self.loop(turns, 0, left, "turn") as turn:
                depths = [block * plan.block + turn * packed + field for field in range(packed)]
                positions = [(column, depth) for depth in depths for column in columns]
                weights = self.vectors(
                    positions, [nonnegative(self.column.extent - 1 - n) for n, _ in positions if is_cut]
                )
                loads = [x for x in self.streams(weights, turn) if plan.lane in x.axes]
                if self.height <= 2 and hint(self.column.extent) * plan.weight_bytes >= _PAGE_BYTES:
                    self.prefetch(loads, [tuning.WEIGHT_PREFETCH_BYTES // 2 // x.dtype.itemsize for x in loads], 1)
                else:
                    self.prefetch(loads, [_stride(x, block) for x in loads], 2)
                for number, depth in enumerate(depths):
                    self.accumulate(weights[number * self.width : (number + 1) * self.width], tile, depth, sums)
            for row_places, totals in zip(places, sums, strict=True):
                for place, running in zip(row_places, totals, strict=True):
                    code.line(call("store", place, running).text)
