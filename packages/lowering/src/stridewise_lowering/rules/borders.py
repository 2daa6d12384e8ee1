"""Padding by reflection and by replication, and their gradients."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from stridewise_ir import (
    FALSE,
    TRUE,
    Expr,
    Index,
    View,
    all_of,
    const,
    larger,
    load,
    nonnegative,
    smaller,
    stride_order,
    where,
    within,
)

from .._torch import aten
from ..builder import At, Builder, put, read
from ..registry import lowers
from .windows import add_into_planes

_MOST_TERMS = 16
"""For each element of a gradient. A CPU sums more than these in a pass for each dimension."""

_Images: TypeAlias = list[tuple[Index, Expr]]
"""Positions in a padded dimension, each with the test of whether it holds a given element."""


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


def _folded(b: Builder, grad: View, images: Sequence[Callable[[Index], _Images]]) -> View:
    """Each element's sum over its images in the padded tensor. `images` has a function for each padded dimension."""

    def element(source: View, dims: range, at: At) -> Expr:
        total: Expr = const(0, b.dtype.computed_as)
        options = ([(j, holds & within(j, 0, source.shape[d])) for j, holds in images[d](at[d])] for d in dims)
        for choice in itertools.product(*options):
            indices, masks = zip(*choice)
            if (exists := all_of(masks)) is not FALSE:
                place = (*at[: dims[0]], *indices, *at[dims[0] :][len(dims) :])
                total = total + where(exists, read(source, place, exists), 0)
        return total

    dims = range(-len(images), 0)
    while b.on_cpu and len(dims) > 1 and math.prod(len(images[d](0)) for d in dims) > _MOST_TERMS:
        shape = put(grad.shape, len(b.shape) + dims[0], b.shape[dims[0]])
        part = b.allocate(shape, b.dtype.computed_as, stride_order(b.results[0].strides))
        grad, dims = b.fill(part, partial(element, grad, dims[:1])), dims[1:]
    return b.define(partial(element, grad, dims))


@lowers(aten.reflection_pad1d_backward, aten.reflection_pad2d_backward, aten.reflection_pad3d_backward)
def reflection_pad_backward(b: Builder, grad: View, x: View, padding: Sequence[Index]) -> View:
    def images(shift: Index, size: Index, i: Index) -> _Images:
        """The element itself, and its mirror images in the two edges, each of which has no image."""
        places = [(i, 0, size), (-i, 1, size), (2 * (size - 1) - i, 0, size - 1)]
        return [(j + shift, within(i, low, high)) for j, low, high in places]

    sizes = x.shape[-(len(padding) // 2) :]
    return _folded(b, grad, [partial(images, *pair) for pair in zip(_shifts(padding), sizes)])


@lowers(aten.replication_pad1d_backward, aten.replication_pad2d_backward, aten.replication_pad3d_backward)
def replication_pad_backward(b: Builder, grad: View, x: View, padding: Sequence[Index]) -> View:
    rank = len(padding) // 2

    def images(before: int, after: int, size: Index, i: Index) -> _Images:
        front = [(j, nonnegative(-i)) for j in range(before)]
        return [*front, (i + before, TRUE), *((before + size + j, nonnegative(i + 1 - size)) for j in range(after))]

    def update(plane: At, source: At) -> tuple[At, Expr, None]:
        shifted = [i - shift for i, shift in zip(source, _shifts(padding))]
        return tuple(map(_clamp, shifted, x.shape[-rank:])), read(grad, plane + source), None

    thin = [margin for margin in padding if isinstance(margin, int) and 2 * margin < _MOST_TERMS]
    if not b.on_cpu or len(thin) < len(padding):
        return add_into_planes(b, rank, grad.shape[-rank:], update)
    return _folded(b, grad, [partial(images, *each) for each in zip(thin[-2::-2], thin[::-2], x.shape[-rank:])])
