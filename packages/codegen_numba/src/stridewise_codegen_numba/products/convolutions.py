"""Describes a forward or transposed convolution to the shared routines."""

from __future__ import annotations

import math
from dataclasses import replace

from stridewise_codegen_numba.products.algorithms import is_depthwise, is_pointwise, winograd_pays
from stridewise_codegen_numba.products.cells import FLOATS
from stridewise_codegen_numba.products.descriptions import (
    DEPTH_UNIT,
    operand_record,
    panel_strides,
    prefetched_records,
    routines_record,
    strides_of,
)
from stridewise_codegen_numba.products.entry import Entry, Field, Parts
from stridewise_codegen_numba.products.epilogue import make_epilogue, window_axes
from stridewise_codegen_numba.products.geometry import LONGEST_COPIED_DEPTH
from stridewise_codegen_numba.products.sides import (
    convolution_record,
    even_span,
    in_two_dimensions,
    on_own_axes,
    one_stride,
    side_record,
    two_sides,
)
from stridewise_ir import (
    Axis,
    Convolution,
    Index,
    Kernel,
    Load,
    Store,
    Tile,
    hint,
    positions,
    product,
    stride_along,
    unflatten,
)

_SPAN_WORDS = 5
_TILE_PLACES = 8


def _as_filters(form: Convolution, weight: Tile) -> tuple[Tile, Index]:
    """The weight of a group as `[filter, channel, *tap]`, and the stride from group to group."""
    (count, second, *window), (outer, inner, *steps) = weight.shape, strides_of(weight)
    first = count // form.groups
    if form.kind == "forward":
        return replace(weight, shape=(first, second, *window)), first * outer
    return replace(weight, shape=(second, first, *window), strides=(inner, outer, *steps)), first * outer


def _stride(address: Index, axis: Axis) -> Index:
    stride = stride_along(address, axis)
    assert stride is not None
    return stride


def _are_images_joined(kernel: Kernel) -> bool:
    """Whether the epilogue steps from an image's last pixel to the next one's first as from pixel to pixel."""
    image, _, *sides = kernel.outer
    addresses = [x.address for x in (*kernel.stores, *kernel.nodes) if isinstance(x, Store | Load)]
    extents = [axis.extent for axis in (image, *sides)]
    steps = ([_stride(address, axis) for axis in (image, *sides)] for address in addresses)
    return image.extent == 1 or all(one_stride(extents, strides) is not None for strides in steps)


