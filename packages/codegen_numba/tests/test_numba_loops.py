"""Every form of kernel, against the interpreter."""

import ctypes
import mmap
import sys
from dataclasses import replace

import numpy as np
import pytest

from numba_harness import TARGET, Case
from stridewise_codegen_numba import NumbaTarget
from stridewise_codegen_numba.generator.plan import plan_kernel
from stridewise_codegen_numba.generator.ragged import with_limit
from stridewise_ir import (
    Axis,
    DType,
    Fault,
    Op,
    Reduce,
    Scalar,
    Scan,
    Store,
    Symbol,
    apply,
    const,
    index_value,
    larger,
    load,
    nonnegative,
    require,
    smaller,
    where,
    within,
)

static_and_dynamic = pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])


def sized(dynamic, *sizes, hints=None):
    """A case, and an axis for each size."""
    case = Case()
    if dynamic:
        hints = hints or sizes
        case.numbers = {Symbol(f"s{n}", 0, None, hints[n]): size for n, size in enumerate(sizes)}
    return case, *(Axis(n, extent) for n, extent in enumerate(case.numbers or sizes))


def softmax(x, axis):
    grown = apply(Op.EXP, x - Reduce(Op.MAXIMUM, (axis,), x))
    return grown / Reduce(Op.ADD, (axis,), grown)


def checked_index(value, bound):
    holds = (value >= 0) & (value < index_value(bound))
    return require(value, holds, Fault.INDEX).as_index(bound)


@static_and_dynamic
@pytest.mark.parametrize("shape", [(1, 1), (5, 3), (3000, 3), (70, 1001), (2, 40013)])
def test_broadcast(shape, dynamic):
    (m, n), (case, i, j) = shape, sized(dynamic, *shape)
    at = i * j.extent + j
    value = case.read(m * n, at) * case.read(n, j) + apply(Op.TANH, case.read(m, i))
    case.check([i, j], [], case.write(m * n, at, value))


def test_one_compilation_serves_sizes_far_from_the_hints():
    for m, n in (0, 5), (5, 0), (1, 1), (3, 7), (9, 33), (2, 20000), (900, 2):
        case, i, j = sized(True, m, n, hints=(64, 100))
        x = case.read(m * n, i * j.extent + j)
        stores = case.write(m * n, i * j.extent + j, softmax(x, j)), case.write(m, i, Reduce(Op.ADD, (j,), x))
        case.check([i], [j], *stores)


@static_and_dynamic
@pytest.mark.parametrize(
    ("rows", "reads_as_much", "streams"), [(168, False, True), (84, True, True), (84, False, False)]
)
def test_results_too_large_for_the_caches_are_streamed(dynamic, rows, reads_as_much, streams):
    case, i, j = sized(dynamic, rows, 50257, hints=(1 << rows.bit_length(), 1 << 16))
    at = i * j.extent + j
    value = case.read(rows * 50257, at) if reads_as_much else case.read(50257, j)
    assert ("stream(" in case.check([i, j], [], case.write(rows * 50257, at, value + 1.0))) == streams


def test_no_axes_and_scalars():
    scale, shift = Scalar("scale", DType.FLOAT64), Scalar("shift", DType.INT64)
    case = Case({scale: 0.1, shift: -3})
    case.check([], [], case.write(1, 0, case.read(1, 0) * scale.to(DType.FLOAT32) + shift.to(DType.FLOAT32)))


def test_in_place_updates_read_before_they_write():
    case, i = sized(False, 77)
    a, b = case.array(77), case.array(77)
    case.check([i], [], Store(a, (i,), load(b, [i])), Store(b, (i,), load(a, [i]) + 1.0))


@static_and_dynamic
@pytest.mark.parametrize("shape", [(300, 3), (40, 23), (30, 197), (3, 20011)])
def test_softmax_along_rows(shape, dynamic):
    (m, n), (case, i, j) = shape, sized(dynamic, *shape)
    at = i * j.extent + j
    case.check([i], [j], case.write(m * n, at, softmax(case.read(m * n, at), j)))


