import math

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import aot_function, make_boxed_func

from stridewise_decomp import decomposition_table, partition, simplify

LENGTH = 12


def positions():
    at = torch.arange(LENGTH)
    return at[:, None], at[None]


def attention_calls(function, *args):
    """The attention nodes of the rewritten graphs, once their results and gradients are found to be eager's."""
    calls = []

    def compiler(graph, inputs):
        calls.extend(node for node in simplify(graph).graph.nodes if "attention" in str(node.target))
        return make_boxed_func(graph)

    compiled = aot_function(function, compiler, partition_fn=partition, decompositions=decomposition_table())
    actual, expected = compiled(*args), function(*args)
    torch.testing.assert_close(actual, expected)
    if leaves := [x for x in args if x.requires_grad]:
        torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), leaves) for y in (actual, expected)))
    return calls


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    ("mask", "dropped"),
    [
        (lambda i, j: j <= i, True),
        (lambda i, j: torch.where(j <= i, 0, -math.inf).expand(2, 1, LENGTH, LENGTH), True),
        (lambda i, j: j + i >= 0, True),
        (lambda i, j: j <= i + 1, False),
        (lambda i, j: (j <= i) & (j > i - 4), False),
        (lambda i, j: torch.where(j <= i, 0, -3.0), False),
    ],
)
def test_only_a_causal_or_empty_mask_is_dropped(mask, dropped, grad):
    q, k, v = (torch.randn(2, 3, LENGTH, 8, requires_grad=grad) for _ in range(3))
    calls = attention_calls(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask(*positions())), q, k, v)
    assert [call.kwargs.get("attn_mask") is None for call in calls] == [dropped] * (1 + grad)


def test_a_mask_that_depends_on_an_input_stays():
    def function(q, keep):
        i, j = positions()
        return F.scaled_dot_product_attention(q, q, q, (j <= i) & keep)

    [call] = attention_calls(function, torch.randn(1, 2, LENGTH, 8), torch.ones(LENGTH, dtype=torch.bool))
    assert call.kwargs["attn_mask"] is not None


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(("dim", "heads"), [(2, 2), (1, 6)])
def test_heads_that_are_repeated_in_place_are_not_copied(dim, heads, grad):
    def repeat(x):
        sizes = [3 if d == dim else -1 for d in range(5)]
        return x.unsqueeze(dim).expand(sizes).reshape(2, 6, LENGTH, 8)

    q, k, v = (torch.randn(2, n, LENGTH, 8, requires_grad=grad) for n in (6, 2, 2))
    calls = attention_calls(lambda q, k, v: F.scaled_dot_product_attention(q, repeat(k), repeat(v)), q, k, v)
    assert calls[0].args[1].meta["val"].shape[1] == heads
