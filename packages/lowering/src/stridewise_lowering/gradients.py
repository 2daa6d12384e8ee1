"""A backward program, and what is left of it when some of its results got no gradient."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph
from torch.fx import Node as GraphNode

from stridewise_ir import (
    FALSE,
    Bind,
    Buffer,
    Call,
    Compute,
    Handle,
    HostOp,
    Program,
    Step,
    Store,
    Variable,
    axes_for,
    const,
    leaves,
    positions,
)

from ._torch import operator_name
from .draft import Draft


@dataclass(frozen=True)
class Backward:
    """Autograd runs nothing for a gradient that never arrives. Zeros will not do: 0 times infinity is NaN."""

    program: Program
    """For when every gradient arrives."""
    needs: Mapping[str, frozenset[int]]
    """By a node's name, the positions of the incoming gradients that it depends on, if any."""
    outputs: Sequence[str | None]
    """The name of each output's node."""
    zeros: Mapping[Handle, Call]
    """How to make a tensor of zeros for a value that kernels cannot address."""

    def absent_nodes(self, missing: Collection[int]) -> set[str]:
        return {name for name, gradients in self.needs.items() if gradients.issubset(missing)}

    def without(self, missing: Collection[int]) -> Program:
        """The program that takes None at these positions. It gives None for what depends on them alone."""
        program, absent = self.program, self.absent_nodes(missing)
        inputs = tuple(None if at in missing else x for at, x in enumerate(program.inputs))
        undefined = {x for x in program.inputs if x not in inputs}
        steps: list[Step] = []
        for step in program.steps:
            is_absent = any(origin.node in absent for origin in step.origins)
            # A size is bound where it is first needed, and then serves every node.
            if is_absent and not (isinstance(step, Bind) and undefined.isdisjoint(step.uses)):
                undefined.update(x for x in step.defines if x not in inputs)
                continue
            for variable in (x for x in step.uses if x in undefined):  # where it is added to another gradient
                undefined.remove(variable)
                steps.append(replace(self._zero(variable), origins=step.origins))
            steps.append(step)
        outputs = tuple(None if name in absent else x for name, x in zip(self.outputs, program.outputs))
        return replace(program, inputs=inputs, steps=tuple(steps), outputs=outputs)

    def _zero(self, variable: Variable) -> Step:
        if isinstance(variable, Handle):
            return self.zeros[variable]
        if not isinstance(variable, Buffer):
            return Bind(variable, HostOp.VALUE(0))
        axes = axes_for([1 if stride == 0 and n != 0 else n for n, stride in zip(variable.shape, variable.strides)])
        mask = FALSE if 0 in variable.shape else None
        return Compute(axes, Store(variable.whole, positions(axes), const(0, variable.dtype), mask))


def as_backward(program: Program, graph: Graph, gradients: Collection[int], draft: Draft) -> Backward:
    placeholders = list(graph.find_nodes(op="placeholder"))
    needs = {placeholders[at]: frozenset([at]) for at in gradients}
    named = {x.name: x for x in needs}
    zeros: dict[Any, Call] = {}
    for node in graph.nodes:
        sources = [*_data_of(node), *map(named.get, node.meta.get("runs_for", ()))]
        if node.op == "call_function" and (found := [needs[x] for x in sources if x in needs]):
            needs[node] = frozenset().union(*found)
        value, traced = program.sources.get(node.name), node.meta.get("val")
        is_tensor = isinstance(value, Handle) and isinstance(traced, torch.Tensor)
        if node in needs and is_tensor and draft.sizes.knows(list(traced.shape)):
            like = {"dtype": traced.dtype, "device": traced.device, "layout": traced.layout}
            shape = draft.sizes.indices(traced.shape)
            zeros[value] = Call("torch.zeros", (shape,), like, value, reason="kernels cannot address it")
    outputs = [x.name if isinstance(x, GraphNode) else None for x in leaves(graph.output_node().args[0])]
    return Backward(program, {node.name: found for node, found in needs.items()}, outputs, zeros)


def _data_of(node: GraphNode) -> list[Any]:
    """Neither a gradient's size nor the token that orders effects needs the gradient itself."""
    name = operator_name(node.target)
    if name.startswith(("aten::sym_size", "aten::sym_stride", "aten::sym_numel", "aten::sym_storage_offset")):
        return []
    return node.all_input_nodes[1:] if name == "higher_order::with_effects" else node.all_input_nodes
