"""A loaded model: its code, its weights in the mapped file, and its own state."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from .archive import Archive
from .image import Image
from .interpreter import Function, Program
from .processors import choose
from .signature import Arguments, InputError, structured
from .tensors import Array, Tensor, address_of
from .threads import MOST_THREADS, Pool, Turn, available_cores

_MOST_REMEMBERED = 4096


def load(
    path: str | os.PathLike[str],
    *,
    threads: int | None = None,
    processor: str | None = None,
    verify: bool = True,
    seed: int | None = None,
) -> Model:
    """Load an exported model. The file holds machine code, so trust it as you would a program.

    `threads` is by default the number of cores that the process may use, and `processor` the best in the file that
    this machine can run. Without `verify`, the weights are not read until they are used, nor checked for damage.
    `seed` is for a model that draws random numbers.
    """
    if threads is not None and not (type(threads) is int and 1 <= threads <= MOST_THREADS):
        raise ValueError(f"threads must be an integer from 1 to {MOST_THREADS}, not {threads!r}")
    threads = threads or min(available_cores(), MOST_THREADS)
    archive = Archive(path)
    code = choose(archive.path, archive.manifest["code"], processor)
    program = archive.json(code["program"])
    stored = [*program["constants"].values(), *(tensor for _, tensor in archive.manifest["state"])]
    if verify:
        archive.check({tensor["data"] for tensor in stored} - {None}, threads)
    pool = Pool(Image(archive.checked(code["image"]), program["image"]), threads)
    constants = {name: _mapped(archive, tensor) for name, tensor in program["constants"].items()}
    return Model(archive, code["processor"], Program(program["functions"], constants, pool, seed), program["versions"])


def _mapped(archive: Archive, tensor: Mapping[str, Any]) -> Tensor:
    memory = np.frombuffer(archive.entry(tensor["data"]), np.uint8)
    return Tensor(memory, address_of(memory), tensor["dtype"], tuple(tensor["shape"]), tuple(tensor["strides"]))


class Model:
    """Call it as the module was called. Any number of threads may, and they take turns only if it has state."""

    def __init__(
        self, archive: Archive, processor: str, program: Program, versions: Sequence[Mapping[str, Any]]
    ) -> None:
        self.processor = processor
        """The name of the code that runs, such as "avx2"."""
        self._archive, self._program, self._versions = archive, program, versions
        self._signature = archive.manifest["signature"]
        self._chosen: dict[tuple[int, ...], Function] = {}
        declared = self._archive.manifest["state"]
        self._state = [Tensor.empty(x["dtype"], tuple(x["shape"]), tuple(x["strides"])) for _, x in declared]
        self._turn = Turn()
        self.reset()

    @property
    def state(self) -> Mapping[str, Array]:
        """The buffers that calls change, by their names in the module. A write to one reaches the next call."""
        names = (name for name, _ in self._archive.manifest["state"])
        return MappingProxyType({name: tensor.array() for name, tensor in zip(names, self._state)})

    def reset(self) -> None:
        """Give the state the values that it was exported with."""
        with self._turn.lock:
            for tensor, (_, declared) in zip(self._state, self._archive.manifest["state"]):
                tensor.array()[...] = _mapped(self._archive, declared).array() if declared["data"] else 0

    def copy(self) -> Model:
        """A model that shares this one's code, weights and threads, and has a copy of its state."""
        made = copy.copy(self)
        made._turn = Turn()
        with self._turn.lock:
            made._state = [tensor.copy(tensor.strides) for tensor in self._state]
        return made

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(self._signature, args, kwargs)
        sizes = tuple(arguments.sizes)
        function = self._chosen.get(sizes) or self._choose(sizes)
        if not self._state:
            return self._run(function, arguments)
        for tensor in self._state:  # an argument may be one of `state`'s arrays
            if any(np.may_share_memory(tensor.owner, given) for _, given, _ in arguments.arrays):
                raise InputError("an argument shares memory with the model's state, which the call writes")
        with self._turn.lock:
            return self._run(function, arguments)

    def _run(self, function: Function, arguments: Arguments) -> Any:
        results = function(*arguments.sizes, *arguments.tensors, *self._state)
        for given, stand_in in arguments.copied:
            np.copyto(given, stand_in)
        return structured(self._signature["results"], (self._handed_out(x) for x in results))

    def _handed_out(self, result: Any) -> Any:
        """No later call changes a result, and no write to one changes the model."""
        if not isinstance(result, Tensor):
            return result
        is_ours = not result.owner.flags.writeable or any(result.owner is tensor.owner for tensor in self._state)
        return result.array().copy() if is_ours else result.array()

    def _choose(self, sizes: tuple[int, ...]) -> Function:
        """Of the versions that are right for these sizes, the one that was planned for the nearest."""

        def distance(version: Mapping[str, Any]) -> float:
            return sum(abs(math.log(abs((n or 0.5) / (m or 0.5)))) for n, m in zip(sizes, version["typical"]))

        unmet = {}
        for version in sorted(self._versions, key=distance):
            holds = self._program.function(version["guard"])(*sizes)
            unmet[version["main"]] = [text for text, is_true in zip(version["conditions"], holds) if not is_true]
            if not unmet[version["main"]]:
                if len(self._chosen) >= _MOST_REMEMBERED:
                    self._chosen.clear()
                function = self._chosen[sizes] = self._program.function(version["main"])
                return function
        found = ", ".join(f"{size['name']} = {n}" for size, n in zip(self._signature["sizes"], sizes))
        raise InputError(
            f"the model was exported for sizes at which {' and '.join(unmet[self._versions[0]['main']])}, but {found}. "
            "If it runs at these, export it again with such arguments among the `examples`."
        )
