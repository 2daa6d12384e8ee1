"""Writes out a last axis of a few elements, such as colours or pairs, so that the axis before it fills the lanes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from stridewise_codegen_numba import tuning
from stridewise_codegen_numba.machine import SHUFFLED_STRIDES
from stridewise_ir import (
    TRUE,
    Axis,
    FloorDiv,
    Index,
    Indirect,
    Kernel,
    Load,
    Mod,
    Reduce,
    Scan,
    Store,
    ceil_div,
    hint,
    masked,
    nonnegative,
    rewrite_stores,
    stride_along,
    unrolled_and_jammed,
    unrolled_stores,
    volume,
    walk,
)


def unrolled(kernel: Kernel) -> Kernel | None:
    """The same work without its short last axis, or with a last axis that is divided by a few cut into phases."""
    if not kernel.outer or kernel.serial is not None or kernel.limit is not None:
        return None
    if any(s.scatters or s.combine for s in kernel.stores) or any(isinstance(node, Scan) for node in kernel.nodes):
        return None
    last, count = kernel.outer[-1], volume(kernel.inner or kernel.outer[-1:])
    is_short = count in SHUFFLED_STRIDES and len(kernel.outer + kernel.inner) > 1
    count = hint(count) if is_short else 0 if kernel.inner else _phases(kernel, last)
    if (
        not 0 < count * len(kernel.nodes) <= tuning.MOST_UNROLLED_NODES
        or hint(volume(kernel.outer)) < tuning.FEWEST_UNROLLED_POSITIONS
    ):
        return None
    if kernel.inner:
        return replace(kernel, inner=(), stores=unrolled_stores(kernel.stores, kernel.inner))
    if is_short:
        return replace(kernel, outer=kernel.outer[:-1], stores=unrolled_stores(kernel.stores, [last]))
    if any(stride_along(store.address, last) != 1 for store in kernel.stores):
        return None
    groups = Axis(last.number, ceil_div(last.extent, count))
    stores = tuple(s for phase in range(count) for s in _at(kernel.stores, last, groups * count + phase))
    return replace(kernel, outer=(*kernel.outer[:-1], groups), stores=stores)


def jammed(kernel: Kernel) -> Kernel | None:
    """Several rows in one loop where they share work, as filters share a stencil, or channels the points of a warp."""
    folds = [node for node in kernel.nodes if isinstance(node, Reduce | Scan)]
    if len(folds) > 1 or any(isinstance(fold, Scan) for fold in folds) or len(kernel.outer) < 2:
        return None
    if kernel.serial is not None or kernel.limit is not None or kernel.batched:
        return None
    if any(s.scatters or s.combine or not s.axes.isdisjoint(kernel.inner) for s in kernel.stores):
        return None
    moving = [x for x in (walk(folds) if folds else kernel.nodes) if kernel.outer[-1] in x.axes]
    for axis in kernel.outer[:-1]:
        shared, rows = [x for x in moving if axis not in x.axes], max(hint(axis.extent), 1)
        if folds and isinstance(axis.extent, int) and sum(isinstance(x, Load) for x in shared) >= tuning.STENCIL_LOADS:
            count = max(n for n in range(1, tuning.MOST_JAMMED + 1) if rows % n == 0)
            count = count if count * len(kernel.nodes) <= tuning.MOST_UNROLLED_NODES else 1
        elif not folds and any(isinstance(x, Indirect) for x in shared):
            most = tuning.MOST_UNROLLED_NODES // (1 + sum(axis in x.axes for x in kernel.nodes))
            count = math.ceil(rows / math.ceil(rows / max(min(most, tuning.MOST_JAMMED), 1)))
        else:
            continue
        if count > 1:
            return unrolled_and_jammed(kernel, axis, count)
    return None


def _phases(kernel: Kernel, axis: Axis) -> int:
    divisions = [node for node in kernel.nodes if isinstance(node, FloorDiv | Mod) and axis in node.axes]
    return max((hint(node.right) for node in divisions if node.right in SHUFFLED_STRIDES), default=0)


def _at(stores: Sequence[Store], axis: Axis, position: Index) -> tuple[Store, ...]:
    """The stores at a position that may be past the end."""
    exists = nonnegative(axis.extent - 1 - position)
    moved = rewrite_stores(stores, {axis: position})
    if exists is TRUE:
        return moved
    masks = (exists if s.mask is None else exists & masked(s.mask, exists) for s in moved)
    return tuple(replace(s, value=masked(s.value, exists), mask=mask) for s, mask in zip(moved, masks, strict=True))


def interleaved(stores: Iterable[Store], axis: Axis) -> list[list[Store]]:
    """Groups of stores that together fill memory along `axis`, each in the order of its addresses."""
    plain = {(s.target, s.address): s for s in stores if s.mask is None and not s.combine and not s.scatters}
    groups = []
    for target, address in plain:
        if (stride := stride_along(address, axis)) in SHUFFLED_STRIDES:
            group = [store for offset in range(hint(stride)) if (store := plain.get((target, address + offset)))]
            if len(group) == stride:
                groups.append(group)
    return groups
