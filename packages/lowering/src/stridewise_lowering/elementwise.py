"""Declares an elementwise operator by its scalar formula."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, TypeVar

from stridewise_ir import DType, Expr, View

from ._torch import operand_flags
from .builder import At, Builder, Number, number
from .registry import lowers
from .tensors import number_dtype, promote
from .views import load_broadcast

_F = TypeVar("_F", bound=Callable[..., Expr])


class Promotion(Enum):
    """The dtype that a formula's operands are converted to. 16-bit floats are then widened to float32."""

    RESULT = auto()
    """That of the result: right for arithmetic, and for functions that turn integers into floats."""
    COMMON = auto()
    """`torch.result_type` of the operands, as for comparisons."""


def elementwise(
    *operators: Any,
    promotion: Promotion = Promotion.RESULT,
    round_numbers: bool = False,
    with_builder: bool = False,
    numbers_must_fit: bool = False,
) -> Callable[[_F], _F]:
    """Register `formula(*arguments) -> Expr`, whose value is rounded to the result's dtype.

    Arguments of schema type Tensor or Scalar arrive as expressions of one dtype (or None), and the others as
    for `lowers`. Python numbers keep float32 precision beside 16-bit tensors, unless `round_numbers`.
    `with_builder` passes the builder first, for formulas that depend on the device or on the result's dtype.
    `numbers_must_fit` is for operators that eager refuses if a number overflows the result's dtype.
    """

    def register(formula: _F) -> _F:
        @lowers(*operators)
        def rule(b: Builder, *args: Any, **kwargs: Any) -> View:
            given = [*args, *kwargs.values()]
            flags = [flag and x is not None for flag, x in zip(operand_flags(b.node.target), given)]
            dtype = b.dtype
            if numbers_must_fit:
                check_factors(b, *given)
            if promotion is Promotion.COMMON:
                dtype = common_dtype([x for x, flag in zip(given, flags) if flag])

            def element(at: At) -> Expr:
                values = [operand(x, at, dtype, round_numbers) if flag else x for x, flag in zip(given, flags)]
                first = [b] if with_builder else []
                return formula(*first, *values[: len(args)], **dict(zip(kwargs, values[len(args) :])))

            return b.define(element)

        return formula

    return register


def check_factors(b: Builder, *values: Any) -> None:
    """`check_fits` for numbers that a GPU takes in float32 beside 16-bit floats."""
    for value in values if b.on_cpu or not b.dtype.is_half else ():
        b.check_fits(value)


def operand(x: View | Number, at: At, dtype: DType, round_numbers: bool = True) -> Expr:
    """A tensor's element or a number, converted to `dtype` and then widened for arithmetic."""
    if isinstance(x, View):
        return load_broadcast(x, at).to(dtype).to(dtype.computed_as)
    return number(x, dtype if round_numbers else dtype.computed_as).to(dtype.computed_as)


def common_dtype(operands: list[View | Number]) -> DType:
    """`torch.result_type`: a 0-d tensor, and then a number, counts only if it is of a higher kind."""
    tiers = (
        [x.dtype for x in operands if isinstance(x, View) and x.shape],
        [x.dtype for x in operands if isinstance(x, View) and not x.shape],
        [number_dtype(x) for x in operands if not isinstance(x, View)],
    )
    found = DType.BOOL
    for tier in filter(None, tiers):
        promoted = promote(tier)
        if (promoted.is_float, promoted.is_integer) > (found.is_float, found.is_integer):
            found = promoted
    return found
