"""Gives each workload a process of its own, so that none inherits another's heap or caches."""

import contextlib
import multiprocessing
import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, wait
from unittest import mock

from .studies import Study
from .timing import Race, seconds_to_first_result

CACHE_VARIABLES = "STRIDEWISE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR"
Row = tuple[str, dict[str, float] | BaseException]

_races: list[Race] = []  # in a child: what `_prepare` leaves for `_run`


def _prepare(workload: str, contenders: Sequence[str], device: str) -> None:
    _races.append(Race(workload, contenders, device))


def _run() -> dict[str, float]:
    return _races.pop().run()


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def outcome(future: Future):
    return future.exception() or future.result()


def steady_rows(study: Study, device: str, jobs: int) -> Iterator[Row]:
    """`jobs` workloads compile side by side. Then each is timed while the others wait."""
    for first in range(0, len(study.workloads), jobs):
        with contextlib.ExitStack() as stack:
            children = {name: stack.enter_context(new_process()) for name in study.workloads[first:][:jobs]}
            prepared = {
                name: child.submit(_prepare, name, study.contenders, device) for name, child in children.items()
            }
            wait(prepared.values())
            for name, child in children.items():
                yield name, prepared[name].exception() or outcome(child.submit(_run))


def start_up_rows(study: Study, device: str) -> Iterator[Row]:
    """Cold is with empty caches, and warm is the next process on the same caches."""
    for workload in study.workloads:
        rows = {"cold": {}, "warm": {}}
        for contender in study.contenders:
            with (
                tempfile.TemporaryDirectory() as folder,
                mock.patch.dict(os.environ, dict.fromkeys(CACHE_VARIABLES, folder)),
            ):
                for row in rows.values():
                    with new_process() as child:
                        row[contender] = outcome(child.submit(seconds_to_first_result, workload, contender, device))
        for state, row in rows.items():
            errors = [value for value in row.values() if isinstance(value, BaseException)]
            yield f"{workload}, {state}", errors[0] if errors else row
