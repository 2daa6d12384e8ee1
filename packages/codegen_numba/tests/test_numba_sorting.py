"""The routine that sorts, against NumPy: at each length where its algorithm changes, and on awkward orders."""

import itertools

import numpy as np
import pytest

from stridewise_codegen_numba import NumbaTarget
from stridewise_codegen_numba.compiler import assembly
from stridewise_codegen_numba.machine import AVX512, NEON
from stridewise_codegen_numba.products.geometry import Geometry
from stridewise_codegen_numba.products.sources import native_source
from stridewise_ir import Axis, DType, InterpreterTarget, Kernel, Pointer, Symbol, substitute

SIZES = tuple(Symbol(f"n{number}", 0, None, 64) for number in range(3))
GUARD = 64


def sorter(target, dtype):
    rows, wanted, length = (Axis(number, size) for number, size in enumerate(SIZES))
    pointers = Pointer(0, dtype), Pointer(1, DType.INT64), Pointer(2, DType.UINT8)
    kernel = Kernel((rows, wanted), (length,), (), pointers, SIZES, workspace=pointers[2], sorts=True)
    launch = target.load(*target.compile([kernel]))

    def run(keys, count):
        sizes = len(keys), count, keys.shape[1]
        nbytes = substitute(target.workspace(kernel), dict(zip(SIZES, sizes)))
        order, scratch = np.full(len(keys) * count + GUARD, -1), np.full(nbytes // 8 + GUARD, -1)
        assert not launch((0, 4), keys.ctypes.data, order.ctypes.data, scratch.ctypes.data, *sizes)
        assert (order[-GUARD:] == -1).all() and (scratch[-GUARD:] == -1).all()
        return order[:-GUARD].reshape(len(keys), count)

    return run


def awkward_rows(length, kind):
    rng, limits, at = np.random.default_rng(length), np.iinfo(kind), np.arange(length)
    rows = [
        rng.integers(limits.min, limits.max, length, endpoint=True),
        rng.integers(-3, 3, length),
        rng.integers(0, 3000, length) << 16,
        rng.choice([limits.min, limits.max], length),
        np.full(length, limits.max),
        np.where(at % 8 == 3, limits.max, -at),
        np.where(at == length - 1, -1, at),
        at,
        -at,
        -at // 3,
    ]
    return np.array(rows, kind).reshape(len(rows), length)


@pytest.mark.parametrize("dtype", [DType.INT32, DType.INT64])
@pytest.mark.parametrize("target", [NumbaTarget(), InterpreterTarget()], ids=["numba", "interpreter"])
def test_the_smallest_keys_come_in_order_and_ties_by_position(target, dtype):
    run = sorter(target, dtype)
    lengths = [*range(27), 31, 32, 33, 64, 130, 256, 257, 1000, 2047, 2048, 5003]
    for length, count in itertools.product(lengths, (0, 1, 2, 8, 9, 50, 500, 5003)):
        keys, count = awkward_rows(length, dtype.value), min(count, length)
        np.testing.assert_array_equal(run(keys, count), np.argsort(keys, kind="stable")[:, :count])
    assert run(np.zeros((0, 5), dtype.value), 5).shape == (0, 5)


@pytest.mark.parametrize(("machine", "dtype"), [(NEON, DType.INT32), (NEON, DType.INT64), (AVX512, DType.INT32)])
def test_it_compiles_for_other_processors_and_calls_no_library(machine, dtype):
    text = assembly(native_source("sorting", Geometry.of(machine), dtype), machine)
    assert "sort_by_digits" in text
    assert not any(name in text for name in ("memcpy", "memset", "memmove", "malloc"))
