"""Comparisons, tests on floats, logic, bits and run-time checks of tensors."""

import math
import operator
from collections.abc import Callable
from typing import Any

from stridewise_ir import FALSE, Expr, HostOp, View, const, where

from .._torch import aten
from ..builder import Builder
from ..elementwise import Promotion, elementwise
from ..registry import Unsupported, lowers
from .floats import float_bits


def _predicate(formula: Callable[..., Expr], *operators: Any) -> None:
    elementwise(*operators, promotion=Promotion.COMMON, round_numbers=True)(formula)


_predicate(Expr.eq, aten.eq.Tensor, aten.eq.Scalar)
_predicate(Expr.ne, aten.ne.Tensor, aten.ne.Scalar)
_predicate(operator.lt, aten.lt.Tensor, aten.lt.Scalar)
_predicate(operator.le, aten.le.Tensor, aten.le.Scalar)
_predicate(operator.gt, aten.gt.Tensor, aten.gt.Scalar)
_predicate(operator.ge, aten.ge.Tensor, aten.ge.Scalar)
_predicate(lambda x: x.ne(x), aten.isnan.default)
_predicate(lambda x: abs(x).eq(math.inf) if x.dtype.is_float else FALSE, aten.isinf.default)
_predicate(lambda x: x.eq(math.inf) if x.dtype.is_float else FALSE, aten.isposinf.default)
_predicate(lambda x: x.eq(-math.inf) if x.dtype.is_float else FALSE, aten.isneginf.default)
_predicate(lambda x: (float_bits(x) if x.dtype.is_float else x) < 0, aten.signbit.default)

# The result of the logical operators is a bool, so their operands arrive as truth values.
elementwise(aten.logical_not.default, aten.bitwise_not.default)(operator.invert)
elementwise(aten.logical_and.default, aten.bitwise_and)(operator.and_)
elementwise(aten.logical_or.default, aten.bitwise_or)(operator.or_)
elementwise(aten.logical_xor.default, aten.bitwise_xor)(operator.xor)


@elementwise(aten.bitwise_left_shift, aten.__lshift__)
def shift_left(x: Expr, count: Expr) -> Expr:
    return where(_is_within_word(count), x << count, 0)


@elementwise(aten.bitwise_right_shift, aten.__rshift__)
def shift_right(x: Expr, count: Expr) -> Expr:
    if x.dtype.is_signed:
        return x >> where(_is_within_word(count), count, x.dtype.bits - 1)
    return where(_is_within_word(count), x >> count, const(0, x.dtype))


def _is_within_word(count: Expr) -> Expr:
    return (count >= 0) & (count < count.dtype.bits)


@lowers(aten._assert_async)
def assert_async(b: Builder, condition: View, message: str = "Expected a nonzero value") -> None:
    """The CPU raises with the message. Elsewhere the host must not wait for the answer, so ATen checks it."""
    if not b.on_cpu:
        raise Unsupported("it is an assertion on the device")
    b.draft.check(HostOp.ITEM(condition), message)
