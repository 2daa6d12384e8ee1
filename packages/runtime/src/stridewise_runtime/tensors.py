"""Copies and views that give a tensor the memory which kernels take for granted."""

from collections.abc import Sequence
from typing import Any

import torch

from ._torch import is_lazy, reinterpret


def span_bytes(tensor: torch.Tensor) -> int:
    """From the first element to the last, gaps included."""
    if tensor.is_contiguous():
        return tensor.nbytes
    return (1 + sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride()))) * tensor.itemsize


def require_memory(*tensors: torch.Tensor) -> None:
    for x in tensors:
        if x.numel() and x.data_ptr() == x.storage_offset() * x.itemsize:
            raise RuntimeError(
                f"a {x.dtype} tensor of shape {list(x.shape)} has no memory behind it, as when its storage is freed"
            )


def retype(
    tensor: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int, dtype: torch.dtype
) -> torch.Tensor:
    """A view of another dtype. `offset` counts its elements, from the tensor's first."""
    start, misaligned = divmod(int(tensor.storage_offset()) * tensor.itemsize, dtype.itemsize)
    if misaligned:
        raise RuntimeError(f"a storage offset of {tensor.storage_offset()} cannot be viewed as {dtype}")
    view = torch.empty(0, dtype=dtype, device=tensor.device)
    return view.set_(tensor.untyped_storage(), start + offset, shape, strides)


def conform(result: Any, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype | None = None) -> Any:
    """A call's result, with the strides that were traced.

    With `dtype`, its memory will be read by address, so it must be all that was traced. Otherwise only operators
    see it, and some of those hand each other placeholders that their tracing rules describe loosely.
    """
    if result is None or result.shape != shape or (dtype is not None and result.dtype is not dtype):
        if dtype is None:
            return result
        got = result if result is None else f"{result.dtype} {list(result.shape)}"
        raise RuntimeError(f"an operator returned {got}, but its fake implementation gives {dtype} {list(shape)}")
    if dtype is not None:
        result = resolved(result)
    actual = result.stride()
    if actual == strides:
        return result
    if 0 in shape or all(n == 1 or a == b for n, a, b in zip(shape, actual, strides)):
        return reinterpret(result, shape, strides, 0)
    copy = torch.empty_strided(shape, strides, dtype=result.dtype, device=result.device)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    copy[distinct].copy_(result[distinct])
    return copy


def resolved(tensor: torch.Tensor) -> torch.Tensor:
    """The same values and strides, in memory that holds those values."""
    if not is_lazy(tensor):
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def cloned(values: Sequence[Any]) -> list[Any]:
    return [x.clone() if isinstance(x, torch.Tensor) else x for x in values]


def stacked(turns: Sequence[Sequence[torch.Tensor]]) -> list[torch.Tensor]:
    """For each value that a loop carries, what it was after each turn."""
    return [torch.stack(values) for values in zip(*turns)]


def padded_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides, which has the gap after its last row too."""
    memory, span = tensor.new_empty(_count_with_last_gap(tensor)), span_bytes(tensor) // tensor.itemsize
    memory[:span] = reinterpret(tensor, (span,), (1,), 0)
    return reinterpret(memory, tuple(tensor.shape), tensor.stride(), 0)


def owns_last_gap(tensor: torch.Tensor) -> bool:
    """Whether its storage is just the tensor and its gaps. In a larger one, they may hold somebody's data."""
    nbytes = _count_with_last_gap(tensor) * tensor.itemsize
    return int(tensor.storage_offset()) == 0 and tensor.untyped_storage().nbytes() == nbytes


def with_last_gap(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor with padded rows, all of whose padding may be overwritten."""
    return tensor if owns_last_gap(tensor) else padded_copy(tensor)


def _count_with_last_gap(tensor: torch.Tensor) -> int:
    reaches = (n * stride for n, stride in zip(tensor.shape, tensor.stride()))
    return max([span_bytes(tensor) // tensor.itemsize, *reaches])
