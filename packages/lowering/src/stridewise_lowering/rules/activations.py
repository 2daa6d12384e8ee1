"""Activation functions and their gradients."""

import math

from stridewise_ir import DType, Expr, Op, View, apply, const, nonnegative, where

from .._torch import aten
from ..builder import At, Builder, Number, number, put, read, wrap_dim
from ..elementwise import elementwise
from ..registry import Unsupported, lowers
from .floats import at_least, at_most, divide, fma, polynomial, times

_GELU_SCALE = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715
_LOG2_NORMAL_TAIL = (-1, -1.15088394, -0.46018094, -0.05134876, 0.00680414, -0.00042495)
"""Gives the normal distribution's tail within 5e-6, and falls for ever, so it needs no clamp."""


# Piecewise linear


@elementwise(aten.relu)
def relu(x: Expr) -> Expr:
    return at_least(x, 0)


@elementwise(aten.threshold, numbers_must_fit=True)
def threshold(x: Expr, limit: Expr, value: Expr) -> Expr:
    return where(x <= limit, value, x)


@elementwise(aten.threshold_backward)
def threshold_backward(grad: Expr, x: Expr, limit: Expr) -> Expr:
    return where(x <= limit, 0, grad)


@elementwise(aten.leaky_relu, aten._prelu_kernel)
def leaky_relu(x: Expr, slope: Expr) -> Expr:
    return where(x > 0, x, x * slope)


@elementwise(aten.leaky_relu_backward)
def leaky_relu_backward(grad: Expr, x: Expr, slope: Expr, is_result: bool) -> Expr:
    if is_result and (slope >= 0) is not const(True, DType.BOOL):
        raise Unsupported("with a negative slope, the result does not tell the sign of the input")
    return where(x > 0, grad, grad * slope)


@lowers(aten._prelu_kernel_backward)
def prelu_backward(b: Builder, grad: View, x: View, slope: View) -> tuple[View, View]:
    return (
        b.define(lambda at: leaky_relu_backward(read(grad, at), read(x, at), read(slope, at), False)),
        b.define(lambda at: where(read(x, at) > 0, 0, read(x, at) * read(grad, at)), 1),
    )


@elementwise(aten.hardtanh, numbers_must_fit=True)
def hardtanh(x: Expr, low: Expr, high: Expr) -> Expr:
    return at_most(at_least(x, low), high)


@elementwise(aten.hardtanh_backward)
def hardtanh_backward(grad: Expr, x: Expr, low: Expr, high: Expr) -> Expr:
    return where((x <= low) | (x >= high), 0, grad)


@elementwise(aten.hardsigmoid)
def hardsigmoid(x: Expr) -> Expr:
    return at_most(at_least(x + 3, 0), 6) * (1 / 6)


@elementwise(aten.hardsigmoid_backward)
def hardsigmoid_backward(grad: Expr, x: Expr) -> Expr:
    return where(abs(x) < 3, grad * const(1 / 6, DType.FLOAT32).to(x.dtype), 0)  # as eager, in float64 too


@elementwise(aten.hardswish)
def hardswish(x: Expr) -> Expr:
    return x * at_most(at_least(x + 3, 0), 6) * (1 / 6)


@elementwise(aten.hardswish_backward)
def hardswish_backward(grad: Expr, x: Expr) -> Expr:
    return where(x <= -3, 0, where(x < 3, grad * fma(x, 1 / 3, 0.5), grad))


@elementwise(aten.hardshrink, round_numbers=True)
def hardshrink(x: Expr, limit: Expr) -> Expr:
    return shrink_backward(x, x, limit)


@elementwise(aten.softshrink)
def softshrink(x: Expr, limit: Expr) -> Expr:
    return where(x > limit, x - limit, where(x < -limit, x + limit, x * 0))


