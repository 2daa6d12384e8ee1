"""Transcendental functions as vector polynomials, right on infinities, NaN, signed zeros and denormals.

Coefficients written out are minimax fits; the others are Taylor's. The tests hold each function's bound in ulps.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stridewise_codegen_numba.vectors.arithmetic import (
    absolute,
    copysign,
    fma,
    maximum,
    minimum,
    rint,
    trunc,
    where,
)
from stridewise_codegen_numba.vectors.calls import libm
from stridewise_codegen_numba.vectors.extension import primitive
from stridewise_codegen_numba.vectors.lanes import any_lane, except_where, join, part
from stridewise_codegen_numba.vectors.values import Element, Value, float32, float64, int32, int64, uint16, unify

_LN2, _LOG2E = math.log(2), 1 / math.log(2)


@dataclass(frozen=True)
class _Format:
    integer: Element
    fraction_bits: int
    bias: int
    ln2: tuple[float, float]  # in two parts, for an exact reduction
    expm1: Sequence[float]  # (exp(r) - 1 - r) / r**2 for |r| < ln(2) / 2
    atanh: Sequence[float]  # (2 * atanh(s) / s - 2) / s**2 in s**2, for |s| < 0.172

    @property
    def rounder(self) -> float:
        """Adding this rounds to a whole number, and leaves it in the low bits."""
        return float(3 << self.fraction_bits - 1)


def _format(integer: Element, bits: int, bias: int, ln2: tuple[float, float], terms: tuple[int, int]) -> _Format:
    expm1 = [1 / math.factorial(k + 2) for k in range(terms[0])]
    return _Format(integer, bits, bias, ln2, expm1, [2 / (2 * k + 3) for k in range(terms[1])])


_FORMATS = {
    float32: _format(int32, 23, 127, (0.693145751953125, 1.428606820309417e-06), (6, 4)),
    float64: _format(int64, 52, 1023, (0.6931471803691238, 1.9082149292705877e-10), (12, 10)),
}
_EXP = (1.0, 1.0, 0.499992316, 0.166671146, 0.0418901466, 0.00831252135)
_EXP_IS_ZERO = -104.0  # below this, which spares masked scores the slow path of an underflow
_EXP2 = (1.0, 0.693147203, 0.240226479, 0.0555033247, 0.00961843736, 0.00133988744, 0.000153533619)
_ERF_ABOVE = (1.12837915, 0.190406896, 0.052748786, 0.00376563698, 0.000284883452, 2.0500876e-06)
_ERF_BELOW = (1.0, 0.502076459, 0.114109295, 0.0149692565, 0.00116254088, 3.80917563e-05)
_LOG_ERFC_ABOVE = (  # -log(erfc(x)) / x up to 6, as closely as erf needs it
    *(1.1283791670955128, 2.0242024604681497, 1.7261062482587035, 0.8684722429221684),
    *(0.2702852519469718, 0.049644403052872904, 0.004414099797702986, 6.313499298443704e-05),
)
_LOG_ERFC_BELOW = (
    *(1.0, 1.229713139486897, 0.7448506411011434, 0.25437657137554925),
    *(0.04920824129126661, 0.004416426143803477, 6.307395849382574e-05),
)
_TANH_ABOVE = (1.0, 0.133826874, 0.00349745789, 2.06358256e-05, 1.33842951e-08)
_TANH_BELOW = (1.0, 0.467160087, 0.0258843617, 0.000328851768, 7.79025094e-07)
_ERFC = {  # erfc(x) * exp(x**2) / t in t - 1/2, where t = 2 / (2 + x)
    float32: (
        *(0.510791357, 0.687160928, 0.558942963, 0.145743376, -0.172019093),
        *(-0.10296075, 0.0973226057, 0.0465105014, -0.067491062, 0.0116839389),
    ),
    float64: (
        *(0.5107913526210115, 0.6871606844138136, 0.5589441851120612, 0.145768926026111, -0.172085295105512),
        *(-0.1036669608955962, 0.09889958499634928, 0.053586936412584496, -0.0848733673614343, -0.00879869221637427),
        *(0.07396786616980126, -0.03497671077647292, -0.044412650551587975, 0.06614151816207264, -0.009485058014152193),
        *(-0.060664714542165495, 0.06787347262167262, 0.0053348175008795864, -0.0882451559802485, 0.06598255682145018),
        *(0.05027515324803414, -0.08085777390300875, -0.0036199099212950465, 0.030041962550170366),
    ),
}
_LGAMMA_ABOVE = {  # lgamma(1 + u) / (u * (u - 1)) up to 7
    float32: (0.577215646, 0.68894384, 0.209670196, 0.0145136165, 5.42407975e-05),
    float64: (
        *(0.5772156649015329, 1.787149516218023, 2.1795927907946355, 1.3380283297708844, 0.439820778776979),
        *(0.07653033242335193, 0.006578910345006465, 0.00024058032037614714, 2.662072339906525e-06),
        1.7173313727472767e-09,
    ),
}
_LGAMMA_BELOW = {
    float32: (1.0, 1.61844875, 0.781643592, 0.120805716, 0.00429768149),
    float64: (
        *(1.0, 3.521042494727345, 5.002807773558402, 3.6950308172398123, 1.527368892775965, 0.3558149431500789),
        *(0.0449786395136885, 0.002826853671609231, 7.437581946061889e-05, 5.495210257827925e-07),
    ),
}
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156, -3617 / 122400)
_SIN = [(-1) ** k / math.factorial(2 * k + 1) for k in range(11)]
_COS = [(-1) ** k / math.factorial(2 * k) for k in range(10)]
_ATAN = {  # atan(t) / t in t**2, up to tan(pi / 8)
    float32: [(-1) ** k / (2 * k + 1) for k in range(9)],
    float64: [
        *(1.0, -0.3333333333333312, 0.19999999999941206, -0.14285714279278067, 0.11111110746180822),
        *(-0.09090896842423651, 0.07692045881039022, -0.06662957639463128, 0.05846917921119903),
        *(-0.05035269750287153, 0.03796924753298636, -0.01780950496925435),
    ],
}
_HALF_PI = {
    float32: (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15),
    float64: (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33),
}


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = fma(result, x, coefficient)
    return result


def _clamp(x: Value, low: float, high: float) -> Value:
    return minimum(high, maximum(low, x))


def _scale(x: Value, rounded: Value) -> Value:
    """`x * 2**n`, where `rounded` is n + 2 * bias + rounder. Two factors reach denormals and infinity."""
    form = _FORMATS[x.element]
    both = rounded.view(form.integer)
    first = both >> 1
    powers = [(exponent << form.fraction_bits).view(x.element) for exponent in (first, both - first)]
    return x * powers[0] * powers[1]


def _reduce_by_ln2(x: Value, offset: float) -> tuple[Value, Value]:
    """x = n * ln(2) + r. Returns n + offset + rounder, and r."""
    form = _FORMATS[x.element]
    rounded = fma(x, _LOG2E, form.rounder + offset)
    n = rounded - (form.rounder + offset)
    return rounded, fma(n, -form.ln2[1], fma(n, -form.ln2[0], x))


def _scale_in_one(x: Value, n: Value, wanted: Value) -> Value:
    """`x * 2**n` where `wanted`, and elsewhere zero, by AVX-512's instruction for float32."""
    if x.lanes > 16:
        starts = range(0, x.lanes, 16)
        return join(*(_scale_in_one(*(part(y, start, 16) for y in (x, n, wanted))) for start in starts))
    zero, as_rounding_mode_says = x.code.constant(0, float32, 16), x.code.constant(4, int32)
    args = x.llvm, n.llvm, zero.llvm, wanted.view(uint16).llvm, as_rounding_mode_says.llvm
    return x.like(x.code.call("llvm.x86.avx512.mask.scalef.ps.512", zero.llvm.type, *args))


