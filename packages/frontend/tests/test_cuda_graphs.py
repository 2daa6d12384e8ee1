"""Each kind of graph is called often enough to be captured and replayed, and every call is compared with eager."""

import copy
import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stridewise_runtime import driver, pools, recording, replay

pytestmark = pytest.mark.gpu
CALLS = 10


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """The graphs that were replayed, in order."""
    torch.manual_seed(0)
    torch._dynamo.reset()
    seen, original = [], recording.Recording.replay
    monkeypatch.setattr(recording.Recording, "replay", lambda *args: (seen.append(id(args[0])), original(*args))[1])
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield seen


def randn(*shape, **settings):
    return torch.randn(shape, device="cuda", **settings)


def always(function, **settings):
    return torch.compile(function, backend="stridewise", fullgraph=True, mode="reduce-overhead", **settings)


def close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_stride=True)


def layers(x, w):
    for _ in range(4):
        x = (x + x @ w).tanh()
    return x


@pytest.mark.parametrize(("options", "replayed"), [(None, True), ({"cudagraphs": False}, False)])
def test_a_launch_bound_graph_is_replayed_by_default_and_earlier_outputs_stay(replays, options, replayed):
    compiled, w = torch.compile(layers, backend="stridewise", options=options), randn(16, 16) / 4
    inputs = [randn(4, 16) for _ in range(CALLS)]
    close([compiled(x, w) for x in inputs], [layers(x, w) for x in inputs])
    assert bool(replays) == replayed


def test_scaled_products_of_float8_are_replayed(replays):
    def linear(x, weight, scale):
        small = x.to(torch.float8_e4m3fn)
        return torch._scaled_mm(small, weight.t(), scale, scale, out_dtype=torch.bfloat16).relu()

    compiled, weight, scale = always(linear), randn(48, 64).to(torch.float8_e4m3fn), randn().abs()
    inputs = [randn(32, 64) for _ in range(CALLS)]
    close([compiled(x, weight, scale) for x in inputs], [linear(x, weight, scale) for x in inputs])
    assert replays


def test_the_body_of_a_loop_is_replayed(replays):
    def loop(x, w):
        start = torch.zeros((), dtype=torch.int64, device="cuda")
        return torch.while_loop(lambda turn, _: turn < CALLS, lambda turn, x: (turn + 1, layers(x, w)), (start, x))[1]

    x, w = randn(4, 16), randn(16, 16) / 16
    expected = x
    for _ in range(CALLS):
        expected = layers(expected, w)
    compiled = always(loop)
    close([compiled(x, w) for _ in range(3)], [expected] * 3)
    assert replays


def test_a_graph_that_the_device_bounds_is_not_captured_by_default(replays):
    compiled, x = torch.compile(lambda x: x.tanh(), backend="stridewise"), randn(1 << 24)
    for _ in range(CALLS):
        close(compiled(x), x.tanh())
    assert not replays


def test_weights_that_change_or_move_are_noticed(replays):
    compiled, x, w = always(layers), randn(4, 16), randn(16, 16) / 4
    held = []
    for call in range(4 * CALLS):
        if call % CALLS == CALLS - 1:
            held.append(w.data)
            w.data = w.data.flip(0)
        w.mul_(0.99)
        close(compiled(x, w), layers(x, w))
    assert len(replays) > 2 * CALLS


def test_outputs_keep_their_aliases_and_inputs_may_be_any_view(replays):
    def function(x, row, ids):
        y = (x * row).t() + 1
        return y, y[1:], x[2], y > 1, ids + 1, y.view(torch.int32), y[:0]

    compiled, pool = always(function), randn(400)
    calls = [(pool[n : n + 96].view(6, 16)[:, ::2], randn(8).expand(6, 8), randn(3).long()) for n in range(CALLS)]
    for call, outputs in [(call, compiled(*call)) for call in calls]:
        close(outputs, function(*call))
        assert outputs[1].data_ptr() == outputs[0][1:].data_ptr()
        assert outputs[2].data_ptr() == call[0][2].data_ptr()
    assert replays


def test_large_outputs_are_written_in_place_and_never_overwritten(replays):
    compiled, x = always(lambda x: (x.tanh(), x[0] + 1)), randn(2048, 1024)
    kept = []
    for call in range(3 * CALLS):
        x.add_(0.01)
        outputs = compiled(x)
        assert torch.allclose(outputs[0], x.tanh(), atol=1e-5)
        if call % CALLS == CALLS - 1:
            kept.append((outputs, (x.tanh(), x[0] + 1)))
        del outputs
    for outputs, expected in kept:
        close(outputs, expected)
    assert replays


