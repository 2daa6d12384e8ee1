"""Lets attention take its fastest kernel: no mask that only spells out causality, and no copies of shared heads."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from stridewise_decomp._torch import arguments_by_name, aten, is_view, packet, real_tensors, set_argument

_MASKS = {
    aten._scaled_dot_product_flash_attention_for_cpu.default: "attn_mask",
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: "attn_mask",
    aten._scaled_dot_product_efficient_attention.default: "attn_bias",
    aten._scaled_dot_product_efficient_attention_backward.default: "attn_bias",
    aten._scaled_dot_product_cudnn_attention.default: "attn_bias",
    aten._scaled_dot_product_cudnn_attention_backward.default: "attn_bias",
}
_TAKE_GROUPED_HEADS = (
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
)
_UNINITIALISED = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)
_WHOLE = 1 << 30
_LARGEST_EVALUATED = 1 << 27  # elements


def drop_constant_masks(graph: Graph, is_pure: Callable[[Node], bool]) -> None:
    """Models that are being traced build a causal mask from positions, where eager would pass `is_causal`."""
    is_causal: dict[Node, bool | None] = {}
    for node in graph.nodes:
        if (name := _MASKS.get(node.target)) is None:
            continue
        arguments = arguments_by_name(node)
        mask = arguments.get(name)
        if mask is None or arguments.get("is_causal"):
            continue
        if mask not in is_causal:
            value = _constant_value(mask, is_pure)
            is_causal[mask] = None if value is None else _as_causal_flag(value)
        if is_causal[mask] is not None:
            set_argument(node, name, None)
            set_argument(node, "is_causal", is_causal[mask])


def drop_empty_block_masks(graph: Graph) -> None:
    """Where `flex_attention` is given none, torch makes one of a single block, and sorts it on every call."""
    for node in graph.nodes:
        if getattr(node.target, "__name__", "") in ("flex_attention", "flex_attention_backward"):
            mask: Any = node.args[-5]
            if tuple(mask[-3:-1]) == (_WHOLE, _WHOLE):
                node.update_arg(len(node.args) - 5, (*mask[:2], *[None] * (len(mask) - 5), *mask[-3:]))


def _constant_value(root: Node, is_pure: Callable[[Node], bool]) -> Tensor | None:
    """The node's value, computed on the CPU, if it depends on no input."""
    needed, pending = {root}, [root]
    while pending:
        node = pending.pop()
        traced = node.meta.get("val")
        if not is_pure(node) or packet(node.target) in _UNINITIALISED or not isinstance(traced, Tensor):
            return None
        if type(traced.numel()) is not int or (traced.numel() > _LARGEST_EVALUATED and not is_view(node.target)):
            return None
        pending += [operand for operand in node.all_input_nodes if operand not in needed]
        needed.update(node.all_input_nodes)
    values: dict[Node, Any] = {}
    with real_tensors():
        for node in sorted(needed):
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            on_cpu = {name: "cpu" if name == "device" else value for name, value in kwargs.items()}
            values[node] = node.target(*args, **on_cpu)  # type: ignore[operator]
    return values[root]  # type: ignore[no-any-return]


def _as_causal_flag(mask: Tensor) -> bool | None:
    """False if the additive mask hides nothing, True if it hides just the future, and None otherwise."""
    with real_tensors():
        if mask.ndim < 2 or not mask.is_floating_point():
            return None
        mask = mask[tuple(slice(1 if stride == 0 else None) for stride in mask.stride()[:-2])]
        if not mask.any():
            return False
        rows, columns = mask.shape[-2:]
        if rows != columns or rows == 1:
            return None
        # The lowest float16 is near enough to real scores to let them through.
        hidden = -math.inf if mask.dtype is torch.float16 else torch.finfo(mask.dtype).min
        past = torch.ones(rows, columns, dtype=torch.bool, device="cpu").tril()
        return True if torch.where(past, mask == 0, mask <= hidden).all() else None


def share_repeated_heads(graph: Graph) -> None:
    """Pass keys and values as they were before each head was repeated. The results stay as they are."""
    for node in graph.nodes:
        if node.target in _TAKE_GROUPED_HEADS and not arguments_by_name(node).get("dropout_p"):
            key, value = _before_repeating(node.args[1]), _before_repeating(node.args[2])
            if key is not None and value is not None and key.meta["val"].shape[1] == value.meta["val"].shape[1]:
                node.args = (node.args[0], key, value, *node.args[3:])


def _before_repeating(repeated: Node) -> Node | None:
    """`x`, if this is `x[:, :, None].expand(b, g, n, s, d).reshape(b, g * n, s, d)`."""
    chain: list[Any] = [repeated]
    for expected in (aten._unsafe_view, aten.view), (aten.clone,), (aten.expand,), (aten.unsqueeze,):
        if packet(chain[-1].target) not in expected:
            return None
        chain.append(chain[-1].args[0])
    _, _, expanded, unsqueezed, original = chain
    # Symbolic sizes are compared as text, which adds no guard.
    shape, wide, result = (list(map(str, x.meta["val"].shape)) for x in (original, expanded, repeated))
    if len(shape) != 4 or unsqueezed.args[1] != 2 or wide[:2] + wide[3:] != shape or len(result) != 4:
        return None
    traced = original.meta["val"]
    fixed = type(traced.shape[1]) is int and str(traced.stride(3)) == "1"
    # On a GPU the kernels want aligned rows, which only the copy has for certain.
    aligned = traced.device.type == "cpu" or _is_aligned_intermediate(original)
    return original if fixed and aligned and result[:1] + result[2:] == shape[:1] + shape[2:] else None


def _is_aligned_intermediate(node: Any) -> bool:
    traced = node.meta["val"]
    while is_view(node.target):
        node = node.args[0]
    places = (*traced.stride()[:3], traced.storage_offset())
    return node.op == "call_function" and all(type(n) is int and n % 8 == 0 for n in places)


def lift_query_masks(module: GraphModule) -> None:
    """In a graph of Dynamo's, apply a mask that hides only whole queries after attention instead of within it.

    Encoders that are being traced pass such a mask. No fused kernel for a GPU takes it, so torch would spell out
    the scores in float32.
    """
    for node in module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        arguments = dict(zip(("query", "key", "value", "attn_mask", "dropout_p"), node.args)) | dict(node.kwargs)
        mask = arguments.get("attn_mask")
        if not isinstance(mask, Node) or arguments.get("dropout_p") or arguments.get("is_causal"):
            continue
        traced, result = mask.meta.get("example_value"), node.meta.get("example_value")
        if traced is None or result is None:
            continue
        by_query = traced.dtype is torch.bool and traced.ndim > 0 and str(traced.stride(-1)) == "0"
        if by_query and traced.is_cuda and str(traced.shape[-1]) != "0" and result.is_contiguous():
            with module.graph.inserting_before(node):
                lifted = module.graph.call_function(_attend_then_mask, node.args, node.kwargs)
            node.replace_all_uses_with(lifted, propagate_meta=True)
            module.graph.erase_node(node)
            module.recompile()


def _attend_then_mask(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor, *rest: Any, **named: Any) -> Tensor:
    return (F.scaled_dot_product_attention(query, key, value, None, *rest, **named) * attn_mask[..., :1]).contiguous()
