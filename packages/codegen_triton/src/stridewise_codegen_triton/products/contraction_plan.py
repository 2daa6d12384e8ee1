"""Lays out contractions of a few rows with a large weight, so that each thread streams whole vectors of the weight."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from stridewise_ir import (
    Axis,
    Contraction,
    DType,
    Expr,
    Index,
    Kernel,
    Load,
    Op,
    Pointer,
    Reduce,
    Store,
    ceil_div,
    flatten,
    hint,
    load,
    positions,
    rewrite_stores,
    roots_of,
    substitute,
    volume,
    walk,
)

from .. import tuning
from ..nest import VECTOR_BYTES, typical
from ..tiling import power_above, power_below

GROUPS, QUAD = 8, 4
"""A warp's threads are 8 groups of 4. A group holds a row of each operand, and its threads share out the depth."""
STEP = 4
"""The elements of each row that one thread gives to one matrix instruction."""
MOST_ROWS = 32
"""Of the input, in one program."""
PITCH = 33
"""The words of shared memory for one sum of each lane. The odd one spreads those of a lane over the banks."""

_LONGEST_RUN = 64
_MOST_SUMS = 64
"""Of one thread."""
_MOST_SHARED_SUMS = 256
"""Of one thread in each warp. They then fit in the shared memory that a kernel may declare."""
_RESIDENT_WARPS, _FEW_SUMS = 32, 8
"""So many warps have 64 registers for each thread, which is enough beside that many sums."""
_FEWEST_WARPS, _MOST_WARPS = 4, 16


@dataclass(frozen=True)
class Part:
    """Stores that need the same contractions. Each program works on one part."""

    columns: Axis
    """Those of the weight."""
    stores: tuple[Store, ...]

    @cached_property
    def contractions(self) -> list[Contraction]:
        return [node for node in walk(roots_of(self.stores)) if isinstance(node, Contraction)]

    @cached_property
    def sources(self) -> set[object]:
        return {node.source for node in walk(roots_of(self.stores)) if isinstance(node, Load)}


@dataclass(frozen=True)
class ContractionPlan:
    batch: Axis
    rows: Axis
    """Those of the small operand, which may be either."""
    depth: Axis
    parts: tuple[Part, ...]
    weight_is_left: bool
    run: int
    """Neighbouring elements of the depth that a thread takes."""
    columns: int
    """Neighbouring columns that a thread takes."""
    runs: int
    """In one turn of its loop."""
    warps: int
    """They share out the depth."""
    resident: int = 0
    """The programs that should fit on a multiprocessor at once. 0 leaves that to the compiler."""

    def operands(self, contraction: Contraction) -> tuple[Expr, Expr]:
        """The weight and the input."""
        pair = contraction.left, contraction.right
        return pair if self.weight_is_left else (pair[1], pair[0])

    @property
    def row_tiles(self) -> int:
        """Of 8 rows each, in one program."""
        return power_above(ceil_div(min(typical(self.rows.extent), MOST_ROWS), GROUPS))  # type: ignore[arg-type]

    @property
    def sums(self) -> int:
        """The most that a thread accumulates."""
        return 2 * self.row_tiles * self.columns * max(len(part.contractions) for part in self.parts)

    @property
    def row_blocks(self) -> Index:
        return ceil_div(self.rows.extent, GROUPS * self.row_tiles)

    def column_blocks(self, part: Part) -> Index:
        return ceil_div(part.columns.extent, GROUPS * self.columns)

    @property
    def programs(self) -> Index:
        return sum(map(self.column_blocks, self.parts)) * self.batch.extent * self.row_blocks


def is_streamable(depth: Index, dtype: DType) -> bool:
    return dtype.is_half and isinstance(depth, int) and depth > 0 and depth % STEP == 0


def plan_contractions(kernel: Kernel, multiprocessors: int) -> ContractionPlan | None:
    """None if the matrix instructions cannot take this kernel."""
    if not kernel.contractions or len(kernel.outer) != 3 or len(kernel.inner) != 1:
        return None
    (batch, rows, columns), [depth] = kernel.outer, kernel.inner
    dtypes = {x.dtype for node in kernel.contractions for x in (node.left, node.right)}
    if len(dtypes) != 1 or not is_streamable(depth.extent, dtypes.pop()):
        return None
    weight_is_left = typical(rows.extent) > max(typical(columns.extent), MOST_ROWS)
    if weight_is_left:
        rows, columns = columns, rows
    plan = ContractionPlan(batch, rows, depth, _parts(kernel.stores, columns), weight_is_left, STEP, 2, 1, 1)
    if plan.sums > _MOST_SHARED_SUMS:
        return None
    return _share_out_depth(_fit_vectors(plan, multiprocessors), multiprocessors)


def _parts(stores: tuple[Store, ...], columns: Axis) -> tuple[Part, ...]:
    groups: list[Part] = []
    for store in stores:
        joined = [group for group in groups if _belong_together(group, Part(columns, (store,)))]
        groups = [group for group in groups if group not in joined]
        groups.append(Part(columns, (*(s for group in joined for s in group.stores), store)))
    parts: list[Part] = []
    for group in groups:
        wider = _continued(parts[-1], group.stores, columns) if parts else None
        parts[len(parts) - bool(wider) :] = [wider or group]
    return tuple(parts)


def _belong_together(a: Part, b: Part) -> bool:
    """Parts run in any order, so none may overwrite what another reads."""
    if not (a.contractions and b.contractions and set(a.contractions).isdisjoint(b.contractions)):
        return True
    return any(store.target in reader.sources for writer, reader in ((a, b), (b, a)) for store in writer.stores)


