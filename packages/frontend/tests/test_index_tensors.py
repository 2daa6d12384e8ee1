"""Index tensors among slices: reads, writes, accumulation, gradients and bounds."""

import pytest
import torch
import torch.nn.functional as F
from torch import tensor

from against_eager import Checker, repeated, trainable
from stridewise import finishing
from stridewise_codegen_numba import generator
from stridewise_ir import Reduce
from stridewise_runtime import KernelCache


def test_an_index_after_slices_wraps_when_negative(check):
    x = torch.randn(4, 7, 8)
    calls = [(x, tensor(i)) for i in ([6, 0, 3, 3, 1], [-7, -1, 2, 0, -3])]
    check(lambda x, i: (x[:, i], x[::2, 1:, i], x[..., i[2:3]]), *calls, exact=True)


def test_a_slice_between_indices_moves_their_dimensions_first(check):
    arguments = torch.randn(5, 5, 3, 5), tensor([[4], [-2]]), tensor([0, -3, 2])
    check(lambda x, i, j: (x[i, :, j], x[:, i, :, j], x[:, i, j]), arguments, exact=True)


def test_new_axes_integers_and_int32_indices_combine(check):
    arguments = torch.randn(4, 6, 5), tensor([-4, 2, 3, 0], dtype=torch.int32)
    check(lambda x, i: (x[:, None, i, None], x[1, None, :, i], x[i, ..., None, i]), arguments, exact=True)


def test_gradients_add_up_over_repeated_indices(check):
    arguments = trainable(5, 5, 6), tensor([2, -3, 2, 4]), tensor([5, -1, 5, 0])
    check(lambda x, i, j: (x[:, i].exp(), x[i, :3, j]), arguments)


def test_assignment_broadcasts_and_leaves_the_rest(check):
    def assign(x, i, j, column):
        x[:, i] = column
        x[i, 2:5, j] = 0.5
        return x - 1

    check(assign, (torch.randn(3, 6, 7), tensor([-3, 2]), tensor([4, -1]), torch.randn(3, 1, 1)))


def test_accumulation_counts_every_repeat(check):
    def accumulate(x, i, j, update):
        return x.index_put((i, j), update, accumulate=True).relu()

    check(accumulate, (torch.randn(4, 3, 19), *torch.randint(-3, 3, (2, 50)), torch.randn(50, 19)))


def test_augmented_assignment_doubles_a_repeated_row_once(check):
    def double(x):
        x[[0, 0]] += x[[0, 0]]
        return x

    check(double, (torch.randn(1, 9),))


def test_a_gather_waits_for_the_scatter_into_a_single_bucket(check):
    def centre(x, buckets):
        sums = x.new_zeros(1, 5).scatter_add(0, buckets[:, None].expand_as(x), x)
        return x / sums[buckets]

    check(centre, (torch.rand(12, 5), torch.zeros(12, dtype=torch.int64)))


def test_scattering_onto_an_expanded_base_gives_separate_rows(check):
    def scatter(row, i, update):
        return (row + 1).expand(6, 7).index_add(0, i, update)

    check(scatter, (torch.randn(1, 7), tensor([2, 5, 2, 0]), torch.randn(4, 7)))


def test_a_broadcast_gradient_is_zeroed_only_under_the_overwritten_slice(check):
    check(lambda x, patch: x.slice_scatter(patch, 1, 3, 7).sum(1), (trainable(2, 9, 6), trainable(2, 4, 6)))


def test_an_index_is_checked_against_its_own_dimension(check):
    x = torch.randn(7, 5, 2)
    check(lambda x, i: x[:3, i] * 2, (x, tensor([4, -5])), refused=(IndexError, (x, tensor([0, 5]))))


@pytest.mark.parametrize("position", [0, -1])
def test_a_bad_index_is_reported_from_any_thread(check, position):
    table, good = torch.randn(9, 512), torch.randint(9, (300,))
    bad = good.clone()
    bad[position] = 1 << 40
    check(lambda table, i: table[i] + 1, (table, good), refused=(IndexError, (table, bad)))


def test_index_add_does_not_wrap_a_negative_index(check):
    x, update = torch.randn(6, 3), torch.randn(2, 3)
    check(
        lambda x, i, update: x.index_add(0, i, update).abs(),
        (x, tensor([5, 0]), update),
        refused=(IndexError, (x, tensor([-1, 0]), update)),
    )


def test_embedding_does_not_wrap_a_negative_token(check):
    table = torch.randn(8, 3)
    check(
        lambda ids, table: F.embedding(ids, table) + 1,
        (repeated([7, 0]), table),
        refused=(IndexError, (repeated([7, -2]), table)),
    )


