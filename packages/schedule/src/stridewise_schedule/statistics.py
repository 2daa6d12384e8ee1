"""A stable sum of squared distances from the mean, out of plain sums."""

import functools
import math
import operator

from stridewise_ir import Axis, Expr, Index, Op, Reduce, apply, substitute, volume, where

_FEWEST_SAMPLES, _MOST_SAMPLES, _VALUES_TO_A_SAMPLE = 4, 16, 256


def spread_of(distances: Expr, squares: Expr, count: Expr) -> Expr:
    """From the sums of the distances to any centre and of their squares. The first corrects a rounded mean."""
    corrected = apply(Op.MAXIMUM, squares - distances * (distances / count), 0)
    return where(squares.eq(math.inf), squares, corrected)


def moments(value: Expr, over: tuple[Axis, ...], count: Expr) -> tuple[Expr, Expr, Expr]:
    """In two sweeps: the rounded mean, and the sums of the distances to it and of their squares."""
    return _around(Reduce(Op.ADD, over, value) / count, value, over)


def sampled_moments(value: Expr, over: tuple[Axis, ...], count: Expr, stop: Index) -> tuple[Expr, Expr, Expr]:
    """The same in one sweep, if the values are few: the centre is the mean of a sample. The axis ends at `stop`.

    However unlucky the sample is, it multiplies the rounding error by no more than the values that each stands for.
    """
    length = volume(over)
    if len(over) != 1 or not isinstance(length, int) or not 0 < length <= _MOST_SAMPLES * _VALUES_TO_A_SAMPLE:
        return moments(value, over, count)
    samples = max(-(-length // _VALUES_TO_A_SAMPLE), _FEWEST_SAMPLES)
    taken = [substitute(value, {over[0]: stop * n // samples}) for n in range(samples)]
    return _around(functools.reduce(operator.add, taken) / samples, value, over)


def _around(centre: Expr, value: Expr, over: tuple[Axis, ...]) -> tuple[Expr, Expr, Expr]:
    distance = value - centre
    return centre, Reduce(Op.ADD, over, distance), Reduce(Op.ADD, over, distance * distance)
