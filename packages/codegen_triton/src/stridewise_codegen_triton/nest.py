"""Gives every kernel one shape: a grid of tiles, each with an axis of rows and an axis of columns."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any

from stridewise_ir import (
    Axis,
    DType,
    Index,
    Kernel,
    Load,
    Node,
    Op,
    Pointer,
    Reduce,
    Scan,
    Store,
    as_sums,
    hint,
    rewrite_stores,
    roots_of,
    size_bound,
    smaller,
    stride_along,
    substitute,
    unflatten,
    volume,
    walk,
)

from . import tuning
from .unrolling import unrolled

VECTOR_BYTES = 16
_SECTOR_BYTES = 32
_ATOMIC_TYPES = (DType.INT32, DType.INT64, DType.UINT32, DType.FLOAT32, DType.FLOAT64)


class Pattern(Enum):
    POINTWISE = auto()
    """Rows and columns are both shared out among programs."""
    TRANSPOSED = auto()
    """The same, but some memory is contiguous along the rows."""
    ROWS = auto()
    """A program owns whole rows, and reduces or scans along them."""
    COLUMNS = auto()
    """The same, but neighbouring rows are neighbours in memory."""
    CARRIED = auto()
    """A program loops over a block of rows, and carries a partial result for each column."""
    ORDERED = auto()
    """A scatter with no atomic instruction, which visits the columns one at a time."""


@dataclass(frozen=True)
class Access:
    """A load or a store."""

    pointer: Pointer
    address: Index

    @property
    def axes(self) -> frozenset[Axis]:
        return axes_of(self.address)


@dataclass(frozen=True)
class GridNest:
    """A kernel's stores over new axes. The `grid` axes are scalars of a program; the stops may depend on them."""

    kernel: Kernel
    form: Pattern
    grid: tuple[Axis, ...]
    rows: Axis
    columns: Axis
    row_stop: Index
    column_stop: Index
    stores: tuple[Store, ...]

    @property
    def is_pointwise(self) -> bool:
        return self.form in (Pattern.POINTWISE, Pattern.TRANSPOSED)

    @cached_property
    def nodes(self) -> list[Node]:
        return walk(roots_of(self.stores))

    def count(self, kind: type[Node]) -> int:
        return sum(isinstance(node, kind) for node in self.nodes)

    @cached_property
    def accesses(self) -> list[Access]:
        return _accesses(self.stores)

    @cached_property
    def streams(self) -> list[Access]:
        """The accesses that move along both axes of the tile, and so make most of the traffic."""
        tiled = {axis for axis in (self.rows, self.columns) if axis.extent != 1}
        return [access for access in self.accesses if tiled <= access.axes]

    @cached_property
    def vector(self) -> int:
        """How many elements the widest load takes."""
        return _vector(self.streams or self.accesses)

    @property
    def size(self) -> Index:
        return volume((*self.grid, self.rows, self.columns))

    @property
    def all_rows(self) -> int:
        """How many rows to choose tiles for, over the whole grid."""
        return typical(volume(self.grid)) * roomy(self.rows.extent)

    @property
    def elements(self) -> int:
        """How many to choose tiles for."""
        return self.all_rows * roomy(self.columns.extent)

    @cached_property
    def large_streams(self) -> list[Access]:
        """Those that are not small tables, which stay in the cache."""
        reaches = {access: size_bound(access.address, True) for access in self.streams}
        return [access for access, reach in reaches.items() if reach is None or 8 * hint(reach) >= self.elements]

    @cached_property
    def scattered(self) -> list[Access]:
        """The large streams that make no vectors: gathers, strided accesses, and windows on odd rows."""
        if self.rows.extent == 1 and len(self.streams) > len({access.pointer for access in self.streams}) + 3:
            return self.streams
        return [access for access in self.large_streams if stride_along(access.address, self.columns) != 1]


def axes_of(index: Index) -> frozenset[Axis]:
    return frozenset() if isinstance(index, int) else index.axes


def is_next_to(access: Access, axis: Axis) -> bool:
    """Whether the first two positions of an axis are neighbours in memory, even if it holds several flattened."""
    origin = dict.fromkeys(access.axes, 0)
    return bool(substitute(access.address, {**origin, axis: 1}) - substitute(access.address, origin) == 1)


