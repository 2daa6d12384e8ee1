"""Keeps the derivatives of an `autograd.Function` inside `torch.func`'s transforms and in forward mode.

Dynamo traces only its `forward`, unless it believes that an argument requires a gradient. That belief misses what
`grad` has just marked, what lies beneath a wrapper, and tangents. Nor can the `backward` that it traces be transformed.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._dynamo.exc import unimplemented
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.tensor import TensorVariable
from torch._guards import Guard, TracingContext
from torch.autograd import Function, forward_ad
from torch.fx import GraphModule, Node

_START_A_DERIVATIVE = "_grad_increment_nesting", "_enter_dual_level"


def may_differentiate_twice(graph: GraphModule) -> bool:
    """Whether anything but one transform takes derivatives of it. They could reach a `backward` by its cotangent."""
    nodes = list(_nodes(graph))
    levels = sum(getattr(node.target, "__name__", "") in _START_A_DERIVATIVE for node in nodes)
    values = (node.meta.get("example_value") for node in nodes)
    return levels > 1 or any(torch.func.debug_unwrap(x).requires_grad for x in values if isinstance(x, Tensor))


def insist_on_own_derivatives(function: type, arguments: Any, is_differentiated_twice: bool) -> None:
    """Before Dynamo traces `function.apply`, correct its belief or have it leave the transform to eager."""
    is_forward_mode = forward_ad._current_level >= 0
    if not (is_forward_mode or _functorch.get_dynamic_layer_stack_depth()):
        return
    variables: list[Any] = []
    VariableTracker.visit(lambda x: variables.append(x) if isinstance(x, TensorVariable) else None, arguments)
    values = [x.as_proxy().node.meta["example_value"] for x in variables]
    requires_grad = any(x.requires_grad for value in values for x in _layers(value))
    if not is_forward_mode and not (requires_grad and torch.is_grad_enabled()):
        return
    if is_forward_mode or is_differentiated_twice or _functorch.get_dynamic_layer_stack_depth() > 1:
        unimplemented(
            gb_type="autograd.Function under nested or forward-mode differentiation",
            context=function.__qualname__,
            explanation=f"Dynamo would lose the derivatives that {function.__qualname__} defines.",
            hints=["Leave out fullgraph=True, or call the transform outside the compiled function."],
        )
    for variable, value in zip(variables, values):
        variable.requires_grad = value.requires_grad


def guard_own_tangents() -> bool:
    """Keep a trace that has only the `forward` of a function with a `jvp` from forward mode. True if that is on now."""
    traced = TracingContext.get_traced_code() or ()
    functions = (each for each in _subclasses(Function) if each.jvp is not Function.jvp)
    if not any(getattr(function.forward, "__code__", None) in traced for function in functions):
        return False
    install_guard(Guard(GlobalStateSource(), GuardBuilder.DUAL_LEVEL))
    return forward_ad._current_level >= 0


def refuse_transformed_functions(graph: GraphModule) -> None:
    """For a graph that cannot be traced again, in which only the source lines show that a `forward` was inlined."""
    stacks = {x.stack_trace for x in _nodes(graph) if _is_wrapped(x.meta.get("example_value")) and x.stack_trace}
    frames = {line.strip() for stack in stacks for line in stack.splitlines()}
    for function in _subclasses(Function):
        code = getattr(function.forward, "__code__", None)
        lines = code.co_lines() if code and not function.__module__.startswith("torch.") else ()
        if code and any(f'File "{code.co_filename}", line {n}, in {code.co_name}' in frames for *_, n in lines):
            raise NotImplementedError(
                f"aot_compile would lose the derivatives of {function.__qualname__} inside a transform of torch.func"
            )


def _nodes(graph: GraphModule) -> Iterator[Node]:
    return (node for part in graph.modules() if isinstance(part, GraphModule) for node in part.graph.nodes)


def _is_wrapped(value: object) -> bool:
    return isinstance(value, Tensor) and _functorch.is_functorch_wrapped_tensor(value)


def _subclasses(base: type[Function]) -> Iterator[type[Function]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _layers(x: Tensor) -> Iterator[Tensor]:
    yield x
    if _is_wrapped(x):
        yield from _layers(_functorch.get_unwrapped(x))
