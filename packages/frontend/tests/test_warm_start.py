"""A stale hit is a wrong result, so each ingredient of the key is changed in turn."""

import contextlib
import functools
import os
import subprocess
import sys
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import stridewise
from stridewise import caches, keys
from stridewise_decomp import table
from stridewise_ir import InterpreterTarget


def scaled(x, y):
    return x * 2 + y


def pair(*shape, **settings):
    return torch.randn(shape, **settings), torch.randn(shape)


def test_a_stored_graph_is_planned_again_for_far_larger_sizes_and_keeps_that_plan(start, monkeypatch):
    small, large = pair(3, 4, requires_grad=True), pair(700, 500, requires_grad=True)
    assert start(scaled, small, dynamic=True) == "miss"
    assert start(scaled, small, large, dynamic=True) == "hit"
    monkeypatch.delattr("stridewise.finishing.schedule")
    assert start(scaled, small, large, dynamic=True) == "hit"


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_hit_neither_traces_nor_compiles(start, monkeypatch, requires_grad):
    call = pair(4, 4, requires_grad=requires_grad)
    assert start(scaled, call) == "miss"
    monkeypatch.delattr("stridewise.pipeline.lower_graph")
    monkeypatch.delattr("torch._functorch.aot_autograd.create_aot_state")
    assert start(scaled, call) == "hit"


OTHER_CALLS = {
    "graph": (lambda x, y: x * 2 - y, pair(4, 4)),
    "number": (lambda x, y: x * 2.0000002 + y, pair(4, 4)),
    "shape": (scaled, pair(4, 5)),
    "strides": (scaled, (torch.randn(4, 4).t(), torch.randn(4, 4))),
    "offset": (scaled, (torch.randn(5, 4)[1:], torch.randn(4, 4))),
    "dtype": (scaled, pair(4, 4, dtype=torch.float64)),
    "gradient": (scaled, pair(4, 4, requires_grad=True)),
    "negation": (scaled, (torch._neg_view(torch.randn(4, 4)), torch.randn(4, 4))),
    "aliasing": (scaled, (shared := torch.randn(4, 4), shared.detach())),
}


@pytest.mark.parametrize("ingredient", OTHER_CALLS)
def test_the_graph_and_its_inputs_are_in_the_key(start, ingredient):
    assert [start(scaled, pair(4, 4)), start(*OTHER_CALLS[ingredient])] == ["miss", "miss"]


@contextlib.contextmanager
def switched(setter, value, usual):
    setter(value)
    try:
        yield
    finally:
        setter(usual)


SWITCHES = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "grad mode": torch.no_grad,
    "inference mode": torch.inference_mode,
    "default dtype": lambda: switched(torch.set_default_dtype, torch.float64, torch.float32),
    "determinism": lambda: switched(torch.use_deterministic_algorithms, True, False),
    "precision": lambda: switched(torch.set_float32_matmul_precision, "high", "highest"),
    "attention": lambda: sdpa_kernel(SDPBackend.MATH),
    "half accumulation": lambda: switched(torch._C._set_cublas_allow_fp16_accumulation, True, False),
    "NNPACK": lambda: torch.backends.nnpack.flags(enabled=False),
    "shapes": lambda: torch.fx.experimental._config.patch(backed_size_oblivious=True),
    "Dynamo": lambda: torch._dynamo.config.patch(capture_scalar_outputs=True),
    "environment": lambda: patch.dict(os.environ, TORCH_LINALG_PREFER_CUSOLVER="1"),
    "saved tensors": torch.autograd.graph.save_on_cpu,
    "partitioner": lambda: torch._functorch.config.patch(activation_memory_budget=0.5),
}


@pytest.mark.parametrize("ingredient", SWITCHES)
def test_torchs_switches_are_in_the_key(start, ingredient):
    call = pair(4, 4)
    assert start(scaled, call) == "miss"
    with SWITCHES[ingredient]():
        assert [start(scaled, call), start(scaled, call)] == ["miss", "hit"]


@pytest.mark.parametrize(
    "options", [{"pad_strides": False}, {"freezing": True}, {"fallback_random": True}, {"target": "numba"}], ids=str
)
def test_the_options_are_in_the_key(start, options):
    assert [start(scaled, pair(4)), start(scaled, pair(4), **options)] == ["miss", "miss"]


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (InterpreterTarget, "fingerprint", "another processor, or another version of a target's library"),
        (InterpreterTarget, "traits", replace(InterpreterTarget.traits, rows_to_fill=1)),
        (keys, "source_digest", lambda: "edited"),
        (torch.version, "git_version", "another build"),
    ],
)
def test_the_machine_our_source_and_the_libraries_are_in_the_key(start, monkeypatch, owner, name, value):
    assert start(scaled, pair(4)) == "miss"
    monkeypatch.setattr(owner, name, value)
    assert start(scaled, pair(4)) == "miss"


