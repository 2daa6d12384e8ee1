"""Activations, elementary and special functions against eager, at ordinary and extreme values."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import special

from lowering_checks import calls, check, from_numpy, run
from stridewise_lowering import lower

aten = torch.ops.aten
EDGES = [0.0, 1e-40, 1e-30, 1e-12, 1e-4, 0.5, 0.999, 1, 1.001, 2, 3, 6, 20, 30, 80, 25000.5, 4e24, 3e38, math.inf]


def samples(dtype=torch.float32):
    edges = torch.tensor(EDGES, dtype=dtype)
    return torch.cat([edges, -edges, torch.tensor([math.nan], dtype=dtype), torch.linspace(-9, 9, 230, dtype=dtype)])


def pairs(dtype=torch.float32):
    values = samples(dtype)[:45]
    return values[:, None], values


def named(*functions):
    def name(f):
        return f.func.__name__ + str(f.args or f.keywords) if isinstance(f, partial) else f.__name__

    return pytest.mark.parametrize("function", functions, ids=name)


def check_accuracy(function, *args, rtol=1e-6, atol=1e-37, signed_zeros=True):
    """Against eager in float64, which is nearer the truth than eager in float32."""
    program = lower(function, *args)
    assert not calls(program)
    actual = from_numpy(run(program, *args)[0], args[0].dtype)
    expected = function(*(x.double() for x in args)).to(actual.dtype)
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
    if signed_zeros:
        zeros = (actual == 0) & (expected == 0)
        assert torch.equal(actual[zeros].signbit(), expected[zeros].signbit())


@named(
    *(torch.sqrt, torch.rsqrt, torch.exp, torch.exp2, torch.expm1, torch.log, torch.log2, torch.log10, torch.log1p),
    *(torch.sin, torch.cos, torch.tan, torch.asin, torch.acos, torch.atan, torch.sinh, torch.cosh, torch.tanh),
    *(torch.asinh, torch.acosh, torch.atanh, torch.erf, torch.erfc, torch.deg2rad, torch.rad2deg),
    *(torch.angle, torch.sigmoid, special.entr),
)
def test_elementary_functions(function):
    check_accuracy(function, samples())
    check(function, samples(torch.float64), rtol=1e-14, atol=1e-300)


@named(torch.atan2, torch.hypot, torch.logaddexp, torch.logaddexp2, torch.xlogy, special.xlog1py)
def test_functions_of_two_arguments(function):
    check_accuracy(function, *pairs(), atol=1e-7 if "logadd" in function.__name__ else 1e-37)
    check(function, *pairs(torch.float64))


def test_round_numbers_are_exact():
    check(torch.log10, 10.0 ** torch.arange(11), exact=True)
    check(torch.hypot, torch.tensor([3.0, 5, 8, 20]), torch.tensor([4.0, 12, 15, 21]), exact=True)
    check(lambda x: (x.sinh(), x.cosh()), torch.tensor([0.0]), exact=True)


def test_hyperbolic_functions_outlast_the_exponential():
    check_accuracy(torch.sinh, torch.tensor([89.0, -89.3, 90.0]))
    check_accuracy(torch.cosh, torch.tensor([89.0, -89.3, 90.0]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_functions_of_bits(dtype):
    check(torch.nextafter, *(x.to(dtype) for x in pairs()), exact=True)
    check(torch.frexp, samples().to(dtype), exact=True)


def test_ldexp():
    check(torch.ldexp, samples()[:, None], torch.tensor([-20, -1, 0, 3, 100]), exact=True)
    check(torch.ldexp, samples()[:, None], torch.tensor([-2.5, 0.0, 7.0]))


@named(torch.erfinv, special.ndtri)
def test_quantiles(function):
    near_one = 1 - 2.0 ** -torch.arange(25)
    check_accuracy(function, torch.cat([samples(), samples() / 9, near_one, 2.0 ** -torch.arange(140)]))


@named(special.i0e, special.i1e, special.erfcx, special.log_ndtr)
def test_scaled_functions(function):
    x = torch.cat([samples(), torch.logspace(1, 5, 50)])
    check_accuracy(function, x, rtol=2e-5 if function is special.log_ndtr else 5e-6)


@named(torch.i0, special.i1, special.modified_bessel_i0, special.modified_bessel_i1, special.spherical_bessel_j0)
def test_bessel_functions(function):
    check(function, samples(), rtol=5e-6, atol=1e-7)


def test_fitted_polynomials_leave_float64_to_aten():
    [call] = calls(lower(torch.erfinv, samples(torch.float64)))
    assert "float64" in call.reason


@named(torch.digamma, *(partial(torch.polygamma, n) for n in range(1, 5)))
def test_derivatives_of_the_gamma_function(function):
    x = samples()
    x = x[(x >= 0) | (x != x.round())]
    check_accuracy(function, x, rtol=5e-6, atol=2e-4 if function is not torch.digamma else 2e-6)
    check(function, torch.linspace(-8.9, 30, 101, dtype=torch.float64), rtol=1e-7, atol=1e-8)


def test_poles_of_the_gamma_function():
    poles = torch.tensor([-3.0, -1.0, -0.0, 0.0])
    check(lambda x: (x.digamma(), x.polygamma(2), x.polygamma(3)), poles, exact=True)


def test_sinc_and_lgamma():
    check_accuracy(torch.lgamma, samples())
    check(torch.sinc, samples(), atol=1e-6, rtol=1e-6)
    check(lambda x: x.mvlgamma(3), torch.linspace(1.1, 30, 40))


@named(
    *(F.relu, F.relu6, F.hardtanh, F.hardsigmoid, F.hardswish, F.hardshrink, F.softshrink, F.leaky_relu),
    *(F.elu, F.selu, F.silu, F.mish, F.softplus, F.logsigmoid, torch.sigmoid, torch.tanh, torch.logit),
    partial(F.celu, alpha=0.7),
    partial(F.softplus, beta=-2, threshold=5),
    partial(F.threshold, threshold=0.5, value=-4),
    partial(F.gelu, approximate="none"),
    partial(F.gelu, approximate="tanh"),
    partial(torch.logit, eps=0.1),
)
def test_activations(function):
    x = samples()
    check(function, x[x.abs() != 3e38].double())
    check_accuracy(function, x[x.abs() != 3e38], atol=5e-7, signed_zeros=False)
    check_accuracy(function, x[-230:].bfloat16(), rtol=2**-7, atol=1e-6, signed_zeros=False)


GRADIENTS = {
    "threshold": lambda g, x: aten.threshold_backward(g, x, 0.5),
    "leaky_relu": lambda g, x: aten.leaky_relu_backward(g, x, 0.1, False),
    "prelu": lambda g, x: aten._prelu_kernel_backward(g, x, g[:1]),
    "hardtanh": lambda g, x: aten.hardtanh_backward(g, x, -1, 2),
    "hardsigmoid": aten.hardsigmoid_backward,
    "hardswish": aten.hardswish_backward,
    "shrinks": lambda g, x: (aten.hardshrink_backward(g, x, 0.5), aten.softshrink_backward(g, x, 1)),
    "sigmoid": aten.sigmoid_backward,
    "tanh": aten.tanh_backward,
    "silu": aten.silu_backward,
    "mish": aten.mish_backward,
    "logit": lambda g, x: (aten.logit_backward(g, x), aten.logit_backward(g, x, 0.2)),
    "log_sigmoid": lambda g, x: aten.log_sigmoid_backward(g, x, aten.log_sigmoid_forward(x)[1]),
    "softplus": lambda g, x: aten.softplus_backward(g, x, 2, 10),
    "elu": lambda g, x: [aten.elu_backward(g, 0.5, 1.5, 2, is_result, x) for is_result in (False, True)],
    "gelu": lambda g, x: [aten.gelu_backward(g, x, approximate=how) for how in ("none", "tanh")],
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients(name):
    x = samples()
    x = x[x.abs() < 1e5]
    check(GRADIENTS[name], torch.linspace(-1, 2, len(x)), x, rtol=1e-5, atol=1e-5)


def test_gelu_of_16_bit_floats_is_within_a_rounding():
    x = torch.cat([torch.linspace(-7, 7, 2000), torch.tensor([-6e4, 6e4, math.nan])]).half()
    check_accuracy(F.gelu, x, rtol=2**-10, atol=2e-7)


@pytest.mark.parametrize("dynamic", [False, True])
def test_gated_and_parametric_units(dynamic):
    def function(x, grad, slope):
        return F.glu(x, 1), aten.glu_backward(grad, x, 1), F.prelu(x, slope)

    check(function, torch.randn(3, 8, 5), torch.randn(3, 4, 5), torch.randn(8), dynamic=dynamic)


def test_integers():
    check(lambda x: (x.relu(), F.hardtanh(x, -2, 3), x.sqrt(), x.sigmoid(), x.xlogy(2)), torch.arange(-4, 5))


@named(
    *(special.modified_bessel_k0, special.modified_bessel_k1),
    *(special.scaled_modified_bessel_k0, special.scaled_modified_bessel_k1),
)
def test_modified_bessel_functions_of_the_second_kind(function):
    check_accuracy(function, samples(), rtol=2e-6, signed_zeros=False)


def test_trigamma_at_its_poles():
    check(partial(torch.polygamma, 1), torch.tensor([0.0, -1, -2, -7]), rtol=1e-5, atol=0)
