"""Where many kernels differ only in their extents and strides, those become arguments, so that few are compiled."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from stridewise_ir import (
    Axis,
    Index,
    Kernel,
    Launch,
    Load,
    Step,
    Symbol,
    hint,
    is_nonnegative,
    load,
    rewrite,
    rewrite_stores,
    stride_along,
    total,
)

from .launches import without_names
from .nests import Nest

_MOST_ALIKE = 32  # kernels
_FEW_VALUES = 4
"""A size that takes no more values than this among like kernels stays a constant."""
_LEAST_FREED = 16
"""So does a smaller one, which decides how vectors are filled."""


def share_kernels(steps: Sequence[Step]) -> tuple[Step, ...]:
    kernels = dict.fromkeys(x.kernel for x in steps if isinstance(x, Launch) and _is_plain(x.kernel))
    shared: dict[Kernel, tuple[Kernel, list[Any]]] = {}
    for similar in _crowds((kernel, (len(kernel.outer), len(kernel.inner), kernel.pointers)) for kernel in kernels):
        sizes = {kernel: _sizes(kernel) for kernel in similar}
        for alike in _crowds((kernel, _form(kernel, sizes[kernel])) for kernel in similar):
            varies = [len(set(column)) > _FEW_VALUES for column in zip(*(sizes[kernel] for kernel in alike))]
            for kernel in alike:
                shared[kernel] = _freed(kernel, sizes[kernel], varies)

    def sharing(launch: Launch) -> Launch:
        (kernel, numbers), [row] = shared[launch.kernel], launch.rows
        count = len(kernel.pointers)
        arguments = rewrite(numbers, dict(zip(launch.kernel.numbers, row[count:])))
        return replace(launch, kernel=replace(kernel, name=launch.kernel.name), rows=((*row[:count], *arguments),))

    return tuple(sharing(x) if isinstance(x, Launch) and x.kernel in shared else x for x in steps)


def _is_plain(kernel: Kernel) -> bool:
    extras = kernel.head, kernel.workspace, kernel.serial, kernel.limit
    return all(x is None for x in extras) and not (kernel.batched or kernel.sorts or kernel.contractions)


def _as_nest(kernel: Kernel) -> Nest:
    return Nest(kernel.outer, kernel.inner, kernel.stores, "", ())


def _crowds(keyed: Iterable[tuple[Kernel, object]]) -> list[list[Kernel]]:
    groups = defaultdict(list)
    for kernel, key in keyed:
        groups[key].append(kernel)
    return [group for group in groups.values() if len(group) > _MOST_ALIKE]


def _strides(kernel: Kernel) -> dict[Index, list[Any]]:
    """Of each address that is affine."""
    addresses = (access.address for access in _as_nest(kernel).accesses)
    found = {address: [stride_along(address, axis) for axis in kernel.outer + kernel.inner] for address in addresses}
    return {address: strides for address, strides in found.items() if None not in strides}


def _sizes(kernel: Kernel) -> list[Index]:
    extents = [axis.extent for axis in kernel.outer + kernel.inner]
    return extents + [stride for strides in _strides(kernel).values() for stride in strides]


def _form(kernel: Kernel, sizes: Sequence[Index]) -> Kernel:
    """What like kernels have in common."""
    return _with_sizes(kernel, [n if n in (0, 1) else Symbol(f"size{at}", 0, None, 1) for at, n in enumerate(sizes)])[0]


def _freed(kernel: Kernel, sizes: Sequence[Index], varies: Sequence[bool]) -> tuple[Kernel, list[Any]]:
    """The kernel with arguments for the sizes that vary, and all its numbers in terms of those that it had."""
    symbols: dict[Index, Index] = {}
    for size, is_free in zip(sizes, varies):
        if is_free and (size >= _LEAST_FREED if isinstance(size, int) else is_nonnegative(size)):
            typical = 1 << -(-hint(size).bit_length() // 3) * 3  # a power of 8, as each hint is another kernel
            symbols.setdefault(size, Symbol(f"size{len(symbols)}", 2 if is_nonnegative(size - 2) else 0, None, typical))
    freed, numbers = _with_sizes(kernel, [symbols.get(n, n) if is_free else n for n, is_free in zip(sizes, varies)])
    values = {symbol: size for size, symbol in symbols.items()}
    return freed, [values.get(number, number) for number in numbers]


def _with_sizes(kernel: Kernel, sizes: Sequence[Index]) -> tuple[Kernel, list[Any]]:
    axes, remaining = kernel.outer + kernel.inner, iter(sizes)
    resized = {axis: Axis(axis.number, next(remaining)) for axis in axes}
    moved = {
        address: address + total((next(remaining) - old) * axis for axis, old in zip(axes, strides))
        for address, strides in _strides(kernel).items()
    }

    def move(node: Any) -> Any:
        is_moved = isinstance(node, Load) and node.address in moved
        return load(node.source, [moved[node.address]], node.mask) if is_moved else node

    stores = tuple(
        replace(new, indices=(moved[old.address],)) if old.address in moved else new
        for old, new in zip(kernel.stores, rewrite_stores(kernel.stores, rule=move))
    )
    outer, inner = ([resized[axis] for axis in part] for part in (kernel.outer, kernel.inner))
    nest = replace(_as_nest(kernel), stores=stores).on_axes(outer, inner, dict(resized))
    return without_names(replace(kernel, outer=nest.outer, inner=nest.inner, stores=nest.stores))
