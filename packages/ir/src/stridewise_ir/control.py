"""Branches, loops and calls of functions: steps that run other programs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from .memory import Buffer
from .program import Call, Program, Variable, variables


@dataclass(frozen=True, eq=False, kw_only=True)
class Control(Call):
    """To the steps around it, this is a call. Its `function` only says where it came from.

    Each body takes one input for each of the `operands`, and sees nothing else of its caller. It writes none of them,
    and has no setup. A tensor that comes with other strides than the body declares is copied, as a call's result is.
    `results` mirrors the list that the step gives. One body may serve many steps.
    """

    bodies: tuple[Program, ...]
    roles: ClassVar[tuple[str, ...]]
    """A name for each body."""

    @property
    def operands(self) -> tuple[Any, ...]:
        return self.args


@dataclass(frozen=True, eq=False, kw_only=True)
class Invoke(Control):
    """Gives the outputs of its body."""

    roles = ("function",)


@dataclass(frozen=True, eq=False, kw_only=True)
class Branch(Control):
    """Gives the outputs of its first body if the number `args[0]` is true, and else those of its second."""

    roles = "if_true", "if_false"

    @property
    def operands(self) -> tuple[Any, ...]:
        return self.args[1:]


@dataclass(frozen=True, eq=False, kw_only=True)
class While(Control):
    """While its first body gives a number that is true, the outputs of its second replace the `carried` first operands.

    It gives their last values, which are copies if it took no turn.
    """

    roles = "loop_test", "loop_body"
    carried: int
    stacks: bool = False
    """Give their values after every turn instead, stacked. With no turn, that is a stack of their first values."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ForEach(Control):
    """Runs its body on each row of the `sliced` operands that follow the `carried` ones.

    The body's first outputs replace the carried operands, and the step gives their last values. Each further output
    is that row of a further result: a buffer that the step allocates, or None to drop it.
    """

    roles = ("loop_body",)
    carried: int
    sliced: int

    @cached_property
    def uses(self) -> tuple[Variable, ...]:
        stacks = [x for x in self.results[self.carried :] if isinstance(x, Buffer)]
        return variables([self.args, [(x.shape, x.strides) for x in stacks]])


def bodies_in(program: Program) -> dict[Program, str]:
    """Every program that this one may run, with its role. Each comes before those that run it."""
    found: dict[Program, str] = {}
    for step in program.setup + program.steps:
        for body, role in zip(step.bodies, step.roles) if isinstance(step, Control) else ():
            if body not in found:
                found |= {**bodies_in(body), body: role}
    return found
