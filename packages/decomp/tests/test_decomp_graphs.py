"""Clean-up, random numbers, partitioning, freezing and users' decompositions, on whole graphs."""

import math

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import aot_function, make_boxed_func
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from stridewise_decomp import (
    decomposition_table,
    fold_frozen,
    partition,
    register_decomposition,
    simplify,
    user_decompositions,
)

aten = torch.ops.aten


def trace(function, *args, fallback_random=False):
    table = decomposition_table(fallback_random=fallback_random)
    graph = make_fx(torch.func.functionalize(function), table, tracing_mode="fake")(*args)
    return simplify(graph, fallback_random=fallback_random)


def count(graph, target):
    return len(graph.graph.find_nodes(op="call_function", target=target))


def compile_for_training(function):
    """The compiled function, and the list that gets its forward and backward graphs."""
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return make_boxed_func(graph)

    def backend(graph, inputs):
        return aot_function(graph, keep, keep, partition, decomposition_table())

    return torch.compile(function, backend=backend, fullgraph=True), graphs


def saved(backward):
    inputs = backward.graph.find_nodes(op="placeholder")
    return [node.meta["val"] for node in inputs if not node.name.startswith("tangents")]


def test_repeats_are_computed_once_and_dead_code_not_at_all():
    graph = trace(lambda x: (x.tanh(), x.sin().cos() + x.sin().cos())[1], torch.ones(3))
    assert [count(graph, op) for op in (aten.sin.default, aten.cos.default, aten.tanh.default)] == [1, 1, 0]


def test_constants_that_compare_equal_are_not_confused():
    def function(x, i):
        return 1 / (x * 0.0) - 1 / (x * -0.0), (i + 1).sum(), (i + 1.0).sum()

    args = torch.ones(3), torch.arange(3)
    torch.testing.assert_close(trace(function, *args)(*args), function(*args))


def test_results_gain_no_alias():
    def function(x):
        return x + 1, x + 1, (x + 1).t(), x.clone()[0], x.clone()

    x = torch.ones(2, 2)
    storages = [t.untyped_storage().data_ptr() for t in (x, *trace(function, x)(x))]
    assert len(set(storages)) == len(storages)


def test_reads_on_either_side_of_a_write_stay_apart():
    def function(x):
        scratch, before = x.neg(), x.neg()
        scratch.mul_(5)
        x.add_(1)
        return before + scratch + x.neg()

    graph = simplify(make_fx(function, tracing_mode="fake")(torch.ones(3)))
    torch.testing.assert_close(graph(torch.ones(3)), function(torch.ones(3)))


