"""Random numbers: a hash of a seed and a position, so that no order of evaluation can change them."""

from typing import Any

from stridewise_ir import DType, Expr, Index, View, const, flatten, index_value, is_nonnegative, load, where

from ..builder import At, Builder
from ..registry import lowers

_ROUNDS = 13
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_KEY_PARITY = 0x1BD11BDA


def threefry(key: tuple[Expr, Expr], counter: tuple[Expr, Expr]) -> tuple[Expr, Expr]:
    """Threefry-2x32 (Salmon et al., 2011), with the fewest rounds that pass BigCrush. It needs no multiplier."""
    keys = (*key, key[0] ^ key[1] ^ _KEY_PARITY)
    x, y = counter[0] + keys[0], counter[1] + keys[1]
    for step in range(_ROUNDS):
        rotation = _ROTATIONS[step % 8]
        x = x + y
        y = (y << rotation | y >> 32 - rotation) ^ x
        if step % 4 == 3:
            injection = step // 4 + 1
            x, y = x + keys[injection % 3], y + (keys[(injection + 1) % 3] + injection)
    return x, y


def _words(value: Expr) -> tuple[Expr, Expr]:
    return value.to(DType.UINT32), (value >> 32).to(DType.UINT32)


def _hashed(seeds: View, which: int, position: Index) -> tuple[Expr, Expr]:
    low, high = _words(index_value(position))
    if is_nonnegative(2**32 - 1 - position):
        high = const(0, DType.UINT32)
    return threefry(_words(load(seeds, [which])), (low, high))


def _unit(word: Expr) -> Expr:
    return (word >> 8).to(DType.INT32).to(DType.FLOAT32) * 2.0**-24


@lowers("stridewise::uniform")
def uniform(b: Builder, seeds: View, which: int, size: Any, dtype: Any, by_rows: bool) -> View:
    def element(at: At) -> Expr:
        position = flatten(at, b.shape)
        if b.dtype is DType.FLOAT64:
            x, y = _hashed(seeds, which, position)
            return (x.to(DType.INT64) << 21 | (y >> 11).to(DType.INT64)).to(b.dtype) * 2.0**-53
        # A thread of a GPU has both of two neighbours, and hashes once for them.
        x, y = _hashed(seeds, which, position // 2)
        return _unit(where(index_value(position % 2).to(DType.INT32).eq(0), x, y))

    return _by_rows(b, seeds, which) if by_rows else b.define(element)


def _by_rows(b: Builder, seeds: View, which: int) -> View:
    """Two rounds of shifting and multiplying, with the constants that Wellons's search found least biased."""
    rows = b.shape[:-1]

    def keys(half: int) -> View:
        return b.temporary(rows, DType.UINT32, lambda at: _hashed(seeds, which, flatten(at, rows))[half])

    first, second = keys(0), keys(1)

    def element(at: At) -> Expr:
        mixed = load(first, at[:-1]) + index_value(at[-1]).to(DType.UINT32)
        mixed = (mixed ^ mixed >> 16) * 0x21F0AAAD
        return _unit((mixed ^ mixed >> 15 ^ load(second, at[:-1])) * 0x735A2D97)

    return b.define(element)
