"""Sorts are generated where eager's order of ties is defined or cannot show, and otherwise stay in ATen."""

import pytest
import torch

from against_eager import INF, NAN, Checker, work_left_to_aten

on_cpu = Checker("cpu", {"target": "numba"})


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch._dynamo.reset()


def with_ties(*shape, dtype=torch.float32):
    values = torch.tensor([NAN, -NAN, INF, -INF, 0.0, -0.0, 1e-40, -1e-40, 1.0, -2.5, 3.0])
    return values[torch.randint(len(values), shape)].to(dtype)


def both_ways(x, dim):
    results = [x.sort(dim=dim, descending=descending, stable=True) for descending in (False, True)]
    return [(values, values.signbit() & (values == 0), indices) for values, indices in results]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_stable_sorts_place_nan_and_zeros_as_eager_does(dtype):
    on_cpu(lambda x: both_ways(x, -1), [with_ties(3, 200, dtype=dtype)], exact=True)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64])
def test_stable_sorts_of_integers(dtype):
    x = torch.tensor([0, 1, -1, 2**63 - 1, -(2**63), 77])[torch.randint(6, (40, 3))].to(dtype)
    on_cpu(lambda x: both_ways(x, 0), [x], exact=True)


def test_any_strides_and_dynamic_sizes():
    calls = [[with_ties(4, n, 6).permute(2, 1, 0)[::2]] for n in (5, 300)]
    on_cpu(lambda x: both_ways(x, 1), *calls, dynamic=True, exact=True)


def test_nothing_to_sort():
    tensors = torch.tensor(2.0), torch.ones(3, 1), torch.ones(0, 4), torch.ones(4, 0)
    on_cpu(lambda *xs: [x.sort(dim=-1, stable=True) for x in xs], tensors, exact=True)


def test_gradient_of_rows_that_threads_share():
    on_cpu(lambda x: (x * 2).sort(dim=1, stable=True).values + 1, [torch.randn(37, 600).round().requires_grad_()])


def test_ties_of_integers_cannot_show_in_their_values():
    on_cpu(lambda x: x.sort(descending=True).values, [torch.randint(9, (100,))], exact=True)


def test_ties_without_a_rule_are_left_to_aten():
    def function(x):
        return x.sort(), x.topk(3)

    x = with_ties(100)
    on_cpu(function, [x], exact=True, native=False)
    compiled = on_cpu.compile(function)
    assert work_left_to_aten(lambda: compiled(x)) == {"sort", "topk"}


def test_every_target_gives_a_stable_sort(check):
    check(lambda x: (x + 1).sort(dim=0, stable=True), [torch.randint(4, (50, 2)).float()], exact=True, native=False)


@pytest.mark.parametrize(("dtype", "bins", "low", "high"), [(torch.float32, 60, 0, 59), (torch.float64, 7, -0.3, 1.1)])
def test_histc_puts_values_at_the_edges_in_eagers_bins(dtype, bins, low, high):
    x = torch.cat([torch.linspace(low, high, bins + 1, dtype=dtype), torch.tensor([NAN, INF, -INF, high + 1])])
    x = torch.stack([x, x.nextafter(x + 1), x.nextafter(x - 1)]).t()
    on_cpu(lambda x: x.histc(bins, low, high), [x], exact=True)
