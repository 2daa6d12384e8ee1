"""Tells a worker's generated kernels which part of a matrix they are called for."""

from __future__ import annotations

from stridewise_codegen_numba.products.native.intrinsics import FLOAT_SIZE, LINE_FLOATS, as_bytes, round_up
from stridewise_codegen_numba.products.native.records import Generated, Matmul, Worker
from stridewise_codegen_numba.vectors.annotations import Floats

TRANSPOSED_COLUMNS = 32


def run_on(
    kernel: Generated, worker: Worker, values: Floats, stride: int, row: int, rows: int, column: int, columns: int
) -> None:
    """Run a kernel on a block of the matrix whose batch and head are in the worker's window."""
    window = worker.window
    window.values = values
    window.stride = stride
    window.first_row = row
    window.rows = rows
    window.first_column = column
    window.columns = columns
    kernel(0, 1, worker.arguments)


def finish(
    problem: Matmul,
    worker: Worker,
    sums: Floats,
    stride: int,
    row: int,
    rows: int,
    column: int,
    columns: int,
    spare: Floats,
) -> None:
    """Hand finished sums to the epilogue, a head at a time. If it takes their transpose, that goes through `spare`."""
    each = problem.rows_per_head
    while rows > 0:
        worker.window.head = row // each if each else 0
        first = row - worker.window.head * each
        count = min(rows, each - first) if each else rows
        if problem.transposed:
            length = round_up(count, LINE_FLOATS)
            for done in range(0, columns, TRANSPOSED_COLUMNS):
                some = min(TRANSPOSED_COLUMNS, columns - done)
                problem.routines.copy_floats(
                    spare, length, as_bytes(sums + done), FLOAT_SIZE, FLOAT_SIZE * stride, some, count
                )
                run_on(worker.epilogue, worker, spare, length, column + done, some, first, count)
        else:
            run_on(worker.epilogue, worker, sums, stride, first, count, column, columns)
        sums += count * stride
        row += count
        rows -= count
