"""From an artefact to a function."""

import hashlib
import importlib
import linecache
from collections.abc import Callable, Mapping, Sequence
from functools import cache as memoised
from functools import partial
from typing import Any, TypeAlias

from stridewise_ir import Chaining, Launcher, Target, Wiring

from . import _torch
from .artefact import Artefact, Chain, Import, KernelCode
from .frozen import Frozen, KeepingMarks
from .kernels import KernelCache
from .replay import Capture, with_cuda_graphs
from .support import SUPPORT, on_device
from .tensors import resolved

BoxedFunction: TypeAlias = Callable[[list[Any]], list[Any]]


def load(
    artefact: Artefact,
    targets: Mapping[str, Target],
    cache: KernelCache | None = None,
    *,
    capture: Capture = "auto",
) -> BoxedFunction:
    """A function from a list of inputs, which it empties so that they can be freed early, to a list of outputs.

    Call it with gradients off. `capture` says when CUDA graphs replay it: "never", "always" (whenever that is
    possible) or "auto" (when launches bound it).
    """
    functions = define(artefact, targets, cache or KernelCache())
    run: BoxedFunction = functions["run"]
    if artefact.workload and capture != "never":
        run = with_cuda_graphs(run, artefact.workload, always=capture == "always")
    for name, workload in artefact.bodies.items() if capture != "never" else ():
        functions[name] = with_cuda_graphs(functions[name], workload, always=capture == "always")
    if artefact.steady:
        run = KeepingMarks(run, artefact.steady)
    if "setup" in functions:
        run = Frozen(functions["setup"], run, artefact.frozen)
    return partial(_run_resolved, run, artefact.gradients) if artefact.gradients else run


def define(artefact: Artefact, targets: Mapping[str, Target], cache: KernelCache) -> dict[str, Any]:
    """Run the source. A second copy, whose kernels announce themselves, is made if a profiler ever asks."""
    filename = f"<stridewise host program {hashlib.sha256(artefact.source.encode()).hexdigest()[:12]}>"
    linecache.cache[filename] = len(artefact.source), None, artefact.source.splitlines(True), filename
    code = compile(artefact.source, filename, "exec")

    def launcher(kernel: KernelCode) -> Launcher:
        loaded = cache.launcher(kernel.device, targets[kernel.device], kernel.code)
        elsewhere = kernel.device.startswith("cuda") and kernel.device != artefact.gpu
        return partial(on_device, kernel.device, loaded) if elsewhere else loaded

    def chain(chain: Chain) -> Launcher:
        kernels = [artefact.names[name] for name in chain.kernels]
        target = targets[kernels[0].device]
        if kernels[0].device not in ("cpu", artefact.gpu) or not isinstance(target, Chaining):
            return partial(_run_in_turn, [launcher(kernel) for kernel in kernels], chain.wiring)
        return target.chain([kernel.code for kernel in kernels], chain.wiring)

    @memoised
    def profiled() -> dict[str, Any]:
        announced = {name: partial(_announce, name, scope[name]) for name, _ in named(KernelCode)}
        for name, each in named(Chain):
            announced[name] = partial(_run_in_turn, [announced[kernel] for kernel in each.kernels], each.wiring)
        copy = scope | announced | {"profiled": None}
        exec(code, copy)
        return copy

    def named(kind: type) -> list[tuple[str, Any]]:
        return [(name, value) for name, value in artefact.names.items() if isinstance(value, kind)]

    scope = {**SUPPORT, **artefact.names, "profiled": lambda name: profiled()[name]}
    scope.update((name, _imported(value)) for name, value in named(Import))
    scope.update((name, launcher(value)) for name, value in named(KernelCode))
    scope.update((name, chain(value)) for name, value in named(Chain))
    exec(code, scope)
    return scope


def _imported(wanted: Import) -> Any:
    parts = wanted.path.split(".")
    found: Any = importlib.import_module(parts[0])
    for count, part in enumerate(parts[1:], 2):
        is_module = not hasattr(found, part) and hasattr(found, "__file__")
        found = importlib.import_module(".".join(parts[:count])) if is_module else getattr(found, part)
    return _torch.without_wrapper(found) if wanted.called else found


def _run_resolved(run: BoxedFunction, positions: Sequence[int], args: list[Any]) -> list[Any]:
    """This comes before a replay, which sees only addresses."""
    for at in positions:
        args[at] = resolved(args[at])
    return run(args)


def _announce(name: str, launcher: Launcher, *arguments: Any) -> int:
    with _torch.profiler_range(f"stridewise::{name}"):
        return launcher(*arguments)


def _run_in_turn(launchers: Sequence[Launcher], wiring: Wiring, context: Any, *frame: Any) -> int:
    """What a chain does, from Python."""
    for launcher, wires in zip(launchers, wiring):
        arguments = (add if slot is None else frame[slot] + add if add else frame[slot] for slot, add in wires)
        if faults := launcher(context, *arguments):
            return faults
    return 0
