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
        assume(not failure.in_torch)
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
