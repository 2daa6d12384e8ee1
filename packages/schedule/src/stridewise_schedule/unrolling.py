"""Short reductions become plain expressions, which fuse like any other."""

import functools
import itertools
from dataclasses import replace
from typing import Any

from stridewise_ir import (
    Buffer,
    Compute,
    Index,
    Op,
    Program,
    Reduce,
    Scan,
    Step,
    const,
    folded,
    rewrite_stores,
    unrolled_terms,
    volume,
)

from .products import Tiled
from .statistics import statistic
from .usage import Usage

_LONGEST = 9  # a 3 by 3 window
_LARGEST_UNROLLED = 400  # nodes


def unroll_short_reductions(program: Program) -> Program:
    usage = Usage(program)

    def unrolled(step: Step) -> Step:
        if not isinstance(step, Compute) or isinstance(step, Tiled) or not step.inner or step.store.scatters:
            return step
        length = volume(step.inner)
        if not isinstance(length, int) or length > _LONGEST or length * len(step.nodes) > _LARGEST_UNROLLED:
            return step
        if not step.store.axes.isdisjoint(step.inner):  # a scan, or a row's own results
            return step
        if length > 1 and _returns_to_row(step, volume(step.axes) * length, usage):
            return step
        [store] = rewrite_stores([step.store], rule=_unroll)
        return replace(step, store=store, inner=())

    return replace(program, steps=tuple(map(unrolled, program.steps)))


def _returns_to_row(step: Compute, elements: Index, usage: Usage) -> bool:
    """Whether the result is broadcast back along the row, as in softmax. One kernel then does it all."""
    pending: list[Buffer] = [step.buffer]
    for buffer in itertools.islice(pending, 8):
        for reader in usage.readers[buffer]:
            if isinstance(reader, Compute) and not isinstance(reader, Tiled):
                size = volume(reader.axes + reader.inner)
                if size == elements:
                    return True
                if size == volume(step.axes):
                    pending.append(reader.buffer)
    return False


def _unroll(node: Any) -> Any:
    if not isinstance(node, Reduce):
        assert not isinstance(node, Scan)
        return node
    values = unrolled_terms(node)
    if not node.op.is_statistic:
        return folded(node.op, values, node.dtype)
    count, total = const(len(values), node.dtype), functools.partial(folded, Op.ADD, dtype=node.dtype)
    centre = total(values) / count
    distances = [value - centre for value in values]
    return statistic(node.op, centre, total(distances), total([d * d for d in distances]), count)
