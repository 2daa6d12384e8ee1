"""Which nodes of a graph of Dynamo's share memory, and which they write."""

import inspect
from collections.abc import Iterator

from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from stridewise_decomp._torch import written_arguments
from stridewise_decomp.calls import name_of, storages_of

ASSIGNMENTS = {
    *("setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow"),
    *("iand", "ior", "ixor", "ilshift", "irshift"),
}
RESHAPE_IN_PLACE = "t_", "transpose_", "squeeze_", "unsqueeze_", "swapaxes_", "swapdims_"
_LEAVE_THE_DATA = {*RESHAPE_IN_PLACE, "detach_", "requires_grad_", "and_", "or_", "not_", "is_"}
_UPDATE_STATISTICS = ("batch_norm", "instance_norm")
REPLACE_THE_STORAGE = "set_", "shallow_copy_data_"


def written_by(node: Node) -> list[Node]:
    """The operands whose elements a call changes."""
    if node.op not in ("call_method", "call_function"):
        return []
    name, named = name_of(node), dict(node.kwargs)
    if getattr(node.target, "__module__", None) == "torch.nn.functional" and inspect.isfunction(node.target):
        named = inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments
    written = [named.get("out"), *written_arguments(node)]
    if (name.endswith("_") and name not in _LEAVE_THE_DATA) or name in ASSIGNMENTS or named.get("inplace"):
        written.append(node.args[0] if node.args else next(iter(node.kwargs.values()), None))
    if name in _UPDATE_STATISTICS and (named.get("training") or named.get("use_input_stats")):
        written += [named.get("running_mean"), named.get("running_var")]
    found: list[Node] = []
    map_arg(written, found.append)
    return [x for x in dict.fromkeys(found) if storages_of(x)]


class Aliases:
    """For each node, the views that lead to it from the node which owns its memory. Each input is an owner."""

    def __init__(self, module: GraphModule) -> None:
        self.writes = {node: written for node in module.graph.nodes if (written := written_by(node))}
        self._parents: dict[Node, Node] = {}
        self._owners: dict[Node, Node] = {}
        for node in module.graph.nodes:
            storages = storages_of(node)
            operands = (*self.writes.get(node, ()), *node.all_input_nodes)
            if parent := next((x for x in operands if storages & storages_of(x)), None):
                self._parents[node] = parent
            self._owners[node] = self._owners[parent] if parent else node

    def owner(self, node: Node) -> Node:
        return self._owners[node]

    def lineage(self, node: Node | None) -> Iterator[Node]:
        while node is not None:
            yield node
            node = self._parents.get(node)

    def written_owners(self) -> set[Node]:
        return {self.owner(x) for written in self.writes.values() for x in written}


def written_inputs(module: GraphModule) -> list[Node]:
    return [owner for owner in Aliases(module).written_owners() if owner.op == "placeholder"]
