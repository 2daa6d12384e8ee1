"""What freezing has computed is dropped when a weight changes, also where no version counter says so."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from stridewise_runtime.frozen import Frozen


class Squashed(nn.Module):
    def __init__(self, size=16):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(size, size))

    def forward(self, x):
        return x @ self.weight[:16, :9].tanh()


class ThroughData(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.sub_(parameter.grad)


def fused(parameters):
    return torch.optim.AdamW(parameters, lr=0.1, fused=True)


def frozen(model):
    torch._dynamo.reset()
    return torch.no_grad()(torch.compile(model, backend="stridewise", options={"freezing": True}))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("make_optimizer", [fused, ThroughData])
def test_an_optimizers_step_is_noticed(make_optimizer, compiled):
    model, x = Squashed(), torch.randn(4, 16)
    evaluate, optimizer = frozen(model), make_optimizer(model.parameters())
    step = torch.compile(optimizer.step, backend="stridewise") if compiled else optimizer.step
    for _ in range(3):
        assert_close(evaluate(x), model(x))
        model(x).sum().backward()
        step()


def test_a_teacher_stays_frozen_while_its_student_learns(monkeypatch):
    setups, prepare = [], Frozen._prepare
    monkeypatch.setattr(Frozen, "_prepare", lambda *args: setups.append(1) or prepare(*args))
    teacher, student, x = frozen(Squashed()), Squashed(), torch.randn(4, 16)
    optimizer = fused(student.parameters())
    for _ in range(3):
        (teacher(x) - student(x)).square().sum().backward()
        optimizer.step()
    assert len(setups) == 1


def test_a_new_weight_in_recycled_memory_is_noticed():
    model, x = Squashed(256), torch.randn(4, 16)
    evaluate, merge = frozen(model), torch.compile(lambda a, b: a + b, backend="stridewise")
    for _ in range(5):
        model.weight = nn.Parameter(merge(*torch.randn(2, 256, 256)))
        assert_close(evaluate(x), model(x))


UNFROZEN = """
import torch
from torch.optim.optimizer import _global_optimizer_post_hooks as hooks
with torch.no_grad():
    torch.compile(torch.nn.Linear(2, 2), backend="stridewise", options={"target": "interpreter"})(torch.ones(2))
assert not hooks
"""


def test_without_freezing_no_hook_is_registered():
    subprocess.run([sys.executable, "-c", UNFROZEN], check=True)
