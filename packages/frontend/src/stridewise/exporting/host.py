"""Scheduled programs as the functions of an exported file: JSON, in the form that `docs/format.md` describes."""

import math
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from stridewise_ir import (
    Assert,
    Bind,
    Buffer,
    Call,
    Const,
    DType,
    Formula,
    Free,
    Handle,
    HostOp,
    Index,
    Kernel,
    Launch,
    Program,
    Scalar,
    Step,
    Symbol,
    Symbolic,
    Variable,
    View,
    Wiring,
    as_formula,
    hint,
    walk,
)

from .errors import ExportError

_LARGEST_KEPT = 1 << 20
"""A chain allocates first and frees last, so it ends where more bytes than these could be freed."""
_DRAWS_INTEGERS = "torch.ops.aten.randint.low"
_MOST_REFUSALS = 10


def check_standalone(steps: Sequence[Step]) -> None:
    """Refuse what only torch can do."""
    refused: dict[str, None] = {}
    for call in steps:
        if isinstance(call, Call) and not _draws_seeds(call):
            origin = call.origins[-1]
            place = f" at {origin.file}:{origin.line}: {origin.code}" if origin.file else ""
            refused[f"\n  {origin.operator}{place}\n    {call.reason}"] = None
    if refused:
        more = f"\n  and {len(refused) - _MOST_REFUSALS} more" if len(refused) > _MOST_REFUSALS else ""
        listed = "".join([*refused][:_MOST_REFUSALS])
        raise ExportError(
            f"an exported model runs without torch, and these would need it:{listed}{more}"
            "\nWrite them with other operators, or give them a `stridewise.register_decomposition`."
        )


def _draws_seeds(call: Call) -> bool:
    return call.function == _DRAWS_INTEGERS and isinstance(call.results, Buffer) and call.results.dtype is DType.INT64


class Functions:
    """Those for one processor, and the chains of kernels that they launch."""

    def __init__(self) -> None:
        self.functions: list[dict[str, Any]] = []
        self.chains: list[tuple[list[Kernel], Wiring]] = []
        self._launches: list[list[Any]] = []

    def add(self, program: Program, constants: Mapping[Any, str]) -> int:
        """`constants` has the names of the tensors that the file stores."""
        self.functions.append(_Function(self, program, constants).write())
        return len(self.functions) - 1

    def launch(self, kernels: list[Kernel], wiring: Wiring, *fields: Any) -> list[Any]:
        self.chains.append((kernels, wiring))
        self._launches.append(["launch", None, *fields])
        return self._launches[-1]

    def place_chains(self, places: Sequence[int]) -> None:
        for step, place in zip(self._launches, places, strict=True):
            step[1] = place


class _Function:
    def __init__(self, functions: Functions, program: Program, constants: Mapping[Any, str]) -> None:
        self._functions, self._program = functions, program
        self._names: dict[object, str] = dict(constants)
        self._steps: list[Any] = []
        self._live: set[Variable | None] = set()
        self._arena = program.arenas.get("cpu")
        self._planned = self._arena.offsets if self._arena else {}
        self._chain: list[Launch] = []
        self._dead: list[Buffer | Handle] = []

    def write(self) -> dict[str, Any]:
        parameters = ["_" if x is None else self._name(x) for x in self._program.inputs]
        self._live.update(self._program.inputs)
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
            case Call(args=(low, high, shape)):
                self._let(step.results, ["random", self._value(low), self._value(high), self._value(shape)])
            case Free():
                pass
            case _:
                raise TypeError(f"the program is not scheduled: it has a {type(step).__name__} step")

    def _end_chain(self) -> None:
        launches, self._chain = self._chain, []
        for buffer in (x for launch in launches for x in launch.writes):
            if buffer not in self._live and buffer not in self._planned:
                self._let(buffer, ["empty", *self._layout(buffer.whole)])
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
