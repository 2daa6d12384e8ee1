"""The launches that attention takes, and the tiles of each."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from stridewise_ir import (
    Apply,
    Attend,
    Attention,
    Axis,
    Const,
    Contraction,
    DType,
    Expr,
    Index,
    Kernel,
    Listed,
    Load,
    Op,
    Store,
    Symbol,
    apply,
    block_lists,
    ceil_div,
    has_dot,
    hint,
    positions,
    product,
    rewrite_stores,
    unflatten,
    value_range,
    walk,
    where,
)

from .. import tuning
from ..driver import Gpu
from ..nest import GridNest, Pattern, axes_of, roomy, typical
from ..tiling import Tiling, power_above
from ..variants import Variant, index_limits

NARROWEST = 16
"""Of any side of a `tl.dot`."""
_LARGEST_HEAD, _LARGEST_DECODED = 1024, 256
_FIRST_WITH_WARP_GROUPS = 90
_LINE = 64
"""16-bit floats in a line of shared memory."""

# By the widest head: rows, columns, warps and stages.
_FORWARD = {128: (64, 64, 4, 3), 256: (128, 64, 8, 2), _LARGEST_HEAD: (32, 32, 8, 1)}
_BY_QUERIES = {64: (64, 64, 4, 3), 128: (128, 64, 8, 3), 256: (128, 32, 8, 3), _LARGEST_HEAD: (16, 16, 8, 1)}
_BY_KEYS = {64: (64, 64, 4, 3), 128: (128, 64, 8, 3), 256: (64, 64, 8, 2), _LARGEST_HEAD: (16, 16, 8, 1)}
_FLOAT32 = {96: (64, 16, 4, 2), 128: (32, 32, 4, 2), _LARGEST_HEAD: (16, 16, 8, 1)}
_WITHOUT_TENSOR_CORES = 32, 16, 8, 1


def attends(step: Attend, gpu: Gpu) -> bool:
    attention = step.attention
    sizes = [value_range(width)[1] for width in attention.widths]
    dtypes = {node.right.dtype for node in attention.dots + attention.mixes}
    if max(sizes) > _LARGEST_HEAD or not all(_multiplies(dtype, gpu) for dtype in dtypes):
        return False
    if step.library_fuses:
        is_plain = attention.weight is not None and attention.scaled_and_masked(attention.weight.body) is not None
        is_narrow = max(sizes) <= _LARGEST_DECODED and all(dtype.is_half for dtype in dtypes)
        is_supported = gpu.has_tensor_cores and not attention.other_stores
        return is_plain and is_narrow and is_supported and _has_few_rows(attention)
    kernel = Kernel(attention.outer, attention.inner, attention.stores, ())
    return all(x.shared_bytes(x.tiling) <= gpu.shared_bytes for x in passes_of(kernel, gpu))


def fuses_scores(dtype: DType, count: int, head: int, trains: bool, gpu: Gpu) -> bool:
    widest = tuning.WIDEST_TRAINED_FLOAT32_HEAD if trains else tuning.WIDEST_FLOAT32_HEAD
    beats_library = gpu.has_tensor_cores and (dtype.is_half or head <= widest)
    return _multiplies(dtype, gpu) and (beats_library or count >= tuning.TOO_MANY_TO_STORE)


def _multiplies(dtype: DType, gpu: Gpu) -> bool:
    return dtype in (DType.FLOAT16, DType.FLOAT32) or (dtype is DType.BFLOAT16 and gpu.has_tensor_cores)


def _has_few_rows(attention: Attention) -> bool:
    _, _, member, query, _ = attention.axes
    rows = member.extent * query.extent
    is_shared = all(member not in x.axes and x.side >= hint(query.extent) for x in block_lists(attention.nodes))
    return attention.is_forward and isinstance(rows, int) and rows <= tuning.FEW_QUERIES and is_shared


def passes_of(kernel: Kernel, gpu: Gpu) -> list[Pass]:
    """The gradients at the queries and those at the keys get a pass each, so that no sum is shared."""
    whole = Attention(kernel.outer, kernel.inner, kernel.stores)

    def is_at_keys(store: Store) -> bool:
        axes = axes_of(store.address)
        is_sum = store.combine is not None and not store.scatters and whole.key in axes and whole.query not in axes
        return is_sum or any(store in whole.epilogue(mix) for mix in whole.mixes if len(mix.over) > 1)

    sides = [(side, tuple(x for x in kernel.stores if is_at_keys(x) == side)) for side in (True, False)]
    return [Pass(kernel, replace(whole, stores=stores), by_keys, gpu) for by_keys, stores in sides if stores]


@dataclass(frozen=True)
class Pass:
    kernel: Kernel
    given: Attention
    by_keys: bool
    gpu: Gpu

    @cached_property
    def is_packed(self) -> bool:
        """Whether the rows are the queries of all members, which then share one reading of the keys."""
        return _has_few_rows(self.given)

    @cached_property
    def rows(self) -> Axis:
        _, _, member, query, key = self.given.axes
        return Axis(-1, member.extent * query.extent) if self.is_packed else key if self.by_keys else query

    @property
    def across(self) -> Axis:
        return self.given.query if self.by_keys else self.given.key

    @cached_property
    def attention(self) -> Attention:
        """As it is written."""
        digits = self.given.axes[2:4] if self.is_packed else ()
        at = dict(zip(digits, unflatten(positions([self.rows])[0], [axis.extent for axis in digits])))
        return replace(
            self.given, stores=rewrite_stores(self.given.stores, at, _shortened if self.dtype.is_half else None)
        )

    @cached_property
    def listed(self) -> Listed | None:
        return next(iter(block_lists(self.given.nodes)), None)

    @property
    def dtype(self) -> DType:
        return self.given.dots[0].right.dtype

    def operands(self, dot: Contraction) -> tuple[Load, Load]:
        """Its own, and the one that streams."""
        assert isinstance(dot.left, Load) and isinstance(dot.right, Load)
        return (dot.right, dot.left) if self.by_keys else (dot.left, dot.right)

    def pieces(self, axis: Axis) -> list[tuple[int, int]]:
        """The start and the width of the one or two tiles that cover a head."""
        size = value_range(axis.extent)[1]
        fills_lines = self.dtype.is_half and self.gpu.capability >= _FIRST_WITH_WARP_GROUPS and not self.is_packed
        unit = _LINE if fills_lines and size > _LINE // 2 else NARROWEST
        whole = max(math.ceil(size / unit), 1) * unit
        first = power_above(whole + 1) // 2
        second = power_above(whole - first) if whole > first else 0
        return [(0, first), (first, second)] if 0 < second < first else [(0, first + second)]

    def suits_warp_groups(self, variant: Variant) -> bool:
        """Whether all tiles have lines of 128 bytes, and are read where they lie in shared memory.

        For others, the ptxas of CUDA 12 may get Hopper's asynchronous products wrong (triton-lang/triton#11781).
        """
        given = self.given
        operands = [(x, dot.over[0]) for dot in given.dots for x in (dot.left, dot.right)]
        operands += [(mix.right, given.column(mix)) for mix in given.mixes]
        return bool(variant.aligned) and all(
            x.dtype.is_half
            and all(width % _LINE == 0 for _, width in self.pieces(axis))
            and (variant.tiling.width % _LINE == 0 or (given.strides(x, axis) or [0])[-1] == 1)
            for x, axis in operands
        )

    @cached_property
    def _widths(self) -> tuple[list[int], list[int]]:
        """Of the dots and of the mixes."""
        axes = [dot.over[0] for dot in self.given.dots], [self.given.column(mix) for mix in self.given.mixes]
        dots, mixes = ([sum(width for _, width in self.pieces(axis)) for axis in some] for some in axes)
        return dots, mixes

    @cached_property
    def score_loads(self) -> list[Load]:
        """Those with an element for each score."""
        nodes = walk(self.given.terms, lambda node: isinstance(node, Contraction | Listed))
        return [x for x in nodes if isinstance(x, Load) and {self.given.query, self.given.key} <= x.axes]

    def shared_bytes(self, tiling: Tiling) -> int:
        """An estimate. The target checks what Triton really takes."""
        dots, mixes = self._widths
        streamed = sum(dots) + (sum(mixes) if self.given.is_forward else 0)
        copies = 2 if self.dtype is DType.FLOAT32 else 1
        operands = (tiling.rows * sum(dots) + tiling.stages * tiling.width * streamed) * self.dtype.itemsize * copies
        return operands + tiling.rows * tiling.width * tiling.stages * sum(x.dtype.itemsize for x in self.score_loads)

    @cached_property
    def tiling(self) -> Tiling:
        widest = max(max(some, default=0) for some in self._widths)
        if self.is_packed:
            block = min(max(tuning.KEY_BLOCK_BYTES // (power_above(widest) * self.dtype.itemsize), 32), 128)
            rows, columns, warps, stages = power_above(hint(self.rows.extent)), block, 4, 2
        else:
            table = _FORWARD if self.given.is_forward else _BY_KEYS if self.by_keys else _BY_QUERIES
            rows, columns, warps, stages = next(tiles for most, tiles in table.items() if widest <= most)
            if not self.gpu.has_tensor_cores:
                rows, columns, warps, stages = _WITHOUT_TENSOR_CORES
            elif self.dtype is DType.FLOAT32:
                rows, columns, warps, stages = next(tiles for most, tiles in _FLOAT32.items() if widest <= most)
        side, size = (self.listed.side, self.listed.size) if self.listed is not None else (rows, columns)
        fitted = min(power_above(roomy(self.rows.extent)), rows if self.is_packed else _fitting(rows, side))
        if not self.is_packed and fitted > tuning.FEW_QUERIES and self._count(fitted) < self.gpu.multiprocessors:
            fitted //= 2
        columns = min(power_above(roomy(self.across.extent)), _fitting(columns, size))
        tiling = Tiling(
            max(fitted, NARROWEST),
            (max(columns, NARROWEST),),
            min(warps, max(warps * fitted // rows, 4)),
            stages=stages,
        )
        while self.shared_bytes(tiling) > self.gpu.shared_bytes and (smaller := _smaller(tiling)):
            tiling = smaller
        return tiling

    def tile_count(self, rows: int) -> Index:
        """Tiles do not straddle the blocks of a mask."""
        if self.listed is None or self.is_packed or self.listed.side % rows == 0:
            return ceil_div(self.rows.extent, rows)
        return ceil_div(self.rows.extent, self.listed.side) * ceil_div(self.listed.side, rows)

    @property
    def grid(self) -> dict[Axis, Index]:
        """What programs share out besides the rows, and into how many."""
        batch, group, member, *_ = self.given.axes
        counts = {batch: self.given.batch_parts, group: group.extent}
        return counts if self.by_keys or self.is_packed else counts | {member: member.extent}

    def _count(
        self,
        rows: int,
    ) -> int:
        return typical(product(self.grid.values())) * typical(self.tile_count(rows))

    @property
    def slow_axes(self) -> int:
        """How many of the grid vary more slowly than the tile, so that what streams stays in the cache."""
        batch, group, *_ = (typical(axis.extent) for axis in self.given.axes)
        each = typical(self.across.extent) * 2 * self._widths[0][0] * self.dtype.itemsize
        return sum(count * each > tuning.CACHED_BYTES for count in (batch * group, group))

    @cached_property
    def splits(self) -> int:
        """Where rows are too few to fill the machine, this many programs take turns at the keys of each."""
        if not self.given.is_forward or not isinstance(self.given.query.extent, int):
            return 1
        wanted = tuning.SPLITS_PER_MULTIPROCESSOR * self.gpu.multiprocessors // self._count(tuning.FEW_QUERIES)
        shortest = tuning.SHORTEST_KEY_SPLIT
        if self.is_packed:
            shortest = min(tuning.KEY_BLOCK_BYTES // (self._widths[0][0] * self.dtype.itemsize), shortest)
        return max(min(wanted, tuning.MOST_KEY_SPLITS, math.ceil(roomy(self.across.extent) / shortest)), 1)

    def programs(self, tiling: Tiling) -> Index:
        return product([*self.grid.values(), self.tile_count(tiling.rows), self.splits])

    def nest(self, stores: Sequence[Store], columns: Axis | None = None) -> GridNest:
        columns = self.across if columns is None else columns
        kernel = replace(self.kernel, inner=())
        return GridNest(
            kernel, Pattern.ROWS, tuple(self.grid), self.rows, columns, self.rows.extent, columns.extent, tuple(stores)
        )

    def variants(self) -> list[Variant]:
        """The last counts on nothing, and has small tiles that compile quickly."""
        nest, attention = self.nest(self.attention.stores), self.attention
        contracted = [*(x for dot in attention.dots for x in self.operands(dot)), *(x.right for x in attention.mixes)]
        operands = {x.source for x in contracted if isinstance(x, Load)}
        written = {
            store.target for store in attention.stores if store not in attention.other_stores or not store.combine
        }
        rowwise = {*operands, *written, *(x.source for x in self.score_loads)}
        narrow, limits = index_limits(nest)
        sizes = walk(
            [*(axis.extent for axis in attention.outer[3:] + attention.inner), *(x.address for x in nest.accesses)]
        )
        even = tuple(x for x in sizes if isinstance(x, Symbol) and x.hint % nest.vector == 0)
        first, second = (tuple(p for p in self.kernel.pointers if p in some) for some in (rowwise, operands))
        fastest = Variant(self.tiling, narrow, first, even, limits if narrow else ())
        aligned = [Variant(self.tiling, narrow and not limits, second)] if even or fastest.limits else []
        small = Tiling(min(self.tiling.rows, tuning.FEW_QUERIES), (min(self.tiling.width, 32),), 4)
        return [fastest, *aligned, Variant(small, narrow and not limits)]


def _shortened(node: Any) -> Any:
    """Beside 16-bit operands, the last bit of a float32 that comes from a dot means nothing."""
    if not (isinstance(node, Apply) and node.dtype is DType.FLOAT32 and _is_score(node)):
        return node
    match node.op, node.args:
        case Op.CAST, (Apply(Op.WHERE, (test, *sides)),):
            return where(test, *(_shortened(x.to(DType.FLOAT32)) for x in sides))
        case Op.DIV, (value, Const() as divisor) if _is_moderate(divisor):
            return _shortened(value * (1 / divisor.value))
        case Op.MUL, (Apply(Op.MUL, (value, Const() as first)), Const() as second) if _is_moderate(
            first
        ) and _is_moderate(second):
            return value * (first.value * second.value)
        case Op.ADD, (Apply(Op.MUL) as term, other) | (other, Apply(Op.MUL) as term) if _is_score(term):
            return apply(Op.FMA, *term.args, other)
    return node


def _is_score(value: Expr) -> bool:
    """Whether it comes from a dot, and not from a mix."""
    contractions = [node for node in walk([value]) if isinstance(node, Contraction)]
    return bool(contractions) and not any(has_dot(node.left) for node in contractions)


def _is_moderate(factor: Const) -> bool:
    return 2**-20 < abs(factor.value) < 2**20


def _fitting(tile: int, block: int) -> int:
    """The largest tile that wastes little of a block."""
    while tile > NARROWEST and 4 * math.ceil(block / tile) * tile > 5 * block:
        tile //= 2
    return tile


def _smaller(tiling: Tiling) -> Tiling | None:
    if tiling.stages > 2:
        return replace(tiling, stages=2)
    if tiling.width > NARROWEST and 2 * tiling.width >= tiling.rows:
        return replace(tiling, columns=(tiling.width // 2,))
    if tiling.rows > NARROWEST:
        return replace(tiling, rows=tiling.rows // 2, warps=4)
    return replace(tiling, stages=1) if tiling.stages > 1 else None
