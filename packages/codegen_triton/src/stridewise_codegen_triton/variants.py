"""The versions of a kernel: fast ones that assume things of a call, and last one that assumes nothing."""

from dataclasses import dataclass

from stridewise_ir import (
    FloorDiv,
    Index,
    IndexValue,
    Max,
    Min,
    Mod,
    NonNegative,
    Pointer,
    Symbol,
    is_nonnegative,
    product,
    size_bound,
    stride_along,
    substitute,
    terms,
    total,
    value_range,
    walk,
)

from . import tuning
from .nest import GridNest, Pattern
from .tiling import Tiling, choose_tiling

NARROW_LIMIT = 2**31 - 2**20
"""Below this an index fits 32 bits, with room for the lanes past the end of a tile."""


@dataclass(frozen=True)
class Variant:
    tiling: Tiling
    narrow: bool
    """Indices have 32 bits."""
    aligned: tuple[Pointer, ...] = ()
    """These are multiples of 16 bytes."""
    multiples: tuple[Symbol, ...] = ()
    """These are multiples of the nest's vector."""
    limits: tuple[tuple[Index, int], ...] = ()
    """Each size is at most the number beside it."""
    phase: Index = 0
    """If the tiling peels: the address of column 0, in the access whose alignment it follows."""


def variants_of(nest: GridNest, multiprocessors: int) -> list[Variant]:
    """A call runs the first whose assumptions hold."""
    narrow, unproved = index_limits(nest)
    general = Variant(choose_tiling(nest, multiprocessors, False, False), narrow and not unproved)
    if value_range(nest.size)[1] < tuning.FEWEST_FOR_VECTORS or nest.form is Pattern.ORDERED:
        return [general]
    aligned = _vector_pointers(nest)

    def assuming(multiples: tuple[Symbol, ...], may_hold: bool) -> Variant:
        phase = _ragged_phase(nest, multiples)
        tiling = choose_tiling(nest, multiprocessors, may_hold, phase is not None)
        limits = unproved if narrow else ()
        if not (tiling.loops or nest.is_pointwise or isinstance(nest.columns.extent, int)):
            limits += ((nest.columns.extent, tiling.width),)
        return Variant(tiling, narrow, aligned, multiples, limits, phase if phase is not None else 0)

    sizes = walk([nest.columns.extent, *(access.address for access in nest.accesses)])
    even = tuple(size for size in sizes if isinstance(size, Symbol) and size.hint % nest.vector == 0)
    return list(dict.fromkeys([assuming(even, True), assuming((), False), general]))


def index_limits(nest: GridNest) -> tuple[bool, tuple[tuple[Index, int], ...]]:
    """Whether indices can fit 32 bits, and the limits on sizes under which they do."""
    reaches = _reaches(nest)
    unproved = tuple((size, NARROW_LIMIT) for size in reaches or () if value_range(size)[1] > NARROW_LIMIT)
    return reaches is not None and all(value_range(size)[0] <= NARROW_LIMIT for size, _ in unproved), unproved


def is_multiple(index: Index, unit: int, multiples: tuple[Symbol, ...]) -> bool:
    """Whether `unit` is proved to divide `index`, given that it divides `multiples`."""
    return bool(substitute(index, {symbol: unit * symbol for symbol in multiples}) % unit == 0)


def comparison(nest: GridNest, index: Index) -> tuple[Index, str, Index]:
    """`index >= 0` as `rising >= bound` or `rising < bound`, which Triton sees to be constant over a vector."""
    for axis in (nest.columns, nest.rows):
        moving = [(atoms, n) for atoms, n in terms(index) if any(axis in atom.axes for atom in atoms)]
        if moving:
            part = total(product([factor, *atoms]) for atoms, factor in moving)
            return (part, ">=", part - index) if moving[-1][1] > 0 else (-part, "<", index - part + 1)
    return index, ">=", 0


def _vector_pointers(nest: GridNest) -> tuple[Pointer, ...]:
    """The pointers whose alignment matters: a misaligned scalar must not slow a whole kernel."""
    tiled = {nest.rows} if nest.form is Pattern.COLUMNS else {nest.columns}
    if nest.form is Pattern.TRANSPOSED:
        tiled.add(nest.rows)
    walking = {
        access.pointer
        for access in nest.accesses
        if any(stride_along(access.address, axis) in (1, None) for axis in tiled)
    }
    return tuple(pointer for pointer in nest.kernel.pointers if pointer in walking)


def _ragged_phase(nest: GridNest, multiples: tuple[Symbol, ...]) -> Index | None:
    """Where rows start in the last contiguous access, if they do not start and stop at whole vectors."""
    contiguous = [access for access in nest.streams if stride_along(access.address, nest.columns) == 1]
    if not contiguous:
        return None
    start = contiguous[-1].address - nest.columns
    whole = all(is_multiple(end, nest.vector, multiples) for end in (start, nest.column_stop))
    return None if whole else start


def _reaches(nest: GridNest) -> list[Index] | None:
    """Sizes that bound every index whose value matters, or None. Sums and products may wrap on the way."""
    indices = [access.address for access in nest.accesses] + [nest.row_stop, nest.column_stop]
    indices += [axis.extent for axis in (*nest.grid, nest.rows, nest.columns)]
    for node in dict.fromkeys(nest.nodes + walk(indices)):
        if isinstance(node, IndexValue):
            indices.append(node.index)
        elif isinstance(node, NonNegative):
            left, _, right = comparison(nest, node.index)
            indices += [left, right]
        elif isinstance(node, FloorDiv | Mod | Min | Max):
            indices += [node.left, node.right]
    found: list[Index] = []
    for index in dict.fromkeys(indices):
        if any(abs(factor) > NARROW_LIMIT for _, factor in terms(index)):
            return None
        low, high = value_range(index)
        if low >= -NARROW_LIMIT and high <= NARROW_LIMIT:
            continue
        least, most = size_bound(index, False), size_bound(index, True)
        if least is None or most is None:
            return None
        for size in (most, -least):
            if not any(is_nonnegative(other - size) for other in found):
                found = [other for other in found if not is_nonnegative(size - other)] + [size]
    return found
