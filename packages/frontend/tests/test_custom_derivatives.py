"""An `autograd.Function` keeps its own derivatives inside `torch.func`'s transforms and in forward mode."""

import subprocess
import sys

import pytest
import torch
from torch._dynamo.exc import Unsupported
from torch.autograd import forward_ad
from torch.func import functional_call, grad, jacrev, jvp, vjp, vmap
from torch.utils.checkpoint import checkpoint


class Surrogate(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


class WithTangent(Surrogate):
    @staticmethod
    def jvp(ctx, tangent):
        return tangent * 5


@pytest.fixture(autouse=True)
def forget_skipped_frames():
    """All transforms share their wrappers' code, which Dynamo skips once it has broken a graph there."""
    yield
    torch._dynamo.reset()


def loss(x):
    return Surrogate.apply(x).sin().sum()


def tangent_of_a_dual(x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(WithTangent.apply(forward_ad.make_dual(x, x))).tangent


def grad_by_the_cotangent(pull_back, cotangent):
    return grad(lambda v: pull_back(v)[0].sin().sum())(cotangent)


NESTED = {
    "vmap-of-grad": vmap(grad(loss)),
    "grad-of-vmap": grad(lambda x: vmap(loss)(x).sum()),
    "grad-of-grad": grad(lambda x: grad(loss)(x).sum()),
    "grad-of-vjp": lambda x: grad_by_the_cotangent(vjp(Surrogate.apply, x)[1], x),
    "jvp-of-vjp": lambda x: jvp(vjp(Surrogate.apply, x)[1], (x,), (x,)),
    "jvp": lambda x: jvp(WithTangent.apply, (x,), (x,)),
    "dual": tangent_of_a_dual,
}


@pytest.mark.parametrize("function", [grad(loss), jacrev(loss), vmap(loss)], ids=["grad", "jacrev", "vmap"])
def test_one_derivative_or_none_is_compiled_whole(check, function):
    check(function, (torch.randn(3, 4),), native=False)


@pytest.mark.parametrize("case", NESTED)
def test_nested_and_forward_derivatives(case):
    x = torch.randn(3, 4)
    torch.testing.assert_close(torch.compile(NESTED[case], backend="stridewise")(x), NESTED[case](x))


@pytest.mark.parametrize("function", [vmap(loss), grad(loss)], ids=["vmap", "grad"])
def test_backward_through_a_transform(function):
    x = torch.randn(3, 4, requires_grad=True)
    actual, expected = (
        torch.autograd.grad(f(x).sum(), x) for f in (torch.compile(function, backend="stridewise"), function)
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("before", [lambda x: x, lambda x: x * 2], ids=["input", "computed"])
def test_a_weight_that_reaches_backward_by_the_cotangent(before):
    x, weight = torch.randn(4), torch.randn(4, requires_grad=True)

    def penalty(x):
        return grad(lambda x: (Surrogate.apply(before(x)) * weight).sum())(x).square().sum()

    actual, expected = (
        torch.autograd.grad(f(x), weight) for f in (torch.compile(penalty, backend="stridewise"), penalty)
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("compiled", ["vjp", "pull-back"])
@pytest.mark.parametrize("function", [torch.sin, Surrogate.apply], ids=["sin", "surrogate"])
def test_a_pull_back_that_enters_or_leaves_the_graph(function, compiled):
    x, cotangent = torch.randn(4), torch.randn(4, requires_grad=True)

    def results(compiled):
        halves = {"vjp": lambda x: vjp(function, x)[1], "pull-back": lambda pull_back, v: pull_back(v)[0] * v}
        if compiled:
            halves[compiled] = torch.compile(halves[compiled], backend="stridewise")
        y = halves["pull-back"](halves["vjp"](x), cotangent)
        return y, torch.autograd.grad(y.sum(), cotangent)

    torch.testing.assert_close(results(compiled), results(None))


def test_a_pull_back_in_a_checkpoint_of_the_same_graph(check):
    def function(x):
        y, pull_back = vjp(torch.sin, x)
        return checkpoint(lambda v: pull_back(v)[0], y, use_reentrant=False)

    check(function, (torch.randn(4, requires_grad=True),), native=False)


def test_a_weight_that_only_backward_reads():
    x, weight = torch.randn(4), torch.randn(4, requires_grad=True)

    class Scaled(Surrogate):
        @staticmethod
        def backward(ctx, gradient):
            return gradient * weight

    function = grad(lambda x: (Scaled.apply(x) * x).sum())
    actual, expected = (
        torch.autograd.grad((f(x) + weight).square().sum(), weight)
        for f in (torch.compile(function, backend="stridewise"), function)
    )
    torch.testing.assert_close(actual, expected)


def test_a_modules_replaced_parameters_do_not_break_the_graph():
    layer, x = torch.nn.Linear(4, 4), torch.randn(4)
    weights = {name: weight.detach() for name, weight in layer.named_parameters()}
    function = grad(lambda weights: loss(functional_call(layer, weights, x)))
    compiled = torch.compile(function, backend="stridewise", fullgraph=True)
    torch.testing.assert_close(compiled(weights), function(weights))


def test_its_own_rule_for_vmap():
    class OverTheBatch(Surrogate):
        generate_vmap_rule = False

        @staticmethod
        def vmap(info, dims, x):
            return x / x.norm(), dims[0]

    function, x = vmap(lambda x: OverTheBatch.apply(x) + 1), torch.randn(3, 4)
    torch.testing.assert_close(torch.compile(function, backend="stridewise")(x), function(x))


def assert_eagers_gradient(function):
    """At 0 a root has no derivative, so a gradient of zero there gives NaN."""
    x = torch.arange(4.0, requires_grad=True)
    actual, expected = (
        torch.autograd.grad(f(x).sum(), x) for f in (torch.compile(function, backend="stridewise"), function)
    )
    torch.testing.assert_close(actual, expected, equal_nan=True)


class SquareAndRoot(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, has_root_a_gradient):
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x)
        square, root = x * x, x.sqrt()
        if not has_root_a_gradient:
            ctx.mark_non_differentiable(root)
        return square, root

    @staticmethod
    def backward(ctx, of_square, of_root):
        (x,) = ctx.saved_tensors
        return 2 * x * of_square + (0 if of_root is None else of_root / (2 * x.sqrt())), None


@pytest.mark.parametrize("has_root_a_gradient", [True, False])
def test_an_unused_result_has_no_gradient(has_root_a_gradient):
    assert_eagers_gradient(lambda x: SquareAndRoot.apply(x, has_root_a_gradient)[0] + 1)


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x)
        return x.sqrt()

    @staticmethod
    def backward(ctx, gradient):
        return None if gradient is None else gradient / (2 * ctx.saved_tensors[0].sqrt())


class AddConstant(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, constant):
        return x + constant

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


@torch.library.custom_op("derivatives_test::add_constant", mutates_args=())
def add_constant(x: torch.Tensor, constant: torch.Tensor) -> torch.Tensor:
    return x + constant


add_constant.register_fake(torch.add)
add_constant.register_autograd(AddConstant.backward)


@torch.compiler.allow_in_graph
def add_unseen(x, constant):
    return AddConstant.apply(x, constant)


@torch.compiler.allow_in_graph
class AddUnseen(AddConstant):
    pass


@pytest.mark.parametrize(
    "add",
    [AddConstant.apply, add_constant, add_unseen, AddUnseen.apply],
    ids=["function", "operator", "allowed call", "allowed function"],
)
def test_a_gradient_that_the_next_backward_withholds(add):
    assert_eagers_gradient(lambda x: add(x, Root.apply(x) * 2))


class WithPenalty(torch.autograd.Function):
    """Adds a gradient of its own, as an auxiliary loss does."""

    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient + 10)


@pytest.mark.parametrize("add", [AddConstant.apply, add_constant, add_unseen], ids=["function", "operator", "call"])
def test_what_made_an_input_runs_though_its_gradient_is_withheld(add):
    compiled = torch.compile(lambda x, y: add(x, y * 2).t(), backend="stridewise", fullgraph=True)
    x = torch.ones(2, 3, requires_grad=True)
    compiled(x, WithPenalty.apply(x)).sum().backward()
    assert x.grad.eq(11).all()


@pytest.mark.parametrize("read", [torch.detach, torch.ones_like, lambda y: torch.ones(3).type_as(y)])
def test_what_made_an_input_does_not_run_if_no_gradient_leads_to_it(read):
    compiled = torch.compile(lambda x, y: add_constant(x, read(y)), backend="stridewise", fullgraph=True)
    x = torch.ones(3, requires_grad=True)
    compiled(x, WithPenalty.apply(x)).sum().backward()
    assert x.grad.eq(1).all()


@pytest.mark.parametrize("other", [lambda x, y: y[1:], AddConstant.apply], ids=["view", "withheld"])
def test_what_made_an_input_does_not_run_if_only_an_unused_result_leads_to_it(other):
    compiled = torch.compile(lambda x, y: (x + y.detach(), other(x, y)), backend="stridewise", fullgraph=True)
    x = torch.ones(3, requires_grad=True)
    compiled(x, WithPenalty.apply(x))[0].sum().backward()
    assert x.grad.eq(1).all()


def test_an_input_is_not_reached_through_a_view_that_only_the_first_call_had():
    compiled = torch.compile(lambda base, row: base.detach() + row, backend="stridewise", fullgraph=True)
    x = torch.ones(2, 3, requires_grad=True)
    compiled(base := WithPenalty.apply(x), base[0])
    compiled(base, x[0] * 1).sum().backward()
    assert x.grad.tolist() == [[2] * 3, [0] * 3]


def test_an_integer_result_has_no_gradient():
    class SquareAndFloor(SquareAndRoot):
        @staticmethod
        def forward(ctx, x, _):
            setattr(ctx, "materialize_grads", False)  # noqa: B010
            ctx.save_for_backward(x)
            return x * x, x.long()

    assert_eagers_gradient(lambda x: SquareAndFloor.apply(x, None)[0] + 1)


def test_a_mask_whose_gradient_is_not_read_does_not_break_the_graph(check):
    class RootAndMask(Root):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_non_differentiable(mask := x > 1.5)
            return Root.forward(ctx, x), mask

        @staticmethod
        def backward(ctx, gradient, of_mask):
            return gradient / (2 * ctx.saved_tensors[0].sqrt())

    check(lambda x: torch.mul(*RootAndMask.apply(x)), ((torch.rand(4) + 1).requires_grad_(),), native=False)


def test_one_tensor_that_is_given_twice():
    assert_eagers_gradient(lambda x: AddConstant.apply(x, x) * 2)


IMPORTS_US_LATE = """
import torch

class Add(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, y: x + y)
    backward = staticmethod(lambda ctx, gradient: (gradient, gradient))

def backend(graph, inputs):
    import stridewise
    return stridewise.backend(graph, inputs)

x = torch.ones((), requires_grad=True)
function = lambda x: Add.apply(x, x) + 1
"""


def test_one_tensor_that_was_given_twice_before_we_were_imported():
    program = IMPORTS_US_LATE + "torch.compile(function, backend=backend)(x).backward(); print(x.grad.item())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["2.0"]


def test_a_cond_gives_zeros_as_it_does_in_eager():
    assert_eagers_gradient(
        lambda x: torch.cond(x.sum() > 0, lambda x: SquareAndRoot.apply(x, True)[0] + 1, torch.sin, (x,))
    )


def test_gradients_that_always_arrive_do_not_break_the_graph(check):
    def function(x):
        return AddConstant.apply(Root.apply(Root.apply(add_constant(x, x * 2))), x)

    check(function, ((torch.rand(4) + 1).requires_grad_(),), native=False)


def test_asking_for_zeros_does_not_break_the_graph(check):
    class WithZeros(SquareAndRoot):
        @staticmethod
        def forward(ctx, x, has_root_a_gradient):
            results = SquareAndRoot.forward(ctx, x, has_root_a_gradient)
            ctx.set_materialize_grads(True)
            return results

    check(lambda x: WithZeros.apply(x, True)[0] + 1, ((torch.rand(4) + 1).requires_grad_(),), native=False)


def test_a_dual_input_after_a_plain_one():
    compiled, x = torch.compile(lambda x: WithTangent.apply(x) + 1, backend="stridewise"), torch.randn(4)
    compiled(x)
    with forward_ad.dual_level():
        torch.testing.assert_close(forward_ad.unpack_dual(compiled(forward_ad.make_dual(x, x))).tangent, x * 5)


def test_a_whole_graph_is_refused_by_name():
    with pytest.raises(Unsupported, match="lose the derivatives that Surrogate defines"):
        torch.compile(vmap(grad(loss)), backend="stridewise", fullgraph=True)(torch.randn(3, 4))


def test_compiling_ahead_is_refused_by_name():
    with torch._dynamo.config.patch(enable_aot_compile=True), pytest.raises(NotImplementedError, match="of Surrogate"):
        compiled = torch.compile(lambda x: grad(loss)(x), backend="stridewise", fullgraph=True)
        compiled.aot_compile(((torch.randn(4),), {}))


@pytest.mark.parametrize(
    "function", [lambda x: SquareAndRoot.apply(x, True)[0], lambda x: AddConstant.apply(x, Root.apply(x))]
)
def test_compiling_ahead_does_not_ignore_missing_gradients(function):
    with torch._dynamo.config.patch(enable_aot_compile=True), pytest.raises(NotImplementedError, match=r"in \w*Root"):
        compiled = torch.compile(function, backend="stridewise", fullgraph=True)
        compiled.aot_compile(((torch.rand(4, requires_grad=True),), {}))


def test_compiling_ahead_refuses_one_tensor_that_is_given_twice():
    refusal = pytest.raises((NotImplementedError, Unsupported), match=r"AddConstant is given twice|duplicate tensor")
    with torch._dynamo.config.patch(enable_aot_compile=True), refusal:
        compiled = torch.compile(lambda x: AddConstant.apply(x, x), backend="stridewise", fullgraph=True)
        compiled.aot_compile(((torch.rand(4, requires_grad=True),), {}))


def test_compiling_ahead_refuses_a_function_that_was_traced_before_we_were_imported():
    program = IMPORTS_US_LATE + (
        "torch._dynamo.config.enable_aot_compile = True\n"
        "torch.compile(function, backend=backend, fullgraph=True).aot_compile(((x,), {}))"
    )
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False).stderr
    assert "import stridewise before aot_compile" in errors or "duplicate tensor" in errors
