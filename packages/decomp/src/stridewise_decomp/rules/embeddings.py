"""The gradient of an embedding, and bags of embeddings."""

import math
from typing import Any

import torch
from torch import Tensor

from stridewise_decomp._torch import aten, example_of, untraced
from stridewise_decomp.operators import sum_of_bags
from stridewise_decomp.registry import decomposes
from stridewise_decomp.rules.common import cast, count_up_to, is_empty, positions, require, widen

SUM, MEAN, MAX = range(3)
_LARGE_TABLE = 1 << 22
"""Elements: to fill and to round a smaller one costs less than three more kernels."""


def _add_into_zeros(count: int, rows: Tensor, values: Tensor) -> Tensor:
    """`count` rows of zeros, with each of `values` added to the one that `rows`, of any shape, names."""
    zeros = values.new_zeros(count, *values.shape[rows.ndim :])
    return zeros.index_put((rows,), values, accumulate=True)


@decomposes(aten.embedding_dense_backward.default)
def embedding_backward(grad: Tensor, indices: Tensor, count: int, padding_idx: int, scale_grad_by_freq: bool) -> Tensor:
    wide = widen(grad)
    if scale_grad_by_freq:
        frequencies = _add_into_zeros(count, indices, wide.new_ones(indices.shape))
        wide = wide / aten.index(frequencies, [indices]).unsqueeze(-1)
    if padding_idx >= 0:
        wide = wide.masked_fill((indices == padding_idx).unsqueeze(-1), 0)
    if wide.dtype != grad.dtype and _is_mostly_unused(count, indices, grad.shape[-1]):
        return _add_into_used_rows(count, cast(indices.flatten(), torch.int64), wide.flatten(0, -2), grad.dtype)
    return cast(_add_into_zeros(count, indices, wide), grad.dtype)


def _is_mostly_unused(count: int, indices: Tensor, width: int) -> bool:
    rows, tokens = example_of(count) or 0, example_of(indices.numel()) or 0
    return indices.ndim > 0 and 0 < 2 * tokens < rows and rows * (example_of(width) or 0) >= _LARGE_TABLE


def _add_into_used_rows(count: int, rows: Tensor, values: Tensor, dtype: torch.dtype) -> Tensor:
    """Only the rows that occur get wide sums: each at the last position that names it."""
    places = aten.index(rows.new_zeros(count).scatter_reduce(0, rows, positions(rows, 0), "amax"), [rows])
    sums = aten.index(_add_into_zeros(rows.shape[0], places, values), [places])
    return values.new_zeros(count, values.shape[1], dtype=dtype).index_put((rows,), cast(sums, dtype))


@decomposes(aten.embedding_renorm.default)
def embedding_renorm(table: Tensor, indices: Tensor, limit: float, order: float) -> Tensor:
    rows = widen(aten.index(table, [indices]))
    length = torch.linalg.vector_norm(rows, order, -1, keepdim=True)
    return table.index_put(
        (indices,), cast(rows * torch.where(length > limit, limit / (length + 1e-7), 1), table.dtype)
    )


def _bag_of_each(indices: Tensor, offsets: Tensor, bags: int) -> tuple[Tensor, Tensor]:
    """The bag that each index falls in, and whether it lies past the end of the last one."""
    bag = count_up_to(offsets, indices.shape[0]) - 1
    return bag.clamp(0, bags - 1), bag >= bags


def _largest_in_bags(rows: Tensor, bag: Tensor, skipped: Tensor, bags: int) -> Tensor:
    """For each bag and column, the position of the first largest element; the count if there is none."""
    count, at = rows.shape[0], positions(rows, 0)
    bag, skipped = bag.unsqueeze(1), skipped.unsqueeze(1)

    def per_bag(values: Tensor, identity: float, reduce: str) -> Tensor:
        start = values.new_full((bags, values.shape[1]), identity)
        return start.scatter_reduce(0, bag.expand_as(values), values.masked_fill(skipped, identity), reduce)

    # Eager keeps what it has unless it meets something greater: NaN wins if it comes first, else never.
    is_first = per_bag(at, count, "amin").gather(0, bag) == at
    keys = torch.where(rows.isnan(), torch.where(is_first, math.inf, -math.inf), rows)
    wins = per_bag(keys, -math.inf, "amax").gather(0, bag.expand_as(keys)) == keys
    return per_bag(torch.where(wins, at, count), count, "amin")


