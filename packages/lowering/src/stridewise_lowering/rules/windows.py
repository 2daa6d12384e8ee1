"""Windows over the last dimensions of a tensor: what each holds, and which ones hold an element."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from stridewise_ir import (
    Expr,
    Index,
    Op,
    View,
    all_of,
    ceil_div,
    const,
    exact_quotient,
    hint,
    is_nonnegative,
    larger,
    nonnegative,
    product,
    smaller,
    stride_order,
    within,
)

from ..builder import At, Builder, read

_FEW_HOLDERS = 4
_WORK_OF_A_PASS = 12
"""To store an element and to fetch it again takes as long as so many more members of its window."""


class Groups(Protocol):
    """Windows along one dimension. Positions come with a mask that says whether they exist."""

    @property
    def size(self) -> Index:
        """The elements in all."""

    @property
    def count(self) -> Index:
        """The windows in all."""

    @property
    def length(self) -> Index:
        """The most elements that a window holds."""

    def member(self, window: Index, k: Index) -> tuple[Index, Expr]:
        """The `k`th element of a window."""


class Windows(Groups, Protocol):
    """Those of an operator, which has a gradient too."""

    @property
    def overlap(self) -> Index:
        """The most windows that hold one element."""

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
        most = ceil_div(self.length, self.stride) if self.dilation == 1 else self.length
        return smaller(most, self.count) if self._may_run_out else most

    @property
    def _may_run_out(self) -> bool:
        """Whether there may be far fewer windows than would fit over one element, as when one spans the row."""
        most = ceil_div(self.length, self.stride)
        return self.dilation == 1 and hint(most) > _FEW_HOLDERS and not is_nonnegative(2 * self.count - most)

    def member(self, window: Index, k: Index) -> tuple[Index, Expr]:
        element = window * self.stride + k * self.dilation - self.padding
        return element, within(element, 0, self.size)

    def place(self, element: Index, j: Index) -> Index:
        """Where the element lies in its `j`th holder."""
        if self._may_run_out:
            return element + self.padding - (self._last_holder(element) - j) * self.stride
        return (element + self.padding) % self.stride + j * self.stride if self.dilation == 1 else j

    def _last_holder(self, element: Index) -> Index:
        last = (element + self.padding) // self.stride
        return smaller(last, self.count - 1) if self._may_run_out else last

    def holder(self, element: Index, j: Index) -> tuple[Index, Expr]:
        k = self.place(element, j)
        if self.dilation == 1:
            window = self._last_holder(element) - j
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


@dataclass(frozen=True)
class Holding:
    """For each element, the windows that hold it. A gradient sums over these."""

    windows: Windows

    @property
    def size(self) -> Index:
        return self.windows.count

    @property
    def count(self) -> Index:
        return self.windows.size

    @property
    def length(self) -> Index:
        return self.windows.overlap

    def member(self, element: Index, j: Index) -> tuple[Index, Expr]:
        return self.windows.holder(element, j)


def each(values: Sequence[int], rank: int) -> Sequence[int]:
    """A parameter for each dimension, where one number may stand for all."""
    return list(values) * rank if len(values) == 1 else values


def members(windows: Sequence[Groups], at: At, inner: At) -> tuple[At, Expr]:
    """The position of an element of the window `at`."""
    indices, masks = zip(*(w.member(i, k) for w, i, k in zip(windows, at[-len(windows) :], inner)))
    return at[: -len(windows)] + indices, all_of(masks)


def holders(windows: Sequence[Windows], at: At, inner: At) -> tuple[At, Expr]:
    """The position of a window that holds the element `at`."""
    return members([Holding(w) for w in windows], at, inner)


def passes(windows: Sequence[Groups]) -> list[Sequence[Groups]]:
    """Large windows that overlap are pooled along one dimension at a time, from the last, for as long as that pays."""

    def single(size: Index) -> Groups:
        return Sliding(size, size, 1, 1, 0, 1)

    def work(part: Sequence[Groups]) -> int:
        return hint(product(w.count for w in part) * (product(w.length for w in part) + _WORK_OF_A_PASS))

    def along(start: int, stop: int) -> Sequence[Groups]:
        before, after = (single(w.size) for w in windows[:start]), (single(w.count) for w in windows[stop:])
        return [*before, *windows[start:stop], *after]

    rank = len(windows)
    ways = [[*(along(d, d + 1) for d in range(rank - 1, rest - 1, -1)), along(0, rest)] for rest in range(rank, 0, -1)]
    may_grow = any(isinstance(w, Holding) and not isinstance(w.length, int) for w in windows)
    return ways[-1] if may_grow else min(ways, key=lambda way: sum(map(work, way)))


def add_into_planes(
    b: Builder, rank: int, sources: Sequence[Index], update: Callable[[At, At], tuple[At, Expr, Expr | None]]
) -> View:
    """Define the first result as a sum of scattered values, where no gather is cheap.

    A plane is its last `rank` dimensions. `update(plane, source)` gives a position in the plane, a value and a mask.
    """
    b.check_may_collide(sources)
    result = b.results[0]
    wide = result.dtype.computed_as
    sums = b.allocate(b.shape, wide, stride_order(result.strides)) if b.dtype.is_half else result.whole

    def placed(plane: At, source: At) -> tuple[At, Expr, Expr | None]:
        position, value, mask = update(plane, source)
        return plane + position, value, mask

    b.fill(sums, lambda at: const(0, wide))
    b.scatter(sums, b.shape[:-rank], sources, placed, Op.ADD)
    return b.define(lambda at: read(sums, at)) if b.dtype.is_half else sums
