"""Keeps an input in autograd's graph wherever eager's backward pass would reach it.

AOTAutograd detaches a computed input whose gradient is None. If that is only because a `backward` withheld it, eager
still runs what made the input, and an `autograd.Function` there may give gradients of its own.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from torch._functorch._aot_autograd import graph_compile
from torch.fx import GraphModule, Node


def reached_inputs_attached(graph: GraphModule) -> AbstractContextManager[Any]:
    partition = vars(graph_compile)["_aot_stage2a_partition"]

    def sparing(joint: Any, inputs: Any, subclasses: Any, facts: Any, *rest: Any) -> Any:
        *first, detached, last = partition(joint, inputs, subclasses, facts, *rest)
        if detached:
            reached = _reached_from(map(_autograd_node, graph.graph.output_node().all_input_nodes))
            given = graph.graph.find_nodes(op="placeholder")  # counted from the end, since parameters may come first
            detached = [at for at in detached if _autograd_node(given[at - len(facts.input_info)]) not in reached]
        return *first, detached, last

    return patch.object(graph_compile, "_aot_stage2a_partition", sparing)


def _autograd_node(node: Node) -> Any:
    """Dynamo's fake tensors have the history that eager's would have."""
    return getattr(node.meta.get("example_value"), "grad_fn", None)


def _reached_from(roots: Iterable[Any]) -> set[Any]:
    reached, waiting = set(), list(roots)
    while waiting:
        if (node := waiting.pop()) is not None and node not in reached:
            reached.add(node)
            waiting += [following for following, _ in node.next_functions]
    return reached
