"""Scheduled programs as the functions of an exported file: JSON, in the form that `docs/format.md` describes."""

import math
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Any

import torch

from stridewise_ir import (
    Assert,
    Bind,
    Branch,
    Buffer,
    Call,
    Const,
    Control,
    DType,
    ForEach,
    Formula,
    Free,
    Handle,
    HostOp,
    Index,
    Kernel,
    Launch,
    Program,
    Routine,
    Scalar,
    Step,
    Symbol,
    Symbolic,
    Variable,
    View,
    While,
    Wiring,
    as_formula,
    hint,
    leaves,
    variables,
    walk,
)

from .errors import ExportError

_LARGEST_KEPT = 1 << 20
"""A chain allocates first and frees last, so it ends where more bytes than these could be freed."""


class Functions:
    """Those for one processor, and the chains of kernels that they launch."""

    def __init__(self, device: str, has_torch: bool) -> None:
        self.device, self.has_torch = device, has_torch
        self.functions: list[dict[str, Any]] = []
        self.chains: list[tuple[list[Kernel], Wiring]] = []
        self.constants: dict[Any, str] = {}
        """The names of the buffers that the file stores."""
        self._launches: list[list[Any]] = []
        self._numbers: dict[Program, int] = {}

    def number_of(self, program: Program, is_body: bool = False) -> int:
        if program not in self._numbers:
            self.functions.append(_Function(self, program).write(is_body))
            self._numbers[program] = len(self.functions) - 1
        return self._numbers[program]

    def launch(self, kernels: list[Kernel], wiring: Wiring, *fields: Any) -> list[Any]:
        self.chains.append((kernels, wiring))
        self._launches.append(["launch", None, *fields])
        return self._launches[-1]

    def place_chains(self, places: Sequence[int]) -> None:
        for step, place in zip(self._launches, places, strict=True):
            step[1] = place


