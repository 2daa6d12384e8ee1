"""Lets a target compile several things at once, and say how far it is."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

progress_listener: ContextVar[Callable[[str], None] | None] = ContextVar("progress_listener", default=None)
"""Whoever waits for this thread, and is told in a few words what it is doing."""


def map_on_threads(function: Callable[[_Item], _Result], items: Sequence[_Item], count: int) -> list[_Result]:
    """The results in order, from up to `count` threads, the caller's among them. After an error no more is begun.

    `ThreadPoolExecutor` refuses all work once the main thread has returned, though a server's threads may go on.
    """
    waiting = deque(enumerate(items))
    results: dict[int, _Result] = {}
    errors: list[BaseException] = []
    listener = progress_listener.get()

    def work() -> None:
        while not errors:
            try:
                at, item = waiting.popleft()
            except IndexError:
                return
            if listener:
                listener(f"generating code, {len(results)} of {len(items)}")
            try:
                results[at] = function(item)
            except BaseException as error:
                errors.append(error)

    helpers = []
    try:
        with suppress(RuntimeError):  # no thread can be had, at a limit of the system's or while Python exits
            for _ in range(min(count, len(items)) - 1):
                helper = threading.Thread(target=work, name="stridewise-compiling")
                helper.start()
                helpers.append(helper)
        work()
    finally:
        waiting.clear()
        for helper in helpers:
            helper.join()
    if errors:
        raise errors[0]
    return [results[at] for at in range(len(items))]
