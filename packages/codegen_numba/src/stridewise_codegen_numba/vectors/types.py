"""Numba's types for vectors, pointers, records and routines, and how their values are held in 64-bit words."""

from __future__ import annotations

import dataclasses
import functools
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.datamodel import default_manager
from numba.core.imputils import lower_constant
from numba.extending import models, register_model, typeof_impl

from stridewise_codegen_numba.vectors.annotations import POINTERS, Record
from stridewise_codegen_numba.vectors.values import ADDRESS, Element, int64

WORD = int64.llvm()
_NUMBERS = {int: types.int64, bool: types.boolean, float: types.float64, type(None): types.none}


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, element: Element, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"{element.name}x{lanes}")


class PointerType(types.Type):  # type: ignore[misc]
    def __init__(self, element: Element) -> None:
        self.element = element
        super().__init__(f"{element.name}*")


class RecordType(types.Type):  # type: ignore[misc]
    """The address of a record. `Record` itself stands for any."""

    def __init__(self, record: type) -> None:
        self.record = record
        super().__init__(f"{record.__module__}.{record.__name__}")

    @property
    def fields(self) -> Mapping[str, Any]:
        return _field_types(self.record)

    @functools.cached_property
    def required(self) -> set[str]:
        return {each.name for each in dataclasses.fields(self.record) if each.default is dataclasses.MISSING}

    def field_address(self, builder: Any, record: Any, name: str) -> Any:
        place = builder.gep(record, [WORD(list(self.fields).index(name))], source_etype=WORD)
        return builder.bitcast(place, WORD.as_pointer())

    def read(self, builder: Any, record: Any, name: str) -> Any:
        return from_word(builder, self.fields[name], builder.load(self.field_address(builder, record, name)))

    def write(self, builder: Any, record: Any, name: str, word: Any) -> None:
        builder.store(word, self.field_address(builder, record, name))


class FunctionType(types.Type):  # type: ignore[misc]
    """The address of a C function of words."""

    def __init__(self, parameters: tuple[Any, ...], result: Any) -> None:
        self.parameters, self.result = parameters, result
        super().__init__(f"({', '.join(map(str, parameters))}) -> {result}")

    def llvm(self) -> Any:
        return ir.FunctionType(ir.VoidType() if self.result == types.none else WORD, [WORD] * len(self.parameters))


@dataclass(frozen=True)
class Routine:
    """A function by its symbol. It can be called, and as an argument it is its address."""

    name: str
    type: FunctionType
    function: Any = field(default=None, compare=False, repr=False)
    """Its Python source, unless the loader supplies it."""

    def declare(self, module: Any) -> Any:
        return module.globals.get(self.name) or ir.Function(module, self.type.llvm(), self.name)


class StaticType(types.Dummy):  # type: ignore[misc]
    """The type of what exists only while compiling, such as an `Element`, a `Routine` or the class of a record."""

    def __init__(self, value: Any) -> None:
        self.value = value
        super().__init__(repr(value))


register_model(StaticType)(models.OpaqueModel)
register_model(VectorType)(lambda manager, t: models.PrimitiveModel(manager, t, t.element.llvm(t.lanes)))
for _address in (PointerType, RecordType, FunctionType):
    register_model(_address)(lambda manager, t: models.PrimitiveModel(manager, t, ADDRESS))
lower_constant(StaticType)(lambda context, *_: context.get_dummy_value())
for _static in (Element, Routine):
    typeof_impl.register(_static)(lambda value, _: StaticType(value))


def llvm_type(kind: Any) -> Any:
    return default_manager[kind].get_value_type()


def type_of(annotation: Any) -> Any:
    """Numba's type for an annotation. `Any` is any record."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Callable:
        return FunctionType(tuple(map(type_of, arguments[0])), type_of(arguments[1] or type(None)))
    if arguments[1:] == (type(None),):
        return type_of(arguments[0])
    if annotation is Any:
        return RecordType(Record)
    if annotation in _NUMBERS:
        return _NUMBERS[annotation]
    if isinstance(annotation, type) and issubclass(annotation, Record):
        return RecordType(annotation)
    if annotation in POINTERS:
        return PointerType(POINTERS[annotation])
    raise TypeError(f"native code has no type {annotation}")


@functools.cache
def _field_types(record: type) -> Mapping[str, Any]:
    return {name: type_of(annotation) for name, annotation in typing.get_type_hints(record).items()}


def function_type(kind: Any) -> FunctionType | None:
    """The signature of a value of type `kind`, if it can be called as a C function."""
    if isinstance(kind, StaticType) and isinstance(kind.value, Routine):
        return kind.value.type
    return kind if isinstance(kind, FunctionType) else None


def accepts(wanted: Any, given: Any) -> bool:
    if isinstance(wanted, FunctionType) and (function := function_type(given)):
        if len(wanted.parameters) != len(function.parameters) or wanted.result != function.result:
            return False
        return all(map(accepts, wanted.parameters, function.parameters))
    return bool(wanted == types.unliteral(given) or (wanted == RecordType(Record) and isinstance(given, RecordType)))


def to_word(builder: Any, kind: Any, value: Any) -> Any:
    if isinstance(kind, StaticType) and isinstance(kind.value, Routine):
        value = kind.value.declare(builder.module)
    if isinstance(value.type, ir.PointerType):
        return builder.ptrtoint(value, WORD)
    return builder.bitcast(value, WORD) if kind == types.float64 else builder.zext(value, WORD)


def from_word(builder: Any, kind: Any, word: Any) -> Any:
    if isinstance(kind, PointerType | RecordType | FunctionType):
        return builder.inttoptr(word, ADDRESS)
    return builder.bitcast(word, llvm_type(kind)) if kind == types.float64 else builder.trunc(word, llvm_type(kind))
