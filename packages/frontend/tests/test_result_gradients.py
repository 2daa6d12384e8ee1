"""Gradients are eager's whichever results are differentiated, and whatever is written before the backward pass."""

import gc
import os
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import stridewise
from against_eager import trainable


def gradients(function, inputs, used):
    results = function(*inputs)
    return torch.autograd.grad(sum(results[n].sum() for n in used), inputs, allow_unused=True)


def on(check, *values):
    return [x.to(check.device).requires_grad_() for x in values]


def logged(x, w):
    hidden = x * w
    left, right = hidden.chunk(2)
    return hidden.sum(), x.sqrt().mean(), left.log(), right * 2, w.sign()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("verify", [False, True])
def test_a_result_without_a_gradient_adds_nothing(check, dynamic, verify):
    inputs = on(check, torch.arange(6.0), torch.ones(6))
    compiled = check.compile(logged, dynamic, verify=verify)
    for used in [0], [3], [4], [0, 1, 2, 3, 4]:
        assert_close(gradients(compiled, inputs, used), gradients(logged, inputs, used), equal_nan=True)


def with_constant_gradients(x, w, empty):
    return torch.cat([empty, x]), empty.repeat(2), w**0, x.sgn() + w.floor(), x.exp()


@torch.compiler.nested_compile_region
def two_heads(x, w):
    return x * 2, x.sqrt() * w


def with_a_region(x, w, empty):
    first, second = two_heads(x, w)
    return *two_heads(first, w), second, empty * 2, two_heads(w, x)[0]


@pytest.mark.parametrize("function", [with_constant_gradients, with_a_region])
def test_a_gradient_is_none_exactly_where_eagers_is(check, function):
    inputs = on(check, torch.arange(4.0), torch.rand(4), torch.ones(0))
    compiled = check.compile(function)
    for used in [0], [1], [2], [3], [4], [0, 2]:
        assert_close(gradients(compiled, inputs, used), gradients(function, inputs, used), equal_nan=True)


def test_unused_complex_results_add_nothing(check):
    def function(x):
        z = torch.fft.fft(x)
        return z.real * 2, z.abs().sqrt(), z

    inputs = on(check, torch.zeros(6))
    assert_close(gradients(check.compile(function), inputs, [0]), gradients(function, inputs, [0]))


def test_unused_subclasses_add_nothing():
    def function(x, w):
        return x * 2, x.sqrt() * w

    inputs = [TwoTensor(torch.zeros(3), torch.ones(3)).requires_grad_() for _ in "xw"]
    x_grad, w_grad = gradients(torch.compile(function, backend="stridewise"), inputs, [0])
    assert x_grad.a.tolist() == x_grad.b.tolist() == [2, 2, 2]
    assert w_grad is None


class Balanced(torch.autograd.Function):
    @staticmethod
    def forward(context, x, w):
        return x * 2, w * 3

    @staticmethod
    def backward(context, first, second):
        return first / (second.sum() + 1), second


class WithSideLoss(torch.autograd.Function):
    @staticmethod
    def forward(context, x, loss):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient, gradient.new_ones(())


def balanced(x, w):
    return *Balanced.apply(x, w), x.sqrt()


def with_side_losses(x, w):
    return WithSideLoss.apply(x, w.sum()), WithSideLoss.apply(x * 2, w.square().sum()), x.sqrt()


@pytest.mark.parametrize("function", [balanced, with_side_losses])
def test_a_backward_in_python_runs_whole_or_not_at_all(check, function):
    inputs = on(check, torch.arange(4.0), torch.randn(4))
    compiled = check.compile(function)
    for used in [0], [1], [2], [0, 1]:
        assert_close(gradients(compiled, inputs, used), gradients(function, inputs, used))


def jagged(values):
    return torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 2, 5]))


def test_jagged_results_keep_their_ragged_size_and_need_not_all_be_used():
    def function(x, w):
        return F.linear(x, w).sin(), x * 2

    inputs = trainable(5, 3), trainable(3, 3)
    found = []
    for f in torch.compile(function, backend="stridewise"), function:
        first, second = f(x := jagged(inputs[0]), inputs[1])
        assert first.shape == second.shape == x.shape
        found.append(torch.autograd.grad(first.values().sum(), inputs))
    assert_close(*found)


def test_a_jagged_input_gets_a_gradient_of_its_own_size():
    def function(values, w, linear):
        return [linear(jagged(values), w)]

    def linear(x, w):
        return F.linear(x, w).sin().values()

    inputs = trainable(5, 3), trainable(3, 3)
    both = torch.compile(linear, backend="stridewise"), linear
    assert_close(*(gradients(partial(function, linear=f), inputs, [0]) for f in both))


