"""Convolutions and their gradients. Each carries the library's call, for a target that leaves it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from stridewise_ir import Call, Convolution, Op, Product, View

from .._torch import aten, convolutions_allow_tf32
from ..builder import Builder, read
from ..calls import lower_call
from ..registry import Unsupported, lowers
from .products import _REASON, _check_plain


def _form(operands: Sequence[View], settings: Sequence[Any]) -> Convolution:
    stride, padding, dilation, transposed, output_padding, groups = settings
    sides = len(operands[0].shape) - 2
    if sides not in (1, 2) or any(len(x.shape) != sides + 2 for x in operands):
        raise Unsupported("the library computes 3-d convolutions")
    if not all(isinstance(n, int) for n in (*stride, *padding, *dilation, *output_padding, groups)):
        raise Unsupported("its stride, padding or groups are not fixed")
    stride, padding, dilation = ((values[0], values[-1])[:sides] for values in (stride, padding, dilation))
    is_too_long = transposed and any(n >= max(pair) for n, *pair in zip([*output_padding] * 2, stride, dilation))
    if min(*stride, *dilation) < 1 or min((*padding, *output_padding)) < 0 or is_too_long:
        raise Unsupported("eager refuses its settings")
    return Convolution(stride, padding, dilation, groups, "transposed" if transposed else "forward")


@lowers(aten.convolution.default)
def convolution(b: Builder, x: View, weight: View, bias: View | None, *settings: Any) -> View:
    form = _form([x, weight], settings)
    _check_plain([x, weight] if bias is None else [x, weight, bias])
    channels = weight.shape[0] if form.kind == "transposed" else weight.shape[1] * form.groups
    sizes = [(x.shape[1], channels), *([] if bias is None else [(bias.shape[0], b.shape[1])])]
    if any(isinstance(a - b, int) and a != b for a, b in sizes):
        raise Unsupported("eager refuses its shapes")
    args, origins = (x, weight, bias, *settings), b.draft.origins
    # Only for the plain 2-d ones are layouts chosen to suit the library.
    is_plain = form.kind == "forward" and len(form.stride) == 2
    result: View = b.results[0].whole if is_plain else lower_call(b.draft, b.node, args, {}, _REASON)
    position = len(b.draft.steps)
    library = Call("torch.convolution", args, results=result.buffer, reason=_REASON, origins=origins)
    if bias is not None:
        strides = 0, bias.strides[0], *(0 for _ in form.stride)
        bias = View(bias.buffer, result.shape, strides, bias.offset, bias.dtype)
    allows_tf32 = convolutions_allow_tf32()
    b.draft.steps.append(Product(form, (x, weight), result, library, bias, allows_tf32=allows_tf32, origins=origins))
    if not is_plain:
        b.decompose_last_call(position)
    return result


@lowers(aten.convolution_backward.default)
def convolution_backward(b: Builder, grad: View, x: View, weight: View, *arguments: Any) -> list[View | None]:
    """The library gives all three gradients in one call."""
    bias_shape, *settings, _ = arguments
    form = _form([grad, x, weight], settings)
    _check_plain([grad, x, weight])
    results: list[View | None] = lower_call(b.draft, b.node, (grad, x, weight, *arguments), {}, _REASON)
    position = len(b.draft.steps)

    def add(number: int, kind: Any, *operands: View) -> None:
        if (result := results[number]) is not None:
            args = grad, x, weight, bias_shape, *settings, [n == number for n in range(3)]
            buffers = [result.buffer if n == number else None for n in range(3)]
            function, origins = "torch.ops.aten.convolution_backward.default", b.draft.origins
            call = Call(function, args, results=buffers, reason=_REASON, origins=origins)
            b.draft.steps.append(Product(replace(form, kind=kind), operands, result, call, origins=origins))

    if form.kind == "forward":
        add(0, "transposed", grad, weight)
        add(1, "weight_gradient", x, grad)
    else:
        add(0, "forward", grad, weight)
        add(1, "weight_gradient", grad, x)
    if results[2] is not None:
        images, _, *sides = grad.shape
        b.fill(results[2], lambda at: b.reduce(Op.ADD, [images, *sides], lambda i: read(grad, [i[0], *at, *i[1:]])))
    b.decompose_last_call(position)
    return results
