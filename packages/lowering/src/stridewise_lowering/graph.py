"""Walks an ATen graph, and turns each node into a view, a few steps or a call."""

import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, TypeAlias

from torch import SymInt, Tensor
from torch.fx import GraphModule
from torch.fx import Node as GraphNode
from torch.fx.node import map_arg

from stridewise_ir import Handle, Program, View, blaming, const, leaves, map_leaves

from . import _torch, scalars
from ._torch import aten
from .builder import Builder
from .calls import lower_call
from .control import delegating
from .copies import copy_with_strides, private_copy
from .draft import Draft
from .gradients import Backward, as_backward
from .higher_order import lower_higher_order
from .inputs import declare_inputs
from .library import described
from .mutation import Update, apply_update, prepare_update
from .origins import origin_of
from .registry import Unsupported, rule_for, takes_float8
from .tensors import DTYPES, is_result_used, memory_of
from .views import broadcast, lower_view

SubgraphCompiler: TypeAlias = Callable[[Program], Callable[[list[Any]], Sequence[Any]]]
Refusals: TypeAlias = Callable[[GraphNode], bool]

_DEVICES = "cpu", "cuda"


def lower_graph(
    graph: GraphModule,
    *,
    devices: Collection[str] = _DEVICES,
    compile_subgraph: SubgraphCompiler | None = None,
    assuming: Iterable[tuple[SymInt, int]] = (),
    is_refused: Refusals = lambda node: False,
    standalone: bool = False,
) -> Program:
    """Lower a functional ATen graph whose nodes have their fake values in `meta["val"]`.

    Nodes on a type of device that is not in `devices` become calls. The body of a branch or loop is a program
    inside its step, unless `compile_subgraph` turns that into a function from a list of inputs to the outputs.
    `assuming` gives some symbols a value, and the program is then right only for inputs that agree.
    A node that `is_refused` becomes a call too, so that ATen raises its error.
    A `standalone` program is to run without ATen, so its sorts break ties by position, where ATen's follow no rule.
    """
    return _Walk(graph, devices, compile_subgraph, assuming, is_refused, standalone).run()


def lower_backward(
    graph: GraphModule,
    gradients: Collection[int],
    *,
    devices: Collection[str] = _DEVICES,
    compile_subgraph: SubgraphCompiler | None = None,
) -> Backward:
    """As `lower_graph`, for a graph whose inputs at the positions `gradients` may fail to arrive.

    A node is left out when none arrives that it reads, or that its `meta["runs_for"]` names.
    """
    walk = _Walk(graph, devices, compile_subgraph)
    return as_backward(walk.run(), graph.graph, gradients, walk.draft)


def lower(function: Callable[..., Any], *examples: Any, dynamic: bool = False) -> Program:
    """Trace `function` on tensors like `examples`, and lower it. With `dynamic`, sizes above 1 are symbols."""
    if not callable(function):
        raise TypeError(f"expected a function to lower, not {type(function).__name__}")
    return lower_graph(_torch.trace(function, examples, dynamic))


def _wanted_results(node: GraphNode) -> Any:
    """Of several, the first and those that are used."""
    traced = node.meta.get("val")
    if not isinstance(traced, tuple):
        return traced
    return [x for n, x in enumerate(traced) if n == 0 or is_result_used(node, n)]


