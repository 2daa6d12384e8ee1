"""Checks on each call what Dynamo does not guard, and finds a way for calls that the compiled graph cannot take."""

import logging
import re
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from stridewise_decomp import (
    corrected,
    may_have_been_misled,
    untraceable_nodes,
    views_after_a_departure,
    written_inputs,
)
from stridewise_ir import leaves
from stridewise_lowering import convolutions_allow_tf32
from stridewise_runtime import OverlapError, overlapping_tensors

from ._torch import calls, custom_derivatives, fakes, retracing
from ._torch.pull_backs import may_call_a_foreign_pull_back, shares_a_pull_back
from .pieces import Pieces, needs_pieces
from .result_hooks import Watch, sources_of_results

Function: TypeAlias = Callable[..., Any]
Backend: TypeAlias = Callable[[GraphModule, Sequence[Any]], Function]

_log = logging.getLogger("stridewise.pieces")
_CONVOLUTION = re.compile("conv2d|convolution")
_KNOWN_FUNCTIONS = re.compile(r"_operator|builtins|torch(?!\._ops\.(?!aten))")
_NO_GRADIENT = re.compile("(the )?derivative for .* is not implemented|one of the variables needed for gradient")
"""Autograd's own errors. Tracing meets them at once, and eager only if that backward pass is ever run."""


def compile_guarded(
    graph: GraphModule, example_inputs: Sequence[Any], compile_whole: Backend, compile_piece: Backend
) -> Function:
    """Both backends may change their graph, and take its inputs to be plain tensors that do not overlap."""
    insist_on_a_faithful_trace(graph)
    if shares_a_pull_back(graph):
        _log.warning("a graph is not compiled, since a tensor of a torch.func transform enters or leaves it")
        return graph.forward
    left = untraceable_nodes(graph, _written_inside_subclasses(graph))
    if left or (compile_whole is not compile_piece and needs_pieces(graph)):
        return _in_pieces(graph, left, compile_piece)
    detours = _Detours(graph, compile_piece)
    sources = sources_of_results(graph, written_inputs(graph))
    is_piece_of_ddp = calls.is_first_call_fake()
    hollow = [] if is_piece_of_ddp else [at for at, x in enumerate(example_inputs) if calls.lacks_memory(x)]
    sensitive = _trace_with_grad_dtypes(graph, example_inputs)
    traced_dtypes = [_grad_dtype(example_inputs[at]) for at in sensitive]
    needs_tf32 = convolutions_allow_tf32() and _convolves_float32_on_a_gpu(graph)
    try:
        compiled = compile_whole(graph, example_inputs)
    except RuntimeError as error:
        if not _NO_GRADIENT.match(str(error)):
            raise
        _log.warning("a graph is not compiled, since its backward pass would fail: %s", str(error).partition(". ")[0])
        return detours.uncompiled

    return _Checks(sources, hollow, sensitive, traced_dtypes, needs_tf32, is_piece_of_ddp).around(compiled, detours)


def insist_on_a_faithful_trace(graph: GraphModule) -> None:
    """If Dynamo may have told the program other strides or lost a derivative, have it trace the frame again."""
    if (
        custom_derivatives.needs_a_faithful_trace(graph)
        or may_call_a_foreign_pull_back(graph)
        or may_have_been_misled(graph)
    ):
        retracing.trace_again(graph, corrected)


class _Checks(NamedTuple):
    sources: dict[int, list[int]]
    hollow: list[int]
    sensitive: list[int]
    traced_dtypes: list[torch.dtype | None]
    needs_tf32: bool
    """Its convolutions are laid out for tensor cores, and would be less exact than eager's without them."""
    is_piece_of_ddp: bool

    def around(self, compiled: Function, detours: "_Detours") -> Function:
        sources, hollow, sensitive, traced_dtypes, needs_tf32, is_piece_of_ddp = self

        def call(*args: Any) -> Any:
            if calls.has_tangents(args) or (hollow and any(calls.lacks_memory(args[at]) for at in hollow)):
                return detours.uncompiled(*args)
            if calls.fake_mode_in_force() and not (is_piece_of_ddp and calls.is_first_call_fake()):
                return detours.uncompiled(*args)
            if sensitive and (dtypes := [_grad_dtype(args[at]) for at in sensitive]) != traced_dtypes:
                return detours.compiled_again(tuple(dtypes))(*args)
            if needs_tf32 and not convolutions_allow_tf32():
                return detours.compiled_again(("without TF32",))(*args)
            try:
                results = compiled(*args)
            except OverlapError:
                if not (overlapping := _overlapping_inputs(args)):
                    raise
                return detours.around(overlapping)(*args)
            if sources:
                Watch(sources, (*args, *results))
            return results

        vars(call).update(vars(compiled), checks=self)  # by which it is saved
        return call


