"""Keeps the rules of an `autograd.Function` that Dynamo would lose, above all in transforms and in forward mode.

Dynamo traces only its `forward`, unless it believes that an argument requires a gradient. That belief misses what
`grad` has just marked, what lies beneath a wrapper, and tangents. Nor can the `backward` that it traces be transformed.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _functorch
from torch._dynamo.exc import unimplemented
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.lists import BaseListVariable
from torch._dynamo.variables.tensor import TensorVariable
from torch._functorch.autograd_function import autograd_function_apply
from torch._guards import Guard, TracingContext
from torch.autograd import Function, forward_ad
from torch.fx import GraphModule, Node

from stridewise_decomp import bodies_of
from stridewise_ir import leaves

from .fakes import all_nodes, is_wrapped
from .missing_gradients import are_several, asks_for_none, may_ask_for_none, may_withhold_a_gradient, reads_gradient
from .pull_backs import shares_a_pull_back
from .repeated_arguments import functions_given_a_repeat, may_have_lost_a_gradient, repeats_among, was_traced_unwatched

_CONTROL_FLOW = "cond", "while_loop", "scan", "associative_scan", "map"
_START_A_DERIVATIVE = "_grad_increment_nesting", "_enter_dual_level"
_TWICE = "in a transform that is nested, or beside another derivative or a tensor that requires a gradient"


class Surroundings(NamedTuple):
    """What a first trace shows of the graph in which a function is applied."""

    may_differentiate_twice: bool
    may_withhold_a_gradient: bool

    @classmethod
    def of(cls, graph: GraphModule) -> "Surroundings":
        return cls(_may_differentiate_twice(graph), may_withhold_a_gradient(graph))


def _may_differentiate_twice(graph: GraphModule) -> bool:
    """Whether anything but one transform takes derivatives of it. They could reach a `backward` by its cotangent."""
    levels = sum(getattr(node.target, "__name__", "") in _START_A_DERIVATIVE for node in all_nodes(graph))
    return levels > 1 or shares_a_pull_back(graph) or _has_outer_gradient(all_nodes(graph))


def needs_a_faithful_trace(graph: GraphModule) -> bool:
    is_dual = _guard_own_tangents()  # first, since every trace needs that guard
    return is_dual or any(map(may_ask_for_none, _traced_code())) or may_have_lost_a_gradient(graph)


def trace_faithfully(
    function: type[Function], arguments: list[Any], trace: Callable[[], Any], output: Any, surroundings: Surroundings
) -> Any:
    """Have Dynamo `trace` `function.apply` into its `output` with a corrected belief, or leave it to eager."""
    variables = _tensors_in(arguments)
    layers = [layer for x in variables for layer in _layers(_fake(x))]
    depth = _functorch.get_dynamic_layer_stack_depth()
    if forward_ad._current_level >= 0:
        _break_the_graph(function, "in forward mode")
    if function.vmap is not Function.vmap and any(map(_functorch.is_batchedtensor, layers)):
        _break_the_graph(function, "with its own vmap")
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in layers)):
        return trace()
    if depth > 1 or (depth and surroundings.may_differentiate_twice):
        _break_the_graph(function, _TWICE)
    if repeats_among(arguments) and not is_in_control_flow(output):
        _break_the_graph(function, "to one tensor twice")
    for variable in variables if depth else ():
        variable.requires_grad = _fake(variable).requires_grad
    known = set(output.side_effects.id_to_variable)
    results = trace()
    # Only now has `backward` been read, and what it closes over.
    if depth and _has_outer_gradient(node for node in output.graph.nodes if node.users):
        _break_the_graph(function, _TWICE)
    may_miss_one = surroundings.may_withhold_a_gradient or _are_several(results, function)
    if may_miss_one and asks_for_none(output.side_effects, known) and not is_in_control_flow(output):
        _break_the_graph(function, "with set_materialize_grads(False), where a result may get no gradient")
    return results


def _are_several(results: Any, function: type[Function]) -> bool:
    if not isinstance(results, BaseListVariable):
        return len(_tensors_in(results)) > 1
    fakes = [_fake(x) if isinstance(x, TensorVariable) else None for x in results.items]
    return are_several(fakes, partial(reads_gradient, function.backward))


def _guard_own_tangents() -> bool:
    """Keep a trace that has only the `forward` of a function with a `jvp` from forward mode. True if that is on now."""
    traced = _traced_code()
    functions = (each for each in _subclasses(Function) if each.jvp is not Function.jvp)
    if not any(getattr(function.forward, "__code__", None) in traced for function in functions):
        return False
    install_guard(Guard(GlobalStateSource(), GuardBuilder.DUAL_LEVEL))
    return forward_ad._current_level >= 0


def refuse_lost_derivatives(graph: GraphModule) -> None:
    """For a graph that cannot be traced again, in which only the source lines show which functions it holds."""
    for function in _functions_at(x for x in all_nodes(graph) if is_wrapped(x.meta.get("example_value"))):
        raise NotImplementedError(
            f"aot_compile would lose the derivatives of {function.__qualname__} inside a transform of torch.func"
        )
    for name in functions_given_a_repeat(graph):
        raise NotImplementedError(f"aot_compile would lose a gradient of the tensor that {name} is given twice")
    may_withhold = may_withhold_a_gradient(graph)
    for call in (node for node in all_nodes(graph) if node.target is autograd_function_apply):
        if was_traced_unwatched():
            raise NotImplementedError(
                "import stridewise before aot_compile, or an autograd.Function may lose a gradient"
            )
        if may_withhold or are_several([*leaves(call.meta["example_value"])]):
            for function in _functions_at(bodies_of(call)[0].graph.nodes):
                codes = (getattr(each, "__code__", None) for each in (function.forward, function.setup_context))
                if any(map(may_ask_for_none, filter(None, codes))):
                    raise NotImplementedError(f"aot_compile would ignore set_materialize_grads in {function.__name__}")


def _functions_at(nodes: Iterable[Node]) -> Iterator[type[Function]]:
    """Those of the user's from whose `forward` one of the nodes comes."""
    frames = {line.strip() for stack in {x.stack_trace or "" for x in nodes} for line in stack.splitlines()}
    for function in _subclasses(Function):
        code = getattr(function.forward, "__code__", None)
        lines = code.co_lines() if code and not function.__module__.startswith("torch.") else ()
        if code and any(f'File "{code.co_filename}", line {n}, in {code.co_name}' in frames for *_, n in lines):
            yield function


