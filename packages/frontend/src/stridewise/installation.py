"""Describes and tries the installation, and shows the cache."""

import os
import platform
from collections import Counter
from importlib.metadata import distributions
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch

from .caches import store
from .options import Options
from .targets import default_target, installed, named_target

_LIBRARIES = ("torch", "numba", "llvmlite", "triton")


def show_installation() -> bool:
    """Whether every device that has a target ran a kernel."""
    versions = {found.name: found.version for found in distributions()}
    rows = {"python": f"{platform.python_version()} on {platform.system()} {platform.machine()}"}
    rows |= {name: versions[name] for name in sorted(versions) if name.startswith("stridewise")}
    rows |= {name: versions.get(name, "not installed") for name in _LIBRARIES}
    rows |= {"targets": ", ".join(sorted(installed())), "cache": str(store().folder)}
    _print_table(rows)
    works = True
    for device in ["cpu", *(f"cuda:{number}" for number in range(torch.cuda.device_count()))]:
        try:
            outcome = _try_device(device)
        except Exception as error:
            works, outcome = False, f"FAILED with {type(error).__name__}: {error}"
        print(f"{device:{max(map(len, rows))}}  {outcome}")
    return works


def _try_device(device: str) -> str:
    if not (name := default_target(device)):
        return f"no target for {torch.cuda.get_device_name(device)}, so ATen runs everything"
    machine = getattr(named_target(name, device, Options()), "machine", None)
    model = (
        f"{machine.cpu} with {8 * machine.vector_bytes}-bit vectors" if machine else torch.cuda.get_device_name(device)
    )

    def function(x: torch.Tensor) -> torch.Tensor:
        return (x.sin() * 2).softmax(1)

    x = torch.randn(512, 509, device=device)  # enough for several threads
    torch.compiler.reset()
    # An empty cache hides no broken compiler, and shows afterwards whether anything was compiled.
    with TemporaryDirectory() as folder, patch.dict(os.environ, STRIDEWISE_CACHE_DIR=folder):
        torch.testing.assert_close(torch.compile(function, backend="stridewise", fullgraph=True)(x), function(x))
        if not store().entries():
            raise RuntimeError("torch.compile compiled nothing. Is it disabled?")
    return f"{name}, for {model}: a kernel compiled, ran and gave eager's result"


def show_cache(clear: bool) -> None:
    if clear:
        store().clear()
    entries = store().entries()
    kinds = Counter(entry.path.name.partition("-")[0] for entry in entries)
    used = f"{sum(entry.nbytes for entry in entries) / 2**20:.1f} MB of {store().limit >> 20} MB"
    counts = {f"{kind}s": kinds[kind] for kind in ("graph", "kernel", "version")}
    _print_table({"folder": store().folder, **counts, "size": used})


def _print_table(rows: dict[str, str] | dict[str, object]) -> None:
    for name, value in rows.items():
        print(f"{name:{max(map(len, rows))}}  {value}")
