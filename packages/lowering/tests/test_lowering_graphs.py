import math

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from lowering_checks import calls, check, run
from stridewise_ir import Assert, Attend, Call, CompileError, Compute, Handle, HostOp, Product, verify
from stridewise_lowering import lower, lower_graph, lowered_operators, registry


def test_views_cost_no_step_and_forget_the_traced_offset():
    def function(x):
        return x[1:, ::2].t(), *x.unbind(0), x.unfold(1, 2, 2), x.diagonal(1), x[0].expand(2, 6), x.view(torch.int16)

    pool = torch.randn(40)
    program = check(function, pool[4:22].view(3, 6), then=[[pool[7:25].view(3, 6)]], exact=True)
    assert not program.steps


def test_as_strided_sees_eagers_layout_of_an_intermediate():
    check(lambda x: (x * 2)[1:].as_strided((2, 3), (5, 2), 1) + 1, torch.randn(4, 3).t(), exact=True)


def test_as_strided_on_an_input_reads_its_offset_at_run_time():
    assert "storage_offset()" in str(lower(lambda x: x.as_strided((2,), (1,), 5) + 1, torch.randn(9)[4:]))


def test_inputs_are_written_last_and_from_private_memory():
    def function(previous, current):
        previous.copy_(current)
        current[1:].mul_(0.5)
        return previous + current

    program = check(function, torch.randn(6, 8)[::2, 1:5], torch.randn(3, 4))
    assert [step.buffer for step in program.steps[-2:]] == list(program.inputs)
    assert not set(program.inputs) & {x for step in program.steps[-2:] for x in step.uses}


def test_sizes_outside_the_algebra_are_computed_on_the_host():
    def function(x):
        n = x.shape[0]
        return x.new_ones(torch.sym_int(n * 0.7)) * n**0.5, x[: n // 2] / n, n * 2

    check(function, torch.randn(6), dynamic=True, then=[[torch.randn(11)]])


def test_a_check_on_an_item_runs_before_the_kernel_that_relies_on_it():
    def function(x, count):
        n = count.item()
        torch._check(n >= 0)
        torch._check(n <= 6)
        return x.new_ones(n) * x.sum()

    x = torch.randn(3)
    program = check(function, x, torch.tensor([4]), dynamic=True, then=[[x, torch.tensor([0])]])
    kinds = [type(step) for step in program.steps]
    assert kinds.index(Assert) < kinds.index(Compute)
    with pytest.raises(RuntimeError, match=r"u\d+ <= 6.*7"):
        run(program, x, torch.tensor([7]))


def test_a_row_chosen_by_an_item_is_checked():
    def function(x, row):
        n = row.item()
        torch._check(n >= 0)
        return x.select(0, n) * 2

    x = torch.randn(4, 3)
    program = check(function, x, torch.tensor([3]), dynamic=True)
    with pytest.raises(RuntimeError, match="out of range"):
        run(program, x, torch.tensor([4]))


def test_a_size_that_tracing_replaced_is_still_checked():
    program = lower(lambda x, y: x.nonzero()[:, 0] + y, torch.ones(5), torch.ones(3), dynamic=True)
    verify(program)
    assert any(step.condition.has(HostOp.EQ) for step in program.steps if isinstance(step, Assert))


def test_products():
    def function(x, w, bias, image, kernel):
        attention = F.scaled_dot_product_attention(image, image, image, is_causal=True)
        return F.linear(x, w, bias), image[0] @ image[1].mT, F.conv2d(image, kernel, bias, 2, 1), attention

    args = [torch.randn(shape) for shape in [(3, 4), (5, 4), (5,), (2, 3, 6, 8), (5, 3, 3, 3)]]
    program = check(function, *args, rtol=1e-4, atol=1e-4)
    assert sum(isinstance(step, Product) for step in program.steps) == 3
    assert [type(x) for step in program.steps if isinstance(step, Call) for x in step.decomposition] == [Attend]


def test_an_operator_with_no_rule_is_a_call_between_generated_steps():
    program = lower(lambda x: (x + 1).sort().values * 2, torch.randn(4))
    assert [type(step).__name__ for step in program.steps] == ["Compute", "Call", "Compute"]
    (call,) = calls(program)
    assert call.function.startswith("torch.ops.aten.sort") and call.reason and call.results[1] is None


def test_complex_tensors_are_handles_that_keep_their_aliases():
    program = lower(lambda z: torch.view_as_real(z) * 2, torch.randn(3, dtype=torch.complex64))
    (call,) = calls(program)
    assert isinstance(program.inputs[0], Handle) and call.results.aliases == program.inputs


def test_a_device_with_no_target_gets_calls():
    graph = make_fx(lambda x: x.t() + 1, tracing_mode="fake")(torch.randn(2, 3))
    assert [step.reason for step in lower_graph(graph, devices=["cuda"]).steps] == ["there is no target for cpu"]


def test_an_unused_input_is_not_touched():
    assert lower(lambda x, y: y + 1, torch.randn(2), torch.randn(3)).inputs[0] is None


def test_a_broken_rule_names_the_operator_and_the_users_line(monkeypatch):
    graph = make_fx(lambda x: -x, tracing_mode="fake")(torch.randn(2))
    list(graph.graph.nodes)[1].meta["stack_trace"] = '  File "model.py", line 7, in forward\n    return -x\n'
    monkeypatch.setitem(registry._RULES, "aten::neg.default", lambda b, x: 1 / 0)
    with pytest.raises(CompileError, match=r"(?s)lowering.*aten.neg.default at model.py:7: return -x"):
        lower_graph(graph)


def test_operators_with_rules_are_listed():
    assert {"aten::add.Tensor", "aten::index.Tensor", "stridewise::restride"} <= set(lowered_operators())


@pytest.mark.parametrize(
    "size",
    [
        lambda n: math.ceil(n / 3),
        lambda n: math.floor(n * 0.7),
        lambda n: round(n / 4),
        lambda n: torch.sym_int(torch.sym_sqrt(n) + torch.sym_float(n) ** 0.25),
        lambda n: torch.sym_int(torch.sym_max(n / 5, 2.5)),
        lambda n: 2 ** (n % 3) + (n & 6) + (n | 1),
        lambda n: torch.sym_ite(n > 9, n, n + n),
        lambda n: -(n // (3 - n * n)),
    ],
)
def test_sizes_that_the_host_computes(size):
    check(lambda x: x.new_ones(size(x.shape[0])), torch.ones(7), dynamic=True, then=[(torch.ones(22),)])
