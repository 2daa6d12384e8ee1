"""Threads, forks, long runs, huge tensors and huge graphs."""

import functools
import gc
import logging
import multiprocessing
import os
import random
import re
import sys
import threading
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import stridewise
from stridewise.options import Options
from stridewise.pipeline import compile_graph
from stridewise_codegen_numba import launching
from stridewise_codegen_numba.loader import Library
from stridewise_ir import Buffer, InterpreterTarget
from stridewise_runtime import kernels

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(autouse=True)
def fresh():
    torch._dynamo.reset()


def block(x):
    y = x.softmax(1)
    return (y - y.mean(0)).sort().values * 2


def test_many_threads_call_one_function():
    def work(seed):
        inputs = torch.randn(10, 200, 200, generator=torch.Generator().manual_seed(seed))
        assert_close([compiled(x.clone()) for x in inputs], [block(x) for x in inputs])

    compiled = torch.compile(block, backend="stridewise")
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(12)))


def test_many_threads_name_the_backend_for_the_first_time(monkeypatch):
    def load():
        together.wait()  # as for the import
        return stridewise.backend

    together, registry = threading.Barrier(4, timeout=60), torch._dynamo.backends.registry
    registry.lookup_backend("stridewise")
    del registry._COMPILER_FNS["stridewise"]
    monkeypatch.setitem(registry._BACKENDS, "stridewise", SimpleNamespace(load=load))
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(registry.lookup_backend, ["stridewise"] * 4)) == [stridewise.backend] * 4


def test_a_compiler_that_fails_only_once_costs_a_warning(caplog):
    class ShortOfMemory(InterpreterTarget):
        def compile(self, kernels):
            if failures:
                raise failures.pop()
            return super().compile(kernels)

    failures, x = [MemoryError("killed")], torch.randn(5, 7)
    assert_close(torch.compile(block, backend="stridewise", options={"target": ShortOfMemory})(x), block(x))
    assert "second attempt, after: killed" in caplog.text


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_calls_what_the_parent_ran_on_threads_and_compiles_more():
    def child():
        assert np.array_equal(compiled(x).numpy(), expected)
        assert sys.platform != "linux" or len(os.listdir("/proc/self/task")) > 1
        assert torch.compile(lambda x: x * 3 - 7, backend="stridewise")(torch.ones(2)).tolist() == [-4, -4]

    threads, x = torch.get_num_threads(), torch.randn(1 << 20)
    torch.set_num_threads(2)
    try:
        compiled = torch.compile(lambda x: x.sin() * 2, backend="stridewise")
        expected = compiled(x).numpy()
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join(120)
        process.kill()
        assert np.array_equal(compiled(x).numpy(), expected)
    finally:
        torch.set_num_threads(threads)
    assert process.exitcode == 0


def megabytes(field, file="/proc/self/status"):
    return int(re.search(rf"{field}:\s*(\d+)", Path(file).read_text())[1]) >> 10


@linux
def test_memory_stays_flat_over_thousands_of_changing_shapes():
    def run(calls):
        for rows, columns in ((sizes.randint(2, 400), sizes.randint(2, 400)) for _ in range(calls)):
            compiled(data[: rows * columns].view(rows, columns).clone())
        gc.collect()
        return megabytes("VmRSS"), len(gc.get_objects())

    compiled = torch.compile(lambda x: x - x.softmax(1).sum(0), backend="stridewise", dynamic=True)
    sizes, data = random.Random(0), torch.randn(400 * 400)
    for columns in 200, *range(2, 16):  # short rows get plans of their own, up to a bound
        compiled(torch.randn(3000 if columns < 16 else 300, columns))
    before, after = run(1000), run(3000)
    assert after[0] - before[0] < 20
    assert after[1] - before[1] < 1000


def census():
    """The live objects by type, without those that Dynamo or a bounded cache of ours holds."""
    torch._dynamo.reset()
    for cached in [x for x in gc.get_objects() if type(x) is functools._lru_cache_wrapper]:
        if str(cached.__module__).startswith("stridewise") and cached.cache_info().maxsize:
            cached.cache_clear()
    gc.collect(), gc.collect()  # the first drops the keys of interned nodes
    return Counter(map(type, gc.get_objects()))


