"""Teaches Numba about vectors and pointers, and makes a function on `Value`s callable from its source."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from llvmlite import ir
from numba import types
from numba.core.datamodel import default_manager
from numba.core.errors import TypingError
from numba.core.imputils import lower_constant
from numba.core.typing.templates import AbstractTemplate, infer, infer_global
from numba.extending import lower_builtin, models, register_model, typeof_impl

from stridewise_codegen_numba.machine import Machine
from stridewise_codegen_numba.vectors.values import (
    ADDRESS,
    Code,
    Element,
    Pointer,
    Value,
    boolean,
    float64,
    int64,
)

Function = TypeVar("Function", bound=Callable[..., Any])


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, element: Element, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"{element.name}x{lanes}")


class PointerType(types.Type):  # type: ignore[misc]
    def __init__(self, element: Element) -> None:
        self.element = element
        super().__init__(f"{element.name}*")


@dataclass(frozen=True)
class Routine:
    """Another function of the same source. As an argument it is that function's address."""

    name: str
    parameters: int

    def declare(self, module: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * self.parameters)
        return module.globals.get(self.name) or ir.Function(module, kind, self.name)


class StaticType(types.Dummy):  # type: ignore[misc]
    """The type of an `Element` or a `Routine`, which exist only while compiling."""

    def __init__(self, value: Element | Routine) -> None:
        self.value = value
        super().__init__(repr(value))


register_model(StaticType)(models.OpaqueModel)
register_model(VectorType)(lambda manager, t: models.PrimitiveModel(manager, t, t.element.llvm(t.lanes)))
register_model(PointerType)(lambda manager, t: models.PrimitiveModel(manager, t, ADDRESS))
lower_constant(StaticType)(lambda context, *_: context.get_dummy_value())
for _static in (Element, Routine):
    typeof_impl.register(_static)(lambda value, _: StaticType(value))

_PLAIN = {int64: types.int64, float64: types.float64, boolean: types.boolean}
_PLAIN_ELEMENTS = {numba_type: element for element, numba_type in _PLAIN.items()}


def llvm_type(kind: Any) -> Any:
    return default_manager[kind].get_value_type()


def _unwrap(code: Code, kind: Any, llvm: Any) -> Any:
    """What a primitive sees for an argument of Numba's type `kind`."""
    if isinstance(kind, VectorType):
        return Value(code, llvm, kind.element, kind.lanes)
    if isinstance(kind, PointerType):
        return Pointer(code, llvm, kind.element)
    if isinstance(kind, types.Function):
        return kind.typing_key
    if isinstance(kind, StaticType) and isinstance(kind.value, Routine):
        function = kind.value.declare(code.builder.module)
        return Value(code, code.builder.ptrtoint(function, int64.llvm()), int64, plain=True)
    if isinstance(kind, StaticType):
        return kind.value
    known = kind.literal_value if isinstance(kind, types.Literal) else None
    if kind == types.float64 and isinstance(constant := getattr(llvm, "constant", None), float):
        known = constant
    return Value(code, llvm, _PLAIN_ELEMENTS[types.unliteral(kind)], plain=True, known=known)


def _type_of(result: Value | Pointer | None) -> Any:
    if result is None:
        return types.none
    if isinstance(result, Pointer):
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

    def _signature(self, kinds: tuple[Any, ...]) -> Any:
        function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "typing")
        code = Code(ir.IRBuilder(function.append_basic_block()), Machine.host())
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
            return declared.signature(tuple(args)) if applies(args) else None

    PRIMITIVES[key] = declared
    Template.key = key
    declared.numba_type = types.Function(infer(Template))
    infer_global(key, declared.numba_type)


def primitive(function: Function) -> Function:
    """Make a function on `Value`s and `Pointer`s callable from Numba source, where it is always inlined.

    A parameter annotated `int` must be given a literal. A first parameter annotated `Code` is supplied.
    """
    declared = Primitive(function)
    _declare(function, declared, lambda _: True)
    lower_builtin(function, types.VarArg(types.Any))(declared.lower)
    return function


def _declare_operator(key: Any, function: Callable[..., Any]) -> None:
    declared = Primitive(lambda *operands: function(*operands))
    _declare(key, declared, lambda args: any(isinstance(a, VectorType | PointerType) for a in args))
    for ours in (VectorType, PointerType):
        for pattern in ((ours,), (ours, ours), (ours, types.Number), (types.Number, ours)):
            lower_builtin(key, *pattern)(declared.lower)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "and_", "or_", "xor", "lshift", "rshift"):
    _declare_operator(getattr(operator, _name), getattr(operator, _name))
    _declare_operator(getattr(operator, f"i{_name.rstrip('_')}"), getattr(operator, _name))
for _name in ("neg", "invert", "lt", "le", "gt", "ge", "eq", "ne", "getitem"):
    _declare_operator(getattr(operator, _name), getattr(operator, _name))
_declare_operator(bool, lambda x: x != 0)
_declare_operator(operator.not_, lambda x: x == 0)
