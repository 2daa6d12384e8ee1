"""Halve and double each number in a target's `tuning.py`, and time the workloads whose code that changes."""

import argparse
import importlib
import os
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from types import ModuleType
from unittest import mock

import torch
from tqdm import tqdm

from .processes import new_process
from .report import markdown
from .studies import CONTENDERS, studies
from .timing import Race, start

TARGETS = {"cpu": ("stridewise_codegen_numba", "NumbaTarget"), "cuda": ("stridewise_codegen_triton", "TritonTarget")}
FACTORS = 0.5, 2
NOISE = 0.05


def table_of(device: str) -> ModuleType:
    return importlib.import_module(f"{TARGETS[device][0]}.tuning")


def numbers(device: str) -> dict[str, float]:
    return {name: value for name, value in vars(table_of(device)).items() if name.isupper()}


def contender(device: str, label: str, sources: list[str]) -> dict:
    """A backend that shares no cached code with others, and notes what it generates."""
    package, name = TARGETS[device]

    class Noting(getattr(importlib.import_module(package), name)):
        fingerprint = label

        def compile(self, kernels):
            sources.extend(map(self.source, kernels))
            return super().compile(kernels)

    return {"backend": "stridewise", "options": {"target": Noting}}


def compile_as_usual(workload: str, device: str) -> tuple[set[str], set[str]]:
    """The generated code, and the names of the numbers that were read on the way."""
    sources, read, table = [], set(), table_of(device)

    class Watched(ModuleType):
        def __getattribute__(self, name):
            read.add(name)
            return super().__getattribute__(name)

    table.__class__ = Watched
    with mock.patch.dict(CONTENDERS, noting=contender(device, workload, sources)):
        Race(workload, ["noting"], device)
    table.__class__ = ModuleType
    return set(sources), read


def measure(workload: str, device: str, names: Sequence[str]) -> dict[tuple[str, float], float]:
    """For each name and factor that changes the code, the time with it over the usual time."""
    usual, read = compile_as_usual(workload, device)
    ratios = {}
    for name, factor in ((name, factor) for name in names if name in read for factor in FACTORS):
        torch._dynamo.reset()
        race, sources, value = Race(workload, ["stridewise"], device), [], numbers(device)[name]
        with (
            mock.patch.dict(CONTENDERS, changed=contender(device, f"{workload} {name} {factor}", sources)),
            mock.patch.object(table_of(device), name, type(value)(value * factor)),
        ):
            race.steps["changed"], _ = start(race.job, "changed")
        if set(sources) != usual:
            times = race.run()
            ratios[name, factor] = times["changed"] / times["stridewise"]
    return ratios


def cell(ratios: dict[str, float]) -> str:
    found = sorted((ratio, workload) for workload, ratio in ratios.items() if abs(ratio - 1) > NOISE)
    ends = dict.fromkeys(found[:1] + found[-1:])
    return ", ".join(f"{ratio:.2f}× {workload}" for ratio, workload in ends) or ("within noise" if ratios else "")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuning", description=__doc__)
    parser.add_argument("names", nargs="*", help="by default all")
    parser.add_argument("--device", choices=list(TARGETS), default="cpu")
    parser.add_argument("--only", nargs="+", metavar="WORKLOAD", help="by default, the study `kernels`")
    arguments = parser.parse_args()
    values, known = numbers(arguments.device), studies(arguments.device)
    workloads = sorted({name for study in known.values() for name in study.workloads} - {"adamw_step"})
    for given, choices in (arguments.names, values), (arguments.only or [], workloads):
        if unknown := [name for name in given if name not in choices]:
            parser.error(f"unknown: {', '.join(unknown)}. Choose from {', '.join(choices)}")
    names, ratios = arguments.names or list(values), defaultdict(dict)
    for workload in tqdm(arguments.only or known["kernels"].workloads, unit="workload"):
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.dict(os.environ, STRIDEWISE_CACHE_DIR=folder),
            new_process() as child,
        ):
            for change, ratio in child.submit(measure, workload, arguments.device, names).result().items():
                ratios[change][workload] = ratio
    rows = [[name, str(values[name]), *(cell(ratios[name, factor]) for factor in FACTORS)] for name in names]
    header = ["Number", "Now", "Time if halved: least and most", "If doubled"]
    print(markdown(header, [row for row in rows if any(row[2:])], text_columns=4))


if __name__ == "__main__":
    main()
