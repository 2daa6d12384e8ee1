"""Bodies are programs inside their steps, and the interpreter runs them."""

from dataclasses import replace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from lowering_checks import run
from stridewise_ir import Branch, Control, ForEach, While, interpret, verify
from stridewise_lowering import lower_graph

ops = torch.ops.higher_order


def branch(n, x):
    return ops.cond(n > 0, lambda x: (x.sin(),), lambda x: (x + 1,), (x,))


def loop(n, x, op=ops.while_loop):
    return op(lambda n, y, x: n > 0, lambda n, y, x: (n - 1, (y * x).cos()), (n, x.exp()), (x,))


def stacking_loop(n, x):
    return loop(n, x, ops.while_loop_stack_output)


def scan(n, x):
    return ops.scan(lambda carry, row, n: [carry + row, carry * n], [torch.ones(4)], [x], (n,))


def traced(function, x):
    return make_fx(lambda n, x: function(n, x), tracing_mode="symbolic")(torch.tensor(1), x)


@pytest.mark.parametrize(
    ("function", "kind"), [(branch, Branch), (loop, While), (stacking_loop, While), (scan, ForEach)]
)
def test_control_flow_means_what_it_does_in_eager(function, kind):
    x = torch.randn(4, 3).t()
    program = lower_graph(traced(function, x))
    verify(program)
    assert [type(step) for step in program.steps if isinstance(step, Control)] == [kind]
    assert not program.constants and f"{kind.roles[0]}_0(" in str(program)
    for n in map(torch.tensor, (2, 0)):
        torch.testing.assert_close([torch.tensor(y) for y in run(program, n, x)], list(function(n, x)))


def test_a_body_may_be_handed_to_another_compiler():
    x, bodies = torch.randn(3, 4), []
    program = lower_graph(
        traced(branch, x), compile_subgraph=lambda body: bodies.append(body) or (lambda args: interpret(body, *args))
    )
    verify(program)
    assert len(bodies) == 2
    torch.testing.assert_close(torch.tensor(run(program, torch.tensor(1), x)[0]), x.sin())


def test_the_verifier_looks_into_bodies():
    program = lower_graph(traced(branch, torch.randn(3, 4)))
    *steps, step = program.steps
    for broken, message in ({"steps": ()}, "is not defined"), ({"inputs": ()}, "takes 0 inputs"):
        bodies = replace(step.bodies[0], **broken), step.bodies[1]
        with pytest.raises(ValueError, match=message):
            verify(replace(program, steps=(*steps, replace(step, bodies=bodies))))
