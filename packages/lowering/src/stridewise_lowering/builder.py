"""What a rule works with: the layout of its node's results, and ways to fill buffers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TypeAlias

import torch
from torch.fx import Node as GraphNode

from stridewise_ir import (
    FALSE,
    Axis,
    Buffer,
    Call,
    Compute,
    DType,
    Expr,
    HostOp,
    Index,
    Op,
    Reduce,
    Store,
    Symbolic,
    View,
    axes_for,
    const,
    dense_strides,
    index_value,
    is_dense,
    is_nonnegative,
    leaves,
    positions,
    product,
    stride_order,
)

from .draft import Draft
from .registry import Unsupported
from .tensors import TORCH_DTYPES, converted, is_result_used, shows_layout
from .views import load_broadcast

At: TypeAlias = tuple[Index, ...]
"""The position of one element."""
Element: TypeAlias = Callable[[At], Expr]
Number: TypeAlias = float | Index | Expr
"""A rule's argument of schema type Scalar."""


def read(x: View, at: Sequence[Index], mask: Expr | None = None) -> Expr:
    """An element of `x`, broadcast to the rank of `at`. Narrower floats come as float32."""
    return load_broadcast(x, at, mask).to(x.dtype.computed_as)


def number(value: Number, dtype: DType) -> Expr:
    """A constant, a size or a run-time number as an expression."""
    if isinstance(value, int | float):
        return const(value, dtype)
    return (value if isinstance(value, Expr) else index_value(value)).to(dtype)


def put(at: Sequence[Index], dim: int, index: Index) -> At:
    """`at` with `index` in place of its entry `dim`. A 0-d position stays empty."""
    return tuple(index if d == dim else i for d, i in enumerate(at))


def wrap_dim(dim: int, x: View) -> int:
    return dim % max(len(x.shape), 1)


def extent(x: View, dim: int) -> Index:
    """The size of a dimension, which is 1 for a 0-d tensor."""
    return x.shape[dim] if x.shape else 1


