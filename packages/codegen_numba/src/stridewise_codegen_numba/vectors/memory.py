"""Loads and stores. None needs more than its element's alignment, or touches a lane that is masked off.

A `mask` is a vector of booleans, one boolean for all the lanes, or a count of leading lanes.
Lanes that are masked off are loaded as zero.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from stridewise_codegen_numba.machine import LINE_BYTES, SHUFFLED_STRIDES
from stridewise_codegen_numba.vectors.arithmetic import minimum, where
from stridewise_codegen_numba.vectors.extension import primitive
from stridewise_codegen_numba.vectors.lanes import any_lane, first_lanes, interleave, iota, join, part, transposed
from stridewise_codegen_numba.vectors.values import (
    ADDRESS,
    Address,
    Code,
    Element,
    Value,
    boolean,
    int32,
    int64,
)

_I32 = ir.IntType(32)


@primitive
def pointer(address: Value | Address, element: Element) -> Address:
    """An integer address, or another pointer, as a pointer to `element`."""
    if isinstance(address, Address):
        return Address(address.code, address.llvm, element)
    return Address(address.code, address.builder.inttoptr(address.llvm, ADDRESS), element)


@primitive
def address_of(at: Address) -> Value:
    return Value(at.code, at.code.builder.ptrtoint(at.llvm, int64.llvm()), int64, plain=True)


@primitive
def scratch(code: Code, element: Element, count: int) -> Address:
    """Uninitialised room on the stack, until the function returns."""
    return Address(code, code.stack(count * element.size), element)


def _loaded(source: Address, llvm: Any, lanes: int) -> Value:
    value = Value(source.code, llvm, source.stored, lanes)
    return value != 0 if source.element == boolean else value


def _to_store(target: Address, x: Value) -> Value:
    if x.element != target.element and not x.plain:
        raise TypeError(f"cannot store {x.element.name} through a pointer to {target.element.name}")
    return x.convert(target.stored)


def _lane_mask(code: Code, mask: Value | None, lanes: int) -> Any:
    if mask is None:
        return code.constant(1, boolean, lanes).as_vector()
    return (mask.widen(lanes) if mask.element == boolean else first_lanes(mask, lanes)).as_vector()


def _zeros(code: Code, size: int) -> Any:
    name, module = f"zeros{size}", code.builder.module
    if name not in module.globals:
        zeros = ir.GlobalVariable(module, ir.ArrayType(ir.IntType(8), size), name)
        zeros.initializer, zeros.global_constant, zeros.linkage = zeros.value_type(None), True, "private"
        zeros.align = LINE_BYTES
    return code.builder.bitcast(module.globals[name], ADDRESS)


@primitive
def load(source: Address, lanes: int = 1, mask: Value | None = None) -> Value:
    """Consecutive elements."""
    code, stored, address = source.code, source.stored, source.llvm
    if mask is not None and mask.element != boolean and mask.known is not None and mask.known > 0:
        count = min(int(mask.known), lanes)  # a shorter load is faster than a masked one
        zero = code.constant(0, source.element, count)
        return load(source, count).shuffle([min(position, count) for position in range(lanes)], zero)
    if mask is not None and mask.lanes == 1 and (mask.element == boolean or lanes == 1):
        wanted = mask if mask.element == boolean else mask > 0
        address, mask = code.builder.select(wanted.llvm, address, _zeros(code, lanes * stored.size)), None
    if mask is None:
        return _loaded(source, code.builder.load(address, typ=stored.llvm(lanes), align=stored.size), lanes)
    wanted = Value(code, _lane_mask(code, mask, lanes), boolean, lanes)
    if code.machine.vector_bytes == 64:
        # LLVM 22 folds the load into arithmetic under the same mask, and may then take it out again without one.
        return _masked_load(source, _disguised(wanted))
    if code.machine.vector_bytes != 32 or stored.size < 4:
        return _masked_load(source, wanted)
    # For AVX2, LLVM 22 loads every lane if it finds out late that a register's mask is all false. So hide the masks.
    width, nothing, pieces = 32 // stored.size, code.constant(0, boolean, lanes), []
    for start in range(0, lanes, width):
        piece = wanted.shuffle([min(start + k, lanes) for k in range(width)], nothing)
        pieces.append(_masked_load(source + start, _opaque(piece)))
    return part(join(*pieces), 0, lanes)


def _masked_load(source: Address, mask: Value) -> Value:
    code, zero = source.code, source.code.constant(0, source.stored, mask.lanes)
    args = source.llvm, _I32(source.stored.size), mask.llvm, zero.llvm
    return _loaded(source, code.call(f"llvm.masked.load.{zero.suffix}.p0", zero.llvm.type, *args), mask.lanes)


def _disguised(mask: Value) -> Value:
    """An equal mask that LLVM takes for another."""
    builder = mask.builder
    one = builder.asm(ir.FunctionType(_I32, [_I32]), "", "=r,0", [_I32(1)], False)
    one.attributes.add("readnone")  # so that it leaves loops
    one.attributes.add("nounwind")
    true = Value(mask.code, builder.icmp_signed("!=", one, _I32(0)), boolean).widen(mask.lanes)
    return Value(mask.code, builder.and_(mask.as_vector(), true.as_vector()), boolean, mask.lanes)


def _opaque(mask: Value) -> Value:
    """The mask of one AVX register, after empty assembly that LLVM cannot see through."""
    builder, kind = mask.builder, ir.VectorType(ir.IntType(256 // mask.lanes), mask.lanes)
    same = builder.asm(ir.FunctionType(kind, [kind]), "", "=x,0", [builder.sext(mask.llvm, kind)], False)
    return Value(mask.code, builder.icmp_signed("<", same, kind(None)), boolean, mask.lanes)


@primitive
def store(target: Address, x: Value, mask: Value | None = None) -> None:
    """Write consecutive elements."""
    code, x = target.code, _to_store(target, x)
    if mask is not None and mask.element != boolean and mask.known is not None and mask.known > 0:
        x, mask = part(x, 0, min(int(mask.known), x.lanes)), None
    register = code.machine.vector_bytes // x.element.size
    if mask is not None or x.lanes <= register:
        return _store(target, x, mask)
    # LLVM would write the registers in any order. Where they straddle cache lines, that takes half as long again.
    for start in range(0, x.lanes, register):
        _store(target + start, part(x, start, min(register, x.lanes - start)), None)
        code.builder.fence("release", "singlethread")


def _store(target: Address, x: Value, mask: Value | None) -> None:
    code = target.code
    typed = code.builder.bitcast(target.llvm, x.llvm.type.as_pointer())
    if mask is None:
        code.builder.store(x.llvm, typed, align=x.element.size)
    elif mask.lanes == 1 and (mask.element == boolean or x.lanes == 1):
        with code.builder.if_then((mask if mask.element == boolean else mask > 0).llvm):
            code.builder.store(x.llvm, typed, align=x.element.size)
    elif mask.element == boolean or code.machine.vector_bytes == 64:
        _masked_store(target, x, mask)
    else:  # without mask registers, a masked store takes up to 40 times as long as a plain one
        with code.builder.if_else((mask >= x.lanes).llvm) as (whole, partial):
            with whole:
                _store(target, x, None)
            with partial:
                _masked_store(target, x, mask)


def _masked_store(target: Address, x: Value, mask: Value) -> None:
    args = x.llvm, target.llvm, _I32(x.element.size), _lane_mask(target.code, mask, x.lanes)
    target.code.call(f"llvm.masked.store.{x.suffix}.p0", ir.VoidType(), *args)


@primitive
def elements_to_line(at: Address) -> Value:
    """How many elements lie between here and the start of a cache line."""
    return (-address_of(at) & LINE_BYTES - 1) // at.stored.size


@primitive
def stream(target: Address, x: Value) -> None:
    """`store`, but past the caches if it starts a line. Call `finish_streams` before anyone reads it."""
    builder, stored = x.builder, _to_store(target, x)
    with builder.if_else((elements_to_line(target) == 0).llvm, likely=True) as (aligned, otherwise):
        with aligned:
            typed = builder.bitcast(target.llvm, stored.llvm.type.as_pointer())
            instruction = builder.store(stored.llvm, typed, align=LINE_BYTES)
            instruction.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))
        with otherwise:
            store(target, x)


@primitive
def finish_streams(code: Code) -> None:
    if code.machine.triple.startswith("x86"):
        code.call("llvm.x86.sse.sfence", ir.VoidType())


def _addresses(base: Address, offsets: Value) -> Any:
    addresses = base.code.builder.gep(base.llvm, [offsets.llvm], source_etype=base.stored.llvm())
    addresses.type = ir.VectorType(ADDRESS, offsets.lanes)
    return addresses


@primitive
def gather(source: Address, offsets: Value, mask: Value | None = None) -> Value:
    """The elements at a vector of offsets."""
    code, lanes = source.code, offsets.lanes
    if lanes == 1:
        return load(source + offsets, 1, mask)
    zero = code.constant(0, source.stored, lanes)
    if mask is None and code.machine.is_zen:
        # LLVM too would load each lane, but from addresses that it extracts anew for every source.
        result = zero.llvm
        for number in range(lanes):
            at = code.builder.sext(code.builder.extract_element(offsets.llvm, _I32(number)), int64.llvm())
            place = (source + Value(code, at, int64)).llvm
            loaded = code.builder.load(place, typ=source.stored.llvm(), align=source.stored.size)
            result = code.builder.insert_element(result, loaded, _I32(number))
        return _loaded(source, result, lanes)
    args = _addresses(source, offsets), _I32(zero.element.size), _lane_mask(code, mask, lanes), zero.llvm
    gathered = code.call(f"llvm.masked.gather.{zero.suffix}.v{lanes}p0", zero.llvm.type, *args)
    return _loaded(source, gathered, lanes)


@primitive
def scatter(target: Address, offsets: Value, x: Value, mask: Value | None = None) -> None:
    """Write to a vector of offsets. Of lanes with one offset, the last wins."""
    code, lanes = target.code, offsets.lanes
    if lanes == 1:
        return store(target + offsets, x, mask)
    x = _to_store(target, x).widen(lanes)
    args = x.llvm, _addresses(target, offsets), _I32(x.element.size), _lane_mask(code, mask, lanes)
    code.call(f"llvm.masked.scatter.{x.suffix}.v{lanes}p0", ir.VoidType(), *args)


def _steps(stride: Value, lanes: int) -> Value:
    small = stride.known is not None and abs(stride.known) * lanes < 2**31
    return iota(stride.code, int32 if small else int64, lanes) * stride


@primitive
def load_strided(source: Address, stride: Value, lanes: int, mask: Value | None = None) -> Value:
    """Elements that lie `stride` apart. Small literal strides are loaded densely and shuffled."""
    code, size = source.code, source.stored.size
    if mask is None or (mask.element == boolean and mask.lanes == 1):
        if lanes * size > code.machine.vector_bytes:  # LLVM shuffles whole registers best
            return join(*(load_strided(source + stride * start, stride, lanes // 2, mask) for start in (0, lanes // 2)))
        if stride.known == -1:
            return part(load(source - (lanes - 1), lanes, mask), lanes - 1, lanes, -1)
        if stride.known in (1, *SHUFFLED_STRIDES) and lanes > 1:
            # Two overlapping loads of whole vectors reach exactly from the first element to the last.
            step, half = int(stride.known), lanes // 2
            span, last = half * step, (lanes - 1) * step
            low, high = load(source, span, mask), load(source + (last + 1 - span), span, mask)
            picks = [k * step if k < half else 2 * span - 1 - last + k * step for k in range(lanes)]
            return low.shuffle(picks, high)
    elif stride.known == -1 and size >= 4 and not code.machine.is_arm:
        wanted = part(Value(code, _lane_mask(code, mask, lanes), boolean, lanes), lanes - 1, lanes, -1)
        return part(load(source - (lanes - 1), lanes, wanted), lanes - 1, lanes, -1)
    elif stride.known in SHUFFLED_STRIDES and size >= 4 and not code.machine.is_arm:
        step, wanted = int(stride.known), Value(code, _lane_mask(code, mask, lanes), boolean, lanes).convert(int32)
        spread = interleave(wanted, *[code.constant(0, int32, lanes)] * (step - 1)) != 0
        return part(load(source, lanes * step, spread), 0, lanes, step)
    return gather(source, _steps(stride, lanes), mask)


@primitive
def store_strided(target: Address, stride: Value, x: Value, mask: Value | None = None) -> None:
    scatter(target, _steps(stride, x.lanes), x, mask)


@primitive
def prefetch(source: Address, level: int = 1, count: int = 1) -> None:
    """Ask for `count` elements to be brought into the cache of that level. Any address is allowed."""
    for offset in range(0, count, LINE_BYTES // source.stored.size):
        line = (source + offset).llvm
        source.code.call("llvm.prefetch.p0", ir.VoidType(), line, _I32(0), _I32(4 - level), _I32(1))


@primitive
def prefetch_to_write(target: Address, count: int = 1) -> None:
    """Also take the lines away from other cores, which a store would otherwise wait for."""
    for offset in range(0, count, LINE_BYTES // target.stored.size):
        target.code.call("llvm.prefetch.p0", ir.VoidType(), (target + offset).llvm, _I32(1), _I32(2), _I32(1))


def _atomic(operation: str, target: Address, number: Value) -> Value:
    operand = number.convert(target.element).llvm
    before = target.code.builder.atomic_rmw(operation, target.llvm, operand, "acq_rel")
    return Value(target.code, before, target.element, plain=True).convert(int64)


@primitive
def atomic_add(target: Address, number: Value) -> Value:
    """Add to an integer that threads share, and return what it was."""
    return _atomic("add", target, number)


@primitive
def atomic_or(target: Address, bits: Value) -> Value:
    return _atomic("or", target, bits)


@primitive
def require(x: Value, holds: Value, faults: Address, bit: Value, count: Value | None = None) -> Value:
    """`x` where `holds`, and elsewhere zero, with `bit` set in `faults`. Lanes from `count` on cannot fail.

    One test for a whole vector of floats is not about their values, so those stay as they are.
    """
    fails = ~holds if count is None else ~holds & first_lanes(count, holds.lanes)
    with x.builder.if_then(any_lane(fails).llvm, likely=False):
        atomic_or(faults, bit)
    return x if holds.lanes < x.lanes and x.element.kind == "float" else where(holds, x, 0)


@contextmanager
def _steps_to(stop: Value, step: int) -> Iterator[Value]:
    word = int64.llvm()
    with cgutils.for_range_slice(stop.builder, word(0), stop.llvm, word(step)) as (position, _):
        yield Value(stop.code, position, int64, plain=True)


@primitive
def fill(target: Address, x: Value, count: Value) -> None:
    """Repeat a vector over at least `count` elements."""
    with _steps_to(count, x.lanes) as position:
        store(target + position, x)


@primitive
def copy_transposed(
    target: Address, target_stride: Value, source: Address, stride: Value, rows: Value, columns: Value
) -> None:
    """Copy a block whose rows lie `stride` apart, so that its columns lie `target_stride` apart.

    It goes in squares, two at a time where a register holds a row of each. The last overlap their neighbours to fit.
    """
    lanes = target.code.machine.vector_bytes // max(target.stored.size, 4)
    size = min(8, lanes)

    def copy(height: int, width: int) -> None:
        with _steps_to(rows, height) as row, _steps_to(columns, width) as column:
            top, left = minimum(row, rows - height), minimum(column, columns - width)
            corner = source + (top * stride + left)
            lines = [load(corner + stride * line, width) for line in range(height)]
            for position, line in enumerate(transposed([join(*lines[first::width]) for first in range(width)])):
                store(target + ((left + position) * target_stride + top), line)

    with ExitStack() as otherwise:
        for height in sorted({lanes, size}, reverse=True):
            fits, does_not = otherwise.enter_context(rows.builder.if_else(((rows >= height) & (columns >= size)).llvm))
            with fits:
                copy(height, size)
            otherwise.enter_context(does_not)
        copy(1, 1)
