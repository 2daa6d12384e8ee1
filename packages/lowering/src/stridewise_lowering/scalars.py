"""Numbers that the host computes, and the assertions on them."""

import math
import operator
from typing import Any

import torch
from torch.fx import Node as GraphNode

from stridewise_ir import DType, HostOp, Scalar

from ._torch import SYMBOLIC, aten, is_nested_int
from .draft import Draft

_OPERATIONS: dict[Any, HostOp] = {
    **{op.function: op for op in HostOp if op.function and op.is_operator},
    operator.abs: HostOp.ABS,
    torch.sym_not: HostOp.NOT,
    torch.sym_float: HostOp.FLOAT,
    torch.sym_max: HostOp.MAX,
    torch.sym_min: HostOp.MIN,
    torch.sym_ite: HostOp.SELECT,
    torch.sym_sqrt: HostOp.SQRT,
    math.sqrt: HostOp.SQRT,
}


def is_number(traced: Any) -> bool:
    return isinstance(traced, (int, float, *SYMBOLIC)) and not is_nested_int(traced)


def is_integer(traced: Any) -> bool:
    return type(traced) is int or (isinstance(traced, torch.SymInt) and not is_nested_int(traced))


def scalar_dtype(traced: Any) -> DType:
    return DType.FLOAT64 if isinstance(traced, float | torch.SymFloat) else DType.INT64


def host_number(draft: Draft, node: GraphNode, args: tuple[Any, ...]) -> Any:
    """The value of a node that gives a number, or None if it takes a call.

    Floats and truths follow the graph's own operations, which sympy would reorder or take for granted.
    """
    traced = node.meta.get("val")
    if not is_number(traced):
        return None
    if node.target is aten._local_scalar_dense.default:
        return _item(draft, node, args[0])
    if is_integer(traced):
        is_pure = not node.is_impure() and not node.meta.get("unbacked_bindings")
        return draft.sizes.index(traced) if is_pure and draft.sizes.knows(traced) else None
    if node.target in _OPERATIONS:
        return draft.scalar(node.name, scalar_dtype(traced), _OPERATIONS[node.target](*args))
    return None


def _item(draft: Draft, node: GraphNode, tensor: Any) -> Any:
    traced = node.meta["val"]
    item = draft.scalar(node.name, scalar_dtype(traced), HostOp.ITEM(tensor))
    draft.sizes.bind_new_symbols(node, item)
    if not is_integer(traced):
        draft.sizes.remember_float(traced, item)
        return item
    if not draft.sizes.knows(traced):
        draft.bind(draft.sizes.declare(traced), HostOp.VALUE(item))
    return draft.sizes.index(traced)


def assert_scalar(draft: Draft, node: GraphNode, condition: Any, message: str) -> None:
    traced = getattr(node.args[0], "meta", {}).get("val", condition)
    if condition is True or (isinstance(traced, torch.SymBool) and draft.sizes.is_checked(traced)):
        return
    formula = draft.formulas.get(condition) if isinstance(condition, Scalar) else None
    if formula is None or formula.has(HostOp.ITEM):
        formula = HostOp.VALUE(condition)
    draft.check(formula, message)


def assert_range(draft: Draft, size: Any, low: int | None, high: int | None) -> None:
    for compare, bound in (HostOp.GE, low), (HostOp.LE, high):
        if bound is not None:
            draft.check(compare(size, bound), f"Invalid value range: not in [{low}, {high}]")
