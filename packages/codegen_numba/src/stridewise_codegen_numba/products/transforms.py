"""The three transforms of Winograd's F(4x4, 3x3), on a vector of channels or filters at a time.

The polynomials are evaluated at 0, ±5/8, ±3/2 and infinity, which loses less precision than at small integers.
Steps count bytes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from stridewise_codegen_numba.products.primitives import floats
from stridewise_codegen_numba.vectors.arithmetic import fma
from stridewise_codegen_numba.vectors.extension import primitive
from stridewise_codegen_numba.vectors.lanes import any_lane
from stridewise_codegen_numba.vectors.memory import load, store
from stridewise_codegen_numba.vectors.values import Pointer, Value

__all__ = ["transform_pixels", "transform_sums", "transform_taps"]

_A, _B = 0.625, 1.5


def _pixels(d: Sequence[Value]) -> list[Value]:
    def outer(x: Sequence[Value]) -> Value:
        return fma(x[0], (_A * _B) ** 2, fma(x[2], -(_A**2 + _B**2), x[4]))

    pairs = []
    for point, other in (_A, _B), (_B, _A):
        even, odd = fma(d[2], -(other**2), d[4]), fma(d[1], -(other**2), d[3])
        pairs += [fma(odd, point, even), fma(odd, -point, even)]
    return [outer(d), *pairs, outer(d[1:])]


def _taps(g: Sequence[Value]) -> list[Value]:
    evens = [(point, fma(g[2], point**2, g[0])) for point in (_A, _B)]
    return [g[0], *(fma(g[1], sign * point, even) for point, even in evens for sign in (1, -1)), g[2]]


def _sums(m: Sequence[Value]) -> list[Value]:
    """This also divides by the interpolation's denominators, which the filters are thus spared."""
    a, b = 1 / (2 * _A**2 * (_A**2 - _B**2)), 1 / (2 * _B**2 * (_B**2 - _A**2))
    sum_a, gap_a, sum_b, gap_b = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        fma(sum_a, a, fma(sum_b, b, m[0] * (_A * _B) ** -2)),
        fma(gap_a, a * _A, gap_b * (b * _B)),
        fma(sum_a, a * _A**2, sum_b * (b * _B**2)),
        fma(gap_a, a * _A**3, fma(gap_b, b * _B**3, m[5])),
    ]


def _both_ways(
    transform: Callable[[Sequence[Value]], list[Value]],
    size: int,
    source: Callable[[int], Pointer],
    target: Callable[[int, int], Value],
) -> list[Value]:
    """Transform the columns and then the rows of a square, and store it. Returns what is stored."""
    lanes = source(0).code.machine.vector_bytes // 4
    columns = [transform([load(source(y * size + x), lanes) for y in range(size)]) for x in range(size)]
    stored = []
    for y, row in enumerate(zip(*columns, strict=True)):
        for x, value in enumerate(transform(row)):
            store(floats(target(y, x)), value)
            stored.append(value)
    return stored


@primitive
def transform_pixels(target: Value, point_step: Value, pixels: Pointer, channel: Value) -> None:
    """`pixels` holds the addresses of a square of 6x6."""
    _both_ways(_pixels, 6, lambda n: floats(pixels[n]) + channel, lambda y, x: target + (6 * y + x) * point_step)


@primitive
def transform_taps(target: Value, point_step: Value, source: Value, tap_step: Value) -> None:
    _both_ways(_taps, 3, lambda n: floats(source + n * tap_step), lambda y, x: target + (6 * y + x) * point_step)


@primitive
def transform_sums(target: Value, line_step: Value, pixel_step: Value, source: Value, point_step: Value) -> Value:
    """Returns whether any pixel is not finite."""
    pixels = _both_ways(
        _sums, 6, lambda n: floats(source + n * point_step), lambda y, x: target + y * line_step + x * pixel_step
    )
    return any_lane(sum(pixels[1:], pixels[0]) * 0.0 != 0.0)
