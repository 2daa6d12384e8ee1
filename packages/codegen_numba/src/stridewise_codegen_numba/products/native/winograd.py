"""A float32 convolution of 3x3 taps by Winograd's F(2x2, 3x3): 16 products give 4 pixels, where 36 would.

A unit is a block of tiles by one panel of filters. The direct sum replaces each result that is made of huge or
infinite terms, and no other, so that not even the rounding of a result depends on what lies outside its window.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from stridewise_codegen_numba.products.geometry import TALL, UNROLL
from stridewise_codegen_numba.products.native.intrinsics import (
    FLOAT_SIZE,
    LINE_FLOATS,
    as_bytes,
    as_floats,
    ceil_div,
    even_span,
    load_floats,
    record_at,
    round_up,
    splat_float,
    stack_words,
    words_of,
    write_words,
)
from stridewise_codegen_numba.products.native.records import Block, Matmul, Window, Worker
from stridewise_codegen_numba.products.native.scratch import reserve
from stridewise_codegen_numba.products.native.settings import CHANNEL_SPAN, LANES, PANEL
from stridewise_codegen_numba.products.native.tiles import plan_prefetch
from stridewise_codegen_numba.products.native.transforms import transform_pixels, transform_sums, transform_taps
from stridewise_codegen_numba.products.native.windows import finish
from stridewise_codegen_numba.vectors.annotations import Bytes, Floats, Record, Words
from stridewise_codegen_numba.vectors.arithmetic import where
from stridewise_codegen_numba.vectors.memory import store

TAPS = 9
POINTS = 16
TILE_FLOATS = 14 * 1024  # for each point, the transformed pixels that a thread keeps
MOST_TILES = 54
LEAST_WORK = 1 << 20

DirectSum: TypeAlias = Callable[[Matmul, Worker, int, int, int, int, int], None]


@dataclass(kw_only=True)
class Winograd(Record):
    problem: Matmul
    sum_directly: DirectSum
    channels: int
    tiles_down: int
    tiles_across: int
    tiles: int
    tile_span: int


@dataclass(kw_only=True)
class Line(Record):
    """Results that wait for the direct sums in `window`."""

    window: Window
    values: Floats
    first_pixel: int
    rows_per_head: int


def transform_tiles(
    winograd: Winograd, target: Floats, point_stride: int, zeros: Floats, first: int, count: int
) -> None:
    """Write `[channel block, point, tile, channel]`."""
    convolution = winograd.problem.convolution
    down = convolution.down
    across = convolution.across
    above = 2 - down.padding if convolution.is_transposed else down.padding
    before = 2 - across.padding if convolution.is_transposed else across.padding
    pixels = stack_words(POINTS)
    for channel in range(0, winograd.channels, LANES):
        store(zeros + channel, splat_float(0.0))
    for tile in range(first, first + count):
        line = tile // winograd.tiles_across
        image = winograd.problem.left.address + line // winograd.tiles_down * convolution.image_stride
        top = line % winograd.tiles_down * 2 - above
        leftmost = tile % winograd.tiles_across * 2 - before
        for y in range(top, top + 4):
            for x in range(leftmost, leftmost + 4):
                is_inside = 0 <= y < down.size and 0 <= x < across.size
                pixel = as_floats(image + y * down.pixel_stride + x * across.pixel_stride) if is_inside else zeros
                write_words(pixels + ((y - top) * 4 + x - leftmost), pixel)
        at = target + (tile - first) * CHANNEL_SPAN
        for start in range(0, winograd.channels, CHANNEL_SPAN):
            for channel in range(0, min(CHANNEL_SPAN, winograd.channels - start), LANES):
                transform_pixels(at + channel, point_stride, pixels, start + channel)
            at += POINTS * point_stride


def transform_filters(winograd: Winograd, block: Block, target: Floats, source: Bytes, spare: Floats) -> None:
    """Write `[point, channel, filter]`."""
    right = winograd.problem.right
    taps = as_floats(source)
    tap_stride = winograd.channels * PANEL
    channel_stride = PANEL
    convolution = winograd.problem.convolution
    if not winograd.problem.prepacked:
        run = 1 if convolution.is_transposed else block.depth
        for channel in range(0, block.depth, run):
            start = source + channel * convolution.right_stride
            copied = spare + channel * TAPS * PANEL
            right.copy(copied, PANEL, start, right.element_size, right.column_stride, TAPS * run, block.columns)
        taps = spare
        tap_stride = PANEL
        channel_stride = TAPS * PANEL
    if convolution.is_transposed:  # it is the convolution with the taps in reverse
        taps += (TAPS - 1) * tap_stride
        tap_stride = -tap_stride
    for channel in range(block.depth):
        for column in range(0, block.columns, LANES):
            at = target + channel * PANEL + column
            transform_taps(at, CHANNEL_SPAN * PANEL + LINE_FLOATS, taps + channel * channel_stride + column, tap_stride)


def mend(pool: int, threads: int, arguments: Words) -> None:
    """As the epilogue of the direct sum, replace the NaNs of a `Line`."""
    line = record_at(Line, arguments)
    window = line.window
    for row in range(window.rows):
        results = line.values + (window.head * line.rows_per_head + window.first_row + row - line.first_pixel) * PANEL
        for lane in range(0, window.columns, LANES):
            value = load_floats(results + lane)
            direct = load_floats(window.values + row * window.stride + lane)
            store(results + lane, where(value != value, direct, value))


def finish_tiles(
    winograd: Winograd,
    worker: Worker,
    block: Block,
    sums: Floats,
    point_stride: int,
    first: int,
    column: int,
    spare: Floats,
) -> None:
    """Turn the sums of some tiles into pixels, and hand each line of those to the epilogue."""
    height = winograd.problem.convolution.down.places
    width = winograd.problem.convolution.across.places
    columns = block.columns
    line_stride = 2 * PANEL * MOST_TILES + LINE_FLOATS
    tile = first
    while tile < first + block.rows:
        run = min(first + block.rows - tile, winograd.tiles_across - tile % winograd.tiles_across)
        has_gaps = False
        for position in range(run):
            for lane in range(0, columns, LANES):
                source = sums + (tile - first + position) * PANEL + lane
                has_gaps |= transform_sums(
                    spare + 2 * position * PANEL + lane, line_stride, PANEL, source, point_stride
                )
        image = tile // winograd.tiles_across // winograd.tiles_down
        top = tile // winograd.tiles_across % winograd.tiles_down * 2
        x = tile % winograd.tiles_across * 2
        length = min(2 * run, width - x)
        for y in range(top, min(top + 2, height)):
            pixel = (image * height + y) * width + x
            values = spare + (y - top) * line_stride
            if has_gaps:
                line = Line(
                    window=worker.window, values=values, first_pixel=pixel, rows_per_head=winograd.problem.rows_per_head
                )
                mender = Worker(
                    arguments=words_of(line),
                    window=worker.window,
                    epilogue=mend,
                    faults=worker.faults,
                    scratch=worker.spare_scratch,
                )
                winograd.sum_directly(winograd.problem, mender, 0, pixel, pixel + length, column, column + columns)
            finish(winograd.problem, worker, values, PANEL, pixel, length, column, columns, spare)
        tile += run


def convolve_units(winograd: Winograd, worker: Worker, first_unit: int, last_unit: int) -> None:
    problem = winograd.problem
    right = problem.right
    channels = winograd.channels
    tiles_stride = CHANNEL_SPAN * winograd.tile_span + LINE_FLOATS
    filters_stride = CHANNEL_SPAN * PANEL + LINE_FLOATS
    sums_stride = (winograd.tile_span + TALL) * PANEL + LINE_FLOATS
    tiles_size = ceil_div(channels, CHANNEL_SPAN) * POINTS * tiles_stride
    spare_size = max(channels, max(TAPS * CHANNEL_SPAN + LANES, 4 * MOST_TILES + 1) * PANEL)
    if not reserve(worker, tiles_size + POINTS * (filters_stride + sums_stride) + spare_size):
        return
    tiles = worker.scratch.start
    filters = tiles + tiles_size
    sums = filters + POINTS * filters_stride
    spare = sums + POINTS * sums_stride
    panels = ceil_div(problem.columns, PANEL)
    channel_bytes = FLOAT_SIZE * PANEL if problem.prepacked else problem.convolution.right_stride
    run = CHANNEL_SPAN * channel_bytes
    run_stride = channel_bytes * channels if problem.prepacked else right.column_stride
    runs = TAPS if problem.prepacked else PANEL
    if problem.convolution.is_transposed and not problem.prepacked:
        run = PANEL * right.column_stride
        run_stride = channel_bytes
        runs = CHANNEL_SPAN
    block = Block(sums_stride=PANEL, depth_stride=PANEL, left_stride=FLOAT_SIZE * CHANNEL_SPAN, panel_width=PANEL)

    for unit in range(first_unit, last_unit):
        first = unit // panels * winograd.tile_span
        column = unit % panels * PANEL
        block.rows = min(winograd.tile_span, winograd.tiles - first)
        block.columns = min(PANEL, problem.columns - column)
        if worker.held_first != first or worker.held_count != block.rows:
            worker.held_first = first
            worker.held_count = block.rows
            transform_tiles(winograd, tiles, tiles_stride, spare, first, block.rows)
        start = right.address + column * right.column_stride
        for channel in range(0, channels, CHANNEL_SPAN):
            block.depth = min(CHANNEL_SPAN, channels - channel)
            block.accumulate = channel > 0
            source = start + channel * channel_bytes
            transform_filters(winograd, block, filters, source, spare)
            ahead = (
                source + CHANNEL_SPAN * channel_bytes
                if channel + CHANNEL_SPAN < channels
                else start + PANEL * right.column_stride
            )
            turns = POINTS * ceil_div(block.rows, TALL) * (block.depth // UNROLL)
            plan_prefetch(block, ahead, run, run_stride, runs, turns)
            for point in range(POINTS):
                block.left = as_bytes(tiles + (channel // CHANNEL_SPAN * POINTS + point) * tiles_stride)
                block.panels = filters + point * filters_stride
                block.sums = sums + point * sums_stride
                problem.routines.multiply(block)
        finish_tiles(winograd, worker, block, sums, sums_stride, first, column, spare)


def convolve(problem: Matmul, sum_directly: DirectSum) -> None:
    if problem.rows == 0:
        return
    height = problem.convolution.down.places
    width = problem.convolution.across.places
    tiles = problem.rows // (height * width) * ceil_div(height, 2) * ceil_div(width, 2)
    channels = problem.depth // TAPS
    panels = ceil_div(problem.columns, PANEL)
    workers = max(1, min(problem.launch.threads, problem.rows * problem.columns * problem.depth // LEAST_WORK))
    most = min(MOST_TILES, TILE_FLOATS // round_up(channels, CHANNEL_SPAN))
    winograd = Winograd(
        problem=problem,
        sum_directly=sum_directly,
        channels=channels,
        tiles_down=ceil_div(height, 2),
        tiles_across=ceil_div(width, 2),
        tiles=tiles,
        tile_span=even_span(tiles, min(most, max(TALL, ceil_div(tiles * panels, workers))), 2),
    )
    units = ceil_div(tiles, winograd.tile_span) * panels
    problem.launch.share(problem.launch, workers, units, convolve_units, winograd)
