"""Finds the positions of the smallest integer keys of each row, in order, and of equal keys the earliest first.

A short row is ranked by comparing all pairs, and a long one takes a radix sort. Where few keys are wanted, two sweeps
first rule out most of the others. None of the three has a bad case: a row takes linear time.
"""

from __future__ import annotations

from dataclasses import dataclass

from stridewise_codegen_numba.products.native.intrinsics import (
    as_bytes,
    ceil_div,
    in_parallel,
    read_word,
    round_up,
    stack_words,
    write_words,
)
from stridewise_codegen_numba.products.native.settings import ELEMENT, ELEMENT_SIZE
from stridewise_codegen_numba.vectors.annotations import Bytes, Int, Record, Words
from stridewise_codegen_numba.vectors.arithmetic import cast, maximum, minimum
from stridewise_codegen_numba.vectors.extension import primitive
from stridewise_codegen_numba.vectors.lanes import any_lane, fold, iota, item, lane
from stridewise_codegen_numba.vectors.memory import load, pointer, store
from stridewise_codegen_numba.vectors.values import Address, Element, Value, boolean, int64, uint64

ALWAYS_RANKED, LONGEST_RANKED = 24, 256
PASS_COST, KEY_COST = 650, 5
"""Of a radix sort's pass, and of each key in it, in comparisons of vectors."""
WIDEST_DIGIT = 11
BUCKETS = 1 << WIDEST_DIGIT
KEYS_FOR_A_THREAD = 4096
LEAST_THINNING = 4
"""A row is thinned out if it has this many keys for each that may be wanted."""


@dataclass(kw_only=True)
class Rows(Record):
    keys: Bytes
    order: Words
    scratch: Words
    slot_words: int
    count: int
    wanted: int
    length: int
    parts: int


@primitive
def _lane(x: Value, position: Int) -> Int:
    return item(lane(x, position))


@primitive
def _item(x: Value) -> Int:
    return item(x)


