"""Attention of a few queries, which memory bounds.

Keys and values are read in place, only where the mask shows them, and once for all the heads that share them: the
queries of those heads are the rows of one block. Where blocks are too few for the threads, each is split along its
keys, and the thread that finishes last merges the splits, in their order.
"""

from __future__ import annotations

from dataclasses import dataclass

from stridewise_codegen_numba.products.native.block_lists import Run, advance, open_list
from stridewise_codegen_numba.products.native.decoding_kernels import mix_values, score_keys
from stridewise_codegen_numba.products.native.intrinsics import (
    LINE_FLOATS,
    ceil_div,
    fetch_add,
    round_up,
    stack_words,
    write_words,
)
from stridewise_codegen_numba.products.native.masks import LOWEST, PIECE, Shown, first_above, show_row
from stridewise_codegen_numba.products.native.records import Attention, Generated, Operand, Scoring, Worker
from stridewise_codegen_numba.products.native.scratch import reserve
from stridewise_codegen_numba.products.native.settings import ELEMENT, KEY_SIZE, LANES, TILE_QUERIES, VALUE_SIZE
from stridewise_codegen_numba.products.native.softmax import finish, merge, start, state_floats, weigh
from stridewise_codegen_numba.products.native.windows import run_on
from stridewise_codegen_numba.vectors.annotations import UNSET, Bytes, Floats, Record, Words

LEAST_WORK = 1 << 15  # elements of keys and values that are worth a thread
MOST_ROWS = 48
KEY_SPAN = 64
SHORTEST_SPLIT = 128
UNITS_PER_WORKER = 4
MOST_SPLIT_BLOCKS = 256


@dataclass(kw_only=True)
class Splitting(Record):
    problem: Attention
    workers: int
    rows: int
    """Of a group of heads: the queries of its first head, then those of its second, and so on."""
    row_span: int
    blocks: int
    splits: int
    states: Floats = UNSET
    finished: Words = UNSET
    """If blocks are split: the states of the rows of every split, and how many splits of each block are done."""


@dataclass(kw_only=True)
class Rows(Record):
    """A block of the rows of one group."""

    problem: Attention
    sequence: int
    group: int
    first: int
    count: int
    queries: Floats = UNSET
    scores: Floats = UNSET
    biases: Floats = UNSET
    states: Floats = UNSET


def row_of(rows: Rows, operand: Operand, row: int) -> Bytes:
    """Where a row starts in the queries or the mask."""
    problem = rows.problem
    head = rows.group * problem.heads_per_key + (rows.first + row) // problem.queries
    start = operand.address + rows.sequence * operand.batch_stride + head * operand.head_stride
    return start + (rows.first + row) % problem.queries * operand.row_stride


def run_on_row(kernel: Generated, rows: Rows, worker: Worker, row: int, begin: int, count: int) -> None:
    problem = rows.problem
    worker.window.batch = rows.sequence
    worker.window.head = rows.group * problem.heads_per_key + (rows.first + row) // problem.queries
    run_on(
        kernel, worker, rows.scores + row * KEY_SPAN, KEY_SPAN, (rows.first + row) % problem.queries, 1, begin, count
    )


def find_keys(rows: Rows, shown: Shown, piece: Floats) -> None:
    """The keys that some of the rows see, and at least one, through which a NaN in a query shows."""
    problem = rows.problem
    mask = problem.mask
    scoring = problem.scoring
    if not mask or problem.keys == 0:
        shown.end = max(0, min(problem.keys, problem.queries + scoring.high))
        shown.begin = min(shown.end, max(0, scoring.low))
        return
    for row in range(rows.count if mask.head_stride else min(rows.count, problem.queries)):
        seen = min(problem.keys, (rows.first + row) % problem.queries + scoring.high + 1)
        show_row(shown, mask, row_of(rows, mask, row), seen, piece)
    shown.end = max(shown.end, 1)
    shown.begin = min(shown.begin, shown.end - 1)