def test_compiled_autograd_runs_past_an_unused_result():
    def step(x):
        hidden, loss = plainly(x)
        loss.backward()
        return hidden.detach()

    x = torch.ones(3, requires_grad=True)
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(step, backend="stridewise")(x)
    torch._dynamo.reset()
    assert x.grad.tolist() == [8, 8, 8]


def test_unused_logits_cost_no_tensor_of_zeros():
    def model(x, w):
        logits = x @ w
        return F.cross_entropy(logits, torch.arange(8)), logits

    loss, _ = torch.compile(model, backend="stridewise")(trainable(8, 4), trainable(4, 50))
    with torch.profiler.profile() as trace:
        loss.backward()
    assert not [event.name for event in trace.events() if "zero" in event.name]


def test_no_gradient_passes_from_one_graph_to_the_one_before():
    first = torch.compile(lambda x: x.sqrt(), backend="stridewise")
    second = torch.compile(lambda y, w: (w * 2, y * w), backend="stridewise")
    x, w = trainable(3), trainable(3)
    second(first(x), w)[0].sum().backward()
    assert x.grad is None


def running_average(x, average):
    y = x * (average + 1)
    average.lerp_(x.detach(), 0.5)
    return y


def cloned_state(x, state):
    y = (x * state.clone()).sin()
    state.copy_(y.detach())
    return y


def shrinking_mask(x, mask):
    y = x * (mask.t() > 0).t()
    mask.sub_(1)
    return y


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", [running_average, cloned_state, shrinking_mask])
def test_the_backward_pass_reads_a_state_from_before_its_update(check, function, dynamic):
    check(function, (trainable(5, 7), torch.randn(5, 7)), dynamic=dynamic)
    check(function, (trainable(5, 7), torch.randn(5, 14)[:, ::2]), dynamic=dynamic, native=False)


def test_the_caller_may_update_a_state_before_the_backward_pass(check):
    def function(x, state):
        return (x * (state + 1)).sin()

    def gradient(function):
        state = torch.arange(5.0, device=check.device)
        result = function(x, state)
        state.mul_(2)
        return torch.autograd.grad(result.sum(), x)

    [x] = on(check, torch.randn(5))
    assert_close(gradient(check.compile(function)), gradient(function))


@pytest.mark.parametrize("changed", ["weight", "result"])
def test_a_write_to_what_was_saved_is_reported_through_any_view(changed):
    x, weight = trainable(2, 3, 4), trainable(5, 4)
    result = torch.compile(lambda x, w: F.linear(x, w).flatten(0, 1).exp().view(2, 3, 5), backend="stridewise")(
        x, weight
    )
    with torch.no_grad():
        {"weight": weight, "result": result}[changed].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize("operator", [torch.mm, lambda x, w: F.conv1d(x[None], w[..., None])], ids=["mm", "conv"])
def test_autocast_stays_out_of_the_backward_pass_of_a_float32_region(check, operator):
    def function(x, w):
        with torch.autocast(check.device, enabled=False):
            return [operator(x, w).square()]

    inputs = on(check, torch.randn(9, 9), torch.randn(9, 9))
    found = [
        gradients(torch.autocast(check.device, torch.bfloat16)(f), inputs, [0])
        for f in (check.compile(function), function)
    ]
    assert_close(*found, rtol=1e-4, atol=1e-3)


def test_grad_dtype_is_followed_when_it_changes(check):
    def function(w, x):
        return [w * x]

    compiled, x = check.compile(function), torch.tensor([1.001, 2.003, 3.007], device=check.device)
    for dtype in torch.bfloat16, torch.float32, None:
        [w] = on(check, torch.ones(3).bfloat16())
        w.grad_dtype = dtype
        assert_close(*(torch.autograd.grad(f(w, x)[0].sum(), w) for f in (compiled, function)), rtol=0, atol=0)


def test_a_dual_tensor_keeps_its_tangent_after_a_plain_call(check):
    compiled, x = check.compile(lambda x: x * x), torch.tensor([1.0, 2.0], device=check.device)
    with forward_ad.dual_level():
        compiled(x)
        assert forward_ad.unpack_dual(compiled(forward_ad.make_dual(x, x))).tangent.tolist() == [2, 8]


