"""Every operator on every dtype, on special values, in vector bodies and in tails."""

import mpmath
import numpy as np
import pytest

from numba_harness import TARGET, Case, from_floats
from stridewise_codegen_numba import Machine, NumbaTarget
from stridewise_ir import Axis, DType, Op, Symbol, apply, where

SPECIAL = [0.0, 1.0, 0.5, 1.5, 2.0, 2.5, 3.0, 0.3, 9.5, 88.7, 103.9, 709.7, 745.0, 1e-7, 1e-20, 1e-40, 1e-45]
SPECIAL += [
    1e-310,
    65504.0,
    65520.0,
    6e-8,
    1.00390625,
    1.01171875,
    1e6,
    2e9,
    1e20,
    3.4e38,
    1e308,
    np.inf,
    np.nan,
]
ULPS = {
    **dict.fromkeys([Op.EXP2, Op.EXPM1, Op.LOG, Op.LOG2, Op.LOG1P, Op.RSQRT, Op.SIN, Op.COS, Op.POW], 2),
    Op.EXP: 3,
    Op.ATAN2: 3,
    Op.TAN: 4,
    Op.TANH: 7,
    Op.ERF: 7,
    Op.ERFC: 7,
}
CANCELLING = Op.LOGADDEXP, Op.LGAMMA, Op.FMA  # their references, too, lose digits near a zero
ARITHMETIC = [dtype for dtype in DType if not dtype.is_narrow_float]


def special_values(dtype):
    if dtype.is_float:
        return from_floats(SPECIAL + [-x for x in SPECIAL], dtype)
    near_zero = [x for x in range(-3, 8) if dtype.lowest <= x <= dtype.highest]
    return np.array([dtype.lowest, dtype.lowest + 1, *near_zero, dtype.highest - 1, dtype.highest], dtype.value)


def evaluate(columns, dtype, build, row=None, target=TARGET):
    """What the target and the interpreter make of `build(*columns)`, laid out in rows of that length."""
    size = len(columns[0])
    row = row or size
    columns = [np.resize(column, -(-size // row) * row) for column in columns]
    length = Symbol("length", 0, None, 1000)
    case, i, j = Case({length: row}), Axis(0, len(columns[0]) // row), Axis(1, length)
    at = i * length + j
    values = build(*(case.read(column, at, dtype) for column in columns))
    kernel = case.kernel([i, j], [], *(case.write(len(columns[0]), at, value) for value in values))
    actual, expected = case.results(kernel, target)
    return list(zip(actual[len(columns) :], expected[len(columns) :], strict=True))


def assert_within(actual, expected, ulps, name):
    if expected.dtype.kind != "f":
        return np.testing.assert_array_equal(actual, expected, name)
    ordinary = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~ordinary], expected[~ordinary], name)
    actual, expected = actual[ordinary], expected[ordinary]
    with np.errstate(over="ignore"):
        errors = np.abs(actual.astype(np.float64) - expected) / np.spacing(np.abs(expected))
    worst = errors.argmax()
    assert errors[worst] <= ulps, f"{name}: {actual[worst]!r} for {expected[worst]!r}"


def defined(op, a, b):
    """`op`, with operands for which the result is unspecified replaced."""
    if op in (Op.SHL, Op.SHR):
        b = b & (b.dtype.bits - 1)
    if op is Op.FMA and a.dtype is DType.FLOAT64:
        return apply(op, a, 0.5, b)  # the reference rounds a float64 product, so this one is exact
    if op is Op.WHERE:
        return where(a < b, a, b)
    result = apply(op, *(a, b, b)[: op.arity])
    return where(b.eq(0), 0, result) if op in (Op.TRUNC_DIV, Op.FMOD) and b.dtype.is_integer else result


@pytest.mark.parametrize("row", [None, 3], ids=["bodies", "tails"])
@pytest.mark.parametrize("dtype", ARITHMETIC)
def test_operators_on_special_values(dtype, row):
    ops = [op for op in Op if dtype in op.dtypes and op.reference]
    pairs = [x.ravel() for x in np.meshgrid(special_values(dtype), special_values(dtype))]
    results = evaluate(pairs, dtype, lambda a, b: [defined(op, a, b) for op in ops], row)
    for op, (actual, expected) in zip(ops, results):
        if op in CANCELLING:
            np.testing.assert_allclose(actual, expected, 8 * np.finfo(actual.dtype).eps, 1e-7, err_msg=op.label)
            continue
        assert_within(actual, expected, ULPS.get(op, 0), op.label)
        if dtype.is_float and op not in (Op.MINIMUM, Op.MAXIMUM):
            zeros = expected == 0
            np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]), op.label)


@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.FLOAT64])
def test_error_bounds_over_the_whole_range(dtype):
    rng = np.random.default_rng(0)

    def sample():
        any_bits = rng.integers(0, 256, 10_000 * dtype.itemsize, np.uint8).view(dtype.value)
        spread = [rng.standard_normal(10_000) * scale for scale in (0.3, 1, 4, 40, 5e4)]
        return np.concatenate([any_bits[np.isfinite(any_bits)][:9000], from_floats(np.ravel(spread), dtype)])

    columns = [sample(), rng.permutation(sample())]
    results = evaluate(columns, dtype, lambda a, b: [defined(op, a, b) for op in ULPS])
    for (op, ulps), (actual, expected) in zip(ULPS.items(), results):
        if op is Op.EXPM1:  # NumPy's own is off by more than a unit on Windows
            near = (abs(columns[0]) < 2) & (dtype is DType.FLOAT64)
            with mpmath.workprec(100):
                expected[near] = [float(mpmath.expm1(x)) for x in columns[0][near].tolist()]
        assert_within(actual, expected, ulps, op.label)


