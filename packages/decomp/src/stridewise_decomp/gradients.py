"""Rewrites of the joint graph after which the backward pass reads less."""

import math
from typing import Any

import torch
from torch.fx import Graph, Node

from stridewise_decomp._torch import (
    aten,
    call_beside,
    elements_of,
    is_backward,
    is_view,
    packet,
)

_POOLING_GRADIENTS = {
    aten.max_pool2d_with_indices_backward.default: 2,
    aten.max_pool3d_with_indices_backward.default: 3,
}
_OF_A_NORM = aten.add, aten.sub, aten.mul, aten._to_copy


def skip_sums_of_one_hot_rows(graph: Graph) -> None:
    """Make the gradient of cross entropy elementwise.

    The gradient of `log_softmax` sums each row of that of `nll_loss`, which is zero but at the target.
    """
    for total in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        rows = total.args[0]
        if rows.target is aten._to_copy.default and rows.kwargs == {"dtype": torch.float32}:
            rows = rows.args[0]
        origin = packet(rows.meta.get("original_aten"))
        if rows.target is aten.where.self and origin in (aten.nll_loss_backward, aten.nll_loss2d_backward):
            at_target, rank = rows.args[1], rows.meta["val"].ndim
            dims, *keepdim = total.args[1:]
            if rank > 1 and [d % rank for d in dims or ()] == [1] and keepdim == [True] and not total.kwargs:
                total.target, total.args = aten._to_copy.default, (at_target,)
                total.kwargs = {"dtype": total.meta["val"].dtype}


def gate_by_what_is_read_anyway(graph: Graph) -> None:
    """A ReLU's gradient can test its input as well as its result.

    After a norm, that input follows from the tensor that the norm's gradient reads, which spares reading another.
    """
    gate: Any
    for gate in graph.find_nodes(op="call_function", target=aten.threshold_backward.default):
        _, tested, threshold = gate.args
        result = tested
        while packet(result.target) in (aten.detach, aten.alias):
            result = result.args[0]
        if threshold == 0 and result.target is aten.relu.default and is_backward(gate):
            sources = _large_sources(result.args[0])
            if len(sources) == 1 and any(map(is_backward, sources.pop().users)):
                gate.update_arg(1, result.args[0])


def _large_sources(root: Node) -> set[Node]:
    """The tensors of its own size from which cheap arithmetic makes it."""
    sources, pending, seen = set(), [root], {root}
    while pending:
        node = pending.pop()
        operands = [x for x in node.all_input_nodes if elements_of(x) == elements_of(root)]
        is_cheap = packet(node.target) in _OF_A_NORM or is_view(node.target)
        if is_cheap and operands and not any(map(is_backward, node.users)):
            pending += [x for x in operands if x not in seen]
            seen.update(operands)
        else:
            sources.add(node)
    return sources


def narrow_positions_of_maxima(graph: Graph) -> None:
    """Pooling gives them 64 bits. A cast there and back lets the partitioner save as few as a plane needs."""
    gradient: Any
    for operator, sides in _POOLING_GRADIENTS.items():
        for gradient in graph.find_nodes(op="call_function", target=operator):
            plane, positions = gradient.args[1].meta["val"].shape[-sides:], gradient.args[-1]
            is_static = all(isinstance(n, int) for n in plane)
            is_private = positions.op != "placeholder" and graph.output_node() not in positions.users
            if is_static and math.prod(plane) < 2**31 and is_private and not is_backward(positions):
                dtype = torch.int16 if math.prod(plane) < 2**15 else torch.int32
                with graph.inserting_after(positions):
                    narrow = call_beside(positions, aten._to_copy.default, positions, dtype=dtype)
                with graph.inserting_before(gradient):
                    wide = call_beside(gradient, aten._to_copy.default, narrow, dtype=torch.int64)
                gradient.update_arg(len(gradient.args) - 1, wide)
