"""Shapes, their axes, positions in them, and strides."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .index import Axis, Index, Monomial, by_position, hint, memoise, product, terms, total
from .node import substitute


def ceil_div(a: Index, b: Index) -> Index:
    return (a + b - 1) // b


def int64_terms(index: Index) -> list[tuple[Monomial, int]]:
    """The terms modulo 2**64, as a machine sums them: `(s - 10**7) ** 3` may be small, but its constant is not."""
    wrapped = [(atoms, (factor + 2**63) % 2**64 - 2**63) for atoms, factor in terms(index)]
    # The lowest int64 has no magnitude to print, so it comes in two halves.
    return [term for atoms, n in wrapped for term in ([(atoms, n // 2)] * 2 if n == -(2**63) else [(atoms, n)])]


def flatten(indices: Sequence[Index], shape: Sequence[Index]) -> Index:
    """The row-major position of `indices`."""
    return total(i * product(shape[d + 1 :]) for d, i in enumerate(indices))


def unflatten(position: Index, shape: Sequence[Index]) -> tuple[Index, ...]:
    """The inverse of `flatten`, for a position that is inside the shape."""
    if 0 in shape:
        return (0,) * len(shape)
    digits = [position // product(shape[d + 1 :]) for d in range(len(shape))]
    return tuple(0 if n == 1 else digit % n if d else digit for d, (digit, n) in enumerate(zip(digits, shape)))


def axes_for(shape: Sequence[Index], first: int = 0) -> tuple[Axis, ...]:
    return tuple(Axis(first + d, extent) for d, extent in enumerate(shape))


def positions(axes: Iterable[Axis]) -> tuple[Index, ...]:
    """The axes as indices: one of extent 1 is just 0."""
    return tuple(0 if axis.extent == 1 else axis for axis in axes)


def volume(axes: Iterable[Axis]) -> Index:
    return product(axis.extent for axis in axes)


def dense_strides(shape: Sequence[Index], order: Sequence[int] | None = None) -> tuple[Index, ...]:
    """Strides with no gaps. `order` lists the dimensions from outermost to innermost; the default is row-major."""
    order = list(range(len(shape)) if order is None else order)
    return tuple(product(shape[e] for e in order[order.index(d) + 1 :]) for d in range(len(shape)))


@memoise
def stride_along(index: Index, axis: Axis) -> Index | None:
    """How much `index` grows with each step along `axis`, or None if that is not a fixed size."""
    stride: Index = 0
    for atoms, factor in by_position(index).items():
        if atoms == (axis,):
            stride = factor
        elif any(axis in atom.axes for atom in atoms):
            return None
    return stride


def as_affine(index: Index, axes: Sequence[Axis]) -> tuple[Index, list[Index]] | None:
    """The start of `index` and its stride along each axis, if all of those are sizes."""
    strides = [stride for axis in axes if (stride := stride_along(index, axis)) is not None]
    start = substitute(index, dict.fromkeys(axes, 0))
    return (start, strides) if len(strides) == len(axes) and (isinstance(start, int) or not start.varies) else None


def stride_order(strides: Sequence[Index]) -> list[int]:
    """The dimensions from outermost to innermost."""
    return sorted(range(len(strides)), key=lambda d: -hint(strides[d]))


@dataclass(frozen=True)
class Blocked:
    """A layout with the dimensions in `order`, from the outermost. One is cut into blocks, which go innermost.

    The last block is filled up with zeros.
    """

    order: tuple[int, ...]
    dimension: int
    size: int

    def stored_shape(self, shape: Sequence[Index]) -> tuple[Index, ...]:
        return *(ceil_div(shape[d], self.size) if d == self.dimension else shape[d] for d in self.order), self.size

    def stored_indices(self, indices: Sequence[Index]) -> tuple[Index, ...]:
        block, within = indices[self.dimension] // self.size, indices[self.dimension] % self.size
        return *(block if d == self.dimension else indices[d] for d in self.order), within

    def original_indices(self, stored: Sequence[Index]) -> tuple[Index, ...]:
        indices = [stored[self.order.index(d)] for d in range(len(self.order))]
        indices[self.dimension] = indices[self.dimension] * self.size + stored[-1]
        return tuple(indices)

    def address(self, shape: Sequence[Index], indices: Sequence[Index]) -> Index:
        return flatten(self.stored_indices(indices), self.stored_shape(shape))
