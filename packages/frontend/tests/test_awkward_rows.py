"""Rows that invite padding. No caller, `as_strided` or opaque operator may see it."""

import pytest
import torch
import torch.nn.functional as F

from against_eager import trainable


@pytest.mark.parametrize("pad_strides", [True, False])
def test_odd_rows_between_products_are_returned_and_saved(check, pad_strides):
    def feed_forward(x, up, down):
        hidden = (x @ up).sigmoid()
        return hidden @ down, hidden

    arguments = trainable(5, 6), trainable(6, 1001, scale=0.1), trainable(1001, 4, scale=0.03)
    check(feed_forward, arguments, pad_strides=pad_strides)


def test_private_odd_rows_between_products(check):
    arguments = torch.randn(70, 9), torch.randn(9, 1001) / 3, torch.randn(1001, 6) / 30
    check(lambda x, up, down: (x @ up).softmax(1) @ down, arguments)


def test_padding_of_a_vocabulary_stays_out_of_its_softmax(check):
    def loss(x, table, targets):
        logits = F.linear(x, table) - 30
        return F.cross_entropy(logits, targets), logits.detach()

    check(loss, (trainable(2, 3), trainable(50257, 3, scale=0.3), torch.tensor([50256, 12])))


def test_rows_of_dynamic_length(check):
    def project(x, weight):
        hidden = x.tanh()
        return hidden @ weight, hidden

    shapes = (5, 1027), (3, 2049), (6, 1024), (7, 11)
    check(project, *[(trainable(m, k), trainable(k, 4, scale=0.03)) for m, k in shapes], dynamic=True)


def test_as_strided_sees_eager_layout_in_an_operand_of_a_product(check):
    def peek(x, weight):
        hidden = x.abs() - 1
        return hidden @ weight, hidden.as_strided((4, 6), (1031, 1), 1028) + 1

    check(peek, (torch.randn(5, 1031), torch.randn(1031, 2) / 30))


def test_as_strided_sees_channels_last(check):
    x = torch.randn(2, 5, 3, 3).contiguous(memory_format=torch.channels_last)
    check(lambda x: x.roll(1, 0).as_strided((5, 8), (9, 3)) * 2, (x,), exact=True)


def test_returned_views_of_an_operand_share_its_memory(check):
    def views(x, weight):
        hidden = x + 0.25
        return hidden.flatten(), hidden.mT, hidden @ weight

    check(views, (torch.randn(3, 2, 1033), torch.randn(1033, 5) / 30))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [9, 37, 64])
def test_thin_edges_of_rows_that_are_written_anew_or_in_place(check, width, dtype):
    def edges(x, total):
        total += F.pad(x, (1, 2))
        return x.roll(3, 2), *(F.pad(x, (1, 2), mode) for mode in ("reflect", "replicate", "circular"))

    check(edges, (torch.randn(2, 3, width).to(dtype), torch.randn(2, 3, width + 3).to(dtype)), exact=True)
