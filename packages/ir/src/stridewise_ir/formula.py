"""Numbers that the host computes: by Python's arithmetic, from sizes, scalars and readings of tensors."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from functools import reduce
from typing import Any

from .index import FloorDiv, Max, Min, Mod, Sum, Symbolic, value_range

_SUM, _ATOM = 8, 12


class HostOp(Enum):
    """Each has its Python text, its meaning, and how tightly the text binds. Calling one builds a `Formula`."""

    VALUE = "{0}", lambda x: x, -1
    SELECT = "{1} if {0} else {2}", None, 0
    OR = "{0} or {1}", None, 1
    AND = "{0} and {1}", None, 2
    NOT = "not {0}", operator.not_, 3
    EQ = "{0} == {1}", operator.eq, 4
    NE = "{0} != {1}", operator.ne, 4
    LT = "{0} < {1}", operator.lt, 4
    LE = "{0} <= {1}", operator.le, 4
    GT = "{0} > {1}", operator.gt, 4
    GE = "{0} >= {1}", operator.ge, 4
    BIT_OR = "{0} | {1}", operator.or_, 5
    BIT_XOR = "{0} ^ {1}", operator.xor, 6
    BIT_AND = "{0} & {1}", operator.and_, 7
    ADD = "{0} + {1}", operator.add, _SUM
    SUB = "{0} - {1}", operator.sub, _SUM
    MUL = "{0} * {1}", operator.mul, 9
    DIV = "{0} / {1}", operator.truediv, 9
    FLOOR_DIV = "{0} // {1}", operator.floordiv, 9
    MOD = "{0} % {1}", operator.mod, 9
    NEG = "-{0}", operator.neg, 10
    POW = "{0} ** {1}", operator.pow, 11

    BOOL = "bool({0})", bool
    INT = "int({0})", int
    FLOAT = "float({0})", float
    ABS = "abs({0})", abs
    MIN = "min({0}, {1})", min
    MAX = "max({0}, {1})", max
    ROUND = "round({0})", round
    ROUND_TO = "round({0}, {1})", round
    FLOOR = "math.floor({0})", math.floor
    CEIL = "math.ceil({0})", math.ceil
    SQRT = "math.sqrt({0})", math.sqrt
    EXP = "math.exp({0})", math.exp
    LOG = "math.log({0})", math.log
    LOG2 = "math.log2({0})", math.log2
    SIN = "math.sin({0})", math.sin
    COS = "math.cos({0})", math.cos
    TAN = "math.tan({0})", math.tan
    ASIN = "math.asin({0})", math.asin
    ACOS = "math.acos({0})", math.acos
    ATAN = "math.atan({0})", math.atan
    SINH = "math.sinh({0})", math.sinh
    COSH = "math.cosh({0})", math.cosh
    TANH = "math.tanh({0})", math.tanh
    ASINH = "math.asinh({0})", math.asinh

    # Readings. The text is for a tensor, and the meaning for a NumPy array that has its storage to itself.
    SIZE = "{0}.size({1})", lambda x, dim: x.shape[dim]
    STRIDE = "{0}.stride({1})", lambda x, dim: x.strides[dim] // x.itemsize
    STORAGE_OFFSET = "{0}.storage_offset()", lambda x: 0
    STORAGE_LEFT = (
        "{0}.untyped_storage().nbytes() - {0}.storage_offset() * {0}.element_size()",
        lambda x: x.size and x.itemsize + sum((n - 1) * stride for n, stride in zip(x.shape, x.strides)),
        _SUM,
    )
    """The bytes from a tensor's first element to the end of its storage."""
    ITEM = "{0}.item()", lambda x: x.item()
    ELEMENT = "{0}[{1}]", operator.getitem
    """Of a list or tuple that a call returned."""

    def __init__(self, text: str, function: Any, precedence: int = _ATOM) -> None:
        self.text, self.function, self.precedence = text, function, precedence

    @property
    def is_operator(self) -> bool:
        return self.precedence < _ATOM

    def __call__(self, *operands: Any) -> Formula:
        return Formula(self, operands)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return getattr, (HostOp, self.name)

    def __repr__(self) -> str:
        return f"HostOp.{self.name}"


@dataclass(frozen=True)
class Formula:
    """An operand is a formula, an index, a scalar or a Python number. What is read is a view, a buffer or a handle."""

    operation: HostOp
    operands: tuple[Any, ...]

    def walk(self) -> Iterator[Any]:
        """This formula, and every operand under it."""
        yield self
        for operand in self.operands:
            yield from operand.walk() if isinstance(operand, Formula) else [operand]

    @property
    def leaves(self) -> tuple[Any, ...]:
        return tuple(x for x in self.walk() if not isinstance(x, Formula))

    def has(self, operation: HostOp) -> bool:
        return any(isinstance(x, Formula) and x.operation is operation for x in self.walk())

    def map_leaves(self, new: Callable[[Any], Any]) -> Formula:
        return self.operation(*(x.map_leaves(new) if isinstance(x, Formula) else new(x) for x in self.operands))

    def evaluate(self, value_of: Callable[[Any], Any]) -> Any:
        """`value_of` gives the number or array for a leaf. As in Python, a side that is not taken is not computed."""

        def operand(at: int) -> Any:
            x = self.operands[at]
            return x.evaluate(value_of) if isinstance(x, Formula) else value_of(x)

        match self.operation:
            case HostOp.SELECT:
                return operand(1 if operand(0) else 2)
            case HostOp.OR:
                return operand(0) or operand(1)
            case HostOp.AND:
                return operand(0) and operand(1)
        return self.operation.function(*map(operand, range(len(self.operands))))

    def python(self, text_of: Callable[[Any], str] = str) -> str:
        """Source that needs `math` in scope. The text of a leaf binds at least as tightly as a sum."""
        op = self.operation

        def operand(at: int, x: Any) -> str:
            if isinstance(x, Formula):
                text, precedence = x.python(text_of), x.operation.precedence
            else:
                text = text_of(x)
                precedence = _ATOM if text.replace(".", "_").isidentifier() or _is_plain_number(x) else _SUM
            is_enclosed = op is HostOp.VALUE or (op.precedence == _ATOM and not op.text.startswith(f"{{{at}}}"))
            needed = _ATOM if op.text.startswith("{0}.") else min(op.precedence + 1, _ATOM)
            return text if is_enclosed or precedence >= needed else f"({text})"

        return op.text.format(*(operand(at, x) for at, x in enumerate(self.operands)))

    def __str__(self) -> str:
        return self.python()


def as_formula(size: Symbolic) -> Formula:
    """The last operation of a compound size."""
    match size:
        case Sum():
            factors = ([*atoms, n] if n != 1 or not atoms else atoms for atoms, n in size.terms)
            return HostOp.VALUE(reduce(HostOp.ADD, (reduce(HostOp.MUL, each) for each in factors)))
        case Min() | Max():
            return (HostOp.MIN if isinstance(size, Min) else HostOp.MAX)(size.left, size.right)
        case FloorDiv() | Mod():
            # A divisor is zero only where there is nothing to address.
            divisor = size.right if value_range(size.right)[0] > 0 else HostOp.OR(size.right, 1)
            return (HostOp.MOD if isinstance(size, Mod) else HostOp.FLOOR_DIV)(size.left, divisor)
    raise TypeError(f"the host cannot compute {size}")


def _is_plain_number(x: Any) -> bool:
    return isinstance(x, int | float) and math.copysign(1, x) > 0
