"""Describes a convolution of any kind to the shared routines, which know only 2-d ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from stridewise_codegen_numba.products.cells import Cells
from stridewise_codegen_numba.products.descriptions import (
    DEPTH_UNIT,
    operand_record,
    panel_strides,
    result_record,
    routines_record,
    strides_of,
)
from stridewise_codegen_numba.products.entry import Entry, Field, Parts
from stridewise_codegen_numba.products.epilogue import make_epilogue, window_axes
from stridewise_codegen_numba.products.geometry import LONGEST_COPIED_DEPTH, TALL
from stridewise_codegen_numba.products.placement import is_depthwise, is_pointwise, winograd_pays
from stridewise_ir import (
    Convolution,
    DType,
    Index,
    Kernel,
    Tile,
    hint,
    larger,
    positions,
    product,
    smaller,
    stride_along,
    unflatten,
)

_FLOATS = Cells(DType.FLOAT32, DType.FLOAT32)
_SPAN_WORDS = 5
_UNIT_ROWS, _UNIT_COLUMNS = 576, 64
"""The sums of a weight's gradient that one thread keeps in its second cache: channels times taps, by filters."""
_SHORTEST_PART = 512


def convolution(entry: Entry, form: Convolution, first: Tile, second: Tile, cores: int) -> Parts:
    if len(form.stride) == 1:
        form = Convolution((1, *form.stride), (0, *form.padding), (1, *form.dilation), form.groups, form.kind)
        first, second = _as_one_line(first), _as_one_line(second)
    if form.kind == "weight_gradient":
        return _weight_gradient(entry, form, first, second, cores)
    return _convolve(entry, form, first, second)


def workspace(kernel: Kernel, cores: int) -> Index:
    """The bytes for the parts of a weight's gradient."""
    if not (kernel.head and isinstance(form := kernel.head.form, Convolution) and form.kind == "weight_gradient"):
        return 0
    units = _Units.of(kernel, form, kernel.head.operands[1], cores)
    return 0 if units.parts == 1 else units.parts * units.count * units.floats * DType.FLOAT32.itemsize


def _as_one_line(tile: Tile) -> Tile:
    return replace(tile, shape=_two_sides(tile.shape), strides=(*tile.strides[:2], 0, tile.strides[2]))


def _two_sides(shape: Sequence[Index]) -> tuple[Index, ...]:
    return *shape[:2], *([1] if len(shape) == 3 else []), *shape[2:]


def _on_own_axes(kernel: Kernel, at: Sequence[Index]) -> tuple[Index, ...]:
    return tuple(at) if len(kernel.outer) == 4 else (*at[:2], at[3])


def _side(entry: Entry, form: Convolution, d: int, image: Tile, right: Tile, places: Index, taps: Index) -> str:
    """`right` is the weight, or the gradient of the result."""
    stride, dilation = form.stride[d], form.dilation[d]
    is_transposed, common = form.kind == "transposed", math.gcd(stride, dilation)
    return entry.record(
        "Side",
        size=image.shape[2 + d],
        places=places,
        taps=taps,
        stride=stride,
        padding=form.padding[d],
        dilation=dilation,
        pixel_stride=strides_of(image)[2 + d] * image.pointer.dtype.itemsize,
        right_stride=strides_of(right)[2 + d] * right.pointer.dtype.itemsize,
        phases=stride if is_transposed else 1,
        tap_period=stride // common if is_transposed else 1,
        tap_shift=-dilation // common if is_transposed else dilation,
    )


def _record(entry: Entry, sides: Sequence[str], image: Tile, right_stride: Index, **fields: Field) -> str:
    assert image.pointer.dtype is DType.FLOAT32
    assert not fields["is_depthwise"] or image.strides[1] == 1
    return entry.record(
        "Convolution",
        down=sides[0],
        across=sides[1],
        image_stride=strides_of(image)[0] * image.pointer.dtype.itemsize,
        right_stride=right_stride,
        multiply=entry.link("patch_tiles", "multiply_tiles", is_depthwise=bool(fields["is_depthwise"])),
        **fields,
    )


def _as_filters(form: Convolution, weight: Tile) -> tuple[Tile, Index]:
    """The weight of a group as `[filter, channel, *tap]`, and the stride from group to group."""
    (count, second, *window), (outer, inner, *steps) = weight.shape, strides_of(weight)
    first = count // form.groups
    if form.kind == "forward":
        return replace(weight, shape=(first, second, *window)), first * outer
    return replace(weight, shape=(second, first, *window), strides=(inner, outer, *steps)), first * outer


