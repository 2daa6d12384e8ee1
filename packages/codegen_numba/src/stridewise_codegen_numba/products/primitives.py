"""What the native sources need beyond the vector library: records, register tiles and lasting memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir
from numba.core import cgutils

from stridewise_codegen_numba.products.geometry import DOT_ROWS, TALL, UNROLL, Geometry
from stridewise_codegen_numba.products.records import FIELDS
from stridewise_codegen_numba.vectors.arithmetic import add, cast, fma, minimum, where
from stridewise_codegen_numba.vectors.extension import primitive
from stridewise_codegen_numba.vectors.lanes import fold, transposed
from stridewise_codegen_numba.vectors.memory import address_of, load, pointer, prefetch, scratch, store
from stridewise_codegen_numba.vectors.values import ADDRESS, Code, Element, Pointer, Value, float32, int64

__all__ = [
    "allocate",
    "ceil_div",
    "dot_tile",
    "even_span",
    "floats",
    "lasting_words",
    "put",
    "round_up",
    "tiles",
    "turn_square",
    "words",
]

_WORD = int64.llvm()
_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE = 14


def _read(record: Pointer, *names: str) -> list[Value]:
    return [record[FIELDS[name][0]] for name in names]


@primitive
def put(start: Pointer, *numbers: Value | Pointer) -> None:
    """Store numbers and addresses one after the other."""
    for position, number in enumerate(numbers):
        store(start + position, address_of(number) if isinstance(number, Pointer) else number)


@primitive
def words(code: Code, *numbers: Value | Pointer) -> Pointer:
    """Numbers and addresses on the stack."""
    start = scratch(code, int64, len(numbers))
    put(start, *numbers)
    return start


@primitive
def floats(address: Value) -> Pointer:
    return pointer(address, float32)


@primitive
def ceil_div(a: Value, b: Value) -> Value:
    return a.like(a.builder.udiv((a + b - 1).llvm, b.llvm))


@primitive
def round_up(a: Value, unit: Value) -> Value:
    return ceil_div(a, unit) * unit


@primitive
def even_span(total: Value, most: Value, unit: Value) -> Value:
    """The multiple of `unit` that cuts a positive `total` into the fewest even parts of about `most` or less."""
    return round_up(ceil_div(total, ceil_div(total, round_up(most, unit))), unit)


@primitive
def lasting_words(code: Code, count: int) -> Pointer:
    """Words that start as zeros and keep their values between calls. There is one such table in a source."""
    module = code.builder.module
    if "lasting" not in module.globals:
        table = ir.GlobalVariable(module, ir.ArrayType(_WORD, count), "lasting")
        table.initializer, table.linkage, table.align = table.value_type(None), "internal", 64
    return Pointer(code, code.builder.bitcast(module.globals["lasting"], ADDRESS), int64)


@primitive
def allocate(code: Code) -> Value:
    """The address of 4 MB that are never freed. Within a huge page, lines do not collide in the cache."""
    start = Value(code, code.call("malloc", _WORD, _WORD(3 * _HUGE_PAGE)), int64, plain=True)
    start = (start + (_HUGE_PAGE - 1)) & -_HUGE_PAGE
    if "linux" in code.machine.triple:
        code.call("madvise", ir.IntType(32), start.llvm, _WORD(_HUGE_PAGE), ir.IntType(32)(_MADV_HUGEPAGE))
    return start


class _Variable:
    """A value that a loop carries. LLVM keeps it in a register."""

    def __init__(self, first: Value) -> None:
        self.first, self.slot = first, first.code.variable(first.llvm.type)
        self.set(first)

    def get(self) -> Value:
        return self.first.like(self.first.builder.load(self.slot))

    def set(self, value: Value) -> None:
        self.first.builder.store(value.llvm, self.slot)


@contextmanager
def _loop(start: Value, stop: Value, step: int) -> Iterator[Value]:
    with cgutils.for_range_slice(start.builder, start.llvm, stop.llvm, _WORD(step)) as (position, _):
        yield start.like(position)


def _factor_rows(block: Pointer, row: Value, height: int, element: Element) -> list[Pointer]:
    """A tile that is taller than what is left repeats the last row."""
    factors, step, rows = _read(block, "factors", "factors_step", "block_rows")
    return [pointer(factors + minimum(row + r, rows - 1) * step, element) for r in range(height)]


def _zeros(code: Code, lanes: int, height: int, width: int) -> list[list[_Variable]]:
    return [[_Variable(code.constant(0, float32, lanes)) for _ in range(width)] for _ in range(height)]


def _pinned(x: Value) -> Value:
    """`x`, computed here and not later. Left to itself, LLVM reorders a tile's steps until its sums spill."""
    kind, register = x.llvm.type, "w" if x.code.machine.is_arm else "v"
    return x.like(x.builder.asm(ir.FunctionType(kind, [kind]), "", f"={register},0,~{{memory}}", [x.llvm], True))


def _deposit(block: Pointer, corner: Value, sums: list[list[_Variable]], reduce: bool = False) -> None:
    """Store the sums of a tile whose first is at the address `corner`, or add them to what is there."""
    step, accumulate = _read(block, "sums_step", "accumulate")
    places = []
    for totals in sums:
        values = [fold(total.get(), add) if reduce else total.get() for total in totals]
        places += [(floats(corner) + c * x.lanes, x) for c, x in enumerate(values)]
        corner += step
    with corner.builder.if_else((accumulate != 0).llvm) as (later, first):
        with later:
            for at, x in places:
                store(at, x + load(at, x.lanes))
        with first:
            for at, x in places:
                store(at, x)


