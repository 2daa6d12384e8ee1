"""`flex_attention` and its gradient. Torch's reference, which stores the scores, stands by as the library."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.fx import Node as GraphNode

from stridewise_ir import (
    TRUE,
    Attend,
    Call,
    DType,
    Expr,
    HostOp,
    Listed,
    Op,
    Store,
    View,
    apply,
    ceil_div,
    const,
    index_value,
    is_nonnegative,
    leaves,
    load,
    where,
)

from . import _torch
from .builder import Builder, number, read
from .calls import call
from .draft import Draft
from .registry import Unsupported
from .rules.gathers import Checks
from .scalar_functions import NodeLowering, ScalarFunctions, Terms
from .scores import Scores, finite_or_zero, row_centres
from .tensors import is_result_used

_NO_MASK = 1 << 30
"""The block size that torch gives then."""
_LN2 = math.log(2)


def lower_flex(draft: Draft, node: GraphNode, args: Sequence[Any], handles: Sequence[Any], lower: NodeLowering) -> Any:
    """`handles` are the arguments with handles for the subgraphs."""
    query = args[0]
    if not all(isinstance(x, View) for x in args[:3]) or query.buffer.device_type not in draft.devices:
        raise Unsupported("kernels do not handle its dtype, layout or device")
    if query.dtype is DType.FLOAT64:
        raise Unsupported("torch traces the statistics of float64 attention as float32")
    b = Builder(draft, node, query.buffer.device)
    flex = _Flex(b, args, lower)
    function = "torch.ops." + _torch.operator_name(node.target).replace("::", ".")
    results = call(draft, node, function, handles, node.meta["val"], (), reason="its target does not fuse it")
    library = draft.steps.pop()
    assert isinstance(library, Call)
    sums = flex.backward(results) if function.endswith("backward") else flex.forward(results)
    if not flex.scores.attention.mixes_dots:
        raise Unsupported("its scores do not depend on the queries and keys")
    first = len(draft.steps)
    draft.steps.append(Attend(flex.scores.attention, origins=draft.origins))
    for target, parts in sums:
        b.fill(target, partial(_summed, b, parts, target))
    draft.steps[first:] = [replace(library, decomposition=tuple(draft.steps[first:]))]
    return results


def _summed(b: Builder, parts: View, target: View, at: Sequence[Any]) -> Expr:
    """Over the batches, if the target has one for all."""
    if parts.shape == target.shape:
        return load(parts, at)
    return b.reduce(Op.ADD, parts.shape[:1], lambda batch: read(parts, [*batch, *at[1:]]))


class _Flex:
    """Each pass adds its stores, and returns the results that are still to be made from temporaries."""

    def __init__(self, b: Builder, args: Sequence[Any], lower: NodeLowering) -> None:
        self.b, self.args, self.scores = b, args, Scores(*args[:3])
        self.block_mask, scale = args[-5:-3]
        self.scale = number(scale, DType.FLOAT32)
        self.functions = ScalarFunctions(b.draft, lower, b.node.args[0].meta["val"])  # type: ignore[union-attr]
        self.places = [index_value(i) for i in self.scores.at]
        [shown] = self.functions.apply(self.block_mask[-1], self.places, args[-1], b.node.args[-1])
        self.shown: Expr = shown.to(DType.BOOL)

    def _of_score(self, module: Any, *more: Expr) -> list[Any]:
        arguments = [self.scores.dot * self.scale, *self.places, *more]
        return self.functions.apply(module, arguments, self.args[-2], self.b.node.args[-2])

    def _visible(self, by_keys: bool = False) -> Expr:
        """By the lists of each block of queries, or of keys."""
        sizes = self.block_mask[-3:-1]
        if not all(isinstance(n, int) and n > 0 for n in sizes):
            raise Unsupported("the size of its blocks is not fixed")
        if min(sizes) == _NO_MASK:
            return self.shown
        lists = self.block_mask[6:10] if by_keys else self.block_mask[2:6]
        partly = self._listed(lists[0], lists[1], by_keys) & self.shown
        return partly if lists[2] is None else self._listed(lists[2], lists[3], by_keys) | partly

    def _listed(self, counts: Any, entries: Any, by_keys: bool) -> Expr:
        is_plain = all(isinstance(x, View) and x.dtype is DType.INT32 for x in (counts, entries))
        if not is_plain or (len(counts.shape), len(entries.shape)) != (3, 4) or 0 in entries.shape:
            raise Unsupported("its block mask is not one of 4 dimensions")
        if {counts.buffer.device, entries.buffer.device} != {self.b.device}:
            raise Unsupported("its block mask is on another device")
        scores, step = self.scores, -1 if by_keys else 1
        (own, other), (side, size) = scores.at[2:][::step], self.block_mask[-3:-1][::step]
        needed = *scores.q.shape[:2], ceil_div((scores.k if by_keys else scores.q).shape[2], side)
        for dim, (has, needs) in (pair for x in (counts, entries) for pair in enumerate(zip(x.shape, needed))):
            if not is_nonnegative(has - needs) and (has != 1 or dim == 2):
                self.b.draft.check(HostOp.GE(has, needs), "the block mask has too few batches, heads or blocks")
        slot, row = scores.new_axis(entries.shape[3]), (*scores.at[:2], own // side)
        return Listed((slot,), load(counts, row), load(entries, [*row, slot]), other, size, side)

    def forward(self, results: Sequence[View | None]) -> list[tuple[View, View]]:
        scores, (result, log_totals, tops) = self.scores, results
        if result is None:
            result = self.b.allocate((*scores.q.shape[:3], scores.v.shape[3]), scores.q.dtype)
        [score] = self._of_score(self.args[3])
        top, total = scores.attend(where(self._visible(), score.to(DType.FLOAT32), -math.inf), result)
        for target, value in (log_totals, where(top.eq(math.inf), top, top + apply(Op.LOG, total))), (tops, top):
            if target is not None:
                scores.store_rows(target, value * (1 / _LN2))
        return []

    def backward(self, results: Sequence[Any]) -> list[tuple[View, View]]:
        b, scores = self.b, self.scores
        q, k, _, result, log_totals, grad, grad_of_totals, score_mod, joint = self.args[:9]
        if joint is None or q.shape[3] == 1 or not any(is_result_used(b.node, n) for n in range(3)):
            raise Unsupported("it has no joint graph, heads of one element, or only captured tensors to train")
        if grad is None:
            grad = b.temporary(result.shape, q.dtype, lambda _: const(0, q.dtype))
        if not all(isinstance(x, View) for x in (result, log_totals, grad)) or grad.dtype is not q.dtype:
            raise Unsupported("its gradient has another dtype")
        shifts = b.temporary(log_totals.shape, DType.FLOAT32, lambda at: finite_or_zero(read(log_totals, at) * _LN2))
        centres = plain = row_centres(b, grad, result)
        if grad_of_totals is not None:
            centres = b.temporary(
                plain.shape, plain.dtype, lambda at: read(plain, at) - read(grad_of_totals, at) / _LN2
            )
        [score] = self._of_score(score_mod)
        of_weights = scores.dots(grad, scores.v) - load(centres, scores.at[:3])
        sums: list[tuple[View, View]] = []

        def for_each_batch(target: View) -> View:
            if target.shape[0] == q.shape[0]:
                return target
            sums.append((target, b.allocate((q.shape[0], *target.shape[1:]), DType.FLOAT32)))
            return sums[-1][1]

        for by_keys in False, True:
            visible = self._visible(by_keys)
            weight = scores.weights(where(visible, score.to(DType.FLOAT32), -math.inf), shifts)
            slope, *others = self._of_score(joint, weight * of_weights)
            slope = where(visible, slope.to(DType.FLOAT32) * self.scale, 0)
            if by_keys:
                for term, operand, target in (slope, q, results[1]), (weight, grad, results[2]):
                    if target is not None:
                        scores.mix_queries(term, operand, for_each_batch(target))
                continue
            if results[0] is not None:
                scores.mix_keys(slope, k, results[0])
            for target, terms in zip(leaves(results[3] or ()), others[4:]):
                if isinstance(target, View):
                    sums.append((target, self._scatter(target, terms, visible)))
        return sums

    def _scatter(self, target: View, terms: Terms | Expr | None, visible: Expr) -> View:
        if terms is None:  # torch 2.11 has a result for a tensor that needs no gradient
            return self.b.temporary(target.shape, DType.FLOAT32, lambda _: const(0, DType.FLOAT32))
        if target.shape and not isinstance(terms, Terms):
            raise Unsupported("the gradient of a captured tensor is not a sum of single numbers")
        if torch.are_deterministic_algorithms_enabled():
            raise Unsupported("colliding writes on this device are not deterministic")
        sums = self.b.temporary(target.shape, DType.FLOAT32, lambda _: const(0, DType.FLOAT32))
        for indices, value in terms.parts if isinstance(terms, Terms) else [((), terms)]:
            checks = Checks()
            at = tuple(checks.position(i, n, wraps=True) for i, n in zip(indices, target.shape))
            term = where(visible, value.to(DType.FLOAT32), 0)
            mask = None if checks.valid is TRUE else checks.valid
            self.scores.stores.append(Store(sums, at, term, mask, Op.ADD, scatters=True))
        return sums
