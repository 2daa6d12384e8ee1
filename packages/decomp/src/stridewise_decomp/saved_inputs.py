"""The backward pass may compute again from an input that eager never saved. It must then not see a later write."""

from collections.abc import Collection
from operator import getitem
from typing import Any

from torch import Tag
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.utils.checkpoint import CheckpointPolicy

from stridewise_decomp._torch import (
    aten,
    call_beside,
    elements_of,
    example_of,
    fake_mode,
    is_backward,
    is_plain_fake,
    is_view,
)
from stridewise_decomp.cleanup import memory_owners
from stridewise_decomp.layouts import tensors_in
from stridewise_decomp.operators import restride
from stridewise_decomp.writes import may_overlap_itself

_LARGEST_STATE = 1 << 20
"""Elements. A larger input is more likely a frozen weight than a state, and autograd still reports a write to it."""


def inputs_that_may_change(joint: Graph, inputs: Any, first_gradient: int) -> set[str]:
    """The names of the inputs that the program may write before the backward pass, and still be right in eager."""
    owners = memory_owners(joint)
    placeholders = [node for node in joint.find_nodes(op="placeholder") if is_plain_fake(node.meta.get("val"))]
    updates = joint.find_nodes(op="call_function", target=aten.copy_.default)
    written = [node.args[0] for node in updates if not is_backward(node)]
    # A clone is how a program, or AOTAutograd, sets aside what is about to be overwritten.
    written += [x for x in placeholders if any(n.target is aten.clone.default and not n.kwargs for n in x.users)]
    storages = {x.meta["val"].untyped_storage() for x in written if x in placeholders}
    readers = (node for node in joint.nodes if is_backward(node) or "recompute" in node.meta)
    saved_by_eager = {owners[x] for node in readers for x in node.all_input_nodes}
    # A jagged gradient is known by the very tensor that holds its offsets.
    results: Any = joint.output_node().args[0]
    saved_by_eager.update(results[first_gradient:])
    primals = inputs[0] if inputs else ()  # torch gives none for a repeated region
    trained = {node for node, x in zip(joint.find_nodes(op="placeholder"), primals) if getattr(x, "requires_grad", 0)}
    restrided = joint.find_nodes(op="call_function", target=aten.as_strided.default)
    saved_by_eager.update(owners[node] for node in restrided)  # a copy lacks what lies around it
    return {
        node.name
        for node in placeholders
        if node.meta["val"].untyped_storage() in storages
        or (node not in saved_by_eager and node not in trained and _is_state(node.meta["val"]))
    }


def pin_vectors(joint: Graph, copied: Collection[str]) -> None:
    """What is computed again from a norm's or a layer's vectors sees them as the forward pass did.

    Batch norm's own update of its statistics, and a write through `.data`, change those without autograd's notice.
    """
    largest = max(map(elements_of, joint.nodes), default=0)
    inputs = [x for x in joint.find_nodes(op="placeholder") if x.name not in copied and 0 < elements_of(x) < largest]
    pending = [x for x in inputs if x.meta["val"].ndim == 1 and x.meta["val"].is_floating_point()]
    for vector in pending:
        users = [
            x for x in vector.users if x.op == "call_function" and not is_backward(x) and "recompute" not in x.meta
        ]
        views = [x for x in users if is_view(x.target) and is_plain_fake(x.meta.get("val"))]
        pending += [x for x in views if elements_of(x) <= elements_of(vector)]
        spreads = [x for x in views if x.target is aten.expand.default and elements_of(x) > elements_of(vector)]
        for user in (*filter(_is_pointwise, users), *spreads):
            saved = user
            if elements_of(user) > elements_of(vector):
                with joint.inserting_before(user):
                    saved = call_beside(user, aten.clone.default, vector)
                user.replace_input_with(vector, saved)
                if user in spreads:
                    _trace_again(user)
            saved.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _trace_again(view: Node) -> None:
    """A view of a copy has the copy's offset and strides, and so have its own views."""
    args, kwargs = map_arg((view.args, view.kwargs), lambda x: x.meta["val"])
    with fake_mode(next(tensors_in(args))):
        view.meta["val"] = view.target(*args, **kwargs)  # type: ignore[operator]
    for user in view.users:
        if (is_view(user.target) or user.target is getitem) and user.args[0] is view:
            _trace_again(user)


def _is_pointwise(node: Node) -> bool:
    return node.target is aten._to_copy.default or Tag.pointwise in getattr(node.target, "tags", ())


def saved_as_they_are(forward: GraphModule) -> set[int]:
    """The positions of results that are inputs which the graph does not write, or their views."""
    graph, owners = forward.graph, memory_owners(forward.graph)
    written = {node.args[0] for node in graph.find_nodes(op="call_function", target=aten.copy_.default)}
    unwritten = set(graph.find_nodes(op="placeholder")) - written
    results: Any = graph.output_node().args[0]
    return {at for at, node in enumerate(results) if owners.get(node) in unwritten}


def save_copies(forward: GraphModule, changing: Collection[str], live: Collection[int], first_saved: int) -> None:
    """Where one of those inputs, or a view of it, is saved for the backward pass, save a copy.

    At the positions `live`, eager too saves the input itself.
    """
    graph = forward.graph
    owners, output = memory_owners(graph), graph.output_node()
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    updates = graph.find_nodes(op="call_function", target=aten.copy_.default)
    for at, node in enumerate(results[first_saved:], first_saved):
        may_change = owners[node].op == "placeholder" and owners[node].name in changing
        if may_change and at not in live and is_plain_fake(node.meta["val"]):
            with graph.inserting_before(min([output, *(update for update in updates if update > node)])):
                results[at] = _copy_of(node)
    output.args = (tuple(results),)
    forward.recompile()


def _is_state(value: Any) -> bool:
    return (example_of(value.numel()) or 0) <= _LARGEST_STATE and not may_overlap_itself(value)


def _copy_of(node: Any) -> Node:
    value = node.meta["val"]
    if node.op != "placeholder" and may_overlap_itself(value):
        base = _copy_of(node.args[0])
        view: Node = node.graph.node_copy(node, lambda x: base if x is node.args[0] else x)
        _trace_again(view)
        return view
    keeps_strides = all(type(stride) is int for stride in value.stride()) and not may_overlap_itself(value)
    operator, settings = (restride, [list(value.stride())]) if keeps_strides else (aten.clone.default, [])
    copy: Node = node.graph.call_function(operator, (node, *settings))
    with fake_mode(value):
        copy.meta["val"] = operator(value, *settings)
    return copy