def take_keys(rows: Rows, worker: Worker, scoring: Scoring, shown: Shown, first_key: int, end: int) -> None:
    problem = rows.problem
    key = problem.key
    value = problem.value
    mask = problem.mask
    query_stride = round_up(KEY_SIZE, LINE_FLOATS)
    state_stride = state_floats(problem)
    queries = rows.queries
    scores = rows.scores
    biases = rows.biases
    states = rows.states
    keys = key.address + rows.sequence * key.batch_stride + rows.group * key.head_stride
    values = value.address + rows.sequence * value.batch_stride + rows.group * value.head_stride
    distinct = rows.count if mask and mask.head_stride else min(rows.count, problem.queries)
    for begin in range(first_key, end, KEY_SPAN):
        count = min(KEY_SPAN, end - begin)
        if mask:
            is_shown = begin == shown.begin
            for row in range(distinct):
                source = row_of(rows, mask, row) + begin * mask.column_stride
                mask.copy(biases + row * KEY_SPAN, KEY_SPAN, source, 0, mask.column_stride, 1, count)
                is_shown = is_shown or first_above(shown.floor, biases + row * KEY_SPAN, count) < count
            if not is_shown:
                continue
        block_keys = keys + begin * key.row_stride
        block_values = values + begin * value.row_stride
        next_keys = block_keys + (KEY_SPAN * key.row_stride if begin + KEY_SPAN < shown.end else 0)
        for top in range(0, rows.count, TILE_QUERIES):
            tile = scores + top * KEY_SPAN
            score_keys(
                tile,
                KEY_SPAN,
                queries + top * query_stride,
                block_keys,
                key.row_stride,
                count,
                block_values,
                value.row_stride,
                ELEMENT,
                KEY_SIZE,
                VALUE_SIZE,
                TILE_QUERIES,
            )
            for row in range(top, min(rows.count, top + TILE_QUERIES)):
                if scoring.score:
                    run_on_row(scoring.score, rows, worker, row, begin, count)
                bias = biases + row % distinct * KEY_SPAN
                diagonal = (rows.first + row) % problem.queries - begin
                weigh(problem, scoring, states + row * state_stride, scores + row * KEY_SPAN, bias, count, diagonal)
                if problem.reweigh:
                    run_on_row(problem.reweigh, rows, worker, row, begin, count)
            mix_values(
                states + top * state_stride,
                state_stride,
                tile,
                KEY_SPAN,
                block_values,
                value.row_stride,
                count,
                next_keys,
                key.row_stride,
                ELEMENT,
                KEY_SIZE,
                VALUE_SIZE,
                TILE_QUERIES,
            )


def take_listed(rows: Rows, worker: Worker, scoring: Scoring, split: int, splits: int) -> None:
    problem = rows.problem
    run = Run()
    open_list(run, scoring, rows.sequence, rows.group * problem.heads_per_key, 0)
    run.slot = run.count * split // splits
    run.count = run.count * (split + 1) // splits
    while advance(run, problem, scoring):
        take_keys(rows, worker, scoring, Shown(begin=run.begin, end=run.end, floor=LOWEST), run.begin, run.end)


def attend(rows: Rows, worker: Worker, split: int, splits: int, memory: Floats) -> None:
    """Leave in the states what the rows make of one split of their keys."""
    problem = rows.problem
    query = problem.query
    query_stride = round_up(KEY_SIZE, LINE_FLOATS)
    padded = round_up(rows.count, TILE_QUERIES)
    rows.queries = memory
    rows.scores = memory + padded * query_stride
    rows.biases = rows.scores + padded * KEY_SPAN
    for row in range(padded):
        source = row_of(rows, query, min(row, rows.count - 1))
        query.copy(memory + row * query_stride, query_stride, source, 0, query.column_stride, 1, KEY_SIZE)
    start(problem, rows.states, padded)
    if problem.block_keys:
        take_listed(rows, worker, problem.scoring, split, splits)
        if problem.other:
            take_listed(rows, worker, problem.other, split, splits)
        return
    shown = Shown(begin=problem.keys, end=0, floor=LOWEST)
    find_keys(rows, shown, rows.biases)
    length = round_up(ceil_div(shown.end - shown.begin, splits), LANES)
    begin = shown.begin + split * length
    take_keys(rows, worker, problem.scoring, shown, begin, min(shown.end, begin + length))


