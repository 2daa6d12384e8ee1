"""`flex_attention` against torch's reference, which stores the scores."""

import math
from unittest import mock

import pytest
import torch
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

import stridewise
from against_eager import attention_kernels, trainable

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")


@pytest.fixture
def trains(check):
    """Torch refuses gradients on a CPU. Triton's interpreter, which stands in for a GPU, is let through."""
    if check.options.get("target") == "numba":
        yield False
    else:
        with mock.patch.object(flex, "_validate_device", lambda *_: None):
            yield True


def heads(trains, queries=70, keys=100, size=16, value_size=16, groups=2, batches=(1, 1)):
    shapes = (batches[0], 2, queries, size), (batches[1], groups, keys, size), (batches[1], groups, keys, value_size)
    return tuple(trainable(*shape).requires_grad_(trains) for shape in shapes)


def fused(trains):
    return ["attention", "attention_backward"] if trains else ["attention"]


def causal(b, h, i, j):
    return i >= j


def with_mask(check, mask_mod, queries=70, keys=100, size=32, batch=None, head=None):
    return create_block_mask(mask_mod, batch, head, queries, keys, check.device, size)


@pytest.mark.parametrize(("size", "queries", "keys"), [(128, 70, 100), (32, 40, 100), ((48, 16), 70, 50), (7, 15, 20)])
def test_blocks_of_any_size(check, trains, size, queries, keys):
    mask = with_mask(check, lambda b, h, i, j: (i + 5 * h >= j) & (i - j < 40 + b), queries, keys, size, 2, 2)
    with attention_kernels(scores=queries * keys) as kernels:
        check(
            lambda q, k, v: flex_attention(q * 2, k, v, block_mask=mask) + 1,
            heads(trains, queries, keys, batches=(2, 2)),
        )
    assert kernels == fused(trains)


@pytest.mark.parametrize(("size", "value_size", "groups", "batches"), [(80, 24, 1, (2, 2)), (5, 3, 2, (3, 1))])
def test_heads_of_any_size_and_number(check, trains, size, value_size, groups, batches):
    mask = with_mask(check, lambda b, h, i, j: j != 3, 40, 50, batch=3) if batches[1] == 1 else None

    def f(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, i, j: torch.where(i >= j, s, -math.inf), mask, enable_gqa=True)

    with attention_kernels() as kernels:
        check(f, heads(trains, 40, 50, size, value_size, groups, batches))
    assert kernels == fused(trains)


def test_captured_tensors_and_their_gradients(check, trains):
    owner = (torch.arange(100) // 30).to(check.device)
    mask = with_mask(check, lambda b, h, i, j: owner[i] == owner[j])

    def f(q, k, v, slopes, relative, of_keys):
        def score_mod(score, b, h, i, j):
            return 4 * (score / 4).tanh() + slopes[h] * (j - i) + relative[h, i - j] + of_keys[j] * of_keys[owner[i]]

        return flex_attention(q, k, v, score_mod, mask)

    captured = (trainable(*shape, scale=0.1).requires_grad_(trains) for shape in ((2,), (2, 170), (100,)))
    with attention_kernels() as kernels:
        check(f, (*heads(trains), *captured))
    assert kernels == fused(trains)


def test_statistics_and_rows_that_see_nothing(check, trains):
    mask = with_mask(check, lambda b, h, i, j: (i >= j + 40) & (i != 50))

    def f(q, k, v):
        result, aux = flex_attention(q, k, v, block_mask=mask, return_aux=AuxRequest(lse=True, max_scores=q.is_cuda))
        return result, aux.lse, aux.max_scores

    with attention_kernels() as kernels:
        check(f, heads(trains))
    assert kernels == fused(trains)


def test_dynamic_batch_and_lengths(check, trains):
    with attention_kernels() as kernels:
        compiled = check.compile(lambda q, k, v, mask: flex_attention(q, k, v, block_mask=mask), dynamic=True)
        for batch, queries, keys in (3, 40, 50), (4, 70, 35):
            args = [x.to(check.device) for x in heads(trains, queries, keys, batches=(batch, batch))]
            mask = with_mask(check, causal, queries, keys)
            results = compiled(*args, mask), flex_attention(*args, block_mask=mask)
            if trains:
                results = [(x, *torch.autograd.grad(x.square().sum(), args)) for x in results]
            torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert set(kernels) == set(fused(trains))


def test_a_captured_row_of_dynamic_length_is_checked_only_where_it_is_read(check):
    def biased(q, k, v, table, row):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + table[(i - j).clamp(-4, 4)] + row[b, j])

    sizes = (2, 3), (8, 4)
    check(biased, *[(*heads(False, queries, keys), torch.randn(9), torch.randn(1, keys)) for queries, keys in sizes])


