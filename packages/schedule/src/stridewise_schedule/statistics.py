"""A refined mean, and a stable sum of squared distances from it, out of plain sums."""

import functools
import math
import operator

from stridewise_ir import Axis, Expr, Index, Op, Reduce, apply, substitute, volume, where

_LONGEST_SAMPLED, _VALUES_TO_A_DRAW = 4096, 512


def statistic(op: Op, centre: Expr, distances: Expr, squares: Expr, count: Expr) -> Expr:
    """`CENTRE` or `SQUARED_DEVIATIONS`, from a rough centre and the sums of distances to it and of their squares."""
    shift = distances / count
    if op is Op.CENTRE:
        return centre + shift
    corrected = apply(Op.MAXIMUM, squares - distances * shift, 0)
    return where(squares.eq(math.inf), squares, corrected)


def moments(value: Expr, over: tuple[Axis, ...], count: Expr) -> tuple[Expr, Expr, Expr]:
    """In two sweeps: the rounded mean, and the sums of the distances to it and of their squares."""
    return _around(Reduce(Op.ADD, over, value) / count, value, over)


def sampled_moments(value: Expr, over: tuple[Axis, ...], count: Expr, stop: Index) -> tuple[Expr, Expr, Expr]:
    """The same in one sweep, if the values are few. The axis ends at `stop`.

    The centre is the middle one of the means of three samples, so a lone outlier does not move it. However unlucky
    they are, the rounding error grows by no more than half of `_VALUES_TO_A_DRAW`.
    """
    length = volume(over)
    if len(over) != 1 or not isinstance(length, int) or not 0 < length <= _LONGEST_SAMPLED:
        return moments(value, over, count)
    each = -(-length // _VALUES_TO_A_DRAW)
    drawn = [substitute(value, {over[0]: stop * n // (6 * each)}) for n in range(1, 6 * each, 2)]
    a, b, c = (functools.reduce(operator.add, drawn[n::3]) for n in range(3))
    middle = apply(Op.MAXIMUM, apply(Op.MINIMUM, a, b), apply(Op.MINIMUM, apply(Op.MAXIMUM, a, b), c))
    centre, distances, squares = _around(middle / each, value, over)
    return centre, distances, squares + (distances - distances)  # an infinite value makes it NaN, as in two sweeps


def _around(centre: Expr, value: Expr, over: tuple[Axis, ...]) -> tuple[Expr, Expr, Expr]:
    distance = value - centre
    return centre, Reduce(Op.ADD, over, distance), Reduce(Op.ADD, over, distance * distance)