def _continued(part: Part, stores: tuple[Store, ...], columns: Axis) -> Part | None:
    """The scheduler cuts wide products to a common width. This joins the next such piece to those before it."""
    if rewrite_stores(part.stores, {part.columns: part.columns.extent + columns}) != stores:
        return None
    wider = Axis(columns.number, part.columns.extent + columns.extent)
    return Part(wider, rewrite_stores(part.stores, {part.columns: wider}))


def _fit_vectors(plan: ContractionPlan, multiprocessors: int) -> ContractionPlan:
    """Give a thread as much of the depth, or as many columns, as one vector of the weight holds."""
    part, depth = plan.parts[0], hint(plan.depth.extent)
    weight = plan.operands(part.contractions[0])[0]
    loads = [node for node in walk([weight]) if isinstance(node, Load) and {plan.depth, part.columns} <= node.axes]
    if not loads:
        return plan
    main = max(loads, key=lambda x: hint(x.address) * x.dtype.itemsize)
    along_depth, along_columns = (_elements_in_a_vector(main, axis) for axis in (plan.depth, part.columns))
    if along_columns > along_depth:
        in_a_word = _positions_within(main, plan.depth, 1)
        run = math.gcd(max(in_a_word, STEP), depth)
        columns = min(along_columns, 2 * GROUPS, 2 * power_below(_MOST_SUMS // plan.sums))
        return replace(plan, run=run, columns=columns)
    # With two vectors each, a group reads a whole line of the cache at once. Half lines cost a fifth of the speed.
    plan = replace(plan, run=math.gcd(max(along_depth, STEP, min(2 * along_depth, tuning.LONG_RUN)), depth))
    reads_much_input = plan.run * plan.row_tiles >= tuning.LONG_RUN and len(part.contractions) == 1
    wider = replace(plan, columns=4)
    return wider if reads_much_input and hint(wider.programs) >= 1.5 * multiprocessors else plan


def _elements_in_a_vector(access: Load, axis: Axis) -> int:
    return _positions_within(access, axis, VECTOR_BYTES // access.dtype.itemsize)


def _positions_within(access: Load, axis: Axis, elements: int) -> int:
    """How many positions from the start of an axis lie in that many elements of memory: a power of two."""
    at_start = dict.fromkeys(access.axes, 0)
    count = 1
    while count < _LONGEST_RUN:
        first, last = (substitute(access.address, at_start | {axis: n}) for n in (0, 2 * count - 1))
        if not isinstance(distance := last - first, int) or not 0 <= distance < elements:
            break
        count *= 2
    return count


def _share_out_depth(plan: ContractionPlan, multiprocessors: int) -> ContractionPlan:
    """The most warps and runs that are of use, and where possible such that they divide the depth."""
    quads = ceil_div(hint(plan.depth.extent), plan.run * QUAD)
    assert isinstance(quads, int)
    streams = plan.columns * max(len(part.contractions) for part in plan.parts)
    wanted = power_above(tuning.WARPS_TO_FILL * multiprocessors // typical(plan.programs))
    warps = min(max(wanted, _FEWEST_WARPS), _MOST_WARPS, power_below(min(quads, _MOST_SHARED_SUMS // plan.sums)))
    most_runs = tuning.MOST_UNROLLED_WEIGHTS // (streams * plan.run)
    runs = max((n for n in range(1, most_runs + 1) if (quads // warps) % n == 0), default=1)
    resident = min(-(-typical(plan.programs) // multiprocessors), _RESIDENT_WARPS // warps)
    return replace(plan, warps=warps, runs=runs, resident=resident if plan.sums <= _FEW_SUMS else 0)


def splits_wanted(kernel: Kernel, multiprocessors: int) -> int:
    """Into how many ranges to cut the depth, where the columns are too few to fill the machine."""
    plan = plan_contractions(kernel, multiprocessors)
    if plan is None or not isinstance(volume(kernel.outer), int):
        return 1
    splits, depth = 1, hint(plan.depth.extent)
    while hint(plan.programs) * splits * 4 < 3 * multiprocessors:
        if depth // (2 * splits) < tuning.SHORTEST_SPLIT_DEPTH or depth % (2 * splits * _LONGEST_RUN):
            break
        splits *= 2
    return splits


def partial_sums_bytes(kernel: Kernel, splits: int) -> Index:
    return len(kernel.contractions) * splits * volume(kernel.outer) * DType.FLOAT32.itemsize


def split_depth(kernel: Kernel, splits: int, workspace: Pointer) -> tuple[Kernel, Kernel]:
    """One kernel that leaves partial sums in the workspace, and one that adds them and runs the epilogue."""
    (batch, *tile), [depth] = kernel.outer, kernel.inner
    wide, short = Axis(batch.number, batch.extent * splits), Axis(depth.number, depth.extent // splits)
    split = Axis(depth.number, splits)
    moved = {batch: wide // splits, depth: wide % splits * short.extent + short}
    shape = [len(kernel.contractions), wide.extent, *(axis.extent for axis in tile)]
    stores: list[Store] = []
    totals: dict[Any, Expr] = {}
    for n, node in enumerate(kernel.contractions):
        partial = Contraction((short,), substitute(node.left, moved), substitute(node.right, moved), node.dtype)
        stores.append(Store(workspace, (flatten([n, wide, *positions(tile)], shape),), partial))
        address = flatten([n, positions([batch])[0] * splits + split, *positions(tile)], shape)
        totals[node] = Reduce(Op.ADD, (split,), load(workspace, [address]))
    return (
        replace(kernel, outer=(wide, *tile), inner=(short,), stores=tuple(stores)),
        replace(kernel, inner=(split,), stores=rewrite_stores(kernel.stores, totals)),
    )
