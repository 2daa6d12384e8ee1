"""Convolutions that are compiled for their sizes, against NumPy in float64."""

from dataclasses import replace

import numpy as np
import pytest

from product_kernels import assert_close, blank, in_panels, kernel_of, laid_out, random, run, tile
from stridewise_codegen_numba import NumbaTarget
from stridewise_codegen_numba.machine import AVX512, NEON, Machine
from stridewise_codegen_numba.products.geometry import Geometry
from stridewise_ir import AnchorValue, Axis, Convolution, DType, Pointer, Symbol, load, positions, rewrite_stores
from stridewise_ir.convolving import convolve

TARGET = NumbaTarget()
PLANAR, CHANNELS_LAST = (0, 1, 2, 3), (0, 2, 3, 1)

CONVOLUTIONS = {
    "1x1 with an odd vector": ((2, 22, 9, 7), (40, 22, 1, 1), Convolution((1, 1), (0, 0), (1, 1), 1)),
    "1x1 with part of a vector": ((1, 17, 5, 5), (75, 17, 1, 1), Convolution((1, 1), (0, 0), (1, 1), 1)),
    "1x1 strided": ((1, 9, 9, 15), (19, 9, 1, 1), Convolution((2, 2), (0, 0), (1, 1), 1)),
    "one pixel": ((1, 300, 1, 1), (555, 300, 1, 1), Convolution((1, 1), (0, 0), (1, 1), 1)),
    "colours": ((2, 3, 11, 41), (16, 3, 3, 3), Convolution((2, 2), (1, 1), (1, 1), 1)),
    "padding beyond the window": ((1, 7, 4, 5), (13, 7, 2, 2), Convolution((1, 1), (5, 9), (3, 2), 1)),
    "depthwise": ((2, 70, 12, 40), (70, 1, 5, 3), Convolution((1, 2), (2, 2), (2, 2), 70)),
    "depthwise in whole tiles": ((1, 20, 3, 56), (20, 1, 7, 7), Convolution((1, 1), (3, 3), (1, 1), 20)),
    "depthwise of few places": ((1, 200, 3, 3), (200, 1, 5, 5), Convolution((1, 1), (2, 2), (1, 1), 200)),
}


def case(name, machine=None, order=CHANNELS_LAST, change=lambda w: None):
    """A kernel that scales each filter's sums, its arguments, and what the last of those should become."""
    x_shape, w_shape, form = CONVOLUTIONS[name]
    sides = zip(x_shape[2:], w_shape[2:], form.stride, form.padding, form.dilation)
    shape = x_shape[0], w_shape[0], *((n + 2 * p - (k - 1) * d - 1) // s + 1 for n, k, s, p, d in sides)
    x, w, scale = laid_out(random(*x_shape), order), random(*w_shape), random(shape[1])
    change(w)
    panel, scales = Geometry.of(machine or Machine.host()).panel, Pointer(2, DType.FLOAT32)
    packed = in_panels(w.transpose(2, 3, 1, 0).reshape(1, -1, len(w)), panel)
    # The result is a slice, so that a stray store shows.
    out = laid_out(blank(shape[0], shape[1] + 3, *shape[2:]), CHANNELS_LAST)
    tiles = [tile(0, x), tile(1, packed, w.shape, panel)]
    kernel = kernel_of(form, tiles, out[:, :-3], lambda y, axes: y * load(scales, positions(axes)[1:2]), [scales])
    expected = convolve(form, x.astype(np.float64), w.astype(np.float64), shape) * scale[:, None, None]
    return kernel, (x, packed, scale, out), expected


@pytest.mark.parametrize(("name", "order"), [*((name, CHANNELS_LAST) for name in CONVOLUTIONS), ("colours", PLANAR)])
def test_each_kind_of_tile(name, order):
    kernel, arrays, expected = case(name, order=order)
    assert "direct_tile" in TARGET.source(kernel)
    run(TARGET, kernel, *arrays, threads=3)
    assert_close(arrays[-1][:, :-3], expected)
    assert np.isnan(arrays[-1][:, -3:]).all()


@pytest.mark.parametrize("name", ["colours", "depthwise"])
def test_a_nan_meets_no_padding(name):
    kernel, arrays, expected = case(name, change=lambda w: w.put(0, np.nan))
    run(TARGET, kernel, *arrays)
    assert np.isnan(expected[0, 0]).any()
    assert not np.isnan(expected[0, 0]).all()
    np.testing.assert_array_equal(np.isnan(arrays[-1][:, :-3]), np.isnan(expected))


@pytest.mark.parametrize("count", [0, 2])
def test_the_number_of_images_may_be_dynamic(count):
    kernel, arrays, expected = case("colours")
    images, (x, weight) = Symbol("images", 0, None, 8), kernel.head.operands
    outer = Axis(0, images), *kernel.outer[1:]
    changes = {kernel.outer[0]: outer[0], AnchorValue(kernel.outer, DType.FLOAT32): AnchorValue(outer, DType.FLOAT32)}
    kernel = replace(
        kernel,
        outer=outer,
        stores=rewrite_stores(kernel.stores, changes),
        head=replace(kernel.head, operands=(replace(x, shape=(images, *x.shape[1:])), weight)),
        numbers=(images,),
    )
    assert "direct_tile" in TARGET.source(kernel)
    run(TARGET, kernel, *arrays, numbers=[count], threads=2)
    assert_close(arrays[-1][:count, :-3], expected[:count])
    assert np.isnan(arrays[-1][count:]).all()


@pytest.mark.parametrize("machine", [AVX512, NEON], ids=["avx512", "neon"])
def test_it_compiles_for_other_processors(machine):
    kernels = [case(name, machine)[0] for name in ("1x1 with part of a vector", "depthwise")]
    target = NumbaTarget(machine=machine)
    assert all("direct_tile" in target.source(kernel) for kernel in kernels)
    assert all(target.compile(kernels))
