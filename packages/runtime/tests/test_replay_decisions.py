"""When a graph is captured and replayed. The GPU is a stand-in, and the tensors are on the CPU."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from scheduled_by_hand import launch, vector
from stridewise_ir import Buffer, DType, InterpreterTarget, Program, View
from stridewise_runtime import build, replay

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


def test_a_graph_is_not_replayed_under_other_switches_of_cudnn(events, workload):
    run, args = warmed(workload, events)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        run(list(args))
    assert events[-1] == "run"


def test_outputs_are_not_allocated_early_for_a_graph_that_the_device_bounds(events, workload):
    def program(args, allocate=replay.empty_cuda):
        events.append("run")
        return [allocate((1 << 21,), (1,), torch.float32)]

    run = replay.with_cuda_graphs(program, replace(workload, traffic=1 << 40), False)
    for _ in range(4):
        run([torch.ones(3, 8)[:, :5], torch.ones(24)])
    assert events == ["run", "allocate"] * 4
