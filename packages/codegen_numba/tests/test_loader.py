"""Loading and freeing machine code."""

import os
import signal
import threading
import time

import llvmlite.binding as llvm
import pytest

from stridewise_codegen_numba.loader import Library

NOTHING = "define void @nothing() { ret void }"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_a_child_loads_and_frees_code_though_another_thread_was_inside_llvm_at_the_fork():
    def stay_inside():
        with llvm.ffi.lib._lock:
            inside.set()
            time.sleep(0.3)

    libraries, inside = [Library(NOTHING, ["nothing"])], threading.Event()
    threading.Thread(target=stay_inside).start()
    inside.wait()
    if not (child := os.fork()):
        signal.alarm(30)
        libraries.clear()
        os._exit(not Library(NOTHING, ["nothing"]).address("nothing"))
    assert os.waitpid(child, 0)[1] == 0
    assert Library(NOTHING, ["nothing"]).address("nothing")
