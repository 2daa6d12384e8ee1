"""Check and time eager, Inductor and stridewise, save the results, and write them into the manual."""

import argparse
import json
import sys
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import cpuinfo
import torch
from llvmlite.binding import get_host_cpu_name
from tqdm import tqdm

from . import report
from .processes import start_up_rows, steady_rows
from .studies import Study, studies

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("studies", nargs="*", help=f"any of {', '.join(studies('cpu'))}; by default all")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="by default, each that this machine has")
    parser.add_argument(
        "--only", nargs="+", metavar="WORKLOAD", help="time these workloads, and keep the others' results"
    )
    parser.add_argument("--jobs", type=int, default=1, help="how many workloads compile side by side")
    parser.add_argument("--results", type=Path, default=ROOT / "benchmarks/results", help="the folder of results")
    parser.add_argument("--render", action="store_true", help="time nothing, and write the manual from the results")
    parser.add_argument("--no-render", action="store_true", help="leave the manual as it is")
    arguments = parser.parse_args()
    workloads = {name for study in studies("cpu").values() for name in study.workloads}
    for given, known in (arguments.studies, studies("cpu")), (arguments.only or [], sorted(workloads)):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"unknown: {', '.join(unknown)}. Choose from {', '.join(known)}")
    return arguments


def describe(device: str) -> dict[str, str]:
    if device == "cuda":
        return {
            "machine": f"{torch.cuda.get_device_name()}, bfloat16",
            "software": f"torch {torch.__version__}, Triton {version('triton')}",
        }
    processor = (
        f"{cpuinfo.get_cpu_info()['brand_raw']} ({get_host_cpu_name()}, {torch.backends.cpu.get_cpu_capability()})"
    )
    return {
        "machine": f"{processor}, {torch.get_num_threads()} threads, float32",
        "software": f"torch {torch.__version__}, Numba {version('numba')}",
    }


def measure(name: str, study: Study, device: str, arguments: argparse.Namespace) -> bool:
    """Run a study, saving each row as it comes. Says whether all went well."""
    path, setting = arguments.results / device / f"{name}.json", describe(device)
    saved = json.loads(path.read_text()) if path.exists() else {}
    rows = saved["rows"] if arguments.only and setting.items() <= saved.items() else {}
    path.parent.mkdir(parents=True, exist_ok=True)
    if name == "start-up":
        coming, count = start_up_rows(study, device), 2 * len(study.workloads)
    else:
        coming, count = steady_rows(study, device, arguments.jobs), len(study.workloads)
    for workload, row in tqdm(coming, f"{device} {name}", count, unit="workload"):
        if isinstance(row, BaseException):
            tqdm.write(f"{workload} failed: {row!r}")
            row = None
        rows[workload] = row
        path.write_text(json.dumps({**setting, "rows": rows}, indent=2) + "\n")
    print(f"\n{report.table(study, {**setting, 'rows': rows})}\n", flush=True)
    return all(rows.values())


def render(folder: Path) -> None:
    results = report.load(folder)
    for page in PAGES:
        page.write_text(report.fill(page.read_text(encoding="utf-8"), results), encoding="utf-8")
    report.draw_chart(results, ROOT / "docs/speed.png")


def main() -> None:
    arguments = parse_arguments()
    devices = [arguments.device] if arguments.device else ["cpu", *["cuda"] * torch.cuda.is_available()]
    went_well = True
    for device in [] if arguments.render else devices:
        for name in arguments.studies or studies(device):
            study = studies(device)[name]
            if chosen := [w for w in study.workloads if w in (arguments.only or study.workloads)]:
                went_well &= measure(name, replace(study, workloads=chosen), device, arguments)
    if not arguments.no_render:
        render(arguments.results)
    sys.exit(not went_well)


if __name__ == "__main__":
    main()
