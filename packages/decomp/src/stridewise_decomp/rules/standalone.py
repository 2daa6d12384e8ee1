"""Operators that ATen does better, for a program that must run without it."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from stridewise_decomp._torch import assume, aten
from stridewise_decomp.registry import STANDALONE, decomposes
from stridewise_decomp.rules.common import cast, count_up_to, is_empty, positions, require, widen
from stridewise_decomp.rules.random import exponential_like
from stridewise_decomp.rules.selections import nonzero_static

replaces = functools.partial(decomposes, table=STANDALONE)


# Sizes that depend on data: a count, which the host reads, and then a scatter.


def _as_size(count: Tensor) -> Any:
    size = count.item()
    assume(size >= 0)
    return size


@replaces(aten.nonzero.default, own_layout=True)
def nonzero(x: Tensor) -> Any:
    count = _as_size((x != 0).sum())
    if is_empty(x) or x.ndim == 0:
        return x.new_zeros((count, x.ndim), dtype=torch.int64)
    return nonzero_static(x, size=count).t().clone(memory_format=torch.contiguous_format).t()


def _has_mask(indices: Sequence[Tensor | None]) -> bool:
    return any(index is not None and index.dtype == torch.bool for index in indices)


def _without_masks(indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [part for x in indices for part in (x.nonzero().unbind(1) if x is not None and _has_mask([x]) else [x])]


@replaces(aten.index.Tensor, own_layout=True)
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    return aten.index.Tensor(x, _without_masks(indices)) if _has_mask(indices) else NotImplemented


@replaces(aten.index_put.default, own_layout=True)
def index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
    is_fill = values.ndim == 0 and sum(index is not None for index in indices) == 1
    if is_fill or not _has_mask(indices):
        return NotImplemented
    return aten.index_put.default(x, _without_masks(indices), values, accumulate)


@replaces(aten.masked_select.default, own_layout=True)
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.take(mask.flatten().nonzero().squeeze(1))


@replaces(aten.repeat_interleave.Tensor, own_layout=True)
def repeated_positions(repeats: Tensor, *, output_size: int | None = None) -> Any:
    require(repeats >= 0, "repeats can not be negative")
    ends, total = repeats.cumsum(0), repeats.sum()
    if output_size is not None:
        require(total == output_size, "output_size is not the sum of repeats")
    return cast(count_up_to(ends, _as_size(total) if output_size is None else output_size), repeats.dtype)


@replaces(aten.bincount.default, own_layout=True)
def bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Any:
    x = cast(x, torch.int64)
    require(x >= 0, "bincount only supports non-negative inputs")
    if weights is None:
        weights = torch.ones_like(x)
    elif weights.dtype != torch.float32:
        weights = cast(weights, torch.float64)
    return weights.new_zeros(_as_size(torch.cat([x + 1, x.new_full([1], minlength)]).max())).index_add(0, x, weights)


@replaces(aten.unique_consecutive.default, own_layout=True)
def runs(x: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None) -> Any:
    if dim is not None or is_empty(x):
        return NotImplemented
    flat = x.flatten()
    is_first = (flat != flat.roll(1)) | (positions(flat, 0) == 0)
    starts, run = is_first.nonzero().squeeze(1), is_first.cumsum(0) - 1
    counts = torch.zeros_like(starts).index_add(0, run, torch.ones_like(run)) if return_counts else run.new_empty(0)
    return flat[starts], run.view(x.shape) if return_inverse else run.new_empty(0), counts


@replaces(aten._unique2.default, own_layout=True)
def unique(x: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False) -> Any:
    if is_empty(x):
        return NotImplemented
    in_order, order = x.flatten().sort()
    values, inverse, counts = runs(in_order, return_inverse, return_counts)
    return values, inverse.scatter(0, order, inverse).view(x.shape) if return_inverse else inverse, counts


# Searching and sampling


@replaces(aten.median.default)
def median(x: Tensor) -> Tensor:
    return x.new_full((), torch.nan) if is_empty(x) and x.is_floating_point() else x.flatten().median(0).values


@replaces(aten.isin.Tensor_Tensor)
def is_among(x: Tensor, candidates: Tensor, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    # Flattening a 0-d tensor would give it a say in the dtype that they are compared in.
    found = (x.unsqueeze(-1) == candidates.flatten()).any(-1) if candidates.ndim else x == candidates
    return ~found if invert else found


@replaces(aten.multinomial.default)
def multinomial(weights: Tensor, count: int, replacement: bool = False, *, generator: Any = None) -> Any:
    if generator is not None:
        return NotImplemented
    weights = widen(weights)
    require((weights >= 0) & (weights < torch.inf), "probability tensor contains either inf, nan or element < 0")
    require(weights.sum(-1) > 0, "invalid multinomial distribution (sum of probabilities <= 0)")
    if guard_or_false(count == 1):
        return (weights / exponential_like(weights)).argmax(-1, keepdim=True)
    if not replacement:
        return (weights / exponential_like(weights)).topk(count).indices
    ends = cast(weights, torch.float64).cumsum(-1)
    drawn = torch.rand([*weights.shape[:-1], count], dtype=ends.dtype, device=ends.device) * ends[..., -1:]
    return torch.searchsorted(ends, drawn, right=True).clamp_max(weights.shape[-1] - 1)


@replaces(aten.randperm.default, own_layout=True)
def randperm(count: int, *, dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> Tensor:
    return cast(torch.rand(count, dtype=torch.float64, device=device).argsort(), dtype)


# Products


@replaces(aten.mm.default, aten.bmm.default, own_layout=True)
def plain_matmul(a: Tensor, b: Tensor) -> Any:
    """Of integers, or with nothing to multiply."""
    if a.is_floating_point() and not (is_empty(a) or is_empty(b)):
        return NotImplemented
    return (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2, dtype=a.dtype).contiguous()


@replaces(aten.convolution.default)
def convolution_3d(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    """A 2-d one of each slice of the result, whose channels are those of all the slices that its taps fall on."""
    if x.ndim != 5:
        return NotImplemented
    stride, padding, dilation, is_transposed, output_padding, groups = settings
    stride, padding, dilation, output_padding = (
        [*n] * (3 // len(n)) for n in (stride, padding, dilation, output_padding)
    )
    (images, _, depth, *plane), taps = x.shape, weight.shape[2]
    reach = dilation[0] * (taps - 1) + 1 - 2 * padding[0]
    slices = (depth - 1) * stride[0] + reach + output_padding[0] if is_transposed else (depth - reach) // stride[0] + 1
    place, offset = torch.arange(slices, device=x.device)[:, None], positions(weight, 2).view(taps) * dilation[0]
    if is_transposed:
        spaced = place + padding[0] - offset
        source = torch.where(spaced % stride[0] == 0, spaced // stride[0], -1)
        weight = weight.transpose(1, 2).flatten(0, 1)
    else:
        source = place * stride[0] - padding[0] + offset
        weight = weight.flatten(1, 2)
    seen = aten._unsafe_index(x, [None, None, source.clamp(0, depth - 1)])
    seen = torch.where(((source >= 0) & (source < depth))[..., None, None], seen, 0)
    seen = seen.transpose(1, 2).reshape(images * slices, -1, *plane)
    flat = stride[1:], padding[1:], dilation[1:], is_transposed, output_padding[1:], groups
    return aten.convolution.default(seen, weight, bias, *flat).unflatten(0, (images, slices)).transpose(1, 2)


# Resizing with antialiasing


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp_min(0)


def _cubic(distance: Tensor) -> Tensor:
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
    return torch.where(distance < 1, near, torch.where(distance < 2, far, 0))


def _antialiased(
    window: Any, radius: int, x: Tensor, size: Sequence[int], align_corners: bool, *scales: float | None
) -> Any:
    """Along each side in turn, a mean under a window that is as much wider as the picture shrinks."""
    if not x.is_floating_point():
        return NotImplemented
    result = widen(x)
    for dim, scale in reversed([*zip((2, 3), (*scales, None, None))]):
        old, new = x.shape[dim], size[dim - 2]
        if guard_or_false(old == new):
            continue
        step: Any = (old - 1) / torch.sym_max(new - 1, 1) if align_corners else 1 / scale if scale else old / new
        step = result.new_full((), 0 if align_corners and guard_or_false(new == 1) else step)
        width = step.clamp_min(1)
        centre = (cast(torch.arange(new, device=x.device), result.dtype)[:, None] + 0.5) * step
        most = (old // torch.sym_max(new - 1, 1) + 1) * 2 * radius + 1
        source = cast(centre - radius * width + 0.5, torch.int64).clamp_min(0) + torch.arange(most, device=x.device)
        is_seen = source < cast(centre + radius * width + 0.5, torch.int64).clamp_max(old)
        weights = torch.where(is_seen, window(((source - centre + 0.5) / width).abs()), 0)
        seen = aten._unsafe_index(result, [*[None] * dim, source.clamp_max(old - 1)])
        shape = (new, most, *[1] * (3 - dim))
        result = torch.where(is_seen.view(shape), seen * (weights / weights.sum(1, keepdim=True)).view(shape), 0)
        result = result.sum(dim + 1)
    return cast(result, x.dtype)


replaces(aten._upsample_bilinear2d_aa.default)(functools.partial(_antialiased, _triangle, 1))
replaces(aten._upsample_bicubic2d_aa.default)(functools.partial(_antialiased, _cubic, 2))
