"""Describes a product with a long depth and a small result: a weight's gradient, or a matmul like one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from stridewise_codegen_numba import tuning
from stridewise_codegen_numba.products.algorithms import is_depthwise, is_pointwise
from stridewise_codegen_numba.products.cells import FLOATS
from stridewise_codegen_numba.products.descriptions import operand_record, routines_record, strides_of
from stridewise_codegen_numba.products.entry import Entry, Field, Parts
from stridewise_codegen_numba.products.epilogue import Epilogue, make_epilogue, window_axes
from stridewise_codegen_numba.products.geometry import TALL
from stridewise_codegen_numba.products.operands import Matrix, in_memory
from stridewise_codegen_numba.products.packers import Computed
from stridewise_codegen_numba.products.sides import (
    as_one_line,
    convolution_record,
    even_span,
    in_two_dimensions,
    on_own_axes,
    one_stride,
    side_record,
    two_sides,
)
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

_UNIT_FLOATS, _NARROWEST_UNIT, _WIDEST_UNIT = 36 * 1024, 64, 192
"""The sums that one thread keeps in its second cache: channels times taps, by filters."""
_POINTWISE = Convolution((1, 1), (0, 0), (1, 1), 1, "weight_gradient")


@dataclass(frozen=True)
class _Units:
    """How a weight's gradient is cut up: see `WeightGradient` in `native/records.py`."""

    groups: int
    channels: int
    columns: int
    taps: int
    channel_span: int
    column_span: int
    parts: Index = 1

    @staticmethod
    def of(form: Convolution, weight: Sequence[Index], gradient: Tile, cores: int) -> _Units:
        filters, channels, *window = map(hint, weight)
        groups = 1 if is_depthwise(form, weight) else form.groups
        taps, columns = math.prod(window), filters // groups
        # A wide unit reads long runs of the gradient, but the taps of a channel share it for less if they are many.
        widest = _WIDEST_UNIT if taps == 1 or channels * taps * _WIDEST_UNIT <= _UNIT_FLOATS else _NARROWEST_UNIT
        column_span = even_span(columns, widest, _NARROWEST_UNIT)
        channel_span = min(channels, even_span(channels, max(1, _UNIT_FLOATS // column_span // taps), TALL))
        units = _Units(groups, channels, columns, taps, channel_span, column_span)
        depth = gradient.shape[0] * product(gradient.shape[2:])
        return replace(
            units, parts=larger(1, smaller(math.ceil(2 * cores / units.count), depth // tuning.SHORTEST_PART))
        )

    @staticmethod
    def of_matmul(left: Matrix, right: Matrix, cores: int) -> _Units:
        return _Units.of(_POINTWISE, [right.shape[1], left.shape[1]], right, cores)

    @property
    def channel_blocks(self) -> int:
        return math.ceil(self.channels / self.channel_span)

    @property
    def column_blocks(self) -> int:
        return math.ceil(self.columns / self.column_span)

    @property
    def count(self) -> int:
        return self.groups * self.channel_blocks * self.column_blocks

    @property
    def floats(self) -> int:
        return self.channel_span * self.taps * self.column_span


def _deep_operands(kernel: Kernel, cores: int) -> tuple[Matrix, Matrix] | None:
    """The operands of a deep matmul, as images of one line. The one that fills the lanes comes second."""
    [contraction], (batch, row, column), [depth] = kernel.contractions, kernel.outer, kernel.inner
    sizes = [n for n in (row.extent, column.extent) if isinstance(n, int) and n >= tuning.NARROWEST_SIDE]
    if (
        batch.extent != 1
        or len(sizes) < 2
        or math.prod(sizes) >= tuning.SUMS_PER_CORE * cores
        or hint(depth.extent) < max(tuning.DEEP_RATIO * max(sizes), 2 * tuning.SHORTEST_PART)
    ):
        return None
    left = in_memory(Computed(contraction.left, batch, row, depth))
    right = in_memory(Computed(contraction.right, batch, column, depth))
    if not (left and right) or {left.pointer.dtype, right.pointer.dtype} != {DType.FLOAT32}:
        return None
    return as_one_line(left), as_one_line(right)


def _units(kernel: Kernel, cores: int) -> _Units | None:
    if kernel.head and kernel.head.form.kind == "weight_gradient":
        return _Units.of(kernel.head.form, [axis.extent for axis in kernel.outer], kernel.head.operands[1], cores)
    if len(kernel.contractions) == 1 and len(kernel.inner) == 1 and (operands := _deep_operands(kernel, cores)):
        return _Units.of_matmul(*operands, cores)
    return None


def workspace(kernel: Kernel, cores: int) -> Index:
    """The bytes for the sums of each part of the depth."""
    units = _units(kernel, cores)
    return units.parts * units.count * units.floats * DType.FLOAT32.itemsize if units and units.parts != 1 else 0


def matmul(entry: Entry, cores: int) -> Parts | None:
    """None unless the kernel's contraction is deep."""
    kernel = entry.kernel
    if not (operands := _deep_operands(kernel, cores)):
        return None
    along_rows = stride_along(kernel.stores[0].address, kernel.outer[1]) == 1
    sides = [axis.extent for axis in kernel.outer[1:]]
    axes = window_axes(1, 1, *(reversed(sides) if along_rows else sides))
    at = positions(axes)[2:]
    epilogue = make_epilogue(kernel, axes, (0, *(reversed(at) if along_rows else at)))
    return _in_parts(entry, _POINTWISE, (1, 1), *operands, _Units.of_matmul(*operands, cores), epilogue, along_rows)


def weight_gradient(entry: Entry, form: Convolution, x: Tile, gradient: Tile, cores: int) -> Parts:
    kernel = entry.kernel
    form, x, gradient = in_two_dimensions(form, x, gradient)
    _, channels, *window = shape = two_sides([axis.extent for axis in kernel.outer])
    units = _Units.of(form, shape, gradient, cores)
    # The epilogue runs in the order of its first store.
    is_by_tap = units.taps > 1 and channels != 1 and stride_along(kernel.stores[0].address, kernel.outer[1]) == 1
    axes = window_axes(units.groups, 1, units.columns, channels * units.taps)
    group, _, row, column = positions(axes)
    digits = unflatten(column, (*window, channels) if is_by_tap else (channels, *window))
    at = on_own_axes(kernel, (group * units.columns + row, *((digits[2], *digits[:2]) if is_by_tap else digits)))

    if is_pointwise(form, window) and x.shape[2:] == gradient.shape[2:]:
        x, gradient = _with_places_joined(x, gradient)
    left, right = (Matrix(tile.pointer, tile.shape, tile.strides) for tile in (x, gradient))
    return _in_parts(entry, form, window, left, right, units, make_epilogue(kernel, axes, at), True, is_by_tap)


def _in_parts(
    entry: Entry,
    form: Convolution,
    window: Sequence[Index],
    x: Matrix,
    gradient: Matrix,
    units: _Units,
    epilogue: Epilogue,
    transposed: bool,
    is_by_tap: bool = False,
) -> Parts:
    kernel, channels, depthwise = entry.kernel, units.channels, units.groups != form.groups
    sides = [side_record(entry, form, d, x, gradient, gradient.shape[2 + d], window[d]) for d in (0, 1)]
    (_, x_channel, _, x_pixel), (g_image, g_filter, _, g_pixel) = strides_of(x), strides_of(gradient)
    facts: dict[str, Field] = {
        "is_depthwise": depthwise,
        "multiply": entry.link("patch_tiles", "multiply_tiles", is_depthwise=depthwise),
    }
    problem = entry.record(
        "Matmul",
        launch=entry.launch(epilogue),
        routines=routines_record(entry, FLOATS, DType.FLOAT32),
        left=operand_record(entry, x.pointer, (channels * x_channel, 0, x_pixel, x_channel), x.offset, is_read=False),
        right=operand_record(
            entry, gradient.pointer, (units.columns * g_filter, 0, g_pixel, g_filter), gradient.offset
        ),
        batches=units.groups,
        rows=channels,
        columns=units.columns,
        depth=gradient.shape[0] * product(gradient.shape[2:]),
        depth_unit=1,
        transposed=transposed,
        prepacked=False,
        convolution=convolution_record(entry, sides, x, g_image * gradient.pointer.dtype.itemsize, **facts),
    )
    plan = entry.record(
        "WeightGradient",
        problem=problem,
        channel_span=units.channel_span,
        channel_blocks=units.channel_blocks,
        column_span=units.column_span,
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
    count, _, height, width = images[0].shape
    for dimensions, lines, length in ((0, 2, 3), 1, count * height * width), ((2, 3), count, height * width):
        steps = [one_stride([x.shape[d] for d in dimensions], [x.strides[d] for d in dimensions]) for x in images]
        joined = [
            replace(x, shape=(lines, x.shape[1], 1, length), strides=(*x.strides[:2], 0, step))
            for x, step in zip(images, steps, strict=True)
            if step is not None
        ]
        if len(joined) == len(images):
            return joined
    return images
