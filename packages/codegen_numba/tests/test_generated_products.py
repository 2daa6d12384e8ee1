"""Matmuls against NumPy in float64."""

import itertools

import numpy as np
import pytest

from product_kernels import (
    assert_close,
    blank,
    context,
    contraction,
    in_panels,
    kernel_of,
    laid_out,
    random,
    reference,
    run,
    strides,
    tile,
)
from stridewise_codegen_numba import NumbaTarget
from stridewise_codegen_numba.machine import AVX512, NEON, Machine
from stridewise_codegen_numba.products import split
from stridewise_codegen_numba.products.geometry import Geometry
from stridewise_ir import (
    Convolution,
    DType,
    Fault,
    Kernel,
    Matmul,
    Op,
    Pointer,
    Store,
    Symbol,
    Tile,
    apply,
    axes_for,
    index_value,
    load,
    require,
)
from test_generated_attention import attention_kernel

TARGET = NumbaTarget()
PANEL = Geometry.of(Machine.host()).panel
ROWS, COLUMNS, CHANNELS_LAST = (0, 1, 2), (0, 2, 1), (0, 2, 3, 1)


def dynamic_matmul(hints):
    """A matmul in which every size and both operands' strides are arguments."""
    numbers = batches, m, n, k, *steps = [Symbol(f"n{d}", 0, None, h) for d, h in enumerate(hints)]
    a, b, out = pointers = tuple(Pointer(d, DType.FLOAT32) for d in range(3))
    axes = batch, i, j = axes_for((batches, m, n))
    value = contraction((Tile(a, (batches, m, k), tuple(steps[:3])), Tile(b, (batches, k, n), tuple(steps[3:]))), axes)
    store = Store(out, ((batch * m + i) * n + j,), value)
    return TARGET.load(TARGET.compile([Kernel(axes, value.over, (store,), pointers, tuple(numbers))])[0])


MATMUL_SIZES = [
    *itertools.product([1], [1, 2, 5, 7, 13, 24, 50], [1, 3, 8, 20, 33, 64], [0, 1, 19, 64]),
    *[(0, 3, 3, 3), (2, 0, 3, 3), (5, 31, 45, 17), (1, 130, 700, 900), (1, 1100, 140, 700)],
    *[
        (1, 2, 640, 300),
        (1, 3, 70, 9000),
        (3, 100, 2, 5000),
        (1, 20, 20, 7000),
        (2, 420, 400, 260),
        (1, 1200, 1100, 40),
        (1, 386, 192, 300),
        (2, 101, 395, 530),
    ],
]


@pytest.mark.parametrize("hints", [(1, 512, 512, 512, 0, 512, 1, 0, 512, 1), (1, 32, 512, 512, 0, 512, 1, 0, 1, 512)])
def test_one_matmul_serves_every_size_and_layout(hints):
    launcher = dynamic_matmul(hints)
    layouts = [lambda x: x, lambda x: laid_out(x, COLUMNS), lambda x: x.repeat(2, 2)[:, :, ::2]]
    threads = itertools.cycle([1, 2, 3, 7, 64])
    for batches, m, n, k in MATMUL_SIZES:
        left, right = random(batches, m, k), random(batches, k, n)
        expected = reference(left, right)
        for a, b in itertools.product([f(left) for f in layouts], [f(right) for f in layouts]):
            out = blank(batches * m * n + 1)
            pointers = a.ctypes.data, b.ctypes.data, out.ctypes.data
            assert launcher(context(next(threads)), *pointers, batches, m, n, k, *strides(a), *strides(b)) == 0
            assert_close(out[:-1].reshape(expected.shape), expected)
            assert np.isnan(out[-1])


@pytest.mark.parametrize(("m", "n", "k"), [(300, 600, 1500), (100, 900, 1500), (700, 200, 800)])
def test_sums_do_not_depend_on_how_threads_share_the_work(m, n, k):
    launcher = dynamic_matmul((1, 512, 512, 512, 0, 512, 1, 0, 512, 1))
    for layouts in itertools.product([ROWS, COLUMNS], repeat=2):
        a, b = map(laid_out, (random(1, m, k), random(1, k, n)), layouts)
        results = [blank(1, m, n) for _ in range(4)]
        for threads, out in zip((1, 2, 7, 64), results):
            launcher(
                context(threads), a.ctypes.data, b.ctypes.data, out.ctypes.data, 1, m, n, k, *strides(a), *strides(b)
            )
            np.testing.assert_array_equal(out, results[0])


