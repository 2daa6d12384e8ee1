"""The operators that decomposed graphs hold besides ATen's, with implementations in ATen."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_WORD = 2**32 - 1
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)


@torch.library.custom_op("stridewise::restride", mutates_args=(), tags=(torch.Tag.flexible_layout,))
def _restride(x: Tensor, strides: Sequence[int]) -> Tensor:
    """A copy of `x` with these strides."""
    return x.new_empty_strided(x.shape, strides).copy_(x)


_restride.register_fake(lambda x, strides: x.new_empty_strided(x.shape, strides))
_restride.register_autograd(lambda context, grad: (grad, None))


@torch.library.custom_op("stridewise::uniform", mutates_args=())
def _uniform(seeds: Tensor, which: int, size: Sequence[int], dtype: torch.dtype, by_rows: bool = False) -> Tensor:
    """Numbers in [0, 1) that depend on `seeds[which]` and on their logical position alone.

    `by_rows` is for float32 that is drawn several times over: only each row's key is hashed in full.
    """
    if by_rows:
        rows = torch.arange(math.prod(size[:-1]), device=seeds.device).view(*size[:-1], 1)
        first, second = _threefry(_words(seeds[which]), _words(rows))
        mixed = (first + torch.arange(size[-1], device=seeds.device)) & _WORD
        mixed = ((mixed ^ mixed >> 16) * 0x21F0AAAD) & _WORD
        return ((((mixed ^ mixed >> 15 ^ second) * 0x735A2D97) & _WORD) >> 8).to(dtype) * 2.0**-24
    position = torch.arange(math.prod(size), device=seeds.device).view(tuple(size))
    if dtype == torch.float64:
        first, second = _threefry(_words(seeds[which]), _words(position))
        return ((first << 21) | (second >> 11)).to(dtype) * 2.0**-53
    first, second = _threefry(_words(seeds[which]), _words(position // 2))
    return (torch.where(position % 2 == 0, first, second) >> 8).to(dtype) * 2.0**-24


_uniform.register_fake(lambda seeds, which, size, dtype, by_rows=False: seeds.new_empty(size, dtype=dtype))


@torch.library.custom_op("stridewise::sum_of_bags", mutates_args=())
def _sum_of_bags(table: Tensor, indices: Tensor, edges: Tensor, weights: Tensor | None, padding: int) -> Tensor:
    """For each two neighbouring edges, the weighted sum of the rows that the indices between them name."""
    wide, padding_idx = _summed_as(table), None if padding < 0 else padding
    factors = None if weights is None else weights.to(wide)
    return torch.embedding_bag(table.to(wide), indices, edges, False, 0, False, factors, True, padding_idx)[0]


@_sum_of_bags.register_fake
def _(table: Tensor, indices: Tensor, edges: Tensor, *_: object) -> Tensor:
    return table.new_empty(edges.shape[0] - 1, table.shape[1], dtype=_summed_as(table))


def _summed_as(table: Tensor) -> torch.dtype:
    return torch.promote_types(table.dtype, torch.float32)


def _words(x: Tensor) -> tuple[Tensor, Tensor]:
    return x & _WORD, (x >> 32) & _WORD


def _threefry(key: tuple[Tensor, Tensor], counter: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Threefry-2x32 with 13 rounds, on 32-bit words held in int64."""
    keys = (*key, key[0] ^ key[1] ^ 0x1BD11BDA)
    a, b = (counter[0] + keys[0]) & _WORD, (counter[1] + keys[1]) & _WORD
    for done in range(1, 14):
        bits = _ROTATIONS[(done - 1) % 8]
        a = (a + b) & _WORD
        b = (((b << bits) & _WORD) | (b >> (32 - bits))) ^ a
        if done % 4 == 0:
            turn = done // 4
            a, b = (a + keys[turn % 3]) & _WORD, (b + keys[(turn + 1) % 3] + turn) & _WORD
    return a, b


restride = torch.ops.stridewise.restride.default
uniform = torch.ops.stridewise.uniform.default
sum_of_bags = torch.ops.stridewise.sum_of_bags.default
