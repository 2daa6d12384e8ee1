"""The backend's options and modes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from difflib import get_close_matches
from typing import Any

from stridewise_ir import TargetFactory

from . import inductor_options

MODES: Mapping[str, Mapping[str, Any]] = {
    "default": {},
    "reduce-overhead": {"cudagraphs": True},
    "max-autotune": {"max_autotune": True, "cudagraphs": True},
    "max-autotune-no-cudagraphs": {"max_autotune": True, "cudagraphs": False},
    "lite": {"fallback_random": True},  # as for Inductor's `fallback_by_default`, which this mode turns on
}


@dataclass(frozen=True)
class Options:
    target: str | TargetFactory | None = None
    """An entry point of `stridewise.targets`, or a factory. By default Numba on a CPU and Triton on a GPU."""
    pad_strides: bool = True
    """Align the odd rows of private buffers."""
    freezing: bool = False
    """In inference on a CPU, compute once whatever depends on parameters and buffers alone."""
    cudagraphs: bool | None = None
    """Replay CUDA graphs wherever that is possible, nowhere, or by default where launches bound a graph."""
    fallback_random: bool = False
    """Draw random numbers in ATen, so that they are eager's."""
    max_autotune: bool = False
    """Time candidate configurations of each kernel."""
    verify: bool = False
    """Check each kernel against eager's operators on every call."""

    @staticmethod
    def parse(mode: str | None = None, options: Mapping[str, Any] | None = None) -> Options:
        """From the arguments of `torch.compile`. Anything unknown raises an error that lists what is valid."""
        if mode is not None and mode not in MODES:
            raise ValueError(f"stridewise has no mode {mode!r}. The modes are {', '.join(MODES)}.")
        defaults = {field.name: field.default for field in fields(Options)}
        chosen: dict[str, Any] = dict(MODES[mode or "default"])
        implied: dict[str, bool] = {}
        for given, value in (options or {}).items():
            name = str(given).replace("-", "_")
            name = inductor_options.RENAMED.get(name, name)
            if name in inductor_options.NAMES:
                implied |= inductor_options.translated(name, value)
                continue
            if name not in defaults:
                valid = [*defaults, *inductor_options.RENAMED]
                close = get_close_matches(name, [*valid, *inductor_options.NAMES], 1)
                raise ValueError(
                    f"stridewise has no option {given!r}. The options are {', '.join(valid)}, and Inductor's."
                    + (f" Did you mean {close[0]!r}?" if close else "")
                )
            if name == "target":
                if not (value is None or isinstance(value, str) or callable(value)):
                    raise TypeError(f"the option 'target' is a target's name or its class, not {value!r}")
            elif not isinstance(value, bool) and value is not defaults[name]:
                raise TypeError(f"the option {given!r} is True or False, not {value!r}")
            chosen[name] = value
        return Options(**{**chosen, **implied})
