"""`interpolate` without antialiasing, as gathers, and its gradients."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from stridewise_decomp._torch import aten, is_channels_last
from stridewise_decomp.layouts import Decomposition, in_format_of
from stridewise_decomp.registry import decomposes
from stridewise_decomp.rules.common import along, cast, is_empty, widen

Taps = list[tuple[Tensor, Tensor]]
"""For each position of the result along one dimension: the neighbours that it mixes, and their weights."""

NEAREST = aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d
NEAREST_EXACT = aten._upsample_nearest_exact1d, aten._upsample_nearest_exact2d, aten._upsample_nearest_exact3d
LINEAR = aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d
CUBIC = (aten.upsample_bicubic2d,)


@dataclass(frozen=True)
class _Axis:
    """A dimension that is resized from `old` to `new` elements."""

    old: int
    new: int
    scale: float | None
    device: torch.device

    @property
    def step(self) -> float:
        """How far apart the result's elements lie in the input."""
        return 1 / self.scale if self.scale else self.old / self.new

    @property
    def is_unchanged(self) -> bool:
        return guard_or_false(self.old == self.new)

    @property
    def whole_factor(self) -> int | None:
        """How often each element is repeated, if that is a power of two, and so free of rounding."""
        found = (n for n in (1, 2, 4, 8, 16) if statically_known_true(self.new == self.old * n))
        return next((n for n in found if self.scale in (None, n)), None)

    @property
    def is_disputed(self) -> bool:
        """Some of ATen's nearest kernels ignore a fractional scale if the size stays or doubles."""
        is_fractional = bool(self.scale) and self.scale not in (1, 2) and 1 < (self.scale or 0) < 3
        return is_fractional and (self.is_unchanged or guard_or_false(self.new == 2 * self.old))

    def counted(self, count: int, dtype: torch.dtype) -> Tensor:
        return cast(torch.arange(count, device=self.device), dtype)


def _axes(old: Sequence[int], new: Sequence[int], scales: Sequence[float | None], device: torch.device) -> list[_Axis]:
    given = (scale if scale is not None and scale > 0 else None for scale in scales)
    return [_Axis(*sizes, device) for sizes in itertools.zip_longest(old[2:], new, given)]


def _subscript(dim: int, indices: Sequence[Tensor]) -> list[Tensor | None]:
    """An index for each dimension from `dim` on, in all their combinations."""
    return [*[None] * dim, *(along(index, number, len(indices)) for number, index in enumerate(indices))]


def _added(model: Tensor, dim: int, sizes: Sequence[int], subscript: Sequence[Tensor | None], values: Tensor) -> Any:
    """The sum of `values` at their places, in a tensor like `model` but for these sizes from `dim` on."""
    zeros = model.new_zeros([*model.shape[:dim], *sizes, *model.shape[dim + len(sizes) :]])
    return aten._unsafe_index_put(in_format_of(model, zeros), subscript, values, True)


def _in_turn(axes: Sequence[_Axis]) -> list[tuple[int, _Axis]]:
    """The dimensions in a gradient's order. A CPU does the last element by element, so before any that add elements."""
    pairs = list(enumerate(axes, 2))
    late = {dim for dim, axis in pairs[:-1] if axis.device.type == "cpu" and statically_known_true(axis.new < axis.old)}
    return sorted(pairs, key=lambda pair: pair[0] in late)


# The nearest element


def _nearest_index(axis: _Axis, shift: float) -> Tensor:
    at = axis.counted(axis.new, torch.float32)
    return cast((at + shift if shift else at) * axis.step, torch.int64).clamp_max(axis.old - 1)


def nearest(shift: float, x: Tensor, size: Sequence[int], *scales: float | None) -> Any:
    axes = _axes(x.shape, size, scales, x.device)
    # On a CPU, some kernels find the positions of float64 in that dtype, and others in float32.
    rounds_either_way = x.dtype == torch.float64 and x.is_cpu and not all(axis.whole_factor for axis in axes)
    if is_empty(x) or rounds_either_way or any(axis.is_disputed for axis in axes):
        return NotImplemented
    if x.is_cpu and all(factors := [axis.whole_factor for axis in axes]):  # shuffles, in place of gathers
        spaced = x[(..., *[slice(None), None] * len(axes))]
        copies = spaced.expand(*x.shape[:2], *(n for factor in factors for n in (-1, factor or 1)))
        return in_format_of(x, copies.clone(memory_format=torch.contiguous_format).view(*x.shape[:2], *size))
    return in_format_of(x, aten._unsafe_index(x, _subscript(2, [_nearest_index(axis, shift) for axis in axes])))