@elementwise(aten.hardshrink_backward, aten.softshrink_backward, round_numbers=True)
def shrink_backward(grad: Expr, x: Expr, limit: Expr) -> Expr:
    return where(abs(x) <= limit, 0, grad)


# The logistic function and its relatives


def _gated(value: Expr | float, gate: Expr) -> Expr:
    """`value * sigmoid(gate)`."""
    return divide(value, 1 + apply(Op.EXP, -gate))


@elementwise(aten.sigmoid)
def sigmoid(x: Expr) -> Expr:
    return _gated(1, x)


@elementwise(aten.sigmoid_backward)
def sigmoid_backward(grad: Expr, y: Expr) -> Expr:
    return grad * (1 - y) * y


@elementwise(aten.tanh_backward)
def tanh_backward(grad: Expr, y: Expr) -> Expr:
    return grad * fma(-y, y, 1)


@elementwise(aten.silu)
def silu(x: Expr) -> Expr:
    return _gated(x, x)


@elementwise(aten.silu_backward)
def silu_backward(grad: Expr, x: Expr) -> Expr:
    return grad * sigmoid(x) * fma(x, 1 - sigmoid(x), 1)


def _rounded_on_cpu(b: Builder, x: Expr) -> Expr:
    """For a value that eager's CPU kernel holds in the result's dtype, and its GPU kernel in float32."""
    return x.to(b.dtype).to(x.dtype) if b.on_cpu else x


@elementwise(aten.logit, with_builder=True)
def logit(b: Builder, x: Expr, eps: Number | None) -> Expr:
    if eps is not None:
        low = _rounded_on_cpu(b, number(eps, x.dtype))
        x = where(low < 0, x, where(x < low, low, at_most(x, _rounded_on_cpu(b, 1 - low))))
    return apply(Op.LOG, x / (1 - x))


@elementwise(aten.logit_backward, with_builder=True)
def logit_backward(b: Builder, grad: Expr, x: Expr, eps: Number | None) -> Expr:
    low = _rounded_on_cpu(b, number(-1 if eps is None else eps, x.dtype))
    edge = at_least(low, 0)
    outside = where(low < 0, const(math.nan, x.dtype), 0)
    return where((x < edge) | (x > _rounded_on_cpu(b, 1 - edge)), outside, divide(grad, x * (1 - x)))


@lowers(aten.log_sigmoid_forward)
def log_sigmoid(b: Builder, x: View) -> tuple[View, View]:
    def decay(at: At) -> Expr:
        return apply(Op.EXP, -abs(read(x, at)))

    return b.define(lambda at: at_most(read(x, at), 0) - apply(Op.LOG1P, decay(at))), b.define(decay, 1)


@lowers(aten.log_sigmoid_backward)
def log_sigmoid_backward(b: Builder, grad: View, x: View, decay: View) -> View:
    def element(at: At) -> Expr:
        small = apply(Op.EXP, -abs(read(x, at)))
        return read(grad, at) * divide(where(read(x, at) < 0, 1, small), 1 + small)

    return b.define(element)


@elementwise(aten.softplus)
def softplus(x: Expr, beta: Expr, limit: Expr) -> Expr:
    return where(times(x, beta) > limit, x, times(apply(Op.LOG1P, apply(Op.EXP, times(x, beta))), 1 / beta))


@elementwise(aten.softplus_backward)
def softplus_backward(grad: Expr, x: Expr, beta: Expr, limit: Expr) -> Expr:
    grown = apply(Op.EXP, times(x, beta))
    return where(times(x, beta) > limit, grad, divide(grad * grown, grown + 1))


def _tanh_of_softplus(x: Expr) -> tuple[Expr, Expr]:
    """The value and its derivative, as rational functions of one exponential."""
    grown = apply(Op.EXP, at_most(x, 40))
    above = grown * (grown + 2)
    inverse = divide(1, above + 2)
    return where(x > 20, 1, above * inverse), where(x > 40, 0, 4 * grown * (grown + 1) * inverse * inverse)


