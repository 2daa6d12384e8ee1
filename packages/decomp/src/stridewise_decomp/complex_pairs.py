"""Complex tensors as pairs of real numbers, for a program without ATen. This is as much as rotary embeddings need."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from stridewise_decomp._torch import aten
from stridewise_decomp.aliases import written_by
from stridewise_decomp.layouts import tensors_in


class _Parts(NamedTuple):
    real: Any
    imag: Any


def _multiply(a: Any, b: Any) -> _Parts:
    a, b = (x if isinstance(x, _Parts) else _Parts(x, 0) for x in (a, b))
    return _Parts(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def _each_part(operator: Any) -> Callable[..., _Parts]:
    return lambda x, *args, **kwargs: _Parts(*(operator(part.contiguous(), *args, **kwargs) for part in x))


_MOVES = (
    *(aten.view, aten.reshape, aten.flatten, aten.unflatten, aten.squeeze, aten.unsqueeze, aten.expand, aten.repeat),
    *(aten.transpose, aten.permute, aten.slice, aten.narrow, aten.select, aten.index, aten.index_select),
    *(aten.alias, aten.detach, aten.clone, aten.contiguous),
)
_CONVERTING = aten.to, aten.cat, aten.view
_RULES: dict[Any, Callable[..., Any]] = {
    **{operator: _each_part(operator) for operator in _MOVES},
    aten.view_as_complex: lambda x: _Parts(*x.unbind(-1)),
    aten.view_as_real: lambda x: torch.stack(x, -1),
    aten.complex: lambda real, imag: _Parts(*map(torch.clone, torch.broadcast_tensors(real, imag))),
    aten.polar: lambda size, angle: _Parts(size * angle.cos(), size * angle.sin()),
    aten.real: lambda x: x.real,
    aten.imag: lambda x: x.imag,
    **dict.fromkeys((aten.conj, aten._conj), lambda x: _Parts(x.real, -x.imag)),
    aten.mul: _multiply,
    aten.cat: lambda xs, dim=0: _Parts(*(torch.cat(parts, dim) for parts in zip(*xs))),
    aten.to: lambda x, *_, **__: x,
    aten.sym_size: lambda x, dim: x.real.shape[dim],
    aten._assert_tensor_metadata: lambda *_, **__: None,
}


def _tensors(node: Node) -> list[Tensor]:
    return list(tensors_in([node.meta.get("example_value")]))


def _is_complex(node: Node) -> bool:
    return any(x.is_complex() for x in _tensors(node))


def _rule_for(node: Node) -> Callable[..., Any] | None:
    """There is none for a change of dtype."""
    packet = getattr(node.target, "overloadpacket", None)
    tensors = [x for each in (node, *node.all_input_nodes) for x in _tensors(each)]
    dtypes = {x.dtype for x in tensors if x.is_floating_point() or x.is_complex() or packet in _CONVERTING}
    widths = {dtype.to_real() for dtype in dtypes}
    is_cast = packet in _CONVERTING and len(dtypes) > 1
    is_odd = any(isinstance(x, complex) for x in node.args) or torch.float16 in widths
    return None if len(widths) > 1 or is_cast or is_odd else _RULES.get(packet)


def split_complex(module: GraphModule) -> bool:
    """Rewrite a graph of ATen's operators whose nodes have an `example_value`, and say whether it has changed.

    It is left as it is unless every use of a complex tensor has a rule. Their views become copies, so nothing may write
    to their memory or look at its layout.
    """
    nodes = list(module.graph.nodes)
    rules = {node: _rule_for(node) for node in nodes if any(map(_is_complex, (node, *node.all_input_nodes)))}
    memory = {x.untyped_storage() for node in filter(_is_complex, nodes) for x in _tensors(node)}
    operands = (node.all_input_nodes[:1] if "as_strided" in str(node.target) else written_by(node) for node in nodes)
    touched = (x for each in operands for operand in each for x in _tensors(operand))
    if not rules or None in rules.values() or any(x.untyped_storage() in memory for x in touched):
        return False
    for node, rule in rules.items():
        node.target = rule or node.target
    module.recompile()
    return True
