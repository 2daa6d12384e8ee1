"""Convolutions of every kind against NumPy in float64."""

from dataclasses import replace

import numpy as np
import pytest

from product_kernels import assert_close, blank, in_panels, kernel_of, laid_out, random, run, tile
from stridewise_codegen_numba import NumbaTarget
from stridewise_codegen_numba.machine import Machine
from stridewise_codegen_numba.products import split
from stridewise_codegen_numba.products.geometry import Geometry
from stridewise_ir import Convolution, DType, Matmul, Pointer
from stridewise_ir.convolving import convolve

TARGET = NumbaTarget()
PANEL = Geometry.of(Machine.host()).panel
PLANAR, CHANNELS_LAST = (0, 1, 2, 3), (0, 2, 3, 1)

CONVOLUTIONS = {
    "1x1": ((2, 40, 9, 7), (50, 40, 1, 1), Convolution((1, 1), (0, 0), (1, 1), 1)),
    "1x1 strided": ((1, 700, 9, 7), (20, 700, 1, 1), Convolution((2, 2), (0, 0), (1, 1), 1)),
    "3x3": ((2, 96, 14, 13), (80, 96, 3, 3), Convolution((1, 1), (1, 1), (1, 1), 1)),
    "7x7": ((1, 3, 30, 230), (24, 3, 7, 7), Convolution((2, 2), (3, 3), (1, 1), 1)),
    "wide pixels": ((3, 128, 13, 9), (20, 128, 3, 2), Convolution((2, 1), (4, 1), (1, 1), 1)),
    "patches": ((2, 3, 33, 50), (40, 3, 16, 16), Convolution((16, 16), (1, 2), (1, 1), 1)),
    "dilated": ((2, 37, 11, 12), (5, 37, 2, 3), Convolution((1, 3), (4, 7), (3, 2), 1)),
    "grouped": ((2, 24, 8, 9), (60, 8, 3, 3), Convolution((2, 1), (1, 0), (1, 1), 3)),
    "depthwise": ((3, 70, 21, 40), (70, 1, 5, 3), Convolution((1, 2), (2, 2), (1, 2), 70)),
    "depthwise 7x7": ((2, 300, 9, 30), (300, 1, 7, 7), Convolution((2, 1), (3, 3), (1, 1), 300)),
}


