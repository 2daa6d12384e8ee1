"""Whatever autograd and saved-tensor hooks hand to a backward graph, it gives eager's gradients."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from stridewise_codegen_triton import TritonTarget
from stridewise_ir import InterpreterTarget, Placement, Traits


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch._dynamo.reset()


def assert_same_gradient(function, loss, x, **settings):
    compiled = torch.compile(function, backend="stridewise", fullgraph=True, **settings)
    assert_close(*(torch.autograd.grad(loss(f(x)), x) for f in (compiled, function)))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "view",
    [lambda y: y.unfold(1, 3, 1), lambda y: y.as_strided((4, 4), (1, 2)), lambda y: y[:, None].expand(6, 3, 8)],
    ids=["unfold", "as_strided", "expand"],
)
def test_an_output_whose_elements_overlap_takes_a_gradient_for_each(view, dynamic):
    x = torch.randn(6, 8, requires_grad=True)
    weights = torch.randn(view(x).shape)
    assert_same_gradient(lambda x: view(x.sin()), lambda y: (y * weights).sum(), x, dynamic=dynamic)


@pytest.mark.parametrize("verify", [False, True])
def test_a_gradient_of_zeros_that_has_no_memory(verify):
    x = torch.randn(5, requires_grad=True)
    assert_same_gradient(lambda x: x.sin(), lambda y: y.sgn().sum(), x, options={"verify": verify})


def test_a_gradient_that_is_only_marked_as_negated():
    def loss(y):
        return (torch.complex(torch.ones(()), y).conj() * (1 + 2j)).real

    assert_same_gradient(lambda x: x.sin(), loss, torch.randn((), requires_grad=True))


def test_a_gradient_that_is_only_marked_as_conjugated():
    x = torch.randn(5, 2, requires_grad=True)
    assert_same_gradient(lambda x: torch.view_as_complex(x.sin()), lambda y: (y.conj() * (1 + 2j)).real.sum(), x)


class Padding:
    """Widens every product, and overwrites every dead buffer."""

    traits = Traits(row_alignment=64, largest_planned=0)

    def place(self, product, frozen):
        return Placement(multiple=16)


class PaddingInterpreter(Padding, InterpreterTarget):
    pass


class PaddingTriton(Padding, TritonTarget):
    pass


@pytest.mark.parametrize("target", [PaddingInterpreter, PaddingTriton])
def test_padded_logits_in_a_hooks_own_buffer_leave_their_neighbours_alone(target):
    def loss(x, table):
        return F.cross_entropy(F.linear(x, table), torch.arange(70) * 14)

    def pack(x):
        nonlocal end
        if not x.is_floating_point() or 0 in x.stride():
            return x
        start, end = end, end + 1 + sum((n - 1) * stride for n, stride in zip(x.shape, x.stride()))
        return memory.as_strided(x.shape, x.stride(), start).copy_(x)

    memory, end = torch.zeros(1 << 17), 0
    inputs = [torch.randn(rows, 16, requires_grad=True) for rows in (70, 1001)]
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        result = torch.compile(loss, backend="stridewise", options={"target": target})(*inputs)
    before = memory.clone()
    assert_close(torch.autograd.grad(result, inputs), torch.autograd.grad(loss(*inputs), inputs))
    assert torch.equal(memory, before)
