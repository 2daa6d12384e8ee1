"""When a graph is captured and replayed. The GPU is a stand-in, and the tensors are on the CPU."""

import gc
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from scheduled_by_hand import launch, vector
from stridewise_ir import Assert, Buffer, DType, HostOp, InterpreterTarget, Invoke, Program, View
from stridewise_runtime import build, load, pools, replay

GPU = "cuda:0"


@pytest.fixture
def events(monkeypatch):
    seen = []

    def record(*_):
        seen.append("capture")
        return SimpleNamespace(replay=lambda *_: seen.append("replay"))

    def allocate(shape, strides, dtype):
        seen.append("allocate")
        return torch.empty_strided(shape, strides, dtype=dtype)

    for name, value in {"current_device": 0, "current_stream": 0, "is_capturing": False}.items():
        monkeypatch.setattr(replay._torch, name, lambda *_, value=value: value)
    properties = SimpleNamespace(multi_processor_count=132, total_memory=1 << 36)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(replay, "Pool", SimpleNamespace(of=lambda *_: None, bytes_on=lambda _: 0))
    monkeypatch.setattr(replay, "Recording", record)
    monkeypatch.setattr(replay, "empty_cuda", allocate)
    return seen


@pytest.fixture
def workload():
    """Of a program that overwrites a donated input with padded rows."""
    rows, x = Buffer("rows", DType.FLOAT32, (3, 5), (8, 1), GPU), vector("x", 24, device=GPU)
    step = launch(abs, View(rows, (24,), (1,), 0, DType.FLOAT32), x)
    return build(Program((rows, x), (step,), ()), {GPU: InterpreterTarget()}, unguarded=[0], donated=[0]).workload


def warmed(workload, events):
    run = replay.with_cuda_graphs(lambda *_: events.append("run"), workload, True)
    args = [torch.ones(3, 8)[:, :5], torch.ones(24)]
    for _ in range(4):
        run(list(args))
    assert events == ["run", "run", "run", "capture", "replay"]
    return run, args


