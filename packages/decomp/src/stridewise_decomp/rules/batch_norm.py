"""Batch normalisation, under the many names that it has in ATen."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stridewise_decomp._torch import aten
from stridewise_decomp.layouts import format_of
from stridewise_decomp.registry import decomposes
from stridewise_decomp.rules.common import along, cast, is_empty, plus, times, widen
from stridewise_decomp.rules.norms import Gradients, statistics_dtype


def _all_but_channels(x: Tensor) -> tuple[list[int], int]:
    """The dimensions that statistics are taken over, and how many elements that is."""
    dims = [0, *range(2, x.ndim)]
    return dims, math.prod(x.shape[d] for d in dims)


def _with_running_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, eps: float
) -> tuple[Tensor, ...]:
    rstd = (widen(variance) + eps).rsqrt()
    scale = times(rstd, weight)
    shift = -(mean * scale) if bias is None else bias - mean * scale
    result = cast(widen(x) * along(scale, 1, x.ndim) + along(shift, 1, x.ndim), x.dtype)
    dtype = statistics_dtype(x, weight, bias, mean)
    if x.device.type == "cpu":
        return result, x.new_empty(0, dtype=dtype), x.new_empty(0, dtype=dtype)
    return result, cast(mean, dtype), cast(rstd, dtype)


def _with_batch_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    wide = widen(x)
    variance, mean = torch.var_mean(wide, _all_but_channels(x)[0], correction=0)
    rstd = (variance + eps).rsqrt()
    scaled = (wide - along(mean, 1, x.ndim)) * along(times(rstd, weight), 1, x.ndim)
    return cast(plus(scaled, None if bias is None else along(bias, 1, x.ndim)), x.dtype), mean, rstd, variance


@decomposes(aten._native_batch_norm_legit_functional.default, cpu_layout=format_of(0))
def batch_norm_and_update(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    if not training:
        results = _with_running_statistics(x, weight, bias, running_mean, running_var, eps)
        return *results, running_mean, running_var
    result, mean, rstd, variance = _with_batch_statistics(x, weight, bias, eps)
    count = _all_but_channels(x)[1]
    updates = (running_mean, mean), (running_var, variance * count / (count - 1))
    updated = (cast(widen(old) * (1 - momentum) + new * momentum, old.dtype) for old, new in updates)
    dtype = statistics_dtype(x, weight, bias, running_mean)
    return result, cast(mean, dtype), cast(rstd, dtype), *updated


@decomposes(aten._native_batch_norm_legit.no_stats, cpu_layout=format_of(0))
def batch_norm_without_running_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, training: bool, momentum: float, eps: float
) -> Any:
    if not training or is_empty(x):
        return NotImplemented  # eager's errors
    result, mean, rstd, _ = _with_batch_statistics(x, weight, bias, eps)
    dtype = statistics_dtype(x, weight, bias)
    return result, cast(mean, dtype), cast(rstd, dtype)


@decomposes(aten._native_batch_norm_legit_no_training.default, cpu_layout=format_of(0))
def batch_norm_in_inference(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    return _with_running_statistics(x, weight, bias, running_mean, running_var, eps)


@decomposes(aten.native_batch_norm.default, aten.miopen_batch_norm.default, cpu_layout=format_of(0))
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    if running_mean is None and running_var is None:
        return batch_norm_without_running_statistics(x, weight, bias, training, momentum, eps)
    if training or running_mean is None or running_var is None:
        return NotImplemented  # it writes to its arguments; functionalisation gives the form above
    return _with_running_statistics(x, weight, bias, running_mean, running_var, eps)


def _with_reserve(results: Any, x: Tensor) -> Any:
    """The results with cuDNN's workspace, which our backward pass does not need, in fourth place."""
    if results is NotImplemented:
        return results
    return *results[:3], x.new_empty(0, dtype=torch.uint8), *results[3:]


@decomposes(aten.cudnn_batch_norm.default)
def cudnn_batch_norm(x: Tensor, *others: Any) -> Any:
    return _with_reserve(batch_norm(x, *others), x)


@decomposes(aten._batch_norm_no_update.default, cpu_layout=format_of(0))
def batch_norm_no_update(x: Tensor, *others: Any) -> Any:
    return _with_reserve(batch_norm_in_inference(x, *others), x)


@decomposes(aten._batch_norm_with_update_functional.default, cpu_layout=format_of(0))
def batch_norm_with_update(x: Tensor, *others: Any) -> Any:
    weight, bias, mean, variance, momentum, eps = others
    return _with_reserve(batch_norm_and_update(x, weight, bias, mean, variance, True, momentum, eps), x)


@decomposes(aten.native_batch_norm_backward.default, aten.batch_norm_backward.default, cpu_layout=format_of(1))
def batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor | None,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
    reserve: Tensor | None = None,
) -> Gradients:
    if not training:
        assert running_var is not None
        mean, rstd = running_mean, (widen(running_var) + eps).rsqrt()
    assert mean is not None and rstd is not None
    (dims, count), grad, rstd = _all_but_channels(x), widen(grad), widen(rstd)
    centered = widen(x) - along(mean, 1, x.ndim)
    grad_weight, grad_bias = (grad * centered).sum(dims) * rstd, grad.sum(dims)
    grad_x = None
    if wanted[0]:
        if training:
            slope, offset = along(grad_weight * rstd / count, 1, x.ndim), along(grad_bias / count, 1, x.ndim)
            grad = grad - offset - centered * slope
        grad_x = cast(grad * along(times(rstd, weight), 1, x.ndim), x.dtype)
    dtype = x.dtype if weight is None else weight.dtype
    return (
        grad_x,
        cast(grad_weight, dtype) if wanted[1] else None,
        cast(grad_bias, dtype) if wanted[2] else None,
    )


@decomposes(aten.cudnn_batch_norm_backward.default, aten.miopen_batch_norm_backward.default)
def library_batch_norm_backward(x: Tensor, grad: Tensor, *others: Any) -> Gradients:
    weight, running_mean, running_var, mean, rstd, eps = others[:6]
    return batch_norm_backward(grad, x, weight, running_mean, running_var, mean, rstd, True, eps, [True] * 3)
