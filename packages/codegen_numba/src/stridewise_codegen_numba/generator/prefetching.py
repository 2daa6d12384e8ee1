"""Chooses what to prefetch: the memory that the processor's own prefetchers would fetch too late."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from stridewise_codegen_numba import tuning
from stridewise_ir import (
    Apply,
    Axis,
    Const,
    Index,
    Indirect,
    Kernel,
    Load,
    Node,
    Op,
    Pointer,
    Reduce,
    Require,
    Scan,
    Store,
    View,
    hint,
    product,
    smaller,
    stride_along,
    substitute,
    terms,
    total,
    volume,
    walk,
)


class Stream(NamedTuple):
    pointer: View | Pointer
    address: Index


def typical_bytes(access: Load | Store) -> int:
    dtype = access.dtype if isinstance(access, Load) else access.target.dtype
    return hint(volume(access.axes)) * dtype.itemsize


def _streams(accesses: Iterable[Node | Store], axis: Axis, least_bytes: int) -> list[Stream]:
    """The large, contiguous accesses. Of those that differ by a constant, as in a stencil, the foremost."""
    found: dict[Stream, int] = {}
    for access in accesses:
        if not isinstance(access, Load | Store) or stride_along(access.address, axis) != 1:
            continue
        is_known_early = not any(isinstance(x, Reduce | Scan | Require) for x in walk([access.address]))
        if is_known_early and typical_bytes(access) >= least_bytes:
            offset = dict(terms(access.address)).get((), 0)
            key = Stream(access.source if isinstance(access, Load) else access.target, access.address - offset)
            found[key] = max(offset, found.get(key, offset))
    return [Stream(pointer, address + offset) for (pointer, address), offset in found.items()]


def _rows_later(stream: Stream, rows: Axis, count: int) -> Stream:
    """An index that is read from memory must be read inside its buffer; the prefetch itself may stray."""
    is_affine = stride_along(stream.address, rows) is not None
    later = rows + count if is_affine else smaller(rows + count, rows.extent - 1)
    address = substitute(stream.address, {rows: later})
    return Stream(stream.pointer, total(product([n, *map(_unchecked, atoms)]) for atoms, n in terms(address)))


def _unchecked(atom: Any) -> Any:
    """Without the stand-in for a bad index. The fewer instructions a row takes, the more misses overlap."""
    match atom:
        case Indirect(value=Apply(Op.WHERE, (_, Load() as index, Const()))):
            return Indirect(index, atom.bound)
    return atom


def next_row(kernel: Kernel, axis: Axis) -> list[Stream]:
    """What to fetch in a row's second sweep, which leaves memory idle: the input of the next row."""
    rows = kernel.outer[-1:] if kernel.serial is None else (kernel.serial,)
    if not rows or (kernel.limit is not None and any(isinstance(node, Indirect) for node in kernel.nodes)):
        return []
    return [
        _rows_later(stream, rows[0], 1)
        for stream in _streams(kernel.nodes, axis, tuning.CACHED_BYTES)
        if isinstance(stream.address, Node) and rows[0] in stream.address.axes
        if hint(volume(kernel.inner)) * stream.pointer.dtype.itemsize <= tuning.LONGEST_PREFETCHED_ROW
    ]


def next_tile(
    kernel: Kernel, axis: Axis, across: Axis, starts: Mapping[Axis, Index], sides: Mapping[Axis, int]
) -> list[Stream]:
    """What to fetch in a tile of a transposition: the next one, whose short runs are all far apart."""
    accesses: list[Node | Store] = [*kernel.nodes, *kernel.stores]
    mirrored = {axis: starts[axis] + across - starts[across], across: starts[across] + axis - starts[axis]}
    tiled = [other for other in kernel.outer if other in (axis, across)]
    last = ([other for other in tiled if sides[other] != other.extent] or tiled)[-1]  # along which the next tile lies
    return [
        Stream(stream.pointer, substitute(stream.address + sides[last] * step, turn))
        for along, turn, least_bytes in (
            (axis, {}, 2 * tuning.CACHED_BYTES),
            (across, mirrored, tuning.SQUARE_TILE_BYTES),
        )
        for stream in _streams(accesses, along, least_bytes)
        if (step := stride_along(stream.address, last)) is not None
        if not any(isinstance(node, Indirect) for node in walk([stream.address]))
    ]


def next_runs(kernel: Kernel, axis: Axis) -> list[Stream]:
    """What to fetch along an outer `axis`: where runs are short and far apart, one that is a few runs ahead."""
    if kernel.limit is not None and not isinstance(kernel.limit, Indirect):
        return []  # the positions past an uneven block do not exist, unlike those that a mask hides
    found = []
    distant = _streams(kernel.nodes, axis, tuning.UNCACHED_BYTES)
    for stream in _streams([*kernel.nodes, *kernel.stores], axis, tuning.CACHED_BYTES):
        itemsize, length = stream.pointer.dtype.itemsize, max(hint(axis.extent), 1)
        others = kernel.inner or [other for other in kernel.outer if other is not axis]
        moving = [other for other in others if stride_along(stream.address, other) != 0]
        if moving and length * itemsize <= tuning.PREFETCH_BYTES:
            stride = stride_along(stream.address, moving[-1])
            if stride is None or hint(stride) > 4 * length:
                ahead = tuning.PREFETCH_BYTES * (2 if stride is None else 1)  # a gathered row may also miss the TLB
                found.append(_rows_later(stream, moving[-1], ahead // (length * itemsize)))
        elif stream in distant and not kernel.inner:
            found.append(Stream(stream.pointer, stream.address + tuning.PREFETCH_BYTES // itemsize))
    return found