class _Walk:
    def __init__(
        self,
        graph: GraphModule,
        devices: Collection[str],
        compile_subgraph: SubgraphCompiler | None,
        assuming: Iterable[tuple[SymInt, int]] = (),
        is_refused: Refusals = lambda node: False,
        standalone: bool = False,
    ) -> None:
        self.is_refused = cache(is_refused)
        self.graph = graph
        self.compile_subgraph = compile_subgraph
        self.draft = Draft(_torch.ShapeFacts(graph), devices, standalone)
        self.values: dict[GraphNode, Any] = {}
        self.updates: dict[GraphNode, Update] = {}
        self.bodies: dict[GraphModule, Program] = {}
        for symbol, number in assuming:
            self.draft.sizes.assume(symbol, number)

    def run(self) -> Program:
        draft, graph = self.draft, self.graph.graph
        for node in filter(self.may_be_generated, graph.nodes):
            self.is_refused(node)  # this may guard that two sizes are equal, which must be known before either is named
        inputs, self.values = declare_inputs(draft, list(graph.find_nodes(op="placeholder")))
        for node in graph.find_nodes(op="call_function", target=aten.copy_.default):
            if isinstance(target := self.values.get(node.args[0]), View):
                draft.updated.add(target.buffer)
        for node in graph.nodes:
            if node.op not in ("placeholder", "output"):
                draft.origins = (origin_of(node),)
                with blaming("lowering", draft.origins):
                    self.values[node] = self.lower_node(self.graph, node, self.values)
        outputs = tuple(map(self.output, leaves(graph.output_node().args[0])))
        for update in self.updates.values():
            apply_update(draft, update)
        sources = {node.name: value for node, value in self.values.items()}
        return Program(tuple(inputs), tuple(map(described, draft.steps)), outputs, draft.constants, sources=sources)

    def may_be_generated(self, node: GraphNode) -> bool:
        tensors = (x for each in (node, *node.all_input_nodes) for x in leaves(each.meta.get("val")))
        is_plain = all(self.draft.can_address(x) for x in tensors if isinstance(x, Tensor))
        return is_plain and _torch.is_operator(node.target) and rule_for(node.target) is not None

    def lower_node(self, module: GraphModule, node: GraphNode, values: dict[GraphNode, Any]) -> Any:
        draft, target = self.draft, node.target
        if node.op == "get_attr":
            return self.constant(node, operator.attrgetter(str(target))(module))
        if node.op != "call_function":
            raise ValueError(f"an ATen graph has no {node.op} nodes")
        # `map_leaves` turns the immutable lists and dicts of FX into plain ones.
        args, kwargs = map_leaves(lambda x: x, map_arg((node.args, node.kwargs), values.__getitem__))
        if target is operator.getitem and isinstance(args[0], list | tuple):
            return args[0][args[1]]
        if _torch.is_higher_order(target):
            return lower_higher_order(draft, node, args, kwargs, self.body, self.lower_node)
        if target is aten.copy_.default and not draft.inputs.isdisjoint(memory_of(args[0])):
            return self.update(node, args[0], args[1])
        if target is aten._assert_scalar.default:
            return scalars.assert_scalar(draft, node, *_torch.named_arguments(target, args, kwargs).values())
        if target in (aten.sym_constrain_range.default, aten.sym_constrain_range_for_size.default):
            least = kwargs.get("min", None if target is aten.sym_constrain_range.default else 0)
            return scalars.assert_range(draft, args[0], least, kwargs.get("max"))
        if target is aten._assert_tensor_metadata.default:  # Dynamo guards it
            return None
        if (number := scalars.host_number(draft, node, args)) is not None:
            return number
        try:
            return self.apply_rule(node, args, kwargs)
        except Unsupported as reason:
            return lower_call(draft, node, args, kwargs, str(reason))

    def apply_rule(self, node: GraphNode, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        draft, target = self.draft, node.target
        rule = rule_for(target) if _torch.is_operator(target) and not _torch.mutates(target) else None
        if rule is None and not _torch.is_view(target):
            raise Unsupported("it has no lowering rule")
        if node.users and "val" not in node.meta:
            raise Unsupported("tracing did not record its result")
        operands = list(leaves([args, kwargs]))
        results = [x for x in leaves(_wanted_results(node)) if x is not None]
        if any(isinstance(x, Handle | complex) for x in operands) or not all(map(draft.can_address, results)):
            raise Unsupported("kernels do not handle its dtype, layout or device")
        if rule is None:
            return lower_view(draft, node, args, kwargs)
        dtypes = [*(x.dtype for x in operands if isinstance(x, View)), *(DTYPES[x.dtype] for x in results)]
        if any(dtype.is_float8 for dtype in dtypes) and not takes_float8(target):
            raise Unsupported("kernels only convert and move float8")
        device = str(results[0].device) if results else operands[0].buffer.device
        if (kind := device.partition(":")[0]) not in draft.devices:
            raise Unsupported(f"there is no target for {kind}")
        if kwargs.get("pin_memory"):
            raise Unsupported("its result is in pinned memory")
        if self.is_refused(node):
            raise Unsupported("eager refuses its arguments")
        named = list(_torch.named_arguments(target, args, kwargs).items())
        count = _torch.positional_count(target)
        builder = Builder(draft, node, "cpu" if kind == "cpu" else device)
        return rule(builder, *(value for _, value in named[:count]), **dict(named[count:]))

    def constant(self, node: GraphNode, value: Any) -> Any:
        draft = self.draft
        if isinstance(value, GraphModule):
            return value
        if not draft.can_address(value):
            return draft.constant(node.name, value)
        node.meta.setdefault("val", value)
        buffer = draft.buffer_like(node.name, value)
        is_only_copied = all(user.target is aten.lift_fresh_copy.default for user in node.users)
        if value.numel() == 1 and is_only_copied and buffer.device_type in draft.devices:
            element = const(_torch.real_item(value), buffer.dtype)
            return Builder(draft, node, buffer.device).fill(buffer.whole, lambda _: element)
        draft.constants[buffer] = value
        return buffer.whole

    def update(self, node: GraphNode, target: Any, value: Any) -> Any:
        """Until the end, the new value stands in for the input."""
        self.updates[node] = update = prepare_update(self.draft, target, value)
        is_read = any(user.op != "output" for user in node.users)
        if is_read and isinstance(target, View) and isinstance(update.value, View):
            return copy_with_strides(self.draft, broadcast(update.value, target.shape), target.strides)
        return update.value

    def output(self, result: Any) -> Any:
        if not isinstance(result, GraphNode):
            return result
        if result in self.updates:
            return self.updates[result].target
        value = self.values[result]
        if isinstance(value, View) and value.buffer in self.draft.constants:
            self.draft.origins = (origin_of(result),)
            return private_copy(self.draft, value, value.strides)
        return value

    def body(self, module: GraphModule) -> Program:
        if module not in self.bodies:
            walk = _Walk(module, self.draft.devices, self.compile_subgraph, (), self.is_refused, self.draft.standalone)
            body = replace(walk.run(), sources={})
            self.bodies[module] = delegating(body, self.compile_subgraph(body)) if self.compile_subgraph else body
        return self.bodies[module]
