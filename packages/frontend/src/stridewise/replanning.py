"""A program is right for all sizes, but planned for typical ones. A call that outgrows them gets a plan of its own."""

import copy
import logging
from collections.abc import Callable, Mapping
from functools import partial
from operator import itemgetter
from typing import Any

from stridewise_ir import Bind, Buffer, Compute, Index, Program, Symbol, bodies_in, hint, substitute, total, variables

from .compiled import Boxed, Storable
from .recipes import Recipe

_GROWTH = 8
"""A plan serves sizes of less than this many times its own."""
_LEAST_BYTES = 1 << 20
_MOST_PLANS = 8
_MOST_REMEMBERED = 4096

_Sizes = tuple[int, ...]
_log = logging.getLogger("stridewise.replanning")


def with_replanning(first: Boxed, lowered: Program, finish: Callable[[Program], Boxed]) -> Boxed:
    """`first` is what `finish` makes of `lowered`."""
    buffers = [x for x in (*lowered.inputs, *lowered.defined) if isinstance(x, Buffer)]
    extents = [axis.extent for step in lowered.steps if isinstance(step, Compute) for axis in step.axes + step.inner]
    sizes = set(variables([extents, [x.shape for x in buffers]]))
    positions = {x: at for at, x in enumerate(lowered.inputs) if isinstance(x, Symbol) and x in sizes}
    if not positions:
        return first
    recipe = Recipe(partial(_compile_for, lowered, finish, tuple(positions)))
    return Plans(first, recipe, positions, [x.nbytes for x in buffers])


class Plans(Storable):
    """Sizes get the earliest plan that serves them, so equal calls keep giving equal bits."""

    def __init__(
        self, first: Boxed, recipe: Recipe[_Sizes], positions: Mapping[Symbol, int], buffer_bytes: list[Index]
    ) -> None:
        self._recipe, self._positions = recipe, positions
        self._read = itemgetter(*positions.values())
        self._plans = [(tuple(map(hint, positions)), first)]
        self._chosen: dict[Any, Boxed] = {}
        self._varying_bytes = total(n for n in buffer_bytes if not isinstance(n, int))
        self._least_bytes = max(_LEAST_BYTES, sum(n for n in buffer_bytes if isinstance(n, int)))
        """A smaller call is over soon, or its time goes into reading weights."""

    def __call__(self, args: list[Any]) -> Any:
        key = self._read(args)
        if (run := self._chosen.get(key)) is None:
            with self._recipe.lock:
                if len(self._chosen) >= _MOST_REMEMBERED:
                    self._chosen.clear()
                run = self._chosen[key] = self._plan_for(key if isinstance(key, tuple) else (key,))
        return run(args)

    def _plan_for(self, sizes: _Sizes) -> Boxed:
        growths = [max(n / max(typical, 1) for n, typical in zip(sizes, planned)) for planned, _ in self._plans]
        if growths[0] < _GROWTH or self._bytes_at(sizes) < self._least_bytes:
            return self._plans[0][1]
        if min(growths) >= _GROWTH and len(self._plans) < _MOST_PLANS:
            _log.info("planning again, for %s", dict(zip(self._positions, sizes)))
            self._plans.append((sizes, self._recipe.make(sizes)))
            return self._plans[-1][1]
        serving = (at for at, growth in enumerate(growths) if growth < _GROWTH)
        return self._plans[next(serving, growths.index(min(growths)))][1]

    def _bytes_at(self, sizes: _Sizes) -> int:
        return hint(substitute(self._varying_bytes, dict(zip(self._positions, sizes))))


def _compile_for(
    lowered: Program, finish: Callable[[Program], Boxed], symbols: tuple[Symbol, ...], sizes: _Sizes
) -> Boxed:
    hints = dict(zip(symbols, sizes))
    for step in lowered.steps:  # sizes that the host computes from those, as for a fractional scale
        if not (isinstance(step, Bind) and isinstance(step.variable, Symbol) and step.uses):
            continue
        if all(x in hints or isinstance(x, int | float) for x in step.value.leaves):
            hints[step.variable] = int(step.value.evaluate(lambda x: hints.get(x, x)))
    # A copy in which the symbols, and only they, are others.
    copies: dict[int, Any] = {
        id(constant): constant for x in (lowered, *bodies_in(lowered)) for constant in x.constants.values()
    }
    copies |= {id(x): Symbol(x.name, x.low, x.high, size) for x, size in hints.items()}
    return finish(copy.deepcopy(lowered, copies))
