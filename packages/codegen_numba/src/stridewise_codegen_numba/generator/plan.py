"""How a kernel is looped: which axis fills the lanes, how wide they are, and how the work is cut into tasks."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from stridewise_codegen_numba import tuning
from stridewise_codegen_numba.generator.prefetching import typical_bytes
from stridewise_codegen_numba.generator.unrolling import interleaved
from stridewise_codegen_numba.machine import LINE_BYTES, SHUFFLED_STRIDES, Machine
from stridewise_ir import (
    Apply,
    Axis,
    Expr,
    Index,
    Indirect,
    Kernel,
    Load,
    Node,
    NonNegative,
    Reduce,
    Scan,
    Store,
    hint,
    stride_along,
    volume,
    walk,
)

_CACHE_WAY_BYTES = 4096


@dataclass(frozen=True)
class LoopPlan:
    axis: Axis | None
    """The axis along the lanes. With none the code is scalar."""
    native: int
    """The lanes in one register."""
    width: int
    """The lanes in one step of the main loop."""
    work: float
    """For each position of all the axes."""
    chunks: Mapping[Axis, int]
    """How much of each outer axis one task covers."""
    across: Axis | None = None
    """The axis along which the `transposed` accesses are contiguous."""
    transposed: tuple[Load | Store, ...] = ()
    """Accesses that go through a tile on the stack."""
    banded: bool = False
    """Columns are reduced a few rows at a time across a wide block, so that memory is read in order."""
    streamed: tuple[Store, ...] = ()
    """Results too large for any cache. Writing them past the caches spares reading their old contents."""
    may_repeat: bool = False
    """A position can be computed twice, so a last step may overlap the one before it, and need no mask."""


def looped_axes(kernel: Kernel) -> tuple[Axis, ...]:
    """The axes inside a row."""
    return kernel.inner if kernel.serial is None else (kernel.serial, *kernel.inner)


def plan_kernel(kernel: Kernel, machine: Machine) -> LoopPlan:
    accesses: list[Load | Store] = [*kernel.stores, *(node for node in kernel.nodes if isinstance(node, Load))]
    sizes = [node.dtype.itemsize for node in kernel.nodes if isinstance(node, Load) and node.axes]
    sizes += [node.dtype.itemsize for node in kernel.nodes if isinstance(node, Apply) and node.dtype.is_float]
    sizes += [store.value.dtype.itemsize for store in kernel.stores]
    native = machine.vector_bytes // (8 if min(sizes) == 8 else 4)

    candidates = [axis for axis in kernel.outer + kernel.inner if _can_vectorise(kernel, axis)]
    tiles = {axis: _transposable(kernel, accesses, axis, native) for axis in candidates}
    if not kernel.inner and (straight := [a for a in candidates if _runs_along(accesses, a, native)]):
        # What another axis would hoist is never worth a transposition.
        candidates = [a for a in candidates if a in straight or not tiles[a][1]]
    costs: dict[Axis | None, float] = {a: _cost(kernel, a, native, tiles[a][1]) for a in reversed(candidates)}
    costs[None] = _cost(kernel, None, 1, ())
    axis = min(costs, key=lambda a: costs[a] * (2 if _leaves_one_task(kernel, a, native) else 1))
    work = max(costs[axis], 1) / max(hint(volume(kernel.outer + looped_axes(kernel))), 1)
    if axis is None:
        return LoopPlan(None, 1, 1, work, _task_chunks(kernel, work, {}))

    gains_nothing = costs[axis] < tuning.LEAST_UNROLLED_WORK or work * native > tuning.HEAVY_STEP
    width = native * (1 if gains_nothing else 2 if work * native > tuning.LIGHT_STEP else 4)
    sums = sum(max(node.dtype.itemsize, 4) for node in kernel.nodes if isinstance(node, Reduce))
    while width > 2 * native and sums * width > machine.registers * machine.vector_bytes:
        width //= 2  # the accumulators would not fit in registers
    if axis in kernel.outer and sums and any(_picks_rows(node, axis, kernel) for node in kernel.nodes):
        while 2 * width <= hint(axis.extent) and 4 * sums * width <= machine.registers * machine.vector_bytes:
            width *= 2  # each step finds and checks its row anew
    across, transposed = tiles[axis]
    if across is not None:
        chunks = _tile_chunks(kernel, work, axis, across, native, transposed[0], machine.is_zen)
        widest = tuning.TILE_SIDE // 2 if chunks.get(axis) == tuning.TILE_SIDE // 2 else tuning.TILE_SIDE
        return LoopPlan(axis, native, min(width, widest), work, chunks, across, transposed)
    written = _only_written(kernel)
    streamed = _too_large_to_cache(kernel, written, axis)
    chunks = _task_chunks(kernel, work / (tuning.STREAMED_TASKS if streamed else 1), {axis: width})
    banded = _wants_bands(kernel, accesses, axis, width)
    may_repeat = not (kernel.inner or streamed) and len(written) == len(kernel.stores)
    return LoopPlan(axis, native, width, work, chunks, banded=banded, streamed=streamed, may_repeat=may_repeat)


def _runs_along(accesses: Sequence[Load | Store], axis: Axis, lanes: int) -> bool:
    return hint(axis.extent) >= lanes and all(stride_along(access.address, axis) in (0, 1) for access in accesses)


def _only_written(kernel: Kernel) -> tuple[Store, ...]:
    read = {node.source for node in kernel.nodes if isinstance(node, Load)}
    return tuple(store for store in kernel.stores if not (store.combine or store.scatters or store.target in read))


def _picks_rows(node: Node, axis: Axis, kernel: Kernel) -> bool:
    return isinstance(node, Indirect) and axis not in node.axes and not node.axes.isdisjoint(kernel.inner)


def _leaves_one_task(kernel: Kernel, axis: Axis | None, lanes: int) -> bool:
    """Whether all the rows of a scatter, which cannot be split, would share one vector and so one thread."""
    return axis in kernel.outer and any(s.scatters for s in kernel.stores) and hint(volume(kernel.outer)) <= lanes


def _can_vectorise(kernel: Kernel, axis: Axis) -> bool:
    if axis.extent in (0, 1):
        return False
    if axis in kernel.outer:
        return kernel.serial is None and not (isinstance(kernel.limit, Node) and axis in kernel.limit.axes)
    if any(isinstance(node, Scan) and node.is_sequential for node in kernel.nodes):
        return False
    strides = [stride_along(store.address, axis) for store in kernel.stores if store.scatters]
    # The lanes of a scatter must keep their order among the other inner axes. They may collide if the last just wins.
    overwrites = len(kernel.stores) == 1 and not kernel.stores[0].combine
    return all(
        axis is kernel.inner[-1] and (overwrites if s is None else isinstance(s, int) and s != 0) for s in strides
    )


def _transposable(
    kernel: Kernel, accesses: Sequence[Load | Store], axis: Axis, native: int
) -> tuple[Axis | None, tuple[Load | Store, ...]]:
    """The accesses that stride along `axis` but are contiguous along one other axis, and that axis."""
    if kernel.inner and not _row_fits_tile(kernel, axis):
        return None, ()
    if kernel.serial is not None or kernel.limit is not None or hint(axis.extent) < native:
        return None, ()
    for across in kernel.inner if kernel.inner and axis in kernel.outer else kernel.outer:
        found = tuple(
            access
            for access in accesses
            if across is not axis
            and (hint(across.extent) >= native or across in kernel.inner)
            and access.mask is None
            and (isinstance(access, Load) or not (access.combine or access.scatters))
            and stride_along(access.address, across) == 1
            and (stride := stride_along(access.address, axis)) is not None
            and hint(stride) > 4
            and not any(isinstance(node, Reduce | Scan) for node in walk([access.address]))
        )
        if found:
            return across, found[:4]
    return None, ()


def _row_fits_tile(kernel: Kernel, axis: Axis) -> bool:
    length = kernel.inner[0].extent
    if len(kernel.inner) > 1 or not isinstance(length, int):
        return False
    if axis in kernel.inner:
        return length <= tuning.LONGEST_TRANSPOSED_ROW
    # Each lane takes a row. Sparing short rows two folds across the lanes repays the transposing.
    folds = [node for node in kernel.nodes if isinstance(node, Reduce | Scan)]
    is_short = tuning.SHORTEST_LANE_ROW <= length < tuning.LANE_ROW_LIMIT
    return is_short and len(folds) > 1 and all(isinstance(fold, Reduce) for fold in folds)


def _cost(kernel: Kernel, axis: Axis | None, lanes: int, transposed: Sequence[Load | Store]) -> float:
    """The instructions that the kernel executes with `axis` along the lanes, given what is hoisted."""
    groups = kernel.outer, looped_axes(kernel)
    order = [a for group in groups for a in sorted(group, key=lambda a: a is axis)]
    trips: dict[Axis, int] = {}
    count = 1
    for looped in order:
        extent = max(hint(looped.extent), 1)
        trips[looped] = count = count * (math.ceil(extent / lanes) if looped is axis else extent)
    rows = trips[order[len(kernel.outer) - 1]] if kernel.outer else 1

    cost = float(sum(trips.values()))
    # Regions spare all but the edges a test of the position.
    stores = [replace(store, mask=None) if isinstance(store.mask, NonNegative) else store for store in kernel.stores]
    items: list[Node | Store] = [*kernel.nodes, *stores]
    shuffled = () if axis is None else {store for group in interleaved(stores, axis) for store in group}
    for item in items:
        if not isinstance(item, Load | Store):
            each = _operation_cost(item, axis, lanes)
        elif item in transposed:
            each = tuning.TRANSPOSED_COST
        else:
            each = tuning.INTERLEAVED_COST if item in shuffled else _access_cost(item, axis, lanes)
        if isinstance(item, Reduce):
            cost += count + rows * (3 * math.log2(lanes) + 4) * (axis in item.over)
        else:
            cost += each * max((trips[a] for a in item.axes), default=0)
    return cost


def _access_cost(access: Load | Store, axis: Axis | None, lanes: int) -> float:
    stride = 0 if axis is None else stride_along(access.address, axis)
    if stride in (0, 1):
        return 1.5 if stride == 0 else 2
    if isinstance(access, Load) and stride in (-1, *SHUFFLED_STRIDES):
        return 2 + 2 * abs(hint(stride))
    if isinstance(access, Store) and access.scatters and _shares_a_set(stride, access.value.dtype.itemsize):
        return lanes * tuning.CONFLICT_COST
    if isinstance(access, Load) and stride is not None and abs(hint(stride)) * access.dtype.itemsize < LINE_BYTES:
        return lanes * tuning.NEAR_COST
    if isinstance(access, Load):
        each = tuning.GATHERED_COST
    else:
        each = tuning.COMBINED_COST if access.combine else tuning.SCATTERED_COST
    return lanes * each * (1 if stride is None else tuning.FAR_FACTOR)


def _shares_a_set(stride: Index | None, itemsize: int) -> bool:
    """Whether elements that far apart compete for one set of the first cache."""
    return isinstance(stride, int) and stride * itemsize % _CACHE_WAY_BYTES == 0


def _operation_cost(node: Node, axis: Axis | None, lanes: int) -> float:
    if isinstance(node, Apply):
        return node.op.cost
    if isinstance(node, Scan):
        return node.op.cost * (1 + 3 * math.log2(lanes) * (axis in node.over))
    return 1 if isinstance(node, Expr) else 0 if isinstance(node, Axis) else 0.25


def _task_chunks(kernel: Kernel, work: float, least: Mapping[Axis, int]) -> dict[Axis, int]:
    row_work = work * max(hint(volume(looped_axes(kernel))), 1)
    return cut(kernel.outer, tuning.TASK_WORK / row_work, least)


def _tile_chunks(
    kernel: Kernel, work: float, axis: Axis, across: Axis, native: int, transposed: Load | Store, is_zen: bool
) -> dict[Axis, int]:
    """A task that transposes covers one tile."""
    is_large = typical_bytes(transposed) >= tuning.SQUARE_TILE_BYTES
    side = 2 * tuning.TILE_SIDE if is_large else tuning.TILE_SIDE
    sides = {axis: side, across: side if axis in kernel.outer else native * 2}
    if is_zen and not is_large and not kernel.inner:
        # The next task continues the same rows. AMD's processors keep up with 16 of them, and Intel's prefer squares.
        rows, columns = (a for a in kernel.outer if a in sides)
        sides = {rows: tuning.TILE_SIDE // 2, columns: 2 * tuning.TILE_SIDE}
    chunks = _task_chunks(kernel, work, sides)
    chunks = {a: min(sides.get(a, 1), chunks[a]) for a in kernel.outer}
    for short in () if kernel.inner else (across, axis):
        if isinstance(short.extent, int) and chunks[short] < short.extent <= tuning.LONGEST_WHOLE_SIDE:
            return {**chunks, short: short.extent}  # the tile is then one run of memory, and has no thin remainder
    return chunks


def cut(axes: Sequence[Axis], positions: float, units: Mapping[Axis, int]) -> dict[Axis, int]:
    """The extents of a tile of about that many positions, filled from the last axis, in whole `units`."""
    chunks = {}
    for axis in reversed(axes):
        unit, extent = units.get(axis, 1), max(hint(axis.extent), 1)
        chunk = max(1, round(positions / unit)) * unit
        if isinstance(axis.extent, int) and extent <= max(chunk, 1.5 * positions):
            chunk = extent
        elif extent <= 1.5 * positions:
            chunk = max(chunk, math.ceil(extent / unit) * unit)
        chunks[axis] = chunk
        positions /= min(chunk, extent)
    return chunks


def _too_large_to_cache(kernel: Kernel, written: Sequence[Store], axis: Axis) -> tuple[Store, ...]:
    if kernel.inner or kernel.batched or hint(axis.extent) < tuning.SHORTEST_STREAM:
        return ()
    loads = [node for node in kernel.nodes if isinstance(node, Load)]
    if sum(map(_likely_bytes, loads)) + sum(map(_likely_bytes, kernel.stores)) < 2 * tuning.UNCACHED_BYTES:
        return ()  # with little else passing through, the last cache keeps even so large a result
    plain = (store for store in written if store.mask is None and stride_along(store.address, axis) == 1)
    return tuple(store for store in plain if typical_bytes(store) >= tuning.UNCACHED_BYTES)


def _likely_bytes(access: Load | Store) -> float:
    """A kernel knows each dynamic size only as the power of two above it, which is some √2 times too much."""
    return typical_bytes(access) / math.sqrt(2 ** sum(not isinstance(axis.extent, int) for axis in access.axes))


def _wants_bands(kernel: Kernel, accesses: Sequence[Load | Store], axis: Axis, width: int) -> bool:
    if axis not in kernel.outer or hint(volume(kernel.inner)) <= tuning.LONGEST_UNBANDED or hint(axis.extent) <= width:
        return False
    if any(isinstance(node, Reduce | Scan) and axis not in node.axes for node in kernel.nodes):
        return False
    return any(stride_along(a.address, axis) == 1 and not a.axes.isdisjoint(kernel.inner) for a in accesses)
