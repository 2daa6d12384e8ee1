"""The reference interpreter: for whole programs on NumPy arrays, and as a target on raw memory."""

from __future__ import annotations

import ctypes
import pickle
import pkgutil
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from .control import Branch, Control, ForEach, While
from .convolving import convolve
from .dtypes import DType
from .evaluator import Evaluator, grid, read_strided, run_kernel, write_strided
from .expr import Scalar
from .index import Axis, Index, Symbol
from .kernel import Convolution, Kernel, Matmul, Store
from .memory import Buffer, Handle, Pointer, View
from .node import Node
from .ops import Fault, storage_type
from .program import Assert, Attend, Bind, Call, Compute, Launch, Product, Program, Sort, Step, leaves, map_leaves
from .target import Launcher, Placement, Traits


def interpret(program: Program, *inputs: Any) -> list[Any]:
    """Run a program, scheduled or not, on NumPy arrays with the declared strides.

    bfloat16 and float8 are held as unsigned integers. Calls other than products get NumPy arrays.
    An access outside a buffer raises AssertionError.
    """
    if len(inputs) != len(program.inputs):
        raise TypeError(f"the program takes {len(program.inputs)} inputs, not {len(inputs)}")
    return _run(program, inputs, exact=program.inputs)


def _run(program: Program, inputs: Sequence[Any], exact: Collection[Any] = ()) -> list[Any]:
    machine = _Machine(exact)
    given = [*zip(program.inputs, inputs), *program.constants.items()]
    for variable, value in sorted(given, key=lambda pair: isinstance(pair[0], Buffer)):
        if isinstance(variable, Buffer):
            value = np.asarray(value)
            for size, n in zip(variable.shape + variable.strides, value.shape + _strides(value)):
                if isinstance(size, Symbol):
                    machine.values.setdefault(size, n)
        machine.values[variable] = value
    for step in program.setup + program.steps:
        machine.run(step)
    return [machine.resolve(output) for output in program.outputs]


