"""What the register kernels multiply: cells of 32 bits, each a float32 or a few integers along the depth.

The routines that move operands treat every cell as a float32, so all dtypes share them.
"""

from __future__ import annotations

from dataclasses import dataclass

from stridewise_codegen_numba.machine import Machine
from stridewise_ir import DType, Expr

BYTES = DType.INT8, DType.UINT8


@dataclass(frozen=True)
class Cells:
    left: DType
    right: DType
    is_offset: bool = False
    """VNNI multiplies signed bytes by unsigned ones. Where both operands are alike, the right one's top bit is
    flipped, which moves it by 128, and the sums start from what undoes that."""

    @staticmethod
    def of(left: DType, right: DType, accumulator: DType, machine: Machine) -> Cells:
        if accumulator is DType.FLOAT32:
            return Cells(accumulator, accumulator)
        if machine.has("avxvnni") or (machine.has("avx512vnni") and machine.has("avx512bw")):
            return Cells(left, DType.UINT8 if left is DType.INT8 else DType.INT8, left is right)
        # AVX2's instruction for bytes saturates, and that for pairs of 16 bits does not.
        wide = DType.INT16 if machine.has("avx2") else DType.INT32
        return Cells(wide, wide)

    @property
    def length(self) -> int:
        """How much of the depth is in one cell."""
        return 4 // self.left.itemsize

    def for_right(self, value: Expr) -> Expr:
        return (value.to(DType.UINT8) ^ 0x80).to(self.right) if self.is_offset else value.to(self.right)


FLOATS = Cells(DType.FLOAT32, DType.FLOAT32)
