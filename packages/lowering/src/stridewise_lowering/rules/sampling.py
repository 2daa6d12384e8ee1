"""Sampling at the points of a grid, and its gradients."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial

from stridewise_ir import (
    DType,
    Expr,
    Index,
    Op,
    View,
    all_of,
    apply,
    const,
    flatten,
    hint,
    is_nonnegative,
    nonnegative,
    product,
    unflatten,
    where,
)

from .._torch import aten
from ..builder import At, Builder, number, read
from ..registry import Unsupported, lowers
from .floats import choose, polynomial
from .reductions import position_dtype
from .windows import add_into_planes


class _Mode(IntEnum):
    LINEAR = 0
    NEAREST = 1
    CUBIC = 2


class _Padding(IntEnum):
    ZEROS = 0
    BORDER = 1
    REFLECTION = 2


_TAPS = {_Mode.NEAREST: 1, _Mode.LINEAR: 2, _Mode.CUBIC: 4}
# Keys' cubic kernel with a = -0.75, as polynomials in the distance.
_NEAR, _FAR = (1, 0, -2.25, 1.25), (3, -6, 3.75, -0.75)
_SMALL_TABLES = 1 << 21


@dataclass(frozen=True)
class _Tap:
    """One neighbour of a point, along one dimension. `slope` is the weight's derivative by the grid."""

    index: Index
    exists: Expr
    weight: Expr
    slope: Expr


@dataclass(frozen=True)
class _Sampler:
    x: View
    grid: View
    mode: int
    padding: int
    align_corners: bool

    def __post_init__(self) -> None:
        if self.x.dtype is not self.grid.dtype or not self.x.dtype.is_float:
            raise Unsupported("its operands are not floats of one dtype")
        if self.mode == _Mode.CUBIC and self.rank == 3:
            raise Unsupported("cubic sampling has two dimensions")

    @property
    def rank(self) -> int:
        return len(self.x.shape) - 2

    @property
    def extents(self) -> list[int]:
        return [_TAPS[_Mode(self.mode)]] * self.rank

    def taps(self, batch: Index, point: At, which: Sequence[Index]) -> list[_Tap]:
        """A grid lists the last dimension first."""
        coordinates = [read(self.grid, (batch, *point, d)) for d in reversed(range(self.rank))]
        return list(map(self._tap, coordinates, self.x.shape[2:], which))

    def neighbours(self, batch: Index, channel: Index, point: At) -> list[tuple[Expr, list[_Tap]]]:
        """Each value around a point, with its taps."""
        found = []
        for which in itertools.product(*map(range, self.extents)):
            taps = self.taps(batch, point, which)
            value = read(self.x, (batch, channel, *(tap.index for tap in taps)))
            found.append((where(all_of(tap.exists for tap in taps), value, 0), taps))
        return found

    def _tap(self, coordinate: Expr, size: Index, which: Index) -> _Tap:
        dtype = coordinate.dtype
        last, k = number(size - 1, dtype), number(which, dtype)
        scale = (last if self.align_corners else last + 1) * 0.5
        position = (coordinate + 1) * scale if self.align_corners else (coordinate + 1) * scale - 0.5
        if self.mode == _Mode.CUBIC:
            place, fraction = apply(Op.FLOOR, position) + (k - 1), position - apply(Op.FLOOR, position)
            distance, near = abs(fraction - (k - 1)), k.eq(1) | k.eq(2)
            weight = where(near, polynomial(distance, _NEAR), polynomial(distance, _FAR))
            rates = (polynomial(distance, [n * c for n, c in enumerate(curve)][1:]) for curve in (_NEAR, _FAR))
            slope = where(near, *rates) * where(k < 2, scale, -scale)
            place = self._fold(place, last)[0]
        else:
            position, direction = self._fold(position, last)
            if self.mode == _Mode.NEAREST:
                place, weight, slope = apply(Op.ROUND, position), const(1, dtype), const(0, dtype)
            else:
                fraction = position - apply(Op.FLOOR, position)
                place, weight = apply(Op.FLOOR, position) + k, where(k.eq(0), 1 - fraction, fraction)
                slope = direction * where(k.eq(0), -scale, scale)
        exists = (place >= 0) & (place <= last)
        whole = where(exists, place, 0).to(DType.INT32)
        # Past 2 ** 24, a float32 may round `last` upwards.
        index = apply(Op.MINIMUM, whole, number(size - 1, DType.INT32)).as_index(size)
        return _Tap(index, exists, weight, slope)

    def _fold(self, position: Expr, last: Expr) -> tuple[Expr, Expr]:
        """Where the padding takes a position, and the derivative of that."""
        direction: Expr = const(1, position.dtype)
        if self.padding == _Padding.ZEROS:
            return position, direction
        if self.padding == _Padding.REFLECTION:
            start, span = (0.0, last) if self.align_corners else (-0.5, last + 1)
            distance = abs(position - start)
            phase = distance - apply(Op.TRUNC, distance / (2 * span)) * (2 * span)
            direction = choose((position < start).ne(phase > span), -1, 1, position.dtype)
            position = where(phase > span, 2 * span - phase, phase) + start
        direction = where((position > 0) & (position < last), direction, 0)
        return where(position > 0, where(position < last, position, last), 0), direction


