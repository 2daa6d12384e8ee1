"""What a mixture of experts needs besides sorting: counts of tokens, and one matmul for each group of rows."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from stridewise_ir import (
    Call,
    DType,
    Expr,
    Fault,
    Index,
    Matmul,
    Op,
    Product,
    View,
    apply,
    const,
    hint,
    index_value,
    is_nonnegative,
    larger,
    load,
    nonnegative,
    product,
    require,
    smaller,
    unflatten,
    where,
)

from .._torch import aten
from ..builder import At, Builder, Element, Number, number
from ..calls import lower_call
from ..registry import Unsupported, lowers
from .products import _REASON, _check_plain

_MOST_COUNTED = 1 << 15
"""ATen shares more elements among its threads, and a scatter has only one."""
_LONGEST_BLOCK = 64
_FEW_ROWS = 7
"""From this many rows to a group, padding and reading an expert once for each block cost more than they gain."""

_Table: TypeAlias = Callable[[Index], Expr]


def _clamped(value: Expr, least: Index, most: Index) -> Expr:
    return apply(Op.MAXIMUM, apply(Op.MINIMUM, value, index_value(most)), index_value(least))


def _inside(position: Expr, size: Index) -> Index:
    return _clamped(position, 0, size - 1).as_index(size)


@lowers(aten.histc.default)
def histc(b: Builder, x: View, bins: int, low: Number, high: Number) -> View:
    """Between given limits: floats on a CPU, and integers on a GPU. It rounds on the way to a bin as ATen does."""
    count = product(x.shape)
    if x.dtype not in ((DType.FLOAT32, DType.FLOAT64) if b.on_cpu else (DType.INT32,)):
        raise Unsupported("ATen finds the bins of this dtype and device in its own way")
    if not (isinstance(low, int | float) and isinstance(high, int | float) and isinstance(bins, int) and bins > 0):
        raise Unsupported("its bins are not fixed")
    if x.dtype.is_integer and not all(isinstance(n, int) and abs(n) < 1 << 30 for n in (low, high, bins)):
        raise Unsupported("its limits are not small integers")
    wide = x.dtype if x.dtype.is_float else DType.INT64
    first, last = const(low, wide), const(high, wide)
    if not 0 < last.value - first.value < math.sqrt(2**128):
        raise Unsupported("its limits depend on data, or are too far apart")
    if hint(count) > _MOST_COUNTED and not b.draft.standalone:
        raise Unsupported("ATen counts this many elements faster")

    def update(_: At, at: At) -> tuple[At, Expr, Expr]:
        value = load(x, unflatten(at[0], x.shape)).to(wide)
        is_counted = (value >= first) & (value <= last)
        scaled = where(is_counted, value - first, 0) * number(bins, wide)
        place = scaled / (last - first) if wide.is_float else apply(Op.TRUNC_DIV, scaled, last - first)
        return (_inside(place.to(DType.INT64), bins),), const(1, DType.INT64), is_counted

    counts = b.temporary([bins], DType.INT64, lambda _: const(0, DType.INT64))
    b.scatter(counts, (), [count], update, Op.ADD)
    return b.define(lambda at: load(counts, at))


@lowers(aten._grouped_mm.default, "transformers::grouped_mm_fallback")
def grouped_matmul(b: Builder, x: View, weights: View, offsets: View | None, *others: Any) -> View:
    """The library's call, which gives way if the target generates a product that reads each expert where it lies."""
    if offsets is None or (len(x.shape), len(weights.shape)) != (2, 3) or any(x is not None for x in others):
        raise Unsupported("its groups are not of rows, or it has a bias or a dtype of its own")
    if offsets.shape != weights.shape[:1]:
        raise Unsupported("its groups and its weights may differ in number")
    _check_plain([x, weights])
    if b.draft.standalone:
        return b.define(_Groups(b, x, weights, offsets).product())
    has_few_rows = is_nonnegative(_FEW_ROWS * weights.shape[0] - 1 - x.shape[0])
    is_slow_in_library = b.on_cpu and x.dtype.is_half and torch.backends.cpu.get_cpu_capability() == "AVX2"
    if not (has_few_rows or is_slow_in_library):
        raise Unsupported("the library is faster on groups that may have this many rows")
    result: View = lower_call(b.draft, b.node, (x, weights, offsets), {}, _REASON)
    start = len(b.draft.steps)
    b.fill(result, _Groups(b, x, weights, offsets).product())
    b.decompose_last_call(start)
    return result


