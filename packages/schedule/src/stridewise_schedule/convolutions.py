"""Convolutions that do not suit tiles as they are: as a plain reduction, or with their padding in the image."""

from collections.abc import Sequence
from dataclasses import replace

from stridewise_ir import (
    TRUE,
    Buffer,
    Compute,
    Convolution,
    Expr,
    Index,
    Op,
    Product,
    Reduce,
    Store,
    View,
    all_of,
    apply,
    axes_for,
    const,
    dense_strides,
    hint,
    load,
    nonnegative,
    positions,
    product,
    where,
    within,
)

from .moving import Relayout, copy_step

_FEWEST_CHANNELS = 8
"""Fewer leave lanes empty, which then run along the lines of the image."""
_LONGEST_WRITTEN_LINE = 16


def convolution_as_sum(step: Product, form: Convolution, is_given: bool) -> list[Compute]:
    """A sum over the lines of the window and the channels of a group. `is_given` says that the image is an input."""
    assert form.kind != "weight_gradient"
    (x, weight), result = step.operands, step.result
    sizes = weight.shape[1], weight.shape[0] // form.groups
    channels, filters = sizes if form.kind == "forward" else reversed(sizes)
    steps: list[Compute] = []

    def laid_out(view: View, order: Sequence[int], name: str) -> View:
        strides = dense_strides(view.shape, order)
        buffer = Buffer(f"{result.buffer.name}_{name}", view.dtype, view.shape, strides, view.buffer.device)
        copy = copy_step(buffer, view)
        steps.append(Relayout(copy.axes, copy.store, origins=step.origins))
        return buffer.whole

    if 1 < hint(x.shape[1]) < _FEWEST_CHANNELS and not (is_given and x.strides[-1] == 1):
        x = laid_out(x, range(len(x.shape)), "planes")
    if hint(product([result.shape[0], *result.shape[2:]])) > 1:  # the lanes may run along the image's channels
        first, last = (0, 1) if form.kind == "forward" and channels != 1 else (1, 0)
        weight = laid_out(weight, (first, *range(2, len(weight.shape)), last), "taps")

    lines = [_live_taps(step, form, side) for side in range(len(form.stride))]
    start, count = lines[-1]
    written: list[tuple[int, ...]] = [()]
    if isinstance(count, int) and count <= _LONGEST_WRITTEN_LINE:
        lines, written = lines[:-1], [(start + n,) for n in range(count)]
    axes = axes_for(result.shape)
    inner = axes_for([*(count for _, count in lines), channels], len(axes))
    image, filter_, *place = positions(axes)
    *down, member = positions(inner)
    channel, dtype = filter_ // filters * channels + member, step.accumulator
    pair = (filter_, member) if form.kind == "forward" else (channel, filter_ % filters)

    def plus_tap(line: Expr, *tap: Index) -> Expr:
        at = [_pixel(form, side, place[side], tap[side]) for side in range(len(tap))]
        inside: Expr = TRUE
        for position, size in zip(at, x.shape[2:], strict=True):
            inside &= within(position, 0, size)
        for side, stride in enumerate(form.stride if form.kind == "transposed" else ()):
            inside &= nonnegative(-((place[side] + form.padding[side] - tap[side] * form.dilation[side]) % stride))
        seen, factor = load(x, [image, channel, *at], inside), load(weight, [*pair, *tap])
        return where(inside, apply(Op.FMA, seen.to(dtype), factor.to(dtype), line), line)

    line: Expr = const(0, dtype)
    for tap in written:
        line = plus_tap(line, *(first + n for (first, _), n in zip(lines, down, strict=True)), *tap)
    inner = tuple(axis for axis in inner if axis.extent != 1)
    total = Reduce(Op.ADD, inner, line) if inner else line
    store = Store(result, positions(axes), step.finished(total, positions(axes)))
    return [*steps, Compute(axes, store, inner, origins=step.origins)]


def with_padded_image(step: Product, form: Convolution) -> list[Compute | Product]:
    """A copy of the image that holds the padding, and a convolution of that which has none."""
    x, *others = step.operands
    shape = (*x.shape[:2], *(size + 2 * margin for size, margin in zip(x.shape[2:], form.padding, strict=True)))
    padded = Buffer(f"{step.result.buffer.name}_padded", x.dtype, shape, dense_strides(shape), x.buffer.device).whole
    axes = axes_for(shape)
    at = [position - margin for position, margin in zip(positions(axes), (0, 0, *form.padding), strict=True)]
    inside = all_of(within(i, 0, size) for i, size in zip(at, x.shape, strict=True))
    copy = Compute(axes, Store(padded, positions(axes), where(inside, load(x, at, inside), 0)), origins=step.origins)
    return [copy, replace(step, operands=(padded, *others), form=replace(form, padding=(0,) * len(form.padding)))]


def _pixel(form: Convolution, side: int, place: Index, tap: Index) -> Index:
    reach = tap * form.dilation[side] - form.padding[side]
    return place * form.stride[side] + reach if form.kind == "forward" else (place - reach) // form.stride[side]


def _live_taps(step: Product, form: Convolution, side: int) -> tuple[int, Index]:
    """The first tap of a side and their count, without those at either end that only ever fall on the padding."""
    size, taps, places = (view.shape[2 + side] for view in (*step.operands, step.result))
    if not (isinstance(size, int) and isinstance(places, int) and isinstance(taps, int)):
        return 0, taps
    ends = [(hint(_pixel(form, side, 0, tap)), hint(_pixel(form, side, places - 1, tap))) for tap in range(taps)]
    live = [tap for tap, (first, last) in enumerate(ends) if last >= 0 and first < size]
    return (live[0], live[-1] + 1 - live[0]) if live else (0, taps)
