"""The backward graph may restride and overwrite what the forward one saved, and nobody can tell."""

import logging
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from stridewise_ir import Convolution, InterpreterTarget, Placement, Traits


class Thrifty(InterpreterTarget):
    """Pads every odd row, convolves channels-last, and overwrites every dead buffer."""

    traits = Traits(row_alignment=64, largest_planned=0)

    def place(self, product, frozen):
        return Placement(channels_last=True) if isinstance(product.form, Convolution) else Placement(multiple=16)


def function(x, up, down):
    return ((x @ up).tanh() @ down).log_softmax(1).sum(0)


@pytest.fixture
def both():
    torch._dynamo.reset()
    inputs = [(torch.randn(shape) / 10).requires_grad_() for shape in ((70, 8), (8, 1001), (1001, 64))]
    return inputs, torch.compile(function, backend="stridewise", options={"target": Thrifty})


def test_a_retained_graph_runs_again_after_one_that_was_not_retained(both):
    inputs, compiled = both
    tangent = torch.randn(64)
    expected = torch.autograd.grad(function(*inputs), inputs, tangent)
    torch.autograd.grad(compiled(*inputs), inputs, tangent)
    out = compiled(*inputs)
    for retain in (True, True, False):
        assert_close(torch.autograd.grad(out, inputs, tangent, retain_graph=retain), expected, rtol=1e-4, atol=1e-4)


def test_hooks_may_hand_saved_tensors_back_with_other_strides(both):
    inputs, compiled = both
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.t().contiguous(), lambda x: x.t()):
        out = compiled(*inputs)
    actual, expected = (torch.autograd.grad(y.square().sum(), inputs) for y in (out, function(*inputs)))
    assert_close(actual, expected, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("device", "target"), [("cpu", Thrifty), pytest.param("cuda", None, marks=pytest.mark.gpu)])
def test_convolutions_train_channels_last_and_give_eagers_strides(device, target, dynamic):
    def network(x, first, second, bias):
        hidden = F.conv2d(x, first, padding=1).tanh()
        mixed = F.conv2d(hidden, second, bias, padding=1).sin() + hidden
        return F.conv2d(F.avg_pool2d(mixed, 2), second, stride=2)

    def observe(function):
        result = function(*inputs)
        return result, *torch.autograd.grad(result.square().sum(), inputs)

    torch._dynamo.reset()
    shapes = (2, 3, 12, 14), (4, 3, 3, 3), (4, 4, 3, 3), (4,)
    inputs = [(torch.randn(shape, device=device) / 4).requires_grad_() for shape in shapes]
    compiled = torch.compile(network, backend="stridewise", dynamic=dynamic, options={"target": target})
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_close(observe(compiled), observe(network), rtol=1e-4, atol=1e-4, check_stride=True)


@pytest.mark.parametrize("hooked", [False, True])
def test_padded_logits_are_overwritten_by_their_widened_gradient(hooked, caplog):
    def loss(x, table):
        return F.cross_entropy(F.linear(x, table), torch.arange(20) * 50)

    def tight_copy(x):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).copy_(x) if 0 not in x.stride() else x

    torch._dynamo.reset()
    inputs = [torch.randn(rows, 16, requires_grad=True) for rows in (20, 1001)]
    hooks = torch.autograd.graph.saved_tensors_hooks(tight_copy, lambda x: x) if hooked else nullcontext()
    with caplog.at_level(logging.DEBUG, "stridewise.scheduled"):
        with hooks:
            result = torch.compile(loss, backend="stridewise", options={"target": Thrifty})(*inputs)
        for retain in True, False:
            assert_close(
                torch.autograd.grad(result, inputs, retain_graph=retain), torch.autograd.grad(loss(*inputs), inputs)
            )
    backward = [record.args[1] for record in caplog.records if record.name == "stridewise.scheduled"][-1]
    assert any(x.shape == (20, 1001) for step in backward.steps for x in step.defines if x in backward.inputs)


def test_a_backward_pass_that_checks_for_errors():
    def total(x):
        return torch.linalg.eigvals(x).real.square().sum()

    torch._dynamo.reset()
    x = torch.randn(3, 3, requires_grad=True)
    compiled = torch.compile(total, backend="stridewise", fullgraph=True)
    torch.testing.assert_close(*(torch.autograd.grad(f(x), x) for f in (compiled, total)), rtol=1e-4, atol=1e-4)


def test_the_copy_of_an_expanded_input_is_saved(check):
    x = torch.randn(4, 5, requires_grad=True)
    check(lambda x, scale: x * scale.clone(), (x, torch.randn(4, 1).expand(4, 5)), native=False)


def test_a_symbolic_float_stays_in_the_forward_pass_of_a_graph_that_is_cut(check):
    def doubled_corners(x, scale):
        y = x * scale
        y.as_strided([2, 1], [7, 2]).mul_(2)
        return y

    check(doubled_corners, (torch.randn(3, 5, requires_grad=True), 0.5), dynamic=True, native=False)


def test_float64_attention_saves_float64_statistics():
    torch._dynamo.reset()
    inputs = [torch.randn(1, 2, 8, 16, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    eager = F.scaled_dot_product_attention
    compiled = torch.compile(lambda *x: eager(*x), backend="stridewise", options={"target": "interpreter"})
    assert_close(*(torch.autograd.grad(f(*inputs).square().sum(), inputs) for f in (compiled, eager)))


@pytest.mark.parametrize("activation", [torch.nn.ReLU, torch.nn.SiLU, torch.nn.ReLU6])
@pytest.mark.parametrize("training", [False, True])
def test_activations_that_are_computed_again_see_the_norm_as_it_was(activation, training):
    def gradient(compile):
        torch.manual_seed(0)
        norm, x = torch.nn.BatchNorm2d(4), torch.randn(4, 3, 8, 8, requires_grad=True)
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), norm, activation(), torch.nn.Conv2d(4, 2, 3))
        result = compile(model.train(training))(x)
        model.train()(torch.randn(4, 3, 8, 8) * 3 + 5)
        norm.weight.data.neg_()
        norm.bias.data.add_(1)
        return torch.autograd.grad(result.square().sum(), x)

    torch._dynamo.reset()
    ours = gradient(lambda model: torch.compile(model, backend="stridewise"))
    assert_close(ours, gradient(lambda model: model), rtol=1e-4, atol=1e-4)
