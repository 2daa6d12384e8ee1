"""Turns torch's symbolic sizes into indices, and checks at run time what tracing assumed about them."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce
from typing import Any, Protocol

import sympy
from torch.fx import Node as GraphNode

from stridewise_ir import (
    DType,
    Formula,
    HostOp,
    Index,
    Scalar,
    Symbol,
    is_nonnegative,
    larger,
    leaves,
    product,
    smaller,
    total,
)

from . import _torch


class Host(Protocol):
    """Takes the steps that compute and check sizes."""

    def name(self, stem: str) -> str: ...

    def bind(self, variable: Symbol | Scalar, value: Formula) -> None: ...

    def scalar(self, stem: str, dtype: DType, value: Formula) -> Scalar: ...

    def check(self, condition: Formula, message: str) -> None: ...


_TYPICAL_SIZE = 1024


class Unbound(LookupError):
    """The program has no value for a symbol."""


class Sizes:
    def __init__(self, host: Host, facts: _torch.ShapeFacts) -> None:
        self._host = host
        self._facts = facts
        self._known: dict[Any, Any] = {}
        self._unchecked: dict[Any, None] = {}
        self._checked: set[Any] = set()

    def index(self, value: Any) -> Index:
        """An int, a SymInt or its expression. What the index algebra cannot express, the host computes."""
        if type(value) is int:
            return value
        root = _torch.expression(value)
        pending = [root]
        while pending:
            expr = pending[-1]
            if expr in self._known:
                pending.pop()
            elif not _is_in_algebra(expr):
                self._compute_on_host(expr)
            elif missing := [arg for arg in expr.args if arg not in self._known]:
                pending += missing
            else:
                self._combine(expr, [self._known[arg] for arg in expr.args])
        return self._known[root]  # type: ignore[no-any-return]

    def indices(self, values: Any) -> tuple[Index, ...]:
        return tuple(map(self.index, values))

    def knows(self, tree: Any) -> bool:
        try:
            self.indices(leaves(tree))
        except Unbound:
            return False
        return True

    def declare(self, value: Any) -> Symbol:
        """A symbol that stands for `value` from now on. The caller binds it."""
        expr = _torch.expression(value)
        low, high = self._facts.limits(expr)
        hint = self._facts.example(expr)
        if hint is None:
            hint = max(low or 0, _TYPICAL_SIZE if high is None else min(high, _TYPICAL_SIZE))
        symbol = Symbol(self._host.name(str(expr) if expr.is_Symbol else "size"), low, high, hint)
        self._known[expr] = symbol
        return symbol

    def assume(self, value: Any, number: int) -> None:
        self._known[_torch.expression(value)] = number

    def remember_float(self, value: Any, scalar: Scalar) -> None:
        if (expr := _torch.expression(value)).is_Symbol:
            self._known.setdefault(expr, scalar)

    def bind_new_symbols(self, node: GraphNode, result: Any) -> None:
        """Read the data-dependent numbers in a node's result, and check everything that was assumed of them."""
        for symbol, value, divisor in self._facts.new_symbols(node, result):
            by = self.index(divisor)
            self.bind_unbacked(symbol, value if by == 1 else HostOp.FLOOR_DIV(value, by))

    def bind_unbacked(self, symbol: Any, value: Formula) -> None:
        if symbol in self._known:
            self._host.check(HostOp.EQ(value, self._known[symbol]), f"{symbol} has changed")
            return
        assumed = [fact for fact in self._facts.assumptions() if symbol in fact.free_symbols]
        if symbol.is_integer:
            self._host.bind(self.declare(symbol), value)
            low, high = self._facts.limits(symbol)
            assumed += [] if low is None else [sympy.Ge(symbol, low, evaluate=False)]
            assumed += [] if high is None else [sympy.Le(symbol, high, evaluate=False)]
        else:
            self._known[symbol] = self._host.scalar(str(symbol), DType.FLOAT64, value)
        if (replacement := self._facts.replacement(symbol)) is not symbol:
            assumed.append(sympy.Eq(symbol, replacement, evaluate=False))
            if replacement.is_Symbol:
                self._known.setdefault(replacement, self._known[symbol])
        self._unchecked.update(dict.fromkeys(assumed))
        self._check_assumptions()

    def symbols_bound_by(self, node: GraphNode) -> list[Any]:
        return [symbol for symbol, _, _ in self._facts.new_symbols(node, None)]

    def is_checked(self, condition: Any) -> bool:
        return _torch.expression(condition) in self._checked

    def _check_assumptions(self) -> None:
        for fact in list(self._unchecked):
            try:
                formula = self._formula(fact)
            except Unbound:
                continue  # until its last symbol is bound
            del self._unchecked[fact]
            if fact not in self._checked:
                self._checked.add(fact)
                self._host.check(formula, f"Runtime assertion failed for expression {fact}")

    def _formula(self, expr: Any) -> Formula:
        found = _torch.translate(expr, self._symbol)
        return found if isinstance(found, Formula) else HostOp.VALUE(found)

    def _symbol(self, symbol: Any) -> Any:
        if symbol in self._known:
            return self._known[symbol]
        replacement = self._facts.replacement(symbol)
        if replacement is symbol or not symbol.is_integer or str(symbol).startswith("u"):
            raise Unbound(f"nothing gives the value of {symbol}")
        return self.index(replacement)  # a guard holds the two equal

    def _compute_on_host(self, expr: Any) -> None:
        formula = self._formula(expr)
        self._host.bind(self.declare(expr), HostOp.INT(formula))

    def _combine(self, expr: Any, args: list[Index]) -> None:
        if expr.is_Integer:
            self._known[expr] = int(expr)
        elif expr.is_Symbol:
            self._known[expr] = self._symbol(expr)
        elif expr.is_Add or expr.is_Mul:
            self._known[expr] = total(args) if expr.is_Add else product(args)
        elif expr.is_Pow:
            self._known[expr] = product([args[0]] * int(expr.exp))
        elif isinstance(expr, _torch.MINIMA + _torch.MAXIMA):
            self._known[expr] = reduce(smaller if isinstance(expr, _torch.MINIMA) else larger, args)
        elif not is_nonnegative(args[1]):
            self._compute_on_host(expr)
        elif isinstance(expr, _torch.REMAINDERS):
            self._known[expr] = args[0] % args[1]
        else:
            self._known[expr] = args[0] // args[1]


def lower_condition(condition: Any, symbols: Mapping[Any, Symbol]) -> Formula:
    """A relation between torch's symbols, such as a guard, over the symbols that stand for them."""
    return HostOp.BOOL(_torch.translate(condition, symbols.__getitem__))


def _is_in_algebra(expr: Any) -> bool:
    if expr.is_Pow:
        return bool(expr.exp.is_Integer and expr.exp >= 0 and expr.base.is_integer)
    functions = _torch.FLOOR_DIVISIONS + _torch.REMAINDERS + _torch.MINIMA + _torch.MAXIMA
    if isinstance(expr, (sympy.Add, sympy.Mul, *functions)):
        return all(arg.is_integer for arg in expr.args)
    return bool(expr.is_Integer or expr.is_Symbol)
