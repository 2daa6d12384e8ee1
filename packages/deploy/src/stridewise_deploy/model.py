"""A loaded model: its code, its weights in the mapped file, and its own state."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any

from .archive import Archive
from .cpu import Cpu
from .device import Device, Function, InputError
from .interpreter import Program
from .processors import choose
from .signature import Arguments, structured
from .tensors import Tensor, dense_strides
from .threads import MOST_THREADS, Turn, available_cores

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
    `seed` is for a model that draws random numbers on a CPU.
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
    image = archive.checked(code["image"])
    if code["architecture"] != "cuda":
        return Model(archive.manifest, code["processor"], program, Cpu(archive, image, program["image"], threads, seed))
    from .gpu import Gpu

    return Model(archive.manifest, code["processor"], program, Gpu(archive, image, program["image"]))


class Model:
    """Call it as the module was called. Any number of threads may, and they take turns only if it has state."""

    def __init__(self, manifest: Mapping[str, Any], processor: str, program: Mapping[str, Any], device: Device) -> None:
        self.processor = processor
        """The name of the code that runs, such as "avx2"."""
        self._signature, self._declared_state = manifest["signature"], manifest["state"]
        self._device, self._versions = device, program["versions"]
        self._chosen: dict[tuple[int, ...], Function] = {}
        self._turn, empty = Turn(), device.operations["empty"]
        self._queue = None
        with device.entered():
            self._program = Program(program, device)
            self._state = [empty(x["dtype"], (*x["shape"],), (*x["strides"],)) for _, x in self._declared_state]
        self.reset()

    @property
    def state(self) -> Mapping[str, Any]:
        """The buffers that calls change, by their names in the module. A write to one reaches the next call."""
        return MappingProxyType({name: x.array() for (name, _), x in zip(self._declared_state, self._state)})

    def reset(self) -> None:
        """Give the state the values that it was exported with."""
        with self._device.entered(), self._own_turn():
            for tensor, (_, declared) in zip(self._state, self._declared_state):
                tensor.array()[...] = self._device.stored(declared).array() if declared["data"] else 0

    def copy(self) -> Model:
        """A model that shares this one's code, weights and threads, and has a copy of its state."""
        made = copy.copy(self)
        made._turn = Turn()
        with self._device.entered(), self._own_turn():
            made._state, made._queue = [tensor.copy(tensor.strides) for tensor in self._state], self._queue
        return made

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._device.entered():
            arguments = Arguments(self._signature, self._device, args, kwargs)
            sizes = tuple(arguments.sizes)
            function = self._chosen.get(sizes) or self._choose(sizes)
            if not self._state:
                return self._run(function, arguments)
            for name, given, _ in arguments.arrays:
                if any(self._device.shares_memory(tensor.owner, given) for tensor in self._state):
                    raise InputError(f"{name} shares memory with the model's state, which the call writes")
            with self._own_turn():
                return self._run(function, arguments)

    @contextmanager
    def _own_turn(self) -> Iterator[None]:
        """The last turn may only have queued its work on the state, and on another stream."""
        with self._turn.lock:
            self._queue = self._device.queue_after(self._queue)
            yield

    def _run(self, function: Function, arguments: Arguments) -> Any:
        results = function(*arguments.sizes, *arguments.tensors, *self._state)
        for given, stand_in in arguments.copied:
            given[...] = stand_in.array()
        return structured(self._signature["results"], (self._handed_out(x) for x in results))

    def _handed_out(self, result: Any) -> Any:
        """No later call changes a result, and no write to one changes the model."""
        if not isinstance(result, Tensor):
            return result
        array = result.array()
        if self._device.is_constant(result) or any(self._device.shares_memory(x.owner, array) for x in self._state):
            return result.copy(dense_strides(result.shape, range(array.ndim))).array()
        return array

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
