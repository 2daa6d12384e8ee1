"""The option `verify` finds a planted fault, and finds none where there is none."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from planted_fault import FaultyNumba, FaultyTriton
from stridewise import VerificationError


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    torch._dynamo.reset()
    torch.manual_seed(0)
    return request.param


def verified(function, dynamic=None, **options):
    options |= {"verify": True}
    return torch.compile(function, backend="stridewise", fullgraph=True, dynamic=dynamic, options=options)


def faulty(function, device):
    return verified(function, target=FaultyNumba if device == "cpu" else FaultyTriton)


def three_stages(x):
    first = x.softmax(1).sort().values
    second = (first * 3).sin()
    return second.sort().values + 1


def test_a_fault_is_named_with_its_line_and_a_script_reproduces_it(device):
    with pytest.raises(VerificationError) as raised:
        faulty(three_stages, device)(torch.randn(4, 33, device=device))
    message = str(raised.value)
    assert "kernel mul_sin of the inference graph" in message
    assert f"test_verify.py:{three_stages.__code__.co_firstlineno + 2}: second = (first * 3).sin()" in message
    script = Path(message.rpartition("run: python ")[2])
    assert "aten.sin" in script.read_text() and "aten.sort" not in script.read_text()
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    result = subprocess.run(
        [sys.executable, script], capture_output=True, text=True, env=os.environ | {"PYTHONPATH": path}
    )
    assert "VerificationError: the kernel mul_sin" in result.stderr


def test_a_fault_in_the_backward_pass(device):
    loss = faulty(lambda x: x.cos().sum(), device)(torch.randn(9, device=device, requires_grad=True))
    with pytest.raises(VerificationError, match=r"(?s)backward graph.*x\.cos\(\)"):
        loss.backward()


def test_a_fault_in_the_update_of_an_input(device):
    with pytest.raises(VerificationError, match=r"x\[1\]\.sin_\(\)"):
        faulty(lambda x: x[1].sin_().sum() * 0, device)(torch.randn(3, 9, device=device))


def test_a_fault_that_only_later_inputs_show(device):
    compiled = faulty(lambda x: torch.where(x > 5, x.sin(), x), device)
    x = torch.rand(100, device=device)
    assert_close(compiled(x), x)
    x[77] = 6
    with pytest.raises(VerificationError, match=r"1 of 100 elements .* At \[77\]"):
        compiled(x)


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, True), (torch.bfloat16, False)])
def test_sound_training_passes_and_gives_the_usual_results(device, dtype, dynamic):
    def step(compile):
        torch.manual_seed(1)
        layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.GELU(), nn.Dropout(), nn.Flatten(), nn.Linear(128, 5)
        model = nn.Sequential(*layers).to(device, dtype)
        x, labels = torch.randn(4, 3, 6, 6).to(device, dtype), torch.randint(5, (4,)).to(device)
        loss = compile(lambda x, labels: F.cross_entropy(model(x), labels), dynamic=dynamic)(x, labels)
        loss.backward()
        return loss, model.state_dict(), [p.grad for p in model.parameters()]

    def plain(function, dynamic):
        return torch.compile(function, backend="stridewise", dynamic=dynamic)

    assert_close(step(verified), step(plain))


def test_a_last_bit_that_a_step_magnifies_is_no_fault(device):
    def function(x):
        return (x.exp().log() - x).sign(), (x.softmax(1).sum(1) * 8).floor()

    signs, eights = verified(function)(torch.randn(64, 100, device=device))
    assert signs.abs().max() <= 1 and set(eights.tolist()) <= {7, 8}


def test_long_sums_are_no_fault(device):
    def function(x, a, b):
        return x.mean(), a @ b

    x, a, b = torch.full((1_000_000,), 0.7), torch.randn(4, 50_000), torch.randn(50_000, 12)
    mean, _ = verified(function)(x.to(device), a.to(device), b.to(device))
    assert mean.item() == pytest.approx(0.7, rel=1e-5)
