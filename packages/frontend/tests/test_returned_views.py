"""A returned view, or a detached result, has the history and the layout that it has in eager."""

import pytest
import torch

from against_eager import trainable


def views_and_their_detached_base(x):
    y = x.cos()
    return y[:3], y[3:], y.detach()


def two_views_and_a_loss(x):
    y = x.exp().view(1, 7)
    return y.T, y.flatten(), y.detach(), x.square().sum()


@pytest.mark.parametrize("function", [views_and_their_detached_base, two_views_and_a_loss])
def test_views_keep_their_gradient_beside_a_detached_base(check, function):
    check(function, (trainable(7),))


@pytest.mark.parametrize("view", [torch.t, lambda y: y[1:], lambda y: y[1], lambda y: y.expand(2, 4, 4)])
@pytest.mark.parametrize("order", [1, -1])
def test_the_detached_twin_of_a_view_is_not_viewed_twice(check, view, order):
    check(lambda x: [(y := view(x.sin())), y.detach()][::order], (trainable(4, 4),))


@pytest.mark.parametrize("base", [torch.sin, lambda x: x, lambda x: x.sin().t()])
@pytest.mark.parametrize("later", [lambda y: y, lambda y: y.chunk(2, 1)[1]])
def test_no_gradient_passes_a_view_that_was_taken_under_no_grad(base, later):
    def function(x):
        y = base(x)
        with torch.no_grad():
            target = y[1:]
        return y * 2, later(target)

    x = trainable(4, 4)
    torch._dynamo.reset()
    ours, eagers = torch.compile(function, backend="stridewise")(x), function(x)
    assert [y.requires_grad for y in ours] == [y.requires_grad for y in eagers]
    torch.testing.assert_close(*(torch.autograd.grad(a.sum() + b.square().sum(), x) for a, b in (ours, eagers)))


@pytest.mark.parametrize("reshape", [torch.Tensor.t_, lambda y: y.unsqueeze_(0).transpose_(1, 2)])
def test_a_view_keeps_its_gradient_when_its_base_is_reshaped_in_place(reshape):
    def function(x):
        y = x + 1
        rows = y[1:]
        reshape(y)
        return rows.square().sum() + y.sin().sum()

    x = trainable(3, 3)
    torch._dynamo.reset()
    compiled = torch.compile(function, backend="stridewise")
    torch.testing.assert_close(*(torch.autograd.grad(f(x), x) for f in (compiled, function)))


def view_after_a_transposition(x):
    y = x * 2
    y.t_()
    return y, y[1]


def view_as_gradients_go_off(x):
    y = x * 2
    torch.set_grad_enabled(False)
    return y, y[1:]


def view_in_inference_mode(x):
    with torch.inference_mode():
        rows = x[1:]
    return x * 2, rows


@pytest.mark.parametrize("function", [view_after_a_transposition, view_as_gradients_go_off, view_in_inference_mode])
def test_a_returned_view_has_eagers_layout_and_history(function):
    def observe(function):
        with torch.enable_grad():
            whole, view = function(x)
        return view.detach(), torch.autograd.grad(whole.sum() + view.square().sum(), x)

    x = trainable(4, 4)
    torch._dynamo.reset()
    torch.testing.assert_close(observe(torch.compile(function, backend="stridewise")), observe(function))


def test_ordinary_reshapes_and_detached_views_stay_compiled(check):
    def function(x):
        y = x * 2
        y += 1
        y.unsqueeze_(0)
        z = y.sin()
        with torch.no_grad():
            part = z[0, 1:].detach()
        return z.cos(), part

    check(function, (trainable(4, 4),))


def test_a_detached_input_gets_the_history_of_what_is_written_to_it():
    weight = trainable(4)
    result = torch.compile(lambda x, weight: x.detach().copy_(weight), backend="stridewise")(trainable(4), weight)
    assert torch.equal(torch.autograd.grad(result.sum(), weight)[0], torch.ones(4))


def test_a_write_to_a_view_that_was_transposed_in_place():
    def function(x, w):
        return x.sin().t().t_().mul_(w)

    inputs, tangent = (trainable(4, 4), trainable(4)), torch.randn(4, 4)
    compiled = torch.compile(function, backend="stridewise")
    torch.testing.assert_close(*(torch.autograd.grad(f(*inputs), inputs, tangent) for f in (compiled, function)))


def test_a_view_keeps_the_memory_that_its_base_gives_up():
    def function(x):
        rows = x[1:]
        x.data = x.data * 2
        return rows, x + 1

    x = trainable(3, 3)
    torch._dynamo.reset()
    torch.testing.assert_close(torch.compile(function, backend="stridewise")(x * 1), function(x * 1))


def test_a_result_and_its_detached_twin_are_two_objects():
    first, second = torch.compile(lambda x: ((y := x * 2), y.detach()), backend="stridewise")(torch.ones(3))
    assert second.requires_grad_() is not first and not first.requires_grad


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "view",
    [
        lambda x, w: x.mul_(w)[1:],
        lambda x, w: x[1:].mul_(w[1:]),
        lambda x, w: (x[1:], x.add_(w))[0],
        lambda x, w: x.add_(w).unbind(0),
    ],
    ids=["after", "written", "before", "unbind"],
)
def test_a_view_of_an_input_that_comes_to_need_a_gradient(check, view, dynamic):
    check(view, (torch.randn(4, 5), trainable(4, 5)), dynamic=dynamic, native=False)


def test_a_returned_view_of_an_expanded_input(check):
    x = torch.randn(1).expand(9).requires_grad_()
    check(lambda x: (x.reshape(x.shape[::-1]), x * 2), (x,), dynamic=True, native=False)
