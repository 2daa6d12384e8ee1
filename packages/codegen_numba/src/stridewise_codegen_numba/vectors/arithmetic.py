"""Exact operations on lanes: selection, rounding, shifts and casts."""

from __future__ import annotations

from dataclasses import replace

from llvmlite import ir

from stridewise_codegen_numba.vectors.extension import declare_operator, primitive
from stridewise_codegen_numba.vectors.values import (
    SIGNED,
    UNSIGNED,
    Code,
    Element,
    Operand,
    Value,
    bfloat16,
    boolean,
    float16,
    float32,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    unify,
)


@primitive
def add(a: Value, b: Value) -> Value:
    """`a + b` by name, for `fold` and `scan`. On booleans it is `or`."""
    return a | b if a.element == boolean else a + b


@primitive
def multiply(a: Value, b: Value) -> Value:
    return a * b


@primitive
def where(condition: Value, then: Operand, otherwise: Operand) -> Value:
    a, b = unify(then, otherwise)
    lanes = max(condition.lanes, a.lanes)
    a, b = a.widen(lanes), b.widen(lanes)
    chooser = condition if condition.lanes == 1 else condition.widen(lanes)
    return a.like(a.builder.select(chooser.llvm, a.llvm, b.llvm))


@primitive
def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """`a * b + c`, rounded once."""
    first, *others = unify(a, b, c)
    return first.intrinsic("fma", *others)


def _extreme(a: Operand, b: Operand, name: str) -> Value:
    a, b = unify(a, b)
    if a.element.kind != "float":
        return a.intrinsic(f"{a.element.kind[0]}{name}", b)
    if a.code.machine.is_arm:
        return a.intrinsic(f"{name}imum", b)
    # x86 has an instruction for this selection, which keeps a NaN in `b`. One in `a` sets every bit.
    chosen = where(a < b if name == "min" else a > b, a, b)
    bits = SIGNED[a.element.bits]
    return replace((chosen.view(bits) | -(a != a).convert(bits)).view(a.element), plain=a.plain)


@primitive
def minimum(a: Operand, b: Operand) -> Value:
    """The smaller, or NaN if either is. It is cheapest with a constant as `a`."""
    return _extreme(a, b, "min")


@primitive
def maximum(a: Operand, b: Operand) -> Value:
    """The larger, or NaN if either is. It is cheapest with a constant as `a`."""
    return _extreme(a, b, "max")


declare_operator(min, minimum)
declare_operator(max, maximum)


@primitive
def absolute(x: Value) -> Value:
    if x.element.kind == "float":
        return x.intrinsic("fabs")
    return maximum(x, -x) if x.element.kind == "signed" else x


@primitive
def copysign(magnitude: Operand, sign: Value) -> Value:
    a, b = unify(magnitude, sign)
    return a.intrinsic("copysign", b)


@primitive
def floor(x: Value) -> Value:
    return x.intrinsic("floor")


@primitive
def ceil(x: Value) -> Value:
    return x.intrinsic("ceil")


@primitive
def trunc(x: Value) -> Value:
    return x.intrinsic("trunc")


@primitive
def rint(x: Value) -> Value:
    """The nearest whole number, and the even one on a tie."""
    return x.intrinsic("rint")


@primitive
def sqrt(x: Value) -> Value:
    return x.intrinsic("sqrt")


@primitive
def rsqrt(x: Value) -> Value:
    return 1.0 / sqrt(x)


def _shift_fits(count: Value) -> Value:
    return count.view(UNSIGNED[count.element.bits]) < count.element.bits


@primitive
def shift_left(x: Value, count: Value) -> Value:
    """`x << count`, and zero for a count that is negative or too large."""
    x, count = unify(x, count)
    return where(_shift_fits(count), x << count, 0)


