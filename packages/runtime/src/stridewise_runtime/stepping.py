"""Runs a scheduled program one step at a time, for tools that look at each."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from stridewise_ir import Program, Step, Target, Variable

from .artefact import Artefact
from .host import LOCALS, FunctionWriter
from .kernels import KernelCache
from .loading import define
from .spelling import Names
from .support import SUPPORT


class Stepper:
    """The same kernels and calls as `build` gives, with no arena and no chain: every buffer is a tensor."""

    def __init__(self, program: Program, targets: Mapping[str, Target], cache: KernelCache | None = None) -> None:
        cache = cache or KernelCache()
        program = replace(program, steps=program.setup + program.steps, setup=(), arenas={})
        names = Names([*SUPPORT, *LOCALS])
        names.bound.update({names.of(variable): value for variable, value in program.constants.items()})
        writer = FunctionWriter(program, names, cache.compile(program, targets), gpu=None)
        body = writer.write([[step] for step in program.steps], pause=True)
        source = "\n    ".join(["def run(args):", *body, "yield"]) + "\n"
        self._run = define(Artefact(source, names.bound, None, (), None), targets, cache)["run"]
        self._program = program
        known = [*(x for x in program.inputs if x is not None), *(x for s in program.steps for x in s.defines)]
        self._variables = {names.of(variable): variable for variable in known}

    def __call__(self, inputs: Sequence[Any]) -> Iterator[tuple[Step, dict[Variable, Any]]]:
        """After each step, yield it and the value of each variable that is then alive. Gradients must be off."""
        for step, values in zip(self._program.steps, self._run(list(inputs))):
            alive = {self._variables[name]: value for name, value in values.items() if name in self._variables}
            yield step, {**self._program.constants, **alive}
