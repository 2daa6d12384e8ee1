"""Compiling in other processes, whatever surrounds them."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from stridewise_codegen_numba import Machine, workers


def job(statement, prelude=""):
    source = f"{prelude}\nfrom stridewise_codegen_numba.vectors import *\ndef launch(args):\n    {statement}\n"
    return workers.Compilation(source, Machine.host())


def test_a_bad_source_is_reported_and_the_workers_go_on():
    with pytest.raises(RuntimeError, match="cannot combine float32 and int8"):
        workers.compile_all([job("full(1, float32) + full(1, int8)")])
    codes = workers.compile_all([job(f"store(args, {n})") for n in range(8)])
    assert len(set(codes)) == 8


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_workers_of_its_own():
    work = [job("store(args, 1)")]
    expected = workers.compile_all(work)
    if not (child := os.fork()):
        os._exit(workers.compile_all(work) != expected)
    assert workers.compile_all(work) == expected
    assert os.waitpid(child, 0)[1] == 0


def test_a_worker_takes_nothing_from_the_users_start_up_code_path_folder_or_settings(monkeypatch, tmp_path, capfd):
    expected = workers.compile_all([job("store(args, 1)")])
    workers._pool.stop()
    for name in "sitecustomize", "numba", "pickle":
        (tmp_path / f"{name}.py").write_text("print('the user', flush=True); raise SystemExit")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTHONVERBOSE", "1")
    monkeypatch.setattr(sys, "path", [tmp_path, str(tmp_path), ""])
    noise = "import os; print('a line'); os.write(1, b'no line'); os.write(2, bytes(200_000))"
    assert workers.compile_all([job("store(args, 1)", noise)]) == expected
    assert capfd.readouterr() == ("", "")


def test_a_worker_that_dies_is_replaced(tmp_path):
    died = str(tmp_path / "died")
    dying_once = f"import os\nif not os.path.exists({died!r}): os.mkdir({died!r}); os._exit(9)"
    assert workers.compile_all([job("store(args, 1)", dying_once)]) == workers.compile_all([job("store(args, 1)")])
    assert Path(died).exists()


def test_a_worker_that_cannot_start_says_why(monkeypatch):
    monkeypatch.setattr(workers, "_pool", workers._Pool())
    monkeypatch.setattr(workers, "_PACKAGES", [])
    with pytest.raises(RuntimeError, match=r"(?s)ended with status 1.*No module named"):
        workers.compile_all([job("store(args, 1)", "#" * 200_000)])


def test_the_reply_to_an_interrupted_job_is_not_taken_for_the_next(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    expected = workers.compile_all([job("store(args, 1)")])
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(workers.pickle, "load", interrupt)
        workers.compile_all([job("store(args, 2)")])
    assert workers.compile_all([job("store(args, 1)")]) == expected


def test_compiling_needs_no_new_thread(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert len(set(workers.compile_all([job(f"store(args, {n})") for n in range(16)]))) == 16


def test_a_thread_compiles_after_the_main_one_has_returned():
    script = f"""if True:
        import threading
        from stridewise_codegen_numba import Machine, workers
        def serve():
            threading.main_thread().join()
            job = workers.Compilation({job("store(args, 1)").source!r}, Machine.host())
            print(len(workers.compile_all([job] * 16)))
        threading.Thread(target=serve).start()
    """
    assert subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE).stdout.split() == [b"16"]