def test_a_bad_index_is_refused_though_its_element_is_dropped(check):
    x = torch.randn(5)
    check(lambda x, i: x[i][:2] * 2, (x, torch.tensor([0, 1, 2])), refused=(IndexError, (x, torch.tensor([0, 1, 7]))))


DROPS = {
    "expand": lambda y: y[1:].expand(9, 2),
    "pad": lambda y: F.pad(y, (-1, 5)),
    "cat": lambda y: torch.cat([y[1:], y[1:]]),
    "twice": lambda y: y[1:] + y[1:].flip(0),
}


@pytest.mark.parametrize("drop", DROPS.values(), ids=DROPS)
def test_a_bad_index_is_refused_though_a_larger_result_drops_its_element(check, drop):
    x = torch.randn(5)
    for bad in tensor([0, 1, 7]), tensor([7, 1, 2]):
        check(lambda x, i: drop(x[i]) * 2, (x, tensor([0, 1, 2])), refused=(IndexError, (x, bad)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_bags_of_very_different_lengths(check, dynamic):
    def bags(ids, table, edges, weights):
        weighted = F.embedding_bag(ids, table, edges[:-1], mode="sum", per_sample_weights=weights[ids])
        return weighted, F.embedding_bag(ids, table, edges, include_last_offset=True, padding_idx=2)

    table, edges, ids = trainable(9, 5), tensor([0, 0, 1, 290, 290, 300]), torch.randint(9, (300,))
    refused = (IndexError, RuntimeError), (ids.index_fill(0, tensor(295), 9), table, edges, torch.randn(10))
    check(bags, (ids, table, edges, torch.randn(10)), dynamic=dynamic, refused=refused, native=check.device == "cpu")


def test_a_bad_index_is_refused_though_a_second_gather_misses_it(check):
    x, picks = torch.randn(5), tensor([0, 0, 1, 1])
    check(lambda x, i, j: x[i][j], (x, tensor([0, 1, 2]), picks), refused=(IndexError, (x, tensor([0, 1, 7]), picks)))


def test_offsets_of_bags_must_not_decrease(check):
    table, ids = torch.randn(5, 2), tensor([0, 1, 2, 3])
    refused = RuntimeError, (ids, table, tensor([0, 3, 1]))
    # On a GPU the assertion is ATen's.
    check(F.embedding_bag, (ids, table, tensor([0, 3, 3])), refused=refused, native=check.device == "cpu")


def test_unchecked_indices_wrap_when_negative(check):
    check(lambda x, i: torch.ops.aten._unsafe_index(x, [None, i]), (torch.randn(3, 5), tensor([-5, -1, 0, 4])))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_the_gradient_of_bags_that_are_empty_or_hold_only_padding(check, mode):
    def bags(ids, table, offsets):
        return F.embedding_bag(ids, table, offsets, mode=mode, padding_idx=2)

    check(bags, (tensor([1, 4, 2, 2, 0, 2]), trainable(5, 3), tensor([0, 0, 2, 4])), native=False)


@pytest.mark.parametrize("classes", [5, 40])
def test_margins_of_several_labels(check, classes):
    labels = F.pad(torch.randint(classes, (7, 3)), (0, classes - 3), value=-1)
    check(F.multilabel_margin_loss, (trainable(7, classes), labels), native=False)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("layout", ["rows", "even edges", "squares", "one bag"])
def test_a_bag_loops_over_its_own_indices_where_the_graph_makes_the_offsets(layout, dynamic, monkeypatch):
    def bags(ids, table):
        count, length = ids.shape
        if layout == "rows":
            return F.embedding_bag(ids, table)
        steps = torch.arange(count + 1)
        edges = {"even edges": steps * length, "squares": steps * steps, "one bag": steps[:2] * length}[layout]
        return F.embedding_bag(ids.flatten(), table, edges, mode="sum", include_last_offset=True)

    kernels, with_limit = [], generator.with_limit
    monkeypatch.setattr(generator, "with_limit", lambda kernel: kernels.append(with_limit(kernel)) or kernels[-1])
    monkeypatch.setattr(finishing, "kernel_cache", KernelCache)
    torch._dynamo.reset()
    Checker("cpu", {"verify": True})(
        bags, (torch.randint(9, (40, 40)), torch.randn(9, 5)), dynamic=dynamic, native=False
    )
    sums = [kernel for kernel in kernels if any(isinstance(node, Reduce) for node in kernel.nodes)]
    assert sums and all(kernel.limit is not None for kernel in sums)
