"""Calling other native code: function pointers, the thread pool and the C library."""

from __future__ import annotations

from llvmlite import ir
from numba.core import cgutils

from stridewise_codegen_numba.vectors.extension import primitive
from stridewise_codegen_numba.vectors.memory import address_of, load, scratch, store
from stridewise_codegen_numba.vectors.values import Address, Value, int64, unify


@primitive
def call(function: Value, *args: Value | Address) -> None:
    """Call the C function at an address, or another function of this source, with integers and pointers."""
    words = [(address_of(arg) if isinstance(arg, Address) else arg.convert(int64)).llvm for arg in args]
    kind = ir.FunctionType(ir.VoidType(), [int64.llvm()] * len(words))
    function.builder.call(function.builder.inttoptr(function.llvm, kind.as_pointer()), words)


@primitive
def parallel(pool: Value, body: Value, count: Value, grain: Value, args: Address) -> None:
    """Run `body(begin, end, args)` over `range(count)`, giving each thread at least `grain` of it.

    `pool` is the address of a `parallel_for(begin, end, grain, body, args)`, or 0 for this thread alone.
    """
    zero = pool.code.constant(0, int64)
    with pool.builder.if_else(((pool != 0) & (count > grain)).llvm) as (shared, alone):
        with shared:
            call(pool, zero, count, grain, body, args)
        with alone, pool.builder.if_then((count > 0).llvm):
            call(body, zero, count, args)


def libm(name: str, *operands: Value) -> Value:
    """The C library's function of that name, called lane by lane in a loop."""
    args = unify(*operands)
    code, element, lanes = args[0].code, args[0].element, args[0].lanes
    slots = [scratch(code, element, lanes) for _ in args]
    for slot, arg in zip(slots, args, strict=True):
        store(slot, arg)
    with cgutils.for_range(code.builder, int64.llvm()(lanes)) as loop:
        position = Value(code, loop.index, int64)
        scalars = [load(slot + position).llvm for slot in slots]
        result = code.call(f"{name}f" if element.bits == 32 else name, element.llvm(), *scalars)
        store(slots[0] + position, Value(code, result, element))
    return load(slots[0], lanes)