@pytest.mark.parametrize(("m", "n", "k"), [(1, 100, 70), (24, 200, 700), (300, 37, 1000)])
def test_matmul_with_panels(m, n, k):
    a, b, out = random(2, m, k), random(2, k, n), blank(2, m, n)
    panels = in_panels(b, PANEL)
    kernel = kernel_of(Matmul(), [tile(0, a), tile(1, panels, b.shape, PANEL)], out)
    run(TARGET, kernel, a, panels, out, threads=3)
    assert_close(out, reference(a, b))


def biased_relu(a, b, out):
    bias = Pointer(2, DType.FLOAT32)

    def epilogue(value, axes):
        return apply(Op.MAXIMUM, value + load(bias, [axes[2]]), 0.0)

    return kernel_of(Matmul(), [tile(0, a), tile(1, b)], out, epilogue=epilogue, extra=[bias])


@pytest.mark.parametrize(("weights", "result"), list(itertools.product([ROWS, COLUMNS], repeat=2)))
def test_epilogue_sees_the_right_positions(weights, result):
    a, b, bias = random(1, 50, 64), laid_out(random(1, 64, 600), weights), random(600)
    out = laid_out(blank(1, 50, 600), result)
    run(TARGET, biased_relu(a, b, out), a, b, bias, out, threads=2)
    assert_close(out, np.maximum(reference(a, b) + bias, 0))


def test_tiles_copy_only_operands_that_run_across_the_depth():
    def copies(left, right):
        a, b = laid_out(random(1, 60, 40), left), laid_out(random(1, 40, 200), right)
        return "pack_and_multiply" in split(biased_relu(a, b, blank(1, 60, 200)), TARGET.machine).linked

    assert [copies(ROWS, ROWS), copies(COLUMNS, ROWS), copies(ROWS, COLUMNS)] == [True, True, False]


def test_products_of_different_shapes_share_their_code():
    first, second = (
        split(biased_relu(random(1, m, 8), random(1, 8, n), blank(1, m, n)), TARGET.machine)
        for m, n in [(20, 30), (70, 90)]
    )
    assert (first.generated, first.linked) == (second.generated, second.linked)
    assert first.entry != second.entry


@pytest.mark.parametrize(("bad", "faults"), [(False, 0), (True, Fault.INDEX)])
def test_epilogue_may_look_up_rows_and_report_faults(bad, faults):
    a, b, table, out = random(1, 60, 300), random(1, 300, 40), random(5, 40), blank(1, 60, 40)
    ids = np.arange(60) % 5
    ids[-1] += bad
    extra = Pointer(2, DType.INT64), Pointer(3, DType.FLOAT32)

    def epilogue(value, axes):
        row = load(extra[0], [axes[1]])
        row = require(row, row < 5, Fault.INDEX).as_index(5)
        return value + load(extra[1], [row * 40 + axes[2]]) + index_value(axes[1]).to(DType.FLOAT32)

    kernel = kernel_of(Matmul(), [tile(0, a), tile(1, b)], out, epilogue=epilogue, extra=extra)
    assert run(TARGET, kernel, a, b, ids, table, out, threads=2) == faults
    assert_close(out, reference(a, b) + table[ids % 5] + np.arange(60)[:, None])


@pytest.mark.parametrize("m", [1, 40])
def test_bfloat16_is_summed_in_float32(m):
    a, b = ((x.view(np.uint32) >> 16).astype(np.uint16) for x in (random(1, m, 333), random(1, 333, 90)))
    b, out = laid_out(b, COLUMNS), blank(1, m, 90)
    run(TARGET, kernel_of(Matmul(), [tile(0, a), tile(1, b)], out), a, b, out)
    assert_close(out, reference(*((x.astype(np.uint32) << 16).view(np.float32) for x in (a, b))))


@pytest.mark.parametrize("machine", [AVX512, NEON], ids=["avx512", "neon"])
def test_other_processors_compile(machine):
    x, w, out = laid_out(random(1, 32, 18, 18), CHANNELS_LAST), random(32, 32, 3, 3), blank(1, 32, 16, 16)
    kernels = [
        kernel_of(Convolution((1, 1), (0, 0), (1, 1), 1), [tile(0, x), tile(1, w)], out),
        kernel_of(
            Matmul(), [tile(0, laid_out(random(1, 60, 40), COLUMNS)), tile(1, random(1, 40, 200))], blank(1, 60, 200)
        ),
        attention_kernel([tile(n, out) for n in range(3)], tile(3, out), causal=True),
        attention_kernel([tile(0, out[:, :, :3]), tile(1, out), tile(2, out)], tile(3, out[:, :, :3])),
    ]
    assert all(NumbaTarget(machine=machine).compile(kernels))
