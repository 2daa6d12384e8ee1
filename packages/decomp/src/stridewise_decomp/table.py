"""The table that tracers take: our decompositions, and those that users register."""

from collections.abc import Callable

from stridewise_decomp import rules  # noqa: F401  (importing the rules enters them)
from stridewise_decomp._torch import Operator, OpOverload, is_mutating, is_view, overloads
from stridewise_decomp.faster_in_aten import FASTER_IN_ATEN
from stridewise_decomp.layouts import Decomposition, with_layout_of
from stridewise_decomp.registry import DETERMINISTIC, RANDOM, STANDALONE, Body


def _unless(is_faster: Callable[..., bool], body: Decomposition) -> Decomposition:
    return lambda *args, **kwargs: NotImplemented if is_faster(*args) else body(*args, **kwargs)


_BESIDE_ATEN = {operator: _unless(test, DETERMINISTIC[operator]) for operator, test in FASTER_IN_ATEN.items()}
_USERS: dict[OpOverload, Decomposition] = {}


def decomposition_table(*, fallback_random: bool = False, standalone: bool = False) -> dict[OpOverload, Decomposition]:
    """A new table of decompositions, for `make_fx`, AOTAutograd or `run_decompositions`.

    Random operators become `aten.rand` and arithmetic, which draws other numbers than eager does.
    With `fallback_random` they are left as they are.
    `standalone` adds operators that ATen does better, for a program that must run without it.
    """
    users = {operator: with_layout_of(operator, body) for operator, body in _USERS.items()}
    return DETERMINISTIC | ({} if fallback_random else RANDOM) | (STANDALONE if standalone else _BESIDE_ATEN) | users


def register_decomposition(operator: Operator) -> Callable[[Body], Body]:
    """Decorate a function that computes `operator` from simpler operators, so that it can be fused.

    The function takes the operator's arguments and mutates no tensor. It may return `NotImplemented`
    to keep the operator. Its results get the strides that the operator's fake implementation gives.
    """
    targets = overloads(operator)
    if not targets or any(is_mutating(target) or is_view(target) for target in targets):
        raise ValueError(f"cannot decompose {operator}: it mutates an argument or returns a view of one")

    def enter(body: Body) -> Body:
        _USERS.update(dict.fromkeys(targets, body))
        return body

    return enter


def user_decompositions() -> dict[OpOverload, Decomposition]:
    """What `register_decomposition` has been given. A cache of traced graphs depends on it."""
    return dict(_USERS)
