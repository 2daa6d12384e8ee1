"""Compiles sources in other processes, since Numba compiles one thing at a time in each.

A worker is a fresh interpreter with no `site`, so the user's start-up code, search path, folder and streams have no
part in it, and the user's process never imports Numba.
"""

from __future__ import annotations

import atexit
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from stridewise_codegen_numba import worker as program
from stridewise_codegen_numba.machine import Machine
from stridewise_ir import map_on_threads

_MOST_WORKERS = 8
_JOBS_PER_WORKER = 8  # a worker takes as long to start as this many kernels take to compile
_IDLE_SECONDS = 120.0
_IMPORTED_SIZE = 6000
_ATTEMPTS = 3
_PACKAGES = [
    f"{spec.name}={Path(spec.origin).absolute().parents[1]}"
    for spec in map(find_spec, ("numba", "llvmlite", "numpy", "stridewise_ir", "stridewise_codegen_numba"))
    if spec and spec.origin
]
_INSTALLATION_VARIABLES = "PYTHONHOME", "PYTHONPLATLIBDIR", "PYTHONPYCACHEPREFIX", "PYTHONDONTWRITEBYTECODE"


class Compilation(NamedTuple):
    source: str
    machine: Machine
    externals: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        """About how many characters are compiled. A source with `__all__` stands for the routines that it imports."""
        return _IMPORTED_SIZE if "__all__" in self.source else len(self.source)


class _Ended(Exception):
    """A worker is gone: it was killed, or crashed, or could not start."""


class _Worker:
    def __init__(self) -> None:
        # Numba's and Python's settings are the user's business, and have no place in code that is cached.
        environment = {
            name: value
            for name, value in os.environ.items()
            if name in _INSTALLATION_VARIABLES or not name.startswith(("NUMBA_", "PYTHON"))
        }
        self._process = subprocess.Popen(
            [sys.executable, "-S", "-P", program.__file__, *_PACKAGES],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=Path(program.__file__).parent,
            env=environment | {"OPENBLAS_NUM_THREADS": "1"},
            # Both keep the terminal's Ctrl-C away from it.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )

    def run(self, job: Compilation) -> bytes | str:
        """Object code, or the text of the error."""
        requests, output = self._process.stdin, self._process.stdout
        assert requests is not None and output is not None
        with suppress(OSError):  # its output says why it has ended
            requests.write(pickle.dumps(tuple(job)))
            requests.flush()
        printed = []
        with suppress(EOFError, pickle.UnpicklingError):
            while line := output.readline():
                if line.endswith(program.REPLY):
                    return pickle.load(output)  # type: ignore[no-any-return]
                printed.append(line.decode(errors="replace"))
        raise _Ended(f"the compiling process ended with status {self._process.wait()}\n{''.join(printed)}")

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        self._process.kill()
        with suppress(OSError), self._process:  # a request may still be in the buffer
            pass


class _Pool:
    """The idle workers of this process. They are stopped when nothing has been compiled for a while."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._idle: queue.LifoQueue[_Worker] = queue.LifoQueue()
        self._timer: threading.Timer | None = None

    @property
    def idle(self) -> int:
        return self._idle.qsize()

    def start(self, count: int) -> None:
        for _ in range(count - self.idle):
            self._idle.put(_Worker())
        self._stop_later()

    def run(self, job: Compilation) -> bytes:
        for _ in range(_ATTEMPTS):
            try:
                result = self._attempt(job)
                break
            except _Ended as ended:
                result = str(ended)
        if isinstance(result, str):
            raise RuntimeError(f"Numba could not compile a kernel: {result}\n{job.source}")
        return result

    def _attempt(self, job: Compilation) -> bytes | str:
        while (worker := self._take()) and not worker.is_alive:
            worker.stop()
        worker = worker or _Worker()
        try:
            result = worker.run(job)
        except BaseException:  # after an interrupt, its reply would be taken for the next job's
            worker.stop()
            raise
        self._idle.put(worker)
        self._stop_later()
        return result

    def stop(self) -> None:
        for worker in iter(self._take, None):
            worker.stop()

    def _take(self) -> _Worker | None:
        try:
            return self._idle.get_nowait()
        except queue.Empty:
            return None

    def _stop_later(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = timer = threading.Timer(_IDLE_SECONDS, self.stop)
        timer.daemon = True
        with suppress(RuntimeError):  # with no thread to be had, the workers stay until the end
            timer.start()


_pool = _Pool()
atexit.register(_pool.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset)  # the pipes are the parent's


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _workers_for(jobs: int) -> int:
    return max(1, min(jobs // _JOBS_PER_WORKER, cores(), _MOST_WORKERS))


def start_early(expected_jobs: int) -> None:
    """Start workers now, so that they have loaded Numba by the time there is something to compile."""
    _pool.start(_workers_for(expected_jobs))


def compile_all(jobs: Sequence[Compilation]) -> list[bytes]:
    """The object code of each job. The longest go first, so that the workers finish together."""
    count = max(_workers_for(sum(1 + job.size // 2000 for job in jobs)), _pool.idle)
    order = sorted(jobs, key=lambda job: -job.size)
    codes = dict(zip(order, map_on_threads(_pool.run, order, count), strict=True))
    return [codes[job] for job in jobs]