def _strides(array: Any) -> tuple[int, ...]:
    return tuple(stride // array.itemsize for stride in array.strides)


class _Machine:
    def __init__(self, exact: Collection[Any]) -> None:
        self.exact = set(exact)
        """The buffers that must come with their declared strides. Any other is copied."""
        self.values: dict[Any, Any] = {}
        self.sizes = Evaluator(self.values)

    def flat(self, buffer: Buffer, dtype: DType) -> Any:
        shape, strides = ([self.sizes.size(n) for n in x] for x in (buffer.shape, buffer.strides))
        length = 0 if 0 in shape else 1 + sum((n - 1) * stride for n, stride in zip(shape, strides))
        if buffer not in self.values:
            memory = np.full(length * buffer.dtype.itemsize, 0xFF if buffer.dtype.is_float else 1, np.uint8)
            self.values[buffer] = _strided(memory.view(storage_type(buffer.dtype)), shape, strides)
        array = self.values[buffer]
        if length and any(n > 1 and a != b for n, a, b in zip(shape, _strides(array), strides)):
            if buffer in self.exact:
                raise ValueError(f"{buffer} has strides {_strides(array)}, not {tuple(strides)}")
            self.values[buffer] = _strided(np.empty(length, array.dtype), shape, strides)
            self.values[buffer][...], array = array, self.values[buffer]
        memory = _strided(array, [length], [1]).view(np.uint8)
        return memory[: len(memory) - len(memory) % dtype.itemsize].view(storage_type(dtype))

    def locate(self, source: View | Pointer, addresses: Any) -> tuple[Any, Any]:
        assert isinstance(source, View)
        flat = self.flat(source.buffer, source.dtype)
        if addresses.min() < 0 or addresses.max() >= len(flat):
            raise AssertionError(f"an access is outside {source.buffer}")
        return flat, addresses

    def resolve(self, tree: Any) -> Any:
        def leaf(x: Any) -> Any:
            x = x.whole if isinstance(x, Buffer) else x
            if isinstance(x, View):
                shape, strides = ([self.sizes.size(n) for n in sizes] for sizes in (x.shape, x.strides))
                return _strided(self.flat(x.buffer, x.dtype)[self.sizes.size(x.offset) :], shape, strides)
            if isinstance(x, Handle | Scalar):
                return self.values[x]
            return self.sizes.value(x).item() if isinstance(x, Node) else x

        return map_leaves(leaf, tree)

    def run(self, step: Step) -> None:
        match step:
            case Compute():
                self.store(step.axes, step.inner, [step.store])
            case Attend(attention=attention):
                self.store(attention.outer, attention.inner, attention.stores)
            case Sort():
                keys, order = self.resolve([step.keys, step.order])
                order[...] = np.argsort(keys, kind="stable")[..., : order.shape[-1]]
            case Launch():
                for row in step.rows:
                    self.launch(step.kernel, row)
            case Product(form=Matmul()):
                self.run(step.as_contraction())
            case Product(form=Convolution() as form):
                operands = [read_strided(self.locate, x, self.addresses(x)) for x in step.operands]
                result = convolve(form, operands[0], operands[1], self.resolve(step.result.shape))
                if step.bias is not None:
                    result = result + read_strided(self.locate, step.bias, self.addresses(step.bias))
                write_strided(self.locate, step.result, self.addresses(step.result), result)
            case Call() if step.decomposition:
                for part in step.decomposition:
                    self.run(part)
            case Call():
                result = self.control(step) if isinstance(step, Control) else self.call(step)
                returned = leaves(result) if isinstance(step.results, list | tuple) else [result]
                self.values.update(zip(leaves(step.results), returned))
            case Bind():
                if step.variable not in self.values:  # sizes of inputs are already read from the arrays
                    self.values[step.variable] = step.value.evaluate(self.resolve)
            case Assert():
                if not step.condition.evaluate(self.resolve):
                    raise RuntimeError(f"{step.message}, with {self.resolve(step.uses)}")

    def call(self, step: Call) -> Any:
        name = step.function
        function = pkgutil.resolve_name(name) if isinstance(name, str) else self.values[name]
        return function(*self.resolve(step.args), **self.resolve(dict(step.kwargs)))

    def control(self, step: Control) -> list[Any]:
        operands, body = list(self.resolve(step.operands)), step.bodies[-1]
        match step:
            case Branch():
                return _run(step.bodies[0] if self.resolve(step.args[0]) else body, operands)
            case While(carried=count):
                turns = []
                while _run(step.bodies[0], operands)[0]:
                    operands[:count] = _run(body, operands)
                    turns.append(operands[:count])
                if step.stacks:
                    return [np.stack(values) for values in zip(*(turns or [operands[:count]]))]
                return [x.copy() if isinstance(x, np.ndarray) and not turns else x for x in operands[:count]]
            case ForEach(carried=count):
                sliced, others = operands[count : count + step.sliced], operands[count + step.sliced :]
                carried, stacks = operands[:count], self.resolve(step.results[count:])
                for row in range(len(sliced[0])):
                    outputs = _run(body, [*carried, *(x[row, ...] for x in sliced), *others])
                    carried = outputs[:count]
                    for stack, value in zip(stacks, outputs[count:]):
                        if stack is not None:
                            stack[row] = value
                return [*carried, *stacks]
        return _run(body, operands)

    def store(self, outer: tuple[Axis, ...], inner: tuple[Axis, ...], stores: Sequence[Store]) -> None:
        ranges = {axis: range(self.sizes.size(axis.extent)) for axis in outer + inner}
        if all(ranges[axis] for axis in outer):
            evaluator = Evaluator(self.values, self.locate, ranges)
            evaluator.run(stores)
            _raise(evaluator.faults)

    def addresses(self, view: View) -> Any:
        return grid(self.sizes, view.shape, view.strides, view.offset)

    def launch(self, kernel: Kernel, row: Sequence[Any]) -> None:
        views = dict(zip(kernel.pointers, row))
        numbers = dict(zip(kernel.numbers, self.resolve(row[len(views) :])))

        def locate(pointer: Any, addresses: Any) -> tuple[Any, Any]:
            return self.locate(views[pointer], addresses + self.sizes.size(views[pointer].offset))

        _raise(run_kernel(kernel, numbers, locate))


def _strided(array: Any, shape: Sequence[int], strides: Sequence[int]) -> Any:
    return np.lib.stride_tricks.as_strided(array, shape, [stride * array.itemsize for stride in strides])


def _raise(faults: int) -> None:
    if faults & Fault.INDEX:
        raise IndexError("index out of range")
    if faults:
        raise RuntimeError("ZeroDivisionError" if faults & Fault.ZERO_DIVISION else "a value is not allowed")


class InterpreterTarget:
    """Runs kernels on CPU memory with NumPy. It compiles nothing, and defines what the others must compute."""

    traits = Traits()
    fingerprint = "interpreter"

    def __init__(self, device: str = "cpu", options: Mapping[str, Any] | None = None) -> None:
        if device != "cpu":
            raise ValueError(f"the interpreter runs on the CPU, not on {device}")

    def place(self, product: Product, frozen: bool) -> Placement:
        return Placement(generated=True, evaluations=(1, 1), shares=True)

    def fuses_scores(self, dtype: DType, count: int, head: int, trains: bool) -> bool:
        return dtype.is_float

    def attends(self, step: Attend) -> bool:
        return True

    def sorts(self, step: Sort) -> bool:
        return True

    def workspace(self, kernel: Kernel) -> Index:
        return 0

    def source(self, kernel: Kernel) -> str:
        return str(kernel)

    def compile(self, kernels: Sequence[Kernel]) -> list[bytes]:
        return [pickle.dumps(kernel) for kernel in kernels]

    def load(self, code: bytes) -> Launcher:
        kernel: Kernel = pickle.loads(code)
        parameters = kernel.pointers + kernel.numbers

        def launch(context: Any, *arguments: Any) -> int:
            faults = 0
            for start in range(0, len(arguments), len(parameters)):
                row = dict(zip(parameters, arguments[start:]))
                faults |= run_kernel(kernel, row, lambda p, at, row=row: _at_address(row[p], p.dtype, at))  # type: ignore[misc]
            return faults

        return launch


def _at_address(base: int, dtype: DType, addresses: Any) -> tuple[Any, Any]:
    first = int(addresses.min())
    nbytes = (int(addresses.max()) + 1 - first) * dtype.itemsize
    memory: Any = (ctypes.c_char * nbytes).from_address(base + first * dtype.itemsize)
    return np.frombuffer(memory, storage_type(dtype)), addresses - first
