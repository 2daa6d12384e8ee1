"""Numba source to object code, by a pipeline cut down to what kernels need.

It is Numba's own front end, type inference and lowering, in contexts that know only `range` and the vector
library. There are no rewrites, reference counts or Python wrappers, and LLVM runs once.
"""

from __future__ import annotations

import functools
import gc
import inspect
import linecache
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import base, callconv, compiler, funcdesc, lowering, targetconfig, typed_passes, typing
from numba.core.imputils import builtin_registry
from numba.cpython import builtins, iterators, numbers, rangeobj  # noqa: F401  (these register `range`)

from stridewise_codegen_numba.machine import Machine
from stridewise_codegen_numba.vectors.extension import PRIMITIVES, PointerType, Routine
from stridewise_codegen_numba.vectors.values import ADDRESS, int64

_FILENAME = "<kernel>"


def _key(function: Any) -> Any:
    return function.typing_key if isinstance(function, types.Function) else function


class _TypingContext(typing.BaseContext):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._resolved: dict[Any, Any] = {}

    def resolve_function_type(self, function: Any, args: Any, keywords: Any) -> Any:
        if declared := PRIMITIVES.get(_key(function)):
            return declared.signature(tuple(args))
        key = function, tuple(args)
        if key not in self._resolved:
            self._resolved[key] = super().resolve_function_type(function, args, keywords)
        return self._resolved[key]


class _TargetContext(base.BaseContext):  # type: ignore[misc]
    strict_alignment = False
    machine: Machine

    def __init__(self) -> None:
        super().__init__(_TypingContext(), "cpu")
        self.call_conv = callconv.MinimalCallConv(self)

    def codegen(self) -> None:
        """Numba's own code generator is not used."""

    def get_abi_sizeof(self, _: Any) -> int:
        """Asked of every variable, and slow, but read only by debug information, which is off."""
        return 0

    def refresh(self) -> None:
        self.install_registry(builtin_registry)
        self.typing_context.refresh()

    def get_function(self, function: Any, signature: Any, _firstcall: bool = True) -> Any:
        if declared := PRIMITIVES.get(_key(function)):
            return lambda builder, args, loc=None: declared.lower(self, builder, signature, args)
        return super().get_function(function, signature, _firstcall)


class _Library:
    """Gives Numba's lowering one module for all the functions of a source."""

    def __init__(self) -> None:
        self.module = ir.Module()

    def create_ir_module(self, _: str) -> Any:
        return self.module


@functools.cache
def _context() -> _TargetContext:
    return _TargetContext()


@functools.cache
def _target_machine(machine: Machine) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(machine.cpu, machine.features, 2, "pic", "small", jit=True)


def _lower(function: Any, routine: Routine, context: _TargetContext, library: _Library) -> None:
    """Add a C function of 64-bit words to the library."""
    function_ir = compiler.run_frontend(function)
    kinds = tuple(PointerType(int64) if name == "args" else types.int64 for name in function_ir.arg_names)
    typed = typed_passes.type_inference_stage(context.typing_context, context, function_ir, kinds, types.none)
    description = funcdesc.PythonFunctionDescriptor.from_specialized_function(
        function_ir,
        typed.typemap,
        types.none,
        typed.calltypes,
        context.mangler,
        inline=True,
        noalias=False,
        abi_tags=(),
    )
    lower = lowering.Lower(context, library, description, function_ir)
    lower.lower_normal_function(description)
    lower.function.linkage = "internal"
    lower.function.attributes.add("alwaysinline")

    outer = routine.declare(library.module)
    outer.attributes.add("nounwind")
    outer.attributes.add("noinline")
    builder = ir.IRBuilder(outer.append_basic_block())
    args = [
        word if kind == types.int64 else builder.inttoptr(word, ADDRESS)
        for word, kind in zip(outer.args, kinds, strict=True)
    ]
    builder.call(lower.function, [builder.alloca(lower.function.args[0].type.pointee), *args])
    builder.ret_void()


def optimised_module(source: str, machine: Machine, externals: Sequence[str] = ()) -> Any:
    """The LLVM module with every function that `source` defines."""
    linecache.cache[_FILENAME] = (len(source), None, source.splitlines(keepends=True), _FILENAME)
    scope: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, _FILENAME, "exec"), scope)
    functions = {
        Routine(name, value.__code__.co_argcount): value
        for name, value in scope.items()
        if inspect.isfunction(value) and value.__globals__ is scope and value not in PRIMITIVES
    }
    scope.update(
        {routine.name: routine for routine in (*functions, *(Routine(name, 0) for name in externals))}
    )

    context, library = _context(), _Library()
    context.machine = machine
    context.refresh()  # the source may have imported primitives of its own
    with targetconfig.ConfigStack().enter(compiler.Flags()), context.push_code_library(library):
        for routine, function in functions.items():
            _lower(function, routine, context, library)

    target_machine = _target_machine(machine)
    library.module.triple, library.module.data_layout = machine.triple, str(target_machine.target_data)
    module = llvm.parse_assembly(str(library.module))
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(target_machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module


def compile_source(source: str, machine: Machine, externals: Sequence[str] = ()) -> bytes:
    """Object code in which each function of `source` is a C function of the same name.

    Parameters are 64-bit integers, but one named `args` points to such. A variable keeps one type.
    The names in `externals` are addresses that the loader supplies.
    """
    return bytes(_target_machine(machine).emit_object(optimised_module(source, machine, externals)))


def assembly(source: str, machine: Machine) -> str:
    return str(_target_machine(machine).emit_assembly(optimised_module(source, machine)))


def warm_up() -> None:
    """Pay what the first compilation costs beyond the others, and keep the collector off all that it loads."""
    compile_source("def loop(count):\n    for _ in range(count):\n        pass\n", Machine.host())
    gc.freeze()
    gc.set_threshold(100_000)
