"""A depthwise convolution, forward or transposed. Lanes run along the channels, and a tile along a line.

Each pixel is loaded once for all the places of a tile that see it, and is skipped if it is padding.
"""

from __future__ import annotations

from collections import defaultdict
from contextlib import nullcontext

from stridewise_codegen_numba.products.native.convolution import ROW_WORDS, SPAN_WORDS, Span, list_lines
from stridewise_codegen_numba.products.native.intrinsics import (
    FLOAT_SIZE,
    as_floats,
    lanes_of,
    load_floats,
    read_word,
    record_at,
    stack_words,
)
from stridewise_codegen_numba.products.native.microkernels import hidden, loop, pinned, when, zero_sums
from stridewise_codegen_numba.products.native.records import Block, Convolution, Matmul
from stridewise_codegen_numba.products.native.settings import (
    DILATION,
    IS_TRANSPOSED,
    LANES,
    PADDING,
    PANEL,
    STRIDE,
    TAPS,
    TILE_PLACES,
)
from stridewise_codegen_numba.vectors.annotations import Bytes, Floats, Int
from stridewise_codegen_numba.vectors.arithmetic import fma, maximum, minimum
from stridewise_codegen_numba.vectors.extension import primitive
from stridewise_codegen_numba.vectors.memory import prefetch, prefetch_to_write, store
from stridewise_codegen_numba.vectors.values import Value


def _uses(
    places: int, taps: int, stride: int, dilation: int, padding: int, is_transposed: int
) -> dict[int, list[tuple[int, int]]]:
    """The places of a tile, and their taps, that see each pixel. Pixels count from the tile's own."""
    uses = defaultdict(list)
    for place in range(places):
        for tap in range(taps):
            reach = tap * dilation - padding
            pixel, gap = divmod(place - reach, stride) if is_transposed else (place * stride + reach, 0)
            if not gap:
                uses[pixel].append((place, tap))
    return dict(sorted(uses.items()))


@primitive
def _tile(
    convolution: Convolution,
    block: Block,
    span: Span,
    line: Bytes,
    pixel: Int,
    row: Int,
    first: Int,
    last: Int,
    column: Int,
    weights: Floats,
    places: int,
    taps: int,
    stride: int,
    dilation: int,
    padding: int,
    is_transposed: int,
) -> None:
    """One vector of channels at the places from `first` to `last` of a tile, which starts at a pixel and a row."""
    down, across, width = convolution.down, convolution.across, block.panel_width
    uses, step = _uses(places, taps, stride, dilation, padding, is_transposed), across.pixel_stride
    count = block.columns - column
    lowest, highest = min(uses), max(uses)
    low, high = maximum(-pixel, lowest), minimum(across.size - pixel, highest + 1)
    corner = line + (pixel + lowest) * step + column * FLOAT_SIZE
    [sums] = zero_sums(row.code, 1, places)

    def add_lines(is_inside: bool, count: Value | None) -> None:
        with loop(0, span.taps, 1) as y:
            first_tap = weights + (span.tap + y * down.tap_period) * taps * width
            factors = [load_floats(first_tap + tap * width) for tap in range(taps)]
            start, offset = corner + y * down.tap_shift * down.pixel_stride, y - y
            for previous, (at, pairs) in zip([lowest, *uses], uses.items()):
                offset = hidden(offset + (at - previous) * step)
                with nullcontext() if is_inside else when((low <= at) & (at < high)):
                    x = load_floats(as_floats(start + offset), count)
                    for place, tap in pairs:
                        sums[place].set(pinned(fma(x, factors[tap], sums[place].get())))

    if not is_transposed:  # what only the next line of places sees
        below = corner + (span.taps * down.tap_shift) * down.pixel_stride
        for place in range(places * stride):
            prefetch(below + place * step, 2)
    is_inside = (low == lowest) & (high > highest)
    with when(count >= lanes_of(row.code)), row.builder.if_else(is_inside.llvm) as (inside, at_a_border):
        with inside:
            add_lines(True, None)
        with at_a_border:
            add_lines(False, None)
    with when(count < lanes_of(row.code)):
        add_lines(False, count)
    for place, total in enumerate(sums):
        with when((first <= place) & (place < last)):
            store(block.sums + (row + place) * block.sums_stride + column, total.get())
            with when(block.results_stride != 0):
                prefetch_to_write(as_floats(block.results + (row + place) * block.results_stride) + column)


def multiply_line(convolution: Convolution, block: Block, span: Span, line: Bytes, row: int) -> None:
    """`row` is that of the line's first place, which may lie before the block."""
    begin = max(0, -row)
    end = min(convolution.across.places, block.rows - row)
    for x in range(begin - begin % (STRIDE if IS_TRANSPOSED else 1), end, TILE_PLACES):
        pixel = x // STRIDE if IS_TRANSPOSED else x * STRIDE
        for column in range(0, block.columns, LANES):
            weights = block.panels + column // PANEL * block.panel_stride + column % PANEL
            _tile(
                convolution, block, span, line, pixel, row + x, begin - x, end - x, column, weights,
                TILE_PLACES, TAPS, STRIDE, DILATION, PADDING, IS_TRANSPOSED,
            )  # fmt: skip


def multiply_lines(problem: Matmul, block: Block, first: int, first_k: int, spare: Floats) -> None:
    """As `multiply_patches`, for a `Block` that has all the taps."""
    convolution = problem.convolution
    lines = stack_words(ROW_WORDS)
    for y in range(convolution.down.span_count):
        span = record_at(Span, convolution.down.spans + SPAN_WORDS * y)
        for number in range(list_lines(convolution, span, first, block.rows, lines)):
            line = block.left + read_word(lines + 2 * number)
            multiply_line(convolution, block, span, line, read_word(lines + 2 * number + 1))
