"""Compiles each distinct kernel once: for the process, and with a store for every later process too."""

import hashlib
import logging
from collections.abc import Mapping, Sequence

from stridewise_ir import Kernel, Launch, Launcher, Program, Target, blaming

from .store import Store

_log = logging.getLogger("stridewise.kernels")
_MOST_LOADED = 1024  # a loaded kernel takes two memory mappings, of which Linux allows a process 65,530


class KernelCache:
    """`version` stands for whatever code depends on besides the kernel and the target's fingerprint."""

    def __init__(self, store: Store | None = None, version: str = "") -> None:
        self._store = store
        self._version = version
        self._codes: dict[str, bytes] = {}
        self._launchers: dict[tuple[str, str, bytes], Launcher] = {}

    def compile(self, program: Program, targets: Mapping[str, Target]) -> dict[tuple[str, Kernel], bytes]:
        """The code for each device and kernel. All that a target must compile, it gets in one call."""
        launches = {(x.device, x.kernel): x for x in program.setup + program.steps if isinstance(x, Launch)}
        keys = {(device, kernel): self._key(targets[device], kernel) for device, kernel in launches}
        for device, kernel in keys if _log.isEnabledFor(logging.DEBUG) else ():
            _log.debug("%s:\n%s", kernel.name, targets[device].source(kernel))
        for device in dict.fromkeys(device for device, _ in keys):
            missing = {key: launches[at] for at, key in keys.items() if at[0] == device and not self._has(key)}
            codes = _compile(targets[device], list(missing.values())) if missing else []
            for key, code in zip(missing, codes, strict=True):
                self._codes[key] = code
                if self._store:
                    self._store.put(key, code)
        return {place: self._codes[key] for place, key in keys.items()}

    def launcher(self, device: str, target: Target, code: bytes) -> Launcher:
        key = device, _identity(target), code
        if (launcher := self._launchers.get(key)) is None:
            if len(self._launchers) >= _MOST_LOADED:
                self._launchers.clear()  # a program holds those that it needs
            launcher = self._launchers[key] = target.load(code)
        return launcher

    def _key(self, target: Target, kernel: Kernel) -> str:
        return "kernel-" + hashlib.sha256(f"{self._version}\n{_identity(target)}\n{kernel}".encode()).hexdigest()

    def _has(self, key: str) -> bool:
        if key not in self._codes and self._store and (code := self._store.get(key)) is not None:
            self._codes[key] = code
        return key in self._codes


def _compile(target: Target, launches: Sequence[Launch]) -> list[bytes]:
    try:
        return target.compile([launch.kernel for launch in launches])
    except Exception as error:
        codes = []
        for launch in launches:  # one at a time, to name the user's line behind the one that fails
            with blaming("code generation", launch.origins):
                codes += target.compile([launch.kernel])
        _log.warning("kernels compiled at the second attempt, after: %s", error)  # as when memory ran out
        return codes


def _identity(target: Target) -> str:
    return f"{type(target).__module__}.{type(target).__qualname__} {target.fingerprint}"
