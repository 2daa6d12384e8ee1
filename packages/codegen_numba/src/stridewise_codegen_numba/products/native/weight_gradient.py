"""The gradient of a convolution's weight: for each tap, a matmul of channels by filters whose depth is the places.

A tap is multiplied only at the places where it meets a pixel. The image is read in place, and a chunk of the result's
gradient is packed once for all the taps. Where the result is small, the depth is cut into parts for the threads. The
sizes alone decide on those, and they are added in order.
"""

from __future__ import annotations

from dataclasses import dataclass

from stridewise_codegen_numba.products.geometry import TALL, UNROLL
from stridewise_codegen_numba.products.native.convolution import prefetch_pixels
from stridewise_codegen_numba.products.native.intrinsics import (
    FLOAT_SIZE,
    LINE_FLOATS,
    as_bytes,
    as_words,
    ceil_div,
    even_span,
    load_floats,
    read_word,
    round_up,
    write_words,
)
from stridewise_codegen_numba.products.native.records import Block, Matmul, Patches, WeightGradient, Worker
from stridewise_codegen_numba.products.native.scratch import reserve
from stridewise_codegen_numba.products.native.settings import LANES, PANEL
from stridewise_codegen_numba.products.native.tiles import prefetch_operand
from stridewise_codegen_numba.products.native.windows import TRANSPOSED_COLUMNS, finish
from stridewise_codegen_numba.vectors.annotations import Bytes, Floats, Record, Words
from stridewise_codegen_numba.vectors.memory import store

CHUNK = 128
ENTRY_WORDS = 5
COLLIDING_STRIDE = 512
COPIED_FLOATS = 48 * 1024
LEAST_WORK = 1 << 18


@dataclass(kw_only=True)
class Image(Record):
    """Where the images are read: in place, or from a copy of some lines. Strides count bytes."""

    start: Bytes
    stride: int
    line_stride: int
    pixel_stride: int


def fetch_chunk(problem: Matmul, block: Block, gradient: Bytes, first: int, lines: Words) -> int:
    """Pack the places from `first` on. List each line's image, its `y`, its range of `x`, and its row in the panels."""
    right = problem.right
    down = problem.convolution.down
    across = problem.convolution.across
    panels = block.panels
    count = block.depth
    x = first % across.places
    y = first // across.places % down.places
    image = first // across.places // down.places
    found = 0
    done = 0
    while done < count:
        block.panels = panels + done * PANEL
        block.depth = min(across.places - x, count - done)
        source = gradient + image * problem.convolution.right_stride + y * down.right_stride + x * across.right_stride
        right.pack(block, source, across.right_stride, right.column_stride)
        write_words(lines + ENTRY_WORDS * found, image, y, x, x + block.depth, done)
        found += 1
        done += block.depth
        x = 0
        y += 1
        if y == down.places:
            y = 0
            image += 1
    block.panels = panels
    return found