def is_in_control_flow(output: Any) -> bool:
    """Dynamo traces such a body in eager too, and holds the traced layouts of its results against each other."""
    return any(getattr(tracer.source_target, "__name__", "").startswith(_CONTROL_FLOW) for tracer in output.tracers)


def _break_the_graph(function: type, where: str) -> None:
    unimplemented(
        gb_type="autograd.Function whose own rules would be lost",
        context=function.__qualname__,
        explanation=f"Dynamo would lose the derivatives that {function.__qualname__} defines: it is applied {where}.",
        hints=["Leave out fullgraph=True, or move the call out of the compiled function."],
    )


def _traced_code() -> list[CodeType]:
    return TracingContext.get_traced_code() or []


def _has_outer_gradient(nodes: Iterable[Node]) -> bool:
    values = (node.meta.get("example_value") for node in nodes)
    return any(torch.func.debug_unwrap(x).requires_grad for x in values if isinstance(x, Tensor))


def _tensors_in(variables: Any) -> list[Any]:
    found: list[Any] = []
    VariableTracker.visit(lambda x: found.append(x) if isinstance(x, TensorVariable) else None, variables)
    return found


def _fake(variable: Any) -> Any:
    return variable.as_proxy().node.meta["example_value"]


def _subclasses(base: type[Function]) -> Iterator[type[Function]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _layers(x: Tensor) -> Iterator[Tensor]:
    yield x
    if is_wrapped(x):
        yield from _layers(_functorch.get_unwrapped(x))
