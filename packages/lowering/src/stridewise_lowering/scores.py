"""Builds attention and its gradient from a formula for the scores."""

import math
from collections.abc import Sequence

from stridewise_ir import (
    Attention,
    Axis,
    Contraction,
    Expr,
    Index,
    Op,
    Reduce,
    Store,
    View,
    Weight,
    apply,
    axes_for,
    is_nonnegative,
    load,
    positions,
    where,
)

from .builder import Builder, read
from .registry import Unsupported

_FIRST_AXIS = 50
"""Apart from the axes of the steps that are inlined into a score."""


class Scores:
    """Of `q[b, h, i, d]` with `k[b, g, j, d]`, for `v[b, g, j, e]`. The keys and values may have one batch for all."""

    def __init__(self, q: View, k: View, v: View) -> None:
        if not q.dtype.is_float or q.dtype.is_float8 or not q.dtype is k.dtype is v.dtype:
            raise Unsupported("it is not attention on floats of one dtype")
        if not all(is_nonnegative(n - 1) for n in (*q.shape, *k.shape, v.shape[3] - 1)):
            raise Unsupported("it may have an empty operand, or values of one element")
        if k.shape[:2] != v.shape[:2] or k.shape[0] not in (1, q.shape[0]):
            raise Unsupported("its operands differ in their batches or heads")
        self.q, self.k, self.v, self.dtype = q, k, v, q.dtype.computed_as
        batches, heads, queries, _ = q.shape
        _, groups, keys, _ = k.shape
        members = 1 if heads == groups else heads // groups
        *self._outer, self.key = axes_for((batches, groups, members, queries, keys), _FIRST_AXIS)
        self._inner = [self.key]
        batch, self._group, member, query, key = positions((*self._outer, self.key))
        self.at = batch, self._group * members + member, query, key
        self.dot = self.dots(q, k)
        self.stores: list[Store] = []

    def new_axis(self, extent: Index, is_column: bool = False) -> Axis:
        axis = Axis(_FIRST_AXIS + len(self._outer) + len(self._inner), extent)
        (self._outer if is_column else self._inner).append(axis)
        return axis

    def _at_query(self, last: Index) -> tuple[Index, ...]:
        return *self.at[:3], last

    def _at_key(self, last: Index) -> tuple[Index, ...]:
        return self.at[0], self._group, self.at[3], last

    def dots(self, of_queries: View, of_keys: View) -> Expr:
        depth = self.new_axis(of_queries.shape[3])
        operands = load(of_queries, self._at_query(depth)), load(of_keys, self._at_key(depth))
        return Contraction((depth,), *operands, self.dtype)

    def attend(self, score: Expr, result: View) -> tuple[Expr, Expr]:
        """A row with no score above -inf gives zeros. Returns each row's largest score, and its sum of weights."""
        weight = Weight(Op.MAXIMUM, (self.key,), score)
        total = Reduce(Op.ADD, (self.key,), weight)
        self.mix_keys(weight, self.v, result, 1 / where(total.eq(0), 1, total))
        return Reduce(Op.MAXIMUM, (self.key,), score), total

    def store_rows(self, target: View, value: Expr) -> None:
        self.stores.append(Store(target, self.at[:3], value.to(target.dtype)))

    def mix_keys(self, term: Expr, operand: View, target: View, factor: Expr | None = None) -> None:
        column = self.new_axis(operand.shape[3], is_column=True)
        mix: Expr = Contraction((self.key,), term, load(operand, self._at_key(column)), self.dtype)
        mix = mix if factor is None else mix * factor
        self.stores.append(Store(target, self._at_query(column), mix.to(target.dtype)))

    def mix_queries(self, term: Expr, operand: View, target: View) -> None:
        column = self.new_axis(operand.shape[3], is_column=True)
        mix = Contraction(tuple(self._outer[2:4]), term, load(operand, self._at_query(column)), self.dtype)
        self.stores.append(Store(target, self._at_key(column), mix.to(target.dtype)))

    def weights(self, score: Expr, log_totals: View) -> Expr:
        """As the backward pass finds them again."""
        return apply(Op.EXP, score - load(log_totals, self.at[:3]))

    @property
    def attention(self) -> Attention:
        return Attention(tuple(self._outer), tuple(self._inner), tuple(self.stores))


def row_centres(b: Builder, grad: View, result: View) -> View:
    """The mean gradient of each row's weights, by those weights."""

    def element(at: Sequence[Index]) -> Expr:
        return b.reduce(Op.ADD, result.shape[3:], lambda e: read(grad, [*at, *e]) * read(result, [*at, *e]))

    return b.temporary(result.shape[:3], result.dtype.computed_as, element)


def finite_or_zero(top: Expr) -> Expr:
    return where(top.eq(-math.inf), 0, top)
