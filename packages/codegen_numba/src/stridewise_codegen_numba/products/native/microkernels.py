"""The innermost loops of a matmul, which keep a tile of sums in registers."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from llvmlite import ir
from numba.core import cgutils

from stridewise_codegen_numba.machine import LINE_BYTES
from stridewise_codegen_numba.products.geometry import DOT_ROWS, LINE_FLOATS, SHORT, TALL, UNROLL, Geometry
from stridewise_codegen_numba.products.native.intrinsics import as_floats, ceil_div, lanes_of, load_floats
from stridewise_codegen_numba.products.native.records import Block
from stridewise_codegen_numba.vectors.annotations import Bytes, Floats, Int
from stridewise_codegen_numba.vectors.arithmetic import add, fma, minimum
from stridewise_codegen_numba.vectors.extension import primitive
from stridewise_codegen_numba.vectors.lanes import fold
from stridewise_codegen_numba.vectors.memory import (
    address_of,
    load,
    pointer,
    prefetch,
    prefetch_to_write,
    scratch,
    store,
)
from stridewise_codegen_numba.vectors.types import WORD
from stridewise_codegen_numba.vectors.values import Address, Code, Element, Value, float32, int32, int64

Carried = TypeVar("Carried", bound=Value | Address)


class Variable(Generic[Carried]):
    """A value that a loop carries. LLVM keeps it in a register."""

    def __init__(self, first: Carried) -> None:
        self.first, self.slot = first, first.code.variable(first.llvm.type)
        self.set(first)

    def get(self) -> Carried:
        current = copy.copy(self.first)
        current.llvm = self.first.code.builder.load(self.slot)
        if isinstance(current, Value):
            current.known = None
        return current

    def set(self, value: Carried) -> None:
        self.first.code.builder.store(value.llvm, self.slot)


@contextmanager
def loop(start: Int, stop: Int, step: int) -> Iterator[Value]:
    first = WORD(start) if isinstance(start, int) else start.llvm
    with cgutils.for_range_slice(stop.builder, first, stop.llvm, WORD(step)) as (position, _):
        yield stop.like(position)


@contextmanager
def when(condition: Int, likely: bool | None = None) -> Iterator[None]:
    with condition.builder.if_then(condition.llvm, likely):
        yield


def _multiply_add(total: Value, left: Value, right: Value, element: Element) -> Value:
    """Add the dot product of each pair of cells, of which those on the left hold `element`s."""
    code, bits = total.code, 32 * total.lanes
    if element == float32:
        return fma(left, right, total)
    if element.size == 1:
        unsigned, signed = (right, left) if element.kind == "signed" else (left, right)
        operands = total.llvm, unsigned.llvm, signed.llvm
        return total.like(code.call(f"llvm.x86.avx512.vpdpbusd.{bits}", total.llvm.type, *operands))
    if element.size == 2:
        name = "llvm.x86.avx512.pmaddw.d.512" if bits == 512 else "llvm.x86.avx2.pmadd.wd"
        return total + total.like(code.call(name, total.llvm.type, left.view(element).llvm, right.view(element).llvm))
    return total + left * right


def _offsets_undone(rows: list[Address], depth: Value, element: Element) -> list[Value]:
    """For each row of bytes, what its sums must start from if the top bits of the other operand are flipped."""
    code, lanes = depth.code, lanes_of(depth.code)
    flipped_zeros = code.constant(0x80808080, int32, lanes)
    sums = [Variable(code.constant(0, int32, lanes)) for _ in rows]
    whole = depth & -lanes
    for begin, end, count in (0, whole, None), (whole, depth, depth - whole):
        with loop(begin, end, lanes) as k:
            for row, total in zip(rows, sums, strict=True):
                total.set(_multiply_add(total.get(), load(row + k, lanes, count), flipped_zeros, element))
    return [-fold(total.get(), add) for total in sums]


def zero_sums(code: Code, height: int, width: int) -> list[list[Variable[Value]]]:
    return [[Variable(code.constant(0, float32, lanes_of(code))) for _ in range(width)] for _ in range(height)]


def pinned(x: Value) -> Value:
    """`x`, computed here and not later. Left to itself, LLVM reorders a tile's steps until its sums spill."""
    kind, register = x.llvm.type, "w" if x.code.machine.is_arm else "v"
    return x.like(x.builder.asm(ir.FunctionType(kind, [kind]), "", f"={register},0,~{{memory}}", [x.llvm], True))


def hidden(offset: Value) -> Value:
    """If LLVM saw how an offset grows, it would keep a pointer for each row and step, and run out of registers."""
    kind = offset.llvm.type
    return offset.like(offset.builder.asm(ir.FunctionType(kind, [kind]), "", "=r,0", [offset.llvm], False))


def _left_rows(block: Block, row: Value, height: int, element: Element) -> list[Address]:
    """A tile that is taller than what is left repeats the last row."""
    left, stride, last = block.left, block.left_stride, block.rows - 1
    return [pointer(left + minimum(row + r, last) * stride, element) for r in range(height)]