def transposes_on_x86(source):
    """Arm's four lanes are folded so cheaply that a row may stay along them."""
    return "copy_transposed" in source or TARGET.machine.is_arm


@pytest.mark.parametrize(("m", "n"), [(1003, 10), (70, 9), (67, 17)])
def test_short_rows_take_a_lane_each(m, n):
    case, i, j = sized(False, m, n)
    x = case.read(m * n, n * i + j) * case.read(n, j) + case.read(m, i)
    stores = case.write(m * n, n * i + j, softmax(x, j)), case.write(m, i, Reduce(Op.MAXIMUM, (j,), x))
    assert transposes_on_x86(case.check([i], [j], *stores))


def test_short_rows_in_place_and_with_gaps():
    case, b, i, j = sized(False, 3, 50, 11)
    rows, at = case.array(3 * 700), 700 * b + 13 * i + j
    assert transposes_on_x86(case.check([b, i], [j], Store(rows, (at,), softmax(load(rows, [at]), j))))


def test_a_short_column_computes_a_costly_value_once():
    case, j, i = sized(False, 256, 21)
    at = 256 * i + j
    assert case.check([j], [i], case.write(21 * 256, at, softmax(case.read(21 * 256, at), i))).count("exp(") == 1


@pytest.mark.parametrize(("m", "n"), [(67, 300), (300, 67), (35, 35)])
def test_a_transposition_with_a_short_side(m, n):
    case, i, j = sized(False, m, n)
    case.check([i, j], [], case.write(m * n, n * i + j, case.read(m * n, m * j + i) + case.read(m * n, n * i + j)))


@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.BFLOAT16])
def test_a_row_computes_a_costly_value_once(dtype):
    case, i, j = sized(False, 8, 256)
    x = case.read(2048, 256 * i + j, dtype).to(DType.FLOAT32)
    store = case.write(2048, 256 * i + j, softmax(x, j).to(dtype))
    assert case.check([i], [j], store, tolerance=1e-2 if dtype.is_half else 1e-5).count("exp(") == 1


@static_and_dynamic
@pytest.mark.parametrize("shape", [(100, 7), (1500, 70), (20, 300)])
def test_softmax_down_columns(shape, dynamic):
    (n, m), (case, j, i) = shape, sized(dynamic, *shape)
    x = case.read(m * n, i * j.extent + j)
    stores = case.write(m * n, i * j.extent + j, softmax(x, i)), case.write(n, j, Reduce(Op.ADD, (i,), x))
    case.check([j], [i], *stores)


@static_and_dynamic
def test_two_inner_axes(dynamic):
    case, c, n, p = sized(dynamic, 5, 40, 301)
    at = (n * c.extent + c) * p.extent + p
    x = case.read(5 * 40 * 301, at)
    case.check([c], [n, p], case.write(5 * 40 * 301, at, x - Reduce(Op.ADD, (n, p), x * x) * 1e-4))


@pytest.mark.parametrize("columns", [1, 16, 200])
def test_long_sums_do_not_drift(columns):
    rows = 4_000_000 // columns
    case, j, i = sized(False, columns, rows)
    x = case.read(np.full(rows * columns, 0.1, np.float32), i * columns + j)
    case.check([j], [i], case.write(columns, j, Reduce(Op.ADD, (i,), x)), tolerance=3e-6)


@pytest.mark.parametrize("dtype", [DType.BOOL, DType.INT8, DType.INT64, DType.FLOAT64])
def test_reductions_of_other_types(dtype):
    case, i, j = sized(False, 9, 45)
    x = case.read(9 * 45, 45 * i + j, dtype)
    ops = [op for op in (Op.ADD, Op.MUL, Op.MINIMUM, Op.MAXIMUM) if dtype in op.dtypes]
    case.check([i], [j], *(case.write(9, i, Reduce(op, (j,), x)) for op in ops))


