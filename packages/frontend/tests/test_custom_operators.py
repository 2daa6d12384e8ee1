"""Operators that the compiler cannot see into get eager's arguments, in eager's order."""

import warnings

import pytest
import torch

import stridewise
from against_eager import trainable

seen = []


@torch.library.custom_op("stridewise_tests::strides_of", mutates_args=[])
def strides_of(x: torch.Tensor) -> torch.Tensor:
    return torch.tensor(x.stride(), device=x.device)


@torch.library.custom_op("stridewise_tests::flat_sum", mutates_args=[], tags=[torch.Tag.needs_contiguous_strides])
def flat_sum(x: torch.Tensor) -> torch.Tensor:
    return x.view(-1).cumsum(0)


@torch.library.custom_op("stridewise_tests::accumulate", mutates_args=["totals", "count"])
def accumulate(totals: list[torch.Tensor], count: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor:
    for total in totals:
        total.add_(x)
    if count is not None:
        count.add_(1)
    return x * 2


@torch.library.custom_op("stridewise_tests::positives", mutates_args=[])
def positives(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


@torch.library.custom_op("stridewise_tests::record", mutates_args=[])
def record(x: torch.Tensor, label: str) -> None:
    seen.append((label, x))


@torch.library.custom_op("stridewise_tests::cube", mutates_args=[])
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


strides_of.register_fake(lambda x: x.new_empty(x.ndim, dtype=torch.int64))
flat_sum.register_fake(lambda x: x.new_empty(x.numel()))
accumulate.register_fake(lambda totals, count, x: torch.empty_like(x))
positives.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))
record.register_fake(lambda x, label: None)
record.register_effect(torch._library.effects.EffectType.ORDERED)
cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda context, grad: 3 * grad * context.saved_tensors[0] ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def test_an_operator_sees_eagers_strides(check):
    def function(x):
        return strides_of(x.t() + 1), strides_of((x * 2)[:, ::2]), strides_of(x.t().softmax(0))

    check(function, (torch.randn(4, 1001),), native=False)


def test_an_operator_that_asks_for_contiguous_strides_gets_them(check):
    x = torch.randn(3, 4, device=check.device)
    torch.testing.assert_close(check.compile(lambda x: flat_sum(x.t() + 1))(x), flat_sum((x.t() + 1).contiguous()))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_mutating_operator_writes_views_of_inputs_and_of_intermediates(check, dynamic):
    def function(state, count, x):
        scratch = state * 2
        doubled = accumulate([state[1], scratch[2], scratch.t()[:, 0]], count, x)
        return accumulate([scratch[1:]], None, doubled) + scratch

    pool = torch.randn(30)
    calls = [(pool[at : at + 12].view(3, 4), torch.zeros(()), torch.randn(4)) for at in (2, 15)]
    check(function, *calls, dynamic=dynamic, native=False)


def test_a_result_whose_size_depends_on_data(check):
    check(lambda x: positives(x - 1).sqrt(), (torch.randn(20),), (torch.zeros(20),), native=False)


def test_effects_keep_their_order_and_their_arguments(check):
    def function(x):
        record(x + 1, "first")
        record(x * 3, "second")
        return x - 1

    seen.clear()
    compiled = check.compile(function)
    for value in 1.0, 2.0:
        compiled(torch.full((2,), value, device=check.device))
    assert [(label, x[0].item()) for label, x in seen] == [("first", 2), ("second", 3), ("first", 3), ("second", 6)]


def test_an_operators_own_gradient(check):
    check(lambda x: cube(x.sin()) + x, (trainable(5),), native=False)


def test_an_operator_that_only_checks_still_raises(check):
    refused = torch.linalg.LinAlgError, (torch.zeros(2, 2),)
    check(lambda x: torch.linalg.inv(x * 2) + 1, (torch.eye(2) + 0.25,), native=False, refused=refused)


def test_it_does_so_in_a_branch_and_in_training(check):
    def function(x):
        return torch.cond(x.sum() >= 0, lambda x: torch.linalg.inv(x * 2).contiguous(), lambda x: x.sin(), (x,))

    regular, singular = (torch.eye(2) + 0.25).requires_grad_(), torch.zeros(2, 2, requires_grad=True)
    check(function, (regular,), native=False, refused=(torch.linalg.LinAlgError, (singular,)))


def test_an_assertion_on_a_tensor(check):
    def function(x):
        torch._assert_async((x > 0).all(), "not all are positive")
        return x.log()

    on_cpu = check.device == "cpu"  # on a GPU it stays ATen's device assertion, so that the host need not wait
    check(function, (torch.rand(5) + 1,), native=on_cpu, refused=(RuntimeError, (torch.zeros(5),)))


def test_complex_tensors_with_their_views_and_mutation(check):
    def function(z, x):
        z[1:].mul_(1j)
        spectrum = torch.fft.fft2(x.t() * 2)
        return z.conj().imag + 1, spectrum.abs().flatten() + 1, spectrum.flatten(), torch.view_as_complex(x + 1) * z

    check(function, (torch.randn(3, dtype=torch.complex64), torch.randn(3, 2)), native=False)


def test_an_input_with_a_lazy_sign(check):
    z = torch.randn(4, dtype=torch.complex64, device=check.device).conj()
    torch.testing.assert_close(check.compile(lambda x, z: (x + 1, z * 2))(z.imag, z), (z.imag + 1, z * 2))


@torch.library.custom_op("stridewise_tests::swish", mutates_args=[])
def swish(x: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.silu(x)


def test_an_operator_with_a_decomposition_fuses(check, monkeypatch):
    monkeypatch.setattr("stridewise_decomp.table._USERS", {})
    swish.register_fake(torch.empty_like)
    stridewise.register_decomposition(swish)(lambda x: x * x.sigmoid())
    check(lambda x: swish(x + 1) * 2, (torch.randn(5, 7).t(),))


def test_torch_warns_once_of_an_operator_that_returns_an_undeclared_alias():
    with torch.library._scoped_library("stridewise_aliasing", "FRAGMENT") as library:
        library.define("flat(Tensor x) -> Tensor")
        library.impl("flat", lambda x: x.view(-1), "CPU")
        library.impl("flat", lambda x: x.new_empty(x.numel()), "Meta")
        compiled = torch.compile(lambda x: torch.ops.stridewise_aliasing.flat(x) + 1, backend="stridewise")
        with torch._functorch.config.patch(error_on_custom_op_aliasing=False):  # it is on wherever CI is set
            with pytest.warns(UserWarning, match="stridewise_aliasing::flat.*alias"):
                compiled(torch.ones(2, 3))
            with warnings.catch_warnings(action="error"):
                assert compiled(torch.ones(2, 3)).tolist() == [2] * 6