class _Groups:
    """Each group is padded to whole blocks of rows, and each block is one batch of a matmul with its group's weights.

    A block has about half the rows of an average group, so that the padding adds at most half to the work.
    """

    def __init__(self, b: Builder, x: View, weights: View, offsets: View) -> None:
        self.b, self.x, self.weights, self.offsets = b, x, weights, offsets
        self.rows, (self.count, self.depth, self.columns) = x.shape[0], weights.shape
        self.size = smaller(self.rows // (2 * self.count) + 1, _LONGEST_BLOCK)
        self.group_of_row = self._ended_by(self.rows, self._checked_end)

    def product(self) -> Element:
        """Rows after the last group give zeros."""
        unmasked = self._row_by_row() if self.size == 1 else self._in_blocks()
        return lambda at: where(self.group_of_row(at[0]) < index_value(self.count), unmasked(at), 0)

    def _row_by_row(self) -> Element:
        left = View(
            self.x.buffer,
            (self.rows, 1, self.depth),
            (self.x.strides[0], 0, self.x.strides[1]),
            self.x.offset,
            self.x.dtype,
        )
        products = self._multiply(left, self.group_of_row)
        return lambda at: load(products, at)

    def _in_blocks(self) -> Element:
        rows, count, size, end = self.rows, self.count, self.size, self._end
        blocks = smaller(rows // size + count, rows)
        start = self._table(count, lambda g: where(nonnegative(g - 1), end(larger(g - 1, 0)), 0))
        taken = self._table(
            count, lambda g: apply(Op.TRUNC_DIV, end(g) - start(g) + index_value(size - 1), index_value(size))
        )
        before = self._table(count, lambda g: self._sum(lambda n: where(nonnegative(g - 1 - n), taken(n), 0)))
        moved = self._table(count, lambda g: before(g) * index_value(size) - start(g))
        group_of_block = self._ended_by(blocks, lambda g: before(g) + taken(g))

        def padded(at: At) -> Expr:
            row = index_value(at[0] * size + at[1]) - moved(_inside(group_of_block(at[0]), count))
            return load(self.x, [_inside(row, rows), at[2]])

        products = self._multiply(self.b.temporary([blocks, size, self.depth], self.x.dtype, padded), group_of_block)

        def element(at: At) -> Expr:
            place = index_value(at[0]) + moved(_inside(self.group_of_row(at[0]), count))
            return load(products, [_inside(place, blocks * size), at[1]])

        return element

    def _multiply(self, left: View, group_of_block: _Table) -> View:
        """The rows of all blocks, each times its group's weights."""
        b, weights, (blocks, size, _) = self.b, self.weights, left.shape
        right = b.allocate([blocks, *weights.shape[1:]], left.dtype, (0, 2, 1) if weights.strides[1] == 1 else None)
        b.fill(right, lambda at: load(weights, [_inside(group_of_block(at[0]), self.count), *at[1:]]))
        products, origins = b.allocate([blocks, size, self.columns], left.dtype), b.draft.origins
        library = Call("torch.bmm", (left, right), results=products.buffer, reason=_REASON, origins=origins)
        b.draft.steps.append(Product(Matmul(), (left, right), products, library, origins=origins))
        return View(products.buffer, (blocks * size, self.columns), (self.columns, 1), 0, left.dtype)

    def _end(self, group: Index) -> Expr:
        return _clamped(load(self.offsets, [group]).to(DType.INT64), 0, self.rows)

    def _checked_end(self, group: Index) -> Expr:
        before = where(nonnegative(group - 1), load(self.offsets, [larger(group - 1, 0)]), 0)
        return require(self._end(group), before <= load(self.offsets, [group]), Fault.VALUE)

    def _ended_by(self, length: Index, end: _Table) -> _Table:
        """For each position, how many groups end at it or before."""
        return self._table(length, lambda n: self._sum(lambda group: end(group) <= index_value(n)))

    def _table(self, length: Index, element: _Table) -> _Table:
        values = self.b.temporary([length], DType.INT64, lambda at: element(at[0]))
        return lambda at: load(values, [at])

    def _sum(self, term: _Table) -> Expr:
        return self.b.reduce(Op.ADD, [self.count], lambda at: term(at[0]).to(DType.INT64))
