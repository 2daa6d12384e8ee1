"""Links object files into one block that runs at any address, once a loader has filled in a table of addresses.

So a deployed model needs neither LLVM nor the system's linker, and one image serves every operating system.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping
from dataclasses import dataclass, field

from stridewise_codegen_numba.machine import LINE_BYTES
from stridewise_codegen_numba.standalone.elf import ObjectFile, Relocation, Symbol

PAGE = 1 << 16
"""The largest that any system uses."""
_MATH = "sin", "cos", "tan", "fmod"
IMPORTS = frozenset(
    {"malloc", "free", "memcpy", "memmove", "memset", "madvise", "sched_yield", "timespec_get"}
    | {*_MATH, *(f"{name}f" for name in _MATH)}
)
"""All that a loader must supply. The format's version covers this list."""

# The numbers of relocations, from the processors' supplements to the ELF specification.
_RELATIVE_32 = {2, 4, 261}
_X86_THROUGH_TABLE = {9, 41, 42}
_ARM_BRANCHES = {282, 283}
_ARM_PAGE, _ARM_TABLE_PAGE, _ARM_TABLE_OFFSET = 275, 311, 312
_ARM_OFFSET_SHIFTS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4, _ARM_TABLE_OFFSET: 3}


@dataclass(eq=False)
class Unit:
    """An object file in the image. `bound` says where the names are that it leaves free; the rest are imports."""

    file: ObjectFile
    bound: Mapping[str, int]
    starts: dict[int, int] = field(default_factory=dict)

    def place_of(self, name: str) -> int:
        [symbol] = [x for x in self.file.symbols if x.name == name and x.section]
        return self.starts[symbol.section] + symbol.offset


class Linker:
    """The image is code and constants, then on pages of its own what kernels write, which starts as zeros."""

    def __init__(self, is_arm: bool) -> None:
        self.code = bytearray()
        self.addresses: dict[int | str, int] = {}
        """For a place in the image or an import's name, the word that the loader sets to its address."""
        self._is_arm = is_arm
        self._units: list[Unit] = []
        self._stubs: dict[str, int] = {}

    def append(self, data: bytes, alignment: int = 8) -> int:
        self.code += bytes(-len(self.code) % max(alignment, 1))
        self.code += data
        return len(self.code) - len(data)

    def add(self, code: bytes, bound: Mapping[str, int]) -> Unit:
        self._units.append(unit := Unit(ObjectFile(code), bound))
        for number, section in unit.file.sections.items():
            if not section.is_writable:
                unit.starts[number] = self.append(section.data, max(section.alignment, LINE_BYTES))
            elif any(section.data):
                raise ValueError("an exported kernel cannot have initialised variables")
        return unit

    def finish(self) -> tuple[int, int]:
        """The sizes of the executable part and of the whole. Nothing can be added after this."""
        pending = [(unit, relocation) for unit in self._units for relocation in unit.file.relocations]
        for unit, relocation in pending:  # stubs and words of the table must be in place before the variables
            if not relocation.symbol.section or self._uses_table(relocation):
                self._target(unit, relocation)
        executable = end = len(self.code) + -len(self.code) % PAGE
        for unit in self._units:
            for number, section in unit.file.sections.items():
                if section.is_writable:
                    unit.starts[number] = end = end + -end % (2 * LINE_BYTES)
                    end += section.size
        for unit, relocation in pending:
            place = unit.starts[relocation.section] + relocation.offset
            self._patch(place, relocation.kind, self._target(unit, relocation) + relocation.addend)
        return executable, end

    def _uses_table(self, relocation: Relocation) -> bool:
        return relocation.kind in (*_X86_THROUGH_TABLE, _ARM_TABLE_PAGE, _ARM_TABLE_OFFSET)

    def _target(self, unit: Unit, relocation: Relocation) -> int:
        place = self._resolve(unit, relocation.symbol)
        return self._word_for(place) if self._uses_table(relocation) else place

    def _resolve(self, unit: Unit, symbol: Symbol) -> int:
        if symbol.section:
            return unit.starts[symbol.section] + symbol.offset
        return unit.bound[symbol.name] if symbol.name in unit.bound else self._stub(symbol.name)

    def _word_for(self, target: int | str) -> int:
        if target not in self.addresses:
            self.addresses[target] = self.append(bytes(8))
        return self.addresses[target]

    def _stub(self, name: str) -> int:
        """A jump to an import, which may lie out of a call's reach."""
        if name not in IMPORTS:
            raise ValueError(f"a kernel calls {name}, which an exported model cannot import")
        if name not in self._stubs:
            word = self._word_for(name)
            if self._is_arm:  # adrp x16, word; ldr x16, [x16, word]; br x16
                self._stubs[name] = stub = self.append(struct.pack("<3I", 0x90000010, 0xF9400210, 0xD61F0200))
                self._patch(stub, _ARM_PAGE, word)
                self._patch(stub + 4, _ARM_TABLE_OFFSET, word)
            else:  # jmp [rip + word]
                self._stubs[name] = stub = self.append(b"\xff\x25" + bytes(4))
                struct.pack_into("<i", self.code, stub + 2, word - stub - 6)
        return self._stubs[name]

    def _patch(self, place: int, kind: int, target: int) -> None:
        if kind in _RELATIVE_32 | _X86_THROUGH_TABLE:
            return struct.pack_into("<i", self.code, place, target - place)
        if kind in _ARM_BRANCHES:
            if abs(target - place) >= 1 << 27:
                raise ValueError("the model has more than 128 MB of code")
            bits = (target - place) >> 2 & 0x3FFFFFF
        elif kind in (_ARM_PAGE, _ARM_TABLE_PAGE):
            pages = (target >> 12) - (place >> 12)
            bits = (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
        elif kind in _ARM_OFFSET_SHIFTS:
            bits = (target & 0xFFF) >> _ARM_OFFSET_SHIFTS[kind] << 10
        else:
            raise ValueError(f"an object file has a relocation of the unknown kind {kind}")
        struct.pack_into("<I", self.code, place, struct.unpack_from("<I", self.code, place)[0] | bits)
