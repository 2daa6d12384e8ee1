"""Rewrites the instructions that ptxas is known to assemble wrongly."""

import re

_PACKED = re.compile(r"(?m)^\s*(add|sub|min|max)\.([su]16)x2\s+(%\w+), ([-%\w]+), ([-%\w]+);")
_NEGATION = re.compile(r"(?m)^\s*neg\.s(16|32)\s+([%\w]+), ([%\w]+);")


def avoiding_assembler_faults(ptx: str) -> str:
    return _without_negations(_without_packed_integers(ptx))


def _without_packed_integers(ptx: str) -> str:
    """Work on each half by itself. ptxas can lose the constant of a packed addition (triton-lang/triton#11581)."""
    unpack = r".reg .b32 both; .reg .b16 a, b, c, d; mov.b32 both, \4; mov.b32 {a, b}, both; "
    unpack += r"mov.b32 both, \5; mov.b32 {c, d}, both;"
    return _PACKED.sub(r"{ " + unpack + r" \1.\2 a, a, c; \1.\2 b, b, d; mov.b32 \3, {a, b}; }", ptx)


def _without_negations(ptx: str) -> str:
    """Subtract from a zero that ptxas cannot see, our grid's second axis.

    It drops the negation of an operand when it fuses two integer minima or maxima (pytorch/pytorch#190973).
    """
    if not re.search(r"\b(min|max)\.[su](16|32)", ptx):
        return ptx
    hidden = r"{ .reg .b32 y; .reg .b\1 zero; mov.u32 y, %ctaid.y; cvt.u\1.u32 zero, y; sub.s\1 \2, zero, \3; }"
    return _NEGATION.sub(hidden, ptx)
