"""Writes out short axes. The schedule and each target decide when that pays."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .dtypes import DType
from .expr import FALSE, Apply, Expr, Reduce, apply, const
from .index import Axis, hint, smaller
from .kernel import Kernel, Store, rewrite_stores
from .node import substitute
from .ops import Op
from .shapes import ceil_div, positions


def _points(axes: Sequence[Axis]) -> list[dict[Any, int]]:
    return [dict(zip(axes, point)) for point in itertools.product(*(range(hint(axis.extent)) for axis in axes))]


def unrolled_terms(reduction: Reduce) -> list[Expr]:
    """Its body at each position. Its axes are static."""
    return [substitute(reduction.body, point) for point in _points(reduction.over)]


def folded(op: Op, values: Sequence[Expr], dtype: DType) -> Expr:
    """Sums start from 0, as ATen's do: it turns -0.0 into 0.0. No square is -0.0."""
    has_square = any(isinstance(x, Apply) and x.op is Op.MUL and x.args[0] is x.args[1] for x in values)
    start = [const(op.identity(dtype), dtype)] if (op is Op.ADD and not has_square) or not values else []
    return functools.reduce(functools.partial(apply, op), [*start, *values])


def unrolled_stores(stores: Sequence[Store], axes: Sequence[Axis]) -> tuple[Store, ...]:
    """The stores at each position of static axes, with the reductions over those written out."""

    def unroll(node: Any) -> Any:
        is_over_them = isinstance(node, Reduce) and set(node.over) <= set(axes)
        return folded(node.op, unrolled_terms(node), node.dtype) if is_over_them else node

    stores = rewrite_stores(stores, rule=unroll)
    each = (store for point in _points(axes) for store in rewrite_stores(stores, point))
    return tuple(store for store in dict.fromkeys(each) if store.mask is not FALSE)


def unrolled_and_jammed(kernel: Kernel, axis: Axis, count: int) -> Kernel:
    """Each turn does `count` neighbours along an outer axis. No store may combine or scatter.

    Past the end the last is repeated, since a mask would keep the neighbours from sharing their work. That is safe in
    place too: all of a turn's loads come before its stores.
    """
    groups = Axis(axis.number, ceil_div(axis.extent, count))
    places = (smaller(positions([groups])[0] * count + n, axis.extent - 1) for n in range(count))
    stores = tuple(store for place in places for store in rewrite_stores(kernel.stores, {axis: place}))
    outer = tuple(groups if x is axis else x for x in kernel.outer if x is not axis or groups.extent != 1)
    return replace(kernel, outer=outer, stores=stores)
