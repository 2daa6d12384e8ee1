"""The two operators that decomposed graphs hold besides ATen's, with implementations in ATen."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


@torch.library.custom_op("stridewise::restride", mutates_args=(), tags=(torch.Tag.flexible_layout,))
def _restride(x: Tensor, strides: Sequence[int]) -> Tensor:
    """A copy of `x` with these strides."""
    return x.new_empty_strided(x.shape, strides).copy_(x)


_restride.register_fake(lambda x, strides: x.new_empty_strided(x.shape, strides))
_restride.register_autograd(lambda context, grad: (grad, None))


@torch.library.custom_op("stridewise::uniform", mutates_args=())
def _uniform(seeds: Tensor, which: int, size: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Numbers in [0, 1) that depend on `seeds[which]` and on their logical position alone."""
    position = torch.arange(math.prod(size), device=seeds.device).view(tuple(size))
    bits = seeds[which] + position * _signed(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ _shift_right(bits, shift)) * _signed(factor)
    digits = 53 if dtype == torch.float64 else 24
    return _shift_right(bits, 64 - digits).to(dtype) * 2.0**-digits


_uniform.register_fake(lambda seeds, which, size, dtype: seeds.new_empty(size, dtype=dtype))


def _signed(word: int) -> int:
    return word - 2**64 if word >= 2**63 else word


def _shift_right(bits: Tensor, count: int) -> Tensor:
    return (bits >> count) & (2 ** (64 - count) - 1)


restride = torch.ops.stridewise.restride.default
uniform = torch.ops.stridewise.uniform.default
