"""Helpers that add no node to the graph when there is nothing to do."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from stridewise_decomp._torch import aten

HALVES = (torch.float16, torch.bfloat16)


def cast(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return x if dtype in (None, x.dtype) else aten._to_copy.default(x, dtype=dtype)


def widen(x: Tensor) -> Tensor:
    """`x` in the dtype that arithmetic on it uses."""
    return cast(x, torch.float32) if x.dtype in HALVES else x


def times(x: Tensor, factor: Tensor | float | None) -> Tensor:
    """`x * factor`, where no factor and a factor of one both mean `x`."""
    return x if factor is None or (isinstance(factor, int | float) and factor == 1) else x * factor


def plus(x: Tensor, term: Tensor | None) -> Tensor:
    return x if term is None else x + term


def is_empty(x: Tensor) -> bool:
    return guard_or_false(x.numel() == 0)


def sum_over(x: Tensor, dims: Sequence[int]) -> Tensor:
    """Like `x.sum(dims)`, except that no dimensions mean none, not all."""
    return x.sum(list(dims)) if dims else x


def along(vector: Tensor, dim: int, rank: int) -> Tensor:
    """A vector as a view that broadcasts along dimension `dim` of a tensor of this rank."""
    shape = [vector.numel()] + [1] * (rank - dim - 1)
    return vector if vector.ndim == len(shape) == 1 else vector.reshape(shape)


def positions(x: Tensor, dim: int) -> Tensor:
    """Each element's index along `dim`, in a shape that broadcasts against `x`."""
    return along(torch.arange(x.shape[dim], device=x.device), dim % x.ndim, x.ndim)


def require(condition: Tensor, message: str) -> None:
    """Fail at run time unless the condition holds for every element."""
    aten._assert_async.msg(condition.all(), message)


def count_up_to(marks: Tensor, length: int) -> Tensor:
    """For each position below `length`, how many of `marks` are no greater. A mark beyond `length` is an error."""
    return marks.new_zeros(length + 1).index_add(0, marks, torch.ones_like(marks))[:-1].cumsum(0)