def _product(factors: Sequence[Expr]) -> Expr:
    return math.prod(factors[1:], start=factors[0])


def _weighted(value: Expr, factors: Sequence[Expr]) -> Expr:
    return value * _product(factors)


def _total(terms: Sequence[Expr]) -> Expr:
    return sum(terms[1:], terms[0])


@lowers(aten.grid_sampler_2d, aten.grid_sampler_3d)
def grid_sample(b: Builder, x: View, grid: View, mode: int, padding: int, align_corners: bool) -> View:
    sampler = _Sampler(x, grid, mode, padding, align_corners)
    for size in x.shape[2:]:
        b.check_not_empty(size, "there is nothing to sample")
    # At a point that is not finite, only these kernels of ATen's multiply a zero by its NaN weight.
    spreads_nan = mode == _Mode.CUBIC or (b.on_cpu and sampler.rank == 2)

    def element(at: At) -> Expr:
        terms = []
        for value, taps in sampler.neighbours(at[0], at[1], at[2:]):
            term = _weighted(value, [tap.weight for tap in taps])
            terms.append(term if spreads_nan else where(all_of(tap.exists for tap in taps), term, 0))
        return _total(terms)

    return b.define(element)


def _spread(b: Builder, sampler: _Sampler, grad: View) -> View:
    """The input's gradient: each point adds to its neighbours."""
    rank, plane = sampler.rank, sampler.x.shape[2:]
    neighbours = *grad.shape[2:], *sampler.extents

    def taps_at(at: At) -> list[_Tap]:
        return sampler.taps(at[0], at[1:-rank], at[-rank:])

    def offset(at: At) -> Expr:
        taps = taps_at(at)
        inside = number(flatten([tap.index for tap in taps], plane), position_dtype(product(plane)))
        return where(all_of(tap.exists for tap in taps), inside, -1)

    def weight(at: At) -> Expr:
        return _product([tap.weight for tap in taps_at(at)])

    def computed(channel: At, source: At) -> tuple[At, Expr, Expr]:
        taps = taps_at((channel[0], *source))
        value = read(grad, channel + source[:rank]) * weight((channel[0], *source))
        return tuple(tap.index for tap in taps), value, all_of(tap.exists for tap in taps)

    # A CPU does one channel after another. They share two tables, if those are small, or smaller than the gradient.
    is_small = is_nonnegative(_SMALL_TABLES - product([grad.shape[0], *neighbours]))
    if not b.on_cpu or grad.shape[1] == 1 or not (is_small or hint(grad.shape[1]) >= 2 * math.prod(sampler.extents)):
        return add_into_planes(b, rank, neighbours, computed)
    offsets = b.temporary([grad.shape[0], *neighbours], position_dtype(product(plane)), offset)
    weights = b.temporary(offsets.shape, grad.dtype.computed_as, weight)

    def looked_up(channel: At, source: At) -> tuple[At, Expr, Expr]:
        found = read(offsets, (channel[0], *source))
        position = unflatten(apply(Op.MAXIMUM, found, 0).as_index(product(plane)), plane)
        return position, read(grad, channel + source[:rank]) * read(weights, (channel[0], *source)), found >= 0

    return add_into_planes(b, rank, neighbours, looked_up)


@lowers(aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward)
def grid_sample_backward(
    b: Builder, grad: View, x: View, grid: View, mode: int, padding: int, align: bool, wanted: Sequence[bool]
) -> tuple[View | None, View]:
    sampler = _Sampler(x, grid, mode, padding, align)
    rank = sampler.rank

    def steepness(dim: int, at: At, channel: At) -> Expr:
        terms = [
            _weighted(value, [tap.slope if d == dim else tap.weight for d, tap in enumerate(taps)])
            for value, taps in sampler.neighbours(at[0], channel[0], at[1:])
        ]
        return _total(terms) * read(grad, (at[0], channel[0], *at[1:]))

    def along(dim: int, at: At) -> Expr:
        if mode == _Mode.NEAREST:
            return const(0, grid.dtype.computed_as)
        return b.reduce(Op.ADD, x.shape[1:2], partial(steepness, dim, at))

    parts = [b.temporary(grid.shape[:-1], grid.dtype, partial(along, dim)) for dim in reversed(range(rank))]

    def by_grid(at: At) -> Expr:
        value = read(parts[0], at[:-1])
        for d in range(1, rank):
            value = where(nonnegative(at[-1] - d), read(parts[d], at[:-1]), value)
        return value

    return _spread(b, sampler, grad) if wanted[0] else None, b.define(by_grid, len(b.results) - 1)
