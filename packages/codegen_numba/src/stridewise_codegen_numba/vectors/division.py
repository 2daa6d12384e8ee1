"""Division of integers, for which no processor has vector instructions."""

from __future__ import annotations

from stridewise_codegen_numba.vectors.arithmetic import where
from stridewise_codegen_numba.vectors.extension import primitive
from stridewise_codegen_numba.vectors.lanes import except_where
from stridewise_codegen_numba.vectors.values import Value, float64, int32, int64, unify


@primitive
def quotient(a: Value, b: Value) -> Value:
    """Integer division towards zero. It never traps: dividing by zero gives zero, and overflow wraps."""
    is_constant = b.known is not None  # LLVM then multiplies instead
    a, b = unify(a, b)
    if a.element.kind == "unsigned":
        return where(b == 0, 0, a.like(a.builder.udiv(a.llvm, where(b == 0, 1, b).llvm)))
    special = (b == 0) | (b == -1)
    divide = _lane_by_lane if is_constant or a.lanes == 1 else _through_floats
    return where(special, a * b, divide(a, where(special, 1, b)))


@primitive
def remainder(a: Value, b: Value) -> Value:
    """What `quotient` leaves over, and zero for a division by zero."""
    return where(b == 0, 0, a - quotient(a, b) * b)


def _lane_by_lane(a: Value, b: Value) -> Value:
    return a.like(a.builder.sdiv(a.llvm, b.llvm))


def _through_floats(a: Value, b: Value) -> Value:
    """In float64, a quotient of 32-bit integers is never rounded up to the next whole number."""
    top, bottom = a.convert(int32), b.convert(int32)
    if a.element != int64:
        return (top.convert(float64) / bottom.convert(float64)).convert(int32).convert(a.element)
    is_wide = (top.convert(int64) != a) | (bottom.convert(int64) != b)
    narrow = _through_floats(top, where(is_wide, 1, bottom)).convert(int64)
    return except_where(is_wide, lambda: _lane_by_lane(a, b), narrow)
