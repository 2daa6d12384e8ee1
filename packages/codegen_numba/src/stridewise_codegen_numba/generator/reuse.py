"""Chooses the values that a row keeps between sweeps instead of computing them again."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from stridewise_codegen_numba import tuning
from stridewise_ir import Apply, Axis, Expr, Load, Node, Reduce, Scan, Sweep, roots_of, stride_along, walk


def sweep_roots(sweep: Sweep) -> list[Node]:
    return [*(reduction.body for reduction in sweep.reductions), *roots_of(sweep.stores)]


def worth_keeping(sweep: Sweep, later: Sequence[Sweep], axis: Axis, stashed: Collection[Node]) -> list[Expr]:
    """The costly vectors of `sweep` that later ones would compute again, the costliest first."""

    def is_free(node: Node) -> bool:
        return node in stashed or isinstance(node, Reduce) or axis not in node.axes

    costs: dict[Node, int] = {}
    for node in walk(sweep_roots(sweep), is_free):
        if not is_free(node):
            costs[node] = _own_cost(node, axis) + sum(costs.get(child, 0) for child in node.children)

    def is_shared(node: Node) -> bool:
        return node in costs and isinstance(node, Expr)

    again = walk([root for other in later for root in sweep_roots(other)], lambda n: is_shared(n) or is_free(n))
    kept = [node for node in again if isinstance(node, Expr) and costs.get(node, 0) >= tuning.WORTH_KEEPING]
    return sorted(kept, key=lambda node: -costs[node])


def _own_cost(node: Node, axis: Axis) -> int:
    if isinstance(node, Load):
        return 1 if stride_along(node.address, axis) == 1 else tuning.WORTH_KEEPING
    return node.op.cost if isinstance(node, Apply) else tuning.WORTH_KEEPING if isinstance(node, Scan) else 0
