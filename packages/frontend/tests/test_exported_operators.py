"""Operators that `torch.compile` leaves to ATen are generated for an exported model."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_map_only

import stridewise
import stridewise_deploy
from against_eager import INF, NAN

ANY = Dim.DYNAMIC
pytestmark = pytest.mark.filterwarnings("ignore:The tensor attributes", "ignore:LSTM with projections")


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


@pytest.fixture
def export(tmp_path):
    def exported(function, args, *dynamic):
        program = torch.export.export(Function(function).eval(), args, dynamic_shapes=(dynamic,) if dynamic else None)
        stridewise.export(program, tmp_path / "model.stridewise")
        run = stridewise_deploy.load(tmp_path / "model.stridewise")
        return lambda *args: tree_map_only(np.ndarray, torch.from_numpy, run(*args))

    torch.manual_seed(0)
    with torch.no_grad():
        yield exported


@pytest.fixture
def agrees(export):
    def check(function, *calls, dynamic=(), like=None, tolerance=1e-5):
        run = export(function, calls[0], *dynamic)
        for call in calls:
            expected = (like or function)(*call)
            torch.testing.assert_close(run(*call), expected, rtol=tolerance, atol=tolerance, equal_nan=True)
        return run

    return check


def with_ties(*shape):
    return torch.tensor([NAN, INF, -INF, 0.0, -0.0, 1.0, -2.5, 3.0])[torch.randint(8, shape)]


def test_ties_go_by_position(agrees):
    def function(x):
        return [tuple(found) for found in (x.sort(0), x.topk(3), x.topk(2, 0, largest=False), x.kthvalue(2, 1))]

    def stable(x):
        down, across = x.sort(dim=0, stable=True), x.sort(dim=1, stable=True)
        largest = x.sort(dim=1, descending=True, stable=True)
        parts = (down, ...), (largest, np.s_[:, :3]), (down, np.s_[:2]), (across, np.s_[:, 1])
        return [(values[part], indices[part]) for (values, indices), part in parts]

    agrees(function, (with_ties(30, 300),), like=stable)


@pytest.mark.slow
def test_medians(agrees):
    x = torch.randint(5, (6, 40)).float()
    x[1, 7] = x[1, 20] = NAN
    agrees(lambda x: (*x.median(1, keepdim=True), x.median(), x[2:].median()), (x,))


@pytest.mark.slow
def test_sampling_from_the_likeliest_tokens(export):
    def sample(logits):
        logits = logits.masked_fill(logits < logits.topk(3).values[:, -1:], -INF)
        weights = logits.softmax(-1)
        return weights.multinomial(1), weights.multinomial(3), weights.multinomial(4, replacement=True)

    logits = torch.tensor([0.05, 0.5, 0.04, 0.3, 0.2, 0.1]).log().expand(4000, 6).clone()
    one, distinct, repeated = export(sample, (logits,))(logits)
    assert (distinct.sort().values == torch.tensor([1, 3, 4])).all()
    for drawn in one, distinct[:, 0], repeated:
        shares = drawn.flatten().bincount(minlength=6) / drawn.numel()
        torch.testing.assert_close(shares, torch.tensor([0, 0.5, 0, 0.3, 0.2, 0]), rtol=0.15, atol=0)


def test_factories_that_stand_alone(agrees):
    def function(x):
        return torch.zeros(5, 3), x.new_full((2,), 7), torch.zeros_like(x), torch.eye(3), x.new_empty(0, 2)

    agrees(function, (torch.ones(4),))


@pytest.mark.slow
def test_sizes_that_depend_on_data(agrees):
    def function(x):
        mask = x > 1
        doubled = x.clone()
        doubled[mask] = x[mask] * 2
        return mask.nonzero(), doubled, x[:, mask[0]], x.masked_select(mask), x[0].repeat_interleave(x[1])

    agrees(function, (torch.randint(4, (5, 9)),), (torch.zeros(5, 9, dtype=torch.long),), (torch.full((5, 9), 2),))


@pytest.mark.slow
def test_counts_and_distinct_values(agrees):
    def function(x):
        found = x.unique(return_inverse=True, return_counts=True), x.unique_consecutive(return_counts=True)
        return (
            *found,
            x.bincount(minlength=6),
            x.bincount(x / 2),
            torch.isin(x, x[:2]),
            torch.searchsorted(x.sort()[0], x),
        )

    run = agrees(function, (torch.randint(4, (30,)),), (torch.randint(9, (50,)),), dynamic=[{0: ANY}])
    with pytest.raises((RuntimeError, IndexError)):
        run(torch.tensor([1, -1, 2]))


@pytest.mark.slow
def test_a_mixture_of_experts(agrees):
    def mixture(x, router, weights):
        shares, experts = (x @ router).softmax(-1).topk(2)
        experts, order = experts.flatten().sort()
        ends = experts.float().histc(len(weights), 0, len(weights) - 1).cumsum(0, dtype=torch.int32)
        rows = torch.ops.aten._grouped_mm(x[order // 2].bfloat16(), weights.bfloat16().transpose(1, 2), ends)
        return torch.zeros_like(x).index_add(0, order // 2, rows * shares.flatten()[order, None])

    router, weights = torch.randn(16, 5), torch.randn(5, 16, 16) / 4
    calls = [(torch.randn(tokens, 16), router, weights) for tokens in (20, 2, 400)]
    agrees(mixture, *calls, dynamic=[{0: Dim("tokens", min=2)}, None, None], tolerance=2e-2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv3d(4, 6, (3, 2, 3), (2, 1, 1), (2, 0, 1), (2, 1, 1), groups=2),
        lambda: nn.ConvTranspose3d(4, 6, 3, 2, 1, 1, groups=2),
    ],
)
def test_convolutions_in_three_dimensions(agrees, layer):
    agrees(layer(), (torch.randn(2, 4, 5, 4, 6),))


@pytest.mark.slow
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.ConvTranspose1d(4, 4, 70, 35, 3, groups=4),
        lambda: nn.ConvTranspose2d(4, 6, 3, (2, 3), 1, 1, dilation=(1, 2), dtype=torch.float64),
    ],
)
def test_transposed_convolutions_that_tiles_do_not_take(agrees, layer):
    layer = layer()
    agrees(layer, (torch.randn(2, 4, *[5] * len(layer.stride), dtype=layer.weight.dtype),))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_resizing_with_antialiasing(agrees, mode):
    def function(x):
        return F.interpolate(x, (5, 20), mode=mode, antialias=True), F.interpolate(
            x, None, 0.7, mode, mode == "bicubic", antialias=True
        )

    agrees(function, (torch.randn(2, 3, 17, 9),))


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("turns", torch.polar(torch.ones(20, 4), torch.randn(20, 4)))

    def forward(self, x):
        pairs = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))
        turns = torch.cat([self.turns[: x.shape[1], :2], torch.polar(x[0, :, 0, :2], x[0, :, 0, 2:4]).conj()], 1)
        return torch.view_as_real(pairs * turns[None, :, None] * 0.5).flatten(3), turns.imag + 1


def test_rotary_embeddings_of_complex_numbers(agrees):
    agrees(
        Rotary(), (torch.randn(2, 5, 3, 8),), (torch.randn(2, 9, 3, 8),), dynamic=[{1: Dim("length", min=2, max=19)}]
    )


@pytest.mark.parametrize("write", [lambda x: x.add_(1), lambda x: torch._foreach_add_([x + 1, x], 1)])
def test_a_write_under_a_complex_view_is_refused(export, write):
    def function(x):
        doubled = x * 2
        pairs = torch.view_as_complex(doubled)
        write(doubled)
        return torch.view_as_real(pairs * pairs)

    with pytest.raises(stridewise.ExportError, match="view_as_complex"):
        export(function, (torch.randn(3, 2),))


def test_a_complex_tensor_keeps_the_parts_that_it_was_made_of(agrees):
    def function(x):
        real = x * 2
        pairs = torch.complex(real, x)
        real.add_(1)
        return torch.view_as_real(pairs), real

    agrees(function, (torch.randn(3),))


def test_one_candidate_is_compared_in_the_dtype_of_the_elements(agrees):
    agrees(torch.isin, (torch.tensor([0.1, 0.2]), torch.tensor(0.1, dtype=torch.float64)))


def test_products_of_integers(agrees):
    agrees(lambda a, b: (a @ b, a[:, :0] @ b[:0]), (torch.randint(-9, 9, (3, 7)), torch.randint(9, (7, 5))))


@pytest.mark.parametrize(
    ("layer", "length"),
    [
        (lambda: nn.LSTM(3, 5, batch_first=True), 2),
        (lambda: nn.GRU(3, 5), 30),
        pytest.param(lambda: nn.LSTM(3, 5, 2, bidirectional=True, proj_size=4), 30, marks=pytest.mark.slow),
        pytest.param(lambda: nn.RNN(3, 5, nonlinearity="relu", bias=False), 30, marks=pytest.mark.slow),
    ],
)
def test_recurrent_networks(agrees, layer, length):
    agrees(layer(), (torch.randn(length, 2, 3),))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "mixtral", "llama4_text"])
def test_language_models(agrees, kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 99, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4}
    config = transformers.AutoConfig.for_model(kind, **sizes, **heads, use_cache=False)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = transformers.AutoModel.from_config(config)

        def forward(self, tokens):
            return self.model(tokens).last_hidden_state

    agrees(Model(), (torch.randint(99, (2, 11)),), tolerance=1e-4)


def test_a_convolution_whose_window_changes_its_length(agrees):
    calls = [(torch.randn(1, 2, 20), torch.randn(3, 2, taps)) for taps in (5, 7, 3)]
    agrees(lambda x, weight: F.conv1d(x, weight), *calls, dynamic=(None, {2: ANY}))
