"""Numba's typed IR to LLVM, for the subset that kernels use: calls, operators, fields, `range`, `if` and `while`.

Numba's own lowering takes four times as long, and leaves LLVM twice as much to clean up.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

from llvmlite import ir as llvm
from numba import types
from numba.core import analysis, cgutils, ir

from stridewise_codegen_numba.machine import Machine
from stridewise_codegen_numba.vectors.extension import PRIMITIVES
from stridewise_codegen_numba.vectors.types import (
    WORD,
    RecordType,
    StaticType,
    from_word,
    function_type,
    llvm_type,
    to_word,
)
from stridewise_codegen_numba.vectors.values import Code


class Lowering:
    """Fills in `function`, whose parameters and result are 64-bit words."""

    def __init__(self, function: Any, function_ir: Any, typed: Any, machine: Machine) -> None:
        self._function, self._blocks, self._typed = function, function_ir.blocks, typed
        self._builder = llvm.IRBuilder(function.append_basic_block())
        self._code = Code(self._builder, machine)
        self._dominators = analysis.compute_cfg_from_blocks(self._blocks).dominators()
        assignments = (s for block in self._blocks.values() for s in block.body if isinstance(s, ir.Assign))
        self._writes = Counter(assignment.target.name for assignment in assignments)
        self._label = min(self._blocks)
        self._values: dict[str, tuple[int, Any]] = {}
        self._slots: dict[str, Any] = {}

    def run(self) -> None:
        builder = self._builder
        targets = {label: self._function.append_basic_block() for label in sorted(self._blocks)}
        builder.branch(targets[self._label])
        for label in sorted(self._dominators, key=lambda label: (len(self._dominators[label]), label)):
            self._label = label
            builder.position_at_end(targets[label])
            for statement in self._blocks[label].body:
                if isinstance(statement, ir.Assign):
                    self._write(statement.target.name, self._evaluate(statement))
                elif isinstance(statement, ir.Branch):
                    builder.cbranch(self._read(statement.cond), targets[statement.truebr], targets[statement.falsebr])
                elif isinstance(statement, ir.Jump):
                    builder.branch(targets[statement.target])
                elif isinstance(statement, ir.SetAttr):
                    record, word = statement.target, self._word(statement.value)
                    self._type(record).write(builder, self._read(record), statement.attr, word)
                elif isinstance(statement, ir.Return) and self._typed.return_type != types.none:
                    builder.ret(self._word(statement.value))
                elif isinstance(statement, ir.Return):
                    builder.ret_void()
                else:
                    raise NotImplementedError(f"a kernel cannot contain {statement}")
        for label in targets.keys() - self._dominators.keys():
            llvm.IRBuilder(targets[label]).unreachable()

    def _type(self, variable: Any) -> Any:
        return self._typed.typemap[variable.name]

    def _word(self, variable: Any) -> Any:
        return to_word(self._builder, self._type(variable), self._read(variable))

    def _slot(self, name: str) -> Any:
        if name not in self._slots:
            self._slots[name] = self._code.variable(llvm_type(self._typed.typemap[name]))
        return self._slots[name]

    def _write(self, name: str, value: Any) -> None:
        if self._writes[name] == 1 or not isinstance(value, llvm.Value):
            self._values[name] = self._label, value
        if isinstance(value, llvm.Value) and (self._writes[name] > 1 or not name.startswith("$")):
            self._builder.store(value, self._slot(name))

    def _read(self, variable: Any) -> Any:
        label, value = self._values.get(variable.name, (None, None))
        if label in self._dominators[self._label]:
            return value
        return self._builder.load(self._slot(variable.name))

    def _evaluate(self, assignment: Any) -> Any:
        """An LLVM value, a tuple of them for a range and its iterator, or None for what has no value."""
        value, kind = assignment.value, self._typed.typemap[assignment.target.name]
        if isinstance(value, ir.Var):
            return self._read(value)
        if isinstance(value, ir.Arg):
            return from_word(self._builder, kind, self._function.args[value.index])
        if isinstance(value, ir.Const | ir.Global):
            return llvm_type(kind)(value.value) if isinstance(kind, types.Number | types.Boolean) else None
        match value.op:
            case "call" if function_type(self._type(value.func)):
                return self._call_routine(value.func, value.args)
            case "call" if isinstance(self._type(value.func), StaticType):
                return self._make_record(kind, dict(value.kws))
            case "call":
                return self._call(self._typed.typemap[value.func.name].typing_key, value, value.args)
            case "binop" | "inplace_binop":
                return self._call(value.fn, value, [value.lhs, value.rhs])
            case "unary":
                return self._call(value.fn, value, [value.value])
            case "getitem":
                return self._call(value.fn, value, [value.value, value.index])
            case "getattr":
                return self._type(value.value).read(self._builder, self._read(value.value), value.attr)
            case "getiter":
                start, stop, step = self._read(value.value)
                counter = self._code.variable(start.type)
                self._builder.store(start, counter)
                return counter, stop, step
            case "iternext":
                return self._advance(*self._read(value.value))
            case "pair_first" | "pair_second":
                return self._read(value.value)[value.op == "pair_second"]
            case "build_tuple" if all(isinstance(self._type(item), types.StringLiteral) for item in value.items):
                return None  # from Python 3.13 on, a call leaves the names of its keywords behind
            case "cast":
                return None if kind == types.none else self._read(value.value)
        raise NotImplementedError(f"a kernel cannot contain {value}")

    def _call(self, function: Any, expression: Any, operands: list[Any]) -> Any:
        args = [self._read(operand) for operand in operands]
        if function is range:
            zero, one = cgutils.intp_t(0), cgutils.intp_t(1)
            return (zero, args[0], one) if len(args) == 1 else (*args, one)[:3]
        return PRIMITIVES[function].emit(self._code, self._typed.calltypes[expression].args, args)

    def _call_routine(self, routine: Any, operands: list[Any]) -> Any:
        builder, signature = self._builder, function_type(self._type(routine))
        assert signature is not None
        function = builder.inttoptr(self._word(routine), signature.llvm().as_pointer())
        result = builder.call(function, [self._word(operand) for operand in operands])
        return None if signature.result == types.none else from_word(builder, signature.result, result)

    def _make_record(self, kind: RecordType, given: dict[str, Any]) -> Any:
        record = self._code.stack(8 * len(kind.fields))
        for name in kind.fields:
            kind.write(self._builder, record, name, self._word(given[name]) if name in given else WORD(0))
        return record

    def _advance(self, counter: Any, stop: Any, step: Any) -> tuple[Any, Any]:
        """The next position of a range, and whether there is one. Only a literal step may be negative."""
        position = self._builder.load(counter)
        self._builder.store(self._builder.add(position, step, flags=["nsw"]), counter)
        falls = isinstance(step, llvm.Constant) and step.constant < 0
        return position, self._builder.icmp_signed(">" if falls else "<", position, stop)
