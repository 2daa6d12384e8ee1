"""The table of rules: which function lowers which operator."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from ._torch import operator_name

Rule: TypeAlias = Callable[..., Any]
_R = TypeVar("_R", bound=Rule)

_RULES: dict[str, Rule] = {}
_MOVING = {
    *("aten::_to_copy", "prims::convert_element_type", "aten::copy", "aten::clone", "stridewise::restride"),
    *("aten::cat", "aten::index", "aten::index_select", "aten::embedding"),
    *("aten::index_put", "aten::index_copy", "aten::slice_scatter", "aten::select_scatter"),
}


class Unsupported(Exception):
    """Raised by a rule to leave its node to ATen. The message becomes the call's reason."""


def lowers(*operators: Any) -> Callable[[_R], _R]:
    """Register `rule(builder, *arguments)` for overloads, for all overloads of a packet, or for "space::name".

    The rule gets every argument of the schema with defaults filled in, by position unless it is keyword-only.
    A tensor is a `View`, a SymInt an `Index`, and a SymFloat or SymBool an `Expr`. It returns what
    `Builder.define` gave it, or a tuple of those. Overloads that mutate never reach a rule.
    """

    def register(rule: _R) -> _R:
        for name in map(operator_name, operators):
            if name in _RULES:
                raise ValueError(f"{name} has two rules")
            _RULES[name] = rule
        return rule

    return register


def rule_for(operator: Any) -> Rule | None:
    name = operator_name(operator)
    return _RULES.get(name) or _RULES.get(name.partition(".")[0])


def takes_float8(operator: Any) -> bool:
    """Whether the operator only converts or moves elements. Eager has few others for float8, and refuses the rest."""
    return operator_name(operator).partition(".")[0] in _MOVING


def lowered_operators() -> list[str]:
    """The operators that have a rule, such as "aten::max.dim". A name with no overload stands for all of them."""
    return sorted(_RULES)
