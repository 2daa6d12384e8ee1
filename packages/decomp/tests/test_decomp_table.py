"""Every entry of the table against eager, on inputs of several layouts."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from decomp_samples import FAMILIES, foreach_calls
from stridewise_decomp import decomposition_table, faithful_tracing

aten = torch.ops.aten
TABLE = decomposition_table(fallback_random=True)

# Eager has no kernel for these on a CPU. Tests below compare them with their CPU counterparts.
GPU_ONLY = {
    aten.cudnn_batch_norm.default,
    aten.cudnn_batch_norm_backward.default,
    aten.miopen_batch_norm.default,
    aten.miopen_batch_norm_backward.default,
    aten._fused_rms_norm_backward.default,
}
# These stay whole on a CPU.
ON_A_GPU = {aten.convolution.default, aten.convolution_backward.default}
# These only get a base without zero strides.
RESTRIDED = {aten.slice_scatter.default, aten.select_scatter.default, aten.diagonal_scatter.default}
# The other results of these are private to their backward pass.
ONLY_STATIC = {
    aten.isin.Tensor_Tensor,
    aten._trilinear.default,
    aten._pdist_forward.default,
    aten.nonzero_static.default,
}
ONE_PUBLIC_RESULT = {aten._embedding_bag.default, aten._embedding_bag_forward_only.default}


def foreach(t):
    return foreach_calls(t, [op for op in TABLE if op.name().startswith("aten::_foreach")])


def reversed_dims(x):
    order = list(reversed(range(x.ndim)))
    return x.permute(order).contiguous().permute(order)


def with_gaps(x):
    return reversed_dims(x.new_zeros([2 * n + 1 for n in x.shape]))[(slice(1, None, 2),) * x.ndim].copy_(x)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.ndim > 2 else reversed_dims(x)


LAYOUTS = [torch.clone, reversed_dims, with_gaps, channels_last]


class Maker:
    def __init__(self, layout, dtype):
        self.layout, self.dtype = layout, dtype
        torch.manual_seed(0)

    def __call__(self, *shape, low=-2.0, high=2.0):
        return self.layout(torch.empty(shape).uniform_(low, high).to(self.dtype))

    def indices(self, bound, *shape):
        return self.layout(torch.randint(bound, shape))


def tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def traced(operator, args, kwargs, mode):
    leaves, structure = tree_flatten((args, kwargs))

    def function(*given):
        given = iter(given)
        args, kwargs = tree_unflatten([next(given) if torch.is_tensor(x) else x for x in leaves], structure)
        return operator(*args, **kwargs)

    with faithful_tracing():
        return make_fx(function, TABLE, tracing_mode=mode)(*tensors(leaves))


def pairs(operator, actual, expected):
    found = list(zip(tensors(actual), tensors(expected), strict=True))
    return found[:1] if operator in ONE_PUBLIC_RESULT else found


def strides(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()]


def test_every_entry_has_a_sample():
    t = Maker(torch.clone, torch.float32)
    sampled = {operator for family in [*FAMILIES, foreach] for operator, _, _ in family(t)}
    assert TABLE.keys() - sampled - {aten.roll.default} == GPU_ONLY | ON_A_GPU


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_gpu_adds_the_bias_of_a_convolution_apart(layout, rank, transposed):
    shapes = (2, 4, *[5] * rank), (4, 4, *[2] * rank), (4,)
    operands = [layout(torch.randn(shape, device="cuda")) for shape in shapes]
    args = *operands, [2] * rank, [1] * rank, [1] * rank, transposed, [0] * rank, 1
    graph = traced(aten.convolution.default, args, {}, "fake")
    [convolution] = graph.graph.find_nodes(op="call_function", target=aten.convolution.default)
    assert convolution.args[2] is None
    assert_like_eager(aten.convolution.default, args, {}, graph(*operands))

    operands = layout(torch.randn_like(graph(*operands))), *operands[:2]
    for wanted in [True, True, True], [False, True, True], [False, False, True]:
        backward = *operands, [4], *args[3:], wanted
        *_, bias = traced(aten.convolution_backward.default, backward, {}, "fake")(*operands)
        torch.testing.assert_close(bias, aten.convolution_backward(*backward)[2])


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_gpu_embeds_patches_by_a_matmul(layout, rank, has_bias):
    def whole_numbers(*shape):
        return layout(torch.randint(-1, 2, shape, device="cuda").half())

    operands = whole_numbers(2, 3, *[9, 4, 7][:rank]), whole_numbers(5, 3, *[4, 2, 3][:rank])
    settings = [4, 2, 3][:rank], [0] * rank, [1] * rank, False, [0] * rank, 1
    args = *operands, whole_numbers(5) if has_bias else None, *settings
    graph = traced(aten.convolution.default, args, {}, "fake")
    assert not graph.graph.find_nodes(op="call_function", target=aten.convolution.default)
    result = graph(*filter(torch.is_tensor, args))
    assert_like_eager(aten.convolution.default, args, {}, result)

    operands = whole_numbers(*result.shape), *operands
    backward = *operands, [5], *settings, [has_bias, True, has_bias]
    gradients = traced(aten.convolution_backward.default, backward, {}, "fake")(*operands)
    torch.testing.assert_close(gradients[1], aten.convolution_backward(*backward)[1], rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize(("rows", "mode", "stays"), [(2**15, 0, True), (2**15, 1, False), (2**10, 0, False)])
def test_plain_sums_from_a_large_table_stay_with_aten_on_a_cpu(rows, mode, stays):
    operator = aten._embedding_bag_forward_only.default
    args = torch.randn(rows, 64), torch.randint(rows, (9,)), torch.tensor([0, 4]), False, mode
    assert bool(traced(operator, args, {}, "fake").graph.find_nodes(op="call_function", target=operator)) == stays


@pytest.mark.parametrize(("batch", "stays"), [(4096, True), (16, False)])
def test_a_large_bilinear_layer_stays_with_aten(batch, stays):
    operator, x = aten._trilinear.default, torch.randn(batch, 64)
    args = x, torch.randn(32, 64, 64), x, [1, 3], [0], [1, 2], [2, 3]
    assert bool(traced(operator, args, {}, "fake").graph.find_nodes(op="call_function", target=operator)) == stays


@pytest.mark.parametrize("padding", [-1, 7])
@pytest.mark.parametrize("by_frequency", [False, True])
def test_a_large_narrow_table_gets_wide_sums_only_for_the_rows_that_occur(padding, by_frequency):
    grad, indices = torch.randn(3, 40, 64).bfloat16(), torch.randint(30, (3, 40), dtype=torch.int32) * 7
    settings = 2**16, padding, by_frequency
    graph = traced(aten.embedding_dense_backward.default, (grad, indices, *settings), {}, "fake")
    values = [node.meta.get("val") for node in graph.graph.nodes]
    assert {x.dtype for x in values if torch.is_tensor(x) and x.numel() == 2**22} == {torch.bfloat16}
    expected = aten.embedding_dense_backward(grad.float(), indices, *settings).bfloat16()
    torch.testing.assert_close(graph(grad, indices), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_roll_is_traced_with_eagers_strides(layout):
    args = layout(torch.randn(3, 4, 2, 5)), [1, 2], [0, -1]
    graph = traced(aten.roll.default, args, {}, "fake")
    assert_like_eager(aten.roll.default, args, {}, graph(args[0]))
    assert strides(graph.graph.output_node().all_input_nodes[0].meta["val"]) == strides(torch.roll(*args))


def assert_like_eager(operator, args, kwargs, results):
    for actual, expected in pairs(operator, results, operator(*args, **kwargs)):
        torch.testing.assert_close(
            actual, expected, rtol=1e-4, atol=2e-5, equal_nan=True, msg=lambda m: f"{operator}: {m}"
        )
        assert strides(actual) == strides(expected), operator
        assert all(actual.untyped_storage() is not x.untyped_storage() for x in tensors(args)), operator


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", [*FAMILIES, foreach])
def test_entries_give_eagers_values_and_strides_in_new_memory(family, layout):
    for operator, args, kwargs in family(Maker(layout, torch.float32)):
        assert_like_eager(operator, args, kwargs, TABLE[operator](*args, **kwargs))


@pytest.mark.parametrize(("layout", "mode"), [(with_gaps, "fake"), (channels_last, "symbolic")])
@pytest.mark.parametrize("family", FAMILIES)
def test_traced_entries_do_too(family, layout, mode):
    first_calls = {call[0]: call for call in reversed(list(family(Maker(layout, torch.float32))))}
    for operator, args, kwargs in first_calls.values():
        graph = traced(operator, args, kwargs, mode)
        is_kept = any(node.target is operator for node in graph.graph.nodes)
        assert is_kept == (operator in RESTRIDED or (operator in ONLY_STATIC and mode == "symbolic")), operator
        assert_like_eager(operator, args, kwargs, graph(*tensors((args, kwargs))))


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_is_rounded_once(family):
    # These round in the middle, as their eager kernels do.
    twice = {aten.dist.default, aten._addmm_activation.default}
    for operator, args, kwargs in family(Maker(reversed_dims, torch.bfloat16)):
        actual = TABLE[operator](*args, **kwargs)
        if actual is NotImplemented or operator is aten.view_copy.dtype:
            continue
        wide_args = tree_map_only(torch.Tensor, lambda x: x.float() if x.dtype == torch.bfloat16 else x, args)
        wide = operator(*tree_map_only(torch.dtype, lambda _: torch.float32, wide_args), **kwargs)
        assert [x.dtype for x in tensors(actual)] == [x.dtype for x in tensors(operator(*args, **kwargs))], operator
        for ours, exact in pairs(operator, actual, wide):
            torch.testing.assert_close(
                ours.to(exact.dtype),
                exact,
                rtol=2**-8 * 1.01,
                atol=0.03 if operator in twice else 1e-5,
                equal_nan=True,
                msg=lambda m, op=operator: f"{op}: {m}",
            )


@pytest.mark.parametrize("library", ["cudnn", "miopen"])
def test_library_batch_norms_match_the_native_one(library):
    t = Maker(torch.clone, torch.float32)
    x, grad, weight, bias = t(3, 4, 5), t(3, 4, 5), t(4), t(4)
    forward, backward = (TABLE[getattr(aten, f"{library}_batch_norm{way}").default] for way in ("", "_backward"))
    result, mean, rstd, *reserve = forward(x, weight, bias, None, None, True, 0.1, 1e-5)
    torch.testing.assert_close(
        (result, mean, rstd), aten.native_batch_norm(x, weight, bias, None, None, True, 0.1, 1e-5)
    )
    expected = aten.native_batch_norm_backward(grad, x, weight, None, None, mean, rstd, True, 1e-5, [True] * 3)
    torch.testing.assert_close(backward(x, grad, weight, None, None, mean, rstd, 1e-5, *reserve), expected)


def test_rms_norm_gradient_matches_autograd():
    x, weight, grad = (
        torch.randn(3, 4, 5, requires_grad=True),
        torch.randn(5, requires_grad=True),
        torch.randn(3, 4, 5),
    )
    result, rstd = aten._fused_rms_norm(x, [5], weight, 1e-5)
    actual = TABLE[aten._fused_rms_norm_backward.default](grad, x, [5], rstd, weight, [True, True])
    torch.testing.assert_close(actual, torch.autograd.grad(result, (x, weight), grad))


@pytest.mark.parametrize("target", [-1, 5])
def test_a_class_out_of_range_is_refused(target):
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        TABLE[aten.nll_loss_forward.default](torch.randn(2, 5), torch.tensor([0, target]), None, 1, -100)


def test_binary_cross_entropy_refuses_what_is_no_probability():
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        TABLE[aten.binary_cross_entropy.default](torch.tensor([0.5, 1.5]), torch.ones(2))


def test_complex_operators_stay_whole():
    x = torch.randn(4, dtype=torch.complex64)
    assert TABLE[aten.dot.default](x, x) is NotImplemented
