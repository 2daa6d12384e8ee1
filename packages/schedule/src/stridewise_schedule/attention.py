"""Makes attention one step where it is written out as matmuls and pointwise work."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from stridewise_ir import (
    Apply,
    Assert,
    Attend,
    Attending,
    Axis,
    Call,
    Const,
    Contraction,
    DType,
    Expr,
    FloorDiv,
    Index,
    Load,
    Op,
    Product,
    Program,
    Reduce,
    Step,
    Store,
    Target,
    View,
    Weight,
    apply,
    attention_problems,
    blaming,
    const,
    exact_quotient,
    has_dot,
    hint,
    product,
    rewrite,
    rewrite_stores,
    substitute,
    walk,
    where,
)

from .chains import Chain, Mismatch, is_matmul, loads_of
from .nests import buffer_of
from .score_sums import SideResults, side_results
from .scores import Scores, is_worth_fusing
from .usage import Usage, prune, storages

SOFTMAXES = "aten._softmax.default", "aten._safe_softmax.default"
_LARGEST_SCORE = 600  # nodes


def fuse_attention(program: Program, targets: Mapping[str, Target]) -> Program:
    usage = Usage(program)
    for first in [step for step in program.steps if isinstance(step, Product) and is_matmul(step)]:
        target = targets.get(first.result.buffer.device_type)
        if first not in usage.position or not isinstance(target, Attending) or not is_worth_fusing(first):
            continue
        if is_wanted(first, target):
            with blaming("fusion", first.origins):
                fused = (chain := Chain.after(first, usage)) and _fused(program, chain, usage, target)
            if fused:
                program, usage = fused, Usage(fused)
    return program


def is_wanted(first: Product, target: Attending, trains: bool = False) -> bool:
    """Whether the target would keep the result of this matmul out of memory."""
    count, head = hint(product(first.result.shape)), hint(first.operands[0].shape[2])
    return target.fuses_scores(first.result.dtype, count, head, trains)


def _fused(program: Program, chain: Chain, usage: Usage, target: Attending) -> Program | None:
    """The program without the chain's buffers, if there is a way."""
    heads = _heads(chain)
    for transposed, grouped in (False, True), (False, False), (True, True), (True, False):
        with suppress(Mismatch):
            scores = Scores(chain, usage, transposed, heads, 1)
            if grouped:
                scores = Scores(chain, usage, transposed, heads, _members(scores))
            steps, replaced = _steps(scores, target)
            fused = prune(replace(program, steps=_in_order(program.steps, steps, replaced, usage)))
            gone = {step for step in scores.absorbed if isinstance(step, Product) or step in chain.links}
            if gone.isdisjoint(fused.steps):
                return fused
    return None


def _in_order(steps: Sequence[Step], new: Sequence[Step], replaced: set[Step], usage: Usage) -> tuple[Step, ...]:
    """The new steps wait for their operands, and what reads their results waits for them."""
    read = {storage for step in new for variable in step.uses for storage in storages(variable)}
    is_changed = any(isinstance(x, Call) and storage in x.writes for storage in read for x in usage.writers[storage])
    if is_changed or len({usage.section[step] for step in replaced}) > 1:
        raise Mismatch
    first = min(map(usage.position.__getitem__, replaced))
    line, waiting = list(steps[:first]), list(new)
    later = [step for step in steps[first:] if step not in replaced]
    unwritten = Counter(x for step in (*later, *new) for x in step.defines if x not in usage.given)

    def release() -> None:
        while ready := next((x for x in waiting if all(unwritten[v] <= 0 for v in x.uses)), None):
            waiting.remove(ready)
            line.append(ready)
            unwritten.subtract(ready.defines)

    release()
    for step in later:
        if any(not {*step.uses, *step.defines}.isdisjoint(other.defines) for other in waiting):
            if isinstance(step, Call | Assert) or any(
                len(usage.writers[x]) > 1 or x in usage.given for x in step.defines
            ):
                raise Mismatch
            waiting.append(step)
        else:
            line.append(step)
            unwritten.subtract(step.defines)
            release()
    if waiting:
        raise Mismatch
    return tuple(line)


def _heads(chain: Chain) -> Index:
    """The last of the dimensions that the matmul's batch stands for, as the first link sees them."""
    batches, rows, columns = chain.first.result.shape
    for access in loads_of(chain.links[0], chain.first.result.buffer):
        assert isinstance(access.source, View)
        for size, stride in zip(access.source.shape, access.source.steps):
            if size != 1 and stride == rows * columns and exact_quotient(batches, size) is not None:
                return size
    return batches


def _members(scores: Scores) -> int:
    """How many heads share their keys, which the program has repeated for each."""
    [dot], group = [node for node in walk([scores.dot]) if isinstance(node, Contraction)], scores.axes[1]
    for node in walk([scores.copied_from(dot.right)]):
        is_repeat = isinstance(node, FloorDiv) and node.left is group
        if isinstance(node, FloorDiv) and is_repeat and isinstance(node.right, int) and group.extent % node.right == 0:
            return node.right
    raise Mismatch


