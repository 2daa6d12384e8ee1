import itertools
import operator
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stridewise_ir import (
    FALSE,
    TRUE,
    Axis,
    Symbol,
    axes_for,
    exact_quotient,
    flatten,
    is_nonnegative,
    larger,
    nonnegative,
    size_bound,
    smaller,
    stride_along,
    substitute,
    unflatten,
    value_range,
)

s, t = Symbol("s", 1, None, 8), Symbol("t", 2, 4, 3)
i, j, k = Axis(0, 4), Axis(1, s), Axis(2, s * t)
VARIABLES = {"s": s, "t": t, "i": i, "j": j, "k": k}
SYMBOLIC = {"min": smaller, "max": larger}
PLAIN = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
}

divisors = st.sampled_from([1, 2, 3, 4, 6, 8, 12, "s", "t", ("*", "s", "t"), ("*", "s", 2), ("+", "s", 1)])
trees = st.recursive(
    st.sampled_from(list(VARIABLES)) | st.integers(-9, 9),
    lambda tree: (
        st.tuples(st.sampled_from(["+", "+", "-", "min", "max"]), tree, tree)
        | st.tuples(st.sampled_from(["*", "//", "%"]), tree, divisors)
        | st.builds(lambda a, n, b: ("+", ("*", a, n), b), tree, divisors, tree)
        | st.builds(lambda a, n, m: ("+", ("*", ("%", ("//", a, n), m), n), ("%", a, n)), tree, divisors, divisors)
    ),
    max_leaves=6,
)


def build(tree, values, operators):
    if isinstance(tree, tuple):
        return operators[tree[0]](build(tree[1], values, operators), build(tree[2], values, operators))
    return values.get(tree, tree)


def points():
    for a, b in itertools.product((1, 2, 3), (2, 3)):
        for at in itertools.product((0, 1, 3), range(a), {0, 1, a, a * b - 1}):
            yield dict(zip("stijk", (a, b, *at)))


@given(trees)
def test_simplified_indices_and_their_ranges_agree_with_brute_force(tree):
    index = build(tree, VARIABLES, PLAIN | SYMBOLIC)
    low, high = value_range(index)
    least, most, test = size_bound(index, False), size_bound(index, True), nonnegative(index)
    for point in points():
        at = {VARIABLES[name]: value for name, value in point.items()}
        expected = build(tree, point, PLAIN)
        assert substitute(index, at) == expected
        assert low <= expected <= high
        assert least is None or substitute(least, at) <= expected
        assert most is None or expected <= substitute(most, at)
        assert expected >= 0 or not is_nonnegative(index)
        assert substitute(test, at) is (TRUE if expected >= 0 else FALSE)


@pytest.mark.parametrize("shape", [(3, 5, 7), (s, 6, t), (t, s - 1 + t, 8), (s, t // 2, s)])
def test_reshapes_cancel(shape):
    axes = axes_for(shape)
    assert unflatten(flatten(axes, shape), shape) == axes
    flat = Axis(9, shape[0] * shape[1] * shape[2])
    assert flatten(unflatten(flat, shape), shape) is flat


def test_strides_are_found_only_where_the_index_is_affine():
    assert stride_along(3 * s * i + j // 2, i) == 3 * s
    assert stride_along(3 * s * i + j // 2, j) is None
    assert stride_along(j, i) == 0


def test_exact_division_of_polynomials():
    assert exact_quotient((s + 1) * (2 * t - 3), s + 1) == 2 * t - 3
    assert exact_quotient(s * t + 1, s) is None


def test_a_proof_gives_up_before_it_tries_every_case(monkeypatch):
    steps = itertools.count()

    def counted(index):
        assert next(steps) < 1000, "the proof would not end"
        return is_nonnegative(index)

    few = sum(Axis(n, 10) - smaller(Axis(n, 10), 5) for n in range(3))
    many = sum(larger(Axis(n, 10), 5) for n in range(20))
    monkeypatch.setattr("stridewise_ir.index.is_nonnegative", counted)
    assert is_nonnegative(few)
    assert not is_nonnegative(many - 101)


def test_pickling_keeps_identity():
    index = (5 * k + j) // t % 3
    assert pickle.loads(pickle.dumps(index)) is index
