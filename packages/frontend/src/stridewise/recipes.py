"""Versions of a graph that are compiled when a call first needs them, and then stored."""

import hashlib
import pickle
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from .caches import source_digest, store
from .compiled import Boxed
from .denormals import keeping_denormals
from .progress import showing

_Key = TypeVar("_Key")


class Recipe(Generic[_Key]):
    """It pickles with its graph, but what it compiles from is unpickled only if the store lacks a version."""

    def __init__(self, compile_version: Callable[[_Key], Boxed]) -> None:
        self._compile_version: Callable[[_Key], Boxed] | None = compile_version
        self._pickled: bytes | None = None
        self.lock = threading.Lock()
        """For callers to hold while they decide that a version is missing, and make it."""

    def make(self, key: _Key) -> Boxed:
        if self._pickled is None:
            return self._compile(key)
        name = "version-" + hashlib.sha256(self._pickled + repr((key, source_digest())).encode()).hexdigest()
        if (found := store().get(name)) is not None:
            return pickle.loads(found)  # type: ignore[no-any-return]
        version = self._compile(key)
        store().put(name, pickle.dumps(version))
        return version

    @keeping_denormals()
    @showing("compiling another version of a graph")
    def _compile(self, key: _Key) -> Boxed:
        if self._compile_version is None:
            assert self._pickled is not None
            self._compile_version = pickle.loads(self._pickled)
        return self._compile_version(key)

    def __getstate__(self) -> bytes:
        if self._pickled is None:
            self._pickled = pickle.dumps(self._compile_version)
        return self._pickled

    def __setstate__(self, pickled: bytes) -> None:
        self._compile_version, self._pickled, self.lock = None, pickled, threading.Lock()