def is_atomic(store: Store) -> bool:
    """Whether the hardware has an instruction for this scatter."""
    return store.combine in (Op.ADD, Op.MINIMUM, Op.MAXIMUM) and store.value.dtype in _ATOMIC_TYPES


def typical(extent: Index) -> int:
    """The extent to choose tiles for."""
    return max(hint(extent), 1)


def roomy(extent: Index) -> int:
    """The same for an axis that programs share out: a small hint must not make tiny tiles for all sizes."""
    return typical(extent) if isinstance(extent, int) else max(typical(extent), tuning.UNKNOWN_EXTENT)


def nest_of(kernel: Kernel) -> GridNest:
    if kernel.contractions:
        kernel = replace(kernel, stores=as_sums(kernel.stores))
    outer, inner = kernel.outer, kernel.inner
    scatters = [store for store in kernel.stores if store.scatters and inner]
    blocks = outer[:1] if kernel.limit is not None else ()
    if kernel.serial is not None:
        return _arrange(kernel, Pattern.CARRIED, outer, (kernel.serial,), inner)
    if any(store.combine and not is_atomic(store) for store in scatters):
        return _arrange(kernel, Pattern.ORDERED, blocks, outer[len(blocks) :], inner)
    folds = any(isinstance(node, Reduce | Scan) for node in kernel.nodes)
    along = all(store.scatters or not store.axes.isdisjoint(inner) for store in kernel.stores)
    if kernel.limit is None and not folds and (along or not inner):
        kernel = unrolled(kernel)
        axes = kernel.outer + kernel.inner
        return _arrange_pointwise(kernel, axes, _contiguous_traffic(kernel.stores, axes))
    traffic = _contiguous_traffic(kernel.stores, outer + inner)
    across, down = (max((traffic[axis] for axis in axes), default=0) for axes in (outer[len(blocks) :], inner))
    streams = any(not a.axes.isdisjoint(outer) and not a.axes.isdisjoint(inner) for a in _accesses(kernel.stores))
    is_long = typical(volume(inner)) >= tuning.NARROWEST_LOOP
    form = Pattern.COLUMNS if across > down and (streams or not is_long) else Pattern.ROWS
    return _arrange(kernel, form, blocks, outer[len(blocks) :], inner)


def _accesses(stores: Sequence[Store]) -> list[Access]:
    loads = [(node.source, node.address) for node in walk(roots_of(stores)) if isinstance(node, Load)]
    pairs = loads + [(store.target, store.address) for store in stores]
    return [Access(pointer, address) for pointer, address in pairs if isinstance(pointer, Pointer)]


def _vector(accesses: Sequence[Access]) -> int:
    return VECTOR_BYTES // min((access.pointer.dtype.itemsize for access in accesses), default=4)


def _contiguous_traffic(stores: Sequence[Store], axes: Sequence[Axis]) -> Counter[Axis]:
    """For each axis, the bytes of the accesses that walk through memory along it."""
    traffic: Counter[Axis] = Counter()
    for access in _accesses(stores):
        itemsize = access.pointer.dtype.itemsize
        strides = {axis: stride_along(access.address, axis) for axis in axes if axis in access.axes}
        steps = {axis: abs(hint(stride)) for axis, stride in strides.items() if stride is not None}
        nearest = min(steps, key=steps.__getitem__, default=None)
        if nearest is not None and steps[nearest] * itemsize < _SECTOR_BYTES:
            traffic[nearest] += itemsize * typical(volume(strides))
    return traffic


