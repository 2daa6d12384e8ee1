"""Describes a contraction to the shared routines."""

from __future__ import annotations

import math
from dataclasses import replace

from stridewise_codegen_numba.machine import Machine
from stridewise_codegen_numba.products.cells import Cells
from stridewise_codegen_numba.products.descriptions import (
    DEPTH_UNIT,
    operand_record,
    panel_strides,
    prefetched_records,
    routines_record,
    strides_of,
)
from stridewise_codegen_numba.products.entry import Entry, Parts
from stridewise_codegen_numba.products.epilogue import Epilogue, make_epilogue, window_axes
from stridewise_codegen_numba.products.operands import Matrix, in_memory, in_panels
from stridewise_codegen_numba.products.packers import Computed, make_packer
from stridewise_codegen_numba.products.placement import Reading, swapping_pays
from stridewise_ir import DType, Index, Scalar, Symbol, ceil_div, hint, positions, stride_along


def _plain(operand: Computed) -> Matrix | None:
    """The matrix, if the shared routines can read it."""
    dtype = operand.value.dtype
    return in_memory(operand) if dtype.is_half or dtype is DType.FLOAT32 else None


def _runs_along_side(operand: Computed) -> bool:
    """Whether it is float32 in memory, and contiguous across the depth. Register tiles can copy such an operand."""
    matrix = _plain(operand)
    return matrix is not None and operand.value.dtype is DType.FLOAT32 and hint(matrix.strides[1]) == 1


def _in_cells(operand: Computed, cells: Cells) -> Matrix | None:
    """A left operand of integers, if memory holds it as whole cells."""
    matrix = in_memory(operand)
    fits = operand.value.dtype is cells.left and cells.length == 4 and operand.depth.extent % 4 == 0
    return matrix if fits and matrix and matrix.strides[2] == 1 else None


def _reading(operand: Computed, cells: Cells) -> Reading:
    """What it would cost as the left operand of such cells, and as the right one."""
    if matrix := _plain(operand):
        return Reading(hint(strides_of(matrix)[2]) == 1)
    return Reading(operand.is_along_depth, operand.cycles, _in_cells(operand, cells) is not None)


class _Operands:
    """Writes the records of a matmul's operands, and generates a packer for each that needs one."""

    def __init__(self, entry: Entry, epilogue: Epilogue, cells: Cells) -> None:
        self.entry, self.epilogue, self.cells = entry, epilogue, cells
        self.depth_unit = DEPTH_UNIT
        self.more_numbers: list[Symbol | Scalar] = []

    def left(self, operand: Computed) -> str:
        if matrix := _plain(operand):
            batch, row, k = strides_of(matrix)
            return operand_record(self.entry, matrix.pointer, (batch, 0, row, k), matrix.offset)
        if matrix := _in_cells(operand, self.cells):
            batch, row, _ = strides_of(matrix)
            return self._of_cells(self.entry.address(matrix.pointer, matrix.offset), batch, row, 4)
        packer = self._packer("left_packer", replace(operand, value=operand.value.to(self.cells.left)), True)
        return self._of_cells("pointer(args, uint8)", 0, 0, 0, compute=packer)

    def right(self, operand: Computed, prepacked: bool) -> str:
        if prepacked and (matrix := in_panels(operand, self.entry.geometry)):
            return operand_record(self.entry, matrix.pointer, panel_strides(matrix, *matrix.shape))
        if matrix := _plain(operand):
            batch, column, k = strides_of(matrix)
            return operand_record(self.entry, matrix.pointer, (batch, 0, k, column), matrix.offset)
        along_depth = operand.is_along_depth
        packer = self._packer("right_packer", replace(operand, value=self.cells.for_right(operand.value)), along_depth)
        return self._of_cells("pointer(args, uint8)", 0, 0, 0, compute=packer, computes_transposed=along_depth)

    def _of_cells(self, address: str, batch: Index, row: Index, column: Index, **computing: str | bool) -> str:
        strides = {"batch_stride": batch, "head_stride": 0, "row_stride": row, "column_stride": column}
        return self.entry.record("Operand", address=address, element_size=4, **strides, **computing)

    def _packer(self, name: str, operand: Computed, along_depth: bool) -> str:
        kernel, known = self.entry.kernel, self.epilogue.kernel.numbers
        self.more_numbers = [number for number in kernel.numbers if number not in known]
        numbers = *known, *self.more_numbers
        packer = make_packer(operand, along_depth, self.entry.geometry.panel, kernel.pointers, numbers)
        self.depth_unit = math.lcm(self.depth_unit, packer.depth_unit)
        return self.entry.generate(name, packer.kernel)


def matmul(entry: Entry, machine: Machine) -> Parts:
    kernel, geometry = entry.kernel, entry.geometry
    [contraction], (batch_axis, m_axis, n_axis), [depth_axis] = kernel.contractions, kernel.outer, kernel.inner
    a = Computed(contraction.left, batch_axis, m_axis, depth_axis)
    b = Computed(contraction.right, batch_axis, n_axis, depth_axis)
    batches, m, n = (axis.extent for axis in kernel.outer)

    # The epilogue runs along whichever axis its first store is contiguous in.
    along_m = n == 1 or (m != 1 and stride_along(kernel.stores[0].address, m_axis) == 1)
    axes = window_axes(batches, 1, *((n, m) if along_m else (m, n)))
    batch, _, row, column = positions(axes)
    at = (batch, column, row) if along_m else (batch, row, column)
    epilogue = make_epilogue(kernel, axes, at)

    ways = [Cells.of(x.value.dtype, y.value.dtype, contraction.dtype, machine) for x, y in ((a, b), (b, a))]
    depth = ceil_div(depth_axis.extent, ways[0].length)
    prepacked = in_panels(b, geometry) is not None
    swapped = not prepacked and swapping_pays(
        geometry, hint(m), hint(n), hint(depth), _reading(a, ways[0]), _reading(b, ways[1]), along_m
    )
    left, right = (b, a) if swapped else (a, b)
    operands = _Operands(entry, epilogue, ways[swapped])
    left_record, right_record = operands.left(left), operands.right(right, prepacked)
    dtype = left.value.dtype if _plain(left) else DType.FLOAT32
    tiles_copy = _runs_along_side(left) or (_runs_along_side(right) and not prepacked)
    problem = entry.record(
        "Matmul",
        launch=entry.launch(epilogue, operands.more_numbers),
        routines=routines_record(entry, operands.cells, dtype, tiles_copy=tiles_copy),
        left=left_record,
        right=right_record,
        batches=batches,
        rows=left.side.extent,
        columns=right.side.extent,
        depth=depth,
        depth_unit=operands.depth_unit,
        transposed=swapped != along_m,
        prepacked=prepacked,
        **(prefetched_records(entry, axes, at) if swapped == along_m else {}),
    )
    return entry.parts(f"{entry.link('matmul', 'matmul')}({problem})")
