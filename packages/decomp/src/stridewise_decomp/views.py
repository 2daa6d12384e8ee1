"""Finds the views in a graph of Dynamo's that AOTAutograd would take again in another way than eager took them."""

from collections import Counter, defaultdict

import torch
from torch.fx import GraphModule, Node

from stridewise_decomp._torch import base_has_history
from stridewise_decomp.aliases import REPLACE_THE_STORAGE, RESHAPE_IN_PLACE, Aliases
from stridewise_decomp.calls import name_of, tensors_of


def owners_that_leave_their_views(module: GraphModule, aliases: Aliases) -> set[Node]:
    """Those of which a tensor gets another layout or other memory, where its relatives must not follow it."""
    written = aliases.written_owners()
    returned = Counter(map(aliases.owner, module.graph.output_node().all_input_nodes))
    earlier: defaultdict[Node, list[Node]] = defaultdict(list)
    found = set()
    for node in module.graph.nodes:
        reshapes = name_of(node) in RESHAPE_IN_PLACE and _needs_gradient(node)
        if reshapes or name_of(node) in REPLACE_THE_STORAGE:
            target = node.all_input_nodes[0]
            owner = aliases.owner(target)
            # Torch 2.11 shows a tensor with its new memory from the start, and so apart from its earlier views.
            taken = (x for x in target.users if x < node and (_is_view(x) or name_of(x) == "detach"))
            owners = {owner, *map(aliases.owner, taken)}
            if any(user > node for each in owners for x in earlier[each] if x is not target for user in x.users):
                found |= owners
            if reshapes and (returned[owner] > 1 or (owner in written and _is_view(target))):
                found.add(owner)
        earlier[aliases.owner(node)].append(node)
    return found


def owners_whose_views_miss_a_write(module: GraphModule, aliases: Aliases) -> set[Node]:
    """A traced `_foreach_mul_` or its like adds to the history of its tensor, but not to that of a view of it."""
    lists = (targets for node, targets in aliases.writes.items() if name_of(node).startswith("_foreach_"))
    owners = {aliases.owner(x) for targets in lists for x in targets}
    views = (node for node in module.graph.nodes if node not in owners and aliases.owner(node) in owners)
    return {aliases.owner(view) for view in views if any(map(base_has_history, tensors_of(view)))}


def views_without_history(module: GraphModule, aliases: Aliases) -> set[Node]:
    """The way to each returned view from one that was taken with gradients off. AOTAutograd would give it a history."""
    was_enabled = is_enabled = torch.is_grad_enabled()
    inference_depth, cut = 0, set()
    for node in module.graph.nodes:
        if name_of(node) == "_set_grad_enabled":
            is_enabled = bool(node.args[0])
        inference_depth += (name_of(node) == "_enter_inference_mode") - (name_of(node) == "_exit_inference_mode")
        is_taken = aliases.owner(node) is not node and node not in aliases.writes
        if is_taken and (inference_depth or not is_enabled) and _needs_gradient(node) and _is_view(node):
            cut.add(node)
    found: set[Node] = set()
    for result in filter(_needs_gradient, module.graph.output_node().all_input_nodes):
        way = list(aliases.lineage(result))
        found.update(way[: max((at + 1 for at, x in enumerate(way) if x in cut), default=0)])
    return found if was_enabled or is_enabled else set()


def _needs_gradient(node: Node) -> bool:
    return any(x.requires_grad for x in tensors_of(node))


def _is_view(node: Node) -> bool:
    return any(x._is_view() for x in tensors_of(node))
