"""Roots, exponentials, logarithms, and circular and hyperbolic functions."""

import math
from functools import partial

from stridewise_ir import DType, Expr, Op, View, apply, const, where

from .._torch import aten
from ..builder import At, Builder, read
from ..elementwise import elementwise, operand
from ..registry import lowers
from .floats import (
    SAME_SIZE_INTEGER,
    as_odd,
    at_least,
    at_most,
    choose,
    divide,
    fma,
    interpolated,
    limits,
    split_exponent,
    square_root,
)

_LN2 = math.log(2)
_HUGE = 2.0**28  # from here on, x * x + 1 is x * x in any precision

for _op in (
    *(Op.SQRT, Op.RSQRT, Op.EXP, Op.EXP2, Op.EXPM1, Op.LOG, Op.LOG2, Op.LOG1P, Op.LOGADDEXP),
    *(Op.SIN, Op.COS, Op.TAN, Op.ATAN2, Op.TANH, Op.ERF, Op.ERFC, Op.LGAMMA),
):
    elementwise(getattr(aten, _op.label).default)(partial(apply, _op))


@elementwise(aten.log10)
def log10(x: Expr) -> Expr:
    """The exponent's share is added last and in two parts, which makes powers of ten exact."""
    mantissa, exponent = split_exponent(x)
    low = mantissa < math.sqrt(0.5)
    mantissa, twos = where(low, mantissa + mantissa, mantissa), exponent.to(x.dtype) - low.to(x.dtype)
    leading, rest = 1233 / 4096, 4.605038981195214e-06  # their sum is log10(2)
    return fma(twos, leading, fma(apply(Op.LOG, mantissa), 1 / math.log(10), twos * rest))


@elementwise(aten.logaddexp2)
def logaddexp2(x: Expr, y: Expr) -> Expr:
    gap = where(x.eq(y), 0, -abs(x - y))  # equal infinities have no difference
    return fma(apply(Op.LOG1P, apply(Op.EXP2, gap)), 1 / _LN2, apply(Op.MAXIMUM, x, y))


def _arcsine_excess(square: float) -> float:
    """`(asin(x) - x) / x ** 3`, by its series."""
    return sum(math.comb(2 * n, n) / 4**n / (2 * n + 1) * square ** (n - 1) for n in reversed(range(1, 40)))


def _small_arcsine(x: Expr) -> tuple[Expr, Expr]:
    """`asin(x)` up to a half, and otherwise `acos(|x|) / 2` with the sign of `x`; and whether it is the former."""
    is_small = abs(x) <= 0.5
    square = where(is_small, x * x, fma(abs(x), -0.5, 0.5))
    sine = where(is_small, x, as_odd(square_root(square), x))
    excess = interpolated(_arcsine_excess, square, 0, 0.25, 5 if x.dtype is DType.FLOAT32 else 12)
    return fma(sine * square, excess, sine), is_small


@elementwise(aten.asin)
def asin(x: Expr) -> Expr:
    angle, is_small = _small_arcsine(x)
    return where(is_small, angle, fma(angle, -2, as_odd(const(math.pi / 2, x.dtype), x)))


@elementwise(aten.acos)
def acos(x: Expr) -> Expr:
    angle, is_small = _small_arcsine(x)
    return where(is_small, math.pi / 2 - angle, fma(angle, 2, choose(x < 0, math.pi, 0, x.dtype)))


@elementwise(aten.atan)
def atan(x: Expr) -> Expr:
    return apply(Op.ATAN2, x, 1)


@elementwise(aten.sinh)
def sinh(x: Expr) -> Expr:
    """`2 * sinh(x / 2) * cosh(x / 2)`, since `exp(x)` overflows before the result does."""
    grown = apply(Op.EXPM1, at_most(abs(x), limits(x).maxexp) * 0.5)
    shrunk = divide(1, grown + 1)
    value = fma(grown, shrunk, grown) * fma(grown + shrunk, 0.5, 0.5)
    return where(abs(x) < 1 / _HUGE, x, as_odd(value, x))


