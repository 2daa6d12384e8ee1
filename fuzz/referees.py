"""Second opinions, for the two ways in which a right result may differ from eager's."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class InFloat64(TorchDispatchMode):
    """Computes each operator in float64, and rounds its results once to their own dtypes."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.is_view:
            return operator(*args, **kwargs)
        wide_args, wide_kwargs = tree_map_only(torch.Tensor, _wide_copy, (args, kwargs))
        precise, results = operator(*wide_args, **wide_kwargs), operator(*args, **kwargs)
        for result, value in zip(tree_leaves(results), tree_leaves(precise), strict=True):
            if isinstance(result, torch.Tensor) and result.is_floating_point():
                result.copy_(value)
        return results


def _wide_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.double().clone() if tensor.is_floating_point() else tensor.clone()


def traced_layouts(graph, examples):
    """A backend that computes nothing: its results are meta tensors with the strides that Dynamo traced."""
    placeholders = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
    results = [node.meta["example_value"] for node in graph.graph.output_node().args[0]]

    def run(*arguments):
        pairs = list(zip(placeholders, arguments))
        for traced, given in zip(placeholders, arguments):
            if isinstance(given, torch.Tensor):
                pairs += zip((*traced.shape, *traced.stride()), (*given.shape, *given.stride()))
        sizes = {x.node.expr: n for x, n in pairs if isinstance(x, torch.SymInt)}

        def numbers(symbolic):
            return [n if isinstance(n, int) else int(n.node.expr.subs(sizes)) for n in symbolic]

        return [torch.empty_strided(numbers(x.shape), numbers(x.stride()), device="meta") for x in results]

    return run