class _Function:
    def __init__(self, functions: Functions, program: Program) -> None:
        self._functions, self._program = functions, program
        self._names: dict[object, str] = dict(functions.constants)
        self._steps: list[Any] = []
        self._live: set[Variable | None] = set()
        self._arena = program.arenas.get(functions.device)
        self._planned = self._arena.offsets if self._arena else {}
        self._chain: list[Launch] = []
        self._dead: list[Buffer | Handle] = []
        self._unconformed: list[Buffer] = []
        """These may have come with other strides than they declare."""

    def write(self, is_body: bool) -> dict[str, Any]:
        parameters = ["_" if x is None else self._name(x) for x in self._program.inputs]
        self._live.update(self._program.inputs)
        self._unconformed = [x for x in self._program.inputs if is_body and isinstance(x, Buffer)]
        self._conform()
        if self._arena:
            self._steps.append(["let", "arena", ["take_arena", self._value(self._arena.size)]])
            self._steps.append(["let", "base", ["address", "arena"]])
        for step in self._program.steps:
            self._step(step)
        self._end_chain()
        if self._arena:
            self._steps.append(["let", "_", ["give_back", "arena"]])
        results = list(map(self._value, self._program.outputs))
        return {"parameters": parameters, "steps": self._steps, "results": results}

    def _step(self, step: Step) -> None:
        if isinstance(step, Launch):
            return self._chain.append(step)
        if isinstance(step, Free):
            self._dead += [x for x in step.values if x not in self._planned]
            owned = (x for x in self._dead if isinstance(x, Buffer) and x not in self._program.inputs)
            if sum(hint(x.nbytes) for x in owned) <= _LARGEST_KEPT:
                return None
        self._end_chain()
        match step:
            case Bind(variable, value):
                self._let(variable, self._value(value))
            case Assert(condition, message):
                named = [(x.name, self._name(x)) for x in step.uses if isinstance(x, Symbol | Scalar)]
                stated = message if str(condition) in message else f"{message}: expected {condition}"
                self._steps.append(["check", self._value(condition), stated, named])
            case Control():
                self._take(step.results, self._control(step))
            case Call(routine=Routine.SELECTION):
                self._take(step.results, ["element", *map(self._value, step.args)])
            case Call() if self._functions.has_torch:
                self._call(step)
            case Call(args=(low, high, shape)):
                self._let(step.results, ["random", self._value(low), self._value(high), self._value(shape)])
            case Free():
                pass
            case _:
                raise TypeError(f"the program is not scheduled: it has a {type(step).__name__} step")
        self._conform()

    def _call(self, call: Call) -> None:
        self._allocate(x for x in call.writes if x not in leaves(call.results))
        path = ["text", str(call.function).removeprefix("torch.")]
        operands = call.args, [*call.kwargs], [*call.kwargs.values()]
        self._take(call.results or [], ["torch_call", path, *map(self._value, operands)])

    def _allocate(self, written: Iterable[Buffer | Handle]) -> None:
        for buffer in written:
            if isinstance(buffer, Buffer) and buffer not in self._live and buffer not in self._planned:
                self._let(buffer, ["empty", *self._layout(buffer.whole)])

    def _control(self, step: Control) -> list[Any]:
        bodies = [["function", self._functions.number_of(body, is_body=True)] for body in step.bodies]
        operands = step.operands
        match step:
            case Branch():
                return ["call", ["select", self._value(step.args[0]), *bodies], self._value(operands)]
            case While(carried=count):
                return ["while", *bodies, self._value(operands[:count]), self._value(operands[count:])]
            case ForEach(carried=count, sliced=sliced):
                parts = operands[:count], operands[count : count + sliced], operands[count + sliced :]
                stacks = [x and ["empty", *self._layout(x.whole)] for x in step.results[count:]]
                return ["for_each", *bodies, *map(self._value, parts), ["tuple", *stacks]]
        return ["call", *bodies, self._value(operands)]

    def _take(self, results: Any, expression: Any) -> None:
        if isinstance(results, list | tuple):
            self._let(whole := Handle("results"), expression)
            for at, result in enumerate(results):
                if any(x is not None for x in leaves(result)):
                    self._take(result, ["element", self._name(whole), at])
            self._steps.append(["free", [self._name(whole)]])
        else:
            self._let(results, expression)
            self._unconformed += [results] if isinstance(results, Buffer) else []

    def _conform(self) -> None:
        """As soon as the sizes of a declared layout are known."""
        for buffer in [x for x in self._unconformed if self._live.issuperset(variables(x.whole))]:
            self._unconformed.remove(buffer)
            self._let(buffer, ["conform", self._name(buffer), *self._layout(buffer.whole)[1:]])

    def _end_chain(self) -> None:
        launches, self._chain = self._chain, []
        self._allocate(x for launch in launches for x in launch.writes)
        if launches:
            frame: dict[tuple[str, str], tuple[int, Any]] = {}

            def wire(value: Any, dtype: DType) -> tuple[int | None, int]:
                word, offset = self._word(value, dtype)
                key = repr(word), "d" if dtype is DType.FLOAT64 else "q"
                return None if word is None else frame.setdefault(key, (len(frame), word))[0], offset

            wiring = [[x for row in y.rows for x in map(wire, row, y.kernel.parameter_types)] for y in launches]
            origins = (origin for x in launches if _checks_values(x.kernel) for origin in x.origins if origin.file)
            places = list(dict.fromkeys(f"{PurePath(x.file).name}:{x.line}: {x.code}" for x in origins))
            fields = "".join(kind for _, kind in frame), [word for _, word in frame.values()], places[:4]
            self._steps.append(self._functions.launch([x.kernel for x in launches], wiring, *fields))
        if dead := [x for x in self._dead if x in self._live]:
            self._steps.append(["free", list(map(self._name, dead))])
            self._live.difference_update(dead)
        self._dead = []

    def _word(self, value: Any, dtype: DType) -> tuple[Any, int]:
        """A kernel's argument, as what varies from call to call plus a constant."""
        if not isinstance(value, View):
            return (None, int(value)) if isinstance(value, int) and dtype.is_integer else (self._value(value), 0)
        offset = value.offset * value.dtype.itemsize + self._planned.get(value.buffer, 0)
        base = "base" if value.buffer in self._planned else ["address", self._name(value.buffer)]
        return (base, offset) if isinstance(offset, int) else (["add", base, self._value(offset)], 0)

    def _name(self, variable: Any) -> str:
        key = variable.name if isinstance(variable, Symbol | Scalar) else variable
        return self._names.setdefault(key, f"v{len(self._names)}")

    def _let(self, variable: Any, expression: Any) -> None:
        self._steps.append(["let", self._name(variable), expression])
        self._live.add(variable)

    def _layout(self, view: View) -> list[Any]:
        return [["text", view.dtype.value], self._value(view.shape), self._value(view.strides)]

    def _value(self, value: Any) -> Any:
        match value:
            case Symbol() | Scalar() | Handle():
                return self._name(value)
            case Buffer():
                return self._value(value.whole)
            case View(buffer) if buffer in self._planned:
                offset = self._planned[buffer] // value.dtype.itemsize + value.offset
                return ["view", "arena", *self._layout(value), self._value(offset)]
            case View(buffer):
                whole = self._name(buffer)
                return (
                    whole if value is buffer.whole else ["view", whole, *self._layout(value), self._value(value.offset)]
                )
            case Symbolic():
                return self._size(value)
            case Formula(HostOp.VALUE, (operand,)):
                return self._value(operand)
            case Formula(HostOp.STORAGE_OFFSET):
                return 0
            case Formula(operation, operands):
                return [
                    "round" if operation is HostOp.ROUND_TO else operation.name.lower(),
                    *map(self._value, operands),
                ]
            case Const():
                return self._value(value.value)
            case list() | tuple():
                return ["tuple", *map(self._value, value)]
            case float() if not math.isfinite(value):
                return ["float", ["text", str(value)]]
            case int() | float() | None:
                return value
            case str() | torch.device():
                return ["device"] if str(value) == self._functions.device else ["text", str(value)]
            case torch.dtype() | torch.layout() | torch.memory_format():
                return ["torch", ["text", str(value).removeprefix("torch.")]]
        raise ExportError(f"an exported model cannot hold {value!r}")

    def _size(self, size: Index) -> str:
        """Each part of it is computed once."""
        for node in walk([size], self._names.__contains__):
            if isinstance(node, Symbolic) and not isinstance(node, Symbol) and node not in self._names:
                expression = self._value(as_formula(node))
                self._steps.append(["let", self._name(node), expression])
        return self._names[size]


def _checks_values(kernel: Kernel) -> bool:
    return kernel.may_fault and kernel.head is None and not kernel.contractions
