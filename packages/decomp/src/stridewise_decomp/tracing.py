"""Undoes what torch does to an operator before a table of decompositions is consulted.

Tracers expand some operators by Python kernels, ahead of autograd. Those that differ from ATen's are
set aside or replaced.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from stridewise_decomp._torch import (
    aten,
    early_expansion,
    expanded_early,
    in_composite_kernel,
    may_be_differentiated,
    memory_format_of,
    never_dead,
    with_fake_kernel,
    without_onednn,
)
from stridewise_decomp.layouts import tensors_in
from stridewise_decomp.recurrent import AS_LOOPS
from stridewise_decomp.rules.common import cast, require, widen
from stridewise_decomp.rules.resizing import CUBIC, LINEAR, NEAREST, NEAREST_EXACT, gradient_of

_RESIZES = (*NEAREST, *NEAREST_EXACT, *LINEAR, *CUBIC)
_ANTIALIASED = aten._upsample_bilinear2d_aa, aten._upsample_bicubic2d_aa
_KEEP_THE_FORMAT = (*LINEAR, aten.upsample_nearest2d, aten._upsample_nearest_exact2d)
_RECURRENT = aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu


@contextmanager
def faithful_tracing(*, standalone: bool = False) -> Iterator[None]:
    """Trace inside this, so that the graph means what eager does. A `standalone` one will run without ATen."""
    with ExitStack() as stack:
        for operator, expansion in (_EXPANSIONS | AS_LOOPS if standalone else _EXPANSIONS).items():
            stack.enter_context(expanded_early(operator, expansion))
        stack.enter_context(faithful_resizing())
        stack.enter_context(with_fake_kernel(aten.multilabel_margin_loss_backward.default, _gradient_of_margins))
        # The check that raises on a singular matrix has no result, so 2.11 drops it, and later versions do in a `cond`.
        stack.enter_context(never_dead(aten._linalg_check_errors.default))
        yield


@contextmanager
def faithful_resizing() -> Iterator[None]:
    """Torch's expansions differ beside an infinity, for bytes, and where a scale leaves the size unchanged."""
    with ExitStack() as stack:
        for operator in _RESIZES:
            stack.enter_context(expanded_early(operator.default, None))
            stack.enter_context(expanded_early(operator.vec, functools.partial(_resize, operator.default)))
        for operator in (*_RESIZES, *_ANTIALIASED):
            fake = functools.partial(_gradient_of_resize, operator in _KEEP_THE_FORMAT)
            stack.enter_context(with_fake_kernel(gradient_of(operator), fake))
        for operator in (*NEAREST, *NEAREST_EXACT):
            stack.enter_context(with_fake_kernel(operator.default, _resized))
        yield


def _resize(operator: Any, x: Tensor, size: Sequence[int] | None, *settings: Any) -> Any:
    """ATen's own way from scales to a size would fix the symbolic sizes."""
    *flags, scales = settings
    if size is None:
        size = [n * int(s) if s == int(s) else torch.sym_int(n * s) for n, s in zip(x.shape[2:], scales, strict=True)]
    return operator(x, size, *flags, *(scales or ()))


def _resized(x: Tensor, size: Sequence[int], *settings: Any) -> Tensor:
    """ATen's fake kernels for `nearest` fail on a batch that is empty, or may be."""
    torch._check(x.ndim == len(size) + 2, lambda: f"interpolate got {x.ndim - 2} sides, and {len(size)} new sizes")
    for n in (*x.shape[1:], *size):
        torch._check(n > 0, lambda: f"interpolate takes only sizes greater than 0, not {x.shape[1:]} and {size}")
    is_planar = x.is_cuda and x.ndim == 4 and x.shape[1] < 4
    layout = torch.contiguous_format if is_planar else memory_format_of(x)
    return torch.empty((*x.shape[:2], *size), dtype=x.dtype, device=x.device, memory_format=layout)


