"""Reads the object files that LLVM writes: 64-bit, little-endian ELF."""

from __future__ import annotations

import struct
from typing import NamedTuple

_HEADER = struct.Struct("<40xQ12xH")  # where the sections' headers are, and their count
_SECTION, _SYMBOL, _RELOCATION = map(struct.Struct, ("<4xIQ8xQQIIQ8x", "<IBxHQ8x", "<QIIq"))
_SYMBOLS, _RELOCATIONS, _NO_BITS = 2, 4, 8
_WRITABLE, _IN_MEMORY = 1, 2


class Section(NamedTuple):
    data: bytes
    size: int
    alignment: int
    is_writable: bool


class Symbol(NamedTuple):
    name: str
    section: int
    """0 if the object leaves it free."""
    offset: int


class Relocation(NamedTuple):
    section: int
    offset: int
    kind: int
    symbol: Symbol
    addend: int


class ObjectFile:
    def __init__(self, code: bytes) -> None:
        start, count = _HEADER.unpack_from(code)
        headers = list(_SECTION.iter_unpack(code[start : start + count * _SECTION.size]))
        contents = [b"" if kind == _NO_BITS else code[at : at + size] for kind, _, at, size, *_ in headers]
        self.sections = {
            number: Section(contents[number], size, alignment, bool(flags & _WRITABLE))
            for number, (_, flags, _, size, _, _, alignment) in enumerate(headers)
            if flags & _IN_MEMORY and size
        }
        [table] = [number for number, header in enumerate(headers) if header[0] == _SYMBOLS]
        names = contents[headers[table][4]]
        self.symbols = [
            Symbol(names[name : names.index(0, name)].decode(), section, offset)
            for name, _, section, offset in _SYMBOL.iter_unpack(contents[table])
        ]
        self.relocations = [
            Relocation(patched, offset, kind, self.symbols[symbol], addend)
            for (section_kind, *_, patched, _), data in zip(headers, contents)
            if section_kind == _RELOCATIONS and patched in self.sections
            for offset, kind, symbol, addend in _RELOCATION.iter_unpack(data)
        ]