@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.FLOAT64])
def test_remainders_are_exact_for_any_quotient(dtype):
    rng = np.random.default_rng(0)
    any_bits = rng.integers(0, 256, (2, 20_000 * dtype.itemsize), np.uint8).view(dtype.value)
    divisors = from_floats(rng.standard_normal(20_000), dtype)
    multiples = divisors * from_floats(np.rint(2 ** rng.uniform(0, 60, 20_000)), dtype)
    near = [(np.nextafter(multiples, side * multiples), divisors) for side in (0, 1, 2)]
    ((actual, expected),) = evaluate(np.hstack([any_bits, *near]), dtype, lambda a, b: [apply(Op.FMOD, a, b)])
    assert_within(actual, expected, 0, "fmod")


@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.FLOAT64])
def test_powers_up_to_overflow_and_down_to_denormals(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype.value)
    bases = from_floats(2 ** (rng.standard_normal(30_000) * np.repeat([0.01, 0.5, 20], 10_000)), dtype)
    exponents = from_floats(rng.uniform(info.minexp - info.nmant, info.maxexp, 30_000) / np.log2(bases), dtype)
    ((actual, expected),) = evaluate([bases, exponents], dtype, lambda a, b: [apply(Op.POW, a, b)])
    assert_within(actual, expected, ULPS[Op.POW], "pow")


@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.FLOAT64])
def test_lgamma_on_both_sides_of_zero(dtype):
    rng, eps = np.random.default_rng(0), np.finfo(dtype.value).eps
    x = from_floats(np.concatenate([rng.uniform(-12, 12, 20_000), 2 ** rng.uniform(-120, 120, 5_000)]), dtype)
    ((actual, expected),) = evaluate([x], dtype, lambda a: [apply(Op.LGAMMA, a)])
    # The reference's own error is a few units of a float64.
    np.testing.assert_allclose(actual, expected, 8 * eps, 16 * np.finfo(np.float64).eps)


@pytest.mark.parametrize("row", [None, 3], ids=["bodies", "tails"])
@pytest.mark.parametrize("source", DType)
def test_casts(source, row):
    def build(x):
        wide = x.to(DType.FLOAT64)
        in_range = where((wide > -2e9) & (wide < 2e9), x, 0) if source.is_float else x
        return [(in_range if dtype.is_integer else x).to(dtype) for dtype in DType]

    for dtype, results in zip(DType, evaluate([np.tile(special_values(source), 9)], source, build, row)):
        np.testing.assert_array_equal(*results, f"{source} to {dtype}")


@pytest.mark.parametrize("hardware", [True, False])
@pytest.mark.parametrize("half", [DType.FLOAT16, DType.BFLOAT16])
def test_every_16_bit_float_and_every_tie(half, hardware):
    target = TARGET if hardware else NumbaTarget(machine=Machine(TARGET.machine.triple, "generic", ""))
    bits = np.arange(1 << 16, dtype=np.uint16)
    every = bits.view(np.float16) if half is DType.FLOAT16 else bits
    ((widened, expected),) = evaluate([every], half, lambda x: [x.to(DType.FLOAT32)], target=target)
    np.testing.assert_array_equal(widened, expected)

    tie = 1 << (12 if half is DType.FLOAT16 else 15)
    near = np.concatenate([widened.view(np.uint32) + np.uint32(tie + step) for step in (-1, 0, 1)])
    (results,) = evaluate([near.view(np.float32)], DType.FLOAT32, lambda x: [x.to(half)], target=target)
    np.testing.assert_array_equal(*results)


def test_only_selections_among_bfloat16s_skip_their_rounding():
    def build(a, b):
        a, b = a.to(DType.FLOAT32), b.to(DType.FLOAT32)
        chosen = apply(Op.MAXIMUM, -a, abs(b)), apply(Op.MINIMUM, a, 0.5), where(a < b, b, -np.inf)
        return [x.to(DType.BFLOAT16) for x in (*chosen, apply(Op.MAXIMUM, a, 0.3), where(a < b, a, a * b))]

    every = np.arange(1 << 16, dtype=np.uint16)
    for actual, expected in evaluate([every, np.roll(every, 12345)], DType.BFLOAT16, build):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("op", [Op.SIN, Op.COS, Op.TAN])
def test_large_float64_angles_even_beside_a_root(op):
    quarters = np.rint(2 ** np.random.default_rng(0).uniform(16, 42, 3000))
    with mpmath.workprec(200):
        angles = np.array([float(mpmath.pi / 2 * int(n)) for n in quarters] + list(quarters))
        exact = np.array([float(getattr(mpmath, op.label)(x)) for x in angles.tolist()])
    ((actual, _),) = evaluate([angles], DType.FLOAT64, lambda x: [apply(op, x)])
    assert_within(actual, exact, ULPS[op], op.label)
