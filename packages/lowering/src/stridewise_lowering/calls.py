"""Runs a node on the host, with eager's strides, and says truly what the call may do."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx import Node as GraphNode

from stridewise_ir import Buffer, Handle, Scalar, View, dense_strides, leaves, map_leaves

from . import _torch
from .copies import copy_into, copy_with_strides
from .draft import Draft
from .scalars import is_integer, is_number, scalar_dtype
from .tensors import is_result_used, owners

_COLLECTIVES = {"_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "c10d", "_dtensor"}
_DECLARED = {"profiler", "inductor", "fsdp", "export", *_COLLECTIVES}
"""Like ATen's, these touch no memory but that of their arguments."""
_SCATTERS = {f"aten::{name}" for name in ("index_put", "index_copy", "index_add", "scatter", "scatter_add")}
_RESHAPES = {"aten::view.default", "aten::_unsafe_view.default"}


def lower_call(draft: Draft, node: GraphNode, args: Sequence[Any], kwargs: Mapping[str, Any], reason: str) -> Any:
    if "eager_input_vals" in node.meta or is_foreign(node.target):
        args, kwargs = with_needed_strides(draft, node, node.target, args, kwargs)
    # The partitioner adds nodes that say nothing of their results, which are then handles.
    traced = node.meta.get("val", object() if node.users else None)
    if _updates_an_input(draft, node, args):
        return _update_a_copy(draft, node, args, kwargs, reason)
    return call_operator(draft, node, node.target, args, kwargs, traced, reason)


def _updates_an_input(draft: Draft, node: GraphNode, args: Sequence[Any]) -> bool:
    if not _torch.is_operator(node.target) or _torch.operator_name(node.target).partition(".")[0] not in _SCATTERS:
        return False
    is_input = isinstance(base := args[0], View) and base.buffer in draft.updated
    return is_input and base.buffer.device_type in draft.devices and not draft.standalone


def _update_a_copy(draft: Draft, node: GraphNode, args: Sequence[Any], kwargs: Mapping[str, Any], reason: str) -> View:
    """In this form the scheduler can drop the copy."""
    name, _, overload = _torch.operator_name(node.target).removeprefix("aten::").partition(".")
    copy = copy_into(draft, draft.buffer_like(node.name, node.meta["val"]).whole, args[0])
    draft.updated.add(copy.buffer)
    in_place = getattr(getattr(_torch.aten, f"{name}_"), overload)
    call_operator(draft, node, in_place, (copy, *args[1:]), kwargs, None, reason)
    return copy


def call_operator(
    draft: Draft,
    node: GraphNode,
    target: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    traced: Any,
    reason: str,
    effect: bool = False,
) -> Any:
    """Call `target`, which is the node's own or one that it wraps, and whose traced result is `traced`."""
    name = _torch.operator_name(target)
    named = _torch.named_arguments(target, args, kwargs) if _torch.is_operator(target) else {}
    writes = owners([named[p] for p in _torch.written_parameters(target)]) if named else ()
    if name == "higher_order::triton_kernel_wrapper_mutation":
        writes = owners(dict(kwargs))
    communicates = name.partition("::")[0] in _COLLECTIVES
    draws = torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()) and named.get("dropout_p") != 0
    checks = traced is None or "check" in name or "assert" in name
    opaque = is_foreign(target) or _torch.is_higher_order(target)
    shares = _torch.may_alias(target) or name.endswith("::wait_tensor.default")
    function = _function(draft, target)
    if name in _RESHAPES and isinstance(args[0], Handle):
        function = "torch.reshape"  # nothing holds a handle to its traced strides
    return call(
        draft,
        node,
        function,
        args,
        traced,
        aliases=owners([tuple(args), dict(kwargs)]) if shares else (),
        kwargs=dict(kwargs),
        writes=writes,
        effect=effect or bool(writes) or communicates or draws or checks or _torch.is_higher_order(target),
        retains=opaque or "as_strided" in name or name.startswith("aten::set"),
        follows_layout=name == "aten::convolution_backward.default",
        reason=reason,
    )


