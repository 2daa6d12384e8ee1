"""Layer, RMS, group and weight normalisation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stridewise_decomp._torch import aten
from stridewise_decomp.layouts import contiguous, format_of
from stridewise_decomp.registry import decomposes
from stridewise_decomp.rules.common import cast, is_empty, plus, sum_over, times, widen

Gradients = tuple[Tensor | None, ...]


def statistics_dtype(x: Tensor, *parameters: Tensor | None) -> torch.dtype:
    """The dtype in which eager returns a norm's statistics. On a CPU it is that of the parameters."""
    if x.device.type != "cpu":
        return torch.promote_types(x.dtype, torch.float32)
    return next((p.dtype for p in parameters if p is not None), x.dtype)


def _standardize(x: Tensor, dims: list[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with mean 0 and variance 1 over `dims`; that mean; the reciprocal of that deviation."""
    x = widen(x)
    if is_empty(x):
        mean = x.sum(dims, keepdim=True)
        return x, mean, mean / 0
    variance, mean = torch.var_mean(x, dims, correction=0, keepdim=True)
    rstd = (variance + eps).rsqrt()
    return (x - mean) * rstd, mean, rstd


def _split_dims(x: Tensor, shape: Sequence[int]) -> tuple[list[int], list[int]]:
    dims = list(range(x.ndim))
    return dims[: -len(shape)], dims[-len(shape) :]


@decomposes(aten.native_layer_norm.default)
def layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    normal, mean, rstd = _standardize(x, _split_dims(x, shape)[1], eps)
    dtype = statistics_dtype(x, weight, bias)
    return cast(plus(times(normal, weight), bias), x.dtype), cast(mean, dtype), cast(rstd, dtype)


@decomposes(aten.native_layer_norm_backward.default, cpu_layout=contiguous)
def layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: Sequence[bool],
) -> Gradients:
    outer, inner = _split_dims(x, shape)
    grad, normal = widen(grad), (widen(x) - mean) * rstd
    grad_x = grad_weight = grad_bias = None
    if wanted[0]:
        scaled = times(grad, weight)
        slope = (scaled * normal).mean(inner, keepdim=True)
        grad_x = cast((scaled - scaled.mean(inner, keepdim=True) - normal * slope) * rstd, x.dtype)
    if wanted[1] and weight is not None:
        grad_weight = cast(sum_over(grad * normal, outer), weight.dtype)
    if wanted[2] and bias is not None:
        grad_bias = cast(sum_over(grad, outer), bias.dtype)
    return grad_x, grad_weight, grad_bias


@decomposes(aten._fused_rms_norm.default)
def rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None) -> tuple[Tensor, Tensor]:
    wide = widen(x)
    mean_square = (wide * wide).mean(_split_dims(x, shape)[1], keepdim=True)
    rstd = (mean_square + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return cast(times(wide * rstd, weight), x.dtype), rstd


@decomposes(aten._fused_rms_norm_backward.default)
def rms_norm_backward(
    grad: Tensor, x: Tensor, shape: Sequence[int], rstd: Tensor, weight: Tensor | None, wanted: Sequence[bool]
) -> Gradients:
    outer, inner = _split_dims(x, shape)
    grad, normal = widen(grad), widen(x) * rstd
    grad_x = grad_weight = None
    if wanted[0]:
        scaled = times(grad, weight)
        grad_x = cast((scaled - normal * (scaled * normal).mean(inner, keepdim=True)) * rstd, x.dtype)
    if wanted[1] and weight is not None:
        grad_weight = cast(sum_over(grad * normal, outer), weight.dtype)
    return grad_x, grad_weight


def _in_groups(x: Tensor, batch: int, channels: int, area: int, groups: int) -> Tensor:
    """`x` as (batch, group, channel, *space). Splitting one dimension is a view in any layout."""
    space = x.shape[2:] if x.ndim > 2 else (area,)
    return x.reshape(batch, groups, channels // groups, *space)


def _per_channel(parameter: Tensor | None, grouped: Tensor) -> Tensor | None:
    return None if parameter is None else parameter.view(*grouped.shape[1:3], *[1] * (grouped.ndim - 3))


@decomposes(aten.native_group_norm.default, cpu_layout=format_of(0))
def group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    grouped = _in_groups(x, batch, channels, area, groups)
    normal, mean, rstd = _standardize(grouped, list(range(2, grouped.ndim)), eps)
    result = plus(times(normal, _per_channel(weight, grouped)), _per_channel(bias, grouped))
    dtype = statistics_dtype(x, weight, bias) if x.device.type == "cpu" else x.dtype
    mean, rstd = (cast(statistic, dtype).view(batch, groups) for statistic in (mean, rstd))
    return cast(result, x.dtype).reshape(x.shape), mean, rstd


@decomposes(aten.native_group_norm_backward.default)
def group_norm_backward(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    wanted: Sequence[bool],
) -> Gradients:
    grad, grouped = (_in_groups(widen(t), batch, channels, area, groups) for t in (grad, x))
    mean, rstd = (t.view(batch, groups, *[1] * (grouped.ndim - 2)) for t in (mean, rstd))
    normal, gain = (grouped - mean) * rstd, _per_channel(weight, grouped)
    # All three gradients follow from two sums over each channel of each sample.
    space = list(range(3, grouped.ndim))
    sums = (grad * normal).sum(space, keepdim=True), grad.sum(space, keepdim=True)
    grad_x = None
    if wanted[0]:
        slope, offset = (times(s, gain).sum(2, keepdim=True) / (area * (channels // groups)) for s in sums)
        grad_x = cast((times(grad, gain) - offset - normal * slope) * rstd, x.dtype).reshape(x.shape)
    dtype = mean.dtype if weight is None else weight.dtype
    others = zip(sums, wanted[1:], strict=True)
    return grad_x, *(cast(s.sum(0), dtype).reshape(channels) if needed else None for s, needed in others)


def _sum_but_along(x: Tensor, dim: int) -> Tensor:
    others = [d for d in range(x.ndim) if d != dim]
    return x.sum(others, keepdim=True) if others else x


@decomposes(aten._weight_norm_interface.default)
def weight_norm(direction: Tensor, magnitude: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    wide = widen(direction)
    length = _sum_but_along(wide * wide, dim).sqrt()
    return cast(wide * (magnitude / length), direction.dtype), length.reshape(magnitude.shape)


@decomposes(aten._weight_norm_interface_backward.default)
def weight_norm_backward(
    grad: Tensor, direction: Tensor, magnitude: Tensor, length: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    grad, unit = widen(grad), widen(direction) / length
    parallel = _sum_but_along(grad * unit, dim)
    grad_direction = (grad - unit * parallel) * (magnitude / length)
    return cast(grad_direction, direction.dtype), cast(parallel, magnitude.dtype).reshape(magnitude.shape)