def test_inputs_are_mutated_once_a_call_and_a_later_overlap_is_refused(replays):
    def function(state, step):
        return state.add_(step).sum()

    compiled, memory = always(function), randn(64)
    state, twin = memory[:32], memory[:32].clone()
    for step in [randn(32) for _ in range(CALLS)]:
        close((compiled(state, step), state), (function(twin, step), twin))
    assert replays
    with pytest.raises(RuntimeError, match="a single memory location"):
        compiled(state, memory[8:40])


def test_python_floats_and_cpu_scalars_are_noticed(replays):
    def function(x, rate, shift):
        return x * (1 - rate) + shift

    compiled, x = always(function), randn(33)
    for rate, shift in [(0.1, 1.0), *[(0.2, 1.0)] * 5, *[(0.3, 1.0)] * 5, *[(0.3, 2.0)] * 5, (0.2, 1.0)]:
        close(compiled(x, rate, torch.tensor(shift)), function(x, rate, torch.tensor(shift)))
    assert replays


def test_random_numbers_advance_and_follow_the_seed(replays):
    def draws(compiled):
        torch.manual_seed(3)
        return torch.stack([torch.cat([compiled(x), torch.rand_like(x)]) for _ in range(CALLS)])

    x = torch.ones(256, device="cuda")
    plain = draws(torch.compile(lambda x: F.dropout(x), backend="stridewise", options={"cudagraphs": False}))
    compiled = always(lambda x: F.dropout(x))
    assert torch.equal(draws(compiled), plain)
    assert torch.equal(draws(compiled), plain)
    assert len(plain[:, :256].unique(dim=0)) == CALLS
    assert replays


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 5e-2)])
def test_training_with_two_forward_passes_in_flight(replays, dtype, tolerance):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolve, self.project = nn.Conv2d(2, 2, 1), nn.Linear(32, 32)

        def forward(self, x):
            y = self.project(self.convolve(x)).tanh()
            return F.scaled_dot_product_attention(y, y, y).square().mean()

    model = Block().to("cuda", dtype)
    compiled = always(model)
    for _ in range(2 * CALLS):
        a, b = randn(2, 2, 16, 32, dtype=dtype), randn(2, 2, 16, 32, dtype=dtype)
        actual, expected = (torch.autograd.grad(f(a) + 2 * f(b), list(model.parameters())) for f in (compiled, model))
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance / 10)
    assert len(set(replays)) >= 2


def test_only_recurring_shapes_are_captured(replays):
    compiled, w = always(layers, dynamic=True), randn(16, 16) / 4
    for x in [randn(rows, 16) for rows in range(2, 12)]:
        close(compiled(x, w), layers(x, w))
    assert not replays
    for x in [randn(rows, 16) for rows in (3, 5) * CALLS]:
        close(compiled(x, w), layers(x, w))
    assert len(set(replays)) == 2


def test_nothing_is_captured_beyond_the_cap(replays, monkeypatch):
    monkeypatch.setitem(replay._MEMORY_SHARE, True, 0)
    compiled, x, w = always(layers), randn(4, 16), randn(16, 16) / 4
    for _ in range(CALLS):
        close(compiled(x, w), layers(x, w))
    assert not replays


@pytest.mark.parametrize("function", [lambda x: x[x > 0].sum(), lambda x: x.tanh().cpu() + 1], ids=["mask", "cpu"])
def test_a_graph_that_waits_for_the_device_is_not_captured(replays, function):
    compiled, x = always(function), randn(32)
    for _ in range(CALLS):
        close(compiled(x.neg_()), function(x))
    assert not replays


def test_inside_a_capture_of_the_users():
    compiled, x, w = always(layers), randn(4, 16), randn(16, 16) / 4
    for _ in range(CALLS):
        compiled(x, w)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = compiled(x, w)
    for _ in range(3):
        x.copy_(randn(4, 16))
        graph.replay()
        close((out, compiled(x, w)), (layers(x, w),) * 2)
    del graph
    torch.cuda.empty_cache()
    close(compiled(x, w), layers(x, w))


