"""Finds attention that is written out, and has its backward pass compute the scores again instead of saving them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.utils.checkpoint import CheckpointPolicy

from stridewise_decomp._torch import (
    OpOverload,
    aten,
    bound_above,
    example_of,
    fake_mode,
    is_backward,
    is_view,
    packet,
)
from stridewise_decomp.operators import restride, uniform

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


def recompute_scores(joint: Graph, is_fused: Callable[[Tensor], bool]) -> None:
    """`is_fused` tells the traced scores that a target would keep out of memory."""
    for found in list(_written_out(joint)):
        scores = found.first.meta["val"]
        if max(map(example_of, _head_sizes(found))) <= _LARGEST_HEAD and is_fused(scores) and _centre_by_result(found):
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
    least = example_of(found.first.meta["val"].shape[-2:].numel())
    nodes, pending = set(found.between), list(found.between - {found.first})
    while pending:
        for source in pending.pop().all_input_nodes:
            is_free = source.meta.get("recompute") is not CheckpointPolicy.MUST_SAVE
            if source not in nodes and is_free and _is_pointwise(source) and (_count(source) or 0) >= least:
                nodes.add(source)
                pending.append(source)
    return nodes


def _centre_by_result(found: _Attention) -> bool:
    """The softmax's gradient sums each row of `weights * their gradient`. `result * its gradient` sums to the same."""
    graph, second = found.first.graph, found.second
    for total in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        if packet(total.meta.get("original_aten")) is not aten._softmax_backward_data:
            continue
        grad, weights = total.args[0].args
        while is_backward(weights) and packet(weights.target) in (aten._to_copy, aten.detach, aten.alias):
            weights = weights.args[0]
        while packet(weights.target) in (aten.detach, aten.alias):
            weights = weights.args[0]
        is_left = second.args[-2] in found.between
        if (
            weights not in found.between
            or len(second.args) != 2
            or not _is_linear(second.args[not is_left], weights, found)
        ):
            continue
        values, path = _base(second.args[is_left]), _path_from_matmul(grad)
        if path and [_base(x) for x in path[0].args].count(values) == 1:
            with graph.inserting_before(total):
                total.replace_all_uses_with(_centres(total, second, is_left, path, values))
            terms = total.args[0]
            graph.erase_node(total)
            if not terms.users:
                graph.erase_node(terms)
            return True
    return False


def _base(node: Any) -> Node:
    return _base(node.args[0]) if is_view(node.target) else node


def _is_linear(node: Any, weights: Node, found: _Attention) -> bool:
    """Whether each element is that of the weights, times something else."""
    if node is weights:
        return True
    moving = [at for at, x in enumerate(node.args) if isinstance(x, Node) and x in found.between]
    operator = packet(node.target)
    if len(moving) != 1 or not node.meta["val"].is_floating_point():
        return False
    keeps = is_view(node.target) or operator in (*_COPIES, aten.mul) or (operator is aten.div and not node.kwargs)
    hides = operator is aten.masked_fill and node.args[2] == 0
    return (
        (keeps or hides)
        and (moving == [0] or operator is aten.mul)
        and _is_linear(node.args[moving[0]], weights, found)
    )


def _path_from_matmul(node: Node) -> list[Any]:
    if node.target in _MATMULS[:2]:
        return [node]
    sources = (x for x in node.all_input_nodes if is_backward(x) and _count(x) == _count(node))
    path = next(filter(None, map(_path_from_matmul, sources)), []) if _is_pointwise(node) else []
    return path and [*path, node]


def _centres(total: Any, second: Any, is_left: bool, path: list[Any], values: Node) -> Node:
    """One for each query, rearranged as the weights' gradient is on its `path`."""
    graph, matmul = total.graph, path[0]

    def call(operator: Any, *args: Any, **kwargs: Any) -> Node:
        node: Node = graph.call_function(operator, args, kwargs)
        node.meta = {key: total.meta[key] for key in ("stack_trace", "partitioner_tag") if key in total.meta}
        with fake_mode(total.meta["val"]):
            node.meta["val"] = operator(*map_arg(args, lambda x: x.meta["val"]), **kwargs)
        return node

    def copy(x: Node) -> Node:
        return call(aten.clone.default, x, memory_format=torch.contiguous_format)

    result = second
    if any(_base(x) is second for x in graph.output_node().all_input_nodes):  # the caller may write to it
        with graph.inserting_after(second):
            returned = copy(second)
        returned.meta = second.meta | {"val": returned.meta["val"]}
        second.replace_all_uses_with(returned, lambda user: user is not returned)
    keys_last = _base(matmul.args[1]) is values
    if keys_last != is_left:
        result = call(aten.transpose.int, result, -2, -1)
    dim = -1 if keys_last else -2
    wide = [call(aten._to_copy.default, x, dtype=total.meta["val"].dtype) for x in (matmul.args[not keys_last], result)]
    sizes: list[Any] = [-1] * matmul.meta["val"].ndim
    sizes[dim] = matmul.meta["val"].shape[dim]
    if not isinstance(sizes[dim], int):
        sizes[dim] = call(aten.sym_size.int, matmul.args[keys_last], len(sizes) + dim)
    centres = call(aten.expand.default, call(aten.sum.dim_IntList, call(aten.mul.Tensor, *wide), [dim], True), sizes)
    for node in path[1:]:
        if is_view(node.target):
            is_reshape = packet(node.target) in (aten.view, aten._unsafe_view)
            centres = call(node.target, copy(centres) if is_reshape else centres, *node.args[1:], **node.kwargs)
    return copy(call(aten.slice.Tensor, centres, total.args[1][0], 0, 1))
