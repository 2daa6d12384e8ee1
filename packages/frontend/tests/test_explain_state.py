"""`explain` on programs whose state, or compiled parts, lie further away than its arguments."""

import queue
import random

import numpy as np
import pytest
import torch
from torch import nn

import stridewise

QUICK = {"target": "interpreter"}
AVERAGE = torch.zeros(3)


@torch.compiler.disable
def update_average():
    [AVERAGE.add_(1) for _ in range(2)]


def test_a_global_of_a_helper_is_restored():
    stridewise.explain(lambda x: (update_average(), x + 1), torch.ones(3), options=QUICK)
    assert not AVERAGE.any()


def test_an_optimizer_that_a_hook_steps_is_restored():
    model = nn.Linear(3, 3, bias=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    model.weight.register_post_accumulate_grad_hook(
        torch.compiler.disable(lambda _: optimizer.step() or schedule.step())
    )
    stridewise.explain(lambda x: model(x).sum().backward(), torch.ones(3), options=QUICK)
    assert (optimizer.state, optimizer.param_groups[0]["lr"], schedule.last_epoch) == ({}, 0.1, 0)


def test_generators_of_python_and_numpy_are_restored():
    ours, numpys = random.Random(1), np.random.default_rng(1)
    draw = torch.compiler.disable(lambda: ours.random() + numpys.random())
    stridewise.explain(lambda x: x + draw(), torch.ones(3), options=QUICK)
    assert (ours.random(), numpys.random()) == (random.Random(1).random(), np.random.default_rng(1).random())


class Broken(nn.Module):
    def forward(self, x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()


@pytest.mark.parametrize("way", ["forward", "method", "inside"])
def test_parts_that_are_compiled_already_are_in_the_report(way):
    model = function = Broken()
    if way == "forward":
        model.forward = torch.compile(model.forward, backend="eager")
    elif way == "method":
        model.compile(backend="eager")
    else:
        function = nn.Sequential(torch.compile(model, backend="eager"))
    report = stridewise.explain(function, torch.ones(3), options=QUICK)
    assert {total.name for total in report.by_operator} == {"aten.sin", "aten.cos"}


def test_every_call_counts_though_sizes_change():
    def layer(x):
        return x.sin()

    @torch.compiler.disable(recursive=False)
    def loop(batches):
        return list(map(layer, batches))

    report = stridewise.explain(lambda x: loop(x), [torch.ones(size) for size in range(2, 22)], options=QUICK)
    assert [graph.calls for graph in report.graphs] == [1, 19]


def test_a_report_without_graphs_says_so():
    assert "no graph" in str(stridewise.explain(lambda x: x, torch.ones(3)))


def test_a_module_is_restored_whole():
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout())
    model.seen = set()

    def validate(x):
        model.seen.add(len(x))
        return model.eval()(x)

    stridewise.explain(validate, torch.ones(3), options=QUICK)
    assert all(module.training for module in model.modules())
    assert not model.seen


def test_a_loader_and_a_queue_are_not_wound_back():
    batches, waiting = iter(torch.utils.data.DataLoader(torch.arange(6.0), num_workers=1)), queue.Queue()
    waiting.put(torch.zeros(1))
    take = torch.compiler.disable(lambda: (next(batches), waiting.get(), waiting.put(torch.ones(1)))[0])
    stridewise.explain(lambda: take().sin(), options=QUICK)
    assert [x.item() for x in batches] == [1, 2, 3, 4, 5]
    assert waiting.get().item() == 1
