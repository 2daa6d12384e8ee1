"""Padding by reflection and by replication, and their gradients."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

from stridewise_ir import FALSE, Expr, Index, View, all_of, const, larger, load, smaller, stride_order, where, within

from .._torch import aten
from ..builder import At, Builder, put, read
from ..registry import lowers
from .windows import add_into_planes


def _reflect(i: Index, size: Index) -> Index:
    i = larger(i, -i)
    return smaller(i, 2 * (size - 1) - i)


def _clamp(i: Index, size: Index) -> Index:
    return smaller(larger(i, 0), size - 1)


def _shifts(padding: Sequence[Index]) -> Sequence[Index]:
    """The padding before each padded dimension. Torch lists the last dimension first."""
    return padding[-2::-2]


def _pad(b: Builder, x: View, padding: Sequence[Index], fold: Callable[[Index, Index], Index]) -> View:
    rank = len(padding) // 2

    def element(at: At) -> Expr:
        shifted = [i - shift for i, shift in zip(at[-rank:], _shifts(padding))]
        source = (*at[:-rank], *map(fold, shifted, x.shape[-rank:]))
        # The middle of a row has a load of its own, so that it is no gather.
        middle = within(shifted[-1], 0, x.shape[-1])
        return where(middle, load(x, (*source[:-1], shifted[-1]), middle), load(x, source, ~middle))

    return b.define(element)


@lowers(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)
def reflection_pad(b: Builder, x: View, padding: Sequence[Index]) -> View:
    return _pad(b, x, padding, _reflect)


@lowers(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)
def replication_pad(b: Builder, x: View, padding: Sequence[Index]) -> View:
    return _pad(b, x, padding, _clamp)


@lowers(aten.reflection_pad1d_backward, aten.reflection_pad2d_backward, aten.reflection_pad3d_backward)
def reflection_pad_backward(b: Builder, grad: View, x: View, padding: Sequence[Index]) -> View:
    rank = len(padding) // 2

    def images(i: Index, shift: Index, size: Index, padded: Index) -> list[tuple[Index, Expr]]:
        """The element itself, and its mirror images in the two edges, each of which has no image."""
        places = [(i, 0, size), (-i, 1, size), (2 * (size - 1) - i, 0, size - 1)]
        return [(j + shift, within(i, low, high) & within(j + shift, 0, padded)) for j, low, high in places]

    def folded(source: View, dims: range, at: At) -> Expr:
        total: Expr = const(0, b.dtype.computed_as)
        options = (images(at[d], _shifts(padding)[d], x.shape[d], source.shape[d]) for d in dims)
        for choice in itertools.product(*options):
            indices, masks = zip(*choice)
            if (exists := all_of(masks)) is not FALSE:
                total = total + where(
                    exists, read(source, (*at[: dims[0]], *indices, *at[dims[0] :][len(dims) :]), exists), 0
                )
        return total

    dims = range(-rank, 0)
    while b.on_cpu and rank == 3 and len(dims) > 1:  # nine terms in three passes are quicker than 27 in one
        shape = put(grad.shape, len(x.shape) + dims[0], x.shape[dims[0]])
        part = b.allocate(shape, b.dtype.computed_as, stride_order(b.results[0].strides))
        grad, dims = b.fill(part, partial(folded, grad, dims[:1])), dims[1:]
    return b.define(partial(folded, grad, dims))


@lowers(aten.replication_pad1d_backward, aten.replication_pad2d_backward, aten.replication_pad3d_backward)
def replication_pad_backward(b: Builder, grad: View, x: View, padding: Sequence[Index]) -> View:
    rank = len(padding) // 2

    def update(plane: At, source: At) -> tuple[At, Expr, None]:
        shifted = [i - shift for i, shift in zip(source, _shifts(padding))]
        return tuple(map(_clamp, shifted, x.shape[-rank:])), read(grad, plane + source), None

    return add_into_planes(b, rank, grad.shape[-rank:], update)
