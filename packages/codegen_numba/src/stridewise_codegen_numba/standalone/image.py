"""The processors that a model can be exported for, and the image of its kernels for one of them."""

from __future__ import annotations

import marshal
import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import llvmlite.binding as llvm

from stridewise_codegen_numba import workers
from stridewise_codegen_numba.launching import Compiled
from stridewise_codegen_numba.machine import AVX2, AVX512, NEON, Machine, target_machine
from stridewise_codegen_numba.standalone.linker import Linker, Unit
from stridewise_ir import Image, Wiring


class _Processor(NamedTuple):
    machine: Machine
    features: tuple[str, ...]
    """As NumPy names them, since that is what a loader asks."""


_AVX2 = "AVX2", "FMA3", "F16C"
_AVX512 = *_AVX2, "AVX512F", "AVX512CD", "AVX512BW", "AVX512DQ", "AVX512VL"
PROCESSORS = {
    "avx512-vnni": _Processor(replace(AVX512, features=f"{AVX512.features},+avx512vnni"), (*_AVX512, "AVX512VNNI")),
    "avx512": _Processor(AVX512, _AVX512),
    "avx2": _Processor(AVX2, _AVX2),
    "arm": _Processor(replace(NEON, features=f"{NEON.features},+reserve-x18"), ()),  # macOS and Windows own x18
}
"""The best first."""

_ENTRIES = "start", "serve", "run", "finish"
_FUNCTIONS = [*_ENTRIES, "allocate", "deallocate"]
_POOL = f"from {__package__}.pool import {', '.join(_FUNCTIONS)}\n__all__ = {_FUNCTIONS}\n"
_ENTER_FROM_WINDOWS = """
define win64cc i64 @enter_from_windows(ptr %function, i64 %a, i64 %b, i64 %c) nounwind {
  %result = call i64 %function(i64 %a, i64 %b, i64 %c)
  ret i64 %result
}
"""


def choose_processors(processors: Sequence[str] | None, host: Machine) -> list[str]:
    if processors is None:
        processors = [name for name, processor in PROCESSORS.items() if _runs_on(processor.machine, host)][:1]
    if not processors or not set(processors) <= PROCESSORS.keys():
        raise ValueError(f"`processors` must name some of {', '.join(PROCESSORS)}, but is {list(processors)}")
    return [name for name in PROCESSORS if name in processors]


def _runs_on(machine: Machine, host: Machine) -> bool:
    return host.is_arm if machine.is_arm else all(host.has(feature[1:]) for feature in machine.features.split(","))


def link(chains: Sequence[tuple[Sequence[bytes], Wiring]], machine: Machine, features: Sequence[str]) -> Image:
    linker = Linker(machine.is_arm)
    pool = linker.add(workers.compile_all([workers.Compilation(_POOL, machine)])[0], {})
    memory = {"malloc": pool.place_of("allocate"), "free": pool.place_of("deallocate")}
    shared: dict[bytes, Unit] = {}
    kernels: dict[bytes, tuple[int, int]] = {}

    def routine(code: bytes, name: str) -> int:
        if code not in shared:
            shared[code] = linker.add(code, memory)
        return shared[code].place_of(name)

    def kernel(code: bytes) -> tuple[int, int]:
        """Its place, and how many arguments a run takes."""
        if code not in kernels:
            compiled = Compiled(*marshal.loads(code))
            bound = {free: routine(*other) for free, other in compiled.linked.items()}
            bound |= {free: kernel(other)[0] for free, other in compiled.kernels.items()}
            kernels[code] = linker.add(compiled.code, memory | bound).place_of("launch"), len(compiled.formats)
        return kernels[code]

    scripts = [_append_script(linker, list(map(kernel, codes)), wiring) for codes, wiring in chains]
    entries = {name: pool.place_of(name) for name in _ENTRIES} | _entries_from_windows(linker, machine)
    executable, size = linker.finish()
    addresses = [(place, target) for target, place in linker.addresses.items()]
    layout = {"size": size, "executable": executable, "entries": entries, "addresses": addresses}
    return Image(machine.triple.partition("-")[0], features, bytes(linker.code), layout, scripts)


def _entries_from_windows(linker: Linker, machine: Machine) -> dict[str, int]:
    if machine.is_arm:
        return {}
    code = target_machine(machine).emit_object(llvm.parse_assembly(_ENTER_FROM_WINDOWS))
    return {"enter_from_windows": linker.add(code, {}).place_of("enter_from_windows")}


def _append_script(linker: Linker, kernels: Sequence[tuple[int, int]], wiring: Wiring) -> int:
    """What `pool.run` reads."""
    start = linker.append(b"")
    words = [max(map(len, wiring))]
    for (place, each), wires in zip(kernels, wiring, strict=True):
        words += [place - start, len(wires) // each, len(wires)]
        words += [word for slot, offset in wires for word in (-1 if slot is None else slot, offset)]
    return linker.append(struct.pack(f"<{len(words) + 1}q", *words, 0))
