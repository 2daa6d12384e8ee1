import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from lowering_checks import calls, check, run
from stridewise_lowering import lower, lower_graph

aten = torch.ops.aten


def tensor(*shape, dtype=torch.float32):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))) * 3).to(dtype)


def test_subscripts():
    def function(x, i, j):
        return x[i], x[:, i], x[i, :, j], x[:, i, j], x[None, ..., j, None], x[1:, j.int()], x.take(i)

    i, j = torch.tensor([[0], [-1], [2]]), torch.tensor([3, -4])
    check(function, tensor(4, 5, 6).transpose(0, 1), i, j, exact=True)
    check(function, tensor(4, 5, 6), i, j, dynamic=True, then=[[tensor(7, 8, 9), i, j]], exact=True)


def test_gathers():
    def function(x, i):
        return x.gather(1, i), x.index_select(0, i[0]), x.index_select(1, i[0, 0]), F.embedding(i.t(), x)

    check(function, tensor(4, 5), torch.tensor([[3, 0, 0], [1, 2, 3]]), exact=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32], ids=str)
def test_scatters(dtype):
    def function(x, i, source):
        rows = i[:, 0]
        puts = x.index_put((rows,), source, accumulate=True), aten.index_put(x, [None, i[0]], source[0, :1])
        slices = x.index_add(0, rows, source, alpha=2), x.index_fill(1, -i[0], 7), x.index_copy(0, i[0, :3], source)
        reduced = [
            x.scatter_reduce(0, i, source, how, include_self=include)
            for how in ("sum", "prod", "mean", "amax", "amin")
            for include in (True, False)
        ]
        masked = x.index_put((x > 0,), source[0, 0]), x.put(i[0], source[0], accumulate=True)
        return *puts, *slices, *reduced, *masked, x.scatter(1, i, 2), x.scatter_add(1, i, source)

    i = torch.tensor([[0, 1, 2, 3], [3, 1, 0, 0], [0, 1, 1, 2]])
    check(function, tensor(4, 5).t().round().to(dtype), i, (tensor(3, 4) / 3).round().to(dtype))


@pytest.mark.parametrize(
    "function, bad",
    [
        (lambda x, i: x[:, i], 3),
        (lambda x, i: x[:, i], -4),
        (lambda x, i: x[:1][i], 1),
        (lambda x, i: x[:1].expand(2, 3)[i], 2),
        (lambda x, i: F.embedding(i, x), -1),
        (lambda x, i: x.index_select(0, i), -1),
        (lambda x, i: x.index_add(0, i, x[:1]), -1),
        (lambda x, i: x[:1].index_put((i,), x[0]), 1),
    ],
)
def test_a_bad_index_raises(function, bad):
    x = tensor(5, 3)
    program = check(function, x, torch.tensor([0]))
    with pytest.raises(IndexError):
        run(program, x, torch.tensor([bad]))


def test_deterministic_scatters_stay_generated_on_the_cpu():
    torch.use_deterministic_algorithms(True)
    try:
        check(lambda x, i: x.index_add(0, i, x), tensor(3, 2), torch.tensor([1, 1, 0]))
    finally:
        torch.use_deterministic_algorithms(False)


def test_deterministic_gradients_of_wide_pooling_are_left_to_aten_on_a_gpu():
    def gradient(x, places):
        return torch.ops.aten.max_pool2d_with_indices_backward(x, x, [5, 5], [1, 1], [2, 2], [1, 1], False, places)

    with FakeTensorMode():
        x, places = (torch.empty(2, 30, 30, dtype=dtype, device="cuda") for dtype in (torch.float32, torch.int64))
        graph = make_fx(gradient)(x, places)
    torch.use_deterministic_algorithms(True)
    try:
        assert calls(lower_graph(graph))
    finally:
        torch.use_deterministic_algorithms(False)
    assert not calls(lower_graph(graph))


@pytest.mark.parametrize("reduce", ["sum", "prod", "amax"])
@pytest.mark.parametrize("include_self", [False, True])
def test_a_few_sums_into_a_large_narrow_tensor(reduce, include_self):
    x, values = torch.randint(9, (90, 3)).bfloat16(), torch.randint(4, (4, 3)).bfloat16()
    index = torch.tensor([[7], [80], [7], [0]]).expand(4, 3)
    check(lambda x, i, y: x.scatter_reduce(0, i, y, reduce, include_self=include_self), x, index, values)


def test_an_empty_dimension_is_left_to_aten_to_refuse():
    program = lower(lambda x, i: x.gather(0, i), torch.empty(0), torch.tensor([0]))
    assert [step.function for step in calls(program)] == ["torch.ops.aten.gather.default"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_rearrangements(dynamic):
    def function(x):
        joined = torch.cat([x, x[:, :0], x[:, 1:].double()], 1), torch.cat([x[n:] for n in (0, 1, 2, 0, 1, 2)])
        moved = x.flip(0, -1), x.roll(2, 1), x.roll(-3), x.repeat(2, 1, 2), x.tril(1), x.triu(-1)
        return *joined, *moved, F.pad(x, (2, -1, 0, 1), value=-2.0)

    check(function, tensor(6, 5).t(), dynamic=dynamic, then=[[tensor(7, 9).t()]] * dynamic, exact=True)


@pytest.mark.parametrize("size", [4, 40])
def test_scatters_into_views(size):
    def function(x, y):
        sliced = x.slice_scatter(y[1::2], 0, 1, None, 2), x.slice_scatter(y[:, -1:], 1, -1)
        diagonals = [x.diagonal_scatter(y.diagonal(n), n) for n in (0, 1, -2)]
        return *sliced, *diagonals, x.select_scatter(y[0], 1, -2), (-x).as_strided_scatter(y[:2, :2], (2, 2), (5, 2), 3)

    check(function, tensor(size, size), tensor(size, size) + 1, exact=True)


def test_jagged_to_padded_and_back():
    def function(values, offsets):
        padded = aten._jagged_to_padded_dense_forward(values, [offsets], [5], -7.0)
        return padded, aten._padded_dense_to_jagged_forward(padded, [offsets], 9)

    check(function, tensor(9, 3), torch.tensor([0, 2, 2, 7, 9]), exact=True)


def test_a_jagged_length_is_read_from_the_offsets():
    def function(dense, offsets):
        return aten._padded_dense_to_jagged_forward(dense, [offsets]) * 2

    dense = tensor(2, 4, 3)
    check(function, dense, torch.tensor([0, 1, 5]), dynamic=True, then=[[dense, torch.tensor([0, 3, 3])]])