def test_argmax_with_nan():
    case, i, j = sized(False, 6, 101)
    data = np.random.default_rng(0).standard_normal(606).astype(np.float32)
    data[[3, 201, 300]] = np.nan
    x = case.read(data, 101 * i + j)
    top = Reduce(Op.MAXIMUM, (j,), x)
    position = Reduce(Op.MINIMUM, (j,), where(x.eq(top) | x.ne(x), index_value(j), 101))
    case.check([i], [j], case.write(6, i, top), case.write(6, i, position))


@static_and_dynamic
@pytest.mark.parametrize("op", [Op.ADD, Op.MAXIMUM, Op.LOGADDEXP])
@pytest.mark.parametrize("layout", ["rows", "columns", "bands"])
def test_scans(layout, op, dynamic):
    m, n = {"rows": (7, 1003), "columns": (45, 9), "bands": (150, 70)}[layout]
    case, i, j = sized(dynamic, m, n)
    at = i * j.extent + j if layout == "rows" else j * i.extent + i
    running = Scan(op, (j,), case.read(m * n, at))
    case.check([i], [j], case.write(m * n, at, running - Reduce(Op.MAXIMUM, (j,), running)))


@static_and_dynamic
@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.INT16])
def test_transposes_go_through_tiles(dtype, dynamic):
    case, b, i, j = sized(dynamic, 2, 131, 70)
    size, base = 2 * 131 * 70, b * i.extent * j.extent
    straight, crossed = base + i * j.extent + j, base + j * i.extent + i
    value = case.read(size, straight, dtype) + case.read(size, crossed, dtype)
    stores = [case.write(size, at, value) for at in (straight, straight, crossed)]
    assert case.check([b, i, j], [], *stores).count("copy_transposed") == 2


@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.FLOAT64, DType.UINT8, DType.BOOL])
def test_the_last_tile_of_a_transposition_has_any_size(dtype):
    for m, n in (128 + 7, 128 + 17), (128 + 9, 128 + 15), (128 + 16, 128 + 8):
        case, i, j = sized(True, m, n)
        copy = case.write(m * n, j.extent * i + j, case.read(m * n, i.extent * j + i, dtype))
        assert "copy_transposed" in case.check([i, j], [], copy)


def test_a_row_that_is_read_across():
    case, i, j = sized(False, 50, 96)
    case.check([i], [j], case.write(4800, 96 * i + j, softmax(case.read(4800, 50 * j + i), j)))


@pytest.mark.parametrize("stride", [-1, 2, 3, 4, 7])
def test_strided_loads(stride):
    case, i = sized(False, 96)
    case.check([i], [], case.write(96, i, case.read(95 * abs(stride) + 1, stride * i + 95 * (stride < 0))))


@static_and_dynamic
def test_cat(dynamic):
    case, i, a, b = sized(dynamic, 9, 37, 50)
    j = Axis(3, a.extent + b.extent)
    second = nonnegative(j - a.extent)
    left = case.read(9 * 37, i * a.extent + j, mask=~second)
    right = case.read(9 * 50, i * b.extent + j - a.extent, mask=second)
    value = where(second, -right, left)
    case.check([i, j], [], case.write(9 * 87, i * j.extent + j, value))
    case.check([i], [j], case.write(9 * 87, i * j.extent + j, softmax(value, j)))


def test_a_cat_of_whole_vectors_has_no_masks():
    case, i, j = sized(False, 9, 64)
    x, second = case.array(9 * 64), nonnegative(j - 32)
    value = where(second, load(x, [64 * i + j - 32], second), -load(x, [64 * i + j + 32], ~second))
    assert "where" not in case.check([i, j], [], case.write(9 * 64, 64 * i + j, value))


