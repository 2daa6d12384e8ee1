"""A few of the fuzzer's programs, and proof that it notices a wrong result."""

import random

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from fuzz.compare import Reference
from fuzz.lines import random_program
from fuzz.program import Input, Line, Program
from fuzz.trial import first_failure, reference_for, shrink


@pytest.mark.parametrize(
    ("device", "targets"),
    [("cpu", ["interpreter", "numba", "triton"]), pytest.param("cuda", ["triton"], marks=pytest.mark.gpu)],
    ids=["cpu", "cuda"],
)
@settings(max_examples=12)
@given(seed=st.integers(0, 10**9))
def test_random_programs_agree_with_eager(device, targets, seed):
    reference = reference_for(random_program(random.Random(seed)), device)
    assume(reference)
    if failure := first_failure(reference, targets):
        assume(not (failure.in_torch or failure.as_traced))
        failure = shrink(failure, device)
        pytest.fail(f"{failure.message}\n{failure.program.script(device, failure.target)}")


def stray_write(x, y):
    x.as_strided((1,), (1,), x.storage_offset() + 3).add_(1)
    return y


@pytest.mark.parametrize(
    ("spoil", "symptom"),
    [
        (lambda x, y: y * 1.001, "other values"),
        (lambda x, y: y.mT.contiguous().mT, "other strides"),
        (stray_write, "in and around x0"),
    ],
    ids=["value", "layout", "stray-write"],
)
def test_a_planted_fault_is_noticed(spoil, symptom):
    x = Input((4, 3), (5, 1), 2, torch.float32, "fine", seed=0)
    program = Program({"x0": (x,)}, (Line("v0 = x0.tanh()", "v0", rounds=True),), ("v0",), dynamic=False)

    def faulty_backend(graph, examples):
        return lambda x: [spoil(x, *graph(x))]

    reference = Reference(program, "cpu")
    assert reference.difference(reference.compile("eager")) is None
    assert symptom in reference.difference(reference.compile(faulty_backend))


def one_line(text, *inputs, rounds=False, dynamic=False):
    named = {f"x{n}": (x,) for n, x in enumerate(inputs)}
    return Reference(Program(named, (Line(f"v0 = {text}", "v0", rounds),), ("v0",), dynamic), "cpu")


@pytest.mark.parametrize("dynamic", [False, True])
def test_traced_strides_excuse_nothing_else(dynamic):
    table = Input((5, 4), (4, 1), 0, torch.float32, "fine", seed=0)
    transposed = Input((2, 3), (1, 2), 0, torch.int64, "indices", seed=0, bounds=(0, 5))
    reference = one_line("x0[x1]", table, transposed, dynamic=dynamic)
    traced = reference.traced_strides()
    assert (reference.expected[0].strides, traced) == ([[4, 8, 1]], [[[12, 4, 1]]])
    assert first_failure(reference, ["numba"]).as_traced
    assert "other values" in reference.difference(lambda x, i: [x[i].contiguous() * 2], traced)
    assert "other strides" in reference.difference(lambda x, i: [x[i].mT.contiguous().mT], traced)


def test_a_result_may_be_more_accurate_than_eager_but_not_less():
    x = Input((4100, 23), (23, 1), 16, torch.bool, "coarse", seed=276)
    reference = one_line("x0.float().log_softmax(0)", x, rounds=True)
    reference.tolerances[0]["v0"] = 1e-9  # so that eager's own error exceeds it on any processor
    eager, exact = reference.expected[0].values["v0"], x.make().double().log_softmax(0).float()
    assert not torch.equal(eager, exact)
    assert reference.difference(lambda x: [exact]) is None
    assert "other values" in reference.difference(lambda x: [exact + 2 * (exact - eager)])


def test_accuracy_does_not_excuse_a_skipped_rounding():
    x = Input((40, 3), (3, 1), 0, torch.float32, "fine", seed=0)
    lines = Line("v0 = x0.half().float()", "v0"), Line("v1 = v0.tanh()", "v1", rounds=True)
    reference = Reference(Program({"x0": (x,)}, lines, ("v1",), dynamic=False), "cpu")
    assert "other values" in reference.difference(lambda x: [x.double().tanh().float()])