def test_any_edit_changes_the_digest_of_the_source(tmp_path):
    (tmp_path / "inner").mkdir()
    digests = set()
    for name, text in [("a.py", "1"), ("a.py", "2"), ("inner/b.py", ""), ("inner/c.py", "")]:
        (tmp_path / name).write_text(text)
        digests.add(caches.digest_of_folders([tmp_path]))
    assert len(digests) == 4


def test_constants_and_subgraphs_are_in_the_key(start):
    def function(value, factor):
        def branching(x):
            return torch.cond(x.sum() > 0, lambda x: x * factor, lambda x: x.sin(), (x + constant(),))

        constant = torch.compiler.assume_constant_result(lambda: torch.full((4,), value))
        return branching

    call = (torch.rand(4),)
    settings = (1.0, 2), (3.0, 2), (1.0, 5), (1.0, 2)
    assert [start(function(*setting), call) for setting in settings] == ["miss", "miss", "miss", "hit"]


def test_a_hit_serves_other_sizes_and_restores_the_guards(start):
    def function(x):
        return x[:8] * 2  # tracing may guard on which is shorter

    calls = [(torch.randn(n),) for n in (5, 20, 6, 30)]
    cold = start(function, *calls, dynamic=True)
    assert start(function, *reversed(calls), dynamic=True) == cold.replace("miss", "hit")


def test_a_hit_has_both_versions_of_a_graph_with_short_rows(start):
    def function(x):
        return x.square().sum(1)

    calls = [(torch.randn(5000, 3),), (torch.randn(20, 70),)]
    assert [start(function, *calls, dynamic=True) for _ in range(2)] == ["miss", "hit"]


def test_a_float_that_changes_is_not_stale(start):
    def function(x, slope):
        return F.leaky_relu(x, slope) * slope

    x = torch.randn(9)
    for slopes in (0.1, 0.2, 0.3), (0.4, 0.5, 0.2):
        assert start(function, *((x, slope) for slope in slopes), dynamic=True)


def test_what_dynamo_assumed_of_a_float_is_in_the_key(start):
    def function(x, scale):
        return x.sum(int(scale)) * scale

    calls = [(torch.randn(4, 4, 4), scale) for scale in (0.5, 1.5, 2.5)]
    assert "hit" not in start(function, *calls, dynamic=True)
    assert start(function, *reversed(calls), dynamic=True)


def test_the_dtype_of_a_gradient_is_in_the_key(start):
    x, y = pair(4, requires_grad=True)
    assert start(scaled, (x, y)) == "miss"
    x.grad_dtype = torch.float64
    assert "hit" not in start(scaled, (x, y))


@pytest.mark.parametrize("target", ["interpreter", "numba"])
@pytest.mark.parametrize("modes", [(True, False), (False, True)])
def test_stored_code_serves_either_denormal_mode(start, modes, target):
    def function(x):
        return x.clamp(min=1e-40).log() + 0, x * 1e-40 * 1e38

    said = []
    for flushes in modes:
        with switched(torch.set_flush_denormal, flushes, False):
            said.append(start(lambda x: torch.cat(function(x)), (torch.arange(8.0),), target=target))
            assert (torch.tensor(1e-30) * 1e-10 == 0) == flushes
    assert said == ["miss", "hit"]


def test_a_setting_that_a_later_torch_adds_enters_the_key_or_stops_storing(start, monkeypatch):
    assert start(scaled, pair(4)) == "miss"
    monkeypatch.setattr(torch._C, "_set_novelty", print, raising=False)
    assert start(scaled, pair(4)) == "not stored"
    novelty = [0]
    monkeypatch.setattr(torch._C, "_get_novelty", lambda: novelty[0], raising=False)
    assert [start(scaled, pair(4)), start(scaled, pair(4))] == ["miss", "hit"]
    novelty[0] = 1
    assert start(scaled, pair(4)) == "miss"


