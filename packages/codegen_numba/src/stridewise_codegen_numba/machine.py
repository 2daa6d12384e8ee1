"""The processor that code is generated for."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm

LINE_BYTES = 64
SHUFFLED_STRIDES = (2, 3, 4)
"""Elements this far apart are accessed as whole vectors, and shuffled."""

_X86 = "x86_64-unknown-linux-gnu"
_AVX2 = "+avx,+avx2,+fma,+f16c,+bmi,+bmi2"
_AVX512 = f"{_AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"


@dataclass(frozen=True)
class Machine:
    """An LLVM triple, a processor's name, and its features as LLVM spells them (`+avx2,-avx512f`)."""

    triple: str
    cpu: str
    features: str
    standalone: bool = False
    """There is no library to leave work to, as in an exported model."""

    @staticmethod
    def host() -> Machine:
        """This processor, or the one that `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` name."""
        triple, cpu, features = _detect()
        cpu = os.environ.get("NUMBA_CPU_NAME", cpu)
        features = os.environ.get("NUMBA_CPU_FEATURES", features)
        return Machine(triple, cpu, features or _IMPLIED_FEATURES.get(cpu, ""))

    def has(self, feature: str) -> bool:
        return f"+{feature}," in f"{self.features},"

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple

    @property
    def is_zen(self) -> bool:
        return self.cpu.startswith("znver")

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512bw") else 32 if self.has("avx") else 16

    @property
    def registers(self) -> int:
        """How many vector registers there are."""
        return 32 if self.is_arm or self.has("avx512bw") else 16


@functools.cache
def _detect() -> tuple[str, str, str]:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system; the processor's name then implies them
        features = ""
    triple = llvm.get_process_triple()
    if "windows" in triple:  # its calling convention, in the object format that LLVM's older linker knows best
        triple += "-elf"
    return triple, llvm.get_host_cpu_name(), features


@functools.cache
def target_machine(machine: Machine) -> Any:
    """LLVM's code generator. Windows's linker may put an object's sections far apart, so addresses there are whole."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    models = ("static", "large") if machine.is_windows else ("pic", "small")
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(machine.cpu, machine.features, 2, *models, jit=True)


_IMPLIED_FEATURES = {"haswell": _AVX2, "skylake-avx512": _AVX512}

AVX2 = Machine(_X86, "haswell", _AVX2)
AVX512 = Machine(_X86, "skylake-avx512", _AVX512)
NEON = Machine("aarch64-unknown-linux-gnu", "generic", "+neon")
