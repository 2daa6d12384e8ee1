"""Every scalar operator, cast and constant, for every dtype, on special values."""

import itertools
import math

import numpy as np
import pytest

from stridewise_codegen_triton import TritonTarget, target
from stridewise_codegen_triton.driver import Gpu
from stridewise_ir import Axis, DType, Op, Scalar, apply, const, index_value, where
from stridewise_ir.ops import convert, storage_type
from triton_checks import check, kernel_of, on_each_device, read, write

COMPUTED = [dtype for dtype in DType if not dtype.is_narrow_float]
APPROXIMATE = {op for op in Op if op.cost > 8 and op not in (Op.FMOD, Op.TRUNC_DIV)} | {Op.APPROX_DIV, Op.APPROX_SQRT}
NEAR_EXACT = {Op.MINIMUM, Op.MAXIMUM, Op.FMA}  # either zero may win, and the reference of FMA rounds twice
FLOATS = [0.0, 1e-40, 1e-20, 0.003, 0.1, 0.5, 1.0, 1.5, 2.5, 3.0, 20.0, 88.0, 1e4, 3e38, math.inf]


def special_values(dtype):
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return convert(np.array([*FLOATS, *(-x for x in FLOATS), math.nan]), DType.FLOAT64, dtype)
    edges = [0, 1, 2, 3, 7, 100, -1, -2, -7, dtype.lowest, dtype.lowest + 1, dtype.highest]
    return np.array([x for x in edges if dtype.lowest <= x <= dtype.highest], storage_type(dtype))


def on_all_pairs(dtype, build):
    """A kernel that stores each of `build(a, b, c)`, and arguments for it."""
    a, b = np.array(list(itertools.product(special_values(dtype), repeat=2))).T.copy()
    i = Axis(0, len(a))
    inputs = [read(n, i, dtype) for n in range(3)]
    values = build(*inputs)
    kernel = kernel_of([i], [], [write(3 + n, i, value) for n, value in enumerate(values)], inputs=inputs)
    arrays = [a, b, np.roll(a, 5), *(np.zeros(len(a), storage_type(value.dtype)) for value in values)]
    return kernel, arrays


def applying(ops, dtype):
    def build(a, b, c):
        values = []
        for op in ops:
            second = b
            if op in (Op.SHL, Op.SHR):
                second = b & (dtype.bits - 1)
            elif op in (Op.TRUNC_DIV, Op.FMOD) and dtype.is_integer:
                second = where(b.eq(0), 5, b)
            values.append(where(a < b, b, c) if op is Op.WHERE else apply(op, *(a, second, c)[: op.arity]))
        return values

    return on_all_pairs(dtype, build)


def operators_for(dtype):
    return [op for op in Op if dtype in op.dtypes and op.reference is not None]


@on_each_device
@pytest.mark.parametrize("dtype", COMPUTED)
def test_operators(device, dtype):
    ops = operators_for(dtype)
    kernel, arguments = applying([op for op in ops if op not in APPROXIMATE | NEAR_EXACT], dtype)
    check(kernel, device, arguments, tolerance=0)
    tolerance = 1e-6 if dtype is DType.FLOAT32 else 1e-12
    kernel, arguments = applying([op for op in ops if op in (APPROXIMATE | NEAR_EXACT) - {Op.LGAMMA}], dtype)
    check(kernel, device, arguments, tolerance=tolerance, floor=1e-44)
    if Op.LGAMMA in ops:  # CUDA's, which eager uses too, has no relative bound near its zeros below -2
        kernel, arguments = applying([Op.LGAMMA], dtype)
        check(kernel, device, arguments, tolerance=tolerance, floor=tolerance / 16)


def rounded_steps():
    def steps(a, b, c):
        a, b, c = (x.to(DType.FLOAT32) for x in (a, b, c))

        def rounded(x):
            return x.to(DType.BFLOAT16).to(DType.FLOAT32)

        scaled = rounded(rounded(a + b) * 0.3)
        return [rounded(rounded(a * b) - c), rounded(where(scaled < 0, 0, scaled)) * 3 - rounded(scaled + c)]

    return on_all_pairs(DType.BFLOAT16, steps)


@on_each_device
def test_each_step_is_rounded_to_bfloat16(device):
    kernel, arguments = rounded_steps()
    check(kernel, device, arguments, tolerance=0)


def test_bfloat16_compiles_for_a_t4_which_has_no_instructions_for_it(monkeypatch):
    monkeypatch.setattr(target, "_EMULATED", Gpu("Tesla T4", 75, multiprocessors=40, shared_bytes=64 << 10))
    kernel, arguments = rounded_steps()
    casts, _ = on_all_pairs(DType.BFLOAT16, lambda a, b, c: [a.to(x).to(DType.BFLOAT16) for x in DType])
    for each in kernel, casts:
        [ptx] = TritonTarget("cpu").assembly(each)  # ptxas has accepted it
        assert ".target sm_75" in ptx
    check(kernel, "cpu", arguments, tolerance=0)


@pytest.mark.parametrize("dtype", [DType.BOOL, DType.UINT8, DType.INT64, DType.FLOAT32, DType.FLOAT64])
def test_operators_compile_without_fast_math(dtype):
    [ptx] = TritonTarget("cpu").assembly(applying(operators_for(dtype), dtype)[0])
    assert ".target sm_90" in ptx
    if dtype is DType.FLOAT32:
        assert all(name in ptx for name in ("div.rn.f32", "sqrt.rn.f32", "max.NaN.f32", "mul.rn.f32"))