def test_draws_share_one_tensor_of_seeds_and_follow_the_generator():
    x = torch.ones(1000)
    graph = trace(lambda x: torch.rand_like(x) - torch.rand_like(x), x)
    assert (count(graph, aten.randint.low), count(graph, torch.ops.stridewise.uniform.default)) == (1, 2)
    first, other, again = ((torch.manual_seed(seed), graph(x))[1] for seed in (1, 2, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert first.std().item() == pytest.approx(6**-0.5, abs=0.03)


def test_fallback_random_keeps_eagers_stream():
    def function(x):
        torch.rand(5)  # unused, but it moves the generator on
        return torch.randn_like(x) - torch.randn_like(x) + F.dropout(x)

    x = torch.ones(50)
    graph = trace(function, x, fallback_random=True)
    torch.testing.assert_close(*((torch.manual_seed(0), run(x))[1] for run in (graph, function)))


def test_uniform_is_threefry():
    # Random123's known answer for 13 rounds, with a key and a counter of zero.
    first = torch.ops.stridewise.uniform(torch.zeros(1, dtype=torch.int64), 0, [1], torch.float64)
    assert first.item() == ((0x9D1C5EC6 << 21) | (0x8BD50731 >> 11)) * 2.0**-53


DRAWS = {
    "rand": lambda x: torch.rand(x.shape, dtype=x.dtype),
    "rand_like": torch.rand_like,
    "randn": lambda x: torch.randn(x.shape, dtype=x.dtype),
    "randn_like": torch.randn_like,
    "randint": lambda x: torch.randint(7, x.shape),
    "randint.low": lambda x: torch.randint(-3, 4, x.shape, dtype=torch.int8),
    "randint_like": lambda x: torch.randint_like(x, 5),
    "randint_like.low": lambda x: torch.randint_like(x, -2, 5),
    "random": lambda x: x.clone().random_(2, 9) + x.clone().random_(4),
    "uniform": lambda x: x.clone().uniform_(-1, 3),
    "normal_": lambda x: x.clone().normal_(2, 3),
    "normal": lambda x: torch.normal(x, 2.0) + torch.normal(1.0, x) + torch.normal(x, x),
    "normal.size": lambda x: torch.normal(2.0, 0.5, x.shape, dtype=x.dtype),
    "log_normal": lambda x: x.clone().log_normal_(0.5, 0.25),
    "exponential": lambda x: x.clone().exponential_(2),
    "geometric": lambda x: x.clone().geometric_(0.3),
    "cauchy": lambda x: x.clone().cauchy_(1, 2),
    "bernoulli": lambda x: x.bernoulli() + x.clone().bernoulli_(0.7) + x.clone().bernoulli_(x),
    "dropout": lambda x: torch.native_dropout(x, 0.2, True)[0],
    "rrelu": lambda x: aten.rrelu_with_noise_functional(-x, x, 0.1, 0.4, True)[0],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", DRAWS)
def test_draws_have_eagers_distribution_and_layout(name, dtype):
    torch.manual_seed(0)
    x = torch.full((200, 100), 0.25, dtype=dtype).t()
    graph = trace(DRAWS[name], x)
    draws = [n.target for n in graph.graph.nodes if torch.Tag.nondeterministic_seeded in getattr(n.target, "tags", ())]
    assert draws == [aten.randint.low]
    assert count(graph, torch.ops.stridewise.uniform.default) > 0
    actual, expected = graph(x), DRAWS[name](x)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert name == "normal" or actual.stride() == expected.stride()
    # The Kolmogorov-Smirnov distance of two samples of 20,000 is below 0.025 but once in 100,000 times.
    a, b = (t.double().flatten().sort().values for t in (actual, expected))
    gaps = torch.searchsorted(a, b, right=True) - torch.searchsorted(b, b, right=True)
    assert gaps.abs().max() / len(a) < 0.025


def test_sixteen_bit_uniform_numbers_stay_below_one():
    x = torch.empty(100_000, dtype=torch.bfloat16)
    assert trace(torch.rand_like, x)(x).max() < 1


def test_an_explicit_generator_is_left_to_aten():
    draw = decomposition_table()[aten.bernoulli.p]
    assert draw(torch.ones(3), 0.5, generator=torch.Generator()) is NotImplemented


def test_checkpointed_dropout_saves_only_seeds_and_sees_the_same_mask():
    run, graphs = compile_for_training(lambda x: checkpoint(lambda x: F.dropout(x).sin(), x, use_reentrant=False))
    x = (torch.rand(64, 64) + 1).requires_grad_()
    y = run(x)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0] == 0, y == 0)
    assert sorted(value.numel() for value in saved(graphs[1])) == [1, x.numel()]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cross_entropy_saves_its_input_and_row_statistics(dtype):
    def loss(hidden, table, target):
        return F.cross_entropy((hidden @ table.t()).float().view(-1, 1000), target.view(-1))

    hidden, table = (torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((2, 8, 4), (1000, 4)))
    args = hidden, table, torch.randint(1000, (2, 8))
    run, graphs = compile_for_training(loss)
    torch.testing.assert_close(*(torch.autograd.grad(f(*args), (hidden, table)) for f in (run, loss)))
    assert [value.dtype for value in saved(graphs[1]) if value.numel() == 16_000] == [dtype]
    assert count(graphs[0], aten.exp.default) == count(graphs[1], aten.exp.default) == 1
    assert count(graphs[1], aten.sum.dim_IntList) == 0


@pytest.mark.parametrize(
    ("before", "saved_images"),
    [
        (lambda x, gain: F.batch_norm(x, None, None, gain, gain, training=True), 1),
        (lambda x, gain: F.group_norm(x, 2, gain, gain), 1),
        (lambda x, gain: F.batch_norm(x, None, None, gain, gain, training=True) + x.flip(0).cumsum(0), 2),
    ],
)
def test_a_relu_after_a_norm_is_gated_by_the_norms_input(before, saved_images):
    def function(x, gain):
        return before(x, gain).relu().sum(0)

    args = torch.randn(4, 6, 8, 8, requires_grad=True), torch.randn(6, requires_grad=True)
    run, graphs = compile_for_training(function)
    tangent = torch.randn(6, 8, 8)
    torch.testing.assert_close(
        *(torch.autograd.grad(f(*args), args, tangent) for f in (run, function)), rtol=1e-4, atol=1e-4
    )
    assert sum(value.numel() == args[0].numel() for value in saved(graphs[1])) == saved_images


@pytest.mark.parametrize(("side", "dtype"), [(181, torch.int16), (182, torch.int32)])
def test_the_positions_of_maxima_are_saved_as_narrow_as_the_plane_allows(side, dtype):
    def function(x):
        return F.max_pool2d(x, 3, 2, 1)

    x = torch.randn(1, 2, side, side, requires_grad=True)
    run, graphs = compile_for_training(function)
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (run, function)))
    assert [value.dtype for value in saved(graphs[1]) if not value.is_floating_point()] == [dtype]


