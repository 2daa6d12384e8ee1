"""Calls that between them use every operator that stridewise generates, and the operands to make them with.

A case is one line of Python. Its operands are the names in `operands`, all made around a 4-d tensor `x`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F


@dataclass(frozen=True)
class Form:
    """The shape, dtype and layout of `x` on a CPU. A GPU gets `GPU_BATCHES` times the batch."""

    shape: tuple[int, int, int, int]
    dtype: torch.dtype = torch.float32
    order: tuple[int, int, int, int] = (0, 1, 2, 3)
    """The dimensions as they lie in memory, the slowest first."""


GPU_BATCHES = 16
FORMS = {
    "even": Form((4, 64, 64, 64)),
    "odd": Form((1, 12, 283, 311)),
    "short rows": Form((96, 256, 7, 6)),
    "channels last": Form((6, 36, 70, 70), order=(0, 2, 3, 1)),
    "transposed": Form((2, 8, 250, 260), order=(0, 1, 3, 2)),
    "float64": Form((4, 32, 64, 64), torch.float64),
    "bfloat16": Form((4, 64, 64, 64), torch.bfloat16),
}


def operands(form: Form, device: str) -> dict[str, Callable[[], object]]:
    n, c, h, w = shape = (form.shape[0] * (1 if device == "cpu" else GPU_BATCHES), *form.shape[1:])
    rows, width = n * c, h * w

    def normal(*sizes):
        return torch.randn(sizes, dtype=form.dtype, device=device)

    def below(limit, *sizes):
        return torch.randint(limit, sizes, device=device)

    def laid_out(values):
        return torch.empty_permuted(shape, form.order, dtype=values.dtype, device=device).copy_(values)

    def matrix():
        return normal(rows, width) if form.order[-1] == 3 else normal(width, rows).T

    def counted(stop, step=1):
        return torch.arange(0, stop, step, device=device)

    return {
        **{name: lambda size=size: size for name, size in zip("nchw", shape)},
        **dict.fromkeys("xyz", lambda: laid_out(normal(*shape))),
        "unit": lambda: laid_out(normal(*shape).sigmoid().clamp(0.01, 0.99)),
        "positive": lambda: laid_out(normal(*shape).exp()),
        "mask": lambda: laid_out(below(2, *shape) == 0),
        **dict.fromkeys("ij", lambda: laid_out(below(30, *shape) + 1)),
        **dict.fromkeys(["matrix", "other"], matrix),
        "volume": lambda: laid_out(normal(*shape)).unflatten(1, (2, -1)),
        "table": lambda: normal(rows * h, w),
        "points": lambda: normal(1000, w),
        **dict.fromkeys(["gain", "bias"], lambda: normal(c)),
        "filters": lambda: normal(c, c, 3, 3),
        "mixers": lambda: normal(2, w, w),
        "row": lambda: normal(w),
        "long_row": lambda: normal(width),
        "edges": lambda: normal(100).sort().values,
        "grid": lambda: normal(n, h, w, 2).tanh(),
        "grid3": lambda: normal(n, c // 2, h, w, 3).tanh(),
        "theta": lambda: normal(rows // 2, 2, 3),
        "channels": lambda: torch.randperm(c, device=device),
        "columns": lambda: torch.randperm(w, device=device),
        "any_channel": lambda: laid_out(below(c, *shape)),
        "any_column": lambda: laid_out(below(w, *shape)),
        "anywhere": lambda: torch.randperm(rows * width, device=device),
        "ids": lambda: below(rows * h, rows * h),
        "weights": lambda: normal(rows * h),
        "offsets": lambda: counted(rows * h, 20),
        "classes": lambda: below(width, rows),
        "pixel_classes": lambda: below(c, n, h, w),
        "labels": lambda: F.pad(below(w, rows * h, 2), (0, w - 2), value=-1),
    }


def each(template: str, *fillings: str) -> list[str]:
    """The template with each word of the fillings in place of its `{}`."""
    return [template.replace("{}", word) for filling in fillings for word in filling.split()]


ELEMENTWISE = [
    *each("x.{}()", "abs angle asinh atan ceil cos cosh deg2rad digamma erf erfc exp exp2 expm1 floor frac frexp i0"),
    *each("x.{}()", "isinf isnan isneginf isposinf lgamma nan_to_num neg rad2deg reciprocal relu round sgn sigmoid"),
    *each("x.{}()", "sign signbit sin sinc sinh tan tanh trunc clone half int logical_not"),
    *each("unit.{}()", "acos asin atanh erfinv logit"),
    *each("positive.{}()", "log log10 log1p log2 rsqrt sqrt lgamma"),
    *each("x.{}(y)", "add sub mul div true_divide floor_divide fmod remainder atan2 copysign fmax fmin hypot"),
    *each("x.{}(y)", "heaviside logaddexp logaddexp2 maximum minimum nextafter eq ne lt le gt ge"),
    *each("x.{}(y)", "logical_and logical_or logical_xor"),
    *each("x.{}(y, z)", "addcdiv addcmul lerp clamp"),
    *each("positive.{}", "pow(x) pow(1.7) pow(3) polygamma(1) polygamma(3) add(1).acosh() add(1).mvlgamma(3)"),
    *each("x.{}", "clamp_min(0) clamp_max(0) xlogy(positive) ldexp(i) masked_fill(mask,0) where(mask,y)"),
    *each("i {} j", "+ * // % & | ^ << >>"),
    *each("i.{}", "bitwise_not() bitwise_left_shift(j) bitwise_right_shift(j) pow(j) remainder(7) floor_divide(7)"),
    *each("F.{}(x)", "celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish silu"),
    *each("F.{}(x)", "softplus softshrink"),
    *each("special.{}(x)", "erfcx i0e i1 i1e log_ndtr modified_bessel_i0 modified_bessel_i1 spherical_bessel_j0"),
    *each("special.{}(unit)", "entr ndtri modified_bessel_k0 modified_bessel_k1"),
    *each("special.scaled_modified_bessel_{}(positive)", "k0 k1"),
    *each("torch.{}_like(x)", "zeros ones rand randn"),
    *each("x.clone().{}", "cauchy_() exponential_() geometric_(0.3) log_normal_() normal_() uniform_() random_(9)"),
    *each("x.clone().{}", "zero_() fill_(2) copy_(y)"),
    *each("x.new_{}", "zeros(x.shape) ones(x.shape) full(x.shape,2)"),
    "1 - x",
    "x * 1e9 % 6.28",
    "special.xlog1py(x, positive)",
    "F.gelu(x, approximate='tanh')",
    "F.threshold(x, 0.5, 0)",
    "F.dropout(x)",
    "torch.native_dropout(x, 0.1, True)",
    *each("torch._foreach_{}", "sin([x,y]) add([x,y],[y,z]) norm([x,y])"),
    "F.rrelu(x, training=True)",
    "unit.bernoulli()",
    "torch.full_like(x, 2)",
    "torch.randint_like(i, 1000)",
]

REDUCTIONS = [
    *each("x.sum({})", "() 0 1 2 3 (0,2,3) (2,3)"),
    *each("x.{}(1)", "mean prod amax amin argmax argmin max min var std nansum logsumexp count_nonzero"),
    *each("x.{}(3)", "mean prod amax argmax max var logsumexp"),
    *each("x.{}()", "mean max argmax var norm aminmax"),
    *each("mask.{}", "any() all(1) any(3) sum(3)"),
    *each("torch.{}(x, (0, 2, 3))", "var_mean std_mean"),
    *each("torch.linalg.vector_norm(x, {}, 3)", "1 2 3"),
    *each("x.{}(1)", "cumsum cumprod cummax cummin logcumsumexp softmax log_softmax"),
    *each("x.{}(3)", "cumsum cumprod cummax logcumsumexp softmax log_softmax"),
    "x.flatten().cumsum(0)",
    "x.dist(y)",
    "torch.ops.aten.norm.Scalar(x)",
    "x.renorm(2, 1, 1)",
    "matrix.trace()",
    *each("x.flatten().{}(y.flatten())", "dot vdot"),
    "matrix.mv(long_row)",
    "matrix[:, 0].addmv(matrix, long_row)",
    "matrix.addr(other[:, 0], long_row)",
    "torch.linalg.cross(x[:, :3], y[:, :3], dim=1)",
    *each("torch.cdist(points, points[:200], {})", "1 2 3"),
    "F.pdist(points)",
    "torch.isin(i, columns)",
    "torch.bucketize(x, edges)",
    "torch.searchsorted(edges, x)",
    *each("x.sort(dim={}, stable=True)", "1 3"),
    *each("i.{}.values", "sort() topk(2) kthvalue(2) median(-1)"),
    "x.histc(8, -2, 2)",
]

NORMS_AND_LOSSES = [
    "F.batch_norm(x, None, None, gain, bias, True)",
    "F.batch_norm(x, bias.detach(), gain.detach().abs(), gain, bias)",
    "F.instance_norm(x)",
    "F.group_norm(x, 4, gain, bias)",
    "F.layer_norm(x, [w], row, row)",
    "F.layer_norm(x, [c, h, w])",
    "F.rms_norm(x, [w], row)",
    "torch._weight_norm(table, weights[:, None], 0)",
    "F.prelu(x, gain)",
    "F.glu(x, 1)",
    *each("F.{}(x, y)", "mse_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits"),
    "F.soft_margin_loss(x, y.detach())",
    "F.binary_cross_entropy(unit, unit.detach())",
    *each("F.{}(matrix, classes)", "nll_loss cross_entropy multi_margin_loss"),
    *each("F.{}(x, pixel_classes)", "nll_loss cross_entropy"),
    "F.multilabel_margin_loss(table, labels)",
]

WINDOWS = [
    *each("F.max_pool2d(x, {})", "2 3,2,1 5,1,2 13,1,6 2,1,0,2"),
    *each("F.avg_pool2d(x, {})", "2 3,2,1 5,1,2 11,1,5"),
    *each("F.{}_pool3d(volume, 3, 2, 1)", "max avg"),
    *each("F.adaptive_avg_pool2d(x, {})", "5 (h-1,w-1)"),
    "F.adaptive_max_pool2d(x, 5)",
    *each("F.adaptive_{}_pool3d(volume, 5)", "max avg"),
    "F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape)",
    "F.max_unpool3d(*F.max_pool3d(volume, 2, return_indices=True), 2, output_size=volume.shape)",
    "F.unfold(x, 3, stride=2)",
    "F.fold(x.flatten(2), (h + 1, w + 1), 2)",
    "x.unfold(3, 3, 2).clone()",
    *each("F.interpolate(x, scale_factor=2, mode='{}')", "nearest bilinear bicubic"),
    *each("F.interpolate(x, (h + 9, w + 5), mode='{}')", "nearest nearest-exact bilinear bicubic"),
    *each("F.interpolate(x, scale_factor=0.4, mode='{}')", "nearest bilinear bicubic"),
    *each("F.interpolate(x.flatten(2), scale_factor=1.5, mode='{}')", "nearest nearest-exact linear"),
    *each("F.interpolate(volume, scale_factor=1.5, mode='{}')", "nearest nearest-exact trilinear"),
    *each("F.grid_sample(x, grid, '{}', align_corners=False)", "nearest bilinear bicubic"),
    "F.grid_sample(x, grid, 'bilinear', 'reflection', True)",
    "F.grid_sample(volume, grid3, align_corners=False)",
    "F.affine_grid(theta, (len(theta), 1, h, w), False)",
    *each("F.pad(x, (1, 2, 2, 1), '{}')", "constant reflect replicate circular"),
    *each("F.pad(x.flatten(2), (3, 4), '{}')", "reflect replicate"),
    *each("F.pad(volume, (1,) * 6, '{}')", "reflect replicate"),
]

MOVES = [
    *each("torch.{}([x, y], 1)", "cat stack"),
    *each("torch.{}([x, y], -1)", "cat stack"),
    *each("x.{}", "flip(1) flip(3) roll(3,1) roll(3,3) roll(3) rot90(1,(2,3)) repeat(1,1,1,2) tril() triu()"),
    *each("x.repeat_interleave(2, {})", "1 3"),
    *each("x.permute({}).contiguous()", "0,2,3,1 0,1,3,2 3,2,1,0"),
    *each("x[{}].clone()", ":,1 ...,1 ...,::2 ...,1:"),
    "x.diagonal(0, 2, 3).clone()",
    "x[..., 0].diag_embed()",
    "x.diagonal_scatter(y.diagonal(0, 2, 3), 0, 2, 3)",
    "x.select_scatter(y[..., 0], 3, 1)",
    "x.slice_scatter(y[..., ::2], 3, step=2)",
    "table.as_strided_scatter(row, [w], [2])",
    "torch.block_diag(points, points)",
    "F.pixel_shuffle(x, 2)",
    "F.pixel_unshuffle(x[..., : h // 2 * 2, : w // 2 * 2], 2)",
    "F.channel_shuffle(x, 4)",
    *each("torch.{}(x.numel(), device=x.device)", "arange zeros ones rand randn"),
    *each("torch.{}(0, 1, x.numel(), device=x.device)", "linspace logspace"),
    "torch.randint(1000, x.shape, device=x.device)",
    "torch.full(x.shape, 2.0, device=x.device)",
    "torch.eye(1000, device=x.device)",
]

INDEXING = [
    *each("x[{}]", ":,channels ...,columns"),
    *each("x.index_select({})", "1,channels 3,columns"),
    *each("x.gather({})", "1,any_channel 3,any_column"),
    *each("x.scatter({}, y)", "1,any_channel 3,any_column"),
    *each("x.scatter_add({}, y)", "1,any_channel 3,any_column"),
    *each("x.scatter_reduce(3, any_column, y, '{}')", "amax mean"),
    *each("x.{}(1, channels, y)", "index_add index_copy"),
    *each("x.{}(3, columns, y)", "index_add index_copy"),
    "x.index_fill(3, columns[::3], 0)",
    "x.index_reduce(1, channels, y, 'amax')",
    "table.index_put([ids], table, True)",
    "x.take(anywhere)",
    "x.put(anywhere, y)",
    "x.masked_scatter(mask, y)",
    "torch.nonzero_static(mask, size=1000)",
    "torch.repeat_interleave(torch.full_like(ids, 3), output_size=3 * len(ids))",
    "F.embedding(ids, table)",
    "F.embedding(ids, table.clone(), max_norm=1.0)",
    *each("F.embedding_bag(ids, table, offsets, mode='{}')", "sum mean max"),
    "F.embedding_bag(ids, table, offsets, mode='sum', per_sample_weights=weights)",
    "F.embedding_bag(ids.view(-1, h), table)",
]

PRODUCTS = [
    "table @ points[:50].T",
    "points.T @ points",
    "F.linear(table, points[:w], row)",
    "x @ y.mT",
    *each("z[0, 0, :, :1].{}(x[0], y[0].mT)", "baddbmm addbmm"),
    "F.bilinear(table, table, mixers)",
    *each("F.conv2d(x, filters, bias, {})", "1,1 2,1"),
    "F.conv2d(x, filters[:, :1], bias, groups=c)",
    *each("F.scaled_dot_product_attention(x, y, z, is_causal={})", "False True"),
]

KINDS = {
    "elementwise": ELEMENTWISE,
    "reductions": REDUCTIONS,
    "norms and losses": NORMS_AND_LOSSES,
    "windows": WINDOWS,
    "moves": MOVES,
    "indexing": INDEXING,
    "products": PRODUCTS,
}


def build(case: str, form: Form, device: str) -> tuple[Callable, list]:
    """The case as a function, and its arguments."""
    torch.manual_seed(0)
    names = compile(case, "<case>", "eval").co_names
    given = {name: make() for name, make in operands(form, device).items() if name in names}
    function = eval(f"lambda {', '.join(given)}: {case}", {"torch": torch, "F": F, "special": torch.special})
    return function, list(given.values())
