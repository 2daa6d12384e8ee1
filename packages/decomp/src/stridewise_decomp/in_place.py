"""Rewrites the writes that torch's functionalisation gets wrong, in a graph of Dynamo's."""

import inspect
import operator
from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from stridewise_decomp._torch import is_known_contiguous, is_permuted, is_plain_fake

# Functionalisation puts `y = y.tril()` for `y.tril_()`. These give a contiguous result whatever `y` was.
_REWRITE_ALL = {
    *("masked_fill_", "masked_scatter_", "tril_", "triu_", "cumsum_", "cumprod_", "renorm_", "bernoulli_"),
    *("addmm_", "baddbmm_", "floor_divide_", "xlogy_", "copysign_", "mvlgamma_"),
}
_SCATTER = {"index_add_", "index_copy_", "index_fill_", "index_reduce_", "scatter_", "scatter_add_", "scatter_reduce_"}
_ASSIGNMENTS = {
    *("setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow"),
    *("iand", "ior", "ixor", "ilshift", "irshift"),
}


def repair_writes(module: GraphModule) -> None:
    """Let a written tensor keep its strides, and a write to the windows of `unfold` spare what lies between them."""
    for part in module.modules():
        if isinstance(part, GraphModule):
            inputs = {storage for node in part.graph.find_nodes(op="placeholder") for storage in _storages(node)}
            calls = [node for node in part.graph.nodes if node.op in ("call_method", "call_function")]
            windows = [node for node in calls if node.target == "unfold" and _is_written(node)]
            writes = [node for node in calls if _loses_strides(node, inputs)]
            for node in windows:
                node.op, node.target = "call_function", _windows
            for node in writes:
                _write_through_a_copy(node)
            if windows or writes:
                part.recompile()


def _loses_strides(call: Node, inputs: Collection[object]) -> bool:
    target = call.meta.get("example_value")
    if _name(call) not in _REWRITE_ALL | _SCATTER or not call.args or not is_plain_fake(target):
        return False
    if is_known_contiguous(target) or "0" in map(str, target.stride()):
        return False
    # A scatter into an input writes a few elements, where a copy would write all. Mere gaps are not worth that.
    return _name(call) in _REWRITE_ALL or target.untyped_storage() not in inputs or is_permuted(target)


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


def _is_written(view: Node) -> bool:
    """Whether anything writes to it, or to a view of it."""
    for user in view.users:
        is_in_place = _name(user).endswith("_") and user.target not in (operator.and_, operator.or_)
        if user.kwargs.get("out") is view or (view in _first_operands(user) and (is_in_place or _assigns(user))):
            return True
        if _storages(user) & _storages(view) and _is_written(user):
            return True
    return False


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", str(node.target)).partition(".")[0].removesuffix("__")


def _first_operands(node: Node) -> Sequence[object]:
    first = node.args[0] if node.args else ()
    return first if isinstance(first, list | tuple) else [first]


def _assigns(node: Node) -> bool:
    """As `+=` does, or a function of `torch.nn.functional` with `inplace`."""
    if getattr(node.target, "__module__", None) == "torch.nn.functional" and inspect.isfunction(node.target):
        return bool(inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments.get("inplace"))
    return _name(node).removeprefix("__") in _ASSIGNMENTS


def _storages(node: Node) -> set[object]:
    value = node.meta.get("example_value")
    return {x.untyped_storage() for x in (value if isinstance(value, list | tuple) else [value]) if is_plain_fake(x)}


def _windows(x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """`unfold` by other views. Functionalisation undoes `unfold` by its gradient, which is zero between windows."""
    windows = x.unfold(dimension, size, step)
    if x.ndim == 0:
        return windows
    dim = dimension % x.ndim
    count = windows.shape[dim]
    if count == 1:
        return x.narrow(dim, 0, size).unsqueeze(dim).movedim(dim + 1, -1)
    if step < size:
        return windows  # torch refuses to write to these
    if count * step > x.shape[dim]:
        raise NotImplementedError(
            f"torch cannot trace a write to unfold({dimension}, {size}, {step}) of a length of {x.shape[dim]}: "
            "it would zero the elements between the windows. Write to slices with a step instead."
        )
    steps = torch.unflatten(x.narrow(dim, 0, count * step), dim, (count, step))
    return steps.narrow(dim + 1, 0, size).movedim(dim + 1, -1)
