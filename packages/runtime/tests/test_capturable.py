"""What may be captured in a CUDA graph is decided from the program alone, so these need no GPU."""

import pytest
import torch

from scheduled_by_hand import launch, vector
from stridewise_ir import Bind, Buffer, Call, DType, Free, HostOp, InterpreterTarget, Program, Routine, Scalar, Symbol
from stridewise_runtime import build

GPU = "cuda:0"
MATMUL = {"routine": Routine.MATMUL, "only_queues": True}
x, y, z = (vector(name, device=GPU) for name in "xyz")
rate, on_host = Scalar("rate", DType.FLOAT64), Buffer("on_host", DType.FLOAT64, (), ())


def workload(*steps, inputs=(x, on_host), outputs=(y.whole,)):
    return build(Program(inputs, steps, outputs), {GPU: InterpreterTarget()}).workload


@pytest.mark.parametrize(
    ("step", "capturable"),
    [
        (Call("torch.ops.aten.sort.default", (x.whole,), results=[z, None], only_queues=True), True),
        (Bind(rate, HostOp.ITEM(on_host)), True),
        (Bind(rate, HostOp.ITEM(x)), False),
        (Bind(Symbol("at", 0, None, 0), HostOp.STORAGE_OFFSET(x)), False),
        (Call("torch.ops.aten.nonzero.default", (x.whole,), results=z), False),
        (Call("torch.ops.aten._to_copy.default", (x.whole,), results=vector("moved"), only_queues=True), False),
        (
            Call(
                "torch.ops.aten.rand.default", ([],), results=Buffer("drawn", DType.FLOAT32, (), ()), only_queues=True
            ),
            False,
        ),
    ],
)
def test_only_work_that_a_replay_repeats_is_capturable(step, capturable):
    assert (workload(step, launch(abs, y, x)) is not None) == capturable


@pytest.mark.parametrize("draws", [False, True])
def test_a_call_that_draws_is_kept_out_of_the_graph(draws):
    square = Buffer("square", DType.FLOAT32, (2, 2), (2, 1), GPU)
    step = Call("torch.ops.aten.bernoulli.default", (square.whole,), results=y, only_queues=True, draws=draws)
    artefact = build(Program((square,), (step,), (y.whole,)), {GPU: InterpreterTarget()})
    assert artefact.workload.draws == artefact.source.count("= draw(") == draws


def test_the_work_is_counted_for_the_sizes_of_a_call():
    n = Symbol("n", 1, None, 3)
    a, b, c = (Buffer(name, DType.BFLOAT16, (n, n), (n, 1), GPU) for name in "abc")
    products = (
        Call("torch.mm", (p.whole, p.whole), {"out": q.whole}, writes=(q,), **MATMUL) for p, q in ((a, b), (b, c))
    )
    found = workload(*products, Free((b,)), inputs=(n, a), outputs=(c.whole,))
    assert found.sized([10, torch.empty(10, 10)]) == (4 * 200, 2 * 2000, 200, 0)
    assert found.varying == (1,)


def test_outputs_that_a_call_allocates_are_counted_as_copied():
    a, b = (Buffer(name, DType.BFLOAT16, (8, 8), (8, 1), GPU) for name in "ab")
    found = workload(Call("torch.mm", (a.whole, a.whole), results=b, **MATMUL), inputs=(a,), outputs=(b.whole,))
    assert found.sized(())[3] == 128
