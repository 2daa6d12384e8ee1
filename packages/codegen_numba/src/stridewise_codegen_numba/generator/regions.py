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


@dataclass(frozen=True)
class Interior:
    """On rows where `margin >= 0`, which is most, `stores` do what the original ones do, and `regions` hold."""

    margin: Index
    stores: tuple[Store, ...]
    regions: Sequence[Region] = ()
    """They are disjoint, and in order."""


def find_interior(
    stores: Sequence[Store], axis: Axis, inside: Collection[Axis], settled: Collection[Node], shortest: int
) -> Interior:
    """`inside` are axes looped within a vector; `settled` nodes are left alone."""
    nodes = [node for node in walk(roots_of(stores), settled.__contains__) if node not in settled]
    accesses: list[Load | Store] = [*stores, *(node for node in nodes if isinstance(node, Load))]
    is_stencil = sum(access.mask is not None for access in accesses) >= tuning.STENCIL_LOADS
    kept, rows = {node: node for node in settled}, _Probe(axis, None, inside)
    inner = rewrite_stores(stores, kept, rows.decide) if is_stencil else tuple(stores)
    if not is_stencil and not any(_is_irregular(access, axis) for access in accesses):
        return Interior(0, inner)
    regions, reached = [], 0
    for share in _PROBES:
        if (position := int(share * hint(axis.extent))) < reached:
            continue
        probe = _Probe(axis, position, inside)
        simpler = rewrite_stores(inner, kept, probe.decide)
        first, reached = _typical(probe.start), _typical(probe.stop)
        # On a short line, a stencil's edges would take as many steps as the whole does, with masks that vary.
        if is_stencil and isinstance(axis.extent, int) and reached - first < axis.extent <= tuning.SHORT_STENCIL_LINE:
            return Interior(0, tuple(stores))
        if probe.decided and reached - first >= shortest:
            regions.append(Region(probe.start, probe.stop, reached - first, simpler))
    return Interior(rows.margin, inner, regions)


def _is_irregular(access: Load | Store, axis: Axis) -> bool:
    masked = access.mask is not None and axis in access.mask.axes
    return masked or stride_along(access.address, axis) is None


def _at(index: Index, axes: Iterable[Axis], share: float) -> int:
    return hint(substitute(index, {axis: int(share * hint(axis.extent)) for axis in axes}))


def _typical(index: Index) -> int:
    return index if isinstance(index, int) else _at(index, index.axes, 0.5)


class _Probe:
    """Decides each test as it falls at one typical position, and narrows the region to where that holds.

    Without a position, it decides the tests that are the same all along the axis, and narrows the margin.
    """

    def __init__(self, axis: Axis, position: int | None, inside: Collection[Axis]) -> None:
        self.axis, self.position, self.inside = axis, position, inside
        self.start: Index = 0
        self.stop: Index = axis.extent
        self.margin: Index = 0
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
        if (stride == 0) != (self.position is None):
            return False
        if self.position is None:
            others = offset.axes if isinstance(offset, Node) else ()
            if any(_at(offset, others, share) < 0 for share in (0.25, 0.75)):
                return False
            self.margin = smaller(self.margin, offset) if self.decided else offset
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