@primitive
def exp(x: Value) -> Value:
    form = _FORMATS[x.element]
    if x.element == float32 and x.lanes >= 16 and x.code.machine.vector_bytes == 64:
        rounded, r = _reduce_by_ln2(minimum((form.bias + 2) * _LN2, x), 0)
        return _scale_in_one(_polynomial(r, _EXP), rounded - form.rounder, ~(x < _EXP_IS_ZERO))
    return _exp_of_sum(x)


def exp_of_normal(x: Value) -> Value:
    """For a float32 whose result is neither denormal nor infinite. Any other number gives garbage."""
    form = _FORMATS[float32]
    rounded, r = _reduce_by_ln2(x, form.bias)
    return _polynomial(r, _EXP) * (rounded.view(form.integer) << form.fraction_bits).view(float32)


def _exp_of_sum(x: Value, small: Value | None = None) -> Value:
    form = _FORMATS[x.element]
    # At the lower clamp both factors are zero, which spares masked scores the slow path of an underflow.
    rounded, r = _reduce_by_ln2(_clamp(x, -2 * form.bias * _LN2, (form.bias + 2) * _LN2), 2 * form.bias)
    coefficients = _EXP if x.element == float32 else [1.0, 1.0, *form.expm1]
    return _scale(_polynomial(r if small is None else r + small, coefficients), rounded)


