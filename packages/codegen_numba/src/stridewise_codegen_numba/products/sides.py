"""What the kinds of convolution share. The routines know only 2-d ones, so a 1-d one is a single line."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TypeVar

from stridewise_codegen_numba.products.descriptions import strides_of
from stridewise_codegen_numba.products.entry import Entry, Field
from stridewise_ir import Convolution, DType, Index, Kernel, Tile

_Tile = TypeVar("_Tile", bound=Tile)


def in_two_dimensions(form: Convolution, first: Tile, second: Tile) -> tuple[Convolution, Tile, Tile]:
    if len(form.stride) == 2:
        return form, first, second
    form = Convolution((1, *form.stride), (0, *form.padding), (1, *form.dilation), form.groups, form.kind)
    return form, as_one_line(first), as_one_line(second)


def as_one_line(x: _Tile) -> _Tile:
    return replace(x, shape=two_sides(x.shape), strides=(*x.strides[:2], 0, x.strides[2]))


def two_sides(shape: Sequence[Index]) -> tuple[Index, ...]:
    return *shape[:2], *([1] if len(shape) == 3 else []), *shape[2:]


def on_own_axes(kernel: Kernel, at: Sequence[Index]) -> tuple[Index, ...]:
    return tuple(at) if len(kernel.outer) == 4 else (*at[:2], at[3])


def side_record(entry: Entry, form: Convolution, d: int, image: Tile, right: Tile, places: Index, taps: Index) -> str:
    """`right` is the weight, or the gradient of the result."""
    stride, dilation = form.stride[d], form.dilation[d]
    is_transposed, common = form.kind == "transposed", math.gcd(stride, dilation)
    return entry.record(
        "Side",
        size=image.shape[2 + d],
        places=places,
        taps=taps,
        stride=stride,
        padding=form.padding[d],
        dilation=dilation,
        pixel_stride=strides_of(image)[2 + d] * image.pointer.dtype.itemsize,
        right_stride=strides_of(right)[2 + d] * right.pointer.dtype.itemsize,
        phases=stride if is_transposed else 1,
        tap_period=stride // common if is_transposed else 1,
        tap_shift=-dilation // common if is_transposed else dilation,
    )


def convolution_record(entry: Entry, sides: Sequence[str], image: Tile, right_stride: Index, **fields: Field) -> str:
    assert image.pointer.dtype is DType.FLOAT32
    assert not fields["is_depthwise"] or image.strides[1] == 1
    return entry.record(
        "Convolution",
        down=sides[0],
        across=sides[1],
        image_stride=strides_of(image)[0] * image.pointer.dtype.itemsize,
        right_stride=right_stride,
        **fields,
    )


def even_span(total: int, most: int, unit: int) -> int:
    return unit * math.ceil(total / math.ceil(total / max(most, unit)) / unit)


def one_stride(shape: Sequence[Index], strides: Sequence[Index]) -> Index | None:
    """The stride with which these dimensions can be walked as one, if there is such."""
    long = [(n, stride) for n, stride in zip(shape, strides, strict=True) if n != 1]
    if any(outer != n * inner for (_, outer), (n, inner) in pairwise(long)):
        return None
    return long[-1][1] if long else 1
