"""Convolutions of every kind and their gradients, as the CPU generates them."""

import pytest
import torch
import torch.nn.functional as F

import stridewise
from against_eager import INF, NAN, Checker, trainable

CPU = Checker("cpu", {"target": "numba"})
CONVOLUTIONS = {
    "strided": (lambda *x: F.conv2d(*x, stride=2, padding=1), (2, 10, 9, 8), (24, 10, 3, 3), 24),
    "grouped": (lambda *x: F.conv2d(*x, padding=(3, 0), dilation=2, groups=2), (2, 48, 6, 7), (64, 24, 3, 2), 64),
    "depthwise": (lambda *x: F.conv2d(*x, stride=2, padding=2, groups=20), (3, 20, 9, 10), (20, 1, 5, 5), 20),
    "wide window": (lambda *x: F.conv2d(*x, padding=3, groups=35), (2, 35, 5, 14), (35, 1, 7, 7), 35),
    "few filters": (lambda *x: F.conv2d(*x, padding=(1, 2)), (2, 12, 6, 40), (4, 12, 3, 5), 4),
    "few channels": (lambda *x: F.conv_transpose2d(*x, padding=1, groups=3), (2, 3, 9, 10), (3, 1, 3, 4), 3),
    "long filter": (lambda *x: F.conv1d(*x, padding=9), (2, 1, 90), (2, 1, 33), 2),
    "one pixel": (lambda *x: F.conv2d(*x, padding=1), (1, 40, 1, 1), (30, 40, 3, 3), 30),
    "1-d": (lambda *x: F.conv1d(*x, stride=3, padding=2), (2, 10, 700), (20, 10, 5), 20),
    "transposed": (lambda *x: F.conv_transpose2d(*x, 2, 1, 1), (2, 18, 5, 6), (18, 20, 3, 3), 20),
    "1-d transposed": (lambda *x: F.conv_transpose1d(*x, 2, 3, 2, 1, 3), (2, 18, 50), (18, 20, 4), 20),
}


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch._dynamo.reset()


def operands(name, dtype=torch.float32):
    _, image, weight, filters = CONVOLUTIONS[name]
    return tuple((torch.randint(-2, 3, shape) / 4).to(dtype).requires_grad_() for shape in (image, weight, (filters,)))