@static_and_dynamic
@pytest.mark.parametrize(("channels", "step"), [(1, 1), (1, 2), (40, 2)])
def test_stencils(channels, step, dynamic):
    case, h, w = sized(dynamic, 12, 75)
    y, x, c = Axis(2, h.extent // step), Axis(3, w.extent // step), Axis(4, channels)
    source, value = case.array(12 * 75 * channels), 0.0
    for row in (step * y - 1, step * y + 1):
        for column in (step * x - 1, step * x, step * x + 1):
            inside = within(row, 0, h.extent) & within(column, 0, w.extent)
            value += where(inside, load(source, [(row * w.extent + column) * channels + c], inside), 0.0)
    case.check([y, x, c], [], case.write(12 * 75 * channels, (y * x.extent + x) * channels + c, value))


def test_a_window_as_an_inner_axis():
    case, i, k = sized(False, 200, 7)
    inside = within(i + k - 3, 0, 200)
    x = where(inside, case.read(200, i + k - 3, mask=inside), 0.0)
    case.check([i], [k], case.write(200, i, Reduce(Op.ADD, (k,), x)))


@static_and_dynamic
@pytest.mark.parametrize("pattern", ["roll", "reflect", "repeat", "causal"])
def test_irregular_addresses(pattern, dynamic):
    case, i, j = sized(dynamic, 40, 99)
    n = j.extent
    mirrored = larger(j - 3, 3 - j)
    column = {"roll": (j + 40) % n, "reflect": smaller(mirrored, n - 1), "repeat": j // 3}.get(pattern, j)
    mask = nonnegative(2 * i - j) if pattern == "causal" else None
    case.check([i, j], [], case.write(40 * 99, i * n + j, case.read(40 * 99, i * n + column), mask=mask))


@pytest.mark.parametrize("bad", [None, 0, 36])
@pytest.mark.parametrize("width", [1, 50])
def test_gathers_report_bad_indices(width, bad):
    case, i, j = sized(False, 37, width)
    indices = np.arange(37) % 11 + 1
    if bad is not None:
        indices[bad] = 1 << 40
    row = checked_index(case.read(indices, i, DType.INT64) - 1, 11)
    store = case.write(37 * width, width * i + j, case.read(11 * width, width * row + j))
    case.check([i, j], [], store)


@static_and_dynamic
@pytest.mark.parametrize("combine", [None, Op.ADD, Op.MAXIMUM])
@pytest.mark.parametrize("width", [1, 150])
def test_scatters(width, combine, dynamic):
    case, j, i = sized(dynamic, width, 300)
    row = checked_index(abs(case.read(300, i, DType.INT64)), 10)
    value, wanted = case.read(300 * width, i * j.extent + j), case.read(300, i, DType.BOOL)
    store = case.write(10 * width, row * j.extent + j, value, mask=wanted, combine=combine, scatters=True)
    case.check([j], [i], store)


@static_and_dynamic
def test_partial_results_carried_across_uneven_blocks(dynamic):
    case, rows, j = sized(dynamic, 50, 77)
    block, serial = Axis(2, 8), Axis(3, (rows.extent + 7) // 8)
    at = (block * serial.extent + serial) * j.extent + j
    x = case.read(50 * 77, at)
    centred = x - Reduce(Op.ADD, (j,), x)
    partial = case.write(8 * 77, block * j.extent + j, Reduce(Op.ADD, (serial,), centred * x))
    limit = rows.extent - block * serial.extent
    case.check([block], [j], case.write(50 * 77, at, centred), partial, serial=serial, limit=limit)


@static_and_dynamic
@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.UINT8])
@pytest.mark.parametrize("colours", [2, 3, 4])
def test_a_short_last_axis_is_interleaved(colours, dtype, dynamic):
    case, i = sized(dynamic, 4099)
    j = Axis(1, colours)
    x = case.read(4099 * colours, j * i.extent + i, dtype)
    assert "interleave" in case.check([i, j], [], case.write(4099 * colours, colours * i + j, x + x))


@static_and_dynamic
def test_short_rows_are_written_out(dynamic):
    case, i = sized(dynamic, 4101)
    j = Axis(1, 3)
    x = case.read(4101 * 3, 3 * i + j)
    top = Reduce(Op.MAXIMUM, (j,), x)
    stores = case.write(4101 * 3, 3 * i + j, x - Reduce(Op.ADD, (j,), x - top)), case.write(4101, i, top)
    assert "interleave" in case.check([i], [j], *stores)


@static_and_dynamic
@pytest.mark.parametrize("step", [2, 3])
def test_a_divided_axis_is_cut_into_phases(step, dynamic):
    case, i, j = sized(dynamic, 21, 211)
    x = case.read(21 * 110, 110 * i + (j + 1) // step) + case.read(21 * 110, 110 * i + j // step)
    source = case.check([i, j], [], case.write(21 * 211, i * j.extent + j, x))
    assert "interleave" in source and "gather" not in source


@pytest.mark.parametrize("step", [2, 3])
def test_phases_and_strided_loads_at_every_length(step):
    for length in [*range(1, 36), *range(95, 100), 191, 192, 193]:
        case, i, j = sized(True, 3, length, hints=(50, 200))
        x = case.read(3 * length, i * j.extent + j // step)
        y = case.read(3 * length * step, (i * j.extent + j) * step + step - 1)
        case.check([i, j], [], case.write(3 * length, i * j.extent + j, x))
        case.check([i, j], [], case.write(3 * length, i * j.extent + j, y))


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (7, 64), (64, 65), (129, 70), (200, 127)])
def test_large_transpositions_at_the_edges_of_tiles(rows, columns):
    case, i, j = sized(True, rows, columns, hints=(3000, 3000))
    x = case.read(rows * columns, j * i.extent + i) + case.read(rows * columns, i * j.extent + j)
    source = case.check([i, j], [], case.write(rows * columns, i * j.extent + j, x))
    assert "copy_transposed" in source and "prefetch" in source


@pytest.mark.parametrize(("cpu", "tile"), [("znver3", [16, 64]), ("haswell", [32, 32])])
@pytest.mark.parametrize("turned", ["load", "store"])
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (17, 64), (129, 70)])
def test_the_shape_of_a_tile_follows_the_processor(cpu, tile, turned, rows, columns):
    machine = replace(TARGET.machine, cpu=cpu, features=f"{TARGET.machine.features},-sse4a")
    case, i, j = sized(True, rows, columns, hints=(1000, 1000))
    size, straight, crossed = rows * columns, i * j.extent + j, j * i.extent + i
    other = straight if turned == "load" else crossed  # with both loads crossed, the store is the odd one out
    store = case.write(size, straight, case.read(size, crossed) + case.read(size, other))
    chunks = plan_kernel(case.kernel([i, j], [], store), machine).chunks
    assert [chunks[i], chunks[j]] == tile
    case.check([i, j], [], store, target=NumbaTarget(machine=machine))


