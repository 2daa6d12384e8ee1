"""Operators that may read or change any memory, as a wait for another stream does."""

import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from stridewise_decomp._torch import is_called_for_effect, is_view, overloads_called

# The effects of torch's own operators are checks, draws, printing, and writes to their arguments.
_DECLARED = ("aten", "prims", "profiler", "inductor", "fsdp", "export", "c10d", "_c10d", "_dtensor")
_NUMBERS = torch.SymInt, torch.SymFloat, torch.SymBool


def has_effect(target: object) -> bool:
    """Whether a node's target is an operator that does more than its schema says."""
    foreign = (x for x in overloads_called(target) if x.namespace.partition("_functional")[0] not in _DECLARED)
    return any(map(is_called_for_effect, foreign))


def is_barrier(node: Node) -> bool:
    """Whether the node calls such an operator: itself, as a wrapper of it, or in a subgraph."""
    module = node.graph.owning_module
    bodies = (getattr(module, str(x.target), None) for x in node.all_input_nodes if x.op == "get_attr")
    inner = (x for body in bodies if isinstance(body, GraphModule) for x in body.graph.nodes)
    return any(map(has_effect, (node.target, *node.args[:2]))) or any(map(is_barrier, inner))


def keep_in_their_pass(joint: Graph, forward_outputs: int) -> None:
    """Have the partitioner run each node in its own pass alone: between the two, an effect may change what it reads."""
    calls = [node for node in joint.nodes if node.op == "call_function"]
    # Torch leaves the nodes of an `autograd.Function`'s backward untagged.
    forward = {node for node in calls if node.meta.get("partitioner_tag") in ("is_forward", "must_be_in_forward")}
    # So it does those that it makes for a symbolic float, in either pass.
    results: Any = joint.output_node().args[0]
    needed = {*forward, *(x for x in results[:forward_outputs] if isinstance(x, Node))}
    for node in reversed(calls):
        if node in needed:
            forward.add(node)
            needed.update(node.all_input_nodes)
    backward = {node for node in calls if node not in forward and not isinstance(node.meta.get("val"), _NUMBERS)}
    for node in backward:
        node.meta["partitioner_tag"] = "must_be_in_backward"
    # Torch may still move a view, and what only gradients need, such as the clone that `mul_` sets aside.
    late = set(backward)
    for node in reversed(calls):
        is_read_late = not late.isdisjoint(node.users) and not isinstance(node.meta.get("val"), _NUMBERS)
        if is_read_late and (is_view(node.target) or node.target is operator.getitem or late.issuperset(node.users)):
            late.add(node)
    for node in forward:
        if has_effect(node.target):
            node.meta["partitioner_tag"] = "must_be_in_forward"
        if isinstance(node.meta.get("val"), torch.Tensor) and not late.isdisjoint(node.users):
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
