"""What differs between processors and operating systems. The sessions `windows` and `arm` run these there."""

import math

import pytest
import torch

INTEGERS = torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64
AWKWARD = [math.nan, math.inf, -math.inf, -1.5, -200.0, 300.0, -4e4, 7e4, 3e9, -3e9, 5e9, 1e19, -1e19]


def test_a_float_that_no_integer_holds_becomes_what_it_does_in_eager():
    def casts(*floats):
        return [x.to(dtype) for x in floats for dtype in INTEGERS]

    floats = [torch.tensor(AWKWARD * 3, dtype=dtype) for dtype in (torch.float32, torch.float64, torch.bfloat16)]
    # On Arm, eager's vector loop for float64 disagrees with its loop for single elements, which gaps make it use.
    expected = casts(*(x.repeat_interleave(2)[::2] for x in floats))
    torch.testing.assert_close(torch.compile(casts, backend="stridewise")(*floats), expected)


@pytest.mark.parametrize("value", [math.nan, -200.0, 5e9])
def test_so_does_such_a_constant(value):
    def casts(x):
        return [torch.full_like(x, value).to(dtype) for dtype in INTEGERS]

    torch._dynamo.reset()
    x = torch.zeros(1)
    torch.testing.assert_close(torch.compile(casts, backend="stridewise")(x), casts(x))


def test_torchs_threads_share_a_training_step():
    """Kernels call torch's pool, the C library's sine and its allocator, each by the platform's convention."""

    def step(x, weight):
        return (x * 1e6).sin().sum(1), (x @ weight).relu().softmax(1).square().sum()

    def results(function):
        waves, loss = function(x, weight)
        return waves, loss, torch.autograd.grad(loss, weight)

    x, weight = torch.randn(512, 131), torch.randn(131, 67).div(8).requires_grad_()
    torch.testing.assert_close(results(torch.compile(step, backend="stridewise")), results(step), rtol=1e-4, atol=1e-4)
