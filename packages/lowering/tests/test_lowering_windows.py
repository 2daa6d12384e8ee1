"""Pooling, patches, padding, sampling and searching against eager."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from lowering_checks import calls, check, run
from stridewise_ir import Compute
from stridewise_lowering import lower

aten = torch.ops.aten
# Kernel, stride, padding, dilation and ceil_mode.
GEOMETRIES = [
    ([3, 3], [2, 2], [1, 1], [1, 1], False),
    ([2, 3], [], [0, 1], [1, 1], True),
    ([1, 1], [3, 3], [0, 0], [1, 1], True),
    ([3, 2], [2, 1], [1, 0], [2, 3], True),
    ([5, 5], [1, 1], [2, 2], [1, 1], False),
]


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def with_ties(*shape):
    x = randn(*shape).round()
    x[x == 2], x[x < 0] = math.nan, -math.inf
    return x


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
def test_max_pool(geometry):
    def function(x):
        values, indices = aten.max_pool2d_with_indices(x, *geometry)
        grad = torch.arange(values.numel()).view(values.shape).to(x.dtype)
        return values, indices, aten.max_pool2d_with_indices_backward(grad, x, *geometry, indices)

    check(function, with_ties(2, 3, 9, 8), exact=True)
    check(function, with_ties(1, 3, 7, 10).contiguous(memory_format=torch.channels_last), exact=True)


def test_unused_indices_cost_nothing():
    program = lower(lambda x: F.max_pool2d(x, 3, 2, 1), randn(1, 2, 8, 8))
    assert [step.buffer.dtype.is_float for step in program.steps if isinstance(step, Compute)] == [True]


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
@pytest.mark.parametrize(("counts_padding", "divisor"), [(True, None), (False, None), (True, 7)])
def test_average_pool(geometry, counts_padding, divisor):
    arguments = *geometry[:3], geometry[4], counts_padding, divisor

    def function(x):
        y = aten.avg_pool2d(x, *arguments)
        return y, aten.avg_pool2d_backward(y, x, *arguments)

    check(function, randn(2, 2, 6, 8))


def adaptive(x, size):
    mean, (top, indices) = aten._adaptive_avg_pool2d(x, size), aten.adaptive_max_pool2d(x, size)
    gradients = aten._adaptive_avg_pool2d_backward(mean, x), aten.adaptive_max_pool2d_backward(mean, x, indices)
    return mean, top, indices, *gradients


@pytest.mark.parametrize("size", [(3, 4), (4, 5), (13, 1), (30, 40)])
def test_adaptive_pools(size):
    check(lambda x: adaptive(x, size), randn(2, 6, 8))


@pytest.mark.parametrize("shape", [(2, 23, 17), (2, 13, 17, 11)])
def test_the_gradient_of_few_uneven_windows(shape):
    pool = getattr(aten, f"_adaptive_avg_pool{len(shape) - 1}d")
    backward = getattr(aten, f"_adaptive_avg_pool{len(shape) - 1}d_backward")
    check(lambda x: backward(pool(x, [3] * (len(shape) - 1)), x), randn(*shape))


@pytest.mark.parametrize(
    ("shape", "geometry"),
    [
        ((2, 12, 15), ([7, 7], [1, 1], [3, 3], [1, 1], False)),
        ((2, 20, 19), ([9, 8], [2, 1], [4, 1], [1, 2], True)),
        ((1, 6, 7, 8), ([5, 5, 5], [1, 1, 1], [2, 2, 2], [1, 1, 1], False)),
    ],
)
def test_large_windows_go_one_dimension_at_a_time(shape, geometry):
    rank = len(shape) - 1
    x = torch.randint(5, shape).float()
    x.view(-1)[::97] = math.nan
    x[-1, :5] = -math.inf

    def maxima(x):
        return getattr(aten, f"max_pool{rank}d_with_indices")(x, *geometry)

    def averages(x):
        settings = *geometry[:3], geometry[4], False, None
        y = getattr(aten, f"avg_pool{rank}d")(x, *settings)
        return y, getattr(aten, f"avg_pool{rank}d_backward")(y, x, *settings)

    check(maxima, x)
    check(averages, randn(*shape))
    assert len(lower(maxima, x).steps) == 2 * rank


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("length", "stride", "padding"), [(21, 1, 0), (19, 1, 2), (20, 2, 3)])
def test_a_few_windows_that_span_the_row(length, stride, padding, dynamic):
    geometry = [2, length], [1, stride], [0, padding]

    def function(x):
        mean, (top, places) = aten.avg_pool2d(x, *geometry), aten.max_pool2d_with_indices(x, *geometry)
        spread = aten.avg_pool2d_backward(mean, x, *geometry, False, True, None)
        routed = aten.max_pool2d_with_indices_backward(top, x, *geometry, [1, 1], False, places)
        settings = geometry[0], 1, geometry[2], geometry[1]
        return spread, routed, F.fold(F.unfold(x, *settings), (4, 21), *settings)

    check(function, randn(3, 4, 21), dynamic=dynamic)


def test_three_dimensions():
    def function(x):
        top, indices = F.max_pool3d(x, 2, 2, 1, return_indices=True)
        mean = F.avg_pool3d(x, (2, 3, 1), 2, (1, 1, 0), count_include_pad=False)
        unpooled = aten.max_unpool3d(top, indices, x.shape[2:], [2] * 3, [1] * 3)
        return top, indices, mean, unpooled, F.adaptive_avg_pool3d(x, 3), F.pad(x, (1, 2, 0, 3, 2, 1), "reflect")

    check(function, randn(2, 2, 5, 4, 7))


def test_other_dtypes():
    check(lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), torch.arange(-60, 0).view(1, 6, 10) % -7, exact=True)
    check(lambda x: (F.avg_pool2d(x, 3), F.max_pool1d(x, 2)), randn(2, 6, 9).bfloat16())
    check(lambda g, x: aten.replication_pad1d_backward(g, x, [1, 1]), randn(2, 7).half(), randn(2, 5).half())


def test_dynamic_sizes():
    def function(x):
        pools = F.max_pool2d(x, 3, 2, 1, return_indices=True), F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)
        return pools, adaptive(x, (3, 4)), F.pad(x, (2, 1, 1, 3), "reflect"), F.unfold(x, 2, padding=1)

    check(function, randn(2, 3, 10, 7), dynamic=True, then=[[randn(3, 4, 13, 9)]])


def test_unpooling_refuses_a_bad_index():
    x, indices = randn(1, 2, 2), torch.tensor([[[0, 3], [9, 16]]])
    program = lower(lambda x, i: aten.max_unpool2d(x, i, [4, 4]), x, indices)
    with pytest.raises(IndexError):
        run(program, x, indices)


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
def test_patches(geometry):
    kernel, stride, padding, dilation, _ = geometry
    arguments = kernel, dilation, padding, stride or kernel

    def function(x):
        patches = F.unfold(x, *arguments)
        return patches, F.fold(patches, x.shape[-2:], *arguments)

    check(function, randn(2, 3, 7, 8))
    check(function, randn(3, 7, 8))


@pytest.mark.parametrize("mode", ["reflection", "replication"])
@pytest.mark.parametrize("padding", [(2, 1), (5, 5), (1, 2, 2, 1), (-2, 1, 3, 4), (3, -4, -1, 0), (1, 2, 0, 1, 2, 2)])
def test_padding(mode, padding):
    name = f"{mode}_pad{len(padding) // 2}d"

    def function(x):
        padded = getattr(aten, name)(x, padding)
        return padded, getattr(aten, name + "_backward")(padded, x, padding)

    check(function, randn(*(2, 3, 5, 6)[-1 - len(padding) // 2 :]))


@pytest.mark.parametrize("padding", [(9, 12), (-3, 2, 1, -1), (7, 7, 0, 3)])
def test_the_gradient_of_replicating_one_element_or_a_cropped_edge(padding):
    name = f"replication_pad{len(padding) // 2}d"

    def function(x):
        return getattr(aten, name + "_backward")(getattr(aten, name)(x, padding), x, padding)

    check(function, randn(*(2, 1, 4)[-1 - len(padding) // 2 :]))


@pytest.mark.parametrize(
    ("rank", "mode", "padding", "align"),
    [case for case in itertools.product((2, 3), range(3), range(3), (False, True)) if case[:2] != (3, 2)],
)
def test_grid_sample(rank, mode, padding, align):
    forward, backward = (getattr(aten, f"grid_sampler_{rank}d{suffix}") for suffix in ("", "_backward"))

    def function(x, grid):
        y = forward(x, grid, mode, padding, align)
        return y, backward(y, x, grid, mode, padding, align, [True, True])

    check(function, randn(2, 3, *(4, 1, 5)[-rank:]).double(), randn(2, *(2, 6, 5)[-rank:], rank).double() * 1.5)
    check(function, randn(1, 1, *(3, 6, 5)[-rank:]), randn(1, *(2, 4, 5)[-rank:], rank), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("padding", ["zeros", "border"])
def test_wild_grid_points_stay_inside(padding):
    grid = torch.tensor([[[[1e30, 0.0], [0.0, -math.inf], [math.nan, 0.3], [math.inf, -3e9]]]])
    check(lambda x, grid: F.grid_sample(x, grid, padding_mode=padding, align_corners=False), randn(1, 2, 3, 4), grid)


@pytest.mark.parametrize("length", [0, 1, 2, 7, 8, 33])
@pytest.mark.parametrize("right", [False, True])
def test_search(length, right):
    def function(unsorted, order, ordered, values):
        return (
            torch.searchsorted(ordered, values, right=right),
            torch.searchsorted(unsorted, values, right=right, sorter=order, out_int32=True),
            torch.bucketize(values, ordered[0], right=right),
            torch.searchsorted(ordered[1], 0.5, side="right" if right else "left"),
        )

    unsorted = with_ties(2, length)
    ordered, order = unsorted.sort()
    check(function, unsorted, order, ordered, with_ties(2, 50), exact=True)


def test_search_of_unknown_length_is_left_to_aten():
    [call] = calls(lower(torch.bucketize, randn(5), randn(9).sort()[0], dynamic=True))
    assert "length" in call.reason
