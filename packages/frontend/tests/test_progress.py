import io
import sys
import threading

import pytest
import torch

from stridewise import progress
from stridewise_ir import InterpreterTarget, map_on_threads


class Stream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty, self.counted = lambda: is_terminal, threading.Event()

    def write(self, text):
        if "generating code, 1 of 2" in text:
            self.counted.set()
        return super().write(text)


def written(monkeypatch, stream, quiet_seconds, patience):
    class Slow(InterpreterTarget):
        def compile(self, kernels):
            map_on_threads(stream.counted.wait, [0, patience], 1)
            return super().compile(kernels)

    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", quiet_seconds)
    monkeypatch.setattr(progress, "_REFRESH_SECONDS", 0.01)
    torch._dynamo.reset()
    torch.compile(lambda x: x.sin() + 1, backend="stridewise", options={"target": Slow})(torch.zeros(3))
    return stream.getvalue()


def test_a_long_compile_shows_one_line_on_a_terminal_and_wipes_it(monkeypatch):
    text = written(monkeypatch, Stream(is_terminal=True), quiet_seconds=0, patience=60)
    assert "\rstridewise: generating code, 1 of 2 (" in text
    assert "\n" not in text
    assert text.split("\r")[-2].isspace()


@pytest.mark.parametrize(("is_terminal", "quiet_seconds"), [(False, 0), (True, 1e9)], ids=["a file", "a short compile"])
def test_nothing_else_shows_any(monkeypatch, is_terminal, quiet_seconds):
    assert written(monkeypatch, Stream(is_terminal), quiet_seconds, patience=0.1) == ""