@elementwise(aten.mish)
def mish(x: Expr) -> Expr:
    return x * _tanh_of_softplus(x)[0]


@elementwise(aten.mish_backward)
def mish_backward(grad: Expr, x: Expr) -> Expr:
    value, slope = _tanh_of_softplus(x)
    return grad * fma(x, slope, value)


@lowers(aten.glu)
def glu(b: Builder, x: View, dim: int) -> View:
    dim = wrap_dim(dim, x)
    return b.define(lambda at: _gated(read(x, at), read(x, put(at, dim, at[dim] + b.shape[dim]))))


@lowers(aten.glu_backward)
def glu_backward(b: Builder, grad: View, x: View, dim: int) -> View:
    dim = wrap_dim(dim, x)
    half = grad.shape[dim]

    def element(at: At) -> Expr:
        first = put(at, dim, at[dim] % half)
        gate = _rounded_on_cpu(b, sigmoid(read(x, put(at, dim, first[dim] + half))))
        by_value = read(grad, first) * gate
        return where(nonnegative(at[dim] - half), by_value * (1 - gate) * read(x, first), by_value)

    return b.define(element)


# Exponential and Gaussian units


@elementwise(aten.elu)
def elu(x: Expr, alpha: Expr, scale: Expr, input_scale: Expr) -> Expr:
    return where(x < 0, times(apply(Op.EXPM1, times(x, input_scale)), alpha * scale), times(x, scale))


@elementwise(aten.celu)
def celu(x: Expr, alpha: Expr) -> Expr:
    if alpha is const(0, x.dtype):
        raise Unsupported("alpha is 0")
    return elu(x, alpha, const(1, x.dtype), 1 / alpha)


@elementwise(aten.elu_backward)
def elu_backward(grad: Expr, alpha: Expr, scale: Expr, input_scale: Expr, is_result: bool, x: Expr) -> Expr:
    curve = x + alpha * scale if is_result else times(apply(Op.EXP, times(x, input_scale)), alpha * scale)
    return where(x <= 0, times(grad, input_scale) * curve, times(grad, scale))


def _normal_cdf(x: Expr, result: DType) -> Expr:
    if result.is_half:  # erf would cost more than the memory traffic does
        tail = apply(Op.EXP2, polynomial(abs(x), _LOG2_NORMAL_TAIL))
        return where(x < 0, tail, 1 - tail)
    return fma(apply(Op.ERF, x * math.sqrt(0.5)), 0.5, 0.5)


def _gelu_gate(x: Expr) -> Expr:
    """The tanh approximation, by way of `1 + tanh(u) == 2 * sigmoid(2 * u)`."""
    return x * fma(x * x, _GELU_SCALE * _GELU_CUBIC, _GELU_SCALE)


def _uses_tanh(approximate: str) -> bool:
    if approximate not in ("none", "tanh"):
        raise Unsupported("the approximation is unknown")
    return approximate == "tanh"


@elementwise(aten.gelu, with_builder=True)
def gelu(b: Builder, x: Expr, *, approximate: str) -> Expr:
    return _gated(x, _gelu_gate(x)) if _uses_tanh(approximate) else x * _normal_cdf(x, b.dtype)


@elementwise(aten.gelu_backward, with_builder=True)
def gelu_backward(b: Builder, grad: Expr, x: Expr, *, approximate: str) -> Expr:
    if _uses_tanh(approximate):
        cdf = sigmoid(_gelu_gate(x))
        density = cdf * (1 - cdf) * fma(x * x, 3 * _GELU_SCALE * _GELU_CUBIC, _GELU_SCALE)
    else:
        cdf = _normal_cdf(x, b.dtype)
        density = apply(Op.EXP2, fma(x * x, -0.5 / math.log(2), -0.5 * math.log2(2 * math.pi)))
    return grad * fma(x, density, cdf)
