"""The products that the CPU's shared routines compute."""

import pytest
import torch
import torch.nn.functional as F

import stridewise
from against_eager import Checker

pytestmark = pytest.mark.parametrize(
    "check", [pytest.param(Checker("cpu", {"target": "numba"}), id="numba")], indirect=True
)


@pytest.mark.parametrize(("dtype", "queries", "grows"), [(torch.float32, 1, False), (torch.bfloat16, 3, True)])
def test_decoding_through_a_static_cache(check, dtype, queries, grows):
    def step(q, k, v, keys, values, positions):
        keys.index_copy_(2, positions, k)
        values.index_copy_(2, positions, v)
        shown = torch.arange(keys.shape[2]) <= positions[:, None]
        return F.scaled_dot_product_attention(q, keys, values, shown, enable_gqa=True).transpose(1, 2).flatten(2)

    def arguments(filled, count):
        shapes = (6, count), (2, count), (2, count), (2, 700), (2, 700)
        tensors = [torch.randn(2, *shape, 32, dtype=dtype) for shape in shapes]
        return *tensors, filled + torch.arange(count)

    calls = [arguments(filled, queries) for filled in (0, 301, 700 - queries)]
    check(step, *calls, *(arguments(100, count) for count in (5, 40) if grows))


def packed(*shape):
    return torch.randint(0, 256, shape, dtype=torch.uint8)


def nibbles(x, weight, scale):
    values = torch.stack((weight & 15, weight >> 4), -1).view(len(weight), -1, 32)
    return F.linear(x, ((values.to(x.dtype) - 8) * scale).flatten(1))


def words(x, weight, zero, scale):
    values = (weight[:, None] >> torch.arange(0, 32, 4, dtype=torch.int32)[:, None]) & 15
    return x @ ((values.flatten(0, 1).unflatten(0, (-1, 64)) - zero) * scale).flatten(0, 1)


def experts(x, weight, scale, ids):
    return x @ (weight[ids].to(x.dtype) * scale[ids]).mT


QUANTISED = {
    "nibbles": (nibbles, lambda: (packed(192, 64), torch.rand(192, 4, 1) / 40)),
    "words": (
        words,
        lambda: (packed(16, 4 * 192).view(torch.int32), packed(2, 1, 192) & 15, torch.rand(2, 1, 192) / 40),
    ),
    "experts": (experts, lambda: (packed(5, 192, 128), torch.rand(5, 192, 1) / 900, torch.tensor([4, 1]))),
}


@pytest.mark.parametrize("freezing", [False, True])
@pytest.mark.parametrize("name", QUANTISED)
def test_a_quantised_weight_is_never_stored_for_many_rows(check, name, freezing):
    function, make_weights = QUANTISED[name]

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            for number, weight in enumerate(make_weights()):
                self.register_buffer(f"weight{number}", weight)

        def forward(self, x):
            return function(x, *self.buffers())

    with torch.no_grad():
        check(Layer(), *((torch.randn(2, rows, 128),) for rows in (40, 150)), freezing=freezing)
        [graph] = stridewise.explain(Layer(), torch.randn(2, 40, 128), options={"freezing": freezing}).graphs
    assert max(written.nbytes for row in graph.rows for written in row.writes) == 2 * 40 * 192 * 4


@pytest.mark.parametrize("depth", [256, 131])
def test_bytes_are_multiplied_exactly_with_their_scaling_fused(check, depth):
    def layer(x, weight, row_scale, column_scale):
        return torch._int_mm(x, weight.T) * row_scale * column_scale

    def arguments(rows):
        x, weight = (packed(count, depth).view(torch.int8) for count in (rows, 200))
        return x, weight, torch.rand(rows, 1), torch.rand(200)

    check(layer, arguments(40), arguments(300), exact=True)
    [graph] = stridewise.explain(layer, *arguments(40)).graphs
    assert [row.kind for row in graph.rows] == ["kernel"]


class InvertedResidual(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.project = torch.nn.Conv2d(3, 20, 3, 2, 1), torch.nn.Conv2d(72, 20, 1)
        self.expand = torch.nn.Sequential(torch.nn.Conv2d(20, 72, 1), torch.nn.BatchNorm2d(72), torch.nn.ReLU6())
        self.depthwise, self.gate = torch.nn.Conv2d(72, 72, 3, 1, 1, groups=72), torch.nn.Conv2d(72, 72, 1)

    def forward(self, x):
        x = F.hardswish(self.stem(x))
        y = self.depthwise(self.expand(x)).relu()
        return x + self.project(y * self.gate(y.mean((2, 3), keepdim=True)).sigmoid())


def test_small_frozen_convolutions_get_kernels_of_their_own(check):
    with torch.no_grad():
        check(InvertedResidual().eval(), *((torch.randn(count, 3, 37, 30),) for count in (1, 3)), freezing=True)