@primitive
def _lanes(keys: Address) -> Int:
    code = keys.code
    return Value(code, int64.llvm()(code.machine.vector_bytes // keys.element.size), int64, plain=True)


@primitive
def _vector(keys: Address, count: Int = None) -> Value:
    return load(keys, keys.code.machine.vector_bytes // keys.element.size, count)


@primitive
def _lane_numbers(like: Value) -> Value:
    return iota(like.code, like.element, like.lanes)


@primitive
def _lane_bits(mask: Value) -> Int:
    return item(mask.view(Element("bits", "unsigned", mask.lanes)))


@primitive
def _trailing_zeros(bits: Int) -> Int:
    return bits.like(bits.builder.cttz(bits.llvm, boolean.llvm()(0)))


@primitive
def _bit_length(bits: Int) -> Int:
    return 64 - bits.like(bits.builder.ctlz(bits.llvm, boolean.llvm()(0)))


@primitive
def _above(key: Int, least: Int, shift: Int) -> Int:
    """`(key - least) >> shift`, for a difference that may take all 64 bits."""
    return item((cast(key, uint64) - cast(least, uint64)) >> cast(shift, uint64))


def rank_all_pairs(row: Bytes, length: int, order: Words, wanted: int) -> None:
    keys = pointer(row, ELEMENT)
    ranked = stack_words(LONGEST_RANKED)
    for start in range(0, length, _lanes(keys)):
        count = min(_lanes(keys), length - start)
        own = _vector(keys + start, count)
        ranks = own ^ own
        for other in range(start):
            ranks += cast(load(keys + other) <= own, ELEMENT)
        for other in range(count):
            key = load(keys + start + other)
            ranks += cast((key < own) | (key == own) & (_lane_numbers(own) > other), ELEMENT)
        for other in range(start + count, length):
            ranks += cast(load(keys + other) < own, ELEMENT)
        for position in range(count):
            write_words(ranked + _lane(ranks, position), start + position)
    for rank in range(wanted):
        write_words(order + rank, ranked[rank])


def passes_for(length: int, bits: int) -> int:
    return ceil_div(bits, 8 if length < BUCKETS else WIDEST_DIGIT)  # type: ignore[no-any-return]


def sort_by_digits(row: Bytes, length: int, least: int, bits: int, scratch: Words) -> Words:
    """From the lowest digit of `key - least` up. Gives the one of two lists in `scratch` that has the positions."""
    keys, width = pointer(row, ELEMENT), ceil_div(bits, passes_for(length, bits))
    mask, starts = (1 << width) - 1, stack_words(BUCKETS)
    source, target = scratch, scratch + length
    for position in range(length):
        write_words(source + position, position)
    for shift in range(0, bits, width):
        for digit in range(mask + 1):
            write_words(starts + digit, 0)
        for position in range(length):
            bucket = starts + (_above(keys[position], least, shift) & mask)
            write_words(bucket, bucket[0] + 1)
        total = 0
        for digit in range(mask + 1):
            count = read_word(starts + digit)
            write_words(starts + digit, total)
            total += count
        for rank in range(length):
            position = read_word(source + rank)
            bucket = starts + (_above(keys[position], least, shift) & mask)
            place = bucket[0]
            write_words(bucket, place + 1)
            write_words(target + place, position)
        source, target = target, source
    return source


def sort_row(row: Bytes, length: int, order: Words, wanted: int, scratch: Words) -> None:
    if length <= ALWAYS_RANKED:
        return rank_all_pairs(row, length, order, wanted)
    keys = pointer(row, ELEMENT)
    lows = highs = _vector(keys + (length - _lanes(keys)))
    falls = holds = lows != lows
    for start in range(0, length - 1, _lanes(keys)):
        at = keys + min(start, length - 1 - _lanes(keys))
        lows, highs = minimum(lows, _vector(at)), maximum(highs, _vector(at))
        falls, holds = falls | (_vector(at + 1) < _vector(at)), holds | (_vector(at + 1) >= _vector(at))
    if not (any_lane(falls) and any_lane(holds)):
        for rank in range(wanted):
            write_words(order + rank, length - 1 - rank if any_lane(falls) else rank)
        return None
    least = _item(fold(lows, minimum))
    bits = _bit_length(_above(_item(fold(highs, maximum)), least, 0))
    by_digits = passes_for(length, bits) * (PASS_COST + KEY_COST * length)
    if length <= LONGEST_RANKED and length * length < by_digits * _lanes(keys):
        return rank_all_pairs(row, length, order, wanted)
    positions = sort_by_digits(row, length, least, bits, scratch)
    for rank in range(wanted):
        write_words(order + rank, positions[rank])
    return None


def bound_of(row: Bytes, length: int, groups: int) -> int:
    """A key that at least `groups` others do not exceed: deal the row into that many, and take the largest minimum."""
    keys = pointer(row, ELEMENT)
    bounds = load(keys)
    for group in range(0, groups, _lanes(keys)):
        lows = _vector(keys + group)
        for start in range(group + groups, length - _lanes(keys) + 1, groups):
            lows = minimum(lows, _vector(keys + start))
        bounds = maximum(bounds, fold(lows, maximum)) if group else fold(lows, maximum)
    return _item(bounds)  # type: ignore[no-any-return]


def select_row(row: Bytes, length: int, order: Words, wanted: int, scratch: Words) -> None:
    keys = pointer(row, ELEMENT)
    bound = bound_of(row, length, round_up(wanted, _lanes(keys)))
    positions, candidates = scratch + 2 * length, pointer(scratch + 3 * length, ELEMENT)
    count = ties = 0
    for start in range(0, length, _lanes(keys)):
        first = min(start, length - _lanes(keys))  # the last vector overlaps the one before
        some = _vector(keys + first)
        found = (_lane_bits(some <= bound) if ties < wanted else _lane_bits(some < bound)) >> (start - first)
        while found:
            position = start + _trailing_zeros(found)
            write_words(positions + count, position)
            store(candidates + count, load(keys + position))
            ties += 1 if keys[position] == bound else 0
            count += 1
            found &= found - 1
    sort_row(as_bytes(candidates), count, order, wanted, scratch)
    for rank in range(wanted):
        write_words(order + rank, positions[order[rank]])


def sort_parts(begin: int, end: int, rows: Rows) -> None:
    length, wanted, scratch = rows.length, rows.wanted, rows.scratch + begin * rows.slot_words
    thins = LEAST_THINNING * round_up(wanted, _lanes(pointer(rows.keys, ELEMENT))) <= length
    for number in range(rows.count * begin // rows.parts, rows.count * end // rows.parts):
        row, order = rows.keys + number * length * ELEMENT_SIZE, rows.order + number * wanted
        if thins:
            select_row(row, length, order, wanted, scratch)
        else:
            sort_row(row, length, order, wanted, scratch)


def sort(
    pool: int,
    threads: int,
    keys: Bytes,
    order: Words,
    scratch: Words,
    slot_words: int,
    count: int,
    wanted: int,
    length: int,
) -> None:
    """`scratch` has a slot of `slot_words` for each thread that gets a row."""
    parts = min(min(max(threads, 1), count), ceil_div(count * length, KEYS_FOR_A_THREAD)) if wanted else 0
    rows = Rows(
        keys=keys,
        order=order,
        scratch=scratch,
        slot_words=slot_words,
        count=count,
        wanted=wanted,
        length=length,
        parts=parts,
    )
    in_parallel(pool, sort_parts, parts, rows)
