"""`python -m stridewise` describes the installation, and `python -m stridewise cache` the cache."""

import argparse
import platform
from collections import Counter
from importlib.metadata import distributions

import torch

from .caches import store
from .options import Options
from .targets import DEFAULTS, device_type, installed, named_target

_LIBRARIES = ("torch", "numba", "llvmlite", "triton")


def show_installation() -> None:
    versions = {found.name: found.version for found in distributions()}
    rows = {"python": f"{platform.python_version()} on {platform.system()} {platform.machine()}"}
    rows |= {name: versions[name] for name in sorted(versions) if name.startswith("stridewise")}
    rows |= {name: versions.get(name, "not installed") for name in _LIBRARIES}
    rows["targets"] = ", ".join(sorted(installed()))
    for device in ["cpu", *(f"cuda:{number}" for number in range(torch.cuda.device_count()))]:
        name = DEFAULTS[device_type(device)]
        try:
            machine = getattr(named_target(name, device, Options()), "machine", None)
            if device == "cpu" and machine:
                rows[device] = f"{name}, for {machine.cpu} with {8 * machine.vector_bytes}-bit vectors"
            else:
                rows[device] = f"{name}, for {torch.cuda.get_device_name(device)}"
        except ModuleNotFoundError as error:
            rows[device] = str(error)
    rows["cache"] = str(store().folder)
    _print_table(rows)


def show_cache() -> None:
    entries = store().entries()
    kinds = Counter(entry.path.name.partition("-")[0] for entry in entries)
    used = f"{sum(entry.nbytes for entry in entries) / 2**20:.1f} MB of {store().limit >> 20} MB"
    _print_table({"folder": store().folder, "graphs": kinds["graph"], "kernels": kinds["kernel"], "size": used})


def _print_table(rows: dict[str, str] | dict[str, object]) -> None:
    for name, value in rows.items():
        print(f"{name:{max(map(len, rows))}}  {value}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m stridewise", description="Show versions, targets and the cache.")
    cache = parser.add_subparsers(dest="command").add_parser("cache", help="show or clear the compiled code")
    cache.add_argument("action", nargs="?", choices=["show", "clear"], default="show")
    cache.add_argument("--clear", action="store_true", help="the same as the action `clear`")
    arguments = parser.parse_args()
    try:
        if arguments.command is None:
            return show_installation()
        if arguments.clear or arguments.action == "clear":
            store().clear()
        show_cache()
    except (OSError, ValueError) as error:
        parser.exit(1, f"stridewise: {error}\n")


if __name__ == "__main__":
    main()
