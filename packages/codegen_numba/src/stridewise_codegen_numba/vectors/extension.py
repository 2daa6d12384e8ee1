"""Makes a function on `Value`s, pointers and records callable from Numba source."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, TypeVar

from llvmlite import ir
from numba import types
from numba.core.errors import TypingError
from numba.core.typing.templates import AbstractTemplate, infer, infer_global
from numba.extending import lower_builtin

from stridewise_codegen_numba.machine import Machine
from stridewise_codegen_numba.vectors.types import (
    PointerType,
    RecordType,
    StaticType,
    VectorType,
    function_type,
    llvm_type,
    to_word,
)
from stridewise_codegen_numba.vectors.values import Address, Code, Value, boolean, float64, int64

Function = TypeVar("Function", bound=Callable[..., Any])

_PLAIN = {int64: types.int64, float64: types.float64, boolean: types.boolean}
_PLAIN_ELEMENTS = {numba_type: element for element, numba_type in _PLAIN.items()}


class RecordValue:
    """What a primitive sees of a record. Reading or setting a field emits the load or the store."""

    def __init__(self, code: Code, llvm: Any, kind: RecordType) -> None:
        vars(self).update(code=code, llvm=llvm, kind=kind)

    def __getattr__(self, name: str) -> Any:
        return _unwrap(self.code, self.kind.fields[name], self.kind.read(self.code.builder, self.llvm, name))

    def __setattr__(self, name: str, value: Value | Address) -> None:
        builder = self.code.builder
        self.kind.write(builder, self.llvm, name, to_word(builder, self.kind.fields[name], value.llvm))


def _unwrap(code: Code, kind: Any, llvm: Any) -> Any:
    """What a primitive sees for an argument of Numba's type `kind`."""
    if isinstance(kind, VectorType):
        return Value(code, llvm, kind.element, kind.lanes)
    if isinstance(kind, PointerType):
        return Address(code, llvm, kind.element)
    if isinstance(kind, types.Function):
        return kind.typing_key
    if isinstance(kind, RecordType):
        return RecordValue(code, llvm, kind)
    if function_type(kind):
        return Value(code, to_word(code.builder, kind, llvm), int64, plain=True)
    if isinstance(kind, StaticType):
        return kind.value
    known = kind.literal_value if isinstance(kind, types.Literal) else None
    if kind == types.float64 and isinstance(constant := getattr(llvm, "constant", None), float):
        known = constant
    return Value(code, llvm, _PLAIN_ELEMENTS[types.unliteral(kind)], plain=True, known=known)


def _type_of(result: Value | Address | RecordValue | None) -> Any:
    if result is None:
        return types.none
    if isinstance(result, RecordValue):
        return result.kind
    if isinstance(result, Address):
        return PointerType(result.element)
    return _PLAIN[result.element] if result.plain else VectorType(result.element, result.lanes)


class Primitive:
    """The typing and the lowering of one function. Both run it: typing throws its instructions away."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        parameters = list(inspect.signature(function).parameters.values())
        self.takes_code = parameters[0].annotation in ("Code", Code)
        self.literals = [p.annotation in ("int", int) for p in parameters[self.takes_code :]]
        self.signature = functools.cache(self._signature)
        self.numba_type: Any = None

    def _run(self, code: Code, kinds: tuple[Any, ...], args: list[Any]) -> Any:
        values = [_unwrap(code, kind, arg) for kind, arg in zip(kinds, args, strict=True)]
        for position, literal in enumerate(self.literals[: len(values)]):
            if literal:
                values[position] = values[position].known
                if values[position] is None:
                    raise TypeError(f"argument {position + 1} must be a literal integer")
        return self.function(code, *values) if self.takes_code else self.function(*values)

    def _signature(self, kinds: tuple[Any, ...], machine: Machine) -> Any:
        function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "typing")
        code = Code(ir.IRBuilder(function.append_basic_block()), machine)
        args = [llvm_type(kind)(ir.Undefined) for kind in kinds]
        try:
            return _type_of(self._run(code, kinds, args))(*kinds)
        except TypeError as error:
            raise TypingError(f"{self.function.__name__}{kinds}: {error}") from error

    def emit(self, code: Code, kinds: tuple[Any, ...], args: list[Any]) -> Any:
        result = self._run(code, kinds, args)
        return None if result is None else result.llvm

    def lower(self, context: Any, builder: Any, signature: Any, args: list[Any]) -> Any:
        """For Numba's own pipeline."""
        return self.emit(Code(builder, Machine.host()), signature.args, args) or context.get_dummy_value()


PRIMITIVES: dict[Any, Primitive] = {}


def _declare(key: Any, declared: Primitive, applies: Callable[[Any], bool]) -> None:
    class Template(AbstractTemplate):  # type: ignore[misc]
        prefer_literal = True

        def generic(self, args: Any, _: Any) -> Any:
            return declared.signature(tuple(args), Machine.host()) if applies(args) else None

    PRIMITIVES[key] = declared
    Template.key = key
    declared.numba_type = types.Function(infer(Template))
    infer_global(key, declared.numba_type)


def primitive(function: Function) -> Function:
    """Make a function on `Value`s and `Address`s callable from Numba source, where it is always inlined.

    A parameter annotated `int` must be given a literal. A first parameter annotated `Code` is supplied.
    """
    declared = Primitive(function)
    _declare(function, declared, lambda _: True)
    lower_builtin(function, types.VarArg(types.Any))(declared.lower)
    return function


def declare_operator(key: Any, function: Callable[..., Any]) -> None:
    """Give one of Python's operators or built-in functions a meaning."""
    declared = Primitive(lambda *operands: function(*operands))
    _declare(key, declared, lambda args: any(isinstance(a, VectorType | PointerType) for a in args))
    for ours in (VectorType, PointerType):
        for pattern in ((ours,), (ours, ours), (ours, types.Number), (types.Number, ours)):
            lower_builtin(key, *pattern)(declared.lower)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "and_", "or_", "xor", "lshift", "rshift"):
    declare_operator(getattr(operator, _name), getattr(operator, _name))
    declare_operator(getattr(operator, f"i{_name.rstrip('_')}"), getattr(operator, _name))
for _name in ("neg", "invert", "lt", "le", "gt", "ge", "eq", "ne", "getitem"):
    declare_operator(getattr(operator, _name), getattr(operator, _name))


def _truth(x: Value | Address | RecordValue) -> Value:
    if isinstance(x, Value):
        return x != 0
    return Value(x.code, x.code.builder.icmp_unsigned("!=", x.llvm, x.llvm.type(None)), boolean, plain=True)


declare_operator(bool, _truth)
declare_operator(operator.not_, lambda x: ~_truth(x))
