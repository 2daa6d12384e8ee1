"""Gives a graph's inputs their variables, and finds a value for every symbol in their sizes."""

from typing import Any

import torch
from torch.fx import Node as GraphNode

from stridewise_ir import Bind, Buffer, DType, Handle, HostOp, Scalar, Symbol, Variable

from ._torch import expression, is_nested_int
from .draft import Draft


def declare_inputs(draft: Draft, placeholders: list[GraphNode]) -> tuple[list[Variable | None], dict[GraphNode, Any]]:
    """The program's inputs, and the value of each placeholder that is used."""
    traced: dict[GraphNode, Any] = {node: node.meta.get("val") for node in placeholders}
    tensors = [node for node in placeholders if node.users and draft.can_address(traced[node])]
    measured = [node for node in placeholders if node.users and _has_plain_sizes(traced[node])]
    inputs: dict[GraphNode, Variable] = {}
    readings: list[tuple[Symbol, HostOp, GraphNode, int]] = []
    for only_symbols in True, False:  # `s0 + 1` needs a variable of its own only if nothing gives `s0`
        for node in placeholders:
            if _is_new(draft, traced[node], only_symbols):
                inputs[node] = draft.sizes.declare(traced[node])
        for node in measured:
            for read, sizes in (HostOp.SIZE, traced[node].size()), (HostOp.STRIDE, traced[node].stride()):
                for dim, size in enumerate(sizes):
                    if _is_new(draft, size, only_symbols):
                        readings.append((draft.sizes.declare(size), read, node, dim))

    values: dict[GraphNode, Any] = {}
    for node in placeholders:
        if node in tensors:
            inputs[node] = buffer = draft.buffer_like(node.name, traced[node])
            values[node] = buffer.whole
        elif node.users and _is_size(traced[node]):
            values[node] = draft.sizes.index(traced[node])
        elif node.users:
            values[node] = inputs[node] = _variable(draft, node.name, traced[node])
    draft.inputs.update(x for x in inputs.values() if isinstance(x, Buffer | Handle))
    draft.steps[:0] = [Bind(symbol, read(inputs[node], dim)) for symbol, read, node, dim in readings]
    return [inputs.get(node) for node in placeholders], values


def _is_size(traced: Any) -> bool:
    return isinstance(traced, torch.SymInt) and not is_nested_int(traced)


def _has_plain_sizes(traced: Any) -> bool:
    return isinstance(traced, torch.Tensor) and traced.layout is torch.strided and not traced.is_nested


def _is_new(draft: Draft, size: Any, only_symbols: bool) -> bool:
    if not _is_size(size) or (only_symbols and not expression(size).is_Symbol):
        return False
    return not draft.sizes.knows(size)


def _variable(draft: Draft, stem: str, traced: Any) -> Variable:
    if isinstance(traced, torch.SymFloat | float):
        scalar = Scalar(draft.name(stem), DType.FLOAT64)
        draft.sizes.remember_float(traced, scalar)
        return scalar
    if isinstance(traced, torch.SymBool | bool):
        return Scalar(draft.name(stem), DType.INT64)
    if isinstance(traced, int):
        return Symbol(draft.name(stem), traced, traced, traced)
    return Handle(draft.name(stem))
