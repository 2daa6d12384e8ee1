"""Tensors in memory: buffers own it, views look into it, and pointers are what a kernel gets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from .dtypes import DType
from .index import Index, Max, is_nonnegative, product, total
from .node import Node, rewrite, substitute
from .shapes import axes_for, positions


@dataclass(frozen=True, eq=False)
class Buffer:
    """A tensor with a name. Element 0 is at its data pointer; strides count elements.

    `aliases` are the values whose memory it may share: only the result of a `Call` has any.
    """

    name: str
    dtype: DType
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    device: str = "cpu"
    aliases: tuple[Buffer | Handle, ...] = ()

    @property
    def whole(self) -> View:
        """Not cached: the table of interned nodes holds a view's buffer, so neither would ever be freed."""
        return View(self, self.shape, self.strides, 0, self.dtype)

    @property
    def device_type(self) -> str:
        return self.device.partition(":")[0]

    @cached_property
    def nbytes(self) -> Index:
        """From the first element to the last, gaps included. Meaningless if a symbolic size is 0."""
        if 0 in self.shape:
            return 0
        return (1 + total((n - 1) * s for n, s in zip(self.shape, self.whole.steps))) * self.dtype.itemsize

    def __getstate__(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Handle:
    """A host object that only calls can use: a generator, a complex or sparse tensor, an FX graph."""

    name: str
    aliases: tuple[Buffer | Handle, ...] = ()

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False)
class View(Node):
    """Part of a buffer. `offset` and `strides` count elements of `dtype`, from the buffer's data pointer."""

    buffer: Buffer
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    offset: Index
    dtype: DType

    @cached_property
    def steps(self) -> tuple[Index, ...]:
        """The strides without torch's `max(1, size)`, which matters only where there is nothing to address."""
        return tuple(rewrite(self.strides, rule=_drop_empty_case))

    def address(self, indices: Sequence[Index]) -> Index:
        return total([self.offset, *(i * s for i, s, n in zip(indices, self.steps, self.shape) if n != 1)])

    def coordinates(self, indices: Sequence[Index]) -> tuple[Index, ...]:
        """The buffer's own indices of an element. The buffer must be dense, and of this view's dtype."""
        if self is self.buffer.whole:
            return tuple(0 if n == 1 else i for i, n in zip(indices, self.shape))
        # Simplified on the view's own axes, whose ranges hold even if a masked load passes indices that stray.
        at = dict(zip(axes_for(self.shape), indices))
        return tuple(substitute(coordinate, at) for coordinate in self._coordinates)

    @cached_property
    def _coordinates(self) -> tuple[Index, ...]:
        whole = self.buffer.whole
        address = self.address(positions(axes_for(self.shape)))
        long = [d for d, n in enumerate(whole.shape) if n != 1]
        outermost = [d for d in long if whole.steps[d] * whole.shape[d] == product(whole.shape)]
        found: list[Index] = [0] * len(whole.shape)
        for d in long:
            digit = address // whole.steps[d]
            found[d] = digit if d in outermost else digit % whole.shape[d]
        return tuple(found)


def _drop_empty_case(node: Index) -> Index:
    if isinstance(node, Max) and 1 in (node.left, node.right):
        size = node.left + node.right - 1
        return size if is_nonnegative(size) else node
    return node


@dataclass(frozen=True, eq=False, repr=False)
class Pointer(Node):
    """A kernel's parameter: flat memory, aligned to its element size and no more."""

    number: int
    dtype: DType

    def address(self, indices: Sequence[Index]) -> Index:
        return indices[0]


def is_dense(view: View) -> bool:
    """Whether the elements are proved to fill a block of memory, each once."""
    expected: Index = 1
    left = [(stride, n) for stride, n in zip(view.steps, view.shape) if n != 1]
    while left:
        found = next((pair for pair in left if pair[0] == expected), None)
        if found is None:
            return 0 in view.shape
        left.remove(found)
        expected = expected * found[1]
    return True
