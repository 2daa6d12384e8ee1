"""Reads at positions that tensors give. Each position is checked against its own dimension, as in eager."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from stridewise_ir import (
    TRUE,
    DType,
    Expr,
    Fault,
    Index,
    Op,
    View,
    apply,
    index_value,
    load,
    product,
    require,
    unflatten,
    where,
)

from .._torch import aten
from ..builder import At, Builder, Number, extent, number, put, read, wrap_dim
from ..registry import Unsupported, lowers

EMPTY_DIMENSION = "index is out of bounds for a dimension of size 0"


@dataclass
class Checks:
    """Turns the indices of one element into positions. A bad one becomes 0, and makes `valid` false."""

    valid: Expr = TRUE

    def position(self, index: Expr, size: Index, wraps: bool = False) -> Index:
        index, limit = index.to(DType.INT64), index_value(size)
        if wraps:
            index = where(index < 0, index + limit, index)
        is_inside = (index >= 0) & (index < limit)
        self.valid &= is_inside
        return where(is_inside, index, 0).as_index(size)

    def passed(self, value: Expr) -> Expr:
        """The check rides on the value, since simplifying an address may drop the index from it."""
        return require(value, self.valid, Fault.INDEX)


class _Clamps(Checks):
    """For indices that torch promises to be good. They are only kept in range, in 32 bits where that is enough."""

    def position(self, index: Expr, size: Index, wraps: bool = False) -> Index:
        if not isinstance(size, int) or not 0 < size < 1 << 31:
            return super().position(index, size, wraps)
        index = index.to(DType.INT64).to(DType.UINT32)
        if wraps:  # a negative one has become huge
            index = apply(Op.MINIMUM, index, index + size)
        return apply(Op.MINIMUM, index, size - 1).to(DType.INT64).as_index(size)


def checked_index(index: Expr, size: Index) -> Index:
    """A position that carries its own check. Unlike that of `Checks`, it is lost if an address drops the position."""
    return require(index, (index >= 0) & (index < number(size, index.dtype)), Fault.INDEX).as_index(size)


class Subscript:
    """Index tensors mixed with whole slices, which are None."""

    def __init__(self, x: View, indices: Sequence[View | None]) -> None:
        self.x = x
        self.tensors = {d: index for d, index in enumerate(indices) if index is not None}
        if not self.tensors or any(i.dtype in (DType.BOOL, DType.UINT8) for i in self.tensors.values()):
            raise Unsupported("how much a mask selects depends on data")
        rank = max(len(index.shape) for index in self.tensors.values())
        padded = [(1,) * (rank - len(index.shape)) + index.shape for index in self.tensors.values()]
        self.picked_shape = tuple(next((n for n in sizes if n != 1), 1) for sizes in zip(*padded))
        self.sliced_shape = tuple(n for d, n in enumerate(x.shape) if d not in self.tensors)
        # The picked dimensions stay in place if they are neighbours, and otherwise go first.
        are_neighbours = max(self.tensors) - min(self.tensors) < len(self.tensors)
        self.start = min(self.tensors) if are_neighbours else 0

    def check_not_empty(self, b: Builder) -> None:
        for d in self.tensors:
            b.check_not_empty(self.x.shape[d], EMPTY_DIMENSION, unless_empty=product(self.picked_shape))

    def join(self, sliced: At, picked: At) -> At:
        return *sliced[: self.start], *picked, *sliced[self.start :]

    def split(self, at: At) -> tuple[At, At]:
        end = self.start + len(self.picked_shape)
        return at[: self.start] + at[end:], at[self.start : end]

    def locate(self, checks: Checks, sliced: At, picked: At) -> At:
        rest = iter(sliced)
        return tuple(
            checks.position(read(self.tensors[d], picked), n, wraps=True) if d in self.tensors else next(rest)
            for d, n in enumerate(self.x.shape)
        )


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(b: Builder, x: View, indices: Sequence[View | None]) -> View:
    subscript = Subscript(x, indices)
    subscript.check_not_empty(b)
    is_checked = b.node.target is aten.index.Tensor

    def element(at: At) -> Expr:
        checks = Checks() if is_checked else _Clamps()
        value = load(x, subscript.locate(checks, *subscript.split(at)))
        return checks.passed(value) if is_checked else value

    return b.define(element)


@lowers(aten._unsafe_masked_index.default)
def masked_index(b: Builder, x: View, mask: View, indices: Sequence[View | None], fill: Number) -> View:
    subscript = Subscript(x, indices)

    def element(at: At) -> Expr:
        checks = Checks()
        source = subscript.locate(checks, *subscript.split(at))
        wanted = read(mask, at) & checks.valid
        return where(wanted, load(x, source, wanted), number(fill, b.dtype))

    return b.define(element)


def _along(b: Builder, x: View, dim: int, locate: Callable[[At], tuple[At, Expr]]) -> View:
    """`locate(at)` gives a position in `x`, and the index that replaces its entry `dim`."""
    b.check_not_empty(extent(x, dim), EMPTY_DIMENSION, unless_empty=product(b.shape))

    def element(at: At) -> Expr:
        checks = Checks()
        source, index = locate(at)
        position = checks.position(index, extent(x, dim))
        return checks.passed(load(x, put(source, dim, position)))

    return b.define(element)


def to_rank(at: At, x: View) -> At:
    """Gathers and scatters do not tell a 0-d tensor from one of one element."""
    return at if len(at) == len(x.shape) else (0,) * len(x.shape)


@lowers(aten.gather.default)
def gather(b: Builder, x: View, dim: int, index: View, sparse_grad: bool) -> View:
    return _along(b, x, wrap_dim(dim, x), lambda at: (to_rank(at, x), load(index, at)))


@lowers(aten.index_select.default)
def index_select(b: Builder, x: View, dim: int, index: View) -> View:
    dim = wrap_dim(dim, x)
    return _along(b, x, dim, lambda at: (to_rank(at, x), read(index, [at[dim] if at else 0])))


@lowers(aten.embedding.default)
def embedding(b: Builder, table: View, index: View, *_: Any) -> View:
    return _along(b, table, 0, lambda at: ((0, at[-1]), load(index, at[:-1])))


@lowers(aten.take.default)
def take(b: Builder, x: View, index: View) -> View:
    b.check_not_empty(product(x.shape), EMPTY_DIMENSION, unless_empty=product(b.shape))

    def element(at: At) -> Expr:
        checks = Checks()
        position = checks.position(load(index, at), product(x.shape), wraps=True)
        return checks.passed(load(x, unflatten(position, x.shape)))

    return b.define(element)
