"""Matmuls of many rows whose operands are expressions or integers, against the interpreter."""

from dataclasses import replace

import numpy as np
import pytest

from numba_harness import TARGET, Case
from stridewise_codegen_numba import NumbaTarget
from stridewise_codegen_numba.machine import AVX2, AVX512, NEON, Machine
from stridewise_ir import (
    Contraction,
    DType,
    Fault,
    Symbol,
    axes_for,
    hint,
    index_value,
    nonnegative,
    positions,
    require,
    where,
)

FLOAT, INT32, INT8, UINT8 = DType.FLOAT32, DType.INT32, DType.INT8, DType.UINT8
SSE = Machine(AVX2.triple, "nehalem", "+sse4.2")
RUNNABLE = {"host": TARGET.machine}
RUNNABLE |= {
    name: replace(machine, triple=TARGET.machine.triple)
    for name, machine, feature in [("avx512", AVX512, "avx512bw"), ("avx2", AVX2, "avx2"), ("sse", SSE, "sse4.2")]
    if TARGET.machine.has(feature)
}


def any_bits(case, count, address, dtype, mask=None):
    info = np.iinfo(dtype.value)
    contents = np.random.default_rng(count).integers(info.min, info.max, count, dtype.value, endpoint=True)
    return case.read(contents, address, dtype, mask)


def scaled_bytes(case, batch, k, n, depth, width):
    return any_bits(case, depth * width, n * depth + k, INT8).to(FLOAT) * case.read(width, n)


