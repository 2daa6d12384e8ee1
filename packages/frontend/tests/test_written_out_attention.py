"""Attention that is spelled as two matmuls and a softmax is one kernel, and so is its gradient."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import stridewise
from against_eager import Checker, attention_kernels, trainable

LOWEST = torch.finfo(torch.float32).min


def heads(queries=70, keys=90, size=16, groups=2, batch=1):
    return tuple(trainable(batch, n, length, size) for n, length in ((2, queries), (groups, keys), (groups, keys)))


def future(q, k):
    return torch.arange(q.shape[-2], device=q.device)[:, None] < torch.arange(k.shape[-2], device=q.device)


def capped(q, k, v):
    scores = 5 * (q @ k.mT * 0.25 / 5).tanh()
    scores = scores.masked_fill(future(q, k), torch.finfo(scores.dtype).min)
    return scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ v


def by_einsum(q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return torch.einsum("bhij,bjhd->bihd", torch.einsum("bihd,bjhd->bhij", q, k).div(4).softmax(-1), v)


def with_keys_first(q, k, v):
    weights = torch.bmm(k.flatten(0, 1), q.flatten(0, 1).mT).mul(0.25).softmax(1)
    return torch.bmm(v.flatten(0, 1).mT, weights)


def in_a_window(q, k, v):
    ones = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device)
    shown = ones.tril(3) & ones.triu(-20)
    return (torch.where(shown, q @ k.mT / 4, -math.inf).softmax(-1) @ v).relu()


def with_repeated_keys(q, k, v):
    k, v = (x[:, :1, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
    return (q @ k.mT * 0.25 + torch.where(future(q, k), LOWEST, 0)).softmax(-1) @ v


def summed(q, k, v):
    return capped(q, k, v[..., :1].expand_as(v)).sum()


def checkpointed(q, k, v):
    return checkpoint(lambda *args: capped(*args).sin(), q, k, v, use_reentrant=False)


@pytest.mark.parametrize(
    "f", [capped, by_einsum, with_keys_first, in_a_window, with_repeated_keys, summed, checkpointed]
)
def test_every_spelling(check, f):
    with attention_kernels(scores=70 * 90) as kernels:
        check(f, heads(batch=2 if f is by_einsum else 1))
    assert set(kernels) == {"attention", "attention_backward"}


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, grad):
        return grad * -2


LOOKALIKES = {
    "along the queries": lambda s, v: s.softmax(-2) @ v,
    "along the heads": lambda s, v: s.softmax(1) @ v,
    "transposed": lambda s, v: s.softmax(-1).mT @ v,
    "in groups": lambda s, v: s.unflatten(-1, (2, -1)).softmax(-1).flatten(-2) @ v,
    "another gradient": lambda s, v: Reversed.apply(s.softmax(-1)) @ v,
    "by hand": lambda s, v: (s.exp() / s.exp().sum(-1, keepdim=True)) @ v,
    "two softmaxes": lambda s, v: (s.softmax(-1) - (s / 2).softmax(-1)) @ v,
    "gated": lambda s, v: F.silu(s) @ v,
    "only values learn": lambda s, v: s.detach().softmax(-1) @ v,
    "zeros for hidden rows": lambda s, v: (
        s.masked_fill(m := ~future(s, v), -math.inf).softmax(-1).masked_fill(m, 0) @ v
    ),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_looks_like_it(name):
    torch._dynamo.reset()
    Checker("cpu", {"target": "interpreter"})(lambda q, k, v: LOOKALIKES[name](q @ k.mT / 4, v), heads(40, 40, batch=2))


def test_dynamic_sizes(check):
    with attention_kernels() as kernels:
        check(capped, heads(40, 50, batch=3), heads(70, 33, batch=4), heads(5, 3, 12, batch=3), dynamic=True)
    assert set(kernels) == {"attention", "attention_backward"}


def test_one_graph_serves_all_lengths_and_batches(check):
    def f(q, k, v, bias):
        return (q @ k.mT + bias).softmax(-1) @ v

    calls = [(*heads(m, n, batch=batch), trainable(2, m, n)) for m, n, batch in ((7, 5, 3), (70, 33, 9), (41, 90, 2))]
    with attention_kernels() as kernels, torch._dynamo.config.patch(error_on_recompile=True):
        check(f, *calls, dynamic=True)
    assert set(kernels) == {"attention", "attention_backward"}


@pytest.mark.parametrize("hidden", [None, -math.inf, LOWEST])
def test_zeros_leave_the_nan_of_a_row_that_a_bias_hides(check, hidden):
    def f(q, k, v, bias, mask):
        scores = q @ k.mT + bias
        return (scores if hidden is None else scores.masked_fill(mask, hidden)).softmax(-1).masked_fill(mask, 0) @ v

    bias, mask = torch.zeros(70, 90), torch.rand(70, 90) < 0.2
    bias[3:6], mask[4], mask[5] = -math.inf, True, False
    check(f, (*(x.detach() for x in heads()), bias, mask), native=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_scores_round_as_in_eager(check, dtype):
    def f(q, k, v):  # 16 bits cannot hold these sums, and wider scores would give other weights
        return (q @ k.mT + 3000 - 3000).softmax(-1) @ v

    q, k, v = (torch.randint(-2, 3, (1, 2, 64, 16)).to(dtype) / 2 for _ in range(3))
    check(f, (q * 4, k, v))


@pytest.mark.parametrize("beta", [0, 0.5])
def test_scores_that_the_matmul_scales(check, beta):
    def f(q, k, v, bias):
        return torch.baddbmm(bias, q, k.mT, beta=beta, alpha=0.25).softmax(-1) @ v

    bias = torch.randn(2, 1, 90) if beta else torch.full((2, 1, 90), math.nan)
    with attention_kernels(scores=70 * 90) as kernels:
        check(f, [x.detach().half() for x in (*(x[0] for x in heads()), bias)])
    assert kernels == ["attention"]


@pytest.mark.parametrize("shape", [(2, 20, 30), (20, 30), (9, 1, 20, 30), (9, 1, 1, 30), (2, 1, 1)])
def test_the_gradient_of_what_changes_the_scores(check, shape):
    def f(q, k, v, learned):
        scores = q @ k.mT / 4
        return (scores + learned if shape[-1:] == (30,) else scores * learned).softmax(-1) @ v

    with attention_kernels() as kernels:
        check(f, (*heads(20, 30, batch=9), trainable(*shape)))
    assert kernels == ["attention", "attention_backward"]


@pytest.mark.parametrize("hidden", [LOWEST, -1e4, -math.inf])
def test_rows_that_are_hidden_whole(check, hidden):
    def f(q, k, v, padding):
        return (q @ k.mT / 4).masked_fill(future(q, k) | padding, hidden).softmax(-1) @ v

    args = *heads(130, 130, batch=1), torch.arange(130) < 40
    check(f, args if hidden > -math.inf else tuple(x.detach() for x in args))


def test_dropout_is_drawn_again_for_the_gradient(check):
    def f(q, k, v):
        return F.dropout((q @ k.mT / 4).softmax(-1), 0.5) @ v

    q, k = (x.detach().to(check.device).requires_grad_() for x in heads(48, 32, batch=2)[:2])
    v = torch.eye(32, device=check.device).repeat(2, 2, 1, 1).requires_grad_()
    with attention_kernels() as kernels:
        dropped = check.compile(f)(q, k, v)
        grads = torch.autograd.grad(dropped, (q, k, v), tangent := torch.randn_like(dropped))
    assert kernels == ["attention", "attention_backward"]
    assert 0.45 < (dropped == 0).float().mean() < 0.55
    expected = ((q @ k.mT / 4).softmax(-1) * (dropped != 0) * 2) @ v
    torch.testing.assert_close((dropped, grads), (expected, torch.autograd.grad(expected, (q, k, v), tangent)))


def test_weights_that_are_returned_are_stored(check):
    def f(q, k, v):
        weights = (q @ k.mT / 4).softmax(-1)
        return weights @ v, weights

    with attention_kernels() as kernels:
        check(f, heads())
    assert not kernels


def test_the_caller_may_write_to_the_result(check):
    args = [x.detach().to(check.device).requires_grad_() for x in heads()]
    grads = [torch.autograd.grad(f(*args).mul_(3).sum(), args) for f in (check.compile(capped), capped)]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)


def test_explain_shows_the_kernel_and_verify_passes_it():
    def f(q, k, v):
        return F.dropout((q @ k.mT / 4).softmax(-1), 0.1) @ v

    [graph] = stridewise.explain(capped, *(x.detach() for x in heads())).graphs
    [row] = graph.rows
    assert row.name.startswith("attention")
    assert "aten._softmax.default" in row.operators
    with attention_kernels() as kernels:
        torch.compile(f, backend="stridewise", options={"verify": True})(*heads()).sum().backward()
    assert set(kernels) == {"attention", "attention_backward"}


def test_draws_by_rows_are_even_and_independent():
    draws = torch.ops.stridewise.uniform(torch.tensor([7]), 0, [512, 2048], torch.float32, True).double() - 0.5
    limit = 5 / 12 / 1024  # five standard deviations of a mean of products
    assert abs(draws.mean()) < 5 * 12**-0.5 / 1024
    for dim, shift in (0, 1), (1, 1), (1, 2), (1, 64), (1, 1024):
        assert abs((draws * draws.roll(shift, dim)).mean()) < 1.5 * limit


@pytest.mark.parametrize(
    ("head", "trains", "fuses"), [(32, True, True), (40, True, False), (40, False, True), (100, False, False)]
)
def test_a_gpu_leaves_long_heads_of_float32_to_the_library(head, trains, fuses):
    operands = [(torch.randn(1, 2, 104, head) / 4).requires_grad_(trains) for _ in "qkv"]
    torch._dynamo.reset()
    with attention_kernels() as kernels:
        Checker("cpu", {"target": "triton"})(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, operands)
    assert bool(kernels) == fuses


def test_values_that_are_broadcast_along_a_head_of_two_pieces():
    operands = *(torch.randn(1, 2, 104, 48) / 4 for _ in "qk"), torch.randn(1, 2, 104, 1).expand(-1, -1, -1, 48)
    torch._dynamo.reset()
    with attention_kernels() as kernels:
        Checker("cpu", {"target": "triton"})(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, operands)
    assert kernels
