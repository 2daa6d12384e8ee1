"""Binary search in sorted sequences."""

import math

from stridewise_ir import DType, Expr, HostOp, View, const, load, value_range, where

from .._torch import aten
from ..builder import At, Builder, Number, number
from ..elementwise import common_dtype, operand
from ..registry import Unsupported, lowers
from .gathers import checked_index

_LONGEST = 2**30 - 1


@lowers(aten.searchsorted)
def searchsorted(
    b: Builder,
    sequence: View,
    values: View | Number,
    *,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: View | None = None,
) -> View:
    """The steps are unrolled. They visit what ATen's do, so NaN and disorder give its answers too."""
    if not sequence.shape or side not in (None, "left", "right") or (right and side == "left"):
        raise Unsupported("its arguments are not valid")
    size, dtype = sequence.shape[-1], common_dtype([sequence, values])
    if (longest := value_range(size)[1]) > _LONGEST:
        if not b.draft.standalone:
            raise Unsupported("the length of the sequence is not known while compiling")
        b.draft.check(HostOp.LE(size, longest := _LONGEST), "the sequence is too long to search")

    def element(at: At) -> Expr:
        value, row = operand(values, at, dtype), at[: len(sequence.shape) - 1]
        start: Expr = const(0, DType.INT32)
        stop = number(size, DType.INT32)
        for _ in range(math.floor(longest).bit_length()):
            searching = start < stop
            middle = where(searching, (start + stop) >> 1, 0)
            index = middle.as_index(size)
            if sorter is not None:
                index = checked_index(load(sorter, (*row, index)), size)
            met = operand(sequence, (*row, index), dtype)
            beyond = met > value if right or side == "right" else met >= value
            start, stop = where(searching & ~beyond, middle + 1, start), where(beyond, middle, stop)
        return start

    return b.define(element)


@lowers(aten.bucketize)
def bucketize(b: Builder, values: View | Number, boundaries: View, *, out_int32: bool, right: bool) -> View:
    if len(boundaries.shape) != 1:
        raise Unsupported("its boundaries do not have one dimension")
    return searchsorted(b, boundaries, values, out_int32=out_int32, right=right)
