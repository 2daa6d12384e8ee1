"""Products that are too short for tiles, and rows that lie in short runs."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from against_eager import trainable

LAYOUTS = [torch.contiguous_format, torch.channels_last]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("taps", "settings"),
    [((3, 3), {"padding": 1}), ((3, 3), {"stride": 2}), ((1, 5), {"padding": (1, 3), "dilation": 2, "stride": (1, 3)})],
)
def test_depthwise_convolution(check, layout, taps, settings):
    def block(x, weight, bias):
        return F.conv2d(x.tanh(), weight, bias, groups=20, **settings).relu()

    x = torch.randn(2, 20, 9, 21).contiguous(memory_format=layout)
    check(block, (x, torch.randn(20, 1, *taps), torch.randn(20)))


def test_depthwise_convolution_between_others_in_training(check):
    def block(x, widen, weight, narrow):
        return F.conv2d(F.conv2d(F.conv2d(x, widen), weight, padding=1, groups=24).tanh(), narrow)

    weights = (trainable(*shape, scale=0.3) for shape in [(24, 8, 1, 1), (24, 1, 3, 3), (8, 24, 1, 1)])
    check(block, (trainable(2, 8, 7, 6), *weights), native=False)


def test_patches_of_an_image(check):
    check(
        lambda x, w: F.conv2d(x, w, stride=14).flatten(2).mT,
        (torch.randn(2, 3, 42, 56), torch.randn(20, 3, 14, 14) / 24),
    )


@pytest.mark.parametrize("shapes", [((5000, 3), (3, 3)), ((70, 7, 9), (70, 9, 11)), ((2, 32, 1), (2, 1, 50))])
def test_short_matrix_products(check, shapes):
    check(lambda a, b: (a @ b).sin(), tuple(torch.randn(shape) for shape in shapes))


@pytest.mark.parametrize("shape", [(7, 30), (200, 130)])
def test_a_matrix_times_a_vector(check, shape):
    def products(matrix, vector, bias):
        return matrix @ vector, torch.addmv(vector, matrix.t(), bias, beta=0.5, alpha=2)

    check(products, (torch.randn(shape), torch.randn(shape[1]), torch.randn(shape[0])))


@pytest.mark.parametrize("dynamic", [False, True])
def test_pairwise_distances(check, dynamic):
    def distances(a, b):
        return (a[:, None] - b).square().sum(-1), (a[:, None, :2] - a[:, 1:3]).abs().amax(-1)

    check(distances, (torch.randn(131, 5), torch.randn(140, 5)), dynamic=dynamic)


def test_one_compile_serves_a_short_dynamic_row_and_every_other_length(check):
    def nearest(a, b):
        return (a[:, None] - b).square().sum(-1).amin(1), a.flip(-1) * a.size(1), a.size(1) + 1

    calls = [(trainable(m, n), trainable(7, n)) for m, n in [(400, 3), (400, 5), (30, 3), (600, 2), (9, 40)]]
    with torch._dynamo.config.patch(recompile_limit=1):
        check(nearest, *calls, dynamic=True)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_gradient_of_a_minimum_sees_the_very_sums_that_were_compared(checkpointed, caplog):
    def distances(a, b):
        return (a[:, None] - b).square().sum(-1)

    def nearest(a, b):
        return (checkpoint(distances, a, b, use_reentrant=False) if checkpointed else distances(a, b)).amin(1)

    torch._dynamo.reset()
    a, b = trainable(40, 3), torch.randn(90, 3)
    with caplog.at_level("DEBUG", "stridewise.graph"):
        gradients = [
            torch.autograd.grad(f(a, b).sum(), a) for f in (torch.compile(nearest, backend="stridewise"), nearest)
        ]
    torch.testing.assert_close(*gradients)
    forward, backward = (record.getMessage() for record in caplog.records if record.name == "stridewise.graph")
    summing = '"f32[40, 90][90, 1]" = torch.ops.aten.sum'
    assert summing in forward and summing not in backward


def test_group_norm_with_channels_last(check):
    x = torch.randn(2, 40, 17, 19).contiguous(memory_format=torch.channels_last) + 100
    check(lambda x, gain: F.group_norm(x - 90, 4, gain), (x, torch.randn(40)))
