"""What generated kernels call besides `triton.language`. They know this module as `sw`."""

import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST_HALF = tl.constexpr(-65504.0)
LARGEST = tl.constexpr(3.4028234663852886e38)


@triton.jit
def await_earlier_kernels():
    tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def admit_next_kernel():
    """Its programs may take their places, where they wait for this kernel to end."""
    tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def await_other_threads():
    """A barrier that Triton does not see, since it prefetches nothing in a loop that holds one."""
    tl.inline_asm_elementwise("bar.sync 0; // $0", "=r", [], tl.int32, False, 1)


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
def exp2(x):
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
    root = exp2(x * (0.5 * LOG2_E))  # squaring keeps the denormals
    return root * root


@triton.jit
def short_tanh(x):
    large = tl.fma(_reciprocal(exp2(x * (2 * LOG2_E)) + 1.0), -2.0, 1.0)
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
    large = (1.0 - exp2(size * power)).to(tl.int32, bitcast=True)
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
    terms = tl.reduce(exp2((x - _finite(higher)) * LOG2_E), axis, add, keep_dims=axis > 0)
    return higher, tl.fma(total, exp2((_finite(top) - _finite(higher)) * LOG2_E), terms)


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


@triton.jit
def _saturated(instruction: tl.constexpr, x):
    return tl.inline_asm_elementwise(instruction + " $0, $1, $1;", "=h,f", [x], tl.uint16, True, 1).to(tl.uint8)


@triton.jit
def float8_e4m3fn(x):
    """Its bits. The code after that of the largest number is the one for overflow."""
    return _saturated("cvt.rn.satfinite.e4m3x2.f32", x) + (tl.abs(x) > 464.0).to(tl.uint8)


@triton.jit
def float8_e5m2(x):
    return _saturated("cvt.rn.satfinite.e5m2x2.f32", x) + (tl.abs(x) >= 61440.0).to(tl.uint8)


# For products of a few rows. Their tensors have one element for each thread, and a uint32 holds two 16-bit floats.


@triton.jit
def load_words(pointer, count: tl.constexpr, streamed: tl.constexpr):
    address = [pointer.to(tl.int64, bitcast=True)]
    if count == 4:
        hints: tl.constexpr = ".L1::evict_first" if streamed else ""
        assembly: tl.constexpr = "ld.global" + hints + ".v4.b32 {$0, $1, $2, $3}, [$4];"
        return tl.inline_asm_elementwise(
            assembly, "=r,=r,=r,=r,l", address, (tl.uint32, tl.uint32, tl.uint32, tl.uint32), False, 1
        )
    elif count == 2:
        pair: tl.constexpr = "ld.global.v2.b32 {$0, $1}, [$2];"
        return tl.inline_asm_elementwise(pair, "=r,=r,l", address, (tl.uint32, tl.uint32), False, 1)
    else:
        return (tl.inline_asm_elementwise("ld.global.b32 $0, [$1];", "=r,l", address, tl.uint32, False, 1),)


@triton.jit
def keep_loop_rolled():
    tl.inline_asm_elementwise('.pragma "nounroll"; // $0', "=r", [], tl.int32, False, 1)


@triton.jit
def _of_words(instruction: tl.constexpr, a, b, c):
    words = [tl.cast(a, tl.uint32), tl.cast(b, tl.uint32), tl.cast(c, tl.uint32)]
    return tl.inline_asm_elementwise(instruction, "=r,r,r,r", words, tl.uint32, True, 1)


@triton.jit
def pick_bytes(a, b, choice: tl.constexpr):
    """Each digit of `choice` names one of the eight bytes."""
    return _of_words("prmt.b32 $0, $1, $2, $3;", a, b, choice)


@triton.jit
def mask_and_flip(x, mask: tl.constexpr, flipped: tl.constexpr):
    """`x & mask ^ flipped`. Written so, it would be two instructions."""
    return _of_words("lop3.b32 $0, $1, $2, $3, 0x6A;", x, mask, flipped)


@triton.jit
def _fma_pairs(a, b, c, dtype: tl.constexpr):
    instruction: tl.constexpr = "fma.rn.bf16x2" if dtype == tl.bfloat16 else "fma.rn.f16x2"
    return _of_words(instruction + " $0, $1, $2, $3;", a, b, c)


@triton.jit
def add_pairs(a, b, dtype: tl.constexpr):
    return _fma_pairs(b, 0x3F803F80 if dtype == tl.bfloat16 else 0x3C003C00, a, dtype)  # times one


@triton.jit
def subtract_pairs(a, b, dtype: tl.constexpr):
    return _fma_pairs(b, 0xBF80BF80 if dtype == tl.bfloat16 else 0xBC00BC00, a, dtype)


@triton.jit
def multiply_pairs(a, b, dtype: tl.constexpr):
    return _fma_pairs(a, b, 0x80008000, dtype)  # plus -0, which changes nothing


@triton.jit
def round_pair(low, high, dtype: tl.constexpr):
    instruction: tl.constexpr = "cvt.rn.bf16x2.f32" if dtype == tl.bfloat16 else "cvt.rn.f16x2.f32"
    return tl.inline_asm_elementwise(instruction + " $0, $2, $1;", "=r,f,f", [low, high], tl.uint32, True, 1)


