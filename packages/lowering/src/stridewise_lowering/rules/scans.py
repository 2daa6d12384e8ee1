"""Running sums, products and extremes."""

from typing import Any

from stridewise_ir import DType, Expr, Op, Scan, Store, View, axes_for, index_value, load, positions, where

from .._torch import aten
from ..builder import At, Builder, Element, read, wrap_dim
from ..registry import lowers
from .reductions import boolean_form, position_dtype


def _scan(b: Builder, op: Op, dim: int, body: Element, result: int = 0) -> View:
    target = b.results[result].whole
    if not target.shape or target.shape[dim] == 1 or 0 in target.shape:
        return b.define(body, result)
    axes = axes_for(target.shape)
    at, inner = positions(axes), (axes[dim],)
    value = Scan(op, inner, body(at)).to(target.dtype)
    b.emit(axes[:dim] + axes[dim + 1 :], Store(target, at, value), inner)
    return target


def _running(op: Op, operator: Any) -> None:
    @lowers(operator)
    def rule(b: Builder, x: View, dim: int, **_: Any) -> View:
        def body(at: At) -> Expr:
            # As eager does. Products may leave float32's range and return, and logcumsumexp's gradient cancels.
            is_wide = op is not Op.ADD and b.on_cpu and b.dtype is DType.FLOAT32
            return load(x, at).to(b.dtype).to(DType.FLOAT64 if is_wide else b.dtype.computed_as)

        return _scan(b, boolean_form(op, b.dtype), wrap_dim(dim, x), body)


_running(Op.ADD, aten.cumsum.default)
_running(Op.MUL, aten.cumprod.default)
_running(Op.LOGADDEXP, aten.logcumsumexp.default)


def _running_extreme(op: Op, operator: Any) -> None:
    @lowers(operator)
    def rule(b: Builder, x: View, dim: int) -> tuple[View, View | None]:
        dim = wrap_dim(dim, x)
        extremes = _scan(b, op, dim, lambda at: read(x, at))

        def candidate(at: At) -> Expr:
            """Of equal extremes, and of NaNs, the latest counts."""
            value = read(x, at)
            position = index_value(at[dim] if at else 0).to(position_dtype(x.shape[dim] if at else 1))
            return where(value.eq(read(extremes, at)) | value.ne(value), position, 0)

        return extremes, _scan(b, Op.MAXIMUM, dim, candidate, 1) if b.is_used(1) else None


_running_extreme(Op.MAXIMUM, aten.cummax.default)
_running_extreme(Op.MINIMUM, aten.cummin.default)
