"""What the loops of few rows need besides the vector library."""

from __future__ import annotations

from llvmlite import ir

from stridewise_codegen_numba.vectors.arithmetic import where
from stridewise_codegen_numba.vectors.extension import primitive
from stridewise_codegen_numba.vectors.lanes import part
from stridewise_codegen_numba.vectors.values import Value, float32, int16, int32, unify

__all__ = ["held", "look_up", "multiply_add", "pick", "pinned", "totals"]


@primitive
def multiply_add(a: Value, b: Value, total: Value) -> Value:
    """`a * b + total`. Of 16-bit integers, two neighbouring products go into each lane of the total."""
    if total.element.kind == "float":
        first, *others = unify(a, b, total)
        return first.intrinsic("fmuladd", *others)
    if a.element != int16:
        return a * b + total
    machine = a.code.machine
    if machine.has("avx2") and a.lanes * 2 == machine.vector_bytes:
        name = "llvm.x86.avx512.pmaddw.d.512" if machine.vector_bytes == 64 else "llvm.x86.avx2.pmadd.wd"
        return total + total.like(a.code.call(name, total.llvm.type, a.llvm, b.llvm))
    products = a.convert(int32) * b.convert(int32)
    return total + (part(products, 0, total.lanes, 2) + part(products, 1, total.lanes, 2))


@primitive
def look_up(table: Value, index: Value) -> Value:
    """Of 16 floats, those that the low four bits of each lane name."""
    code, result = table.code, float32.llvm(index.lanes)
    if index.lanes == 16:
        return index.like(code.call("llvm.x86.avx512.permvar.sf.512", result, table.llvm, index.llvm), float32)
    low, high = (
        index.like(code.call("llvm.x86.avx2.permps", result, part(table, start, 8).llvm, index.llvm), float32)
        for start in (0, 8)
    )
    return where(index << 28 < 0, high, low)


@primitive
def held(x: Value) -> Value:
    """`x`, which LLVM cannot see through. It would narrow the shifts that follow to bytes."""
    return _through_assembly(x, is_ordered=False)


@primitive
def pinned(x: Value) -> Value:
    """`x`, computed before any later load. LLVM would start on later weights first, and run out of registers."""
    return _through_assembly(x, is_ordered=True)


def _through_assembly(x: Value, is_ordered: bool) -> Value:
    machine, kind = x.code.machine, x.llvm.type
    if not machine.has("avx2") or x.lanes * x.element.size != machine.vector_bytes:
        return x
    return x.like(x.builder.asm(ir.FunctionType(kind, [kind]), "", "=v,0", [x.llvm], is_ordered))


@primitive
def pick(x: Value, *positions: Value) -> Value:
    """The lanes at these literal positions."""
    return x.shuffle([int(position.known or 0) for position in positions])


@primitive
def totals(*vectors: Value) -> Value:
    """The sum of each vector's lanes, side by side. There are no more vectors than lanes."""
    return sums_of_lanes(list(vectors))[0]


def sums_of_lanes(level: list[Value]) -> list[Value]:
    """The sum of each vector, in consecutive lanes. Adding two vectors' halves at once shares the shuffles."""
    lanes = level[0].lanes
    width = lanes // 2
    while width:
        # Two vectors of groups become one of twice as many, each half as wide.
        low = [position for position in range(2 * lanes) if not position & width]
        pairs = zip(level[::2], [*level[1::2], level[-1]], strict=False)
        level = [a.shuffle(low, b) + a.shuffle([position + width for position in low], b) for a, b in pairs]
        width //= 2
    return level
