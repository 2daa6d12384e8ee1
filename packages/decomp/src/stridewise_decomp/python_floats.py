"""Dynamo traces a float from Python's `random` as a tensor of the default dtype, but passes one of float64."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from stridewise_decomp._torch import is_python_number
from stridewise_decomp.calls import bodies_of, function_of, name_of, pass_through, told

_WIDE = torch.float64, torch.complex128
_ARITHMETIC = "add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow"
_MIN_AND_MAX = torch.clamp, torch.minimum, torch.maximum  # as Dynamo spells Python's


def widen_python_floats(module: GraphModule, example_inputs: Sequence[Any]) -> Sequence[Any]:
    """Give the graph the inputs that it will get. As Python's floats do, they stay wide until they meet a tensor."""
    inputs = module.graph.find_nodes(op="placeholder")
    floats = {x for x in inputs if is_python_number(x) and _dtype_of(x).is_floating_point and not _is_wide(x)}
    if not floats:
        return example_inputs
    widened = [x.double() if node in floats else x for node, x in zip(inputs, example_inputs)]
    _narrow_at_tensors(module, floats)
    return widened


def _narrow_at_tensors(module: GraphModule, floats: set[Node]) -> None:
    for node in list(module.graph.nodes):
        operands = [x for x in node.all_input_nodes if x in floats]
        if not operands or node.op == "output" or node.target == "item":
            continue
        if _is_python_arithmetic(node, floats):
            floats.update([node] if _dtype_of(node).is_floating_point else [])
            continue
        narrowed = set(operands) - _pass_into_bodies(node, floats)
        if not any(map(_is_wide, (node, *node.all_input_nodes))):
            _keep_a_scalars_dtype(node, floats)
            for operand in filter(narrowed.__contains__, operands):
                with module.graph.inserting_before(node):
                    cast = module.graph.call_method("to", (operand, _dtype_of(operand)))
                cast.meta["example_value"] = told(operand).clone()
                node.replace_input_with(operand, cast)
    module.recompile()


def _pass_into_bodies(call: Node, floats: set[Node]) -> set[Node]:
    """Those that the bodies of a checkpoint, a `cond` or the like take as they are, and now narrow themselves."""
    by_value, passed = {id(told(x)): x for x in call.all_input_nodes if x in floats}, set()
    for body in bodies_of(call):
        inner = {x for x in body.graph.find_nodes(op="placeholder") if id(told(x)) in by_value}
        passed |= {by_value[id(told(x))] for x in inner}
        _narrow_at_tensors(body, inner)
        floats.update(result for result in call.users if any(told(result) is told(x) for x in inner))
    return passed


def _keep_a_scalars_dtype(call: Node, floats: set[Node]) -> None:
    """A tensor of no dimensions and 16 bits would be promoted by another tensor, and is not by a float."""
    if name_of(call) not in _ARITHMETIC or getattr(told(call), "ndim", None) != 0 or call.kwargs:
        return
    function = function_of(call)

    def in_the_dtype_for(result: Tensor, *operands: Any) -> Tensor:
        return result.to(function(*operands).dtype)

    operands = [1.0 if x in floats else x for x in call.args]
    if any(isinstance(told(x), Tensor) for x in (operands[:1] if call.op == "call_method" else operands)):
        pass_through(call, in_the_dtype_for, *operands)


def _is_python_arithmetic(node: Node, floats: set[Node]) -> bool:
    tensors = [x for x in node.all_input_nodes if isinstance(told(x), Tensor)]
    home = getattr(node.target, "__module__", None)
    is_pythons = home in ("_operator", "builtins", "math") or node.target in _MIN_AND_MAX
    return is_pythons and all(x in floats or is_python_number(x) for x in tensors)


def _dtype_of(node: Node) -> torch.dtype:
    return getattr(told(node), "dtype", torch.bool)


def _is_wide(node: Node) -> bool:
    return _dtype_of(node) in _WIDE
