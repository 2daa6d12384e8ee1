"""Sums, products, powers, rounding and selection, computed as ATen computes them on each device."""

import math
from typing import Any

import torch

from stridewise_ir import Const, DType, Expr, Op, View, apply, const, where

from .._torch import aten, prims
from ..builder import At, Builder, Number, number
from ..elementwise import check_factors, elementwise, operand
from ..registry import Unsupported, lowers
from ..tensors import TORCH_DTYPES
from ..views import load_broadcast
from .floats import at_least, at_most, float_bits, fma


def is_scalar(x: View | Number) -> bool:
    """Whether ATen takes this operand as a number, and so does not round it to a 16-bit result's dtype."""
    return not isinstance(x, View) or (not x.shape and x.buffer.device == "cpu")


def wide_operand(b: Builder, x: View | Number, at: At) -> Expr:
    return operand(x, at, b.dtype.computed_as if is_scalar(x) else b.dtype)


def _sum(b: Builder, x: View | Number, y: View | Number, alpha: Number, subtract: bool) -> View:
    check_factors(b, -alpha if subtract else alpha)

    def element(at: At) -> Expr:
        left, right, scale = (operand(z, at, b.dtype) if b.on_cpu else wide_operand(b, z, at) for z in (x, y, alpha))
        if b.dtype is DType.BOOL:
            return left | (right & scale)
        if isinstance(scale, Const) and scale.value == 1:
            return left - right if subtract else left + right
        scale = -scale if subtract else scale
        return fma(scale, right, left) if b.dtype.is_float else left + scale * right

    return b.define(element)


@lowers(aten.add.Tensor, aten.add.Scalar)
def add(b: Builder, x: View | Number, y: View | Number, alpha: Number) -> View:
    return _sum(b, x, y, alpha, subtract=False)


@lowers(aten.sub.Tensor, aten.sub.Scalar)
def sub(b: Builder, x: View | Number, y: View | Number, alpha: Number) -> View:
    return _sum(b, x, y, alpha, subtract=True)


@lowers(aten.rsub.Tensor, aten.rsub.Scalar)
def rsub(b: Builder, x: View, y: View | Number, alpha: Number) -> View:
    return _sum(b, y, x, alpha, subtract=True)


@lowers(aten.mul.Tensor, aten.mul.Scalar)
def mul(b: Builder, x: View | Number, y: View | Number) -> View:
    def element(at: At) -> Expr:
        left = operand(x, at, b.dtype) if b.on_cpu else wide_operand(b, x, at)
        right = wide_operand(b, y, at)
        return left & right if b.dtype is DType.BOOL else left * right

    return b.define(element)


@elementwise(aten.neg.default, prims.neg.default)
def neg(x: Expr) -> Expr:
    return -x


@elementwise(aten.abs.default, prims.abs.default)
def absolute(x: Expr) -> Expr:
    return abs(x) if x.dtype.is_signed else x


@elementwise(aten.reciprocal.default)
def reciprocal(x: Expr) -> Expr:
    return 1 / x


@elementwise(aten.sign.default, aten.sgn.default)
def sign(x: Expr) -> Expr:
    return x if x.dtype is DType.BOOL else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@elementwise(aten.copysign.Tensor, aten.copysign.Scalar)
def copysign(x: Expr, y: Expr) -> Expr:
    return where(float_bits(y) < 0, -abs(x), abs(x))


@elementwise(aten.lerp.Scalar, aten.lerp.Tensor)
def lerp(start: Expr, end: Expr, weight: Expr) -> Expr:
    is_near_start = abs(weight) < 0.5
    return fma(where(is_near_start, weight, weight - 1), end - start, where(is_near_start, start, end))


@elementwise(aten.addcmul.default, with_builder=True, numbers_must_fit=True)
def addcmul(b: Builder, x: Expr, y: Expr, z: Expr, value: Expr) -> Expr:
    if not x.dtype.is_float:
        return x + value * y * z
    if isinstance(value, Const) and value.value == 1:
        return fma(y, z, x)
    return fma(value * y, z, x) if b.on_cpu else fma(value, y * z, x)


@elementwise(aten.addcdiv.default, with_builder=True, numbers_must_fit=True)
def addcdiv(b: Builder, x: Expr, y: Expr, z: Expr, value: Expr) -> Expr:
    return x + value * y / z if b.on_cpu else fma(value, y / z, x)


@lowers("prims::fma")
def multiply_add(b: Builder, x: View, scale: View | Number, y: View) -> View:
    """What Dynamo makes of `addcmul_`, `addcdiv_` and `add_` with a factor."""

    def element(at: At) -> Expr:
        left, factor, term = operand(x, at, b.dtype), wide_operand(b, scale, at), operand(y, at, b.dtype)
        return fma(left, factor, term) if b.dtype.is_float else left * factor + term

    if b.dtype is DType.BOOL:
        raise Unsupported("it multiplies and adds bools")
    return b.define(element)


# Powers


