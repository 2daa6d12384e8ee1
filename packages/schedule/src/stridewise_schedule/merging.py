"""The legality rule: two nests become one if their loops line up and every shared element meets in one iteration."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from stridewise_ir import (
    Axis,
    Index,
    Load,
    Node,
    Reduce,
    Store,
    attention_problems,
    flatten,
    positions,
    rewrite_stores,
    roots_of,
    stride_along,
    unflatten,
    volume,
    walk,
)

from .cost import size
from .loops import refine, typical_stride
from .nests import Nest, buffer_of
from .usage import storages

_LARGEST_KERNEL = 400  # nodes
_MOST_BUFFERS = 32
_MOST_CONTRACTIONS = 12
_MOST_PIECES = 8

_Mapping = dict[Axis, Index]


class Refusal(str):
    """Why two nests stay apart, for people to read."""


def merge(first: Nest, second: Nest, crosswise: bool = False) -> Nest | Refusal:
    """One nest that does the work of `first` and then of `second`.

    `crosswise` joins a reduction over columns to one over rows, rather than like to like.
    """
    if first.scatters or second.scatters:
        return Refusal("a scatter must finish before its result is read, and start after its target is filled")
    siblings = are_siblings(first, second)
    if not siblings and any(
        a.is_anchored and (b.is_anchored or b.inner) for a, b in [(first, second), (second, first)]
    ):
        return Refusal("only pointwise work can follow a product in its kernel")
    if second.attends:
        return Refusal("attention takes in only the work on its scores, and on its results")
    if first.device != second.device:
        return Refusal("they run on different devices")
    buffers = {*first.reads, *first.writes, *second.reads, *second.writes}
    if len({*first.nodes, *second.nodes}) > _LARGEST_KERNEL or len(buffers) > _MOST_BUFFERS:
        return Refusal("the kernel would be too large")
    if not _written(first).isdisjoint(_written(second)):
        return Refusal("both write to one buffer")
    if not (_operands(first).isdisjoint(_written(second)) and _operands(second).isdisjoint(_written(first))):
        return Refusal("a product needs the whole of its operands")
    if siblings:
        return _side_by_side(first, second)
    if first.inner and second.inner and crosswise != (runs_down_columns(first) != runs_down_columns(second)):
        return Refusal("one reduces along rows and the other down columns")
    host = _host(first, second, crosswise)
    guest = second if host is first else first
    refusal = Refusal("their loops do not line up")
    for at in _alignments(guest, host, crosswise):
        inner = host.outer if crosswise else host.inner
        moved = guest.on_axes(host.inner if crosswise else host.outer, inner, at)
        both = (host, moved) if host is first else (moved, host)
        merged = _join(host, both[0].stores, both[1].stores)
        if isinstance(merged, Nest) and _loaded(merged) >= _loaded(first) + _loaded(second):
            merged = Refusal("they read their common operand in different orders")
        if isinstance(merged, Nest):
            return replace(merged, origins=tuple(dict.fromkeys(first.origins + second.origins)))
        refusal = merged
    return refusal


def shared_input(nest: Nest) -> object:
    """What contractions have in common if one kernel may hold them, or None if these must be alone."""
    if nest.placement is None or not nest.placement.shares or not nest.contractions:
        return None
    return nest.contractions[0].left, nest.outer[:2], nest.inner, nest.placement


def are_siblings(first: Nest, second: Nest) -> bool:
    return shared_input(first) is not None and shared_input(first) == shared_input(second)


def _side_by_side(first: Nest, second: Nest) -> Nest | Refusal:
    """Contractions of one input on one axis of columns. A wider one becomes several of the common width."""
    widths = [nest.outer[2].extent for nest in (first, second)]
    if widths[0] == widths[1]:
        width, counts = widths[0], [1, 1]
    elif isinstance(widths[0], int) and isinstance(widths[1], int):
        width = math.gcd(widths[0], widths[1])
        counts = [widths[0] // width, widths[1] // width]
    else:
        return Refusal("their loops do not line up")
    if counts[0] * len(first.contractions) + counts[1] * len(second.contractions) > _MOST_CONTRACTIONS:
        return Refusal("the kernel would be too large")
    column = Axis(first.outer[2].number, width)

    def pieces(nest: Nest, count: int) -> tuple[Store, ...]:
        places = ({nest.outer[2]: piece * width + positions([column])[0]} for piece in range(count))
        return tuple(store for at in places for store in rewrite_stores(nest.stores, at))

    origins = tuple(dict.fromkeys(first.origins + second.origins))
    host = replace(first, outer=(*first.outer[:2], column), origins=origins)
    return _join(host, pieces(first, counts[0]), pieces(second, counts[1]))


def is_small(nest: Nest, most_points: int) -> bool:
    points = volume(nest.outer)
    is_plain = not (nest.inner or nest.is_anchored or any(store.combine for store in nest.stores))
    return is_plain and isinstance(points, int) and 0 < points <= most_points


def merge_independent(first: Nest, second: Nest) -> Nest | None:
    """Two small nests in the loops of the smaller. The larger is cut into pieces of that size."""
    host, guest = sorted((first, second), key=lambda nest: size(nest.outer))
    points = size(host.outer)
    count, rest = divmod(size(guest.outer), points)
    buffers = {*first.reads, *first.writes, *second.reads, *second.writes}
    if rest or count > _MOST_PIECES or first.device != second.device or len(buffers) > _MOST_BUFFERS:
        return None
    if count > 1 and not _written(guest).isdisjoint(x for buffer in guest.reads for x in storages(buffer)):
        return None
    point = flatten(positions(host.outer), [axis.extent for axis in host.outer])
    places = (unflatten(piece * points + point, [axis.extent for axis in guest.outer]) for piece in range(count))
    pieces = tuple(store for at in places for store in rewrite_stores(guest.stores, dict(zip(guest.outer, at))))
    origins = tuple(dict.fromkeys(first.origins + second.origins))
    merged = refine(replace(host, stores=host.stores + pieces, origins=origins))
    return merged if len(merged.nodes) <= _LARGEST_KERNEL else None


def _loaded(nest: Nest) -> int:
    return sum(size(load.axes) for load in nest.fused_loads)


def _written(nest: Nest) -> set[object]:
    return {storage for buffer in nest.writes for storage in storages(buffer)}


def _operands(nest: Nest) -> set[object]:
    return {storage for buffer in nest.operands for storage in storages(buffer)}


def _host(first: Nest, second: Nest, crosswise: bool) -> Nest:
    """The nest whose loops are kept."""
    if crosswise:
        return second if runs_down_columns(first) else first
    return max(first, second, key=lambda nest: (nest.is_anchored, nest.scans, bool(nest.inner)))


def runs_down_columns(nest: Nest) -> bool:
    """Whether most of the bytes are reached with the smallest stride on an outer axis."""
    vote = 0
    for access in nest.accesses:
        outer, inner = (
            min(filter(None, (typical_stride(access.address, a) for a in axes)), default=0)
            for axes in (nest.outer, nest.inner)
        )
        if outer and inner and outer != inner:
            vote += size(_axes_of(access)) * (1 if outer < inner else -1)
    return vote > 0


def _axes_of(access: Load | Store) -> frozenset[Axis]:
    return frozenset() if isinstance(access.address, int) else access.address.axes


def _alignments(guest: Nest, host: Nest, crosswise: bool) -> Iterator[_Mapping]:
    """Ways to express the guest's axes by the host's, each suggested by a buffer that both touch."""
    ends: Sequence[Load | Store] = host.fused_accesses
    if host.attends:
        ends = [store for store in host.stores if host.attention.is_forward or store not in host.attention.other_stores]
    links = [(a, b) for a in guest.accesses for b in ends if buffer_of(a) is buffer_of(b)]
    links.sort(key=lambda link: -size(_axes_of(link[0])))
    dependences = [link for link in links if isinstance(link[0], Load) != isinstance(link[1], Load)]
    tried: list[_Mapping] = []
    for own, other in links[:3] + dependences[:3]:
        at = _align(guest, host, own, other, crosswise)
        if at is not None and at not in tried:
            tried.append(at)
            yield at


def _align(guest: Nest, host: Nest, own: Load | Store, other: Load | Store, crosswise: bool) -> _Mapping | None:
    def ordered(axes: Sequence[Axis], access: Load | Store) -> list[Axis]:
        # Axes that the access does not use keep their order, after the others.
        return sorted((a for a in axes if a.extent != 1), key=lambda a: -typical_stride(access.address, a))

    if guest.inner:
        outer, inner = (host.inner, host.outer) if crosswise else (host.outer, host.inner)
        pairs = [(guest.outer, outer), (guest.inner, inner)]
    elif host.attends:
        pairs = [(guest.outer, tuple(axis for axis in host.axes if axis in _axes_of(other)))]
    elif volume(guest.outer) == volume(host.axes) and not host.is_anchored:
        pairs = [(guest.outer, host.axes)]
    else:
        pairs = [(guest.outer, host.outer)]
    at: _Mapping = {}
    for mine, theirs in pairs:
        if volume(mine) != volume(theirs):
            return None
        mine, theirs = tuple(ordered(mine, own)), tuple(ordered(theirs, other))
        extents = [axis.extent for axis in theirs]
        at |= zip(mine, unflatten(flatten(theirs, extents), [axis.extent for axis in mine]))
    at |= {axis: 0 for axis in guest.axes if axis not in at}
    if guest.scans and (crosswise or len(host.inner) != 1):
        return None
    return at


def _join(host: Nest, earlier: tuple[Store, ...], later: tuple[Store, ...]) -> Nest | Refusal:
    nest = refine(replace(host, stores=earlier + later))
    earlier, later = nest.stores[: len(earlier)], nest.stores[len(earlier) :]
    known = {(store.target, store.address): store.value for store in earlier if store.mask is None}
    written = _written(replace(nest, stores=earlier))
    forwarded = {}
    for node in walk(roots_of(later)):
        if isinstance(node, Load) and not written.isdisjoint(storages(buffer_of(node))):
            if (node.source, node.address) not in known:
                return Refusal("an element is read in another iteration than the one that computes it")
            forwarded[node] = known[node.source, node.address]
    if forwarded:
        nest = replace(nest, stores=earlier + rewrite_stores(later, forwarded))
    places = {storage: (s.target, s.address) for s in nest.stores for storage in storages(buffer_of(s))}
    for load in nest.loads:
        if any(places.get(storage) not in (None, (load.source, load.address)) for storage in storages(buffer_of(load))):
            return Refusal("an element would be overwritten before another iteration reads it")
    if nest.attends:
        return (
            Refusal("the work after attention mixes its results") if any(attention_problems(nest.attention)) else nest
        )
    if nest.is_anchored and not _is_simple_epilogue(nest):
        return Refusal("the work after the product rearranges its result")
    if nest.has_columns and not _columns_finish_last(nest):
        return Refusal("a sum over all rows is needed by each of them")
    return nest


def _is_simple_epilogue(nest: Nest) -> bool:
    affine = nest.outer if nest.anchor else nest.outer[::2]
    return all(stride_along(access.address, axis) is not None for access in nest.fused_accesses for axis in affine)


def _columns_finish_last(nest: Nest) -> bool:
    late: set[Node] = set()
    for node in nest.nodes:
        if any(child in late for child in node.children):
            if isinstance(node, Reduce):
                return False
            late.add(node)
        elif isinstance(node, Reduce) and node.over == nest.outer:
            late.add(node)
    return all(store.axes.isdisjoint(nest.outer) for store in nest.stores if not late.isdisjoint(store.roots))
