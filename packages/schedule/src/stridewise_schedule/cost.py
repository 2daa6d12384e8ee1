"""The one measure of cost: bytes moved, with work and launches converted to bytes."""

import math
from collections.abc import Iterable

from stridewise_ir import Apply, Axis, FloorDiv, Indirect, Load, Mod, Node, Require, hint

_DIVISION = 6
GATHER_WORK = 4


def size(axes: Iterable[Axis]) -> int:
    """A typical number of positions."""
    return math.prod(max(hint(axis.extent), 1) for axis in axes)


def work(nodes: Iterable[Node]) -> int:
    """About how many vector instructions one evaluation takes."""
    total = 0
    for node in nodes:
        if isinstance(node, Apply):
            total += node.op.cost * (2 if node.dtype.itemsize == 8 else 1)
        elif isinstance(node, FloorDiv | Mod) and node.axes:
            total += _DIVISION
        elif isinstance(node, Indirect):
            total += GATHER_WORK
        elif isinstance(node, Load | Require):
            total += 1
    return total


def bytes_read(nodes: Iterable[Node]) -> int:
    """What the loads fetch in all. Several loads from one buffer share its cache lines."""
    fetched: dict[object, int] = {}
    for node in nodes:
        if isinstance(node, Load):
            buffer = node.source.buffer  # type: ignore[union-attr]
            fetched[buffer] = min(fetched.get(buffer, 0) + size(node.axes) * node.dtype.itemsize, hint(buffer.nbytes))
    return sum(fetched.values())