def deposit(block: Block, rows: list[Floats], sums: list[list[Value]]) -> None:
    """Store the sums of a tile, or add them to what is there."""
    accumulate: Int = block.accumulate
    places = [
        (pointer(row + c * x.lanes, x.element), x)
        for row, line in zip(rows, sums, strict=True)
        for c, x in enumerate(line)
    ]
    with rows[0].code.builder.if_else(accumulate.llvm) as (later, first):
        with later:
            for at, x in places:
                store(at, x + load(at, x.lanes))
        with first:
            for at, x in places:
                store(at, x)


class Prefetcher:
    """Works through the runs that a `Block` is to prefetch, a little in each turn of a tile's loop."""

    def __init__(self, block: Block, per_turn: int) -> None:
        self.block, self.per_turn, self.ahead = block, per_turn, Variable(block.ahead)
        self.pace = minimum(ceil_div(block.ahead_pace, block.ahead.code.constant(per_turn, int64)), 64)
        self.lone_pace = minimum(ceil_div(block.ahead_pace, block.ahead.code.constant(UNROLL, int64)), 64)

    def step(self, offset: int) -> None:
        if offset % (UNROLL // self.per_turn) == 0:
            prefetch(self.ahead.get(), 2)
            self.ahead.set(self.ahead.get() + self.pace)

    def lone_step(self) -> None:
        """For a step that is not part of a turn."""
        prefetch(self.ahead.get(), 2)
        self.ahead.set(self.ahead.get() + self.lone_pace)
        self.end_turn()

    def end_turn(self) -> None:
        block = self.block
        with when(address_of(self.ahead.get()) >= address_of(block.ahead_end), likely=False):
            block.ahead_end = run_end = block.ahead_end + block.ahead_stride
            self.ahead.set(run_end - block.ahead_run)

    def save(self) -> None:
        self.block.ahead = self.ahead.get()


def _prefetch_for_epilogue(block: Block, row: Value, column: Value, height: int, width: int) -> None:
    def places(start: Bytes, stride: Int) -> list[Floats]:
        return [as_floats(start + (row + r) * stride) + column for r in range(height)]

    with when(block.results_stride != 0):
        for place in places(block.results, block.results_stride):
            prefetch_to_write(place, width)
        with when(block.others_stride != 0):
            for place in places(block.others, block.others_stride):
                prefetch(place, 2, width)


def _tiles(
    block: Block,
    row: Value,
    rows: list[Address],
    row_step: int,
    begin: Value,
    end: Value,
    panel: Floats,
    vectors: int,
    element: Element,
    starts: Address | None,
) -> None:
    """The loop is short of instruction slots, so only the short tiles take a panel that is not packed."""
    code, height = row.code, len(rows)
    geometry = Geometry.of(code.machine)
    lanes, depth = geometry.lanes, block.depth
    packed = height == TALL or vectors > geometry.vectors
    depth_stride = lanes * max(vectors, geometry.vectors) if packed else block.depth_stride
    prefetcher = Prefetcher(block, 1 if packed and lanes < 16 else UNROLL)
    cell = rows[0].stored
    first_sums = block.sums + row * block.sums_stride
    next_panel = Variable(panel)

    def step(k: Value, line: Floats) -> None:
        across = [load(pointer(line + c * lanes, cell), lanes) for c in range(vectors)]
        for source, totals in zip(rows, sums, strict=True):
            factor = load(source + k * row_step).widen(lanes)
            for total, x in zip(totals, across, strict=True):
                total.set(pinned(_multiply_add(total.get(), factor, x, element)))

    with loop(begin, end, vectors * lanes) as column:
        firsts = [load(starts + r) if starts else code.constant(0, cell) for r in range(height)]
        sums = [[Variable(first.widen(lanes)) for _ in range(vectors)] for first in firsts]
        line = Variable(next_panel.get())
        next_panel.set(next_panel.get() + block.panel_stride)
        _prefetch_for_epilogue(block, row, column, height, vectors * lanes)
        whole = depth & -UNROLL
        with loop(0, whole, UNROLL) as k:
            for offset in range(UNROLL):
                prefetcher.step(offset)
                step(k + offset, line.get() + offset * depth_stride)
            line.set(line.get() + UNROLL * depth_stride)
            prefetcher.end_turn()
        with loop(whole, depth, 1) as k:
            step(k, line.get())
            line.set(line.get() + depth_stride)
        corners = [first_sums + column + r * block.sums_stride for r in range(height)]
        deposit(block, corners, [[total.get() for total in totals] for totals in sums])
    prefetcher.save()


@primitive
def tiles(
    block: Block,
    row: Int,
    begin: Int,
    end: Int,
    panel: Floats,
    height: Int,
    vectors: Int,
    element: Element,
    is_offset: int,
) -> None:
    """`height` rows of a `Block` times the panels from `panel` on, in tiles that are `vectors` wide."""
    starts = scratch(row.code, int32, TALL) if is_offset else None
    if starts:
        rows = _left_rows(block, row, TALL, int32)
        depth: Int = block.depth
        for r, start in enumerate(_offsets_undone(rows, depth, element)):
            store(starts + r, start)
    for count, width in Geometry.of(row.code.machine).tiles:
        with when((height == count) & (vectors == width)):
            rows = _left_rows(block, row, count, float32 if element == float32 else int32)
            _tiles(block, row, rows, 1, begin, end, panel, width, element, starts)


def _copying_tile(
    block: Block, row: Value, column: Value, read: Callable[[Value], tuple[Iterable[Value], list[Value]]]
) -> None:
    """A tall tile of float32. `read` gives the factors and the panel's row at one step of the depth."""
    code = row.code
    geometry = Geometry.of(code.machine)
    sums, depth = zero_sums(code, TALL, geometry.vectors), block.depth
    _prefetch_for_epilogue(block, row, column, TALL, geometry.panel)
    with loop(0, depth, 1) as k:
        factors, across = read(k)
        for factor, totals in zip(factors, sums, strict=True):
            for total, x in zip(totals, across, strict=True):
                total.set(pinned(fma(factor.widen(geometry.lanes), x, total.get())))
    corners = [block.sums + (row + r) * block.sums_stride + column for r in range(TALL)]
    deposit(block, corners, [[total.get() for total in totals] for totals in sums])


@primitive
def tile_that_packs(block: Block, column: Int, panel: Floats, source: Bytes, stride: Int) -> None:
    """The first rows of a `Block` times a whole panel, which is filled on the way."""
    geometry, row = Geometry.of(column.code.machine), column.code.constant(0, int64)
    rows, places = _left_rows(block, row, TALL, float32), range(0, geometry.panel, geometry.lanes)

    def read(k: Value) -> tuple[Iterable[Value], list[Value]]:
        line = as_floats(source + k * stride)
        prefetch(line + geometry.panel + LINE_FLOATS, 2, geometry.panel)
        across = [load(line + at, geometry.lanes) for at in places]
        for at, x in zip(places, across, strict=True):
            store(panel + k * geometry.panel + at, x)
        return (load(start + k) for start in rows), across

    _copying_tile(block, row, column, read)


@primitive
def tile_that_interleaves(block: Block, row: Int, source: Bytes, stride: Int) -> None:
    """Whole rows of a `Block` times its first panel. They are columns of `source`, and are kept for the next panels."""
    geometry, panel, kept = Geometry.of(row.code.machine), block.panels, as_floats(block.left)

    def read(k: Value) -> tuple[Iterable[Value], list[Value]]:
        factors, line = as_floats(source + k * stride), panel + k * geometry.panel
        for at, count in (0, SHORT), (SHORT, TALL - SHORT):
            store(kept + k * TALL + at, load(factors + at, count))
        across = [load(line + at, geometry.lanes) for at in range(0, geometry.panel, geometry.lanes)]
        return (load(factors + r) for r in range(TALL)), across

    _copying_tile(block, row, row.code.constant(0, int64), read)


@primitive
def interleaved_tiles(block: Block, row: Int, begin: Int, end: Int, panel: Floats, vectors: Int) -> None:
    """As `tiles`, for the rows that `tile_that_interleaves` has kept."""
    rows: list[Address] = [as_floats(block.left) + r for r in range(TALL)]
    for width in range(1, Geometry.of(row.code.machine).vectors + 1):
        with when(vectors == width):
            _tiles(block, row, rows, TALL, begin, end, panel, width, float32, None)


@primitive
def dot_tile(block: Block, row: Int, column: Int, width: int, element: Element) -> None:
    """Dot products of a few rows of a `Block` with `width` columns, each of which is contiguous."""
    lanes, depth = lanes_of(row.code), block.depth
    rows = _left_rows(block, row, DOT_ROWS, element)
    columns = [block.panels + minimum(column + c, block.columns - 1) * block.panel_stride for c in range(width)]
    sums = zero_sums(row.code, DOT_ROWS, width)

    def step(k: Value, count: Value | None = None) -> None:
        down = [load(source + k, lanes, count) for source in columns]
        for source, totals in zip(rows, sums, strict=True):
            factor = load_floats(source + k, count)
            for total, x in zip(totals, down, strict=True):
                total.set(pinned(fma(factor, x, total.get())))

    per_line = LINE_BYTES // element.size
    whole, below = depth & -per_line, block.left_stride // element.size * DOT_ROWS
    with loop(0, whole, per_line) as k:
        for source in rows:
            prefetch(source + below + k, 2)
        for offset in range(0, per_line, lanes):
            step(k + offset)
    with loop(whole, depth, lanes) as k:
        step(k, depth - k)
    corners = [block.sums + (row + r) * block.sums_stride + column for r in range(DOT_ROWS)]
    deposit(block, corners, [[fold(total.get(), add) for total in totals] for totals in sums])
