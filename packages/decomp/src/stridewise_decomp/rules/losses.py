"""Loss functions and their gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from stridewise_decomp._torch import aten
from stridewise_decomp.layouts import contiguous
from stridewise_decomp.registry import decomposes
from stridewise_decomp.rules.common import cast, is_empty, positions, require, times, widen

NONE, MEAN, SUM = range(3)


def _reduced(losses: Tensor, reduction: int, dtype: torch.dtype) -> Tensor:
    if reduction != NONE:
        losses = losses.mean() if reduction == MEAN else losses.sum()
    return cast(losses, dtype)


def _chained(grad: Tensor, slopes: Tensor, reduction: int, dtype: torch.dtype) -> Tensor:
    """The gradient of `_reduced`, given the derivative of each element's loss."""
    grad = widen(grad)
    return cast(slopes * (grad / slopes.numel() if reduction == MEAN else grad), dtype)


def _difference(x: Tensor, target: Tensor) -> tuple[Tensor, torch.dtype]:
    return widen(x) - widen(target), torch.result_type(x, target)


@decomposes(aten.mse_loss.default)
def mse_loss(x: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    error, dtype = _difference(x, target)
    return _reduced(error * error, reduction, dtype)


@decomposes(aten.mse_loss_backward.default, cpu_layout=contiguous)
def mse_loss_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return _chained(grad, _difference(x, target)[0] * 2, reduction, x.dtype)


@decomposes(aten.smooth_l1_loss.default)
def smooth_l1_loss(x: Tensor, target: Tensor, reduction: int = MEAN, beta: float = 1.0) -> Tensor:
    error, dtype = _difference(x, target)
    size = error.abs()
    return _reduced(torch.where(size < beta, size * size * 0.5 / beta, size - 0.5 * beta), reduction, dtype)


@decomposes(aten.smooth_l1_loss_backward.default, cpu_layout=contiguous)
def smooth_l1_loss_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    return _chained(grad, (_difference(x, target)[0] / beta).clamp(-1, 1), reduction, x.dtype)


@decomposes(aten.huber_loss.default)
def huber_loss(x: Tensor, target: Tensor, reduction: int = MEAN, delta: float = 1.0) -> Tensor:
    size = _difference(x, target)[0].abs()
    losses = torch.where(size < delta, size * size * 0.5, (size - 0.5 * delta) * delta)
    return _reduced(losses, reduction, x.dtype)


@decomposes(aten.huber_loss_backward.default, cpu_layout=contiguous)
def huber_loss_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    return _chained(grad, _difference(x, target)[0].clamp(-delta, delta), reduction, x.dtype)


@decomposes(aten.soft_margin_loss.default)
def soft_margin_loss(x: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    return _reduced((-widen(x) * target).exp().log1p(), reduction, x.dtype)


@decomposes(aten.soft_margin_loss_backward.default)
def soft_margin_loss_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    against = -widen(target)
    return _chained(grad, against * (against * x).sigmoid(), reduction, x.dtype)


@decomposes(aten.binary_cross_entropy.default)
def binary_cross_entropy(x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = MEAN) -> Tensor:
    p, target = widen(x), widen(target).reshape(x.shape)
    require((p >= 0) & (p <= 1), "all elements of input should be between 0 and 1")
    require((target >= 0) & (target <= 1), "all elements of target should be between 0 and 1")
    losses = (target - 1) * (-p).log1p().clamp_min(-100) - target * p.log().clamp_min(-100)
    return _reduced(times(losses, weight), reduction, x.dtype)


@decomposes(aten.binary_cross_entropy_backward.default)
def binary_cross_entropy_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = MEAN
) -> Tensor:
    p = widen(x)
    slopes = (p - target.reshape(x.shape)) / ((1 - p) * p).clamp_min(1e-12)
    return _chained(grad, times(slopes, weight), reduction, x.dtype)


@decomposes(aten.binary_cross_entropy_with_logits.default)
def binary_cross_entropy_with_logits(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    positive_weight: Tensor | None = None,
    reduction: int = MEAN,
) -> Tensor:
    logits, truth = widen(x), widen(target)
    log_sigmoid = logits.clamp_max(0) - (-logits.abs()).exp().log1p()
    if positive_weight is not None:
        log_sigmoid = log_sigmoid * ((widen(positive_weight) - 1) * truth + 1)
    dtype = target.dtype if target.is_floating_point() else x.dtype
    return _reduced(times((1 - truth) * logits - log_sigmoid, weight), reduction, dtype)


def _class_dim(x: Tensor) -> int:
    return min(x.ndim - 1, 1)


def _classes(x: Tensor, target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """The targets in the rank of `x`, with class 0 for those that are ignored; and which these are."""
    target = cast(target, torch.int64)
    target = target.unsqueeze(1) if x.ndim > 1 else target.reshape(1)
    ignored = target == ignore_index
    return target.masked_fill(ignored, 0), ignored


def _weights_of(classes: Tensor, weight: Tensor | None) -> Tensor | None:
    return None if weight is None else widen(aten.embedding(weight.reshape(-1, 1), classes).squeeze(-1))


@decomposes(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default, cpu_layout=contiguous)
def nll_loss(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int) -> Any:
    if is_empty(x):
        return NotImplemented
    classes, ignored = _classes(x, target, ignore_index)
    weights = _weights_of(classes, weight)
    # Unlike a subscript, `gather` refuses negative classes.
    losses = times(-widen(x.gather(_class_dim(x), classes)), weights).masked_fill(ignored, 0)
    if reduction == NONE and x.ndim > 1:
        return cast(losses, x.dtype).squeeze(1), x.new_zeros(())
    total = (~ignored).sum(dtype=losses.dtype) if weights is None else weights.masked_fill(ignored, 0).sum()
    return cast(losses.sum() / total if reduction == MEAN else losses.sum(), x.dtype), cast(total, x.dtype)


@decomposes(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def nll_loss_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total: Tensor,
) -> Any:
    if is_empty(x):
        return NotImplemented
    classes, ignored = _classes(x, target, ignore_index)
    grad = -widen(grad.unsqueeze(1) if reduction == NONE and x.ndim > 1 else grad)
    grad = times(grad / total if reduction == MEAN else grad, _weights_of(classes, weight))
    zero = x.new_zeros(())
    at_target = torch.where(ignored, zero, cast(grad, x.dtype))
    integer = torch.int32 if statically_known_true(x.shape[_class_dim(x)] < 2**31) else torch.int64
    # A selection, not a scatter, so that it fuses with the gradient of the softmax before it.
    return torch.where(cast(positions(x, _class_dim(x)), integer) == cast(classes, integer), at_target, zero)


def _margins(x: Tensor, target: Tensor, margin: float) -> tuple[Tensor, Tensor, Tensor]:
    """By how much each other class comes too near the target class; the targets; where they are."""
    scores, classes = widen(torch.atleast_2d(x)), target.reshape(-1, 1)
    is_target = positions(scores, 1) == classes
    excess = (margin - scores.gather(1, classes) + scores).masked_fill(is_target, 0)
    return torch.where(excess > 0, excess, 0), classes, is_target


@decomposes(aten.multi_margin_loss.default)
def multi_margin_loss(
    x: Tensor,
    target: Tensor,
    p: float = 1,
    margin: float = 1,
    weight: Tensor | None = None,
    reduction: int = MEAN,
) -> Tensor:
    excess, classes, _ = _margins(x, target, margin)
    losses = times(excess if p == 1 else excess * excess, _weights_of(classes, weight)).mean(1)
    return _reduced(losses.reshape(target.shape), reduction, x.dtype)


# Torch has no fake kernel for the gradients of these two losses, so they cannot be asked their layout.
@decomposes(aten.multi_margin_loss_backward.default, own_layout=True)
def multi_margin_loss_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    p: float,
    margin: float,
    weight: Tensor | None = None,
    reduction: int = MEAN,
) -> Tensor:
    excess, classes, is_target = _margins(x, target, margin)
    slopes = times(excess.sign() if p == 1 else excess * 2, _weights_of(classes, weight))
    slopes = torch.where(is_target, -slopes.sum(1, keepdim=True), slopes)
    count = slopes.numel() if reduction == MEAN else slopes.shape[1]
    return cast(slopes * (widen(grad).reshape(-1, 1) / count), x.dtype).reshape(x.shape).contiguous()


def _labels(target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each sample and label: its class, and whether it is listed. For each class too: whether the two are one.

    The labels end at the first negative one. Few are listed, so every sum over them is masked by that.
    """
    labels = torch.atleast_2d(target)
    count, at = labels.shape[1], positions(labels, 1)
    require((labels >= -1) & (labels < count), "argument #2 'target' is out of range")
    listed = (at < torch.where(labels < 0, at, count).amin(1, keepdim=True)).unsqueeze(2)
    return labels.clamp(0, count - 1), listed, listed & (labels.unsqueeze(2) == at)


def _label_margins(x: Tensor, classes: Tensor, listed: Tensor, is_target: Tensor) -> tuple[Tensor, Tensor]:
    """For each sample, label and class: by how much the class comes too near the label, and whether that counts."""
    scores = widen(torch.atleast_2d(x))
    chosen = aten._unsafe_index(scores, [positions(scores, 0), classes])
    excess = 1 - chosen.unsqueeze(2) + scores.unsqueeze(1)
    return excess, listed & ~is_target.unsqueeze(1) & (excess > 0)


@decomposes(aten.multilabel_margin_loss_forward.default)
def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    classes, listed, names = _labels(target)
    is_target = torch.where(names, widen(x).new_ones(()), 0).sum(1) > 0
    excess, counts = _label_margins(x, classes, listed, is_target)
    losses = torch.where(counts, excess, 0).sum(1).mean(1).reshape(x.shape[:-1])
    return _reduced(losses, reduction, x.dtype), cast(is_target, x.dtype).reshape(target.shape)


@decomposes(aten.multilabel_margin_loss_backward.default, own_layout=True)
def multilabel_margin_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, reduction: int, is_target: Tensor
) -> Tensor:
    classes, listed, names = _labels(target)
    excess, counts = _label_margins(x, classes, listed, torch.atleast_2d(is_target) != 0)
    active = torch.where(counts, excess.new_ones(()), 0)
    slopes = active.sum(1) - torch.where(names, active.sum(2, keepdim=True), 0).sum(1)
    count = slopes.numel() if reduction == MEAN else slopes.shape[1]
    return cast(slopes * (widen(grad).reshape(-1, 1) / count), x.dtype).reshape(x.shape).contiguous()
