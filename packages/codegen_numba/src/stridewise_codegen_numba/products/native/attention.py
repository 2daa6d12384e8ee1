"""Attention of many queries, in blocks of queries and of packed keys and values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from stridewise_codegen_numba.products.geometry import TALL
from stridewise_codegen_numba.products.native.block_lists import Run, advance, open_list
from stridewise_codegen_numba.products.native.intrinsics import (
    FLOAT_SIZE,
    LINE_FLOATS,
    as_bytes,
    ceil_div,
    even_span,
    round_up,
)
from stridewise_codegen_numba.products.native.masks import LOWEST, Shown, show_row
from stridewise_codegen_numba.products.native.records import Attention, Block, Scoring, Worker
from stridewise_codegen_numba.products.native.scratch import reserve
from stridewise_codegen_numba.products.native.settings import LANES, PANEL
from stridewise_codegen_numba.products.native.softmax import finish, is_any_low, start, state_floats, weigh
from stridewise_codegen_numba.products.native.windows import run_on
from stridewise_codegen_numba.vectors.annotations import Floats, Record

LEAST_WORK = 1 << 17
STRIP = 24
NARROW_HEAD = 64
MOST_NARROW_QUERIES = 288
MOST_WIDE_QUERIES = 192
KEY_SPAN = 256
FEWEST_SKIPPED = 32  # keys that repay a search of the mask
SCORES_STRIDE = KEY_SPAN + LINE_FLOATS


@dataclass(kw_only=True)
class QueryBlocks(Record):
    problem: Attention
    multiply: Callable[[Block], None]
    span: int


@dataclass(kw_only=True)
class Queries(Record):
    """`count` queries of one head, from `first` on, and their scratch memory."""

    blocks: QueryBlocks
    sequence: int
    head: int
    first: int
    count: int
    rows: Floats
    states: Floats
    scores: Floats
    biases: Floats
    keys: Floats
    values: Floats


def find_keys(own: Queries, shown: Shown) -> None:
    """The keys that some of these queries see. A mask leaves at least one, through which a NaN in a query shows."""
    problem = own.blocks.problem
    mask = problem.mask
    high = problem.scoring.high
    keys = max(0, min(problem.keys, own.first + own.count + high))
    if mask and keys > FEWEST_SKIPPED:
        rows = mask.address + own.sequence * mask.batch_stride + own.head * mask.head_stride
        turn = own.count if mask.row_stride or high < problem.keys else 1
        while turn > 0 and shown.end - shown.begin + FEWEST_SKIPPED <= keys:
            turn -= 1  # the last query first, which as a rule sees farthest
            seen = min(keys, own.first + turn + high + 1)
            show_row(shown, mask, rows + (own.first + turn) * mask.row_stride, seen, own.biases)
        if turn == 0:
            shown.end = max(shown.end, 1)
            shown.begin = min(shown.begin, shown.end - 1)
            return
    shown.begin = 0
    shown.end = keys


def take_keys(own: Queries, worker: Worker, scoring: Scoring, first_key: int, last_key: int) -> None:
    problem = own.blocks.problem
    key = problem.key
    value = problem.value
    mask = problem.mask
    query_stride = round_up(problem.key_size, LINE_FLOATS)
    state_stride = state_floats(problem)
    dots = Block(
        sums=own.scores,
        sums_stride=SCORES_STRIDE,
        left_stride=FLOAT_SIZE * query_stride,
        panel_width=PANEL,
        panel_stride=query_stride * PANEL,
        depth_stride=PANEL,
        depth=problem.key_size,
        ahead=as_bytes(own.rows),
        ahead_end=as_bytes(own.rows + 1),
    )
    mixing = Block(
        sums_stride=state_stride,
        left=as_bytes(own.scores),
        left_stride=FLOAT_SIZE * SCORES_STRIDE,
        panel_width=PANEL,
        panel_stride=SCORES_STRIDE * PANEL,
        depth_stride=PANEL,
        columns=problem.value_size,
        accumulate=True,
        ahead=dots.ahead,
        ahead_end=dots.ahead_end,
    )
    group = own.head // problem.heads_per_key
    keys = key.address + own.sequence * key.batch_stride + group * key.head_stride
    values = value.address + own.sequence * value.batch_stride + group * value.head_stride
    end = min(last_key, own.first + own.count + scoring.high)
    for begin in range(max(first_key, own.first + scoring.low), end, KEY_SPAN):
        span = min(KEY_SPAN, end - begin)
        dots.columns = mixing.depth = span
        dots.panels = own.keys
        mixing.panels = own.values
        key.pack(dots, keys + begin * key.row_stride, key.column_stride, key.row_stride)
        value.pack(mixing, values + begin * value.row_stride, value.row_stride, value.column_stride)
        for top in range(0, own.count, STRIP):
            rows = min(STRIP, own.count - top)
            query = own.first + top
            skipped = max(0, query + scoring.low - begin) // PANEL * PANEL
            seen = min(span, query + rows + scoring.high - begin) - skipped
            if seen <= 0:
                continue
            dots.left = as_bytes(own.rows + top * query_stride)
            dots.panels = own.keys + skipped * query_stride
            mixing.panels = own.values + skipped * PANEL
            dots.rows = mixing.rows = rows
            dots.columns = mixing.depth = seen
            own.blocks.multiply(dots)
            if scoring.score:
                run_on(scoring.score, worker, own.scores, SCORES_STRIDE, query, rows, begin + skipped, seen)
            if mask:
                source = mask.address + own.sequence * mask.batch_stride + own.head * mask.head_stride
                source += query * mask.row_stride + (begin + skipped) * mask.column_stride
                mask.copy(own.biases, SCORES_STRIDE, source, mask.row_stride, mask.column_stride, rows, seen)
            for row in range(rows):
                state = own.states + (top + row) * state_stride
                place = row * SCORES_STRIDE
                weigh(
                    problem, scoring, state, own.scores + place, own.biases + place, seen, query + row - begin - skipped
                )
            if problem.reweigh:
                run_on(problem.reweigh, worker, own.scores, SCORES_STRIDE, query, rows, begin + skipped, seen)
            mixing.sums = own.states + top * state_stride
            own.blocks.multiply(mixing)


def take_listed(own: Queries, worker: Worker, scoring: Scoring) -> None:
    problem = own.blocks.problem
    run = Run()
    open_list(run, scoring, own.sequence, own.head, own.first // problem.block_queries)
    while advance(run, problem, scoring):
        take_keys(own, worker, scoring, run.begin, run.end)


def attend(blocks: QueryBlocks, worker: Worker, sequence: int, head: int, first: int, count: int) -> None:
    problem = blocks.problem
    query = problem.query
    query_stride = round_up(problem.key_size, LINE_FLOATS)
    queries_size = (blocks.span + LANES) * query_stride
    states_size = (blocks.span + TALL) * state_floats(problem)
    scores_size = (STRIP + LANES) * SCORES_STRIDE
    keys_size = query_stride * KEY_SPAN
    values_size = SCORES_STRIDE * round_up(problem.value_size, PANEL)
    if not reserve(worker, queries_size + states_size + 2 * scores_size + keys_size + values_size):
        return
    scores = worker.scratch.start + queries_size + states_size
    own = Queries(
        blocks=blocks,
        sequence=sequence,
        head=head,
        first=first,
        count=count,
        rows=worker.scratch.start,
        states=worker.scratch.start + queries_size,
        scores=scores,
        biases=scores + scores_size,
        keys=scores + 2 * scores_size,
        values=scores + 2 * scores_size + keys_size,
    )
    worker.window.batch = sequence
    worker.window.head = head
    source = query.address + sequence * query.batch_stride + head * query.head_stride + first * query.row_stride
    query.copy(own.rows, query_stride, source, query.row_stride, query.column_stride, count, problem.key_size)
    start(problem, own.states, count)
    if problem.block_keys:
        take_listed(own, worker, problem.scoring)
        if problem.other:
            take_listed(own, worker, problem.other)
    else:
        shown = Shown(begin=problem.keys, end=0, floor=LOWEST)
        find_keys(own, shown)
        take_keys(own, worker, problem.scoring, shown.begin, shown.end)
        if problem.other and is_any_low(problem, own.states, count):
            start(problem, own.states, count)
            take_keys(own, worker, problem.other, 0, problem.keys)
    finish(problem, worker, own.states, sequence, head, first, count)


def attend_units(blocks: QueryBlocks, worker: Worker, first_unit: int, last_unit: int) -> None:
    """A unit is a block of queries. Early and late ones alternate: with a causal mask, their costs add up evenly."""
    problem = blocks.problem
    parts = ceil_div(min(problem.block_queries, problem.queries), blocks.span)
    each = parts * ceil_div(problem.queries, problem.block_queries)
    for unit in range(first_unit, last_unit):
        turn = unit % each
        place = each - 1 - turn // 2 if turn % 2 == 0 else turn // 2
        first = place // parts * problem.block_queries + place % parts * blocks.span
        end = min(first + blocks.span, min((place // parts + 1) * problem.block_queries, problem.queries))
        if first < end:
            attend(blocks, worker, unit // each // problem.heads, unit // each % problem.heads, first, end - first)


def attention(problem: Attention, multiply: Callable[[Block], None]) -> None:
    heads = problem.sequences * problem.heads
    if heads * problem.queries == 0:
        return
    work = heads * (problem.queries + 8) * (problem.keys + 8) * (problem.key_size + problem.value_size)
    workers = max(1, min(problem.launch.threads, work // LEAST_WORK))
    each = ceil_div(4 * workers - 3, heads)
    block = min(problem.block_queries, problem.queries)
    most = MOST_NARROW_QUERIES if max(problem.key_size, problem.value_size) <= NARROW_HEAD else MOST_WIDE_QUERIES
    span = even_span(block, min(most, ceil_div(problem.queries, each)), STRIP)
    blocks = QueryBlocks(problem=problem, multiply=multiply, span=span)
    units = heads * ceil_div(block, span) * ceil_div(problem.queries, block)
    problem.launch.share(problem.launch, workers, units, attend_units, blocks)
