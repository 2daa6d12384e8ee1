"""Reads and edits the calls in a graph of Dynamo's."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from stridewise_decomp._torch import aten, is_plain_fake

CONVOLUTIONS = {"convolution", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))}


def name_of(node: Node) -> str:
    """Of the method, function or operator that it calls: "add_", "setitem"."""
    name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
    return name[2:-2] if name.startswith("__") and name.endswith("__") else name


def function_of(call: Node) -> Any:
    """None for a method that plain tensors lack."""
    return getattr(torch.Tensor, call.target, None) if isinstance(call.target, str) else call.target


def is_pointwise(name: str) -> bool:
    operators: Any = getattr(aten, name, None) if name.isidentifier() else None
    overloads = operators.overloads() if hasattr(operators, "overloads") else ()
    return any(torch.Tag.pointwise in getattr(operators, overload).tags for overload in overloads)


def is_torchs_own(call: Node) -> bool:
    """Whether it calls a method, one of Python's operators, or a function of torch's."""
    module = getattr(call.target, "__module__", None) or ""
    is_foreign = module.startswith("torch._ops") and not module.endswith((".aten", ".prims"))
    is_function = call.op == "call_function" and module.partition(".")[0] in ("torch", "_operator")
    return call.op == "call_method" or (is_function and not is_foreign)


def told(node: object) -> Any:
    """The fake value from which Dynamo answered the program's questions about this node."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def tensors_of(node: object) -> list[torch.Tensor]:
    value = told(node)
    return [x for x in (value if isinstance(value, list | tuple) else [value]) if is_plain_fake(x)]


def storages_of(node: object) -> set[object]:
    return {x.untyped_storage() for x in tensors_of(node)}


def bodies_of(call: Node) -> list[GraphModule]:
    attributes = (getattr(call.graph.owning_module, str(x.target), None) for x in call.all_input_nodes)
    return [x for x in attributes if isinstance(x, GraphModule)]


def pass_through(node: Node, function: Callable[..., Any], *others: Any) -> Node:
    """Give the users of `node` the result of `function(node, *others)`."""
    users = set(node.users)
    with node.graph.inserting_after(node):
        added = node.graph.call_function(function, (node, *others))
    added.meta = {key: value for key, value in node.meta.items() if key != "unbacked_bindings"}
    node.replace_all_uses_with(added, users.__contains__)
    return added