@on_each_device
@pytest.mark.parametrize("dtype", DType)
def test_casts(device, dtype):
    def build(a, b, c):
        wide = a.to(dtype.computed_as)
        small = where(abs(wide) < 100, abs(wide), 1).to(dtype) if dtype.is_float else a
        same_size = [x for x in DType if x.bits == dtype.bits and DType.BOOL not in (x, dtype)]
        return [(small if x.is_integer else a).to(x) for x in DType] + [a.bitcast(x) for x in same_size]

    kernel, arguments = on_all_pairs(dtype, build)
    check(kernel, device, arguments, tolerance=0)


@on_each_device
@pytest.mark.parametrize("dtype", DType)
def test_constants_keep_their_type_and_bits(device, dtype):
    numbers = [0.0, -0.0, 0.1, 1e-40, -math.inf, math.nan] if dtype.is_float else [1, dtype.lowest, dtype.highest]

    def build(a, b, c):
        constants = [const(x, dtype) for x in numbers]
        values = constants + [where(a.to(DType.BOOL), x, b) for x in constants]
        if not dtype.is_narrow_float:
            values += [a < x for x in constants] + [x.eq(a) for x in constants]
        if dtype in Op.ADD.dtypes:
            values += [a + x for x in constants] + [x - a for x in constants] + [a * x for x in constants]
        return values

    kernel, arguments = on_all_pairs(dtype, build)
    check(kernel, device, arguments, tolerance=0)


@on_each_device
def test_scalars_arrive_with_all_their_bits(device):
    i, real, whole = Axis(0, 3), Scalar("real", DType.FLOAT64), Scalar("whole", DType.INT64)
    kernel = kernel_of([i], [], [write(0, i, real), write(1, i, whole + index_value(i))], [real, whole])
    check(kernel, device, [np.zeros(3), np.zeros(3, np.int64), 0.1, -(2**62)], tolerance=0)


@on_each_device
def test_division_of_negative_runs(device):
    i = Axis(0, 4096)
    signed = index_value(i - 2048)
    values = [index_value((i - 2048) // 8), index_value((5 - i) // 3), index_value((5 - i) % 8)]
    values += [apply(op, signed, 8) for op in (Op.TRUNC_DIV, Op.FMOD)]
    kernel = kernel_of([i], [], [write(n, i, value) for n, value in enumerate(values)])
    check(kernel, device, [np.zeros(4096, np.int64) for _ in values])


@on_each_device
@pytest.mark.parametrize("op", [Op.EXP, Op.TANH, Op.ERF])
@pytest.mark.parametrize("dtype", [DType.FLOAT16, DType.BFLOAT16])
def test_short_functions_on_every_16_bit_float(device, op, dtype):
    i = Axis(0, 1 << 16)
    kernel = kernel_of([i], [], [write(1, i, apply(op, read(0, i, dtype).to(DType.FLOAT32)).to(dtype))])
    assert f"short_{op.label}" in TritonTarget("cpu").source(kernel)
    every = np.arange(1 << 16, dtype=np.uint16).view(storage_type(dtype))
    check(kernel, device, [every, np.zeros_like(every)], floor=6e-8 if dtype is DType.FLOAT16 else 1e-40)


def test_only_a_quotient_of_bfloat16_values_that_is_rounded_at_once_is_quick():
    i = Axis(0, 8)
    left, right = (read(n, i, DType.BFLOAT16).to(DType.FLOAT32) for n in range(2))

    def is_exact(value):
        return "div_rn" in TritonTarget("cpu").source(kernel_of([i], [], [write(2, i, value)]))

    assert not is_exact((left / right).to(DType.BFLOAT16))
    assert is_exact(left / right)
    assert is_exact((left / right + 1).to(DType.BFLOAT16))
    assert is_exact(((left + 1) / right).to(DType.BFLOAT16))
    assert is_exact((left / right).to(DType.FLOAT16))


def test_short_functions_are_not_used_for_float32_results():
    i = Axis(0, 8)
    value = apply(Op.EXP, read(0, i))
    kernel = kernel_of([i], [], [write(1, i, value.to(DType.BFLOAT16)), write(2, i, value * 2)])
    assert "libdevice.exp" in TritonTarget("cpu").source(kernel)


@on_each_device
@pytest.mark.parametrize("dtype", [DType.INT16, DType.INT32])
def test_negated_operands_of_a_chain_of_minima(device, dtype):
    def chains(a, b, c):
        return [apply(op, apply(op, -a, -b), -c) for op in (Op.MINIMUM, Op.MAXIMUM)]

    kernel, arguments = on_all_pairs(dtype, chains)
    check(kernel, device, arguments, tolerance=0)
    assert not any("neg.s" in ptx for ptx in TritonTarget("cpu").assembly(kernel))


@on_each_device
def test_16_bit_integers_are_not_added_in_pairs(device):
    i = Axis(0, 1 << 16)
    kernel = kernel_of(
        [i], [], [write(1, i, apply(Op.MAXIMUM, read(0, i, DType.INT16) + 1031, const(-3, DType.INT16)))]
    )
    check(kernel, device, [np.arange(1 << 16).astype(np.int16), np.zeros(1 << 16, np.int16)], tolerance=0)
    assert not any("16x2" in ptx for ptx in TritonTarget("cpu").assembly(kernel))
