"""Vector norms, distances and other reductions that are sums and extremes of something."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from stridewise_decomp._torch import aten
from stridewise_decomp.layouts import contiguous
from stridewise_decomp.registry import decomposes
from stridewise_decomp.rules.common import cast, count_up_to, is_empty, positions, widen

Dims = list[int] | None

# Comparing all pairs beats ATen's sorting up to about this many candidates.
_FEW_CANDIDATES = 128


def _norm(x: Tensor, order: float, dims: Dims, keepdim: bool = False) -> Tensor:
    dims = list(dims or range(x.ndim))
    if order == 0:
        return (x != 0).sum(dims, keepdim, dtype=x.dtype)
    if order == 1 or (not is_empty(x) and x.ndim == 0):
        return x.abs().sum(dims, keepdim)
    if order == 2:
        return (x * x).sum(dims, keepdim).sqrt()
    if math.isinf(order) and not is_empty(x):
        return x.abs().amax(dims, keepdim) if order > 0 else x.abs().amin(dims, keepdim)
    if math.isinf(order):
        return x.sum(dims, keepdim)
    return x.abs().pow(order).sum(dims, keepdim).pow(1 / order)


@decomposes(aten.linalg_vector_norm.default)
def vector_norm(
    x: Tensor, order: float = 2, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    x = cast(x, dtype)
    if order != 0 and all(statically_known_true(x.shape[d] == 1) for d in dims or range(x.ndim) if x.ndim):
        order = 1  # the norm of one element does not overflow
    return cast(_norm(widen(x), order, dims, keepdim), x.dtype)


@decomposes(aten.norm.Scalar, aten.norm.ScalarOpt_dim, aten.norm.ScalarOpt_dtype, aten.norm.ScalarOpt_dim_dtype)
def norm(x: Tensor, order: float | None = 2, *others: Any, dtype: torch.dtype | None = None) -> Tensor:
    return vector_norm(x, 2 if order is None else order, *others, dtype=dtype)


@decomposes(aten.dist.default)
def dist(a: Tensor, b: Tensor, order: float = 2) -> Tensor:
    return vector_norm(a - b, order)


@decomposes(aten.renorm.default)
def renorm(x: Tensor, order: float, dim: int, limit: float) -> Tensor:
    wide = widen(x)
    length = _norm(wide, order, [d for d in range(x.ndim) if d != dim % x.ndim], keepdim=True)
    return cast(wide * torch.where(length > limit, limit / (length + 1e-7), 1), x.dtype)


@decomposes(aten._euclidean_dist.default)
def euclidean_distances(a: Tensor, b: Tensor) -> Tensor:
    x, y = widen(a), widen(b)
    squares = (x * x).sum(-1).unsqueeze(-1) + (y * y).sum(-1).unsqueeze(-2)
    return cast((squares - (x @ y.mT) * 2).clamp_min(0).sqrt(), a.dtype)


def _differences(a: Tensor, b: Tensor) -> Tensor:
    return widen(a).unsqueeze(-2) - widen(b).unsqueeze(-3)


def _distance(apart: Tensor, order: float) -> Tensor:
    """Unlike a norm, the count of order 0 is NaN if a difference is."""
    return apart.abs().ceil().clamp_max(1).sum(-1) if order == 0 else _norm(apart, order, [-1])


def _counts_on_gpu(x: Tensor, order: float) -> bool:
    """What that count makes of NaN differs from a CPU's in some versions of torch, so it is left to ATen."""
    return order == 0 and x.is_cuda


@decomposes(aten._cdist_forward.default)
def distances(a: Tensor, b: Tensor, order: float, compute_mode: int | None) -> Any:
    if _counts_on_gpu(a, order):
        return NotImplemented
    # Eager's choice, which shows in the rounding errors.
    if order == 2 and (compute_mode == 1 or (not compute_mode and (a.shape[-2] > 25 or b.shape[-2] > 25))):
        return euclidean_distances(a, b)
    apart = _differences(a, b)
    if math.isinf(order):  # this maximum passes over NaN
        apart = apart.masked_fill(apart.isnan(), 0)
    return cast(_distance(apart, order), a.dtype)


@decomposes(aten._pdist_forward.default)
def distances_between_rows(x: Tensor, order: float = 2) -> Any:
    if is_empty(x) or _counts_on_gpu(x, order):
        return NotImplemented
    count = x.shape[0]
    pairs, rows = count * (count - 1) // 2, positions(x[:, 0], 0)
    starts = rows * (2 * count - 1 - rows) // 2  # where the pairs of each row with the later ones begin
    first = count_up_to(starts, pairs) - 1
    second = positions(first, 0) - starts.index_select(0, first) + first + 1
    return cast(_distance(widen(x.index_select(0, first)) - x.index_select(0, second), order), x.dtype)


@decomposes(aten._cdist_backward.default)
def distances_backward(grad: Tensor, a: Tensor, b: Tensor, order: float, found: Tensor) -> Tensor:
    apart, length = _differences(a, b), widen(found).unsqueeze(-1)
    if order == 0:
        slopes = torch.zeros_like(apart)
    elif order == 1:
        slopes = apart.sign()
    elif math.isinf(order):
        slopes = apart.sign() * (apart.abs() == length)
    else:
        slopes = apart / length if order == 2 else apart.sign() * (apart.abs() / length).pow(order - 1)
        slopes = slopes.masked_fill(apart == 0, 0)
    return cast((slopes * grad.unsqueeze(-1)).sum(-2), a.dtype)


@decomposes(aten.nansum.default)
def nansum(x: Tensor, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    return (x.masked_fill(x.isnan(), 0) if x.is_floating_point() else x).sum(dims, keepdim, dtype=dtype)


@decomposes(aten.count_nonzero.default, aten.count_nonzero.dim_IntList)
def count_nonzero(x: Tensor, dims: int | Dims = None) -> Tensor:
    return (x != 0).sum(dims)


@decomposes(aten.aminmax.default)
def aminmax(x: Tensor, *, dim: int | None = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    dims = [] if dim is None else [dim]
    return x.amin(dims, keepdim), x.amax(dims, keepdim)


@decomposes(aten.trace.default)
def trace(x: Tensor) -> Tensor:
    return x.diagonal().sum()


@decomposes(aten.isin.Tensor_Tensor, cpu_layout=contiguous)
def is_among(x: Tensor, candidates: Tensor, *, assume_unique: bool = False, invert: bool = False) -> Any:
    if not statically_known_true(candidates.numel() <= _FEW_CANDIDATES):
        return NotImplemented
    found = (x.unsqueeze(-1) == candidates.flatten()).any(-1)
    return ~found if invert else found


@decomposes(aten.isin.Tensor_Scalar, cpu_layout=contiguous)
def is_scalar(x: Tensor, candidate: float, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    return x != candidate if invert else x == candidate


@decomposes(aten.isin.Scalar_Tensor)
def scalar_is_among(x: float, candidates: Tensor, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    return (candidates != x).all() if invert else (candidates == x).any()
