"""The backward graph may restride and overwrite what the forward one saved, and nobody can tell."""

import pytest
import torch
from torch.testing import assert_close

from stridewise_ir import InterpreterTarget, Placement, Traits


class Thrifty(InterpreterTarget):
    """Pads every odd row, and overwrites every dead buffer."""

    traits = Traits(row_alignment=64, largest_planned=0)

    def place(self, product, frozen):
        return Placement()


def function(x, up, down):
    return ((x @ up).tanh() @ down).log_softmax(1).sum(0)


@pytest.fixture
def both():
    torch._dynamo.reset()
    inputs = [(torch.randn(shape) / 10).requires_grad_() for shape in ((70, 8), (8, 1001), (1001, 64))]
    return inputs, torch.compile(function, backend="stridewise", options={"target": Thrifty})


def test_a_retained_graph_runs_again_after_one_that_was_not_retained(both):
    inputs, compiled = both
    tangent = torch.randn(64)
    expected = torch.autograd.grad(function(*inputs), inputs, tangent)
    torch.autograd.grad(compiled(*inputs), inputs, tangent)
    out = compiled(*inputs)
    for retain in (True, True, False):
        assert_close(torch.autograd.grad(out, inputs, tangent, retain_graph=retain), expected, rtol=1e-4, atol=1e-4)


def test_hooks_may_hand_saved_tensors_back_with_other_strides(both):
    inputs, compiled = both
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.t().contiguous(), lambda x: x.t()):
        out = compiled(*inputs)
    actual, expected = (torch.autograd.grad(y.square().sum(), inputs) for y in (out, function(*inputs)))
    assert_close(actual, expected, rtol=1e-3, atol=1e-2)
