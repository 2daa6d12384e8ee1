"""Windows over the last dimensions of a tensor: what each holds, and which ones hold an element."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from stridewise_ir import (
    DType,
    Expr,
    Index,
    Op,
    View,
    all_of,
    ceil_div,
    const,
    exact_quotient,
    is_nonnegative,
    larger,
    nonnegative,
    product,
    smaller,
    stride_order,
    within,
)

from ..builder import At, Builder, read


class Windows(Protocol):
    """The windows along one dimension. Positions come with a mask that says whether they exist."""

    @property
    def length(self) -> Index:
        """The most elements that a window holds."""

    @property
    def overlap(self) -> Index:
        """The most windows that hold one element."""

    def member(self, window: Index, k: Index) -> tuple[Index, Expr]:
        """The `k`th element of a window."""

    def holder(self, element: Index, j: Index) -> tuple[Index, Expr]:
        """The `j`th window that holds an element."""

    def population(self, window: Index) -> Index:
        """What an average over the window divides by."""


@dataclass(frozen=True)
class Sliding:
    """`count` windows of one length at even steps, over `size` elements."""

    size: Index
    count: Index
    length: int
    stride: int
    padding: int
    dilation: int
    counts_padding: bool = False

    @property
    def overlap(self) -> Index:
        return ceil_div(self.length, self.stride) if self.dilation == 1 else self.length

    def member(self, window: Index, k: Index) -> tuple[Index, Expr]:
        element = window * self.stride + k * self.dilation - self.padding
        return element, within(element, 0, self.size)

    def place(self, element: Index, j: Index) -> Index:
        """Where the element lies in its `j`th holder."""
        return (element + self.padding) % self.stride + j * self.stride if self.dilation == 1 else j

    def holder(self, element: Index, j: Index) -> tuple[Index, Expr]:
        k = self.place(element, j)
        if self.dilation == 1:
            window = (element + self.padding) // self.stride - j
            return window, within(window, 0, self.count) & nonnegative(self.length - 1 - k)
        start = element + self.padding - k * self.dilation
        window = start // self.stride
        return window, within(window, 0, self.count) & nonnegative(-(start % self.stride))

    def population(self, window: Index) -> Index:
        start, margin = window * self.stride - self.padding, self.padding * self.counts_padding
        return smaller(start + self.length, self.size + margin) - larger(start, -margin)


@dataclass(frozen=True)
class Adaptive:
    """`count` windows that share out `size` elements, each rounded outwards."""

    size: Index
    count: Index

    @property
    def length(self) -> Index:
        if (whole := exact_quotient(self.size, self.count)) is not None:
            return whole
        if isinstance(self.size, int) and isinstance(self.count, int):
            return max((self.population(window) for window in range(self.count)), default=0)  # type: ignore[type-var]
        return ceil_div(self.size, self.count) + 1

    @property
    def overlap(self) -> Index:
        return Adaptive(self.count, self.size).length

    def member(self, window: Index, k: Index) -> tuple[Index, Expr]:
        return window * self.size // self.count + k, nonnegative(self.population(window) - 1 - k)

    def holder(self, element: Index, j: Index) -> tuple[Index, Expr]:
        return Adaptive(self.count, self.size).member(element, j)

    def population(self, window: Index) -> Index:
        return ceil_div((window + 1) * self.size, self.count) - window * self.size // self.count


def each(values: Sequence[int], rank: int) -> Sequence[int]:
    """A parameter for each dimension, where one number may stand for all."""
    return list(values) * rank if len(values) == 1 else values


def position_dtype(plane: At) -> DType:
    """int32 where it is enough, because it fills a vector as the values do."""
    return DType.INT32 if is_nonnegative(2**30 - product(plane)) else DType.INT64


def members(windows: Sequence[Windows], at: At, inner: At) -> tuple[At, Expr]:
    """The position of an element of the window `at`."""
    indices, masks = zip(*(w.member(i, k) for w, i, k in zip(windows, at[-len(windows) :], inner)))
    return at[: -len(windows)] + indices, all_of(masks)


def holders(windows: Sequence[Windows], at: At, inner: At) -> tuple[At, Expr]:
    """The position of a window that holds the element `at`."""
    indices, masks = zip(*(w.holder(i, j) for w, i, j in zip(windows, at[-len(windows) :], inner)))
    return at[: -len(windows)] + indices, all_of(masks)


def add_into_planes(
    b: Builder, rank: int, sources: Sequence[Index], update: Callable[[At, At], tuple[At, Expr, Expr | None]]
) -> View:
    """Define the first result as a sum of scattered values, where no gather is cheap.

    A plane is its last `rank` dimensions. `update(plane, source)` gives a position in the plane, a value and a mask.
    """
    result = b.results[0]
    wide = result.dtype.computed_as
    sums = b.allocate(b.shape, wide, stride_order(result.strides)) if b.dtype.is_half else result.whole

    def placed(plane: At, source: At) -> tuple[At, Expr, Expr | None]:
        position, value, mask = update(plane, source)
        return plane + position, value, mask

    b.fill(sums, lambda at: const(0, wide))
    b.scatter(sums, b.shape[:-rank], sources, placed, Op.ADD)
    return b.define(lambda at: read(sums, at)) if b.dtype.is_half else sums
