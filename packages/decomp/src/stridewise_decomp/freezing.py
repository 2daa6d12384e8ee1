"""Rewrites that move work from activations to weights, for graphs whose weights are frozen."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from stridewise_decomp._torch import OpOverload, aten, fake_mode, is_mutating
from stridewise_decomp.cleanup import remove_repeats_and_dead_code

_SCALING = (aten.mul.Tensor, aten.div.Tensor)
_SHIFTING = (aten.add.Tensor, aten.sub.Tensor)


def fold_frozen(module: GraphModule, frozen: Collection[int]) -> GraphModule:
    """Fold the per-channel scales and shifts after a convolution, such as batch norm, into its weights.

    `frozen` holds the positions of the inputs that keep their values from call to call. The new
    weights are nodes that depend on those inputs alone, for the caller to compute once. This
    reassociates, so results move by rounding errors. The graph is changed in place and returned.
    """
    graph = module.graph
    constant = _constant_nodes(graph, frozen)
    for node in graph.find_nodes(op="call_function", target=aten.convolution.default):
        _, weight, bias, _, _, _, transposed, _, groups = node.args
        if transposed and groups != 1:
            continue  # its output channels are not one dimension of its weight
        is_frozen = weight in constant and (bias is None or bias in constant)
        if is_frozen and (steps := _foldable_steps(node, constant)):
            _fold(graph, node, steps)
    remove_repeats_and_dead_code(graph)
    module.recompile()
    return module


def _constant_nodes(graph: Graph, frozen: Collection[int]) -> set[Node]:
    inputs = graph.find_nodes(op="placeholder")
    written = [node.args[0] for node in graph.nodes if is_mutating(node.target)]
    constant = {inputs[position] for position in frozen if inputs[position] not in written}
    for node in graph.nodes:
        is_function = (
            isinstance(node.target, OpOverload)
            and node.target.namespace == "aten"
            and torch.Tag.nondeterministic_seeded not in node.target.tags
        )
        if node.op == "get_attr" or (is_function and constant.issuperset(node.all_input_nodes)):
            constant.add(node)
    return constant


def _foldable_steps(convolution: Node, constant: set[Node]) -> list[Node]:
    """The longest chain of casts and per-channel arithmetic that ends in the convolution's own dtype."""
    steps: list[Node] = []
    last, result = convolution, convolution.meta["val"]
    while len(last.users) == 1:
        [user] = last.users
        if user.target is aten._to_copy.default:
            fits = user.kwargs.keys() == {"dtype"} and user.meta["val"].is_floating_point()
        else:
            fits = (
                user.target in _SCALING + _SHIFTING
                and user.args[0] is last
                and not user.kwargs
                and _is_per_channel(user.args[1], result.ndim, constant)
            )
        if not fits or not _same_layout(user.meta["val"], result):
            break
        steps.append(last := user)
    while steps and steps[-1].meta["val"].dtype != result.dtype:
        steps.pop()
    return steps if result.is_floating_point() else []


def _is_per_channel(operand: object, rank: int, constant: set[Node]) -> bool:
    if not isinstance(operand, Node):
        return isinstance(operand, int | float)
    if operand not in constant or not isinstance(value := operand.meta["val"], Tensor):
        return False
    sizes = enumerate(value.shape, start=rank - value.ndim)
    return all(dim == 1 or statically_known_true(size == 1) for dim, size in sizes)


def _same_layout(a: Tensor, b: Tensor) -> bool:
    if a.ndim != b.ndim:
        return False
    return all(
        statically_known_true(m == n) and (statically_known_true(s == t) or statically_known_true(n == 1))
        for m, n, s, t in zip(a.shape, b.shape, a.stride(), b.stride(), strict=True)
    )


def _fold(graph: Graph, convolution: Node, steps: list[Node]) -> None:
    x, weight, bias, *settings = convolution.args
    result = convolution.meta["val"]
    channels = [-1 if dim == (1 if settings[3] else 0) else 1 for dim in range(result.ndim)]
    wide = torch.promote_types(result.dtype, torch.float32)

    def call(target: OpOverload, *args: Any, **kwargs: Any) -> Node:
        with graph.inserting_before(steps[-1]):
            node = graph.call_function(target, args, kwargs)
        node.meta["stack_trace"] = convolution.meta.get("stack_trace")
        with fake_mode(result):
            node.meta["val"] = target(*map_arg(args, lambda argument: argument.meta["val"]), **kwargs)
        return node

    weight = call(aten._to_copy.default, weight, dtype=wide)
    if bias is None:
        one_per_channel = [dim for dim, size in enumerate(channels) if size == 1]
        bias = call(aten.zeros_like.default, call(aten.sum.dim_IntList, weight, one_per_channel))
    bias = call(aten._to_copy.default, bias, dtype=wide)
    for step in steps:
        if step.target is not aten._to_copy.default:
            assert isinstance(step.target, OpOverload)
            operand = step.args[1]
            is_tensor = isinstance(operand, Node) and operand.meta["val"].ndim > 0
            bias = call(step.target, bias, call(aten.view.default, operand, [-1]) if is_tensor else operand)
            if step.target in _SCALING:
                factor = call(aten.view.default, operand, channels) if is_tensor else operand
                weight = call(step.target, weight, factor)
    weight, bias = (call(aten._to_copy.default, node, dtype=result.dtype) for node in (weight, bias))
    convolution.args = (x, weight, None if result.is_cuda else bias, *settings)
    steps[-1].prepend(convolution)
    if result.is_cuda:  # where the library would add it in a pass of its own
        convolution = call(aten.add.Tensor, convolution, call(aten.view.default, bias, [-1] + [1] * (result.ndim - 2)))
    steps[-1].replace_all_uses_with(convolution)
