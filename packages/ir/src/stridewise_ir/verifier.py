"""Checks the rules that passes and targets rely on."""

from collections.abc import Iterator, Sequence

from .attention import Attention, has_dot
from .control import Branch, Control, ForEach, While, bodies_in
from .dtypes import DType
from .expr import AnchorValue, Contraction, Load, Reduce, Scalar, Scan, Weight
from .index import Axis, Symbol
from .kernel import Kernel, Store, roots_of
from .memory import Buffer
from .node import walk
from .ops import Op
from .program import Attend, Compute, Free, Launch, Program, Step, variables

_COMBINERS = {Op.ADD, Op.MUL, Op.MINIMUM, Op.MAXIMUM}


def verify(subject: Program | Kernel) -> None:
    """Raise ValueError, naming the first rule that is broken."""
    if isinstance(subject, Kernel):
        problems = _kernel_problems(subject)
    else:
        problems = (x for program in (subject, *bodies_in(subject)) for x in _program_problems(program))
    for problem in problems:
        raise ValueError(problem)


def _program_problems(program: Program) -> Iterator[str]:
    known = {*program.inputs, *program.constants}
    sized = [x for x in program.inputs if isinstance(x, Buffer)]
    checked: set[Kernel] = set()
    for step in program.setup + program.steps:
        problems = [f"{x} is used before it is defined" for x in step.uses if x not in known]
        if isinstance(step, Compute):
            problems += _store_problems([step.store], step.axes, step.inner, None)
        elif isinstance(step, Attend):
            problems += attention_problems(step.attention)
        elif isinstance(step, Control):
            problems += _control_problems(step)
        elif isinstance(step, Launch):
            if any(len(row) != len(step.kernel.parameter_types) for row in step.rows):
                problems.append("a launch has the wrong number of arguments")
            if step.kernel not in checked:
                checked.add(step.kernel)
                problems += _kernel_problems(step.kernel)
        yield from (f"{problem}{_place(step)}" for problem in problems)
        known.update(step.defines)
        if isinstance(step, Free):
            known.difference_update(step.values)
    yield from (f"the output {x} is not defined" for x in variables(program.outputs) if x not in known)
    yield from (f"{x} has {len(x.strides)} strides" for x in sized if len(x.shape) != len(x.strides))


def _control_problems(step: Control) -> Iterator[str]:
    if len(step.bodies) != len(step.roles):
        yield f"{step.function} has {len(step.bodies)} bodies"
        return
    for body, role in zip(step.bodies, step.roles):
        if len(body.inputs) != len(step.operands):
            yield f"{role} takes {len(body.inputs)} inputs, but is given {len(step.operands)}"
        if body.setup or body.written_inputs:
            yield f"{role} has a setup, or writes to an input"
        for declared, given in zip(body.inputs, step.operands):
            if isinstance(declared, Buffer) and getattr(given, "dtype", declared.dtype) is not declared.dtype:
                yield f"{role} takes {declared} as {declared.dtype}, but is given {given.dtype}"
    counts = [len(body.outputs) for body in step.bodies]
    if isinstance(step, While) and counts != [1, step.carried]:
        yield "a loop needs one output from its test, and one from its body for each carried value"
    if isinstance(step, Branch) and counts[0] != counts[1]:
        yield "the sides of a branch differ in their numbers of outputs"
    if isinstance(step.results, list | tuple) and len(step.results) != counts[-1]:
        yield f"{step.function} gives {counts[-1]} results, not {len(step.results)}"
    if isinstance(step, ForEach) and not all(isinstance(x, Buffer | None) for x in step.results[step.carried :]):
        yield "a stacked result is not a buffer"


def _place(step: Step) -> str:
    return f", in {', '.join(dict.fromkeys(o.operator for o in step.origins))}" if step.origins else ""


def _kernel_problems(kernel: Kernel) -> Iterator[str]:
    if kernel.attends:
        yield from attention_problems(Attention(kernel.outer, kernel.inner, kernel.stores))
    else:
        yield from _store_problems(kernel.stores, kernel.outer, kernel.inner, kernel.serial)
    yield from (f"{p} is parameter {at}" for at, p in enumerate(kernel.pointers) if p.number != at)
    written = {store.target: store.address for store in kernel.stores}
    yield from (f"{p} is written but is not a parameter" for p in written if p not in kernel.pointers)
    for node in walk([*roots_of(kernel.stores), kernel.limit, *(a.extent for a in kernel.outer + kernel.inner)]):
        if isinstance(node, Load) and node.source not in kernel.pointers:
            yield f"{node.source} is read but is not a parameter"
        elif isinstance(node, Load) and written.get(node.source, node.address) != node.address:
            yield f"{node.source} is read at another address than it is written"
        elif isinstance(node, Symbol | Scalar) and node not in kernel.numbers:
            yield f"{node} is not a parameter"
        elif isinstance(node, Reduce) and node.op.is_statistic:
            yield f"the statistic {node.op.label} is left in a kernel"
        elif isinstance(node, AnchorValue) and (kernel.head is None or node.at != kernel.outer):
            yield "an anchor's value does not match the kernel"
        elif isinstance(node, Contraction) and not kernel.attends:
            yield from _matmul_problems(kernel, node)


