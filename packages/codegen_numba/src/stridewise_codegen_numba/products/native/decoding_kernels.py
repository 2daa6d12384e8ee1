"""The innermost loops of `decoding.py`. Each reads one of keys and values in place, and prefetches the other."""

from __future__ import annotations

from stridewise_codegen_numba.few_rows.primitives import sums_of_lanes
from stridewise_codegen_numba.products.native.intrinsics import LINE_FLOATS, lanes_of, load_floats
from stridewise_codegen_numba.products.native.microkernels import loop, pinned, zero_sums
from stridewise_codegen_numba.vectors.annotations import Bytes, Floats, Int
from stridewise_codegen_numba.vectors.arithmetic import fma, minimum
from stridewise_codegen_numba.vectors.extension import primitive
from stridewise_codegen_numba.vectors.lanes import part
from stridewise_codegen_numba.vectors.memory import load, pointer, prefetch, store
from stridewise_codegen_numba.vectors.values import Address, Element, Value, int64

_TILE_KEYS = 4
_MOST_VECTORS = 8


def _load_part(row: Address, start: int, size: int) -> Value:
    is_whole = start + lanes_of(row.code) <= size
    return load_floats(row + start, None if is_whole else row.code.constant(size - start, int64))


@primitive
def score_keys(
    scores: Floats, scores_stride: int, queries: Floats, keys: Bytes, stride: Int, count: Int,
    ahead: Bytes, ahead_stride: Int, element: Element, key_size: int, value_size: int, height: int,
) -> None:  # fmt: skip
    """The dot products of `height` padded queries with `count` keys, and a few scores beyond."""
    code, lanes = keys.code, lanes_of(keys.code)
    query_stride = -(-key_size // LINE_FLOATS) * LINE_FLOATS
    with loop(0, count, _TILE_KEYS) as first:
        rows = [pointer(keys + minimum(first + n, count - 1) * stride, element) for n in range(_TILE_KEYS)]
        sums = zero_sums(code, height, _TILE_KEYS)
        for start in range(0, key_size, lanes):
            factors = [load_floats(queries + (query * query_stride + start)) for query in range(height)]
            for n, row in enumerate(rows):
                x = _load_part(row, start, key_size)
                for factor, totals in zip(factors, sums, strict=True):
                    totals[n].set(pinned(fma(factor, x, totals[n].get())))
        for n in range(_TILE_KEYS):
            prefetch(pointer(ahead + (first + n) * ahead_stride, element), 2, value_size)
        folded = sums_of_lanes([total.get() for totals in sums for total in totals])
        for query in range(height):
            vector, lane = divmod(query * _TILE_KEYS, lanes)
            store(scores + query * scores_stride + first, part(folded[vector], lane, _TILE_KEYS))


@primitive
def mix_values(
    states: Floats, states_stride: Int, weights: Floats, weights_stride: int, values: Bytes, stride: Int, count: Int,
    ahead: Bytes, ahead_stride: Int, element: Element, key_size: int, value_size: int, height: int,
) -> None:  # fmt: skip
    """Add `count` values, as weighed by each of `height` queries, to the sums of those."""
    code, lanes = values.code, lanes_of(values.code)
    span = lanes * min(_MOST_VECTORS, (code.machine.registers - 1 - height) // height)
    for begin in range(0, value_size, span):
        starts = range(begin, min(value_size, begin + span), lanes)
        sums = zero_sums(code, height, len(starts))
        with loop(0, count, 1) as key:
            if begin == 0:
                prefetch(pointer(ahead + key * ahead_stride, element), 2, key_size)
            factors = [load(weights + query * weights_stride + key).widen(lanes) for query in range(height)]
            for n, start in enumerate(starts):
                x = _load_part(pointer(values + key * stride, element), start, value_size)
                for factor, totals in zip(factors, sums, strict=True):
                    totals[n].set(pinned(fma(factor, x, totals[n].get())))
        for query, totals in enumerate(sums):
            for start, total in zip(starts, totals, strict=True):
                at = states + query * states_stride + start
                store(at, load_floats(at) + total.get())
