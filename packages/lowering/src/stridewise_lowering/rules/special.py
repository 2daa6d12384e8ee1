"""Special functions.

Those without a closed form are a known shape times a smooth correction. The correction is written here as a slow
Python function, and `fitted` turns it into a polynomial while compiling.
"""

import math
from functools import partial
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial

from stridewise_ir import DType, Expr, Op, apply, where

from .._torch import aten
from ..elementwise import elementwise
from ..registry import Unsupported
from .floats import as_odd, at_most, divide, fitted, fma, polynomial, square_root

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)


@elementwise(aten.xlogy)
def xlogy(x: Expr, y: Expr) -> Expr:
    return where(x.eq(0) & y.eq(y), 0, x * apply(Op.LOG, y))


@elementwise(aten.special_xlog1py)
def xlog1py(x: Expr, y: Expr) -> Expr:
    return where(x.eq(0) & y.eq(y), 0, x * apply(Op.LOG1P, y))


@elementwise(aten.special_entr)
def entr(x: Expr) -> Expr:
    return where(x < 0, -math.inf, where(x.eq(0), 0, -x * apply(Op.LOG, x)))


def _sine_ratio(x: Expr) -> Expr:
    return where(abs(x) < 1e-9, 1, divide(apply(Op.SIN, x), x))


@elementwise(aten.sinc)
def sinc(x: Expr) -> Expr:
    return _sine_ratio(x * math.pi)


@elementwise(aten.special_spherical_bessel_j0)
def spherical_bessel_j0(x: Expr) -> Expr:
    return where(abs(x).eq(math.inf), 0, _sine_ratio(x))


# The gamma function


@elementwise(aten.mvlgamma)
def mvlgamma(x: Expr, p: int) -> Expr:
    if not isinstance(p, int) or not 1 <= p <= 8:
        raise Unsupported("its order is not between 1 and 8")
    terms = [apply(Op.LGAMMA, x - j / 2) for j in range(p)]
    return sum(terms[1:], terms[0]) + p * (p - 1) / 4 * math.log(math.pi)


@elementwise(aten.digamma)
def digamma(x: Expr) -> Expr:
    return polygamma(0, x)


@elementwise(aten.polygamma)
def polygamma(n: int, x: Expr) -> Expr:
    """A negative `x` is reflected, which takes the `n`th derivative of `pi * cot(pi * x)`."""
    if not isinstance(n, int) or not 0 <= n <= 6:
        raise Unsupported("its order is not between 0 and 6")
    negative, fraction = x <= 0 if n else x < 0, x - apply(Op.ROUND, x)
    value = _polygamma_of_positive(n, where(negative, 1 - x, x))
    derivative = Polynomial([0, math.pi])
    for _ in range(n):
        derivative = derivative.deriv() * Polynomial([-math.pi, 0, -math.pi])
    reflected = (-value if n % 2 else value) - polynomial(_cot_of_pi_times(fraction), [*map(float, derivative.coef)])
    pole: Expr | float = math.nan if n == 0 else math.inf if n % 2 else -math.inf
    if n == 1:  # ATen rounds `pi * x`, and so finds a large number beside each pole but the first
        sine = apply(Op.SIN, x * math.pi)
        pole = math.pi**2 / (sine * sine)
    if n > 1:  # ATen's zeta function gives NaN at infinity
        value = where(x.eq(math.inf), math.nan, value)
    return where(negative, where(fraction.eq(0), pole, reflected), value)


def _cot_of_pi_times(fraction: Expr) -> Expr:
    """The angle is measured from the nearer of the pole and the zero, which keeps both precise."""
    near_pole = abs(fraction) < 0.25
    tangent = apply(Op.TAN, where(near_pole, abs(fraction), 0.5 - abs(fraction)) * math.pi)
    return as_odd(where(near_pole, divide(1, tangent), tangent), fraction)


