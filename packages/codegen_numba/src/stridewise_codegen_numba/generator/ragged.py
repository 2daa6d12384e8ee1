"""Ends each row's loop where a mask hides all that is left, as in a sum over the first `lengths[i]` elements."""

from __future__ import annotations

from dataclasses import replace

from stridewise_codegen_numba import tuning
from stridewise_ir import (
    FALSE,
    TRUE,
    Apply,
    Const,
    Expr,
    Index,
    IndexValue,
    Kernel,
    Load,
    NonNegative,
    Op,
    Reduce,
    Require,
    Scan,
    apply,
    index_value,
    larger,
    rewrite_stores,
    smaller,
    stride_along,
    sweeps,
    value_range,
    walk,
    where,
)

Fact = tuple[Expr, bool]
"""A test, and its outcome."""


def with_limit(kernel: Kernel) -> Kernel:
    """The kernel with a `limit`, if all its terms beyond that are neutral."""
    reductions = [node for node in kernel.nodes if isinstance(node, Reduce)]
    if (
        not reductions
        or kernel.serial is not None
        or value_range(kernel.inner[0].extent)[1] <= tuning.LONGEST_WHOLE_ROW
    ):
        return kernel
    if any(sweep.stores for sweep in sweeps(kernel)[0]) or any(isinstance(node, Scan) for node in kernel.nodes):
        return kernel
    along = [node for node in kernel.nodes if not node.axes.isdisjoint(kernel.inner)]
    first, *others = map(_facts_of_terms, reductions)
    others += [_implied(node.condition, False) for node in along if isinstance(node, Require)]  # no fault is skipped
    addresses = [x.address for x in along if isinstance(x, Load) and stride_along(x.address, kernel.inner[0]) != 0]
    for fact in first:
        stop = _stop(kernel, *fact) if all(fact in facts for facts in others) else None
        # Rows that are neighbours in memory share a vector, and so a loop.
        if stop is not None and not any(stride_along(at, axis) == 1 for at in addresses for axis in stop.axes):
            limit: Index = stop.as_index(kernel.inner[0].extent + 1)
            kernel = replace(kernel, limit=limit if kernel.limit is None else smaller(kernel.limit, limit))
            kernel = _assuming(kernel, *fact)
    return kernel


def _assuming(kernel: Kernel, test: Expr, outcome: bool) -> Kernel:
    """Without a test that the loop's end has decided, unless it guards what may happen outside the loop."""
    loads = [node for node in kernel.nodes if isinstance(node, Load)]
    if test.axes.isdisjoint(kernel.inner) or test in walk(loads):
        return kernel
    simpler = replace(kernel, stores=rewrite_stores(kernel.stores, {test: TRUE if outcome else FALSE}))

    def hoisted_checks(form: Kernel) -> int:
        return sum(isinstance(node, Require) and node.axes.isdisjoint(form.inner) for node in form.nodes)

    return simpler if hoisted_checks(simpler) == hoisted_checks(kernel) else kernel


def _facts_of_terms(reduction: Reduce) -> list[Fact]:
    """What holds wherever a term is not the reduction's identity."""
    identity = reduction.op.identity(reduction.dtype)
    match reduction.body:
        case Apply(Op.WHERE, (test, _, Const() as hidden)) if hidden.value == identity:
            return _implied(test, True)
        case Apply(Op.WHERE, (test, Const() as hidden, _)) if hidden.value == identity:
            return _implied(test, False)
    return []


def _implied(test: Expr, outcome: bool) -> list[Fact]:
    facts = [(test, outcome)]
    for test, outcome in facts:
        if isinstance(test, Apply) and test.op in (Op.NOT, Op.AND if outcome else Op.OR):
            parts = dict.fromkeys((part, outcome != (test.op is Op.NOT)) for part in test.args)
            facts += [part for part in parts if part not in facts]
    return [(~test, True) if isinstance(test, NonNegative) and not holds else (test, holds) for test, holds in facts]


def _stop(kernel: Kernel, test: Expr, outcome: bool) -> Expr | None:
    """The position on the first inner axis from which on the fact is false."""
    axis, nodes = kernel.inner[0], walk([test])
    if any(isinstance(node, Reduce) for node in nodes):
        return None
    if test.axes.isdisjoint(kernel.inner):
        is_data = any(isinstance(node, Load) for node in nodes)
        return where(test if outcome else ~test, index_value(axis.extent), 0) if is_data else None
    if isinstance(test, NonNegative) and test.axes == {axis} and stride_along(test.index, axis) == -1:
        return index_value(smaller(larger(test.index + axis + 1, 0), axis.extent))
    if not isinstance(test, Apply) or test.op is not (Op.LT if outcome else Op.LE):
        return None
    position, length = test.args if outcome else test.args[::-1]
    if not isinstance(position, IndexValue) or stride_along(position.index, axis) != 1:
        return None
    start, end = (index_value(position.index - axis + shift) for shift in (0, axis.extent))
    stop = apply(Op.MINIMUM, apply(Op.MAXIMUM, length, start), end) - start
    return stop if stop.axes.isdisjoint(kernel.inner) else None
