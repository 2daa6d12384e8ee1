"""What the routines need beyond the vector library: sizes, typed pointers and records in raw memory."""

from __future__ import annotations

from typing import TypeVar
from typing import cast as assume

from llvmlite import ir

from stridewise_codegen_numba.machine import LINE_BYTES
from stridewise_codegen_numba.products.geometry import LINE_FLOATS as LINE_FLOATS
from stridewise_codegen_numba.vectors.annotations import Bytes, Floats, Int, Record, Words
from stridewise_codegen_numba.vectors.arithmetic import cast
from stridewise_codegen_numba.vectors.calls import parallel
from stridewise_codegen_numba.vectors.extension import RecordValue, primitive
from stridewise_codegen_numba.vectors.lanes import first_lanes
from stridewise_codegen_numba.vectors.memory import address_of, atomic_add, atomic_or, load, scratch, store
from stridewise_codegen_numba.vectors.types import WORD, RecordType
from stridewise_codegen_numba.vectors.values import ADDRESS, Address, Code, Value, float32, int64, uint8

AnyRecord = TypeVar("AnyRecord", bound=Record)

FLOAT_SIZE = float32.size
LINE_WORDS = LINE_BYTES // int64.size


def lanes_of(code: Code) -> int:
    return code.machine.vector_bytes // FLOAT_SIZE


@primitive
def ceil_div(a: Int, b: Int) -> Int:
    return a.like(a.builder.udiv((a + b - 1).llvm, b.llvm))


@primitive
def round_up(a: Int, unit: Int) -> Int:
    return ceil_div(a, unit) * unit


@primitive
def even_span(total: Int, most: Int, unit: Int) -> Int:
    """The multiple of `unit` that cuts a positive `total` into the fewest even parts of about `most` or less."""
    return round_up(ceil_div(total, ceil_div(total, round_up(most, unit))), unit)


@primitive
def as_floats(at: Bytes) -> Floats:
    return Floats(at.code, at.llvm, float32)


@primitive
def as_bytes(at: Address) -> Bytes:
    return Bytes(at.code, at.llvm, uint8)


@primitive
def as_words(at: Floats) -> Words:
    return Words(at.code, at.llvm, int64)


@primitive
def record_at(record: type[AnyRecord], at: Words) -> AnyRecord:
    return assume(AnyRecord, RecordValue(at.code, at.llvm, RecordType(record)))


@primitive
def words_of(record: Record) -> Words:
    value = assume(RecordValue, record)
    return Words(value.code, value.llvm, int64)


@primitive
def in_parallel(pool: Int, body: Int, count: Int, record: Record) -> None:
    parallel(pool, body, count, count.code.constant(1, count.element), words_of(record))


@primitive
def as_float(number: Int) -> Value:
    return cast(number, float32)


@primitive
def splat_float(number: Int) -> Value:
    """A float32 in every lane."""
    return cast(number, float32).widen(lanes_of(number.code))


@primitive
def load_floats(source: Address, count: Int = None) -> Value:
    """A vector as float32. With `count`, only that many elements are read, and the other lanes are zero."""
    return cast(load(source, lanes_of(source.code), count), float32)


@primitive
def lanes_below(count: Int) -> Value:
    return first_lanes(count, lanes_of(count.code))


@primitive
def read_word(at: Words) -> Int:
    return at[0]


@primitive
def write_words(start: Words, *numbers: Int) -> None:
    """Store numbers and addresses one after the other."""
    for position, number in enumerate(numbers):
        store(start + position, address_of(number) if isinstance(number, Address) else number)


@primitive
def fetch_add(at: Words, number: Int) -> Int:
    return atomic_add(at, number)


@primitive
def fetch_or(at: Words, bits: Int) -> Int:
    return atomic_or(at, bits)


@primitive
def stack_words(count: Int) -> Words:
    """Uninitialised words until the function returns. A `count` that is no literal takes more room at each call."""
    code = count.code
    if count.known is not None:
        return Words(code, scratch(code, int64, count.known).llvm, int64)
    return Words(code, code.builder.bitcast(code.builder.alloca(WORD, count.llvm), ADDRESS), int64)


@primitive
def static_words(count: Int) -> Words:
    """A literal number of words that start as zeros and keep their values. Object code has one such table."""
    code, module = count.code, count.builder.module
    if "static" not in module.globals:
        table = ir.GlobalVariable(module, ir.ArrayType(WORD, count.known), "static")
        table.initializer, table.linkage, table.align = table.value_type(None), "internal", LINE_BYTES
    return Words(code, code.builder.bitcast(module.globals["static"], ADDRESS), int64)