def _sum_of_runs(grad: Tensor, dim: int, axis: _Axis, shift: float) -> Tensor:
    """A GPU finds the run of copies of each element by the inverse scale, which rounds in its own way."""
    scale = axis.counted(1, torch.float32) + (axis.scale or axis.new / axis.old)
    edges = cast(axis.counted(axis.old + 1, torch.float64) * cast(scale, torch.float64) - shift, torch.float32)
    edges = cast(edges.ceil(), torch.int64).clamp_max(axis.new)
    members = edges[:-1, None] + axis.counted((axis.new + 1) // axis.old + 2, torch.int64)
    copies = aten._unsafe_index(grad, [*[None] * dim, members.clamp_max(axis.new - 1)])
    is_member = (members < edges[1:, None]).view(*members.shape, *[1] * (grad.ndim - dim - 1))
    return torch.where(is_member, copies, 0).sum(dim + 1)


def nearest_backward(shift: float, grad: Tensor, size: Sequence[int], old: Sequence[int], *scales: float | None) -> Any:
    axes = _axes(old, size, scales, grad.device)
    if is_empty(grad) or any(axis.is_disputed for axis in axes):
        return NotImplemented
    total = widen(grad)
    if grad.is_cpu and not all(axis.whole_factor for axis in axes):
        total = _added(total, 2, old[2:], _subscript(2, [_nearest_index(axis, shift) for axis in axes]), total)
    else:
        for dim, axis in enumerate(axes, 2):
            if factor := axis.whole_factor:
                total = total.unflatten(dim, (axis.old, factor)).sum(dim + 1)
            else:
                total = _sum_of_runs(total, dim, axis, shift)
    total = cast(total, grad.dtype)
    return in_format_of(grad, total) if len(axes) == 2 else total.contiguous()


# Weighted neighbours


def _source(axis: _Axis, align_corners: bool, dtype: torch.dtype) -> Tensor:
    at = axis.counted(axis.new, dtype)
    if align_corners:
        step: Any = (axis.old - 1) / torch.sym_max(axis.new - 1, 1)
        return at.mul(step)
    # ATen's multiply-add rounds once, which decides whether a weight is exactly zero.
    return torch.addcmul(at.new_full((), -0.5), at + 0.5, at.new_ones(()) * axis.step)


def _split(source: Tensor, axis: _Axis) -> tuple[Tensor, Tensor]:
    floored = cast(source, torch.float32) if source.is_cpu else source  # as ATen does, even for float64
    whole = cast(floored.floor(), torch.int64).clamp_max(axis.old - 1)
    return whole, (source - whole).clamp(0, 1)


def _linear_taps(axis: _Axis, align_corners: bool, dtype: torch.dtype) -> Taps:
    """A neighbour of weight zero still counts, since it makes NaN of an infinity."""
    if axis.device.type == "cpu" and axis.is_unchanged:
        at = axis.counted(axis.new, torch.int64)
        return [(at, torch.ones_like(at, dtype=dtype)), (at, torch.zeros_like(at, dtype=dtype))]
    whole, part = _split(_source(axis, align_corners, dtype).clamp_min(0), axis)
    return [(whole, 1 - part), ((whole + 1).clamp_max(axis.old - 1), part)]


def _cubic_taps(axis: _Axis, align_corners: bool, dtype: torch.dtype) -> Taps:
    """Keys' kernel with a = -0.75."""

    def near(distance: Tensor) -> Tensor:
        return (distance * 1.25 - 2.25) * distance * distance + 1

    def far(distance: Tensor) -> Tensor:
        return ((distance * -0.75 + 3.75) * distance - 6) * distance + 3

    whole, part = _split(_source(axis, align_corners, dtype), axis)
    weights = far(part + 1), near(part), near(1 - part), far(1 - part + 1)
    return [((whole + offset).clamp(0, axis.old - 1), weight) for offset, weight in enumerate(weights, -1)]


def mixed(taps_of: Any, x: Tensor, size: Sequence[int], align_corners: bool, *scales: float | None) -> Any:
    if is_empty(x) or not x.is_floating_point():  # bytes have kernels of their own, in fixed point
        return NotImplemented
    axes = _axes(x.shape, size, scales, x.device)
    if not x.is_cpu and all(axis.is_unchanged for axis in axes):
        return in_format_of(x, x.clone())
    taps = [taps_of(axis, align_corners, torch.promote_types(x.dtype, torch.float32)) for axis in axes]

    def mix(source: Tensor, dims: range, *chosen: Tensor) -> Tensor:
        if len(chosen) == len(dims):
            return widen(aten._unsafe_index(source, _subscript(dims[0], chosen)))
        dim = dims[len(chosen)]
        terms = (mix(source, dims, *chosen, at) * along(weight, dim, x.ndim) for at, weight in taps[dim - 2])
        return functools.reduce(torch.add, terms)

    # A CPU gathers along rows once, and then mixes whole rows.
    if x.is_cpu and len(axes) > 1 and not is_channels_last(x):
        result = mix(mix(x, range(x.ndim - 1, x.ndim)), range(2, x.ndim - 1))
    else:
        result = mix(x, range(2, x.ndim))
    return in_format_of(x, cast(result, x.dtype))


def mixed_backward(
    taps_of: Any, grad: Tensor, size: Sequence[int], old: Sequence[int], align_corners: bool, *scales: float | None
) -> Any:
    if is_empty(grad):
        return NotImplemented
    axes = _axes(old, size, scales, grad.device)
    is_copy = (taps_of is _cubic_taps or not grad.is_cpu) and all(axis.is_unchanged for axis in axes)
    total = grad.clone() if is_copy else widen(grad)
    for dim, axis in [] if is_copy else _in_turn(axes):
        at, weights = (torch.stack(parts, 1) for parts in zip(*taps_of(axis, align_corners, total.dtype)))
        shares = total.unsqueeze(dim + 1) * weights[(..., *[None] * (grad.ndim - dim - 1))]
        total = _added(total, dim, [axis.old], [*[None] * dim, at], shares)
    total = cast(total, grad.dtype)
    return total.contiguous() if taps_of is _cubic_taps else in_format_of(grad, total)


def gradient_of(operator: Any) -> Any:
    return getattr(aten, f"{operator.__name__}_backward").default


def _enter(operators: Sequence[Any], forward: Decomposition, backward: Decomposition, kind: object) -> None:
    decomposes(*(operator.default for operator in operators), own_layout=True)(functools.partial(forward, kind))
    decomposes(*map(gradient_of, operators), own_layout=True)(functools.partial(backward, kind))


_enter(NEAREST, nearest, nearest_backward, 0.0)
_enter(NEAREST_EXACT, nearest, nearest_backward, 0.5)
_enter(LINEAR, mixed, mixed_backward, _linear_taps)
_enter(CUBIC, mixed, mixed_backward, _cubic_taps)
