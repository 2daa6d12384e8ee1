"""Python text for the values of a program. Whatever a user wrote stays inside string literals and comments."""

import builtins
import keyword
import math
import re
from collections.abc import Callable, Iterable
from pathlib import PurePath
from typing import Any

import torch

from stridewise_ir import (
    Buffer,
    Const,
    Handle,
    Index,
    Origin,
    Program,
    Scalar,
    Symbol,
    Symbolic,
    python_arithmetic,
    walk,
)

from . import _torch
from .artefact import Import

_LONGEST_COMMENT = 140


class Names:
    """One identifier for each thing that the host program mentions."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self.bound: dict[str, Any] = {}
        """The free names of the source, with their values."""
        self._given: dict[object, str] = {}
        self._taken = dict.fromkeys([*reserved, *keyword.kwlist, *dir(builtins)], 0)

    def fresh(self, wish: str) -> str:
        name = stem = re.sub(r"\W|^(?=\d)|^$", "_", wish, flags=re.ASCII)
        while name in self._taken:
            self._taken[stem] += 1
            name = f"{stem}_{self._taken[stem]}"
        self._taken[name] = 0
        return name

    def of(self, variable: Buffer | Handle | Symbol | Scalar) -> str:
        key = variable.name if isinstance(variable, Symbol | Scalar) else variable
        if key not in self._given:
            self._given[key] = self.fresh(variable.name)
        return self._given[key]

    def of_body(self, body: Program, role: str) -> str:
        if body not in self._given:
            self._given[body] = self.fresh(role)
        return self._given[body]

    def bind(self, wish: str, value: Any, key: object = None) -> str:
        """A free name for `value`. Values with one `key` share it."""
        key = object() if key is None else key
        if key not in self._given:
            self._given[key] = self.fresh(wish)
            self.bound[self._given[key]] = value
        return self._given[key]

    def imported(self, path: str, called: bool) -> str:
        wish = path.removeprefix("torch.ops.").removesuffix(".default")
        return self.bind(wish, Import(path, called), key=Import(path, called))


class ValuePrinter:
    """Prints values within one function. A compound size is computed once, on a line that `emit` adds."""

    def __init__(self, names: Names, emit: Callable[[str], None]) -> None:
        self._names = names
        self._emit = emit
        self._sizes: dict[object, str] = {}

    def index(self, index: Index) -> str:
        if isinstance(index, int):
            return str(index)
        for node in walk([index], self._sizes.__contains__):
            if isinstance(node, Symbol):
                self._sizes[node] = self._names.of(node)
            elif node not in self._sizes:
                self._sizes[node] = self._names.fresh("size")
                self._emit(f"{self._sizes[node]} = {python_arithmetic(node, self._known)}")
        return self._sizes[index]

    def _known(self, index: Index) -> str:
        return self._sizes.get(index) or str(index)

    def sizes(self, sizes: Iterable[Index]) -> str:
        return as_tuple(map(self.index, sizes))

    def plain(self, value: Any) -> str:
        """Anything but a tensor or a container."""
        if isinstance(value, Symbolic):
            return self.index(value)
        if isinstance(value, Scalar | Handle):
            return self._names.of(value)
        if isinstance(value, Const):
            value = value.value
        if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
            return repr(value)
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return str(value)
        if path := _torch.operator_path(value):
            return self._names.imported(path, called=False)
        if isinstance(value, torch.device | float):
            return self._names.bind(str(value), value, key=(type(value), str(value)))
        return self._names.bind("constant", value)


def as_tuple(items: Iterable[str]) -> str:
    listed = list(items)
    return f"({', '.join(listed)}{',' if len(listed) == 1 else ''})"


def as_keyword(key: str, value: str) -> str:
    is_name = key.isascii() and key.isidentifier() and not keyword.iskeyword(key)
    return f"{key}={value}" if is_name else f"**{{{key!r}: {value}}}"


def places(origins: Iterable[Origin]) -> list[str]:
    """The user's lines behind some steps, each as one line of printable text."""
    found = dict.fromkeys(f"{PurePath(o.file).name}:{o.line}: {o.code}" for o in origins if o.file)
    return ["".join(c if c.isprintable() else " " for c in text[:_LONGEST_COMMENT]) for text in found]
