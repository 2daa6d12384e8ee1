"""Writes contractions of a few rows. The weight goes from memory to registers to the matrix instruction.

The order of a sum is free, so each thread takes the elements of the depth that lie in its own vector of the weight, and
the same ones of the input. Nothing passes between threads until the warps add up their results.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import product

from stridewise_ir import (
    Axis,
    Contraction,
    DType,
    Expr,
    Index,
    Kernel,
    Load,
    Pointer,
    ceil_div,
    smaller,
    substitute,
    walk,
)

from .. import tuning
from ..nest import GridNest, Pattern
from ..operators import filled, type_name
from ..source import Source, begin, finish
from ..sweeps import RowWriter
from ..tiling import WARP, Tiling
from ..values import Piece, Setting, Values
from ..variants import Variant
from .contraction_plan import GROUPS, PITCH, QUAD, STEP, ContractionPlan, Part
from .registers import Registers, first_field


def write_contractions(kernel: Kernel, plan: ContractionPlan, setting: Setting) -> Source:
    tiling = Tiling(1, (WARP * plan.warps,), plan.warps)
    variant = Variant(tiling, narrow=False, aligned=operand_pointers(kernel))
    values = _values_for(kernel, plan, plan.parts[0], variant, setting)
    begin(values, setting)
    values.line(f"shared = sw.shared_memory({4 * PITCH * plan.warps * plan.sums})")
    values.line(f"thread = tl.arange(0, {WARP * plan.warps})")
    values.line(f"warp, group, quad = thread // {WARP}, thread // {QUAD} % {GROUPS}, thread % {QUAD}")
    for name, count in ("row_block", plan.row_blocks), ("batch", plan.batch.extent):
        values.line(f"program, {name} = program // {values.operand(count)}, program % {values.operand(count)}")
    values.define(plan.batch, "batch")
    start: Index = 0
    for part in plan.parts:
        end = start + plan.column_blocks(part)
        within = f"if (program >= {values.text(start)}) & (program < {values.text(end)})"
        with values.block(within) if len(plan.parts) > 1 else nullcontext():
            values.line(f"column_block = program - {values.operand(start)}")
            inner = _values_for(kernel, plan, part, variant, setting)
            inner.continue_after(values)
            _PartWriter(inner, plan, part, setting).write()
        start = end
    return replace(finish(values, setting), resident=plan.resident)


def operand_pointers(kernel: Kernel) -> tuple[Pointer, ...]:
    """Those that must be aligned: all that run along the depth."""
    streams = {x.source for x in walk(kernel.contractions) if isinstance(x, Load) and kernel.inner[0] in x.axes}
    return tuple(pointer for pointer in kernel.pointers if pointer in streams)


def _values_for(kernel: Kernel, plan: ContractionPlan, part: Part, variant: Variant, setting: Setting) -> Values:
    stops = plan.rows.extent, part.columns.extent
    nest = GridNest(kernel, Pattern.POINTWISE, (plan.batch,), plan.rows, part.columns, *stops, part.stores)
    return Values(nest, variant, setting)


class _PartWriter:
    def __init__(self, values: Values, plan: ContractionPlan, part: Part, setting: Setting) -> None:
        self._values, self._plan, self._part, self._setting = values, plan, part, setting
        self._threads = WARP * plan.warps
        self._numbers = iter(range(100, 1000))  # for axes, beyond the kernel's own
        self._columns = self._thread_columns()
        self._rows = self._thread_rows()
        self._sums: dict[tuple[Contraction, int, int], list[str]] = {}
        """By contraction, tile of rows and pair of columns: what the matrix instruction accumulates."""

    def _axis(self, extent: Index, name: str, text: str) -> Axis:
        axis = Axis(next(self._numbers), extent)
        self._values.define(axis, self._values.name(name, text))
        return axis

    def _thread_columns(self) -> list[Index]:
        """Past the end, a thread repeats the last rows and columns, and nothing is stored of them."""
        count, width = self._plan.columns, self._part.columns.extent
        groups = ceil_div(width, count)
        text = f"tl.minimum(column_block * {GROUPS} + group, {self._values.text(groups - 1)})"
        first = count * self._axis(groups, "column_group", text)
        return [smaller(first + n, width - 1) if width % count != 0 else first + n for n in range(count)]

    def _thread_rows(self) -> list[Index]:
        plan, last = self._plan, self._values.text(self._plan.rows.extent - 1)
        starts = (f"(row_block * {plan.row_tiles} + {tile}) * {GROUPS}" for tile in range(plan.row_tiles))
        return [self._axis(plan.rows.extent, "input_row", f"tl.minimum({start} + group, {last})") for start in starts]

    def write(self) -> None:
        values, plan = self._values, self._plan
        zeros = filled(0.0, DType.FLOAT32, f"[{self._threads}]")
        for key in product(self._part.contractions, range(plan.row_tiles), range(plan.columns // 2)):
            self._sums[key] = [values.name("sum", zeros) for _ in range(4)]
        count = plan.depth.extent // plan.run
        assert isinstance(count, int)
        each_turn = plan.warps * QUAD * plan.runs
        turn = Axis(next(self._numbers), count // each_turn)
        warp = self._axis(plan.warps, "own_warp", "warp.to(tl.int64)")
        quad = self._axis(QUAD, "own_quad", "quad.to(tl.int64)")
        runs = [each_turn * turn + QUAD * (plan.runs * warp + n) + quad for n in range(plan.runs)]
        if count // each_turn > 1:
            # The grid has no second axis. It hides the count from LLVM, which would unroll until registers spill.
            is_rolled = count // each_turn > tuning.MOST_UNROLLED_TURNS
            with values.block(f"for turn in range({turn.extent}{' + tl.program_id(1)' if is_rolled else ''})"):
                if is_rolled:
                    values.line("sw.keep_loop_rolled()")
                values.define(turn, "tl.cast(turn, tl.int64)")
                self._multiply(runs, None)
        elif turn.extent:
            self._multiply([substitute(run, {turn: 0}) for run in runs], None)
        if count % each_turn:
            with values.block(f"for start in range({count - count % each_turn}, {count}, {plan.warps * QUAD})"):
                own = values.name("run", f"(start + warp * {QUAD} + quad).to(tl.int64)")
                self._multiply([self._axis(count, "run", f"tl.minimum({own}, {count - 1})")], f"{own} < {count}")
        self._finish()

    def _elements(self, operand: Expr, axis: Axis, place: Index, run: Index) -> list[Expr]:
        plan = self._plan
        return [substitute(operand, {axis: place, plan.depth: plan.run * run + n}) for n in range(plan.run)]

    def _weights(self, runs: Sequence[Index]) -> dict[tuple[Contraction, int, int], list[Expr]]:
        """By contraction, run and column."""
        return {
            (node, r, c): self._elements(self._plan.operands(node)[0], self._part.columns, column, run)
            for r, run in enumerate(runs)
            for node in self._part.contractions
            for c, column in enumerate(self._columns)
        }

    def _multiply(self, runs: Sequence[Index], present: str | None) -> None:
        plan, weights = self._plan, self._weights(runs)
        inputs = {
            (node, r, tile): self._elements(plan.operands(node)[1], plan.rows, row, run)
            for node in self._part.contractions
            for r, run in enumerate(runs)
            for tile, row in enumerate(self._rows)
        }
        elements = [x for found in (*weights.values(), *inputs.values()) for x in found]
        registers = Registers(self._values, self._threads, elements, self._setting)
        own = {axis for column in self._columns if not isinstance(column, int) for axis in column.axes}
        for vector in dict.fromkeys(vector for vector, _ in registers.vectors.values()):
            if not isinstance(vector.address, int) and not own.isdisjoint(vector.address.axes):
                registers.load(vector, streamed=vector.words == 4)  # all in flight before the first is used

        def packed(found: list[Expr], pairs: Sequence[tuple[int, int]]) -> list[str]:
            words = [registers.pair(found[low], found[high]) for low, high in pairs]
            return [f"tl.where({present}, {word}, 0)" for word in words] if present else words

        kind = type_name(elements[0].dtype)
        for r, node in product(range(len(runs)), self._part.contractions):
            order = _pairing(registers, weights[node, r, 0])
            for step in range(0, len(order), STEP // 2):
                pairs = order[step : step + STEP // 2]
                for c, tile in product(range(plan.columns // 2), range(plan.row_tiles)):
                    upper, lower = (packed(weights[node, r, 2 * c + half], pairs) for half in (0, 1))
                    operands = [upper[0], lower[0], upper[1], lower[1], *packed(inputs[node, r, tile], pairs)]
                    sums = ", ".join(self._sums[node, tile, c])
                    registers.line(f"{sums} = sw.multiply_tiles({', '.join(operands)}, {sums}, {kind})")

    def _finish(self) -> None:
        """The warps leave their sums in shared memory. Each thread adds up one result's, and runs its epilogue."""
        values, plan = self._values, self._plan
        sums = [name for names in self._sums.values() for name in names]
        own = values.name("place", f"shared + 4 * (warp * {len(sums) * PITCH} + thread % {WARP})")
        for n, name in enumerate(sums):
            values.line(f"sw.store_shared({own} + {4 * PITCH * n}, {name})")
        values.line("tl.debug_barrier()")
        height, width = GROUPS * plan.row_tiles, GROUPS * plan.columns
        results = width * (min(height, plan.rows.extent) if isinstance(plan.rows.extent, int) else height)
        several = results > self._threads
        with values.block(f"for first in range(0, {results}, {self._threads})") if several else nullcontext():
            result = values.name("result", "first + thread" if several else "thread")
            row, column = values.name("row", f"{result} // {width}"), values.name("column", f"{result} % {width}")
            piece = self._locate(row, column, f"{result} < {results}")
            # Of its four sums, a thread holds two neighbouring rows for one column, and then for the next.
            which = f"({row} // {GROUPS} * {plan.columns} + {column} % {plan.columns}) * 2 + {row} % 2"
            holder = f"{column} // {plan.columns} * {QUAD} + {row} % {GROUPS} // 2"
            place = values.name("place", f"shared + tl.where({piece.mask}, 4 * (({which}) * {PITCH} + {holder}), 0)")
            for n, node in enumerate(self._part.contractions):
                start = 4 * PITCH * n * len(sums) // len(self._part.contractions)
                total = f"sw.add_up_warps({place} + {start}, {plan.warps}, {4 * PITCH * len(sums)})"
                values.define(node, values.name("total", total), piece)
            RowWriter(values).store(self._part.stores, piece)

    def _locate(self, row: str, column: str, is_result: str) -> Piece:
        values, plan, columns = self._values, self._plan, self._part.columns
        row = values.name("row", f"row_block * {GROUPS * plan.row_tiles} + {row}")
        column = values.name("column", f"column_block * {GROUPS * plan.columns} + {column}")
        inside = f"({row} < {values.text(plan.rows.extent)}) & ({column} < {values.text(columns.extent)})"
        values.row_mask = values.name("present", f"({is_result}) & {inside}")
        piece = Piece(self._threads, values.row_mask)
        values.define(plan.rows, row)
        values.define(columns, column, piece)
        return piece


def _pairing(registers: Registers, elements: Sequence[Expr]) -> list[tuple[int, int]]:
    """Elements whose bits are half a word apart are unpacked together."""

    def place(element: Expr) -> tuple[object, int] | None:
        field = first_field(element)
        if field is None or field[0] not in registers.vectors:
            return None
        vector, bit = registers.vectors[field[0]]
        return vector, bit + field[1]

    first, distances = place(elements[0]), [1 << n for n in range(len(elements).bit_length() - 1)]
    distance = next((n for n in distances if first and place(elements[n]) == (first[0], first[1] + 16)), 1)
    return [(n, n + distance) for n in range(len(elements)) if not n & distance]
