"""Common subexpressions and dead code, removed so that no caller can tell."""

import operator
from collections.abc import Hashable

import torch
from torch.fx import Graph, GraphModule, Node

from stridewise_decomp._torch import OpOverload, is_backward, is_mutating, is_view
from stridewise_decomp.attention import drop_constant_masks, drop_empty_block_masks, share_repeated_heads
from stridewise_decomp.effects import is_barrier
from stridewise_decomp.seeds import seed_draws
from stridewise_decomp.written_out import bound_sizes_of_tiles

_PURE_NAMESPACES = ("aten", "prims", "stridewise")
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def simplify(module: GraphModule, *, fallback_random: bool = False) -> GraphModule:
    """Clean up a functional ATen graph and its subgraphs, in place, and return it.

    Unless `fallback_random` is set, `aten.rand` becomes a hash of a seed, which can be fused.
    """
    for part in module.modules():
        if isinstance(part, GraphModule):
            if not fallback_random:
                seed_draws(part.graph)
            share_repeated_heads(part.graph)
            remove_repeats_and_dead_code(part.graph)
            bound_sizes_of_tiles(part.graph)
            part.recompile()
    return module


def remove_repeats_and_dead_code(graph: Graph, *, joint: bool = False) -> None:
    """`joint` says that the graph holds both passes, and that what is saved between them is still open."""
    _merge_repeats(graph, joint)
    drop_constant_masks(graph, _is_pure)
    drop_empty_block_masks(graph)
    for node in reversed(graph.nodes):
        if not node.users and _is_pure(node):
            graph.erase_node(node)


def _merge_repeats(graph: Graph, joint: bool) -> None:
    """Use the first of equal nodes for all, unless one is written or the caller gets the memory of both."""
    owners = memory_owners(graph)
    returned = graph.output_node().all_input_nodes
    exposed = {*returned, *(owners[node] for node in returned)}
    apart = {owners[x] for node in graph.nodes if is_mutating(node.target) for x in _written_by(node)}
    if joint:
        apart |= exposed  # the caller may write to a result, so merging must not get it saved
    first: dict[Hashable, Node] = {}
    for node in graph.nodes:
        if is_mutating(node.target) or is_barrier(node):
            first.clear()  # what was read before the write may differ after it
        elif _is_pure(node) and node not in apart:
            earlier = first.setdefault((_computation(node), _region(node) if joint else None), node)
            if earlier is not node and not exposed.issuperset((node, earlier)):
                if node in exposed:
                    exposed.add(earlier)
                node.replace_all_uses_with(earlier)
                graph.erase_node(node)


def memory_owners(graph: Graph) -> dict[Node, Node]:
    """For each node, the node that allocated its memory."""
    owners: dict[Node, Node] = {}
    for node in graph.nodes:
        borrows = is_view(node.target) or is_mutating(node.target) or node.target is operator.getitem
        source = node.args[0] if borrows and node.args else None
        owners[node] = owners[source] if isinstance(source, Node) else node
    return owners


def _written_by(node: Node) -> list[Node]:
    if node.target is torch.ops.aten.copy_.default:
        return node.all_input_nodes[:1]
    return node.all_input_nodes


def _is_pure(node: Node) -> bool:
    """Whether the node gives a function of its arguments, and does nothing else."""
    if node.op != "call_function" or node.meta.get("unbacked_bindings"):
        return False
    if isinstance(node.target, OpOverload):
        return (
            node.target.namespace in _PURE_NAMESPACES
            and torch.Tag.nondeterministic_seeded not in node.target.tags
            and not node.is_impure()
        )
    return node.target is operator.getitem or isinstance(node.meta.get("val"), _SYMBOLS)


def _computation(node: Node) -> Hashable:
    keywords = tuple((name, _argument(value)) for name, value in sorted(node.kwargs.items()))
    return node.target, _argument(node.args), keywords, node.meta.get("runs_for")


def _region(node: Node) -> Hashable:
    """Merging across the passes, or across the edge of a checkpoint, would change what is saved."""
    return is_backward(node), node.meta.get("recompute"), node.meta.get("ac_graph_id")


def _argument(value: object) -> Hashable:
    if isinstance(value, list | tuple):
        return tuple(map(_argument, value))
    if isinstance(value, bool | int | float | complex):
        return repr(value)  # 1, 1.0 and True differ, and so do 0.0 and -0.0
    return value if isinstance(value, Node | str | torch.dtype | torch.device) else id(value)
