"""The bytes that are alive at each step. Moving work keeps some buffers for longer, within a limit."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from stridewise_ir import Buffer, Program, Step, Variable, hint, variables

_MOST_GROWTH = 1.25  # over the peak of the program as it was traced, whose temporaries are counted until they go
_NEGLIGIBLE_BYTES = 1 << 22


class Life(NamedTuple):
    """The positions of the steps during which a buffer exists, as a range."""

    start: int
    stop: int


NEVER = Life(0, 0)


def memory_limit(program: Program) -> float:
    traced = Footprint(program.steps, {*program.inputs, *program.constants}, variables(program.outputs), 0)
    return traced.peak * _MOST_GROWTH + _NEGLIGIBLE_BYTES


class Footprint:
    """It follows the buffers that the steps allocate."""

    def __init__(
        self, steps: Sequence[Step], given: Collection[Variable | None], kept: Collection[Variable | None], limit: float
    ) -> None:
        self._limit = limit
        self.lives: dict[Buffer, Life] = {}
        for at, step in enumerate(steps):
            for x in (*step.defines, *step.uses):
                if isinstance(x, Buffer) and (x in self.lives or (x in step.defines and not (x in given or x.aliases))):
                    self.lives[x] = Life(self.lives.get(x, Life(at, at)).start, at + 1)
        self.lives |= self.lasting_until(kept, len(steps) + 1)
        changes = np.zeros(len(steps) + 2)
        for buffer, life in self.lives.items():
            changes[list(life)] += hint(buffer.nbytes), -hint(buffer.nbytes)
        self._alive = changes.cumsum()

    @property
    def peak(self) -> float:
        return float(self._alive.max())

    def lasting_until(self, buffers: Collection[Variable | None], stop: int) -> dict[Buffer, Life]:
        """The lives of those buffers that would have to grow."""
        known = (x for x in buffers if isinstance(x, Buffer) and x in self.lives)
        return {x: Life(self.lives[x].start, stop) for x in known if 0 < self.lives[x].stop < stop}

    def change(self, lives: Mapping[Buffer, Life]) -> bool:
        """Give buffers other lives, unless that adds to a step which is then over the limit."""
        moves = [(life, -hint(x.nbytes)) for x in lives if (life := self.lives[x]) != NEVER]
        moves += [(life, hint(x.nbytes)) for x, life in lives.items() if life != NEVER]
        if moves:
            start, stop = min(life.start for life, _ in moves), max(life.stop for life, _ in moves)
            added = np.zeros(stop - start)
            for life, nbytes in moves:
                added[life.start - start : life.stop - start] += nbytes
            if (self._alive[start:stop] + added)[added > 0].max(initial=0) > self._limit:
                return False
            self._alive[start:stop] += added
        self.lives.update(lives)
        return True
