"""What generated kernels call besides `triton.language`. They know this module as `sw`."""

import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice

LOG2_E = tl.constexpr(1.4426950408889634)
LARGEST = tl.constexpr(3.4028234663852886e38)


@triton.jit
def add(a, b):
    return a + b


@triton.jit
def mul(a, b):
    return a * b


@triton.jit
def minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def logaddexp(a, b):
    gap = tl.where(a == b, 0.0, tl.abs(a - b))  # equal infinities have no difference
    return maximum(a, b) + libdevice.log1p(libdevice.exp(-gap))


@triton.jit
def quotient(a, b):
    """Of numbers that are not negative. Without a sign it takes fewer instructions."""
    return (_unsigned(a) // _unsigned(tl.cast(b, a.dtype))).to(a.dtype)


@triton.jit
def remainder(a, b):
    return (_unsigned(a) % _unsigned(tl.cast(b, a.dtype))).to(a.dtype)


@triton.jit
def _unsigned(x):
    return x.to(tl.uint64 if x.dtype == tl.int64 else tl.uint32)


@triton.jit
def floor_div(a, b):
    """For a positive `b`. Triton's own division truncates."""
    sign = tl.where(a < 0, -1, 0)
    return ((a ^ sign) // b) ^ sign


@triton.jit
def trunc_div(a, b):
    """Divides magnitudes, since Triton's analysis of contiguous runs is wrong for negative ones."""
    quotient = (_magnitude(a) // tl.maximum(_magnitude(b), 1)).to(a.dtype)
    return tl.where((a < 0) != (b < 0), -quotient, quotient)


@triton.jit
def _magnitude(x):
    size = tl.abs(x.to(tl.int64)).to(tl.uint64)
    return size if x.dtype == tl.int64 else size.to(tl.uint32)


@triton.jit
def trunc_mod(a, b):
    return a - b * trunc_div(a, b)


@triton.jit
def _exp2(x):
    """One instruction, within 2 ulp. Denormal results are 0."""
    return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def _reciprocal(x):
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def rounded(x):
    """To bfloat16 and back, in one instruction: the upper half of a pair is a float32. A lone cast is far slower."""
    return tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,f", [x], tl.float32, True, 1)


# The short functions are for results that end as 16-bit floats. Their relative error is below 2**-15.


@triton.jit
def short_exp(x):
    root = _exp2(x * (0.5 * LOG2_E))  # squaring keeps the denormals
    return root * root


@triton.jit
def short_tanh(x):
    large = tl.fma(_reciprocal(_exp2(x * (2 * LOG2_E)) + 1.0), -2.0, 1.0)
    return tl.where(tl.abs(x) >= 0.008, large, x)


@triton.jit
def short_erf(x):
    """`1 - exp2(polynomial)` away from 0, so that `1 + erf(x)` is right to 4e-7 in the tail."""
    size = tl.minimum(tl.abs(x), 4.0)
    power = tl.fma(size, 0.000104534236, -0.0034688234)
    power = tl.fma(size, power, 0.030528829)
    power = tl.fma(size, power, -0.14939436)
    power = tl.fma(size, power, -0.91827416)
    power = tl.fma(size, power, -1.6279124)
    large = (1.0 - _exp2(size * power)).to(tl.int32, bitcast=True)
    signed = (large | (x.to(tl.int32, bitcast=True) & -0x80000000)).to(tl.float32, bitcast=True)
    return tl.where(tl.abs(x) >= 0.007, signed, x * 1.1283791670955126)


@triton.jit
def _finite(x):
    return tl.minimum(tl.maximum(x, -LARGEST), LARGEST)


@triton.jit
def softmax_step(top, total, x):
    """Take a further piece into a row's running maximum and its sum of `exp(x - maximum)`.

    The terms that the quick exponential gets least right are those too small to count.
    """
    axis: tl.constexpr = len(x.shape) - 1
    higher = maximum(top, tl.reduce(x, axis, maximum, keep_dims=axis > 0))
    terms = tl.reduce(_exp2((x - _finite(higher)) * LOG2_E), axis, add, keep_dims=axis > 0)
    return higher, tl.fma(total, _exp2((_finite(top) - _finite(higher)) * LOG2_E), terms)


@triton.jit
def atomic_extreme(pointer, value, mask, highest: tl.constexpr):
    """An atomic maximum or minimum of floats in which NaN wins, by the order of their bits."""
    signed: tl.constexpr = tl.int64 if value.dtype == tl.float64 else tl.int32
    ones: tl.constexpr = 2 ** (value.dtype.primitive_bitwidth - 1) - 1 if highest else -1
    nan = tl.full(value.shape, ones, signed)  # the NaN that no other bits displace
    bits = tl.where(value != value, nan, value.to(signed, bitcast=True))
    old = _atomic_bits(pointer, bits, mask, highest).to(value.dtype, bitcast=True)
    _atomic_bits(pointer, nan, mask & (old != old), highest)


@triton.jit
def _atomic_bits(pointer, bits, mask, highest: tl.constexpr):
    unsigned: tl.constexpr = tl.uint64 if bits.dtype == tl.int64 else tl.uint32
    as_signed = pointer.to(tl.pointer_type(bits.dtype), bitcast=True)
    as_unsigned = pointer.to(tl.pointer_type(unsigned), bitcast=True)
    if highest:
        positive = tl.atomic_max(as_signed, bits, mask & (bits >= 0), sem="relaxed")
        negative = tl.atomic_min(as_unsigned, bits.to(unsigned), mask & (bits < 0), sem="relaxed")
    else:
        positive = tl.atomic_min(as_signed, bits, mask & (bits >= 0), sem="relaxed")
        negative = tl.atomic_max(as_unsigned, bits.to(unsigned), mask & (bits < 0), sem="relaxed")
    return tl.where(bits >= 0, positive, negative.to(bits.dtype))
