"""Writes that torch's functionalisation gets wrong."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from against_eager import trainable


def through_a_diagonal(x):
    x.diagonal().as_strided((3,), (1,), 1).mul_(2)
    return x.sin() + 1


def read_around_after_a_write(x):
    x.add_(1)
    return x.as_strided((4,), (2,)) * 2


def through_an_expansion(x):
    y = x.cos()
    y.expand(2, 3, 5)[1].mul_(3)
    return y + 1


def fill_overlapping_windows(x):
    y = x.cos()
    y.unfold(1, 3, 1)[:2].fill_(4)
    return y * x


def shift_rows_with_gaps(x):
    x[:, 1:] += x[:, :-1]
    return x * 2


def read_again_in_other_modes(x):
    with torch.no_grad():
        first = x.exp()
        x.as_strided((2,), (1,)).zero_()
    with torch.autocast(x.device.type, torch.bfloat16):
        x.as_strided((2,), (3,)).add_(1)
        return first, (x * 1) @ first.t()


WRITES = [
    through_a_diagonal,
    read_around_after_a_write,
    through_an_expansion,
    fill_overlapping_windows,
    read_again_in_other_modes,
    lambda x: x.as_strided((6,), (1,), 33).add_(1) * 2,
]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("write", WRITES, ids=lambda write: write.__name__)
def test_the_write_reaches_what_it_does_in_eager(check, write, dynamic):
    pool = torch.randn(5, 3, 5)
    check(write, (pool[0],), (pool[2],), dynamic=dynamic, native=False)


@pytest.mark.parametrize("write", [through_a_diagonal, through_an_expansion], ids=lambda write: write.__name__)
def test_gradients_pass_the_write(check, write):
    check(lambda x: write(x * 2), (trainable(3, 5),), native=False)


def test_the_write_is_seen_in_a_checkpoint(check):
    check(lambda x: checkpoint(through_an_expansion, x * 2, use_reentrant=False), (trainable(3, 5),), native=False)


def test_a_shift_over_its_own_source_is_as_sequential_as_in_eager():
    x = torch.arange(15.0).view(3, 5)
    compiled = torch.compile(shift_rows_with_gaps, backend="stridewise")
    assert torch.equal(compiled(x.clone()), shift_rows_with_gaps(x.clone()))


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x[1:].copy_(x[:-1]),
        lambda x: x[:1].clone().expand(3).add_(x[:3]),
        lambda x: x.unfold(0, 2, 1)[0, :1].expand(2).neg_(),
    ],
    ids=["overlap", "expanded", "expanded window"],
)
def test_what_eager_refuses_is_refused(write):
    torch._dynamo.reset()
    for function in write, torch.compile(write, backend="stridewise"):
        with pytest.raises(RuntimeError, match="single memory location"):
            function(torch.zeros(6))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_diagonal_is_filled_by_a_kernel_at_any_offset(check, dynamic):
    def function(x):
        x[2].fill_diagonal_(0)
        y = x * 2
        y[1, :, :3].fill_diagonal_(5)
        return y

    pool = torch.randn(6, 4, 5)
    check(function, (pool[:3],), (pool[2:5],), dynamic=dynamic)


def test_a_diagonal_wraps_at_any_offset(check):
    pool = torch.randn(3, 9, 3)
    check(lambda x: x.fill_diagonal_(7, wrap=True) * 2, (pool[0],), (pool[1],), native=False)


def test_parts_of_one_tensor_that_are_apart_stay_in_kernels(check):
    def function(x):
        x[:, 0] = x[:, 1]
        x[::2] += x[1::2]
        return x.mul_(x)

    check(function, (torch.randn(6, 5),))


def test_an_input_is_given_other_data_and_then_written():
    def function(x, y):
        x.data = y * 2
        return x.add_(1) + y

    x = torch.zeros(3)
    assert torch.compile(function, backend="stridewise")(x, torch.ones(3)).tolist() == [4, 4, 4]
    assert x.tolist() == [3, 3, 3]


def test_writes_through_conjugates(check):
    def function(z, w):
        z.conj().imag.add_(1)
        w.mul_(1j)
        return z * 1, w.imag + 0

    z, w = torch.randn(2, 6, dtype=torch.complex64)
    check(lambda z, w: function(z, w.conj()), (z.clone(), w.clone()), native=False)
    z, w = z.to(check.device), w.to(check.device)
    actual, expected = (f(z.clone(), w.clone().conj()) for f in (check.compile(function), function))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("written", ["base", "view", "sibling"])
def test_the_gradient_of_a_view_follows_a_foreach_write(check, written):
    def function(a):
        base = a + a
        view = base[1:]
        target = {"base": base, "view": view, "sibling": base[:2]}[written]
        torch._foreach_mul_([target], [a[: len(target)]])
        return view.sum()

    check(function, (trainable(3),), native=False)


@pytest.mark.parametrize("copy", [torch.flatten, torch.Tensor.contiguous, lambda x: x.reshape(5, 9)])
@pytest.mark.parametrize("write", [lambda x: x.add_(1), lambda x: x.fill_(1), lambda x: x[2:].mul_(3)])
@pytest.mark.parametrize("is_input", [True, False], ids=["input", "slice"])
def test_a_copy_of_a_written_tensor_with_gaps_stays_a_copy(check, is_input, write, copy):
    def function(x):
        x = x if is_input else x[:, :5]
        write(x)
        return copy(x[:]).mul_(2) + 1, copy(x.t().t())

    whole = torch.randn(9, 15)
    check(function, (whole[:, :5] if is_input else whole,), native=False)


def test_a_written_result_keeps_its_gaps(check):
    def function(x):
        y = torch.empty_strided((9, 5), (15, 1), device=x.device).copy_(x)
        return y.add_(1)[2:]

    check(function, (torch.randn(9, 5),), native=False)


@torch.compiler.allow_in_graph
def dense_tail(x):
    return x[1:].contiguous()


@torch.library.custom_op("untraceable_writes::row_stride", mutates_args=())
def row_stride(x: torch.Tensor) -> torch.Tensor:
    return x.new_tensor(x.stride(0))


row_stride.register_fake(lambda x: x.new_empty(()))

NOTICE_GAPS = {
    "checkpoint": lambda x: checkpoint(lambda y: y[1:].contiguous().relu_(), x, use_reentrant=False),
    "function": lambda x: dense_tail(x).add_(1),
    "reshape": lambda x: x[:, ::2].reshape(-1).add_(1),
    "view": lambda x: x[:, ::2].view(-1) * 1,
    "operator": lambda x: row_stride(x[:2]) + row_stride(x),
    "stride": lambda x: x * x[1:].stride(0),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("reader", NOTICE_GAPS)
def test_the_gaps_of_a_written_input_stay_for_all_who_can_tell(check, reader, dynamic):
    read = NOTICE_GAPS[reader]
    check(lambda x: read(x.mul_(2)), (torch.randn(4, 8)[:, :7],), dynamic=dynamic, native=False)


def test_a_view_that_needs_the_gaps_outlasts_a_write(check):
    def function(x):
        flat = x[:, ::2].view(-1)
        x.mul_(2)
        return flat + 1

    check(function, (torch.randn(4, 8)[:, :7],), native=False)
