"""Memory for a call's private buffers. It is kept, since the first touch of a page costs more than the work on it."""

from .tensors import Tensor

_MOST_SPARE = 1 << 28  # bytes of idle arenas besides the first
_PATIENCE = 256
"""An arena is let go when this many calls in a row have needed less than half of it."""


class Arenas:
    def __init__(self) -> None:
        self._idle: list[Tensor] = []
        """Whoever pops one has it, so they need no lock."""
        self._small_calls = 0

    def take(self, nbytes: int) -> Tensor:
        try:
            arena = self._idle.pop()
        except IndexError:
            return Tensor.empty("uint8", (nbytes,), (1,))
        [size] = arena.shape
        self._small_calls = self._small_calls + 1 if 2 * nbytes < size else 0
        if nbytes <= size and self._small_calls < _PATIENCE:
            return arena
        del arena  # before the next is made
        self._small_calls = 0
        return Tensor.empty("uint8", (max(nbytes, size * 5 // 4) if nbytes > size else nbytes,), (1,))

    def give_back(self, arena: Tensor) -> None:
        if sum([other.shape[0] for other in self._idle]) <= _MOST_SPARE - arena.shape[0] or not self._idle:
            self._idle.append(arena)
