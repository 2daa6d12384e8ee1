"""Every form of kernel, at awkward sizes and alignments, against the IR's interpreter."""

import math

import numpy as np
import pytest

from stridewise_ir import (
    Axis,
    DType,
    Fault,
    Op,
    Reduce,
    Scan,
    Symbol,
    apply,
    ceil_div,
    const,
    index_value,
    nonnegative,
    require,
    where,
    within,
)
from triton_checks import check, kernel_of, noise, on_each_device, read, write

BF16, F32, I64 = DType.BFLOAT16, DType.FLOAT32, DType.INT64


def softmax(rows, length, dtype=F32, numbers=()):
    i, j = Axis(0, rows), Axis(1, length)
    x = read(0, i * length + j, dtype).to(F32)
    weight = apply(Op.EXP, x - Reduce(Op.MAXIMUM, (j,), x))
    total = Reduce(Op.ADD, (j,), weight)
    return kernel_of([i], [j], [write(1, i * length + j, (weight / total).to(dtype)), write(2, i, total)], numbers)


def softmax_arguments(rows, length, dtype=F32):
    return [noise(rows * length, dtype), noise(rows * length, dtype, 1), noise(rows)]


@on_each_device
@pytest.mark.parametrize("shape", [(1, 1), (0, 4), (7, 3), (1, 70001), (300, 256), (25, 3001), (170, 400), (900, 77)])
def test_pointwise_with_broadcasts(device, shape):
    rows, length = shape
    i, j = Axis(0, rows), Axis(1, length)
    value = read(0, i * length + j, BF16).to(F32) * read(1, j) + read(2, i)
    kernel = kernel_of([i, j], [], [write(0, i * length + j, value.to(BF16))])
    check(kernel, device, [noise(rows * length, BF16), noise(length), noise(rows)], offsets=(0, 1), tolerance=0)


@on_each_device
def test_kernel_with_no_axes(device):
    check(kernel_of([], [], [write(1, 0, read(0, 2) + 1)]), device, [noise(3), noise(1)])


@on_each_device
@pytest.mark.parametrize("shape", [(2, 200, 168), (3, 37, 45), (2, 3, 500)])
def test_transposes(device, shape):
    _, rows, length = shape
    b, i, j = (Axis(n, extent) for n, extent in enumerate(shape))
    at, flipped = (b * rows + i) * length + j, (b * length + j) * rows + i
    kernel = kernel_of([b, i, j], [], [write(2, at, read(0, at) + read(1, flipped))])
    check(kernel, device, [noise(math.prod(shape), seed=n) for n in range(3)], offsets=(0, 3), tolerance=0)


@on_each_device
def test_padding_reads_nothing_outside(device):
    i, j = Axis(0, 130), Axis(1, 512)
    inside = within(i, 1, 129) & within(j, 8, 504)
    value = where(inside, read(0, (i - 1) * 496 + j - 8, mask=inside), read(1, 0, mask=~inside))
    kernel = kernel_of([i, j], [], [write(2, i * 512 + j, value, mask=nonnegative(500 - j))])
    check(kernel, device, [noise(128 * 496), noise(1), noise(130 * 512)], tolerance=0)


@on_each_device
@pytest.mark.parametrize("shape", [(1, 1), (37, 5), (3, 0), (9, 768), (114, 577), (4, 16391), (2, 50257)])
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_softmax(device, shape, dtype):
    check(softmax(*shape, dtype), device, softmax_arguments(*shape, dtype), floor=1e-9)


