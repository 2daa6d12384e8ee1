"""With dynamic shapes, a call that the first plan serves badly gets a plan for its own sizes."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from against_eager import Checker, trainable
from stridewise import finishing, replanning
from stridewise_ir import Buffer, Launch, hint

check, on_cpu = Checker("cpu", {"target": "interpreter"}), Checker("cpu", {})


@pytest.fixture
def plans(monkeypatch, tmp_path, verified):
    """The programs that are scheduled."""
    found, schedule = [], finishing.schedule
    torch._dynamo.reset()
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(finishing, "schedule", lambda *a, **named: found.append(schedule(*a, **named)) or found[-1])
    return found


def test_costly_work_under_broadcasting_is_stored_once_it_would_be_repeated_often(plans):
    calls = [(randn(n), randn(m)) for n, m in [(5, 2), (90, 70), (600, 700), (7, 3), (900, 500), (600, 700)]]
    check(lambda a, b: a.lgamma().tanh()[None] * b[:, None], *calls, dynamic=True, native=False)
    assert [sum(isinstance(step, Launch) for step in plan.steps) for plan in plans] == [1, 2]


def test_weights_that_outweigh_the_rest_keep_the_first_plan(plans):
    layer = torch.nn.Linear(2048, 2048).requires_grad_(False)
    check(lambda x: layer(x).relu(), *[(randn(n, 2048),) for n in (2, 3, 100)], native=False)
    assert len(plans) == 2  # Dynamo's first graph is static


def test_sizes_that_the_host_computes_follow(plans):
    calls = [(randn(1, 1, n, n + 1),) for n in (6, 600)]
    check(lambda x: F.interpolate(x, scale_factor=1.5), *calls, dynamic=True, native=False)
    assert [hint(plan.outputs[0].shape[-2]) for plan in plans] == [9, 900]


@pytest.mark.parametrize("verify", [False, True])
def test_both_passes_of_training_are_planned_again(plans, monkeypatch, verify):
    def function(x, w):
        return F.layer_norm(x @ (w * torch.tensor([1.0, 2.0, 3.0])).tanh(), [3]).sin()

    monkeypatch.setattr(replanning, "_LEAST_BYTES", 0)
    calls = [(trainable(n, 5), trainable(5, 3)) for n in (6, 60, 7)]
    check(function, *calls, dynamic=True, native=False, verify=verify)
    assert len(plans) == 4


def test_the_number_of_plans_is_bounded(plans, monkeypatch):
    monkeypatch.setattr(replanning, "_LEAST_BYTES", 0)
    monkeypatch.setattr(replanning, "_MOST_PLANS", 3)
    check(lambda x: x.cumsum(0), *[(torch.arange(2 * 8**n),) for n in range(5)], dynamic=True, native=False)
    assert len(plans) == 3


def nearest(a, b):
    return (a[:, None] - b).square().sum(-1).amin(1)


def lengths_in(plans):
    lengths = (plan.inputs[[isinstance(x, Buffer) for x in plan.inputs].index(True)].shape[-1] for plan in plans)
    return [length if isinstance(length, int) else "any" for length in lengths]


@pytest.mark.parametrize(
    ("shapes", "lengths"),
    [
        ([(400, 3), (500, 3), (6, 3)], [3]),
        ([(400, 3), (400, 40), (6, 5)], [3, "any"]),
        ([(400, 40), (6, 2), (400, 3), (500, 2)], ["any", 3, 2]),
    ],
)
def test_many_short_rows_get_a_plan_for_their_length(plans, shapes, lengths):
    on_cpu(nearest, *((randn(m, n), randn(90, n)) for m, n in shapes), dynamic=True)
    assert lengths_in(plans) == lengths


def test_the_number_of_fixed_lengths_is_bounded(plans, monkeypatch):
    monkeypatch.setattr(replanning, "_MOST_PLANS_FOR_SHORT_ROWS", 1)
    on_cpu(nearest, *((randn(400, n), randn(90, n)) for n in (2, 3, 2)), dynamic=True)
    assert lengths_in(plans) == [2, "any"]


def test_a_length_stays_dynamic_where_it_leaves_one_element_or_none(plans):
    on_cpu(lambda x: x[:, ::4].sum(1) + x.amax(1), (randn(9000, 3),), dynamic=True)
    assert lengths_in(plans) == ["any"]


def test_two_lengths_are_not_both_fixed_where_together_they_leave_one_element(plans):
    on_cpu(lambda x, y: torch.cat([x, y], 1)[:, ::5].sum(1), (randn(9000, 2), randn(9000, 3)), dynamic=True)
    [plan] = plans
    assert sum(isinstance(x.shape[-1], int) for x in plan.inputs if isinstance(x, Buffer)) == 1
