"""Each kind of graph is called often enough to be captured and replayed, and every call is compared with eager."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stridewise_runtime import replay

pytestmark = pytest.mark.gpu
CALLS = 10


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """The graphs that were replayed, in order."""
    torch.manual_seed(0)
    torch._dynamo.reset()
    seen, original = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (seen.append(id(graph)), original(graph))[1])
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
    with pytest.raises(RuntimeError, match="overlap"):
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


DISTURBED = """
import contextlib, pytest, torch
begin = torch.cuda.CUDAGraph.capture_begin
def begin_and_disturb(*args, **kwargs):
    begin(*args, **kwargs)
    torch.cuda.CUDAGraph.capture_begin = begin
    with contextlib.suppress(RuntimeError):
        torch.cuda.synchronize()
torch.cuda.CUDAGraph.capture_begin = begin_and_disturb
compiled, x = torch.compile(torch.tanh, backend="stridewise", mode="reduce-overhead"), torch.randn(8, device="cuda")
with pytest.warns(UserWarning, match="capture failed"):
    for _ in range(6):
        torch.testing.assert_close(compiled(x.copy_(torch.randn_like(x))), x.tanh())
"""


def test_a_disturbed_capture_costs_a_warning():
    subprocess.run([sys.executable, "-c", DISTURBED], check=True)