def test_what_differs_between_the_runs_of_a_job_is_not_in_the_key(start, monkeypatch):
    assert start(scaled, pair(4)) == "miss"
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "another")
    with switched(torch.set_num_threads, 1, torch.get_num_threads()):
        assert start(scaled, pair(4)) == "hit"


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs) * 2)


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "said"),
    [
        (F, "softmax", doubled, "not stored"),
        (F, "softmax", lambda function: torch.enable_grad()(doubled(function)), "not stored"),
        (F, "softmax", lambda _: F.softmin, "miss"),
        (F, "_in_projection_packed", lambda f: lambda *args: [x * 2 for x in f(*args)], "not stored"),
        (torch, "bmm", doubled, "not stored"),
        (torch.Tensor, "contiguous", doubled, "not stored"),
        (torch, "load", doubled, "hit"),
    ],
)
def test_a_function_that_tracing_looks_up_is_torchs_own(start, monkeypatch, owner, name, replacement, said):
    attention, call = torch.nn.MultiheadAttention(8, 2), (torch.randn(3, 1, 8, requires_grad=True),)

    def function(x):
        return attention(x, x, x)[0]

    assert start(function, call) == "miss"
    with monkeypatch.context() as replaced:
        replaced.setattr(owner, name, replacement(getattr(owner, name)))
        assert start(function, call) == said
    assert start(function, call) == "hit"


def test_a_replaced_gradient_is_never_taken_from_the_store(start):
    class Straight(torch.autograd.Function):
        forward = staticmethod(lambda _, x: (x + 0.5).floor())
        backward = staticmethod(lambda _, gradient: gradient)

    call = (torch.randn(4, requires_grad=True),)
    assert start(lambda x: x.round(), call) == "miss"
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("round", Straight.apply, "AutogradCPU")
        torch.ops.aten.round.default._dispatch_cache.clear()  # as in a new process
        assert start(lambda x: x.round(), call) == "not stored"
    assert start(lambda x: x.round(), call) == "hit"


def test_the_work_of_a_function_mode_is_in_the_key(start):
    class Subtracting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return (torch.sub if function is torch.add else function)(*args, **(kwargs or {}))

    assert start(lambda x, y: torch.add(x, y), pair(4)) == "miss"
    with Subtracting():
        assert start(lambda x, y: torch.add(x, y), pair(4)) == "miss"


def test_users_code_is_never_taken_from_the_store(start, monkeypatch):
    @torch.library.custom_op("warm_start_tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    call = (torch.randn(4),)
    assert start(lambda x: twice(x), call) == "not stored"
    assert start(lambda x: allowed(x), call) == "not stored"
    monkeypatch.setattr(table, "_USERS", {})
    stridewise.register_decomposition(torch.ops.aten.square.default)(lambda x: x * x)
    assert start(scaled, pair(4)) == "not stored"


@torch.compiler.allow_in_graph
def allowed(x):
    return x + 1


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[:-9] + bytes([data[-9] ^ 4]) + data[-8:]],
    ids=["emptied", "truncated", "flipped"],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(start, damage):
    start(scaled, pair(4))
    for entry in caches.store().entries():
        entry.path.write_bytes(damage(entry.path.read_bytes()))
    assert [start(scaled, pair(4)), start(scaled, pair(4))] == ["miss", "hit"]


def test_a_cache_that_cannot_be_written_costs_one_warning(start, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path / "file"))
    with pytest.warns(UserWarning, match="cannot write its cache") as caught:
        start(scaled, pair(4), pair(5))
    assert sum("cannot write" in str(warning.message) for warning in caught) == 1


SCRIPT = """
import os, sys, torch
if sys.argv[1] == "killed":
    os.replace = lambda *paths: os._exit(9)  # between writing an entry and publishing it
if sys.argv[1] == "warm":
    import stridewise_codegen_numba
    stridewise_codegen_numba.NumbaTarget.prepare = stridewise_codegen_numba.NumbaTarget.compile = None
x = torch.randn(5, 33, requires_grad=True)
results = [f(x, 1) for f in (torch.compile(torch.softmax, backend="stridewise"), torch.softmax)]
torch.testing.assert_close(*((y, torch.autograd.grad(y[:, 0].sum(), x)) for y in results))
assert sys.argv[1] != "warm" or "numba" not in sys.modules
"""


def test_processes_that_race_or_are_killed_leave_a_cache_that_another_can_copy_and_use(tmp_path):
    def process(role, folder):
        script = tmp_path / f"{role}.py"  # with no guard for __main__
        script.write_text(SCRIPT)
        return subprocess.Popen([sys.executable, script, role], env=os.environ | {"STRIDEWISE_CACHE_DIR": str(folder)})

    killed, racer = process("killed", tmp_path / "cache"), process("racing", tmp_path / "cache")
    assert racer.wait() == 0
    assert killed.wait() in (0, 9)  # 0 if the other had stored everything by then
    assert process("warm", (tmp_path / "cache").rename(tmp_path / "moved")).wait() == 0
