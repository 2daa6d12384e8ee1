"""The operands of a contraction, where they are matrices in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from stridewise_codegen_numba.products.cells import BYTES
from stridewise_codegen_numba.products.geometry import Geometry
from stridewise_codegen_numba.products.packers import Computed
from stridewise_ir import Axis, Blocked, DType, Expr, Index, Kernel, Load, Pointer, Tile, as_affine, positions


@dataclass(frozen=True)
class Matrix(Tile):
    """A tile whose first element is `offset` elements from its pointer."""

    offset: Index = 0


def panels(geometry: Geometry) -> Blocked:
    """The layout of a frozen right operand."""
    return Blocked((0, 2, 1), 2, geometry.panel)


def accepts(kernel: Kernel) -> bool:
    """Whether the kernel holds just one contraction, of floats or of bytes."""
    [contraction, *others] = kernel.contractions
    is_bytes = contraction.dtype is DType.INT32 and {contraction.left.dtype, contraction.right.dtype} <= set(BYTES)
    return not others and (is_bytes or contraction.dtype is DType.FLOAT32)


def in_memory(operand: Computed) -> Matrix | None:
    """The operand as `[batch, side, depth]`, if it is a plain load."""
    return _strided(operand.value, (operand.batch, operand.side, operand.depth))


def in_panels(operand: Computed, geometry: Geometry) -> Matrix | None:
    """A right operand of float32 that is laid out as `panels` says."""
    value, axes = operand.value, (operand.batch, operand.depth, operand.side)
    if not isinstance(value, Load) or value.mask is not None or not isinstance(value.source, Pointer):
        return None
    shape = tuple(axis.extent for axis in axes)
    # A single panel that is not full may be a slice of another matrix, which has nothing after its last row.
    is_panels = value.address == panels(geometry).address(shape, positions(axes)) and not _strided(value, axes)
    return (
        Matrix(value.source, shape, (0, 0, 0), geometry.panel) if is_panels and value.dtype is DType.FLOAT32 else None
    )


def _strided(operand: Expr, axes: Sequence[Axis]) -> Matrix | None:
    if not isinstance(operand, Load) or operand.mask is not None or not isinstance(operand.source, Pointer):
        return None
    found = as_affine(operand.address, axes)
    return found and Matrix(operand.source, tuple(axis.extent for axis in axes), tuple(found[1]), offset=found[0])
