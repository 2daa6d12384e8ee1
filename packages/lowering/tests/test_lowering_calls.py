"""Calls say what they are. Fake tensors stand in for a GPU's."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from stridewise_ir import Call, Product, Routine
from stridewise_lowering import lower_graph

aten = torch.ops.aten
flash, efficient = aten._scaled_dot_product_flash_attention, aten._scaled_dot_product_efficient_attention


@torch.library.custom_op("lowering_calls::sort", mutates_args=())
def namesake(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


namesake.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("function", "routine", "only_queues", "draws"),
    [
        (lambda x: aten.bmm(aten.select(x, 0, 0), aten.select(x, 0, 1)), Routine.MATMUL, True, False),
        (lambda x: aten.convolution(x, x, None, [1], [0], [1], False, [0], 1), Routine.CONVOLUTION, True, False),
        (lambda x: flash(x, x, x)[0], Routine.ATTENTION, True, False),
        (lambda x: flash(x, x, x, 0.5)[0], Routine.ATTENTION, True, True),
        (lambda x: efficient(x, x, x, None, False)[0], Routine.ATTENTION, True, False),
        (lambda x: efficient(x, x, x, None, False, 0.5)[0], Routine.ATTENTION, False, True),
        (aten.rand_like, Routine.OTHER, True, True),
        (aten.linalg_matrix_exp, Routine.OTHER, False, False),
        (namesake, Routine.OTHER, False, False),
    ],
)
def test_the_facts_of_a_call(function, routine, only_queues, draws):
    with FakeTensorMode():
        graph = make_fx(lambda x: function(x))(torch.empty(2, 2, 16, 16, dtype=torch.float16, device="cuda"))
    steps = [step.library if isinstance(step, Product) else step for step in lower_graph(graph).steps]
    [call] = [step for step in steps if isinstance(step, Call)]
    assert (call.routine, call.only_queues, call.draws) == (routine, only_queues, draws)
