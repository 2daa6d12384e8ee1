"""The calls that ATen runs faster, or in less memory, than their decompositions do.

Only a program that has no ATen decomposes them. `python -m benchmarks.operators` shows what each is worth.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from stridewise_decomp._torch import OpOverload, aten, example_of, is_known_contiguous, parameters
from stridewise_decomp.rules.embeddings import SUM
from stridewise_decomp.rules.products import first_product

_TABLE_BEYOND_TLB = 1 << 21
_FEW_CLASSES = 16
_MOST_STORED = 1 << 22
"""Elements of a temporary that ATen does without: positions of all pairs, ranks of all elements, or products."""


def _is_on_gpu(x: Tensor, *_: Any) -> bool:
    """These end a loop where the data say so, or pack results, and a generated kernel for a GPU does neither."""
    return x.is_cuda


def _has_many_classes_on_gpu(x: Tensor, *_: Any) -> bool:
    return x.is_cuda and x.ndim > 0 and (example_of(x.shape[-1]) or 0) > _FEW_CLASSES


def _is_plain_sum_of_bags(table: Tensor, *args: Any) -> bool:
    """Such sums from a large table wait for its pages. ATen's shorter loop on a CPU has more of those in flight."""
    given: dict[str, Any] = dict(zip(parameters(aten._embedding_bag_forward_only.default), (table, *args)))
    is_plain = given.get("mode", SUM) == SUM and given.get("per_sample_weights") is None
    is_plain = is_plain and given.get("padding_idx", -1) < 0 and table.dtype == torch.float32
    is_large = (example_of(table.numel()) or 0) >= _TABLE_BEYOND_TLB
    return table.is_cpu and is_plain and is_large and is_known_contiguous(table)


def _may_be_many(stored: int) -> bool:
    return not statically_known_true(stored <= _MOST_STORED)


FASTER_IN_ATEN: dict[OpOverload, Callable[..., bool]] = {
    aten._embedding_bag.default: _is_on_gpu,
    aten._embedding_bag_forward_only.default: lambda *args: _is_on_gpu(*args) or _is_plain_sum_of_bags(*args),
    aten._trilinear.default: lambda *args: _may_be_many(math.prod(first_product(*args).values())),
    aten._pdist_forward.default: lambda *args: _may_be_many(args[0].shape[0] ** 2),
    aten.nonzero_static.default: lambda *args: _is_on_gpu(*args) or _may_be_many(args[0].numel()),
    aten.repeat_interleave.Tensor: _is_on_gpu,
    aten.multilabel_margin_loss_forward.default: _has_many_classes_on_gpu,
    aten.multilabel_margin_loss_backward.default: lambda grad, x, *_: _has_many_classes_on_gpu(x),
}
"""Each test gets the positional arguments."""
