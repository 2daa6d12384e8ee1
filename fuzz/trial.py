"""Tries one program, and cuts a failing one down."""

import random
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from .compare import Reference
from .miniatures import MINIATURES
from .program import Input, Line, Program, names_in
from .running import Mishap, Setting
from .themes import random_program

SHARES = {"numba": 8}
"""How much likelier than another a target is to be tried."""
MOST_EMULATED = 100_000
"""Beyond tensors of this size, Triton's emulation takes too long."""


@dataclass(frozen=True)
class Trial:
    program: Program
    setting: Setting

    def script(self) -> str:
        """A script that prints how this program's results differ from eager's."""
        calls = []
        for call in self.program.calls:
            arguments = "".join(f"        {x},\n" for x in call.arguments)
            calls.append(f"    Call((\n{arguments}    ){f', ignored={call.ignored}' if call.ignored else ''}),\n")
        return f"""\
import torch, torch.nn.functional as F
from fuzz.flex import flex
from fuzz.program import Call, Input
from fuzz.running import Setting, show

{self.program.source()}

calls = [
{"".join(calls)}]
show(program, calls, {self.program.dynamic}, {self.setting})
"""


@dataclass(frozen=True)
class Failure:
    trial: Trial
    mishap: Mishap
    excused: bool
    """With `backend="eager"` it goes wrong in the same way, so Dynamo is at fault."""

    @property
    def symptom(self) -> str:
        """Without the numbers, which differ among programs that fail for one reason."""
        return re.sub(r"\d+", "N", self.mishap.symptom)[:100]

    @property
    def operators(self) -> frozenset[str]:
        return frozenset(re.findall(r"\.(\w+)\(", self.trial.program.source()))


def reference_for(trial: Trial) -> Reference | None:
    """None if eager refuses the program, as it does a gradient through a value that was overwritten."""
    try:
        return Reference(trial.program, trial.setting) if trial.program.tensors and trial.program.outputs else None
    except torch.AcceleratorError:
        raise  # every later program would be refused too
    except (RuntimeError, IndexError, NameError, ValueError):
        return None


def random_reference(seed: int, device: str, targets: Sequence[str]) -> Reference:
    """A seed always gives the same program."""
    source = random.Random(seed)
    [target] = source.choices(targets, [SHARES.get(target, 1) for target in targets])
    setting = Setting(device, target, 2 + seed % 2, source.random() < 0.4, target == "triton" and seed % 3 > 0)
    setting = replace(setting, miniature=target in MINIATURES and seed % 5 < 2)
    while True:
        program = random_program(source, device)
        program = _without_gradients(program) if target == "export" else program
        varies = any(isinstance(x, float) or x.storage for specs in program.inputs.values() for x in specs)
        if reference := reference_for(Trial(program, replace(setting, restarts=setting.restarts or varies))):
            largest = max(x.numel() for seen in reference.expected for x in seen.values.values())
            if (device, target) != ("cpu", "triton") or largest <= MOST_EMULATED:
                return reference


def failure_of(reference: Reference) -> Failure | None:
    actual = reference.run("stridewise")
    if mishap := reference.difference(actual):
        return Failure(Trial(reference.program, reference.setting), mishap, reference.is_excused(actual))
    return None


def _needed_lines(lines: Sequence[Line], outputs: Sequence[str]) -> tuple[Line, ...]:
    """The writes, and the definitions that they or the outputs use."""
    needed, kept = set(outputs), []
    for line in reversed(lines):
        if line.target in needed or not line.text.startswith(f"{line.target} = "):
            needed.update(names_in(line.text))
            kept.append(line)
    return tuple(reversed(kept))


def _bypassed(program: Program, at: int) -> Program:
    """Without a line, whose readers take its first operand instead."""
    line = program.lines[at]
    old, new = line.target, [*names_in(line.text), line.target][1]
    if not line.text.startswith(f"{old} = "):
        new = old

    def renamed(text: str) -> str:
        return re.sub(rf"\b{old}\b", new, text)

    rest = [Line(renamed(x.text), renamed(x.target), x.ulps) for x in program.lines if x is not line]
    ignored = frozenset((call, renamed(name)) for call, name in program.ignored)
    return replace(program, lines=tuple(rest), outputs=tuple(map(renamed, program.outputs)), ignored=ignored)


def _smaller_programs(program: Program) -> Iterator[Program]:
    lines, outputs = program.lines, program.outputs
    if len(program.calls) > 1:
        yield replace(program, inputs={name: specs[:1] for name, specs in program.inputs.items()})
    if program.dynamic is not False:
        yield replace(program, dynamic=False)
    for end in sorted(range(1, len(lines)), key=lambda end: abs(end - len(lines) / 2)):
        defined = {line.target for line in lines[:end]}
        kept = dict.fromkeys([*(name for name in outputs if name in defined), lines[end - 1].target])
        yield replace(program, lines=lines[:end], outputs=tuple(kept))
        if end <= len(lines) // 4:
            break
    for output in outputs:
        for kept in (output,), tuple(name for name in outputs if name != output):
            yield replace(program, lines=_needed_lines(lines, kept), outputs=kept)
    for at in reversed(range(len(lines))):
        yield _bypassed(program, at)
    yield _without_gradients(program)


def _without_gradients(program: Program) -> Program:
    inputs = {
        name: tuple(replace(x, requires_grad=False) if isinstance(x, Input) else x for x in specs)
        for name, specs in program.inputs.items()
    }
    return replace(program, inputs=inputs)


def shrink(failure: Failure, seconds: float = 60) -> Failure:
    """The smallest program with the same symptom that is found in this time."""
    deadline = time.monotonic() + seconds
    tried = {failure.trial.script()}
    while True:
        program, setting = failure.trial.program, failure.trial.setting
        trials = [Trial(program, replace(setting, restarts=False))]
        for trial in trials + [Trial(x.without_unused_inputs(), setting) for x in _smaller_programs(program)]:
            if time.monotonic() > deadline:
                return failure
            if trial.script() in tried:
                continue
            tried.add(trial.script())
            reference = reference_for(trial)
            smaller = reference and failure_of(reference)
            if smaller and (smaller.symptom, smaller.excused) == (failure.symptom, failure.excused):
                failure = smaller
                break
        else:
            return failure