@triton.jit
def multiply_tiles(a0, a1, a2, a3, b0, b1, c0, c1, c2, c3, dtype: tl.constexpr):
    """A warp adds the product of 16 × 16 and 16 × 8 to its sums."""
    kinds: tl.constexpr = "bf16.bf16" if dtype == tl.bfloat16 else "f16.f16"
    registers: tl.constexpr = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    return tl.inline_asm_elementwise(
        "mma.sync.aligned.m16n8k16.row.col.f32." + kinds + ".f32 " + registers,
        "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
        [a0, a1, a2, a3, b0, b1, c0, c1, c2, c3],
        (tl.float32, tl.float32, tl.float32, tl.float32),
        False,
        1,
    )


@triton.jit
def shared_memory(size: tl.constexpr):
    """The address of that many bytes. Triton's own exchange between warps would put all lanes in one bank."""
    assembly: tl.constexpr = f".shared .align 4 .b8 exchange[{size}]; mov.u32 $0, exchange;"
    return tl.inline_asm_elementwise(assembly, "=r", [], tl.int32, False, 1)


@triton.jit
def store_shared(address, value):
    tl.inline_asm_elementwise("st.shared.f32 [$1], $2; // $0", "=r,r,f", [address, value], tl.int32, False, 1)


@triton.jit
def add_up_warps(address, warps: tl.constexpr, step: tl.constexpr):
    total = tl.zeros(address.shape, tl.float32)
    for warp in tl.static_range(warps):
        total += tl.inline_asm_elementwise(
            "ld.shared.f32 $0, [$1];", "=f,r", [address + warp * step], tl.float32, False, 1
        )
    return total


# For attention


@triton.jit
def attend_step(top, total, scores, gain: tl.constexpr):
    """Take a further tile into each row's running softmax. Also gives its weights, and a factor for the sums so far."""
    higher = maximum(top, tl.reduce(scores, 1, maximum, keep_dims=True))
    shift = tl.where(higher == float("-inf"), 0.0, higher)
    weights, fading = exp2((scores - shift) * gain), exp2((top - shift) * gain)
    return higher, tl.fma(total, fading, tl.reduce(weights, 1, add, keep_dims=True)), weights, fading


@triton.jit
def edges(near_start, far_start, near_stop, far_stop, length, width: tl.constexpr):
    """From what the nearest and the farthest row see: where tiles begin, are seen by all, cease to be, and end."""
    begin = tl.minimum(tl.maximum(near_start, 0), length) // width
    end = tl.maximum((tl.minimum(tl.maximum(far_stop, 0), length) + (width - 1)) // width, begin)
    clear = tl.minimum((tl.minimum(tl.maximum(far_start, 0), length) + (width - 1)) // width, end)
    return begin, clear, tl.maximum(tl.minimum(tl.maximum(near_stop, 0), length) // width, clear), end


@triton.jit
def lowest(x):
    return tl.reduce(tl.reduce(x, 1, minimum), 0, minimum)


@triton.jit
def lowest_in_row(row, stride, start, stop):
    found = tl.full([256], float("inf"), tl.float32)
    for first in range(start, stop, 256):
        at = first + tl.arange(0, 256)
        found = minimum(found, tl.load(row + at * stride, at < stop, float("inf")).to(tl.float32))
    return tl.reduce(found, 0, minimum)


@triton.jit
def listed_block(entries, stride, turn, turns_each: tl.constexpr, count, last):
    """Triton would pipeline a load of its own at great cost. A block mask is the user's, so it is kept in range."""
    address = (entries + tl.maximum(tl.minimum(turn, count - 1), 0) // turns_each * stride).to(tl.int64, bitcast=True)
    entry = tl.inline_asm_elementwise("ld.global.b32 $0, [$1];", "=r,l", [address], tl.uint32, True, 1)
    return tl.minimum(entry, tl.cast(last, tl.uint32)).to(tl.int32)


@triton.jit
def widen_to_visible(
    first, last, row, start, stride, length, split, splits: tl.constexpr, block: tl.constexpr, count: tl.constexpr
):
    """Look at one row of a mask for `count` turns of a program, and take in those that show a key.

    The lowest float16, which torch puts for False where cuDNN runs, hides a key from a row that shows another.
    """
    lanes, turns = tl.arange(0, block).to(tl.int64), (start + tl.arange(0, count)).to(tl.int64)
    j = (turns[:, None] * splits + split) * block + lanes[None, :]
    highest = tl.reduce(tl.load(row + j * stride, j < length, float("-inf")).to(tl.float32), 1, maximum)
    opening = tl.reduce(tl.load(row + lanes * stride, lanes < length, float("-inf")).to(tl.float32), 0, maximum)
    shows_some = (opening > LOWEST_HALF / 4) | (tl.reduce(highest, 0, maximum) > LOWEST_HALF / 4)
    hiding = tl.where(shows_some, LOWEST_HALF, float("-inf"))
    hidden = highest <= hiding
    first = tl.reduce(tl.where(hidden, first, tl.minimum(turns, first)), 0, minimum)
    return first, tl.reduce(tl.where(hidden, last, tl.maximum(turns + 1, last)), 0, maximum)