@primitive
def exp2(x: Value) -> Value:
    form = _FORMATS[x.element]
    x = _clamp(x, -2.0 * form.bias, form.bias + 2.0)
    offset = form.rounder + 2 * form.bias
    rounded = x + offset
    coefficients = _EXP2 if x.element == float32 else [_LN2**k / math.factorial(k) for k in range(14)]
    return _scale(_polynomial(x - (rounded - offset), coefficients), rounded)


@primitive
def expm1(x: Value) -> Value:
    form = _FORMATS[x.element]
    rounded, r = _reduce_by_ln2(_clamp(x, -40.0, (form.bias + 1.4) * _LN2), form.bias - 1)
    half_scale = (rounded.view(form.integer) << form.fraction_bits).view(x.element)  # 2**n may overflow
    small = fma(r * r, _polynomial(r, form.expm1), r)
    return where(absolute(x) < 1e-20, x, fma(small, half_scale, half_scale - 0.5) * 2.0)


def _split_exponent(x: Value) -> tuple[Value, Value, Value]:
    """x = 2**n * (1 + f), with f near 0. Returns n, f, and x or a multiple of it that is not denormal."""
    form = _FORMATS[x.element]
    tiny = x < 2.0 ** (1 - form.bias)
    x = where(tiny, x * 2.0**form.fraction_bits, x)  # a denormal becomes 0 here if the thread flushes those
    bits = x.view(form.integer)
    lowest = (form.bias - 1 << form.fraction_bits) + int((math.sqrt(2) - 1) * 2**form.fraction_bits)
    exponent = bits - lowest >> form.fraction_bits
    n = (exponent.convert(int32) - where(tiny, x.code.constant(form.fraction_bits, int32), 0)).convert(x.element)
    return n, (bits - (exponent << form.fraction_bits)).view(x.element) - 1.0, x


def _or_special_logarithm(x: Value, ordinary: Value) -> Value:
    special = where(x == 0.0, -math.inf, where(x < 0.0, math.nan, x))
    return where((x > 0.0) & (x < math.inf), ordinary, special)


def _split_logarithm(x: Value) -> tuple[Value, Value]:
    """x = 2**n * m, with m near 1. Returns n and log(m); for a special x the latter is the whole answer."""
    n, f, x = _split_exponent(x)
    s = f / (f + 2.0)
    square = s * s
    log_m = fma(s, fma(square, _polynomial(square, _FORMATS[x.element].atanh), -f), f)  # 2 * s is f - s * f
    return n, _or_special_logarithm(x, log_m)


@primitive
def log(x: Value) -> Value:
    n, log_m = _split_logarithm(x)
    high, low = _FORMATS[x.element].ln2
    return fma(n, high, fma(n, low, log_m))


@primitive
def log2(x: Value) -> Value:
    n, log_m = _split_logarithm(x)
    return fma(log_m, _LOG2E, n)


@primitive
def log1p(x: Value) -> Value:
    u = x + 1.0
    lost = where((u > 0.0) & (u < math.inf), (x - (u - 1.0)) / u, 0.0)
    return where(u == 1.0, x, log(u) + lost)


@primitive
def logaddexp(a: Value, b: Value) -> Value:
    return maximum(a, b) + log1p(exp(where(a == b, 0.0, -absolute(a - b))))


