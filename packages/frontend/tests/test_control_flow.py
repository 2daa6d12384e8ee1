"""Branches, loops and repeated regions run with compiled bodies."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch.utils.checkpoint import checkpoint

import stridewise
from against_eager import trainable
from stridewise_runtime.frozen import Frozen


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


def test_carried_values_change_places_and_are_copied_if_there_is_no_turn():
    def lay_out(x):
        return x.t().contiguous().t()

    def turn(n, a, b):
        return n + 1, lay_out(b * 2), lay_out(a + b.flip(0))

    def function(limit, a, b):
        return while_loop(lambda n, a, b: n < limit, turn, (torch.zeros_like(limit), a, b))[1:]

    compiled = torch.compile(function, backend="stridewise", fullgraph=True)
    first = lay_out(torch.randn(4, 6)), lay_out(torch.randn(4, 6))
    for limit in 3, 0:
        expected = first
        for _ in range(limit):
            expected = turn(0, *expected)[1:]
        results = compiled(torch.tensor(limit), *first)
        torch.testing.assert_close(results, expected)
        assert results[0].untyped_storage().data_ptr() != first[0].untyped_storage().data_ptr()


def test_a_loop_that_counts_on_the_host_around_a_branch(check):
    def turn(n, y):
        return n + 1, torch.cond(y.sum() > 0, lambda y: y - 1, lambda y: y.cos() + 2, (y,))

    def function(x):
        count, y = while_loop(lambda n, y: n < y.shape[0], turn, (0, x))
        return y * count

    check(function, (torch.randn(5, 3),), (torch.randn(2, 4),), dynamic=True)


def test_the_gradient_of_a_while_loop(check):
    def function(limit, x, w):
        return while_loop(lambda n, y: n < limit, lambda n, y: (n + 1, (y * w).sin()), (torch.zeros_like(limit), x))[1]

    check(function, (torch.tensor(3), trainable(2, 3), trainable(3)), native=False)


def test_scan_and_map(check):
    def step(carry, row):
        carry = (carry + row).tanh()
        return carry, carry * 2

    def function(start, rows):
        return scan(step, start, rows), map_rows(lambda row, y: row.exp() * y, rows, start)

    check(function, (torch.randn(4), torch.randn(4, 5).t()), native=False)


def test_rows_of_any_layout_at_dynamic_sizes(check):
    def function(rows, y):
        return map_rows(lambda row, y: (row * y).t().reshape(-1), rows, y)

    check(function, (torch.randn(6, 4, 5).permute(2, 1, 0), torch.randn(4, 6)), dynamic=True, native=False)


def test_a_scan_whose_carry_is_also_saved_for_its_gradient(check):
    def function(start, rows, w):
        return scan(lambda carry, row: ((carry @ w + row).tanh(), carry * row), start, rows)

    check(function, (trainable(2, 4), trainable(3, 2, 4), trainable(4, 4)), native=False)


def test_a_repeated_region_with_gradients(check):
    @torch.compiler.nested_compile_region
    def block(x, gain):
        return (x * gain).tanh() + x

    check(lambda x, a, b: block(block(x, a), b), (trainable(3, 4), trainable(4), trainable(4)))


class Layer(nn.Linear):
    @torch.compiler.nested_compile_region
    def forward(self, x):
        return (x @ self.weight.tanh()).sin()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(Layer(16, 16), Layer(16, 16))
        self.even, self.odd = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        def turn(n, y):
            sides = (lambda y, layer=layer: y @ layer.weight.tanh() + layer.bias for layer in (self.even, self.odd))
            return n + 1, torch.cond(n % 2 == 0, *sides, (y,))

        return while_loop(lambda n, y: n < 3, turn, (torch.zeros((), dtype=torch.int64), self.layers(x)))[1]


@torch.no_grad()
def test_weights_that_bodies_read_are_frozen(monkeypatch):
    setups, set_up = [], Frozen._set_up
    monkeypatch.setattr(Frozen, "_set_up", lambda *args: setups.append(1) or set_up(*args))
    model, x, options = Recurrent(), torch.randn(5, 16), {"freezing": True, "target": "interpreter"}
    compiled = torch.compile(model, backend="stridewise", fullgraph=True, options=options)
    for count, changed in enumerate([model.layers[1], model.odd, model.even], 1):
        changed.weight.data.mul_(2)
        torch.testing.assert_close([compiled(x), compiled(x)], [model(x)] * 2, rtol=1e-4, atol=1e-4)
        assert len(setups) == count

    [graph] = stridewise.explain(model, x, options=options).graphs
    once, always = ([row.ir for row in graph.rows if (row.seconds is None) == is_once] for is_once in (True, False))
    assert len(once) == 3 and all("tanh(" in ir for ir in once) and not any("tanh(" in ir for ir in always)
    assert once[0] == once[1] and graph.host_program.count("def function") == 1 + 4  # a region, and setups


@torch.no_grad()
def test_frozen_work_of_a_branch_that_is_not_taken_raises_nothing():
    class Guarded(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.rows = nn.Buffer(torch.randn(4, 8)), nn.Buffer(torch.tensor([0, 9]))

        def forward(self, flag, x):
            return torch.cond(flag, lambda x: x + self.table[self.rows].exp(), lambda x: x + 1, (x,))

    compiled, x = torch.compile(Guarded(), backend="stridewise", options={"freezing": True}), torch.randn(2, 8)
    torch.testing.assert_close(compiled(torch.tensor(False), x), x + 1)
    with pytest.raises(IndexError):
        compiled(torch.tensor(True), x)


def test_checkpointing_replays_atens_random_stream(check):
    def function(x):
        return checkpoint(lambda x: F.dropout(x.sin(), 0.5).exp(), x, use_reentrant=False)

    check(function, (trainable(4, 9),), native=False, fallback_random=True)
