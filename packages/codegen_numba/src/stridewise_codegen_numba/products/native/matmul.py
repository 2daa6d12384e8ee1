"""A `Matmul` in parts for threads, blocks for the second cache, and strips for the epilogue.

The larger operand streams: it passes through once, and is prefetched while what came before it is multiplied.
"""

from __future__ import annotations

from dataclasses import dataclass

from stridewise_codegen_numba.products.geometry import LONGEST_COPIED_DEPTH, PATCH_STRIP, SHORT, TALL, UNROLL
from stridewise_codegen_numba.products.native.intrinsics import (
    FLOAT_SIZE,
    LINE_FLOATS,
    as_bytes,
    as_floats,
    ceil_div,
    even_span,
    round_up,
    splat_float,
)
from stridewise_codegen_numba.products.native.records import Block, Generated, Matmul, Operand, Unpacked, Worker
from stridewise_codegen_numba.products.native.scratch import reserve
from stridewise_codegen_numba.products.native.settings import FEW_COLUMNS, LANES, PANEL, PANEL_FLOATS, WIDEST_PANEL
from stridewise_codegen_numba.products.native.tiles import plan_prefetch, prefetch_operand
from stridewise_codegen_numba.products.native.windows import TRANSPOSED_COLUMNS, finish, run_on
from stridewise_codegen_numba.vectors.annotations import UNSET, Floats, Record
from stridewise_codegen_numba.vectors.memory import store

LEAST_WORK = 1 << 18  # multiply-adds that are worth a thread
EDGE_COST = 16  # bringing in an element takes as long as this many multiply-adds
ROWS_THAT_REPAY = 2048  # for this many rows, packing the panels a few times over costs next to nothing
ROWS_THAT_HIDE = 72  # while this many rows are multiplied, the next panels arrive from memory
STRIP = 48
ROW_UNIT = 24
NARROWEST_UNIT = 32
NARROWEST_BLOCK = 64
COPYING_BLOCK = 192  # columns that repay a copy of a transposed left operand
WIDEST_BLOCK = 1024
WIDEST_PATCH_BLOCK = 256
LONGEST_DEPTH = 4096
SMALL_BYTES = 16 * 1024
SUMS_FLOATS = 128 * 1024


@dataclass(kw_only=True)
class Partition(Record):
    """The rows or the columns are cut into `pieces` of whole `grain`s, and the others into parts of `breadth`."""

    problem: Matmul
    by_rows: bool
    grain: int
    pieces: int
    breadth: int = 0


@dataclass(kw_only=True)
class Blocking(Record):
    """How one part of a matmul is cut into blocks, how those are read, and where they are kept."""

    uses_dots: bool = False
    left_in_place: bool = False
    right_in_place: bool = False
    tiles_copy_right: bool = False
    unpacked: Unpacked
    strip_rows: int = 0
    row_span: int = 0
    column_span: int = 0
    depth_span: int = 0
    padded_depth: int = 0
    panels: Floats = UNSET
    strip: Floats = UNSET
    """For a strip of the left operand, or of the transposed result, or what is on its way into the panels."""
    sums: Floats = UNSET


def is_transposed(left: Operand) -> bool:
    """Whether it is float32 in memory whose columns are contiguous, and not its rows."""
    return left.row_stride == left.element_size == FLOAT_SIZE and left.column_stride != FLOAT_SIZE and not left.compute