def _saturating(x: Value, reach: float, above: Sequence[float], below: Sequence[float]) -> Value:
    """An odd rational function that is 1 from `reach` on."""
    square = minimum(reach * reach, x * x)
    return _clamp(x * _polynomial(square, above) / _polynomial(square, below), -1.0, 1.0)


@primitive
def tanh(x: Value) -> Value:
    if x.element == float32:
        return _saturating(x, 9.0, _TANH_ABOVE, _TANH_BELOW)
    grown = expm1(minimum(40.0, absolute(x) * 2.0))
    return copysign(grown / (grown + 2.0), x)


@primitive
def erf(x: Value) -> Value:
    if x.element == float32:
        return _saturating(x, 3.92, _ERF_ABOVE, _ERF_BELOW)
    size = minimum(6.0, absolute(x))
    return copysign(expm1(-size * (_polynomial(size, _LOG_ERFC_ABOVE) / _polynomial(size, _LOG_ERFC_BELOW))), x)


@primitive
def erfc(x: Value) -> Value:
    size = minimum(11.0 if x.element == float32 else 28.0, absolute(x))
    t, square = 2.0 / (size + 2.0), size * size
    scaled = t * _polynomial(t - 0.5, _ERFC[x.element])
    tail = fma(scaled, fma(-size, size, square), scaled) * exp(-square)  # with what `square` rounded off
    return where(x < 0.0, 2.0 - tail, tail)


def _trigonometric(name: str, x: Value) -> Value:
    form, terms = _FORMATS[x.element], 5 if x.element == float32 else 9
    rounder = form.rounder
    rounded = fma(x, 2 / math.pi, rounder)
    n, r = rounded - rounder, x
    for piece in _HALF_PI[x.element]:
        r = fma(n, -piece, r)
    square = r * r
    sine, cosine = where(x == 0.0, x, r) * _polynomial(square, _SIN[:terms]), _polynomial(square, _COS[: terms + 1])
    quadrant = rounded.view(form.integer) + int(name == "cos")
    odd = quadrant & 1 != 0
    if name == "tan":
        near = where(odd, -cosine, sine) / where(odd, sine, cosine)
    else:
        near = (where(odd, cosine, sine).view(form.integer) ^ (quadrant & 2) << x.element.bits - 2).view(x.element)
    return except_where(absolute(x) > 2.0 ** (17 if x.element == float32 else 40), lambda: libm(name, x), near)


@primitive
def sin(x: Value) -> Value:
    return _trigonometric("sin", x)


@primitive
def cos(x: Value) -> Value:
    return _trigonometric("cos", x)


@primitive
def tan(x: Value) -> Value:
    return _trigonometric("tan", x)


@primitive
def atan2(y: Value, x: Value) -> Value:
    y, x = unify(y, x)
    rise, run = absolute(y), absolute(x)
    low, high = minimum(rise, run), maximum(rise, run)
    scale = where(high > 2.0**60, x.code.constant(0.25, x.element), 2.0**60)  # away from overflow, and from denormals
    low, high = where(rise == run, where(rise == 0.0, rise, 1.0), low * scale), where(rise == run, 1.0, high * scale)
    upper = low > high * math.tan(math.pi / 8)
    t = where(upper, low - high, low) / where(upper, low + high, high)
    angle = t * _polynomial(t * t, _ATAN[x.element])
    angle = where(upper, angle + math.pi / 4, angle)
    angle = where(rise > run, math.pi / 2 - angle, angle)
    return copysign(where(x.view(_FORMATS[x.element].integer) < 0, math.pi - angle, angle), y)


def _sum_and_error(larger: Value, smaller: Value) -> tuple[Value, Value]:
    total = larger + smaller
    return total, larger - total + smaller


def _product_and_error(a: Value, b: Value | float) -> tuple[Value, Value]:
    product = a * b
    return product, fma(a, b, -product)


