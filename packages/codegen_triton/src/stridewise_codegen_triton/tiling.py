"""Chooses tiles and warps from sizes alone, and lists the neighbours of that choice for autotuning."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from stridewise_ir import (
    Apply,
    Index,
    Indirect,
    Load,
    Op,
    Reduce,
    Scan,
    ceil_div,
    hint,
    product,
    stride_along,
    sweeps,
    value_range,
    volume,
)

from . import tuning
from .nest import GridNest, Pattern, is_next_to, roomy, typical

WARP = 32


@dataclass(frozen=True)
class Tiling:
    """The choices that affect only speed."""

    rows: int
    columns: tuple[int, ...]
    """The widths of the pieces, all powers of two. Only a row that is held in registers has several."""
    warps: int
    loops: bool = False
    """Each sweep is a loop over the row, which is read again."""
    peels: bool = False
    """Take the elements before and after the aligned part of a row apart, so that the rest loads as vectors."""
    stages: int = 1
    """In a loop over a block of rows or along the columns, the loads of this many turns are in flight."""

    @property
    def width(self) -> int:
        return sum(self.columns)


def power_below(n: int) -> int:
    return 1 << max(n.bit_length() - 1, 0)


def power_above(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def _clamp(n: int, low: int, high: int) -> int:
    return max(low, min(n, high))


def tile_counts(nest: GridNest, tiling: Tiling) -> tuple[Index, Index]:
    """How many programs share out the rows, and how many the columns."""
    down = 1 if nest.form is Pattern.CARRIED else ceil_div(nest.rows.extent, tiling.rows)
    across = ceil_div(nest.columns.extent, tiling.width) if nest.is_pointwise else 1
    return down, across


def programs(nest: GridNest, tiling: Tiling) -> Index:
    """The size of the launch."""
    return product([volume(nest.grid), *tile_counts(nest, tiling)])


def choose_tiling(nest: GridNest, multiprocessors: int, may_hold: bool, ragged: bool) -> Tiling:
    """`may_hold` allows a bet that rows are no longer than now. `ragged` rows have unaligned ends."""
    enough = tuning.PROGRAMS_PER_MULTIPROCESSOR * multiprocessors
    if nest.form is Pattern.ORDERED:
        rows = min(power_above(roomy(nest.rows.extent)), WARP)
        return Tiling(rows, (1,), 1, loops=True)
    if nest.form is Pattern.TRANSPOSED:
        return _transposed(nest, enough)
    if nest.form is Pattern.POINTWISE:
        return _pointwise(nest, enough, ragged)
    longest = value_range(nest.columns.extent)[1]
    length = int(longest) if longest <= 2 * typical(nest.columns.extent) else None
    if length is None and may_hold:
        length = power_above(typical(nest.columns.extent))
    if nest.form is Pattern.COLUMNS:
        return _columns(nest, enough, length)
    if (rows := _rows_sharing_loads(nest, enough)) > 1:
        return Tiling(rows, (tuning.NARROWEST_LOOP,), 4, loops=True)
    peels = ragged and nest.form is Pattern.ROWS and not nest.count(Scan)
    if length is not None and length <= _longest_held(nest):
        return (
            _carried(nest, enough, length) if nest.form is Pattern.CARRIED else _held_rows(nest, enough, length, peels)
        )
    return _looped_rows(nest, enough, peels)


def _bytes(nest: GridNest) -> int:
    """The traffic for each element."""
    return max(sum(access.pointer.dtype.itemsize for access in nest.streams), 1)


def _held(nest: GridNest) -> int:
    """About how many values of each element are alive at once."""
    loads = sum(isinstance(node, Load) and {nest.rows, nest.columns} <= node.axes for node in nest.nodes)
    carried = sum(isinstance(node, Reduce) and node.over == (nest.rows,) for node in nest.nodes)
    return _clamp(loads + carried, 1, 6)


def _longest_held(nest: GridNest) -> int:
    if nest.count(Scan):  # each warp reads the totals of all the others, for each vector that it holds
        return tuning.WIDEST_LOOP
    words = -(-_widest(nest) // 4) if nest.form is Pattern.ROWS else 1
    return min(tuning.LONGEST_HELD_ROW // words, tuning.MOST_HELD_VALUES // _held(nest))


def _widest(nest: GridNest) -> int:
    return max((access.pointer.dtype.itemsize for access in nest.large_streams), default=1)


def _block(nest: GridNest, enough: int, most: int) -> int:
    """Elements to a program: fewer than `most` where that is needed to occupy the chip."""
    is_static = isinstance(nest.size, int)
    least = tuning.SMALLEST_BLOCK if is_static else min(most, tuning.SMALLEST_DYNAMIC_BLOCK)
    return _clamp(power_above(nest.elements // enough + 1) // 2, least, most)


def _gathers(nest: GridNest) -> bool:
    return any(isinstance(node, Indirect) and nest.columns in node.axes for node in nest.nodes)


# Pointwise kernels


def _pointwise(nest: GridNest, enough: int, ragged: bool) -> Tiling:
    if nest.kernel.batched and nest.columns.extent != 1:
        return Tiling(1, (tuning.BATCHED_BLOCK,), 4)
    if nest.scattered:
        return _scattered(nest, enough)
    if len(nest.streams) - len({access.pointer for access in nest.streams}) >= tuning.MANY_WINDOW_LOADS:
        # Whole vectors of each would not fit in registers.
        block = _block(nest, enough, tuning.HEAVY_GATHER_BLOCK)
        return _pointwise_tile(nest, block, block, most_warps=8)
    arrays = len(nest.streams if ragged else {access.pointer for access in nest.streams})
    # Beside wider elements, 16 bytes to a thread would need a layout of their own, or spread those over many lines.
    has_bytes_among_others = nest.vector > 8 and _widest(nest) > 1
    vectors = 2 if arrays <= tuning.FEW_ARRAYS and not has_bytes_among_others else 1
    block = widest = _block(nest, enough, 4 * WARP * min(nest.vector, 8) * vectors)
    if roomy(nest.rows.extent) > 1 and any(nest.columns in a.axes for a in nest.accesses if a not in nest.streams):
        widest //= vectors  # values that depend on the column alone are computed once for the rows of a thread
        if arrays == 1 and len(nest.accesses) > 4:  # an outer product, which mostly loads those
            block = _block(nest, enough, 2 * block)
    tiling = _pointwise_tile(nest, block, widest, most_warps=4)
    return replace(tiling, peels=ragged and tiling.width >= tuning.NARROWEST_PEELED)


def _scattered(nest: GridNest, enough: int) -> Tiling:
    """The more neighbouring elements a thread takes, the more lines of the cache each scattered load needs."""
    loads, itemsize = len(nest.scattered), _widest(nest)
    is_light = loads <= tuning.FEW_GATHERS and itemsize <= 4 and not any(store.combine for store in nest.stores)
    is_flat_gather = roomy(nest.rows.extent) == 1 and _gathers(nest)
    light_block = tuning.FLAT_GATHER_BLOCK if is_flat_gather else tuning.GATHER_BLOCK
    if loads > tuning.FEW_GATHERS and _gathers(nest):  # a wide program reads more of each line that it fetches
        is_many = loads >= tuning.MANY_GATHERS
        block = _block(nest, enough, tuning.GATHER_BLOCK if is_many else tuning.FLAT_GATHER_BLOCK)
        return _pointwise_tile(nest, block, block, most_warps=8 if is_many and itemsize <= 2 else 16)
    block = _block(nest, enough, light_block if is_light else tuning.HEAVY_GATHER_BLOCK)
    return _pointwise_tile(nest, block, block, most_warps=8 if loads >= tuning.MANY_GATHERS else 4)


def _pointwise_tile(nest: GridNest, block: int, widest: int, most_warps: int) -> Tiling:
    """Up to `block` elements, in rows of up to `widest`."""
    rows, length = power_above(roomy(nest.rows.extent)), nest.columns.extent
    width = min(power_above(roomy(length)), widest) if rows == 1 else _snug(typical(length), widest)
    rows = min(rows, block // width)
    return Tiling(rows, (width,), _clamp(rows * width // 64, 1, most_warps))


def _snug(extent: int, most: int) -> int:
    """The widest power of two that covers `extent` with few idle lanes."""
    width = min(power_above(extent), most)
    while width > WARP and -extent % width > extent // 8:
        width //= 2
    return width


def _transposed(nest: GridNest, enough: int) -> Tiling:
    whole_sides = sum(typical(axis.extent) % nest.vector == 0 for axis in (nest.rows, nest.columns))
    per_thread = 16 if whole_sides == 2 else 8
    block = max(_block(nest, enough, tuning.TRANSPOSED_BLOCK << whole_sides), tuning.TRANSPOSED_BLOCK)
    rows, width = (power_above(roomy(axis.extent)) for axis in (nest.rows, nest.columns))
    rows = min(rows, max(block // width, 64 if block > 2048 else 32))
    width = min(width, block // rows)
    return Tiling(rows, (width,), _clamp(rows * width // (WARP * per_thread), 1, 8))


# Rows that lie side by side in memory


def _columns(nest: GridNest, enough: int, length: int | None) -> Tiling:
    depth = power_above(typical(nest.columns.extent))
    is_short = depth <= tuning.SHORT_COLUMN
    is_contiguous = is_short and all(stride_along(access.address, nest.columns) == 1 for access in nest.streams)
    rows_fill_chip = roomy(nest.rows.extent) >= tuning.THREAD_TO_A_ROW_WAVES * enough
    is_read_only = not any(nest.columns in store.axes for store in nest.stores)
    is_light = is_read_only and depth <= tuning.SHORT_NARROW_COLUMN and _widest(nest) <= 2
    if not is_contiguous and rows_fill_chip and (is_short or is_light or _gathers(nest) or nest.count(Scan)):
        return _thread_to_a_row(nest)
    rows, width = _column_tile(nest, enough, depth, is_contiguous)
    loops = length is None or length > width
    is_tiny = nest.all_rows * width <= tuning.FEWEST_TO_SHARE and rows * width <= 16 * WARP
    if is_tiny and not loops and not nest.count(Scan):
        return Tiling(rows, (width,), 1)
    if nest.count(Scan):
        warps = 2
    elif width < 16:
        warps = 4
    elif not _rows_make_vectors(nest) and rows > 8:
        if not loops:
            return Tiling(rows, (width,), _clamp(rows * width // 64, 1, 16))
        rows, width, warps = min(rows, 32), min(depth, 64), 8
    else:
        is_busy = nest.all_rows >= tuning.BUSY_COLUMN_WAVES * enough * rows
        warps = 4 if loops and (is_busy or (is_read_only and max(len(nest.streams), nest.count(Reduce)) > 1)) else 8
    tiling = Tiling(rows, (width,), _clamp(rows * width // 128, 1, warps), loops=loops)
    is_one_pass = len(sweeps(nest.kernel)[0]) == 1 and not (nest.count(Scan) or _gathers(nest))
    is_long = typical(nest.columns.extent) >= 4 * width and _rows_make_vectors(nest)
    if not (loops and is_one_pass and is_long and _loads_only_vectors(nest)):
        return tiling
    ahead = _prefetching(nest, tiling, tuning.COLUMN_TURNS_AHEAD)
    return ahead if ahead.stages > 2 else tiling  # one turn ahead is slower


def _rows_make_vectors(nest: GridNest) -> bool:
    steps = (stride_along(access.address, nest.columns) for access in nest.streams if is_next_to(access, nest.rows))
    return all(hint(size) % nest.vector == 0 for size in (nest.rows.extent, *steps) if size is not None)


def _loads_only_vectors(nest: GridNest) -> bool:
    """Beside any other load, such as of a mask, Triton takes each prefetched tile apart element by element."""
    return all(is_next_to(access, nest.rows) for access in nest.accesses if nest.columns in access.axes)


def _prefetching(nest: GridNest, tiling: Tiling, most_turns: int) -> Tiling:
    """The loads of later turns wait in shared memory."""
    turns = tuning.SPARE_SHARED_BYTES // (tiling.rows * tiling.width * _bytes(nest))
    return replace(tiling, stages=1 + min(turns, most_turns))


def _column_tile(nest: GridNest, enough: int, depth: int, is_contiguous: bool) -> tuple[int, int]:
    """The rows and the width of a tile, for rows of up to `depth` elements."""
    rows = min(power_above(roomy(nest.rows.extent)), tuning.COLUMN_TILE_ROWS if depth >= 64 else 1024)
    while rows > 32 and nest.all_rows < 2 * enough * rows and rows * depth > 256:
        rows //= 2
    tile = tuning.COLUMN_TILE_VECTORS * min(nest.vector, 8)
    if is_contiguous:
        return min(rows, 2 * tile // depth), depth  # what is read is contiguous along the row, so the tile spans it
    if depth >= 128 and nest.all_rows < enough * rows // 4:
        rows, tile = min(rows, 8), 2048  # so few programs must not loop for long
    return rows, min(depth, max(tile // rows, 1))


def _thread_to_a_row(nest: GridNest) -> Tiling:
    """The rows alone fill the chip, so threads need exchange nothing."""
    length = nest.columns.extent
    longest = min(tuning.SHORT_COLUMN, tuning.MOST_UNROLLED_NODES // max(len(nest.nodes), 1))
    if isinstance(length, int) and 0 < length <= longest:
        return Tiling(512 if length <= tuning.SHORT_COLUMN // 2 else 256, (1,) * length, 4)
    if _gathers(nest) or typical(length) <= tuning.SHORT_COLUMN:
        return Tiling(512 if _gathers(nest) else 256, (1,), 4, loops=True)
    if nest.count(Scan):  # each thread has one vector of rows, and loads a few turns at a time
        return Tiling(2 * WARP * min(nest.vector, 8), (4,), 2, loops=True)
    return Tiling(256, (1,), 2, loops=True)


# Rows that are contiguous


def _rows_sharing_loads(nest: GridNest, enough: int) -> int:
    """A kernel that streams nothing is bound by issuing its loads, so each that a column needs serves many rows."""
    shared = [access for access in nest.accesses if nest.columns in access.axes and nest.rows not in access.axes]
    is_long = nest.form is Pattern.ROWS and typical(nest.columns.extent) >= tuning.NARROWEST_LOOP
    if not (shared and is_long) or nest.streams:
        return 1
    return min(power_above(roomy(nest.rows.extent) // (tuning.BUSY_WAVES * enough)), tuning.MOST_ROWS_SHARING_LOADS)


def _looped_rows(nest: GridNest, enough: int, peels: bool) -> Tiling:
    widest = tuning.WIDEST_LOOP if _held(nest) < 4 else tuning.WIDEST_LOOP // 2
    width = _clamp(power_above(typical(nest.columns.extent)), tuning.NARROWEST_LOOP, widest)
    is_busy = nest.all_rows >= tuning.BUSY_WAVES * enough
    per_thread = 16
    if nest.count(Scan):
        per_thread = 32  # a scan within a thread is cheap
    elif any(nest.columns in store.axes for store in nest.stores):
        per_thread = 8  # few rows are then under way at once, and a second pass finds them in the cache
        if nest.vector >= 8 and _held(nest) == 1 and typical(nest.columns.extent) >= 4 * width:
            width, per_thread = 2 * width, 16  # narrow elements need more in flight, and take less of the cache
    elif is_busy and any(isinstance(node, Apply) and node.op is Op.EXP for node in nest.nodes):
        per_thread = 32  # the warps of an online softmax wait for each other on every turn
    elif not is_busy and len(nest.streams) == 1 and typical(nest.columns.extent) >= 8 * width:
        width *= 2  # few programs must each keep more bytes in flight
    return Tiling(1, (width,), _clamp(width // (WARP * per_thread), 1, 16), loops=True, peels=peels)


def _held_rows(nest: GridNest, enough: int, length: int, peels: bool) -> Tiling:
    count = roomy(nest.rows.extent)
    per_thread = 8 if nest.all_rows < 2 * enough else _per_thread(nest, length)  # few rows must each be done soon
    aligned = length - length % nest.vector if peels else length
    warps = _row_warps(length, per_thread)
    widths = _pieces(aligned, warps)
    if count >= tuning.BUSY_WAVES * enough and not nest.count(Scan):
        if peels and length < tuning.SHORTEST_PEELED:
            return _equal_pieces(nest, enough, length, 1, False)
        has_idle_lanes = warps == 1 and not peels and sum(widths) > length
        if 0 < length <= tuning.SHORT_ROW or has_idle_lanes or (warps > 1 and len(widths) > 1):
            return _equal_pieces(nest, enough, aligned, min(nest.vector, 8), peels)
    if length <= tuning.LONGEST_SHARED_ROW:
        return _one_piece(nest, enough, length)
    is_crowded = length * _bytes(nest) <= tuning.FEWEST_BYTES and count >= tuning.CROWDED_WAVES * enough
    rows = 2 if is_crowded and not peels else 1  # Triton would move two peeled rows through shared memory
    return Tiling(rows, widths, warps, peels=peels)


def _carried(nest: GridNest, enough: int, length: int) -> Tiling:
    """Few programs carry columns, so each must keep many bytes in flight."""
    if length <= (tuning.LONGEST_SHARED_ROW if length % nest.vector else tuning.LONGEST_SHARED_CARRIED_ROW):
        tiling = _one_piece(nest, enough, length)
    else:
        warps = _row_warps(length, _per_thread(nest, length))
        tiling = Tiling(1, _pieces(length, warps), warps)
    if tiling.rows == 1 and tiling.warps <= 2:
        tiling = replace(tiling, rows=2, warps=2 * tiling.warps)
    return _prefetching(nest, tiling, tuning.CARRIED_TURNS_AHEAD)


def _per_thread(nest: GridNest, length: int) -> int:
    """The elements of a held row that each thread takes."""
    if _held(nest) == 1 and length >= tuning.LONG_HELD_ROW and nest.count(Reduce) > 1:
        return 64
    return 32 if _held(nest) <= 2 else 16


def _row_warps(length: int, per_thread: int) -> int:
    return min(power_above(length // (WARP * per_thread)), 32)


def _one_piece(nest: GridNest, enough: int, length: int) -> Tiling:
    """Short rows, several to a program."""
    width = power_above(length)
    block, warps = (1024, 2) if length <= tuning.LONGEST_SHARED_ROW else (2048, 4)
    rows = min(power_above(roomy(nest.rows.extent)), max(_block(nest, enough, block) // width, 1))
    return Tiling(rows, (width,), _clamp(rows * width // 256, 1, warps))


def _equal_pieces(nest: GridNest, enough: int, length: int, vector: int, peels: bool) -> Tiling:
    """Each thread has `vector` elements of each piece. Few threads then share a row, and they meet once."""
    width = max(power_above(-(-length // tuning.MOST_EQUAL_PIECES)), min(4 * vector, power_above(length)))
    count, across = max(-(-length // width), 1), max(width // vector, 1)
    warps = max(across // WARP, 2 if vector > 1 else 4)
    turns = power_above(-(-(16 if vector > 1 else 8) // (count * width // across)))
    rows = min(turns * WARP * warps // across, max(_block(nest, enough, 1 << 14) // (count * width), 1))
    rows = power_below(rows)
    return Tiling(rows, (width,) * count, _clamp(rows * across // WARP, 1, min(warps, 32)), peels=peels)


def _pieces(length: int, warps: int) -> tuple[int, ...]:
    """At most three powers of two that cover `length` with few idle lanes."""
    found: list[int] = []
    left, least = length, 2 * WARP * warps
    while left > 0:
        width = max(power_above(left), least)
        if len(found) < 2 and width > least and width - left > length // 8:
            width //= 2
        found.append(width)
        left -= width
    return tuple(found)


# Autotuning


def neighbours(nest: GridNest, tiling: Tiling) -> list[Tiling]:
    """The tilings worth timing, with `tiling` first. All are right wherever `tiling` is."""
    found = dict.fromkeys([tiling, *_neighbours(nest, tiling)])
    return [other for other in found if other == tiling or _is_sensible(nest, other)]


def _neighbours(nest: GridNest, tiling: Tiling) -> Iterator[Tiling]:
    if nest.form is Pattern.ORDERED:
        return
    shapes = [tiling, replace(tiling, rows=2 * tiling.rows), replace(tiling, rows=tiling.rows // 2)]
    if tiling.loops or nest.is_pointwise:
        rows, width = tiling.rows, tiling.width
        resized = [(rows, 2 * width), (rows, width // 2), (2 * rows, width // 2), (rows // 2, 2 * width)]
        shapes += [replace(tiling, rows=rows, columns=(width,)) for rows, width in resized]
    for shape in shapes:
        yield from (replace(shape, warps=warps) for warps in (tiling.warps // 2, tiling.warps, 2 * tiling.warps))


def _is_sensible(nest: GridNest, tiling: Tiling) -> bool:
    if not 1 <= tiling.warps <= 32 or tiling.rows > power_above(roomy(nest.rows.extent)):
        return False
    fits = not tiling.peels or min(tiling.columns) >= nest.vector
    fits &= (tiling.stages - 1) * tiling.rows * tiling.width * _bytes(nest) <= tuning.SPARE_SHARED_BYTES
    return fits and 1 <= tiling.rows * tiling.width / (WARP * tiling.warps) <= 64
