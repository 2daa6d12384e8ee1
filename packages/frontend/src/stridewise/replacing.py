"""Runs stridewise wherever a program asks for Inductor, if the user asks for that."""

from contextlib import ExitStack
from typing import Self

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
