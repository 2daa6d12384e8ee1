"""Finds attention that is written out, and has its backward pass compute the scores again instead of saving them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from stridewise_decomp._torch import (
    OpOverload,
    aten,
    bound_above,
    example_of,
    is_backward,
    is_view,
    packet,
)
from stridewise_decomp.operators import restride, uniform
from stridewise_decomp.softmax_centres import centre_by_result

_MATMULS = aten.bmm.default, aten.mm.default, aten.baddbmm.default, aten.addmm.default
_COPIES = aten._to_copy, aten.clone, packet(restride)
_PATTERNS = (
    *(aten.masked_fill, aten.tril, aten.triu, aten.copy, aten.fill, packet(uniform)),
    *(aten.full, aten.ones, aten.zeros, aten.full_like, aten.ones_like, aten.zeros_like, aten.new_ones, aten.new_zeros),
)
_LARGEST_HEAD = 256
_LONG = 1 << 10
"""What a dynamic length may well become."""


@dataclass(frozen=True)
class _Attention:
    first: Any
    second: Any
    """The two matmuls."""
    between: set[Node]
    statistics: list[Node]


def bound_sizes_of_tiles(graph: Graph) -> None:
    """A GPU's registers hold a whole head, and a block mask's blocks decide the tiles. So guard both sizes."""
    for node in graph.nodes:
        if getattr(node.target, "__name__", "") == "flex_attention":
            for size in node.args[4][-3:-1]:
                int(size.meta["val"] if isinstance(size, Node) else size)
    for found in _written_out(graph):
        for size in _head_sizes(found):
            bound_above(size, 1 << max(example_of(size) - 1, 63).bit_length())


def recompute_scores(joint: Graph, is_fused: Callable[[Tensor, int], bool]) -> None:
    """`is_fused` tells the traced scores that a target would keep out of memory."""
    for found in list(_written_out(joint)):
        scores, head = found.first.meta["val"], max(map(example_of, _head_sizes(found)))
        if head <= _LARGEST_HEAD and is_fused(scores, head) and centre_by_result(found.between, found.second):
            for node in _with_masks(found):
                node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
                if node.target is uniform and node.meta["val"].dtype is torch.float32 and node.meta["val"].ndim > 1:
                    node.args = *node.args[:4], True
            for node in found.statistics:
                node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def _count(node: Node) -> int | None:
    value = node.meta.get("val")
    return example_of(value.numel()) if isinstance(value, Tensor) else None


def _is_pointwise(node: Node) -> bool:
    target = node.target
    if not isinstance(target, OpOverload) or torch.Tag.nondeterministic_seeded in target.tags or not _count(node):
        return False
    return torch.Tag.pointwise in target.tags or is_view(target) or packet(target) in (*_COPIES, *_PATTERNS)


def _head_sizes(found: _Attention) -> list[Any]:
    left, right = (x.meta["val"] for x in found.second.args[-2:])
    return [
        found.first.args[-1].meta["val"].shape[-2],
        right.shape[-1] if found.second.args[-2] in found.between else left.shape[-2],
    ]


def _written_out(graph: Graph) -> Iterator[_Attention]:
    for first in graph.nodes:
        if first.target in _MATMULS and not is_backward(first) and _count(first):
            depth = example_of(first.args[-1].meta["val"].shape[-2])
            m, n = (x if isinstance(x, int) else max(example_of(x), _LONG) for x in first.meta["val"].shape[-2:])
            is_large = depth is not None and min(m, n, depth) > 1 and 2 * m * n >= (m + n) * depth
            if is_large and (found := _after(first)) and None not in map(example_of, _head_sizes(found)):
                yield found


def _after(first: Node) -> _Attention | None:
    """All that reads the scores in the forward pass must be pointwise, a softmax, or one more matmul."""
    between, ends, pending = {first}, set(), [first]
    while pending:
        for user in pending.pop().users:
            if user in between or is_backward(user) or packet(user.target) in (aten.sym_size, aten.sym_stride):
                continue
            if _is_pointwise(user) and _count(user) == _count(first):
                between.add(user)
                pending.append(user)
            else:
                ends.add(user)
    statistics = [x for x in sorted(ends) if packet(x.meta.get("original_aten")) in (aten._softmax, aten._safe_softmax)]
    matmuls = [x for x in ends if x.target in _MATMULS and len(between.intersection(x.args[-2:])) == 1]
    return (
        _Attention(first, matmuls[0], between, statistics)
        if (len(statistics), len(matmuls), len(ends)) == (2, 1, 3)
        else None
    )


def _with_masks(found: _Attention) -> set[Node]:
    """The scores at each step, and what is computed for them that has as many elements as one head's."""
    least = example_of(math.prod(found.first.meta["val"].shape[-2:]))
    nodes, pending = set(found.between), list(found.between - {found.first})
    while pending:
        for source in pending.pop().all_input_nodes:
            is_free = source.meta.get("recompute") is not CheckpointPolicy.MUST_SAVE
            if source not in nodes and is_free and _is_pointwise(source) and (_count(source) or 0) >= least:
                nodes.add(source)
                pending.append(source)
    return nodes
