"""The softmax's gradient sums each row of `weights * their gradient`. `result * its gradient` sums to the same.

That needs no pass over the scores. It holds if the weights are only scaled and rearranged on their way into a matmul
that sums along the softmax, and if their gradient comes back by just that way.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from stridewise_decomp._torch import aten, fake_mode, is_backward, is_view, packet, real_tensors
from stridewise_decomp.operators import restride

_KEEP_THE_ORDER = (
    *(aten.view, aten._unsafe_view, aten.expand, aten.squeeze, aten.unsqueeze, aten.detach, aten.alias),
    *(aten._to_copy, aten.clone, packet(restride)),
)
_PERMUTE = aten.permute, aten.transpose, aten.t
_MATMULS = aten.bmm.default, aten.mm.default


def centre_by_result(between: set[Node], second: Any) -> bool:
    """`between` leads from the scores to the matmul `second`. False if the backward pass still sums over scores."""
    for total in second.graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        if packet(total.meta.get("original_aten")) is aten._softmax_backward_data:
            grad, weights = (terms := total.args[0]).args
            while packet(weights.target) in (aten.detach, aten.alias) or (
                is_backward(weights) and weights.target is aten._to_copy.default
            ):
                weights = weights.args[0]
            if weights not in between:
                continue
            if (path := _way_back(between, second, weights, grad, total.args[1][0])) is None:
                return False
            with second.graph.inserting_before(total):
                total.replace_all_uses_with(_centres(total, second, second.args[0] in between, path))
            second.graph.erase_node(total)
            if not terms.users:
                second.graph.erase_node(terms)
    return True


def _way_back(between: set[Node], second: Any, weights: Node, grad: Node, dim: int) -> list[Any] | None:
    """From the matmul that gives the weights' gradient to `grad`, if that undoes their way to `second`."""
    is_left = second.args[0] in between
    there = _path(second.args[not is_left], between.__contains__, lambda node: node is weights)
    back = _path(grad, is_backward, lambda node: node.target in _MATMULS)
    if second.target not in _MATMULS or not there or not back:
        return None
    values = second.args[is_left]
    transposed = [at for at, x in enumerate(back[0].args) if _base(x) is _base(values)]
    if len(transposed) != 1 or _scalings(there) != _scalings(back):
        return None
    again = back[0].args[transposed[0]].meta["val"]
    is_same = (
        str(values.meta["val"].mT.stride()) == str(again.stride())
        if transposed == [is_left]
        else str(values.meta["val"].stride()) == str(again.stride())
    )
    sums_along = _leads(there, dim, -1 if is_left else -2) and _leads(back, -1 if transposed[0] else -2, dim)
    return back if is_same and sums_along else None


def _base(node: Any) -> Node:
    return _base(node.args[0]) if is_view(node.target) else node


def _is_same(a: Any, b: Any) -> bool:
    return bool(statically_known_true(a == b))


def _is_zero(x: Any) -> bool:
    number = x.args[0] if isinstance(x, Node) and packet(x.target) is aten.scalar_tensor else x
    return bool(number == 0)


def _scaled(node: Any) -> Sequence[Any]:
    """The operands whose elements it only moves, casts, scales or replaces by zeros."""
    operator, args = packet(node.target), node.args
    if not isinstance(value := node.meta.get("val"), torch.Tensor) or not value.is_floating_point():
        return ()
    if operator is aten.mul:
        return args[:2]  # type: ignore[no-any-return]
    if operator is aten.where:
        return [x for x, other in (args[1:], args[:0:-1]) if _is_zero(other)]
    moves = operator in (*_KEEP_THE_ORDER, *_PERMUTE) and node.target is not aten.view.dtype
    is_linear = (
        moves or (operator is aten.div and not node.kwargs) or (operator is aten.masked_fill and _is_zero(args[2]))
    )
    return args[:1] if is_linear else ()


def _path(node: Any, is_inside: Callable[[Node], bool], is_start: Callable[[Node], bool]) -> list[Any]:
    """From a start to the node, if each step only moves, casts or scales the elements."""
    if is_start(node):
        return [node]
    sources = [
        x for x in _scaled(node) if isinstance(x, Node) and is_inside(x) and isinstance(x.meta["val"], torch.Tensor)
    ]
    sources = [x for x in sources if _is_same(x.meta["val"].numel(), node.meta["val"].numel())]
    paths = [path for x in sources if (path := _path(x, is_inside, is_start))]
    return [*paths[0], node] if len(paths) == 1 else []


def _scalings(path: list[Any]) -> Counter[Hashable]:
    """What the steps multiply by, and how many of them permute."""
    found: Counter[Hashable] = Counter()
    for source, node in pairwise(path):
        operator = packet(node.target)
        if operator in _PERMUTE:
            found["permute"] += 1
        elif operator not in _KEEP_THE_ORDER:
            found[operator, *(0 if _is_zero(x) else x for x in node.args if x is not source)] += 1
    return found


def _leads(path: list[Any], first: int, last: int) -> bool:
    """Whether one dimension at the start of the path is another at its end."""

    def place(node: Node, dim: int) -> tuple[Any, Any]:
        shape = node.meta["val"].shape
        return shape[dim], math.prod(shape[dim % len(shape) + 1 :])

    known = place(path[0], first)
    for source, node in pairwise(path):
        if packet(node.target) in _PERMUTE:
            rank = source.meta["val"].ndim
            dims = [d for d in range(rank) if all(map(_is_same, place(source, d), known))]
            with real_tensors():
                order = node.target(torch.empty([2 + d for d in range(rank)], device="meta"), *node.args[1:]).shape
            if not dims:
                return False
            known = place(node, order.index(2 + dims[0]))
    return all(map(_is_same, place(path[-1], last), known))


def _centres(total: Any, second: Any, is_left: bool, path: list[Any]) -> Node:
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
    keys_last = _base(matmul.args[1]) is _base(second.args[is_left])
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
