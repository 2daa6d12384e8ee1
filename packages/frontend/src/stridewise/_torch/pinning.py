"""What the key of a stored graph must hold of its nodes, inputs and symbols."""

from functools import cache
from types import MethodDescriptorType
from typing import Any

import torch
import torch._dynamo
from torch._functorch._aot_autograd import autograd_cache as _cache
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node

from .calls import plain_tensors
from .fakes import shape_env

_BUILTIN_NAMESPACES = ("aten", "prims", "_c10d_functional")
_BUILTIN_MODULES = ("torch", "_operator", "math", "builtins", "einops")
_PINNED_HIGHER_ORDER = {
    *("cond", "while_loop", "scan", "map_impl", "invoke_subgraph", "autograd_function_apply"),
    *("tag_activation_checkpoint", "wrap_with_autocast", "wrap_with_set_grad_enabled"),
}


class Unpinned(Exception):
    """The graph's meaning depends on something that no key can hold, such as a user's code."""


def is_builtin_operator(operator: OpOverload | OpOverloadPacket) -> bool:
    name = operator._qualified_op_name if isinstance(operator, OpOverloadPacket) else operator._name
    return name.partition("::")[0] in _BUILTIN_NAMESPACES


def is_pinned_by_name(node: Node) -> bool:
    """Whether the name of what a node calls, with torch's version, settles what it does."""
    target = node.target
    if isinstance(target, HigherOrderOperator):
        return target.name() in _PINNED_HIGHER_ORDER
    if isinstance(target, OpOverload | OpOverloadPacket):
        return is_builtin_operator(target)
    if callable(target) and (getattr(target, "__module__", None) or "torch").split(".")[0] not in _BUILTIN_MODULES:
        return False
    if isinstance(target, MethodDescriptorType):  # as for an assignment to `.data`, on which 2.11's own check raises
        return False
    try:
        _cache.check_node_safe(node)
    except _cache.BypassAOTAutogradCache:
        return False
    return True


def is_plain_input(placeholder: Node) -> bool:
    """Whether it is a size, a strided tensor, or a subclass that wraps such tensors."""
    value = placeholder.meta.get("example_value")
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        return all(
            type(x) is FakeTensor and x.layout is torch.strided and not x.is_quantized for x in plain_tensors(value)
        )
    return isinstance(value, torch.SymInt) and not value.node.is_nested_int()


def has_checkpoint_policy(graph: GraphModule) -> bool:
    return "_checkpoint_context_fn" in graph.meta


def describe_symbols() -> list[Any]:
    """All that Dynamo has come to assume. Tracing takes it for granted, and so puts no guard on it again."""
    shapes = shape_env()
    printed: Any = cache(lambda x: (type(x).__name__, *map(printed, x.args)) if x.args else _print_atom(x))
    facts = [
        *(("range", symbol, bounds.lower, bounds.upper) for symbol, bounds in shapes.var_to_range.items()),
        *(("guard", guard.expr) for guard in shapes.guards),
        *(("equal", *pair) for pair in shapes.replacements.items()),
        *(("divisible", expression) for expression in shapes.divisible),
        *(("size", symbol) for symbol in shapes.size_like),
        *(("asserted", x.expr) for assertions in shapes.deferred_runtime_asserts.values() for x in assertions),
    ]
    return [shapes.settings, sorted(repr((kind, *map(printed, terms))) for kind, *terms in facts)]


def _print_atom(atom: Any) -> str:
    """Sympy prints too few digits of a float, and is slow."""
    return atom.name if atom.is_Symbol else float(atom).hex() if atom.is_Float else str(atom)


def describe_flags(placeholder: Node) -> tuple[Any, ...]:
    """Of the real input, since a fake tensor may lack them."""
    argument = placeholder.meta.get("grapharg")
    tensor = placeholder.meta["example_value"] if argument is None else argument.example
    if not isinstance(tensor, torch.Tensor):
        return ()
    gradient = tensor.grad_dtype if tensor.is_leaf and tensor.requires_grad else None
    return gradient, tensor._is_zerotensor(), isinstance(tensor, torch.nn.Parameter)
