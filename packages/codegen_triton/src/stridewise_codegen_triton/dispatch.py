"""The host's side of a kernel: a few lines of Python that pick a variant and size the launch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from stridewise_ir import Index, Launcher, Symbol, python_arithmetic, walk

from .nest import VECTOR_BYTES, GridNest
from .source import Source, parameter_names
from .variants import Variant

_NEVER = 2**31 - 1
"""The first program of a batch's unused runs."""


@dataclass(frozen=True)
class Choice:
    """One way to run a kernel, for the calls that meet the assumptions of its variant."""

    nest: GridNest
    variant: Variant
    source: Source
    programs: Index


def write_dispatch(choices: Sequence[Choice]) -> str:
    """Source of `launch(context, *arguments)`, which calls one of `run0`, `run1`, ... with the number of programs."""
    names = parameter_names(choices[0].nest.kernel)
    arguments = ", ".join(names.values())
    lines = [f"def launch(context, {arguments}):"]
    for number, choice in enumerate(choices):
        variant = choice.variant
        tests = [f"{_host(size, names)} <= {limit}" for size, limit in variant.limits]
        for values, unit in (variant.aligned, VECTOR_BYTES), (variant.multiples, choice.nest.vector):
            tests += [f"not ({' | '.join(names[x] for x in values)}) & {unit - 1}"] if values else []
        call = f"return run{number}(context, {_host(choice.programs, names)}, {arguments})"
        lines += [f"    if {' and '.join(tests)}:", f"        {call}"] if tests else [f"    {call}"]
    return "\n".join([*lines, ""])


def _host(size: Index, names: dict[Any, str]) -> str:
    texts: dict[Any, str] = {}

    def text(part: Index) -> str:
        return str(part) if isinstance(part, int) else texts[part]

    for node in walk([size]):
        texts[node] = names[node] if isinstance(node, Symbol) else f"({python_arithmetic(node, text)})"
    return text(size)


def launcher(dispatch: str, runs: Sequence[Callable[..., Any]]) -> Launcher:
    namespace: dict[str, Any] = {f"run{number}": run for number, run in enumerate(runs)}
    exec(compile(dispatch, "<stridewise launch>", "exec"), namespace)
    return namespace["launch"]  # type: ignore[no-any-return]


def in_turn(first: Launcher, second: Launcher) -> Launcher:
    return lambda *arguments: first(*arguments) | second(*arguments)


def batched_launcher(dispatch: str, runs: Sequence[Callable[..., int]], width: int, capacity: int) -> Launcher:
    """Runs that take the same variant share launches. Their table goes by value, so a CUDA graph keeps it."""

    def note(variant: int, groups: list[list[Any]], *entry: float) -> None:
        groups[variant].append(entry)

    sort = launcher(dispatch, [partial(note, variant) for variant in range(len(runs))])
    unused = (_NEVER,) + (0,) * width

    def launch(context: Any, *arguments: float) -> int:
        groups: list[list[Any]] = [[] for _ in runs]
        for start in range(0, len(arguments), width):
            sort(groups, *arguments[start : start + width])
        faults = 0
        for run, group in zip(runs, groups):
            for start in range(0, len(group), capacity):
                entries = group[start : start + capacity]
                table: list[float] = []
                first = 0
                for count, *row in entries:
                    table += first, *row
                    first += count
                faults |= run(context, first, *table, *unused * (capacity - len(entries)))
        return faults

    return launch