@pytest.mark.parametrize("target", ["numba", "interpreter"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_values_and_gradients(name, target):
    Checker("cpu", {"target": target})(lambda *x: CONVOLUTIONS[name][0](*x).relu(), operands(name))


@pytest.mark.parametrize(("name", "dtype"), [("strided", torch.bfloat16), ("depthwise", torch.float16)])
def test_16_bit_floats_round_once(name, dtype):
    def results(function, arguments):
        result = function(*arguments)
        return result, *torch.autograd.grad(result, arguments, torch.ones_like(result))

    function, narrow = CONVOLUTIONS[name][0], operands(name, dtype)
    expected = results(function, [x.detach().double().requires_grad_() for x in narrow])
    torch.testing.assert_close(results(CPU.compile(function), narrow), [x.to(dtype) for x in expected])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_gradient_of_an_embedding_of_patches(layout, dynamic):
    images = (torch.randn(shape).contiguous(memory_format=layout) for shape in ((2, 3, 9, 10), (3, 3, 13, 6)))
    model = torch.nn.Conv2d(3, 20, (4, 3), (4, 3)).to(memory_format=layout)
    compiled = CPU.compile(model, dynamic=dynamic)
    for x in images:
        gradients = (torch.autograd.grad(f(x).square().sum(), model.parameters()) for f in (compiled, model))
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4, check_stride=True)


@pytest.mark.parametrize(("channels", "filters", "width", "stride"), [(1, 8, 28, 1), (3, 6, 32, 2), (4, 5, 5, 1)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_one_vector_of_filters_over_a_few_channels(channels, filters, width, stride, layout):
    x = torch.randn(3, channels, 7, width).contiguous(memory_format=layout)
    arguments = x, torch.randn(filters, channels, 5, 5) / 5, torch.randn(filters)
    CPU(lambda *operands: F.conv2d(*operands, stride, 2).relu(), arguments)


@pytest.mark.parametrize(("width", "stride"), [(3, 1), (5, 1), (14, 1), (28, 2), (56, 1)])
def test_a_wide_depthwise_window_has_its_own_kernel_without_freezing(width, stride):
    def function(x, weight, other):
        along_line = other.repeat(2)[: width // stride]
        return F.conv2d(x, weight, None, stride, 3, groups=35) * other[:, None, None] + along_line

    arguments = torch.randn(2, 35, 6, width), torch.randn(35, 1, 7, 7), torch.randn(35)
    torch.testing.assert_close(CPU.compile(function)(*arguments), function(*arguments), rtol=1e-4, atol=1e-4)
    assert any("direct_tile" in row.source for row in stridewise.explain(function, *arguments).graphs[0].rows)


@pytest.mark.parametrize(("filters", "side"), [(8, 28), (5, 14)])
def test_a_wide_window_on_small_grey_images_has_its_own_kernel(filters, side):
    def function(x, weight):
        return F.conv2d(x, weight, padding=2).relu()

    arguments = torch.randn(3, 1, side, side), torch.randn(filters, 1, 5, 5)
    torch.testing.assert_close(CPU.compile(function)(*arguments), function(*arguments), rtol=1e-4, atol=1e-4)
    assert any("direct_tile" in row.source for row in stridewise.explain(function, *arguments).graphs[0].rows)


def test_a_network_trains_at_any_size():
    def network(x, first, depthwise, last):
        hidden = F.conv2d(F.conv2d(x, first, stride=2, padding=1).tanh(), depthwise, padding=2, groups=16)
        return F.conv_transpose2d(hidden.sin(), last, stride=2)

    weights = [trainable(*shape, scale=0.1) for shape in [(16, 3, 3, 3), (16, 1, 5, 5), (16, 8, 2, 2)]]
    images = [trainable(*shape) for shape in [(2, 3, 9, 12), (4, 3, 37, 30), (5, 3, 4, 6)]]
    for x in images:
        for dimension in (0, 2, 3):
            torch._dynamo.mark_dynamic(x, dimension)
    compiled = CPU.compile(network)
    for x in images:
        got, expected = (torch.autograd.grad(f(x, *weights).sum(), [x, *weights]) for f in (compiled, network))
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-3)


def test_gradients_stay_channels_last_and_take_their_neighbours_in():
    def network(x, first, second):
        return F.conv2d(F.conv2d(x, first, padding=1).relu(), second, stride=2).relu().sum()

    _, backward = stridewise.explain(network, torch.randn(2, 32, 9, 9), *(trainable(32, 32, 3, 3) for _ in "ab")).graphs
    assert {row.kind for row in backward.rows} == {"kernel"}
    [transposed] = [row for row in backward.rows if "transposed" in row.ir]
    assert "threshold_backward" in transposed.name
    assert len(backward.rows) == 4  # the last ReLU's gradient, that of the hidden image, and those of two weights


@pytest.mark.parametrize("groups", [1, 16])
def test_an_outlier_reaches_only_the_gradients_that_depend_on_it(groups):
    x, weight, tangent = trainable(2, 16, 8, 8), trainable(16, 16 // groups, 3, 3), torch.randn(2, 16, 4, 4)
    tangent[0, 5, 0, 0] = NAN  # its first row and column of taps fall on the padding
    weight.data[0, 0, 0, 0] = INF  # it meets only odd pixels, and not the last ones
    result = CPU.compile(lambda x, weight: F.conv2d(x, weight, None, 2, 1, 1, groups))(x, weight)
    of_x, of_weight = (~gradient.isfinite() for gradient in torch.autograd.grad(result, (x, weight), tangent))
    assert of_weight[5, :, 1:, 1:].all()
    assert of_weight.sum() == 4 * 16 // groups
    assert of_x[1, 0, 1:6:2, 1:6:2].all()
    assert of_x[1].sum() == 9


def test_a_plain_sum_keeps_an_infinite_weight_from_the_padding():
    weight = torch.ones(20, 1, 3, 3)
    weight[:, :, 0, 0] = INF
    result = CPU.compile(lambda x, w: F.conv2d(x, w, padding=1, groups=20))(torch.ones(1, 20, 5, 5), weight)
    assert result[..., 1:, 1:].isposinf().all()
    assert result.isfinite().sum() == 20 * 9


def test_the_library_gives_all_the_gradients_that_it_keeps_in_one_call():
    _, backward = stridewise.explain(CONVOLUTIONS["strided"][0], *operands("strided", torch.float64)).graphs
    assert [row.kind for row in backward.rows] == ["library"]


def test_one_gradient_can_be_generated_while_the_library_gives_the_other():
    def strided(x, weight):
        return F.conv2d(x.sin(), weight, stride=2).tanh()

    arguments = trainable(2, 3, 12, 11), trainable(24, 3, 3, 3, scale=0.2)
    _, backward = stridewise.explain(strided, *arguments).graphs
    assert [row.kind for row in backward.rows].count("library") == 1
    assert any("weight_gradient" in row.ir for row in backward.rows)
    CPU(strided, arguments, native=False, verify=True)


@pytest.mark.parametrize("settings", [{"output_padding": 2, "stride": 2}, {"bias": torch.ones(7)}])
def test_what_eager_refuses_is_refused(settings):
    with pytest.raises(RuntimeError):
        CPU.compile(lambda x, w: F.conv_transpose1d(x, w, **settings))(torch.ones(1, 8, 9), torch.ones(8, 8, 3))


@pytest.mark.parametrize("freezing", [False, True])
@pytest.mark.parametrize("taps", [3, 32])
def test_groups_with_short_windows_and_with_longer_ones_than_the_line(taps, freezing):
    layer = torch.nn.Conv1d(48, 128, taps, padding=taps // 2, groups=2).requires_grad_(False)
    CPU(lambda x: layer(x * 2), (torch.randn(2, 48, 21),), freezing=freezing)


def test_the_gradient_of_a_transposed_window_that_is_longer_than_the_line():
    layer = torch.nn.ConvTranspose1d(32, 32, 33, padding=16).requires_grad_(False)
    CPU(layer, (trainable(2, 32, 21),), native=False)
