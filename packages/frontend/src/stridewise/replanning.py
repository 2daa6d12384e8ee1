"""A program is right for all sizes, but planned for typical ones. A call that it serves badly gets a plan of its own.

That is a call with far larger sizes, or with rows that fill vectors only if their length is known, as colours do.
"""

import logging
from collections.abc import Callable, Collection
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

from stridewise_ir import (
    Bind,
    Buffer,
    Compute,
    Index,
    Program,
    Symbol,
    Traits,
    hint,
    substitute,
    total,
    variables,
    with_sizes,
)

from .compiled import Boxed, Storable
from .recipes import Recipe

_GROWTH = 8
"""A plan serves sizes of less than this many times its own."""
_LEAST_BYTES = 1 << 20
_LEAST_BYTES_IN_SHORT_ROWS = 1 << 15
"""A smaller call is over soon, and so is not worth a plan."""
_MOST_PLANS = 8
_MOST_PLANS_FOR_SHORT_ROWS = 4
_MOST_REMEMBERED = 4096

_log = logging.getLogger("stridewise.replanning")


class _Sizes(NamedTuple):
    typical: tuple[int, ...]
    fixed: tuple[int | None, ...]
    """Those that a plan takes as constants."""

    def is_right_for(self, sizes: tuple[int, ...]) -> bool:
        return all(constant in (None, n) for constant, n in zip(self.fixed, sizes))


def with_replanning(
    first: Callable[[], Boxed], lowered: Program, finish: Callable[[Program], Boxed], traits: Traits
) -> Boxed:
    """`first` gives what `finish` makes of `lowered`."""
    buffers = [x for x in (*lowered.inputs, *lowered.defined) if isinstance(x, Buffer)]
    loops = [axis.extent for step in lowered.steps if isinstance(step, Compute) for axis in step.axes + step.inner]
    extents = {x for x in (*loops, *(size for buffer in buffers for size in buffer.shape)) if not isinstance(x, int)}
    used = set(variables(list(extents)))
    positions = {x: at for at, x in enumerate(lowered.inputs) if isinstance(x, Symbol) and x in used}
    if not positions:
        return first()
    recipe = Recipe(partial(_compile_for, lowered, finish, tuple(positions)))
    return Plans(first, recipe, positions, _Traffic(buffers), _ShortRows(lowered, extents, traits))


class _ShortRows:
    def __init__(self, lowered: Program, extents: Collection[Index], traits: Traits) -> None:
        inputs = (x for x in lowered.inputs if isinstance(x, Buffer) and len(x.shape) > 1)
        self._lengths = {size for x in inputs for size, step in zip(x.shape, x.whole.steps) if step == 1}
        self._short, self._extents = range(2, traits.shortest_run // 2), extents

    def fixed(self, sizes: dict[Symbol, int]) -> tuple[int | None, ...]:
        """The lengths of inputs' rows that fill no vector. Together they leave no extent below 2, for `with_sizes`."""
        found: dict[Symbol, int] = {}
        for symbol, n in sizes.items():
            is_short = symbol in self._lengths and n in self._short
            if is_short and not any(substitute(extent, found | {symbol: n}) in (0, 1) for extent in self._extents):
                found[symbol] = n
        return tuple(map(found.get, sizes))


class _Traffic:
    def __init__(self, buffers: list[Buffer]) -> None:
        self._varying = total(x.nbytes for x in buffers if not isinstance(x.nbytes, int))
        self._static = sum(x.nbytes for x in buffers if isinstance(x.nbytes, int))

    def reaches(self, least: int, sizes: dict[Symbol, int]) -> bool:
        """Where the buffers of static size outweigh the others, the time goes into reading weights."""
        return hint(substitute(self._varying, sizes)) >= max(least, self._static)


class Plans(Storable):
    """Sizes get the earliest plan that serves them, so equal calls keep giving equal bits."""

    def __init__(
        self,
        first: Callable[[], Boxed],
        recipe: Recipe[_Sizes],
        positions: dict[Symbol, int],
        traffic: _Traffic,
        short_rows: _ShortRows,
    ) -> None:
        self._recipe, self._symbols, self._read = recipe, tuple(positions), itemgetter(*positions.values())
        self._traffic, self._short_rows = traffic, short_rows
        self._plans: dict[_Sizes, Boxed] = {}
        self._chosen: dict[Any, Boxed] = {}
        traced = self._wanted(tuple(map(hint, positions)))
        self._plans[traced] = recipe.make(traced) if any(traced.fixed) else first()

    def __call__(self, args: list[Any]) -> Any:
        key = self._read(args)
        if (run := self._chosen.get(key)) is None:
            with self._recipe.lock:
                if len(self._chosen) >= _MOST_REMEMBERED:
                    self._chosen.clear()
                run = self._chosen[key] = self._plan_for(self._wanted(key if isinstance(key, tuple) else (key,)))
        return run(args)

    def _wanted(self, sizes: tuple[int, ...]) -> _Sizes:
        named, general = dict(zip(self._symbols, sizes)), _Sizes(sizes, (None,) * len(sizes))
        if not self._traffic.reaches(_LEAST_BYTES_IN_SHORT_ROWS, named):
            return next((_Sizes(sizes, x.fixed) for x in self._plans if x.is_right_for(sizes)), general)
        fixed = self._short_rows.fixed(named)
        taken = {planned.fixed for planned in self._plans if any(planned.fixed)}
        return _Sizes(sizes, fixed) if fixed in taken or len(taken) < _MOST_PLANS_FOR_SHORT_ROWS else general

    def _plan_for(self, wanted: _Sizes) -> Boxed:
        growths = {
            planned: max(n / max(typical, 1) for n, typical in zip(wanted.typical, planned.typical))
            for planned in self._plans
            if planned.fixed == wanted.fixed
        }
        is_large = self._traffic.reaches(_LEAST_BYTES, dict(zip(self._symbols, wanted.typical)))
        if serving := [planned for planned, growth in growths.items() if growth < _GROWTH or not is_large]:
            return self._plans[serving[0]]
        if growths and len(self._plans) >= _MOST_PLANS:
            return self._plans[min(growths, key=growths.__getitem__)]
        _log.info("planning again, for %s", dict(zip(self._symbols, wanted.typical)))
        plan = self._plans[wanted] = self._recipe.make(wanted)
        return plan


def _compile_for(
    lowered: Program, finish: Callable[[Program], Boxed], symbols: tuple[Symbol, ...], sizes: _Sizes
) -> Boxed:
    hints = dict(zip(symbols, sizes.typical))
    for step in lowered.steps:  # sizes that the host computes from those, as for a fractional scale
        if not (isinstance(step, Bind) and isinstance(step.variable, Symbol) and step.uses):
            continue
        if all(x in hints or isinstance(x, int | float) for x in step.value.leaves):
            hints[step.variable] = int(step.value.evaluate(lambda x: hints.get(x, x)))
    new: dict[Symbol, Index] = {x: Symbol(x.name, x.low, x.high, size) for x, size in hints.items()}
    return finish(with_sizes(lowered, new | {x: size for x, size in zip(symbols, sizes.fixed) if size}))
