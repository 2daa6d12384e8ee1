"""Compiling, loading and launching."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from numba_harness import SHARED, TARGET, Case
from stridewise_codegen_numba import Machine, NumbaTarget, workers
from stridewise_codegen_numba.compiler import assembly
from stridewise_codegen_numba.loader import Library
from stridewise_codegen_numba.machine import AVX2, AVX512, NEON
from stridewise_ir import Axis, DType, Fault, Op, Reduce, Scalar, Scan, Store, Symbol, apply, load, require

LENGTH, SCALE = Symbol("length", 0, None, 10_000), Scalar("scale", DType.FLOAT64)


def scaling(**settings):
    """`x *= scale` in place, which faults on a negative element."""
    case, i = Case({LENGTH: 0, SCALE: 0.0}), Axis(0, LENGTH)
    x = load(case.array(1), [i])
    value = require(x, x >= 0.0, Fault.VALUE) * SCALE.to(DType.FLOAT32)
    return case.kernel([i], [], Store(x.source, (i,), value), **settings)


def row_of_everything():
    length = Symbol("length", 0, None, 300)
    case, i, j = Case({length: 301}), Axis(0, 7), Axis(1, length)
    at = i * length + j
    x = case.read(7 * 301, at, DType.FLOAT16).to(DType.FLOAT32)
    picked = case.read(10, abs(case.read(301, j, DType.INT64)).as_index(10))
    value = apply(Op.EXP, x - Reduce(Op.MAXIMUM, (j,), x)) + Scan(Op.ADD, (j,), picked)
    return case, [i], [j], case.write(7 * 301, at, value.to(DType.BFLOAT16))


@pytest.mark.parametrize(("machine", "register"), [(AVX2, "%ymm"), (AVX512, "%zmm"), (NEON, ".4s")])
def test_other_processors_get_their_own_vectors(machine, register):
    case, *loops = row_of_everything()
    text = assembly(NumbaTarget(machine=machine).source(case.kernel(*loops)), machine)
    assert any(register in line and ("fmadd" in line or "fmla" in line) for line in text.splitlines())


@pytest.mark.parametrize("planned_for", [AVX2, AVX512, NEON])
def test_source_for_any_width_is_right_here(planned_for):
    class Retargeted(NumbaTarget):
        def _jobs(self, kernel):
            return workers.Compilation(NumbaTarget(machine=planned_for).source(kernel), self.machine), {}

    case, *loops = row_of_everything()
    case.check(*loops, target=Retargeted(), tolerance=1e-2)


def test_code_for_x86_can_run_on_a_stack_that_grows_by_pages():
    large = job("call(args[0], scratch(int64, 2048))").source
    assert "subq\t$4096, %rsp" in assembly(large, AVX2)
    assert "__chkstk" in assembly(large, replace(AVX2, triple="x86_64-pc-windows-msvc-elf"))


def test_numbas_variables_choose_the_processor(monkeypatch):
    monkeypatch.setenv("NUMBA_CPU_NAME", "haswell")
    monkeypatch.setenv("NUMBA_CPU_FEATURES", "")
    assert Machine.host().vector_bytes == 32
    assert NumbaTarget().fingerprint != NumbaTarget(machine=AVX512).fingerprint


@pytest.mark.parametrize("context", [(0, 1), SHARED])
def test_a_batched_kernel_takes_many_runs(context):
    launch = TARGET.load(*TARGET.compile([scaling(batched=True)]))
    arrays = [np.ones(size, np.float32) for size in (5, 0, 100_003, 1, 70_000)]
    rows = [x for n, array in enumerate(arrays) for x in (array.ctypes.data, len(array), n + 0.5)]
    assert launch(context, *rows) == 0
    assert all((array == n + 0.5).all() for n, array in enumerate(arrays))
    arrays[2][-1] = -1
    assert launch(context, *rows) == Fault.VALUE


def test_a_chain_runs_in_order_and_stops_at_a_fault():
    (code,) = TARGET.compile([scaling()])
    wiring = [[(0, 0), (None, 4), (2, 0)], [(0, 8), (1, -1), (2, 0)], [(0, 24), (None, 1), (2, 0)]]
    launch = TARGET.chain([code] * 3, wiring)
    x = np.ones(8, np.float32)
    assert launch(SHARED, x.ctypes.data, 4, 3.0) == 0
    assert x.tolist() == [3, 3, 9, 9, 3, 1, 3, 1]
    assert launch(SHARED, x.ctypes.data, 4, -1.0) == Fault.VALUE
    assert x[6] == 3


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs timers")
def test_a_long_chain_lets_signal_handlers_run_and_then_goes_on():
    (code,) = TARGET.compile([scaling()])
    count, length = 2000, 1 << 21
    launch = TARGET.chain([code] * count, [[(0, 4 * n), (None, length), (1, 0)] for n in range(count)])
    x, seen = np.ones(count + length, np.float32), []
    handler = signal.signal(signal.SIGVTALRM, lambda *_: seen.append(x[length]))
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)
        assert launch((0, 1), x.ctypes.data, 1.01) == 0
    finally:
        signal.signal(signal.SIGVTALRM, handler)
    assert 1 < seen[0] < x[length]
    np.testing.assert_allclose(x[:count], 1.01 ** np.arange(1, count + 1), rtol=1e-3)


def test_faults_belong_to_their_own_call():
    launch = TARGET.load(*TARGET.compile([scaling()]))

    def faults(number):
        x = np.full(50_000, -(number % 2), np.float32)
        return launch((0, 1), x.ctypes.data, len(x), 1.0)

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(faults, range(200))) == [0, Fault.VALUE] * 100


def test_another_process_loads_code_without_numba(tmp_path):
    (tmp_path / "code").write_bytes(*TARGET.compile([scaling()]))
    script = """if True:
        import pathlib, sys, numpy, stridewise_codegen_numba
        x = numpy.ones(9, "float32")
        launch = stridewise_codegen_numba.NumbaTarget().load(pathlib.Path("code").read_bytes())
        assert launch((0, 1), x.ctypes.data, 9, 2.0) == 0 and x.sum() == 18 and "numba" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def job(statement, externals=()):
    source = f"from stridewise_codegen_numba.vectors import *\ndef launch(args):\n    {statement}\n"
    return workers.Compilation(source, TARGET.machine, externals)


def test_an_unresolved_symbol_is_an_error_at_loading():
    (code,) = workers.compile_all([job("call(defined_nowhere, args)", ("defined_nowhere",))])
    with pytest.raises(RuntimeError, match=r"defined_nowhere|materialize"):
        Library(code, ["launch"])
