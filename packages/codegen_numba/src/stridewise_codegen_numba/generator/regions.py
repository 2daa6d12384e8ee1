"""Finds the stretches of the vector axis on which pads, cats and stencils need no masks."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from stridewise_codegen_numba import tuning
from stridewise_ir import (
    FALSE,
    TRUE,
    Axis,
    Expr,
    Index,
    Indirect,
    Load,
    Max,
    Min,
    Mod,
    Node,
    NonNegative,
    Require,
    Store,
    hint,
    is_nonnegative,
    larger,
    rewrite_stores,
    roots_of,
    smaller,
    stride_along,
    substitute,
    walk,
)

_PROBES = (0.125, 0.375, 0.625, 0.875)


@dataclass(frozen=True)
class Region:
    """From `start` to `stop` along the axis, `stores` do what the original ones do. It may be empty."""

    start: Index
    stop: Index
    typical_length: int
    stores: tuple[Store, ...]


def find_regions(
    stores: Sequence[Store], axis: Axis, inside: Collection[Axis], settled: Collection[Node], shortest: int
) -> list[Region]:
    """Disjoint regions in order. `inside` are axes looped within a vector; `settled` nodes are left alone."""
    nodes = [node for node in walk(roots_of(stores), settled.__contains__) if node not in settled]
    accesses: list[Load | Store] = [*stores, *(node for node in nodes if isinstance(node, Load))]
    is_stencil = sum(access.mask is not None for access in accesses) >= tuning.STENCIL_LOADS
    if not is_stencil and not any(_is_irregular(access, axis) for access in accesses):
        return []
    regions, reached = [], 0
    for share in _PROBES:
        if (position := int(share * hint(axis.extent))) < reached:
            continue
        probe = _Probe(axis, position, inside, is_stencil)
        simpler = rewrite_stores(stores, {node: node for node in settled}, probe.decide)
        first, reached = _typical(probe.start), _typical(probe.stop)
        # On a short line, a stencil's edges would take as many steps as the whole does, with masks that vary.
        is_short_line = (
            is_stencil and isinstance(axis.extent, int) and reached - first < axis.extent <= tuning.SHORT_STENCIL_LINE
        )
        # A check that no longer varies would be made before the loop, and so even where the region is empty.
        checks = (
            node
            for node in walk(roots_of(simpler), settled.__contains__)
            if isinstance(node, Require) and axis not in node.axes
        )
        hoists_check = any(node not in nodes and node not in settled for node in checks)
        if probe.decided and reached - first >= shortest and not (is_short_line or hoists_check):
            regions.append(Region(probe.start, probe.stop, reached - first, simpler))
    return regions


def _is_irregular(access: Load | Store, axis: Axis) -> bool:
    masked = access.mask is not None and axis in access.mask.axes
    return masked or stride_along(access.address, axis) is None


def _at(index: Index, axes: Iterable[Axis], share: float) -> int:
    return hint(substitute(index, {axis: int(share * hint(axis.extent)) for axis in axes}))


def _typical(index: Index) -> int:
    return index if isinstance(index, int) else _at(index, index.axes, 0.5)


class _Probe:
    """Decides each test as it falls at one typical position, and narrows the region to where that holds."""

    def __init__(self, axis: Axis, position: int, inside: Collection[Axis], is_stencil: bool) -> None:
        self.axis, self.position, self.inside, self.is_stencil = axis, position, inside, is_stencil
        self.start: Index = 0
        self.stop: Index = axis.extent
        self.decided = False

    def decide(self, node: Node) -> Any:
        outcomes: tuple[Expr, Expr] | tuple[Index, Index]
        match node:
            case NonNegative():
                test, outcomes = node.index, (TRUE, FALSE)
            case Min() | Max() if self.axis in node.axes:
                test = node.right - node.left if isinstance(node, Min) else node.left - node.right
                outcomes = node.left, node.right
            case Mod() if self.axis in node.axes and _wraps_once(node):
                test, outcomes = node.right - 1 - node.left, (node.left, node.left - node.right)
            case _:
                return node
        if self._assume(test):
            return outcomes[0]
        return outcomes[1] if self._assume(-1 - test) else node

    def _assume(self, test: Index) -> bool:
        """Narrow the region to where `test >= 0`, if that holds at the probe."""
        if isinstance(test, int) or any(isinstance(node, Indirect) for node in walk([test])):
            return False
        axes = self.axis, *self.inside
        strides = {axis: stride for axis in axes if isinstance(stride := stride_along(test, axis), int)}
        if len(strides) < len(axes):
            return False
        worst = {axis: axis.extent - 1 if strides[axis] < 0 else 0 for axis in self.inside}
        stride, offset = strides[self.axis], substitute(test, {**worst, self.axis: 0})
        if stride == 0:
            # A border of another axis: on the rare rows that are on it, the region is empty.
            others = offset.axes if isinstance(offset, Node) else ()
            if not self.is_stencil or any(_at(offset, others, share) < 0 for share in (0.25, 0.75)):
                return False
            self.stop = smaller(self.stop, self.axis.extent * (offset + 1))
        elif stride * self.position + _typical(offset) < 0:
            return False
        elif stride > 0:
            self.start = larger(self.start, (stride - 1 - offset) // stride)
        else:
            self.stop = smaller(self.stop, offset // -stride + 1)
        self.decided = True
        return True


def _wraps_once(node: Mod) -> bool:
    return is_nonnegative(node.left) and is_nonnegative(2 * node.right - 1 - node.left)
