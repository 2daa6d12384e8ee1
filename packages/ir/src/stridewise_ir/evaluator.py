"""What a kernel means, in NumPy: slow, plain, and strict about addresses."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from .attention import has_dot
from .convolving import convolve
from .dtypes import DType
from .expr import (
    AnchorValue,
    Apply,
    Const,
    Contraction,
    IndexValue,
    Listed,
    Load,
    NonNegative,
    Reduce,
    Require,
    Scalar,
    Scan,
    Weight,
)
from .index import Axis, FloorDiv, Index, Indirect, Max, Min, Mod, Sum, Symbol
from .kernel import Kernel, Store, Tile
from .memory import Pointer, View
from .node import Node, walk
from .ops import Op, convert, evaluate, storage_type
from .shapes import int64_terms

Memory: TypeAlias = Callable[[View | Pointer, Any], tuple[Any, Any]]
"""Takes a source and an array of addresses. Returns a flat array, and where in it those addresses are."""

_INDEX_OPS = {FloorDiv: np.floor_divide, Mod: np.mod, Min: np.minimum, Max: np.maximum}


class Evaluator:
    """Evaluates nodes at all positions at once: each axis is a dimension of the arrays."""

    def __init__(
        self,
        numbers: Mapping[Any, Any],
        memory: Memory | None = None,
        ranges: Mapping[Axis, range] | None = None,
    ) -> None:
        self.memory = memory
        self.ranges = ranges or {}
        self.shape = tuple(map(len, self.ranges.values()))
        self.faults = 0
        self.anchor: Any = None
        self._numbers = numbers
        self._values: dict[Any, Any] = {}

    def size(self, index: Index) -> int:
        return int(self.value(index))

    def value(self, root: Any) -> Any:
        with np.errstate(all="ignore"):
            for node in walk([root], self._values.__contains__):
                if node not in self._values:
                    self._values[node] = self._compute(node)
        return self._known(root)

    def _known(self, node: Any) -> Any:
        return self._values[node] if isinstance(node, Node) else np.int64(node)

    def _spread(self, array: Any, axes: Iterable[Axis]) -> Any:
        """`array` with an element for each position of `axes`."""
        shape = [n if axis in axes else 1 for axis, n in zip(self.ranges, self.shape)]
        return np.broadcast_to(array, np.broadcast_shapes(np.shape(array), shape))

    def _compute(self, node: Node) -> Any:
        known = self._known
        match node:
            case Symbol():
                return np.int64(self._numbers[node])
            case Scalar():
                return np.asarray(self._numbers[node], storage_type(node.dtype))
            case Axis():
                shape = [-1 if axis is node else 1 for axis in self.ranges]
                return np.arange(self.ranges[node].start, self.ranges[node].stop).reshape(shape)
            case Sum():
                return sum(factor * math.prod(map(known, atoms)) for atoms, factor in int64_terms(node))
            case FloorDiv() | Mod() | Min() | Max():
                return _INDEX_OPS[type(node)](known(node.left), known(node.right))
            case Indirect():
                return known(node.value)
            case Const():
                return node.array
            case IndexValue():
                return np.asarray(known(node.index))
            case NonNegative():
                return np.asarray(known(node.index) >= 0)
            case AnchorValue():
                return self.anchor
            case Apply():
                return evaluate(node.op, [known(x) for x in node.args], node.args[-1].dtype, node.dtype)
            case Require():
                value, holds = known(node.value), known(node.condition)
                self.faults |= 0 if np.all(holds) or 0 in self.shape else node.fault
                return np.where(holds, value, value.dtype.type(0))
            case Load():
                address, mask = np.broadcast_arrays(self.value(node.address), self._mask(node.mask))
                result = np.zeros(address.shape, storage_type(node.dtype))
                if mask.any() and (node.axes or 0 not in self.shape or self._outside_empty_axes(node)):
                    flat, where = self._locate(node.source, address[mask])
                    result[mask] = flat[where]
                return result
            case Reduce() | Scan():
                return self._fold(node)
            case Contraction():
                return self._contract(node)
            case Weight():
                top = self._fold(Reduce(node.op, node.over, node.body))
                return np.exp(known(node.body) - np.where(top == -np.inf, top.dtype.type(0), top))
            case Listed():
                [slot] = node.over
                is_here = (self._compute(slot) < known(node.count)) & (
                    known(node.entry) == known(node.position) // node.size
                )
                return is_here.any(list(self.ranges).index(slot), keepdims=True)
        raise TypeError(f"cannot evaluate {type(node).__name__}")

    def _outside_empty_axes(self, node: Load) -> bool:
        return not (isinstance(node.source, View) and 0 in map(self.size, node.source.shape))

    def _mask(self, mask: Any) -> Any:
        return np.True_ if mask is None else self.value(mask)

    def _locate(self, source: View | Pointer, addresses: Any) -> tuple[Any, Any]:
        assert self.memory is not None
        return self.memory(source, addresses)

    def _fold(self, node: Reduce | Scan) -> Any:
        body = self._spread(self._known(node.body), node.over)
        dims = tuple(list(self.ranges).index(axis) for axis in node.over)
        wide = body.astype(np.float64) if node.dtype.is_float else body
        combine: Any = np.logaddexp if node.op is Op.LOGADDEXP else node.op.reference
        if isinstance(node, Scan):
            result = combine.accumulate(wide, dims[0], dtype=wide.dtype)
        elif node.op.is_statistic:
            count = math.prod(self.shape[d] for d in dims)
            centre = wide.sum(dims, keepdims=True) / count
            centre += (wide - centre).sum(dims, keepdims=True) / count
            result = centre if node.op is Op.CENTRE else np.square(wide - centre).sum(dims, keepdims=True)
        else:
            start = node.op.identity(node.dtype)
            result = combine.reduce(wide, dims, dtype=wide.dtype, keepdims=True, initial=start)
        return np.asarray(result).astype(body.dtype)

    def _contract(self, node: Contraction) -> Any:
        wide = DType.FLOAT64 if node.dtype.is_float else DType.INT64
        left, right = (self._spread(convert(self._known(x), x.dtype, wide), node.over) for x in (node.left, node.right))
        dims = list(range(len(self.shape)))
        kept = [d for d, axis in enumerate(self.ranges) if axis not in node.over]
        sums = np.einsum(left, dims, right, dims, kept, optimize=True)
        return np.expand_dims(sums, [d for d in dims if d not in kept]).astype(storage_type(node.dtype))

    def run(self, stores: Sequence[Store]) -> None:
        """All loads, and then all stores."""
        pending = []
        for store in stores:
            parts = [self.value(store.address), self.value(store.value), self._mask(store.mask)]
            if store.scatters and not has_dot(store.value):
                parts[0] = self._spread(parts[0], self.ranges)
            pending.append(np.broadcast_arrays(*parts))
        for store, (address, value, mask) in zip(stores, pending):
            if not mask.any():
                continue
            flat, where = self._locate(store.target, address[mask])
            if store.combine is None:
                flat[where] = value[mask]
            else:
                with np.errstate(all="ignore"):
                    store.combine.reference.at(flat, where, value[mask])  # type: ignore[union-attr]


def read_strided(memory: Memory, source: View | Pointer, addresses: Any) -> Any:
    """The elements as float64."""
    if not addresses.size:
        return np.zeros(addresses.shape)
    flat, where = memory(source, addresses)
    return convert(flat[where], source.dtype, DType.FLOAT64)


def write_strided(memory: Memory, source: View | Pointer, addresses: Any, values: Any) -> None:
    if addresses.size:
        flat, where = memory(source, addresses)
        flat[where] = convert(values, DType.FLOAT64, source.dtype)


def grid(sizes: Evaluator, shape: Sequence[Index], strides: Sequence[Index], offset: Index = 0) -> Any:
    """The address of each element."""
    extents = [sizes.size(n) for n in shape]
    steps = (i * sizes.size(s) for i, s in zip(np.indices(extents, sparse=True), strides))
    return np.asarray(sum(steps, np.full(extents, sizes.size(offset))))


def run_kernel(kernel: Kernel, numbers: Mapping[Any, Any], memory: Memory) -> int:
    """Run one row of arguments, and return the faults."""
    sizes = Evaluator(numbers)
    looped = (*([] if kernel.serial is None else [kernel.serial]), *kernel.inner)
    ranges = {axis: range(sizes.size(axis.extent)) for axis in kernel.outer + looped}
    if any(not ranges[axis] for axis in kernel.outer):
        return 0
    if kernel.sorts:
        rows, wanted, length = map(len, ranges.values())
        keys, at = memory(kernel.pointers[0], grid(sizes, (rows, length), (length, 1)))
        order, to = memory(kernel.pointers[1], grid(sizes, (rows, wanted), (wanted, 1)))
        order[to] = np.argsort(keys[at], kind="stable")[:, :wanted]
        return 0
    parts = [ranges]
    if kernel.limit is not None:
        parts = []
        for block in ranges[kernel.outer[0]]:
            one = {kernel.outer[0]: range(block, block + 1)}
            limit = Evaluator(numbers, None, one).value(kernel.limit).item()
            parts.append(ranges | one | {looped[0]: ranges[looped[0]][: max(limit, 0)]})
    faults = 0
    for part in parts:
        evaluator = Evaluator(numbers, memory, part)
        if anchor := kernel.head:

            def addresses(tile: Tile) -> Any:
                return grid(sizes, tile.shape, tile.strides)

            operands = [read_strided(memory, tile.pointer, addresses(tile)) for tile in anchor.operands]
            result = convolve(anchor.form, operands[0], operands[1], [len(ranges[axis]) for axis in kernel.outer])
            evaluator.anchor = result.astype(anchor.operands[0].pointer.dtype.computed_as.value)
        evaluator.run(kernel.stores)
        faults |= evaluator.faults
    return faults
