"""A convolution of static sizes whose packed weights stay in the cache, as a kernel of its own.

Its sums are so short that the shared routines would spend as long between tiles, and in the epilogue's own pass.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from stridewise_codegen_numba import tuning
from stridewise_codegen_numba.generator import BEGIN, END, LAUNCH, TASKS, kernel_emitter, module
from stridewise_codegen_numba.generator.emitter import Emitter, Lanes, Term, call
from stridewise_codegen_numba.generator.loops import loop
from stridewise_codegen_numba.products.algorithms import goes_direct, is_depthwise, is_pointwise, line_of
from stridewise_codegen_numba.products.descriptions import strides_of
from stridewise_codegen_numba.products.direct_plan import Columns, Line, TileShape, cut_filters, strip_of
from stridewise_codegen_numba.products.entry import Parts
from stridewise_codegen_numba.products.geometry import LINE_FLOATS, Geometry
from stridewise_codegen_numba.products.sides import in_two_dimensions, on_own_axes, one_stride, two_sides
from stridewise_codegen_numba.products.sources import NATIVE, native_source
from stridewise_ir import (
    AnchorValue,
    Axis,
    Convolution,
    DType,
    Index,
    Kernel,
    Node,
    Store,
    Tile,
    ceil_div,
    hint,
    larger,
    positions,
    product,
    rewrite_stores,
    smaller,
    stride_along,
    unflatten,
)

_IMPORTS = (
    "from stridewise_codegen_numba.products.direct_plan import Line, TileShape",
    f"from {NATIVE}.direct_tiles import direct_tile",
    f"from {NATIVE}.threads import share_tasks",
)
_FIRST_AXIS = 100


def direct(kernel: Kernel, geometry: Geometry, cores: int) -> Parts | None:
    """None if the kernel is one for the shared routines."""
    if kernel.head is None or not kernel.head.operands[1].block:
        return None
    form, x, weight = in_two_dimensions(kernel.head.form, *kernel.head.operands)
    result = two_sides([axis.extent for axis in kernel.outer])
    is_plain = x.pointer.dtype is DType.FLOAT32 and all(isinstance(n, int) for n in strides_of(x)[1:])
    if not (is_plain and goes_direct(form, x.shape, weight.shape, result, geometry)):
        return None
    writer = _Direct(kernel, form, x, weight, result, geometry)
    if not (writer.is_channels_last or writer.transposes):
        return None
    return Parts(writer.source(cores), {"share_tasks": (native_source("threads", geometry), "share_tasks")}, {})


class _Direct:
    """A task is a strip of places in one line of the result, by all the filters or, if strips are few, some."""

    def __init__(
        self, kernel: Kernel, form: Convolution, x: Tile, weight: Tile, result: Sequence[Index], geometry: Geometry
    ) -> None:
        self.kernel, self.form, self.x, self.weight, self.geometry = kernel, form, x, weight, geometry
        images, filters, height, width = result
        self.is_depthwise = is_depthwise(form, weight.shape)
        self.line = line_of(form, x.shape, weight.shape, result)
        self.strides = [strides_of(x)[0], *map(hint, strides_of(x)[1:])]
        step = one_stride(x.shape[2:], self.strides[2:])
        self.is_one_line = is_pointwise(form, weight.shape[2:]) and step is not None
        if step is not None and self.is_one_line:
            self.line, self.strides[3] = Line(hint(height * width), hint(height * width), 1, 1, 0, 1), step
        self.tiles = cut_filters(self.line, hint(filters), self.is_depthwise, geometry)
        self.strip = strip_of(self.tiles)
        self.counts = images, 1 if self.is_one_line else height, ceil_div(self.line.places, self.strip)
        self.sides = height, width
        self.depth = hint(product(weight.shape[1:]))
        address = kernel.stores[0].address
        self.is_channels_last = stride_along(address, kernel.outer[1]) == 1
        is_planar = not self.is_channels_last and stride_along(address, kernel.outer[-1]) == 1
        is_long = (self.is_depthwise or hint(filters) <= geometry.lanes) and self.depth > tuning.MOST_SUMMED_TAPS
        self.transposes = is_planar and is_long and self.line.places % self.strip == 0
        """A tile that takes long repays that, unless the last of a line would need masked stores."""

    def source(self, cores: int) -> str:
        strips, parts = hint(product(self.counts)), 1
        while strips * parts < 2 * cores and 2 * parts <= self.tiles[0].count:
            parts *= 2
        task = Axis(_FIRST_AXIS, parts * product(self.counts))
        part, *where = unflatten(task, [parts, *self.counts])
        code = kernel_emitter(self.kernel)
        most = max(columns.places * -(-columns.filters // self.geometry.lanes) for columns in self.tiles)
        floats = (self._planar_width if self.transposes else most) * self.geometry.lanes
        code.line(f"sums = scratch(float32, {floats})")
        if self.transposes:
            code.line(f"planes = scratch(float32, {floats})")
            code.line(f"fill(sums, full(0.0, float32, {self.geometry.lanes}), {floats})")  # rows that fill up a square
        with loop(code, task, (BEGIN, END), name="task"):
            for number, columns in enumerate(self.tiles):
                span = (columns.count * part // parts, columns.count * (part + 1) // parts)
                self._tiles(code, f"TILE{number}", columns, span, *where)

        work = min(self.strip, self.line.places) * hint(self.weight.shape[0]) * (self.depth + 16) / parts
        launch = kernel_emitter(self.kernel)
        grain = math.ceil(tuning.DIRECT_THREAD_WORK / work)
        count, useful = launch.index(task.extent), launch.index(ceil_div(task.extent, grain))
        launch.line(call("share_tasks", "pool", call("min", "threads", useful), count, "tasks", "args").text)
        shapes = [f"TILE{number} = {self._shape(columns)}" for number, columns in enumerate(self.tiles)]
        functions = (TASKS, code.scopes[0].lines), (LAUNCH, launch.scopes[0].lines)
        return module(*functions, imports=[*_IMPORTS, "", *shapes])

    def _shape(self, columns: Columns) -> TileShape:
        channel, line, pixel = map(hint, self.strides[1:])
        channels = 0 if self.is_depthwise else hint(self.weight.shape[1])
        strides = line * self.form.dilation[0], pixel, channel, self.depth * self.geometry.panel
        return TileShape(self.line, columns.places, columns.filters, channels, *strides)

    def _tiles(
        self, code: Emitter, shape: str, columns: Columns, span: Sequence[Index], image: Index, y: Index, strip: Index
    ) -> None:
        form, line, panel = self.form, self.line, self.geometry.panel
        above = y * form.stride[0] - form.padding[0]
        top = larger(ceil_div(-above, form.dilation[0]), 0)
        bottom = smaller(ceil_div(self.x.shape[2] - above, form.dilation[0]), self.weight.shape[2])
        across, down = Axis(_FIRST_AXIS + 1, columns.count), Axis(_FIRST_AXIS + 2, self.strip // columns.places)
        first = columns.first + positions([across])[0] * columns.filters
        place = strip * self.strip + positions([down])[0] * columns.places
        pixel = image * self.strides[0] + above * self.strides[2] + place * line.stride * self.strides[3]
        count = smaller(down.extent, ceil_div(line.places - strip * self.strip, columns.places))
        with loop(code, across, (span[0], span[1]), name="column"), loop(code, down, (0, count), name="tile"):
            pixels = code.place(self.x.pointer, pixel + (first if self.is_depthwise else 0))
            weights = code.place(self.weight.pointer, first // panel * panel * self.depth + first % panel)
            lines = code.index(top), code.index(bottom)
            code.line(call("direct_tile", shape, "sums", code.index(place), pixels, weights, *lines).text)
            (self._planar_epilogue if self.transposes else self._epilogue)(code, columns, (image, first, y, place))

    @property
    def _planar_width(self) -> int:
        return max(1 << (self.strip - 1).bit_length(), self.geometry.lanes)

    def _stores_at(self, at: Sequence[Index], value: AnchorValue) -> tuple[Store, ...]:
        changes: dict[Node, object] = dict(zip(self.kernel.outer, on_own_axes(self.kernel, at), strict=True))
        return rewrite_stores(self.kernel.stores, changes | {AnchorValue(self.kernel.outer, DType.FLOAT32): value})

    def _planar_epilogue(self, code: Emitter, columns: Columns, corner: Sequence[Index]) -> None:
        image, first, y, place = corner
        lanes, width = self.geometry.lanes, self._planar_width
        code.line(call("copy_transposed", "planes", width, "sums", lanes, width, lanes).text)
        row, lane = Axis(_FIRST_AXIS + 3, columns.filters), Axis(_FIRST_AXIS + 4, width)
        value = AnchorValue((row, lane), DType.FLOAT32)
        stores = self._stores_at((image, first + positions([row])[0], y, place + lane), value)
        with loop(code, lane, (0, width), width):
            code.lanes = Lanes(lane, width, Term(str(columns.places)) if columns.places < width else None)
            with loop(code, row, (0, columns.filters), name="plane"):
                sums = call("load", f"planes + ({code.index(row * width).text})", width)
                code.define(value, code.variable(sums, "sum", code.depth))
                code.store(stores)
                self._prefetch(code, stores[0], image, first, y, place + positions([row])[0], 1)
            code.lanes = None

    def _epilogue(self, code: Emitter, columns: Columns, corner: Sequence[Index]) -> None:
        image, first, y, place = corner
        lanes, done = self.geometry.lanes, 0
        pitch = -(-columns.filters // lanes) * lanes
        row = Axis(_FIRST_AXIS + 3, columns.places)
        x = place + positions([row])[0]
        y, x = unflatten(x, self.sides) if self.is_one_line else (y, x)
        while left := columns.filters - done:
            width = max(lanes, 1 << left.bit_length() - 1)
            lane = Axis(_FIRST_AXIS + 4, width)
            value = AnchorValue((row, lane), DType.FLOAT32)
            stores = self._stores_at((image, first + done + lane, y, x), value)
            with loop(code, lane, (0, width), width):
                code.lanes = Lanes(lane, width, Term(str(left)) if left < width else None)
                with loop(code, row, (0, smaller(columns.places, self.line.places - place)), name="place"):
                    sums = call("load", f"sums + ({code.index(row * pitch + done).text})", width)
                    code.define(value, code.variable(sums, "sum", code.depth))
                    code.store(stores)
                    self._prefetch(code, stores[0], image, first + done, y, x, width)
                code.lanes = None
            done += min(left, width)

    def _prefetch(
        self, code: Emitter, store: Store, image: Index, first: Index, y: Index, x: Index, width: int
    ) -> None:
        """For the same place in the next strip. A depthwise tile reads too far apart for the processor to follow."""
        step = stride_along(self.kernel.stores[0].address, self.kernel.outer[-1]) or 0
        ahead = LINE_FLOATS if self.transposes else self.strip * step
        code.line(call("prefetch_to_write", code.place(store.target, store.address + ahead), width).text)
        if self.is_depthwise:
            (down, across), (image_stride, _, line_stride, pixel_stride) = self.form.stride, self.strides
            lowest = y * down - self.form.padding[0] + (self.weight.shape[2] - 1) * self.form.dilation[0]
            corner = image * image_stride + lowest * line_stride + (x + self.strip) * across * pixel_stride + first
            for above, beside in itertools.product(range(min(down, 2)), range(min(across, 2))):
                pixel = corner - above * line_stride + beside * pixel_stride
                code.line(call("prefetch", code.place(self.x.pointer, pixel)).text)
