"""Operators that take a graph or another operator. Those with no entry here are called as they are."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx import Node as GraphNode

from stridewise_ir import DType, Program, View, map_leaves, smaller

from . import _torch
from .builder import Builder
from .calls import call_operator, lower_call, with_needed_strides
from .control import CONTROL_FLOW, lower_control
from .copies import copy_with_strides, private_copy
from .draft import Draft
from .flex import lower_flex
from .registry import Unsupported
from .rules.products import int_mm
from .scalar_functions import NodeLowering
from .views import narrowed

_REASON = "it is a higher-order operator"


def lower_higher_order(
    draft: Draft,
    node: GraphNode,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    body_of: Callable[[GraphModule], Program],
    lower_node: NodeLowering,
) -> Any:
    name = _torch.operator_name(node.target).partition("::")[2]
    reason = _REASON
    if name in CONTROL_FLOW:
        try:
            return lower_control(draft, node, name, args, body_of)
        except Unsupported as why:
            reason = str(why)

    def handle(x: Any) -> Any:
        return draft.constant("subgraph", x) if isinstance(x, GraphModule) else x

    given, args, kwargs = args, map_leaves(handle, args), map_leaves(handle, kwargs)
    if name in ("flex_attention", "flex_attention_backward"):
        try:
            return lower_flex(draft, node, given, args, lower_node)
        except Unsupported as why:
            reason = str(why)
    if name == "out_dtype" and _is_int8_matmul(draft, *args):
        return int_mm(Builder(draft, node, args[2].buffer.device), *args[2:])
    if not node.meta.get("unbacked_bindings"):
        if name == "with_effects" and _torch.is_operator(args[1]):
            return _with_effects(draft, node, args, kwargs)
        if name == "auto_functionalized_v2" and _can_copy_bases(args[0], kwargs):
            return _mutate_copies(draft, node, args, kwargs)
    return lower_call(draft, node, args, kwargs, reason)


def _is_int8_matmul(draft: Draft, operator: Any, dtype: torch.dtype, *operands: Any) -> bool:
    return (operator, dtype) == (_torch.aten.mm.default, torch.int32) and all(
        isinstance(x, View) and x.dtype is DType.INT8 and 0 not in x.shape and x.buffer.device_type in draft.devices
        for x in operands
    )


def _with_effects(draft: Draft, node: GraphNode, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls keep their order anyway, so the token is just passed along."""
    token, target = args[:2]
    args, kwargs = with_needed_strides(draft, node, target, args, kwargs)
    traced = list(node.meta["val"][1:])
    returned = traced if len(traced) > 1 else traced[0] if traced else None
    values = call_operator(draft, node, target, args[2:], kwargs, returned, "it has effects", effect=True)
    return [token, *(values if len(traced) > 1 else [values])]


def _can_copy_bases(target: Any, kwargs: dict[str, Any]) -> bool:
    bases = kwargs.get("_all_bases")
    return _torch.is_operator(target) and bool(bases) and all(isinstance(x, View) for x in bases or ())


def _mutate_copies(draft: Draft, node: GraphNode, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a mutating operator on views of copies. Kernels make the copies, so they fuse with what comes before."""
    target = args[0]
    kwargs = dict(with_needed_strides(draft, node, target, args, kwargs)[1])
    originals = kwargs.pop("_all_bases")
    copies = [private_copy(draft, base, base.strides) for base in originals]
    draft.updated.update(copy.buffer for copy, base in zip(copies, originals) if base.buffer in draft.updated)
    traced_bases = [base.meta["val"] for base in node.kwargs["_all_bases"]]  # type: ignore[union-attr]

    def view(prefix: str) -> View | None:
        which = kwargs.pop(f"{prefix}_base_index")
        if which is None:
            return None
        base: View = copies[which]
        kwargs.pop(f"{prefix}_alias", None)
        if f"{prefix}_slice_dim" in kwargs:
            dim, start, end = (kwargs.pop(f"{prefix}_slice_{part}") for part in ("dim", "start", "end"))
            return narrowed(base, dim, start, smaller(end, base.shape[dim]) - start)
        if f"{prefix}_size" in kwargs:
            size, stride, start = (kwargs.pop(f"{prefix}_{part}") for part in ("size", "stride", "storage_offset"))
            offset = start - draft.sizes.index(traced_bases[which].storage_offset())
            return View(base.buffer, tuple(size), tuple(stride), offset, base.dtype)
        return base

    for name in _torch.written_parameters(target):
        if f"_{name}_length" not in kwargs:
            kwargs[name] = view(f"_{name}")
        elif (length := kwargs.pop(f"_{name}_length")) is None:
            kwargs[name] = None
        else:
            kwargs[name] = [view(f"_{name}_{n}") for n in range(length)]
    traced = list(node.meta["val"][: -len(copies)])
    returned = traced if len(traced) > 1 else traced[0]
    values = call_operator(draft, node, target, (), kwargs, returned, "it is a custom operator")
    bases = [
        copy_with_strides(draft, copy, draft.sizes.indices(x.stride()))
        for copy, x in zip(copies, node.meta["val"][-len(copies) :])
    ]
    return [*(values if len(traced) > 1 else [values]), *bases]