@pytest.mark.parametrize("convolve", [F.conv1d, F.conv_transpose1d])
def test_freezing_makes_a_shift_the_bias_of_the_convolution(convolve):
    def function(x, weight, shift):
        return (convolve(x, weight) + shift[:, None]).relu()

    args = torch.rand(2, 4, 6), torch.rand(4, 4, 3), torch.rand(4)
    graph = fold_frozen(trace(function, *args), [1, 2])
    [convolution] = graph.graph.find_nodes(op="call_function", target=aten.convolution.default)
    assert [user.target for user in convolution.users] == [aten.relu.default]
    torch.testing.assert_close(graph(*args), function(*args))


@pytest.mark.parametrize(
    ("function", "frozen"),
    [
        (lambda x, w, s: F.conv1d(x, w) + s[:, None], [1]),
        (lambda x, w, s: F.conv1d(x, w) + s, [1, 2]),
        (lambda x, w, s: ((y := F.conv1d(x, w)) + s[:, None], y), [1, 2]),
        (lambda x, w, s: F.conv1d(x, w) * s[:, None], [1, 2]),
        (lambda x, w, s: F.conv1d(x, w).half() + s[:, None], [1, 2]),
    ],
    ids=["not frozen", "not per channel", "two users", "a scale", "a cast"],
)
def test_freezing_leaves_other_arithmetic_alone(function, frozen):
    graph = trace(function, torch.rand(1, 2, 6), torch.rand(4, 2, 3), torch.rand(4))
    before = graph.code
    assert fold_frozen(graph, frozen).code == before


@torch.library.custom_op("decomp_tests::transposed_sine", mutates_args=())
def transposed_sine(x: torch.Tensor, turns: float = 1.0) -> torch.Tensor:
    return (x * turns * math.tau).sin().t().contiguous().t()


transposed_sine.register_fake(lambda x, turns=1.0: x.new_empty(x.shape[::-1]).t())


def test_a_users_decomposition_replaces_the_operator_and_keeps_its_strides():
    @register_decomposition(transposed_sine)
    def body(x, turns=1.0):
        return (x * turns * math.tau).sin()

    x = torch.rand(3, 4)
    graph = trace(lambda x: transposed_sine(x, 2.0), x)
    assert count(graph, aten.sin.default) == 1
    assert user_decompositions()[torch.ops.decomp_tests.transposed_sine.default] is body
    torch.testing.assert_close(graph(x), transposed_sine(x, 2.0), check_stride=True)


@pytest.mark.parametrize(
    ("operator", "error"), [(aten.add_.Tensor, ValueError), (aten.t, ValueError), (torch.sin, TypeError)]
)
def test_what_cannot_be_decomposed_is_refused(operator, error):
    with pytest.raises(error, match=r"cannot decompose|expected an operator"):
        register_decomposition(operator)
