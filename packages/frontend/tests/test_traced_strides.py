"""Results that torch traces with other strides than eager gives them."""

import pytest
import torch
import torch.nn.functional as F

from against_eager import trainable


def channels_last(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def strided(shape, strides, dtype=torch.float32):
    return torch.rand(64).to(dtype).as_strided(shape, strides)


@torch.library.custom_op("traced_strides::read", mutates_args=())
def read(x: torch.Tensor, strides: list[int]) -> torch.Tensor:
    return x.as_strided(x.shape, strides).contiguous().clone()


read.register_fake(lambda x, strides: x.new_empty(x.shape))

CASES = {
    "roll": (lambda x: x.roll(1, 2), channels_last(2, 3, 4, 5)),
    "group-norm": (lambda x: F.group_norm(x, 2), channels_last(2, 4, 3, 5)),
    "batch-norm": (lambda x: F.batch_norm(x, None, None, training=True), torch.randn(4, 3, 2).permute(2, 1, 0)),
    "shuffle": (lambda x: F.channel_shuffle(x, 2), channels_last(2, 4, 3, 5)),
    "reflect": (lambda x: F.pad(x, (1, 1, 1, 1), "reflect"), channels_last(2, 4, 3, 5)),
    "nearest": (lambda x: F.interpolate(x, scale_factor=3), torch.randn(6, 5, 2).transpose(0, 1)),
    "index": (lambda x, i: x[i.t()], torch.randn(5, 4), torch.randint(5, (3, 2))),
    "index-between-slices": (
        lambda x, i, j: x[1:4, i, 2::3, j],
        strided((5, 2, 3, 2), (3, 30, 1, 15)),
        strided((2, 1), (1, 2), torch.int64),
        strided((2, 1), (1, 1), torch.int64),
    ),
    "computed-index": (
        lambda x, i, j: x[1:4, (i * 3 + 1) % 2, 2::3, j],
        strided((5, 2, 3, 2), (3, 30, 1, 15)),
        strided((2, 1), (1, 2), torch.int64),
        strided((2, 1), (1, 1), torch.int64),
    ),
    "written-column": (lambda x: F.adaptive_avg_pool2d(x.add_(1), [2, 5]), strided((3, 5, 4, 1), (20, 1, 5, 20))),
    "index-fill": (lambda x, i: x.index_fill(1, i, 1), strided((2, 5, 3), (4, 8, 1)), torch.tensor([0, 3])),
    "one-column": (lambda x: F.pad(x.clamp(max=0.5), [1, 0, 0, 2]), strided((2, 3, 4, 1), (30, 1, 6, 1))),
    "flip": (lambda x: F.pad(x.flip(1, 2, 3), [1, -1]), strided((1, 4, 4, 3), (1, 1, 12, 4))),
    "one-channel": (lambda x, w: F.conv1d(x * 2, w), torch.randn(3, 30, 1).mT, torch.randn(6, 1, 3)),
    "written-channel": (
        lambda x, w: F.conv1d((x * 2).add_(1), w),
        torch.randn(3, 30, 1).mT,
        torch.randn(6, 1, 3),
    ),
    "power": (lambda x: 2**x, torch.randn(5, 4).t()),
    "xlogy": (lambda x, y: x.xlogy(y), torch.randn(5, 4).t(), torch.rand(4, 5)),
    "chain": (lambda x, y: (x // y).copysign(y), torch.randn(5, 4).t(), torch.rand(4, 5) + 1),
    "expanded-half": (torch.add, *(strided((2, 5, 4), s, torch.bfloat16) for s in ((7, 0, 0), (1, 8, 2)))),
    "expanded-and-promoted": (torch.lt, strided((3, 5, 4), (0, 4, 1), torch.uint8), strided((3, 5, 4), (1, 12, 3))),
}


@pytest.mark.parametrize("case", CASES)
def test_callers_get_eagers_strides_and_aliases(check, case):
    function, *arguments = CASES[case]

    def results(*arguments):
        y = function(*arguments)
        return y, y.reshape(-1)

    check(results, arguments)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("convolve", "x", "weight"),
    [
        (F.conv2d, torch.randn(1, 1, 2, 9), strided((5, 1, 1, 1), (2, 1, 2, 1))),
        (F.conv1d, torch.randn(1, 1, 5), strided((4, 1, 1), (2, 1, 2))),
        (F.conv2d, strided((2, 1, 1, 1), (2, 1, 2, 1)), torch.randn(4, 1, 2, 2)),
        (F.conv2d, channels_last(2, 1, 3, 4), strided((5, 1, 1, 1), (2, 1, 2, 1))),
    ],
)
def test_convolutions_whose_operands_only_look_channels_last(check, convolve, x, weight, dynamic):
    check(lambda x, weight: convolve(x, weight, padding=1), (x, weight), dynamic=dynamic, native=False)


@pytest.mark.parametrize("case", CASES)
def test_stride_describes_its_tensor(check, case):
    function, *arguments = CASES[case]

    def results(*arguments):
        y, z = function(*arguments), function(*arguments)
        part = z[1:]
        dense = function(*arguments)
        dense = dense if dense.is_contiguous() else dense.contiguous()
        return y, read(y, y.stride()), part.as_strided(part.shape, part.stride()).flatten() * 2, dense.view(-1) + 1

    check(results, arguments, native=False)


@pytest.mark.parametrize("case", ["roll", "power"])
def test_a_write_by_the_reported_strides(check, case):
    function, *arguments = CASES[case]

    def written(*arguments):
        y = function(*arguments)
        y.as_strided(y.shape[1:], y.stride()[1:]).mul_(2)
        return y.contiguous()

    check(written, arguments, native=False)


def test_a_write_through_a_view_that_the_reported_strides_allow(check):
    def written(x):
        y = F.group_norm(x, 2)
        y = y if y.is_contiguous() else y.contiguous()
        y.view(-1).add_(1)
        return y

    check(written, (channels_last(2, 4, 3, 5),), native=False)


def test_the_branches_of_a_cond_agree(check):
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: 2**x, lambda x: x + 1, (x,)).contiguous()

    check(function, (torch.rand(5, 4).t(),), (-torch.rand(5, 4).t(),), native=False)


def test_gradients_at_any_size(check):
    def function(x, y):
        z = x.t().xlogy(y)
        return z, z.as_strided(z.shape, z.stride()).contiguous() * 2

    calls = [(trainable(n, 4), torch.rand(4, n) + 1) for n in (5, 7)]
    check(function, *calls, dynamic=True, native=False)


def test_a_written_pixel_keeps_its_format(check):
    def function(x, shift):
        pixel = x.sigmoid()
        pixel.add_(shift)
        return F.adaptive_avg_pool2d(pixel, [6, 4])

    check(function, (torch.randn(2, 3, 1, 1), torch.randn(2, 1, 1, 3).permute(0, 3, 1, 2)))


@pytest.mark.parametrize("order", [(0, 3, 2, 1), (0, 3, 1, 2)])
def test_arithmetic_makes_a_pixel_contiguous(check, order):
    def function(x):
        pixel = x.permute(order)
        return [F.interpolate(y, scale_factor=2) for y in (pixel + pixel, pixel.sin(), pixel.clone())]

    check(function, (torch.randn(2, 1, 1, 3),))


def test_a_zeroed_input_keeps_its_strides(check):
    check(lambda x, y: torch.minimum(x.zero_(), y), (torch.randn(5, 4).t(), torch.randn(1)))


@pytest.mark.parametrize("length", [3, 30])
def test_the_sizes_of_overlapping_windows_decide_their_order(check, length):
    def function(x):
        windows = x.unfold(0, length, 1)
        return (windows * windows + 1).rsqrt(), 2**windows, windows // x[:length]

    check(function, (torch.randn(40),))


def scaled_corner(x):
    x.as_strided([2, 3], [7, 2]).mul_(2)


@pytest.mark.parametrize("case", CASES)
def test_a_function_in_pieces_gives_eagers_strides(check, case):
    function, *arguments = CASES[case]

    def results(other, *arguments):
        y = function(*arguments)
        scaled_corner(other)
        return y, y * 2

    check(results, (torch.randn(20), *arguments), native=False)


@pytest.mark.parametrize("case", ["roll", "power"])
def test_strides_that_are_written_out_address_eagers_layout_in_pieces(check, case):
    function, *arguments = CASES[case]

    def results(*arguments):
        y = function(*arguments)
        scaled_corner(y)
        return y, function(*arguments).as_strided([2, 3], [7, 2]) + 1

    check(results, arguments, native=False)


@pytest.mark.parametrize(
    "view", [lambda z: z.view(-1), lambda z: z.view(torch.int16).view(z.dtype)], ids=["flat", "dtype"]
)
def test_a_view_in_a_later_piece_that_only_eager_and_the_first_trace_allow(check, view):
    def function(x, other):
        y = x.roll(1, 2)
        scaled_corner(other)
        return view(2**y)

    check(function, (channels_last(2, 4, 3, 5), torch.randn(20)), native=False)


def test_an_opaque_operator_leaves_others_the_layout_of_eager(check):
    def function(x):
        y = 2**x
        return read(y, [4, 1]), y.as_strided([2, 3], [7, 2]) + 1

    check(function, (torch.randn(5, 4).t(),), native=False)


def test_equal_graphs_are_stored_apart_if_one_may_have_read_strides():
    def written_out(x):
        y = 2**x
        return y.as_strided(y.shape, (1, 4)) + 1

    def asked(x):
        y = 2**x
        return y.as_strided(y.shape, y.stride()) + 1

    x = torch.randn(5, 4).t()
    for function in written_out, asked:
        torch.testing.assert_close(torch.compile(function, backend="stridewise")(x), function(x))


@pytest.mark.parametrize("count", [0, 1, 3])
@pytest.mark.parametrize("operator", [lambda x: F.interpolate(x, size=(6, 7)), lambda x: F.group_norm(x, 2)])
def test_a_batch_that_a_mask_selects_keeps_its_format(operator, count):
    def function(x, mask):
        return operator(x[mask])

    arguments = channels_last(3, 4, 3, 5), torch.arange(3) < count
    actual, expected = torch.compile(function, backend="stridewise", fullgraph=True)(*arguments), function(*arguments)
    torch.testing.assert_close(actual, expected, check_stride=count > 0)


def test_the_gradient_passes_a_write_to_what_is_a_view_only_in_eagers_layout(check):
    def function(x, other):
        y = F.group_norm(x, 2).roll(1, 2)
        flat = y.permute(0, 2, 3, 1).reshape(-1)
        scaled_corner(other)
        flat.cos_()
        return y * 2

    check(function, (channels_last(2, 4, 3, 5).requires_grad_(), torch.randn(20)), native=False)
