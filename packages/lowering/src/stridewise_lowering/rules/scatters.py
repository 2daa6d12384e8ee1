"""Writes at positions that tensors give: a copy of the base, and then stores into it that may collide."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from stridewise_ir import (
    TRUE,
    DType,
    Expr,
    Index,
    Op,
    View,
    apply,
    const,
    hint,
    load,
    product,
    stride_order,
    unflatten,
    where,
)

from .._torch import aten
from ..builder import At, Builder, Number, extent, number, put, read, wrap_dim
from ..registry import Unsupported, lowers
from .division import floor_quotient
from .gathers import EMPTY_DIMENSION, Checks, Subscript, to_rank
from .reductions import boolean_form
from .view_scatters import SMALL_PART, copy_of

_COMBINERS = {
    "add": Op.ADD,
    "sum": Op.ADD,
    "mean": Op.ADD,
    "multiply": Op.MUL,
    "prod": Op.MUL,
    "amax": Op.MAXIMUM,
    "amin": Op.MINIMUM,
}


@dataclass(frozen=True)
class _Writes:
    """One write for each position of both shapes. Only those that differ in `colliding` alone can collide."""

    apart: Sequence[Index]
    colliding: Sequence[Index]
    locate: Callable[[Checks, At, At], At]
    value: Callable[[At, At], Expr]
    wanted: Callable[[At, At], Expr] = lambda i, j: TRUE

    def into(self, b: Builder, target: View, combine: Op | None, instead: float | View | None = None) -> None:
        """`instead` of their values they may write a number, or what another tensor has at the same places."""

        def update(i: At, j: At) -> tuple[At, Expr, Expr | None]:
            checks, wanted = Checks(), self.wanted(i, j)
            at = self.locate(checks, i, j)
            mask = checks.passed(checks.valid) if wanted is TRUE else wanted & checks.valid
            if isinstance(instead, View):
                value = load(instead, at, mask)
            else:
                value = self.value(i, j).to(b.dtype) if instead is None else const(instead, target.dtype)
            return at, value, None if mask is TRUE else mask

        b.scatter(target, self.apart, self.colliding, update, combine)


def _scatter(b: Builder, base: View, writes: _Writes, reduce: str | None, include_self: bool = True) -> View:
    op = None if reduce is None else boolean_form(_COMBINERS[reduce], b.dtype)
    b.check_may_collide(writes.colliding)
    if op is None:
        result = copy_of(b, base)
        writes.into(b, result, None)
        return result
    dtype = b.dtype.computed_as
    if not b.on_cpu and dtype.bits < 32:
        dtype = DType.INT32  # there are no narrower atomic operations
    # Where few elements are written, only those are widened and rounded again.
    is_sparse = hint(product([*writes.apart, *writes.colliding])) * SMALL_PART <= hint(product(b.shape))
    if dtype is b.dtype and reduce != "mean":
        totals = copy_of(b, base)
    else:
        totals = b.allocate(b.shape, dtype, stride_order(b.results[0].strides))
        if is_sparse and reduce != "mean":
            writes.into(b, b.leave_unwritten(totals), None, base)
        else:
            b.fill(totals, partial(load, base))
    if not include_self:
        writes.into(b, totals, None, op.identity(b.dtype))
    writes.into(b, totals, op)
    if reduce == "mean":
        return _divide_by_counts(b, totals, writes, include_self)
    if totals.buffer is b.results[0]:
        return totals
    if not is_sparse:
        return b.define(partial(load, totals))
    result = copy_of(b, base)
    writes.into(b, result, None, totals)
    return result


def _divide_by_counts(b: Builder, totals: View, writes: _Writes, include_self: bool) -> View:
    if b.dtype is DType.BOOL:
        raise Unsupported("it takes a mean of bools")
    counts = b.temporary(b.shape, DType.INT32, lambda _: const(include_self, DType.INT32))
    writes.into(b, counts, Op.ADD, 1)

    def mean(at: At) -> Expr:
        total, count = load(totals, at), apply(Op.MAXIMUM, load(counts, at), 1).to(totals.dtype)
        return total / count if total.dtype.is_float else floor_quotient(total, count)

    return b.define(mean)


# Subscripts


def _by_subscript(b: Builder, x: View, indices: Sequence[View | None], values: View) -> _Writes:
    subscript = Subscript(x, indices)
    subscript.check_not_empty(b)
    extra = max(len(values.shape) - len(subscript.sliced_shape) - len(subscript.picked_shape), 0)
    return _Writes(
        subscript.sliced_shape,
        subscript.picked_shape,
        subscript.locate,
        lambda i, j: read(values, (0,) * extra + subscript.join(i, j)),
    )


@lowers(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(b: Builder, x: View, indices: Sequence[View | None], values: View, accumulate: bool) -> View:
    given = [(d, index) for d, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype is DType.BOOL:
        return _put_where(b, x, *given[0], values, accumulate)
    return _scatter(b, x, _by_subscript(b, x, indices, values), "add" if accumulate else None)


def _put_where(b: Builder, x: View, first: int, mask: View, values: View, accumulate: bool) -> View:
    """`x[mask] = values`, where every selected position gets the same values."""
    end = first + len(mask.shape)
    trailing = len(x.shape) - end
    if any(n != 1 for n in values.shape[: max(len(values.shape) - trailing, 0)]):
        raise Unsupported("how much a mask selects depends on data")

    def element(at: At) -> Expr:
        old, new = read(x, at), read(values, (0,) * len(values.shape) + at[end:]).to(x.dtype.computed_as)
        if accumulate:
            new = apply(boolean_form(Op.ADD, x.dtype), old, new)
        return where(load(mask, at[first:end]), new, old)

    return b.define(element)


@lowers(aten._unsafe_masked_index_put_accumulate.default)
def masked_accumulate(b: Builder, x: View, mask: View, indices: Sequence[View | None], values: View) -> View:
    join = Subscript(x, indices).join
    writes = replace(_by_subscript(b, x, indices, values), wanted=lambda i, j: read(mask, join(i, j)))
    return _scatter(b, x, writes, "add")


@lowers(aten.put.default)
def put_flat(b: Builder, x: View, index: View, source: View, accumulate: bool) -> View:
    count = product(index.shape)
    b.check_not_empty(product(x.shape), EMPTY_DIMENSION, unless_empty=count)

    def locate(checks: Checks, _: At, j: At) -> At:
        flat = load(index, unflatten(j[0], index.shape))
        return unflatten(checks.position(flat, product(x.shape), wraps=True), x.shape)

    writes = _Writes((), [count], locate, lambda _, j: load(source, unflatten(j[0], source.shape)))
    return _scatter(b, x, writes, "add" if accumulate else None)


# Along one dimension


def _along(
    b: Builder,
    x: View,
    dim: int,
    shape: At,
    index: Callable[[At], Expr],
    source: View | Number,
    wraps: bool = False,
) -> _Writes:
    """Each position in `shape` is written to the same one in `x`, but for `index(at)` along `dim`."""
    shape = shape or (1,)
    b.check_fits(source)
    b.check_not_empty(extent(x, dim), EMPTY_DIMENSION, unless_empty=product(shape))

    def join(i: At, j: At) -> At:
        return *i[:dim], *j, *i[dim:]

    def locate(checks: Checks, i: At, j: At) -> At:
        position = checks.position(index(join(i, j)), extent(x, dim), wraps)
        return put(to_rank(join(i, j), x), dim, position)

    def value(i: At, j: At) -> Expr:
        return read(source, join(i, j)) if isinstance(source, View) else number(source, b.dtype)

    return _Writes(shape[:dim] + shape[dim + 1 :], [shape[dim]], locate, value)


@lowers(aten.scatter, aten.scatter_reduce.two)
def scatter(
    b: Builder,
    x: View,
    dim: int,
    index: View,
    source: View | Number,
    reduce: str | None = None,
    include_self: bool = True,
) -> View:
    if 0 in index.shape:
        return copy_of(b, x)
    writes = _along(b, x, wrap_dim(dim, x), index.shape, partial(read, index), source)
    return _scatter(b, x, writes, reduce, include_self)


@lowers(aten.scatter_add.default)
def scatter_add(b: Builder, x: View, dim: int, index: View, source: View) -> View:
    return scatter(b, x, dim, index, source, "add")


def _by_slices(b: Builder, x: View, dim: int, index: View, source: View | Number, wraps: bool = False) -> _Writes:
    dim = wrap_dim(dim, x)
    shape = put(x.shape or (1,), dim, extent(index, 0))
    return _along(b, x, dim, shape, lambda at: read(index, [at[dim]]), source, wraps)


@lowers(aten.index_add.default)
def index_add(b: Builder, x: View, dim: int, index: View, source: View, alpha: Number) -> View:
    if alpha != 1:
        scale, unscaled = number(alpha, b.dtype).to(b.dtype.computed_as), source
        multiply = boolean_form(Op.MUL, b.dtype)
        source = b.temporary(source.shape, b.dtype, lambda at: apply(multiply, read(unscaled, at), scale))
    return _scatter(b, x, _by_slices(b, x, dim, index, source), "add")


@lowers(aten.index_copy.default)
def index_copy(b: Builder, x: View, dim: int, index: View, source: View) -> View:
    return _scatter(b, x, _by_slices(b, x, dim, index, source), None)


@lowers(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(b: Builder, x: View, dim: int, index: View, value: View | Number) -> View:
    return _scatter(b, x, _by_slices(b, x, dim, index, value, wraps=True), None)


@lowers(aten.index_reduce.default)
def index_reduce(b: Builder, x: View, dim: int, index: View, source: View, reduce: str, include_self: bool) -> View:
    return _scatter(b, x, _by_slices(b, x, dim, index, source), reduce, include_self)
