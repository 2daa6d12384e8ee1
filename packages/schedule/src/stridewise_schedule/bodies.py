"""Schedules the bodies of branches, loops and functions, and hoists their work on frozen weights into their caller."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from stridewise_ir import (
    Buffer,
    Control,
    ForEach,
    Invoke,
    Launch,
    Program,
    Step,
    View,
    While,
    variables,
)

from .usage import is_barrier


class _Scheduled(NamedTuple):
    bodies: tuple[Program, ...]
    """Each takes the results of all the setups after its own inputs."""
    setups: tuple[Program, ...]


def schedule_bodies(
    program: Program, frozen: Collection[Buffer], schedule: Callable[[Program, Collection[int]], Program]
) -> Program:
    """`schedule` takes a body and the positions of its frozen inputs."""
    steps: list[Step] = []
    prepared: dict[tuple[Program, tuple[Any, ...]], list[View]] = {}
    steady = set(frozen) - program.defined

    @cache
    def scheduled(bodies: tuple[Program, ...], positions: tuple[int, ...]) -> _Scheduled:
        parts = [_with_safe_setup(body, positions, schedule).split_setup() for body in bodies]
        extra = [x for setup, _ in parts for x in setup.outputs]
        rest = [
            replace(
                main, inputs=(*main.inputs[: len(body.inputs)], *(x if x in setup.outputs else None for x in extra))
            )
            for body, (setup, main) in zip(bodies, parts)
        ]
        return _Scheduled(tuple(rest), tuple(setup for setup, _ in parts if setup.outputs))

    def prepare(setup: Program, step: Control) -> list[View]:
        weights = tuple(None if wanted is None else x for x, wanted in zip(step.operands, setup.inputs))
        if (setup, weights) not in prepared:
            results = [replace(x, name=f"{x.name}_frozen{len(steps)}") for x in setup.outputs]
            name, reason = f"{step.function}_setup", "it prepares the frozen weights of a subgraph"
            steps.append(Invoke(name, weights, results=results, bodies=(setup,), reason=reason, origins=step.origins))
            prepared[setup, weights] = [x.whole for x in results]
        return prepared[setup, weights]

    for step in program.steps:
        if is_barrier(step):
            steady = set()
        if isinstance(step, Control):
            positions = _frozen_operands(step, steady)
            bodies, setups = scheduled(step.bodies, positions)
            # A weight that only a setup reads is not passed on, so that no call touches it.
            unread = [at for at in positions if all(body.inputs[at] is None for body in bodies)]
            args: list[Any] = [*step.args[: len(step.args) - len(step.operands)]]
            args += [None if at in unread else x for at, x in enumerate(step.operands)]
            args += [x for setup in setups for x in prepare(setup, step)]
            step = replace(step, args=tuple(args), bodies=bodies)
        steps.append(step)
    return replace(program, steps=tuple(steps))


def _frozen_operands(step: Control, steady: Collection[Buffer]) -> tuple[int, ...]:
    changing = step.carried if isinstance(step, While | ForEach) else 0
    changing += step.sliced if isinstance(step, ForEach) else 0
    views = ((at, x) for at, x in enumerate(step.operands) if at >= changing and isinstance(x, View))
    return tuple(at for at, view in views if all(x in steady for x in variables(view)))


def _with_safe_setup(
    body: Program, positions: Collection[int], schedule: Callable[[Program, Collection[int]], Program]
) -> Program:
    """A setup runs even if its body never does, so it must not raise."""
    scheduled = schedule(body, positions)
    may_fault = any(isinstance(step, Launch) and step.kernel.may_fault for step in scheduled.setup)
    return schedule(body, ()) if may_fault else scheduled
