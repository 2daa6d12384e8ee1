"""Matmuls of a few rows, against the interpreter."""

import numpy as np
import pytest

from numba_harness import SHARED, TARGET
from stridewise_codegen_numba import Machine, NumbaTarget
from stridewise_codegen_numba.machine import AVX2, AVX512, NEON
from stridewise_ir import DType, Fault, Op, Symbol, apply
from weight_formats import FORMATS, Matmul, experts, rounded

ROWS, COLUMNS, DEPTH = Symbol("m", 0, None, 4), Symbol("n", 0, None, 512), Symbol("k", 0, None, 512)


def check(p, kernel, target=TARGET):
    """Returns the source."""
    kernel = p.with_workspace(kernel, target)
    actual, expected = (arrays[-2] for arrays in p.results(kernel, target))
    tolerance = 3e-6 * np.abs(expected).max(initial=0) if expected.dtype.kind == "f" else 0
    np.testing.assert_allclose(actual, expected, 0, tolerance, err_msg=str(kernel))
    return target.source(kernel)


@pytest.mark.parametrize("shape", [(1, 1, 128, 256), (2, 11, 88, 200)], ids=["one row", "ragged"])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format(name, shape):
    p = Matmul(*shape)
    source = check(p, p.contract(FORMATS[name](p)))
    assert shape[1] > 1 or ("gather" not in source and "load_strided" not in source.partition("# tiles0")[2])


@pytest.mark.parametrize("name", ["integers", "nibbles", "float16 transposed"])
def test_a_processor_without_shuffles_or_wide_vectors(name):
    p = Matmul(1, 3, 50, 90)
    weight = FORMATS[name](p)
    check(p, p.contract(weight, FORMATS[name](p)), NumbaTarget(machine=Machine(TARGET.machine.triple, "generic", "")))


@pytest.mark.parametrize("machine", [AVX512, AVX2, NEON], ids=["avx512", "avx2", "neon"])
def test_other_processors_compile(machine):
    p, target = Matmul(1, 2, 64, 128), NumbaTarget(machine=machine)
    kernel = p.with_workspace(p.contract(FORMATS["codebook"](p)), target)
    assert ("look_up" in target.source(kernel)) == (machine is not NEON)
    assert all(target.compile([kernel]))


@pytest.mark.parametrize("name", ["bfloat16", "nibbles", "words down the depth"])
def test_dynamic_sizes(name):
    for sizes in [(3, 130, 200), (1, 7, 5), (70, 40, 64), (0, 9, 9), (2, 0, 9), (2, 9, 0)]:
        p = Matmul(1, ROWS, COLUMNS, DEPTH, zip((ROWS, COLUMNS, DEPTH), sizes))
        check(p, p.contract(FORMATS[name](p)))


def test_a_large_dynamic_count_needs_no_more_workspace_than_a_small_one():
    sizes = []
    for rows in 32, 1000:
        p = Matmul(1, ROWS, 256, 128, {ROWS: rows})
        sizes.append(p.count(NumbaTarget(machine=AVX2).workspace(p.contract(FORMATS["float32"](p)))))
    assert sizes[0] == sizes[1] > 0


@pytest.mark.parametrize("rows", [2, 75])
def test_contractions_of_different_formats_share_a_kernel(rows):
    p = Matmul(1, ROWS, 72, 128, {ROWS: rows})
    weights = [FORMATS[name](p) for name in ("nibbles", "nibbles", "float32", "words along the columns")]
    source = check(p, p.contract(*weights, epilogue=lambda a, b, c, d: apply(Op.MAXIMUM, a, b) + c - d))
    assert source.count("# tiles") == 3


@pytest.mark.parametrize(("name", "shape"), [("nibbles", (1, 9, 3, 20000)), ("float16 transposed", (1, 2, 40, 3000))])
def test_a_deep_product_is_split(name, shape):
    p = Matmul(*shape)
    check(p, p.contract(FORMATS[name](p)))


def test_few_columns_run_as_the_transpose():
    p = Matmul(2, 300, 3, 100)
    source = check(p, p.contract(FORMATS["float32"](p)))
    assert ("# tiles0" in source) == TARGET.machine.has("avx2")  # elsewhere plain weights take the shared routines


def test_an_expert_that_does_not_exist_is_a_fault():
    p = Matmul(3, 1, 40, 64)
    kernel = p.with_workspace(p.contract(experts(p, count=2)), TARGET)
    assert p.run(TARGET.load(*TARGET.compile([kernel])), SHARED)[0] == Fault.INDEX


@pytest.mark.parametrize("half", [DType.BFLOAT16, DType.FLOAT16])
@pytest.mark.parametrize("zero", [DType.INT8, DType.INT16])
def test_weights_are_rounded_exactly(half, zero):
    """Each column has one weight, and its scale is any of the 16-bit floats."""
    p = Matmul(1, 1, 1 << 16, 16)
    codes = np.arange(1 << 16, dtype=np.uint16)
    scale = p.read(codes.view(np.float16) if half is DType.FLOAT16 else codes, p.n, half).to(DType.FLOAT32)
    shifted = rounded(p.stored(DType.INT8).to(DType.FLOAT32) - p.stored(zero, 16).to(DType.FLOAT32), half)
    kernel = p.contract(rounded(shifted * scale, half))
    list(p.arrays.values())[-2][:] = np.arange(16) == 5
    actual, expected = (arrays[-2] for arrays in p.results(p.with_workspace(kernel, TARGET)))
    np.testing.assert_array_equal(actual, expected)


def test_an_infinite_scale_spoils_only_its_own_column():
    p = Matmul(1, 3, 24, 70)
    kernel = p.contract(FORMATS["nibbles"](p))
    list(p.arrays.values())[1][11] = np.inf  # of the group that is not full
    result = p.results(p.with_workspace(kernel, TARGET))[0][-2].reshape(3, 24)
    assert (np.isfinite(result) == (np.arange(24) != 5)).all()
