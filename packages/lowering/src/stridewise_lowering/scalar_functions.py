"""Turns a subgraph on 0-d tensors, such as a `score_mod`, into an expression of its arguments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch.fx import GraphModule
from torch.fx import Node as GraphNode

from stridewise_ir import (
    Buffer,
    Compute,
    Expr,
    Load,
    Step,
    Variable,
    View,
    is_dense,
    leaves,
    load,
    map_leaves,
    masked,
    positions,
    rewrite,
    substitute,
)

from . import _torch
from ._torch import aten
from .draft import Draft
from .registry import Unsupported
from .tensors import TORCH_DTYPES

NodeLowering: TypeAlias = Callable[[GraphModule, GraphNode, dict[GraphNode, Any]], Any]
"""Lowers a node of a subgraph into the draft, given the values of those before it."""


@dataclass(frozen=True)
class Terms:
    """A captured tensor's gradient: zeros, with each value added at its indices."""

    parts: tuple[tuple[Sequence[Any], Any], ...]


@dataclass(frozen=True)
class ScalarFunctions:
    draft: Draft
    lower: NodeLowering
    example: torch.Tensor
    """A traced tensor on the device of the arguments."""

    def apply(self, module: GraphModule, arguments: Sequence[Expr], captured: Sequence[Any], nodes: Any) -> list[Any]:
        """Each result is an expression, `Terms` of expressions, or None. `nodes` stand for the captured values."""
        draft, device = self.draft, "cpu" if self.example.is_cpu else str(self.example.device)
        # Torch traces it with other dtypes than eager calls it with.
        traced = [x.meta["val"] if isinstance(x, GraphNode) else x for x in nodes]
        module = _torch.retraced(module, self.example, [TORCH_DTYPES[x.dtype] for x in arguments], traced)
        given = {Buffer(draft.name("argument"), x.dtype, (), (), device): x for x in arguments}
        values = dict(zip(module.graph.find_nodes(op="placeholder"), [*(x.whole for x in given), *captured]))
        first = len(draft.steps)
        try:
            for node in module.graph.nodes:
                if node.op not in ("placeholder", "output"):
                    values[node] = self._value(module, node, values)
        finally:
            dependent: set[Variable] = set(given)
            steps, draft.steps[first:] = draft.steps[first:], []
            for step in steps:
                if dependent.isdisjoint(step.uses + step.defines):
                    draft.steps.append(step)
                else:
                    dependent.update(step.defines)
        element = _Elements(given, steps, dependent)
        results = (values.get(x, x) for x in leaves(module.graph.output_node().args[0]))
        return [Terms(map_leaves(element, x.parts)) if isinstance(x, Terms) else element(x) for x in results]

    def _value(self, module: GraphModule, node: GraphNode, values: dict[GraphNode, Any]) -> Any:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            raise Unsupported("its function of the scores draws random numbers")
        args = map_leaves(lambda x: values[x] if isinstance(x, GraphNode) else x, node.args)
        scattered = [x for x in leaves(args) if isinstance(x, Terms)]
        if _torch.operator_name(node.target) == "flex_lib::zeros_and_scatter.default" and not scattered:
            if len(args[0]) != len(args[1]):
                raise Unsupported("its function of the scores picks whole rows of a tensor that needs a gradient")
            return Terms(((args[1], args[2]),))
        if not scattered:
            return self.lower(module, node, values)
        if node.target is aten.add.Tensor and len(scattered) == 2 and not node.kwargs:
            return Terms(scattered[0].parts + scattered[1].parts)
        if node.target in (aten._to_copy.default, aten.alias.default, aten.detach.default):
            return scattered[0]
        raise Unsupported("its function of the scores computes with a whole tensor that needs a gradient")


class _Elements:
    """Gives the value of a 0-d view, with the steps that made it inlined."""

    def __init__(self, given: dict[Buffer, Expr], steps: Sequence[Step], dependent: set[Variable]) -> None:
        self._known: dict[Variable, tuple[Sequence[Any], Expr]] = {buffer: ((), x) for buffer, x in given.items()}
        for step in steps:
            is_first = self._known.keys().isdisjoint(step.defines)
            if isinstance(step, Compute) and is_first and _defines_all(step):
                self._known[step.buffer] = step.axes, self._inlined(step.store.value)
            elif not is_first or not dependent.isdisjoint(step.uses + step.defines):
                raise Unsupported("its function of the scores is not pointwise")

    def __call__(self, value: Any) -> Expr | None:
        if value is not None and not (isinstance(value, View) and not value.shape):
            raise Unsupported("its function of the scores does not give single numbers")
        return None if value is None else self._inlined(load(value, ()))

    def _inlined(self, value: Expr) -> Expr:
        def expand(node: Any) -> Any:
            if not (isinstance(node, Load) and isinstance(node.source, View) and node.source.buffer in self._known):
                return node
            if node.dtype is not node.source.buffer.dtype:
                raise Unsupported("its function of the scores reinterprets bits")
            axes, element = self._known[node.source.buffer]
            return masked(substitute(element, dict(zip(axes, node.source.coordinates(node.indices)))), node.mask)

        return rewrite([value], rule=expand)[0]  # type: ignore[no-any-return]


def _defines_all(step: Compute) -> bool:
    store, whole = step.store, step.buffer.whole
    is_plain = store.mask is None and store.combine is None and not store.scatters and not step.inner
    return is_plain and store.target is whole and store.indices == positions(step.axes) and is_dense(whole)