def result_shape(form, x_shape, w_shape):
    sides = zip(x_shape[2:], w_shape[2:], form.stride, form.padding, form.dilation)
    return x_shape[0], w_shape[0], *((n + 2 * p - (k - 1) * d - 1) // s + 1 for n, k, s, p, d in sides)


def widened(*arrays):
    return [x.astype(np.float64) for x in arrays]


def tensors(name):
    x_shape, w_shape, form = CONVOLUTIONS[name]
    x, y = (laid_out(random(*shape), CHANNELS_LAST) for shape in (x_shape, result_shape(form, x_shape, w_shape)))
    return form, x, random(*w_shape), y


def computed(form, tiles, arrays, out, threads):
    kernel, memory = kernel_of(form, tiles, out), []
    if nbytes := TARGET.workspace(kernel):
        workspace, memory = Pointer(len(kernel.pointers), DType.UINT8), [blank(nbytes // 4)]
        kernel = replace(kernel, pointers=(*kernel.pointers, workspace), workspace=workspace)
    run(TARGET, kernel, *arrays, out, *memory, threads=threads)
    return out


@pytest.mark.parametrize("kind", ["forward", "transposed"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution_with_each_layout_of_its_weight(name, kind):
    form, x, w, y = tensors(name)
    form, (given, wanted) = replace(form, kind=kind), (x, y) if kind == "forward" else (y, x)
    expected = convolve(form, *widened(given, w), wanted.shape)
    planar = given if "depthwise" in name else np.ascontiguousarray(given)
    cases = [(given, w, 0), (planar, laid_out(w, CHANNELS_LAST), 0), (given, laid_out(w, (3, 2, 1, 0)), 0)]
    if form.groups == 1:
        matrix = w.transpose(2, 3, *((1, 0) if kind == "forward" else (0, 1))).reshape(1, -1, wanted.shape[1])
        cases.append((given, in_panels(matrix, PANEL), PANEL))
    for threads, (image, weight, panel) in enumerate(cases, 1):
        out = laid_out(blank(*wanted.shape), PLANAR if threads == 3 else CHANNELS_LAST)
        tiles = [tile(0, image), tile(1, weight, w.shape, panel)]
        assert_close(computed(form, tiles, (image, weight), out, threads), expected)


@pytest.mark.parametrize("order", [PLANAR, CHANNELS_LAST], ids=["planar", "channels last"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_weight_gradient_is_the_same_on_any_number_of_threads(name, order):
    form, x, w, y = tensors(name)
    form, x, y = (
        replace(form, kind="weight_gradient"),
        x if "depthwise" in name else laid_out(x, order),
        laid_out(y, order),
    )
    one, many = (computed(form, [tile(0, x), tile(1, y)], (x, y), laid_out(blank(*w.shape), order), n) for n in (1, 5))
    assert_close(one, convolve(form, *widened(x, y), w.shape))
    np.testing.assert_array_equal(one, many)


@pytest.mark.parametrize("name", ["3x3", "7x7", "dilated", "depthwise"])
@pytest.mark.parametrize("kind", ["forward", "transposed", "weight_gradient"])
def test_a_nan_meets_no_padding_and_no_gap_of_a_stride(name, kind):
    form, x, w, y = tensors(name)
    first, second, wanted = {"forward": (x, w, y), "transposed": (y, w, x), "weight_gradient": (x, y, w)}[kind]
    second[0, 0, 0, 0] = np.nan
    form, out = replace(form, kind=kind), laid_out(blank(*wanted.shape), CHANNELS_LAST)
    expected = convolve(form, *widened(first, second), wanted.shape)
    reached = np.isnan(expected)
    assert not reached[0, 0].all()
    computed(form, [tile(0, first), tile(1, second)], (first, second), out, 2)
    np.testing.assert_array_equal(np.isnan(out), reached)
    assert_close(out[~reached], expected[~reached])


@pytest.mark.parametrize("orders", [((0, 1, 2), (0, 1, 2)), ((0, 2, 1), (0, 2, 1))], ids=["rows", "columns"])
def test_a_deep_matmul_is_summed_in_parts(orders):
    a, b, out = laid_out(random(1, 40, 5001), orders[0]), laid_out(random(1, 5001, 70), orders[1]), blank(1, 40, 70)
    tiles, out = [tile(0, a), tile(1, b)], laid_out(out, orders[0])
    assert TARGET.workspace(kernel_of(Matmul(), tiles, out))
    assert_close(computed(Matmul(), tiles, (a, b), out, 3), np.matmul(*widened(a, b)))


def test_a_weight_gradient_over_a_million_places_stays_accurate():
    x, y = np.full((4, 2, 512, 512), 0.1, np.float32), np.ones((4, 3, 512, 512), np.float32)
    form = Convolution((1, 1), (0, 0), (1, 1), 1, "weight_gradient")
    out = computed(form, [tile(0, x), tile(1, y)], (x, y), blank(3, 2, 1, 1), 2)
    np.testing.assert_allclose(out, 0.1 * 2**20, rtol=1e-5)


def by_winograd(x, w, padding=(1, 1), panel=0):
    """The convolution's result, and what it should be."""
    form, x = Convolution((1, 1), padding, (1, 1), 1), laid_out(x, CHANNELS_LAST)
    expected = convolve(form, *widened(x, w), result_shape(form, x.shape, w.shape))
    weight = in_panels(w.transpose(2, 3, 1, 0).reshape(1, -1, len(w)), panel) if panel else w
    out = laid_out(blank(*expected.shape), PLANAR if panel else CHANNELS_LAST)
    kernel = kernel_of(form, [tile(0, x), tile(1, weight, w.shape, panel)], out)
    assert "convolve" in split(kernel, TARGET.machine).linked
    run(TARGET, kernel, x, weight, out, threads=3)
    return out, expected


@pytest.mark.parametrize(
    ("x_shape", "filters", "padding"),
    [((2, 80, 14, 13), 70, (1, 1)), ((1, 64, 9, 301), 64, (0, 2)), ((1, 1024, 16, 16), 72, (1, 1))],
)
@pytest.mark.parametrize("panel", [0, PANEL])
def test_winograd_is_accurate_and_keeps_infinities_in_their_place(x_shape, filters, padding, panel):
    x = random(*x_shape)
    x[0, 3, 5, 6] = np.inf
    out, expected = by_winograd(x, random(filters, x_shape[1], 3, 3), padding, panel)
    finite = np.isfinite(expected)
    assert (~finite).sum() == 9 * filters
    np.testing.assert_array_equal(out[~finite], expected[~finite])
    assert_close(out[finite], expected[finite])
    assert np.linalg.norm(out[finite] - expected[finite]) < 1e-6 * np.linalg.norm(expected[finite])


@pytest.mark.parametrize("outlier", [1e4, -1e9, 3e38, np.inf, np.nan])
def test_winograd_changes_no_bit_outside_the_windows_of_an_outlier(outlier):
    x, w = random(1, 64, 16, 16), random(64, 64, 3, 3) / 24
    before, _ = by_winograd(x, w)
    x[0, :, 9, 8] = outlier
    after, _ = by_winograd(x, w)
    before[..., 8:11, 7:10] = after[..., 8:11, 7:10] = 0
    np.testing.assert_array_equal(after, before)


@pytest.mark.parametrize("offset", [0, 4096, 60000])
def test_winograd_sums_whole_numbers_exactly(offset):
    x, w = np.rint(4 * random(1, 64, 16, 16)) + offset, np.rint(random(64, 64, 3, 3))
    for taps in w, w - w[..., ::-1]:
        np.testing.assert_array_equal(*by_winograd(x, taps))


@pytest.mark.parametrize(("pixel", "tap"), [(3e38, 1e-4), (1e-4, 3e38)])
def test_winograd_makes_no_overflow_of_its_own(pixel, tap):
    x, w = np.full((1, 64, 16, 16), pixel, np.float32), np.full((64, 64, 3, 3), tap, np.float32)
    np.testing.assert_allclose(*by_winograd(x, w), rtol=2e-5)


def test_winograd_ignores_a_huge_pixel_under_a_tap_of_zero():
    x, w = random(1, 64, 16, 16), random(64, 64, 3, 3)
    x[0, :, 8], w[:, :, 2] = -1e9, 0
    out, expected = by_winograd(x, w)
    assert_close(out[:, :, :8], expected[:, :, :8])
