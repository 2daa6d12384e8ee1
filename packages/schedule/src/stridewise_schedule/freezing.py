"""Finds the steps that give the same result on every call."""

from collections.abc import Collection
from itertools import takewhile

from stridewise_ir import Buffer, Compute, Invoke, Program, Step, Variable, hint, product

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
