"""Graphs that hold only one of `torch.func.vjp` and the function that it returns. Tracing cuts the history between."""

from typing import Any

from torch._dynamo.exc import unimplemented
from torch._functorch import eager_transforms
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.fx import GraphModule, Node

from stridewise_ir import leaves

from .fakes import all_nodes, is_wrapped


def may_call_a_foreign_pull_back(graph: GraphModule) -> bool:
    return any(map(_primals_from_outside, all_nodes(graph)))


def shares_a_pull_back(graph: GraphModule) -> bool:
    results = (node.meta.get("example_value") for node in graph.graph.output_node().all_input_nodes)
    return any(map(is_wrapped, results)) or any(map(_primals_from_outside, graph.graph.nodes))


def break_at_a_foreign_pull_back(call: Node, tracer: Any) -> None:
    """Torch 2.14 does so itself. 2.11 traces it to zeros. A checkpoint keeps the history of its arguments."""
    primals = _primals_from_outside(call)
    while primals and tracer.source_target is tag_activation_checkpoint:
        given = {inner.node: outer.node for outer, inner in tracer.lifted_freevars.items()}
        primals, tracer = [x for x in map(given.get, primals, primals) if x.op == "placeholder"], tracer.parent
    if primals:
        unimplemented(
            gb_type="pull-back of a vjp from outside the graph",
            context=call.name,
            explanation="Dynamo cannot see how its results were computed.",
            hints=["Leave out fullgraph=True, or call vjp in the same graph."],
        )


def _primals_from_outside(call: Node) -> list[Node]:
    primals = leaves(call.args[1]) if call.target is eager_transforms._autograd_grad else ()
    return [x for x in primals if x.op == "placeholder"]