def nibbles_along_depth(case, batch, k, n, depth, width):
    byte = any_bits(case, depth * width // 2, n * (depth // 2) + k // 2, UINT8)
    groups = -(-depth // 64)
    nibble = where(nonnegative(-(k % 2)), byte & 15, byte >> 4).to(FLOAT)
    return (nibble - case.read(groups * width, n * groups + k // 64)) * case.read(groups * width, n * groups + k // 64)


def words_along_depth(case, batch, k, n, depth, width):
    word = any_bits(case, depth * width // 8, k // 8 * width + n, INT32)
    scale = case.read(depth * width, k // 320 * width + n, DType.BFLOAT16).to(FLOAT)
    return ((word >> index_value(k % 8 * 4).to(INT32) & 15).to(FLOAT) * scale).to(DType.BFLOAT16)


def words_along_width(case, batch, k, n, depth, width):
    word = any_bits(case, depth * width // 8, k * (width // 8) + n // 8, INT32)
    return (word >> index_value(n % 8 * 4).to(INT32) & 15).to(FLOAT) * case.read(depth * width, k // 32 * width + n)


def halves_of_the_depth(case, batch, k, n, depth, width):
    byte = any_bits(case, depth * width // 2, n * (depth // 2) + k % (depth // 2), UINT8)
    return where(nonnegative(k - depth // 2), byte >> 4, byte & 15).to(FLOAT)


def gathered_expert(case, batch, k, n, depth, width, ids=(2, 0)):
    expert = case.read(np.array(ids), batch, DType.INT64)
    expert = require(expert, expert < 3, Fault.INDEX).as_index(3)
    return case.read(3 * depth * width, (expert * width + n) * depth + k, DType.FLOAT16)


def matmul(case, sizes, left, right, dtype=FLOAT):
    """`left` and `right` make an operand from the case, a batch, a depth, a row or a column, and those two sizes."""
    batches, m, n, depth = sizes
    *outer, inner = axes = axes_for(sizes)
    batch, row, column, k = positions(axes)
    value = Contraction((inner,), left(case, batch, k, row, depth, m), right(case, batch, k, column, depth, n), dtype)
    return outer, [inner], case.write(hint(batches * m * n), (batch * m + row) * n + column, value)


def activations(case, batch, k, m, depth, height):
    return case.read(hint(2 * depth * height), (batch * height + m) * depth + k)


WEIGHTS = [
    scaled_bytes,
    nibbles_along_depth,
    words_along_depth,
    words_along_width,
    halves_of_the_depth,
    gathered_expert,
]


@pytest.mark.parametrize("weight", WEIGHTS)
@pytest.mark.parametrize("sizes", [(2, 40, 136, 1280), (2, 300, 40, 200)])
def test_a_weight_is_unpacked_block_by_block(weight, sizes):
    case = Case()
    assert "packer" in case.check(*matmul(case, sizes, activations, weight))


@pytest.mark.parametrize("sizes", [(1, 136, 40, 1280), (1, 48, 200, 128)])
def test_both_operands_may_be_computed(sizes):
    case = Case()
    source = case.check(*matmul(case, sizes, words_along_width, nibbles_along_depth))
    assert "left_packer" in source and "right_packer" in source


def test_nibbles_are_read_as_whole_vectors():
    case = Case()
    source = TARGET.source(case.kernel(*matmul(case, (1, 128, 512, 1024), activations, nibbles_along_depth)))
    assert "interleave(" in source and "gather(" not in source and "_strided(" not in source


def test_a_packer_reports_a_bad_index():
    case = Case()
    kernel = case.kernel(*matmul(case, (2, 40, 50, 64), activations, lambda *at: gathered_expert(*at, ids=(1, 3))))
    assert case.run(TARGET.load(*TARGET.compile([kernel])))[0] == Fault.INDEX


def integers(dtype, along_depth, fill=None):
    def operand(case, batch, k, side, depth, length):
        address = side * depth + k if along_depth else k * length + side
        count = max(1, hint(depth * length))
        return (
            any_bits(case, count, address, dtype)
            if fill is None
            else case.read(np.full(count, fill, dtype.value), address, dtype)
        )

    return operand


@pytest.mark.parametrize("machine", RUNNABLE)
@pytest.mark.parametrize(
    ("sizes", "left", "right"),
    [
        ((1, 40, 200, 3400), integers(INT8, True), integers(INT8, True)),
        ((1, 67, 45, 131), integers(UINT8, True), integers(INT8, False)),
        ((1, 300, 37, 64), integers(UINT8, True), integers(UINT8, False)),
        ((1, 35, 70, 50), integers(INT8, False), integers(UINT8, True)),
        ((1, 33, 34, 4096), integers(UINT8, True, 255), integers(INT8, True, -128)),
    ],
)
def test_bytes_are_multiplied_exactly(sizes, left, right, machine):
    case = Case()
    case.check(*matmul(case, sizes, left, right, INT32), target=NumbaTarget(machine=RUNNABLE[machine]))


def test_a_sum_of_bytes_wraps_as_int32():
    case, lowest = Case(), integers(INT8, True, -128)
    kernel = case.kernel(*matmul(case, (1, 33, 33, 140_000), lowest, lowest, INT32))
    faults, (*_, out) = case.run(TARGET.load(*TARGET.compile([kernel])))
    assert faults == 0 and (out == 140_000 * 128 * 128 - 2**32).all()


@pytest.mark.parametrize("sizes", [(50, 70, 130), (1, 3, 5), (40, 33, 0), (100, 9, 2801)])
def test_bytes_of_any_size(sizes):
    symbols = [Symbol(name, 0, None, 3000 if name == "k" else 100) for name in "mnk"]
    case = Case(dict(zip(symbols, sizes)))
    case.check(*matmul(case, (1, *symbols), integers(INT8, True), integers(INT8, False), INT32))


@pytest.mark.parametrize(
    "machine", [NEON, Machine(AVX2.triple, "alderlake", f"{AVX2.features},+avxvnni")], ids=["neon", "avxvnni"]
)
def test_other_processors_compile(machine):
    case = Case()
    kernel = case.kernel(*matmul(case, (1, 40, 200, 64), integers(INT8, True), integers(INT8, True), INT32))
    assert all(NumbaTarget(machine=machine).compile([kernel]))