@primitive
def tiles(block: Pointer, row: Value, begin: Value, end: Value, panel: Value, height: int, vectors: int) -> None:
    """`height` rows of a `Block` times the panels from an address on, with all the sums of a tile in registers.

    The loop is short of instruction slots, so only the short tiles take a panel that is not packed.
    """
    code = block.code
    geometry, zero = Geometry.of(code.machine), code.constant(0, int64)
    lanes = geometry.lanes
    depth, any_step, pace = _read(block, "block_depth", "depth_step", "ahead_pace")
    packed = height == TALL or vectors > geometry.vectors
    depth_step = 4 * lanes * max(vectors, geometry.vectors) if packed else any_step
    prefetches = 1 if packed and lanes < 16 else UNROLL
    pace = minimum(ceil_div(pace, code.constant(prefetches, int64)), 64)
    rows = _factor_rows(block, row, height, float32)
    first_sums = _read(block, "sums")[0] + row * _read(block, "sums_step")[0]
    next_panel, ahead = _Variable(panel), _Variable(*_read(block, "ahead"))

    def step(k: Value, line: Value) -> None:
        across = [load(floats(line) + c * lanes, lanes) for c in range(vectors)]
        for source, totals in zip(rows, sums, strict=True):
            factor = load(source + k).widen(lanes)
            for total, x in zip(totals, across, strict=True):
                total.set(_pinned(fma(factor, x, total.get())))

    with _loop(begin, end, vectors * lanes) as column:
        sums, line = _zeros(code, lanes, height, vectors), _Variable(next_panel.get())
        next_panel.set(next_panel.get() + _read(block, "panel_step")[0])
        results, results_step = _read(block, "results", "results_step")
        with code.builder.if_then((results_step != 0).llvm):
            for r in range(height):
                prefetch(floats(results + (row + r) * results_step) + column, 2, vectors * lanes)
        whole = depth & -UNROLL
        with _loop(zero, whole, UNROLL) as k:
            for offset in range(UNROLL):
                if offset % (UNROLL // prefetches) == 0:
                    prefetch(floats(ahead.get()), 2)
                    ahead.set(ahead.get() + pace)
                step(k + offset, line.get() + offset * depth_step)
            line.set(line.get() + UNROLL * depth_step)
            with code.builder.if_then((ahead.get() >= _read(block, "ahead_end")[0]).llvm, likely=False):
                run_end, run, run_step = _read(block, "ahead_end", "ahead_run", "ahead_step")
                store(block + FIELDS["ahead_end"][0], run_end + run_step)
                ahead.set(run_end + run_step - run)
        with _loop(whole, depth, 1) as k:
            step(k, line.get())
            line.set(line.get() + depth_step)
        _deposit(block, first_sums + 4 * column, sums)
    store(block + FIELDS["ahead"][0], ahead.get())


@primitive
def dot_tile(block: Pointer, row: Value, column: Value, width: int, element: Element) -> None:
    """Dot products of a few rows of a `Block` with `width` columns, each of which is contiguous."""
    code = block.code
    lanes, zero = code.machine.vector_bytes // 4, code.constant(0, int64)
    panels, panel_step, depth, factors_step = _read(block, "panels", "panel_step", "block_depth", "factors_step")
    rows = _factor_rows(block, row, DOT_ROWS, element)
    last = _read(block, "block_columns")[0] - 1
    columns = [floats(panels + minimum(column + c, last) * panel_step) for c in range(width)]
    sums = _zeros(code, lanes, DOT_ROWS, width)

    def step(k: Value, count: Value | None = None) -> None:
        down = [load(source + k, lanes, count) for source in columns]
        for source, totals in zip(rows, sums, strict=True):
            factor = cast(load(source + k, lanes, count), float32)
            for total, x in zip(totals, down, strict=True):
                total.set(_pinned(fma(factor, x, total.get())))

    per_line = 64 // element.size
    whole, below = depth & -per_line, factors_step // element.size * DOT_ROWS
    with _loop(zero, whole, per_line) as k:
        for source in rows:
            prefetch(source + below + k, 2)
        for offset in range(0, per_line, lanes):
            step(k + offset)
    with _loop(whole, depth, lanes) as k:
        step(k, depth - k)
    first, sums_step = _read(block, "sums", "sums_step")
    _deposit(block, first + row * sums_step + 4 * column, sums, reduce=True)


@primitive
def turn_square(target: Value, target_step: Value, source: Pointer, stride: Value, *edge: Value) -> None:
    """Transpose a square into float32. `edge` is (lines, length) of what there is of it: the rest is zero."""
    lanes = source.code.machine.vector_bytes // 4
    counts = [where(edge[0] > line, edge[1], 0) if edge else None for line in range(lanes)]
    lines = [cast(load(source + stride * line, lanes, count), float32) for line, count in enumerate(counts)]
    for position, column in enumerate(transposed(lines)):
        store(floats(target + target_step * position), column)
