"""Tries one program on the targets, and cuts a failing one down."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from .compare import OTHER_STRIDES, Reference
from .program import Program
from .tracing_once import EveryTarget


@dataclass(frozen=True)
class Failure:
    program: Program
    target: str
    message: str
    in_torch: bool
    """torch's own tracing, with no compiler behind it, also differs from eager."""
    as_traced: bool = False
    """On every target, all that differs is outputs that have the strides which torch's tracing gave them."""


def reference_for(program: Program, device: str) -> Reference | None:
    """None if eager refuses the program, as it does a gradient through a value that was overwritten."""
    try:
        return Reference(program, device)
    except (RuntimeError, IndexError, NameError):
        return None


def differences(reference: Reference, targets: Sequence[str], traced_strides=None) -> Iterator[tuple[str, str | None]]:
    if len(targets) == 1 or reference.program.trains:
        for target in targets:
            yield target, reference.difference(reference.compile("stridewise", {"target": target}), traced_strides)
        return
    backend = EveryTarget(targets)
    compiled = reference.compile(backend)
    for target in targets:
        backend.chosen = target
        message = reference.difference(compiled, traced_strides)
        yield backend.chosen, message


def first_failure(reference: Reference, targets: Sequence[str]) -> Failure | None:
    def first(traced_strides=None) -> tuple[str, str] | None:
        return next((found for found in differences(reference, targets, traced_strides) if found[1]), None)

    if not (found := first()):
        return None
    if found[1].startswith(OTHER_STRIDES):
        if not (besides := first(reference.traced_strides())):
            return Failure(reference.program, *found, in_torch=False, as_traced=True)
        found = besides
    in_torch = reference.difference(reference.compile("aot_eager")) is not None
    return Failure(reference.program, *found, in_torch)


def smaller_programs(program: Program) -> Iterator[Program]:
    lines, outputs = program.lines, program.outputs
    for end in range(1, len(lines)):
        yield replace(program, lines=lines[:end], outputs=(lines[end - 1].target,))
    for output in outputs:
        yield replace(program, outputs=tuple(name for name in outputs if name != output))
    for n in reversed(range(len(lines))):
        yield replace(program, lines=lines[:n] + lines[n + 1 :])
    if program.dynamic:
        yield replace(program, dynamic=False)


def shrink(failure: Failure, device: str) -> Failure:
    def symptom(failure: Failure) -> tuple[str, bool, bool]:
        return failure.message.partition("\n")[0], failure.in_torch, failure.as_traced

    while True:
        for program in smaller_programs(failure.program):
            reference = reference_for(program.without_unused_inputs(), device)
            smaller = reference and first_failure(reference, [failure.target])
            if smaller and symptom(smaller) == symptom(failure):
                failure = smaller
                break
        else:
            return failure
