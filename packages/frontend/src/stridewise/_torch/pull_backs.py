"""Graphs that hold only one of `torch.func.vjp` and the function that it returns. Tracing cuts the history between."""

from torch._dynamo.exc import unimplemented
from torch._functorch import eager_transforms
from torch.fx import GraphModule, Node

from stridewise_ir import leaves

from .fakes import all_nodes, is_wrapped


def shares_a_pull_back(graph: GraphModule) -> bool:
    results = (node.meta.get("example_value") for node in graph.graph.output_node().all_input_nodes)
    return any(map(is_wrapped, results)) or any(map(_is_foreign_pull_back, all_nodes(graph)))


def break_at_a_foreign_pull_back(call: Node) -> None:
    """Torch 2.14 does so itself. 2.11 traces it to zeros."""
    if _is_foreign_pull_back(call):
        unimplemented(
            gb_type="pull-back of a vjp from outside the graph",
            context=call.name,
            explanation="Dynamo cannot see how its results were computed.",
            hints=["Leave out fullgraph=True, or call vjp in the same graph."],
        )


def _is_foreign_pull_back(call: Node) -> bool:
    return call.target is eager_transforms._autograd_grad and any(x.op == "placeholder" for x in leaves(call.args[1]))
