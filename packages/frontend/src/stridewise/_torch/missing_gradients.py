"""Finds where an `autograd.Function` that asked for None in place of a missing gradient would get Dynamo's zeros."""

import dis
from collections.abc import Callable, Iterator, Sequence
from itertools import dropwhile
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor
from torch._dynamo.variables.misc import AutogradFunctionContextVariable
from torch._functorch.autograd_function import autograd_function_apply
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import GraphModule, Node

from stridewise_decomp import bodies_of
from stridewise_ir import leaves

_CALL_THE_USERS_CODE = "trampoline_autograd_apply", "flat_apply", "invoke_leaf_function"


def may_ask_for_none(code: CodeType) -> bool:
    return any(isinstance(x, str) and x.endswith("materialize_grads") for x in (*code.co_names, *code.co_consts))


def asks_for_none(side_effects: Any, known: set[int]) -> bool:
    """Whether the first context that is not among the `known` objects does."""
    made = (x for key, x in side_effects.id_to_variable.items() if key not in known)
    context = next((x for x in made if isinstance(x, AutogradFunctionContextVariable)), None)
    flag = side_effects.store_attr_mutations.get(context, {}).get("materialize_grads")
    return flag is not None and not (flag.is_python_constant() and flag.as_python_constant())


def are_several(results: Sequence[object], is_read: Callable[[int], bool] = lambda _: True) -> bool:
    """Then one may be unused, or an integer. A mask or an index whose gradient is not read does not count."""
    tensors = ((at, x) for at, x in enumerate(results) if isinstance(x, Tensor))
    return sum(x.is_floating_point() or x.is_complex() or is_read(at) for at, x in tensors) > 1


def reads_gradient(backward: Any, of_result: int) -> bool:
    if not isinstance(backward, FunctionType) or of_result + 1 >= (code := backward.__code__).co_argcount:
        return True
    name = code.co_varnames[of_result + 1]
    return any(name in leaves(instruction.argval) for instruction in dis.get_instructions(code))


def may_withhold_a_gradient(graph: GraphModule) -> bool:
    """Whether, after a function, comes a `backward` of the user's that may return None for a computed tensor."""
    calls = list(dropwhile(lambda call: call.target is not autograd_function_apply, _in_order(graph)))
    return any(_has_history(call) and any(map(_has_history, _perhaps_withheld(call))) for call in calls[1:])


def _in_order(graph: GraphModule) -> Iterator[Node]:
    """With those of subgraphs, but for a function's own, which autograd does not record."""
    for node in graph.graph.nodes:
        yield node
        for body in () if node.target is autograd_function_apply else bodies_of(node):
            yield from _in_order(body)


def _perhaps_withheld(call: Node) -> list[Any]:
    if call.target is autograd_function_apply:
        (gradients,) = bodies_of(call)[1].graph.output_node().args
        return [x for x, gradient in zip(call.args[2:], leaves(gradients)) if gradient is None]
    return call.all_input_nodes if call.op == "call_function" and _is_opaque(call.target) else []


def _is_opaque(target: Any) -> bool:
    """A custom operator, or a function into which only AOTAutograd traces."""
    if isinstance(target, OpOverload | OpOverloadPacket):
        return not str(target).startswith("aten.")
    package = (getattr(target, "__module__", None) or "torch").partition(".")[0]
    return package not in ("torch", "_operator", "builtins") or getattr(target, "__name__", "") in _CALL_THE_USERS_CODE


def _has_history(node: object) -> bool:
    values = leaves(node.meta.get("example_value")) if isinstance(node, Node) else ()
    return any(isinstance(x, Tensor) and not x.is_leaf for x in values)
