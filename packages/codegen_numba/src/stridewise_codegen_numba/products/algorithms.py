"""Which algorithm a convolution gets: a plain sum, register tiles, Winograd's, or the library's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stridewise_codegen_numba import tuning
from stridewise_codegen_numba.products.direct_plan import Line, cut_filters, whole_places
from stridewise_codegen_numba.products.geometry import LONGEST_COPIED_DEPTH, TALL, Geometry
from stridewise_ir import Blocked, Convolution, DType, Index, Placement, Product, hint

_LONGEST_DEPTHWISE_LINE = 32
"""A depthwise tile is written out along a line, whose weights it keeps in registers."""
_MOST_TRANSFORMED_CHANNELS = 1024


def is_depthwise(form: Convolution, weight: Sequence[Index]) -> bool:
    return form.groups > 1 and tuple(weight[:2]) == (form.groups, 1)


def is_pointwise(form: Convolution, window: Sequence[Index]) -> bool:
    return {*window, *form.stride} == {1} and not any(form.padding)


def line_of(form: Convolution, image: Sequence[Index], weight: Sequence[Index], result: Sequence[Index]) -> Line:
    sizes = (hint(shape[-1]) for shape in (image, result, weight))
    return Line(*sizes, form.stride[-1], form.padding[-1], form.dilation[-1])  # type: ignore[call-arg]


def goes_direct(
    form: Convolution, image: Sequence[Index], weight: Sequence[Index], result: Sequence[Index], geometry: Geometry
) -> bool:
    """Whether a convolution of float32 with packed weights gets a kernel of its own."""
    if form.kind != "forward" or not all(isinstance(n, int) and n > 0 for n in (*image[1:], *result[1:])):
        return False
    line, depthwise = line_of(form, image, weight, result), is_depthwise(form, weight)
    is_cached = math.prod(map(hint, weight)) <= tuning.MOST_DIRECT_WEIGHTS
    is_used_once = math.prod(map(hint, (result[0], *result[2:]))) <= TALL
    if line.taps > tuning.LONGEST_DIRECT_LINE or not (depthwise or is_cached or is_used_once):
        return False
    if len(result) == 4 and winograd_pays(form, weight, (result[0], *result[2:])):
        return False
    tiles = cut_filters(line, hint(weight[0]), depthwise, geometry)
    return all(len(line.kinds_of_tiles(columns.places)) <= tuning.MOST_KINDS_OF_TILES for columns in tiles)


@dataclass(frozen=True)
class _Sizes:
    """Typical ones. `filters` and `channels` are those that one group gives and takes."""

    form: Convolution
    filters: int
    channels: int
    window: list[int]
    images: int
    pixels: list[int]
    places: list[int]
    is_packed: bool

    @property
    def taps(self) -> int:
        return math.prod(self.window)

    @property
    def is_ragged(self) -> bool:
        """A place near a border has taps of its own, and shares a tile only with its like in other lines and images."""
        sides = zip(self.places, self.window, self.form.padding, strict=True)
        kinds = math.prod(min(places, taps, 1 + 2 * padding) for places, taps, padding in sides)
        return self.images * math.prod(self.places) < (tuning.RAGGED_LINE if len(self.window) == 1 else 2) * kinds

    @property
    def pads_image(self) -> bool:
        """Whether to multiply the padding's zeros after all, so that places share tiles. Eager's kernel does too."""
        is_long = len(self.window) == 1 and self.taps >= tuning.SHORTEST_PADDED_WINDOW and self.channels > 1
        return self.form.kind == "forward" and is_long and any(self.form.padding) and self.is_ragged

    @property
    def masks_every_tap(self) -> bool:
        """As a plain sum: short lines are all border, and filters share their loads only in a loop over channels."""
        is_short = self.places[-1] < tuning.SHORT_STENCIL_LINE and self.form.padding[-1] > 0
        return is_short and self.channels == 1 and self.taps > tuning.MOST_SUMMED_TAPS

    def is_better_summed(self, lanes: int) -> bool:
        """Whether a plain sum, whose lanes may run along any axis, beats tiles."""
        form, is_matmul = self.form, is_pointwise(self.form, self.window)
        if form.kind == "weight_gradient" or (form.kind == "transposed" and set(form.stride) != {1}):
            return False
        if math.prod([self.images, *self.pixels, *self.places]) == 1 and not is_matmul:
            return not self.is_packed  # one tap meets the one pixel, so packing them all does not pay
        if form.groups == 1:
            has_cheap_masks = lanes >= 16 and form.stride[-1] == 1 and not self.masks_every_tap
            return self.filters <= (2 * tuning.FEW_FILTERS if has_cheap_masks and not is_matmul else tuning.FEW_FILTERS)
        return self.channels == 1 and (self.taps <= tuning.MOST_SUMMED_TAPS or form.groups < lanes)

    def fills_tiles(self, lanes: int) -> bool:
        form, is_matmul = self.form, is_pointwise(self.form, self.window)
        if form.groups > 1 and self.filters == self.channels == 1:
            return max(self.window[-1], form.stride[-1]) <= _LONGEST_DEPTHWISE_LINE
        if form.groups > 1 and min(self.filters, self.channels) < tuning.NARROWEST_GROUP:
            return False
        if form.kind == "weight_gradient":
            is_shallow = self.taps <= tuning.SHALLOW_DEPTH
            return self.filters > tuning.FEW_FILTERS if is_matmul else self.channels > 1 or is_shallow
        if is_matmul:
            return True
        if max(self.window) > 3 and self.is_ragged and not (self.is_packed or self.pads_image):
            return False
        if form.kind == "transposed" and form.stride[-1] > tuning.MOST_PHASES:
            return False
        is_deep = form.kind == "forward" and self.channels * self.taps > tuning.SHALLOW_DEPTH
        return self.filters > (max(lanes, 2 * tuning.FEW_FILTERS) if is_deep else 2 * tuning.FEW_FILTERS)


def place_convolution(
    product: Product, form: Convolution, packs: bool, geometry: Geometry, standalone: bool
) -> Placement:
    """`packs` says that the weight can be laid out once, and `standalone` that there is no library."""
    image, is_gradient = product.operands[0], form.kind == "weight_gradient"
    shape = (product.result if is_gradient else product.operands[1]).shape
    if not all(isinstance(n, int) and n > 0 for n in shape):
        return Placement()
    first, second, *window = map(hint, shape)
    if max(math.prod(window), *form.stride) > LONGEST_COPIED_DEPTH:
        return Placement()
    filters, channels = (second, first // form.groups) if form.kind == "transposed" else (first // form.groups, second)
    (images, _, *pixels), places = map(hint, image.shape), list(map(hint, product.result.shape[2:]))
    depthwise = is_depthwise(form, shape)
    # A long window repays laying out a small weight on every call: a depthwise one, or one vector of filters.
    is_long = math.prod(window) > tuning.MOST_SUMMED_TAPS and image.dtype is DType.FLOAT32
    is_narrow = filters <= geometry.lanes and channels <= tuning.FEW_FILTERS and not is_gradient
    is_narrow = is_narrow and whole_places(line_of(form, image.shape, shape, product.result.shape)) > 0
    is_direct = (packs or is_long) if depthwise else (packs or (is_long and is_narrow)) and form.groups == 1
    is_direct = is_direct and goes_direct(form, image.shape, shape, product.result.shape, geometry)
    has_whole_panels = form.groups == 1 or (form.kind == "forward" and filters % geometry.panel == 0)
    is_packed = is_direct or (packs and has_whole_panels and not is_gradient)
    sizes = _Sizes(form, filters, channels, window, images, pixels, places, is_packed)
    # Inside a network, the image is channels-last already or can be made so for nothing.
    is_inside = is_direct and form.groups >= geometry.lanes and any(product.computed[:1])
    if sizes.is_better_summed(geometry.lanes) and not is_inside:
        return Placement(as_sum=True)
    must_tile = is_direct or (standalone and not depthwise)
    if not (must_tile or sizes.fills_tiles(geometry.lanes)):  # a change of layout pays only inside a network
        is_plain = form.kind == "forward" and len(window) == 2 and channels > 1
        return Placement(channels_last=is_plain and any(product.computed[:1]))

    columns = int(form.kind == "transposed")
    blocks = Blocked((columns, *range(2, len(shape)), 1 - columns), columns, geometry.panel)
    # Patches of an image with a few colours are read faster line by line, unless the weight is packed.
    has_few_colours = form.kind == "forward" and 3 * channels < window[-1] and not sizes.is_packed
    has_few_colours = has_few_colours or (is_direct and channels <= tuning.FEW_FILTERS)
    is_matmul = is_pointwise(form, window) and not (depthwise or is_gradient)
    return Placement(
        generated=True,
        channels_last=True,
        reads_any_layout=(is_gradient or has_few_colours) and not depthwise,
        widened=image.dtype.is_half and not (is_matmul and image.shape[2:] == product.result.shape[2:]),
        pads_image=sizes.pads_image,
        layout=blocks if sizes.is_packed else None,
    )


def winograd_pays(form: Convolution, filters: Sequence[Index], pixels: Sequence[Index]) -> bool:
    """Whether Winograd's algorithm applies and saves work, for filters and a result of these shapes."""
    count, channels, *taps = map(hint, filters)
    images, height, width = map(hint, pixels)
    if (taps, form.stride, form.dilation, form.groups) != ([3, 3], (1, 1), (1, 1), 1):
        return False
    tiles = images * math.ceil(height / 2) * math.ceil(width / 2)
    saves = 16 * (tiles + tuning.WINOGRAD_FILTER_TILES) < 9 * images * height * width
    fits = channels % 16 == 0 and channels <= _MOST_TRANSFORMED_CHANNELS
    return saves and fits and min(channels, count) >= tuning.FEWEST_WINOGRAD_CHANNELS
