"""Numba source to object code, by a pipeline cut down to what kernels need.

It has Numba's front end and type inference, in a context that knows only `range` and the vector library.
There are no rewrites, reference counts or Python wrappers, and LLVM runs once. Besides generated text it compiles
ordinary functions that the text imports, by their annotations.
"""

from __future__ import annotations

import dis
import functools
import gc
import inspect
import linecache
from collections.abc import Mapping, Sequence
from types import FunctionType as PythonFunction
from types import SimpleNamespace
from typing import Any, get_type_hints

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import bytecode, errors, interpreter, target_extension, typed_passes, typing
from numba.core import ir as numba_ir

from stridewise_codegen_numba.lowering import Lowering
from stridewise_codegen_numba.machine import Machine, target_machine
from stridewise_codegen_numba.vectors.annotations import Record, Setting, Words
from stridewise_codegen_numba.vectors.extension import PRIMITIVES
from stridewise_codegen_numba.vectors.types import (
    FunctionType,
    RecordType,
    Routine,
    StaticType,
    accepts,
    function_type,
    type_of,
)

_FILENAME = "<kernel>"
_KERNEL = FunctionType((types.int64, types.int64, type_of(Words)), types.none)
_CPU = SimpleNamespace(target=target_extension.CPU)


class _FrontEnd(interpreter.Interpreter):  # type: ignore[misc]
    def post_process(self, peepholes: Any, function_ir: Any) -> Any:
        """The peepholes are for `with`, `try`, lists and dicts, which kernels lack."""
        for block in function_ir.blocks.values():
            for statement in block.find_insts(numba_ir.Assign):
                value = statement.value  # a global would fix the type of its variable as that one number
                if isinstance(value, numba_ir.Global) and isinstance(value.value, int | float):
                    statement.value = numba_ir.Const(value.value, value.loc)
        return function_ir


