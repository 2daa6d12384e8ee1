"""Sums, extremes and their positions, and variance."""

from collections.abc import Callable, Sequence
from typing import Any

from stridewise_ir import (
    DType,
    Expr,
    Index,
    Op,
    View,
    apply,
    flatten,
    index_value,
    is_nonnegative,
    load,
    product,
    where,
)

from .._torch import aten, operator_name
from ..builder import At, Builder, Number, number, read, wrap_dim
from ..registry import lowers

Dims = Sequence[int] | int | None


def boolean_form(op: Op, dtype: DType) -> Op:
    """The sum of bools is their maximum, and the product their minimum."""
    return {Op.ADD: Op.MAXIMUM, Op.MUL: Op.MINIMUM}.get(op, op) if dtype is DType.BOOL else op


class _Rows:
    """A tensor seen as one row of reduced elements for each position of the result."""

    def __init__(self, b: Builder, x: View, dims: Dims, empty_means_all: bool = True) -> None:
        listed = [dims] if isinstance(dims, int) else dims
        if listed is None or (not listed and empty_means_all):
            listed = range(len(x.shape))
        self.b, self.x = b, x
        self.dims = sorted({wrap_dim(d, x) for d in listed}) if x.shape else []
        self.extents = [x.shape[d] for d in self.dims]
        self.count = product(self.extents)

    def element(self, at: At, inner: At) -> Expr:
        keeps_dims = len(at) == len(self.x.shape)
        outer = iter(i for d, i in enumerate(at) if not (keeps_dims and d in self.dims))
        along = iter(inner)
        return load(self.x, [next(along if d in self.dims else outer) for d in range(len(self.x.shape))])

    def reduce(self, op: Op, at: At, dtype: DType) -> Expr:
        def body(inner: At) -> Expr:
            return self.element(at, inner).to(dtype).to(dtype.computed_as)

        return self.b.reduce(boolean_form(op, dtype), self.extents, body)

    def mean(self, at: At, dtype: DType) -> Expr:
        return self.reduce(Op.ADD, at, dtype) / number(self.count, dtype.computed_as)

    def centre(self, at: At, dtype: DType) -> Expr:
        """The mean, refined where it exceeds the deviation, by which a norm will divide its error.

        Elsewhere the distances are larger than the mean, and their sum would add more error than it takes away.
        """
        mean = self.mean(at, dtype)
        variance = self.reduce(Op.SQUARED_DEVIATIONS, at, dtype) / number(self.count, dtype)
        return where(variance < mean * mean, self.reduce(Op.CENTRE, at, dtype), mean)

    def check_not_empty(self) -> None:
        self.b.check_not_empty(self.count, "cannot take an extreme over a dimension of size 0")


def _plain(op: Op, *operators: Any) -> None:
    @lowers(*operators)
    def rule(b: Builder, x: View, dims: Dims = None, keepdim: bool = False, **_: Any) -> View:
        rows = _Rows(b, x, dims)
        if op in (Op.MINIMUM, Op.MAXIMUM):
            rows.check_not_empty()
        return b.define(lambda at: rows.reduce(op, at, b.dtype))


_plain(Op.ADD, aten.sum.default, aten.sum.dim_IntList)
_plain(Op.MUL, aten.prod.default, aten.prod.dim_int)
_plain(Op.MAXIMUM, aten.amax.default, aten.max.default)
_plain(Op.MINIMUM, aten.amin.default, aten.min.default)


def _truth(op: Op, *operators: Any) -> None:
    @lowers(*operators)
    def rule(b: Builder, x: View, dims: Dims = None, keepdim: bool = False) -> View:
        rows = _Rows(b, x, dims, empty_means_all=False)
        return b.define(lambda at: rows.reduce(op, at, DType.BOOL))


_truth(Op.MAXIMUM, aten.any.default, aten.any.dim, aten.any.dims)
_truth(Op.MINIMUM, aten.all.default, aten.all.dim, aten.all.dims)


@lowers(aten.mean.default, aten.mean.dim)
def mean(b: Builder, x: View, dims: Dims = None, keepdim: bool = False, **_: Any) -> View:
    rows = _Rows(b, x, dims)
    return b.define(lambda at: rows.mean(at, b.dtype.computed_as))


def _statistics_dtype(b: Builder) -> DType:
    """On a CPU, eager's `var` and `std` work in float64, where no square overflows. Its norms do not."""
    asked_for = operator_name(b.node.meta.get("original_aten", b.node.target))
    is_wide = b.on_cpu and b.dtype is DType.FLOAT32 and asked_for.startswith(("aten::var", "aten::std"))
    return DType.FLOAT64 if is_wide else b.dtype.computed_as


def _variance(finish: Callable[[Expr], Expr], alone: Any, with_mean: Any) -> None:
    @lowers(alone, with_mean)
    def rule(b: Builder, x: View, dims: Dims, correction: Number | None, keepdim: bool) -> Any:
        rows, dtype = _Rows(b, x, dims), _statistics_dtype(b)
        freedom = number(rows.count, dtype) - number(1 if correction is None else correction, dtype)
        freedom = apply(Op.MAXIMUM, freedom, 0)
        result = b.define(lambda at: finish(rows.reduce(Op.SQUARED_DEVIATIONS, at, dtype) / freedom))
        if b.node.target is alone:
            return result
        return result, b.define(lambda at: rows.centre(at, dtype), 1)


_variance(lambda variance: variance, aten.var.correction, aten.var_mean.correction)
_variance(lambda variance: apply(Op.SQRT, variance), aten.std.correction, aten.std_mean.correction)


def position_dtype(count: Index) -> DType:
    """Narrow positions fill a vector as float32 values do. The spare bit is for offsets from a window's padding."""
    return DType.INT32 if is_nonnegative(2**30 - count) else DType.INT64


def _first_position(b: Builder, rows: _Rows, extreme: View, result: int) -> View:
    """Where a row first holds its extreme. If that is NaN nothing equals it, and the first NaN is found."""
    dtype = position_dtype(rows.count)

    def element(at: At) -> Expr:
        def candidate(inner: At) -> Expr:
            value = rows.element(at, inner).to(rows.x.dtype.computed_as)
            matches = value.eq(read(extreme, at))
            matches = matches | value.ne(value) if value.dtype.is_float else matches
            return where(matches, index_value(flatten(inner, rows.extents)).to(dtype), number(rows.count - 1, dtype))

        return b.reduce(Op.MINIMUM, rows.extents, candidate)

    return b.define(element, result)


def _extreme(op: Op, position_only: Any, with_value: Any) -> None:
    @lowers(position_only, with_value)
    def rule(b: Builder, x: View, dim: int | None, keepdim: bool) -> Any:
        rows = _Rows(b, x, dim)
        rows.check_not_empty()
        if b.node.target is position_only:
            extreme = b.temporary(b.shape, x.dtype.computed_as, lambda at: rows.reduce(op, at, x.dtype))
            return _first_position(b, rows, extreme, 0)
        extreme = b.define(lambda at: rows.reduce(op, at, x.dtype))
        return extreme, _first_position(b, rows, extreme, 1) if b.is_used(1) else None


_extreme(Op.MAXIMUM, aten.argmax.default, aten.max.dim)
_extreme(Op.MINIMUM, aten.argmin.default, aten.min.dim)
