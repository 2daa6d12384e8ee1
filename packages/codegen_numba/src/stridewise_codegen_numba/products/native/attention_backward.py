"""The gradients of attention, a tile of scores at a time.

A block of keys stays packed while the queries pass. Sums over the queries are kept transposed, so that a tile is
their right operand as it is. If heads are too few for the threads, the two kinds of sum get a sweep each.
"""

from __future__ import annotations

from dataclasses import dataclass

from stridewise_codegen_numba.products.geometry import LONGEST, PLANES, TALL, UNROLL
from stridewise_codegen_numba.products.native.intrinsics import (
    FLOAT_SIZE,
    LINE_FLOATS,
    as_bytes,
    as_floats,
    ceil_div,
    even_span,
    round_up,
    splat_float,
    write_words,
)
from stridewise_codegen_numba.products.native.records import (
    AttentionBackward,
    Block,
    Dot,
    Mix,
    Operand,
    Unpacked,
    Worker,
)
from stridewise_codegen_numba.products.native.scratch import reserve
from stridewise_codegen_numba.products.native.settings import LANES, PANEL
from stridewise_codegen_numba.products.native.tiles import prefetch_operand
from stridewise_codegen_numba.products.native.windows import run_on
from stridewise_codegen_numba.vectors.annotations import UNSET, Bytes, Floats, Record
from stridewise_codegen_numba.vectors.lanes import any_lane
from stridewise_codegen_numba.vectors.memory import load, store

LEAST_WORK = 1 << 17
QUERY_SPAN = 96
KEY_SPAN = 192
STRIDE = KEY_SPAN + LINE_FLOATS
PLANE_FLOATS = (QUERY_SPAN + LINE_FLOATS) * STRIDE
TRANSPOSED_STRIDE = QUERY_SPAN + LINE_FLOATS


@dataclass(kw_only=True)
class Sweep(Record):
    """Some queries of every member of one group, against some of its keys."""

    problem: AttentionBackward
    sequence: int
    group: int
    top: int
    bottom: int
    begin: int
    end: int
    over_keys: bool
    over_queries: bool
    """Which sums it makes."""
    low: int = 0
    high: int = 0
    room: int = 0
    """The widest operand, in whole panels."""
    planes: Floats = UNSET
    packed: Floats = UNSET
    """The keys' side of two dots and of a mix, then two sums over the queries. Each is `room` by `STRIDE`."""
    staged: Floats = UNSET
    panels: Floats = UNSET
    sums: Floats = UNSET
    """Over the keys, for every query of the sweep."""


@dataclass(kw_only=True)
class Partition(Record):
    problem: AttentionBackward
    pieces: int
    """Of the queries and of the keys, if they are swept apart. Otherwise 0."""


def at(operand: Operand, sequence: int, head: int, row: int) -> Bytes:
    return operand.address + sequence * operand.batch_stride + head * operand.head_stride + row * operand.row_stride


def clear(values: Floats, count: int) -> None:
    for position in range(0, count, LANES):
        store(values + position, splat_float(0.0))


def describe(block: Block, panels: Floats, panel_stride: int, depth: int, columns: int) -> None:
    block.panels = panels
    block.panel_width = block.depth_stride = PANEL
    block.panel_stride = panel_stride
    block.depth = depth
    block.columns = columns
    block.ahead = as_bytes(panels)
    block.ahead_end = as_bytes(panels + 1)


