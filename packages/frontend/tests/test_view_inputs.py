"""Inputs with any offset, gaps, stride 0 or overlap."""

import pytest
import torch


@pytest.mark.parametrize("dynamic", [False, True])
def test_offset_and_alignment_change_without_a_recompile(check, dynamic):
    pool = torch.randn(600)
    calls = [(pool[start : start + 6 * 35].view(6, 35),) for start in (4, 5, 64, 331)]
    with torch._dynamo.config.patch(error_on_recompile=True):
        check(lambda x: (x.cos() * 2, x[2:].sum(1)), *calls, dynamic=dynamic)


def test_gaps_zero_strides_and_self_overlap_are_read_in_place(check):
    line = torch.randn(90)
    arguments = line[1:81:2].view(4, 10), line[7:17].expand(4, 10), line[30:].unfold(0, 10, 3)[:4]
    check(lambda gaps, same, windows: (gaps * same - windows, windows.amax(0), same.sum()), arguments)


def test_a_mutated_window_changes_nothing_around_it(check):
    def scale(window):
        window.sub_(2).mul_(5)
        return window.amin(0)

    sheet = torch.randn(14, 50)
    check(scale, *[(sheet[top : top + 5, left : left + 38 : 2],) for top, left in ((2, 1), (9, 0), (3, 11))])


def test_a_write_is_seen_through_an_overlapping_input(check):
    def shift(head, tail):
        old = tail + 1
        head.mul_(-3)
        return old, tail + 1

    line = torch.randn(45)
    check(shift, *[(line[1:30], line[12:41])] * 2, native=False)


def test_interleaved_inputs_are_both_written(check):
    def mix(left, right):
        left.sub_(right)
        right.mul_(left)
        return left + right

    frames = torch.randn(37, 2)
    check(mix, *[(frames[:, 0], frames[:, 1])] * 2, native=False)


@pytest.mark.parametrize("dynamic", [False, True])
def test_overlap_comes_moves_and_goes(check, dynamic):
    def update(target, source):
        before = source.sin()
        target.mul_(2)
        return before, source + target

    line, other = torch.randn(2, 30)
    pairs = (line[:20], line[5:25]), (line[:20], other[3:23]), (line[7:27], line[:20]), (line[:20], line[:20])
    check(update, *pairs, dynamic=dynamic, native=False)


def test_columns_of_one_matrix_are_apart_wherever_they_lie(check):
    table = torch.randn(9, 4)
    check(lambda a, b: a.add_(b).sum(), *[(table[:, n + 1], table[:, n]) for n in range(3)])


def test_overlapping_inputs_pass_gradients_through_a_write(check):
    def update(a, b):
        return (a.mul_(3) * b).sum()

    def gradient(update):
        y = x * 2
        return torch.autograd.grad(update(y[:6], y[3:]) + y.sum(), x)

    x = torch.randn(9, device=check.device, requires_grad=True)
    torch.testing.assert_close(gradient(check.compile(update)), gradient(update))


def test_a_write_that_overlaps_its_own_operand_is_refused_as_in_eager(check):
    line = torch.randn(30)
    overlapping = (RuntimeError, (line[:20], line[5:25]))
    check(lambda a, b: a.add_(b) * 2, (line[:20], line[:20].clone()), refused=overlapping)


def test_returned_views_follow_their_input(check):
    pool = torch.randn(11, 5)
    check(lambda x: (x[2], x.mT[1:], x[0] * x[3]), *[(pool[top : top + 4],) for top in (3, 0, 7)])


class Features:
    """A keyed jagged batch, which has neither a size nor a stride."""

    def __init__(self, names, values, counts):
        self.names, self.values, self.counts = names, values, counts

    def counts_of(self, name):
        return self.counts.view(len(self.names), -1)[self.names.index(name)]


