"""Positions are simplified as true integers, but a user's number that joins them wraps as int64 does."""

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
