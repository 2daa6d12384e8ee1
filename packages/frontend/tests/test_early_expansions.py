"""Single operators that torch's tracing would change before a backend sees them."""

import pytest
import torch
import torch.nn.functional as F

from against_eager import INF, NAN, repeated, trainable


@pytest.mark.parametrize("name", ["sum", "nansum", "prod", "mean", "nanmean", "cumsum", "cumprod", "var", "std"])
def test_a_reduction_works_in_the_dtype_of_its_out(check, name):
    def reduced(x):
        out = x.new_empty(x.shape if name.startswith("cum") else 2, dtype=torch.float64)
        return getattr(torch, name)(x, 0, out=out)

    if check.device == "cuda" and name in ("var", "std"):
        pytest.skip("a GPU has no kernel from float16 to float64 to compare with")
    check(reduced, (torch.tensor([[2048.0, 1.0], [1.0, 3.0], [333.0, 0.1]]).half(),))


@pytest.fixture
def marked_addcmul():
    """Older versions of Dynamo put plain arithmetic for `addcmul_`, which no backend can tell from the user's."""
    graphs = []
    torch.compile(lambda x: x.addcmul_(x, x, value=2), backend=lambda g, _: graphs.append(g) or g)(torch.ones(2))
    if "add_" in graphs[0].code:
        pytest.skip("Dynamo has split addcmul_ beyond repair")


@pytest.mark.usefixtures("marked_addcmul")
def test_addcmul_of_integers_truncates_its_factor(check):
    calls = [(torch.arange(5), torch.arange(5) * 3, value) for value in (2.5, -1.5, 3.75)]
    check(lambda x, y, value: x.addcmul_(y, y, value=value), *calls)


@pytest.mark.usefixtures("marked_addcmul")
def test_addcmul_and_addcdiv_round_once(check):
    def function(x, y, z):
        return x.clone().addcmul_(y, y, value=1e-3), x.clone().addcdiv_(y, z, value=1e-3)

    check(function, [repeated([value], torch.float16) for value in (1, 300, 1e-3)])


@pytest.mark.parametrize("loss", [F.huber_loss, F.soft_margin_loss, F.smooth_l1_loss, F.mse_loss])
def test_a_loss_of_two_dtypes(check, loss):
    check(lambda x, y: loss(x, y) * 2, (torch.randn(7), torch.randn(7).double()))


def test_a_dropout_that_is_off_returns_its_argument(check):
    check(lambda x: F.dropout(x, 0.3, False).mul_(2) + F.dropout(x, 0.0).add_(1), (torch.randn(4, 5),))


@pytest.mark.parametrize("shrink", [F.hardshrink, F.softshrink])
def test_shrinks(check, shrink):
    check(lambda x: shrink(x, 0.25), (repeated([-INF, -1.0, -0.25, 0.1, 0.25, 3.0]).requires_grad_(),))
    check(lambda x: shrink(x, 0.25), (repeated([NAN, 1.0]),))


def test_one_hot_checks_its_classes(check):
    good, bad = torch.tensor([0, 3]), torch.tensor([0, 4])
    check(lambda classes: F.one_hot(classes, 4), (good,), refused=(RuntimeError, (bad,)), native=False)


class Accumulated(torch.autograd.Function):
    @staticmethod
    def forward(context, x, y):
        total = x * 3
        total += y
        return total.mul_(2)

    @staticmethod
    def backward(context, grad):
        return grad * 6, grad * 2


def test_a_custom_function_that_writes_to_its_result(check):
    check(lambda x, y: Accumulated.apply(x, y).sin(), (trainable(7), trainable(7)))


def recurrent_weights(gates):
    shapes = (gates * 3, 3), (gates * 3, 3), (gates * 3,), (gates * 3,)
    return [trainable(*shape) for shape in shapes * 2]


@pytest.mark.parametrize("dropout", [0.0, 1.0])
@pytest.mark.parametrize(("network", "gates"), [(torch.lstm, 4), (torch.gru, 3), (torch.rnn_tanh, 1)])
def test_recurrent_networks_drop_out_between_layers(check, network, gates, dropout):
    def function(x, h, weights):
        return network(x, (h, h * 2) if gates == 4 else h, weights, True, 2, dropout, True, False, False)

    if check.device == "cuda" and dropout:
        pytest.skip("cuDNN scales by 1 / 0")
    check(function, (torch.randn(2, 2, 3), torch.randn(2, 2, 3), recurrent_weights(gates)), native=False)


@pytest.mark.parametrize("dim", [0, -1])
def test_the_gradient_of_cumprod_before_at_and_after_zeros(check, dim):
    x = torch.randn(6, 7)
    x[0, 0] = x[2, 3] = x[2, 4] = x[4, 3] = x[5, 6] = 0
    check(lambda x: x.cumprod(dim), (x.requires_grad_(),))


def test_cumprod_of_one_element_passes_its_gradient_on(check):
    check(lambda x: x.cumprod(1), (torch.tensor([[INF], [NAN], [0.0], [1e-45]], requires_grad=True),))


def test_cumprod_has_a_second_derivative_at_zeros(check):
    def curvature(x):
        return torch.func.grad(lambda x: torch.func.grad(lambda x: x.cumprod(0).sum())(x).square().sum())(x)

    check(curvature, (torch.tensor([2.0, 0.0, 3.0, 0.0, 5.0]),), native=False)
