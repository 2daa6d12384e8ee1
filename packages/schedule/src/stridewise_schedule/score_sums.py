"""What else the backward pass of attention takes from its scores: the gradients of biases and of scales."""

from dataclasses import dataclass, field

from stridewise_ir import (
    Axis,
    Buffer,
    Compute,
    Contraction,
    Expr,
    Index,
    Op,
    Reduce,
    Step,
    Store,
    Traits,
    ceil_div,
    const,
    dense_strides,
    hint,
    load,
    positions,
    rewrite_stores,
    smaller,
    substitute,
    volume,
    walk,
)

from .chains import Mismatch, frame_of, is_pointwise
from .scores import Scores

_QUERIES_AT_ONCE = 256
"""About how many make one task."""
_LONG = 1 << 10
"""What a dynamic length may well become."""


@dataclass
class SideResults:
    stores: list[Store] = field(default_factory=list)
    before: list[Step] = field(default_factory=list)
    after: list[Step] = field(default_factory=list)
    replaced: set[Step] = field(default_factory=set)


def side_results(scores: Scores, taken: set[Step], traits: Traits) -> SideResults:
    """For the readers of the chain that are not `taken`: their sums, or else the gradient that they read."""
    usage, found = scores.usage, SideResults()
    taken = {*taken, *scores.chain.links}
    for buffer in scores.chain.buffers:
        readers = [step for step in usage.readers[buffer] if step not in taken]
        sums = [_sums_after(scores, step) for step in readers]
        parts = [
            _in_parts(scores, step, traits) for steps in sums if steps for step in steps if step not in found.replaced
        ]
        if buffer in usage.returned or None in sums or None in parts:
            element = scores.elements[buffer]
            if _dot_count(value := scores.value(element)) != 2:
                raise Mismatch
            parts = [SideResults([Store(element.source, element.indices, value)], replaced={*usage.writers[buffer]})]
        for part in filter(None, parts):
            if found.replaced.isdisjoint(part.replaced):
                found.stores += part.stores
                found.before += part.before
                found.after += part.after
                found.replaced |= part.replaced
    return found


def _dot_count(value: Expr) -> int:
    return sum(isinstance(node, Contraction) for node in walk([value]))


def _sums_after(scores: Scores, step: Step) -> list[Compute] | None:
    """The sums in which pointwise work ends, if it ends in nothing else."""
    usage = scores.usage
    if not isinstance(step, Compute) or usage.definition(step.buffer) is not step:
        return None
    if frame_of(step, scores.elements) is None:
        return None
    if step.inner:
        folds = [node for node in step.nodes if isinstance(node, Reduce)]
        return [step] if len(folds) == 1 and folds[0].op is Op.ADD else None
    if not is_pointwise(step, volume(scores.axes), usage) or not usage.is_private(step.buffer):
        return None
    scores.follow(step)
    sums = [_sums_after(scores, reader) for reader in usage.readers[step.buffer]]
    return None if None in sums else [x for steps in sums for x in steps or ()]


def _in_parts(scores: Scores, step: Compute, traits: Traits) -> SideResults | None:
    """Partial sums that no two tasks share, and a step that adds them up. None if the terms take less room."""
    frame = scores.frame(step)
    [fold] = (node for node in step.nodes if isinstance(node, Reduce))
    term = scores.value(substitute(fold.body, frame))
    batch, group, _, query, key = scores.axes
    address = substitute(step.store.address, frame)
    kept = tuple(axis for axis in scores.axes if not isinstance(address, int) and axis in address.axes)
    if _dot_count(term) > 2 or volume(kept) != volume(step.axes) or fold.dtype is not scores.dot.dtype.computed_as:
        return None
    sides = [axis for axis in (query, key) if axis in kept] or [query]
    parts: Index = batch.extent
    if len(sides) == 2:
        length = query.extent if isinstance(query.extent, int) else max(hint(query.extent), _LONG)
        tasks = hint(group.extent * ceil_div(length, _QUERIES_AT_ONCE))
        parts = -(-traits.rows_to_fill // max(tasks, 1))
        stored = scores.chain.first.result.dtype.itemsize
        if batch in kept or (isinstance(batch.extent, int) and batch.extent * stored <= parts * fold.dtype.itemsize):
            return None
    part = batch if parts == batch.extent else Axis(batch.number, smaller(parts, batch.extent))
    axes = part, group, *sides
    shape = tuple(axis.extent for axis in axes)
    sums = Buffer(f"{step.buffer.name}_parts", fold.dtype, shape, dense_strides(shape), step.buffer.device).whole
    inner = tuple(axis for axis in axes if axis not in kept and axis.extent != 1)
    total = load(sums, positions(axes))
    [store] = rewrite_stores([step.store], {**frame, fold: Reduce(Op.ADD, inner, total) if inner else total})
    at = positions([batch])[0] % parts, *positions(axes[1:])
    return SideResults(
        [Store(sums, at, term, combine=Op.ADD)],
        [Compute(axes, Store(sums, positions(axes), const(0, fold.dtype)), origins=step.origins)],
        [Compute(kept, store, inner, origins=step.origins)],
        {step},
    )
