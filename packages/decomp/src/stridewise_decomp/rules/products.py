"""Products, as `mm`, `bmm`, `addmm` and plain convolutions, which a target may then place as it likes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stridewise_decomp._torch import aten, example_of, untraced
from stridewise_decomp.layouts import in_format_of
from stridewise_decomp.registry import decomposes
from stridewise_decomp.rules.common import HALVES, cast, is_empty, times, widen

# A matrix product of 16-bit floats would be rounded before the rest is added, so those stay whole.
_UNROUNDED = (torch.float32, torch.float64)
_VECTOR_LANES = 8


def _blend(x: Tensor, product: Tensor, beta: float, alpha: float) -> Tensor:
    """`beta * x + alpha * product`. A `beta` of zero ignores even NaN."""
    if not product.is_floating_point():
        beta, alpha = int(beta), int(alpha)
    product = times(product, alpha)
    return cast(product if beta == 0 else times(widen(x), beta) + product, x.dtype)


def _is_multiplied(matrix: Tensor) -> bool:
    """A GPU refuses products of integers, and every device those of bools."""
    return matrix.is_floating_point() or (matrix.is_cpu and matrix.dtype != torch.bool)


def _inner(a: Tensor, b: Tensor) -> Tensor:
    products = widen(a) * b
    return products.sum(-1, dtype=products.dtype)


def _is_matmul(matrix: Tensor, vector: Tensor) -> bool:
    return matrix.is_floating_point() and matrix.dtype == vector.dtype and not is_empty(matrix)


@decomposes(aten.dot.default, aten.vdot.default)
def dot(a: Tensor, b: Tensor) -> Any:
    return cast(_inner(a, b), a.dtype) if _is_multiplied(a) else NotImplemented


@decomposes(aten.mv.default)
def mv(matrix: Tensor, vector: Tensor) -> Any:
    if _is_matmul(matrix, vector):
        return matrix.mm(vector.unsqueeze(1)).squeeze(1)
    return dot(matrix, vector) if matrix.dtype == vector.dtype else NotImplemented


@decomposes(aten.addmv.default)
def addmv(x: Tensor, matrix: Tensor, vector: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    multiply = mv if _is_matmul(matrix, vector) and matrix.dtype in _UNROUNDED else _inner
    return _blend(x, multiply(matrix, vector), beta, alpha) if _is_multiplied(matrix) else NotImplemented


@decomposes(aten.addr.default, cpu_layout=lambda result, args: args[0].expand(result.shape).dim_order())
def addr(x: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    if x.dtype == torch.bool or not x.dtype == a.dtype == b.dtype:
        return NotImplemented
    return _blend(x, widen(a).unsqueeze(1) * b, beta, alpha)


@decomposes(aten.addmm.default)
def addmm(x: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    if (beta == 1 and alpha == 1) or alpha == 0 or a.dtype not in _UNROUNDED:
        return NotImplemented
    return _blend(x, a.mm(b), beta, alpha)


@decomposes(aten.baddbmm.default)
def baddbmm(x: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    return _blend(x, a.bmm(b), beta, alpha) if a.dtype in _UNROUNDED and alpha != 0 else NotImplemented


@decomposes(aten.addbmm.default)
def addbmm(x: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


@decomposes(aten._addmm_activation.default)
def addmm_activation(x: Tensor, a: Tensor, b: Tensor, *, use_gelu: bool = False, **factors: Any) -> Tensor:
    result = torch.addmm(x, a, b, **factors)
    return F.gelu(result, approximate="tanh" if x.is_cuda else "none") if use_gelu else result.relu()


def _embeds_patches(x: Tensor, weight: Tensor, *settings: Any) -> bool:
    """Whether the windows tile the image, and have too few channels to fill a convolution's vectors."""
    stride, padding, dilation, transposed, _, groups = settings
    channels, *window = weight.shape[1:]
    if not all(isinstance(n, int) for n in (*weight.shape, *stride, *padding, *dilation, groups)):
        return False
    is_plain = not transposed and groups == 1 and not any(padding) and set(dilation) == {1} and x.ndim == weight.ndim
    is_fast_as_matmul = x.dtype in HALVES if x.is_cuda else x.dtype == torch.float32
    is_slow = is_fast_as_matmul and channels % _VECTOR_LANES != 0 and len(window) > 1 and math.prod(window) > 1
    is_slow = is_slow and (example_of(x.shape[-1]) or 0) >= 2 * window[-1]
    return is_plain and is_slow and list(stride) == window and x.dtype == weight.dtype and not is_empty(x)


