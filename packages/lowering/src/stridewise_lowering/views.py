"""All view operators are one rule: tracing has already worked out where their elements are."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node as GraphNode

from stridewise_ir import Expr, HostOp, Index, View, exact_quotient, is_nonnegative, load, product, total

from ._torch import aten, expression, named_arguments, operator_name
from .draft import Draft
from .registry import Unsupported
from .tensors import DTYPES


def lower_view(draft: Draft, node: GraphNode, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    source, traced = args[0], node.meta["val"]
    if node.meta.get("unbacked_bindings"):
        raise Unsupported("where it starts or ends depends on data")
    if operator_name(node.target) in ("aten::as_strided.default", "prims::as_strided.default"):
        return strided_view(draft, source, *list(named_arguments(node.target, args, kwargs).values())[1:])
    if node.target is aten.select.int:
        check_selection(draft, args[2], source.shape[args[1]])
    base = node.args[0].meta["val"]  # type: ignore[union-attr]
    if isinstance(traced, torch.Tensor):
        return _view_like(draft, source, base, traced)
    return [_view_like(draft, source, base, part) for part in traced]


def check_selection(draft: Draft, index: Index, size: Index) -> None:
    """Tracing takes for granted that an index which depends on data is in range."""
    if not (is_nonnegative(size - 1 - index) and is_nonnegative(size + index)):
        draft.check(HostOp.AND(HostOp.LE(-size, index), HostOp.LT(index, size)), "select(): the index is out of range")


def _view_like(draft: Draft, source: View, base: torch.Tensor, traced: torch.Tensor) -> View:
    """Only the distance between the two traced offsets means anything: an input's own is not guarded."""
    dtype = DTYPES[traced.dtype]
    start, base_start = traced.storage_offset(), base.storage_offset()
    offset: Index | None
    if dtype is not source.dtype:
        offset = exact_quotient(source.offset * source.dtype.itemsize, dtype.itemsize)
        if offset is None:
            raise Unsupported("it does not start a whole number of elements into its buffer")
    elif type(start) is int and type(base_start) is int:
        offset = source.offset + start - base_start
    else:
        offset = source.offset + draft.sizes.index((expression(start) - expression(base_start)).expand())
    shape, strides = draft.sizes.indices(traced.shape), draft.sizes.indices(traced.stride())
    return View(source.buffer, shape, strides, offset, dtype)


def strided_view(draft: Draft, source: View, shape: Any, strides: Any, start: Index | None) -> View:
    """`as_strided`, whose offset counts from the start of the storage."""
    offset = source.offset if start is None else source.offset + start - draft.storage_offset(source)
    view = View(source.buffer, tuple(shape), tuple(strides), offset, source.dtype)
    end = (offset + total((n - 1) * step for n, step in zip(shape, strides)) + 1) * view.dtype.itemsize
    if 0 in view.shape or (is_nonnegative(offset) and is_nonnegative(view.buffer.nbytes - end)):
        return view
    if view.buffer in draft.inputs or view.buffer.aliases:
        fits = HostOp.LE(end, HostOp.STORAGE_LEFT(view.buffer))
    else:
        fits = HostOp.AND(HostOp.LE(0, offset), HostOp.LE(end, view.buffer.nbytes))
    draft.check(HostOp.OR(fits, HostOp.EQ(product(shape), 0)), "as_strided is out of bounds for the storage")
    return view


def narrowed(view: View, dim: int, start: Index, length: Index, step: Index = 1) -> View:
    shape, strides = list(view.shape), list(view.strides)
    shape[dim], strides[dim] = length, strides[dim] * step
    return View(view.buffer, tuple(shape), tuple(strides), view.offset + start * view.steps[dim], view.dtype)


def broadcast(view: View, shape: tuple[Index, ...]) -> View:
    kept = [0 if n == 1 else stride for n, stride in zip(view.shape, view.strides)]
    return View(view.buffer, shape, (*[0] * (len(shape) - len(kept)), *kept), view.offset, view.dtype)


def load_broadcast(x: View, at: Sequence[Index], mask: Expr | None = None) -> Expr:
    """An element of `x`, broadcast to the rank of `at`."""
    return load(x, at[len(at) - len(x.shape) :], mask)
