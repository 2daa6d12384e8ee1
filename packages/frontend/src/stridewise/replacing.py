"""Runs stridewise wherever a program asks for Inductor, if the user asks for that."""

import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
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
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise ValueError("`run` cannot work under Python's -E, -I or -S. Call stridewise.replace_inductor() instead.")
    *flags, last = sys.orig_argv[: -len(sys.argv)]
    command = [sys.executable, *(flags[1:] if last == "-m" else ()), *arguments]
    folders = str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
    if os.name == "nt":  # where `exec` would tell our parent that the program has ended
        sys.exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)
