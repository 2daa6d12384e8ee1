"""A model's arguments, checked and flattened, and its results, in the structure that the module gave them."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .device import Device, InputError
from .tensors import Tensor

Node = Mapping[str, Any]


class Arguments:
    """Those of one call: the values of the dynamic sizes, and the tensors in their declared layouts."""

    def __init__(self, signature: Node, device: Device, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._declared, self._device = signature["sizes"], device
        self.sizes: list[Any] = [None] * len(self._declared)
        self.tensors: list[Tensor] = []
        self.copied: list[tuple[Any, Tensor]] = []
        """Each written argument that had another layout, and the copy that stands in for it."""
        self.arrays: list[tuple[str, Any, bool]] = []
        """Each as it was given, with its name and whether it is written."""
        parameters, positional = signature["parameters"], signature["positional"]
        if kwargs or not len(args) == positional == len(parameters):
            args = _in_order([name for name, _ in parameters], positional, args, kwargs)
        for (name, node), value in zip(parameters, args):
            self._take(name, node, value)
        for name, array, is_written in self.arrays:
            for other, given, _ in self.arrays if is_written else ():
                if other != name and device.shares_memory(array, given):
                    raise InputError(f"the model writes to {name}, which shares memory with {other}")

    def _take(self, name: str, node: Node, value: Any) -> None:
        match node["kind"]:
            case "array":
                self._array(name, node, self._as_array(name, value))
            case "integer":
                if isinstance(value, bool) or not hasattr(value, "__index__"):
                    raise InputError(f"{name} must be an integer, not {type(value).__name__}")
                self._size(name, None, node["value"], operator.index(value))
            case "constant":
                if repr(value.item() if isinstance(value, np.generic) else value) != repr(node["value"]):
                    raise InputError(f"{name} was exported as the constant {node['value']!r}, and is {value!r:.80}")
            case "dict":
                keys = [key for key, _ in node["items"]]
                if not isinstance(value, Mapping) or set(value) != set(keys):
                    found = f"has {list(value)}" if isinstance(value, Mapping) else f"is {type(value).__name__}"
                    raise InputError(f"{name} must be a dict with the keys {keys}, but {found}")
                for key, item in node["items"]:
                    self._take(f"{name}[{key!r}]", item, value[key])
            case _:
                if not isinstance(value, list | tuple) or len(value) != len(node["items"]):
                    found = f"of {len(value)}" if isinstance(value, list | tuple) else type(value).__name__
                    raise InputError(f"{name} must be a list or tuple of {len(node['items'])} items, not {found}")
                for at, item in enumerate(node["items"]):
                    self._take(f"{name}[{at}]", item, value[at])

    def _as_array(self, name: str, value: Any) -> Any:
        if not (hasattr(value, "__dlpack__") or isinstance(value, np.generic)):
            raise InputError(f"{name} must be a NumPy array or support DLPack, but is {type(value).__name__}")
        try:
            return self._device.as_array(value)
        except (BufferError, RuntimeError, TypeError) as error:
            raise InputError(f"{name} cannot be read: {error}") from error

    def _array(self, name: str, node: Node, array: Any) -> None:
        if (dtype := self._device.dtype_of(array)) != node["dtype"]:
            raise InputError(f"{name} must have the dtype {node['dtype']}, not {dtype}")
        if array.ndim != len(node["shape"]):
            wanted = ", ".join(size_text(size, self._declared) for size in node["shape"])
            raise InputError(f"{name} must have {len(node['shape'])} dimensions, ({wanted}), not {(*array.shape,)}")
        for dim, size in enumerate(array.shape):
            self._size(name, dim, node["shape"][dim], size)
        tensor, is_copied = self._device.laid_out(name, array, node["order"], node["written"])
        self.arrays.append((name, array, node["written"]))
        self.tensors.append(tensor)
        if is_copied and node["written"]:
            self.copied.append((array, tensor))

    def _size(self, name: str, dim: int | None, declared: int | Sequence[int], size: int) -> None:
        if isinstance(declared, int):
            if size == declared:
                return
            wanted = str(declared)
        else:
            which, scale, offset = declared
            least, most = self._declared[which]["range"]
            if (known := self.sizes[which]) is not None:
                if size == known * scale + offset:
                    return
                wanted = f"{size_text(declared, self._declared)}, which is {known * scale + offset}"
            else:
                self.sizes[which], rest = divmod(size - offset, scale)
                if not rest and least <= self.sizes[which] <= most:
                    return
                wanted = range_text(least * scale + offset, most * scale + offset, scale)
        raise InputError(f"{name if dim is None else f'{name}.shape[{dim}]'} is {size}, but must be {wanted}")


def _in_order(names: Sequence[str], positional: int, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    rest = names[len(args) :]
    problems = [f"{len(args)} were given by position"] if len(args) > positional else []
    problems += [f"{name} is missing" for name in rest if name not in kwargs]
    problems += [f"{name} is {'given twice' if name in names else 'unknown'}" for name in kwargs if name not in rest]
    if problems:
        listed = [*names[:positional], "*", *names[positional:]] if names[positional:] else names
        raise TypeError(f"the model takes the arguments ({', '.join(listed)}), but {', and '.join(problems)}")
    return [*args, *(kwargs[name] for name in rest)]


def structured(node: Node, values: Iterator[Any]) -> Any:
    """The results, from the flat list that the program gives."""
    match node["kind"]:
        case "constant":
            return node["value"]
        case "dict":
            return {key: structured(item, values) for key, item in node["items"]}
        case "list" | "tuple" as kind:
            return (list if kind == "list" else tuple)(structured(item, values) for item in node["items"])
    return next(values)


def size_text(size: int | Sequence[int] | None, declared: Sequence[Node]) -> str:
    if size is None or isinstance(size, int):
        return "?" if size is None else str(size)
    which, scale, offset = size
    text = declared[which]["name"] if scale == 1 else f"{scale} * {declared[which]['name']}"
    return f"{text} {'+' if offset > 0 else '-'} {abs(offset)}" if offset else str(text)


def range_text(least: int, most: int, step: int = 1) -> str:
    limits = f"at least {least}" if most >= 1 << 62 else f"from {least} to {most}"
    return limits if step == 1 else f"{limits}, in steps of {step}"
