"""Which matmuls have few enough rows."""

from __future__ import annotations

from dataclasses import dataclass

from stridewise_codegen_numba import tuning
from stridewise_codegen_numba.machine import Machine
from stridewise_ir import (
    DType,
    Index,
    Indirect,
    Kernel,
    Load,
    Matmul,
    Placement,
    Product,
    hint,
    stride_along,
    value_range,
    walk,
)


@dataclass(frozen=True)
class _Shape:
    rows: Index
    columns: Index
    depth: Index
    dtype: DType
    is_computed: bool

    def most_rows(self, machine: Machine) -> int:
        """Up to how many rows this way is the faster one."""
        depth, weights = hint(self.depth), hint(self.depth * self.columns)
        if depth < tuning.SHORTEST_DEPTH or hint(self.rows) * weights <= tuning.LEAST_MATMUL_WORK:
            return 0
        if self.is_computed:
            return tuning.FEW_ROWS
        if not machine.has("avx2") or depth < tuning.SHORTEST_PLAIN_DEPTH or weights < tuning.FEWEST_PLAIN_WEIGHTS:
            return 0
        if machine.registers < 32:
            return tuning.MOST_UNTILED
        has_better_instructions = self.dtype.is_integer or (self.dtype.is_half and machine.has("avx512bf16"))
        streams = weights >= tuning.LONG_STREAM and not has_better_instructions
        return tuning.FEW_ROWS if streams else tuning.MOST_UNTILED_WIDE


def has_fewer_columns(rows: Index, columns: Index) -> bool:
    """Such a product runs as its transpose. A dynamic size may be small on any call."""
    typical = [n if isinstance(n, int) else min(hint(n), tuning.FEW_ROWS) for n in (rows, columns)]
    return typical[1] < typical[0]


def place(product: Product, machine: Machine, otherwise: Placement) -> Placement:
    """`otherwise` is what is best for many rows."""
    if not isinstance(product.form, Matmul):
        return otherwise
    _, rows, columns = product.result.shape
    if columns == 1:  # nothing is used twice, so tiles gain nothing
        otherwise = Placement(as_sum=True)
    if product.accumulator is DType.FLOAT64:
        return otherwise
    side = 0 if has_fewer_columns(rows, columns) else 1
    rows, columns = (rows, columns) if side else (columns, rows)
    is_computed = any(product.computed[side : side + 1])
    most = _Shape(rows, columns, product.operands[0].shape[2], product.operands[side].dtype, is_computed).most_rows(
        machine
    )
    if otherwise.layout and not is_computed:  # a frozen weight then needs no packing
        most = min(most, tuning.MOST_UNTILED)
    if value_range(rows)[1] <= most:
        return Placement(generated=True, evaluations=(1, 1), shares=side == 1)
    if hint(rows) <= most and is_computed:
        return Placement(generated=True, evaluations=(1 - side, side))
    return otherwise


def most_rows(kernel: Kernel, machine: Machine) -> int:
    """Up to how many rows a kernel that could also run as for many should run as for few. 0 if it never should."""
    [contraction], (_, row, column), (depth,) = kernel.contractions, kernel.outer, kernel.inner
    weight = contraction.right
    if has_fewer_columns(row.extent, column.extent):
        row, column, weight = column, row, contraction.left
    is_computed = not isinstance(weight, Load) or any(isinstance(node, Indirect) for node in walk([weight]))
    if isinstance(weight, Load) and not is_computed and stride_along(weight.address, column) is None:
        return 0  # it has been laid out for many rows
    most = _Shape(row.extent, column.extent, depth.extent, weight.dtype, is_computed).most_rows(machine)
    # A count that is typically large may still be small, and unpacking for many rows would then take far longer.
    least = value_range(row.extent)[0] if is_computed else hint(row.extent)
    return most if least <= most else 0
