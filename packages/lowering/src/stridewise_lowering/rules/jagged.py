"""Jagged tensors, which are rows of values and their offsets: to and from padded dense ones, and sums of bags."""

from collections.abc import Sequence

from stridewise_ir import (
    DType,
    Expr,
    Fault,
    HostOp,
    Index,
    Op,
    Symbol,
    View,
    apply,
    const,
    hint,
    index_value,
    load,
    require,
    where,
)

from .._torch import aten
from ..builder import At, Builder, Number, number, read
from ..registry import Unsupported, lowers
from ..views import narrowed
from .gathers import EMPTY_DIMENSION, Checks


def _only(offsets: Sequence[View]) -> View:
    if len(offsets) != 1:
        raise Unsupported("it has more than one jagged dimension")
    return offsets[0]


def _locate(offsets: View, row: Index, column: Index, total: Index) -> tuple[Index, Expr]:
    """Where an entry is among the values, and whether its row is long enough to have it."""
    flat = load(offsets, [row]).to(DType.INT64) + index_value(column)
    is_present = flat < load(offsets, [row + 1]).to(DType.INT64)
    checks = Checks()
    position = checks.position(flat, total)
    is_inside, checks.valid = checks.valid, checks.valid | ~is_present
    return position, checks.passed(is_present & is_inside)


@lowers(aten._jagged_to_padded_dense_forward.default)
def jagged_to_padded(
    b: Builder, values: View, offsets: Sequence[View], lengths: Sequence[Index], padding: Number
) -> View:
    starts = _only(offsets)

    def element(at: At) -> Expr:
        position, is_present = _locate(starts, at[0], at[1], values.shape[0])
        return where(is_present, load(values, (position, *at[2:]), is_present), number(padding, b.dtype))

    return b.define(element)


@lowers(aten._padded_dense_to_jagged_forward.default)
def padded_to_jagged(b: Builder, dense: View, offsets: Sequence[View], total: Index | None) -> View:
    starts = _only(offsets)
    for symbol in b.draft.sizes.symbols_bound_by(b.node):
        last = narrowed(starts, 0, starts.shape[0] - 1, 1)
        b.draft.sizes.bind_unbacked(symbol, HostOp.ITEM(last))
    result = b.define(lambda _: const(0, b.dtype))

    def update(i: At, j: At) -> tuple[At, Expr, Expr]:
        position, is_present = _locate(starts, j[0], j[1], b.shape[0])
        length = (load(starts, [j[0] + 1]) - load(starts, [j[0]])).to(DType.INT64)
        fits = length <= index_value(dense.shape[1])
        return (position, *i), load(dense, (*j, *i)), require(is_present, fits, Fault.INDEX)

    b.scatter(result, dense.shape[2:], (starts.shape[0] - 1, dense.shape[1]), update)
    return result


@lowers("stridewise::sum_of_bags")
def sum_of_bags(b: Builder, table: View, indices: View, edges: View, weights: View | None, padding: int) -> View:
    """Any bag may hold all the indices, so this is fast only on a target that ends a loop where its mask does."""
    count = indices.shape[0]
    longest = Symbol(b.draft.name("longest_bag"), 0, None, max(hint(count) // max(hint(b.shape[0]), 1), 1))
    b.draft.bind(longest, HostOp.VALUE(count))
    b.check_not_empty(table.shape[0], EMPTY_DIMENSION, unless_empty=count)

    def element(at: At) -> Expr:
        first, start, stop = (load(edges, [i]).to(DType.INT64) for i in (0, at[0], at[0] + 1))
        is_sound = first.eq(0) & (start >= 0) & (start <= stop) & (stop <= index_value(count))
        start, length = where(is_sound, start, 0), where(is_sound, stop - start, 0)

        def term(inner: At) -> Expr:
            exists, checks = index_value(inner[0]) < length, Checks()
            # It reads on into the next bag, unmasked, so that a target can fetch that bag's rows ahead.
            position = apply(Op.MINIMUM, start + index_value(inner[0]), index_value(count - 1)).as_index(count)
            index = load(indices, [position])
            value = read(table, (checks.position(index, table.shape[0]), at[1]))
            value = value if weights is None else value * read(weights, [position])
            wanted = exists if padding < 0 else exists & index.to(DType.INT64).ne(padding)
            return where(wanted, require(value, checks.valid | ~exists, Fault.INDEX), 0)

        return require(b.reduce(Op.ADD, [longest], term), is_sound, Fault.VALUE)

    return b.define(element)
