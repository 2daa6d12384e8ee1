"""A user's Triton kernel runs between generated ones."""

import pytest
import torch

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def add_into(source, target, count, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(target + at, tl.load(target + at, at < count) + tl.load(source + at, at < count), at < count)


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True])
def test_it_writes_inputs_and_intermediates_after_they_were_read(dynamic):
    def function(x, total):
        hidden, count = x.sin(), x.numel()
        before = hidden * 2 + total
        add_into[(triton.cdiv(count, 64),)](x, hidden, count, 64)
        add_into[lambda settings: (triton.cdiv(count, settings["block"]),)](hidden, total, count, 32)
        return before, hidden + total

    torch._dynamo.reset()
    compiled = torch.compile(function, backend="stridewise", fullgraph=True, dynamic=dynamic)
    for count in 100, 100, 100, 100, 333:
        x, total = (torch.randn(count, device="cuda") for _ in range(2))
        expected = total.clone()
        torch.testing.assert_close((compiled(x, total), total), (function(x, expected), expected))
