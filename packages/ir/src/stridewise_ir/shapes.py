"""Shapes, their axes, and positions in them."""

from collections.abc import Iterable, Sequence

from .index import Axis, Index, hint, product, total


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


def stride_order(strides: Sequence[Index]) -> list[int]:
    """The dimensions from outermost to innermost."""
    return sorted(range(len(strides)), key=lambda d: -hint(strides[d]))
