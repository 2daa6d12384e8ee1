"""The threads that run a model's kernels. They wait for work in native code, and sleep in Python."""

import ctypes
import os
import threading
import weakref
from contextlib import suppress

from .image import Image

MOST_THREADS = 256
_WORD = ctypes.c_int64


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Pool:
    """Runs an image's chains of kernels. The caller is one of the threads, and calls may overlap."""

    def __init__(self, image: Image, threads: int) -> None:
        self.threads = threads
        self._image = image
        self._run = image.function("run", _WORD, _WORD, ctypes.c_char_p)
        self._start_workers()
        _pools.add(self)

    def _start_workers(self) -> None:
        self._image.function("start", _WORD)(self.threads)
        self._calls: list[None] = []
        self._alarms = [threading.Lock() for _ in range(self.threads - 1)]
        self._is_forked = False
        ended = threading.Event()
        weakref.finalize(self, _end, ended, self._alarms).atexit = False
        for number, alarm in enumerate(self._alarms):
            alarm.acquire()
            arguments = self._image, number, alarm, ended
            threading.Thread(target=_work, args=arguments, name=f"stridewise-{number}", daemon=True).start()

    def run(self, chain: int, frame: bytes) -> int:
        """The faults of the chain at that offset in the image."""
        if self._is_forked:
            with _restarting:
                if self._is_forked:
                    self._start_workers()
        calls = self._calls
        calls.append(None)
        try:
            _ring(self._alarms[: max(self.threads - len(calls), 0)])
            status = 0
            # A long chain returns now and then, with minus its place, so that Python can handle signals.
            while (status := self._run(self._image.address + chain, -status, frame)) < 0:
                pass
            return status
        finally:
            calls.pop()


class Turn:
    """A lock that is free in a forked child, which lacks the thread that held it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        _turns.add(self)


def _work(image: Image, number: int, alarm: threading.Lock, ended: threading.Event) -> None:
    serve = image.function("serve", _WORD)
    while alarm.acquire() and not ended.is_set():
        serve(number)


def _ring(alarms: list[threading.Lock]) -> None:
    for alarm in alarms:
        if alarm.locked():
            with suppress(RuntimeError):  # another caller was first
                alarm.release()


def _end(ended: threading.Event, alarms: list[threading.Lock]) -> None:
    ended.set()
    _ring(alarms)


def _forget_workers() -> None:
    global _restarting
    _restarting = threading.Lock()
    for pool in _pools:
        pool._is_forked = True
    for turn in _turns:
        turn.lock = threading.Lock()


_pools: weakref.WeakSet[Pool] = weakref.WeakSet()
_turns: weakref.WeakSet[Turn] = weakref.WeakSet()
_restarting = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)
