"""A stable sum of squared distances from the mean, out of plain sums."""

import math

from stridewise_ir import Axis, Expr, Op, Reduce, apply, where


def spread_of(distances: Expr, squares: Expr, count: Expr) -> Expr:
    """From the sums of the distances to any centre and of their squares. The first corrects a rounded mean."""
    corrected = apply(Op.MAXIMUM, squares - distances * (distances / count), 0)
    return where(squares.eq(math.inf), squares, corrected)


def moments(value: Expr, over: tuple[Axis, ...], count: Expr) -> tuple[Expr, Expr, Expr]:
    """In two sweeps: the rounded mean, and the sums of the distances to it and of their squares."""
    centre = Reduce(Op.ADD, over, value) / count
    distance = value - centre
    return centre, Reduce(Op.ADD, over, distance), Reduce(Op.ADD, over, distance * distance)
