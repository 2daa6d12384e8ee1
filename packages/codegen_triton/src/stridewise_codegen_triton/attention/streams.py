"""The loops over the side that streams. They leave out what a mask hides, and the tests that it passes for certain."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from stridewise_ir import NO_BAND, Axis, Band, Index, Listed, Load, block_lists, ceil_div, hint, substitute

from ..nest import typical
from ..tiling import power_above
from ..values import Values
from .passes import Pass

FIRST_ROW = Axis(-2, 1 << 40)
"""Of a program's tile."""
_MOST_SCANNED = 4096
"""Elements of a mask that a program looks at in one step."""


@dataclass(frozen=True)
class Tile:
    """Where it starts, where its positions stop if they may do so inside it, and what is known of them."""

    first: str
    stop: str | None
    facts: Mapping[Any, Any]


class Stream:
    """Each tile is yielded inside its loop. `start` and `stop` name the program's own rows, and `split` its turn."""

    def __init__(self, values: Values, own: Pass) -> None:
        self._values, self._own = values, own
        self._width, self._stages = values.variant.tiling.width, values.variant.tiling.stages
        self._length = own.across.extent
        self._stop = None if self._length % self._width == 0 else values.text(self._length)

    def tiles(self) -> Iterator[Tile]:
        given, lists = self._own.given, block_lists(self._own.attention.terms)
        if lists:
            for listed, facts in lists.items():
                yield from self._listed(listed, facts)
        elif given.weight is None:
            yield from self._in_band(given.band_of_terms)
        elif self._own.is_packed and (mask := (given.scaled_and_masked(given.weight.body) or (1, None))[1]) is not None:
            yield from self._shown_by(mask)
        else:
            yield from self._in_band(given.band(given.weight.body))

    def _loop(self, begin: object, end: object, stages: int | None = None) -> Any:
        splits = self._own.splits
        bounds = f"{begin} + split, {end}, {splits}" if splits > 1 else f"{begin}, {end}"
        return self._values.block(f"for turn in tl.range({bounds}, num_stages={stages or self._stages})")

    def _tile(self, number: str, stop: str | None, facts: Mapping[Any, Any] | None = None) -> Tile:
        first = self._values.name("first", f"tl.cast({number}, {self._values.index_type}) * {self._width}")
        return Tile(first, stop, facts or {})

    def _in_band(self, band: Band) -> Iterator[Tile]:
        values, own, width = self._values, self._own, self._width
        count = ceil_div(self._length, width)
        if band is NO_BAND:
            whole = 0 if own.splits > 1 and self._stop else self._length // width
            for begin, end, stop in (0, whole, None), (whole, count, self._stop):
                if begin != end:
                    with self._loop(values.typed(begin), values.typed(end), 1 if begin != 0 else None):
                        yield self._tile("turn", stop)
            return
        low, high = (None if x is None else -x for x in (band.high, band.low)) if own.by_keys else (band.low, band.high)
        near, far = (
            (values.typed(0), values.typed(own.given.query.extent - 1)) if own.is_packed else ("start", "stop - 1")
        )
        length = values.typed(self._length)
        starts = [f"{row} + {values.operand(low)}" for row in (near, far)] if low is not None else [values.typed(0)] * 2
        stops = [f"{row} + {values.operand(high + 1)}" for row in (near, far)] if high is not None else [length] * 2
        values.line(f"begin, clear, unclear, end = sw.edges({', '.join(starts + stops)}, {length}, {width})")
        if not band.is_certain and not own.given.is_forward:
            holds = values.name("holds", f"{self._lowest_shift()} > {band.floor!r}")
            values.line(f"begin, end = tl.where({holds}, begin, 0), tl.where({holds}, end, {values.typed(count)})")
        if own.is_packed:
            with self._loop("begin", "end"):
                yield self._tile("turn", self._stop)
        else:
            with self._loop("clear", "unclear"):
                yield self._tile("turn", None, band.inside)
            with self._loop("begin", "end - (unclear - clear)"):
                yield self._tile("turn + tl.where(turn < clear, 0, unclear - clear)", self._stop)
        if not band.is_certain and own.given.is_forward:
            tops = f'tl.where({values.row_mask}, top, float("inf"))' if values.row_mask else "top"
            holds = values.name("holds", f"sw.lowest({tops}) > {band.floor!r}")
            with self._loop(values.typed(0), f"tl.where({holds}, 0, {values.typed(count)} - (end - begin))", 1):
                yield self._tile("turn + tl.where(turn < begin, 0, end - begin)", self._stop)

    def _lowest_shift(self) -> str:
        values, given = self._values, self._own.given
        found = given.exponential(given.terms)
        assert found is not None
        shift, strides = found[2], given.strides(found[2]) or []
        row = f"{shift.source} + {values.operand(substitute(shift.address, {given.query: 0}))}"
        span = f"0, {values.text(given.query.extent)}" if self._own.by_keys else "start, stop"
        return f"sw.lowest_in_row({row}, {values.text(strides[3])}, {span})"

    def _listed(self, listed: Listed, facts: Mapping[Any, Any]) -> Iterator[Tile]:
        """The next entry is read a turn ahead."""
        values, own, size = self._values, self._own, listed.size
        [slot], length = listed.over, self._length
        each = ceil_div(min(size, length) if isinstance(length, int) else size, self._width)
        is_whole = self._stop is None and (
            (length % size == 0 and size % self._width == 0) or hint(each) * self._width == length
        )
        assert isinstance(listed.count, Load) and isinstance(listed.entry, Load)
        at = {own.rows: 0 if own.is_packed else FIRST_ROW, slot: 0}
        counts, entries = (
            f"{x.source} + {values.operand(substitute(x.address, at))}" for x in (listed.count, listed.entry)
        )
        step = values.operand(substitute(listed.entry.address, {slot: 1}) - substitute(listed.entry.address, {slot: 0}))
        count = values.name("count", f"tl.minimum(tl.load({counts}), {values.text(slot.extent)}).to(tl.int32) * {each}")
        entries, last = values.name("entries", entries), values.text(ceil_div(length, size) - 1)

        def entry_at(turn: str) -> str:
            return f"sw.listed_block({entries}, {step}, {turn}, {each}, {count}, {last})"

        block = values.name("block", entry_at("split" if own.splits > 1 else "0"))
        with self._loop(0, count):
            start = values.name("start", f"{block}.to({values.index_type}) * {size}")
            first = values.name("first", f"{start} + turn % {each} * {self._width}")
            values.line(f"{block} = {entry_at(f'turn + {own.splits}')}")
            yield Tile(first, None if is_whole else f"tl.minimum({start} + {size}, {values.text(length)})", facts)

    def _shown_by(self, mask: Load) -> Iterator[Tile]:
        """From the first to the last of this program's turns in which some query sees a key."""
        values, given, splits, width = self._values, self._own.given, self._own.splits, self._width
        _, _, member, query, key = given.axes
        strides: list[Index] = given.strides(mask) or []
        heads, queries = (hint(axis.extent) if stride != 0 else 1 for axis, stride in zip((member, query), strides[2:]))
        turns = ceil_div(self._length, splits * width)
        at_once = min(power_above(typical(turns)), _MOST_SCANNED // width)
        split = "split" if splits > 1 else "0"
        values.line(f"earliest, latest = tl.cast({values.text(turns)}, tl.int64), tl.cast(0, tl.int64)")
        with values.block(f"for own in range({heads * queries})"):
            row = values.operand(substitute(mask.address, {member: 0, query: 0, key: 0}))
            own, by_member, by_query = f"tl.cast(own, {values.index_type})", *map(values.operand, strides[2:4])
            steps = f"{own} // {queries} * {by_member} + {own} % {queries} * {by_query}"
            values.line(f"mask_row = {mask.source} + {row} + ({steps})")
            with values.block(f"for scanned in range(0, {values.text(turns)}, {at_once})"):
                layout = (
                    f"{values.text(strides[4])}, {values.text(self._length)}, {split}, {splits}, {width}, {at_once}"
                )
                values.line(f"earliest, latest = sw.widen_to_visible(earliest, latest, mask_row, scanned, {layout})")
        with values.block(f"for turn in tl.range(earliest, latest, num_stages={self._stages})"):
            yield self._tile(f"turn * {splits} + {split}", values.text(self._length))
