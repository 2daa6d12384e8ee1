"""Ties, NaN, long sums, empty tensors and the borders of windows."""

import pytest
import torch
import torch.nn.functional as F

from against_eager import INF, NAN, Checker, trainable


def test_the_first_nan_is_both_maximum_and_minimum(check):
    x = torch.randn(5, 41)
    x[0, 0] = x[1, 40] = x[3, 7] = x[3, 30] = NAN
    x[1, 5], x[3, 1] = INF, -INF
    check(lambda x: (x.argmax(1), x.argmin(1), x.amin(0), *x.max(1)), (x,))


def test_ties_go_to_the_lowest_index(check):
    x = torch.randint(4, (7, 2300)).float()
    x[0], x[1] = INF, -INF
    check(lambda x: (x.argmax(1), x.argmin(1), x.argmin(0), x[2:].argmax()), (x,))


def test_distances_that_count_keep_nan_and_those_that_take_a_maximum_drop_it(check):
    x = torch.randn(4, 19)
    x[1, 3] = x[2, 18] = NAN
    check(lambda x, y: torch.cdist(x, y, 0), (x, x.nan_to_num()), native=check.device == "cpu")
    check(lambda x, y: torch.cdist(x, y, INF), (x, x.nan_to_num()))


def test_false_orders_below_true(check):
    check(lambda mask: (*mask.min(0), *mask.max(1)), (torch.randn(13, 35) > 0.9,))


def test_a_flat_index_counts_in_logical_order(check):
    def extremes(x):
        y = x.clone().sin_().t()
        return y.argmax(), y.argmin()

    check(extremes, (torch.randn(7, 12),))


def test_a_sum_of_a_million_does_not_drift(check):
    check(lambda x: (x.mean(), x.view(-1, 2).sum(0)), (torch.full((1_000_000,), 0.3),))


def test_variance_survives_a_mean_that_dwarfs_the_spread(check):
    mean = 1e5 if check.device == "cpu" else 100  # eager's own float32 on a GPU is good for no more
    check(lambda x: (x.var(1), x.std()), (torch.randn(3, 2500) + mean,))


@pytest.mark.parametrize("length", [7, 768, 70_001])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_norm_of_equal_values_is_zero(check, length, dtype):
    """As in eager on a CPU. On a GPU, eager's own mean can be a step off."""

    def norms(rows, columns):
        return F.layer_norm(rows, [length], eps=1e-12), F.layer_norm(rows[0], [length]), *torch.var_mean(columns, 0)

    rows = (torch.rand(20, 1, dtype=dtype) * 1000).repeat(1, length).to(check.device)
    *zeros, mean = check.compile(norms)(rows, rows.t().contiguous())
    assert not any(result.any() for result in zeros) and torch.equal(mean, rows[:, 0])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_norms_of_a_blank_picture_are_zero(check, layout):
    """Eager is no reference here: it multiplies before it subtracts."""

    def norms(x):
        return F.group_norm(x, 2), F.instance_norm(x), F.batch_norm(x, None, None, training=True)

    x = torch.full((2, 8, 45, 47), 731.3, device=check.device).contiguous(memory_format=layout)
    assert not any(result.any() for result in check.compile(norms)(x))


def test_the_mean_of_sparse_values_is_as_exact_as_their_sum(check):
    x = (torch.rand(6, 5001, dtype=torch.float64) < 0.01) * torch.tensor(3.0, dtype=torch.float64)
    x[0, 5], x[1, 7] = INF, NAN
    mean = check.compile(lambda x: torch.var_mean(x, 1)[1])(x.to(check.device))
    torch.testing.assert_close(mean.cpu(), x.sum(1) / 5001, rtol=0, atol=0, equal_nan=True)


def test_norms_hold_until_their_sums_of_squares_overflow(check):
    def norms(x):
        by_channel = F.batch_norm(x[None] / (16 if x.is_cuda else 1), None, None, training=True)  # eager's limit there
        return F.layer_norm(x, [200]), F.rms_norm(x, [200]), F.group_norm(x[:, None], 1), by_channel, x.var(1)

    check(norms, (torch.randn(3, 200) * 1e18,))


def test_float32_deviations_hold_for_any_value_on_a_cpu(check):
    largest = 3e38 if check.device == "cpu" else 2.0**59  # a GPU's statistics are float32, in eager too
    x = torch.stack([torch.ones(200), torch.randn(200).sign(), torch.rand(200)]) * largest
    check(lambda x: (x.var(1), x.std(1)), (x,))


