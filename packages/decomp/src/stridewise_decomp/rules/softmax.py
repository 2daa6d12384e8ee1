"""Softmax and its relatives."""

import math

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from stridewise_decomp._torch import aten
from stridewise_decomp.layouts import contiguous
from stridewise_decomp.registry import decomposes
from stridewise_decomp.rules.common import cast, is_empty, widen


def _largest(x: Tensor, *dims: int) -> Tensor:
    if is_empty(x):
        return x
    dims = dims or tuple(range(x.ndim))
    for dim in dims if x.ndim else ():
        if not guard_or_false(x.shape[dim] > 0):  # data may leave it empty, which `amax` refuses
            x = aten.constant_pad_nd(x, [0, 0] * (x.ndim - 1 - dim % x.ndim) + [0, 1], -math.inf)
    return x.amax(dims, keepdim=True)


def _normalized_exp(shifted: Tensor, dim: int) -> Tensor:
    weights = shifted.exp()
    return weights * weights.sum(dim, keepdim=True).reciprocal()


@decomposes(aten._softmax.default)
def softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    wide = widen(x)
    result = _normalized_exp(wide - _largest(wide, dim), dim)
    return result if half_to_float else cast(result, x.dtype)


@decomposes(aten._safe_softmax.default)
def safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Softmax, with zeros for a row that is masked entirely."""
    wide = widen(x := cast(x, dtype))
    largest = _largest(wide, dim)
    return cast(_normalized_exp(wide - largest, dim).masked_fill(largest == -math.inf, 0), x.dtype)


@decomposes(aten._log_softmax.default)
def log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    wide = widen(x)
    shifted = wide - _largest(wide, dim)
    result = shifted - shifted.exp().sum(dim, keepdim=True).log()
    return result if half_to_float else cast(result, x.dtype)


@decomposes(aten._softmax_backward_data.default)
def softmax_backward(grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    grad, output = widen(grad), widen(output)
    return cast(output * (grad - (grad * output).sum(dim, keepdim=True)), input_dtype)


@decomposes(aten._log_softmax_backward_data.default, cpu_layout=contiguous)
def log_softmax_backward(grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    grad = widen(grad)
    return cast(grad - widen(output).exp() * grad.sum(dim, keepdim=True), input_dtype)


@decomposes(aten.logsumexp.default)
def logsumexp(x: Tensor, dim: list[int], keepdim: bool = False) -> Tensor:
    dtype = x.dtype if x.is_floating_point() else torch.get_default_dtype()
    wide = widen(cast(x, dtype))
    if is_empty(x):
        return cast(wide.sum(dim, keepdim).log(), dtype)
    largest = _largest(wide, *dim)
    largest = largest.masked_fill(largest.isinf(), 0)
    result = (wide - largest).exp().sum(dim, keepdim=True).log() + largest
    return cast(result if keepdim else result.squeeze(tuple(dim or range(x.ndim))), dtype)