@on_each_device
@pytest.mark.parametrize("length", [1, 7, 37, 49, 96, 100, 197, 320, 1000, 2561])
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_many_rows_in_equal_pieces(device, length, dtype):
    rows = max(70001 // length, 1057) if device == "cuda" else 67
    check(softmax(rows, length, dtype), device, softmax_arguments(rows, length, dtype), offsets=(0, 1), floor=1e-9)


@on_each_device
def test_online_softmax_on_special_values(device):
    arguments = softmax_arguments(6, 20001)
    x = arguments[0].reshape(6, -1)
    x[0], x[1, :15000], x[2, 9000], x[3, -1] = -np.inf, -np.inf, np.inf, np.nan
    x[1] -= 300
    x[4] += np.linspace(-500, 500, 20001, dtype=np.float32)
    check(softmax(6, 20001), device, arguments, offsets=(0, 1), floor=1e-9)


@on_each_device
@pytest.mark.parametrize("hint", [24, 512, 577])
def test_one_compile_serves_every_size(device, hint):
    rows, length = Symbol("rows", 0, None, 8), Symbol("length", 0, None, hint)
    sizes = [(3, hint), (0, 5), (5, 0), (5, 1), (3, 6), (2, 496), (3, 501), (2, 2500)]
    calls = [[*softmax_arguments(*size), *size] for size in sizes]
    check(softmax(rows, length, numbers=(rows, length)), device, *calls, offsets=(0, 1), floor=1e-9)
    i, j = Axis(0, rows), Axis(1, length)
    stores = [write(1, i * length + j, read(0, i * length + j) * read(2, i))]
    check(kernel_of([i, j], [], stores, (rows, length)), device, *calls, offsets=(0, 1), tolerance=0)


@on_each_device
@pytest.mark.parametrize("dtype", [DType.BOOL, DType.INT8, I64, F32, DType.FLOAT64])
@pytest.mark.parametrize("layout", ["rows", "long rows", "columns", "short columns", "many columns"])
def test_reductions_and_scans(device, dtype, layout):
    shapes = {"rows": (5, 600), "long rows": (1, 17000), "columns": (70, 150), "short columns": (90, 5)}
    rows, length = shapes.get(layout, (70001 if device == "cuda" else 1101, 5))
    i, j = Axis(0, rows), Axis(1, length)
    at = j * rows + i if "columns" in layout else i * length + j
    x = read(0, at, dtype)
    ops = [op for op in (Op.ADD, Op.MUL, Op.MINIMUM, Op.MAXIMUM, Op.LOGADDEXP) if dtype in op.dtypes]
    bodies = {op: x / 1000 + 1 if op is Op.MUL and dtype.is_float else x for op in ops}
    results = [(at, Scan(op, (j,), body)) for op, body in bodies.items()]
    results += [(i, Reduce(op, (j,), body)) for op, body in bodies.items() if op is not Op.LOGADDEXP]
    kernel = kernel_of([i], [j], [write(1 + n, *result) for n, result in enumerate(results)])
    data = noise(rows * length, dtype)
    if dtype.is_float:
        data[-3] = np.nan
    outputs = [noise(rows if address is i else rows * length, dtype) for address, _ in results]
    check(kernel, device, [data, *outputs], tolerance=1e-4)


def test_an_emulated_running_sum_of_equal_terms_does_not_drift():
    j = Axis(0, 1028)
    kernel = kernel_of([], [j], [write(1, j, Scan(Op.ADD, (j,), read(0, j, F32)))])
    check(kernel, "cpu", [np.full(1028, math.sqrt(2), np.float32), noise(1028, F32)], tolerance=2e-6)


@on_each_device
def test_argmax_over_two_axes_and_a_body_that_does_not_vary(device):
    c, n, p = Axis(0, 6), Axis(1, 5), Axis(2, 49)
    x = read(0, (n * 6 + c) * 49 + p)
    first = Reduce(Op.MINIMUM, (n, p), where(x.eq(Reduce(Op.MAXIMUM, (n, p), x)), index_value(n * 49 + p), 999))
    stores = [write(1, c, first), write(2, c, Reduce(Op.ADD, (n, p), const(2, F32)))]
    check(kernel_of([c], [n, p], stores), device, [noise(6 * 5 * 49), noise(6, I64), noise(6)])


@on_each_device
def test_all_pairs(device):
    i, j = Axis(0, 100), Axis(1, 700)
    gaps = [read(0, 2 * i + n) - read(1, 2 * j + n) for n in range(2)]
    kernel = kernel_of([i], [j], [write(2, i, Reduce(Op.MINIMUM, (j,), gaps[0] * gaps[0] + gaps[1] * gaps[1]))])
    check(kernel, device, [noise(200), noise(1400), noise(100)], tolerance=0)


@on_each_device
@pytest.mark.parametrize("down_columns", [False, True])
def test_uneven_blocks(device, down_columns):
    rows, length, size = (72, 1000, 256) if down_columns else (3, 30001, 8192)
    block, i, j = Axis(0, ceil_div(length, size) + 1), Axis(1, rows), Axis(2, size)
    position = block * size + j
    x = read(0, position * rows + i if down_columns else i * length + position)
    stores = [write(1, block * rows + i, Reduce(Op.ADD, (j,), x))]
    kernel = kernel_of([block, i], [j], stores, limit=length - block * size)
    check(kernel, device, [noise(rows * length), noise(block.extent * rows)], offsets=(0, 1))


@on_each_device
@pytest.mark.parametrize("shape", [(70, 24), (90, 768), (70, 1001), (5, 17000)])
def test_partial_results_carried_across_rows(device, shape):
    rows, length = shape
    block, serial, j = Axis(0, ceil_div(rows, 32)), Axis(1, 32), Axis(2, length)
    row = block * 32 + serial
    x = read(0, row * length + j)
    mean = Reduce(Op.ADD, (j,), x) / length
    stores = [
        write(0, row * length + j, x - mean),
        write(1, row, mean),
        write(2, block * length + j, Reduce(Op.ADD, (serial,), x * mean)),
        write(3, block * length + j, Reduce(Op.MAXIMUM, (serial,), x)),
    ]
    kernel = kernel_of([block], [j], stores, serial=serial, limit=rows - block * 32)
    partials = noise(block.extent * length)
    check(kernel, device, [noise(rows * length), noise(rows), partials, partials])


def scatter(dtype, combine, bound=9):
    c, n = Axis(0, 40), Axis(1, 30)
    position = read(0, n, I64)
    row = require(position, (position >= 0) & (position < bound), Fault.INDEX).as_index(bound)
    return kernel_of([c], [n], [write(2, row * 40 + c, read(1, n * 40 + c, dtype), combine=combine, scatters=True)])


@on_each_device
@pytest.mark.parametrize("dtype", [DType.BOOL, DType.INT8, DType.INT32, I64, F32, DType.FLOAT64])
def test_scatters_that_collide(device, dtype):
    source, target = noise(1200, dtype), noise(360, dtype)
    if dtype.is_float:
        source[:2], target[45:47] = (np.nan, -np.nan), (np.nan, -np.nan)
    for op in (Op.ADD, Op.MUL, Op.MINIMUM, Op.MAXIMUM):
        if dtype in op.dtypes:
            check(scatter(dtype, op), device, [np.arange(30) ** 2 % 9, source, target])


@on_each_device
def test_scatter_that_overwrites(device):
    check(scatter(BF16, None, 31), device, [np.arange(30) * 7 % 31, noise(1200, BF16), noise(1240, BF16)])


def test_faults_are_returned_and_touch_nothing():
    positions = np.arange(30) % 9
    positions[17] = 1 << 40
    check(scatter(F32, Op.ADD), "cpu", [positions, noise(1200), noise(360)])


@on_each_device
def test_lanes_past_the_end_report_no_fault(device):
    i = Axis(0, 5)
    x = read(0, i, I64)
    check(kernel_of([i], [], [write(1, i, require(x, x > 0, Fault.VALUE))]), device, [np.arange(1, 6), noise(5, I64)])


@on_each_device
def test_batched_runs(device):
    size = Symbol("size", 0, None, 4096)
    i = Axis(0, size)
    kernel = kernel_of([i], [], [write(0, i, read(0, i) - read(1, i) * 0.5)], [size], batched=True)
    sizes = [4096, 0, 1, 1027, 3000, *range(4, 280, 4)]
    arguments = [x for n in sizes for x in (noise(n), noise(n, seed=1), n)]
    check(kernel, device, arguments, offsets=(0, 1), tolerance=0)