def test_scans_of_constants_and_booleans_keep_their_dtypes(check):
    def count(x):
        ones = torch.ones_like(x, dtype=torch.bool)
        return ones.cumsum(0, dtype=torch.float16), ones.cumsum(1), (x < 0).cumsum(1)

    check(count, (torch.randn(4, 270),))


def test_a_scalar_has_a_last_dimension(check):
    check(lambda a, b: ((a * b).softmax(0), (b * b).log_softmax(-1)), (torch.randn(()), torch.randn(())))


def test_an_empty_operand_still_promotes_a_concatenation(check):
    arguments = torch.arange(10).view(2, 5), torch.randn(2, 0).double()
    check(lambda x, none: (torch.cat([x, none], 1) + 1, none.sum(1), none * 2), arguments)


def test_a_single_element_is_masked_by_its_padding(check):
    check(lambda x: F.pad(x, (9, 11, 0, 2), value=4.0), (torch.randn(1, 1),), exact=True)


def test_an_overhanging_window_is_averaged_over_its_clipped_size(check):
    check(lambda x: F.avg_pool2d(x, 3, 2, ceil_mode=True), (trainable(2, 1, 8, 6),))


def test_rounding_up_adds_no_window_outside_the_input(check):
    def pool(x):
        return F.max_pool2d(x, 1, 3, ceil_mode=True), F.max_pool2d(x, 2, 2, 1, ceil_mode=True)

    check(pool, (-torch.rand(2, 1, 5, 12) - 1,), exact=True)


def test_resampling_to_one_pixel_takes_the_centre_or_the_corner(check):
    def shrink(x):
        return [F.interpolate(x, (1, 1), mode="bilinear", align_corners=align) for align in (True, False)]

    check(shrink, (torch.randn(1, 4, 7, 10),))


def test_reflection_may_crop_one_side(check):
    check(lambda x: F.pad(x, (2, -1, 4, 3), mode="reflect"), (trainable(2, 1, 6, 5),))


def test_a_deviation_whose_square_is_out_of_range(check):
    def function(x, scale):
        return x.std(1) / scale, torch.std_mean(x, 1)[1] / scale

    scale = torch.tensor([1e25, 1e-28, 1.0])
    check(function, (torch.randn(3, 40) * scale[:, None], scale))


def test_a_sum_of_one_element_clears_the_sign_of_zero(check):
    check(lambda x: (1 / x.sum(1), 1 / x.mean(1)), (torch.full((20, 1), -0.0),))


@pytest.mark.parametrize("width", [9, 17, 25])
def test_a_window_reads_nothing_past_a_row_that_ends_just_after_a_register(check, width):
    check(lambda x: F.avg_pool2d(x, 3, 1, 1), (torch.randn(1, 2, 5, width),))


def test_a_running_minimum_of_one_repeated_value(check):
    check(lambda x: x.cummin(0), (torch.randn(1).expand(130),))


def test_a_count_of_differences_keeps_nan(check):
    check(lambda x: F.pdist(x, 0.0), (torch.tensor([[NAN, 1], [0, 0], [0, 2]]),), native=check.device == "cpu")


def test_a_variance_down_columns_survives_outliers_in_the_first_row(check):
    x = torch.randn(3001, 32) + 100
    x[0] = 5000
    check(lambda x: torch.var_mean(x.float(), 0), (x,), (x.half(),))


def test_a_variance_down_the_columns_of_an_input_that_is_updated_in_place(check):
    check(lambda x: torch.var_mean(x.mul_(3).add_(100), 0), (torch.randn(3001, 32),))


def test_statistics_down_columns_with_one_huge_or_infinite_value_each(check):
    x = torch.randn(2049, 256)
    x[torch.arange(256) + 1024, torch.arange(256)] = 1e17
    x[1500, 3], x[3, 4], x[2048, 5] = INF, -INF, NAN

    def variance(x):
        running = torch.zeros(2, 256, device=x.device)
        F.batch_norm(x, running[0], running[1], training=True)
        return running[1]

    check(variance, (x,))


