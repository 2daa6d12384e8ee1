"""Index arithmetic never overflows, but a user's number that joins it wraps as int64 does."""

import pytest
import torch
from torch.testing import assert_close


def test_a_run_time_seed_wraps_when_it_is_scaled():
    def mixed(x, seed):
        state = (torch.arange(len(x)) + seed) * 48271
        return state > 0, state % 7, state // 48271

    torch._dynamo.reset()
    compiled = torch.compile(mixed, backend="stridewise", dynamic=True)
    for seed in 5, 1_700_000_000_123_456_789, -(2**61):
        assert_close(compiled(torch.ones(9), seed), mixed(torch.ones(9), seed))


def test_a_long_chain_of_reshapes_at_run_time_sizes(check):
    def shuffled(x):
        shape = x.shape
        for _ in range(8):
            x = x.permute(2, 0, 1).reshape(shape) + 1
        return x

    check(shuffled, [torch.randn(5, 6, 7)], [torch.randn(30, 14, 22)], dynamic=True, exact=True)


@pytest.mark.parametrize(("start", "power"), [(100_000, 2), (2**21, 3), (3_000_000, 3)])
def test_a_small_size_whose_terms_are_huge(check, start, power):
    def outer_power(x):
        result = tail = x[start:]
        for _ in range(power - 1):
            result = result[..., None] * tail
        return result.flatten().roll(2)

    calls = [[torch.randint(-5, 5, (start + n,), dtype=torch.int8)] for n in (5, 7)]
    check(outer_power, *calls, dynamic=True, exact=True)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
def test_quotients_beside_the_limits_of_32_bits(check, dtype):
    limits = torch.iinfo(dtype)
    values = [limits.min + 1, limits.max, limits.max - 1, -(2**31), -(2**31) - 1, 2**31 - 1, 2**31, 2**32, -7, -1, 1, 3]
    values = torch.tensor([n for n in values if limits.min < n <= limits.max], dtype=dtype)
    a, b = torch.cartesian_prod(values, values).repeat(3, 1).T.contiguous()
    check(lambda a, b: (a // b, a % b, a.div(b, rounding_mode="trunc"), a.fmod(b)), (a, b), exact=True)
