"""An exported program's arguments, weights and results, and the dynamic sizes among them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from stridewise_ir import DType

from .._torch import exported, fakes
from ..boundary import devices_of
from .errors import ExportError

Node: TypeAlias = dict[str, Any]
"""Part of the manifest's description of the arguments or the results."""
Dimension: TypeAlias = int | tuple[int, int, int]
"""A number, or the position of a dynamic size with a factor and a summand."""

_WEIGHTS = InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR
_DTYPES = {dtype.value for dtype in DType}


@dataclass(frozen=True)
class Size:
    name: str
    least: int
    most: int
    typical: int
    is_integer: bool
    """It is an argument of its own, so 0 and 1 are not special."""


class Signature:
    def __init__(self, program: ExportedProgram) -> None:
        self._program = program
        if len(others := sorted(devices_of(program.graph_module) - {"cpu"})) > 1:
            raise ExportError(f"cannot export a program that uses several devices: {', '.join(others)}")
        self.device = others[0] if others else "cpu"
        self.sizes: list[Size] = []
        self.arguments: list[Node] = []
        """The leaves, in order."""
        self.weights: dict[str, tuple[str, Tensor]] = {}
        """For each placeholder that is no argument: its name in the module, and its value."""
        self._symbols: dict[Any, int] = {}
        values = []
        for spec, node in zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder")):
            if spec.kind is InputKind.USER_INPUT:
                values.append(spec.arg.value if isinstance(spec.arg, ConstantArgument) else node.meta["val"])
            elif spec.kind in _WEIGHTS and spec.target is not None:
                found = program.state_dict if spec.target in program.state_dict else program.constants
                self.weights[node.name] = spec.target, _checked_weight(spec.target, found[spec.target])
            else:
                raise ExportError(f"cannot export the input {spec.arg.name}, which is a {spec.kind.name.lower()}")
        self.parameters = self._parameters(iter(values))
        self.positional = len(program.call_spec.in_spec.children()[0].children())
        """The others were given by name, in any order, so their positions are unknown."""

    def _parameters(self, values: Iterator[Any]) -> list[tuple[str, Node]]:
        positional, named = (exported.branches(spec) for spec in self._program.call_spec.in_spec.children())
        assert positional and named
        call = self._program.module_call_graph[0].signature
        given = (call.forward_arg_names if call else None) or ()
        names = [*(given[at] if at < len(given) else f"arg{at}" for at in positional[1]), *named[1]]
        specs = zip(names, (*positional[2], *named[2]))
        return [(name, _tree(spec, name, values, self._argument)) for name, spec in specs]

    def _argument(self, name: str, value: Any) -> Node:
        if isinstance(value, Tensor):
            _check_tensor(name, value, self.device)
            strides = [fakes.example_of(stride) or 0 for stride in value.stride()]
            is_contiguous = 0 in strides or _is_contiguous(value, strides)
            node = {
                "kind": "array",
                "dtype": dtype_name(value),
                "shape": [self._dimension(f"{name}.shape[{dim}]", n, False) for dim, n in enumerate(value.shape)],
                "order": sorted(range(value.ndim), key=lambda dim: dim if is_contiguous else -strides[dim]),
                "written": False,
            }
        elif isinstance(value, torch.SymInt):
            node = {"kind": "integer", "value": self._dimension(name, value, True)}
        else:
            node = _constant(name, value)
        self.arguments.append(node)
        return node

    def _dimension(self, place: str, size: Any, is_integer: bool) -> Dimension:
        expr = exported.expression(size)
        if expr.is_Integer:
            return int(expr)
        offset, rest = expr.as_coeff_Add()
        scale, symbol = rest.as_coeff_Mul()
        if not (symbol.is_Symbol and scale.is_Integer and scale > 0):  # tracing ties it to the others by a guard
            offset, scale, symbol = 0, 1, expr
        if symbol not in self._symbols:
            if (example := fakes.example_of(size)) is None:
                raise ExportError(f"{place} has no example value to plan for")
            self._symbols[symbol] = len(self.sizes)
            least, most = exported.bounds(self._program, symbol)
            if not is_integer and least <= 2:  # as the program's own module has it
                least = max(1, -((int(offset) - 1) // int(scale)))
            name = exported.name_of_dim(size, symbol) or (place if symbol == expr else f"n{len(self.sizes)}")
            self.sizes.append(Size(name, least, most, (example - int(offset)) // int(scale), is_integer))
        return self._symbols[symbol], int(scale), int(offset)

    def sizes_in(self, example: Any) -> tuple[int, ...]:
        """The dynamic sizes of a tuple of arguments, or of a dict of them by name."""
        names = [name for name, _ in self.parameters]
        if isinstance(example, Mapping) and example.keys() == set(names):
            example = tuple(example[name] for name in names)
        values = exported.leaves(example) if isinstance(example, tuple) else None
        if values is None or len(values) != len(self.arguments):
            raise ValueError(f"each of the `examples` must be a tuple or a dict of the arguments ({', '.join(names)})")
        found: dict[int, int] = {}
        for node, value in zip(self.arguments, values):
            if node["kind"] == "constant":
                continue
            declared = node["shape"] if node["kind"] == "array" else [node["value"]]
            actual = list(getattr(value, "shape", [value]))
            for dimension, size in zip(declared, actual):
                if not isinstance(dimension, int):
                    found.setdefault(dimension[0], (size - dimension[2]) // dimension[1])
            if len(actual) != len(declared) or actual != [resolved(dimension, found) for dimension in declared]:
                raise ValueError(f"one of the `examples` has an argument of the sizes {actual}, which do not fit")
        for at, size in enumerate(self.sizes):
            if not (size.least <= found[at] <= size.most or (found[at], size.least) == (0, 1)):
                raise ValueError(f"one of the `examples` has {size.name} = {found[at]}, which is out of its range")
        return tuple(found[at] for at in range(len(self.sizes)))

    def results(self) -> Node:
        specs = self._program.graph_signature.output_specs
        nodes = zip(specs, self._program.graph.output_node().args[0])
        values = (getattr(x, "meta", {"val": x})["val"] for spec, x in nodes if spec.kind is OutputKind.USER_OUTPUT)
        return _tree(self._program.call_spec.out_spec, "result", values, self._result)

    def _result(self, name: str, value: Any) -> Node:
        if isinstance(value, Tensor):
            _check_tensor(name, value, self.device)
            return {"kind": "array", "dtype": dtype_name(value), "shape": list(map(self._described, value.shape))}
        if isinstance(value, int | float | torch.SymInt | torch.SymFloat | torch.SymBool):
            return {"kind": "number"}
        return _constant(name, value)

    def _described(self, size: Any) -> Dimension | None:
        expr = exported.expression(size)
        return int(expr) if expr.is_Integer else (self._symbols[expr], 1, 0) if expr in self._symbols else None


def resolved(dimension: Dimension, sizes: Sequence[Any] | Mapping[int, int]) -> Any:
    return dimension if isinstance(dimension, int) else sizes[dimension[0]] * dimension[1] + dimension[2]


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _tree(spec: Any, name: str, values: Iterator[Any], leaf: Any) -> Node:
    if (found := exported.branches(spec)) is None:
        return leaf(name, next(values))  # type: ignore[no-any-return]
    kind, keys, children = found
    items = [_tree(child, f"{name}[{key!r}]", values, leaf) for key, child in zip(keys, children)]
    return {"kind": kind, "items": list(zip(keys, items)) if kind == "dict" else items}


def _constant(name: str, value: Any) -> Node:
    if value is not None and type(value) not in (bool, int, float, str):
        raise ExportError(f"cannot export {name}, which is a {type(value).__name__}")
    return {"kind": "constant", "value": value}


def _is_contiguous(tensor: Tensor, strides: Sequence[int]) -> bool:
    long = [stride for stride, size in zip(strides, tensor.shape) if fakes.example_of(size) != 1]
    return sorted(long, reverse=True) == long


def _check_tensor(name: str, tensor: Tensor, device: str) -> None:
    if str(fakes.device_of(tensor)) != device:
        raise ExportError(f"the program runs on {device}, but {name} is on {fakes.device_of(tensor)}")
    if dtype_name(tensor) not in _DTYPES or tensor.layout is not torch.strided or tensor.is_nested:
        raise ExportError(f"cannot export {name}: kernels do not handle {tensor.dtype} in the layout {tensor.layout}")


def _checked_weight(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor) and value.is_complex():
        value = torch.view_as_real(value.detach().resolve_conj())
    if not isinstance(value, Tensor) or fakes.is_fake(value) or value.is_meta:
        raise ExportError(f"{name} has no values to export")
    return value.detach()