def embedding_bag(
    operator: Any,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = SUM,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> Any:
    # The shapes of the three results that serve the backward pass vary with the device and the mode.
    settings = scale_grad_by_freq, mode, sparse, per_sample_weights, include_last_offset, padding_idx
    model, bag_model, size_model, winner_model = untraced(operator, weight, indices, offsets, *settings)
    if indices.ndim != 1 or is_empty(indices) or is_empty(model):
        return NotImplemented
    bags, edges = model.shape[0], torch.cat([offsets, offsets.new_full([1], indices.shape[0])])
    lengths = edges[1:] - edges[:-1]
    if mode == MAX or not weight.is_cpu:  # `sum_of_bags` checks each bag on its way
        require((lengths >= 0) & (offsets[0] == 0), "offsets must start at 0, and neither decrease nor pass the end")
    bag, skipped = _bag_of_each(indices, offsets, bags)
    if padding_idx >= 0:
        skipped = skipped | (indices == padding_idx)
        sizes = _add_into_zeros(offsets.shape[0], bag, cast(~skipped, size_model.dtype))
    else:
        sizes = cast(lengths.masked_fill(positions(lengths, 0) >= bags, 0), size_model.dtype)
    if mode == MAX:
        rows = widen(aten.embedding(weight, indices))
        at = _largest_in_bags(rows, bag, skipped, bags).clamp_max(indices.shape[0] - 1)
        is_vacant = sizes[:bags, None] == 0
        result = rows.gather(0, at).masked_fill(is_vacant, 0)
        winners = cast(aten.index(indices, [at]).masked_fill(is_vacant, 0), winner_model.dtype)
    else:
        if weight.is_cpu:
            result = sum_of_bags(weight, indices, edges[: bags + 1], per_sample_weights, padding_idx)
        else:  # a GPU's kernel would loop over all the indices for each bag
            rows = widen(aten.embedding(weight, indices))
            rows = rows if per_sample_weights is None else rows * per_sample_weights.unsqueeze(1)
            result = _add_into_zeros(bags, bag, rows.masked_fill(skipped.unsqueeze(1), 0))
        result = result / sizes[:bags, None].clamp_min(1) if mode == MEAN else result
        winners = sizes.new_zeros(0 if is_empty(winner_model) else bags)
    bag = cast(bag[:0] if is_empty(bag_model) else bag, bag_model.dtype)
    return cast(result, weight.dtype), bag, sizes[:bags] if size_model.shape[0] == bags else sizes, winners


@decomposes(aten._embedding_bag.default, own_layout=True)
def embedding_bag_for_training(*args: Any) -> Any:
    return embedding_bag(aten._embedding_bag.default, *args)


@decomposes(aten._embedding_bag_forward_only.default, own_layout=True)
def embedding_bag_for_inference(*args: Any) -> Any:
    return embedding_bag(aten._embedding_bag_forward_only.default, *args)


@decomposes(aten._embedding_bag_backward.default)
def embedding_bag_backward(
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bag_of_each: Tensor,
    sizes: Tensor,
    winners: Tensor,
    count: int,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Tensor | None,
    padding_idx: int = -1,
) -> Any:
    if sparse or scale_grad_by_freq or indices.ndim != 1 or is_empty(indices) or is_empty(grad):
        return NotImplemented
    wide, bags = widen(grad), grad.shape[0]
    if mode == MAX:
        wide = wide.masked_fill((sizes[:bags, None] == 0) | (winners < 0), 0)  # a GPU gives -1 where none won
        result = wide.new_zeros(count, grad.shape[1]).scatter_add(0, cast(winners, torch.int64).clamp_min(0), wide)
        return cast(result, grad.dtype)
    bag, is_past = _bag_of_each(indices, offsets, bags)
    rows = aten.embedding(wide / sizes[:bags, None].clamp_min(1) if mode == MEAN else wide, bag)
    rows = rows if per_sample_weights is None else rows * per_sample_weights.unsqueeze(1)
    rows = rows.masked_fill(is_past.unsqueeze(1), 0)
    return cast(embedding_backward(rows, indices, count, padding_idx, False), grad.dtype)


@decomposes(aten._embedding_bag_per_sample_weights_backward.default)
def embedding_bag_weights_backward(
    grad: Tensor,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bag_of_each: Tensor,
    mode: int,
    padding_idx: int = -1,
) -> Any:
    if is_empty(indices) or is_empty(grad):
        return NotImplemented
    bag, is_past = _bag_of_each(indices, offsets, grad.shape[0])
    products = (widen(aten.embedding(grad, bag)) * aten.embedding(weight, indices)).sum(1)
    return cast(products.masked_fill(is_past | (indices == padding_idx), 0), grad.dtype)
