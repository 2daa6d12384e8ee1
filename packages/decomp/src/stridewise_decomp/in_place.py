"""Lets a tensor keep its strides through an in-place method, as it does in eager."""

from torch.fx import GraphModule, Node

from stridewise_decomp._torch import is_known_contiguous, is_plain_fake

# Functionalisation puts `y = y.tril()` for `y.tril_()`. These give a contiguous result whatever `y` was.
_REWRITE_ALL = {
    *("masked_fill_", "masked_scatter_", "tril_", "triu_", "cumsum_", "cumprod_", "renorm_", "bernoulli_"),
    *("addmm_", "baddbmm_", "floor_divide_", "xlogy_", "copysign_", "mvlgamma_"),
}
_SCATTER = {"index_add_", "index_copy_", "index_reduce_", "scatter_", "scatter_add_", "scatter_reduce_"}


def keep_strides_in_place(module: GraphModule) -> None:
    """In a graph of Dynamo's, put `y.copy_(y.clone().tril_())` for `y.tril_()` and its like, if `y` is not contiguous.

    A scatter into an input stays as it is: it writes a few elements, where a copy would write all.
    """
    for part in module.modules():
        if isinstance(part, GraphModule):
            values = (node.meta.get("example_value") for node in part.graph.find_nodes(op="placeholder"))
            inputs = {x.untyped_storage() for x in values if is_plain_fake(x)}
            for node in list(part.graph.nodes):
                if node.op == "call_method" and node.target in _REWRITE_ALL | _SCATTER:
                    target = node.meta.get("example_value")
                    if not is_plain_fake(target) or is_known_contiguous(target) or "0" in map(str, target.stride()):
                        continue
                    if node.target in _REWRITE_ALL or target.untyped_storage() not in inputs:
                        _write_through_a_copy(node)
                        part.recompile()


def _write_through_a_copy(node: Node) -> None:
    graph, target = node.graph, node.args[0]
    with graph.inserting_before(node):
        clone = graph.call_method("clone", (target,))
    with graph.inserting_after(node):
        written = graph.call_method("copy_", (target, node))
    node.replace_all_uses_with(written, lambda user: user is not written)
    node.update_arg(0, clone)
    clone.meta, written.meta = dict(node.meta), dict(node.meta)
