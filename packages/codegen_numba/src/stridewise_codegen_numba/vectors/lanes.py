"""Making vectors, and moving or combining numbers across their lanes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from stridewise_codegen_numba.vectors.arithmetic import add, cast, maximum, minimum, where
from stridewise_codegen_numba.vectors.extension import primitive
from stridewise_codegen_numba.vectors.values import Code, Element, Value, boolean, int32, int64

Combine = Callable[[Value, Value], Value]


@primitive
def full(number: Value, element: Element, lanes: int = 1) -> Value:
    """A number in every lane."""
    return cast(number, element).widen(lanes)


@primitive
def splat(x: Value, lanes: int) -> Value:
    """A scalar in every lane. A vector of that many lanes stays as it is."""
    return replace(x, plain=False).widen(lanes)


@primitive
def iota(code: Code, element: Element, lanes: int) -> Value:
    """0, 1, 2 and so on."""
    return code.integers(range(lanes), element)


@primitive
def first_lanes(count: Value, lanes: int) -> Value:
    """A mask of the first `count` lanes."""
    if count.known is not None:
        return count.code.integers([int(lane < count.known) for lane in range(lanes)], boolean)
    return iota(count.code, int32, lanes) < minimum(lanes, maximum(0, item(count)))


@primitive
def lane(x: Value, position: Value) -> Value:
    """One lane, as a scalar."""
    return x if x.lanes == 1 else Value(x.code, x.builder.extract_element(x.llvm, position.llvm), x.element)


@primitive
def item(x: Value) -> Value:
    """An integer or boolean scalar as a plain number, for addresses and conditions."""
    return replace(x if x.element == boolean else x.convert(int64), plain=True)


@primitive
def any_lane(mask: Value) -> Value:
    """Whether a lane is true, as a plain boolean."""
    return item(mask.view(Element("bits", "unsigned", mask.lanes)) != 0)


def except_where(is_rare: Value, rare: Callable[[], Value], usual: Value) -> Value:
    """A selection that computes `rare` only if a lane takes it."""
    builder, is_needed = usual.builder, any_lane(is_rare)
    before = builder.block
    with builder.if_then(is_needed.llvm, likely=False):
        mixed = where(is_rare, rare(), usual)
        after = builder.block
    result = builder.phi(usual.llvm.type)
    result.add_incoming(usual.llvm, before)
    result.add_incoming(mixed.llvm, after)
    return usual.like(result)


@primitive
def part(x: Value, start: int, lanes: int, step: int = 1) -> Value:
    """`lanes` lanes, `step` apart, from `start` on."""
    return x.shuffle([start + step * position for position in range(lanes)])


@primitive
def join(*parts: Value) -> Value:
    """Vectors of one type and width, end to end."""
    lanes, level = parts[0].lanes * len(parts), list(parts)
    while len(level) > 1:
        pairs = zip(level[::2], [*level[1::2], level[-1]], strict=False)
        level = [low.shuffle(range(2 * low.lanes), high) for low, high in pairs]
    return level[0] if level[0].lanes == lanes else part(level[0], 0, lanes)


@primitive
def interleave(*parts: Value) -> Value:
    """The first lane of each vector, then the second of each, and so on."""
    lanes = parts[0].lanes
    if lanes * parts[0].element.size > parts[0].code.machine.vector_bytes:  # LLVM shuffles whole registers best
        return join(*(interleave(*(part(x, start, lanes // 2) for x in parts)) for start in (0, lanes // 2)))
    return join(*parts).shuffle([number * lanes + lane for lane in range(lanes) for number in range(len(parts))])


@primitive
def fold(x: Value, combine: Combine, lanes: int = 1) -> Value:
    """Combine the two halves of a vector until `lanes` lanes are left. Widths are powers of two."""
    while x.lanes > lanes:
        half = x.lanes // 2
        x = combine(part(x, 0, half), part(x, half, half))
    return x


@primitive
def scan(x: Value, combine: Combine) -> Value:
    """Each lane combined with all the lanes before it."""
    block = 1
    while block < x.lanes:
        # The upper half of each pair of blocks takes in the last lane of the lower half.
        below = [(position & -2 * block) + block - 1 for position in range(x.lanes)]
        if combine is add and block < 4:  # shuffling zeros in is free, and spares a blend
            picks = [last if position & block else x.lanes for position, last in enumerate(below)]
            x = x.shuffle(picks, x.code.constant(0, x.element, x.lanes)) + x
        else:
            picks = [position + (x.lanes if position & block else 0) for position in range(x.lanes)]
            x = x.shuffle(picks, combine(x.shuffle(below), x))
        block *= 2
    return x


def transposed(rows: list[Value]) -> list[Value]:
    """The columns of a square, or of several side by side. Each round swaps a bit of the row with that of the lane."""
    rows, size, lanes = list(rows), len(rows), rows[0].lanes
    bit = size // 2
    while bit:
        low = [lanes + position - bit if position & bit else position for position in range(lanes)]
        high = [lanes + position if position & bit else position + bit for position in range(lanes)]
        for row in range(size):
            if not row & bit:
                a, b = rows[row], rows[row + bit]
                rows[row], rows[row + bit] = a.shuffle(low, b), a.shuffle(high, b)
        bit //= 2
    return rows
