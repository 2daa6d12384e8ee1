"""Attention on a GPU: tiles that fit each card, and lengths whose scores no memory would hold."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from stridewise_codegen_triton import target
from stridewise_codegen_triton.driver import Gpu

LONG, WINDOW, BLOCK = 65536, 256, 128


@pytest.mark.parametrize(
    ("capability", "kilobytes", "dtype", "size"),
    [(75, 64, torch.float16, 128), (80, 163, torch.float32, 64), (86, 99, torch.bfloat16, 256)],
)
def test_the_tiles_fit_the_card(monkeypatch, capability, kilobytes, dtype, size):
    monkeypatch.setattr(target, "_EMULATED", Gpu("a card", capability, 2, kilobytes << 10))
    taken = []

    class Compiling(target.TritonTarget):
        def compile(self, kernels):
            taken.extend(self.shared_memory(kernel) for kernel in kernels if kernel.attends)
            return [b""] * len(kernels)

        def load(self, code):
            return lambda *arguments: 0

    def attend(q, k, v):
        return flex_attention(q, k, v, lambda score, b, h, i, j: score + bias[i, j])

    bias, operands = torch.empty(512, 512), [torch.empty(1, 2, 512, size, dtype=dtype).requires_grad_() for _ in "qkv"]
    with mock.patch.object(flex, "_validate_device", lambda *_: None):
        result = torch.compile(attend, backend="stridewise", options={"target": Compiling})(*operands)
    result.backward(torch.empty_like(result))
    assert len(taken) == 2
    assert all(0 < nbytes <= kilobytes << 10 for nbytes in taken)


def is_near(b, h, i, j):
    return (i >= j) & (i - j < WINDOW)


def written_out(q, k, v):
    at = torch.arange(q.shape[2], device=q.device)
    return (q @ k.mT / 8).masked_fill(~is_near(0, 0, at[:, None], at), -torch.inf).softmax(-1) @ v


def near_blocks():
    """Built by hand, since `create_block_mask` would evaluate every position."""
    rows = torch.arange(LONG // BLOCK, dtype=torch.int32, device="cuda")
    counts = (rows + 1).clamp(max=WINDOW // BLOCK + 1)
    entries = (rows[:, None] - rows).clamp(min=0)
    return BlockMask.from_kv_blocks(counts[None, None], entries[None, None], mask_mod=is_near)


@pytest.mark.gpu
@pytest.mark.parametrize("is_flex", [True, False])
def test_a_length_of_65536(is_flex):
    operands = [torch.randn(1, 2, LONG, 64, device="cuda", dtype=torch.float16, requires_grad=True) for _ in "qkv"]
    mask, tangent = near_blocks(), torch.randn_like(operands[0])
    function = (lambda q, k, v: flex_attention(q, k, v, block_mask=mask)) if is_flex else written_out
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = torch.compile(function, backend="stridewise", options={"cudagraphs": False})(*operands)
    actual = result, *torch.autograd.grad(result, operands, tangent)
    assert torch.cuda.max_memory_allocated() - before < 12 * result.nbytes

    for start in 0, 30000, LONG - 2048:  # a position depends only on those within two windows of it
        part = slice(start, start + 2048)
        inner = slice(2 * WINDOW * (start > 0), 2048 - 2 * WINDOW * (part.stop < LONG))
        wide = [x[:, :, part].detach().float().requires_grad_() for x in operands]
        expected = written_out(*wide)
        for got, wanted in zip(actual, (expected, *torch.autograd.grad(expected, wide, tangent[:, :, part].float()))):
            torch.testing.assert_close(got[:, :, part][:, :, inner].float(), wanted[:, :, inner], rtol=1e-2, atol=1e-2)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(
    ("dtype", "size", "value_size"),
    [
        *((torch.bfloat16, *sizes) for sizes in [(32, 32), (64, 16), (64, 128), (80, 80), (256, 256)]),
        *((torch.float16, *sizes) for sizes in [(16, 64), (128, 64), (192, 128), (576, 512)]),
        *((torch.float32, *sizes) for sizes in [(80, 16), (128, 128)]),
    ],
)
def test_large_tiles(dtype, size, value_size):
    torch._dynamo.reset()
    shapes = (2, 16, 700, size), (2, 8, 1000, size), (2, 8, 1000, value_size)
    operands = [torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True) for shape in shapes]
    mask = create_block_mask(lambda b, h, i, j: i + 300 >= j, None, None, 700, 1000)

    def results(function, *args):
        result = function(*args, block_mask=mask, enable_gqa=True)
        return [x.float() for x in (result, *torch.autograd.grad(result.float().sin().sum(), args))]

    actual = results(torch.compile(flex_attention, backend="stridewise", dynamic=False), *operands)
    for got, wanted in zip(actual, results(flex_attention, *(x.float() for x in operands))):
        assert (got - wanted).norm() < max(2 * torch.finfo(dtype).eps, 1e-5) * wanted.norm()


@pytest.mark.gpu
def test_a_case_that_ptxas_got_wrong_with_warp_groups():
    def f(q, k, v):
        return F.scaled_dot_product_attention(q[..., ::2], k, v, is_causal=True, enable_gqa=True)

    operands = [torch.randn(shape, device="cuda") for shape in ((2, 2, 129, 160), (2, 1, 100, 80), (2, 1, 100, 16))]
    torch.testing.assert_close(torch.compile(f, backend="stridewise")(*operands), f(*operands), rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("head", [48, 80])
def test_values_may_be_broadcast_along_a_head_of_two_pieces(head):
    def attend(q, k, v):
        return (q @ k.mT).tanh().softmax(-1) @ v.expand(-1, -1, -1, head)

    operands = [torch.randn(1, 2, 104, n, device="cuda", dtype=torch.float16) / 4 for n in (head, head, 1)]
    expected = attend(*(x.double() for x in operands)).half()
    compiled = torch.compile(attend, backend="stridewise", dynamic=False)
    torch.testing.assert_close(compiled(*operands), expected, rtol=1e-2, atol=1e-3)
