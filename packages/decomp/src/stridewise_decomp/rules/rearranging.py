"""Operators that only move elements: copies of views, the gradients of views, and shuffles."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_or_true

from stridewise_decomp._torch import aten, is_channels_last
from stridewise_decomp.layouts import format_of
from stridewise_decomp.orders import rolled_order
from stridewise_decomp.registry import decomposes
from stridewise_decomp.rules.common import cast, widen

# `alias_copy` and `detach_copy` stay whole: as clones they would make the saved values of a `scan` alias its results.
_VIEWS = {
    aten.as_strided_copy.default: aten.as_strided.default,
    aten.diagonal_copy.default: aten.diagonal.default,
    aten.expand_copy.default: aten.expand.default,
    aten.narrow_copy.default: torch.narrow,
    aten.permute_copy.default: aten.permute.default,
    aten.select_copy.int: aten.select.int,
    aten.slice_copy.Tensor: aten.slice.Tensor,
    aten.split_copy.Tensor: aten.split.Tensor,
    aten.split_with_sizes_copy.default: aten.split_with_sizes.default,
    aten.squeeze_copy.default: aten.squeeze.default,
    aten.squeeze_copy.dim: aten.squeeze.dim,
    aten.squeeze_copy.dims: aten.squeeze.dims,
    aten.t_copy.default: aten.t.default,
    aten.transpose_copy.int: aten.transpose.int,
    aten.unbind_copy.int: aten.unbind.int,
    aten.unfold_copy.default: aten.unfold.default,
    aten.unsqueeze_copy.default: aten.unsqueeze.default,
    aten.view_copy.default: torch.reshape,
    aten.view_copy.dtype: aten.view.dtype,
    aten._reshape_copy.default: torch.reshape,
}


def copy_of_view(view: Any, *args: Any, **kwargs: Any) -> Tensor | list[Tensor]:
    seen = view(*args, **kwargs)
    if isinstance(seen, Tensor):
        return seen.clone(memory_format=torch.contiguous_format)
    return [part.clone(memory_format=torch.contiguous_format) for part in seen]


for _copy, _view in _VIEWS.items():
    decomposes(_copy, own_layout=True)(functools.partial(copy_of_view, _view))


def scatter_into_expanded(operator: Any, base: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Eager's result has elements of its own, but some versions of torch trace it with the zero strides of `base`."""
    if not any(guard_or_false(step == 0) and guard_or_true(n > 1) for n, step in zip(base.shape, base.stride())):
        return NotImplemented
    return operator(base.clone(), *args, **kwargs)


for _scatter in aten.slice_scatter.default, aten.select_scatter.default, aten.diagonal_scatter.default:
    decomposes(_scatter, own_layout=True)(functools.partial(scatter_into_expanded, _scatter))


@decomposes(aten.select_backward.default, own_layout=True)
def select_backward(grad: Tensor, sizes: Sequence[int], dim: int, index: int) -> Tensor:
    return grad.new_zeros(sizes).select_scatter(grad, dim, index)


@decomposes(aten.slice_backward.default, own_layout=True)
def slice_backward(grad: Tensor, sizes: Sequence[int], dim: int, start: int, end: int, step: int) -> Tensor:
    return grad.new_zeros(sizes).slice_scatter(grad, dim, start, end, step)


@decomposes(aten.diagonal_backward.default, own_layout=True)
def diagonal_backward(grad: Tensor, sizes: Sequence[int], offset: int, dim1: int, dim2: int) -> Tensor:
    return grad.new_zeros(sizes).diagonal_scatter(grad, offset, dim1, dim2)


@decomposes(aten.unfold_backward.default)
def unfold_backward(grad: Tensor, sizes: Sequence[int], dim: int, size: int, step: int) -> Tensor:
    if not sizes:
        return grad.sum()
    dim %= len(sizes)
    windows = torch.arange(sizes[dim], device=grad.device).unfold(0, size, step)
    wide = widen(grad).movedim(-1, dim + 1)
    return cast(aten.index_put(wide.new_zeros(sizes), [None] * dim + [windows], wide, True), grad.dtype)


@decomposes(aten.diag_embed.default, own_layout=True)
def diag_embed(x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    sizes = list(x.shape[:-1])
    for dim in sorted((dim1 % (x.ndim + 1), dim2 % (x.ndim + 1))):
        sizes.insert(dim, x.shape[-1] + abs(offset))
    return diagonal_backward(x, sizes, offset, dim1, dim2)


@decomposes(aten.stack.default)
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([x.unsqueeze(dim) for x in tensors], dim)


@decomposes(aten.block_diag.default)
def block_diag(tensors: Sequence[Tensor]) -> Tensor:
    blocks = [torch.atleast_2d(x) for x in tensors]
    rows, before, after = [], 0, sum(block.shape[1] for block in blocks)
    for block in blocks:
        after -= block.shape[1]
        rows.append(aten.constant_pad_nd(block, [before, after]))
        before += block.shape[1]
    return torch.cat(rows)


@decomposes(aten.rot90.default)
def rot90(x: Tensor, turns: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    if turns % 2 == 0:
        return x.flip(list(dims)) if turns % 4 else x.clone(memory_format=torch.contiguous_format)
    return x.flip(dims[1] if turns % 4 == 1 else dims[0]).transpose(*dims)


@decomposes(aten.roll.default, cpu_layout=format_of(0))
def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    """Only corrects the strides: on the CPU channels stay last. At a higher rank, the operator is kept."""
    if not dims or x.device.type != "cpu" or not is_channels_last(x):
        return NotImplemented
    if rolled_order(x, (x, shifts, dims), {}) == tuple(range(x.ndim)):
        return NotImplemented
    return x[None, None].roll(list(shifts), [dim % x.ndim + 2 for dim in dims])[0, 0]


@decomposes(aten.channel_shuffle.default, cpu_layout=format_of(0))
def channel_shuffle(x: Tensor, groups: int) -> Tensor:
    return x.view(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]).transpose(1, 2).reshape(x.shape)


@decomposes(aten._chunk_cat.default)
def chunk_cat(tensors: Sequence[Tensor], dim: int, chunks: int) -> Tensor:
    dim %= tensors[0].ndim
    padded = (aten.constant_pad_nd(x, [0, 0] * (x.ndim - dim - 1) + [0, -x.shape[dim] % chunks]) for x in tensors)
    return torch.cat([x.reshape(*x.shape[:dim], chunks, -1) for x in padded], -1)
