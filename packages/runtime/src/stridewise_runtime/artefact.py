"""A compiled program as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from stridewise_ir import Wiring

from .workload import Workload


@dataclass(frozen=True)
class KernelCode:
    device: str
    code: bytes


@dataclass(frozen=True)
class Chain:
    """Kernels, by name, that run in one native call."""

    kernels: tuple[str, ...]
    wiring: Wiring


@dataclass(frozen=True)
class Import:
    """An object that is found again by its dotted path. One that is only `called` may be any equivalent."""

    path: str
    called: bool = False


@dataclass(frozen=True)
class Artefact:
    """All that `load` needs. It pickles if the program's constants do."""

    source: str
    """The host program: it defines `run(args)`, `setup(args)` if the program has such steps, and each body."""
    names: Mapping[str, Any]
    """What the source's free names stand for: `KernelCode`, `Chain`, `Import`, or the value itself."""
    gpu: str | None
    """The device that `run` makes current."""
    frozen: tuple[int, ...]
    """The positions of the inputs that `setup` reads."""
    workload: Workload | None
    """None if the program cannot be captured in a CUDA graph."""
    gradients: tuple[int, ...] = ()
    """The positions of the inputs whose memory may not hold their values."""
    steady: tuple[int, ...] = ()
    """The positions of the frozen inputs that `run` reads."""
    bodies: Mapping[str, Workload] = field(default_factory=dict)
    """The functions of the source that can be captured, though `run` cannot, by name."""
