"""Nothing moves across an operator that has an effect. Ours change memory unseen, as another stream would."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import stridewise

shared, seen = torch.zeros(8, 8), []


def look_and_change(index: int) -> None:
    seen.append(shared[0, 0].item())
    shared.numpy()[:] += 1


def operator(name):
    made = torch.library.custom_op(f"stridewise_tests::{name}", look_and_change, mutates_args=())
    made.register_fake(lambda index: None)
    return made


operator("marked_wait")
operator("ordered_wait").register_effect(torch._library.effects.EffectType.ORDERED)
operator("plain_wait")
marked, ordered, plain = (getattr(torch.ops.stridewise_tests, f"{x}_wait") for x in ("marked", "ordered", "plain"))
torch.fx.has_side_effect(marked.default)


def assert_as_eager(function, trains=False, sizes=(8, 8), **settings):
    def outcome(run):
        shared.fill_(0.5)
        seen.clear()
        for rows in sizes:
            a = torch.linspace(0, 1, rows * 8).view(rows, 8).requires_grad_(trains)
            results = run(a, shared)
            yield [x.clone() for x in results], trains and torch.autograd.grad(sum(x.sum() for x in results), a)
        yield list(seen)

    torch._dynamo.reset()
    compiled = torch.compile(function, backend="stridewise", options={"target": "interpreter"}, **settings)
    torch.testing.assert_close(list(outcome(compiled)), list(outcome(function)))


def around(wait, a, x):
    early, copy, product = (a * x[0].exp()).sin(), x.clone(), F.linear(a, x)
    wait(0)
    return early, early + x[0], copy * a[0], a * x[0].exp(), product + F.linear(a, x)


@pytest.mark.parametrize("wait", [marked, ordered, plain], ids=str)
@pytest.mark.parametrize("trains", [False, True])
def test_reads_stay_on_their_side(wait, trains):
    assert_as_eager(lambda a, x: around(wait, a, x), trains, fullgraph=True)


def test_writes_to_inputs_stay_on_their_side():
    def function(a, x):
        scaled = a * x.exp()
        x.mul_(2)
        marked(0)
        x[0].add_(3)
        ordered(0)
        return scaled, a + x

    assert_as_eager(function, trains=True)


@pytest.mark.parametrize(
    "write",
    [lambda v, a: v.mul_(a), lambda v, a: v[1:].mul_(a[1:]), lambda v, a: v.t().cos_()],
    ids=["whole", "slice", "transposed"],
)
def test_a_write_after_an_effect_keeps_the_old_values_that_its_gradient_needs(write):
    def function(a, x):
        v = a + a
        marked(0)
        return write(v, a).sum(), v

    assert_as_eager(function, trains=True)


def test_sizes_and_modes_carry_over_an_effect():
    def function(a, x):
        rows, doubled = len(a) * 2, torch.cat([a, a])
        with torch.autocast("cpu"):
            low = doubled @ x.clone()
            with torch.no_grad():
                marked(0)
                fixed = doubled @ x
            return low, (fixed * doubled).view(rows * 8), fixed

    assert_as_eager(function, trains=True, sizes=(3, 5, 6), dynamic=True, fullgraph=True)


@pytest.mark.parametrize("sizes", [(8, 8), (3, 5, 6)], ids=["static", "dynamic"])
def test_an_effect_inside_a_transform(sizes):
    def row(a, x):
        before = a * x[0].exp()
        marked(0)
        return (before * x[0].exp()).sin().sum()

    assert_as_eager(lambda a, x: [torch.vmap(torch.func.grad(row), (0, None))(a, x)], sizes=sizes, fullgraph=True)


def test_an_effect_after_a_transform_of_a_dynamic_size():
    def function(a, x):
        table = torch.vmap(torch.vmap(torch.sub, (None, 0)), (0, None))(a[:, 0], a[:, 1]) * x[0, 0]
        marked(0)
        return table, table * x[0, 0]

    assert_as_eager(function, trains=True, sizes=(3, 5, 6), fullgraph=True)


@pytest.mark.parametrize("wait", [marked, ordered], ids=str)
def test_an_effect_inside_an_autograd_function(wait):
    class Waiting(torch.autograd.Function):
        @staticmethod
        def forward(context, a, x):
            context.save_for_backward(x)
            before = (x.exp() + a).sin()
            wait(0)
            return before * x.exp()

        @staticmethod
        def backward(context, grad):
            [x] = context.saved_tensors
            before = grad * x.exp()
            wait(1)
            return before * x.exp(), None

    assert_as_eager(lambda a, x: [Waiting.apply(a * x.cos(), x) + x.cos()], trains=True, fullgraph=True)


@pytest.mark.parametrize("wait", [marked, ordered], ids=str)
def test_reads_stay_on_their_side_within_one_graph(wait):
    @torch.compiler.allow_in_graph
    def unseen_by_dynamo(a, x):
        return around(wait, a, x)

    assert_as_eager(lambda a, x: unseen_by_dynamo(a, x), trains=True, fullgraph=True)


@pytest.mark.parametrize("writes", [False, True])
def test_an_effect_inside_a_branch(writes):
    def function(a, x):
        def waiting(a):
            marked(0)
            return a + 1

        before = (x.mul_(2) if writes else x).sin()
        return [torch.cond(a.sum() > 0, waiting, lambda a: a - 1, (a,)) + before * x.sin()]

    assert_as_eager(function, fullgraph=True)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_what_stands_between_effects_is_compiled(fullgraph):
    def function(a):
        b = a.sin() + 1
        marked(0)
        return b.cos() * 2

    torch._dynamo.reset()
    compiled, a = torch.compile(function, backend="stridewise", fullgraph=fullgraph), torch.randn(8)
    compiled(a)
    with torch.profiler.profile() as profile:
        compiled(a)
    assert sum(event.name.startswith("stridewise::") for event in profile.events()) == 2


def test_pieces_are_whole_and_know_the_users_lines():
    def function(a):
        b = a * (a > 0).sum().item()
        marked(0)
        return b.cos()

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        report = stridewise.explain(function, torch.randn(8))
    assert (len(report.graphs), len(report.breaks)) == (2, 0)
    assert "test_effects.py" in str(report)


def test_draws_and_pure_operators_are_no_barriers():
    @torch.library.custom_op("stridewise_tests::pure", mutates_args=())
    def pure(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    pure.register_fake(torch.empty_like)
    report = stridewise.explain(lambda a: F.dropout(a.sin() + 1) * pure(a), torch.randn(8))
    [graph] = report.graphs
    assert sum(row.kind == "kernel" for row in graph.rows) == 1


@pytest.mark.parametrize("inside", [False, True])
def test_a_stream_of_the_cpu(inside):
    side = torch.Stream("cpu")

    def block(a):
        with side:
            return a.sin()

    def function(a, x):
        return [(checkpoint(block, a * 2, use_reentrant=False) if inside else block(a * 2)) + x]

    assert_as_eager(function, trains=True)


@pytest.mark.parametrize("trains", [False, True])
def test_printing_beside_a_write_when_compiled_for_the_first_time_and_again(capfd, trains):
    def step(x, total):
        torch.ops.aten._print("step")
        total += x.detach()
        return x * 2

    x, total = torch.ones(3, requires_grad=trains), torch.zeros(3)
    for _ in range(2):
        torch._dynamo.reset()
        assert torch.compile(step, backend="stridewise", fullgraph=True)(x, total).tolist() == [2, 2, 2]
    assert total.tolist() == [2, 2, 2]
    assert capfd.readouterr().out == "step\n" * 2
