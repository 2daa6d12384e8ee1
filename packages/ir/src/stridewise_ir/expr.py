"""Scalar expressions: what one element is, as a pure graph with no control flow.

Build them with the functions and operators here, which check types and simplify. Nothing is promoted: a Python
number takes the dtype of the expression beside it. `==` is identity, so equality is `.eq` and `.ne`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, reduce
from typing import Any, TypeAlias

import numpy as np

from .dtypes import DType
from .index import Axis, Index, Indirect, Symbol, Symbolic, is_nonnegative, terms
from .memory import Pointer, View
from .node import Node, rewrite, walk
from .ops import Fault, Op, convert, evaluate, storage_type


def _operator(op: Op, reflected: bool = False) -> Callable[[Expr, Operand], Expr]:
    return (lambda a, b: apply(op, b, a)) if reflected else (lambda a, b: apply(op, a, b))


class Expr(Node):
    """A value of one dtype."""

    dtype: DType

    __add__, __radd__ = _operator(Op.ADD), _operator(Op.ADD, True)
    __sub__, __rsub__ = _operator(Op.SUB), _operator(Op.SUB, True)
    __mul__, __rmul__ = _operator(Op.MUL), _operator(Op.MUL, True)
    __truediv__, __rtruediv__ = _operator(Op.DIV), _operator(Op.DIV, True)
    __and__, __or__, __xor__ = _operator(Op.AND), _operator(Op.OR), _operator(Op.XOR)
    __lshift__, __rshift__ = _operator(Op.SHL), _operator(Op.SHR)
    __lt__, __gt__ = _operator(Op.LT), _operator(Op.LT, True)
    __le__, __ge__ = _operator(Op.LE), _operator(Op.LE, True)
    eq, ne = _operator(Op.EQ), _operator(Op.NE)

    def __neg__(self) -> Expr:
        return apply(Op.NEG, self)

    def __abs__(self) -> Expr:
        return apply(Op.ABS, self)

    def __invert__(self) -> Expr:
        return apply(Op.NOT, self)

    def to(self, dtype: DType) -> Expr:
        """Convert as torch does."""
        if dtype is self.dtype:
            return self
        if DType.FLOAT32 not in (dtype, self.dtype) and (dtype.is_narrow_float or self.dtype.is_narrow_float):
            return self.to(DType.FLOAT32).to(dtype)
        if self.dtype.is_float and dtype.is_integer and dtype not in (DType.INT32, DType.INT64):
            return self.to(DType.INT32 if dtype.is_signed else DType.INT64).to(dtype)
        match self:
            case Apply(Op.CAST, (original,)) if original.dtype is dtype and _widens(dtype, self.dtype):
                return original
            case Apply(Op.CAST, (Apply(Op.CAST, (small,)) as exact,)) if self.dtype.is_half and small.dtype.bits == 8:
                return exact  # a 16-bit float holds every value of 8 bits
        return _fold(Op.CAST, (self,), dtype)

    def bitcast(self, dtype: DType) -> Expr:
        if dtype.itemsize != self.dtype.itemsize or DType.BOOL in (dtype, self.dtype):
            raise TypeError(f"cannot reinterpret {self.dtype} as {dtype}")
        return self if dtype is self.dtype else _fold(Op.BITCAST, (self,), dtype)

    def as_index(self, bound: Index) -> Index:
        """This integer as an index, trusted to be in `range(bound)`. Use `require` first if it may not be."""
        wide = self.to(DType.INT64)
        if isinstance(wide, Const):
            return int(wide.value)
        return wide.index if isinstance(wide, IndexValue) else Indirect(wide, bound)


Operand: TypeAlias = Expr | float


@dataclass(frozen=True, eq=False, repr=False)
class Const(Expr):
    """Built by `const`. The value is kept as text, so that 0.0 and -0.0 differ and NaN equals itself."""

    text: str
    dtype: DType

    @cached_property
    def value(self) -> float:
        """A Python float, int or bool that the dtype holds exactly."""
        if self.dtype.is_float:
            return float(self.text)
        return int(self.text) if self.dtype.is_integer else self.text == "True"

    @property
    def array(self) -> Any:
        if self.dtype.is_narrow_float:
            return convert(np.float32(self.value), DType.FLOAT32, self.dtype)
        return np.asarray(self.value, storage_type(self.dtype))


@dataclass(frozen=True, eq=False, repr=False)
class Scalar(Expr):
    """A float64 or int64 that the host knows at run time and passes by value. Sizes are `Symbol`s instead."""

    name: str
    dtype: DType


@dataclass(frozen=True, eq=False, repr=False)
class IndexValue(Expr):
    """An index as an int64. Built by `index_value`."""

    index: Index
    dtype = DType.INT64

    def _operands(self) -> Iterable[object]:
        return (self.index,)

    def rebuild(self, new: Callable[[Any], Any]) -> Any:
        return index_value(new(self.index))


@dataclass(frozen=True, eq=False, repr=False)
class NonNegative(Expr):
    """`index >= 0`: the form of every test on positions, so that targets can cut loops at it."""

    index: Index
    dtype = DType.BOOL

    def _operands(self) -> Iterable[object]:
        return (self.index,)

    def rebuild(self, new: Callable[[Any], Any]) -> Any:
        return nonnegative(new(self.index))


@dataclass(frozen=True, eq=False, repr=False)
class Load(Expr):
    """An element. Where `mask` is false no memory is touched and the value is unspecified. Built by `load`."""

    source: View | Pointer
    indices: tuple[Index, ...]
    mask: Expr | None

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.source.dtype

    @cached_property
    def address(self) -> Index:
        return self.source.address(self.indices)

    def _operands(self) -> Iterable[object]:
        return *self.indices, self.mask

    def rebuild(self, new: Callable[[Any], Any]) -> Any:
        return load(self.source, [new(i) for i in self.indices], new(self.mask))


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Expr):
    """Built by `apply`, `where`, the operators and the casts."""

    op: Op
    args: tuple[Expr, ...]
    dtype: DType

    def _operands(self) -> Iterable[object]:
        return self.args

    def rebuild(self, new: Callable[[Any], Any]) -> Any:
        if self.op is Op.CAST:
            return new(self.args[0]).to(self.dtype)
        if self.op is Op.BITCAST:
            return new(self.args[0]).bitcast(self.dtype)
        return apply(self.op, *map(new, self.args))


@dataclass(frozen=True, eq=False, repr=False)
class Require(Expr):
    """`value` where `condition` holds. Elsewhere the kernel reports `fault`. Built by `require`.

    It is then 0, though a target may leave a float as it is: only integers reach an address unchecked.
    """

    value: Expr
    condition: Expr
    fault: Fault

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.value.dtype

    def _operands(self) -> Iterable[object]:
        return self.value, self.condition

    def rebuild(self, new: Callable[[Any], Any]) -> Any:
        return require(new(self.value), new(self.condition), self.fault)


@dataclass(frozen=True, eq=False, repr=False)
class _Fold(Expr):
    op: Op
    over: tuple[Axis, ...]
    body: Expr

    @cached_property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.body.dtype

    def _operands(self) -> Iterable[object]:
        return (self.body,)

    def rebuild(self, new: Callable[[Any], Any]) -> Any:
        return type(self)(self.op, self.over, new(self.body))


class Reduce(_Fold):
    """`body` combined over all positions of `over`, in any order: ADD, MUL, MINIMUM, MAXIMUM or a statistic."""

    def _free_axes(self, below: frozenset[Any]) -> frozenset[Any]:
        return below - frozenset(self.over)


class Scan(_Fold):
    """`body` combined up to and including the position on its one axis: ADD, MUL, MINIMUM, MAXIMUM, LOGADDEXP."""

    @property
    def is_sequential(self) -> bool:
        """Whether a CPU must go in order, as eager does: a later run of factors may overflow though no prefix does."""
        return self.op is Op.MUL and self.dtype.is_float

    def _free_axes(self, below: frozenset[Any]) -> frozenset[Any]:
        return below | frozenset(self.over)


class Weight(_Fold):
    """In attention: `exp(body - top)`, where `top` is the MAXIMUM of `body` over the keys. 0 if that is -inf."""


@dataclass(frozen=True, eq=False, repr=False)
class Listed(Expr):
    """In attention: whether a block of scores is among the first `count` of a list, whose slots are `over`.

    `entry` is compared with `position // size`, and is the same for `side` positions of the other axis, as is `count`.
    A block is in at most one list. One that is in none is hidden.
    """

    over: tuple[Axis, ...]
    count: Expr
    entry: Expr
    position: Index
    size: int
    side: int
    dtype = DType.BOOL

    def _operands(self) -> Iterable[object]:
        return self.count, self.entry, self.position

    def _free_axes(self, below: frozenset[Any]) -> frozenset[Any]:
        return below - frozenset(self.over)

    def rebuild(self, new: Callable[[Any], Any]) -> Any:
        return Listed(self.over, new(self.count), new(self.entry), new(self.position), self.size, self.side)


@dataclass(frozen=True, eq=False, repr=False)
class Contraction(Expr):
    """The sum of `left * right` over all positions of `over`, in any order. The products need not be rounded.

    `dtype` is the accumulator's: float32, float64 or int32. The operands keep their own, which may be narrower.
    """

    over: tuple[Axis, ...]
    left: Expr
    right: Expr
    dtype: DType

    def _operands(self) -> Iterable[object]:
        return self.left, self.right

    def _free_axes(self, below: frozenset[Any]) -> frozenset[Any]:
        return below - frozenset(self.over)

    def rebuild(self, new: Callable[[Any], Any]) -> Any:
        return Contraction(self.over, new(self.left), new(self.right), self.dtype)

    def as_sum(self) -> Reduce:
        return Reduce(Op.ADD, self.over, self.left.to(self.dtype) * self.right.to(self.dtype))


@dataclass(frozen=True, eq=False, repr=False)
class AnchorValue(Expr):
    """In a kernel with an anchor: its unrounded result at the current position of the outer axes."""

    at: tuple[Axis, ...]
    dtype: DType

    def _free_axes(self, below: frozenset[Any]) -> frozenset[Any]:
        return frozenset(self.at)


def rebound(node: Any, axes: Mapping[Any, Any]) -> Any:
    """A node that binds axes, over others in their place. `rewrite` changes only those that are free."""
    if not isinstance(node, _Fold | Contraction | Listed):
        return node
    over = tuple(axes.get(axis, axis) for axis in node.over)
    parts: list[Any] = [over if field.name == "over" else getattr(node, field.name) for field in fields(node)]
    return type(node)(*parts)


def const(value: float, dtype: DType) -> Const:
    """`value` rounded or wrapped to `dtype`."""
    if dtype.is_float:
        with np.errstate(all="ignore"):
            narrow = np.float64(value) if dtype is DType.FLOAT64 else np.float32(value)
            if dtype.is_narrow_float:
                narrow = convert(convert(narrow, DType.FLOAT32, dtype), dtype, DType.FLOAT32)
        return Const(repr(float(narrow)), dtype)
    if dtype is DType.BOOL:
        return Const(str(bool(value)), dtype)
    lowest = int(dtype.lowest)
    whole = int(value) if math.isfinite(value) else lowest
    return Const(str((whole - lowest) % (1 << dtype.bits) + lowest), dtype)


TRUE, FALSE = const(True, DType.BOOL), const(False, DType.BOOL)


def index_value(index: Index) -> Expr:
    if isinstance(index, Indirect):
        return index.value  # type: ignore[no-any-return]
    return const(index, DType.INT64) if isinstance(index, int) else IndexValue(index)


def nonnegative(index: Index) -> Expr:
    if is_nonnegative(index):
        return TRUE
    if is_nonnegative(-1 - index):
        return FALSE
    for unit in sorted({abs(factor) for atoms, factor in terms(index) if atoms}, reverse=True):
        # `32 * i + j >= 0` with j < 32 does not depend on j.
        if unit > 1 and _atoms(coarse := index // unit) <= _atoms(index):
            return NonNegative(coarse)
    return NonNegative(index)


def _atoms(index: Index) -> set[Symbolic]:
    return {atom for atoms, _ in terms(index) for atom in atoms}


def within(index: Index, start: Index, stop: Index) -> Expr:
    """`start <= index < stop`."""
    return nonnegative(index - start) & nonnegative(stop - 1 - index)


def all_of(masks: Iterable[Expr]) -> Expr:
    return reduce(operator.and_, masks, TRUE)


def load(source: View | Pointer, indices: Sequence[Index], mask: Expr | None = None) -> Expr:
    if isinstance(source, View):
        if len(indices) != len(source.shape):
            raise ValueError(f"{len(indices)} indices for {source}, which has {len(source.shape)} dimensions")
        if 0 in source.shape:
            mask = FALSE
        indices = [0 if n == 1 else i for i, n in zip(indices, source.shape)]
    if mask is FALSE:
        return const(0, source.dtype)
    return Load(source, tuple(indices), None if mask is TRUE else mask)


def require(value: Expr, condition: Expr, fault: Fault) -> Expr:
    return value if condition is TRUE else Require(value, condition, fault)


def masked(value: Expr, mask: Expr | None) -> Expr:
    """`value` where `mask` holds. Elsewhere it is unspecified, touches no memory and reports no fault."""
    if mask is None or mask is TRUE:
        return value

    def restrict(node: Node) -> Node:
        if isinstance(node, Load) and not _is_always_inside(node):
            return load(node.source, node.indices, mask if node.mask is None else mask & node.mask)
        if isinstance(node, Require):
            return require(node.value, node.condition | ~mask, node.fault)
        return node

    return rewrite([value], rule=restrict)[0]  # type: ignore[no-any-return]


def _is_always_inside(access: Load) -> bool:
    """Such a load is left unmasked, so that the positions of a window share it."""
    if isinstance(access.source, Pointer) or any(isinstance(n, Indirect) for n in walk(access.indices)):
        return False
    return all(within(i, 0, n) is TRUE for i, n in zip(access.indices, access.source.shape))


def where(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    """Both sides are always evaluated."""
    return apply(Op.WHERE, condition, then, otherwise)


def apply(op: Op, *operands: Operand) -> Expr:
    """Any primitive but the casts. It folds constants, and uses no identity that could change a float."""
    values = operands[1:] if op is Op.WHERE else operands
    dtypes = {value.dtype for value in values if isinstance(value, Expr)}
    if len(operands) != op.arity or len(dtypes) != 1 or not dtypes <= op.dtypes:
        raise TypeError(f"{op.label} does not take ({', '.join(str(getattr(x, 'dtype', x)) for x in operands)})")
    dtype = dtypes.pop()
    args = tuple(x if isinstance(x, Expr) else const(x, dtype) for x in operands)
    if op is Op.WHERE and args[0].dtype is not DType.BOOL:
        raise TypeError(f"the condition of where is {args[0].dtype}, not bool")
    simpler = _simplified(op, args)
    return _fold(op, args, DType.BOOL if op.compares else dtype) if simpler is None else simpler


def _simplified(op: Op, args: tuple[Expr, ...]) -> Expr | None:
    """The identities of selection, of logic and of positions, or None if none applies."""
    if op is Op.WHERE:
        condition, then, otherwise = args
        if condition is TRUE or then is otherwise:
            return then
        if condition is FALSE:
            return otherwise
    elif op in (Op.AND, Op.OR) and args[0].dtype is DType.BOOL:
        neutral, decisive = (TRUE, FALSE) if op is Op.AND else (FALSE, TRUE)
        a, b = args
        if b is neutral or a is decisive or a is b:
            return a
        if a is neutral or b is decisive:
            return b
    elif op is Op.NOT and isinstance(args[0], NonNegative):
        return nonnegative(-1 - args[0].index)
    elif op in (Op.LT, Op.LE) and (gap := _index_arithmetic(Op.SUB, args[1], args[0])) is not None:
        return nonnegative(gap - (op is Op.LT))
    elif op in (Op.ADD, Op.SUB, Op.MUL) and (position := _index_arithmetic(op, args[0], args[1])) is not None:
        return index_value(position)
    return None


def _small_index(value: Expr) -> Index | None:
    """The index behind an int64, if arithmetic on it is too small to wrap."""
    if isinstance(value, Const) and value.dtype is DType.INT64:
        return int(value.value) if abs(value.value) < 1 << 16 else None
    if isinstance(value, IndexValue) and all(len(a) < 2 and abs(n) < 1 << 16 for a, n in terms(value.index)):
        return value.index
    return None


def _index_arithmetic(op: Op, a: Expr, b: Expr) -> Index | None:
    left, right = _small_index(a), _small_index(b)
    if left is None or right is None:
        return None
    if op is Op.MUL:
        is_scaling = isinstance(left, int) or isinstance(right, int)
        return left * right if is_scaling and not any(map(_may_be_huge, walk([left, right]))) else None
    return left + right if op is Op.ADD else left - right


def _may_be_huge(node: Node) -> bool:
    """Memory bounds a size, but a symbol may also be any integer of the user's, such as a seed."""
    return isinstance(node, Symbol) and (node.low is None or abs(node.hint) >= 1 << 32)


def _fold(op: Op, args: tuple[Expr, ...], dtype: DType) -> Expr:
    arrays = [arg.array for arg in args if isinstance(arg, Const)] if isinstance(args[0], Const) else []
    if len(arrays) < len(args):
        return Apply(op, args, dtype)
    result = evaluate(op, arrays, args[-1].dtype, dtype)
    if op is Op.BITCAST and dtype.is_float and np.isnan(convert(result, dtype, DType.FLOAT64)):
        return Apply(op, args, dtype)  # a constant would lose the bits of this NaN
    return const(convert(result, dtype, dtype.computed_as).item(), dtype)


def _widens(source: DType, dtype: DType) -> bool:
    """Whether casting to `dtype` and back changes nothing."""
    same_kind = (source.is_float and dtype.is_float) or (source.is_integer and dtype.is_integer)
    return source is DType.BOOL or (same_kind and source.bits < dtype.bits)
