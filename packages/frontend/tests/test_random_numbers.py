"""Fused random numbers follow the seed, whatever the threads, and `fallback_random` gives eager's."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from against_eager import work_left_to_aten


def draw(x):
    return F.dropout(x, 0.25), torch.rand_like(x), torch.rand_like(x), torch.randn_like(x)


def seeded(function, seed, *arguments):
    torch.manual_seed(seed)
    return torch.stack(function(*arguments))


def test_draws_are_fused_independent_and_follow_the_seed(check):
    compiled, x = check.compile(draw), torch.ones(40, 100, device=check.device)
    first = seeded(compiled, 1, x)
    assert not torch.equal(torch.stack(compiled(x)), first)
    assert not torch.equal(seeded(compiled, 2, x), first)
    assert torch.equal(seeded(compiled, 1, x), first)
    torch.testing.assert_close(first.mean((1, 2)).tolist(), [1, 0.5, 0.5, 0.0], rtol=0, atol=0.06, check_dtype=False)
    assert (first.flatten(1).corrcoef() - torch.eye(4, device=check.device)).abs().max() < 0.06
    assert work_left_to_aten(lambda: compiled(x)) <= {"randint", "random_"}


def test_draws_do_not_depend_on_the_threads():
    compiled, x = torch.compile(draw, backend="stridewise", fullgraph=True), torch.ones(300, 1001)
    threads, drawn = torch.get_num_threads(), []
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            drawn.append(seeded(compiled, 1, x))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*drawn)


def test_fallback_random_draws_eagers_numbers(check):
    check(draw, (torch.ones(4, 9),), native=False, fallback_random=True)


def test_neighbours_are_independent_and_normal_numbers_have_their_tails(check):
    def drawn(x):
        return torch.rand_like(x), torch.randn_like(x)

    unit, normal = check.compile(drawn)(torch.ones(1 << 16, device=check.device))
    assert unit.view(-1, 4).T.corrcoef().triu(1).abs().max() < 0.04
    shares = torch.special.ndtr(normal.double().sort().values).cpu()
    assert (shares - torch.linspace(0, 1, len(shares))).abs().max() < 0.008  # Kolmogorov's bound, at 1 in 2,000
    assert 120 < (normal.abs() > 3).sum() < 240


def scaled_in_a_branch(x, wide, scale):
    return torch.cond(wide.sum() > 0, lambda: (x * scale, wide + 1), lambda: (x + 1, wide * scale))


WITH_PYTHONS_RANDOM = {
    "sum": lambda x: x + random.random(),
    "arithmetic": lambda x: x * (random.uniform(0.9, 1.1) * 2 + random.randint(1, 5)),
    "product": lambda x: x * (random.random() * random.random()),
    "comparison": lambda x: x / 7 < random.random(),
    "returned": lambda x: (x + 1, random.random() / 3),
    "bounded": lambda x: x * max(random.random(), 0.1),
    "scalar": lambda x: x.sum() * random.random(),
    "checkpoint": lambda x: checkpoint(lambda y: y.double() * random.random(), x, use_reentrant=False),
    "cond": lambda x: scaled_in_a_branch(x.sum().float(), x.double(), random.random()),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64])
@pytest.mark.parametrize("case", WITH_PYTHONS_RANDOM)
def test_a_float_from_pythons_generator(check, case, dtype, request):
    if torch.__version__ < "2.12" and case == "cond":
        raises = pytest.RaisesExc(AssertionError, match="should not be called on root SubgraphTracer")
        request.applymarker(pytest.mark.xfail(reason="Dynamo fails in tracing the branches", raises=raises))
    function, x = WITH_PYTHONS_RANDOM[case], torch.arange(7, device=check.device).to(dtype)
    compiled = torch.compile(function, backend="stridewise", options=check.options)
    for seed in range(2):
        random.seed(seed)
        actual = compiled(x)
        random.seed(seed)
        tolerances = {"rtol": 1e-14, "atol": 0} if dtype is torch.float64 or case == "checkpoint" else {}
        torch.testing.assert_close(actual, function(x), **tolerances)