def finish_rows(rows: Rows, worker: Worker, states: Floats) -> None:
    problem = rows.problem
    row = 0
    while row < rows.count:
        head = rows.group * problem.heads_per_key + (rows.first + row) // problem.queries
        query = (rows.first + row) % problem.queries
        count = min(rows.count - row, problem.queries - query)
        finish(problem, worker, states + row * state_floats(problem), rows.sequence, head, query, count)
        row += count


def attend_units(splitting: Splitting, worker: Worker, first_unit: int, last_unit: int) -> None:
    """A unit is a split of a block."""
    problem = splitting.problem
    span = splitting.row_span
    splits = splitting.splits
    states_size = span * state_floats(problem)
    if not reserve(worker, states_size + span * (round_up(KEY_SIZE, LINE_FLOATS) + 2 * KEY_SPAN) + PIECE + LANES):
        return
    memory = worker.scratch.start + states_size
    each = ceil_div(splitting.rows, span)
    groups = problem.heads // problem.heads_per_key
    for unit in range(first_unit, last_unit):
        block = unit // splits
        first = block % each * span
        count = min(span, splitting.rows - first)
        rows = Rows(
            problem=problem, sequence=block // each // groups, group=block // each % groups, first=first, count=count
        )
        states = splitting.states + block * splits * states_size if splits > 1 else worker.scratch.start
        rows.states = states + unit % splits * states_size
        attend(rows, worker, unit % splits, splits, memory)
        if splits == 1 or fetch_add(splitting.finished + block, 1) == splits - 1:
            for split in range(1, splits):
                for row in range(count):
                    state = states + row * state_floats(problem)
                    merge(problem, state, state + split * states_size)
            finish_rows(rows, worker, states)


def attend_in_splits(splitting: Splitting, worker: Worker, first_unit: int, last_unit: int) -> None:
    """Lend this worker's scratch memory to those that do the splits."""
    launch = splitting.problem.launch
    units = splitting.blocks * splitting.splits
    if not reserve(worker, units * splitting.row_span * state_floats(splitting.problem)):
        return
    splitting.states = worker.scratch.start
    splitting.finished = stack_words(MOST_SPLIT_BLOCKS)
    for block in range(splitting.blocks):
        write_words(splitting.finished + block, 0)
    launch.share(launch, splitting.workers, units, attend_units, splitting)


def decode(problem: Attention) -> None:
    if problem.sequences * problem.heads * problem.queries == 0:
        return
    launch = problem.launch
    rows = problem.heads_per_key * problem.queries
    row_span = min(MOST_ROWS, round_up(rows, TILE_QUERIES))
    blocks = problem.sequences * (problem.heads // problem.heads_per_key) * ceil_div(rows, row_span)
    work = blocks * (problem.keys + 8) * (KEY_SIZE + VALUE_SIZE) * (row_span // TILE_QUERIES)
    workers = max(1, min(launch.threads, work // LEAST_WORK))
    splits = min(ceil_div(UNITS_PER_WORKER * workers, blocks), problem.keys // SHORTEST_SPLIT)
    splitting = Splitting(problem=problem, workers=workers, rows=rows, row_span=row_span, blocks=blocks, splits=1)
    if workers > 1 and splits > 1 and blocks <= MOST_SPLIT_BLOCKS:
        splitting.splits = splits
        launch.share(launch, 1, 1, attend_in_splits, splitting)
    else:
        launch.share(launch, workers, blocks, attend_units, splitting)
