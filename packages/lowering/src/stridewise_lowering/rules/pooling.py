"""Pooling, unpooling, and unfolding into patches. Gradients are gathers wherever few windows overlap."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from stridewise_ir import (
    DType,
    Expr,
    Index,
    Op,
    View,
    const,
    flatten,
    hint,
    load,
    product,
    stride_order,
    unflatten,
    where,
)

from .._torch import aten, operator_name
from ..builder import At, Builder, number, read
from ..registry import Unsupported, lowers
from .gathers import checked_index
from .reductions import position_dtype
from .windows import (
    Adaptive,
    Groups,
    Holding,
    Sliding,
    Windows,
    add_into_planes,
    each,
    holders,
    members,
    passes,
)

_MOST_GATHERED_WINDOWS = 16
_MOST_VISITS = 20
"""If a gather would visit each window more often than this, a CPU does better to go to the maxima alone."""
_MOST_MISSES = 3
"""Patches are scattered if a gather would look at so many times more places than they have elements."""


def spatial_rank(b: Builder) -> int:
    """How many dimensions the operator works on: only its name tells."""
    name = operator_name(b.node.target)
    return next(rank for rank in (1, 2, 3) if f"{rank}d" in name)


def _sliding(
    sizes: At,
    counts: At,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int] = (1,),
    *,
    rank: int,
    counts_padding: bool = False,
) -> list[Sliding]:
    parameters = [each(values, rank) for values in (kernel, stride or kernel, padding, dilation)]
    return [
        Sliding(size, count, length, step, margin, gap, counts_padding)
        for size, count, length, step, margin, gap in zip(sizes[-rank:], counts[-rank:], *parameters)
    ]


def _adaptive(b: Builder, sizes: At, counts: At) -> list[Adaptive]:
    rank = spatial_rank(b)
    if 0 in sizes[-rank:] + counts[-rank:]:
        raise Unsupported("it has no windows, or empty ones")
    return [Adaptive(size, count) for size, count in zip(sizes[-rank:], counts[-rank:])]


def _private(b: Builder, x: View, windows: Sequence[Groups], dtype: DType) -> View:
    """For the result of a pass."""
    shape = *x.shape[: -len(windows)], *(w.count for w in windows)
    return b.allocate(shape, dtype, stride_order(b.results[0].strides))


# Maxima


@lowers(aten.max_pool2d_with_indices, aten.max_pool3d_with_indices)
def max_pool(b: Builder, x: View, *parameters: Any) -> tuple[View, View | None]:
    return _maxima(b, x, _sliding(x.shape, b.shape, *parameters[:4], rank=spatial_rank(b)))


@lowers(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def adaptive_max_pool(b: Builder, x: View, output_size: Sequence[int]) -> tuple[View, View | None]:
    return _maxima(b, x, _adaptive(b, x.shape, b.shape))


def _maxima(b: Builder, x: View, windows: Sequence[Windows]) -> tuple[View, View | None]:
    *earlier, last = passes(windows)
    plane, origins = x.shape[-len(windows) :], None
    for part in earlier:
        maxima = _private(b, x, part, x.dtype)
        b.fill(maxima, partial(_largest, b, x, part))
        if b.is_used(1):
            winner = partial(_winner, b, x, part, maxima, plane, origins)
            origins = b.fill(_private(b, x, part, position_dtype(product(plane))), winner)
        x = maxima
    maxima = b.define(partial(_largest, b, x, last))
    return maxima, b.define(partial(_winner, b, x, last, maxima, plane, origins), 1) if b.is_used(1) else None


def _candidate(x: View, position: At, exists: Expr) -> Expr:
    return where(exists, read(x, position, exists), x.dtype.lowest)


def _largest(b: Builder, x: View, windows: Sequence[Groups], at: At) -> Expr:
    return b.reduce(Op.MAXIMUM, [w.length for w in windows], lambda inner: _candidate(x, *members(windows, at, inner)))


def _winner(
    b: Builder, x: View, windows: Sequence[Groups], maxima: View, plane: At, origins: View | None, at: At
) -> Expr:
    """Eager takes the last NaN, or else the first maximum. Complemented offsets rank below, and in reverse.

    After an earlier pass, `origins` says where in the `plane` each element of `x` came from.
    """
    rank, integer = len(windows), position_dtype(product(plane))
    first = flatten(members(windows, at, (0,) * rank)[0][-rank:], plane) if origins is None else 0

    def ranking(inner: At) -> Expr:
        position, exists = members(windows, at, inner)
        if origins is None:
            offset = number(flatten(position[-rank:], plane) - first, integer)
        else:
            offset = load(origins, position, exists)
        value = _candidate(x, position, exists)
        return where(value.ne(value), offset, where(exists & value.eq(read(maxima, at)), ~offset, integer.lowest))

    best = b.reduce(Op.MAXIMUM, [w.length for w in windows], ranking)
    return where(best < 0, ~best, best) + number(first, integer)


@lowers(aten.max_pool2d_with_indices_backward, aten.max_pool3d_with_indices_backward)
def max_pool_backward(b: Builder, grad: View, x: View, *parameters: Any) -> View:
    windows = _sliding(x.shape, grad.shape, *parameters[:4], rank=spatial_rank(b))
    return _route_to_maxima(b, grad, parameters[-1], windows)


@lowers(aten.adaptive_max_pool2d_backward, aten.adaptive_max_pool3d_backward)
def adaptive_max_pool_backward(b: Builder, grad: View, x: View, winners: View) -> View:
    return _route_to_maxima(b, grad, winners, _adaptive(b, x.shape, grad.shape))


def _route_to_maxima(b: Builder, grad: View, winners: View, windows: Sequence[Windows]) -> View:
    rank, overlaps = len(windows), [w.overlap for w in windows]
    plane = b.shape[-rank:]
    is_wasteful = hint(product(overlaps) * product(plane)) > _MOST_VISITS * hint(product(grad.shape[-rank:]))
    may_become_so = not isinstance(product(overlaps), int)
    if hint(product(overlaps)) > _MOST_GATHERED_WINDOWS or (b.on_cpu and (is_wasteful or may_become_so)):
        return add_into_planes(
            b, rank, grad.shape[-rank:], lambda i, j: (_chosen(winners, i + j, plane), read(grad, i + j), None)
        )

    def share(at: At, inner: At) -> Expr:
        window, exists = holders(windows, at, inner)
        integer = position_dtype(product(plane))
        won = load(winners, window, exists).to(integer).eq(number(flatten(at[-rank:], plane), integer))
        return where(exists & won, read(grad, window, exists), 0)

    return b.define(lambda at: b.reduce(Op.ADD, overlaps, lambda inner: share(at, inner)))


def _chosen(winners: View, at: At, plane: At) -> At:
    return unflatten(checked_index(load(winners, at), product(plane)), plane)


@lowers(aten.max_unpool2d, aten.max_unpool3d)
def max_unpool(b: Builder, x: View, winners: View, *described_by_result: Any) -> View:
    rank = spatial_rank(b)
    plane = b.shape[-rank:]
    b.check_not_empty(product(plane), "there is no room to unpool into")
    result = b.define(lambda at: const(0, b.dtype))
    b.scatter(
        result,
        x.shape[:-rank],
        x.shape[-rank:],
        lambda i, j: (i + _chosen(winners, i + j, plane), load(x, i + j), None),
    )
    return result


# Averages


@lowers(aten.avg_pool2d, aten.avg_pool3d)
def avg_pool(b: Builder, x: View, *parameters: Any) -> View:
    *geometry, _, counts_padding, divisor = parameters
    windows = _sliding(x.shape, b.shape, *geometry, rank=spatial_rank(b), counts_padding=counts_padding)
    return _averages(b, x, windows, divisor)


@lowers(aten.avg_pool2d_backward, aten.avg_pool3d_backward)
def avg_pool_backward(b: Builder, grad: View, x: View, *parameters: Any) -> View:
    *geometry, _, counts_padding, divisor = parameters
    windows = _sliding(x.shape, grad.shape, *geometry, rank=spatial_rank(b), counts_padding=counts_padding)
    return _share_out(b, grad, windows, divisor)


@lowers(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def adaptive_avg_pool(b: Builder, x: View, output_size: Sequence[Index]) -> View:
    return _averages(b, x, _adaptive(b, x.shape, b.shape), None)


@lowers(aten._adaptive_avg_pool2d_backward, aten._adaptive_avg_pool3d_backward)
def adaptive_avg_pool_backward(b: Builder, grad: View, x: View) -> View:
    return _share_out(b, grad, _adaptive(b, x.shape, grad.shape), None)


def _divided(value: Expr, windows: Sequence[Windows], at: At, divisor: int | None) -> Expr:
    if not value.dtype.is_float:
        raise Unsupported("it averages integers")
    population = product(w.population(i) for w, i in zip(windows, at[-len(windows) :]))
    return value / number(population if divisor is None else divisor, value.dtype)


def _or_zero(x: View, at: At, exists: Expr) -> Expr:
    return where(exists, read(x, at, exists), 0)


def _sums(b: Builder, x: View, windows: Sequence[Groups], finish: Callable[[Expr, At], Expr]) -> View:
    def total(x: View, part: Sequence[Groups], at: At) -> Expr:
        return b.reduce(Op.ADD, [w.length for w in part], lambda inner: _or_zero(x, *members(part, at, inner)))

    *earlier, last = passes(windows)
    for part in earlier:
        x = b.fill(_private(b, x, part, x.dtype.computed_as), partial(total, x, part))
    return b.define(lambda at: finish(total(x, last, at), at))


def _averages(b: Builder, x: View, windows: Sequence[Windows], divisor: int | None) -> View:
    return _sums(b, x, windows, lambda total, at: _divided(total, windows, at, divisor))


def _share_out(b: Builder, grad: View, windows: Sequence[Windows], divisor: int | None) -> View:
    shares = b.allocate(grad.shape, grad.dtype.computed_as, stride_order(b.results[0].strides))
    b.fill(shares, lambda at: _divided(read(grad, at), windows, at, divisor))
    return _sums(b, shares, [Holding(w) for w in windows], lambda total, at: total)


# Patches


def _patches(image: At, kernel: Sequence[int], *parameters: Sequence[int]) -> list[Sliding]:
    dilation, padding, stride = (each(values, 2) for values in parameters)
    counts = tuple(
        (size + 2 * margin - gap * (length - 1) - 1) // step + 1
        for size, length, gap, margin, step in zip(image[-2:], each(kernel, 2), dilation, padding, stride)
    )
    return _sliding(image, counts, kernel, stride, padding, dilation, rank=2)


@lowers(aten.im2col)
def im2col(b: Builder, x: View, *parameters: Sequence[int]) -> View:
    windows = _patches(x.shape, *parameters)

    def element(at: At) -> Expr:
        channel, *inner = unflatten(at[-2], [x.shape[-3], *(w.length for w in windows)])
        window = (*at[:-2], channel, *unflatten(at[-1], [w.count for w in windows]))
        return _or_zero(x, *members(windows, window, tuple(inner)))

    return b.define(element)


@lowers(aten.col2im)
def col2im(b: Builder, x: View, output_size: Sequence[Index], *parameters: Sequence[int]) -> View:
    if b.dtype is DType.BOOL:
        raise Unsupported("it adds booleans")
    windows = _patches(b.shape, *parameters)

    def patch(at: At, inner: At) -> Expr:
        window, exists = holders(windows, at, inner)
        places = [w.place(i, j) for w, i, j in zip(windows, at[-2:], inner)]
        row = flatten([at[-3], *places], [b.shape[-3], *(w.length for w in windows)])
        return _or_zero(x, (*at[:-3], row, flatten(window[-2:], [w.count for w in windows])), exists)

    def placed(plane: At, source: At) -> tuple[At, Expr, Expr]:
        places, window = source[:2], source[2:]
        position, exists = members(windows, window, places)
        row = flatten([plane[-1], *places], [b.shape[-3], *lengths])
        return position, read(x, (*plane[:-1], row, flatten(window, counts))), exists

    overlaps, lengths, counts = zip(*((w.overlap, w.length, w.count) for w in windows))
    if hint(product([*overlaps, *b.shape[-2:]])) > _MOST_MISSES * hint(product(lengths + counts)):
        return add_into_planes(b, 2, lengths + counts, placed)
    return b.define(lambda at: b.reduce(Op.ADD, overlaps, lambda inner: patch(at, inner)))
