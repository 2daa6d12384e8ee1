"""LLVM vectors as Python objects: an operator on a `Value` emits its instruction."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from llvmlite import ir

from stridewise_codegen_numba.machine import LINE_BYTES, Machine


@dataclass(frozen=True)
class Element:
    """The type of a lane. 16-bit floats (`kind == "half"`) are held as bits: cast them to compute."""

    name: str
    kind: str
    bits: int

    @property
    def size(self) -> int:
        return max(1, self.bits // 8)

    def llvm(self, lanes: int = 1) -> Any:
        if self.kind == "float":
            scalar = ir.FloatType() if self.bits == 32 else ir.DoubleType()
        else:
            scalar = ir.IntType(self.bits)
        return scalar if lanes == 1 else ir.VectorType(scalar, lanes)


boolean = Element("boolean", "unsigned", 1)
uint8, uint16, uint32, uint64 = (Element(f"uint{bits}", "unsigned", bits) for bits in (8, 16, 32, 64))
int8, int16, int32, int64 = (Element(f"int{bits}", "signed", bits) for bits in (8, 16, 32, 64))
float16, bfloat16 = Element("float16", "half", 16), Element("bfloat16", "half", 16)
float32, float64 = Element("float32", "float", 32), Element("float64", "float", 64)
SIGNED = {8: int8, 16: int16, 32: int32, 64: int64}
ADDRESS = ir.IntType(8).as_pointer()
UNSIGNED = {8: uint8, 16: uint16, 32: uint32, 64: uint64}


class _Text(ir.FormattedConstant):  # type: ignore[misc]
    """A constant as LLVM spells it. llvmlite's own vectors make an object of every lane, which is slow."""

    def __init__(self, kind: Any, text: str) -> None:
        self.type, self.constant = kind, text


@dataclass(frozen=True)
class Code:
    """Where instructions go, and the machine that they are for."""

    builder: Any
    machine: Machine

    def call(self, name: str, result: Any, *args: Any) -> Any:
        module = self.builder.module
        function = module.globals.get(name)
        if function is None:
            function = ir.Function(module, ir.FunctionType(result, [arg.type for arg in args]), name)
        return self.builder.call(function, args)

    def constant(self, number: float, element: Element, lanes: int = 1) -> Value:
        if element.kind == "float":
            if element.bits == 32:
                number = ctypes.c_float(number).value
            text = f"0x{struct.pack('>d', number).hex()}"
        else:
            text = str(int(number) % (1 << element.bits))
        if lanes > 1:
            text = f"splat ({element.llvm()} {text})"
        return Value(self, _Text(element.llvm(lanes), text), element, lanes, known=number)

    def integers(self, numbers: Sequence[int], element: Element) -> Value:
        if len(numbers) == 1:
            return self.constant(numbers[0], element)
        text = "<" + ", ".join(f"i{element.bits} {number}" for number in numbers) + ">"
        return Value(self, _Text(element.llvm(len(numbers)), text), element, len(numbers))

    def variable(self, kind: Any) -> Any:
        """A slot in the function's frame."""
        entry = ir.IRBuilder(self.builder.function.entry_basic_block)
        entry.position_at_start(entry.block)
        slot = entry.alloca(kind)
        self.builder.position_at_end(self.builder.block)
        return slot

    def stack(self, size: int) -> Any:
        """Bytes in the function's frame, aligned to a cache line."""
        slot = self.variable(ir.ArrayType(ir.IntType(8), max(size, 1)))
        slot.align = LINE_BYTES
        return self.builder.bitcast(slot, ADDRESS)


@functools.cache
def _shuffle_mask(picks: tuple[int, ...]) -> Any:
    return int32.llvm(len(picks))(list(picks))


def _operator(on_floats: str, on_signed: str, on_unsigned: str = "", swap: bool = False) -> Operator:
    def emit(self: Value, other: Operand) -> Value:
        a, b = unify(other, self) if swap else unify(self, other)
        names = {"float": on_floats, "signed": on_signed, "unsigned": on_unsigned or on_signed}
        name = names.get(a.element.kind)
        if not name:
            raise TypeError(f"{on_floats or on_signed} is not defined on {a.element.name}")
        # Plain integers are counters and addresses, which never wrap: LLVM simplifies loops by that.
        flags = ["nsw"] if a.plain and name in ("add", "sub", "mul") else []
        return a.like(getattr(a.builder, name)(a.llvm, b.llvm, flags=flags))

    return emit


def _comparison(symbol: str) -> Operator:
    def emit(self: Value, other: Operand) -> Value:
        a, b = unify(self, other)
        compare = {
            "float": a.builder.fcmp_unordered if symbol == "!=" else a.builder.fcmp_ordered,
            "signed": a.builder.icmp_signed,
            "unsigned": a.builder.icmp_unsigned,
        }[a.element.kind]
        return a.like(compare(symbol, a.llvm, b.llvm), boolean)

    return emit


