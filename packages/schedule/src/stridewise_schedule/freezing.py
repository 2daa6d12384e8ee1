"""Finds the steps that give the same result on every call, and stores their results together."""

from collections.abc import Collection
from dataclasses import replace
from itertools import takewhile

from stridewise_ir import (
    Buffer,
    Compute,
    DType,
    Invoke,
    Launch,
    Program,
    Step,
    Variable,
    View,
    hint,
    product,
    variables,
)

from .lifetimes import ALIGNMENT
from .products import Tiled
from .usage import Usage, is_barrier


def frozen_steps(program: Program, inputs: Collection[Buffer]) -> tuple[set[Step], set[Variable]]:
    """The steps that depend on the frozen `inputs` alone, and the buffers that are then frozen too."""
    if not inputs:
        return set(), set()
    usage = Usage(program)
    frozen: set[Variable] = {buffer for buffer in inputs if not usage.writers[buffer]}
    steps: set[Step] = set()
    for step in takewhile(lambda step: not is_barrier(step), program.steps):
        is_pure = isinstance(step, Invoke) and not step.effect and usage.returned.isdisjoint(step.defines)
        if is_pure and frozen.issuperset(step.uses):  # a body's setup
            steps.add(step)
            frozen.update(step.defines)
        if not isinstance(step, Compute) or isinstance(step, Tiled) or usage.definition(step.buffer) is not step:
            continue
        known = all(variable in frozen or variable in program.constants for variable in step.uses)
        if known and usage.is_private(step.buffer) and _is_worth_keeping(step):
            steps.add(step)
            frozen.add(step.buffer)
    return steps, frozen


def _is_worth_keeping(step: Compute) -> bool:
    """A broadcast of a weight is cheaper to repeat than to read. Padding may still grow a weight."""
    read = sum(hint(product(buffer.shape)) for buffer in step.uses if isinstance(buffer, Buffer))
    return hint(product(step.buffer.shape)) <= 64 * read


def join_frozen(program: Program) -> Program:
    """Put the results of the setup that only CPU kernels read into one buffer, in the order of their use.

    A call then fetches one address in place of hundreds, and small weights get huge pages too.
    """
    steps = program.setup + program.steps
    apart = {*variables(program.outputs), *(x for step in steps if not isinstance(step, Launch) for x in step.uses)}
    made = {x for step in program.setup if isinstance(step, Launch) and step.device == "cpu" for x in step.writes}
    offsets: dict[Buffer, int] = {}
    end = 0
    for buffer in (x for step in program.steps if isinstance(step, Launch) for x in step.reads):
        if buffer in made and buffer not in apart and buffer not in offsets and isinstance(buffer.nbytes, int):
            offsets[buffer] = end
            end += buffer.nbytes + -buffer.nbytes % ALIGNMENT
    if len(offsets) < 2:
        return program
    joined = Buffer(f"{next(iter(offsets)).name}_and_others", DType.UINT8, (end,), (1,))

    def argument(x: object) -> object:
        if isinstance(x, View) and x.buffer in offsets:
            return View(joined, x.shape, x.strides, x.offset + offsets[x.buffer] // x.dtype.itemsize, x.dtype)
        return x

    def buffers(given: tuple[Buffer, ...]) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(joined if x in offsets else x for x in given))

    def moved(step: Step) -> Step:
        if not isinstance(step, Launch):
            return step
        rows = tuple(tuple(map(argument, row)) for row in step.rows)
        return replace(step, rows=rows, reads=buffers(step.reads), writes=buffers(step.writes))

    return replace(program, setup=tuple(map(moved, program.setup)), steps=tuple(map(moved, program.steps)))
