"""Attention is contractions of a function of contractions. This names the parts, and finds what a mask hides."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from .expr import FALSE, TRUE, Apply, Const, Contraction, Expr, Listed, Load, NonNegative, Reduce, Require, Weight
from .index import Axis, Index, Mod, larger, smaller
from .kernel import Store, roots_of
from .node import Node, substitute, walk
from .ops import Op
from .shapes import as_affine, stride_along

_UNDERFLOW = 104
"""`exp(-104)` is 0 in float32."""
_HIDING, _OVERWHELMING = -1e3, -1e38
"""A score this low counts as a mask, and a term this low as one that no score makes up for."""


@dataclass(frozen=True)
class Band:
    """Only keys with `low <= key - query <= high` weigh anything, in a row whose largest score is above `floor`."""

    low: Index | None
    high: Index | None
    floor: float
    inside: Mapping[Node, Expr]
    """The values that the tests of position have there."""

    @property
    def is_certain(self) -> bool:
        return self.floor == -math.inf


NO_BAND = Band(None, None, -math.inf, {})


@dataclass(frozen=True)
class Attention:
    """Stores over a batch, a group of heads, a member of that group, a query and a key, and what they hold.

    A *dot* contracts a load at the query with one at the key. A *mix* contracts a function of dots with a load, over
    the key, or over the member and the query; that function may be rounded to the load's dtype. These loads are affine,
    and those at the key are the same for all members. Each mix has a column of its own, which follows the query in
    `outer`, and the stores along that column are its epilogue. The key leads `inner`.

    The forward pass has one dot and one mix, which is linear in a `Weight`. Its stores may also use `top` and `total`.
    The backward pass has up to two dots, one mix over the key and two over the queries, of which none has a `Weight`.
    Its other stores are at a query and a key, or they add up what is there: see `batch_parts`.
    """

    outer: tuple[Axis, ...]
    inner: tuple[Axis, ...]
    stores: tuple[Store, ...]

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The five of a score."""
        return *self.outer[:4], self.key

    @property
    def query(self) -> Axis:
        return self.outer[3]

    @property
    def key(self) -> Axis:
        return self.inner[0]

    @cached_property
    def nodes(self) -> list[Node]:
        return walk(roots_of(self.stores))

    @cached_property
    def mixes(self) -> list[Contraction]:
        return [node for node in self.nodes if isinstance(node, Contraction) and node.over[-1] in self.axes]

    @cached_property
    def dots(self) -> list[Contraction]:
        return [node for node in self.nodes if isinstance(node, Contraction) and node not in self.mixes]

    @property
    def widths(self) -> list[Index]:
        """The depth of each dot, and the number of columns of each mix."""
        return [axis.extent for axis in (*(dot.over[0] for dot in self.dots), *self.outer[4:])]

    @property
    def mixes_dots(self) -> bool:
        """Whether its scores depend on the queries and keys at all."""
        return any(has_dot(mix.left) for mix in self.mixes)

    @cached_property
    def weight(self) -> Weight | None:
        return next((node for node in self.nodes if isinstance(node, Weight)), None)

    @property
    def is_forward(self) -> bool:
        return self.weight is not None

    @property
    def top(self) -> Expr:
        assert self.weight is not None
        return Reduce(Op.MAXIMUM, (self.key,), self.weight.body)

    @property
    def total(self) -> Expr:
        assert self.weight is not None
        return Reduce(Op.ADD, (self.key,), self.weight)

    @cached_property
    def columns(self) -> dict[Node, set[Axis]]:
        """For each mix, those along which it is stored."""
        found: dict[Node, set[Axis]] = {mix: set() for mix in self.mixes}
        for store in self.stores:
            for node in walk(store.roots, found.__contains__):
                found.get(node, set()).update(store.axes.intersection(self.outer[4:]))
        return found

    def column(self, mix: Contraction) -> Axis:
        [axis] = self.columns[mix]
        return axis

    def epilogue(self, mix: Contraction) -> list[Store]:
        return [store for store in self.stores if self.column(mix) in store.axes]

    @property
    def other_stores(self) -> list[Store]:
        return [store for store in self.stores if store.axes.isdisjoint(self.outer[4:])]

    @property
    def terms(self) -> list[Expr]:
        """What is computed for each score."""
        return [*(mix.left for mix in self.mixes), *(x.value for x in self.other_stores if not self.is_forward)]

    def keeping(self, is_needed: Callable[[Any], bool]) -> Attention:
        """With only those stores, unless no mix would be left."""
        kept = replace(self, stores=tuple(filter(is_needed, self.stores)))
        return kept if kept.stores != self.stores and kept.mixes else self

    @property
    def batch_parts(self) -> Index:
        """Unless a sum `scatters`, its terms collide only along the query or the key, or in batches this far apart."""
        batch = self.outer[0]
        for store in self.other_stores:
            if store.combine and not store.scatters and stride_along(store.address, batch) in (0, None):
                return next((x.right for x in walk([store.address]) if isinstance(x, Mod) and x.left is batch), 1)
        return batch.extent

    def strides(self, access: Expr, *more: Axis) -> list[Index] | None:
        """Those of a plain load along the five axes and `more`."""
        if not isinstance(access, Load) or access.mask is not None:
            return None
        return found[1] if (found := as_affine(access.address, (*self.axes, *more))) else None

    def scaled_and_masked(self, score: Expr) -> tuple[float, Load | None] | None:
        """The scale and the mask, if a score is no more than `dot * scale + mask`."""
        mask = None
        if isinstance(score, Apply) and score.op is Op.ADD:
            score, added = score.args
            added = added.args[0] if isinstance(added, Apply) and added.op is Op.CAST else added
            if not (isinstance(added, Load) and added.dtype.is_float and self.strides(added)):
                return None
            mask = added
        match score:
            case Apply(Op.MUL, (Contraction(), Const() as scale)):
                return scale.value, mask
        return (1.0, mask) if isinstance(score, Contraction) else None

    def exponential(self, roots: Iterable[Expr]) -> tuple[Expr, Expr, Load] | None:
        """In the backward pass: the node `exp(score - shift)` under `roots`, its score and its shift."""
        for node in walk(roots):
            match node:
                case Apply(Op.EXP, (Apply(Op.SUB, (score, Load() as shift)),)) if self.key not in shift.axes:
                    if self.strides(shift) and has_dot(score):
                        return node, score, shift
        return None

    @property
    def band_of_terms(self) -> Band:
        """In the backward pass: outside it there is nothing to add or store. The shift stands for the largest score."""
        found = self.exponential(self.terms)
        is_sparse = all(store.combine for store in self.other_stores)
        return self.band(found[1]) if found and is_sparse and _vanish_with(self.terms, found[0]) else NO_BAND

    def band(self, score: Expr) -> Band:
        low: Index | None = None
        high: Index | None = None
        inside: dict[Node, Expr] = {}
        floor = -math.inf
        for test in walk([score]):
            if not isinstance(test, NonNegative):
                continue
            for shown, hidden, index in (TRUE, FALSE, test.index), (FALSE, TRUE, -1 - test.index):
                step = stride_along(index, self.key)
                if not isinstance(step, int) or step == 0:
                    continue
                rest = index - step * (self.key - (0 if self.query.extent == 1 else self.query))
                if not isinstance(rest, int) and rest.varies:
                    continue
                if (ceiling := _ceiling(substitute(score, {test: hidden}))) <= _HIDING:
                    floor, inside[test] = max(floor, ceiling * 0.99 + _UNDERFLOW), shown
                    if step > 0:
                        low = -(rest // step) if low is None else larger(low, -(rest // step))
                    else:
                        high = rest // -step if high is None else smaller(high, rest // -step)
                    break
        return Band(low, high, floor, inside) if inside else NO_BAND


def has_dot(root: Expr) -> bool:
    return any(isinstance(node, Contraction) for node in walk([root]))


def block_lists(roots: Iterable[Any]) -> dict[Listed, dict[Node, Expr]]:
    """Each list under `roots`, and what all of them say of its blocks. The list with less to compute is first."""
    roots = list(roots)
    lists = [node for node in walk(roots) if isinstance(node, Listed)]
    facts: dict[Listed, dict[Node, Expr]] = {own: {x: TRUE if x is own else FALSE for x in lists} for own in lists}
    return dict(sorted(facts.items(), key=lambda item: len(walk(substitute(root, item[1]) for root in roots))))


def _ceiling(score: Expr) -> float:
    """About the most that it can be."""
    known: dict[Node, float] = {}
    for node in walk([score]):
        ceiling = math.inf
        match node:
            case Const() if node.dtype.is_float and not math.isnan(node.value):
                ceiling = node.value
            case Apply(Op.CAST, (value,)) if node.dtype.is_float and node.dtype.bits >= 16:
                ceiling = known[value]
            case Apply(Op.WHERE | Op.MAXIMUM, (*_, a, b)):
                ceiling = max(known[a], known[b])
            case Apply(Op.ADD, (a, b)) if min(known[a], known[b]) <= _OVERWHELMING:
                ceiling = min(known[a], known[b]) / 2
            case Apply(Op.MUL, (a, Const() as factor)) if 0 < factor.value < math.inf:
                ceiling = known[a] * factor.value
            case Apply(Op.DIV, (a, Const() as divisor)) if 0 < divisor.value < math.inf:
                ceiling = known[a] / divisor.value
            case Require():
                ceiling = known[node.value]
        known[node] = ceiling
    return known[score]


def _vanish_with(terms: Sequence[Expr], factor: Expr) -> bool:
    zeros: set[Node] = {factor}
    for node in walk(terms):
        match node:
            case Const() if node.value == 0:
                zeros.add(node)
            case Apply(Op.MUL | Op.CAST | Op.NEG) if not zeros.isdisjoint(node.args):
                zeros.add(node)
            case Apply(Op.DIV, (value, _)) | Require(value=value) if value in zeros:
                zeros.add(node)
            case Apply(Op.WHERE | Op.ADD | Op.SUB) if zeros.issuperset(node.args[-2:]):
                zeros.add(node)
    return zeros.issuperset(terms)
