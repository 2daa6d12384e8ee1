"""A mixture of experts on a few tokens reads each expert where it lies."""

import pytest
import torch
from torch.profiler import profile

import stridewise

EXPERTS, INPUTS, OUTPUTS = 6, 256, 72


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch._dynamo.reset()


def grouped(x, weights, ends):
    return torch._grouped_mm(x, weights.mT, ends)


def arguments(*counts):
    x, weights = torch.randn(sum(counts), INPUTS), torch.randn(EXPERTS, OUTPUTS, INPUTS) / 16
    return x.bfloat16(), weights.bfloat16(), torch.tensor(counts).cumsum(0, dtype=torch.int32)


def calls_library(function, *arguments):
    function(*arguments)
    with profile() as trace:
        function(*arguments)
    return any("mm" in event.name for event in trace.events() if event.name.startswith("aten::"))


@pytest.mark.parametrize("counts", [(0, 1, 0, 0, 0, 0), (1, 0, 0, 2, 0, 1), (0, 9, 1, 0, 7, 3), (0, 0, 0, 0, 0, 20)])
def test_groups_of_any_size(check, counts):
    check(grouped, arguments(*counts), arguments(*reversed(counts)))


def test_rows_are_counted_at_run_time(check):
    check(grouped, arguments(1, 0, 2, 0, 0, 1), arguments(70, 0, 3, 200, 1, 64), dynamic=True)


def test_gradients(check):
    x, weights, ends = arguments(2, 0, 1, 3, 0, 2)
    check(grouped, (x.div(4).requires_grad_(), weights.requires_grad_(), ends), native=False)


@pytest.mark.parametrize("freezing", [False, True])
@pytest.mark.parametrize("counts", [(1, 0, 0, 2, 0, 1), (0, 9, 1, 0, 7, 3)])
def test_quantised_experts_are_never_stored(counts, freezing):
    x, _, ends = arguments(*counts)
    codes = torch.nn.Parameter(torch.randint(-128, 128, (EXPERTS, OUTPUTS, INPUTS), dtype=torch.int8), False)
    scale = torch.nn.Parameter(torch.rand(EXPERTS, OUTPUTS, 1).bfloat16() / 1000, False)

    def layer(x, ends):
        return grouped(x, codes.bfloat16() * scale, ends)

    options = {"freezing": freezing}
    with torch.no_grad():
        compiled = torch.compile(layer, backend="stridewise", options=options)
        torch.testing.assert_close(compiled(x, ends), layer(x, ends), rtol=2e-2, atol=5e-3)
        assert not calls_library(compiled, x, ends)
        [graph] = stridewise.explain(layer, x, ends, options=options).graphs
    stored = [x.nbytes for row in graph.rows for x in row.writes if x.type.startswith("bfloat16")]
    assert max(stored) < 2 * OUTPUTS * INPUTS


def test_too_few_groups_are_refused():
    x, weights, ends = arguments(1, 0, 0, 2, 0, 1)
    with pytest.raises(RuntimeError, match="batch sizes have to match"):
        torch.compile(grouped, backend="stridewise")(x, weights, ends[:-1])


@pytest.mark.parametrize("scale", [1, 5])
def test_offsets_that_decrease_are_refused(scale):
    x, weights, ends = arguments(*(scale * count for count in (1, 0, 0, 2, 0, 1)))
    with pytest.raises(RuntimeError, match="grouped_mm"):
        torch.compile(grouped, backend="stridewise")(x, weights, ends.flip(0))


@pytest.mark.gpu
def test_a_gpu_generates_the_products():
    for counts in (1, 0, 0, 2, 0, 1), (0, 9, 1, 0, 7, 3):
        compiled = torch.compile(grouped, backend="stridewise", dynamic=False, options={"cudagraphs": False})
        assert not calls_library(compiled, *(x.cuda() for x in arguments(*counts)))


@pytest.mark.gpu
@pytest.mark.parametrize(("bins", "low", "high"), [(128, 0, 127), (7, -3, 11), (20, 2, 5)])
def test_a_gpu_counts_integers_into_eagers_bins(bins, low, high):
    def count(x):
        return x.histc(bins, low, high)

    x = torch.randint(low - 3, high + 4, (30, 50), dtype=torch.int32, device="cuda").t()
    torch.testing.assert_close(torch.compile(count, backend="stridewise")(x), count(x))
    assert {row.kind for graph in stridewise.explain(count, x).graphs for row in graph.rows} == {"kernel"}