@pytest.mark.parametrize("columns", [1, 70])
def test_split_reductions_stop_at_the_limit(columns):
    case, block, j, i = sized(False, 5, columns, 3000)
    x = case.read(10001 * columns, (3000 * block + i) * columns + j)
    store = case.write(5 * columns, block * columns + j, Reduce(Op.ADD, (i,), x))
    case.check([block, j], [i], store, limit=10001 - 3000 * block)


HIDINGS = {
    "shown below the length": lambda j, length, x: where(index_value(j) < length, x, 0),
    "hidden from the length on": lambda j, length, x: where((index_value(j + 3) >= length) | (x > 1), 0, x),
    "only counted": lambda j, length, x: where(index_value(j) < length, const(1, x.dtype), 0),
    "whole rows hidden": lambda j, length, x: where(~(length < 5) & (x < 1), x, 0),
}


@static_and_dynamic
@pytest.mark.parametrize("columns", [1, 37])
@pytest.mark.parametrize("hide", HIDINGS.values(), ids=HIDINGS)
def test_a_row_ends_where_its_mask_hides_the_rest(dynamic, columns, hide):
    case, i, k, j = sized(dynamic, 7, columns, 300)
    length = case.read(np.array([0, 1, 299, 300, 301, -(2**63), 2**63 - 1]), i, DType.INT64)
    x = case.read(7 * 300 * columns, (i * j.extent + j) * k.extent + k)
    store = case.write(7 * columns, i * k.extent + k, Reduce(Op.ADD, (j,), hide(j, length, x)))
    case.check([i, k], [j], store)
    assert with_limit(case.kernel([i, k], [j], store)).limit is not None


