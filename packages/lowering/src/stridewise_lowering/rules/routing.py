"""What a mixture of experts needs besides sorting: counts of tokens, and one matmul for each group of rows."""

import math
from typing import Any

from stridewise_ir import (
    Call,
    DType,
    Expr,
    Index,
    Matmul,
    Op,
    Product,
    View,
    apply,
    const,
    hint,
    index_value,
    larger,
    load,
    nonnegative,
    product,
    smaller,
    unflatten,
    where,
)

from .._torch import aten
from ..builder import At, Builder, Number, number
from ..registry import Unsupported, lowers
from .products import _REASON, _check_plain

_MOST_COUNTED = 1 << 15
"""ATen shares more elements among its threads, and a scatter has only one."""
_LONGEST_BLOCK = 64


def _clamped(value: Expr, least: Index, most: Index) -> Expr:
    return apply(Op.MAXIMUM, apply(Op.MINIMUM, value, index_value(most)), index_value(least))


def _inside(position: Expr, size: Index) -> Index:
    return _clamped(position, 0, size - 1).as_index(size)


@lowers(aten.histc.default)
def histc(b: Builder, x: View, bins: int, low: Number, high: Number) -> View:
    """Between given limits. It rounds on the way to a bin as ATen's kernel for CPUs does."""
    count = product(x.shape)
    if not b.on_cpu or x.dtype not in (DType.FLOAT32, DType.FLOAT64):
        raise Unsupported("ATen finds the bins of this dtype and device in its own way")
    if not (isinstance(low, int | float) and isinstance(high, int | float) and isinstance(bins, int) and bins > 0):
        raise Unsupported("its bins are not fixed")
    first, last = const(low, x.dtype), const(high, x.dtype)
    if not 0 < last.value - first.value < math.sqrt(2**128):
        raise Unsupported("its limits depend on data, or are too far apart")
    if hint(count) > _MOST_COUNTED and not b.draft.standalone:
        raise Unsupported("ATen counts this many elements faster")

    def update(_: At, at: At) -> tuple[At, Expr, Expr]:
        value = load(x, unflatten(at[0], x.shape))
        is_counted = (value >= first) & (value <= last)
        place = where(is_counted, (value - first) * number(bins, x.dtype) / (last - first), 0)
        return (_inside(place.to(DType.INT64), bins),), const(1, DType.INT64), is_counted

    counts = b.temporary([bins], DType.INT64, lambda _: const(0, DType.INT64))
    b.scatter(counts, (), [count], update, Op.ADD)
    return b.define(lambda at: load(counts, at))


@lowers(aten._grouped_mm.default, "transformers::grouped_mm_fallback")
def grouped_matmul(b: Builder, x: View, weights: View, offsets: View | None, *others: Any) -> View:
    """Each group is padded to whole blocks of rows, and each block is one batch of a matmul with its group's weights.

    A block has about half the rows of an average group, so that the padding adds at most half to the work.
    """
    if not b.draft.standalone:
        raise Unsupported("the library needs no padding for this product")
    if offsets is None or (len(x.shape), len(weights.shape)) != (2, 3) or any(x is not None for x in others):
        raise Unsupported("its groups are not of rows, or it has a bias or a dtype of its own")
    _check_plain([x, weights])
    rows, (groups, depth, columns) = x.shape[0], weights.shape
    size = smaller(rows // (2 * groups) + 1, _LONGEST_BLOCK)
    blocks = smaller(rows // size + groups, rows)

    def end(group: Index) -> Expr:
        return _clamped(load(offsets, [group]).to(DType.INT64), 0, rows)

    def table(length: Index, element: Any) -> Any:
        values = b.temporary([length], DType.INT64, lambda at: element(at[0]))
        return lambda at: load(values, [at])

    def sum_of(term: Any) -> Expr:
        return b.reduce(Op.ADD, [groups], lambda at: term(at[0]).to(DType.INT64))

    start = table(groups, lambda g: where(nonnegative(g - 1), end(larger(g - 1, 0)), 0))
    taken = table(groups, lambda g: apply(Op.TRUNC_DIV, end(g) - start(g) + index_value(size - 1), index_value(size)))
    before = table(groups, lambda g: sum_of(lambda other: where(nonnegative(g - 1 - other), taken(other), 0)))
    moved = table(groups, lambda g: before(g) * index_value(size) - start(g))
    group_of_block = table(blocks, lambda n: sum_of(lambda g: before(g) + taken(g) <= index_value(n)))
    group_of_row = table(rows, lambda row: sum_of(lambda g: end(g) <= index_value(row)))

    def padded(at: At) -> Expr:
        row = index_value(at[0] * size + at[1]) - moved(_inside(group_of_block(at[0]), groups))
        return load(x, [_inside(row, rows), at[2]])

    def picked(at: At) -> Expr:
        return load(weights, [_inside(group_of_block(at[0]), groups), *at[1:]])

    left = b.temporary([blocks, size, depth], x.dtype, padded)
    right = b.fill(
        b.allocate([blocks, depth, columns], x.dtype, (0, 2, 1) if weights.strides[1] == 1 else None), picked
    )
    products, origins = b.allocate([blocks, size, columns], x.dtype), b.draft.origins
    library = Call("torch.bmm", (left, right), results=products.buffer, reason=_REASON, origins=origins)
    b.draft.steps.append(Product(Matmul(), (left, right), products, library, origins=origins))

    def element(at: At) -> Expr:
        group = group_of_row(at[0])
        place = _inside(index_value(at[0]) + moved(_inside(group, groups)), blocks * size)
        flat = View(products.buffer, (blocks * size, columns), (columns, 1), 0, x.dtype)
        return where(group < index_value(groups), load(flat, [place, at[1]]), 0)

    return b.define(element)
