"""Branches, loops and repeated regions run with compiled bodies."""

import torch
import torch.nn.functional as F
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch.utils.checkpoint import checkpoint

from against_eager import trainable


def test_each_call_takes_its_own_branch(check):
    def function(flag, a, b):
        return torch.cond(flag.sum() > 0, lambda a, b: a.sin() * 2, lambda a, b: b.exp(), (a + 1, b)) * 3

    check(function, *[(torch.tensor([sign]), trainable(3, 5), trainable(3, 5)) for sign in (1, -1)])


def test_a_branch_on_a_dynamic_size(check):
    def function(x):
        return torch.cond(x.shape[0] > 4, lambda x: x.cos().sum(0), lambda x: x.amax(0), (x,)) + 1

    check(function, (torch.randn(6, 3),), (torch.randn(3, 7),), dynamic=True)


def test_branches_whose_results_differ_in_size(check):
    def function(flag, x):
        return torch.cond(flag, lambda x: x[:2] + 1, lambda x: x[1:] * 2, (x,)).relu()

    check(function, *[(torch.tensor(flag), torch.randn(5, 3)) for flag in (True, False)])


def test_a_while_loop_with_a_transposed_carry(check):
    def function(limit, x):
        start = torch.zeros_like(limit), x.t()
        return while_loop(lambda n, y: n < limit, lambda n, y: (n + 1, y.sin() + n), start)[1] * 2

    check(function, *[(torch.tensor(limit), torch.randn(4, 3)) for limit in (3, 0)])


def test_scan_and_map(check):
    def step(carry, row):
        carry = (carry + row).tanh()
        return carry, carry * 2

    def function(start, rows):
        return scan(step, start, rows), map_rows(lambda row, y: row.exp() * y, rows, start)

    check(function, (torch.randn(4), torch.randn(4, 5).t()), native=False)


def test_a_scan_whose_carry_is_also_saved_for_its_gradient(check):
    def function(start, rows, w):
        return scan(lambda carry, row: ((carry @ w + row).tanh(), carry * row), start, rows)

    check(function, (trainable(2, 4), trainable(3, 2, 4), trainable(4, 4)), native=False)


def test_a_repeated_region_with_gradients(check):
    @torch.compiler.nested_compile_region
    def block(x, gain):
        return (x * gain).tanh() + x

    check(lambda x, a, b: block(block(x, a), b), (trainable(3, 4), trainable(4), trainable(4)))


def test_checkpointing_replays_atens_random_stream(check):
    def function(x):
        return checkpoint(lambda x: F.dropout(x.sin(), 0.5).exp(), x, use_reentrant=False)

    check(function, (trainable(4, 9),), native=False, fallback_random=True)
