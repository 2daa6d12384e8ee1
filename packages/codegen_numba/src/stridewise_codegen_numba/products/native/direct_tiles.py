"""One register tile of a direct convolution. Every stride is a constant, and a tap on the padding has no code."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import groupby

from numba.extending import typeof_impl

from stridewise_codegen_numba.products.direct_plan import TileShape, Uses
from stridewise_codegen_numba.products.geometry import UNROLL, Geometry
from stridewise_codegen_numba.products.native.intrinsics import lanes_of, load_floats
from stridewise_codegen_numba.products.native.microkernels import Variable, loop, pinned, zero_sums
from stridewise_codegen_numba.vectors.annotations import Floats, Int
from stridewise_codegen_numba.vectors.arithmetic import fma
from stridewise_codegen_numba.vectors.extension import primitive
from stridewise_codegen_numba.vectors.memory import load, store
from stridewise_codegen_numba.vectors.types import StaticType
from stridewise_codegen_numba.vectors.values import Address, Value, int64

typeof_impl.register(TileShape)(lambda shape, _: StaticType(shape))

Sums = list[list[Variable[Value]]]


def _add_dense(shape: TileShape, sums: Sums, uses: Uses, pixels: Address, weights: Address) -> None:
    code, line = pixels.code, shape.line
    geometry = Geometry.of(code.machine)
    lanes, panel = geometry.lanes, geometry.panel
    columns = [c // panel * shape.panel_stride + c % panel for c in range(0, shape.filters, lanes)]

    def step(tap: int, pixels: Address, weights: Address, channel: int) -> None:
        factors = [load_floats(weights + ((tap * shape.channels + channel) * panel + c)) for c in columns]
        for place in (place for place, used in uses if used == tap):
            x = load(pixels + (line.pixel(place, tap) * shape.pixel_stride + channel * shape.channel_stride))
            for total, factor in zip(sums[place], factors, strict=True):
                total.set(pinned(fma(x.widen(lanes), factor, total.get())))

    turn = max(1, UNROLL // line.taps)
    looped = 0 if shape.channels <= UNROLL else shape.channels - shape.channels % turn
    for tap in sorted({tap for _, tap in uses}):
        if looped:
            with loop(0, code.constant(looped, int64), turn) as first:
                for channel in range(turn):
                    step(tap, pixels + first * shape.channel_stride, weights + first * panel, channel)
        for channel in range(looped, shape.channels):
            step(tap, pixels, weights, channel)


def _add_depthwise(shape: TileShape, sums: Sums, uses: Uses, pixels: Address, weights: Address) -> None:
    """Each pixel is loaded once for all the places that see it."""
    code, line = pixels.code, shape.line
    factors = [load_floats(weights + tap * Geometry.of(code.machine).panel) for tap in range(line.taps)]
    count = code.constant(shape.filters, int64) if shape.filters < lanes_of(code) else None
    for pixel, pairs in groupby(sorted(uses, key=lambda pair: line.pixel(*pair)), lambda pair: line.pixel(*pair)):
        x = load_floats(pixels + pixel * shape.pixel_stride, count)
        for place, tap in pairs:
            sums[place][0].set(pinned(fma(x, factors[tap], sums[place][0].get())))


@primitive
def direct_tile(
    shape: TileShape, target: Floats, place: Int, pixels: Floats, weights: Floats, top: Int, bottom: Int
) -> None:
    """Write the sums of the tile that starts at `place`, over the lines of the window from `top` to `bottom`.

    `pixels` is where that place would have its first tap if there were no padding along the line.
    """
    code, lanes = target.code, lanes_of(target.code)
    vectors = -(-shape.filters // lanes)
    sums = zero_sums(code, shape.places, vectors)
    add: Callable[..., None] = partial(_add_dense if shape.channels else _add_depthwise, shape, sums)
    line_floats = shape.line.taps * max(shape.channels, 1) * Geometry.of(code.machine).panel

    def add_lines(uses: Uses) -> None:
        with loop(top, bottom, 1) as y:
            add(uses, pixels + y * shape.line_stride, weights + y * line_floats)

    *others, (last, _) = shape.line.kinds_of_tiles(shape.places)
    with ExitStack() as otherwise:
        for uses, latest in others:
            is_this, is_later = otherwise.enter_context(code.builder.if_else((place <= latest).llvm))
            with is_this:
                add_lines(uses)
            otherwise.enter_context(is_later)
        add_lines(last)
    for row, totals in enumerate(sums):
        for column, total in enumerate(totals):
            store(target + (row * vectors + column) * lanes, total.get())
