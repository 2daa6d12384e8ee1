"""Chooses, of the code in a file, the best that this processor can run."""

import importlib
import platform
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}


class ProcessorError(RuntimeError):
    """The file holds no code that this processor can run."""


def lacking(code: Mapping[str, Any]) -> list[str]:
    """What this processor would need in order to run that code."""
    if code["architecture"] == "cuda":
        present = importlib.import_module(".gpu", __package__).features() if find_spec("torch") else None
        return ["torch"] if present is None else [feature for feature in code["features"] if feature not in present]
    machine = platform.machine().lower()
    if _ARCHITECTURES.get(machine, machine) != code["architecture"]:
        return [code["architecture"]]
    if platform.system() == "Windows" and code["architecture"] != "x86_64":  # it has no stack probes, for one thing
        return ["Linux or macOS"]
    # NumPy has asked both the processor and the operating system.
    present = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    return [feature for feature in code["features"] if not present.get(feature)]


def choose(path: str, codes: Sequence[Mapping[str, Any]], wanted: str | None) -> Mapping[str, Any]:
    """`codes` are listed from the best to the worst."""
    candidates = [code for code in codes if wanted in (None, code["processor"])]
    if not candidates:
        raise ProcessorError(f"{path} has no code for {wanted!r}, but for {', '.join(x['processor'] for x in codes)}")
    for code in candidates:
        if not lacking(code):
            return code
    needs = "; ".join(f"that for {code['processor']} needs {', '.join(lacking(code))}" for code in candidates)
    raise ProcessorError(
        f"this {platform.machine()} machine can run none of the code in {path}: {needs}. "
        "Export it again, with other `processors`."
    )
