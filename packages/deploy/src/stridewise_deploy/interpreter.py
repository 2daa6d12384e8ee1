"""Runs the host program of a file: sizes, memory, checks, control flow, and launches of chains of kernels."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from .device import Device, Function
from .tensors import Tensor, itemsize, span

_Action: TypeAlias = Callable[[dict[str, Any]], Any]
"""A step or an expression, as a function of the call's variables."""

_INDEX, _ZERO_DIVISION, _MEMORY = 1, 2, 8
_OPERATORS = "eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul", "mod", "neg", "pow", "abs"
_MATH = "floor ceil sqrt exp log log2 sin cos tan asin acos atan sinh cosh tanh asinh".split()  # noqa: SIM905


class IndexFault(IndexError, RuntimeError):
    """An index out of range. Torch raises IndexError for some operators and RuntimeError for others."""


def _view(base: Tensor, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Tensor:
    return type(base)(base.owner, base.address + offset * itemsize(dtype), dtype, shape, strides)


def _conform(x: Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    if x.shape != shape:
        raise RuntimeError(f"expected a tensor of the shape {shape}, not {x.shape}")
    fits = all(n == 1 or actual == wanted for n, actual, wanted in zip(shape, x.strides, strides))
    return x if fits else x.copy(strides)


def _while(test: Function, body: Function, carried: Sequence[Any], others: Sequence[Any]) -> Sequence[Any]:
    values = carried
    while test(*values, *others)[0]:
        values = body(*values, *others)
    return [x.copy(x.strides) if isinstance(x, Tensor) else x for x in values] if values is carried else values


def _for_each(
    body: Function, carried: Sequence[Any], sliced: Sequence[Tensor], others: Sequence[Any], stacks: Sequence[Any]
) -> Sequence[Any]:
    def row_of(x: Tensor, row: int) -> Tensor:
        return _view(x, x.dtype, x.shape[1:], x.strides[1:], row * x.strides[0])

    for row in range(sliced[0].shape[0]):
        outputs = body(*carried, *(row_of(x, row) for x in sliced), *others)
        for stack, output in zip(stacks, outputs[len(carried) :]):
            if stack is not None:
                row_of(stack, row).array()[...] = output.array()
        carried = outputs[: len(carried)]
    return *carried, *stacks


_OPERATIONS: Mapping[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _OPERATORS},
    **{name: getattr(math, name) for name in _MATH},
    **{function.__name__: function for function in (bool, int, float, min, max, round)},
    "not": operator.not_,
    "bit_or": operator.or_,
    "bit_xor": operator.xor,
    "bit_and": operator.and_,
    "div": operator.truediv,
    "floor_div": operator.floordiv,
    "tuple": lambda *items: items,
    "view": _view,
    "address": operator.attrgetter("address"),
    "size": lambda x, dim: x.shape[dim],
    "stride": lambda x, dim: x.strides[dim],
    "storage_left": lambda x: span(x.shape, x.strides) * itemsize(x.dtype),
    "item": lambda x: x.array().item(),
    "element": operator.getitem,
    "conform": _conform,
    "call": lambda function, operands: function(*operands),
    "while": _while,
    "for_each": _for_each,
}


class _Known:
    """An expression whose value is known before any call."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __call__(self, _: dict[str, Any]) -> Any:
        return self.value


class Program:
    """The functions of one processor's code. Each is translated to closures when it is first asked for."""

    def __init__(self, declared: Mapping[str, Any], device: Device) -> None:
        self._declared, self._device = declared["functions"], device
        self._constants = {name: device.constant(tensor) for name, tensor in declared["constants"].items()}
        self._functions: dict[int, Function] = {}
        self._operations = {**_OPERATIONS, **device.operations}

    def function(self, number: int) -> Function:
        if number not in self._functions:
            declared = self._declared[number]
            parameters = declared["parameters"]
            steps = [getattr(self, f"_{kind}")(*fields) for kind, *fields in declared["steps"]]
            results = self._expression(["tuple", *declared["results"]])

            def call(*args: Any) -> Any:
                variables = dict(zip(parameters, args))
                for step in steps:
                    step(variables)
                return results(variables)

            self._functions[number] = call
        return self._functions[number]

    def _expression(self, node: Any) -> _Action:
        if isinstance(node, str):
            return _Known(self._constants[node]) if node in self._constants else operator.itemgetter(node)
        if not isinstance(node, list):
            return _Known(node)
        name, *rest = node
        if name in ("text", "function"):
            return _Known(rest[0] if name == "text" else self.function(rest[0]))
        parts = list(map(self._expression, rest))
        match name, parts:
            case "select", [condition, then, otherwise]:
                return lambda v: then(v) if condition(v) else otherwise(v)
            case "and", [a, b]:
                return lambda v: a(v) and b(v)
            case "or", [a, b]:
                return lambda v: a(v) or b(v)
        function = self._operations[name]
        known = [part.value for part in parts if isinstance(part, _Known)]
        if len(known) == len(parts) and name in ("tuple", "view", "address", "float"):  # others may raise
            return _Known(function(*known))
        match parts:
            case [a]:
                return lambda v: function(a(v))
            case [a, _Known(value=right)]:
                return lambda v: function(a(v), right)
            case [a, b]:
                return lambda v: function(a(v), b(v))
        return lambda v: function(*[part(v) for part in parts])

    def _let(self, name: str, node: Any) -> _Action:
        value = self._expression(node)

        def let(variables: dict[str, Any]) -> None:
            variables[name] = value(variables)

        return let

    def _free(self, names: Sequence[str]) -> _Action:
        return lambda variables: [variables.pop(name) for name in names]

    def _check(self, node: Any, message: str, named: Sequence[tuple[str, Any]]) -> _Action:
        condition, values = self._expression(node), [(name, self._expression(x)) for name, x in named]

        def check(variables: dict[str, Any]) -> None:
            if not condition(variables):
                found = ", ".join(f"{name} = {value(variables)}" for name, value in values)
                raise RuntimeError(f"{message}, but {found}" if found else message)

        return check

    def _launch(self, chain: int, formats: str, nodes: Sequence[Any], places: Sequence[str]) -> _Action:
        words, run = list(map(self._expression, nodes)), self._device.chain(chain, formats, self.function)
        fixed = [word.value if isinstance(word, _Known) else 0 for word in words]
        varying = [(at, word) for at, word in enumerate(words) if not isinstance(word, _Known)]

        def launch(variables: dict[str, Any]) -> None:
            frame = fixed.copy()
            for at, word in varying:
                frame[at] = word(variables)
            if faults := run(frame):
                raise _fault_error(faults, places)

        return launch


def _fault_error(faults: int, places: Sequence[str]) -> Exception:
    where = "".join(f"\n  near {place}" for place in places)
    if faults & _MEMORY:
        return MemoryError(f"a kernel ran out of scratch memory{where}")
    if faults & _INDEX:
        return IndexFault(f"index out of range{where}")
    if faults & _ZERO_DIVISION:
        return ZeroDivisionError(f"integer division by zero{where}")
    return RuntimeError(f"an operator was given a value that it does not accept{where}")
