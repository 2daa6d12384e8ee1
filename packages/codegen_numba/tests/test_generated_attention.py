"""Attention against NumPy in float64."""

import itertools
import math

import numpy as np
import pytest

from product_kernels import assert_close, blank, context, laid_out, random, run, strides, tile
from stridewise_codegen_numba import NumbaTarget
from stridewise_codegen_numba.products import split
from stridewise_ir import (
    Contraction,
    DType,
    Kernel,
    Op,
    Pointer,
    Reduce,
    Store,
    Symbol,
    Tile,
    Weight,
    apply,
    axes_for,
    load,
    nonnegative,
    positions,
    total,
    verify,
    where,
)

TARGET = NumbaTarget()
COLUMNS = 0, 2, 1
LOWEST = np.finfo(np.float32).min


def reference(q, k, v, mask=0.0, causal=False):
    """The result, and the log-sum-exps. A row that sees nothing has zeros for both."""
    k, v = (np.repeat(x.astype(np.float64), q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.swapaxes(2, 3) * q.shape[3] ** -0.5 + mask
    scores = np.where(np.tri(*scores.shape[2:]) > 0, scores, -np.inf) if causal else scores
    top = np.nan_to_num(scores.max(3, keepdims=True, initial=-np.inf), neginf=0)
    weights = np.exp(scores - top)
    sums = np.maximum(weights.sum(3, keepdims=True), 1)
    return weights / sums @ v, (top + np.log(sums))[..., 0]


def attention_kernel(tiles, out, statistics=None, causal=False, numbers=()):
    """Of queries, keys, values and perhaps a mask. The result's pointer is the last."""
    q, k, v, *masks = tiles
    members = q.shape[1] // k.shape[1]
    axes = *outer, key, depth = axes_for((*k.shape[:2], members, q.shape[2], v.shape[3], k.shape[2], q.shape[3]))
    batch, group, member, i, column, j, d = positions(axes)
    row = batch, group * members + member, i

    def place(tile, *at):
        return (total(n * stride for n, stride in zip(at, tile.strides)),)

    operands = load(q.pointer, place(q, *row, d)), load(k.pointer, place(k, batch, group, j, d))
    score = Contraction((depth,), *operands, DType.FLOAT32) * q.shape[3] ** -0.5
    for mask in masks:
        score += load(mask.pointer, place(mask, *row, j)).to(DType.FLOAT32)
    weight = Weight(Op.MAXIMUM, (key,), where(nonnegative(i - j), score, -math.inf) if causal else score)
    top, sums = Reduce(Op.MAXIMUM, (key,), weight.body), apply(Op.MAXIMUM, Reduce(Op.ADD, (key,), weight), 1)
    mix = Contraction((key,), weight, load(v.pointer, place(v, batch, group, j, column)), DType.FLOAT32)
    stores = [Store(out.pointer, place(out, *row, column), mix / sums)]
    if statistics:
        value = where(top.eq(-math.inf), 0, top) + apply(Op.LOG, sums)
        stores.append(Store(statistics.pointer, place(statistics, *row), value))
    pointers = tuple(x.pointer for x in (*tiles, statistics, out) if x)
    verify(kernel := Kernel(tuple(outer), (key, depth), tuple(stores), pointers, tuple(numbers)))
    return kernel


def tiles_of(*arrays):
    return list(itertools.starmap(tile, enumerate(arrays)))


@pytest.mark.parametrize(
    ("queries", "keys", "size", "causal", "masked"),
    [
        (24, 24, 32, False, False),
        (1, 600, 64, False, True),
        (2, 5, 7, True, False),
        (300, 300, 20, True, False),
        (50, 530, 64, True, True),
        (70, 530, 384, False, True),
        (4, 0, 8, False, False),
    ],
)
def test_attention(queries, keys, size, causal, masked):
    operands = [laid_out(random(2, 4, queries, size), (0, 2, 1, 3)), random(2, 2, keys, size)]
    operands.append(random(2, 2, keys, size + size % 8))
    if masked:
        mask = np.where(random(2, 1, queries, keys) > 1, -np.inf, 0.5).astype(np.float32)
        mask[0, 0, 0] = mask[1, 0, :, :300] = -np.inf  # a whole row, and the first block of others
        operands.append(np.broadcast_to(mask, (2, 4, queries, keys)))
    expected, totals = reference(*operands, causal=causal)
    out, statistics = blank(*expected.shape), laid_out(blank(2, 4, queries), COLUMNS)
    *tiles, of_statistics, of_out = tiles_of(*operands, statistics, out)
    run(TARGET, attention_kernel(tiles, of_out, of_statistics, causal), *operands, statistics, out, threads=3)
    assert_close(out, expected)
    assert_close(statistics, totals)


def test_attention_with_no_heads_does_not_divide_by_zero():
    numbers = heads, key_heads = Symbol("heads", 0, None, 4), Symbol("key_heads", 0, None, 2)
    pointers = tuple(Pointer(d, DType.FLOAT32) for d in range(4))
    *tiles, result = (
        Tile(p, (1, n, 5, 8), (0, 40, 8, 1)) for p, n in zip(pointers, (heads, key_heads, key_heads, heads))
    )
    kernel = attention_kernel(tiles, result, numbers=numbers)
    q, k, out = random(1, 4, 5, 8), random(1, 2, 5, 8), blank(1, 4, 5, 8)
    assert run(TARGET, kernel, q, k, k, out, numbers=(0, 0)) == 0
    assert np.isnan(out).all()
    run(TARGET, kernel, q, k, k, out, numbers=(4, 2))
    assert_close(out, reference(q, k, k)[0])


def masked_attention(queries_hint, causal=False):
    """Attention with heads of 24 and of 40, whose other sizes and whose mask's strides are arguments."""
    hints = 2, 6, 2, queries_hint, 900, 0, 0, 900
    numbers = batch, heads, groups, queries, keys, *steps = [Symbol(f"n{d}", 0, None, h) for d, h in enumerate(hints)]
    *pointers, out = (Pointer(d, DType.FLOAT32) for d in range(5))
    shapes = (batch, heads, queries, 24), (batch, groups, keys, 24), (batch, groups, keys, 40)
    tiles = [Tile(p, s, (s[1] * s[2] * s[3], s[2] * s[3], s[3], 1)) for p, s in zip(pointers, shapes)]
    tiles.append(Tile(pointers[3], (batch, heads, queries, keys), (*steps, 1)))
    result = Tile(out, (batch, heads, queries, 40), (heads * queries * 40, queries * 40, 40, 1))
    kernel = attention_kernel(tiles, result, None, causal, numbers)
    assert ("decode_float32" in split(kernel, TARGET.machine).linked) == (queries_hint == 1)
    launcher = TARGET.load(TARGET.compile([kernel])[0])

    def attend(q, k, v, mask, threads):
        mask, out = np.broadcast_to(mask, (*q.shape[:3], k.shape[2])), blank(*q.shape[:3], 40)
        sizes = *q.shape[:2], k.shape[1], q.shape[2], k.shape[2], *strides(mask)[:3]
        assert launcher(context(threads), *(x.ctypes.data for x in (q, k, v, mask, out)), *sizes) == 0
        return out

    return attend


def operands_of(heads, groups, queries, keys):
    return random(2, heads, queries, 24), random(2, groups, keys, 24), random(2, groups, keys, 40)


def expected_of(q, k, v, mask, causal=False):
    return reference(q, k, v, mask, causal)[0]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("queries_hint", [1, 100])
def test_every_size_and_mask(queries_hint, causal):
    attend, rng = masked_attention(queries_hint, causal), np.random.default_rng(0)
    sizes = itertools.product([(2, 2), (7, 1)], [1, 3, 8, 26], [1, 5, 67, 400])
    for (heads, groups), queries, keys in sizes:
        q, k, v = operands_of(heads, groups, queries, keys)
        for shape in (1, 1, 1), (2, 1, queries), (2, heads, queries):
            begin, end = np.sort(rng.integers(0, keys + 1, (2, *shape, 1)), 0)
            inside = (begin <= np.arange(keys)) & (np.arange(keys) < end)
            mask = np.where(inside, random(*shape, keys), rng.choice([-np.inf, LOWEST], (*shape, 1))).astype(np.float32)
            out = attend(q, k, v, mask, int(rng.choice([1, 2, 5, 16])))
            assert_close(out, expected_of(q, k, v, mask, causal))


@pytest.mark.parametrize("hidden", [-np.inf, LOWEST])
@pytest.mark.parametrize(("queries", "threads"), [(1, 1), (1, 7), (4, 2), (60, 2)])
def test_the_hidden_ends_of_a_cache_are_not_read(queries, threads, hidden):
    q, k, v = operands_of(6, 2, queries, 3000)
    at = np.arange(3000)
    mask = np.where((at >= 512) & (at <= 1400 + np.arange(queries)[:, None]), 0, hidden).astype(np.float32)
    expected = expected_of(q, k, v, mask)
    for cache in k, v:
        cache[:, :, :512] = cache[:, :, 1400 + queries :] = np.nan
    assert_close(masked_attention(1)(q, k, v, mask, threads), expected)


def test_decoding_skips_a_hole_in_the_cache():
    q, k, v = operands_of(6, 2, 1, 3000)
    mask = np.zeros(3000, np.float32)
    mask[4:2500] = -np.inf
    expected = expected_of(q, k, v, mask)
    k[:, :, 100:2400] = v[:, :, 100:2400] = np.nan
    assert_close(masked_attention(1)(q, k, v, mask, 3), expected)


@pytest.mark.parametrize("queries", [1, 60])
@pytest.mark.parametrize("place", ["query", "key", "value", "mask"])
def test_a_nan_that_is_shown_spreads(place, queries):
    q, k, v = operands_of(2, 2, queries, 1000)
    mask = np.where(np.arange(1000) < 700, 0, -np.inf).astype(np.float32)
    {"query": q[..., 3], "key": k[:, :, 650], "value": v[:, :, 650], "mask": mask[900:901]}[place][...] = np.nan
    assert np.isnan(masked_attention(1)(q, k, v, mask, 4)).all()


@pytest.mark.parametrize("dtype", ["uint16", "float16"])
def test_decoding_reads_a_cache_of_16_bits(dtype):
    wide = random(1, 8, 2, 72), random(1, 2, 600, 72), random(1, 2, 600, 200), random(1, 8, 2, 600)
    if dtype == "float16":
        narrow = wide = [x.astype(dtype) for x in wide]
    else:
        narrow = [(x.view(np.uint32) >> 16).astype(dtype) for x in wide]
        wide = [(x.astype(np.uint32) << 16).view(np.float32) for x in narrow]
    out = blank(1, 8, 2, 200)
    *tiles, result = tiles_of(*narrow, out)
    run(TARGET, attention_kernel(tiles, result), *narrow, out, threads=3)
    assert_close(out, reference(*wide)[0])