class _TypingContext(typing.BaseContext):  # type: ignore[misc]
    """Types calls to primitives directly, and asks Numba's templates about anything else only once."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        super().__init__()

    def init(self) -> None:
        self._resolved: dict[Any, Any] = {}
        self.install_registry(typing.templates.builtin_registry)

    def resolve_value_type(self, value: Any) -> Any:
        if isinstance(value, type) and issubclass(value, Record):
            return StaticType(value)
        declared = PRIMITIVES.get(value) if callable(value) else None
        return declared.numba_type if declared else super().resolve_value_type(value)

    def resolve_getattr(self, record: Any, name: str) -> Any:
        return record.fields.get(name) if isinstance(record, RecordType) else None

    def resolve_setattr(self, record: Any, name: str, value: Any) -> Any:
        return types.none(record, value) if accepts(self.resolve_getattr(record, name), value) else None

    def resolve_function_type(self, function: Any, args: Any, keywords: Any) -> Any:
        if routine := function_type(function):
            if keywords or len(args) != len(routine.parameters) or not all(map(accepts, routine.parameters, args)):
                raise errors.TypingError(f"{function} cannot be called with {args}")
            return routine.result(*args)
        if isinstance(function, StaticType) and isinstance(function.value, type):
            record = RecordType(function.value)
            wrong = {name for name, given in keywords.items() if not accepts(record.fields.get(name), given)}
            if wrong := wrong | record.required - keywords.keys():
                raise errors.TypingError(f"{record} has missing, unknown or mistyped fields: {sorted(wrong)}")
            return record()
        if declared := PRIMITIVES.get(getattr(function, "typing_key", function)):
            return declared.signature(tuple(args), self._machine)
        key = function, tuple(map(types.unliteral, args))
        if key not in self._resolved:
            self._resolved[key] = super().resolve_function_type(*key, keywords)
        return self._resolved[key]


_typing_context = functools.cache(_TypingContext)


def _is_routine(value: Any) -> bool:
    return inspect.isfunction(value) and value not in PRIMITIVES


def _signature(function: Any) -> FunctionType:
    """Without annotations, parameters are integers, but one named `args` points to such."""
    annotations = {"args": Words, "return": type(None), **get_type_hints(function)}
    parameters = (type_of(annotations.get(name, int)) for name in inspect.signature(function).parameters)
    return FunctionType(tuple(parameters), type_of(annotations["return"]))


def _global_value(function: Any, name: str, scope: Mapping[str, Any], externals: Sequence[str]) -> Any:
    value = function.__globals__.get(name)
    if function.__globals__ is scope and name in externals:
        return Routine(name, _KERNEL if value is None else _signature(value))
    if _is_routine(value):
        symbol = name if scope.get(name) is value else f"{value.__module__}.{value.__name__}"
        return Routine(symbol, _signature(value), value)
    return scope[name] if isinstance(value, Setting) else value


def _attributes(machine: Machine) -> list[str]:
    """Code for x86 may be exported to Windows, whose stacks have no red zone and grow only a page at a time."""
    portable = [] if machine.is_arm or machine.is_windows else ["noredzone", '"probe-stack"="inline-asm"']
    return ["nounwind", "noinline", *portable]


def _define(routine: Routine, known: dict[str, Any], declaration: Any, machine: Machine) -> None:
    identity = bytecode.FunctionIdentity.from_function(PythonFunction(routine.function.__code__, known))
    function_ir = _FrontEnd(identity).interpret(bytecode.ByteCode(func_id=identity))
    signature = routine.type.parameters, routine.type.result
    typed = typed_passes.type_inference_stage(_typing_context(machine), _CPU, function_ir, *signature)
    set.update(declaration.attributes, _attributes(machine))  # llvmlite's own methods refuse those with values
    Lowering(declaration, function_ir, typed, machine).run()


def _optimised_module(source: str, machine: Machine, externals: Sequence[str]) -> Any:
    linecache.cache[_FILENAME] = (len(source), None, source.splitlines(keepends=True), _FILENAME)
    scope: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, _FILENAME, "exec"), scope)
    generator, text = target_machine(machine), ir.Module()
    text.triple, text.data_layout = machine.triple, str(generator.target_data)

    own = [name for name, value in scope.items() if _is_routine(value) and value.__globals__ is scope]
    exported = scope.get("__all__", own)
    routines = [Routine(name, _signature(scope[name]), scope[name]) for name in exported]
    for routine in routines:  # which grow by those that they name
        function, declaration = routine.function, routine.declare(text)
        loaded = {each.argval for each in dis.get_instructions(function) if each.opname == "LOAD_GLOBAL"}
        names = {name for name in loaded if name in function.__globals__ or name in externals}
        known = {name: _global_value(function, name, scope, externals) for name in sorted(names)}
        _define(routine, {"__name__": __name__, **known}, declaration, machine)
        declaration.linkage = "" if routine.name in exported else "internal"
        routines += [x for x in known.values() if isinstance(x, Routine) and x.function and x not in routines]
    module = llvm.parse_assembly(str(text))
    module.verify()
    # The source is already vectorised, unrolled and hoisted, so a few passes do what -O1 would.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(generator, llvm.create_pipeline_tuning_options()))
    return module


def compile_source(source: str, machine: Machine, externals: Sequence[str] = ()) -> bytes:
    """Object code in which each function that `source` defines, or lists in `__all__`, is a C function of that name.

    A variable keeps one type. The loader supplies the names in `externals`: a function that `source` imports under
    that name, or else a kernel's `launch`.
    """
    return bytes(target_machine(machine).emit_object(_optimised_module(source, machine, externals)))


def assembly(source: str, machine: Machine, externals: Sequence[str] = ()) -> str:
    return str(target_machine(machine).emit_assembly(_optimised_module(source, machine, externals)))


def warm_up() -> None:
    """Pay the extra cost of the first compilation, and keep the collector off all that it loads."""
    compile_source("def loop(count):\n    for _ in range(count):\n        pass\n", Machine.host())
    gc.freeze()
    gc.set_threshold(100_000)