@elementwise(aten.cosh)
def cosh(x: Expr) -> Expr:
    root = apply(Op.EXP, abs(x) * 0.5)
    half = root * 0.5 * root
    return half + divide(0.25, half)


def _log1p_of_sum(x: Expr, nearly_x: Expr) -> Expr:
    """`log1p(x + nearly_x)`, where the latter is lost to overflow for a huge `x`."""
    huge = x > _HUGE
    return apply(Op.LOG1P, where(huge, x, x + nearly_x)) + choose(huge, _LN2, 0, x.dtype)


@elementwise(aten.asinh)
def asinh(x: Expr) -> Expr:
    return as_odd(_log1p_of_sum(abs(x), divide(x * x, 1 + square_root(fma(x, x, 1)))), x)


@elementwise(aten.acosh)
def acosh(x: Expr) -> Expr:
    return where(x < 1, math.nan, _log1p_of_sum(x - 1, square_root((x - 1) * (x + 1))))


@elementwise(aten.atanh)
def atanh(x: Expr) -> Expr:
    return as_odd(apply(Op.LOG1P, divide(2 * abs(x), 1 - abs(x))) * 0.5, x)


@elementwise(aten.deg2rad)
def deg2rad(x: Expr) -> Expr:
    return x * (math.pi / 180)


@elementwise(aten.rad2deg)
def rad2deg(x: Expr) -> Expr:
    return x * (180 / math.pi)


@elementwise(aten.angle)
def angle(x: Expr) -> Expr:
    return where(x.ne(x), x, choose(x < 0, math.pi, 0, x.dtype))


@elementwise(aten.hypot)
def hypot(x: Expr, y: Expr) -> Expr:
    """Scaled by a power of two wherever a square could overflow or underflow."""
    edge, step = (2.0 ** (limits(x).maxexp * tenths // 10) for tenths in (4, 7))
    longer = apply(Op.MAXIMUM, abs(x), abs(y))

    def scale(by: float) -> Expr:
        return where(longer > edge, 1 / by, choose(longer < 1 / edge, by, 1, x.dtype))

    a, b = x * scale(step), y * scale(step)
    length = apply(Op.SQRT, fma(a, a, b * b)) * scale(1 / step)
    return where(abs(x).eq(math.inf) | abs(y).eq(math.inf), math.inf, length)


@elementwise(aten.nextafter, with_builder=True)
def nextafter(b: Builder, x: Expr, toward: Expr) -> Expr:
    integer = SAME_SIZE_INTEGER[b.dtype.itemsize]
    bits, target = (value.to(b.dtype).bitcast(integer) for value in (x, toward))
    moved = where((x < toward).eq(x > 0), bits + 1, bits - 1)
    moved = where(x.eq(0), target & integer.lowest | 1, moved)
    neighbour = where(x.eq(toward), target, moved).bitcast(b.dtype)
    return where(x.ne(x) | toward.ne(toward), math.nan, neighbour)


@lowers(aten.frexp.Tensor)
def frexp(b: Builder, x: View) -> tuple[View, View]:
    mantissa = b.define(lambda at: split_exponent(read(x, at))[0])
    return mantissa, b.define(lambda at: split_exponent(read(x, at))[1], 1)


@lowers(aten.ldexp.Tensor)
def ldexp(b: Builder, x: View, exponent: View) -> View:
    def element(at: At) -> Expr:
        value, power = operand(x, at, b.dtype), read(exponent, at).to(b.dtype.computed_as)
        if exponent.dtype.is_float or exponent.dtype is DType.BOOL or not x.dtype.is_float:
            return value * apply(Op.EXP2, power)
        # An integer exponent scales exactly, even where 2 ** exponent is itself out of range.
        most = 2.5 * limits(value).maxexp
        power = at_most(at_least(power, -most), most)
        third = apply(Op.TRUNC, power * (1 / 3))
        return value * apply(Op.EXP2, power - 2 * third) * apply(Op.EXP2, third) * apply(Op.EXP2, third)

    return b.define(element)