def fetch_image(problem: Matmul, image: Image, lines: Words, line_count: int, channels: int, room: Floats) -> None:
    """Copy the lines that a chunk sees, if their pixels are so far apart that they fall into few sets of the cache."""
    convolution = problem.convolution
    down = convolution.down
    across = convolution.across
    last = lines + ENTRY_WORDS * (line_count - 1)
    top = min(down.size, max(0, read_word(lines + 1) * down.stride - down.padding))
    bottom = max(
        0, min(down.size, read_word(last + 1) * down.stride - down.padding + (down.taps - 1) * down.dilation + 1)
    )
    top += read_word(lines) * down.size
    bottom += read_word(last) * down.size
    stride = FLOAT_SIZE * (round_up(channels, LINE_FLOATS) | LINE_FLOATS)
    collides = problem.left.column_stride == FLOAT_SIZE and across.pixel_stride * across.stride % COLLIDING_STRIDE == 0
    is_shared = down.taps * across.taps > 1 and not convolution.is_depthwise
    if collides and is_shared and (bottom - top) * across.size * stride <= FLOAT_SIZE * COPIED_FLOATS:
        for line in range(top, bottom):
            source = image.start + line // down.size * image.stride + line % down.size * image.line_stride
            target = room + (line - top) * across.size * (stride // FLOAT_SIZE)
            problem.routines.copy_floats(
                target, stride // FLOAT_SIZE, source, image.pixel_stride, FLOAT_SIZE, across.size, channels
            )
        image.pixel_stride = stride
        image.line_stride = across.size * stride
        image.stride = down.size * image.line_stride
        image.start = as_bytes(room) + -top * image.line_stride


def list_segments(
    problem: Matmul, image: Image, patches: Patches, lines: Words, line_count: int, tap_y: int, tap_x: int
) -> None:
    """The places of a chunk at which a tap meets a pixel."""
    down = problem.convolution.down
    across = problem.convolution.across
    above = tap_y * down.dilation - down.padding
    before = tap_x * across.dilation - across.padding
    low = ceil_div(max(0, -before), across.stride)
    high = ceil_div(max(0, across.size - before), across.stride)
    found = 0
    for number in range(line_count):
        line = lines + ENTRY_WORDS * number
        y = read_word(line + 1) * down.stride + above
        start = max(low, read_word(line + 2))
        length = min(high, read_word(line + 3)) - start
        if 0 <= y < down.size and length > 0:
            offset = read_word(line) * image.stride + y * image.line_stride
            offset += (start * across.stride + before) * image.pixel_stride
            write_words(patches.segments + 3 * found, offset, read_word(line + 4) + start - read_word(line + 2), length)
            found += 1
    patches.segment_count = found
    patches.step = across.stride * image.pixel_stride


def finish_unit(plan: WeightGradient, worker: Worker, sums: Floats, spare: Floats, unit: int) -> None:
    """Hand a unit's sums to the epilogue, whose rows are filters and whose columns are channels and taps."""
    problem = plan.problem
    taps = problem.convolution.down.taps * problem.convolution.across.taps
    column = unit % plan.column_blocks * plan.column_span
    channel = unit // plan.column_blocks % plan.channel_blocks * plan.channel_span
    columns = min(plan.column_span, problem.columns - column)
    channels = min(plan.channel_span, problem.rows - channel)
    worker.window.batch = unit // (plan.column_blocks * plan.channel_blocks)
    length = channels if plan.is_by_tap else channels * taps
    for tap in range(taps if plan.is_by_tap else 1):
        first = tap * problem.rows + channel if plan.is_by_tap else channel * taps
        source = sums + tap * plan.channel_span * plan.column_span
        finish(problem, worker, source, plan.column_span, first, length, column, columns, spare)


def finishing_floats(plan: WeightGradient) -> int:
    length: int = round_up(plan.unit_floats // plan.column_span, LINE_FLOATS)
    return TRANSPOSED_COLUMNS * length


def sum_part(plan: WeightGradient, worker: Worker, number: int) -> None:
    problem = plan.problem
    left = problem.left
    convolution = problem.convolution
    across = convolution.across
    taps = convolution.down.taps * across.taps
    unit = number % plan.units
    column = unit % plan.column_blocks * plan.column_span
    channel = unit // plan.column_blocks % plan.channel_blocks * plan.channel_span
    group = unit // (plan.column_blocks * plan.channel_blocks)
    pixels = left.address + group * left.batch_stride + channel * left.column_stride
    gradient = problem.right.address + group * problem.right.batch_stride + column * problem.right.column_stride

    panel_stride = (CHUNK + LANES) * PANEL
    spare = worker.scratch.start + plan.unit_floats
    sums = worker.scratch.start if plan.parts == 1 else plan.partial_sums + number * plan.unit_floats
    block = Block(panels=spare + finishing_floats(plan) + COPIED_FLOATS, panel_width=PANEL, panel_stride=panel_stride)
    pixels += FLOAT_SIZE * column if convolution.is_depthwise else 0
    block.columns = min(plan.column_span, problem.columns - column)
    block.sums_stride = plan.column_span * (1 if plan.is_by_tap else taps)
    lines = as_words(block.panels + plan.column_span // PANEL * panel_stride)
    segments = lines + ENTRY_WORDS * CHUNK
    rows = segments + 3 * CHUNK
    patches = Patches(rows=rows, segments=segments, step=0)
    channels = min(plan.channel_span, problem.rows - channel)
    for row in range(channels):
        write_words(rows + 2 * row, row * left.column_stride, row)
    places = max(1, convolution.down.places * across.places)

    begin = problem.depth * (number // plan.units) // plan.parts
    end = problem.depth * (number // plan.units + 1) // plan.parts
    chunk = even_span(max(1, end - begin), CHUNK, 1)
    for first in range(begin, max(begin + 1, end), chunk):
        block.depth = min(chunk, end - first)
        block.accumulate = first > begin
        line_count = fetch_chunk(problem, block, gradient, first, lines) if block.depth else 0
        image = Image(
            start=pixels,
            stride=convolution.image_stride,
            line_stride=convolution.down.pixel_stride,
            pixel_stride=across.pixel_stride,
        )
        if line_count:
            fetch_image(problem, image, lines, line_count, channels, spare + finishing_floats(plan))
        block.left = image.start
        # The first half of the work prefetches the next chunk of one operand, and the second half that of the other.
        turns = ceil_div(channels, TALL) * ceil_div(block.columns, PANEL) * taps * chunk // (2 * UNROLL)
        ahead = first + chunk
        start = gradient + ahead // places * convolution.right_stride + ahead % places * across.right_stride
        prefetch_operand(block, problem.right, start, chunk, block.columns, turns)
        for tap in range(taps):
            list_segments(problem, image, patches, lines, line_count, tap // across.taps, tap % across.taps)
            block.sums = sums + tap * plan.column_span * (plan.channel_span if plan.is_by_tap else 1)
            early = channels if tap != taps // 2 else min(channels, round_up(channels // 2, TALL)) if taps == 1 else 0
            patches.rows = rows
            patches.row_count = early
            convolution.multiply(block, patches)
            if tap == taps // 2:
                prefetch_pixels(
                    problem, block, pixels, ahead, chunk, block.columns if convolution.is_depthwise else channels, turns
                )
                patches.rows += 2 * early
                patches.row_count = channels - early
                convolution.multiply(block, patches)
    if plan.parts == 1:
        finish_unit(plan, worker, sums, spare, unit)


def sum_parts(plan: WeightGradient, worker: Worker, first: int, last: int) -> None:
    table_words = (ENTRY_WORDS + 3) * CHUNK + 2 * plan.channel_span
    operands = COPIED_FLOATS + (CHUNK + LANES) * plan.column_span
    if reserve(worker, plan.unit_floats + finishing_floats(plan) + operands + 2 * table_words):
        for number in range(first, last):
            sum_part(plan, worker, number)


def add_parts(plan: WeightGradient, worker: Worker, first: int, last: int) -> None:
    if reserve(worker, finishing_floats(plan)):
        for unit in range(first, last):
            sums = plan.partial_sums + unit * plan.unit_floats
            for part in range(1, plan.parts):
                more = sums + part * plan.units * plan.unit_floats
                for at in range(0, plan.unit_floats, LANES):
                    store(sums + at, load_floats(sums + at) + load_floats(more + at))
            finish_unit(plan, worker, sums, worker.scratch.start, unit)


def weight_gradient(plan: WeightGradient) -> None:
    launch = plan.problem.launch
    floats = plan.units * plan.unit_floats
    workers = max(1, min(launch.threads, floats * (plan.problem.depth + 16) // LEAST_WORK))
    launch.share(launch, workers, plan.units * plan.parts, sum_parts, plan)
    if plan.parts > 1:
        launch.share(launch, workers, plan.units, add_parts, plan)
