"""The option `verify`: checks each kernel against eager's operators, on the values that the kernel was given."""

import operator
import threading
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from stridewise_ir import Buffer, Call, Handle, Launch, Step, View, leaves

from . import _torch
from .observing import Boxed, Stages
from .probes import Probes, has_storage, name_of, with_copies
from .reference import Reference, unknown_ancestors
from .reproducing import write_script


class VerificationError(AssertionError):
    """A kernel's result differs from eager's by more than rounding can explain."""


class Verifier:
    """An observer's replacement for a compiled graph. It runs the graph once, so effects happen once.

    A result that passes stands in for eager's from then on: errors do not add up, and random draws are shared.
    """

    def __init__(self, options: Mapping[str, Any], stages: Stages, _: Boxed) -> None:
        """`options` are those of the backend that a script needs to reproduce a fault."""
        self._options, self._stages = options, stages
        self._graph = stages.graph.graph
        self._makers: dict[str, list[Launch | Call]] = defaultdict(list)
        for step in stages.scheduled.setup + stages.scheduled.steps:
            for origin in step.origins if isinstance(step, Launch | Call) else ():
                self._makers[origin.node].append(step)  # type: ignore[arg-type]
        self._call = threading.local()
        probes, steps = Probes(stages), []
        completed = self._completed_nodes()
        for step in stages.scheduled.steps:
            steps.append(step)
            if results := completed.get(step):
                after = self._after_call if isinstance(step, Call) else self._after_kernel
                steps.append(probes.call(partial(after, list(results)), *results.values()))
        self._run = probes.load(steps)

    def __call__(self, args: list[Any]) -> Any:
        written = self._stages.scheduled.written_inputs
        inputs, before = list(args), with_copies(args, written)
        known = dict(zip(self._graph.find_nodes(op="placeholder"), before))
        for node, value in known.items():
            known[node] = _with_traced_strides(value, node.meta.get("val"))
        for node in self._graph.find_nodes(op="get_attr"):
            known[node] = operator.attrgetter(node.target)(self._stages.graph)
        if self._stages.absent:
            known |= _zeros_for(self._graph, self._stages.absent, known)
        if self._stages.role == "backward" and _torch.keeps_graph():
            args = with_copies(args, written)
        self._call.known = known
        try:
            outputs = self._run(args)
            self._check(dict(self._left_to_check(inputs, outputs)))
        finally:
            del self._call.known
        return outputs

    def _completed_nodes(self) -> dict[Step, dict[Node, Buffer | Handle]]:
        """For each step, the nodes whose values it is the last to write, and where those then are."""
        lowered, scheduled = self._stages.lowered, self._stages.scheduled
        writers = defaultdict(list)
        for step in scheduled.steps:
            for variable in step.defines:
                writers[variable.name].append((step, variable))  # a name outlasts a change of layout
        pieces = Counter(variable for step in lowered.steps for variable in step.defines)
        completed: dict[Step, dict[Node, Buffer | Handle]] = defaultdict(dict)
        for node in self._graph.nodes:
            value = lowered.sources.get(node.name)
            value = value.buffer if isinstance(value, View) and value is value.buffer.whole else value
            if isinstance(value, Buffer | Handle) and not _is_update(node):
                maker = _maker(node).name
                own = [pair for pair in writers[value.name] if any(o.node == maker for o in pair[0].origins)]
                for step, variable in own[-1:]:
                    # A last piece may go straight to its reader, and never be stored.
                    if pieces[value] <= 1 or step is self._makers[maker][-1]:
                        completed[step][node] = variable  # type: ignore[assignment]
        return completed

    def _after_call(self, nodes: Sequence[Node], *values: Any) -> None:
        """What ATen made is taken on trust, since it may not be the same twice. Its memory may be reused."""
        for node, value in zip(nodes, values):
            kept = with_copies([value], [0])[0] if has_storage(value) else value
            self._call.known[node] = _with_traced_strides(kept, node.meta.get("val"))

    def _after_kernel(self, nodes: Sequence[Node], *values: Any) -> None:
        self._check(dict(zip(nodes, values)))

    def _left_to_check(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Iterator[tuple[Node, Any]]:
        """Outputs and updated inputs, where a kernel wrote them over something else."""
        placeholders: dict[Any, Any] = dict(zip(self._graph.find_nodes(op="placeholder"), inputs))
        updates: list[Any] = [(n.args[1], placeholders.get(n.args[0])) for n in self._graph.nodes if _is_update(n)]
        for node, value in [*zip(leaves(self._graph.output_node().args[0]), outputs), *updates]:
            if isinstance(node, Node) and node not in self._call.known and has_storage(value):
                needed = unknown_ancestors([node], self._call.known)
                is_ours = any(isinstance(step, Launch) for n in needed for step in self._makers[n.name])
                if is_ours and not any(map(_is_update, needed)) and node.meta["val"].dtype == value.dtype:
                    yield node, value

    def _check(self, results: dict[Node, torch.Tensor]) -> None:
        known = self._call.known
        reference = Reference(results, known)
        for node, actual in results.items():
            expected = reference.values[node]
            if expected.shape != actual.shape:  # a placeholder that only its own gradient's operator reads
                continue
            if (wrong := reference.differences(node, actual)).any():
                script = write_script(reference, list(results), self._options, self._is_dynamic)
                raise VerificationError(self._describe(node, actual, expected, wrong, script))
        for node, actual in results.items():
            expected = reference.values[node]
            known[node] = torch.empty_like(expected).copy_(actual) if expected.shape == actual.shape else actual.clone()

    @property
    def _is_dynamic(self) -> bool:
        shapes = (x.shape for x in self._stages.lowered.inputs if isinstance(x, Buffer))
        return any(not isinstance(size, int) for shape in shapes for size in shape)

    def _describe(
        self, node: Node, actual: torch.Tensor, expected: torch.Tensor, wrong: torch.Tensor, script: object
    ) -> str:
        suspects = [n.name for n in unknown_ancestors([node], self._call.known) if self._makers[n.name]]
        culprit = self._makers[suspects[-1]][-1]
        covered = {origin.node for origin in culprit.origins}
        earlier = dict.fromkeys(name_of(self._makers[name][-1]) for name in suspects if name not in covered)
        origins = [o for name in suspects for o in self._makers[name][-1].origins if o.node == name]
        first = tuple(wrong.nonzero()[0].tolist())
        lines = [
            f"the kernel {name_of(culprit)} of the {self._stages.role} graph differs from eager",
            *dict.fromkeys(f"  {origin}" for origin in origins),
            f"{int(wrong.sum())} of {wrong.numel()} elements of {node.name} are wrong. "
            f"At {list(first)} it has {actual[first].item()!r}, and eager has {expected[first].item()!r}.",
        ]
        if earlier:
            lines.append(f"The fault may also be in {', '.join(earlier)}, whose results could not be checked alone.")
        return "\n".join([*lines, f"To reproduce it, run: python {script}"])


def _zeros_for(graph: Graph, absent: Collection[str], inputs: Mapping[Node, Any]) -> dict[Node, torch.Tensor]:
    """For the gradients that are not computed, where others are added to them."""
    sizes: dict[Any, int] = {}
    for node, value in inputs.items():
        traced: Any = node.meta.get("val")
        sizes |= (
            _torch.symbols_in(traced.shape, value.shape) if has_storage(value) else _torch.symbols_in([traced], [value])
        )
    zeros = {}
    for node in graph.nodes:
        is_added = node.name in absent and any(user.name not in absent and user.op != "output" for user in node.users)
        if is_added and isinstance(traced := node.meta.get("val"), torch.Tensor):
            shape = [_torch.evaluated(size, sizes) for size in traced.shape]
            zeros[node] = torch.zeros(shape, dtype=traced.dtype, device=traced.device)
    return zeros


def _maker(node: Node) -> Node:
    """The node of the operator that computes this one: itself, unless it picks one of several results."""
    while node.target is operator.getitem:
        node = node.all_input_nodes[0]
    return node


def _is_update(node: Node) -> bool:
    return node.target is torch.ops.aten.copy_.default


def _with_traced_strides(value: Any, traced: Any) -> Any:
    """Private buffers and saved activations may be padded or permuted, which the graph's views do not expect."""
    if not has_storage(value) or not isinstance(traced, torch.Tensor) or value.ndim != traced.ndim:
        return value
    strides = traced.stride()
    if not all(isinstance(n, int) for n in (*traced.shape, *strides)) or value.stride() == strides or 0 in strides:
        return value
    return value.new_empty_strided(value.shape, strides).copy_(value)
