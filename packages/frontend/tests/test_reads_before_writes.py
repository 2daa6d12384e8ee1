"""Mutation and aliasing: a read sees the value of its own moment, and no output gains an alias."""

import torch
from torch.utils.checkpoint import checkpoint

from against_eager import trainable


def test_a_copy_between_inputs_takes_the_old_values(check):
    def step(last, now):
        last[:] = now[:]
        now.add_(2)
        return now

    check(step, (torch.randn(6, 9), torch.randn(6, 9)))


def test_a_foreach_update_does_not_read_what_it_wrote(check):
    def diffuse(ring):
        torch._foreach_sub_([ring], [ring.roll(-1, 0)])

    check(diffuse, (torch.randn(260, 90),))


def test_a_clone_between_overlapping_source_and_target_stays(check):
    def delay(samples):
        samples[3:] = samples[:-3].clone()

    check(delay, (torch.randn(180, 41),), exact=True)


def test_a_square_is_transposed_in_place(check):
    check(lambda x: x.copy_(x.t() + 1), (torch.randn(37, 37),))


def test_a_scatter_result_outlives_its_overwritten_input(check):
    def patch(state, row):
        patched = state.select_scatter(row, 0, 1)
        state.zero_()
        return patched

    check(patch, (torch.randn(4, 7), torch.randn(7)), exact=True)


def test_swapping_columns_reads_both_first(check):
    def swap(flat):
        table = flat.clone().view(-1, 5)
        table[:, [0, 3]] = table[:, [3, 0]]
        return table

    check(swap, (torch.randn(5),), (torch.randn(20),), exact=True)


def test_a_view_of_another_dtype_is_read_before_its_base_is_written(check):
    def tweak(words):
        halves = words.view(torch.int16) + 7
        halves.mul_(2)
        words[:, 2:4] = -9
        return halves.view(torch.int32)

    check(tweak, (torch.arange(54, dtype=torch.int32).view(6, 9),))


def test_neutral_arithmetic_returns_new_memory(check):
    check(lambda a, b: (a / 1, a * 1.0, b + 0), (torch.randn(3, 6), torch.randn(11)))


@torch.library.custom_op("stridewise_hazards::reverse_into", mutates_args=["target"])
def reverse_into(target: torch.Tensor, source: torch.Tensor) -> None:
    for row in range(len(source)):
        target[row] = source[-1 - row]


def transposed_in_memory(x: torch.Tensor) -> torch.Tensor:
    return x.mT.clone(memory_format=torch.contiguous_format).mT


opaque_copy = torch.library.custom_op("stridewise_hazards::opaque_copy", transposed_in_memory, mutates_args=[])
opaque_copy.register_fake(transposed_in_memory)


def test_a_clone_beside_a_mutated_argument_stays_apart(check):
    def reverse(x):
        reverse_into(x, x.clone())
        return x * 2

    check(reverse, (torch.randn(6, 4),), exact=True, native=False)


def test_views_of_an_opaque_result_use_its_declared_strides(check):
    def crop(x, y):
        return opaque_copy(x * 2)[:, None, :, 2:].reshape(3, 1, 25) + y

    check(crop, (torch.randn(3, 5, 7), torch.randn(4, 1)), native=False)


def test_the_branch_not_taken_gets_a_zero_gradient(check):
    def choose(sign, a, b):
        return torch.cond(sign.sum() < 0, lambda a, b: a.cos() + 1, lambda a, b: b.tanh(), (a * 2, b)) - 1

    check(choose, *[(torch.tensor([sign]), trainable(4, 6), trainable(4, 6)) for sign in (-1, 1, -1)])


def test_recomputed_dropout_sees_the_forward_mask(check):
    def drop(x):
        return torch.nn.functional.dropout(x.mT.contiguous(), 0.5)

    x = (torch.rand(96, 100, device=check.device) + 1).requires_grad_()
    y = check.compile(lambda x: checkpoint(drop, x, use_reentrant=False))(x)
    y.sum().backward()
    kept = y != 0
    assert torch.equal(x.grad.mT, kept * 2.0)
    for events in kept, kept[1:] == kept[:-1], kept[:, 1:] == kept[:, :-1]:
        assert abs(events.float().mean() - 0.5) < 0.04


def test_a_second_result_stays_apart_from_scratch_when_the_first_overwrites_an_operand():
    def function(x, weight, other):
        hidden = x @ weight
        both = hidden + weight @ other
        return both.sin() @ weight, (both * 2).cos() @ weight

    arguments = torch.randn(256, 256), torch.randn(256, 256) / 16, torch.randn(256, 256)
    actual = torch.compile(function, backend="stridewise")(*arguments)
    torch.testing.assert_close(actual, function(*arguments), rtol=1e-3, atol=1e-3)
