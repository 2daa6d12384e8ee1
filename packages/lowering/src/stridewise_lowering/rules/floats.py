"""The pieces that floating-point formulas are made of."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from numpy.polynomial import chebyshev

from stridewise_ir import Const, DType, Expr, Op, apply, const, where

from ..registry import Unsupported

SAME_SIZE_INTEGER = {2: DType.INT16, 4: DType.INT32, 8: DType.INT64}


def limits(x: Expr) -> "np.finfo[np.floating]":
    return np.finfo(x.dtype.value)


def divide(a: Expr | float, b: Expr | float) -> Expr:
    """A division inside a formula, which need not be correctly rounded."""
    return apply(Op.APPROX_DIV, a, b)


def square_root(x: Expr) -> Expr:
    """Likewise, of a number that is not denormal."""
    return apply(Op.APPROX_SQRT, x)


def fma(a: Expr | float, b: Expr | float, c: Expr | float) -> Expr:
    return apply(Op.FMA, a, b, c)


def times(x: Expr, factor: Expr) -> Expr:
    """`x * factor`, for a parameter that is usually 1."""
    return x if isinstance(factor, Const) and factor.value == 1 else x * factor


def at_least(x: Expr, low: Expr | float) -> Expr:
    """NaN stays, and so does -0.0."""
    return where(x < low, low, x)


def at_most(x: Expr, high: Expr | float) -> Expr:
    return where(x > high, high, x)


def choose(condition: Expr, then: float, otherwise: float, dtype: DType) -> Expr:
    return where(condition, const(then, dtype), otherwise)


def float_bits(x: Expr) -> Expr:
    return x.bitcast(SAME_SIZE_INTEGER[x.dtype.itemsize])


def as_odd(value: Expr, x: Expr) -> Expr:
    """`f(x)` for an odd function, given `f(|x|)`."""
    bits = float_bits(x)
    return (float_bits(value) ^ (bits & bits.dtype.lowest)).bitcast(x.dtype)


def split_exponent(x: Expr) -> tuple[Expr, Expr]:
    """C's `frexp`: a mantissa of magnitude in [0.5, 1), and an integer exponent."""
    info = limits(x)
    subnormal = abs(x) < float(info.smallest_normal)
    bits = float_bits(where(subnormal, x * 2.0**info.nmant, x))
    exponent = (bits >> info.nmant & (1 << info.nexp) - 1) + info.minexp
    mantissa = (bits - (exponent << info.nmant)).bitcast(x.dtype)
    ordinary = x.ne(0) & (abs(x) < math.inf)
    exponent = where(subnormal, exponent - info.nmant, exponent)
    return where(ordinary, mantissa, x), where(ordinary, exponent, 0)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The constant term comes first."""
    value: Expr = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        value = fma(value, x, coefficient)
    return value


def fitted(function: Callable[[float], float], x: Expr, low: float, high: float, degree: int) -> Expr:
    """A polynomial that stands for a smooth `function` between `low` and `high`, to float32's precision."""
    if x.dtype is not DType.FLOAT32:
        raise Unsupported("its polynomial is not precise enough for float64")
    return interpolated(function, x, low, high, degree)


def interpolated(function: Callable[[float], float], x: Expr, low: float, high: float, degree: int) -> Expr:
    """The same in any dtype, for a function that is known as precisely."""
    centred = fma(x, 2 / (high - low), (low + high) / (low - high))
    return polynomial(centred, _chebyshev_coefficients(function, low, high, degree))


@cache
def _chebyshev_coefficients(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    series = chebyshev.Chebyshev.interpolate(np.vectorize(function), degree, [low, high])
    return [float(coefficient) for coefficient in chebyshev.cheb2poly(series.coef)]
