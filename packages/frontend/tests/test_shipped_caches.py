"""Compiled code that travels by torch's own means: `save_cache_artifacts` and `aot_compile`."""

import logging
import os
import subprocess
import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.compiler._cache import CacheArtifactManager
from torch.testing import assert_close

from stridewise import ahead
from stridewise_ir import InterpreterTarget


@pytest.fixture(autouse=True)
def fresh():
    torch._dynamo.reset()
    with CacheArtifactManager.with_fresh_cache(), torch._dynamo.config.patch(enable_aot_compile=True):
        yield


def layer(x, y):
    return (x * y).softmax(-1)


@torch.library.custom_op("shipped_cache_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


def custom(x, y):
    return twice(x + y)


def pair(*shape, **settings):
    return torch.randn(shape, **settings), torch.randn(shape)


@pytest.mark.parametrize("warm", [False, True])
def test_artifacts_carry_graphs_versions_and_kernels(start, monkeypatch, tmp_path, warm):
    def work():
        said = [start(layer, pair(3, 4), pair(700, 500), dynamic=True)]
        torch.compiler.save_cache_artifacts()  # an earlier save takes nothing from a later one
        return [*said, start(custom, pair(4))]

    if warm:
        with CacheArtifactManager.with_fresh_cache():
            work()
    work()
    data, info = torch.compiler.save_cache_artifacts()
    assert {key.partition("-")[0] for key in info.stridewise_artifacts} == {"graph", "version", "kernel"}
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path / "empty"))
    assert torch.compiler.load_cache_artifacts(data)
    monkeypatch.delattr(InterpreterTarget, "compile")
    assert work() == ["hit", "not stored"]


def saved(function, path, *args, **settings):
    compiled = torch.compile(function, backend="stridewise", fullgraph=True, **settings).aot_compile((args, {}))
    assert_close(compiled(*args), function(*args))
    compiled.save_compiled_function(path)
    torch._dynamo.reset()
    return path


def loaded(path):
    with path.open("rb") as file:
        return torch.compiler.load_compiled_function(file)


INTERPRETED = {"options": {"target": "interpreter"}}


def test_a_function_compiled_ahead_serves_other_sizes_and_has_gradients(tmp_path):
    for name in "missed", "hit":
        run = loaded(saved(layer, tmp_path / name, *pair(3, 4, requires_grad=True), dynamic=True, **INTERPRETED))
        x, y = pair(5, 9, requires_grad=True)
        assert_close(*((z, torch.autograd.grad(z[:, 0].sum(), x)) for z in (run(x, y), layer(x, y))))


def test_a_graph_that_the_cache_would_not_store_can_be_compiled_ahead(tmp_path, caplog):
    caplog.set_level(logging.INFO, "stridewise.cache")
    run, call = loaded(saved(custom, tmp_path / "saved", *pair(4), **INTERPRETED)), pair(4)
    assert_close(run(*call), custom(*call))
    assert "not stored" in caplog.text


def test_a_loaded_function_refuses_what_it_was_not_compiled_for(tmp_path, monkeypatch):
    def writing(x, y):
        return x.add_(y * 0) * 2

    path = saved(writing, tmp_path / "saved", *pair(4), **INTERPRETED)
    run, memory = loaded(path), torch.randn(5)
    with pytest.raises(RuntimeError, match="GuardManager check failed"):
        run(*pair(5))
    with pytest.raises(RuntimeError, match="inputs that overlap"):
        run(memory[:4], memory[1:])
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match=r"tangents|GuardManager"):
        run(torch.randn(4), forward_ad.make_dual(*pair(4)))
    monkeypatch.setattr(InterpreterTarget, "fingerprint", "another")
    with pytest.raises(RuntimeError, match="for another machine"):
        loaded(path)
    monkeypatch.setattr(ahead, "source_digest", lambda: "another")
    with pytest.raises(RuntimeError, match="another version"):
        loaded(path)


LOADING = """
import sys, torch
x = torch.randn(6, 7)
with open("function", "rb") as file:
    torch.testing.assert_close(torch.compiler.load_compiled_function(file)(x), x.softmax(1))

import stridewise, stridewise_codegen_numba
stridewise_codegen_numba.NumbaTarget.prepare = stridewise_codegen_numba.NumbaTarget.compile = None
with open("artifacts", "rb") as file:
    assert torch.compiler.load_cache_artifacts(file.read())
torch.testing.assert_close(torch.compile(lambda x: x.softmax(1), backend="stridewise")(x), x.softmax(1))
"""
SAVING = """
import torch
def function(x):
    return x.softmax(1)
x = torch.randn(6, 7)
torch.compile(lambda x: x.softmax(1), backend="stridewise")(x)
with open("artifacts", "wb") as file:
    file.write(torch.compiler.save_cache_artifacts()[0])
torch._dynamo.config.enable_aot_compile = True
torch.compile(function, backend="stridewise", fullgraph=True).aot_compile(((x,), {})).save_compiled_function("function")
"""


@pytest.mark.slow
def test_both_serve_a_new_process_with_an_empty_cache(tmp_path):
    for name, script in ("saving", SAVING), ("loading", LOADING):
        (tmp_path / f"{name}.py").write_text(script)
        environment = os.environ | {"STRIDEWISE_CACHE_DIR": str(tmp_path / name)}
        subprocess.run([sys.executable, f"{name}.py"], cwd=tmp_path, env=environment, check=True)
