"""A convolution as a matmul of pixels by filters, whose left operand is the image itself.

Near a border, or between the pixels that a transposed convolution spreads out, a place uses only some of the taps.
Places that use the same ones are multiplied together, by just those. So no zero stands in for a missing pixel, where
it would cost time and make a NaN of an infinite weight.
"""

from __future__ import annotations

from dataclasses import dataclass

from stridewise_codegen_numba.products.geometry import PATCH_STRIP, TALL, UNROLL
from stridewise_codegen_numba.products.native.intrinsics import (
    FLOAT_SIZE,
    as_bytes,
    as_words,
    ceil_div,
    read_word,
    record_at,
    round_up,
    stack_words,
    write_words,
)
from stridewise_codegen_numba.products.native.records import Block, Convolution, Matmul, Patches, Side
from stridewise_codegen_numba.products.native.settings import LANES, PANEL
from stridewise_codegen_numba.products.native.tiles import prefetch_operand
from stridewise_codegen_numba.vectors.annotations import Bytes, Floats, Record, Words

ROW_WORDS = 2 * PATCH_STRIP
MOST_PREFETCHED = 48 * 1024  # floats: more would push the panels out of the second cache


@dataclass(kw_only=True)
class Span(Record):
    """Places along a side that use the same taps. They lie `phases` apart."""

    place: int
    places: int
    tap: int
    taps: int
    pixel: int
    """What the first tap reads at the first place."""


SPAN_WORDS = len(Span.__annotations__)


def pixels_a_place(convolution: Convolution, side: Side) -> int:
    """From one place of a span to the next."""
    return 1 if convolution.is_transposed else side.stride


def find_spans(convolution: Convolution, side: Side, room: Words) -> None:
    """In its phase, each tap starts one span and ends one. So `room` is for `2 * taps + phases` of them."""
    side.spans = room
    step = pixels_a_place(convolution, side)
    reaches = stack_words(3 * side.taps)
    for phase in range(min(side.phases, side.places)):
        places = ceil_div(side.places - phase, side.phases)
        for tap in range(side.taps):
            reach = tap * side.dilation
            pixel = reach - side.padding
            is_used = True
            if convolution.is_transposed:  # raised by a multiple of the stride, to divide no negative number
                raised = phase + side.padding + reach * (side.stride - 1)
                pixel = raised // side.stride - reach
                is_used = raised % side.stride == 0
            stop = ceil_div(max(0, side.size - pixel), step) if is_used else 0
            write_words(reaches + 3 * tap, pixel, ceil_div(max(0, -pixel), step), stop)
        done = 0
        while done < places:
            first = 0
            taps = 0
            end = places
            for tap in range(side.taps):
                start = read_word(reaches + 3 * tap + 1)
                stop = read_word(reaches + 3 * tap + 2)
                if start <= done < stop:
                    first = first if taps else tap
                    taps += 1
                    end = min(end, stop)
                elif done < start < stop:
                    end = min(end, start)
            pixel = read_word(reaches + 3 * first) + done * step
            write_words(room + SPAN_WORDS * side.span_count, phase + done * side.phases, end - done, first, taps, pixel)
            side.span_count += 1
            done = end


def places_before(side: Side, span: Span, place: int) -> int:
    gap = max(0, place - span.place)
    return min(span.places, gap if side.phases == 1 else ceil_div(gap, side.phases))