def _matmul_problems(kernel: Kernel, node: Contraction) -> Iterator[str]:
    if (len(kernel.outer), len(kernel.inner)) != (3, 1):
        yield "a kernel with a contraction needs a batch, a row, a column and a depth"
    elif kernel.outer[2] in node.left.axes or kernel.outer[1] in node.right.axes:
        yield "a contraction's left operand uses the column, or its right one the row"
    if any(isinstance(other, Reduce | Scan) for other in kernel.nodes):
        yield "a kernel holds both a contraction and a reduction"


def attention_problems(attention: Attention) -> Iterator[str]:
    yield from _value_problems(attention.stores, {*attention.outer, *attention.inner})
    _, _, member, query, key = attention.axes
    at_query, at_key = [], []
    for dot in attention.dots:
        at_query.append((dot.left, dot.over[0]))
        at_key.append((dot.right, dot.over[0]))
    for mix in attention.mixes:
        if mix.over not in ((key,), (member, query)) or len(attention.columns[mix]) != 1:
            yield f"a mix is over {mix.over}, or has no column of its own"
            return
        (at_key if mix.over == (key,) else at_query).append((mix.right, attention.column(mix)))
    for operands, absent in (at_query, {key}), (at_key, {member, query}):
        if not all(attention.strides(x, axis) and absent.isdisjoint(x.axes) for x, axis in operands):
            yield "an operand of attention is not an affine load on its own side"
    over_keys = sum(mix.over == (key,) for mix in attention.mixes)
    counts = len(attention.dots), over_keys, len(attention.mixes) - over_keys
    most = (1, 1, 0) if attention.is_forward else (2, 1, 2)
    if not attention.mixes_dots or any(count > limit for count, limit in zip(counts, most)):
        yield f"attention cannot have these numbers of dots and mixes: {counts}"
    allowed = (attention.weight, attention.top, attention.total) if attention.is_forward else ()
    if any(isinstance(node, Reduce | Scan | Weight) and node not in allowed for node in attention.nodes):
        yield "attention holds a reduction that is not of its softmax"
    if not attention.is_forward and not all(has_dot(store.value) for store in attention.other_stores):
        yield "a store beside the gradients of attention does not depend on the scores"


def _value_problems(stores: Sequence[Store], axes: set[Axis | None]) -> Iterator[str]:
    for store in stores:
        if store.value.dtype is not store.target.dtype:
            yield f"a {store.value.dtype} is stored to {store.target}, which holds {store.target.dtype}"
        if store.mask is not None and store.mask.dtype is not DType.BOOL:
            yield f"the mask of the store to {store.target} is not a bool"
        if store.combine and (store.combine not in _COMBINERS or store.value.dtype not in store.combine.dtypes):
            yield f"a store cannot {store.combine.label} values of {store.value.dtype}"
        yield from (f"axis {axis} is not bound" for axis in store.axes - axes)


def _store_problems(
    stores: Sequence[Store], outer: tuple[Axis, ...], inner: tuple[Axis, ...], serial: Axis | None
) -> Iterator[str]:
    yield from _value_problems(stores, {*outer, *inner, serial})
    for node in walk(roots_of(stores)):
        if isinstance(node, Reduce | Scan):
            is_special = node.op is Op.LOGADDEXP if isinstance(node, Scan) else node.op.is_statistic
            if node.over not in (inner, (serial,)) or (isinstance(node, Scan) and len(node.over) != 1):
                yield f"a {type(node).__name__.lower()} is over {node.over}, but the inner axes are {inner}"
            if not (is_special or node.op in _COMBINERS) or node.dtype not in node.op.dtypes:
                yield f"values of {node.dtype} cannot be combined by {node.op.label}"
        elif isinstance(node, Contraction):
            if node.over != inner:
                yield f"a contraction is over {node.over}, but the inner axes are {inner}"
            if not all(_accumulates(node.dtype, x.dtype) for x in (node.left, node.right)):
                yield f"products of {node.left.dtype} and {node.right.dtype} cannot be summed as {node.dtype}"


def _accumulates(accumulator: DType, operand: DType) -> bool:
    is_wide_enough = accumulator.is_float == operand.is_float and accumulator.bits >= operand.bits
    return is_wide_enough and accumulator in (DType.FLOAT32, DType.FLOAT64, DType.INT32)