@pytest.mark.parametrize("own_stream", [False, True])
def test_several_threads(replays, own_stream):
    def work(inputs):
        with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
            outputs = [compiled(x, w) for x in inputs]
            torch.cuda.current_stream().synchronize()
        return outputs

    # Not with fullgraph: in torch 2.11, threads race on a global switch of that, and leave Dynamo skipping frames.
    compiled, w = torch.compile(layers, backend="stridewise", mode="reduce-overhead"), randn(16, 16) / 4
    batches = [[randn(4, 16) for _ in range(5 * CALLS)] for _ in range(4)]
    compiled(batches[0][0], w)
    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(work, batches))
    close(results, [[layers(x, w) for x in inputs] for inputs in batches])
    assert replays


def test_frozen_weights_in_inference_mode(replays):
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.ReLU()).cuda().eval()
    twin, x = copy.deepcopy(model), randn(1, 3, 4, 4)
    compiled = torch.compile(lambda x: model(x), backend="stridewise", options={"freezing": True, "cudagraphs": True})
    for _ in range(2):
        with torch.inference_mode():
            close([compiled(x) for _ in range(CALLS)], [model(x)] * CALLS)
        twin[0].reset_parameters()
        model.load_state_dict(twin.state_dict())
    assert len(replays) > CALLS


def test_a_capture_that_breaks_leaves_the_results_right(replays, monkeypatch, caplog):
    def begin_and_disturb(stream):
        begin(stream)
        driver._library().cuCtxSynchronize()

    begin = driver.Stream.begin_capture
    with monkeypatch.context() as patches:
        patches.setattr(driver.Stream, "begin_capture", begin_and_disturb)
        for function in torch.tanh, lambda x: x @ x:
            compiled, x = always(function), randn(8, 8)
            for _ in range(CALLS):
                close(compiled(x.copy_(randn(8, 8))), function(x))
    assert "capture failed" in caplog.text
    assert not replays
    assert_right(always(layers))
    assert replays


def assert_right(compiled):
    """Of `layers`, among tensors that would take any memory which a graph had let go."""
    w = randn(16, 16) / 4
    for _ in range(2 * CALLS):
        x, others = randn(4, 16), [torch.full((128,), 7.0, device="cuda") for _ in range(32)]
        close(compiled(x, w), layers(x, w))
        assert torch.stack(others).eq(7).all()


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "CUDNN_ATTENTION", "EFFICIENT_ATTENTION"])
@pytest.mark.parametrize("fallback_random", [False, True])
def test_training_draws_the_same_numbers_with_and_without_graphs(replays, backend, fallback_random):
    def function(x):
        with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend)):
            for _ in range(2):
                y = F.dropout(x.tanh())
                x = F.scaled_dot_product_attention(y, y, y, dropout_p=0.5)
        return x + 1

    def steps(cudagraphs):
        options = {"cudagraphs": cudagraphs, "fallback_random": fallback_random}
        compiled = torch.compile(function, backend="stridewise", options=options, fullgraph=True)
        torch.manual_seed(3)
        for _ in range(2 * CALLS):
            y = compiled(x)
            yield y.detach(), *torch.autograd.grad(y.sum(), x), torch.cuda.get_rng_state()

    x = randn(2, 2, 64, 64, dtype=torch.float16, requires_grad=True)
    close(list(steps(True)), list(steps(False)), 5e-3)
    assert replays or backend == "EFFICIENT_ATTENTION"


def test_two_streams_draw_different_masks(replays):
    compiled, x, w = always(lambda x, w: F.dropout(layers(x, w) * 0 + 1)), randn(64, 64), randn(64, 64)
    streams, masks = [torch.cuda.Stream(), torch.cuda.Stream()], []
    for _ in range(CALLS):
        torch.cuda.synchronize()
        for stream in streams:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(4_000_000)
                masks.append(compiled(x, w))
    torch.cuda.synchronize()
    assert len(torch.stack(masks).unique(dim=0)) == len(masks)
    assert len(set(replays)) == 2


@pytest.mark.parametrize(
    "work",
    [
        lambda: torch.rand(8, device="cuda").sum().item(),
        torch.cuda.synchronize,
        torch.accelerator.synchronize,
        lambda: (torch.empty(1 << 23, device="cuda").shape, torch.cuda.empty_cache()),
        lambda: torch.ones(1 << 12).pin_memory().to("cuda", non_blocking=True),
    ],
    ids=["draw", "synchronise", "synchronise_accelerator", "empty_cache", "pin"],
)
def test_another_thread_does_not_notice_captures(replays, caplog, work):
    def keep_working():
        while not done.wait(1e-4):
            work()

    compiled, w, done = torch.compile(layers, backend="stridewise", dynamic=True), randn(16, 16) / 4, threading.Event()
    with ThreadPoolExecutor(1) as threads:
        other = threads.submit(keep_working)
        try:
            for x in [randn(rows, 16) for rows in range(20, 32)]:
                close([compiled(x, w) for _ in range(CALLS)], [layers(x, w)] * CALLS)
        finally:
            done.set()
        other.result()
    assert replays
    assert "capture failed" not in caplog.text


