"""The algebra of sizes and addresses: integer polynomials over atoms that know their own range.

An `Index` is a plain `int` wherever it can be. Operators simplify as they build, on proved ranges only, so equal
addresses tend to be identical objects. Division and modulo floor, and a divisor is positive wherever it is used.
A polynomial may wrap on the way to its value, but no rewrite makes the operand of a division outgrow 64 bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

from . import intervals
from .node import Node, walk

memoise = lru_cache(maxsize=1 << 15)
_UNKNOWN_HINT = 1024
_LARGEST_NARROW = 1 << 30
_LARGEST_SCALE = 1 << 16  # leaves 47 bits for a size, as many as an address has


class Symbolic(Node):
    """An index that is not a plain integer."""

    def __add__(self, other: Index) -> Index:
        return _add(self, other)

    def __mul__(self, other: Index) -> Index:
        return _multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return _multiply(self, -1)

    def __sub__(self, other: Index) -> Index:
        return _add(self, -other)

    def __rsub__(self, other: Index) -> Index:
        return _add(-self, other)

    def __floordiv__(self, other: Index) -> Index:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Index) -> Index:
        return _floordiv(other, self)

    def __mod__(self, other: Index) -> Index:
        return _mod(self, other)

    def __rmod__(self, other: Index) -> Index:
        return _mod(other, self)

    @cached_property
    def varies(self) -> bool:
        """Whether this may differ from element to element, unlike a size."""
        return isinstance(self, Axis | Indirect) or any(c.varies for c in self.children)  # type: ignore[attr-defined]


Index: TypeAlias = int | Symbolic
Monomial: TypeAlias = tuple[Symbolic, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Symbol(Symbolic):
    """An integer that the host knows at run time. `low` and `high` are inclusive, or None; `hint` is typical."""

    name: str
    low: int | None
    high: int | None
    hint: int

    def _ordered_by(self, fields: tuple[Any, ...]) -> tuple[Any, ...]:
        return fields[:3]  # so a program keeps its form under other hints


@dataclass(frozen=True, eq=False, repr=False)
class Axis(Symbolic):
    """A loop variable in `range(extent)`."""

    number: int
    extent: Index

    def _free_axes(self, below: frozenset[Any]) -> frozenset[Any]:
        return frozenset([self])


@dataclass(frozen=True, eq=False, repr=False)
class Indirect(Symbolic):
    """An int64 expression used as an index. Its builder has made sure that it is in `range(bound)`."""

    value: Any
    bound: Index

    def _operands(self) -> Iterable[object]:
        return self.value, self.bound

    def rebuild(self, new: Callable[[Any], Any]) -> Any:
        return new(self.value).as_index(new(self.bound))


@dataclass(frozen=True, eq=False, repr=False)
class _Binary(Symbolic):
    left: Index
    right: Index

    def _operands(self) -> Iterable[object]:
        return self.left, self.right

    def rebuild(self, new: Callable[[Any], Any]) -> Any:
        return _BUILDERS[type(self)](new(self.left), new(self.right))


class FloorDiv(_Binary):
    """Built by `//`."""


class Mod(_Binary):
    """Built by `%`."""


class Min(_Binary):
    """Built by `smaller`."""


class Max(_Binary):
    """Built by `larger`."""


@dataclass(frozen=True, eq=False, repr=False)
class Sum(Symbolic):
    """A polynomial: pairs of a product of atoms (empty for the constant) and its coefficient."""

    terms: tuple[tuple[Monomial, int], ...]

    def _operands(self) -> Iterable[object]:
        return dict.fromkeys(atom for atoms, _ in self.terms for atom in atoms)

    def rebuild(self, new: Callable[[Any], Any]) -> Any:
        return total(product([factor, *map(new, atoms)]) for atoms, factor in self.terms)


def terms(index: Index) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(index, Sum):
        return index.terms
    if isinstance(index, int):
        return (((), index),) if index else ()
    return (((index,), 1),)


def total(parts: Iterable[Index]) -> Index:
    collected: dict[Monomial, int] = {}
    for part in parts:
        for atoms, factor in terms(part):
            collected[atoms] = collected.get(atoms, 0) + factor
    return _polynomial(collected)


def product(factors: Iterable[Index]) -> Index:
    return math.prod(factors)


def smaller(a: Index, b: Index) -> Index:
    return a if is_nonnegative(b - a) else b if is_nonnegative(a - b) else Min(a, b)


def larger(a: Index, b: Index) -> Index:
    return b if is_nonnegative(b - a) else a if is_nonnegative(a - b) else Max(a, b)


@memoise
def hint(index: Index) -> int:
    """A typical value, for choices that affect speed alone. Axes count as their last position."""
    match index:
        case int():
            return index
        case Symbol():
            return index.hint
        case Axis(extent=stop) | Indirect(bound=stop):
            return hint(stop) - 1
        case Sum():
            return sum(factor * math.prod(map(hint, atoms)) for atoms, factor in index.terms)
        case FloorDiv() | Mod() if hint(index.right) <= 0:
            return _UNKNOWN_HINT
    assert isinstance(index, _Binary)
    return int(_BUILDERS[type(index)](hint(index.left), hint(index.right)))


# Building polynomials


def _polynomial(collected: dict[Monomial, int]) -> Index:
    live = [(atoms, factor) for atoms, factor in collected.items() if factor]
    if not live:
        return 0
    if len(live) == 1:
        atoms, factor = live[0]
        if not atoms:
            return factor
        if factor == 1 and len(atoms) == 1:
            return atoms[0]
    elif (joined := _rejoin_digits(dict(live))) is not None:
        return joined
    live.sort(key=lambda term: (not term[0], -abs(term[1]), [atom.digest for atom in term[0]]))
    return Sum(tuple(live))


def _rejoin_digits(live: dict[Monomial, int]) -> Index | None:
    """Undo a reshape: `n * (x // n) + x % n` is `x`, and `n * (x // n % m) + x % n` is `x % (n * m)`."""
    remainders = [(atom, atoms) for atoms in live for atom in atoms if isinstance(atom, Mod)]
    for low, atoms in remainders:
        scale = product([live[atoms], *_without(atoms, low)])
        # One division that is too large to build may be there already.
        quotients = [low.left // low.right, *(x // n for x, n, _, _ in _single_divisions(low.left, low.right))]
        candidates: list[tuple[Index, Index | None]] = [(quotient, None) for quotient in quotients]
        candidates += [(high, high.right) for high, _ in remainders if high.left in quotients]
        for high, base in candidates:
            upper = terms(scale * low.right * high)
            if upper and all(a != atoms and live.get(a) == factor for a, factor in upper):
                used = {atoms, *(a for a, _ in upper)}
                rest = _polynomial({a: factor for a, factor in live.items() if a not in used})
                return rest + scale * (low.left if base is None else low.left % (low.right * base))
    return None


def _without(atoms: Monomial, atom: Symbolic) -> Monomial:
    at = atoms.index(atom)
    return atoms[:at] + atoms[at + 1 :]


@memoise
def _add(a: Index, b: Index) -> Index:
    return total((a, b)) if isinstance(b, Symbolic | int) else NotImplemented


@memoise
def _multiply(a: Index, b: Index) -> Index:
    if not isinstance(b, Symbolic | int):
        return NotImplemented
    collected: dict[Monomial, int] = {}
    for left, x in terms(a):
        for right, y in terms(b):
            atoms = tuple(sorted(left + right, key=lambda atom: atom.digest))
            collected[atoms] = collected.get(atoms, 0) + x * y
    return _polynomial(collected)


@memoise
def by_position(index: Index) -> dict[Monomial, Index]:
    """`index` as a polynomial in its varying atoms, whose coefficients are sizes."""
    grouped: dict[Monomial, dict[Monomial, int]] = {}
    for atoms, factor in terms(index):
        varying = tuple(atom for atom in atoms if atom.varies)
        grouped.setdefault(varying, {})[tuple(atom for atom in atoms if not atom.varies)] = factor
    return {atoms: _polynomial(sizes) for atoms, sizes in grouped.items()}


@memoise
def exact_quotient(a: Index, b: Index) -> Index | None:
    """`a / b` if `b` divides `a` as a polynomial."""
    if b == 0:
        return None

    def leading(index: Index) -> tuple[Monomial, int]:
        return max(terms(index), key=lambda term: (len(term[0]), [atom.digest for atom in term[0]]))

    divisor_atoms, divisor_factor = leading(b)
    quotient: Index = 0
    while a != 0:
        atoms, factor = leading(a)
        for atom in divisor_atoms:
            if atom not in atoms:
                return None
            atoms = _without(atoms, atom)
        if factor % divisor_factor:
            return None
        step = product([factor // divisor_factor, *atoms])
        quotient, a = quotient + step, a - step * b
    return quotient


# Division


def _split(a: Index, b: Index) -> tuple[Index, Index]:
    """(q, r) with `a == b * q + r`, where q takes every part of `a` that is a multiple of `b`."""
    quotient: list[Index] = []
    for atoms, size in by_position(a).items():
        if (whole := exact_quotient(size, b)) is not None:
            quotient.append(product([whole, *atoms]))
        elif not atoms:
            for sizes, factor in terms(size):
                if not sizes and isinstance(b, int):
                    quotient.append(factor // b)
                elif (whole := exact_quotient(product([factor, *sizes]), b)) is not None:
                    quotient.append(whole)
    q = total(quotient)
    return q, a - b * q


def _divide(a: Index, b: Index) -> tuple[Index, Index, bool]:
    """A quotient and a remainder, and whether they are proved to be all of `a // b` and `a % b`."""
    if b == 0:
        return 0, 0, True
    if isinstance(a, int) and isinstance(b, int):
        return a // b, a % b, True
    if _is_below(a, b):
        return 0, a, True
    q, r = _split(a, b)
    if r == 0 or _is_below(r, b):
        return q, r, True
    return (q - 1, r + b, True) if _is_below(r + b, b) else (q, r, False)


def _is_below(r: Index, b: Index) -> bool:
    return is_nonnegative(r) and is_nonnegative(b - 1 - r)


def _common_unit(r: Index, b: Index) -> tuple[Index, Index, Index, Index] | None:
    """(unit, b / unit, u, w) with `r == unit * u + w` and w in `range(unit)`."""
    sizes = [size for atoms, size in by_position(r).items() if atoms or not isinstance(size, int)]
    whole = math.gcd(*(factor for _, factor in terms(b)))
    units: list[Index] = [-size if hint(size) < 0 else size for size in sizes]
    units += [math.gcd(whole, *(factor for _, factor in terms(size))) for size in sizes]
    for unit in sorted(dict.fromkeys(units), key=hint, reverse=True):
        if unit not in (1, b) and is_nonnegative(unit) and (rest := exact_quotient(b, unit)) is not None:
            u, w = _split(r, unit)
            if _is_below(w, unit):
                return unit, rest, u, w
    return None


@memoise
def _floordiv(a: Index, b: Index) -> Index:
    q, r, done = _divide(a, b)
    if done:
        return q
    if (found := _common_unit(r, b)) is not None:
        _, rest, u, _ = found
        return q + u // rest
    if isinstance(r, Mod) and (base := exact_quotient(r.right, b)) is not None:
        return q + r.left // b % base
    for numerator, divisor, y, n in _single_divisions(r, b):
        if _can_scale(y, n, r) and _can_scale(b, n, r):
            return q + numerator // divisor
    return FloorDiv(a, b) if _loses_sign(a, r) else q + FloorDiv(r, b)


def _single_divisions(a: Index, b: Index) -> Iterator[tuple[Index, Index, Index, Index]]:
    """`(x // n + y) // b` is `(x + y * n) // (b * n)`. Yields that numerator and divisor, then y and n."""
    for atoms, factor in terms(a):
        if factor == 1 and len(atoms) == 1 and isinstance(inner := atoms[0], FloorDiv):
            y, n = a - inner, inner.right
            yield inner.left + y * n, b * n, y, n


@memoise
def _mod(a: Index, b: Index) -> Index:
    _, r, done = _divide(a, b)
    if done:
        return r
    for atoms, factor in terms(r):
        inner = atoms[0] if len(atoms) == 1 and isinstance(atoms[0], Mod) else None
        repeats = inner is not None and exact_quotient(inner.right * factor, b) is not None
        if inner is not None and repeats and _can_scale(inner.left, factor, r):
            return (r + factor * (inner.left - inner)) % b
    if (found := _common_unit(r, b)) is not None:
        unit, rest, u, w = found
        return unit * (u % rest) + w
    return Mod(a if _loses_sign(a, r) else r, b)


def _can_scale(index: Index, scale: Index, within: Index) -> bool:
    """Whether `index * scale` is proved to fit: along a chain of reshapes, such products would grow without end.

    It fits if it is no more than a few times the number of positions that the axes of `within` loop over.
    """
    scaled = index * scale
    if scale in (1, -1) or max(map(abs, value_range(scaled))) < _LARGEST_NARROW:
        return True
    if isinstance(scale, int) and sum(abs(factor) for _, factor in terms(scaled)) <= _LARGEST_SCALE:
        return True
    room = 4 * product(axis.extent for axis in getattr(within, "axes", ()))
    least, most = size_bound(scaled, False), size_bound(scaled, True)
    return least is not None and most is not None and is_nonnegative(room - most) and is_nonnegative(room + least)


def _loses_sign(a: Index, r: Index) -> bool:
    """Hardware divides numbers that are known to be nonnegative more cheaply, so do not split that away."""
    return is_nonnegative(a) and not is_nonnegative(r)


_BUILDERS: dict[type, Callable[[Any, Any], Any]] = {FloorDiv: _floordiv, Mod: _mod, Min: smaller, Max: larger}


# Ranges

_MOST_CASE_SPLITS = 6  # each triples the work of a proof


@memoise
def is_nonnegative(index: Index) -> bool:
    """True only if that is proved, for every position of the axes and every value of the symbols."""
    if isinstance(index, int):
        return index >= 0
    if value_range(index)[0] >= 0:
        return True
    if sum(isinstance(node, Min | Max) for node in walk([index])) > _MOST_CASE_SPLITS:
        return False
    for atoms, factor in terms(index):
        if len(atoms) == 1 and isinstance(atom := atoms[0], Min | Max):
            cases = (is_nonnegative(index + factor * (side - atom)) for side in (atom.left, atom.right))
            if (any if isinstance(atom, Max) == (factor > 0) else all)(cases):
                return True
    if index.varies:
        least = size_bound(index, upper=False)
        return least is not None and is_nonnegative(least)
    return _grows_from_nonnegative(index) or _holds_without_rounding(index)


def _grows_from_nonnegative(size: Index) -> bool:
    """Count each atom from its lowest value: `s * t - t` then has no negative coefficient."""
    parts = []
    for atoms, factor in terms(size):
        lows = [value_range(atom)[0] for atom in atoms]
        if -math.inf in lows:
            return False
        parts.append(product([factor, *(Symbol(str(a.digest), 0, None, 1) + int(n) for a, n in zip(atoms, lows))]))
    return all(factor >= 0 for _, factor in terms(total(parts)))


def _holds_without_rounding(size: Index) -> bool:
    """Use `x - n < n * (x // n) <= x`, as in `s - 2 * (s // 2) >= 0`."""
    for atoms, factor in terms(size):
        if len(atoms) == 1 and isinstance(atom := atoms[0], FloorDiv) and isinstance(n := atom.right, int):
            scaled = atom.left if factor < 0 else atom.left - n + 1
            return is_nonnegative(n * (size - factor * atom) + factor * scaled + n - 1)
    return False


@memoise
def size_bound(index: Index, upper: bool) -> Index | None:
    """An inclusive bound on `index` that is made of sizes alone, or None."""
    if isinstance(index, int) or not index.varies:
        return index
    match index:
        case Axis(extent=stop) | Indirect(bound=stop):
            return stop - 1 if upper else 0
        case Mod():
            return size_bound(index.right - 1, True) if upper else 0
        case FloorDiv():
            left = size_bound(index.left, upper)
            return None if left is None or _varies(index.right) else left // index.right
        case Min() | Max():
            sides = [b for side in (index.left, index.right) if (b := size_bound(side, upper)) is not None]
            if len(sides) == 2:
                return _BUILDERS[type(index)](*sides)  # type: ignore[no-any-return]
            return sides[0] if sides and upper == isinstance(index, Min) else None
    parts = []
    for atoms, size in by_position(index).items():
        grows = not atoms or is_nonnegative(size)
        if not (grows or is_nonnegative(-size)) or (len(atoms) > 1 and not all(map(is_nonnegative, atoms))):
            return None
        bounds = [b for atom in atoms if (b := size_bound(atom, upper == grows)) is not None]
        if len(bounds) < len(atoms):
            return None
        parts.append(product([size, *bounds]))
    return total(parts)


def _varies(index: Index) -> bool:
    return not isinstance(index, int) and index.varies


@memoise
def value_range(index: Index) -> intervals.Interval:
    """Inclusive numeric bounds: integers, or infinities."""
    match index:
        case int():
            return index, index
        case Symbol():
            return -math.inf if index.low is None else index.low, math.inf if index.high is None else index.high
        case Axis(extent=stop) | Indirect(bound=stop):
            return 0, max(value_range(stop)[1] - 1, 0)
        case Sum():
            return intervals.add(intervals.multiply(factor, map(value_range, atoms)) for atoms, factor in index.terms)
    assert isinstance(index, _Binary)
    left, right = value_range(index.left), value_range(index.right)
    if isinstance(index, Min | Max):
        pick = min if isinstance(index, Min) else max
        return pick(left[0], right[0]), pick(left[1], right[1])
    return (0, max(right[1] - 1, 0)) if isinstance(index, Mod) else intervals.floor_divide(left, right)
