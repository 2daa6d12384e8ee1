"""What a convolution means, in NumPy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .kernel import Convolution


@np.errstate(all="ignore")
def convolve(form: Convolution, first: Any, second: Any, shape: Sequence[int]) -> Any:
    """The result of that shape, a tap at a time."""
    result = np.zeros(shape)
    x, weight, y = {
        "forward": (first, second, result),
        "transposed": (result, second, first),
        "weight_gradient": (first, result, second),
    }[form.kind]

    def grouped(array: Any, dimension: int) -> Any:
        return np.stack(np.split(array, form.groups, dimension))

    for tap in np.ndindex(weight.shape[2:]):
        sides = [_pairs(form, d, tap[d], x.shape[2 + d], y.shape[2 + d]) for d in range(len(tap))]
        pixels, places = (x[..., *(side[0] for side in sides)], y[..., *(side[1] for side in sides)])
        taps = weight[..., *tap]
        xs, ws, ys = grouped(pixels, 1), grouped(taps, 0), grouped(places, 1)
        if form.kind == "forward":
            places += np.concatenate(np.einsum("gnc...,goc->gno...", xs, ws), 1)
        elif form.kind == "transposed":
            pixels += np.concatenate(np.einsum("gno...,goc->gnc...", ys, ws), 1)
        else:
            side = "hw"[: len(tap)]
            taps += np.concatenate(np.einsum(f"gno{side},gnc{side}->goc", ys, xs))
    return result


def _pairs(form: Convolution, side: int, tap: int, pixels: int, places: int) -> tuple[slice, slice]:
    """The pixels and the places that a tap joins, along one side."""
    stride, offset = form.stride[side], tap * form.dilation[side] - form.padding[side]
    first = max(0, -(offset // stride))
    last = max(first, min(places, -((offset - pixels) // stride)))
    return slice(first * stride + offset, last * stride + offset, stride), slice(first, last)