def test_group_norm_of_channels_last(check):
    x = torch.randn(2, 30, 37, 41).contiguous(memory_format=torch.channels_last)
    check(lambda x: F.group_norm(x.contiguous(), 3), (x + 3,), (x.bfloat16(),))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_margin_losses_skip_padded_labels_and_nan_margins(check, reduction, dynamic):
    def losses(scores, labels):
        one = F.multi_margin_loss(scores.t(), labels[:, 0], reduction=reduction)
        return one, F.multilabel_margin_loss(scores.t(), labels, reduction=reduction)

    labels = torch.tensor([[3, 0, -1, 1, 2], [1, -1, -1, -1, -1], [4, 3, 2, 1, 0]])
    with_nan = torch.randn(5, 3)
    with_nan[2, 0] = NAN
    calls = (trainable(5, 3), labels), (with_nan.requires_grad_(), labels)
    check(losses, *calls, dynamic=dynamic, native=check.device == "cpu")  # a GPU asserts on the labels in ATen


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(70, 40, 1024), (3, 70, 30001), (2, 3, 20001)])
def test_many_columns_and_long_scans(shape, dtype):
    def folds(x):
        return x.sum(1), x.max(1), x.cumsum(1), x.cummax(1), x.cummax(2), x == x.flip(0)

    x = torch.randint(-2, 3, shape, device="cuda").to(dtype)
    torch._dynamo.reset()
    for at, expected in enumerate(folds(x)):
        actual = torch.compile(lambda x, at=at: folds(x)[at], backend="stridewise", dynamic=False)(x)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "x",
    [
        torch.tensor([0.0] + [1e30] * 63),
        torch.tensor([0.0] + [1e200] * 63, dtype=torch.float64),
        torch.tensor([0.1] * 60 + [10.0] * 60),
        torch.cat([torch.arange(1.0, 41), torch.zeros(2)]),
        torch.full([200_000], 1 - 1e-6),
    ],
    ids=["a zero first", "in float64", "down and up", "a zero last", "a long decay"],
)
def test_a_running_product_on_a_cpu_goes_in_order(x):
    Checker("cpu", {})(lambda x: x.cumprod(0), (x,), dynamic=False, exact=True)


def test_a_long_running_sum_takes_no_steps_between_its_blocks():
    x = torch.full([2_000_000], 0.1)
    summed = torch.compile(lambda x: x.cumsum(0), backend="stridewise", dynamic=False)(x)
    torch.testing.assert_close(summed, x.cumsum(0), rtol=3e-7, atol=0)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("align_corners", [False, True])
def test_a_spatial_transformer_at_the_identity_gets_eagers_slopes(align_corners, dynamic):
    def warp(x, theta):
        return F.grid_sample(x, F.affine_grid(theta, (1, 1, 28, 23), align_corners), align_corners=align_corners)

    Checker("cpu", {})(warp, (torch.rand(1, 1, 28, 23), torch.eye(2, 3)[None].requires_grad_()), dynamic=dynamic)


@pytest.mark.parametrize("padding", ["border", "zeros"])
def test_cubic_sampling_far_outside_the_image(check, padding):
    grid = torch.tensor([1e7, -1e8, 3e9, 0.3, -0.2, 1e8]).view(1, 1, 3, 2)
    check(lambda x, grid: F.grid_sample(x, grid, "bicubic", padding, True), (torch.randn(1, 2, 6, 7), grid))


@pytest.mark.parametrize("pool", [F.adaptive_avg_pool2d, F.adaptive_max_pool2d])
def test_the_gradient_of_adaptive_pooling_at_dynamic_sizes(check, pool):
    calls = [(trainable(2, 4, *plane),) for plane in [(8, 9), (31, 17), (2, 5)]]
    check(lambda x: pool(x, (3, 6)), *calls, dynamic=True)


@pytest.mark.parametrize("shape", [(0, 4, 2, 2), (3, 1, 2, 0), (3, 1, 2, 4)])
def test_pixel_unshuffle_of_nothing_has_the_shape_that_eager_gives(check, shape):
    check(lambda x: F.pixel_unshuffle(x.exp(), 2).sum(0) + 1, (torch.randn(shape),), native=0 not in shape)


def test_pixel_unshuffle_of_an_empty_selection_or_vmap():
    def unshuffled(x):
        return F.pixel_unshuffle(x, 2)

    x, nothing = torch.ones(3, 2, 4, 4), torch.zeros(3, dtype=torch.bool)
    for function in lambda x: unshuffled(x[nothing]).sum(0), lambda x: torch.vmap(unshuffled)(x[:0]).sum(0):
        torch.testing.assert_close(torch.compile(function, backend="stridewise", fullgraph=True)(x), function(x))