def list_lines(convolution: Convolution, span: Span, first: int, count: int, lines: Words) -> int:
    """Two words for each line of a span that meets a strip: where its pixels are, and its first row in the strip."""
    down = convolution.down
    width = convolution.across.places
    top = first // width
    bottom = ceil_div(first + count, width)
    step = pixels_a_place(convolution, down)
    found = 0
    for image in range(top // down.places, ceil_div(bottom, down.places)):
        above = image * down.places
        for y in range(places_before(down, span, top - above), places_before(down, span, bottom - above)):
            offset = image * convolution.image_stride + (span.pixel + y * step) * down.pixel_stride
            write_words(lines + 2 * found, offset, (above + span.place + y * down.phases) * width - first)
            found += 1
    return found


def list_rows(convolution: Convolution, span: Span, lines: Words, line_count: int, count: int, rows: Words) -> int:
    across = convolution.across
    step = pixels_a_place(convolution, across) * across.pixel_stride
    found = 0
    for line in range(line_count):
        offset = read_word(lines + 2 * line) + span.pixel * across.pixel_stride
        row = read_word(lines + 2 * line + 1)
        for x in range(places_before(across, span, -row), places_before(across, span, count - row)):
            write_words(rows + 2 * found, offset + x * step, row + span.place + x * across.phases)
            found += 1
    return found


def list_segments(problem: Matmul, patches: Patches, lines: Span, places: Span, first_k: int, depth: int) -> None:
    """The parts of a block of the depth that are under the taps of two spans."""
    down = problem.convolution.down
    across = problem.convolution.across
    band = problem.convolution.band
    channel_stride = problem.left.column_stride
    shift = across.tap_shift * across.pixel_stride
    patches.step = shift if band == 1 else channel_stride
    joined = max(1, places.taps) if across.tap_period == 1 and shift == band * patches.step else 1
    band_depth = band * down.taps * across.taps
    found = 0
    for number in range(first_k // band_depth, ceil_div(first_k + depth, band_depth)):
        for y in range(lines.taps):
            first_tap = (lines.tap + y * down.tap_period) * across.taps + places.tap
            offset = number * band * channel_stride + y * down.tap_shift * down.pixel_stride
            for x in range(0, places.taps, joined):
                k = number * band_depth + (first_tap + x * across.tap_period) * band - first_k
                start = max(k, 0)
                length = min(k + joined * band, depth) - start
                if length > 0:
                    write_words(
                        patches.segments + 3 * found, offset + x * shift + (start - k) * patches.step, start, length
                    )
                    found += 1
    patches.segment_count = found


def prefetch_pixels(
    problem: Matmul, block: Block, images: Bytes, first: int, count: int, channels: int, turns: int
) -> None:
    """Prefetch about the pixels that some places are the first to see."""
    convolution = problem.convolution
    down = convolution.down
    across = convolution.across
    if down.places * across.places == 0:
        return
    line = first // across.places
    y = line % down.places * down.stride + (down.taps - 1) * down.dilation - down.padding
    x = first % across.places * across.stride
    pixels = count * down.stride * across.stride
    if convolution.is_transposed:
        y = (line % down.places + down.padding) // down.stride
        x = first % across.places // across.stride
        pixels = ceil_div(count, down.stride * across.stride)
    start = images + line // down.places * convolution.image_stride + y * down.pixel_stride + x * across.pixel_stride
    prefetch_operand(block, problem.left, start, pixels if pixels * channels <= MOST_PREFETCHED else 0, channels, turns)


def multiply_patches(problem: Matmul, block: Block, first: int, first_k: int, spare: Floats) -> None:
    """Multiply a `Block` whose rows are the places from `first` on, and whose `left` is the first image."""
    convolution = problem.convolution
    if problem.rows >= problem.columns:
        channels = problem.depth // (convolution.down.taps * convolution.across.taps)
        turns = ceil_div(block.rows, TALL) * ceil_div(block.columns, PANEL) * block.depth // UNROLL
        phases = convolution.down.phases * convolution.across.phases
        prefetch_pixels(problem, block, block.left, first + block.rows, block.rows, channels, turns // phases)
    lines = stack_words(ROW_WORDS)
    patches = Patches(rows=stack_words(ROW_WORDS), segments=as_words(spare), step=0)
    for y in range(convolution.down.span_count):
        down = record_at(Span, convolution.down.spans + SPAN_WORDS * y)
        line_count = list_lines(convolution, down, first, block.rows, lines)
        for x in range(convolution.across.span_count if line_count else 0):
            across = record_at(Span, convolution.across.spans + SPAN_WORDS * x)
            patches.row_count = list_rows(convolution, across, lines, line_count, block.rows, patches.rows)
            if patches.row_count:
                list_segments(problem, patches, down, across, first_k, block.depth)
                convolution.multiply(block, patches)


def gather_panels(problem: Matmul, block: Block, filters: Bytes, first_k: int, spare: Floats) -> None:
    """Fill the panels of a `Block` with whole bands of filters."""
    right = problem.right
    down = problem.convolution.down
    across = problem.convolution.across
    band = problem.convolution.band
    channel_stride = problem.convolution.right_stride
    copy_floats = problem.routines.copy_floats
    taps = down.taps * across.taps
    width = block.panel_width
    # What is contiguous is transposed at once, and then sorted by tap: a whole band, or else the taps of a channel.
    run = 0 if right.row_stride == 0 else band if channel_stride == taps * right.row_stride else 1
    for column in range(0, block.columns, width):
        columns = min(width, block.columns - column)
        lanes = round_up(columns, LANES)
        for k in range(0, block.depth, band * taps):
            source = filters + column * right.column_stride + (first_k + k) // taps * channel_stride
            panel = block.panels + column // width * block.panel_stride + k * width
            if run:
                for channel in range(0, band, run):
                    start = source + channel * channel_stride
                    target = spare + channel * taps * width
                    right.copy(target, width, start, right.row_stride, right.column_stride, run * taps, columns)
            for tap in range(taps):
                target = panel + tap * band * width
                if run:
                    start = as_bytes(spare + tap * width)
                    copy_floats(target, width, start, FLOAT_SIZE * taps * width, FLOAT_SIZE, band, lanes)
                else:
                    start = source + tap // across.taps * down.right_stride + tap % across.taps * across.right_stride
                    right.copy(target, width, start, channel_stride, right.column_stride, band, columns)