def test_a_graph_that_writes_a_last_gap_is_not_replayed_on_a_tensor_without_one(events, workload):
    run, args = warmed(workload, events)
    run([torch.empty_strided((3, 5), (8, 1)), args[1]])
    assert events[-1] == "run"


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (torch.backends.cudnn, "enabled", False),
        (torch.backends.cudnn, "deterministic", True),
        (torch.backends.cudnn, "benchmark", True),
        (torch.backends.cudnn.conv, "fp32_precision", "ieee"),
        (torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        (torch.backends.cuda.matmul, "allow_fp16_accumulation", True),
        (torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction", False),
        (torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", False),
        (torch.utils.deterministic, "fill_uninitialized_memory", False),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_graph_is_not_replayed_under_other_switches(events, workload, owner, name, value):
    run, args = warmed(workload, events)
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        run(list(args))
    finally:
        setattr(owner, name, before)
    run(list(args))
    assert events[-2:] == ["run", "replay"]


def test_a_capture_at_a_wrong_moment_is_tried_again_ever_more_seldom(events, workload, monkeypatch):
    def refuse(*_):
        events.append("refused")
        raise pools.NotNow

    run = replay.with_cuda_graphs(lambda *_: None, workload, True)
    args = [torch.ones(3, 8)[:, :5], torch.ones(24)]
    with monkeypatch.context() as patches:
        patches.setattr(replay.Pool, "of", refuse)
        for _ in range(16):
            run(list(args))
    for _ in range(2):
        run(list(args))
    assert events == ["refused"] * 3 + ["capture", "replay"]


@pytest.mark.parametrize("allocator", ["cudaMallocAsync", "pluggable"])
def test_only_torchs_own_allocator_is_trusted(monkeypatch, allocator):
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: allocator)
    with pytest.raises(pools.NotNow, match=allocator):
        pools.Pool.of(0, 0)


def test_a_thread_that_synchronises_waits_for_the_end_of_a_capture(monkeypatch):
    order = []
    monkeypatch.setattr(torch._C, "_cuda_synchronize", lambda: order.append("synchronise"), raising=False)
    original, thread = torch._C._cuda_synchronize, threading.Thread(target=lambda: torch._C._cuda_synchronize())
    with pools.undisturbed():
        assert not gc.isenabled()
        thread.start()
        thread.join(0.05)
        order.append("capture")
    thread.join()
    assert order == ["capture", "synchronise"]
    assert torch._C._cuda_synchronize is original
    assert gc.isenabled()


def test_no_capture_begins_while_a_thread_synchronises(monkeypatch):
    entered, device = threading.Event(), threading.Lock()
    monkeypatch.setattr(torch._C, "_cuda_synchronize", device.acquire, raising=False)
    thread = threading.Thread(target=lambda: (entered.set(), torch._C._cuda_synchronize()))
    with device:
        thread.start()
        entered.wait()
        thread.join(0.05)
        with pytest.raises(pools.NotNow, match="synchronising"), pools.undisturbed():
            pass
    thread.join()


def test_a_graph_that_mostly_draws_is_not_captured_by_default(events, workload):
    def program(*_):
        events.append("run")

    for draws in 10, 1:
        events.clear()
        run = replay.with_cuda_graphs(program, replace(workload, calls=10, draws=draws), False)
        for _ in range(4):
            run([torch.ones(3, 8)[:, :5], torch.ones(24)])
        assert ("replay" in events) == (draws == 1)


def test_outputs_are_not_allocated_early_for_a_graph_that_the_device_bounds(events, workload):
    def program(args, allocate=replay.empty_cuda):
        events.append("run")
        return [allocate((1 << 21,), (1,), torch.float32)]

    run = replay.with_cuda_graphs(program, replace(workload, traffic=1 << 40), False)
    for _ in range(4):
        run([torch.ones(3, 8)[:, :5], torch.ones(24)])
    assert events == ["run", "allocate"] * 4


def test_a_rocm_build_of_torch_captures_nothing(monkeypatch, events, workload):
    assert replay.with_cuda_graphs(list, workload, always=True) is not list
    monkeypatch.setattr(torch.version, "hip", "7.1")
    assert replay.with_cuda_graphs(list, workload, always=True) is list


def invoking(*checks):
    a, b, x, y = (vector(name, device=GPU) for name in "abxy")
    body = Program((a,), (*(check(a) for check in checks), launch(abs, b, a)), (b.whole,))
    step = Invoke("region", (x.whole,), results=[y], bodies=(body,))
    return build(Program((x,), (step,), (y.whole,)), {GPU: InterpreterTarget()})


@pytest.mark.parametrize(("capture", "expected"), [("always", ["capture", "replay"]), ("never", [])])
def test_a_body_is_replayed_though_its_caller_is_not(events, monkeypatch, capture, expected):
    artefact = invoking()
    assert artefact.workload is None and list(artefact.bodies) == ["function"]

    def record(pool, run, args, *_):
        events.append("capture")
        return SimpleNamespace(replay=lambda args, _: events.append("replay") or run(args))

    monkeypatch.setattr(replay, "Recording", record)
    stand_ins = {"empty_cuda": lambda *layout: torch.empty(8), "current_device": lambda: 0, "current_stream": int}
    run = load(replace(artefact, names=artefact.names | stand_ins), {GPU: InterpreterTarget()}, capture=capture)
    x = -torch.arange(8.0)
    for _ in range(4):
        assert torch.equal(run([x])[0], -x)
    assert [event for event in events if event != "allocate"] == expected


def test_a_body_that_reads_around_an_input_is_not_captured():
    assert not invoking(lambda a: Assert(HostOp.LE(64, HostOp.STORAGE_LEFT(a)), "out of bounds")).bodies