def test_a_graph_that_runs_in_pieces_may_hold_it():
    def function(q, k, v, bias, counts):
        result = flex_attention(q, k, v, lambda s, b, h, i, j: s + bias[j])
        counts.as_strided([2, 2], [2, 1]).add_(1)
        return result

    arguments = *heads(False), torch.randn(100), torch.zeros(4)
    torch.testing.assert_close(torch.compile(function, backend="stridewise")(*arguments), function(*arguments))


@pytest.mark.parametrize("queries", [1, 3])
def test_few_queries_read_only_the_blocks_that_are_shown(check, queries):
    mask = with_mask(check, lambda b, h, i, j: (j < 10) | ((j > 600) & (j <= 900 + i)), queries, 1500, 128)
    q, k, v = (x.half().to(check.device) for x in heads(False, queries, 1500, groups=1))

    def f(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + h * (j - i) / 512, mask, enable_gqa=True)

    expected = f(q, k, v)
    for cache in k, v:
        cache[:, :, 128:512] = cache[:, :, 1024:] = math.nan
    torch.testing.assert_close(check.compile(f)(q, k, v), expected, rtol=4e-3, atol=1e-3)


def test_lists_that_lead_outside_the_keys_read_nothing_there(check):
    counts, entries = (torch.tensor(x, dtype=torch.int32, device=check.device) for x in ([[[2]]], [[[[0, 1, 0, 0]]]]))
    mask = BlockMask.from_kv_blocks(counts, entries, BLOCK_SIZE=32, seq_lengths=(32, 64))
    mask.kv_indices[..., 2:] = torch.tensor([1 << 30, -5])
    mask.kv_num_blocks += 100
    q, k, _ = (x.to(check.device) for x in heads(False, 32, 64))
    result = check.compile(lambda *args: flex_attention(*args, block_mask=mask))(q, k, torch.ones_like(k))
    torch.testing.assert_close(result, torch.ones_like(q))


def test_a_function_that_is_not_pointwise_runs_in_torch(check):
    def f(q, k, v, features):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + (features[i] * features[j]).sum())

    with attention_kernels() as kernels:
        check(f, (*heads(False), torch.randn(100, 3)), native=False)
    assert not kernels


@pytest.mark.parametrize(
    "score_mod",
    [lambda s, b, h, i, j: torch.where(j <= i - 2, s, -math.inf), lambda s, b, h, i, j: (j - i) / 8],
    ids=["all_hidden", "positions_only"],
)
def test_scores_that_ignore_the_queries_and_keys(check, score_mod):
    check(lambda q, k, v: flex_attention(q, k, v, score_mod), heads(False, queries=1), native=False)


def test_verify_passes_it_and_finds_a_fault(check, trains):
    def f(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + (j - i) / 8, mask).float().sum(-1)

    mask = with_mask(check, causal, 20, 40, 16)
    args = [x.detach().to(check.device, torch.bfloat16).requires_grad_(trains) for x in heads(trains, 20, 40)]
    result = check.compile(f, verify=True)(*args)
    if trains:
        result.sum().backward()
    mask.kv_num_blocks[..., 1] = 0
    with pytest.raises(stridewise.VerificationError, match="attention"):
        check.compile(f, verify=True)(*args)
