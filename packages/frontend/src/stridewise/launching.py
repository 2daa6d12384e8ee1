"""`python -m stridewise run`. It imports no torch, which would take seconds and leave variables in the environment."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NoReturn


def is_launcher() -> bool:
    """Whether Python is importing this package only to find that command."""
    return sys.argv[:2] == ["-m", "run"] and bool(re.fullmatch(r"(-\w*m)?stridewise", sys.orig_argv[-len(sys.argv)]))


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
