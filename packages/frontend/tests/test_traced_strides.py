"""Results that torch traces with other strides than eager gives them."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.exc import UserError
from torch.utils.checkpoint import checkpoint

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
    "roll-all-the-way": (lambda x: x.roll(-5, 3), channels_last(2, 3, 4, 5)),
    "group-norm": (lambda x: F.group_norm(x, 2), channels_last(2, 4, 3, 5)),
    "batch-norm": (lambda x: F.batch_norm(x, None, None, training=True), torch.randn(4, 3, 2).permute(2, 1, 0)),
    "power-by-name": (lambda x: torch.pow(self=2, exponent=x), torch.randn(5, 4).t()),
    "shuffle": (lambda x: F.channel_shuffle(x, 2), channels_last(2, 4, 3, 5)),
    "reflect": (lambda x: F.pad(x, (1, 1, 1, 1), "reflect"), channels_last(2, 4, 3, 5)),
    "nearest": (lambda x: F.interpolate(x, scale_factor=3), torch.randn(6, 5, 2).transpose(0, 1)),
    "index": (lambda x, i: x[i.t()], torch.randn(5, 4), torch.randint(5, (3, 2))),
    "index-of-windows": (lambda x, i: x.unfold(1, 3, 1)[2:, :, i], torch.randn(9, 4, 3), torch.randint(3, (6,))),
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
    "written-line": (lambda x: F.pad(x.mul_(2).permute(0, 3, 1, 2), [1, 1]), strided((3, 5, 1, 4), (20, 4, 1, 1))),
    "written-signal": (lambda x: F.pad(x.mul_(2)[None].permute(0, 3, 1, 2), [1, 1]), strided((5, 1, 3), (3, 99, 1))),
    "index-fill": (lambda x, i: x.index_fill(1, i, 1), strided((2, 5, 3), (4, 8, 1)), torch.tensor([0, 3])),
    "one-column": (lambda x: F.pad(x.clamp(max=0.5), [1, 0, 0, 2]), strided((2, 3, 4, 1), (30, 1, 6, 1))),
    "flip": (lambda x: F.pad(x.flip(1, 2, 3), [1, -1]), strided((1, 4, 4, 3), (1, 1, 12, 4))),
    "one-channel": (lambda x, w: F.conv1d(x * 2, w), torch.randn(3, 30, 1).mT, torch.randn(6, 1, 3)),
    "written-channel": (
        lambda x, w: F.conv1d((x * 2).add_(1), w),
        torch.randn(3, 30, 1).mT,
        torch.randn(6, 1, 3),
    ),
    "native-group-norm": (  # a GPU's kernel takes only a contiguous input
        lambda x: torch.native_group_norm(x if x.is_cpu else x.contiguous(), None, None, 2, 4, 15, 2, 1e-5)[0],
        channels_last(2, 4, 3, 5),
    ),
    "native-batch-norm": (
        lambda x: torch.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)[0],
        torch.randn(4, 3, 2).permute(2, 1, 0),
    ),
    "keyword": (lambda x: F.group_norm(input=x, num_groups=2), channels_last(2, 4, 3, 5)),
    "transposed-in-place": (lambda x: F.group_norm(x, 2).transpose_(1, 2), channels_last(2, 4, 3, 5)),
    "power-transposed-in-place": (lambda x: (2**x).t_(), torch.randn(5, 4).t()),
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


@pytest.mark.parametrize(
    ("dim", "calls"),
    [
        (3, [((2, 3, 4, 5), shift) for shift in (5, 2, 3)]),
        (3, [((2, 3, 4, 5), shift) for shift in (2, -5, 10)]),
        (3, [((2, 3, 6, width), 4) for width in (7, 4, 2, 5)]),
        (2, [((2, 1, 6, 1), shift) for shift in (3, 5, 7, 6, 2)]),
    ],
)
def test_the_layout_of_a_roll_follows_its_shift_and_size(dim, calls):
    def function(x, shift):
        y = x.roll(shift, dim)
        y.reshape(-1).zero_()  # a copy, unless `y` is contiguous
        return y, F.adaptive_avg_pool2d(y, (2, 3))

    compiled = torch.compile(function, backend="stridewise", dynamic=True)
    for shape, shift in calls:
        x = torch.empty(shape, memory_format=torch.channels_last).normal_()
        torch.testing.assert_close(compiled(x, shift), function(x, shift), check_stride=1 not in shape)


@pytest.mark.parametrize(
    "roll",
    [
        lambda x, n: x.roll(n.item(), 2),
        lambda x, n: torch.roll(x, shifts=(n,), dims=(2,)),
        lambda x, n: x.roll(-int(n) + 4, 2),
        lambda x, n: x.roll((n * 1).item(), 2),
        lambda x, n: checkpoint(torch.roll, x, n.item(), 2, use_reentrant=False),
    ],
    ids=["item", "tensor", "arithmetic", "computed", "checkpoint"],
)
def test_the_layout_of_a_roll_follows_data(roll):
    def function(x, n):
        y = roll(x.cos(), n)
        y.reshape(-1).zero_()  # a copy, unless `y` is contiguous
        return y + 1

    compiled, x = torch.compile(function, backend="stridewise", fullgraph=True), channels_last(6, 3, 4, 5)
    for n in map(torch.tensor, (1, 4, 2, 0)):
        torch.testing.assert_close(compiled(x, n), function(x, n), check_stride=True)


def test_the_layout_of_a_roll_follows_data_inside_a_transform():
    def loss(x, n):
        y = x.roll(n.item(), 2)
        y.reshape(-1).add_(1)
        return y.square().sum()

    function, x = torch.func.grad(loss), channels_last(2, 3, 4, 5)
    compiled = torch.compile(function, backend="stridewise", fullgraph=True)
    for n in map(torch.tensor, (1, 4)):
        torch.testing.assert_close(compiled(x, n), function(x, n))


def test_a_roll_that_its_range_keeps_from_a_whole_turn_needs_no_guard():
    x = channels_last(2, 3, 4, 14)
    torch._dynamo.mark_dynamic(x, 3, min=8, max=64)
    actual = torch.compile(lambda x: x.roll(-3, 3), backend="stridewise")(x)
    torch.testing.assert_close(actual, x.roll(-3, 3), check_stride=True)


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


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_a_program_is_told_eagers_layout(case, dynamic):
    function, *arguments = CASES[case]
    strides_of = torch.Tensor.stride

    def answers(*arguments):
        y = function(*arguments)
        z = y * 2
        long = [[step for step, size in zip(strides_of(x), x.shape) if size > 1] for x in (y, z)]
        return z, long, y.is_contiguous(), y.contiguous() is y

    torch.compiler.reset()
    compiled = torch.compile(answers, backend="stridewise", fullgraph=True, dynamic=dynamic)
    assert compiled(*arguments)[1:] == answers(*arguments)[1:]


def copy_unless_one_was_made(x):
    y = 2**x
    dense = y.contiguous()
    dense = dense.clone() if dense is y else dense
    z = y.as_strided(y.shape, y.stride()) + y.as_strided([2, 3], [7, 2]).sum()
    return dense.add_(1), y * 1, z


class Wrapped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = 2**x
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        [y] = ctx.saved_tensors
        return grad * y.as_strided(y.shape, y.stride())


def after_a_break(x):
    y = 2**x
    if y.is_contiguous():
        torch._dynamo.graph_break()
    return y.view(-1) if y.is_contiguous() else y, *copy_unless_one_was_made(x)


def in_pieces(x):
    results = copy_unless_one_was_made(x)
    scaled_corner(results[0])
    return *results, *copy_unless_one_was_made(x)


PLACES = {
    "whole": copy_unless_one_was_made,
    "pieces": in_pieces,
    "checkpoint": lambda x: checkpoint(copy_unless_one_was_made, x, use_reentrant=False),
    "function": lambda x: (y := Wrapped.apply(x), y.as_strided(y.shape, y.stride()) * 2, y + 1),
}


@pytest.mark.parametrize("place", PLACES)
def test_what_a_program_learns_of_a_layout_holds(check, place):
    check(PLACES[place], (torch.randn(5, 4).t().requires_grad_(),), native=False)


def test_a_corrected_layout_may_decide_where_the_graph_breaks():
    x = torch.randn(5, 4).t()
    actual = torch.compile(after_a_break, backend="stridewise")(x)
    torch.testing.assert_close(actual, after_a_break(x), check_stride=True)


def test_the_layout_that_a_loop_or_a_branch_reports_holds(check):
    def function(x):
        y = torch.cond(x.sum() > 0, lambda x: 2**x, lambda x: x + 1, (x,))
        _, z = torch.while_loop(lambda n, z: n < 2, lambda n, z: (n + 1, 2**z), (x.new_zeros(()), x))
        return [each.as_strided(each.shape, each.stride()).contiguous() * 2 for each in (y, z)]

    check(function, (torch.rand(5, 4).t(),), (-torch.rand(5, 4).t(),), native=False)


def test_another_backend_is_told_what_torch_traces():
    def function(x):
        return x + 1, (2**x).stride()

    x = torch.randn(5, 4).t()
    told = [torch.compile(function, backend=backend)(x)[1] for backend in ("eager", "stridewise", "aot_eager")]
    assert told[1] == function(x)[1] and told[0] == told[2] != told[1]


NOT_TRACED_BY_2_11 = pytest.mark.xfail(torch.__version__ < "2.12", reason="whatever the backend", raises=UserError)


@pytest.mark.parametrize("count", [0, 1, 3])
@pytest.mark.parametrize(
    "operator",
    [lambda x: F.interpolate(x, size=(6, 7)), pytest.param(lambda x: F.group_norm(x, 2), marks=NOT_TRACED_BY_2_11)],
)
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


@pytest.mark.parametrize("write", [lambda y: y.add_(1), lambda y: y.masked_fill_(y > 0, 0)], ids=["add", "fill"])
def test_a_written_result_has_eagers_views_and_copies(check, write):
    def function(x):
        y = write(F.group_norm(x, 2))
        y.view(2, 4, 15).contiguous().add_(1)
        y.permute(0, 2, 3, 1).reshape(-1, 4).mul_(2)
        return y, y.view(2, 4, 15)

    check(function, (channels_last(2, 4, 3, 5),), native=False)


def compiled_ahead(function, x):
    with torch._dynamo.config.patch(enable_aot_compile=True):
        return torch.compile(function, backend="stridewise", fullgraph=True).aot_compile(((x,), {}))


def test_a_program_that_cannot_be_traced_again_has_eagers_views_and_copies():
    def function(x):
        y = F.group_norm(x, 2)
        y.masked_fill_(y > 0, 0)
        y.view(2, 4, 15).contiguous().add_(1)
        y.permute(0, 2, 3, 1).reshape(-1, 4).mul_(2)
        z = y + 1
        return y, (z if z.is_contiguous() else z.contiguous()).view(-1) * 2

    x = channels_last(2, 4, 3, 5)
    torch.testing.assert_close(compiled_ahead(function, x)(x), function(x), check_stride=True)


def test_a_program_that_cannot_be_traced_again_may_not_address_a_layout_in_doubt():
    with pytest.raises(NotImplementedError, match="operand of as_strided"):
        compiled_ahead(lambda x: (2**x).as_strided([2, 3], [7, 2]) + 1, torch.randn(5, 4).t())


@pytest.mark.parametrize("number", [lambda x: x.max().item(), lambda x: x.argmax().item()], ids=["float", "int"])
def test_an_operand_that_depends_on_data(check, number):
    check(lambda x: (2**x * number(x), x * number(x)), (torch.randn(5, 4).t(),), native=False)