class _Detours:
    """Other ways to run a graph, each made when it is first needed."""

    def __init__(self, graph: GraphModule, compile_piece: Backend) -> None:
        self._root, self._compile_piece = graph, compile_piece
        self._nodes = Graph()
        self._nodes.output(self._nodes.graph_copy(graph.graph, {}))
        calls.forget_example_inputs(self._nodes)
        self._made: dict[object, Function] = {}

    @cached_property
    def _graph(self) -> GraphModule:
        return GraphModule(self._root, self._nodes)

    def uncompiled(self, *args: Any) -> Any:
        return self._graph.forward(*args)

    def compiled_again(self, key: tuple[Any, ...]) -> Function:
        if key not in self._made:
            self._made[key] = _in_pieces(self._graph, (), self._compile_piece)
        return self._made[key]

    def around(self, overlapping: frozenset[int]) -> Function:
        if overlapping not in self._made:
            left = untraceable_nodes(self._graph, overlapping)
            self._made[overlapping] = _in_pieces(self._graph, left, self._compile_piece)
        return self._made[overlapping]


def _in_pieces(graph: GraphModule, left: Collection[Node], compile_piece: Backend) -> Function:
    if left := {*left, *views_after_a_departure(graph)}:
        _log.info("left to ATen, between compiled pieces: %s", ", ".join(node.name for node in sorted(left)))
    return Pieces(graph, partial(compile_guarded, compile_whole=compile_piece, compile_piece=compile_piece), left)


def _written_inside_subclasses(graph: GraphModule) -> list[int]:
    """Dynamo passes a subclass's inner tensor beside it, and AOTAutograd hides a write to one from the other."""
    inputs = graph.graph.find_nodes(op="placeholder")
    values = {x: x.meta.get("example_value") for x in inputs if x.users}
    wrappers = [x for x, value in values.items() if calls.is_traceable_wrapper_subclass(value)]
    if not wrappers:
        return []
    storages = {x: set(map(fakes.storage_key, calls.plain_tensors(value))) for x, value in values.items()}
    written = written_inputs(graph)
    pairs = [(x, y) for x in wrappers for y in (values if x in written else written) if x is not y]
    return [inputs.index(node) for x, y in pairs if storages[x] & storages[y] for node in (x, y)]


def _overlapping_inputs(args: Sequence[Any]) -> frozenset[int]:
    parts = [(at, part) for at, x in enumerate(args) for part in calls.plain_tensors(x)]
    return frozenset(parts[n][0] for n in overlapping_tensors([part for _, part in parts]))


def _may_convolve(node: Node) -> bool:
    """It is named so, or it is the user's own function or operator, into which only AOTAutograd traces."""
    home = getattr(node.target, "__module__", None) or "torch"
    return bool(_CONVOLUTION.search(str(node.target))) or not _KNOWN_FUNCTIONS.match(home)


def _convolves_float32_on_a_gpu(graph: GraphModule) -> bool:
    nodes = fakes.all_nodes(graph)
    results = [node.meta.get("example_value") for node in nodes if node.op == "call_function" and _may_convolve(node)]
    return any(isinstance(x, Tensor) and x.is_cuda and x.dtype is torch.float32 for x in leaves(results))


def _grad_dtype(tensor: Tensor) -> torch.dtype | None:
    return tensor.grad_dtype if tensor.is_leaf else tensor.dtype


def _trace_with_grad_dtypes(graph: GraphModule, example_inputs: Sequence[Any]) -> list[int]:
    """The inputs whose `grad_dtype` matters before the gradient is whole: it is a sum, or has another dtype."""
    inputs = graph.graph.find_nodes(op="placeholder")
    sensitive = []
    for at, (node, x) in enumerate(zip(inputs, example_inputs)):
        if isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled():
            dtypes = [getattr(user.meta.get("example_value"), "dtype", None) for user in node.users]
            if dtypes != [x.dtype]:
                sensitive.append(at)
                if _grad_dtype(x) != x.dtype:
                    with graph.graph.inserting_after(inputs[-1]):
                        graph.graph.call_function(_set_grad_dtype, (node, _grad_dtype(x)))
                    graph.recompile()
    return sensitive


def _set_grad_dtype(tensor: Tensor, dtype: torch.dtype | None) -> None:
    """What AOTAutograd traces in a leaf's place is no leaf, and so would round its gradient to its own dtype."""
    tensor.detach_().requires_grad_().grad_dtype = dtype
