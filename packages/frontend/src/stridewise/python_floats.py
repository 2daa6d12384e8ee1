"""Dynamo traces a float from Python's `random` as a tensor of the default dtype, but passes one of float64."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ._torch import calls

_WIDE = torch.float64, torch.complex128
_MIN_AND_MAX = torch.clamp, torch.minimum, torch.maximum  # as Dynamo spells Python's


def widen_python_floats(module: GraphModule, example_inputs: Sequence[Any]) -> Sequence[Any]:
    """Give the graph the inputs that it will get. As Python's floats do, they stay wide until they meet a tensor."""
    inputs = module.graph.find_nodes(op="placeholder")
    floats = {x for x in inputs if calls.is_python_number(x) and _dtype_of(x).is_floating_point and not _is_wide(x)}
    if not floats:
        return example_inputs
    widened = [x.double() if node in floats else x for node, x in zip(inputs, example_inputs)]
    for node in list(module.graph.nodes):
        operands = [x for x in node.all_input_nodes if x in floats]
        if not operands or node.op == "output" or node.target == "item":
            continue
        if _is_python_arithmetic(node, floats):
            floats.update([node] if _dtype_of(node).is_floating_point else [])
        elif not any(map(_is_wide, (node, *node.all_input_nodes))):
            for operand in operands:
                with module.graph.inserting_before(node):
                    narrowed = module.graph.call_method("to", (operand, _dtype_of(operand)))
                narrowed.meta["example_value"] = operand.meta["example_value"].clone()
                node.replace_input_with(operand, narrowed)
    module.recompile()
    return widened


def _is_python_arithmetic(node: Node, floats: set[Node]) -> bool:
    tensors = [x for x in node.all_input_nodes if isinstance(x.meta.get("example_value"), Tensor)]
    home = getattr(node.target, "__module__", None)
    is_pythons = home in ("_operator", "builtins", "math") or node.target in _MIN_AND_MAX
    return is_pythons and all(x in floats or calls.is_python_number(x) for x in tensors)


def _dtype_of(node: Node) -> torch.dtype:
    return getattr(node.meta.get("example_value"), "dtype", torch.bool)


def _is_wide(node: Node) -> bool:
    return _dtype_of(node) in _WIDE
