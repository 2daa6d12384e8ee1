"""Quotients and remainders."""

from collections.abc import Callable

from stridewise_ir import (
    Const,
    DType,
    Expr,
    Fault,
    IndexValue,
    Op,
    View,
    apply,
    index_value,
    require,
    where,
)

from .._torch import aten
from ..builder import At, Builder, Number
from ..elementwise import elementwise, operand
from ..registry import lowers
from .arithmetic import copysign, is_scalar, wide_operand


@lowers(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode, aten.true_divide)
def divide(b: Builder, x: View | Number, y: View | Number, rounding_mode: str | None = None) -> View:
    # Eager keeps a quotient of 16-bit floats wide if it has one divisor for all.
    one_divisor = is_scalar(y) or (b.on_cpu and _is_uniform(y))

    def element(at: At) -> Expr:
        left, right = operand(x, at, b.dtype), wide_operand(b, y, at)
        if not b.dtype.is_float:
            right = _nonzero(b, right)
            return floor_quotient(left, right) if rounding_mode == "floor" else apply(Op.TRUNC_DIV, left, right)

        def over_right(value: Expr) -> Expr:
            return value * (1 / right) if is_scalar(y) and not b.on_cpu else value / right

        if rounding_mode == "floor":
            # A CPU rounds every step or none, and a GPU rounds only the whole part.
            steps = b.dtype if b.on_cpu and not one_divisor else left.dtype
            floored = _floored(left, right, over_right, steps, steps if b.on_cpu else b.dtype)
            return where(right.eq(0), left / right, floored)
        quotient = over_right(left)
        if rounding_mode is None:
            return quotient
        return apply(Op.TRUNC, quotient if one_divisor else _rounded(quotient, b.dtype))

    return b.define(element)


@lowers(aten.floor_divide.default, aten.floor_divide.Scalar)
def floor_divide(b: Builder, x: View | Number, y: View | Number) -> View:
    return divide(b, x, y, "floor")


def _is_uniform(x: View | Number) -> bool:
    return not isinstance(x, View) or all(n == 1 or stride == 0 for n, stride in zip(x.shape, x.strides))


def _rounded(x: Expr, dtype: DType) -> Expr:
    return x.to(dtype).to(x.dtype)


def _floored(x: Expr, y: Expr, over_y: Callable[[Expr], Expr], step_dtype: DType, whole_dtype: DType) -> Expr:
    """Python's `x // y`. Flooring `x / y` would be wrong where the quotient rounds up to a whole number."""
    rest = apply(Op.FMOD, x, y)
    near = _rounded(over_y(_rounded(x - rest, step_dtype)), step_dtype)
    near = where(_signs_differ(rest, y), _rounded(near - 1, step_dtype), near)
    whole = _rounded(apply(Op.FLOOR, near), whole_dtype)
    whole = where(near - whole > 0.5, whole + 1, whole)
    return where(near.ne(0), whole, copysign(near, x / y))


def floor_quotient(x: Expr, y: Expr) -> Expr:
    """Of integers."""
    if isinstance(y, Const) and y.value > 0:
        if isinstance(x, IndexValue):
            return index_value(x.index // int(y.value))
        if int(y.value).bit_count() == 1:
            return x >> (int(y.value).bit_length() - 1)
    quotient = apply(Op.TRUNC_DIV, x, y)
    if not x.dtype.is_signed:
        return quotient
    return quotient - _signs_differ(x - quotient * y, y).to(x.dtype)


@elementwise(aten.fmod.Tensor, aten.fmod.Scalar, round_numbers=True, with_builder=True)
def fmod(b: Builder, x: Expr, y: Expr) -> Expr:
    return apply(Op.FMOD, x, _nonzero(b, y))


@elementwise(
    aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor, round_numbers=True, with_builder=True
)
def remainder(b: Builder, x: Expr, y: Expr) -> Expr:
    if x.dtype.is_integer and isinstance(y, Const) and y.value > 0:
        if isinstance(x, IndexValue):
            return index_value(x.index % int(y.value))
        if int(y.value).bit_count() == 1:
            return x & (y - 1)
    rest = fmod(b, x, y)
    return where(_signs_differ(rest, y), rest + y, rest) if x.dtype.is_signed else rest


def _signs_differ(rest: Expr, divisor: Expr) -> Expr:
    return rest.ne(0) & (rest < 0).ne(divisor < 0)


def _nonzero(b: Builder, divisor: Expr) -> Expr:
    """Only the CPU refuses an integer divisor of zero."""
    if divisor.dtype.is_float or not b.on_cpu:
        return divisor
    return require(divisor, divisor.ne(0), Fault.ZERO_DIVISION)