def test_a_row_goes_on_for_a_check_or_for_another_sum():
    case, i, j = sized(False, 2, 100)
    shown = index_value(j) < case.read(np.array([3, 50]), i, DType.INT64)
    x = case.read(np.arange(200, dtype=np.float32), i * 100 + j)
    checked = Reduce(Op.ADD, (j,), where(shown, require(x, x < 199, Fault.VALUE), 0))
    case.check([i], [j], case.write(2, i, checked))
    case.check([i], [j], case.write(2, i, Reduce(Op.ADD, (j,), where(shown, x, 0)) / Reduce(Op.ADD, (j,), x)))


@static_and_dynamic
def test_the_last_of_colliding_lanes_wins(dynamic):
    case, i, j = sized(dynamic, 3, 100)
    column = case.read(np.random.default_rng(0).integers(5, size=300), i * j.extent + j, DType.INT64).as_index(5)
    store = case.write(15, i * 5 + column, case.read(300, i * j.extent + j), scatters=True)
    case.check([i], [j], store)
    assert plan_kernel(case.kernel([i], [j], store), TARGET.machine).axis is not i


@pytest.mark.parametrize("last", [5, -1, 2**62])
def test_a_sum_of_gathered_rows_fetches_ahead_by_any_index(last):
    case, i, j, k = sized(False, 64, 100, 40)
    picks = np.append(np.arange(64 * 40 - 1) % 50, last)
    index = case.read(picks, i * 40 + k, DType.INT64)
    is_inside = (index >= 0) & (index < 50)
    x = require(case.read(50 * 100, where(is_inside, index, 0).as_index(50) * 100 + j), is_inside, Fault.INDEX)
    kernel = case.kernel([i, j], [k], case.write(64 * 100, i * 100 + j, Reduce(Op.ADD, (k,), x)))
    assert "prefetch" in TARGET.source(kernel)
    (*_, actual), (*_, expected) = case.results(kernel)
    np.testing.assert_allclose(actual[:-100], expected[:-100], atol=1e-4)


@pytest.mark.skipif(sys.platform == "win32", reason="it needs mprotect")
@static_and_dynamic
def test_a_broadcast_load_keeps_its_mask_outside_a_region(dynamic):
    """Each operand is one page between two that may not be read."""
    count, before = mmap.PAGESIZE // 4, 100
    case, i, k, j = sized(dynamic, count + 2 * before, 9, 40)
    inside = within(i - before, 0, count)
    value = sum(where(inside, case.read(count, i - before, mask=inside), 0.0) for _ in range(3))
    at = (i * k.extent + k) * j.extent + j
    kernel = case.kernel([i, k, j], [], case.write((count + 2 * before) * 360, at, value))
    *operands, result = case.arrays.values()
    pages = np.frombuffer(mmap.mmap(-1, 7 * mmap.PAGESIZE), np.float32).reshape(7, count)
    pages[1::2] = operands
    for page in pages[::2]:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(page.ctypes.data), mmap.PAGESIZE, 0) == 0
    addresses = [array.ctypes.data for array in (*pages[1::2], result)]
    TARGET.load(*TARGET.compile([kernel]))((0, 1), *addresses, *case.numbers.values())
    np.testing.assert_allclose(result.reshape(-1, 360)[500], sum(x[400] for x in operands), 1e-6)
