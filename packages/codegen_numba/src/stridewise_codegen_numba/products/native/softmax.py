"""The online softmax of one query.

Its state is a row of floats: the weighted sum of the values so far in whole lines, then a line that starts with a
vector of partial totals of the weights, and a line that starts with the largest score.
"""

from __future__ import annotations

from math import inf

from stridewise_codegen_numba.products.geometry import NEGLIGIBLE
from stridewise_codegen_numba.products.native.intrinsics import (
    LINE_FLOATS,
    as_float,
    lanes_below,
    load_floats,
    splat_float,
)
from stridewise_codegen_numba.products.native.records import Attention, Scoring, Worker
from stridewise_codegen_numba.products.native.settings import LANES, PANEL
from stridewise_codegen_numba.products.native.windows import run_on
from stridewise_codegen_numba.vectors.annotations import Floats, Int
from stridewise_codegen_numba.vectors.arithmetic import add, fma, maximum, minimum, where
from stridewise_codegen_numba.vectors.elementary import exp, exp_of_normal
from stridewise_codegen_numba.vectors.extension import primitive
from stridewise_codegen_numba.vectors.lanes import any_lane, fold, splat
from stridewise_codegen_numba.vectors.memory import load, store
from stridewise_codegen_numba.vectors.values import Value


@primitive
def _totals(problem: Attention, state: Floats) -> Floats:
    return state + ((problem.value_size + LINE_FLOATS - 1) & -LINE_FLOATS)


@primitive
def _largest(problem: Attention, state: Floats) -> Floats:
    return _totals(problem, state) + LINE_FLOATS


@primitive
def state_floats(problem: Attention) -> Int:
    return (problem.value_size + 3 * LINE_FLOATS - 1) & -LINE_FLOATS


@primitive
def _weight(gap: Value) -> Value:
    return where(gap < NEGLIGIBLE, 0.0, exp_of_normal(gap))


def start(problem: Attention, states: Floats, rows: int) -> None:
    stride = state_floats(problem)
    for position in range(0, rows * stride, LANES):
        store(states + position, splat_float(0.0))
    largest = _largest(problem, states)
    for row in range(rows):
        store(largest + row * stride, splat_float(-inf))


def weigh(
    problem: Attention, scoring: Scoring, state: Floats, scores: Floats, mask: Floats, keys: int, diagonal: int
) -> None:
    """Turn a row of scores into weights, and rescale the sums so far. The query's own position is at `diagonal`."""
    scale = as_float(scoring.scale)
    first = diagonal + scoring.low
    visible = min(keys, diagonal + scoring.high + 1)
    is_masked = bool(problem.mask)
    kept_totals = _totals(problem, state)
    kept_top = _largest(problem, state)
    before = load(kept_top)
    plain = max(0, visible) & -PANEL if first <= 0 else 0
    wide_tops = splat(before, PANEL)  # several vectors at a time, since each comparison waits for the one before
    for key in range(0, plain, PANEL):
        wide = load(scores + key, PANEL) * scale
        if is_masked:
            wide += load(mask + key, PANEL)
        store(scores + key, wide)
        wide_tops = where(wide > wide_tops, wide, wide_tops)
    tops = fold(wide_tops, maximum, LANES)
    for key in range(plain, keys, LANES):
        score = load_floats(scores + key) * scale
        if is_masked:
            score += load_floats(mask + key)
        if key + LANES > visible:
            score = where(lanes_below(visible - key), score, -inf)
        if key < first:
            score = where(lanes_below(first - key), -inf, score)
        store(scores + key, score)
        tops = where(score > tops, score, tops)  # a NaN reaches the result through its own weight
    top = fold(tops, maximum)
    shift = where(top == -inf, 0.0, top)
    totals = load_floats(kept_totals)
    if any_lane((before > -inf) & (before < top)):
        decay = exp(before - shift)
        totals *= decay
        for column in range(0, problem.value_size, LANES):
            store(state + column, load_floats(state + column) * decay)
    wide_totals = splat(as_float(0), PANEL)
    for key in range(0, keys & -PANEL, PANEL):
        wide = _weight(load(scores + key, PANEL) - shift)
        store(scores + key, wide)
        wide_totals += wide
    totals += fold(wide_totals, add, LANES)
    for key in range(keys & -PANEL, keys, LANES):
        weight = _weight(load_floats(scores + key) - shift)
        store(scores + key, weight)
        totals += weight
    store(kept_top, top)
    store(kept_totals, totals)


def merge(problem: Attention, state: Floats, other: Floats) -> None:
    """Take in the state of the same query over other keys."""
    top = maximum(load(_largest(problem, state)), load(_largest(problem, other)))
    shift = where(top == -inf, 0.0, top)
    own = exp(load(_largest(problem, state)) - shift)
    theirs = exp(load(_largest(problem, other)) - shift)
    for column in range(0, problem.value_size, LANES):
        store(state + column, fma(load_floats(other + column), theirs, load_floats(state + column) * own))
    totals = _totals(problem, state)
    store(totals, fma(load_floats(_totals(problem, other)), theirs, load_floats(totals) * own))
    store(_largest(problem, state), top)


def is_any_low(problem: Attention, states: Floats, rows: int) -> bool:
    """Whether some query has had no score above the floor."""
    lowest = splat_float(inf)
    for row in range(rows):
        lowest = minimum(lowest, load(_largest(problem, states + row * state_floats(problem))))
    return bool(any_lane(~(lowest > splat_float(problem.floor))))


def finish(problem: Attention, worker: Worker, states: Floats, sequence: int, head: int, first: int, rows: int) -> None:
    """Hand the states of consecutive queries to the epilogue, each with one total."""
    stride = state_floats(problem)
    for row in range(rows):
        totals = _totals(problem, states + row * stride)
        largest = _largest(problem, states + row * stride)
        total = fold(load_floats(totals), add)
        store(totals, total)
        store(largest, where((total != total) & (load(largest) < inf), total, load(largest)))
    worker.window.batch = sequence
    worker.window.head = head
    run_on(worker.epilogue, worker, states, stride, first, rows, 0, problem.value_size)
