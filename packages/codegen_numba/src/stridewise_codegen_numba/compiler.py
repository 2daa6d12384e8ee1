"""Numba source to object code, by a pipeline cut down to what kernels need.

It has Numba's front end and type inference, in a context that knows only `range` and the vector library.
There are no rewrites, reference counts or Python wrappers, and LLVM runs once. The same source also compiles,
more slowly, with `numba.cfunc`.
"""

from __future__ import annotations

import functools
import gc
import inspect
import linecache
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import bytecode, interpreter, target_extension, typed_passes, typing

from stridewise_codegen_numba.lowering import Lowering
from stridewise_codegen_numba.machine import Machine
from stridewise_codegen_numba.vectors.extension import PRIMITIVES, PointerType, Routine
from stridewise_codegen_numba.vectors.values import int64

_FILENAME = "<kernel>"
_CPU = SimpleNamespace(target=target_extension.CPU)


class _FrontEnd(interpreter.Interpreter):  # type: ignore[misc]
    def post_process(self, peepholes: Any, function_ir: Any) -> Any:
        """These passes are for `with`, `try`, lists and dicts, which kernels lack."""
        return function_ir


class _TypingContext(typing.BaseContext):  # type: ignore[misc]
    """Types calls to primitives directly, and asks Numba's templates about anything else only once."""

    def init(self) -> None:
        self._resolved: dict[Any, Any] = {}
        self.install_registry(typing.templates.builtin_registry)

    def resolve_value_type(self, value: Any) -> Any:
        declared = PRIMITIVES.get(value) if callable(value) else None
        return declared.numba_type if declared else super().resolve_value_type(value)

    def resolve_function_type(self, function: Any, args: Any, keywords: Any) -> Any:
        if declared := PRIMITIVES.get(getattr(function, "typing_key", function)):
            return declared.signature(tuple(args))
        key = function, tuple(map(types.unliteral, args))
        if key not in self._resolved:
            self._resolved[key] = super().resolve_function_type(*key, keywords)
        return self._resolved[key]


_typing_context = functools.cache(_TypingContext)


@functools.cache
def _target_machine(machine: Machine) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(machine.cpu, machine.features, 2, "pic", "small", jit=True)


def _define(function: Any, declaration: Any, machine: Machine) -> None:
    identity = bytecode.FunctionIdentity.from_function(function)
    function_ir = _FrontEnd(identity).interpret(bytecode.ByteCode(func_id=identity))
    kinds = tuple(PointerType(int64) if name == "args" else types.int64 for name in function_ir.arg_names)
    typed = typed_passes.type_inference_stage(_typing_context(), _CPU, function_ir, kinds, types.none)
    declaration.attributes.add("nounwind")
    declaration.attributes.add("noinline")
    Lowering(declaration, function_ir, typed, machine).run()


def _optimised_module(source: str, machine: Machine, externals: Sequence[str]) -> Any:
    linecache.cache[_FILENAME] = (len(source), None, source.splitlines(keepends=True), _FILENAME)
    scope: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, _FILENAME, "exec"), scope)
    functions = {
        Routine(name, value.__code__.co_argcount): value
        for name, value in scope.items()
        if inspect.isfunction(value) and value.__globals__ is scope and value not in PRIMITIVES
    }
    scope.update({routine.name: routine for routine in functions})
    scope.update({name: Routine(name, 0) for name in externals})

    target_machine, text = _target_machine(machine), ir.Module()
    text.triple, text.data_layout = machine.triple, str(target_machine.target_data)
    for routine, function in functions.items():
        _define(function, routine.declare(text), machine)
    module = llvm.parse_assembly(str(text))
    module.verify()
    # The source is already vectorised, unrolled and hoisted, so a few passes do what -O1 would.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(target_machine, llvm.create_pipeline_tuning_options()))
    return module


def compile_source(source: str, machine: Machine, externals: Sequence[str] = ()) -> bytes:
    """Object code in which each function of `source` is a C function of the same name.

    Parameters are 64-bit integers, but one named `args` points to such. A variable keeps one type.
    The names in `externals` are addresses that the loader supplies.
    """
    return bytes(_target_machine(machine).emit_object(_optimised_module(source, machine, externals)))


def assembly(source: str, machine: Machine, externals: Sequence[str] = ()) -> str:
    return str(_target_machine(machine).emit_assembly(_optimised_module(source, machine, externals)))


def warm_up() -> None:
    """Pay the extra cost of the first compilation, and keep the collector off all that it loads."""
    compile_source("def loop(count):\n    for _ in range(count):\n        pass\n", Machine.host())
    gc.freeze()
    gc.set_threshold(100_000)
