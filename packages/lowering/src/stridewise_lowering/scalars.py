"""Numbers that the host computes, and the assertions on them."""

import math
import operator
from typing import Any

import torch
from torch.fx import Node as GraphNode

from stridewise_ir import DType, Formula, Scalar

from ._torch import SYMBOLIC, aten, is_nested_int
from .draft import Draft

_INFIX = {
    operator.add: "+",
    operator.sub: "-",
    operator.mul: "*",
    operator.truediv: "/",
    operator.floordiv: "//",
    operator.mod: "%",
    operator.pow: "**",
    operator.and_: "&",
    operator.or_: "|",
    operator.eq: "==",
    operator.ne: "!=",
    operator.lt: "<",
    operator.le: "<=",
    operator.gt: ">",
    operator.ge: ">=",
}
_TEMPLATES: dict[Any, str] = {
    **{function: f"{{0}} {sign} {{1}}" for function, sign in _INFIX.items()},
    operator.neg: "-{0}",
    operator.abs: "abs({0})",
    operator.not_: "not {0}",
    torch.sym_not: "not {0}",
    torch.sym_float: "float({0})",
    torch.sym_max: "max({0}, {1})",
    torch.sym_min: "min({0}, {1})",
    torch.sym_ite: "{1} if {0} else {2}",
    torch.sym_sqrt: "math.sqrt({0})",
    math.sqrt: "math.sqrt({0})",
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
    if node.target in _TEMPLATES:
        return draft.scalar(node.name, scalar_dtype(traced), Formula(_TEMPLATES[node.target], args))
    return None


def _item(draft: Draft, node: GraphNode, tensor: Any) -> Any:
    traced = node.meta["val"]
    item = draft.scalar(node.name, scalar_dtype(traced), Formula("{0}.item()", (tensor,)))
    draft.sizes.bind_new_symbols(node, item)
    if not is_integer(traced):
        draft.sizes.remember_float(traced, item)
        return item
    if not draft.sizes.knows(traced):
        draft.bind(draft.sizes.declare(traced), Formula("{0}", (item,)))
    return draft.sizes.index(traced)


def assert_scalar(draft: Draft, node: GraphNode, condition: Any, message: str) -> None:
    traced = getattr(node.args[0], "meta", {}).get("val", condition)
    if condition is True or (isinstance(traced, torch.SymBool) and draft.sizes.is_checked(traced)):
        return
    formula = draft.formulas.get(condition) if isinstance(condition, Scalar) else None
    if formula is None or ".item()" in formula.template:
        formula = Formula("{0}", (condition,))
    draft.check(formula, message)


def assert_range(draft: Draft, size: Any, low: int | None, high: int | None) -> None:
    for template, bound in ("{0} >= {1}", low), ("{0} <= {1}", high):
        if bound is not None:
            draft.check(Formula(template, (size, bound)), f"Invalid value range: not in [{low}, {high}]")