def _patches(x: Tensor, weight: Tensor) -> Tensor:
    """By image and place, each window as a row."""
    for side, length in enumerate(weight.shape[2:], 2):
        x = x.unfold(side, length, length)
    return x.movedim(1, weight.ndim - 1).clone(memory_format=torch.contiguous_format).flatten(weight.ndim - 1)


@decomposes(aten.convolution.default)
def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    """On a GPU, eager adds the bias in a pass of its own. Taken out, it fuses with what follows."""
    if not x.is_cuda or is_empty(weight):
        return NotImplemented
    if bias is not None and bias.dtype == x.dtype:
        return _without_bias(x, weight, *settings) + bias.view(-1, *[1] * (weight.ndim - 2))
    if bias is None and _embeds_patches(x, weight, *settings):
        return _without_bias(x, weight, *settings)
    return NotImplemented


def _without_bias(x: Tensor, weight: Tensor, *settings: Any) -> Any:
    if not _embeds_patches(x, weight, *settings):
        return aten.convolution.default(x, weight, None, *settings)
    patches = _patches(x, weight)
    return patches.flatten(0, -2).mm(weight.flatten(1).t()).view(*patches.shape[:-1], len(weight)).movedim(-1, 1)


@decomposes(aten.convolution_backward.default, own_layout=True)
def convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, *arguments: Any) -> Any:
    """There, the bias's gradient is a plain sum too. That of a weight over patches is a matmul on any device."""
    *settings, wanted = arguments
    by_patches = wanted[1] and not is_empty(weight) and _embeds_patches(x, weight, *settings[1:])
    if not (by_patches or (wanted[2] and grad.is_cuda and not is_empty(weight))):
        return NotImplemented
    gradients: list[Tensor | None] = [None, None, None]
    if any(left := [wanted[0], wanted[1] and not by_patches, False]):
        gradients[:] = aten.convolution_backward.default(grad, x, weight, *settings, left)
    if by_patches:
        rows = grad.movedim(1, -1).flatten(0, -2)
        like = untraced(aten.convolution_backward.default, grad, x, weight, *settings, [False, True, False])[1]
        gradients[1] = in_format_of(like, rows.t().mm(_patches(x, weight).flatten(0, -2)).view(weight.shape))
    if wanted[2]:
        gradients[2] = grad.sum([0, *range(2, grad.ndim)])
    return tuple(gradients)


def _subscripts(a: Tensor, missing: Sequence[Sequence[int]]) -> list[str]:
    """The letters of `trilinear`'s three operands, and of its result."""
    rank = a.ndim + len(missing[0])
    lacking = ({d % rank for d in dims} for dims in missing[:4])
    return ["".join(chr(ord("a") + d) for d in range(rank) if d not in dims) for dims in lacking]


def first_product(a: Tensor, b: Tensor, _: Tensor, *missing: Any) -> dict[str, int]:
    """Of `trilinear`'s arguments: the sizes of `a` times `b`, by the letters of their dimensions."""
    in_a, in_b, in_c, in_result = _subscripts(a, missing)
    sizes = dict(zip(in_a, a.shape)) | dict(zip(in_b, b.shape))
    return {letter: sizes[letter] for letter in sorted(sizes) if letter in in_c + in_result}


@decomposes(aten._trilinear.default)
def trilinear(a: Tensor, b: Tensor, c: Tensor, *missing: Any) -> Tensor:
    """`missing` are the dimensions that each operand lacks, and then those that are summed."""
    in_a, in_b, in_c, in_result = _subscripts(a, missing)
    kept = "".join(first_product(a, b, c, *missing))
    pair = torch.einsum(f"{in_a},{in_b}->{kept}", widen(a), widen(b))
    return cast(torch.einsum(f"{kept},{in_c}->{in_result}", pair, widen(c)), a.dtype)


@decomposes(aten.linalg_cross.default)
def cross(a: Tensor, b: Tensor, *, dim: int = -1) -> Tensor:
    x, y = widen(a), widen(b)
    return cast(x.roll(-1, dim) * y.roll(1, dim) - x.roll(1, dim) * y.roll(-1, dim), a.dtype)
