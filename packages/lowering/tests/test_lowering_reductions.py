import math

import pytest
import torch

from lowering_checks import check


def tensor(*shape, dtype=torch.float32):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(1)) * 3).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.bool], ids=str)
def test_reductions(dtype):
    def function(x):
        whole = x.sum(), x.max(), x.min(), x.any(), x.all(), x.sum(dtype=torch.bool)
        return *whole, x.sum((0, -1), keepdim=True), x.amax(1), x.amin((0, 2)), x.any(1), *x.max(2), *x.min(0, True)

    check(function, tensor(4, 3, 5, dtype=dtype).permute(2, 0, 1))


def test_moments_with_dynamic_sizes():
    def function(x):
        return x.mean(1), x.var(0), x.std(), *torch.var_mean(x, 1, correction=0, keepdim=True), x.prod(1)

    check(function, tensor(4, 6), dynamic=True, then=[[tensor(7, 3)]])


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("shape", [(), (1,), (0,), (3, 0), (3, 1)])
def test_degenerate_shapes(shape):
    check(lambda x: (x.sum(-1), x.mean(-1), x.prod(), x.var(-1), x.all(), x.cumsum(-1), *x.cummax(0)), tensor(*shape))


def test_the_first_extreme_or_nan_gives_the_position():
    x = torch.tensor([[1, 3, 3, 1], [0, math.nan, math.inf, math.nan], [-math.inf] * 4])
    check(lambda x: (x.argmax(1), x.argmin(1), x.t().argmax(), x.argmin(0, keepdim=True), *x.max(1)), x, exact=True)


def test_scans():
    def function(x):
        return x.cumsum(0), x.cumprod(1), x.logcumsumexp(1), (x > 0).cumsum(1), *x.cummax(1), *x.cummin(0)

    x = tensor(4, 6).round()
    x[1, 2] = x[1, 4] = math.nan
    check(function, x)