def _gradient_of_resize(
    keeps_format: bool, grad: Tensor, size: Sequence[int], old: Sequence[int], *settings: Any
) -> Tensor:
    """Most of ATen's fake kernels for these take no symbolic sizes."""
    layout = memory_format_of(grad) if keeps_format else torch.contiguous_format
    return torch.empty(old, dtype=grad.dtype, device=grad.device, memory_format=layout)


def _gradient_of_margins(grad: Tensor, x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _gradient_of_cumprod(grad: Tensor, x: Tensor, dim: int, products: Tensor) -> Any:
    """In linear time, as in eager. While traced, 2.11 takes a slice for each position, to allow a second derivative."""
    if x.is_complex() or x.ndim == 0 or guard_or_false(x.shape[dim] == 1) or may_be_differentiated():
        return in_composite_kernel(aten.cumprod_backward.default, grad, x, dim, products)
    grad, wide = widen(grad), widen(x)
    zeros = (x == 0).cumsum(dim, dtype=torch.int32)
    is_first_zero = (zeros == 1) & (x == 0)
    before = (grad * products).masked_fill(zeros != 0, 0).flip(dim).cumsum(dim).flip(dim) / wide
    at_zero = (wide.masked_fill(is_first_zero, 1).cumprod(dim) * grad).masked_fill(zeros != 1, 0).sum(dim, True)
    return cast(torch.where(zeros == 0, before, torch.where(is_first_zero, at_zero, 0)), x.dtype)


def _dropout(x: Tensor, p: float, train: bool) -> Any:
    """One that is off returns its argument, which 2.11 copies."""
    is_off = 0 <= p <= 1 and (not train or p == 0)
    return x if is_off else aten.native_dropout(x, p, True)[0]


def _one_hot(classes: Tensor, num_classes: int = -1) -> Tensor:
    """While it is traced, 2.11 does not check the classes, and later versions take any dtype."""
    count = classes.max().item() + 1 if num_classes == -1 else num_classes
    require(classes.new_full((), classes.dtype == torch.int64).bool(), "one_hot takes only classes of dtype int64")
    require((classes >= 0) & (classes < count), "one_hot takes only classes from 0 to num_classes - 1")
    return (classes.unsqueeze(-1) == torch.arange(count, device=classes.device)).long()


def _layer_by_layer(expansion: Callable[..., Any], is_packed: bool, x: Tensor, *arguments: Any) -> Any:
    """Torch's expansion of a recurrent network leaves out the dropout between its layers."""
    packing, (state, weights, has_biases, layers, dropout, train, *settings) = (
        arguments[:is_packed],
        arguments[is_packed:],
    )
    is_differentiated = torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in([state, weights]))
    if is_differentiated:
        expansion = without_onednn()(expansion)  # its LSTM for inference is chosen by `x` alone

    def part(whole: Any, layer: int) -> Any:
        count = len(whole) // layers
        return whole[layer * count : (layer + 1) * count]

    finals = []
    for layer in range(layers):
        initial = [part(each, layer) for each in tensors_in([state])]
        start = initial[0] if isinstance(state, Tensor) else initial
        x = torch.dropout(x, dropout, train and layer > 0)
        x, *final = expansion(x, *packing, start, part(weights, layer), has_biases, 1, 0.0, train, *settings)
        finals.append([last.reshape(first.shape) for first, last in zip(initial, final)])  # 2.11 adds a dimension
    return x, *map(torch.cat, zip(*finals))


_EXPANSIONS: dict[Any, Callable[..., Any] | None] = {
    # Torch's margin losses do not skip a NaN, and in 2.11 they count the padding of the labels.
    aten.multi_margin_loss.default: None,
    aten.multilabel_margin_loss_forward.default: None,
    # Its shrinks take any dtype, and have other gradients at NaN.
    aten.hardshrink.default: None,
    aten.softshrink.default: None,
    aten.cumprod_backward.default: _gradient_of_cumprod,
    aten.dropout.default: _dropout,
    aten.one_hot.default: _one_hot,
    **{op.input: functools.partial(_layer_by_layer, early_expansion(op.input), False) for op in _RECURRENT},
    **{op.data: functools.partial(_layer_by_layer, early_expansion(op.data), True) for op in _RECURRENT},
}
