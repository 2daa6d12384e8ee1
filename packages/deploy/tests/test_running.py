"""Calls of the stored files: results, arguments, state and threads."""

import ctypes
import gc
import os
import platform
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from samples import COUNTER, HALVER, SCALE, SCORER, check_scorer, some_ids
from stridewise_deploy import IndexFault, InputError, ProcessorError, load


@pytest.fixture(scope="module")
def scorer():
    return load(SCORER)


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_results(threads):
    run = load(SCORER, threads=threads)
    for shape in (1, 1), (3, 17), (200, 100):
        check_scorer(run, some_ids(*shape))


def test_every_processor_that_fits():
    fitting = []
    for processor in "avx512", "avx2", "arm":
        try:
            check_scorer(load(SCORER, processor=processor), some_ids(30, 7))
            fitting.append(processor)
        except ProcessorError as error:
            assert f"that for {processor} needs" in str(error)
    assert fitting in (["arm"], ["avx2"], ["avx512", "avx2"])
    assert load(SCORER).processor == fitting[0]


def test_windows_on_arm_is_refused(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    monkeypatch.setattr(platform, "machine", lambda: "ARM64")
    with pytest.raises(ProcessorError, match="that for arm needs Linux or macOS"):
        load(SCORER)


def test_arguments_of_any_layout(scorer):
    ids = some_ids(6, 8)
    unaligned = np.frombuffer(b"\0" + ids.tobytes(), np.int64, offset=1).reshape(6, 8)
    for given in ids.T, ids[::-1, ::2], np.broadcast_to(ids[0], (3, 8)), unaligned:
        check_scorer(scorer, given)


def test_dlpack(scorer):
    class Foreign:
        def __dlpack__(self, **settings):
            return ids.__dlpack__(**settings)

        def __dlpack_device__(self):
            return ids.__dlpack_device__()

    ids = some_ids(4, 5).T
    np.testing.assert_array_equal(scorer(Foreign(), SCALE)["scores"], scorer(ids, scale=SCALE)["scores"])


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (np.zeros((2, 3), np.int32), "ids must have the dtype int64, not int32"),
        (np.zeros((2, 3), ">i8"), "ids must have the dtype int64, not >i8"),
        (np.zeros(3, np.int64), r"ids must have 2 dimensions, \(batch, length\), not \(3,\)"),
        (np.zeros((2, 101), np.int64), r"ids.shape\[1\] is 101, but must be from 1 to 100"),
        (np.zeros((0, 3), np.int64), r"ids.shape\[0\] is 0"),
        ([[1, 2]], "ids must be a NumPy array or support DLPack, but is list"),
    ],
)
def test_wrong_arguments(scorer, ids, message):
    with pytest.raises(InputError, match=message):
        scorer(ids, SCALE)


def test_wrong_calls(scorer):
    with pytest.raises(
        TypeError, match=r"takes the arguments \(ids, scale\), but scale is missing, and size is unknown"
    ):
        scorer(some_ids(1, 1), size=SCALE)
    with pytest.raises(ValueError, match="threads must be"):
        load(SCORER, threads=0)


def test_an_index_out_of_range(scorer):
    with pytest.raises(IndexFault, match=r"export_samples.py:\d+"):
        scorer(some_ids(2, 2) + 20, SCALE)
    check_scorer(scorer, some_ids(2, 2))


def test_results_are_the_callers(scorer):
    first = scorer(some_ids(5, 5), SCALE)["scores"]
    kept = first.copy()
    scorer(some_ids(5, 5) // 2, SCALE)["scores"][:] = 0
    np.testing.assert_array_equal(first, kept)


def test_state():
    run, x = load(COUNTER, seed=0), np.arange(4, dtype=np.float32)
    first, drawn = run(x)
    assert first.tolist() == [0, 1]
    assert x.tolist() == [0, -1, -2, -3]
    assert ((drawn >= 0) & (drawn < 1)).all()

    other = run.copy()
    run.state["total"][0] = 9
    assert run(x)[0].tolist() == [9, 0, 0]
    assert other(2 * x)[0].tolist() == [0, 3, 6]
    assert first.tolist() == [0, 1]
    for total in run.state["total"], run.state["total"][::-1]:
        with pytest.raises(InputError, match="shares memory with the model's state"):
            run(total)
    run(x)
    with pytest.raises(RuntimeError, match="= 5"):
        run(x)
    run.reset()
    assert (run.state["calls"], run.state["total"].any()) == (1, False)


def test_loops_and_branches():
    run, x = load(HALVER), np.arange(6, dtype=np.float32).reshape(3, 2)
    for given, turns, last in (x / 8, 0, x / 8), (2 * x, 4, (x - 1) / 2 - 1):
        found = run(given)
        assert found[0] == turns
        np.testing.assert_array_equal(found[1], last.cumsum(0))


def test_many_callers():
    run = load(SCORER, threads=4)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda n: check_scorer(run, some_ids(1 + n * 7 % 90, 1 + n % 50)), range(120)))


def test_the_workers_end_with_the_model():
    before = set(threading.enumerate())
    run = load(SCORER, threads=3)
    check_scorer(run, some_ids(100, 50))
    workers = set(threading.enumerate()) - before
    assert len(workers) == 2
    del run
    for worker in workers:
        worker.join(60)
        assert not worker.is_alive()


@pytest.mark.skipif(sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc")
def test_loading_again_and_again_keeps_no_scratch_memory():
    class Statistics(ctypes.Structure):
        _fields_ = (
            ("before", ctypes.c_size_t * 4),
            ("mapped", ctypes.c_size_t),
            ("between", ctypes.c_size_t * 2),
            ("used", ctypes.c_size_t),
            ("after", ctypes.c_size_t * 2),
        )

    def allocated():
        gc.collect()
        found = ctypes.CFUNCTYPE(Statistics)(("mallinfo2", ctypes.CDLL(None)))()
        return found.mapped + found.used

    before = allocated()
    for _ in range(10):
        check_scorer(load(SCORER, threads=1), some_ids(100, 50))
    assert allocated() - before < 4 << 20


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_has_workers():
    script = """
import os, sys, threading
sys.path.insert(0, sys.argv[1])
from samples import *
from stridewise_deploy import load
run = load(SCORER, threads=2)
check_scorer(run, some_ids(100, 50))
if not os.fork():
    check_scorer(run, some_ids(100, 50))
    os._exit(threading.active_count())
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert subprocess.run([sys.executable, "-c", script, os.path.dirname(__file__)], timeout=300).returncode == 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_during_another_threads_turn():
    script = """
import os, signal, sys, numpy as np, stridewise_deploy
run = stridewise_deploy.load(sys.argv[1], threads=1)
run._turn.lock.acquire()
if not os.fork():
    signal.alarm(200)
    run.reset()
    os._exit(len(run(np.ones(4, np.float32))[0]))
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert subprocess.run([sys.executable, "-c", script, COUNTER], timeout=300).returncode == 2


def test_loading_in_a_thread_that_outlives_the_main_one():
    script = """
import sys, threading, stridewise_deploy
def load():
    threading.main_thread().join()
    print(list(stridewise_deploy.load(sys.argv[1], threads=2).state))
threading.Thread(target=load).start()
"""
    finished = subprocess.run([sys.executable, "-c", script, COUNTER], capture_output=True, text=True, timeout=300)
    assert "total" in finished.stdout, finished.stderr