@primitive
def shift_right(x: Value, count: Value) -> Value:
    """`x >> count`, and only the sign for a count that is negative or too large."""
    x, count = unify(x, count)
    if x.element.kind == "signed":
        return x >> where(_shift_fits(count), count, x.element.bits - 1)
    return where(_shift_fits(count), x >> count, 0)


@primitive
def bitcast(x: Value, element: Element) -> Value:
    return x.view(element)


def _has_half_conversions(code: Code) -> bool:
    return code.machine.is_arm or code.machine.has("f16c")


def _half_type(lanes: int) -> object:
    return ir.HalfType() if lanes == 1 else ir.VectorType(ir.HalfType(), lanes)


def _from_half(x: Value) -> Value:
    if x.element == float16 and _has_half_conversions(x.code):
        half = x.builder.bitcast(x.llvm, _half_type(x.lanes))
        return x.like(x.builder.fpext(half, float32.llvm(x.lanes)), float32)
    bits = x.view(uint16).convert(uint32)
    if x.element == bfloat16:
        return (bits << 16).view(float32)
    moved = (bits & 0x7FFF) << 13
    magnitude = where(moved >= 0x0F800000, moved | 0x7F800000, (moved.view(float32) * 2.0**112).view(uint32))
    return (magnitude | (bits & 0x8000) << 16).view(float32)


def _to_half(x: Value, element: Element) -> Value:
    """Round a float32 to the nearest, and to even on a tie."""
    if element == float16 and _has_half_conversions(x.code):
        half = x.builder.fptrunc(x.llvm, _half_type(x.lanes))
        return x.like(x.builder.bitcast(half, float16.llvm(x.lanes)), float16)
    if element == bfloat16:
        bits = x.view(uint32)
        return upper_half(where(x != x, 0x7FC00000, bits + 0x7FFF + (bits >> 16 & 1)))
    size = absolute(x)
    bits = size.view(uint32)
    normal = (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13
    denormal = (size + 0.5).view(uint32) - 0x3F000000  # the addition rounds at float16's last place
    finite = where(size < 2.0**-14, denormal, minimum(normal, 0x7C00))
    return (where(x != x, 0x7E00, finite) | x.view(uint32) >> 16 & 0x8000).convert(uint16).view(float16)


def _lowest_unless_it_fits(x: Value, element: Element) -> Value:
    """x86's conversion of a float, to the integer that ATen narrows to `element`."""
    is_wide = element.bits == 64 or element == uint32 or (element.kind == "unsigned" and x.element.bits == 64)
    whole = int64 if is_wide else int32
    limit = 2 ** (whole.bits - 1)
    return where(absolute(x) < float(limit), x.convert(whole), -limit)


def _saturated(x: Value, element: Element) -> Value:
    """Arm's: it gives the nearest integer that there is, and zero for a NaN."""
    whole = int64 if element == uint8 else int32 if element.bits < 32 else element
    result = x.like(None, whole)
    name = f"llvm.fpto{whole.kind[0]}i.sat.{result.suffix}.{x.suffix}"
    return x.like(x.code.call(name, whole.llvm(x.lanes), x.llvm), whole)


@primitive
def cast(x: Value, element: Element) -> Value:
    """Convert as ATen does: integers wrap, and a float out of range gives what the processor makes of it."""
    x = replace(x, plain=False)
    if x.element == element:
        return x
    if x.element.kind == "half":
        x = _from_half(x)
    if element.kind == "half":
        return _to_half(x.convert(float32), element)
    if element == boolean:
        return x != 0
    if x.element.kind == "float" and element.kind != "float":
        x = (_saturated if x.code.machine.is_arm else _lowest_unless_it_fits)(x, element)
    return x.convert(element)


@primitive
def upper_half(x: Value) -> Value:
    """A float32 as a bfloat16, where that loses nothing."""
    return (x.view(uint32) >> 16).convert(uint16).view(bfloat16)


@primitive
def cast_like(x: Value, model: Value) -> Value:
    return cast(x, model.element)
