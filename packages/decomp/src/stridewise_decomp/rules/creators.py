"""Tensors that are made from little or nothing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stridewise_decomp._torch import aten
from stridewise_decomp.registry import decomposes
from stridewise_decomp.rules.common import cast, widen


@decomposes(aten.affine_grid_generator.default)
def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
    wide, space = widen(theta), size[2:]
    columns = wide.view(size[0], *[1] * len(space), len(space), len(space) + 1).unbind(-1)
    grid = columns[-1]
    for axis, count in enumerate(reversed(space)):
        # Rounded as in eager. The identity puts each point on a pixel's centre, where the slope of sampling jumps.
        at = torch.linspace(-1 if count > 1 else 0, 1, count, dtype=wide.dtype, device=theta.device)
        at = at if align_corners else at * (count - 1) / count
        grid = grid + at.view(count, *[1] * (axis + 1)) * columns[axis]
    return cast(grid, theta.dtype)


@decomposes(aten._efficientzerotensor.default, own_layout=True)
def zeros_without_memory(size: Sequence[int], **settings: Any) -> Tensor:
    return torch.zeros(size, **settings)


@decomposes(aten.logspace, own_layout=True)
def logspace(
    start: Any, end: Any, steps: int, base: float = 10.0, *, dtype: torch.dtype | None = None, **settings: Any
) -> Any:
    dtype = dtype or torch.get_default_dtype()
    if dtype not in (torch.float32, torch.float64) or isinstance(start, complex) or isinstance(end, complex):
        return NotImplemented  # eager's results in other dtypes depend on how it rounds on the way
    return torch.pow(base, torch.linspace(start, end, steps, dtype=dtype, **settings))
