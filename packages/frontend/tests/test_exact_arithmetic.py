"""Fusion changes no value: integers wrap, 16-bit floats round, and special values pass through."""

import pytest
import torch
import torch.nn.functional as F

from against_eager import INF, NAN, repeated


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_quotient_that_rounds_up_to_a_whole_is_floored_below_it(check, dtype):
    arguments = repeated([1.0, 2, -4, 6, 9], dtype), repeated([0.1, 0.2, -0.2, 0.1, -4], dtype)
    check(lambda a, b: a // b, arguments, exact=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("mode", ["floor", "trunc", None])
def test_a_16_bit_quotient_is_rounded_where_eager_rounds_it(check, mode, dtype):
    def divide(x, y):
        pairs = (x, y), (x, y[:1]), (x, y[:1].expand_as(y)), (x, 0.01), (20.3, y)
        return [torch.div(*pair, rounding_mode=mode) for pair in pairs]

    x, y = torch.randn(2, 2001).exp().mul(torch.randn(2, 2001)).to(dtype)
    x[0], y[0] = 2.5, 0.01
    check(divide, (x * 8, y), (x, y), exact=True)


def test_negative_values_and_positions_divide_like_python(check):
    def divide(x):
        at = torch.arange(len(x), device=x.device) - 29
        positions = at // 6, at % 7, (at // 2) % -5, at.fmod(7)
        return *positions, x // -4, x % 4, x.div(3, rounding_mode="trunc")

    check(divide, (repeated([-9, 9, -8, 0, -1]),))


def test_an_integer_divisor_of_zero_raises(check):
    a = repeated([8, -5, 2])
    check(torch.remainder, (a, repeated([3, 4, -7])), refused=(RuntimeError, (a, repeated([3, 0, -7]))))


def test_int32_wraps_before_it_is_widened_or_compared(check):
    most = 2**31 - 1
    calls = (repeated([most, -most, 11], torch.int32),), (torch.tensor(most, dtype=torch.int32),)
    check(lambda x: ((x * 2).long(), x + 1 > x, (x * 70001).double()), *calls)


def test_positions_times_a_large_constant_need_64_bits(check):
    def spread(x):
        at = torch.arange(len(x), device=x.device)
        return x + at * 700_000_003, at * torch.tensor([3_000_000_000], device=x.device)

    check(spread, (repeated([1, 2**54 + 1, -6]),))


def test_an_unsigned_byte_wraps_below_zero(check):
    calls = (torch.tensor(5, dtype=torch.uint8),), (repeated([0, 5, 253], torch.uint8),)
    check(lambda x: (-x < 20, (x - 7).float()), *calls)


def test_shifting_by_the_width_or_more_shifts_every_bit_out(check):
    check(lambda x, n: (x << n, x >> n), (repeated([45, -45, 1, 3, -1]), repeated([64, 64, 63, 99, 5])))


def test_zero_times_infinity_is_not_zero(check):
    check(lambda x: (x * 0, x - x, torch.zeros_like(x) * x), (repeated([2.5, INF, NAN, -INF, 0]),))


def test_adding_zero_clears_the_sign_of_zero(check):
    def signs(x):
        whole = x.ceil()
        return whole.reciprocal(), (whole + torch.zeros_like(whole)).reciprocal()

    check(signs, (repeated([-0.5, 0.5, -3.5]),))


def test_asinh_neither_overflows_nor_cancels(check):
    check(lambda x: (x.asinh(), x.asinh() / x), (repeated([7e25, -2e31, -31000.25, 1e-13, 0.75]),))


def test_infinite_bounds_and_nan_pass_a_clamp(check):
    def bound(x, weight, y):
        return F.conv_transpose2d(x, weight).clamp(-0.5, INF), y.clamp(-INF, 2.0), y.relu()

    check(bound, (torch.randn(1, 3, 4, 4), torch.randn(3, 2, 2, 2), repeated([NAN, -INF, 5.0])))


def test_softmax_subtracts_the_maximum_of_the_very_same_values(check):
    def sharpen(x, scale):
        return (x * scale).softmax(1), (x * 5e12 * 9e4).softmax(0)

    check(sharpen, (torch.randn(6, 27), torch.tensor([-4.1e14])))


def test_a_cast_to_16_bits_and_back_rounds_and_overflows(check):
    values = repeated([0.3, 1 / 7, 4099.0, 66000.0, -2e-9])
    check(lambda x: (x.half().float(), x.bfloat16().float() - x), (values,), exact=True)


def test_a_bfloat16_row_holds_its_own_maximum(check):
    def has_maximum(x):
        scaled = x * 0.61
        return (scaled == scaled.amax(1, keepdim=True)).any(1)

    check(has_maximum, (torch.randn(8, 75).bfloat16(),))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_chain_rounds_after_every_operator(check, dtype):
    check(lambda x, y, z: (x * y - z) * z + x, torch.randn(3, 7, 83).to(dtype).unbind(), exact=True)


def test_addmm_keeps_its_coefficients_and_a_beta_of_zero_ignores_nan(check):
    def affine(bias, junk, a, b):
        return torch.addmm(bias, a, b, beta=-3, alpha=0.5).sigmoid(), torch.addmm(junk, a, b, beta=0).abs()

    check(affine, (torch.randn(6), torch.full((6,), NAN), torch.randn(3, 4), torch.randn(4, 6)))


NUMBER_TAKERS = {
    "clamp": lambda x, n: x.clamp(max=n),
    "alpha": lambda x, n: x.add(x, alpha=n),
    "addcmul": lambda x, n: x.addcmul(x, x, value=n),
    "hardtanh": lambda x, n: F.hardtanh(x, 0, n),
    "threshold": lambda x, n: F.threshold(x, 0, n),
    "pad": lambda x, n: F.pad(x, (1, 0), value=n),
}


@pytest.mark.parametrize("name", NUMBER_TAKERS)
def test_a_number_that_overflows_the_dtype_is_refused(check, name):
    x = repeated([-5, 100, 3], torch.int8)
    check(NUMBER_TAKERS[name], (x, 127), dynamic=False, exact=True, refused=(RuntimeError, (x, 300)))


def test_a_fill_value_that_overflows_is_refused(check):
    def hide(x, value):
        return x.masked_fill(x > 0, value)

    x = torch.randn(9).half()
    check(hide, (x, -6e4), (x, -INF), dynamic=False, refused=(RuntimeError, (x, -1e9)))
    check(hide, *[(x.char(), value) for value in (3, -128)], dynamic=True, refused=(RuntimeError, (x.char(), 128)))


def test_two_to_an_integer_power(check):
    check(lambda n: 2**n, (repeated([0, 5, 62, 63, 64, -1]),), (repeated([0, 7, 8], torch.uint8),))


def test_the_gradient_of_a_saturated_gate_rounds_as_in_eager(check):
    x = torch.tensor([[40.0, 6.0], [-90.0, 5.0]], dtype=torch.bfloat16, requires_grad=True)
    check(torch.nn.functional.glu, (x,))


def test_float16_roots_of_minus_zero_and_minus_infinity(check):
    check(lambda x: (x**0.5, x**-0.5), (repeated([-0.0, -INF, -1.0, 4.0], torch.float16),), exact=True)


@pytest.mark.gpu
def test_every_quotient_of_bfloat16_values_has_eagers_bits():
    every = torch.arange(1 << 16, device="cuda").short().view(torch.bfloat16)
    divide = torch.compile(lambda a, b: a / b, backend="stridewise")
    for some in every[:, None].split(2048):
        actual, expected = divide(some, every), some / every
        assert ((actual.view(torch.int16) == expected.view(torch.int16)) | actual.isnan() & expected.isnan()).all()