def _long_logarithm(x: Value) -> tuple[Value, Value]:
    """A float64's logarithm, and 12 more bits of it, which a large exponent brings into view."""
    n, f, x = _split_exponent(x)
    divisor, divisor_error = _sum_and_error(x.code.constant(2.0, float64), f)
    inverse = 1.0 / divisor
    s = f * inverse
    s_error = fma(-s, divisor_error, fma(-s, divisor, f)) * inverse
    square, square_error = _product_and_error(s, s)
    cube, cube_error = _product_and_error(square, s)
    second, second_error = _product_and_error(cube, 2 / 3)
    second_error = fma(fma(square_error, s, cube_error), 2 / 3, fma(cube, 2.0**-53 / 3, second_error))
    log_m, rest = _sum_and_error(s + s, second)
    rest = fma(s_error, _polynomial(square, (2.0, 2.0, 2.0)), rest + second_error)
    high, low = _FORMATS[float64].ln2
    total, error = _sum_and_error(n * high, log_m)
    rest = fma(cube * square, _polynomial(square, [2 / k for k in range(5, 27, 2)]), fma(n, low, rest + error))
    total, error = _sum_and_error(total, rest)
    return _or_special_logarithm(x, total), error


def _power_of_positive(x: Value, y: Value) -> Value:
    if x.element == float64:
        logarithm, error = _long_logarithm(x)
        exponent, rest = _product_and_error(logarithm, y)
        return _exp_of_sum(exponent, where(absolute(exponent) < 1e3, fma(error, y, rest), 0.0))
    exponent = log2(x.convert(float64)) * y.convert(float64)
    whole = rint(_clamp(exponent, -254.0, 130.0))
    fraction = _clamp((exponent - whole).convert(float32), -0.5, 0.5)
    return _scale(_polynomial(fraction, _EXP2), whole.convert(float32) + (_FORMATS[float32].rounder + 254))


@primitive
def power(x: Value, y: Value) -> Value:
    x, y = unify(x, y)
    size = _power_of_positive(absolute(x), y)
    is_whole = trunc(y) == y
    result = where(is_whole & (trunc(y * 0.5) != y * 0.5), copysign(size, x), size)
    result = where((x < 0.0) & (x > -math.inf) & ~is_whole, math.nan, result)
    return where((y == 0.0) | (x == 1.0) | (x == -1.0) & (absolute(y) == math.inf), 1.0, result)


@primitive
def lgamma(x: Value) -> Value:
    size = absolute(x)
    is_small, is_large, logarithm = size < 1.0, size > 8.0, log(size)
    u = where(is_small, size, size - 1.0)
    above, below = (_polynomial(u, table[x.element]) for table in (_LGAMMA_ABOVE, _LGAMMA_BELOW))
    ratio = where(is_large, 1.0, above) / where(is_large, size, below)
    series = fma(ratio, _polynomial(ratio * ratio, _STIRLING[: x.element.bits // 8]), math.log(2 * math.pi) / 2 - 0.5)
    of_next = where(is_large, fma(size - 0.5, logarithm - 1.0, series), u * (u - 1.0) * ratio)  # lgamma(1 + u)

    def reflected() -> Value:
        if x.element == float32:  # the terms cancel
            return lgamma(x.convert(float64)).convert(float32)
        turn = absolute(size - rint(size))
        sine = turn * _polynomial(turn * turn, [c * math.pi ** (2 * k) for k, c in enumerate(_SIN)])
        return where(rint(size) == size, math.inf, -log(where(is_small, sine, sine * size)) - of_next)

    return except_where(x < 0.0, reflected, of_next + where(is_small, -logarithm, 0.0))


@primitive
def fmod(x: Value, y: Value) -> Value:
    """Exact, since what a rounded quotient leaves over is a float too. Each round takes off a float's digits."""
    x, y = unify(x, y)
    size, divisor, builder = absolute(x), absolute(y), x.builder
    before, again, done = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(again)
    builder.position_at_end(again)
    left = x.like(builder.phi(x.llvm.type))
    rest = where(absolute(left) < divisor, left, fma(-trunc(left / divisor), divisor, left))
    left.llvm.add_incoming(size.llvm, before)
    left.llvm.add_incoming(rest.llvm, again)
    builder.cbranch(any_lane(absolute(rest) >= divisor).llvm, again, done)
    builder.position_at_end(done)
    overflowed = (rest != rest) & (size < math.inf) & (divisor > 0.0)
    return except_where(overflowed, lambda: libm("fmod", x, y), copysign(where(rest < 0.0, rest + divisor, rest), x))
