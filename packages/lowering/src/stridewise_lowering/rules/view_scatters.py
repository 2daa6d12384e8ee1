"""A copy of a tensor in which one view is replaced: what becomes of writing to a view."""

from collections.abc import Callable, Sequence
from functools import partial

from stridewise_ir import (
    Expr,
    Index,
    View,
    hint,
    is_dense,
    is_nonnegative,
    larger,
    load,
    nonnegative,
    product,
    smaller,
    where,
    within,
)

from .._torch import aten
from ..builder import At, Builder, put, wrap_dim
from ..registry import Unsupported, lowers
from ..views import check_selection, narrowed, strided_view

SMALL_PART = 16
"""A piece that is this many times smaller than the whole is stored, rather than tested for at every element."""


def _replace(b: Builder, base: View, new: View, piece: View, locate: Callable[[At], tuple[At, Expr]]) -> View:
    """`piece` is the view of the result that `new` fills. `locate(at)` says where in `new` an element is, and if."""
    is_small = hint(product(new.shape)) * SMALL_PART <= hint(product(base.shape))
    if base.buffer in b.draft.updated or (is_small and base.buffer not in b.draft.uniform):
        return _copy_and_store(b, base, new, piece)

    def element(at: At) -> Expr:
        source, inside = locate(at)
        return where(inside, load(new, source, inside).to(b.dtype), load(base, at))

    return b.define(element)


def _copy_and_store(b: Builder, base: View, new: View, piece: View) -> View:
    """In this form the scheduler can drop the copy, and update the base in place."""
    result = copy_of(b, base)
    if 0 not in piece.shape:
        b.fill(piece, partial(load, new))
    return result


def copy_of(b: Builder, base: View) -> View:
    if base.buffer in b.draft.updated:
        b.draft.updated.add(b.results[0])
    return b.define(partial(load, base))


def _from_start(position: Index, size: Index) -> Index:
    return position + size * smaller(larger(-position, 0), 1)


@lowers(aten.slice_scatter.default)
def slice_scatter(
    b: Builder, base: View, new: View, dim: int, start: Index | None, end: Index | None, step: Index
) -> View:
    dim = wrap_dim(dim, base)
    first = 0 if start is None else larger(_from_start(start, base.shape[dim]), 0)

    def locate(at: At) -> tuple[At, Expr]:
        distance = at[dim] - first
        inside = within(distance, 0, new.shape[dim] * step) & nonnegative(-(distance % step))
        return put(at, dim, distance // step), inside

    return _replace(b, base, new, narrowed(b.results[0].whole, dim, first, new.shape[dim], step), locate)


@lowers(aten.select_scatter.default)
def select_scatter(b: Builder, base: View, new: View, dim: int, index: Index) -> View:
    dim = wrap_dim(dim, base)
    size = base.shape[dim]
    check_selection(b.draft, index, size)
    index = _from_start(index, size)
    row = narrowed(b.results[0].whole, dim, index, 1)
    piece = View(row.buffer, new.shape, _without(row.strides, dim), row.offset, row.dtype)
    return _replace(b, base, new, piece, lambda at: (_without(at, dim), within(at[dim], index, index + 1)))


@lowers(aten.diagonal_scatter.default)
def diagonal_scatter(b: Builder, base: View, new: View, offset: int, rows: int, columns: int) -> View:
    rows, columns = wrap_dim(rows, base), wrap_dim(columns, base)
    result = b.results[0].whole
    strides = *_without(result.strides, rows, columns), result.steps[rows] + result.steps[columns]
    start = offset * result.steps[columns] if offset >= 0 else -offset * result.steps[rows]

    def locate(at: At) -> tuple[At, Expr]:
        along = at[rows if offset >= 0 else columns]
        return (*_without(at, rows, columns), along), within(at[columns] - at[rows], offset, offset + 1)

    return _replace(b, base, new, View(result.buffer, new.shape, strides, start, result.dtype), locate)


@lowers(aten.as_strided_scatter.default)
def as_strided_scatter(
    b: Builder, base: View, new: View, shape: Sequence[Index], strides: Sequence[Index], start: Index | None
) -> View:
    result = b.results[0].whole
    if not is_dense(base) or result.strides != base.strides:
        raise Unsupported("it also copies the gaps between the elements of its base")
    place = View(result.buffer, tuple(shape), tuple(strides), 0, result.dtype)
    if _may_overlap(place):
        raise Unsupported("the elements that it writes may overlap")
    b.draft.storage_offsets[result.buffer] = b.draft.storage_offset(base)
    return _copy_and_store(b, base, new, strided_view(b.draft, result, shape, strides, start))


def _may_overlap(view: View) -> bool:
    reach: Index = 0
    for stride, n in sorted(zip(view.steps, view.shape), key=lambda pair: hint(pair[0])):
        if n != 1 and not is_nonnegative(stride - reach - 1):
            return True
        reach += (n - 1) * stride
    return False


def _without(values: Sequence[Index], *dims: int) -> At:
    return tuple(x for d, x in enumerate(values) if d not in dims)
