"""New tensors, copies and casts."""

from typing import Any

import torch

from stridewise_ir import DType, Expr, Index, View, index_value, load, nonnegative, where

from .._torch import aten, prims
from ..builder import At, Builder, Number, number
from ..registry import Unsupported, lowers
from ..views import load_broadcast
from .floats import fma


@lowers(
    aten.clone.default,
    aten.alias_copy.default,
    aten.detach_copy.default,
    aten._to_copy.default,
    aten.lift_fresh_copy.default,
    prims.convert_element_type.default,
    prims.clone.default,
    "stridewise::restride",
)
def duplicate(b: Builder, x: View, *_: Any, **__: Any) -> View:
    if x.buffer.device != b.device and (x.shape or x.buffer.device != "cpu"):
        raise Unsupported("it copies between devices")
    return b.define(lambda at: load_broadcast(x, at))


@lowers(aten.copy.default)
def copy(b: Builder, _: View, source: View | Number, non_blocking: bool) -> View:
    return fill(b, _, source)


@lowers(aten.fill.Scalar, aten.fill.Tensor, aten.full.default, aten.full_like.default)
def fill(b: Builder, _: Any, value: View | Number, **__: Any) -> View:
    if isinstance(value, View):
        return duplicate(b, value)
    b.check_fits(value)
    return b.define(lambda _: number(value, b.dtype))


@lowers(aten.new_full.default)
def new_full(b: Builder, _: View, size: Any, value: Number, **__: Any) -> View:
    return fill(b, size, value)


@lowers(aten.scalar_tensor.default)
def scalar_tensor(b: Builder, value: Number, **_: Any) -> View:
    return fill(b, (), value)


@lowers(aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default, aten.zero.default)
def zeros(b: Builder, *_: Any, **__: Any) -> View:
    return fill(b, (), 0)


@lowers(aten.ones.default, aten.ones_like.default, aten.new_ones.default)
def ones(b: Builder, *_: Any, **__: Any) -> View:
    return fill(b, (), 1)


@lowers(
    aten.empty.memory_format,
    aten.empty_like.default,
    aten.empty_strided.default,
    aten.empty_permuted.default,
    aten.new_empty.default,
    aten.new_empty_strided.default,
)
def empty(b: Builder, *_: Any, **__: Any) -> View:
    if torch.are_deterministic_algorithms_enabled():
        return fill(b, (), float("nan") if b.dtype.is_float else b.dtype.highest)
    return b.leave_unwritten(b.results[0].whole)


@lowers(aten.eye.default, aten.eye.m)
def eye(b: Builder, *_: Any, **__: Any) -> View:
    return b.define(lambda at: nonnegative(at[0] - at[1]) & nonnegative(at[1] - at[0]))


@lowers(aten.arange.default)
def arange_to(b: Builder, end: Number, **_: Any) -> View:
    return arange(b, 0, end)


@lowers(prims.iota.default)
def iota(b: Builder, length: Index, start: Index, step: Index, **_: Any) -> View:
    return arange(b, start, length, step)


@lowers(aten.arange.start, aten.arange.start_step)
def arange(b: Builder, start: Number, end: Number, step: Number = 1, **_: Any) -> View:
    def element(at: At) -> Expr:
        if not isinstance(start, float | Expr) and not isinstance(step, float | Expr):
            return index_value(start + step * at[0])
        wide = DType.FLOAT64 if b.on_cpu and not b.dtype.is_half else b.dtype.computed_as
        wide = wide if b.dtype.is_float else DType.INT64
        return number(start, wide) + number(step, wide) * index_value(at[0]).to(wide)

    return b.define(element)


@lowers(aten.linspace)
def linspace(b: Builder, start: View | Number, end: View | Number, steps: Index, **_: Any) -> View:
    """The first half counts up from the start, and the second down from the end."""
    if not b.dtype.is_float or b.dtype.is_half:
        raise Unsupported("ATen's steps in this dtype depend on its vector width")

    def element(at: At) -> Expr:
        first, last = (load(x, ()).to(b.dtype) if isinstance(x, View) else number(x, b.dtype) for x in (start, end))
        step = (last - first) / number(steps - 1, b.dtype)
        rising = fma(step, number(at[0], b.dtype), first)
        falling = fma(-step, number(steps - 1 - at[0], b.dtype), last)
        return where(nonnegative(1 - steps), first, where(nonnegative(at[0] - steps // 2), falling, rising))

    return b.define(element)