def _polygamma_of_positive(n: int, x: Expr) -> Expr:
    """Steps up by the recurrence until the asymptotic series holds."""
    steps, length = (5 + n // 2, 4) if x.dtype is DType.FLOAT32 else (10 + n, 8)

    def power(base: Expr, exponent: int) -> Expr:
        return math.prod([base] * (exponent - 1), start=base)

    inverse = divide(1, x + steps)
    series = [
        bernoulli * math.factorial(2 * k + n - 1) / math.factorial(2 * k)
        for k, bernoulli in enumerate(_BERNOULLI[:length], 1)
    ]
    value = fma(polynomial(inverse * inverse, series), inverse, math.factorial(n) / 2) * power(inverse, n + 1)
    for k in reversed(range(steps)):
        value = fma(power(divide(1, x + k if k else x), n + 1), math.factorial(n), value)
    if n == 0:
        return apply(Op.LOG, x + steps) - value
    value = fma(power(inverse, n), math.factorial(n - 1), value)
    return value if n % 2 else -value


# The normal distribution


def _erfcx_correction(u: float) -> float:
    x = 1 / u - 2
    if x < 25:
        return math.exp(x * x) * math.erfc(x) / u
    return (1 - 0.5 / x**2 + 0.75 / x**4) / (x * math.sqrt(math.pi) * u)


def _erfcx_of_magnitude(x: Expr) -> Expr:
    u = divide(1, abs(x) + 2)
    return u * fitted(_erfcx_correction, u, 0, 0.5, 10)


@elementwise(aten.special_erfcx)
def erfcx(x: Expr) -> Expr:
    return where(x < 0, 2 * apply(Op.EXP, x * x) - _erfcx_of_magnitude(x), _erfcx_of_magnitude(x))


@elementwise(aten.special_log_ndtr)
def log_ndtr(x: Expr) -> Expr:
    t = x * math.sqrt(0.5)
    scaled_tail = 0.5 * _erfcx_of_magnitude(t)
    upper = apply(Op.LOG1P, -scaled_tail * apply(Op.EXP, -t * t))
    return where(x < 0, apply(Op.LOG, scaled_tail) - t * t, upper)


def _quantile_ratio(w: float) -> float:
    """`ndtri((1 + x) / 2) / x`, where `w` is `-log(1 - x * x)`."""
    x = math.sqrt(-math.expm1(-w))
    return -NormalDist().inv_cdf(math.exp(-w) / (2 + 2 * x)) / x


def _quantile_tail(u: float) -> float:
    return _quantile_ratio(u**-2) * u


def _quantile(x: Expr, one_minus_square: Expr) -> Expr:
    w = -apply(Op.LOG, one_minus_square)
    root = square_root(w)
    tail = root * fitted(_quantile_tail, divide(1, root), 104**-0.5, 5**-0.5, 10)
    return x * where(w < 5, fitted(_quantile_ratio, w, 0, 5, 8), tail)


@elementwise(aten.erfinv)
def erfinv(x: Expr) -> Expr:
    return _quantile(x * math.sqrt(0.5), (1 - x) * (1 + x))


@elementwise(aten.special_ndtri)
def ndtri(p: Expr) -> Expr:
    return _quantile(fma(p, 2, -1), 4 * p * (1 - p))


# Modified Bessel functions


def _first_kind(order: int, u: float) -> float:
    x, angles = 1 / u - 3, np.linspace(0, 2 * math.pi, 2048, endpoint=False)
    scaled = float(np.mean(np.exp(x * (np.cos(angles) - 1)) * np.cos(order * angles)))
    return scaled / math.sqrt(u) / (x * u) ** order


_FIRST_KIND = partial(_first_kind, 0), partial(_first_kind, 1)


@elementwise(aten.special_i0e)
def i0e(x: Expr) -> Expr:
    root = apply(Op.RSQRT, abs(x) + 3)
    return root * fitted(_FIRST_KIND[0], root * root, 0, 1 / 3, 17)


@elementwise(aten.special_i1e)
def i1e(x: Expr) -> Expr:
    u = 1 / (abs(x) + 3)
    rise = at_most(abs(x), 3e38) * u
    value = rise * apply(Op.SQRT, u) * fitted(_FIRST_KIND[1], u, 0, 1 / 3, 19)
    return where(x < 0, -value, value)


@elementwise(aten.i0, aten.special_modified_bessel_i0)
def i0(x: Expr) -> Expr:
    return apply(Op.EXP, abs(x)) * i0e(x)


@elementwise(aten.special_i1, aten.special_modified_bessel_i1)
def i1(x: Expr) -> Expr:
    return apply(Op.EXP, abs(x)) * i1e(x)


def _scaled_second_kind(order: int, x: float) -> float:
    t, step = np.linspace(0, math.acosh(1 + 45 / x), 2048, retstep=True)
    return float((np.sum(np.exp(-2 * x * np.sinh(t / 2) ** 2) * np.cosh(order * t)) - 0.5) * step)


def _second_kind_far(order: int, u: float) -> float:
    return _scaled_second_kind(order, 1 / u) / math.sqrt(u)


def _second_kind_near(order: int, square: float) -> float:
    """What is left without the logarithm and the pole."""
    x = math.sqrt(square)
    first = sum((x / 2) ** (2 * k + order) / math.factorial(k) / math.factorial(k + order) for k in range(20))
    return float(_scaled_second_kind(order, x) * math.exp(-x) + (-1) ** order * math.log(x / 2) * first) * x**order


def _second_kind(order: int, plain: Any, scaled: Any) -> None:
    far, near = partial(_second_kind_far, order), partial(_second_kind_near, order)

    def formula(is_scaled: bool, x: Expr) -> Expr:
        smooth, logarithm = fitted(near, x * x, 0, 4, 7), apply(Op.LOG, x) - math.log(2)
        small = smooth / x + logarithm * i1(x) if order else smooth - logarithm * i0(x)
        large = fitted(far, divide(1, x), 0, 0.5, 9) * apply(Op.RSQRT, x)
        small, large = (small * apply(Op.EXP, x), large) if is_scaled else (small, large * apply(Op.EXP, -x))
        return where(x.eq(0), math.inf, where(x <= 2, small, large))

    elementwise(plain)(partial(formula, False))
    elementwise(scaled)(partial(formula, True))


_second_kind(0, aten.special_modified_bessel_k0, aten.special_scaled_modified_bessel_k0)
_second_kind(1, aten.special_modified_bessel_k1, aten.special_scaled_modified_bessel_k1)
