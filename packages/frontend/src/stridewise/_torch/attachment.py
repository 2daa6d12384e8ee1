"""Keeps an input in autograd's graph if eager's backward pass would reach it, from whichever result it starts.

AOTAutograd detaches a computed input whose gradient is None. If that is only because a `backward` withheld it, eager
still runs what made the input, and an `autograd.Function` there may give gradients of its own.
"""

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from torch._functorch._aot_autograd import graph_compile
from torch.fx import GraphModule, Node


def reached_inputs_attached(graph: GraphModule) -> AbstractContextManager[Any]:
    partition = vars(graph_compile)["_aot_stage2a_partition"]

    def sparing(joint: Any, inputs: Any, subclasses: Any, facts: Any, *rest: Any) -> Any:
        *first, detached, last = partition(joint, inputs, subclasses, facts, *rest)
        # A written input is one more result, and its history before the write is gone.
        if detached and not any(x.mutates_data and x.requires_grad for x in facts.input_info):
            given = [_autograd_node(x) for x in graph.graph.find_nodes(op="placeholder")]
            results = filter(None, map(_autograd_node, graph.graph.output_node().all_input_nodes))
            from_each = [_reached_from(result, set(given)) for result in results]
            reached = set.intersection(*from_each or [set()])
            # Counted from the end, since the graph's own parameters come first.
            detached = [at for at in detached if given[at - len(facts.input_info)] not in reached]
        return *first, detached, last

    return patch.object(graph_compile, "_aot_stage2a_partition", sparing)


def _autograd_node(node: Node) -> Any:
    """Dynamo's fake tensors have the history that eager's would have."""
    return getattr(node.meta.get("example_value"), "grad_fn", None)


def _reached_from(result: Any, inputs: set[Any]) -> set[Any]:
    """It stops at the inputs, since no guard holds what lies behind them."""
    reached, waiting = set(), [result]
    while waiting:
        if (node := waiting.pop()) is not None and node not in reached:
            reached.add(node)
            waiting += [] if node in inputs else [following for following, _ in node.next_functions]
    return reached