def prefetch_next_head(
    block: Block, sweep: Sweep, operand: Operand, head: int, heads: int, row: int, rows: int, size: int
) -> None:
    """A head's rows are as a rule too short, and too far apart, for the processor to fetch them ahead by itself."""
    start = at(operand, sweep.sequence + (head + 1) // heads, (head + 1) % heads, row)
    turns = block.rows // TALL * max(0, block.columns // PANEL - 1) * (block.depth // UNROLL)
    prefetch_operand(block, operand, start, rows, size, turns)


def narrow_to_band(sweep: Sweep) -> None:
    """A finite mask hides nothing from a row whose scores are all about as low."""
    problem = sweep.problem
    shifts = problem.shifts
    sweep.low = problem.low
    sweep.high = problem.high
    if shifts:
        for head in range(sweep.group * problem.members, (sweep.group + 1) * problem.members):
            for query in range(sweep.top, sweep.bottom):
                if any_lane(~(load(as_floats(at(shifts, sweep.sequence, head, query))) > splat_float(problem.floor))):
                    sweep.low = -LONGEST
                    sweep.high = LONGEST


def pack_keys(sweep: Sweep, dot: Dot, which: int, begin: int, count: int) -> None:
    block = Block()
    describe(block, sweep.packed + which * sweep.room * STRIDE, dot.size * PANEL, dot.size, count)
    dot.key.pack(block, at(dot.key, sweep.sequence, sweep.group, begin), dot.key.column_stride, dot.key.row_stride)


def score(sweep: Sweep, dot: Dot, which: int, head: int, top: int, rows: int, begin: int, count: int) -> None:
    query = dot.query
    block = Block(sums=sweep.planes + which * PLANE_FLOATS, sums_stride=STRIDE, rows=rows)
    describe(block, sweep.packed + which * sweep.room * STRIDE, dot.size * PANEL, dot.size, count)
    block.left = at(query, sweep.sequence, head, top)
    block.left_stride = query.row_stride
    if query.element_size != FLOAT_SIZE or query.column_stride != FLOAT_SIZE:
        query.copy(sweep.staged, sweep.room, block.left, query.row_stride, query.column_stride, rows, dot.size)
        block.left = as_bytes(sweep.staged)
        block.left_stride = FLOAT_SIZE * sweep.room
    if begin == sweep.begin:
        prefetch_next_head(block, sweep, query, head, sweep.problem.groups * sweep.problem.members, top, rows, dot.size)
    sweep.problem.multiply(block)


def mix_queries(sweep: Sweep, mix: Mix, which: int, head: int, top: int, rows: int, begin: int, count: int) -> None:
    problem = sweep.problem
    operand = mix.operand
    block = Block(sums=sweep.packed + (3 + which) * sweep.room * STRIDE, sums_stride=STRIDE, accumulate=True)
    describe(block, sweep.panels, QUERY_SPAN * PANEL, rows, count)
    source = at(operand, sweep.sequence, head, top)
    unpacked = Unpacked(
        multiply=problem.multiply,
        copy=problem.copy_floats,
        copies_left=operand.column_stride == operand.element_size == FLOAT_SIZE,
        left=source,
        left_stride=operand.row_stride,
        copies_right=True,
        right=as_bytes(sweep.planes + mix.plane * PLANE_FLOATS),
        right_stride=FLOAT_SIZE * STRIDE,
    )
    if not unpacked.copies_left:
        operand.copy(sweep.staged, TRANSPOSED_STRIDE, source, operand.column_stride, operand.row_stride, mix.size, rows)
    block.left = as_bytes(sweep.staged)
    block.left_stride = FLOAT_SIZE * TRANSPOSED_STRIDE
    block.rows = mix.size
    if top == sweep.top:
        dot = problem.dot
        if which and problem.second_dot:
            dot = problem.second_dot
        prefetch_next_head(block, sweep, dot.key, sweep.group, problem.groups, begin, count, dot.size)
    problem.pack_and_multiply(block, unpacked)


def finish_keys(sweep: Sweep, worker: Worker, mix: Mix, which: int, begin: int, count: int) -> None:
    sums = as_bytes(sweep.packed + (3 + which) * sweep.room * STRIDE)
    sweep.problem.copy_floats(sweep.staged, sweep.room, sums, FLOAT_SIZE, FLOAT_SIZE * STRIDE, count, mix.size)
    worker.window.head = sweep.group
    run_on(mix.epilogue, worker, sweep.staged, sweep.room, begin, count, 0, mix.size)


def take_tile(sweep: Sweep, worker: Worker, member: int, top: int, rows: int, begin: int, count: int) -> None:
    problem = sweep.problem
    head = sweep.group * problem.members + member
    score(sweep, problem.dot, 0, head, top, rows, begin, count)
    if problem.second_dot:
        score(sweep, problem.second_dot, 1, head, top, rows, begin, count)
    worker.window.head = head
    if problem.row_sums:
        run_on(problem.row_sums, worker, sweep.planes, STRIDE, top, rows, begin, count)
    if problem.column_sums:
        run_on(problem.column_sums, worker, sweep.planes, STRIDE, top, rows, begin, count)
    run_on(problem.terms, worker, sweep.planes, STRIDE, top, rows, begin, count)
    mix = problem.over_keys
    if mix and sweep.over_keys:
        sums = sweep.sums + (member * (sweep.bottom - sweep.top + TALL) + top - sweep.top) * sweep.room
        block = Block(sums=sums, sums_stride=sweep.room, rows=rows, accumulate=True)
        describe(block, sweep.packed + 2 * sweep.room * STRIDE, STRIDE * PANEL, count, mix.size)
        block.left = as_bytes(sweep.planes + mix.plane * PLANE_FLOATS)
        block.left_stride = FLOAT_SIZE * STRIDE
        problem.multiply(block)
    if problem.over_queries and sweep.over_queries:
        mix_queries(sweep, problem.over_queries, 0, head, top, rows, begin, count)
    if problem.also_over_queries and sweep.over_queries:
        mix_queries(sweep, problem.also_over_queries, 1, head, top, rows, begin, count)


def take_keys(sweep: Sweep, worker: Worker, begin: int, count: int) -> None:
    problem = sweep.problem
    # Tiles start at the same queries for all keys: the register kernels add to whole tiles of rows.
    top = sweep.top + max(0, begin - sweep.high - sweep.top) // QUERY_SPAN * QUERY_SPAN
    bottom = min(sweep.bottom, begin + count - sweep.low)
    if top < bottom:
        pack_keys(sweep, problem.dot, 0, begin, count)
        if problem.second_dot:
            pack_keys(sweep, problem.second_dot, 1, begin, count)
        mix = problem.over_keys
        if mix and sweep.over_keys:
            block = Block()
            describe(block, sweep.packed + 2 * sweep.room * STRIDE, STRIDE * PANEL, count, mix.size)
            source = at(mix.operand, sweep.sequence, sweep.group, begin)
            mix.operand.pack(block, source, mix.operand.row_stride, mix.operand.column_stride)
    clear(sweep.packed + 3 * sweep.room * STRIDE, 2 * sweep.room * STRIDE if sweep.over_queries else 0)
    for member in range(problem.members):
        for row in range(top, bottom, QUERY_SPAN):
            rows = min(QUERY_SPAN, sweep.bottom - row)
            seen = min(count, row + rows + sweep.high - begin)
            if seen > 0:
                take_tile(sweep, worker, member, row, rows, begin, seen)
    if problem.over_queries and sweep.over_queries:
        finish_keys(sweep, worker, problem.over_queries, 0, begin, count)
    if problem.also_over_queries and sweep.over_queries:
        finish_keys(sweep, worker, problem.also_over_queries, 1, begin, count)


def run_sweep(sweep: Sweep, worker: Worker) -> None:
    problem = sweep.problem
    rows = sweep.bottom - sweep.top
    sweep.room = room = round_up(problem.widest + TALL, max(PANEL, LINE_FLOATS))
    sums = problem.members * (rows + TALL) * room if sweep.over_keys else 0
    if not reserve(worker, (PLANES + 1) * PLANE_FLOATS + 6 * room * STRIDE + sums):
        return
    sweep.planes = worker.scratch.start
    sweep.panels = sweep.planes + PLANES * PLANE_FLOATS
    sweep.staged = sweep.panels + PLANE_FLOATS
    sweep.packed = sweep.staged + room * STRIDE
    sweep.sums = sweep.packed + 5 * room * STRIDE
    planes = sweep.planes
    arguments = worker.arguments + problem.launch.window_offset - PLANES
    write_words(arguments, planes, planes + PLANE_FLOATS, planes + 2 * PLANE_FLOATS)
    worker.window.batch = sweep.sequence
    narrow_to_band(sweep)
    clear(sweep.sums, sums)
    span = even_span(sweep.end - sweep.begin, KEY_SPAN, PANEL)
    for begin in range(sweep.begin, sweep.end, span):
        take_keys(sweep, worker, begin, min(span, sweep.end - begin))
    mix = problem.over_keys
    if mix and sweep.over_keys:
        for member in range(problem.members):
            worker.window.head = sweep.group * problem.members + member
            run_on(mix.epilogue, worker, sweep.sums + member * (rows + TALL) * room, room, sweep.top, rows, 0, mix.size)


def sweep_units(plan: Partition, worker: Worker, first_unit: int, last_unit: int) -> None:
    problem = plan.problem
    each = max(1, 2 * plan.pieces)
    for unit in range(first_unit, last_unit):
        sweep = Sweep(
            problem=problem,
            sequence=0,
            group=unit // each % problem.groups,
            top=0,
            bottom=problem.queries,
            begin=0,
            end=problem.keys,
            over_keys=plan.pieces == 0 or unit % 2 == 0,
            over_queries=plan.pieces == 0 or unit % 2 == 1,
        )
        piece = unit % each // 2
        if not sweep.over_queries:
            sweep.top = problem.queries * piece // plan.pieces
            sweep.bottom = problem.queries * (piece + 1) // plan.pieces
        if not sweep.over_keys:
            sweep.begin = problem.keys * piece // plan.pieces
            sweep.end = problem.keys * (piece + 1) // plan.pieces
        for sequence in range(unit // each // problem.groups, problem.sequences, problem.parts):
            sweep.sequence = sequence
            run_sweep(sweep, worker)


def attention_backward(problem: AttentionBackward) -> None:
    launch = problem.launch
    units = min(problem.parts, problem.sequences) * problem.groups
    scores = problem.sequences * problem.groups * problem.members * (problem.queries + 8) * (problem.keys + 8)
    workers = max(1, min(launch.threads, scores * problem.widest // LEAST_WORK))
    plan = Partition(problem=problem, pieces=0)
    # Sweeping twice is seven products for five.
    if problem.may_sweep_twice and units > 0 and 5 * ceil_div(units, workers) * workers > 8 * units:
        plan.pieces = min(ceil_div(2 * workers, units), min(problem.queries, problem.keys) // QUERY_SPAN)
    launch.share(launch, workers, units * max(1, 2 * plan.pieces), sweep_units, plan)
