"""How one contraction is run: which way its vectors lie, its register tile, and how its work is cut up."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from stridewise_codegen_numba import tuning
from stridewise_codegen_numba.few_rows.lanes import LANE, instructions
from stridewise_codegen_numba.generator.divisors import divisors
from stridewise_codegen_numba.machine import LINE_BYTES, Machine
from stridewise_ir import Apply, Axis, DType, Expr, Index, Load, Op, ceil_div, hint, substitute, walk

_LONGEST_PERIOD = 16
_TALLEST, _WIDEST = 8, 6
_STREAMS = 16


@dataclass(frozen=True)
class Operands:
    """A contraction with its few rows on the left. If it had few columns, this is its transpose."""

    batch: Axis
    row: Axis
    column: Axis
    depth: Axis
    factor: Expr
    weight: Expr
    accumulator: DType
    rows: Index
    """How many rows there are whenever this code runs."""


@dataclass(frozen=True)
class RowsPlan:
    operands: Operands
    machine: Machine
    cores: int
    along_depth: bool
    """Vectors run along the depth, or else along the columns."""
    period: int
    """How many positions that way are packed together. The lanes of a vector are that far apart."""
    dtype: DType
    """What the operands are multiplied as."""

    @staticmethod
    def of(operands: Operands, machine: Machine, cores: int) -> RowsPlan:
        """The way in which the weights take the fewest instructions."""
        are_bytes = all(x.dtype.is_integer and x.dtype.bits == 8 for x in (operands.factor, operands.weight))
        ways = (
            (True, operands.depth, DType.INT16 if are_bytes else operands.accumulator),
            (False, operands.column, operands.accumulator),
        )
        plans = [
            RowsPlan(operands, machine, cores, along_depth, period, dtype)
            for along_depth, axis, dtype in ways
            for period in (1, *divisors(operands.weight, axis))
            if period <= _LONGEST_PERIOD
        ]
        return min(plans, key=RowsPlan._cost)

    def _cost(self) -> float:
        """The instructions for each weight. What a block of rows shares, such as its scales, is loaded once."""
        along, packed = self.lane_axis, self.cross_period
        across, turns = (self.operands.column, 1) if self.along_depth else (self.operands.depth, self.block // packed)
        step, block, turn = (
            Axis(LANE - 1, ceil_div(along.extent, self.step)),
            Axis(LANE - 2, across.extent),
            Axis(LANE - 3, turns),
        )
        vectors = [
            substitute(self.operands.weight, {along: position, across: (block * turns + turn) * packed + field})
            for position in self.vectors(step * self.step, 1)
            for field in range(packed)
        ]
        nodes = [node for node in walk(vectors) if self.lane in node.axes]
        each = sum(instructions(node, self.lane) / (1 if turn in node.axes else turns) for node in nodes)
        length = max(hint(along.extent), 1)
        return (each / packed + self.period) * math.ceil(length / self.step) / length

    # Vectors

    @property
    def lane_axis(self) -> Axis:
        return self.operands.depth if self.along_depth else self.operands.column

    @property
    def lanes(self) -> int:
        return self.machine.vector_bytes // self.dtype.itemsize

    @property
    def lane(self) -> Axis:
        return Axis(LANE, self.lanes)

    @property
    def step(self) -> int:
        """How many positions one vector of packed weights holds."""
        return self.lanes * self.period

    def vectors(self, start: Index, steps: int) -> list[Index]:
        """The positions in each vector of so many steps. The low fields of a step come first, and then the high."""
        return [
            start + self.step * step + self.period * self.lane + field
            for step in range(steps)
            for field in range(self.period)
        ]

    def place_in_vectors(self, position: Index) -> Index:
        """Where a position is when the vectors are stored one after the other."""
        within = position % self.step
        return position - within + within % self.period * self.lanes + within // self.period

    @cached_property
    def cross_period(self) -> int:
        """How many positions are packed together across the vectors. They are written out."""
        axis = self.operands.column if self.along_depth else self.operands.depth
        shortest = min(divisors(self.operands.weight, axis), default=1)
        return shortest if shortest <= _LONGEST_PERIOD // 2 and axis.extent % shortest == 0 else 1

    @cached_property
    def weight_bytes(self) -> float:
        """About how much memory each weight takes."""
        _, _, column, depth = self.axes
        loads = [x for x in walk([self.operands.weight]) if isinstance(x, Load) and {column, depth} <= x.axes]
        sizes = (
            x.dtype.itemsize / min(divisors(x, column), default=1) / min(divisors(x, depth), default=1) for x in loads
        )
        return max(sizes, default=1)

    # The register tile

    @property
    def axes(self) -> tuple[Axis, Axis, Axis, Axis]:
        return self.operands.batch, self.operands.row, self.operands.column, self.operands.depth

    @cached_property
    def tile(self) -> tuple[int, int]:
        """The rows, and the accumulators for each: so many columns, or vectors of them."""
        unit = self.cross_period if self.along_depth else self.period
        is_roomy = self.machine.registers >= 32
        # Besides its accumulators, a column takes a register for its weights, and more while they are unpacked.
        is_packed = max(self.period, self.cross_period) > 1 or self.weight_bytes < 1
        is_computed = any(isinstance(x, Apply) and x.op is not Op.CAST for x in walk([self.operands.weight]))
        room = self.machine.registers - 1 - (0 if not is_computed else 3 if is_roomy else 1)
        unpacking = 2 if is_packed else 0
        # Four sums of one row only just cover a multiply-add's latency.
        tallest, most_dots = (_TALLEST, _WIDEST) if is_roomy else (4, 5)
        widest = most_dots if self.along_depth else 4
        tallest = max(1, min(tallest, room // unit - 1))
        rows = self.operands.row.extent
        if isinstance(rows, int):
            height = math.ceil(max(rows, 1) / math.ceil(max(rows, 1) / tallest))
        else:
            height = min(tallest, 4)
        return height, max(1, min(widest, room // (height + 1 + unpacking)) // unit) * unit

    @property
    def padded_rows(self) -> Index:
        return ceil_div(self.operands.rows, self.tile[0]) * self.tile[0]

    @property
    def rows_a_pass(self) -> int:
        """More rows than these go through the weights again, so that they stay in a cache."""
        return math.ceil(tuning.FEW_ROWS / self.tile[0]) * self.tile[0]

    @cached_property
    def block(self) -> int:
        """How much of the depth one turn of the loop over it takes."""
        depth = self.operands.depth
        if not self.along_depth:
            groups = [n for n in divisors(self.operands.weight, depth) if n > self.cross_period]
            return math.lcm(math.gcd(_STREAMS * self.cross_period, *groups), self.cross_period)
        work = sum(node.op.cost for node in walk([self.operands.weight]) if isinstance(node, Apply))
        steps, size = 1, self.tile[1] * self.period * max(self.tile[0], work // 8)
        group = max(divisors(self.operands.weight, depth), default=1)
        while (
            2 * steps * size <= tuning.MOST_UNROLLED_MULTIPLIES
            and (steps * self.step * self.weight_bytes < LINE_BYTES or steps * self.step < min(group, 64))
            and depth.extent % (2 * steps * self.step) == 0
        ):
            steps *= 2
        return steps * self.step

    # Tasks

    @property
    def task_columns(self) -> int:
        return self.tile[1] * (1 if self.along_depth else self.lanes)

    @cached_property
    def splits(self) -> int:
        """Into how many spans the depth is cut. It does not depend on the threads, so neither does the result."""
        batches, rows, columns, depth = (max(hint(axis.extent), 1) for axis in self.axes)
        if self.along_depth:
            tasks, shortest = batches * math.ceil(columns / self.task_columns), tuning.SHORTEST_DOT
        else:
            tasks = batches * math.ceil(columns * self.weight_bytes / tuning.SHORTEST_RUN_BYTES)
            shortest = tuning.SHORTEST_SPAN
        vectors = self.tile[0] * depth / self.lanes if self.along_depth else 0
        if rows < 8 * self.weight_bytes or rows <= 2:
            vectors /= 8  # memory is the bound, so long runs count and the second cache will do
        for_cores, for_cache = min(self.cores // tasks, depth // shortest), math.ceil(vectors / tuning.FACTOR_VECTORS)
        return min(max(for_cores, for_cache, 1), tuning.MOST_SPLITS)

    # Scratch memory

    @property
    def factor_pitch(self) -> Index:
        """From one row of the small operand's copy to the next. An extra line keeps the rows in different sets."""
        line = max(LINE_BYTES // self.dtype.itemsize, self.step if self.along_depth else 1)
        return ceil_div(self.operands.depth.extent, line) * line + LINE_BYTES // self.dtype.itemsize

    @property
    def sums_pitch(self) -> Index:
        columns = self.operands.column.extent
        return columns if self.along_depth else ceil_div(columns, self.task_columns) * self.task_columns
