"""The way of one ATen graph through the compiler."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch.fx import GraphModule

from stridewise_decomp import fold_frozen, is_barrier, is_refused, simplify
from stridewise_lowering import lower_backward, lower_graph

from .backward import CompiledBackward
from .boundary import Role, boundary_of, devices_of, return_inputs_themselves
from .compiled import Boxed
from .denormals import keeping_denormals
from .finishing import Finishing, Observer, log_stage
from .options import Options
from .targets import device_type, targets_for


@keeping_denormals()  # a backward graph may be compiled long after its forward graph
def compile_graph(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    role: Role,
    options: Options,
    observer: Observer | None,
    donated: Sequence[int] = (),
) -> Boxed:
    freezing = options.freezing and not any(map(is_barrier, graph.graph.nodes))
    boundary = boundary_of(graph, example_inputs, role, freezing, donated)
    targets = targets_for(devices_of(graph), options)
    if boundary.reaches_outside_inputs:
        options = replace(options, cudagraphs=False)

    if role == "inference":  # the partitioner has simplified the others
        return_inputs_themselves(graph)
        simplify(graph, fallback_random=options.fallback_random)
    if boundary.frozen:
        fold_frozen(graph, boundary.frozen)
    log_stage("graph", role, graph)

    devices = set(map(device_type, targets))
    finish = Finishing(role, boundary, targets, options, (observer, graph) if observer else None)
    if role == "backward":
        return CompiledBackward(lower_backward(graph, boundary.optional, devices=devices), finish)
    return finish(lower_graph(graph, devices=devices, is_refused=is_refused))