def _arrange_pointwise(kernel: Kernel, axes: tuple[Axis, ...], traffic: Counter[Axis]) -> GridNest:
    busiest = [axis for axis, nbytes in traffic.most_common(2) if 8 * nbytes >= max(traffic.values())]
    if len(busiest) == 2:
        rows, columns = sorted(busiest, key=axes.index)
        others = [axis for axis in axes if axis not in busiest]
        sides = [_lengthened(kernel, side, others) for side in (rows, columns)]
        shorter, longer = sorted(typical(volume(side)) for side in sides)
        if shorter > tuning.INTERLEAVED and shorter * longer >= tuning.LONG_ROW // 4:
            return _arrange(kernel, Pattern.TRANSPOSED, tuple(others), *sides)
    last = tuple(busiest[:1]) or axes[-1:]
    order = (*(axis for axis in axes if axis not in last), *last)
    nest = _along(kernel, order, may_flatten=False)
    if not nest.scattered:
        return nest
    # Scattered loads find their neighbours in the cache and scattered stores do not, so the stores set the order.
    written = max(kernel.stores, key=lambda store: typical(volume(store.axes)))
    strides: dict[Axis, Any] = {axis: stride_along(written.address, axis) for axis in axes}
    if not any(stride in (None, 0) for stride in strides.values()):
        order = tuple(sorted(axes, key=lambda axis: -abs(hint(strides[axis]))))
    return _along(kernel, order, may_flatten=True)


def _lengthened(kernel: Kernel, side: Axis, spare: list[Axis]) -> tuple[Axis, ...]:
    """A side too short for a tile takes the axis that continues it in memory, as a norm's groups continue channels."""
    if isinstance(side.extent, int) and side.extent < tuning.TRANSPOSED_SIDE:
        walking = [access for access in _accesses(kernel.stores) if stride_along(access.address, side) == 1]
        for axis in spare:
            if walking and all(stride_along(access.address, axis) == side.extent for access in walking):
                spare.remove(axis)
                return axis, side
    return (side,)


def _along(kernel: Kernel, axes: tuple[Axis, ...], may_flatten: bool) -> GridNest:
    """A pointwise nest whose columns are the last axis, or all the axes."""
    length = axes[-1].extent if axes else 1
    flattens = may_flatten and isinstance(volume(axes[1:]), int) and typical(length) < tuning.LONG_ROW
    if flattens or not _fills_tiles(length, _vector(_accesses(kernel.stores))):
        return _arrange(kernel, Pattern.POINTWISE, (), (), axes)
    return _arrange(kernel, Pattern.POINTWISE, (), axes[:-1], axes[-1:])


def _fills_tiles(extent: Index, vector: int) -> bool:
    """Whether rows of this length are better as an axis of the tile than flattened with the others."""
    if not isinstance(extent, int):
        return typical(extent) >= 16  # flattening would divide each position by a run-time number
    is_whole = extent % 64 == 0 or extent in (8, 16, 32)
    return is_whole or extent >= tuning.LONG_ROW or (extent > 200 and extent % vector == 0)


def _arrange(
    kernel: Kernel, form: Pattern, grid: tuple[Axis, ...], rows: tuple[Axis, ...], columns: tuple[Axis, ...]
) -> GridNest:
    """Flatten each of the two groups of axes into one."""
    fresh = 1 + max((axis.number for axis in grid + rows + columns), default=0)
    row, column = Axis(fresh, volume(rows)), Axis(fresh + 1, volume(columns))
    changes = {**_digits(row, rows), **_digits(column, columns)}

    def refold(node: Any) -> Any:
        if not isinstance(node, Reduce | Scan):
            return node
        return type(node)(node.op, (row if node.over == (kernel.serial,) else column,), node.body)

    stores = rewrite_stores(kernel.stores, changes, refold)
    stores = tuple(replace(store, scatters=store.scatters and bool(kernel.inner)) for store in stores)
    row_stop, column_stop = row.extent, column.extent
    if kernel.limit is not None and form is Pattern.CARRIED:
        row_stop = smaller(kernel.limit, row.extent)
    elif kernel.limit is not None:
        column_stop = smaller(kernel.limit, columns[0].extent) * volume(columns[1:])
    return GridNest(kernel, form, grid, row, column, row_stop, column_stop, stores)


def _digits(flat: Axis, axes: tuple[Axis, ...]) -> Mapping[Axis, Index]:
    if len(axes) == 1 or flat.extent == 0:
        return dict.fromkeys(axes, flat)
    return dict(zip(axes, unflatten(flat, [axis.extent for axis in axes])))
