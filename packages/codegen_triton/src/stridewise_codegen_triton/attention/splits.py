"""Programs that take turns at the keys each leave a running softmax in the workspace, for another kernel to merge."""

import math
from dataclasses import replace

from stridewise_ir import (
    Axis,
    DType,
    Index,
    Kernel,
    Op,
    Pointer,
    Reduce,
    Store,
    apply,
    flatten,
    load,
    nonnegative,
    positions,
    product,
    rewrite_stores,
    where,
)

from ..nest import VECTOR_BYTES
from .passes import Pass

SPLIT = -3
"""The number of its axis."""


def _record(own: Pass) -> Index:
    """The floats that a program leaves for each query: its weighted sum, its maximum and its sum of weights."""
    return own.given.outer[4].extent + VECTOR_BYTES // DType.FLOAT32.itemsize


def workspace_bytes(own: Pass) -> Index:
    rows = product(axis.extent for axis in own.given.outer[:4])
    return rows * own.splits * _record(own) * DType.FLOAT32.itemsize if own.splits > 1 else 0


def in_two(own: Pass, workspace: Pointer) -> tuple[Pass, Kernel]:
    """The pass that leaves the records, and the kernel that merges them and has the epilogue."""
    given, split = own.given, Axis(SPLIT, own.splits)
    [mix], (*query, column) = given.mixes, given.outer
    start = flatten([*positions(query), split], [*(axis.extent for axis in query), own.splits]) * _record(own)
    places = {mix: start + column, given.top: start + column.extent, given.total: start + column.extent + 1}
    leaving = tuple(Store(workspace, (address,), value) for value, address in places.items())

    merged = Axis(len(given.outer), own.splits)
    part, top, total = (
        x.value
        for x in rewrite_stores([replace(s, value=load(workspace, s.indices)) for s in leaving], {split: merged})
    )
    highest = Reduce(Op.MAXIMUM, (merged,), top)
    weight = apply(Op.EXP, top - where(highest.eq(-math.inf), 0, highest))
    sums = [Reduce(Op.ADD, (merged,), x * weight) for x in (part, total)]
    once = [
        replace(store, mask=nonnegative(-column)) if store in given.other_stores else store for store in given.stores
    ]
    stores = rewrite_stores(once, {mix: sums[0], given.top: highest, given.total: sums[1]})
    return replace(own, given=replace(given, stores=leaving)), replace(own.kernel, inner=(merged,), stores=stores)
