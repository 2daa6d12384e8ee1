import math
import operator

import pytest
import torch

from lowering_checks import check, run
from stridewise_lowering import lower

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]


def values(dtype):
    if dtype.is_floating_point:
        return torch.tensor([0.0, -0.0, 0.5, -1.5, 2.5, 0.1, -7, 300, math.inf, -math.inf, math.nan], dtype=dtype)
    if dtype is torch.bool:
        return torch.tensor([True, False])
    return torch.tensor([0, 1, 2, -1, -7, 7, 8, 31, 64, torch.iinfo(dtype).max]).to(dtype)


def pairs(dtype):
    return values(dtype)[:, None], values(dtype)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_arithmetic_gives_eagers_bits(dtype):
    def function(x, y):
        return (
            *(x + y, x - y, x * y, x / y, -x, x.abs(), x.sign(), x.reciprocal(), x.signbit(), x.copysign(y)),
            *(x + 0.3, 0.3 - x, x * 0.3, x / 0.3, x**2, x**0, x * 3, x.add(y, alpha=2)),
            *(x.floor(), x.ceil(), x.round(), x.trunc(), x.maximum(y), x.minimum(y), x.fmax(y), x.fmin(y)),
            *(x.clamp(1, 5), x.clamp(min=y), x.nan_to_num(), x.isnan(), x.isinf(), x.isposinf(), x.isneginf()),
            *(x < y, x <= y, x == y, x != y, x > 0.1, x >= 2, x.logical_xor(y), x.logical_not(), x.heaviside(y)),
            *(torch.where(x > y, x, y), x.masked_fill(x > 1, 3)),
        )

    check(function, *pairs(dtype), exact=True)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_float_formulas(dtype):
    def function(x, y):
        powers = [x**n for n in (3, -1, -2, 0.5, -0.5, 1.7)]
        return *powers, x**y, 2**x, x.lerp(y, 0.3), x.addcmul(y, y, value=0.3), x.addcdiv(x, y), x.frac()

    torch.manual_seed(0)
    check(function, *(torch.randn(2, 50) * 3).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_float_division_rounds_as_python_does(dtype):
    def function(x, y):
        return x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc"), x // 0.1, x.round(decimals=1)

    check(function, *pairs(dtype), exact=True)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_division_and_bits(dtype):
    def function(x, y, divisor):
        quotients = x // divisor, x % divisor, x.fmod(divisor), x.div(divisor, rounding_mode="trunc")
        return *quotients, x // 4, x % 4, x // 3, x % 3, x & y, x | 3, x ^ y, ~x, x << y, x >> y, x**5

    x, y = pairs(dtype)
    check(function, x, y, y[1:], exact=True)


@pytest.mark.parametrize("divide", [operator.floordiv, operator.mod, torch.fmod])
def test_an_integer_divisor_of_zero_raises(divide):
    x = torch.arange(4)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        run(lower(divide, x, x.clone()), x, x)


def test_bools():
    check(lambda x, y: (x + y, x * y, x & y, ~x, x < y, x.maximum(y), x + 1, x * 0.5), *pairs(torch.bool), exact=True)


def test_promotion_ranks_tensors_above_0d_tensors_above_numbers():
    def function(small, half, wide):
        return small + half, half * wide, wide * half, half == wide, small < 300, small > wide, half + wide

    small, half = torch.tensor([3, 100, 255], dtype=torch.uint8), torch.tensor([0.1, 1, 3], dtype=torch.bfloat16)
    check(function, small, half, torch.tensor(0.1, dtype=torch.float64), exact=True)


def test_casts():
    dtypes = [*FLOATS, torch.int8, torch.int64, torch.bool]
    check(lambda x: [x.to(a).to(b) for a in dtypes for b in dtypes], torch.tensor([0, 0.1, -2.7, 100]), exact=True)


def test_factories():
    def function(x):
        n = x.shape[0]
        ranges = torch.arange(n), torch.arange(2, 3 * n, 3), torch.arange(0.5, n, 0.25), torch.linspace(-1, 2, 7)
        filled = x.new_full((n, 2), n), torch.ones_like(x), torch.zeros(n), torch.tensor(2.5) * x
        return *ranges, *filled, torch.eye(n, 3), torch.linspace(3, 4, 1), torch.tensor([1, 2]), x.new_empty(0, n)

    check(function, torch.ones(5), dynamic=True, then=[[torch.ones(8)]])
