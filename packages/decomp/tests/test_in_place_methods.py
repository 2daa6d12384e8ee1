import pytest
import torch

from stridewise_decomp import repair_writes


def backend(graph, examples):
    repair_writes(graph)
    return torch._dynamo.lookup_backend("aot_eager")(graph, examples)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "write",
    [
        lambda y, i: y.masked_fill_(i > 1, 2),
        lambda y, i: y.tril_().cumsum_(1),
        lambda y, i: y.scatter_add_(0, i, i.float()),
        lambda y, i: torch.ops.aten.masked_fill_(y, i > 1, 2),
    ],
    ids=["masked_fill", "chain", "scatter_add", "function"],
)
def test_a_transposed_tensor_stays_transposed(write, dynamic):
    def function(x, i):
        y = x * 2
        return write(y, i), y.t().view(-1) + 1, y.as_strided((3, 2), (2, 1)) + 1

    torch._dynamo.reset()
    x, i = torch.randn(5, 4, requires_grad=True), torch.randint(4, (4, 5))
    actual, expected = (f(x.t(), i) for f in (torch.compile(function, backend=backend, dynamic=dynamic), function))
    torch.testing.assert_close(actual, expected, check_stride=True)
    torch.testing.assert_close(*(torch.autograd.grad(y[1].sin().sum(), x) for y in (actual, expected)))


def test_a_written_input_passes_its_layout_on():
    def function(x):
        return x.triu_() * 2, x

    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    actual, expected = (f(x.clone()) for f in (torch.compile(function, backend=backend), function))
    torch.testing.assert_close(actual, expected, check_stride=True)
