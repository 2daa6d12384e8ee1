"""Short reductions become plain expressions, which fuse like any other."""

import functools
import itertools
from dataclasses import replace
from typing import Any

from stridewise_ir import (
    Apply,
    Buffer,
    Compute,
    Expr,
    Index,
    Op,
    Program,
    Reduce,
    Scan,
    Step,
    apply,
    const,
    rewrite_stores,
    substitute,
    volume,
)

from .products import Tiled
from .statistics import squared_deviations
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


def _is_square(value: Expr) -> bool:
    return isinstance(value, Apply) and value.op is Op.MUL and value.args[0] is value.args[1]


def _unroll(node: Any) -> Any:
    if not isinstance(node, Reduce):
        assert not isinstance(node, Scan)
        return node
    points = itertools.product(*(range(axis.extent) for axis in node.over))  # type: ignore[arg-type]
    values: list[Expr] = [substitute(node.body, dict(zip(node.over, point))) for point in points]

    def fold(op: Op, values: list[Expr]) -> Expr:
        # Sums start from 0, as ATen's do: it turns -0.0 into 0.0. No square is -0.0.
        from_zero = op is Op.ADD and not any(map(_is_square, values))
        start = [const(op.identity(node.dtype), node.dtype)] if from_zero or not values else []
        return functools.reduce(functools.partial(apply, op), start + values)

    if node.op is not Op.SQUARED_DEVIATIONS:
        return fold(node.op, values)
    count = const(len(values), node.dtype)
    distances = [value - fold(Op.ADD, values) / count for value in values]
    return squared_deviations(fold(Op.ADD, distances), fold(Op.ADD, [d * d for d in distances]), count)
