"""Traces an exported program as `torch.compile` would, once for each region of sizes that needs a graph of its own."""

import itertools
import logging
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Graph, GraphModule, Interpreter, Node

from stridewise_decomp import (
    decomposition_table,
    faithful_tracing,
    repair_calls,
    repair_writes,
    settle_strides,
    simplify,
    split_complex,
    untraceable_nodes,
)
from stridewise_ir import Formula, HostOp, Symbol
from stridewise_lowering import lower_condition, origin_of

from .._torch import aot, calls, exported, fakes
from .errors import ExportError
from .signature import Signature, resolved

_MOST_VERSIONS = 16
_MOST_SIZES_COMBINED = 4
_log = logging.getLogger("stridewise.export")


@dataclass(frozen=True)
class Version:
    """A graph, and the sizes that it is right for."""

    graph: GraphModule
    """It takes the dynamic sizes, the tensors among the arguments, and then the plain tensors of the weights."""
    typical: tuple[int, ...]
    symbols: tuple[Symbol, ...]
    conditions: dict[str, Formula]
    """Over the symbols, each under its text."""
    positions: list[int]
    """Of those inputs among the graph's, which may have others that it does not use."""
    written: set[int]
    """Which of those inputs it writes."""

    def holds_at(self, sizes: Sequence[int]) -> bool:
        values = dict(zip(self.symbols, sizes))
        return all(x.evaluate(lambda leaf: values.get(leaf, leaf)) for x in self.conditions.values())


class _Refused(Exception):
    """The program itself does not run at these sizes."""


