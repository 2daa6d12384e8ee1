"""Gives results eager's layout inside the transforms of `torch.func`.

A call there sees wrappers, whose memory is laid out by the ATen operators that the transforms run for it.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch import Tag, Tensor
from torch.fx import GraphModule, Node

from stridewise_decomp._torch import (
    OpOverload,
    TorchDispatchMode,
    is_permuted,
    is_plain_traced,
    is_transformed,
    no_python_dispatcher,
)
from stridewise_decomp.calls import function_of, name_of, told
from stridewise_decomp.orders import eager_order_of_operator, in_order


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
    return any(is_transformed(told(node)) for node in module.graph.nodes)


def in_eager_layouts(traced: Node | GraphModule, run: Callable[[], Any]) -> tuple[Any, bool]:
    """The result of a call or body, and whether it has to be run this way again to get the same layouts."""
    is_native = isinstance(traced, Node) and _resamples_a_permuted_image(traced)
    return _run(run, is_native)


def run_in_eager_layouts(call: Node) -> None:
    function, is_native = function_of(call), _resamples_a_permuted_image(call)

    def call_in_eager_layouts(*args: Any, **kwargs: Any) -> Any:
        return _run(partial(function, *args, **kwargs), is_native)[0]

    call.op, call.target = "call_function", call_in_eager_layouts


def _run(run: Callable[[], Any], is_native: bool) -> tuple[Any, bool]:
    layouts = _EagerLayouts()  # type: ignore[no-untyped-call]
    with no_python_dispatcher() if is_native else nullcontext(), layouts:
        return run(), is_native or layouts.has_corrected


def _resamples_a_permuted_image(call: Node) -> bool:
    """Torch would decompose that above autograd, where eager has one operator and another for its gradient."""
    operands = (x for x in map(told, call.all_input_nodes) if isinstance(x, Tensor))
    return name_of(call).startswith(("interpolate", "upsample")) and any(map(is_permuted, operands))


def _may_lose_strides(op: OpOverload, target: object) -> bool:
    """Functionalisation puts `y = y.tril()` for `y.tril_()`, whose result is contiguous whatever `y` was."""
    name = op.overloadpacket.__name__
    is_write = op.namespace == "aten" and name.endswith("_") and name != "copy_" and Tag.inplace_view not in op.tags
    return is_write and is_plain_traced(target) and is_permuted(target) and "0" not in map(str, target.stride())
