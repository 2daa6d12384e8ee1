"""Runs a graph that has effects, streams or writes that cannot be traced, as pieces that are compiled one by one.

Within one traced graph, writes to inputs wait until the end, and all memory belongs to one stream. Between pieces,
things happen in eager's order, and autograd runs each piece's backward pass on the stream of its forward pass.
Dynamo traces each piece again at its first call, and so guards the sizes, strides and aliases that really arrive.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from stridewise_decomp import has_effect, is_barrier

from ._torch import streams

_COMPUTED = torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool


def needs_pieces(module: GraphModule) -> bool:
    nodes = module.graph.nodes
    if any(_changes_streams_inside(module, node, streams.stream_of(node)) for node in nodes):
        streams.skip_frame("streams are used inside a checkpoint, a branch, a loop or an autograd.Function")
    return bool(_cuts(module)) or any(streams.stream_of(node) is not None for node in nodes)


def _cuts(module: GraphModule) -> set[Node]:
    """The schedule keeps kernels from crossing an effect in a subgraph, but not the writes to inputs."""
    writes = streams.may_write_inputs(module)
    nodes = module.graph.nodes
    return {x for x in nodes if streams.uses_streams(x) or has_effect(x.target) or (writes and is_barrier(x))}


def _changes_streams_inside(module: GraphModule, node: Node, stream: int | None) -> bool:
    names = (str(x.target) for x in node.all_input_nodes if x.op == "get_attr")
    bodies = [body for name in names if isinstance(body := getattr(module, name, None), GraphModule)]
    return any(
        streams.uses_streams(x)
        or streams.stream_of(x) not in (None, stream)
        or _changes_streams_inside(body, x, stream)
        for body in bodies
        for x in body.graph.nodes
    )


@dataclass(frozen=True)
class _Piece:
    """Values are named as the nodes of the whole graph are."""

    run: Callable[..., Sequence[Any]]
    stream: int | None
    inputs: list[str]
    outputs: list[str]
    crossing: list[str]
    """The inputs that may have been allocated on another stream."""
    last_used: list[str]


class Pieces:
    """Called as the graph is."""

    def __init__(self, module: GraphModule, backend: Callable[..., Any], left: Collection[Node] = ()) -> None:
        """The nodes in `left` run in ATen."""
        self._inputs = [node.name for node in module.graph.find_nodes(op="placeholder")]
        self._pieces = list(_split(module, backend, left))

    def __call__(self, *args: Any) -> Any:
        values = dict(zip(self._inputs, args, strict=True))
        held: list[Any] = []
        with streams.nested_compilation(), streams.external_objects() as restore_objects:
            for piece in self._pieces:
                restore_objects()
                with _on_stream(piece.stream):
                    held += [values[name] for name in piece.crossing if not _record_stream(values[name])]
                    values.update(zip(piece.outputs, piece.run(*map(values.__getitem__, piece.inputs)), strict=True))
                for name in piece.last_used:
                    del values[name]
        return values[self._pieces[-1].outputs[0]]


def _on_stream(place: int | None) -> AbstractContextManager[Any]:
    if place is None:
        return nullcontext()
    stream = streams.external_object(place)
    return torch.cuda.stream(stream) if stream.device.type == "cuda" else stream


def _record_stream(value: Any) -> bool:
    """Keep the allocator from reusing a tensor that this stream still reads, if it can be told.

    Eager frees a tensor when its name goes, perhaps after a wait. We free it after its last use.
    """
    is_plain = type(value) is torch.Tensor and value.layout is torch.strided and streams.has_storage(value)
    if is_plain and value.is_cuda:
        value.record_stream(torch.cuda.current_stream(value.device))
        return True
    return False


def _computes(node: Node) -> bool:
    """The others set what later nodes run under, such as autocast."""
    values = (x for each in (node, *node.all_input_nodes) for x in streams.examples_of(each))
    return node.op != "output" and any(isinstance(x, _COMPUTED) for x in values)


def _split(module: GraphModule, backend: Callable[..., Any], left: Collection[Node]) -> Iterator[_Piece]:
    nodes = [node for node in module.graph.nodes if node.op not in ("placeholder", "get_attr")]
    position = {node: at for at, node in enumerate(nodes)}
    made_on: dict[Node, tuple[int | None, int]] = {}
    switches = 0  # calls of `set_stream` so far
    compiled = {x for x in nodes if _computes(x) and streams.can_compile_again(x)} - _cuts(module) - set(left)
    for (is_compiled, stream), members in groupby(nodes, lambda node: (node in compiled, streams.stream_of(node))):
        group = dict.fromkeys(members)
        end = max(map(position.__getitem__, group))
        inputs = list(dict.fromkeys(x for node in group for x in node.all_input_nodes if x not in group))
        outputs = [node for node in group if node.op == "output" or any(user not in group for user in node.users)]
        piece = _extracted(module, list(group), inputs, outputs)
        inputs = [x for x in inputs if x.op != "get_attr"]
        switches += sum(getattr(node.target, "__name__", "") == "set_stream" for node in group)
        used = [x for x in inputs if any(user in group and user.op != "output" for user in x.users)]
        yield _Piece(
            run=streams.compile_again(piece, backend) if is_compiled else piece.forward,
            stream=stream,
            inputs=[x.name for x in inputs],
            outputs=[x.name for x in outputs],
            crossing=[x.name for x in used if made_on.get(x, (None, 0)) != (stream, switches)],
            last_used=[x.name for x in inputs if all(position[user] <= end for user in x.users)],
        )
        made_on.update(dict.fromkeys(outputs, (stream, switches)))


def _extracted(module: GraphModule, nodes: list[Node], inputs: list[Node], outputs: list[Node]) -> GraphModule:
    graph = Graph()
    copies: dict[Node, Any] = {x: graph.placeholder(x.name) for x in inputs if x.op != "get_attr"}
    for node in (*(x for x in inputs if x.op == "get_attr"), *nodes):
        if node.op == "output":
            copies[node] = torch.fx.map_arg(node.args[0], copies.__getitem__)
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(map(copies.__getitem__, outputs)))
    return GraphModule(module, graph)
