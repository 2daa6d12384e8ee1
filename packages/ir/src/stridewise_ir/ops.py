"""The primitive scalar operators: each is declared once, with its types, its cost and its reference."""

import functools
import math
from collections.abc import Callable
from enum import Enum, IntFlag
from typing import Any

import numpy as np

from .dtypes import DType

_FLOATS = frozenset({DType.FLOAT32, DType.FLOAT64})
_INTEGERS = frozenset(dtype for dtype in DType if dtype.is_integer)
_NUMBERS = _FLOATS | _INTEGERS
_BITS = _INTEGERS | {DType.BOOL}
_ORDERED = _NUMBERS | _BITS
_ANY = frozenset(DType)
FLOAT8_NAN = 0x7F
FLOAT8_OVERFLOW = {DType.FLOAT8_E4M3FN: FLOAT8_NAN, DType.FLOAT8_E5M2: 0x7C}
"""The code after that of the largest finite number."""


def _wide(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compute in float64, so that a float32 reference is correctly rounded."""
    return lambda *args: function(*(np.asarray(a, np.float64) for a in args))


def _lgamma(x: float) -> float:
    if (x <= 0 and (math.isinf(x) or x == math.floor(x))) or x > 2e305:
        return math.inf
    return math.lgamma(x)


def _truncating_division(a: Any, b: Any) -> Any:
    return (a - np.fmod(a, b)) // b


def _each(function: Callable[[float], float]) -> Callable[..., Any]:
    return _wide(np.vectorize(function, otypes=[np.float64]))


class Op(Enum):
    """All operands have one dtype, except the condition of WHERE. Comparisons give bool; integers wrap.

    `cost` is roughly the number of vector instructions.
    """

    __hash__ = object.__hash__

    ADD = "add", 2, _NUMBERS, 1, np.add
    SUB = "sub", 2, _NUMBERS, 1, np.subtract
    MUL = "mul", 2, _NUMBERS, 1, np.multiply
    DIV = "div", 2, _FLOATS, 8, np.divide
    """Correctly rounded."""
    APPROX_DIV = "approx_div", 2, _FLOATS, 6, np.divide
    """For use inside one operator's formula: within 2 ulp, and right for zeros, infinities and NaN."""
    TRUNC_DIV = "trunc_div", 2, _INTEGERS, 20, _truncating_division
    """Never traps: `x / 0` is unspecified, and `lowest / -1` wraps."""
    FMOD = "fmod", 2, _NUMBERS, 30, np.fmod
    """C's remainder. On integers it never traps, and `x % 0` is unspecified."""
    FMA = "fma", 3, _FLOATS, 1, _wide(lambda a, b, c: a * b + c)
    NEG = "neg", 1, _NUMBERS, 1, np.negative
    ABS = "abs", 1, _NUMBERS, 1, np.abs
    MINIMUM = "minimum", 2, _ORDERED, 2, np.minimum
    """NaN wins. Either zero may be returned for zeros of two signs."""
    MAXIMUM = "maximum", 2, _ORDERED, 2, np.maximum
    FLOOR = "floor", 1, _FLOATS, 1, np.floor
    CEIL = "ceil", 1, _FLOATS, 1, np.ceil
    TRUNC = "trunc", 1, _FLOATS, 1, np.trunc
    ROUND = "round", 1, _FLOATS, 1, np.rint
    """Halves go to the even neighbour."""
    SQRT = "sqrt", 1, _FLOATS, 8, np.sqrt
    """Correctly rounded."""
    APPROX_SQRT = "approx_sqrt", 1, _FLOATS, 6, np.sqrt
    """For use inside one operator's formula: within 2 ulp. A denormal may count as 0."""
    RSQRT = "rsqrt", 1, _FLOATS, 14, lambda x: 1 / np.sqrt(x)
    EXP = "exp", 1, _FLOATS, 16, _wide(np.exp)
    EXP2 = "exp2", 1, _FLOATS, 14, _wide(np.exp2)
    EXPM1 = "expm1", 1, _FLOATS, 20, _wide(np.expm1)
    LOG = "log", 1, _FLOATS, 24, _wide(np.log)
    LOG2 = "log2", 1, _FLOATS, 24, _wide(np.log2)
    LOG1P = "log1p", 1, _FLOATS, 32, _wide(np.log1p)
    SIN = "sin", 1, _FLOATS, 28, _wide(np.sin)
    COS = "cos", 1, _FLOATS, 28, _wide(np.cos)
    TAN = "tan", 1, _FLOATS, 36, _wide(np.tan)
    ATAN2 = "atan2", 2, _FLOATS, 36, _wide(np.arctan2)
    TANH = "tanh", 1, _FLOATS, 24, _wide(np.tanh)
    ERF = "erf", 1, _FLOATS, 24, _each(math.erf)
    ERFC = "erfc", 1, _FLOATS, 40, _each(math.erfc)
    LGAMMA = "lgamma", 1, _FLOATS, 100, _each(_lgamma)
    POW = "pow", 2, _FLOATS, 80, _wide(np.power)
    LOGADDEXP = "logaddexp", 2, _FLOATS, 56, _wide(np.logaddexp)
    AND = "and", 2, _BITS, 1, np.bitwise_and
    OR = "or", 2, _BITS, 1, np.bitwise_or
    XOR = "xor", 2, _BITS, 1, np.bitwise_xor
    NOT = "not", 1, _BITS, 1, np.invert
    SHL = "shl", 2, _INTEGERS, 1, np.left_shift
    """The result is unspecified for a count outside `range(bits)`."""
    SHR = "shr", 2, _INTEGERS, 1, np.right_shift
    """Arithmetic for signed types, logical for unsigned ones."""
    LT = "lt", 2, _ORDERED, 1, np.less
    LE = "le", 2, _ORDERED, 1, np.less_equal
    EQ = "eq", 2, _ORDERED, 1, np.equal
    NE = "ne", 2, _ORDERED, 1, np.not_equal
    """True if either operand is NaN."""
    WHERE = "where", 3, _ANY, 1, np.where
    CAST = "cast", 1, _ANY, 1, None
    """To bool is `!= 0`. Float to integer truncates (to int32 or int64 only), and never traps or poisons.

    A float of 16 or 8 bits is cast to and from float32 only, rounding to nearest even.
    """
    BITCAST = "bitcast", 1, _ANY, 0, None
    SQUARED_DEVIATIONS = "squared_deviations", 0, _FLOATS, 4, None
    """In a `Reduce` only: the sum of squared distances from the mean. No target sees it."""
    CENTRE = "centre", 0, _FLOATS, 1, None
    """Likewise: the mean, refined so that equal values give that very value. An infinity may make it NaN."""

    def __init__(
        self,
        label: str,
        arity: int,
        dtypes: frozenset[DType],
        cost: int,
        reference: Callable[..., Any] | None,
    ) -> None:
        self.label = label
        self.arity = arity
        self.dtypes = dtypes
        self.cost = cost
        self.reference = reference

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return getattr, (Op, self.name)

    def __repr__(self) -> str:
        return self.label

    @property
    def is_statistic(self) -> bool:
        """Whether scheduling makes it out of plain sums."""
        return self in (Op.SQUARED_DEVIATIONS, Op.CENTRE)

    @property
    def compares(self) -> bool:
        return self in (Op.LT, Op.LE, Op.EQ, Op.NE)

    def identity(self, dtype: DType) -> float:
        """The result of reducing nothing with this operator."""
        neutral = {Op.MUL: 1, Op.MINIMUM: dtype.highest, Op.MAXIMUM: dtype.lowest, Op.LOGADDEXP: dtype.lowest}
        return math.nan if self is Op.CENTRE else neutral.get(self, 0)


class Fault(IntFlag):
    """What a kernel can report. A launcher returns the union of those that occurred."""

    INDEX = 1
    ZERO_DIVISION = 2
    VALUE = 4
    MEMORY = 8
    """The kernel could not get the scratch memory that it needs."""


def storage_type(dtype: DType) -> np.dtype[Any]:
    """NumPy has no bfloat16 and no float8, so their bits are kept as unsigned integers."""
    return np.dtype(f"uint{dtype.bits}" if dtype is DType.BFLOAT16 or dtype.is_float8 else dtype.value)


@functools.cache
def _float8_steps(dtype: DType) -> Any:
    """What each code without a sign would be worth if none were infinite or NaN."""
    exponent, fraction = np.divmod(np.arange(128), 1 << dtype.fraction_bits)
    significand = np.minimum(exponent, 1) + fraction / (1 << dtype.fraction_bits)
    return significand * 2.0 ** (np.maximum(exponent, 1) - dtype.exponent_bias)


def _from_float8(codes: Any, dtype: DType) -> Any:
    sizes, overflow = _float8_steps(dtype).astype(np.float32), FLOAT8_OVERFLOW[dtype]
    sizes[overflow] = np.inf
    sizes[min(overflow + 1, FLOAT8_NAN) :] = np.nan
    return np.asarray(np.concatenate([sizes, -sizes])[codes])


def _to_float8(x: Any, dtype: DType) -> Any:
    steps = _float8_steps(dtype)[: FLOAT8_OVERFLOW[dtype] + 1]
    below, above = (np.searchsorted((steps[:-1] + steps[1:]) / 2, abs(x), side) for side in ("left", "right"))
    nearest = np.where(below % 2 == 0, below, above)  # they differ only on a tie
    return (np.where(x != x, FLOAT8_NAN, nearest) + 128 * np.signbit(x)).astype(np.uint8)


def convert(x: Any, source: DType, dtype: DType) -> Any:
    """The reference for CAST, between arrays of `storage_type`."""
    x = np.asarray(x)
    if source is DType.BFLOAT16:
        x = np.asarray(x.astype(np.uint32) << np.uint32(16)).view(np.float32)
    elif source.is_float8:
        x = _from_float8(x, source)
    if dtype.is_float8:
        return np.asarray(_to_float8(x.astype(np.float32), dtype))
    if dtype is DType.UINT8 and source.is_float:  # as in ATen. On Arm, NumPy would turn a negative number into 0
        x = x.astype(np.int64)
    if dtype is not DType.BFLOAT16:
        return x.astype(dtype.value)
    bits = x.astype(np.float32).view(np.uint32).astype(np.int64)
    return np.where(x != x, 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def evaluate(op: Op, args: list[Any], source: DType, dtype: DType) -> Any:
    """Apply `op` to arrays of `storage_type(source)`."""
    with np.errstate(all="ignore"):
        if op is Op.CAST:
            return convert(args[0], source, dtype)
        if op is Op.BITCAST:
            return np.asarray(args[0]).view(storage_type(dtype))
        assert op.reference is not None
        return np.asarray(op.reference(*args)).astype(storage_type(dtype), copy=False)
