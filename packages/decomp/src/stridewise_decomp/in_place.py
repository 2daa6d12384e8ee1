"""Rewrites the writes that torch's functionalisation gets wrong, in a graph of Dynamo's."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from stridewise_decomp._torch import (
    contiguous_strides,
    example_of,
    is_channels_last,
    is_expanded,
    is_known_contiguous,
    is_permuted,
    is_plain_fake,
)
from stridewise_decomp.aliases import Aliases
from stridewise_decomp.calls import CONVOLUTIONS, name_of, tensors_of
from stridewise_decomp.strides import has_departure
from stridewise_decomp.writes import is_elementwise_write, is_plain_diagonal_fill

# Functionalisation puts `y = y.tril()` for `y.tril_()`. These give a contiguous result whatever `y` was.
_REWRITE_ALL = {
    *("masked_fill_", "masked_scatter_", "tril_", "triu_", "cumsum_", "cumprod_", "renorm_", "bernoulli_"),
    *("addmm_", "baddbmm_", "floor_divide_", "xlogy_", "copysign_", "mvlgamma_", "zero_"),
}
_SCATTER = {"index_add_", "index_copy_", "index_fill_", "index_reduce_", "scatter_", "scatter_add_", "scatter_reduce_"}


def repair_writes(module: GraphModule) -> None:
    """Let a written tensor keep its strides, and a write to a diagonal or to windows reach just those elements."""
    for part in module.modules():
        if isinstance(part, GraphModule):
            aliases, is_misled = Aliases(part), has_departure(part)
            written = {view for targets in aliases.writes.values() for x in targets for view in aliases.lineage(x)}
            replaced: dict[Node, Any] = {node: _windows for node in written if node.target == "unfold"}
            replaced |= {node: _fill_diagonal for node in aliases.writes if is_plain_diagonal_fill(node)}
            copied = [node for node in aliases.writes if _loses_strides(node, aliases, is_misled)]
            for node in [node for node in copied if not is_misled and _can_scatter_in_memory_order(node)]:
                copied.remove(node)
                node.args, replaced[node] = (node.target, *node.args), _scatter_in_memory_order
            for node, function in replaced.items():
                node.op, node.target = "call_function", function
            for node in copied:
                _write_through_a_copy(node)
            if replaced or copied:
                part.recompile()


def _loses_strides(call: Node, aliases: Aliases, is_misled: bool) -> bool:
    target = call.meta.get("example_value")
    if not call.args or not is_plain_fake(target):
        return False
    if name_of(call) not in _REWRITE_ALL | _SCATTER:
        return is_elementwise_write(call) and _may_change_format(target, call)
    if (is_known_contiguous(target) and not is_misled) or is_expanded(target):
        return False
    # A scatter into an input writes a few elements, where a copy would write all. Mere gaps are not worth that.
    return name_of(call) in _REWRITE_ALL or aliases.owner(call).op != "placeholder" or is_permuted(target)


def _may_change_format(target: Tensor, call: Node) -> bool:
    """Of an image with one channel or one pixel, another operand would decide whether it counts as channels-last."""
    lone = [type(n) is int and n == 1 for n in target.shape]
    if target.ndim not in (3, 4, 5) or call.kwargs.get("out") is not None:
        return False
    if any(lone) and _has_a_stray_stride(target):
        return True
    if target.ndim == 3:  # a convolution takes a signal as an image of one line
        return lone[1] and not CONVOLUTIONS.isdisjoint(map(name_of, call.graph.nodes))
    if any(lone) and is_permuted(target) and not is_channels_last(target):  # only a lone side's stride may deny it
        return True
    if not (lone[1] or all(lone[2:])):
        return False
    return any(str(x.stride()) != str(target.stride()) for node in call.all_input_nodes for x in tensors_of(node))


def _has_a_stray_stride(x: Tensor) -> bool:
    """Whether `x` is dense, but a side of one element has a stride that neither memory format would give it."""
    sizes, strides = [example_of(n) for n in x.shape], tuple(map(example_of, x.stride()))
    if None in (*sizes, *strides) or not _is_dense(x):
        return False
    images, *sides, channel = contiguous_strides([sizes[0], *sizes[2:], sizes[1]])
    return strides != contiguous_strides(sizes) and (x.ndim == 3 or strides != (images, channel, *sides))


def _can_scatter_in_memory_order(call: Node) -> bool:
    is_method = call.op == "call_method" and call.target in _SCATTER
    has_tensors_by_name = any(isinstance(x, Node) for x in call.kwargs.values())
    is_by_position = is_method and len(call.args) > 2 and type(call.args[1]) is int and not has_tensors_by_name
    return is_by_position and _is_dense(call.meta["example_value"])


def _is_dense(x: Tensor) -> bool:
    """Detached, since autograd refuses any use of a view that was made and written under `no_grad`."""
    return is_known_contiguous(x.detach().permute(_memory_order(x)))


def _memory_order(x: Tensor) -> list[int]:
    return sorted(range(x.ndim), key=lambda d: -(example_of(x.stride(d)) or 0))


def _scatter_in_memory_order(method: str, x: Tensor, dim: int, *operands: Any, **settings: Any) -> Tensor:
    """Its contiguous result then has the order of `x`."""
    order = _memory_order(x)
    permuted = (y.permute(order) if isinstance(y, Tensor) and y.ndim == x.ndim else y for y in operands)
    getattr(x.permute(order), method)(order.index(dim % x.ndim), *permuted, **settings)
    return x


def _write_through_a_copy(node: Node) -> None:
    """Put `y.copy_(y.clone().tril_())` for `y.tril_()`."""
    graph, target = node.graph, node.args[0]
    with graph.inserting_before(node):
        clone = graph.call_method("clone", (target,))
    with graph.inserting_after(node):
        written = graph.call_method("copy_", (target, node))
    node.replace_all_uses_with(written, lambda user: user is not written)
    node.update_arg(0, clone)
    clone.meta, written.meta = dict(node.meta), dict(node.meta)


def _fill_diagonal(x: Tensor, value: Any) -> Tensor:
    """Torch's own takes `as_strided`, at the storage offset that was traced."""
    x.diagonal().fill_(value)
    return x


def _windows(x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """`unfold` by other views. Functionalisation undoes `unfold` by its gradient, which is zero between windows."""
    windows = x.unfold(dimension, size, step)
    if x.ndim == 0:
        return windows
    dim = dimension % x.ndim
    count = windows.shape[dim]
    if count == 1:
        return x.narrow(dim, 0, size).unsqueeze(dim).movedim(dim + 1, -1)
    if step < size or count * step > x.shape[dim]:
        raise NotImplementedError(
            f"torch cannot trace a write to unfold({dimension}, {size}, {step}) of a length of {x.shape[dim]}"
        )
    steps = torch.unflatten(x.narrow(dim, 0, count * step), dim, (count, step))
    return steps.narrow(dim + 1, 0, size).movedim(dim + 1, -1)