@dataclass(eq=False)
class Value:
    """`lanes` numbers in registers. One lane is a scalar, and is broadcast beside wider values.

    A `plain` value is one of Numba's own numbers. It takes the type of whatever it is combined with.
    """

    code: Code
    llvm: Any
    element: Element
    lanes: int = 1
    plain: bool = False
    known: float | None = None

    @property
    def builder(self) -> Any:
        return self.code.builder

    def like(self, llvm: Any, element: Element | None = None) -> Value:
        return Value(self.code, llvm, element or self.element, self.lanes, self.plain)

    def intrinsic(self, name: str, *others: Operand) -> Value:
        """Call an LLVM intrinsic that is overloaded on its one type."""
        values = unify(self, *others)
        first = values[0]
        result = first.llvm.type
        return first.like(self.code.call(f"llvm.{name}.{first.suffix}", result, *(v.llvm for v in values)))

    @property
    def suffix(self) -> str:
        scalar = f"{'f' if self.element.kind == 'float' else 'i'}{self.element.bits}"
        return scalar if self.lanes == 1 else f"v{self.lanes}{scalar}"

    def shuffle(self, picks: Sequence[int], other: Value | None = None) -> Value:
        """The given lanes of this value followed by `other`."""
        first, second = self.as_vector(), (other or self).as_vector()
        if len(picks) == 1:
            source = first if picks[0] < self.lanes else second
            picked = self.builder.extract_element(source, ir.IntType(32)(picks[0] % self.lanes))
        else:
            picked = self.builder.shuffle_vector(first, second, _shuffle_mask(tuple(picks)))
        return Value(self.code, picked, self.element, len(picks))

    def as_vector(self) -> Any:
        if self.lanes > 1:
            return self.llvm
        empty = ir.VectorType(self.llvm.type, 1)(ir.Undefined)
        return self.builder.insert_element(empty, self.llvm, ir.IntType(32)(0))

    def widen(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        if self.lanes != 1:
            raise TypeError(f"{self.lanes} lanes cannot be combined with {lanes}")
        if self.known is not None:
            return self.code.constant(self.known, self.element, lanes)
        return self.shuffle([0] * lanes)

    def convert(self, element: Element) -> Value:
        """LLVM's own conversion, which is undefined for a float that the integer cannot hold."""
        source, builder = self.element, self.builder
        if source == element:
            return self
        if self.known is not None and (source.kind != "float" or element.kind == "float"):
            return replace(self.code.constant(self.known, element, self.lanes), plain=self.plain)
        if source.kind == element.kind == "float":
            emit = builder.fpext if element.bits > source.bits else builder.fptrunc
        elif source.kind == "float":
            emit = builder.fptosi
        elif element.kind == "float":
            emit = builder.sitofp if source.kind == "signed" else builder.uitofp
        elif element.bits > source.bits:
            emit = builder.sext if source.kind == "signed" else builder.zext
        else:
            emit = builder.trunc
        return self.like(emit(self.llvm, element.llvm(self.lanes)), element)

    def view(self, element: Element) -> Value:
        """The same bits as another type."""
        lanes = self.lanes * self.element.bits // element.bits
        return Value(self.code, self.builder.bitcast(self.llvm, element.llvm(lanes)), element, lanes)

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", swap=True)
    __truediv__, __rtruediv__ = _operator("fdiv", ""), _operator("fdiv", "", swap=True)
    __and__, __or__, __xor__ = _operator("", "and_"), _operator("", "or_"), _operator("", "xor")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "ashr", "lshr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]

    def __neg__(self) -> Value:
        return self.like(self.builder.fneg(self.llvm)) if self.element.kind == "float" else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __floordiv__(self, other: Operand) -> Value:
        """Floor division of integers by a positive number."""
        a, b = unify(self, other)
        sign = a >> (a.element.bits - 1)
        return a.like(a.builder.udiv((a ^ sign).llvm, b.llvm)) ^ sign

    def __mod__(self, other: Operand) -> Value:
        return self - self // other * other


Operand = Value | float
Operator = Callable[[Value, Operand], Value]


def unify(*operands: Operand) -> list[Value]:
    """Bring operands to one type and one number of lanes."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    typed = {value.element for value in values if not value.plain}
    if len(typed) > 1:
        raise TypeError(f"cannot combine {' and '.join(sorted(element.name for element in typed))}")
    widest_plain = max((value.element for value in values), key=lambda e: (e.kind == "float", e.bits))
    element = next(iter(typed), widest_plain)
    lanes = max(value.lanes for value in values)
    unified = [
        operand.convert(element).widen(lanes)
        if isinstance(operand, Value)
        else values[0].code.constant(operand, element, lanes)
        for operand in operands
    ]
    return [value if value.plain != bool(typed) else replace(value, plain=not typed) for value in unified]


@dataclass(eq=False)
class Address:
    """The address of an element. Adding an integer moves it by that many elements."""

    code: Code
    llvm: Any
    element: Element

    @property
    def stored(self) -> Element:
        return uint8 if self.element == boolean else self.element

    def __add__(self, offset: Value | int) -> Self:
        index = offset.convert(int64).llvm if isinstance(offset, Value) else ir.IntType(64)(offset)
        moved = self.code.builder.gep(self.llvm, [index], source_etype=self.stored.llvm())
        return type(self)(self.code, moved, self.element)

    def __sub__(self, offset: Value | int) -> Self:
        return self + -offset

    def __getitem__(self, offset: Value | int) -> Value:
        """An integer in memory, as a plain number."""
        number = self.code.builder.load((self + offset).llvm, typ=self.stored.llvm())
        return Value(self.code, number, self.stored, plain=True).convert(int64)
