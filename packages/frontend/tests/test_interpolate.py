"""`interpolate` gives eager's values, also where torch's own expansion of it does not."""

import pytest
import torch
import torch.nn.functional as F

from against_eager import INF, trainable

SHAPES = {"linear": (2, 3, 7), "bilinear": (1, 2, 4, 7), "trilinear": (1, 2, 3, 2, 4), "bicubic": (1, 2, 6, 7)}


@pytest.mark.parametrize("mode", SHAPES)
def test_an_infinity_spreads_as_in_eager(check, mode):
    def resized(x):
        sizes = [n * 2 - 1 for n in x.shape[2:]], x.shape[2:]
        return [F.interpolate(x, size, mode=mode, align_corners=align) for size, align in zip(sizes, (True, False))]

    x = torch.randn(SHAPES[mode])
    x.view(-1)[[2, -1]] = INF
    check(resized, (x.requires_grad_(),))


def test_a_float64_position_just_below_an_element(check):
    check(lambda x: F.interpolate(x, 6, mode="linear"), (torch.tensor([[[1.0, INF]]], dtype=torch.float64),))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "nearest", "nearest-exact"])
def test_a_scale_that_leaves_a_size_unchanged(check, mode):
    def resized(x):
        return [F.interpolate(x, scale_factor=scales, mode=mode) for scales in (1.2, (1.2, 2.2))]

    check(resized, (trainable(1, 2, 4, 4),), native="nearest" not in mode)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_elements_and_their_gradients(check, mode):
    def resized(x):
        return [F.interpolate(x, size, mode=mode) for size in ((28, 46), (21, 3))]

    check(resized, (torch.randn(1, 14, 26, 4).permute(0, 3, 1, 2).requires_grad_(),))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "nearest"])
def test_bytes_are_exact(check, mode):
    if check.device != "cpu" and mode != "nearest":
        pytest.skip("only a CPU mixes bytes")
    x = (torch.arange(64) * 37 % 256).byte().view(1, 1, 8, 8)
    check(lambda x: F.interpolate(x, (13, 13), mode=mode), (x,), exact=True, native=mode == "nearest")


@pytest.mark.parametrize(
    ("mode", "antialias"), [("bicubic", True), ("bilinear", True), ("bilinear", False), ("nearest", False)]
)
def test_one_graph_gives_the_gradient_at_any_size(check, mode, antialias):
    def resized(table, image):
        return F.interpolate(table, image.shape, mode=mode, antialias=antialias)

    calls = [(trainable(1, 3, 8, 9), torch.empty(n, n + 1)) for n in (5, 11)]
    with torch._dynamo.config.patch(error_on_recompile=True):
        check(resized, *calls, dynamic=True, native=not antialias)


@pytest.mark.parametrize("dynamic", [False, True])
def test_channels_share_the_points_of_a_warp(dynamic):
    """They go in groups, of which the last is not full."""

    def function(x, grid, total):
        return total.add_(F.grid_sample(x, grid, align_corners=False))

    compiled = torch.compile(function, backend="stridewise", dynamic=dynamic)
    for channels in 19, 2, 11:
        x, grid, total = torch.randn(3, channels, 20, 30), torch.randn(3, 40, 50, 2), torch.randn(3, channels, 40, 50)
        torch.testing.assert_close(compiled(x, grid, total.clone()), function(x, grid, total), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear"])
def test_an_empty_batch(check, mode):
    check(lambda x: F.interpolate(x, scale_factor=3, mode=mode), (trainable(0, 2, 4, 5),), native=False)


def test_an_empty_batch_under_vmap(check):
    check(torch.vmap(lambda x: F.interpolate(x, scale_factor=2)), (torch.zeros(3, 0, 2, 4, 5),), native=False)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_a_batch_that_a_mask_selects(mode):
    def resized(x, mask):
        return F.interpolate(x[mask], scale_factor=2, mode=mode)

    compiled, x = torch.compile(resized, backend="stridewise", fullgraph=True), torch.randn(3, 2, 4, 5)
    for mask in torch.tensor([[True, False, True], [False, False, False]]):
        torch.testing.assert_close(compiled(x, mask), resized(x, mask))


@pytest.mark.parametrize(("mode", "dtype"), [("nearest", torch.int64), ("linear", torch.uint8)])
def test_an_empty_batch_of_a_dtype_that_eager_refuses(mode, dtype):
    resized = torch.compile(lambda x: F.interpolate(x, scale_factor=3, mode=mode), backend="stridewise")
    with pytest.raises(NotImplementedError, match="not implemented for"):
        resized(torch.zeros(0, 2, 4, dtype=dtype))
