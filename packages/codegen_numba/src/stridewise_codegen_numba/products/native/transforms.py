"""The three transforms of Winograd's F(2x2, 3x3), on a vector of channels or filters at a time.

Each result is made only of the pixels in its own window, by sums, differences and, last of all, halving.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from stridewise_codegen_numba.products.native.intrinsics import load_floats
from stridewise_codegen_numba.vectors.annotations import Floats, Int, Words
from stridewise_codegen_numba.vectors.arithmetic import absolute, fma, where
from stridewise_codegen_numba.vectors.extension import primitive
from stridewise_codegen_numba.vectors.lanes import any_lane
from stridewise_codegen_numba.vectors.memory import pointer, store
from stridewise_codegen_numba.vectors.values import Address, Value, float32

_LARGEST_TRUSTED = 2.0**23
"""Beyond this, the transformed sums may round whole numbers, or overflow, where the direct sum does not."""


def _pixels(d: Sequence[Value]) -> list[Value]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]]


def _taps(g: Sequence[Value]) -> list[Value]:
    ends = g[0] + g[2]
    return [g[0], ends + g[1], ends - g[1], g[2]]


def _sums(m: Sequence[Value]) -> list[Value]:
    return [fma(m[1] + m[2], 0.5, m[0]), fma(m[1] - m[2], 0.5, m[3])]


def _sizes(m: Sequence[Value]) -> list[Value]:
    middle = m[1] + m[2]
    return [middle + m[0], middle + m[3]]


def _load_square(size: int, source: Callable[[int], Address]) -> list[Value]:
    return [load_floats(source(n)) for n in range(size * size)]


def _both_ways(transform: Callable[[Sequence[Value]], list[Value]], square: Sequence[Value]) -> list[Value]:
    """Transform the columns and then the rows of a square."""
    size = math.isqrt(len(square))
    columns = [transform(square[x::size]) for x in range(size)]
    return [value for row in zip(*columns, strict=True) for value in transform(row)]


@primitive
def transform_pixels(target: Floats, point_stride: Int, pixels: Words, channel: Int) -> None:
    """`pixels` holds the addresses of a square of 4x4."""
    square = _load_square(4, lambda n: pointer(pixels[n], float32) + channel)
    for point, value in enumerate(_both_ways(_pixels, square)):
        store(target + point * point_stride, value)


@primitive
def transform_taps(target: Floats, point_stride: Int, source: Floats, tap_stride: Int) -> None:
    for point, value in enumerate(_both_ways(_taps, _load_square(3, lambda n: source + n * tap_stride))):
        store(target + point * point_stride, value)


@primitive
def transform_sums(target: Floats, line_stride: Int, pixel_stride: Int, source: Floats, point_stride: Int) -> Int:
    """A result whose own terms are too large, or not finite, is written as NaN. Returns whether there is one."""
    sums = _load_square(4, lambda n: source + n * point_stride)
    trusted = [size < _LARGEST_TRUSTED for size in _both_ways(_sizes, [absolute(m) for m in sums])]
    for n, value in enumerate(_both_ways(_sums, sums)):
        store(target + n // 2 * line_stride + n % 2 * pixel_stride, where(trusted[n], value, math.nan))
    return any_lane(~(trusted[0] & trusted[1] & trusted[2] & trusted[3]))