class Tracer:
    def __init__(self, program: ExportedProgram, signature: Signature, standalone: bool) -> None:
        """A `standalone` program will run without ATen."""
        self._program, self._signature, self._standalone = program, signature, standalone
        _check_reads_of_storage(program.graph_module)
        self._guards = exported.input_guards(program)
        distinct: dict[object, str] = {}
        self._first = {x: distinct.setdefault(_identity(value), x) for x, (_, value) in signature.weights.items()}
        """Tied weights are one input."""
        self._weights = {name: signature.weights[name] for name in distinct.values()}
        self.tensors = [(name, x) for name, value in self._weights.values() for x in calls.plain_tensors(value)]

    def versions(self, examples: Sequence[tuple[int, ...]]) -> list[Version]:
        typical = tuple(size.typical for size in self._signature.sizes)
        found: list[Version] = []
        for sizes in dict.fromkeys([typical, *examples]):
            try:
                found.append(self._trace(sizes))
            except _Refused as refusal:
                raise ExportError(f"the program does not run at {self._named(sizes)}: {refusal}") from refusal.__cause__
        for sizes in self._corners(typical):
            if not any(version.holds_at(sizes) for version in found):
                if len(found) >= _MOST_VERSIONS + len(examples):
                    conditions = " and ".join(found[0].conditions)
                    raise ExportError(f"too many sizes need a graph of their own, since tracing assumed {conditions}")
                try:
                    found.append(self._trace(sizes))
                except _Refused as refusal:
                    _log.info("the program does not run at %s: %s", self._named(sizes), refusal)
        return found

    def _named(self, sizes: Sequence[int]) -> str:
        return ", ".join(f"{size.name} = {n}" for size, n in zip(self._signature.sizes, sizes)) or "its sizes"

    def _corners(self, typical: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        """Where a guard is likeliest to fail: far and near along each size, and with several at their least."""
        sizes = self._signature.sizes
        for at, (size, n) in enumerate(zip(sizes, typical)):
            for other in n + 1, 2 * n, 16 * n, min(size.most, 1 << 16), 3, 2, size.least:
                if max(size.least, -n) <= other <= size.most:
                    yield *typical[:at], other, *typical[at + 1 :]
        if len(sizes) <= _MOST_SIZES_COMBINED:
            yield from itertools.product(*((n, max(size.least, -n)) for size, n in zip(sizes, typical)))

    def _trace(self, typical: tuple[int, ...], oblivious: bool = True) -> Version:
        symbols, declared = exported.Symbols(), self._signature.sizes
        ours = tuple(Symbol(f"size{at}", None, None, n) for at, n in enumerate(typical))
        sizes: list[Any] = []
        positions, conditions = {}, {}
        for at, (size, n) in enumerate(zip(declared, typical)):
            if n < 2 and not size.is_integer:
                sizes.append(n)
                conditions[f"{size.name} == {n}"] = HostOp.EQ(ours[at], n)
            else:
                value, symbol = symbols.new(n, size.least, size.most)
                sizes.append(value)
                positions[symbol] = at
                conditions[f"{size.name} >= {size.least}"] = HostOp.GE(ours[at], size.least)
        with symbols.tracing(oblivious):
            graph, inputs = self._to_aten(symbols, sizes)
            simplify(graph, fallback_random=False)
        if oblivious and any(fakes.is_view(x.target) and x.meta.get("unbacked_bindings") for x in graph.graph.nodes):
            return self._trace(typical, oblivious=False)  # a slice that may be cut short needs its guard
        for fact in symbols.assumed():
            text = exported.text_of(fact, {symbol: declared[at].name for symbol, at in positions.items()})
            conditions[text] = lower_condition(fact, {symbol: ours[at] for symbol, at in positions.items()})
        _log.info("traced for %s, assuming %s", self._named(typical), list(conditions))
        placeholders, written = graph.graph.find_nodes(op="placeholder"), fakes.written_nodes(graph)
        changed = {number for number, at in enumerate(inputs) if placeholders[at] in written}
        return Version(graph, typical, ours, conditions, inputs, changed)

    def _to_aten(self, symbols: exported.Symbols, sizes: list[Any]) -> tuple[GraphModule, list[int]]:
        module = self._flat_module()
        with symbols.trying():
            arguments = [_example(node, sizes, self._signature.device) for node in self._signature.arguments]
        weights = [symbols.mode.from_tensor(value, static_shapes=True) for _, value in self._weights.values()]
        inputs = [*sizes, *(x for x in arguments if isinstance(x, Tensor)), *weights]
        try:
            with symbols.trying(), faithful_tracing(standalone=self._standalone):
                self._guards(*arguments)
                _Examples(module).run(*inputs)
        except (AssertionError, RuntimeError, IndexError, ValueError) as error:
            raise _Refused(str(error).partition("\n")[0]) from error
        if untraceable := sorted(untraceable_nodes(module)):
            raise ExportError(f"cannot export a write to memory that several views share: {origin_of(untraceable[-1])}")
        repair_writes(module)
        repair_calls(module)
        settle_strides(module)
        split_complex(module)
        traced: list[GraphModule] = []

        def keep(graph: GraphModule, _: Sequence[Any], role: str) -> Any:
            if aot.changes_layouts():
                raise ExportError("cannot export a program that changes the shape or strides of an input in place")
            traced.append(graph)
            return aot.boxed(list)

        with faithful_tracing(standalone=self._standalone):
            aot.aot_autograd(module, inputs, keep, keep, decomposition_table(standalone=self._standalone))
        [graph] = traced
        _check_reads_of_storage(graph)
        placeholders = enumerate(graph.graph.find_nodes(op="placeholder"))
        return graph, [at for at, x in placeholders if at < len(sizes) or isinstance(x.meta.get("val"), Tensor)]

    def _flat_module(self) -> GraphModule:
        """The program's graph without its old symbols. It takes what `Version.graph` does, and writes in place."""
        program, graph = self._program, Graph()
        sizes = [graph.placeholder(f"size{at}") for at in range(len(self._signature.sizes))]
        placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
        given = zip((x for name, x in placeholders.items() if name not in self._first), self._signature.arguments)
        arguments = dict(given)
        tensors = [x for x, node in arguments.items() if node["kind"] == "array"]
        weights = [placeholders[name] for name in self._weights]
        copies: dict[Node, Any] = {x: graph.placeholder(x.name) for x in tensors + weights}
        copies |= {placeholders[name]: copies[placeholders[first]] for name, first in self._first.items()}
        for x in (placeholders[name] for name in self._first if placeholders[name].meta["val"].is_complex()):
            copies[x] = graph.call_function(torch.ops.aten.view_as_complex.default, (copies[x],))  # stored as pairs
        for x, node in arguments.items():
            if node["kind"] != "array":
                is_dynamic = node["kind"] == "integer"
                copies[x] = graph.call_function(resolved, (node["value"], sizes)) if is_dynamic else node["value"]
        root = torch.nn.Module()
        results = _copy_nodes(program.graph_module, graph, copies, root)
        inputs = {spec.target or spec.arg.name: spec.arg.name for spec in program.graph_signature.input_specs}
        returned, writes = [], []
        for spec, result in zip(program.graph_signature.output_specs, results):
            if spec.kind is OutputKind.USER_OUTPUT:
                returned += [] if result is None or isinstance(result, str) else [result]
            elif spec.target in inputs and spec.kind.name.endswith("MUTATION"):
                writes.append((copies[placeholders[inputs[spec.target]]], result))
            else:
                raise ExportError(f"cannot export the output {spec.arg.name}, which is a {spec.kind.name.lower()}")
        written = {_viewed(target) for target, _ in writes}

        def before_writes(x: Node) -> Node:
            """In a functional graph, an input among the outputs stands for its old value."""
            return graph.call_function(torch.ops.aten.clone.default, (x,)) if _viewed(x) in written else x

        outputs = torch.fx.map_arg(tuple(returned), before_writes)
        for operands in [(target, before_writes(value)) for target, value in writes]:
            graph.call_function(torch.ops.aten.copy_.default, operands)
        graph.output(outputs)
        return GraphModule(root, graph)


def _copy_nodes(module: GraphModule, graph: Graph, copies: dict[Node, Any], root: torch.nn.Module) -> Any:
    """Regions that only switch gradients off are opened. What the nodes refer to is put on `root`."""
    for node in module.graph.nodes:
        if node.op == "output":
            return torch.fx.map_arg(node.args[0], copies.__getitem__)
        if getattr(node.target, "__name__", "") == exported.SETS_GRAD_MODE:
            body, operands = getattr(module, node.args[1].target), torch.fx.map_arg(node.args[2:], copies.get)
            copies[node] = _copy_nodes(body, graph, dict(zip(body.graph.find_nodes(op="placeholder"), operands)), root)
        elif node.target is operator.getitem and isinstance(copies.get(node.args[0]), list | tuple):
            copies[node] = copies[node.args[0]][node.args[1]]
        elif node.op == "get_attr":
            name = f"attribute{len(graph.nodes)}"
            setattr(root, name, _without_symbols(operator.attrgetter(node.target)(module)))
            copies[node] = graph.get_attr(name)
        elif node.op != "placeholder":
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta = {key: node.meta[key] for key in ("stack_trace", "custom") if key in node.meta}


def _without_symbols(value: Any) -> Any:
    if not isinstance(value, GraphModule):
        return value
    graph, root = Graph(), torch.nn.Module()
    copies: dict[Node, Any] = {x: graph.placeholder(x.name) for x in value.graph.find_nodes(op="placeholder")}
    graph.output(_copy_nodes(value, graph, copies, root))
    return GraphModule(root, graph)


def _viewed(node: Any) -> Any:
    """The node whose memory this one may share."""
    while fakes.is_view(node.target) or node.target is operator.getitem:
        node = node.args[0]
    return node


def _check_reads_of_storage(module: GraphModule) -> None:
    """Of an input, an exported model has the elements, but not what lies before or between them."""
    for node in fakes.all_nodes(module):
        if (name := str(node.target)).startswith("aten.as_strided"):
            source = _viewed(node.args[0])
            if source.op == "placeholder" and fakes.example_of(source.meta["val"].numel()) != 0:
                x, rest = source.meta["val"], node.args[4 if "scatter" in name else 3 :]
                has_start = any(start is not None for start in (*rest, node.kwargs.get("storage_offset")))
                span = 1 + sum((n - 1) * stride for n, stride in zip(x.shape, x.stride()))
                if fakes.example_of(span - x.numel()) or (has_start and fakes.example_of(x.storage_offset())):
                    raise ExportError(
                        f"cannot export a read of the memory around a slice, so clone it: {origin_of(node)}"
                    )


class _Examples(Interpreter):
    """Gives each node the fake value that Dynamo would, which the repairs read."""

    def run_node(self, node: Node) -> Any:
        value = node.meta["example_value"] = super().run_node(node)
        return value


def _example(node: dict[str, Any], sizes: Sequence[Any], device: str) -> Any:
    if node["kind"] != "array":
        return resolved(node["value"], sizes) if node["kind"] == "integer" else node["value"]
    shape = [resolved(dimension, sizes) for dimension in node["shape"]]
    return torch.empty_permuted(shape, node["order"], dtype=getattr(torch, node["dtype"]), device=device)


def _identity(weight: Tensor) -> object:
    return type(weight), *((x.data_ptr(), x.dtype, x.shape, x.stride()) for x in calls.plain_tensors(weight))