def test_a_graph_that_is_gone_leaves_no_buffer_operator_or_kernel(monkeypatch, tmp_path):
    def compile_and_count(width):
        function = torch.compile(lambda x, w: F.gelu(x @ w).softmax(1), backend="stridewise")
        function(torch.randn(40, 24), torch.randn(24, width))
        return census()

    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(kernels, "_MOST_LOADED", 0)
    _, before, after = map(compile_and_count, (33, 34, 35))  # the first may share routines with earlier tests
    assert not {Buffer, Library, torch._ops.OpOverload} & set(after - before)


def test_a_program_keeps_its_kernels_loaded_when_the_caches_drop_them(monkeypatch):
    def function(x, w):
        return F.gelu(x @ w)

    monkeypatch.setattr(kernels, "_MOST_LOADED", 0)
    compiled, operands = torch.compile(function, backend="stridewise"), (torch.randn(70, 48), torch.randn(48, 80))
    compiled(*operands)
    torch.compile(torch.cos, backend="stridewise")(torch.randn(77))
    launching._shared_library.cache_clear(), launching._shared_kernel.cache_clear(), gc.collect()
    assert_close(compiled(*operands), function(*operands), rtol=1e-4, atol=1e-4)


@linux
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_more_than_two_to_the_31_elements(device):
    def function(x):
        return x + 1, x.amax(), x[-3:] * 2

    if device == "cpu" and megabytes("MemAvailable", "/proc/meminfo") < 3000:
        pytest.skip("needs 3 GB of memory")
    count = (1 << 31) + 77
    x = torch.from_numpy(np.zeros(count, np.int8)).to(device)  # untouched pages take no memory
    x[-2], x[5] = 9, 4
    more, largest, last = torch.compile(function, backend="stridewise")(x)
    assert (more[:6].tolist(), more[-3:].tolist()) == ([1, 1, 1, 1, 1, 5], [1, 10, 1])
    assert (more.min().item(), largest.item(), last.tolist()) == (1, 9, [0, 18, 0])


def chain(length):
    """An ATen graph that uses each value twice. It is built by hand, since tracing would take most of the time."""
    graph, aten = torch.fx.Graph(), torch.ops.aten
    value = graph.placeholder("x")
    for _ in range(length // 2):
        value = graph.call_function(aten.add.Tensor, (graph.call_function(aten.sin.default, (value,)), value))
    graph.output((value,))
    with torch._subclasses.FakeTensorMode():
        for node in graph.nodes:
            node.meta["val"] = torch.empty(33)
    return torch.fx.GraphModule({}, graph)


def test_a_long_chain_costs_in_proportion_and_makes_no_giant_kernel():
    def compile_counting_calls(graph):
        def count(*_):
            nonlocal calls
            calls += 1

        def observe(stages, run):
            sizes.extend(len(step.kernel.nodes) for step in stages.scheduled.steps if hasattr(step, "kernel"))
            return run

        calls = 0
        sys.settrace(count)
        try:
            return compile_graph(graph, [x], "inference", Options(), observe), calls
        finally:
            sys.settrace(None)

    x, sizes, long = torch.randn(33), [], chain(5000)
    compile_counting_calls(chain(2))
    (_, short_calls), (run, long_calls) = compile_counting_calls(chain(500)), compile_counting_calls(long)
    assert_close(run([x]), list(long(x)))
    assert long_calls < 12 * short_calls
    assert max(sizes) < 1000


def test_compiling_leaves_the_process_as_it_was(monkeypatch, tmp_path):
    def settings():
        return {
            "random": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
            "threads": (torch.get_num_threads(), torch.get_num_interop_threads()),
            "denormals": (torch.tensor(1e-40).mul(1).item() > 0, np.geterr()),
            "torch": (torch.get_default_dtype(), torch.get_float32_matmul_precision(), torch.is_grad_enabled()),
            "autograd": (torch._functorch.config.get_config_copy(), dict(vars(autograd_cache.AOTAutogradCache))),
            "python": (sys.getrecursionlimit(), gc.isenabled(), list(warnings.filters), logging.root.handlers[:]),
            "system": (dict(os.environ), os.getcwd(), multiprocessing.get_start_method(allow_none=True)),
        }

    from torch._functorch._aot_autograd import autograd_cache

    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path))
    x = torch.randn(8, 8, requires_grad=True)
    torch.compile(torch.neg, backend="aot_eager")(x)  # whatever torch itself sets on first use
    before = settings()
    torch.compile(lambda x: F.gelu(x @ x).sum(), backend="stridewise")(x).backward()
    assert settings() == before
