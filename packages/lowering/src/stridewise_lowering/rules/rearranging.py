"""Operators that move elements to positions that follow from sizes alone."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

from stridewise_ir import (
    Expr,
    Index,
    View,
    all_of,
    const,
    dense_strides,
    flatten,
    load,
    nonnegative,
    product,
    stride_order,
    total,
    unflatten,
    where,
    within,
)

from .._torch import aten, prims
from ..builder import At, Builder, Number, number, put, wrap_dim
from ..registry import lowers
from ..views import narrowed

_MOST_SELECTED = 4
"""A concatenation of more tensors than this is written piece by piece, rather than selected element by element."""
_MOST_FIELDS = 16
"""The same for small integers that are interleaved, as the fields of a packed word are."""


@lowers(aten.cat.default)
def cat(b: Builder, tensors: list[View], dim: int) -> View:
    dim %= len(b.shape)
    parts = [x for x in tensors if 0 not in x.shape]
    starts: list[Index] = list(accumulate((x.shape[dim] for x in parts), initial=0))
    are_fields = b.dtype.is_integer and b.dtype.bits <= 32 and dim > 0 and all(x.shape[dim] == 1 for x in parts)
    if len(parts) > (_MOST_FIELDS if are_fields else _MOST_SELECTED) and 0 not in b.shape:
        result = b.results[0].whole
        for x, start in zip(parts, starts):
            b.fill(narrowed(result, dim, start, x.shape[dim]), partial(load, x))
        return result

    def element(at: At) -> Expr:
        value = None
        for x, start, end in reversed(list(zip(parts, starts, starts[1:]))):
            piece = load(x, put(at, dim, at[dim] - start), within(at[dim], start, end)).to(b.dtype)
            value = piece if value is None else where(nonnegative(end - 1 - at[dim]), piece, value)
        return const(0, b.dtype) if value is None else value

    return b.define(element)


@lowers(aten.constant_pad_nd.default)
def constant_pad(b: Builder, x: View, padding: Sequence[Index], value: Number) -> View:
    b.check_fits(value)
    before = [*[0] * (len(x.shape) - len(padding) // 2), *reversed(padding[::2])]

    def element(at: At) -> Expr:
        source = [i - n for i, n in zip(at, before)]
        inside = all_of(within(i, 0, n) for i, n in zip(source, x.shape))
        return where(inside, load(x, source, inside), number(value, b.dtype))

    return b.define(element)


@lowers(aten.flip.default, prims.rev.default)
def flip(b: Builder, x: View, dims: Sequence[int]) -> View:
    flipped = {wrap_dim(d, x) for d in dims}
    return b.define(lambda at: load(x, [x.shape[d] - 1 - i if d in flipped else i for d, i in enumerate(at)]))


@lowers(aten.roll.default)
def roll(b: Builder, x: View, shifts: Sequence[Index], dims: Sequence[int]) -> View:
    by = [total(n for n, dim in zip(shifts, dims) if wrap_dim(dim, x) == d) for d in range(len(x.shape))]

    def element(at: At) -> Expr:
        if not dims or not at:
            flat, count = flatten(at, x.shape), product(x.shape)
            is_row_major = x.strides == dense_strides(x.shape)
            run = View(x.buffer, (count,), (1,), x.offset, x.dtype) if is_row_major else x
            return _wrapped(flat, shifts[0], count, lambda i, mask: load(run, unflatten(i, run.shape), mask))
        source = [(i - shift) % n for i, shift, n in zip(at, by, x.shape)]
        last = stride_order(x.strides)[-1]
        return _wrapped(at[last], by[last], x.shape[last], lambda i, mask: load(x, put(source, last, i), mask))

    return b.define(element)


def _wrapped(position: Index, shift: Index, size: Index, fetch: Callable[[Index, Expr], Expr]) -> Expr:
    """The element at `(position - shift) % size`, as two runs of neighbours that can be loaded as vectors."""
    source = position - shift % size
    is_late = nonnegative(source)
    return where(is_late, fetch(source, is_late), fetch(source + size, ~is_late))


@lowers(aten.repeat.default)
def repeat(b: Builder, x: View, repeats: Sequence[Index]) -> View:
    return b.define(lambda at: load(x, [i % n for i, n in zip(at[len(at) - len(x.shape) :], x.shape)]))


@lowers(aten.pixel_shuffle.default)
def pixel_shuffle(b: Builder, x: View, factor: int) -> View:
    """Not a decomposition: tracing its reshapes at symbolic sizes takes time that explodes along a chain."""

    def element(at: At) -> Expr:
        *batch, channel, row, column = at
        source = (channel * factor + row % factor) * factor + column % factor
        return load(x, [*batch, source, row // factor, column // factor])

    return b.define(element)


@lowers(aten.pixel_unshuffle.default)
def pixel_unshuffle(b: Builder, x: View, factor: int) -> View:
    def element(at: At) -> Expr:
        *batch, channel, row, column = at
        source, down, across = unflatten(channel, (x.shape[-3], factor, factor))
        return load(x, [*batch, source, row * factor + down, column * factor + across])

    return b.define(element)


@lowers(aten.tril.default)
def tril(b: Builder, x: View, diagonal: Index) -> View:
    return b.define(lambda at: where(nonnegative(at[-2] + diagonal - at[-1]), load(x, at), 0))


@lowers(aten.triu.default)
def triu(b: Builder, x: View, diagonal: Index) -> View:
    return b.define(lambda at: where(nonnegative(at[-1] - diagonal - at[-2]), load(x, at), 0))