@lowers(aten.pow.Tensor_Scalar)
def pow_by_number(b: Builder, x: View, exponent: Number) -> View:
    check_factors(b, exponent)

    def element(at: At) -> Expr:
        base = operand(x, at, b.dtype)
        known = exponent if isinstance(exponent, int | float) else math.nan
        if known in (0, 1):
            return base if known else const(1, base.dtype)
        if not b.dtype.is_float:
            if not isinstance(exponent, int) or exponent < 0:
                raise Unsupported("its integer exponent may be negative")
            return _integer_power(base, exponent)
        # ATen computes these few by multiplying or by roots, in the tensor's own dtype.
        if known in (2, 3, -2) and not (b.on_cpu and b.dtype is DType.FLOAT16):
            square = (base * base).to(b.dtype).to(base.dtype)
            return square if known == 2 else square * base if known == 3 else 1 / square
        if known in (2, 3):
            return _integer_power(base, int(known))
        if known in (0.5, -0.5) and b.on_cpu and b.dtype is DType.FLOAT16:  # C's pow, which has roots of these two
            base = where(base.eq(0) | base.eq(-math.inf), abs(base), base)
        if known in (0.5, -0.5, -1):
            return 1 / base if known == -1 else apply(Op.SQRT if known > 0 else Op.RSQRT, base)
        return apply(Op.POW, base, operand(exponent, at, b.dtype))

    return b.define(element)


def _integer_power(base: Expr, exponent: int) -> Expr:
    result = base
    for digit in bin(exponent)[3:]:
        result = result * result * base if digit == "1" else result * result
    return result


@elementwise(aten.pow.Tensor_Tensor, aten.pow.Scalar, round_numbers=True)
def power(base: Expr, exponent: Expr) -> Expr:
    if base.dtype.is_integer and base is const(2, base.dtype):
        return where((exponent >= 0) & (exponent < base.dtype.bits), const(1, base.dtype) << exponent, 0)
    if not base.dtype.is_float:
        raise Unsupported("a power of integers takes a loop")
    return apply(Op.POW, base, exponent)


# Rounding


def _rounding(op: Op, *operators: Any) -> None:
    elementwise(*operators)(lambda x: apply(op, x) if x.dtype.is_float else x)


_rounding(Op.FLOOR, aten.floor.default)
_rounding(Op.CEIL, aten.ceil.default)
_rounding(Op.TRUNC, aten.trunc.default)
_rounding(Op.ROUND, aten.round.default)


@elementwise(aten.round.decimals)
def round_to_decimals(x: Expr, decimals: int) -> Expr:
    if not x.dtype.is_float or abs(decimals) > 300:
        raise Unsupported("only floats are rounded to decimals")
    scale = 10.0 ** abs(decimals)
    return apply(Op.ROUND, x / scale) * scale if decimals < 0 else apply(Op.ROUND, x * scale) / scale


@elementwise(aten.frac.default)
def frac(x: Expr) -> Expr:
    return x - apply(Op.TRUNC, x)


# Selection


@elementwise(aten.maximum.default, aten.clamp_min.default, aten.clamp_min.Tensor, numbers_must_fit=True)
def maximum(x: Expr, y: Expr) -> Expr:
    return _bounded(x, y, Op.MAXIMUM)


@elementwise(aten.minimum.default, aten.clamp_max.default, aten.clamp_max.Tensor, numbers_must_fit=True)
def minimum(x: Expr, y: Expr) -> Expr:
    return _bounded(x, y, Op.MINIMUM)


@elementwise(aten.clamp.default, aten.clamp.Tensor, numbers_must_fit=True)
def clamp(x: Expr, low: Expr | None, high: Expr | None) -> Expr:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _bounded(x: Expr, bound: Expr, op: Op) -> Expr:
    if isinstance(bound, Const) and x.dtype.is_float and not math.isnan(bound.value):
        return at_least(x, bound) if op is Op.MAXIMUM else at_most(x, bound)  # keeps the sign of a zero
    return apply(op, x, bound)


@elementwise(aten.fmax.default)
def fmax(x: Expr, y: Expr) -> Expr:
    return where((x > y) | y.ne(y), x, y)


@elementwise(aten.fmin.default)
def fmin(x: Expr, y: Expr) -> Expr:
    return where((x < y) | y.ne(y), x, y)


@elementwise(aten.heaviside.default)
def heaviside(x: Expr, at_zero: Expr) -> Expr:
    return where(x.eq(0), at_zero, (x > 0).to(x.dtype))


@elementwise(aten.nan_to_num.default, with_builder=True)
def nan_to_num(b: Builder, x: Expr, nan: float | None, high: float | None, low: float | None) -> Expr:
    if not x.dtype.is_float:
        return x
    most = torch.finfo(TORCH_DTYPES[b.dtype]).max
    finite = where(x.eq(-math.inf), -most if low is None else low, x)
    finite = where(x.eq(math.inf), most if high is None else high, finite)
    return where(x.ne(x), 0 if nan is None else nan, finite)


@lowers(aten.where.self)
def select(b: Builder, condition: View, then: View | Number, otherwise: View | Number) -> View:
    def side(x: View | Number, at: At) -> Expr:
        return load_broadcast(x, at).to(b.dtype) if isinstance(x, View) else number(x, b.dtype)

    return b.define(lambda at: where(operand(condition, at, DType.BOOL), side(then, at), side(otherwise, at)))


@lowers(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(b: Builder, x: View, mask: View, value: View | Number) -> View:
    b.check_fits(value)
    return select(b, mask, value, x)