def plan_blocks(problem: Matmul, blocking: Blocking, block: Block, rows: int, columns: int) -> None:
    """Choose the blocks of a part of this size."""
    left = problem.left
    right = problem.right
    depth = max(1, problem.depth)
    has_patches = bool(problem.routines.multiply_patches)
    plain_left = left.column_stride == left.element_size and not left.compute and not has_patches
    plain_right = not problem.prepacked and not right.compute and not problem.routines.gather_panels and not has_patches
    uses_dots = plain_left and plain_right and problem.columns <= FEW_COLUMNS
    left_in_place = uses_dots or has_patches or (plain_left and left.element_size == FLOAT_SIZE)
    is_small = depth * right.row_stride <= SMALL_BYTES
    along_lanes = plain_right and right.element_size == FLOAT_SIZE and right.column_stride == FLOAT_SIZE
    right_in_place = along_lanes and problem.columns > FEW_COLUMNS and (problem.rows <= 2 * TALL or is_small)
    width = WIDEST_PANEL if not problem.prepacked and PANEL < columns <= WIDEST_PANEL else PANEL
    if has_patches and not problem.prepacked:
        width = min(PANEL, round_up(problem.columns, LANES))

    # Panels that stream share the cache with the next ones. A block is wide if its rows are copied
    # for it, or if its width is the length of the runs that it is read in.
    room = PANEL_FLOATS if problem.rows >= problem.columns else PANEL_FLOATS // 2
    least = NARROWEST_BLOCK if left_in_place and right.column_stride != right.element_size else 2 * NARROWEST_BLOCK
    least = COPYING_BLOCK if is_transposed(left) else least
    widest = WIDEST_PATCH_BLOCK if has_patches else WIDEST_BLOCK
    widest = min(widest, max(least, room // depth))
    column_span = even_span(columns, widest, width)
    # Blocks of the depth fix the order of the sums. They must not follow the part, which depends on how threads race.
    longest = LONGEST_DEPTH if left_in_place else LONGEST_COPIED_DEPTH
    longest = min(longest, room // min(widest, round_up(problem.columns, LANES)))
    if right_in_place and not is_small:  # memory gives a few long runs much faster than many short ones
        column_span = even_span(columns, 2 * WIDEST_BLOCK, width)
        longest = LINE_FLOATS
    unit = problem.depth_unit
    depth_span = even_span(depth, max(1, longest // unit) * unit, unit)

    block.panel_width = width
    block.sums_stride = round_up(column_span, LINE_FLOATS) + LINE_FLOATS
    blocking.uses_dots = uses_dots
    blocking.left_in_place = left_in_place
    blocking.right_in_place = right_in_place
    tiles_copy = bool(problem.routines.pack_and_multiply) and width == PANEL and not (uses_dots or right_in_place)
    blocking.unpacked.copies_left = tiles_copy and is_transposed(left)
    blocking.tiles_copy_right = tiles_copy and along_lanes
    blocking.strip_rows = strip = PATCH_STRIP if has_patches or problem.rows_per_head else STRIP
    blocking.row_span = even_span(rows, SUMS_FLOATS // block.sums_stride, strip) if depth > depth_span else rows
    blocking.column_span = column_span
    blocking.depth_span = depth_span
    blocking.padded_depth = round_up(depth_span, LINE_FLOATS) + LINE_FLOATS


def reserve_blocks(problem: Matmul, worker: Worker, blocking: Blocking, block: Block) -> bool:
    is_staged = not blocking.left_in_place or problem.right.computes_transposed or bool(problem.convolution)
    panels = 0 if problem.prepacked else blocking.padded_depth * blocking.column_span
    strip = (STRIP if problem.convolution else blocking.strip_rows) + LANES
    strip = max(
        strip * blocking.padded_depth if is_staged else 0, TRANSPOSED_COLUMNS * (blocking.strip_rows + LINE_FLOATS)
    )
    rows = blocking.row_span if problem.depth > blocking.depth_span else blocking.strip_rows
    if not reserve(worker, panels + strip + (rows + TALL) * block.sums_stride):
        return False
    blocking.panels = worker.scratch.start
    blocking.strip = blocking.panels + panels
    blocking.sums = blocking.strip + strip
    return True


def compute_panels(
    problem: Matmul, worker: Worker, blocking: Blocking, block: Block, packer: Generated, column: int, k: int
) -> None:
    width = block.panel_width
    stride = blocking.padded_depth
    for done in range(0, block.columns, width):
        panel = block.panels + done // width * block.panel_stride
        columns = min(width, block.columns - done)
        if problem.right.computes_transposed:
            for lane in range(0, columns, LANES):
                count = min(LANES, columns - lane)
                run_on(packer, worker, blocking.strip, stride, column + done + lane, count, k, block.depth)
                staged = as_bytes(blocking.strip)
                problem.routines.copy_floats(
                    panel + lane, width, staged, FLOAT_SIZE, FLOAT_SIZE * stride, block.depth, count
                )
        else:
            for row in range(block.depth if columns % LANES else 0):  # what was there may be slow to multiply
                store(panel + row * width + (columns & -LANES), splat_float(0.0))
            run_on(packer, worker, panel, width, k, block.depth, column + done, columns)


def fetch_panels(problem: Matmul, worker: Worker, blocking: Blocking, block: Block, column: int, k: int) -> None:
    """Give a `Block` its panels."""
    right = problem.right
    batch = worker.window.batch if right.batch_stride or right.compute else 0
    start = right.address + batch * right.batch_stride + column * right.column_stride
    source = start + k * right.row_stride
    block.panels = as_floats(source)
    block.depth_stride = block.panel_width
    if problem.prepacked:
        block.panel_stride = PANEL * problem.depth
        return
    if blocking.right_in_place and block.columns % LANES == 0 and block.panel_width == PANEL:
        block.panel_stride = PANEL
        block.depth_stride = right.row_stride // FLOAT_SIZE
        return
    block.panels = blocking.panels
    block.panel_stride = blocking.padded_depth * (1 if blocking.uses_dots else block.panel_width)
    if worker.held_batch == batch and worker.held_first == column and worker.held_count == block.columns:
        return
    worker.held_batch = batch
    worker.held_first = column
    worker.held_count = block.columns if block.depth == problem.depth else 0
    gather_panels = problem.routines.gather_panels
    if blocking.uses_dots:
        right.copy(
            block.panels, block.panel_stride, source, right.column_stride, right.row_stride, block.columns, block.depth
        )
    elif right.compute:
        compute_panels(problem, worker, blocking, block, right.compute, column, k)
    elif gather_panels:
        gather_panels(problem, block, start, k, blocking.strip)
    elif blocking.tiles_copy_right:
        blocking.unpacked.copies_right = True
        blocking.unpacked.right = source
    else:
        right.pack(block, source, right.row_stride, right.column_stride)


def fetch_rows(problem: Matmul, worker: Worker, blocking: Blocking, block: Block, row: int, k: int) -> None:
    """Give a `Block` its left operand."""
    left = problem.left
    start = left.address + worker.window.batch * left.batch_stride
    source = start + row * left.row_stride + k * left.column_stride
    if blocking.left_in_place:
        block.left = source
        block.left_stride = left.row_stride
        return
    block.left = as_bytes(blocking.strip)
    block.left_stride = FLOAT_SIZE * blocking.padded_depth
    if left.compute:
        run_on(left.compute, worker, blocking.strip, blocking.padded_depth, row, block.rows, k, block.depth)
    elif blocking.unpacked.copies_left:
        blocking.unpacked.left = source
    else:
        left.copy(
            blocking.strip, blocking.padded_depth, source, left.row_stride, left.column_stride, block.rows, block.depth
        )


def prefetch_panels(
    problem: Matmul, blocking: Blocking, block: Block, batch: int, column: int, k: int, turns: int
) -> None:
    """Prefetch the block of the right operand that follows the one at `column` and `k`."""
    right = problem.right
    columns = block.columns
    k += blocking.depth_span
    if k >= problem.depth:
        k = 0
        column += columns
        columns = min(blocking.column_span, problem.columns - column)
    depth = min(blocking.depth_span, problem.depth - k)
    start = right.address + batch * right.batch_stride + k * right.row_stride + column * right.column_stride
    if problem.prepacked:
        stride = FLOAT_SIZE * block.panel_stride
        plan_prefetch(block, start, depth * right.row_stride, stride, ceil_div(columns, PANEL), turns)
    elif problem.routines.gather_panels and problem.convolution.right_stride > right.column_stride:
        taps = problem.convolution.down.taps * problem.convolution.across.taps
        stride = problem.convolution.right_stride
        start += k // taps * stride - k * right.row_stride
        plan_prefetch(block, start, columns * right.column_stride, stride, depth // taps, turns)
    else:
        prefetch_operand(block, right, start, depth, columns, turns)


def multiply_strips(
    problem: Matmul, worker: Worker, blocking: Blocking, block: Block, top: int, bottom: int, column: int, k: int
) -> None:
    """Multiply the panels that `block` has by the rows from `top` to `bottom`."""
    left = problem.left
    result = problem.result
    other = problem.other
    batch = worker.window.batch
    is_last = k + block.depth >= problem.depth
    height = SHORT if block.panel_width > PANEL else TALL
    turns = (ceil_div(block.columns, block.panel_width) - blocking.unpacked.copies_left) * (block.depth // UNROLL)
    if problem.rows < problem.columns:
        prefetch_panels(problem, blocking, block, batch, column, k, turns * ceil_div(bottom - top, height))
    # Rows that stream leave their last strip's prefetches to the next panels, if there are any.
    has_more_panels = not is_last or column + block.columns < problem.columns
    ends_with_panels = problem.rows >= problem.columns and bottom - top > 4 * STRIP and has_more_panels
    multiply = problem.routines.dots if blocking.uses_dots else problem.routines.multiply
    block.accumulate = k > 0
    block.results_stride = result.row_stride if result and is_last else 0
    block.others_stride = other.row_stride if other else 0
    multiply_patches = problem.routines.multiply_patches
    pack_and_multiply = problem.routines.pack_and_multiply
    unpacked = blocking.unpacked
    for row in range(top, bottom, blocking.strip_rows):
        block.rows = min(blocking.strip_rows, bottom - row)
        block.sums = blocking.sums + (0 if k == 0 and is_last else (row - top) * block.sums_stride)
        if result:
            block.results = result.address + batch * result.batch_stride + row * result.row_stride + FLOAT_SIZE * column
        if other:
            block.others = other.address + batch * other.batch_stride + row * other.row_stride + FLOAT_SIZE * column
        if multiply_patches:
            channel = column if problem.convolution.is_depthwise else 0
            block.left = left.address + batch * left.batch_stride + FLOAT_SIZE * channel
            multiply_patches(problem, block, row, k, blocking.strip)
        else:
            fetch_rows(problem, worker, blocking, block, row, k)
            if ends_with_panels and bottom - row < 2 * STRIP:
                if bottom - row >= STRIP:
                    prefetch_panels(problem, blocking, block, batch, column, k, turns * ceil_div(bottom - row, height))
            elif problem.rows >= problem.columns:
                next_row = row + (2 * height if blocking.left_in_place else blocking.strip_rows)
                ahead = left.address + batch * left.batch_stride + next_row * left.row_stride + k * left.column_stride
                prefetch_operand(block, left, ahead, block.rows, block.depth, turns * ceil_div(block.rows, height))
            if pack_and_multiply and (unpacked.copies_left or unpacked.copies_right):
                pack_and_multiply(block, unpacked)
                unpacked.copies_right = False  # the first strip has filled the panels
            else:
                multiply(block)
        if is_last:
            finish(
                problem, worker, block.sums, block.sums_stride, row, block.rows, column, block.columns, blocking.strip
            )


def multiply_part(problem: Matmul, worker: Worker, batch: int, top: int, bottom: int, begin: int, end: int) -> None:
    """Rows from `top` to `bottom` by columns from `begin` to `end`, on this thread."""
    unpacked = Unpacked(
        multiply=problem.routines.multiply,
        copy=problem.routines.copy_floats,
        left_stride=problem.left.column_stride,
        right_stride=problem.right.row_stride,
    )
    blocking = Blocking(unpacked=unpacked)
    block = Block()
    plan_blocks(problem, blocking, block, bottom - top, end - begin)
    if not reserve_blocks(problem, worker, blocking, block):
        return
    worker.window.batch = batch
    for column in range(begin, end, blocking.column_span):
        block.columns = min(blocking.column_span, end - column)
        for first in range(top, bottom, blocking.row_span):
            for k in range(0, max(1, problem.depth), blocking.depth_span):
                block.depth = min(blocking.depth_span, problem.depth - k)
                fetch_panels(problem, worker, blocking, block, column, k)
                multiply_strips(
                    problem, worker, blocking, block, first, min(bottom, first + blocking.row_span), column, k
                )


def multiply_units(partition: Partition, worker: Worker, first: int, last: int) -> None:
    """Units run down or along the result. Then come the parts across that way, and then the batches."""
    problem = partition.problem
    length = problem.rows if partition.by_rows else problem.columns
    breadth = problem.columns if partition.by_rows else problem.rows
    along = partition.pieces
    grains = ceil_div(length, partition.grain)
    across = ceil_div(breadth, partition.breadth)
    while first < last:
        count = min(last - first, along - first % along)
        start = first % along * grains // along * partition.grain
        stop = min(length, (first % along + count) * grains // along * partition.grain)
        near = first // along % across * partition.breadth
        far = min(breadth, near + partition.breadth)
        if partition.by_rows:
            multiply_part(problem, worker, first // (along * across), start, stop, near, far)
        else:
            multiply_part(problem, worker, first // (along * across), near, far, start, stop)
        first += count


def matmul(problem: Matmul) -> None:
    """Cut the result into the parts that finish soonest, counting what each must bring into its cache."""
    rows = problem.rows
    columns = problem.columns
    if problem.batches * rows * columns == 0:
        return
    work = problem.batches * (rows + 8) * (columns + 8) * (problem.depth + 8)
    workers = max(1, min(problem.launch.threads, work // LEAST_WORK))
    packs = not problem.prepacked
    unit = max(PANEL, NARROWEST_UNIT)
    # Units run along the operand that streams, unless each range of rows would pack the panels all over again.
    repacks = packs and problem.depth * columns > PANEL_FLOATS
    by_rows = rows >= columns and not (repacks and rows < ROWS_THAT_REPAY * workers and columns >= 2 * unit * workers)
    # Other kernels give each thread a range of rows too. It then finds them in its own cache, and leaves its own there.
    keeps_rows = (not packs or problem.depth * columns <= PANEL_FLOATS) and rows >= ROWS_THAT_HIDE * workers
    by_rows = by_rows or keeps_rows
    if by_rows:
        unit = ROW_UNIT
    elif packs and rows <= SHORT and problem.right.column_stride == problem.right.element_size:
        # Memory bounds this, and a unit's length is that of the runs that are read.
        unit = even_span(columns, ceil_div(columns, ceil_div(workers, problem.batches)), unit)

    partition = Partition(problem=problem, by_rows=by_rows, grain=unit, pieces=ceil_div(columns, unit))
    if by_rows:  # each thread gets as many units, and as many tiles
        partition.grain = TALL if rows >= ROW_UNIT * workers else 2
        partition.pieces = min(round_up(ceil_div(rows, unit), workers), ceil_div(rows, partition.grain))
        unit = ceil_div(rows, partition.pieces)
    along = problem.batches * partition.pieces
    breadth = columns if by_rows else rows
    least = -1
    units = along
    across = 1
    while across <= (1 if keeps_rows else workers):
        part = round_up(ceil_div(breadth, across), PANEL if by_rows else 2)
        count = along * ceil_div(breadth, part)
        cost = (ceil_div(count, workers) * unit + EDGE_COST) * (min(part, breadth) + EDGE_COST)
        if least < 0 or cost < least:
            least = cost
            units = count
            partition.breadth = part
        across += ceil_div(across, 4)
    if not by_rows and is_transposed(problem.left):
        # Each range of units copies the left operand again, so join as many as leave the threads' shares even.
        joined = max(1, COPYING_BLOCK // unit)
        while ceil_div(columns, unit) % joined or ceil_div(units, workers) % joined:
            joined -= 1
        partition.grain *= joined
        partition.pieces //= joined
        units //= joined
    problem.launch.share(problem.launch, workers, units, multiply_units, partition)