def test_a_container_of_views_sits_among_the_inputs(check):
    def score(weight, features, offset):
        features.values.mul_(weight)
        return offset * features.counts_of("clicks") + features.values.sum()

    values, counts = torch.randn(40), torch.randint(5, (12,))
    batches = [Features(["shown", "clicks"], values[n : n + 15], counts[n : n + 8]) for n in (3, 2)]
    check(score, *[(torch.randn(()), batch, torch.randn(9)[1:5]) for batch in batches])


@pytest.mark.parametrize("dynamic", [False, True])
def test_returned_views_of_a_written_input_follow_its_offset(check, dynamic):
    def function(x):
        halves = x.unflatten(0, (2, -1))
        halves[-1] += 1
        return x, halves, x.chunk(2, 1)[1]

    calls = [(torch.randn(200)[start : start + rows * 18].view(rows, 18),) for start, rows in ((0, 4), (3, 10))]
    check(function, *calls, dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("size", "step"), [(2, 3), (2, 4), (2, 5), (3, 3), (8, 5)])
def test_a_write_to_windows_spares_what_lies_between_them(check, size, step, dynamic):
    def write(x):
        y = x * 2
        x.unfold(1, size, step)[1:].add_(1)
        y.unfold(-1, size, step).unbind(0)[0][:] = 7
        return y

    check(write, *[(torch.randn(4, 12)[:, start : start + 10],) for start in (0, 2)], dynamic=dynamic, native=False)


@pytest.mark.parametrize("method", ["index_fill_", "index_add_"])
def test_a_transposed_input_keeps_its_layout_through_a_scatter(check, method):
    def write(x, i):
        return getattr(x, method)(1, i, 1 if method == "index_fill_" else x.new_ones(5, 2)).sin()

    check(write, (torch.randn(23, 8)[:, :5].t(), torch.tensor([3, 20])))


@pytest.mark.parametrize(
    "write",
    [lambda y, i: y[:, :1].clamp_(-0.5, 0.5), lambda y, i: y.mT.index_fill_(1, i, 0)],
    ids=["lone-side", "scatter"],
)
def test_a_view_of_a_trained_tensor_may_be_written_under_no_grad(check, write):
    def function(x, i):
        y = x + 1
        with torch.no_grad():
            write(y, i)
        return y.sin()

    check(function, (torch.randn(2, 5, 4, requires_grad=True), torch.tensor([1])))


WRITES = {
    "foreach": lambda w: torch._foreach_add_([w], 1),
    "functional": lambda w: torch.nn.functional.relu(w, True),
    "module": torch.nn.Hardtanh(inplace=True),
    "overload": lambda w: torch.ops.aten.add_.Tensor(w, 1),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_any_spelling_of_a_write_to_windows_is_seen(check, write):
    def function(x):
        y = x * 2
        write(y.unfold(0, 2, 3))
        return y

    check(function, (torch.randn(9),), native=False)


def test_a_weight_can_be_swapped_after_a_call():
    model, x = torch.nn.Linear(2, 2), torch.zeros(2)
    compiled = torch.compile(model, backend="stridewise")
    with torch.no_grad():
        compiled(x)
        torch.utils.swap_tensors(model.bias, torch.nn.Parameter(torch.ones(2)))
        assert compiled(x).tolist() == [1, 1]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("part", [slice(10, 34), slice(0, 48, 2), slice(3, 51, 2)], ids=str)
def test_a_trained_vector_that_is_expanded_keeps_its_place(part, dynamic):
    def function(vector, x):
        rows = vector[None].expand(3, -1)
        first, *_ = rows[:, 1:].split(5, 1)
        return rows.clamp(-1, 2) * x + first.sin().sum() + vector.expand(x.shape).t().cos().sum(0)[:, None]

    torch._dynamo.reset()
    whole, x = torch.randn(60, requires_grad=True), torch.randn(3, 24, requires_grad=True)
    results = [f(whole[part], x) for f in (torch.compile(function, backend="stridewise", dynamic=dynamic), function)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (whole, x)) for y in results))
