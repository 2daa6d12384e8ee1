"""A stable sum of squared distances from the mean, out of plain sums."""

import math

from stridewise_ir import Apply, Axis, Expr, Op, Reduce, apply, substitute, volume, where

_LONGEST_SINGLE_SWEEP = 4096


def spread_of(distances: Expr, squares: Expr, count: Expr) -> Expr:
    """From the sums of the distances to any centre and of their squares. The first corrects a rounded mean."""
    corrected = apply(Op.MAXIMUM, squares - distances * (distances / count), 0)
    return where(squares.eq(math.inf), squares, corrected)


def moments(value: Expr, over: tuple[Axis, ...], count: Expr) -> tuple[Expr, Expr, Expr]:
    """In two sweeps: the rounded mean, and the sums of the distances to it and of their squares."""
    return _around(Reduce(Op.ADD, over, value) / count, value, over)


def quick_moments(value: Expr, over: tuple[Axis, ...], count: Expr) -> tuple[Expr, Expr, Expr]:
    """In one sweep if the values have 16 bits and are few: the centre is then the first of them.

    At worst that multiplies the error of float32 by their number, which leaves it below their own rounding.
    """
    length, is_widened = volume(over), isinstance(value, Apply) and value.op is Op.CAST and value.args[0].dtype.is_half
    if is_widened and isinstance(length, int) and 0 < length <= _LONGEST_SINGLE_SWEEP:
        return _around(substitute(value, dict.fromkeys(over, 0)), value, over)
    return moments(value, over, count)


def _around(centre: Expr, value: Expr, over: tuple[Axis, ...]) -> tuple[Expr, Expr, Expr]:
    distance = value - centre
    return centre, Reduce(Op.ADD, over, distance), Reduce(Op.ADD, over, distance * distance)
