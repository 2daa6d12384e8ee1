"""Sorting and selection: integer keys that are ordered as the elements are, a `Sort` of those, and gathers.

Unless it is told to be stable, ATen orders ties as its C++ library happens to, and zeros of either sign are ties.
Where that could show, it keeps the operator, unless the program must do without it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from stridewise_ir import DType, Expr, HostOp, Index, Sort, View, const, is_nonnegative, load, where

from .._torch import aten
from ..builder import At, Builder, extent, read, wrap_dim
from ..calls import lower_call
from ..registry import Unsupported, lowers

Results: TypeAlias = list[View | None]
Ranked: TypeAlias = Callable[[At, Index], Expr]
"""Takes a row and a rank, and gives where in the row the element of that rank is."""

_TIES = "only ATen orders ties as eager does"


def _key_dtype(dtype: DType) -> DType:
    return DType.INT64 if dtype.bits == 64 or dtype is DType.UINT32 else DType.INT32


def _key(value: Expr, nan_is_least: bool = False) -> Expr:
    dtype = _key_dtype(value.dtype)
    if not value.dtype.is_float:
        return value.to(dtype)
    size = abs(value).bitcast(dtype)
    signed = where(value < 0, -size, where(value > 0, size, 0))
    return where(value.ne(value), dtype.lowest if nan_is_least else dtype.highest, signed)


@dataclass(frozen=True)
class _Rows:
    """A tensor along one dimension. A row is a position in the others."""

    b: Builder
    x: View
    dim: int

    @property
    def length(self) -> Index:
        return extent(self.x, self.dim)

    def row_of(self, at: At) -> At:
        return at[: self.dim] + at[self.dim + 1 :] if len(at) == len(self.x.shape) else at

    def at(self, row: At, position: Index | Expr) -> At:
        index = position.as_index(self.length) if isinstance(position, Expr) else position
        return (*row[: self.dim], index, *row[self.dim :])[: len(self.x.shape)]

    def check_has(self, least: int, count: Index) -> None:
        if not (is_nonnegative(count - least) and is_nonnegative(self.length - count)):
            fits = HostOp.AND(HostOp.LE(least, count), HostOp.LE(count, self.length))
            self.b.draft.check(fits, "selected index k out of range")

    def ranked(self, count: Index, key: Callable[[Expr], Expr]) -> Ranked:
        """For the ranks below `count`."""
        b, x, rows = self.b, self.x, self.row_of(self.x.shape)
        if self.length == 1 or 0 in (*x.shape, count):
            return lambda row, rank: const(0, DType.INT64)
        keys = b.temporary((*rows, self.length), _key_dtype(x.dtype), lambda at: key(read(x, self.at(at[:-1], at[-1]))))
        order = b.allocate((*rows, count), DType.INT64)
        b.draft.steps.append(Sort(keys.buffer, order.buffer, origins=b.draft.origins))
        return lambda row, rank: load(order, (*row, rank))

    def gather(self, results: Results, position: Callable[[At, At], Expr]) -> Results:
        """Fill values and indices. `position(row, at)` is where in the row their element `at` comes from."""
        values, indices = results
        if values is not None:
            self.b.fill(values, lambda at: load(self.x, self.at(self.row_of(at), position(self.row_of(at), at))))
        if indices is not None:
            self.b.fill(indices, lambda at: position(self.row_of(at), at))
        return results

    def first(self, count: Index, descending: bool, results: Results) -> Results:
        ranked = self.ranked(count, (lambda value: ~_key(value)) if descending else _key)
        return self.gather(results, lambda row, at: ranked(row, at[self.dim] if at else 0))


def _instead_of_call(b: Builder, args: tuple[Any, ...], fill: Callable[[Results], Results], **kwargs: Any) -> Results:
    """ATen's call, which gives way to the steps that `fill` adds if the target sorts."""
    results: Results = lower_call(b.draft, b.node, args, kwargs, "the target does not generate this sort")
    start = len(b.draft.steps)
    fill(results)
    b.decompose_last_call(start)
    return results


def _require_standalone(b: Builder) -> None:
    if not b.draft.standalone:
        raise Unsupported(_TIES)


@lowers(aten.sort.default, aten.sort.stable)
def sort(b: Builder, x: View, *args: Any, **kwargs: Any) -> Results:
    dim, descending = args or (kwargs["dim"], kwargs["descending"])
    if not kwargs.get("stable") and (x.dtype.is_float or b.is_used(1)):
        _require_standalone(b)
    rows = _Rows(b, x, wrap_dim(dim, x))
    return _instead_of_call(b, (x, *args), lambda results: rows.first(rows.length, descending, results), **kwargs)


@lowers(aten.topk.default)
def topk(b: Builder, x: View, k: Index, dim: int, largest: bool, in_order: bool) -> Results:
    _require_standalone(b)
    rows = _Rows(b, x, wrap_dim(dim, x))
    rows.check_has(0, k)
    return _instead_of_call(b, (x, k, dim, largest, in_order), lambda results: rows.first(k, largest, results))


@lowers(aten.kthvalue.default)
def kthvalue(b: Builder, x: View, k: Index, dim: int, keepdim: bool) -> Results:
    _require_standalone(b)
    rows = _Rows(b, x, wrap_dim(dim, x))
    rows.check_has(1, k)

    def fill(results: Results) -> Results:
        ranked = rows.ranked(k, _key)
        return rows.gather(results, lambda row, _: ranked(row, k - 1))

    return _instead_of_call(b, (x, k, dim, keepdim), fill)


@lowers(aten.median.dim)
def median(b: Builder, x: View, dim: int, keepdim: bool) -> Results:
    """The lower of two middle elements, or the first NaN."""
    _require_standalone(b)
    rows = _Rows(b, x, wrap_dim(dim, x))
    b.check_not_empty(rows.length, "median(): Expected reduction dim to have non-zero size")
    middle = (rows.length - 1) // 2

    def fill(results: Results) -> Results:
        ranked = rows.ranked(middle + 1, lambda value: _key(value, nan_is_least=True))

        def position(row: At, _: At) -> Expr:
            least = read(x, rows.at(row, ranked(row, 0)))
            return where(least.ne(least), ranked(row, 0), ranked(row, middle))

        return rows.gather(results, position)

    return _instead_of_call(b, (x, dim, keepdim), fill)
