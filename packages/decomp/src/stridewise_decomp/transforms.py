"""Gives results eager's layout inside the transforms of `torch.func`.

A call there sees wrappers, whose memory is laid out by the ATen operators that the transforms run for it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tag
from torch.fx import GraphModule, Node

from stridewise_decomp._torch import (
    OpOverload,
    TorchDispatchMode,
    is_expanded,
    is_permuted,
    is_plain_traced,
    is_transformed,
)
from stridewise_decomp.calls import function_of, name_of, told
from stridewise_decomp.orders import eager_order_of_operator, in_order
from stridewise_decomp.tracing import faithful_resizing


class _EagerLayouts(TorchDispatchMode):
    """It lies beneath the transforms and autograd, so none of them sees its copies."""

    supports_higher_order_operators = True
    has_corrected = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, OpOverload) and args and _may_lose_strides(func, args[0]):
            self.has_corrected = True
            return args[0].copy_(func(args[0].clone(), *args[1:], **kwargs))
        results = func(*args, **kwargs)
        first = results[0] if isinstance(results, tuple) and results else results
        if not isinstance(func, OpOverload) or not is_plain_traced(first):
            return results
        order = eager_order_of_operator(func, args, kwargs, first)
        if order is None or (ordered := in_order(first, order)) is first:
            return results
        self.has_corrected = True
        return (ordered, *results[1:]) if isinstance(results, tuple) else ordered


def has_transform(module: GraphModule) -> bool:
    """Or the dual tensors of forward-mode differentiation."""
    return any(is_transformed(told(node)) or name_of(node) == "_enter_dual_level" for node in module.graph.nodes)


def in_eager_layouts(run: Callable[[], Any]) -> tuple[Any, bool]:
    """The result of a traced call, and whether it has to be run this way again to get the same layouts."""
    layouts = _EagerLayouts()  # type: ignore[no-untyped-call]
    with faithful_resizing(), layouts:
        return run(), layouts.has_corrected


def run_in_eager_layouts(call: Node) -> None:
    function = function_of(call)

    def call_in_eager_layouts(*args: Any, **kwargs: Any) -> Any:
        return in_eager_layouts(partial(function, *args, **kwargs))[0]

    call.op, call.target = "call_function", call_in_eager_layouts


def _may_lose_strides(op: OpOverload, target: object) -> bool:
    """Functionalisation puts `y = y.tril()` for `y.tril_()`, whose result is contiguous whatever `y` was."""
    name = op.overloadpacket.__name__
    is_write = op.namespace == "aten" and name.endswith("_") and name != "copy_" and Tag.inplace_view not in op.tags
    return is_write and is_plain_traced(target) and is_permuted(target) and not is_expanded(target)