class Builder:
    """Collects the steps for one node. A 0-d CPU tensor may be loaded on any device: the host reads it."""

    def __init__(self, draft: Draft, node: GraphNode, device: str) -> None:
        self.draft = draft
        self.node = node
        self.device = device
        self.on_cpu = device == "cpu"
        self._rank = 0
        self._inner: tuple[Axis, ...] = ()

    @cached_property
    def results(self) -> list[Buffer]:
        """A buffer with eager's layout for each tensor that the operator returns."""
        return [self.buffer_for(x) for x in leaves(self.node.meta["val"]) if isinstance(x, torch.Tensor)]

    def buffer_for(self, traced: torch.Tensor) -> Buffer:
        if not self.draft.can_address(traced):
            raise Unsupported("kernels do not handle its dtype, layout or device")
        if not self.draft.sizes.knows([traced.shape]):
            raise Unsupported("the size of its result depends on data")
        return self._writable(self.draft.buffer_like(self.node.name, traced))

    @property
    def shape(self) -> At:
        """Of the first result."""
        return self.results[0].shape

    @property
    def dtype(self) -> DType:
        """Of the first result."""
        return self.results[0].dtype

    def is_used(self, result: int) -> bool:
        """Whether the graph reads this one of several results. A rule may return None for it if not."""
        return is_result_used(self.node, result)

    def define(self, element: Element, result: int = 0) -> View:
        """Fill a result with `element(at)`, rounded to its dtype."""
        return self.fill(self.results[result].whole, element)

    def temporary(self, shape: Sequence[Index], dtype: DType, element: Element) -> View:
        """A private tensor for later steps to load. The scheduler decides whether it is ever stored."""
        return self.fill(self.allocate(shape, dtype), element)

    def allocate(self, shape: Sequence[Index], dtype: DType, order: Sequence[int] | None = None) -> View:
        """A private tensor that the caller goes on to fill."""
        name = self.draft.name(self.node.name)
        return Buffer(name, dtype, tuple(shape), dense_strides(shape, order), self.device).whole

    def fill(self, target: View, element: Element) -> View:
        """Store `element(at)` at every position of `target`, which may be part of a buffer."""
        axes = axes_for(target.shape)
        if 0 in target.shape:
            return self.leave_unwritten(target)
        self._rank, self._inner = len(axes), ()
        value = converted(element(positions(axes)), target.dtype)
        self.emit(axes, Store(target, positions(axes), value), self._inner)
        return target

    def leave_unwritten(self, target: View) -> View:
        axes = axes_for(target.shape if 0 in target.shape else [1] * len(target.shape))
        self.emit(axes, Store(target, positions(axes), const(0, target.dtype), FALSE))
        return target

    def reduce(self, op: Op, extents: Sequence[Index], body: Element) -> Expr:
        """Inside an `element`: `body(inner)` combined over all positions in `extents`.

        Reductions do not nest, and those of one element have the same extents. Use a temporary otherwise.
        """
        inner = axes_for(extents, self._rank)
        value = body(positions(inner))
        if all(n == 1 for n in extents):
            if op in (Op.ADD, Op.CENTRE) and value.dtype.is_float:
                return value + 0.0  # sums start from 0, which clears the sign of a zero
            return value - value if op is Op.SQUARED_DEVIATIONS else value
        if 0 in extents:
            return const(op.identity(value.dtype), value.dtype)
        self._inner = tuple(axis for axis in inner if axis.extent != 1)
        return Reduce(op, self._inner, value)

    def scatter(
        self,
        target: View,
        apart: Sequence[Index],
        colliding: Sequence[Index],
        update: Callable[[At, At], tuple[Sequence[Index], Expr, Expr | None]],
        combine: Op | None = None,
    ) -> None:
        """Write into a filled tensor. `update(i, j)` gives (indices, value, mask) for each position of both shapes.

        Different `i` never give the same indices; different `j` may.
        """
        if 0 in (*apart, *colliding):
            return
        outer, inner = axes_for(apart), axes_for(colliding, len(apart))
        indices, value, mask = update(positions(outer), positions(inner))
        store = Store(target, tuple(indices), value.to(target.dtype), mask, combine, scatters=True)
        self.emit(outer, store, tuple(axis for axis in inner if axis.extent != 1))

    def emit(self, axes: tuple[Axis, ...], store: Store, inner: tuple[Axis, ...] = ()) -> None:
        self.draft.compute(Compute(axes, store, inner, origins=self.draft.origins))

    def decompose_last_call(self, position: int) -> None:
        """The steps from `position` on become the decomposition of the call before them."""
        call, *steps = self.draft.steps[position - 1 :]
        assert isinstance(call, Call)
        self.draft.steps[position - 1 :] = [replace(call, decomposition=tuple(steps))]

    def check_fits(self, value: View | Number) -> None:
        """Eager refuses to fill a tensor with a number that its dtype cannot hold."""
        dtype = self.dtype
        if dtype is DType.BOOL:
            return
        most = torch.finfo(TORCH_DTYPES[dtype]).max if dtype.is_float else dtype.highest
        least = dtype.lowest if dtype.is_integer and dtype.is_signed else -most  # unsigned types wrap
        if isinstance(value, int | float):
            if not least <= value <= most and (math.isfinite(value) or not dtype.is_float):
                raise Unsupported("its value may overflow")
        elif isinstance(value, Symbolic) and dtype.is_integer and dtype.bits < 64:
            message = f"value cannot be converted to type {dtype.value} without overflow"
            self.draft.check(HostOp.AND(HostOp.LE(least, value), HostOp.LE(value, most)), message)

    def check_may_collide(self, colliding: Sequence[Index]) -> None:
        """A GPU does the writes of a scatter in any order."""
        if not self.on_cpu and product(colliding) != 1 and torch.are_deterministic_algorithms_enabled():
            raise Unsupported("colliding writes on this device are not deterministic")

    def check_not_empty(self, size: Index, message: str, unless_empty: Index = 1) -> None:
        """For operators that eager refuses on a dimension of size 0."""
        if not is_nonnegative(size - 1) and unless_empty != 0:
            if size == 0:
                raise Unsupported(message)
            self.draft.check(HostOp.OR(HostOp.GT(size, 0), HostOp.EQ(unless_empty, 0)), message)

    def _writable(self, buffer: Buffer) -> Buffer:
        """Close the gaps that a result inherits from an operand, where nothing can see them."""
        if is_dense(buffer.whole):
            return buffer
        if not shows_layout(self.node):
            strides = dense_strides(buffer.shape, stride_order(buffer.strides))
            return Buffer(buffer.name, buffer.dtype, buffer.shape, strides, buffer.device)
        if any(stride == 0 and n != 1 for stride, n in zip(buffer.strides, buffer.shape)):
            raise Unsupported("the elements of its result overlap")
        return buffer
