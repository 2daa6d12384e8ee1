"""Turns draws from the global generator into pure functions of one tensor of seeds."""

from collections.abc import Callable

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from stridewise_decomp._torch import aten, fake_mode
from stridewise_decomp.operators import uniform


def seed_draws(graph: Graph, chosen: Callable[[Node], bool] = lambda node: True) -> None:
    """Replace each chosen `aten.rand` by `stridewise::uniform`, with one `aten.randint` for a device."""
    draws: dict[torch.device, list[Node]] = {}
    for node in graph.nodes:
        if node.target is aten.rand.default and _can_be_hashed(node) and chosen(node):
            draws.setdefault(node.meta["val"].device, []).append(node)
    for nodes in draws.values():
        seeds = _draw_seeds(graph, len(nodes), before=nodes[0])
        for which, node in enumerate(nodes):
            node.target, node.kwargs = uniform, {}
            node.args = (seeds, which, node.args[0], node.meta["val"].dtype)


def _can_be_hashed(node: Node) -> bool:
    return node.meta["val"].dtype in (torch.float32, torch.float64) and not node.kwargs.get("pin_memory")


def _draw_seeds(graph: Graph, count: int, before: Node) -> Node:
    args = (-(2**63), 2**63 - 1, [count])
    kwargs = {"dtype": torch.int64, "device": before.meta["val"].device}
    with graph.inserting_before(before):
        seeds = graph.call_function(aten.randint.low, args, kwargs)
    seeds.meta = {key: before.meta[key] for key in ("stack_trace", "partitioner_tag") if key in before.meta}
    with fake_mode(before.meta["val"]):
        seeds.meta["val"] = torch.empty(count, **kwargs)
    # A checkpoint that recomputes a draw must hash the same seed.
    seeds.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return seeds
