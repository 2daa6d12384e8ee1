"""What the Triton target does to images: channels share a thread, and tiny convolutions are plain sums."""

import pytest
import torch
import torch.nn.functional as F

from stridewise_codegen_triton import nest, tuning

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def agrees(function, *arguments, tolerance=1e-4):
    torch._dynamo.reset()
    compiled = torch.compile(function, backend="stridewise", fullgraph=True, options={"target": "triton"})
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = function(*arguments)
        torch.testing.assert_close(compiled(*arguments), expected, rtol=tolerance, atol=tolerance, check_stride=True)


@pytest.fixture
def nests(monkeypatch):
    """Those that are arranged, with small kernels treated as large ones."""
    monkeypatch.setattr(tuning, "FEWEST_TO_UNROLL", 0)
    seen, arrange = [], nest._arrange
    monkeypatch.setattr(nest, "_arrange", lambda *args: seen.append(arrange(*args)) or seen[-1])
    return seen


@on_each_device
@pytest.mark.parametrize(("channels", "together"), [(8, 4), (3, 3), (10, 2), (7, 1)])
def test_channels_that_gather_at_the_same_places_share_a_thread(device, nests, channels, together):
    x, grid = torch.randn(2, channels, 9, 11, device=device), torch.randn(2, 6, 13, 2, device=device)
    agrees(lambda x, grid: F.grid_sample(x, grid, align_corners=False), x, grid)
    assert max(len(x.stores) for x in nests) == together


@on_each_device
@pytest.mark.parametrize(("channels", "filters", "taps"), [(1, 8, 5), (3, 3, 3), (2, 5, 1)])
@pytest.mark.parametrize(("layout", "width"), [(torch.contiguous_format, 12), (torch.channels_last, 13)])
def test_a_convolution_of_few_channels_is_a_plain_sum(device, nests, channels, filters, taps, layout, width):
    x = torch.randn(2, channels, 9, width, device=device).contiguous(memory_format=layout)
    weight, bias = torch.randn(filters, channels, taps, taps, device=device), torch.randn(filters, device=device)
    agrees(lambda *operands: F.conv2d(*operands, (2, 1), taps // 2), x, weight, bias)
    assert any("convolution" in x.kernel.name for x in nests)


@on_each_device
def test_a_window_may_change_its_length(device):
    compiled = torch.compile(lambda x, weight: F.conv1d(x, weight), backend="stridewise", options={"target": "triton"})
    for taps in 3, 5, 7, 4:
        x, weight = (torch.randint(5, (1, 1, n), device=device).float() for n in (20, taps))
        assert torch.equal(compiled(x, weight), F.conv1d(x, weight))


@on_each_device
def test_groups_lengthen_the_short_side_of_a_transposition(device, nests):
    def scaled(x, scale):
        return (x.unflatten(2, (6, 5)) * scale[:, None, :, None]).flatten(2).mT.contiguous()

    agrees(scaled, torch.randn(2, 70, 30, device=device), torch.randn(2, 6, device=device))
    assert [{x.rows.extent, x.columns.extent} for x in nests if x.form is nest.Pattern.TRANSPOSED][-1] == {30, 70}


@pytest.mark.gpu
def test_a_prefetching_sum_down_columns_may_overwrite_what_it_reads():
    def gated(x, weight, gate):
        kept = torch.where(gate > 0, x @ weight, 0)
        return kept @ weight.t(), kept.float().sum(0)

    shapes = (40000, 32), (32, 512), (40000, 512)
    agrees(gated, *(torch.randint(-1, 2, shape, device="cuda").half() for shape in shapes), tolerance=0)


@on_each_device
def test_a_transposition_whose_indices_fit_16_bits(device, monkeypatch):
    monkeypatch.setattr(tuning, "FEWEST_FOR_VECTORS", 0)

    def shifted(x):
        y = F.pad(x.T, [2, 0, -1, 1]).roll(3).float()
        return y, y.sin()

    agrees(shifted, torch.randint(-9, 9, (1032, 33), dtype=torch.int32, device=device))


@pytest.mark.gpu
@pytest.mark.parametrize(("settings", "is_opaque"), [([False], False), ([True, False], False), ([True, False], True)])
def test_an_outlier_spreads_no_further_than_in_eager_once_tf32_is_off(settings, is_opaque):
    def layer(x, weight):
        return F.conv2d(x + 1, weight, padding=1)

    def convolved(x, weight):
        return layer(x, weight)

    if is_opaque:
        torch.compiler.allow_in_graph(layer)

    x, weight = (torch.randint(-2, 3, shape, device="cuda").float() for shape in ((1, 64, 50, 51), (16, 64, 3, 3)))
    x[0, 0, 25, 25] = -1e9
    torch._dynamo.reset()
    compiled = torch.compile(convolved, backend="stridewise", fullgraph=True)
    for allowed in settings:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
            result, expected = compiled(x, weight), convolved(x, weight)
    assert torch.equal(result, expected)