def test_a_penalty_on_a_gradient_is_refused_rather_than_dropped():
    x = trainable(3)
    loss = torch.compile(lambda x: x.exp().sum(), backend="stridewise")(x)
    [gradient] = torch.autograd.grad(loss, x, create_graph=True)
    assert_close(gradient, x.exp())
    with pytest.raises(RuntimeError, match="double backward"):
        (x.sum() + gradient.square().sum()).backward()


def plainly(x):
    hidden = x * 2
    return hidden, hidden.square().sum()


def in_a_checkpoint(x):
    hidden = x * 2
    return hidden, checkpoint(torch.square, hidden, use_reentrant=False).sum()


def from_one_of_two_views(x):
    base = x * 2
    hidden = base[1:]
    return hidden, hidden.square().sum(), base[:1]


def from_a_written_input(x):
    return x.mul_(2), x.square().sum()


def retain(hidden, loss, x):
    hidden.retain_grad()
    loss.backward()


def change(hidden, loss, x):
    hidden.register_hook(torch.neg)
    loss.backward()


def keep(hidden, loss, x):
    hidden.register_hook([].append)
    (loss + hidden.sum()).backward()


def ask(hidden, loss, x):
    torch.autograd.grad(loss + hidden.sum(), [hidden, x])


def ask_for_it_alone(hidden, loss, x):
    torch.autograd.grad(loss, hidden, allow_unused=True)


@pytest.mark.parametrize("look", [retain, change, keep, ask, ask_for_it_alone])
@pytest.mark.parametrize("model", [plainly, in_a_checkpoint, from_one_of_two_views, from_a_written_input])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_gradient_between_two_results_is_not_shown_in_part(model, look, device):
    x = torch.ones(3, device=device, requires_grad=True)
    hidden, loss, *_ = torch.compile(model, backend="stridewise", fullgraph=True)(x + 0)
    with pytest.raises(RuntimeError, match="cannot show the gradient"):
        look(hidden, loss, x)


def test_a_hook_that_ignores_its_gradient_runs_once():
    x, calls = torch.ones(3, requires_grad=True), []
    results = torch.compile(plainly, backend="stridewise")(x)
    for result in results:
        result.register_hook(lambda gradient: calls.append(None) or gradient)
    (results[0].sum() + results[1]).backward()
    assert x.grad.tolist() == [10, 10, 10] and len(calls) == 2


def test_a_whole_gradient_is_shown():
    x = torch.ones(3, requires_grad=True)
    hidden, loss = torch.compile(plainly, backend="stridewise")(x)
    hidden.retain_grad()
    hidden.register_hook(torch.neg)
    loss.register_hook(torch.neg)
    assert torch.autograd.grad(hidden.sum(), [hidden], retain_graph=True)[0].tolist() == [-1, -1, -1]
    hidden.grad = None
    hidden.sum().backward()
    assert hidden.grad.tolist() == [-1, -1, -1] and x.grad.tolist() == [-2, -2, -2]


@pytest.mark.parametrize("differentiate", [lambda loss, x: loss.backward(), torch.autograd.grad])
def test_a_step_leaves_nothing_to_the_garbage_collector(differentiate):
    compiled = torch.compile(plainly, backend="stridewise")

    def step():
        differentiate(compiled(x := trainable(3))[1], x)
        return weakref.ref(x)

    step()
    gc.disable()
    try:
        assert step()() is None
    finally:
        gc.enable()


def overwrites_what_is_saved(x):
    y = x.exp()
    return y.mul_(2)


@pytest.mark.parametrize("function", [lambda x: x // 3, overwrites_what_is_saved])
def test_a_backward_pass_that_autograd_refuses_fails_only_when_it_runs(function):
    torch._dynamo.reset()
    x = torch.randn(5, requires_grad=True)
    result = torch.compile(function, backend="stridewise", fullgraph=True)(x)
    torch.testing.assert_close(result, function(x))
    with pytest.raises(RuntimeError, match=r"not implemented|inplace operation"):
        result.sum().backward()


def test_dynamo_traces_nothing_of_ours_in_a_backward_pass_that_starts_in_a_compiled_function():
    def step(x):
        x.sin().sum().backward()

    torch._dynamo.reset()
    torch.compile(step, backend="stridewise")(x := torch.randn(4, requires_grad=True))
    torch.testing.assert_close(x.grad, x.cos())
    seen = [code().co_filename for code in torch._dynamo.convert_frame.input_codes.seen if code()]
    assert __file__ in seen
    assert not [name for name in seen if name.startswith(os.path.dirname(stridewise.__file__))]
