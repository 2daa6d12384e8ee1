"""One rewrite for reductions that would leave the machine idle: partial results by blocks, then a small kernel."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from stridewise_ir import (
    Axis,
    Buffer,
    DType,
    Expr,
    Index,
    Indirect,
    Node,
    Op,
    Reduce,
    Scan,
    Store,
    Traits,
    apply,
    ceil_div,
    const,
    dense_strides,
    flatten,
    hint,
    index_value,
    is_nonnegative,
    load,
    nonnegative,
    rewrite_stores,
    smaller,
    substitute,
    unflatten,
    volume,
    walk,
    where,
)

from .cost import size
from .loops import arrange, fresh_number, typical_stride
from .merging import runs_down_columns
from .nests import Nest, buffer_of, flat, put
from .statistics import moments, sampled_moments, statistic
from .usage import storages

_FEWEST_ROWS_IN_BLOCK = 32  # so that partial results are few beside the data
_MOST_SHORT_BLOCKS = 8
_GATHER_WEIGHT = 8  # each element costs a line of the cache


def can_split(nest: Nest) -> bool:
    """Whether one sweep does it all, and results are used only when the row is complete."""
    if nest.scatters or nest.has_columns or not nest.folds:
        return False
    if any(isinstance(node, Reduce | Scan) for node in walk(fold.body for fold in nest.folds)):
        return False
    if nest.scans:
        if nest.device == "cpu" and any(isinstance(fold, Scan) and fold.is_sequential for fold in nest.folds):
            return False
        return all(isinstance(fold, Scan) and fold.op is not Op.LOGADDEXP for fold in nest.folds)
    along = [root for store in nest.stores if not store.axes.isdisjoint(nest.inner) for root in store.roots]
    return not any(isinstance(node, Reduce) for node in walk(along))


def _short_run(nest: Nest, traits: Traits) -> Axis | None:
    """A short inner axis that an outer one continues in memory, as in a group norm with channels last."""
    if len(nest.inner) < 2 or size(nest.axes) < traits.least_block:
        return None
    streams = [x.address for x in nest.loads if x.axes >= {*nest.inner}]
    for run in nest.inner:
        length, others = size([run]), size(axis for axis in nest.inner if axis is not run)
        is_short = 1 < length < min(max(traits.shortest_run, traits.shortest_stretch), others)
        steps = [{(typical_stride(at, run), typical_stride(at, axis)) for at in streams} for axis in nest.outer]
        if is_short and {(1, length)} in steps:
            return run
    return None


def blocks_wanted(nest: Nest, traits: Traits) -> int:
    """Into how many blocks each row is best cut."""
    rows, length = size(nest.outer), size(nest.inner)
    if (run := _short_run(nest, traits)) is not None:
        return size([run])
    if runs_down_columns(nest):
        most = min(rows * length // traits.least_block, length // _FEWEST_ROWS_IN_BLOCK)
        wanted = min(traits.columns_to_fill // rows, most)
    else:
        gathers = any(isinstance(node, Indirect) and not node.axes.isdisjoint(nest.inner) for node in nest.nodes)
        wanted = min(traits.rows_to_fill // rows, length * (_GATHER_WEIGHT if gathers else 1) // traits.least_block)
    return wanted if wanted >= (4 if nest.scans else 2) else 1  # a scan in blocks reads its input twice


def split(nest: Nest, traits: Traits) -> Iterator[Nest]:
    """The kernels for an arranged nest. None has a statistic, or reduces over the outer axes."""
    if nest.has_columns:
        first, second = _carry_columns(nest, traits)
        yield from (_expand_statistics(first), arrange(second))
    elif can_split(nest) and (run := _short_run(nest, traits)) is not None:
        by_column = nest.on_axes([*nest.outer, run], [axis for axis in nest.inner if axis is not run], {})
        parts = _Blocks.of(by_column, blocks_wanted(by_column, traits), traits)
        first, second = _split_reductions(_Blocks(nest, parts.cut, (*parts.blocks, run)), traits)
        yield from (arrange(first) if first.limit is None else first, second)
    elif can_split(nest) and (blocks := blocks_wanted(nest, traits)) > 1:
        if nest.has_statistics and not runs_down_columns(nest):
            blocks = max(blocks, -(-size(nest.inner) // traits.longest_cached_row))  # its second sweep is then free
        parts = _Blocks.of(nest, blocks, traits)
        yield from _split_scans(parts) if nest.scans else _split_reductions(parts, traits)
    else:
        yield _expand_statistics(nest)


def _expand_statistics(nest: Nest) -> Nest:
    def expand(node: Any) -> Any:
        if isinstance(node, Reduce) and node.op.is_statistic:
            count = index_value(volume(node.over)).to(node.dtype)
            return statistic(node.op, *moments(node.body, node.over, count), count)
        return node

    return replace(nest, stores=rewrite_stores(nest.stores, rule=expand)) if nest.has_statistics else nest


def _cut(extent: Index, pieces: int, number: int, traits: Traits) -> tuple[Axis, Axis, Index | None]:
    """Axes for the block and for the position in it, and where that stops in each block if they are uneven."""
    least = -(-max(hint(extent), 1) // pieces)
    length = least + -least % max((1 << (least - 1).bit_length()) // traits.block_steps, 1)
    block, position = Axis(number, ceil_div(extent, length)), Axis(number + 1, length)
    left = extent - block * length
    return block, position, None if is_nonnegative(left - length) else left


def _partials(nest: Nest, number: int, dtype: DType, axes: tuple[Axis, ...]) -> tuple[Buffer, Index]:
    """A buffer with an element for each position of `axes`, and the address of that."""
    shape = tuple(axis.extent for axis in axes)
    name = f"{nest.writes[0].name}_part{number}"
    return Buffer(name, dtype, shape, dense_strides(shape), nest.device), flatten(axes, shape)


@dataclass(frozen=True)
class _Blocks:
    """A nest whose rows are cut. `whole` is the original, and in `cut` the `blocks` have become outer axes."""

    whole: Nest
    cut: Nest
    blocks: tuple[Axis, ...]

    @staticmethod
    def of(nest: Nest, wanted: int, traits: Traits) -> "_Blocks":
        inner, lifted = list(nest.inner), []
        while len(inner) > 1 and size(inner[:1]) <= wanted:
            wanted //= size(inner[:1])
            lifted.append(inner.pop(0))
        if wanted < 2:
            return _Blocks(nest, nest.on_axes([*lifted, *nest.outer], inner, {}), tuple(lifted))
        block, position, limit = _cut(inner[0].extent, wanted, fresh_number(nest), traits)
        at = {inner[0]: block * position.extent + position}
        cut = nest.on_axes([block, *lifted, *nest.outer], [position, *inner[1:]], at)
        return _Blocks(nest, replace(cut, limit=limit), (block, *lifted))

    @property
    def stop(self) -> Index:
        """Where the first inner axis ends in the current block."""
        extent = self.cut.inner[0].extent
        return extent if self.cut.limit is None else smaller(extent, self.cut.limit)

    @property
    def along(self) -> list[Store]:
        """The stores of `cut` that happen at each position of a row."""
        pairs = zip(self.cut.stores, self.whole.stores)
        return [store for store, original in pairs if not original.axes.isdisjoint(self.whole.inner)]

    @property
    def overwrites(self) -> bool:
        """Whether the sweep writes over what it reads, so that no element may be read out of turn."""
        written = {storage for store in self.along for storage in storages(buffer_of(store))}
        return any(not written.isdisjoint(storages(buffer)) for buffer in self.cut.reads)

    @property
    def count(self) -> Expr:
        """The number of elements in the current block."""
        return index_value(self.stop * volume(self.cut.inner[1:]))


def _split_reductions(parts: _Blocks, traits: Traits) -> Iterator[Nest]:
    whole, cut, blocks = parts.whole, parts.cut, parts.blocks
    partials: list[Store] = []

    @functools.cache  # a mean and a variance share their partial results
    def keep(value: Expr) -> tuple[Buffer, Index]:
        buffer, address = _partials(whole, len(partials), value.dtype, cut.outer)
        partials.append(put(buffer, address, value))
        return buffer, address

    def kept(value: Expr) -> Expr:
        buffer, address = keep(value)
        return load(flat(buffer), [address])

    def finish(fold: Reduce | Scan) -> Expr:
        if not fold.op.is_statistic:
            return Reduce(fold.op, blocks, kept(fold))
        # Blocks are combined in float64, around the mean of the first.
        count = parts.count.to(DType.FLOAT64)
        terms = fold.body, fold.over, parts.count.to(fold.dtype)
        is_sampled = size(cut.inner) > traits.longest_cached_column and runs_down_columns(cut) and not parts.overwrites
        found = sampled_moments(*terms, parts.stop) if is_sampled else moments(*terms)
        centre, distances, squares = (x.to(DType.FLOAT64) for x in found)
        means, address = keep(statistic(Op.CENTRE, centre, distances, squares, count))
        origin = load(flat(means), [substitute(address, dict.fromkeys(blocks, 0))], nonnegative(volume(blocks) - 1))
        distance = load(flat(means), [address]) - origin
        spread = kept(statistic(Op.SQUARED_DEVIATIONS, centre, distances, squares, count)) + count * distance * distance
        distances, squares = (Reduce(Op.ADD, blocks, x) for x in (count * distance, spread))
        total = index_value(volume(whole.inner)).to(DType.FLOAT64)
        return statistic(fold.op, origin, distances, squares, total).to(fold.dtype)

    last = [store for store in cut.stores if store not in parts.along]
    finished = {fold: finish(fold) for fold in cut.folds}
    yield replace(cut, stores=(*parts.along, *partials))
    yield replace(whole, inner=blocks, stores=rewrite_stores(last, finished))


def _split_scans(parts: _Blocks) -> Iterator[Nest]:
    whole, cut, [block] = parts.whole, parts.cut, parts.blocks
    totals: list[Store] = []
    carries, finished = [], {}
    for scan in cut.folds:
        # The error of a block's total would be a step in the results.
        is_wide = scan.op is Op.ADD and scan.dtype is DType.FLOAT32 and whole.device == "cpu"
        dtype = DType.FLOAT64 if is_wide else scan.dtype
        (total, address), (carry, _) = (_partials(whole, 2 * len(totals) + n, dtype, cut.outer) for n in (0, 1))
        totals.append(put(total, address, Reduce(scan.op, scan.over, scan.body.to(dtype))))
        carries.append(put(carry, address, Scan(scan.op, (block,), load(flat(total), [address]))))
        follows = nonnegative(block - 1)
        previous = load(flat(carry), [address - volume(whole.outer)], follows).to(scan.dtype)
        finished[scan] = apply(scan.op, where(follows, previous, const(scan.op.identity(scan.dtype), scan.dtype)), scan)
    yield replace(cut, stores=tuple(totals))
    yield replace(whole, inner=(block,), stores=tuple(carries))
    yield replace(cut, stores=rewrite_stores(parts.along, finished))
    if last := tuple(store for store in whole.stores if store.axes.isdisjoint(whole.inner)):
        yield replace(whole, inner=(), stores=last)


def _carry_columns(nest: Nest, traits: Traits) -> tuple[Nest, Nest]:
    """Rows in blocks, each of which sums its columns as it goes, and the nest that adds up the blocks."""
    blocks = traits.carried_blocks
    # Blocks of short rows need few registers, so more of them run at once.
    most = min(_MOST_SHORT_BLOCKS, size(nest.outer) // (_FEWEST_ROWS_IN_BLOCK * blocks))
    blocks *= max(min(traits.carried_in_registers // size(nest.inner), most), 1)
    block, serial, limit = _cut(volume(nest.outer), blocks, fresh_number(nest), traits)
    partials: list[Store] = []
    finished: dict[Node, Expr] = {}
    for fold in nest.folds:
        if fold.over == nest.outer:
            buffer, address = _partials(nest, len(partials), fold.dtype, (block, *nest.inner))
            partials.append(put(buffer, address, fold))
            finished[fold] = Reduce(fold.op, (block,), load(flat(buffer), [address]))
    by_row = [store for store in nest.stores if not store.axes.isdisjoint(nest.outer)]
    by_column = [store for store in nest.stores if store not in by_row]
    at = dict(zip(nest.outer, unflatten(block * serial.extent + serial, [axis.extent for axis in nest.outer])))
    rows = replace(nest, stores=(*by_row, *partials)).on_axes([serial], nest.inner, at)
    columns = replace(nest, outer=nest.inner, inner=(block,), stores=rewrite_stores(by_column, finished))
    return replace(rows, outer=(block,), serial=serial, limit=limit), columns
