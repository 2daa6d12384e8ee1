"""What AOTAutograd's calling convention says about the inputs and outputs of one graph."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from stridewise_ir import Program, View

from ._torch import aot, fakes

Role: TypeAlias = Literal["inference", "forward", "backward"]


@dataclass(frozen=True)
class Boundary:
    """All numbers are positions among the graph's inputs or outputs."""

    frozen: Sequence[int] = ()
    """Parameters and buffers that are constant."""
    saved: Sequence[int] = ()
    """Outputs that only our own backward graph reads, so that their strides are free."""
    input_strides: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    """The strides that the forward graph chose for those."""
    unguarded: Sequence[int] = ()
    """Saved tensors: hooks may hand them back with other strides."""
    donated: Sequence[int] = ()
    """Saved tensors that nothing else can see, so that the backward graph may overwrite them."""
    gradients: Sequence[int] = ()
    """The gradients of the forward graph's outputs, where the graph expects plain memory."""
    written_later: Sequence[int] = ()
    """Inputs that AOTAutograd writes after the graph has run."""
    optional: Sequence[int] = ()
    """The gradients of the forward graph's outputs, any of which may be None."""
    visible: Sequence[int] = ()
    """Outputs that the caller gets, each as an object of its own."""
    reaches_outside_inputs: bool = False
    """`as_strided` may read memory around an input, so a copy could not stand in for it."""


def boundary_of(
    graph: GraphModule, example_inputs: Sequence[Any], role: Role, freezing: bool, donated: Sequence[int]
) -> Boundary:
    placeholders = graph.graph.find_nodes(op="placeholder")
    tensors = {at: value for at, node in enumerate(placeholders) if _is_strided(value := node.meta.get("val"))}
    sharing: dict[int, list[int]] = {}
    for at, tensor in tensors.items():
        sharing.setdefault(fakes.storage_key(tensor), []).append(at)
    written = fakes.written_nodes(graph)
    restrided = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.as_strided.default)
    shared: dict[str, Any] = {
        "reaches_outside_inputs": any(fakes.storage_key(node.meta["val"]) in sharing for node in restrided),
    }
    if role == "backward":
        saved = [at for at in tensors if not placeholders[at].name.startswith("tangents")]
        actual = {at: example_inputs[at].stride() for at in saved if _is_static(tensors[at])}
        moved = {at: strides for at, strides in actual.items() if strides != tensors[at].stride()}
        alone = [at for at in donated if at in tensors and len(sharing[fakes.storage_key(tensors[at])]) == 1]
        optional = [at for at, x in enumerate(placeholders) if x.name.startswith("tangents") and "token" not in x.name]
        used = [at for at in optional if at in tensors and placeholders[at].users]
        gradients = [at for at in used if not (tensors[at].is_neg() or tensors[at].is_conj())]
        shared |= {"gradients": gradients, "optional": optional}
        return Boundary(input_strides=moved, unguarded=saved, donated=alone, **shared)
    outputs: Any = graph.graph.output_node().args[0]
    shared["visible"] = [at for at in aot.visible_outputs(len(outputs)) if not _may_be_offsets(outputs[at])]
    shared["written_later"] = [at for at in aot.inputs_written_after() if at in tensors]
    if role == "forward":
        return Boundary(saved=_private_activations(graph, set(sharing)), **shared)
    static = (at for at in aot.static_inputs() if at in tensors and placeholders[at] not in written)
    return Boundary(frozen=[at for at in static if freezing and at not in shared["written_later"]], **shared)


def return_inputs_themselves(graph: GraphModule) -> None:
    """Where a view of a written input is returned, take that view of the input rather than of its new value.

    The value then needs no memory of its own, and the view has the input's offset, which torch 2.11 relies on.
    """
    output, placeholders = graph.graph.output_node(), graph.graph.find_nodes(op="placeholder")
    updates = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    new_values = {update.args[0]: update.args[1] for update in updates}

    def moved(node: Any, written: Node) -> Node | None:
        if node is new_values[written]:
            return written
        is_view = fakes.is_view(node.target) or node.target is operator.getitem
        if not is_view or node.meta.get("unbacked_bindings") or (base := moved(node.args[0], written)) is None:
            return None
        with graph.graph.inserting_before(output):
            view = graph.graph.node_copy(node, lambda x: base if x is node.args[0] else x)
        args, kwargs = map_arg((view.args, view.kwargs), lambda x: x.meta["val"])
        view.meta["val"] = node.target(*args, **kwargs)
        return view

    results = list(output.args[0])  # type: ignore[arg-type]
    for at, source in aot.outputs_in_inputs().items():
        if placeholders[source] in new_values:
            results[at] = moved(results[at], placeholders[source]) or results[at]
    output.args = (tuple(results),)


def report_strides(scheduled: Program, boundary: Boundary) -> None:
    """Tell AOTAutograd what the backward graph will be given."""
    if boundary.saved:
        outputs = enumerate(scheduled.outputs)
        aot.report_output_strides(
            [x.strides if at in boundary.saved and isinstance(x, View) else None for at, x in outputs]
        )


def devices_of(graph: GraphModule) -> set[str]:
    """Every device that a graph of Dynamo's or of AOTAutograd's touches."""
    found: set[torch.device] = set()
    for node in fakes.all_nodes(graph):
        value = node.meta.get("val", node.meta.get("example_value"))
        values: Iterable[Any] = value if isinstance(value, list | tuple) else [value]
        found.update(fakes.device_of(x) for x in values if isinstance(x, torch.Tensor))
    return set(map(str, found))


def _private_activations(graph: GraphModule, input_storages: set[int]) -> list[int]:
    outputs: Any = graph.graph.output_node().args[0]
    values: list[Any] = [x.meta.get("val") if isinstance(x, Node) else x for x in outputs]
    storages = {at: fakes.storage_key(value) for at, value in enumerate(values) if _is_strided(value)}
    saved = aot.saved_outputs(len(values))
    seen = input_storages | {storage for at, storage in storages.items() if at not in saved}
    return [at for at in saved if at in storages and storages[at] not in seen and _is_static(values[at])]


def _may_be_offsets(output: object) -> bool:
    """Two jagged tensors have the same size only if one and the same object holds their offsets."""
    value = output.meta.get("val") if isinstance(output, Node) else None
    return isinstance(value, torch.Tensor) and value.ndim == 1 and value.dtype in (torch.int32, torch.int64)


def _is_strided(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided


def _is_static(tensor: Any) -> bool:
    return all(isinstance(n, int) for n in (*tensor.shape, *tensor.stride()))
