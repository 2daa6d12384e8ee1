"""Who writes and who reads each buffer, and which steps nobody needs."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate

from stridewise_ir import (
    Assert,
    Attend,
    Buffer,
    Call,
    Compute,
    Handle,
    Program,
    Step,
    Variable,
    is_dense,
    positions,
    variables,
)


class Usage:
    """An index of a program's steps by variable."""

    def __init__(self, program: Program) -> None:
        self.writers: defaultdict[Variable, list[Step]] = defaultdict(list)
        self.readers: defaultdict[Variable, list[Step]] = defaultdict(list)
        self.position = {step: n for n, step in enumerate(program.steps)}
        self.section = dict(zip(program.steps, accumulate(map(int, map(is_barrier, program.steps)))))
        """For each step, the number of barriers up to it."""
        self.given = {*program.inputs, *program.constants}
        self.returned = set(variables(program.outputs))
        self.aliased: set[Variable] = set()
        self.shared: set[Variable] = set()
        """Variables whose memory something else may hold: another variable, or a call that has retained it."""
        for step in program.steps:
            for variable in step.uses:
                self.readers[variable].append(step)
            for variable in step.defines:
                self.writers[variable].append(step)
                if isinstance(variable, Buffer | Handle) and variable.aliases:
                    self.aliased.update((variable, *variable.aliases))
            if isinstance(step, Call) and step.retains:
                self.shared.update(step.uses)
        self.shared |= self.aliased

    def is_private(self, buffer: Buffer) -> bool:
        return buffer not in self.given and buffer not in self.returned and buffer not in self.shared

    def definition(self, buffer: Buffer) -> Compute | None:
        """The step that says what every element is, if one step does."""
        writers = self.writers[buffer]
        if len(writers) == 1 and buffer not in self.given and covers(writers[0]):
            return writers[0]  # type: ignore[return-value]
        return None


def is_barrier(step: Step) -> bool:
    return isinstance(step, Call) and step.barrier


def covers(step: Step) -> bool:
    """Whether the step plainly writes each element of a dense buffer."""
    if not isinstance(step, Compute):
        return False
    store, whole = step.store, step.buffer.whole
    plain = store.mask is None and store.combine is None and not store.scatters and store.target is whole
    axes = axes_of_result(step)
    return plain and axes is not None and is_dense(whole)


def axes_of_result(step: Compute) -> dict[object, int] | None:
    """The dimension of the buffer that each axis runs along, if the step's axes span the buffer."""
    found: dict[object, int] = {}
    own = step.axes + step.inner
    for dimension, (index, size) in enumerate(zip(step.store.indices, step.buffer.shape)):
        if index in own and index not in found and index.extent == size:
            found[index] = dimension
        elif size != 1:
            return None
    return found if all(axis in found or axis == 0 for axis in positions(step.axes)) else None


def storages(variable: Variable) -> Iterable[Variable]:
    """The variable, and all whose memory it may be a view of."""
    found = {variable: None}
    pending = [variable]
    while pending:
        for alias in getattr(pending.pop(), "aliases", ()):
            if alias not in found:
                found[alias] = None
                pending.append(alias)
    return list(found)


def prune(program: Program) -> Program:
    """Drop the steps that have no effect and whose results nothing needs."""
    inputs = set(program.inputs)
    needed = set(variables(program.outputs))
    kept = []
    for step in reversed(program.steps):
        if isinstance(step, Attend):
            attention = step.attention.keeping(
                lambda store: store.target.buffer in needed or store.target.buffer in inputs
            )
            step = step if attention is step.attention else replace(step, attention=attention)
        written = step.writes if isinstance(step, Call) else step.defines
        visible = any(s in inputs or s in needed for variable in written for s in storages(variable))
        effect = isinstance(step, Assert) or (isinstance(step, Call) and step.effect)
        if effect or visible or not needed.isdisjoint(step.defines):
            kept.append(step)
            needed.update(step.uses)
    return replace(program, steps=tuple(reversed(kept)))
