"""A backward graph, compiled for each set of gradients that really arrives."""

from dataclasses import replace
from functools import partial
from typing import Any

from stridewise_lowering import Backward

from .compiled import Boxed, Storable
from .finishing import Finishing
from .recipes import Recipe


class CompiledBackward(Storable):
    def __init__(self, backward: Backward, finishing: Finishing) -> None:
        self._finishing = finishing  # unpickling it checks that the targets are still the same
        backward = replace(backward, program=finishing.for_later(backward.program))
        self._recipe = Recipe(partial(_compile_without, backward, finishing))
        self._versions: dict[tuple[int, ...], Boxed] = {}
        if len(finishing.boundary.optional) <= 1:  # there is nothing to wait for
            self._versions[()] = self._recipe.make(())

    def __call__(self, args: list[Any]) -> Any:
        missing = tuple([at for at in self._finishing.boundary.optional if args[at] is None])
        if missing not in self._versions:
            with self._recipe.lock:
                if missing not in self._versions:
                    self._versions[missing] = self._recipe.make(missing)
        return self._versions[missing](args)


def _compile_without(backward: Backward, finishing: Finishing, missing: tuple[int, ...]) -> Boxed:
    return finishing(backward.without(missing), missing, backward.absent_nodes(missing))