def _depthwise_routine(entry: Entry, form: Convolution, taps: int, places: int) -> str:
    stride, is_transposed = form.stride[1], form.kind == "transposed"
    unit = stride if is_transposed else 1
    settings = {"taps": taps, "stride": stride, "dilation": form.dilation[1], "padding": form.padding[1]}
    tile = even_span(max(places, 1), max(_TILE_PLACES // unit, 1) * unit, unit)
    return entry.link("depthwise", "multiply_lines", None, is_transposed=is_transposed, tile_places=tile, **settings)


def _bands(x: Tile, filters: Tile) -> tuple[int, Index | None]:
    """For `gather_panels`: the channels in a band, and the stride of the taps if they are to be transposed together."""
    (_, channels, *window), (w_filter, w_channel, *w_taps) = map(hint, filters.shape), strides_of(filters)
    by_lines = x.strides[3] == 1 and channels < window[1]  # the lines of a window are then its longest runs
    most = 1 if by_lines else max(1, LONGEST_COPIED_DEPTH // math.prod(window))
    band = max(n for n in range(1, most + 1) if channels % n == 0)
    return band, None if 1 in (w_filter, w_channel) else one_stride(window, w_taps)


def convolution(entry: Entry, form: Convolution, x: Tile, weight: Tile) -> Parts:
    form, x, weight = in_two_dimensions(form, x, weight)
    images, _, *places = two_sides([axis.extent for axis in entry.kernel.outer])
    depthwise = is_depthwise(form, weight.shape)
    filters, w_group = _as_filters(form, weight)
    (columns, channels, *window), (w_filter, w_channel, *w_taps) = map(hint, filters.shape), strides_of(filters)
    batches = 1 if depthwise else form.groups
    if depthwise:
        columns, w_filter = form.groups, w_group
    taps, grid = math.prod(window), (images, *places)
    filters_fit = weight.block or weight.strides[1:] == (9, 3, 1)
    by_winograd = filters_fit and x.strides[1] == 1 and winograd_pays(form, filters.shape, grid)
    # The epilogue runs along whichever axis its first store is contiguous in.
    is_planar = not by_winograd and _stride(entry.kernel.stores[0].address, entry.kernel.outer[-1]) == 1
    by_image = is_planar or not _are_images_joined(entry.kernel)
    heads, rows = (images, product(places)) if by_image else (1, product(grid))
    axes = window_axes(batches, heads, *((columns, rows) if is_planar else (rows, columns)))
    group, head, *corner = positions(axes)
    pixel, column = reversed(corner) if is_planar else corner
    image, down, across = (head, *unflatten(pixel, places)) if by_image else unflatten(pixel, grid)
    at = on_own_axes(entry.kernel, (image, group * columns + column, down, across))

    x_image, x_channel, *x_pixels = strides_of(x)
    is_matmul = is_pointwise(form, window) and not depthwise and tuple(places) == x.shape[2:]
    pixel_stride = one_stride((x.shape[0], *x.shape[2:]), (x_image, *x_pixels)) if is_matmul else None

    depth_stride = one_stride((*window, channels), (*w_taps, w_channel))
    gathers_panels = not weight.block and depth_stride is None
    band, depth_stride = _bands(x, filters) if gathers_panels else (channels, depth_stride)

    described = multiply = None
    if pixel_stride is None:
        sides = [side_record(entry, form, d, x, filters, places[d], window[d]) for d in (0, 1)]
        facts: dict[str, Field] = {"band": band, "is_transposed": form.kind == "transposed", "is_depthwise": depthwise}
        if depthwise:
            multiply = _depthwise_routine(entry, form, window[1], hint(places[1]))
        else:
            multiply = entry.link("convolution", "multiply_patches")
            facts["multiply"] = entry.link("patch_tiles", "multiply_tiles", is_depthwise=False)
        described = convolution_record(entry, sides, x, w_channel * weight.pointer.dtype.itemsize, **facts)
        for side, count, stride in zip(sides, window, form.stride, strict=True):
            room = f"stack_words({_SPAN_WORDS * (2 * count + stride)})"
            entry.line(f"{entry.link('convolution', 'find_spans')}({described}, {side}, {room})")
    x_strides = channels * x_channel, 0, x_pixels[1] if pixel_stride is None else pixel_stride, x_channel
    as_given = w_group, 0, 0 if depth_stride is None else depth_stride, w_filter
    w_strides = panel_strides(weight, batches, channels * taps, columns) if weight.block else as_given
    problem = entry.record(
        "Matmul",
        launch=entry.launch(make_epilogue(entry.kernel, axes, at)),
        routines=routines_record(entry, FLOATS, x.pointer.dtype, multiply, gathers_panels),
        left=operand_record(entry, x.pointer, x_strides),
        right=operand_record(entry, weight.pointer, w_strides),
        batches=batches,
        rows=product(grid),
        columns=columns,
        depth=channels * taps,
        depth_unit=band * taps if gathers_panels or depthwise else DEPTH_UNIT,
        transposed=is_planar,
        prepacked=bool(weight.block),
        **({} if is_planar else prefetched_records(entry, axes, at)),
        rows_per_head=rows if by_image else 0,
        convolution=described,
    )
    if by_winograd:
        return entry.parts(f"{entry.link('winograd', 'convolve')}({problem}, {entry.link('matmul', 'multiply_part')})")
    return entry.parts(f"{entry.link('matmul', 'matmul')}({problem})")
