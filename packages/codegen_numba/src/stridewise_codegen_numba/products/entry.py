"""Writes a product's own few lines: they fill in the records of `native/records.py`, and call a shared routine."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from stridewise_codegen_numba.products.epilogue import WINDOW_WORDS, Epilogue
from stridewise_codegen_numba.products.geometry import Geometry
from stridewise_codegen_numba.products.sources import NATIVE, native_source
from stridewise_ir import (
    DType,
    FloorDiv,
    Index,
    Kernel,
    Max,
    Min,
    Mod,
    Pointer,
    Scalar,
    Sum,
    format_polynomial,
    value_range,
    walk,
)

Field: TypeAlias = Index | Scalar | Pointer | float | str
"""A number, or the source text of a value."""

_WORDS_A_LINE = 16
_MOST_KEYWORDS = 15
"""Python passes more in a dict, which Numba cannot type."""
_BINARY = {FloorDiv: "({} // {})", Mod: "({} % {})", Min: "min({}, {})", Max: "max({}, {})"}
_IMPORTS = (
    "from math import inf, nan",
    f"from {NATIVE}.intrinsics import stack_words, write_words",
    f"from {NATIVE}.records import *",
    "from stridewise_codegen_numba.vectors import float32, int64, pointer, uint8",
)


@dataclass(frozen=True)
class Parts:
    """`entry` defines `launch`. The loader supplies the names in `linked` and `generated`."""

    entry: str
    linked: dict[str, tuple[str, str]]
    """A source that is shared with other products, and a function in it."""
    generated: dict[str, Kernel]


class Entry:
    def __init__(self, kernel: Kernel, geometry: Geometry) -> None:
        self.kernel, self.geometry = kernel, geometry
        self._imports: dict[str, str] = {}
        self._linked: dict[str, tuple[str, str]] = {}
        self._generated: dict[str, Kernel] = {}
        self._lines: list[str] = []
        self._printed: dict[object, str] = {x: f"args[{n}]" for n, x in enumerate(kernel.pointers + kernel.numbers)}

    def link(self, module: str, function: str, dtype: DType | None = None, **settings: int) -> str:
        """The name of a shared routine."""
        name = f"{function}_{dtype}" if dtype else function
        self._imports[name] = f"from {NATIVE}.{module} import {function} as {name}"
        self._linked[name] = native_source(module, self.geometry, dtype, **settings), function
        return name

    def text(self, value: Field) -> str:
        def printed(index: object) -> str:
            return self._printed.get(index) or str(index)

        for node in walk([value], self._printed.__contains__):
            if isinstance(node, Sum):
                terms = (([*map(printed, atoms)], factor) for atoms, factor in node.terms)
                self._printed[node] = f"({format_polynomial(terms)})"
            elif isinstance(node, FloorDiv | Mod | Min | Max):
                right = printed(node.right)
                if isinstance(node, FloorDiv | Mod) and value_range(node.right)[0] <= 0:
                    right = f"max({right}, 1)"  # it is zero only in an empty product, and would trap
                self._printed[node] = _BINARY[type(node)].format(printed(node.left), right)
        return printed(value)

    def address(self, pointer: Pointer, offset: Index = 0) -> str:
        start = f"pointer({self.text(pointer)}, uint8)"
        return start if offset == 0 else f"{start} + {self.text(offset * pointer.dtype.itemsize)}"

    def record(self, kind: str, **fields: Field | None) -> str:
        """A record's name. The compiler checks its fields. Those that are None are left out."""
        name = f"record{len(self._lines)}"
        given = [f"{field}={self.text(value)}" for field, value in fields.items() if value is not None]
        self._lines.append(f"{name} = {kind}({', '.join(given[:_MOST_KEYWORDS])})")
        self._lines += [f"{name}.{assignment}" for assignment in given[_MOST_KEYWORDS:]]
        return name

    def line(self, text: str) -> None:
        self._lines.append(text)

    def generate(self, name: str, kernel: Kernel) -> str:
        """The name of a kernel of this product's own."""
        self._generated[name] = kernel
        return name

    def launch(self, epilogue: Epilogue, more: Sequence[Field] = (), planes: int = 0) -> str:
        """The generated kernels take the epilogue's arguments, and then `more`. `planes` lie before the window."""
        arguments = [*self.kernel.pointers, *[0] * (planes + WINDOW_WORDS), *epilogue.numbers, *more]
        self._lines += self._table("arguments", arguments)
        return self.record(
            "Launch",
            pool="pool",
            threads="threads",
            faults="args - 1",
            share=self.link("threads", "share"),
            epilogue=self.generate("epilogue", epilogue.kernel),
            arguments="arguments",
            argument_count=len(arguments),
            window_offset=len(self.kernel.pointers) + planes,
        )

    def _table(self, name: str, words: Sequence[Field]) -> Iterator[str]:
        yield f"{name} = stack_words({len(words)})"
        for start in range(0, len(words), _WORDS_A_LINE):
            yield f"write_words({name} + {start}, {', '.join(map(self.text, words[start : start + _WORDS_A_LINE]))})"

    def parts(self, *last_lines: str) -> Parts:
        body = [f"    {line}" for line in (*self._lines, *last_lines)]
        lines = [*_IMPORTS, *self._imports.values(), "", "", "def launch(pool, threads, args):", *body, ""]
        return Parts("\n".join(lines), self._linked, self._generated)
