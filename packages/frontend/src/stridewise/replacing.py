"""Runs stridewise wherever a program asks for Inductor, if the user asks for that."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import NoReturn, Self

import torch

from ._torch import inductors_place

_in_force: set["Replacement"] = set()
_undoing = ExitStack()


class Replacement:
    """Inductor is back once every replacement has been undone, in whatever order."""

    def undo(self) -> None:
        _in_force.discard(self)
        if not _in_force:
            _undoing.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def replace_inductor() -> Replacement:
    """From now on, `torch.compile` takes stridewise where it is given "inductor" or no backend.

    Call the result's `undo`, or use it in a `with` statement. Whatever `torch.compile` has returned keeps its backend.
    """
    if not _in_force:
        torch.compiler.list_backends()  # which registers torch's own
        _undoing.callback(inductors_place.take_in_compile())
        _undoing.callback(inductors_place.take_in_registry())
    _in_force.add(replacement := Replacement())
    return replacement


def run_program(arguments: Sequence[str]) -> NoReturn:
    """Become `python ARGUMENTS`, with Inductor replaced there and in each Python process that it starts."""
    command = [sys.executable, *chain(*_python_options(sys.orig_argv[1:])), *arguments]
    if {("-E",), ("-I",), ("-S",)}.intersection(_python_options(command[1:])):
        raise ValueError("`run` cannot work under Python's -E, -I or -S. Call stridewise.replace_inductor() instead.")
    folders = str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
    if os.name == "nt":  # where `exec` would tell our parent that the program has ended
        sys.exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)


def _python_options(arguments: Sequence[str]) -> Iterator[tuple[str, ...]]:
    """Those that `python ARGUMENTS` takes for itself, one by one: `-OWerror` gives `-O`, and `-W` with `error`."""
    rest = iter(arguments)
    for argument in rest:
        if argument == "--check-hash-based-pycs":
            yield argument, next(rest, "")
            continue
        if not (match := re.match(r"-(?=\w)([^cmWX]*)(.?)(.*)", argument)):
            return
        flags, last, value = match.groups()
        yield from ((f"-{flag}",) for flag in flags)
        if last in ("c", "m"):
            return
        if last:
            yield f"-{last}", value or next(rest, "")