def test_a_switch_of_cublas_is_noticed(replays):
    compiled, x, w = always(lambda x, w: x @ w), randn(64, 4096).half(), randn(4096, 256).half()
    for accumulates in True, False:
        torch.backends.cuda.matmul.allow_fp16_accumulation = accumulates
        try:
            close([compiled(x, w) for _ in range(CALLS)], [x @ w] * CALLS, 0)
        finally:
            torch.backends.cuda.matmul.allow_fp16_accumulation = False
    assert len(set(replays)) == 2


def test_workspaces_may_be_cleared(replays):
    def function(x, w, bias):
        return x @ w + F.linear(x, w.t(), bias).tanh()

    args = randn(16, 16384), randn(16384, 16) / 128, randn(16)  # so deep that cuBLAS needs its workspace
    for priority in [0, -1] * 32:
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream(priority=priority)):
            function(*args)
    compiled, expected = always(function), function(*args)
    for _ in range(CALLS):
        compiled(*args)
    torch.cuda.synchronize()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    others = [torch.full((1 << 23,), 7.0, device="cuda") for _ in range(70)]
    close(compiled(*args), expected, 1e-3)
    assert all(other.eq(7).all() for other in others)
    assert replays


def test_memory_comes_back_when_the_graphs_go(replays):
    def held_after_a_model():
        with torch.cuda.stream(stream):
            compiled, x, w = always(lambda x, w: F.linear(x, w, w[0]).tanh() @ w), randn(512, 512), randn(512, 512)
            for _ in range(CALLS):
                compiled(x, w)
        del compiled, x, w
        torch._dynamo.reset()
        gc.collect()
        torch.cuda.empty_cache()
        assert (0, stream.cuda_stream) not in pools.Pool._pools
        return torch.cuda.memory_reserved()

    stream = torch.cuda.Stream()
    first = held_after_a_model()
    assert max(held_after_a_model() for _ in range(2)) <= first
    assert replays


def test_a_memory_pool_of_the_users_gets_the_outputs_and_keeps_no_graph(replays):
    compiled, x, w, pool = always(layers), randn(4, 16), randn(16, 16) / 4, torch.cuda.MemPool()
    expected = layers(x, w)
    with torch.cuda.use_mem_pool(pool):
        outputs = [compiled(x, w) for _ in range(CALLS)]
    close(outputs, [expected] * CALLS)
    assert all(any(0 <= y.data_ptr() - s["address"] < s["total_size"] for s in pool.snapshot()) for y in outputs)
    del outputs, pool
    torch.cuda.empty_cache()
    close([compiled(x, w) for _ in range(2 * CALLS)], [expected] * 2 * CALLS)
    assert replays


def test_nothing_is_captured_while_torch_caches_no_memory(replays):
    torch.cuda.memory.caching_allocator_enable(False)
    try:
        assert_right(always(layers))
    finally:
        torch.cuda.memory.caching_allocator_enable(True)
    assert not replays


@pytest.mark.parametrize("setting", ["backend:cudaMallocAsync", "expandable_segments:True"])
def test_other_allocators(setting):
    program = "from test_cuda_graphs import *; assert_right(always(layers))"
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": setting}
    subprocess.run([sys.executable, "-c", program], check=True, env=environment, cwd=os.path.dirname(__file__))


def test_operators_that_aten_runs_faster_are_replayed(replays):
    def function(x, counts, labels):
        repeated = counts.repeat_interleave(counts, output_size=6)
        bags = F.embedding_bag(repeated, x, counts.cumsum(0) - counts, mode="max")
        return bags, torch.nonzero_static(x > 1, size=9), F.multilabel_margin_loss(x, labels)

    compiled = always(function)
    for _ in range(CALLS):
        arguments = randn(4, 40), torch.randperm(4, device="cuda"), torch.randint(-1, 40, (4, 40), device="cuda")
        close(compiled(*arguments), function(*arguments))
    assert replays
