"""One line on a terminal, while a compile takes long."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from stridewise_ir import progress_listener

_QUIET_SECONDS = 3.0
_REFRESH_SECONDS = 0.25
_PAUSE_SECONDS = 2.0
"""Graphs that follow each other as closely as this count as one compile."""
_WIDTH = 64


class _Line(threading.Thread):
    last_span = 0.0, -float("inf")

    def __init__(self, terminal: TextIO) -> None:
        super().__init__(name="stridewise-progress", daemon=True)
        self._terminal, self._finished = terminal, threading.Event()
        self._activity = ""
        began, ended = _Line.last_span
        self._began = began if time.monotonic() - ended < _PAUSE_SECONDS else time.monotonic()

    def show(self, activity: str) -> None:
        self._activity = activity

    def run(self) -> None:
        shown = ""
        while not self._finished.wait(_REFRESH_SECONDS):
            seconds, activity = time.monotonic() - self._began, self._activity
            text = f"stridewise: {activity} ({seconds:.0f} s)" if activity and seconds > _QUIET_SECONDS else ""
            if text != shown:
                self._write(shown := text)
        if shown:
            self._write("")

    def _write(self, text: str) -> None:
        with suppress(OSError, ValueError):  # the terminal is gone
            print(f"\r{text:{_WIDTH}}\r", end="", file=self._terminal, flush=True)

    def finish(self) -> None:
        self._finished.set()
        if self.is_alive():
            self.join()
        _Line.last_span = self._began, time.monotonic()


@contextmanager
def showing(activity: str) -> Iterator[None]:
    """Name what is being done. The outermost use draws the line, and wipes it at the end."""
    if listener := progress_listener.get():
        listener(activity)
        yield
    elif _is_terminal(sys.stderr):
        line = _Line(sys.stderr)
        line.show(activity)
        with suppress(RuntimeError):  # no thread can be had
            line.start()
        token = progress_listener.set(line.show)
        try:
            yield
        finally:
            progress_listener.reset(token)
            line.finish()
    else:
        yield


def _is_terminal(stream: TextIO) -> bool:
    try:
        return stream.isatty()
    except (AttributeError, ValueError):  # there is none, or it is closed
        return False