def _steps(scores: Scores, target: Attending) -> tuple[list[Step], set[Step]]:
    """The new steps, and those whose results they write."""
    forward: list[list[Store]] = []
    backward: list[Store] = []
    replaced: set[Step] = set(scores.chain.products)
    for matmul in scores.chain.products:
        stores = _forward(scores, matmul, replaced)
        if stores:
            forward.append(stores)
        else:
            backward.append(_mix(scores, matmul, reduces=False))
    sides = SideResults()
    if backward:
        if not is_wanted(scores.chain.first, target, trains=True):
            raise Mismatch
        attention = scores.attention(backward)
        found = attention.exponential(attention.terms)
        # Only a softmax's shift is known to be the largest score.
        operators = {origin.operator for step in scores.chain.links for origin in step.origins}
        if found is None or operators.isdisjoint(SOFTMAXES) or not set(walk([scores.dot])) <= set(walk([found[1]])):
            raise Mismatch
        sides = side_results(scores, replaced, target.traits)
        backward += sides.stores
        replaced |= sides.replaced
    covered = sorted({*scores.absorbed, *replaced}, key=scores.usage.position.__getitem__)
    origins = tuple(dict.fromkeys(origin for step in covered for origin in step.origins))
    attends = [Attend(scores.attention(stores), origins=origins) for stores in (*forward, backward) if stores]
    for step in attends:
        is_large = len(step.attention.nodes) > _LARGEST_SCORE
        if is_large or any(attention_problems(step.attention)) or not target.attends(step):
            raise Mismatch
    return [*sides.before, *attends, *sides.after], replaced


def _mix(scores: Scores, matmul: Product, reduces: bool) -> Store:
    """The matmul's store, at a query or at a key."""
    step = matmul.as_contraction()
    frame = scores.frame(step)
    [contraction] = [node for node in step.nodes if isinstance(node, Contraction)]
    free = [axis for axis in step.axes if axis not in frame]
    if len(free) != 1 or free[0] is step.axes[0] or frame.get(step.inner[0]) not in (scores.query, scores.key):
        raise Mismatch
    column = frame[free[0]] = scores.new_axis(free[0].extent, scores.columns)
    term, operand = rewrite([contraction.left, contraction.right][:: 1 if free[0] is step.axes[2] else -1], frame)
    over = (scores.key,) if frame[step.inner[0]] is scores.key else scores.axes[2:4]
    if len(over) > 1 and scores.axes[2].extent != 1:
        raise Mismatch
    mix = Contraction(over, scores.value(term, reduces), scores.operand(operand, column), contraction.dtype)
    return rewrite_stores([step.store], {**frame, contraction: mix})[0]


def _forward(scores: Scores, matmul: Product, replaced: set[Step]) -> list[Store]:
    """If the matmul mixes by a softmax over the keys: its store, and those of the rows that were reduced."""
    scores.statistics.clear()
    try:
        store = _mix(scores, matmul, reduces=True)
    except Mismatch:
        return []
    rows = {
        scores.usage.writers[buffer_of(x)][0]: Store(x.source, x.indices, value)
        for x, value in scores.statistics.items()
    }
    stores = [store, *(row for step, row in rows.items() if step not in replaced)]
    attention = scores.attention(rewrite_stores(stores, rule=_as_weight))
    [mix, *others] = attention.mixes
    if others or mix.over != (scores.key,) or len(attention.dots) != 1 or attention.weight is None:
        return []
    if (parts := _linear_in(attention.weight, mix.left, scores.key)) is None:
        return []
    term, finish = parts
    value = finish(Contraction(mix.over, term, mix.right, mix.dtype))
    replaced.update(rows)
    return list(rewrite_stores(attention.stores, {mix: value}))


def _as_weight(node: Any) -> Any:
    match node:
        case Apply(Op.EXP, (Apply(Op.SUB, (score, Reduce(op=Op.MAXIMUM) as top)),)) if top.body is score:
            return Weight(Op.MAXIMUM, top.over, score)
    return node


def _linear_in(weight: Expr, term: Expr, key: Axis) -> tuple[Expr, Callable[[Expr], Expr]] | None:
    """`term` as a multiple of the weight, and what is the same for all keys and so can wait until they are summed."""
    if term is weight:
        return weight, lambda total: total
    if not isinstance(term, Apply) or not term.dtype.is_float or term.dtype.is_float8:
        return None
    moving = [at for at, x in enumerate(term.args) if key in x.axes and has_dot(x)]
    if len(moving) != 1 or (inner := _linear_in(weight, term.args[moving[0]], key)) is None:
        return None
    [at], (part, finish) = moving, inner
    if term.op is Op.CAST:
        return inner
    others = [x for n, x in enumerate(term.args) if n != at]
    is_zeroing = term.op is Op.WHERE and at > 0 and isinstance(others[1], Const) and others[1].value == 0
    if not (is_zeroing or term.op is Op.MUL or (term.op is Op.DIV and at == 0)):
        return None

    def applied(value: Expr) -> Expr:
        args = [x.to(value.dtype) if x.dtype.is_float else x for x in term.args]
        return apply(term.op, *args[:at], value, *args[at + 1 :])

    if not any(key in x.axes for x in others):
        return part, lambda total: applied(finish(total))
    if any(map(has_dot, others)):
        return None
    if not is_zeroing:
        return applied(part), finish
    # Zeros replace even the NaN of a row that is hidden whole. So such a row must have all of them, or none.
    kept, zeroed = (substitute(weight, {others[0]: const(at == n, DType.BOOL)}) for n in (1, 2))
    if not _may_hide(kept):
        return applied(part), lambda total: where(total.eq(0), 0, finish(total))
    return None if _may_hide(zeroed) or has_dot(zeroed) else (applied(part), finish)


def _may_hide(score: Expr) -> bool:
    """Whether anything but its dot can make it minus infinity."""
    nodes = set(walk([score]))
    nodes -= set(walk([node for node in nodes if isinstance(node, Contraction)]))
    return any(
        x.value == -math.inf if isinstance(x, Const) else isinstance(x, Load) and x.dtype.is_float for x in nodes
    )
