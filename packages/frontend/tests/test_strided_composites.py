"""Decomposed operators, on operands that cannot be viewed as flat."""

import pytest
import torch
import torch.nn.functional as F

from against_eager import trainable


@pytest.mark.parametrize(
    ("arrange", "settings"),
    [
        pytest.param(lambda ids: ids.t(), {}, id="transposed"),
        pytest.param(lambda ids: ids[:, ::3], {"padding_idx": 1}, id="stepped-with-padding"),
        pytest.param(
            lambda ids: ids[0].expand(4, -1),
            {"padding_idx": -1, "scale_grad_by_freq": True},
            id="expanded-and-scaled-by-frequency",
        ),
    ],
)
def test_embedding_gradient(check, arrange, settings):
    def look_up(table, ids):
        return F.embedding(ids, table, **settings).permute(2, 0, 1) * 2

    check(look_up, (trainable(7, 5), arrange(torch.randint(7, (6, 11)))))


def test_cross_entropy_with_strided_logits_targets_and_weights(check):
    logits = torch.randn(3, 4, 2, 9).permute(0, 3, 2, 1).requires_grad_()
    targets = torch.randint(9, (4, 2, 3)).permute(2, 1, 0)
    weights = torch.rand(27)[::3]
    check(lambda *operands: F.cross_entropy(*operands, ignore_index=4), (logits, targets, weights))


def test_norms_over_dimensions_that_do_not_merge(check):
    x = torch.randn(5, 2, 3, 6).permute(1, 3, 2, 0).requires_grad_()
    check(lambda x, gain: (F.layer_norm(x, (3, 5)), F.group_norm(x, 3, gain)), (x, trainable(6)))


def test_data_movement_reads_in_logical_order(check):
    def rearrange(x):
        return x.roll(7), x.triu(-1), x.repeat(2, 1, 1, 2), F.pixel_shuffle(x, 2), F.unfold(x, 2)

    check(rearrange, (torch.randn(2, 8, 11, 5)[:, :, ::3, 1:].mT,), exact=True)


def test_a_long_chain_of_reshapes_keeps_its_addresses_small(check):
    def shuffle(x):
        for _ in range(10):
            x = x.reshape(6, 35).t().reshape(10, 21).flip(1).t() + 1
        return x

    check(shuffle, (torch.randn(210),), exact=True)


def test_composites_of_views_whose_sizes_are_dynamic(check):
    def function(x):
        pairs = torch.stack([-x[:, 1::2], x[:, :-1:2]], -1).flatten(-2)
        return pairs, x[None].expand(3, -1, -1).log_softmax(1), x.t().softmax(0)

    check(function, (torch.randn(5, 50)[:, 3:20],), (torch.randn(6, 50)[:, 1:24],), dynamic=True)