def call(
    draft: Draft,
    node: GraphNode,
    function: str | Handle,
    args: Sequence[Any],
    traced: Any,
    aliases: Sequence[Buffer | Handle],
    **facts: Any,
) -> Any:
    """Add a call, and return its results as values of the graph."""
    if _is_barrier(node):
        facts |= {"barrier": True, "effect": True}
    if not node.meta.get("unbacked_bindings"):
        results, values = _results(draft, node, traced, aliases)
        draft.call(function, args, results, **facts)
        return values
    # No buffer is declared until its sizes have been read and checked.
    returned = Handle(draft.name(f"{node.name}_result"), tuple(aliases))
    draft.call(function, args, returned, **facts)
    draft.sizes.bind_new_symbols(node, returned)
    results, values = _results(draft, node, traced, [returned])
    draft.adopt(returned, results)
    return values


def _is_barrier(node: GraphNode) -> bool:
    """Whether the node calls an operator that does more than its schema says: itself, wrapped, or in a subgraph."""
    foreign: list[Any] = [x for x in (node.target, *node.args[:2]) if is_foreign(x)]
    if any(x.namespace not in _DECLARED and _torch.is_called_for_effect(x) for x in foreign):
        return True
    bodies = (
        getattr(node.graph.owning_module, str(x.target), None) for x in node.all_input_nodes if x.op == "get_attr"
    )
    return any(_is_barrier(x) for body in bodies if isinstance(body, GraphModule) for x in body.graph.nodes)


def _results(draft: Draft, node: GraphNode, traced: Any, aliases: Sequence[Buffer | Handle]) -> tuple[Any, Any]:
    def variable(x: Any) -> Any:
        if x is None or (is_integer(x) and draft.sizes.knows(x)):
            return None
        if is_number(x):
            return draft.sizes.declare(x) if is_integer(x) else Scalar(draft.name(node.name), scalar_dtype(x))
        if draft.can_address(x) and draft.sizes.knows([x.shape, x.stride()]):
            buffer = draft.buffer_like(node.name, x, aliases)
            if draft.sizes.knows(x.storage_offset()):
                draft.storage_offsets[buffer] = draft.sizes.index(x.storage_offset())
            return buffer
        return Handle(draft.name(node.name), tuple(aliases))

    def value(result: Any, x: Any) -> Any:
        if is_integer(x) and draft.sizes.knows(x):
            return draft.sizes.index(x)
        return result.whole if isinstance(result, Buffer) else result

    if any(isinstance(x, dict) for x in (traced, *(traced if isinstance(traced, list | tuple) else ()))):
        handle = Handle(draft.name(node.name), tuple(aliases))
        return handle, handle
    wanted = traced
    if isinstance(traced, list | tuple) and "val" in node.meta and traced is node.meta["val"]:
        wanted = [x if is_result_used(node, n) else None for n, x in enumerate(traced)]
    results = map_leaves(variable, wanted)
    originals = leaves(wanted)
    return results, map_leaves(lambda result: value(result, next(originals)), results)


def is_foreign(target: Any) -> bool:
    """Whether this is an operator from outside torch's own library, which may do anything with its arguments."""
    return _torch.is_operator(target) and target.namespace not in ("aten", "prims")


def with_needed_strides(
    draft: Draft, node: GraphNode, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, Any]:
    """Decompositions may have changed the strides that an operator would get in eager."""
    need = _torch.layout_need(target) if _torch.is_operator(target) else torch.Tag.needs_exact_strides
    if need == torch.Tag.flexible_layout:
        return args, kwargs

    def conform(x: Any, eager: Any) -> Any:
        if isinstance(x, list | tuple):
            same_length = isinstance(eager, list | tuple) and len(eager) == len(x)
            return type(x)(map(conform, x, eager if same_length else [None] * len(x)))
        if isinstance(x, View) and need == torch.Tag.needs_contiguous_strides:
            return copy_with_strides(draft, x, dense_strides(x.shape))
        if isinstance(x, View) and isinstance(eager, torch.Tensor) and draft.sizes.knows(eager.stride()):
            return copy_with_strides(draft, x, draft.sizes.indices(eager.stride()))
        return x

    eager_args, eager_kwargs = node.meta.get("eager_input_vals", ((), {}))
    return conform(tuple(args), eager_args), {k: conform(x, eager_kwargs.get(k)) for k, x in kwargs.items()}


def _function(draft: Draft, target: Any) -> str | Handle:
    if _torch.is_operator(target) or _torch.is_higher_order(target):
        return "torch.ops." + _torch.operator_name(target).replace("::", ".")
    return "operator.getitem" if target is operator.getitem else draft.constant("function", target)