def _convolve(entry: Entry, form: Convolution, x: Tile, weight: Tile) -> Parts:
    images, _, *places = _two_sides([axis.extent for axis in entry.kernel.outer])
    depthwise = is_depthwise(form, x.shape[1], entry.kernel.outer[1].extent)
    filters, w_group = _as_filters(form, weight)
    (columns, channels, *window), (w_filter, w_channel, *w_taps) = map(hint, filters.shape), strides_of(filters)
    batches = 1 if depthwise else form.groups
    if depthwise:
        columns, w_filter = form.groups, w_group
    taps, grid = math.prod(window), (images, *places)
    axes = window_axes(batches, 1, product(grid), columns)
    group, _, pixel, column = positions(axes)
    image, down, across = unflatten(pixel, grid)
    at = _on_own_axes(entry.kernel, (image, group * columns + column, down, across))

    x_image, x_channel, *x_pixels = strides_of(x)
    is_matmul = is_pointwise(form, window) and not depthwise and tuple(places) == x.shape[2:]
    pixel_stride = _one_stride((x.shape[0], *x.shape[2:]), (x_image, *x_pixels)) if is_matmul else None

    band, depth_stride = channels, _one_stride((*window, channels), (*w_taps, w_channel))
    gathers_panels = not weight.block and depth_stride is None
    if gathers_panels:
        is_planar = x_pixels[1] == 1 and channels < window[1]  # the lines of a window are then its longest runs
        most = 1 if is_planar else max(1, LONGEST_COPIED_DEPTH // taps)
        band = max(n for n in range(1, most + 1) if channels % n == 0)
        depth_stride = _one_stride(window, w_taps)
        if depth_stride is not None and 1 in (w_filter, w_channel):
            depth_stride = None  # each tap is a matrix that can be copied as it is

    described = None
    if pixel_stride is None:
        sides = [_side(entry, form, d, x, filters, places[d], window[d]) for d in (0, 1)]
        facts = {"band": band, "is_transposed": form.kind == "transposed", "is_depthwise": depthwise}
        described = _record(entry, sides, x, w_channel * weight.pointer.dtype.itemsize, **facts)
        for side, count, stride in zip(sides, window, form.stride, strict=True):
            room = f"stack_words({_SPAN_WORDS * (2 * count + stride)})"
            entry.line(f"{entry.link('convolution', 'find_spans')}({described}, {side}, {room})")
    x_strides = channels * x_channel, 0, pixel_stride or 0, x_channel
    w_strides = w_group, 0, depth_stride or 0, w_filter
    problem = entry.record(
        "Matmul",
        launch=entry.launch(make_epilogue(entry.kernel, axes, at)),
        routines=routines_record(entry, _FLOATS, x.pointer.dtype, pixel_stride is None, gathers_panels),
        left=operand_record(entry, x.pointer, x_strides),
        right=operand_record(
            entry, weight.pointer, panel_strides(weight, 1, channels * taps, columns) if weight.block else w_strides
        ),
        batches=batches,
        rows=product(grid),
        columns=columns,
        depth=channels * taps,
        depth_unit=band * taps if gathers_panels else DEPTH_UNIT,
        transposed=False,
        prepacked=bool(weight.block),
        result=result_record(entry, axes, at),
        convolution=described,
    )
    filters_fit = weight.block or weight.strides[1:] == (9, 3, 1)
    if filters_fit and x_channel == 1 and winograd_pays(form, filters.shape, grid):
        return entry.parts(f"{entry.link('winograd', 'convolve')}({problem}, {entry.link('matmul', 'multiply_part')})")
    return entry.parts(f"{entry.link('matmul', 'matmul')}({problem})")


@dataclass(frozen=True)
class _Units:
    """How a weight's gradient is cut up: see `WeightGradient` in `native/records.py`."""

    groups: int
    channels: int
    columns: int
    taps: int
    channel_span: int
    parts: Index = 1

    @staticmethod
    def of(kernel: Kernel, form: Convolution, gradient: Tile, cores: int) -> _Units:
        filters, channels, *window = (hint(axis.extent) for axis in kernel.outer)
        groups = 1 if is_depthwise(form, channels * form.groups, filters) else form.groups
        taps = math.prod(window)
        blocks = math.ceil(channels / max(TALL, _UNIT_ROWS // taps))
        span = min(channels, TALL * math.ceil(channels / blocks / TALL))
        units = _Units(groups, channels, filters // groups, taps, span)
        depth = gradient.shape[0] * product(gradient.shape[2:])
        return replace(units, parts=larger(1, smaller(math.ceil(2 * cores / units.count), depth // _SHORTEST_PART)))

    @property
    def channel_blocks(self) -> int:
        return math.ceil(self.channels / self.channel_span)

    @property
    def column_blocks(self) -> int:
        return math.ceil(self.columns / _UNIT_COLUMNS)

    @property
    def count(self) -> int:
        return self.groups * self.channel_blocks * self.column_blocks

    @property
    def floats(self) -> int:
        return self.channel_span * self.taps * _UNIT_COLUMNS


def _weight_gradient(entry: Entry, form: Convolution, x: Tile, gradient: Tile, cores: int) -> Parts:
    kernel = entry.kernel
    units = _Units.of(kernel, form, gradient, cores)
    filters, channels, *window = _two_sides([axis.extent for axis in kernel.outer])
    # The epilogue runs in the order of its first store.
    is_by_tap = units.taps > 1 and channels != 1 and stride_along(kernel.stores[0].address, kernel.outer[1]) == 1
    axes = window_axes(units.groups, 1, units.columns, channels * units.taps)
    group, _, row, column = positions(axes)
    digits = unflatten(column, (*window, channels) if is_by_tap else (channels, *window))
    at = _on_own_axes(kernel, (group * units.columns + row, *((digits[2], *digits[:2]) if is_by_tap else digits)))

    if is_pointwise(form, window) and x.shape[2:] == gradient.shape[2:]:
        x, gradient = _with_places_joined(x, gradient)
    sides = [_side(entry, form, d, x, gradient, gradient.shape[2 + d], window[d]) for d in (0, 1)]
    x_channel, (g_image, g_filter, *_) = strides_of(x)[1], strides_of(gradient)
    depthwise = is_depthwise(form, x.shape[1], filters)
    problem = entry.record(
        "Matmul",
        launch=entry.launch(make_epilogue(kernel, axes, at)),
        routines=routines_record(entry, _FLOATS, DType.FLOAT32),
        left=operand_record(entry, x.pointer, (channels * x_channel, 0, 0, x_channel), is_read=False),
        right=operand_record(entry, gradient.pointer, (units.columns * g_filter, 0, 0, g_filter)),
        batches=units.groups,
        rows=channels,
        columns=units.columns,
        depth=gradient.shape[0] * product(gradient.shape[2:]),
        depth_unit=1,
        transposed=True,
        prepacked=False,
        convolution=_record(entry, sides, x, g_image * gradient.pointer.dtype.itemsize, is_depthwise=depthwise),
    )
    plan = entry.record(
        "WeightGradient",
        problem=problem,
        channel_span=units.channel_span,
        channel_blocks=units.channel_blocks,
        column_span=_UNIT_COLUMNS,
        column_blocks=units.column_blocks,
        units=units.count,
        unit_floats=units.floats,
        is_by_tap=is_by_tap,
        parts=1 if kernel.workspace is None else units.parts,
        partial_sums=None if kernel.workspace is None else f"pointer({entry.text(kernel.workspace)}, float32)",
    )
    return entry.parts(f"{entry.link('weight_gradient', 'weight_gradient')}({plan})")


def _with_places_joined(*images: Tile) -> Sequence[Tile]:
    """Images of one size as single lines, if the strides of all allow it. So are all the images together."""
    for dimensions in (0, 2, 3), (2, 3):
        steps = [_one_stride([x.shape[d] for d in dimensions], [x.strides[d] for d in dimensions]) for x in images]
        if None not in steps:
            count, length = (
                1 if 0 in dimensions else images[0].shape[0],
                product(images[0].shape[d] for d in dimensions),
            )
            return [
                replace(x, shape=(count, x.shape[1], 1, length), strides=(*x.strides[:2], 0, step or 0))
                for x, step in zip(images, steps, strict=True)
            ]
    return images


def _one_stride(shape: Sequence[Index], strides: Sequence[Index]) -> Index | None:
    """The stride with which these dimensions can be walked as one, if there is such."""
    long = [(n, stride) for n, stride in zip(shape, strides, strict=True) if n != 1]
    if any(outer != n * inner for (_, outer), (n, inner) in pairwise(long)):
        return None
    return long[-1][1] if long else 1
