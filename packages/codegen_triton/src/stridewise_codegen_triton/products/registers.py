"""Writes what one thread computes of a product's operands: wide loads, and 16-bit floats two to a register.

Each tensor here has one element for each thread of the program, so the code reads as one thread's.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from stridewise_ir import (
    Apply,
    Axis,
    Const,
    DType,
    Expr,
    Index,
    Load,
    Node,
    Op,
    Pointer,
    Store,
    const,
    terms,
    walk,
)

from ..nest import VECTOR_BYTES, GridNest
from ..operators import type_name
from ..values import Piece, Setting, Values
from ..variants import Variant

_WORD_BYTES = 4
_ARITHMETIC = {Op.ADD: "add", Op.SUB: "subtract", Op.MUL: "multiply"}


@dataclass(frozen=True)
class Vector:
    """Whole words of memory that one instruction loads."""

    pointer: Pointer
    address: Index
    words: int
    mask: Expr | None


@dataclass(frozen=True)
class _Field:
    """An integer that is `offset` plus some bits of a loaded element, after those in `flipped` are inverted."""

    element: Load
    shift: int
    bits: int
    flipped: int = 0
    offset: int = 0

    @property
    def bounds(self) -> tuple[int, int]:
        return self.offset, self.offset + (1 << self.bits) - 1


def vectors_in(roots: Iterable[Expr], aligned: Collection[Pointer]) -> dict[Load, tuple[Vector, int]]:
    """For each load that has neighbours to share an instruction with: their vector, and its first bit there."""
    runs: defaultdict[tuple[Pointer, Index, Expr | None], dict[int, Load]] = defaultdict(dict)
    for node in walk(roots):
        if isinstance(node, Load) and node.source in aligned and node.dtype.bits <= 32:
            assert isinstance(node.source, Pointer)
            constant = sum(factor for atoms, factor in terms(node.address) if not atoms)
            runs[node.source, node.address - constant, node.mask][constant] = node
    found: dict[Load, tuple[Vector, int]] = {}
    for (pointer, base, mask), elements in runs.items():
        for nbytes in VECTOR_BYTES, VECTOR_BYTES // 2, _WORD_BYTES:
            count = nbytes // pointer.dtype.itemsize
            for start in (at for at in elements if at % count == 0 and base % count == 0):
                members = [elements.get(start + n) for n in range(count)]
                if all(x is not None and x not in found for x in members):
                    vector = Vector(pointer, base + start, nbytes // _WORD_BYTES, mask)
                    found |= {x: (vector, n * pointer.dtype.bits) for n, x in enumerate(members) if x is not None}
    return found


class Registers(Values):
    """The values of `elements`, which are 16-bit floats."""

    def __init__(self, outer: Values, threads: int, elements: Sequence[Expr], setting: Setting) -> None:
        stores = tuple(Store(Pointer(0, x.dtype), (0,), x) for x in elements)
        nest: GridNest = replace(outer.nest, rows=Axis(-1, 1), columns=Axis(-2, 1), stores=stores)
        variant: Variant = outer.variant
        super().__init__(nest, variant, setting)
        self.continue_after(outer)
        self.vectors = vectors_in(elements, variant.aligned)
        self._threads = threads
        self._words: dict[Vector, str] = {}
        self._pairs: dict[tuple[object, ...], str] = {}

    def broadcast(self, text: str, axes: frozenset[Axis], piece: Piece | None, rows: bool = True) -> str:
        return f"tl.broadcast_to({text}, [{self._threads}])"

    def load(self, vector: Vector, streamed: bool = False) -> str:
        """The name of its tuple of words. What is `streamed` is read once, and soon leaves the nearest cache."""
        if vector not in self._words:
            offset = self.operand(vector.address)
            if vector.mask is not None:  # any words will do there
                offset = f"tl.where({self.text(vector.mask)}, {offset}, 0)"
            address = f"{vector.pointer} + {offset}"
            self._words[vector] = self.name("words", f"sw.load_words({address}, {vector.words}, {streamed})")
        return self._words[vector]

    def place_of(self, element: Load) -> tuple[str, int]:
        """A uint32 that holds the element, and where."""
        if element not in self.vectors:
            unsigned = f"tl.uint{element.dtype.bits}"
            return self._once("word", f"{self.operand(element)}.to({unsigned}, bitcast=True).to(tl.uint32)"), 0
        vector, bit = self.vectors[element]
        return f"{self.load(vector)}[{bit // 32}]", bit % 32

    def _compute(self, node: Node, piece: Piece | None) -> str:
        match node:
            case Load() if node in self.vectors:
                word, shift = self.place_of(node)
                bits = f"({word} >> {shift}).to(tl.uint{node.dtype.bits})"
                is_bool = node.dtype is DType.BOOL
                return self.name(
                    "x", f"{bits} != 0" if is_bool else f"{bits}.to({type_name(node.dtype)}, bitcast=True)"
                )
            case Apply(op=Op.CAST, dtype=DType.FLOAT32, args=(source,)) if (
                (field := _field(source)) and field.bits <= 16 and abs(field.offset) < 1 << 16
            ):
                # The instruction that converts integers is four times slower than these two.
                word, at = self.place_of(field.element)
                mask, pattern = (1 << field.bits) - 1, 0x4B000000 | field.flipped
                bits = f"sw.mask_and_flip({word} >> {at + field.shift}, {mask:#x}, {pattern:#x})"
                return self.name("v", f"{bits}.to(tl.float32, bitcast=True) - {float((1 << 23) - field.offset)}")
        return super()._compute(node, piece)

    def _once(self, prefix: str, text: str) -> str:
        if (text,) not in self._pairs:
            self._pairs[text,] = self.name(prefix, text)
        return self._pairs[text,]

    # Pairs

    def pair(self, low: Expr, high: Expr) -> str:
        """A uint32 that holds both. Each operation rounds as it does in float32 with a cast after it."""
        if (low, high) not in self._pairs:
            self._pairs[low, high] = self._pair(low, high)
        return self._pairs[low, high]

    def _pair(self, low: Expr, high: Expr) -> str:
        kind = type_name(low.dtype)
        if isinstance(low, Const) and isinstance(high, Const):
            return _constant(_bits_of(low) | _bits_of(high) << 16)
        if isinstance(low, Load) and isinstance(high, Load):
            return self._side_by_side(self.place_of(low), self.place_of(high), 16)
        first, second = _small_integer(low), _small_integer(high)
        if (
            first
            and second
            and (first.bits, first.flipped, first.offset) == (second.bits, second.flipped, second.offset)
        ):
            return self._integers(first, second, low.dtype)
        left, right = _arithmetic(low), _arithmetic(high)
        if left and right and left[0] is right[0]:
            a, b = (self.pair(x, y) for x, y in zip(left[1], right[1]))
            return self._once("pair", f"sw.{_ARITHMETIC[left[0]]}_pairs({a}, {b}, {kind})")
        wide = (self.text(_unrounded(x)) for x in (low, high))
        return self._once("pair", f"sw.round_pair({', '.join(wide)}, {kind})")

    def _side_by_side(self, low: tuple[str, int], high: tuple[str, int], bits: int) -> str:
        """A word whose halves begin with so many bits from these two places."""
        if low[1] % 16 != high[1] % 16 or low[1] % 16 + bits > 16:  # a field may lie across the middle of its word
            low, high = ((self._once("word", f"{word} >> {shift}"), 0) for word, shift in (low, high))
        word = low[0]
        if (high[0], low[1] // 16, high[1] // 16) != (word, 0, 1):
            choice = (0x32 if low[1] >= 16 else 0x10) | (0x7600 if high[1] >= 16 else 0x5400)
            word = self._once("word", f"sw.pick_bytes({low[0]}, {high[0]}, {choice:#x})")
        return self._once("word", f"{word} >> {low[1] % 16}") if low[1] % 16 else word

    def _integers(self, low: _Field, high: _Field, dtype: DType) -> str:
        """Small integers become floats by taking the place of the fraction of a power of two."""
        first, second = ((word, at + x.shift) for x in (low, high) for word, at in [self.place_of(x.element)])
        word, kind, power = self._side_by_side(first, second, low.bits), type_name(dtype), 1 << dtype.fraction_bits

        def over_power(mask: int, flipped: int) -> str:
            pattern = _bits_of(const(power, dtype)) | flipped & mask
            return f"sw.mask_and_flip({word}, {mask * 0x10001:#x}, {pattern * 0x10001:#x})"

        def both(number: int) -> str:
            return self.pair(const(number, dtype), const(number, dtype))

        fraction = over_power(min(1 << low.bits, power) - 1, low.flipped)
        if low.bits <= dtype.fraction_bits:
            return self.name("pair", f"sw.subtract_pairs({fraction}, {both(power - low.offset)}, {kind})")
        # The top bit of a byte falls on the lowest of bfloat16's exponent, and so doubles the power.
        signed = self.name("pair", f"sw.subtract_pairs({fraction}, {over_power(power, ~low.flipped)}, {kind})")
        if low.offset == -power:
            return signed
        return self.name("pair", f"sw.add_pairs({signed}, {both(low.offset + power)}, {kind})")


def first_field(element: Expr) -> tuple[Load, int] | None:
    """The narrowest bits that an element is made from, which decide the element that it pairs with most cheaply."""
    fields = [field for node in walk([element]) if isinstance(node, Expr) and (field := _field(node))]
    narrowest = min(fields, key=lambda field: field.bits, default=None)
    return None if narrowest is None else (narrowest.element, narrowest.shift)


def _constant(bits: int) -> str:
    return f"tl.full([], {bits:#x}, tl.uint32)"


def _bits_of(value: Const) -> int:
    return int(value.array.view("uint16"))


def _unrounded(value: Expr) -> Expr:
    return value.args[0] if isinstance(value, Apply) and value.op is Op.CAST else value.to(DType.FLOAT32)


def _arithmetic(value: Expr) -> tuple[Op, list[Expr]] | None:
    """The operator and the operands, if this is a sum or a product of two values of its own dtype."""
    match _unrounded(value):
        case Apply(op=Op.ADD | Op.SUB | Op.MUL as op, args=operands):
            narrow = [x.to(value.dtype) for x in operands]
            if all(x.to(DType.FLOAT32) is operand for x, operand in zip(narrow, operands)):
                return op, narrow
    return None


def _small_integer(value: Expr) -> _Field | None:
    """The field that a 16-bit float equals, if that dtype holds all its values and its bias exactly."""
    field = None
    match _unrounded(value):
        case Apply(op=Op.CAST, args=(Expr() as source,)) if source.dtype.is_integer:
            field = _field(source)
        case Apply(op=Op.ADD | Op.SUB as op, args=(left, Const() as right)) if float(right.value).is_integer():
            narrow = left.to(value.dtype)
            if narrow.to(DType.FLOAT32) is left and (field := _small_integer(narrow)):
                field = replace(field, offset=field.offset + int(right.value) * (1 if op is Op.ADD else -1))
    power = 1 << value.dtype.fraction_bits
    fits = field and field.bits <= 8 and -power <= field.offset <= 0
    return field if fits else None


def _field(value: Expr) -> _Field | None:
    """Masks, shifts, casts and constants that pick bits out of a loaded integer."""
    if not value.dtype.is_integer:
        return None
    match value:
        case Load() if value.dtype.bits <= 32:
            top = (1 << value.dtype.bits - 1) * value.dtype.is_signed
            return _Field(value, 0, value.dtype.bits, top, -top)
        case Apply(op=Op.CAST, args=(source,)) if field := _field(source):
            if value.dtype.bits <= field.bits and _is_plain(field):  # it keeps the low bits
                top = (1 << value.dtype.bits - 1) * value.dtype.is_signed
                return _Field(field.element, field.shift, value.dtype.bits, top, -top)
            return _unless_wrapped(field, value.dtype)
        case Apply(op=Op.SHR, args=(Apply(op=Op.SHL, args=(source, Const() as up)), Const() as down)):
            field, width = _field(source), value.dtype.bits - int(down.value)
            low = int(down.value - up.value)
            if field and _is_plain(field) and low >= 0 and width > 0 and low + width <= field.bits:
                top = (1 << width - 1) * value.dtype.is_signed
                return _Field(field.element, field.shift + low, width, top, -top)
        case Apply(op=op, args=(source, Const() as number)) if field := _field(source):
            return _with_constant(field, op, int(number.value), value.dtype)
    return None


def _with_constant(field: _Field, op: Op, number: int, dtype: DType) -> _Field | None:
    if op in (Op.ADD, Op.SUB):
        return _unless_wrapped(replace(field, offset=field.offset + (number if op is Op.ADD else -number)), dtype)
    if op is Op.SHR and _is_plain(field) and 0 <= number < field.bits:
        return _Field(
            field.element, field.shift + number, field.bits - number, field.flipped >> number, field.offset >> number
        )
    if op is Op.AND and _is_plain(field) and number > 0 and number & (number + 1) == 0:
        if number.bit_length() <= field.bits:
            return _Field(field.element, field.shift, number.bit_length())
        return field if field.offset == 0 else None
    if op is Op.XOR and field.offset == 0 and 0 <= number < 1 << field.bits:
        return replace(field, flipped=field.flipped ^ number)
    return None


def _is_plain(field: _Field) -> bool:
    """Whether its low bits, in two's complement, are those in memory."""
    top = 1 << field.bits - 1
    return (field.flipped, field.offset) in ((0, 0), (top, -top))


def _unless_wrapped(field: _Field, dtype: DType) -> _Field | None:
    return field if dtype.lowest <= field.bounds[0] and field.bounds[1] <= dtype.highest else None
