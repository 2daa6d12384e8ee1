"""The process's one store and kernel cache, and the digest of the source that fills them."""

import hashlib
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from stridewise_runtime import KernelCache, Store

from ._torch import artifacts

_PARTS = ("ir", "decomp", "lowering", "schedule", "codegen_numba", "codegen_triton", "runtime")


class _RecordingStore(Store):
    """Tells torch of every entry that this process uses, for `save_cache_artifacts`."""

    def get(self, key: str) -> bytes | None:
        if (payload := super().get(key)) is not None:
            artifacts.record(key, payload)
        return payload

    def put(self, key: str, payload: bytes) -> None:
        super().put(key, payload)
        artifacts.record(key, payload)


artifacts.register(lambda key, payload: store().put(key, payload))


def store() -> Store:
    return _caches(*Store.settings(), source_digest())[0]


def kernel_cache() -> KernelCache:
    return _caches(*Store.settings(), source_digest())[1]


@cache
def _caches(folder: Path, limit: int, version: str) -> tuple[Store, KernelCache]:
    found = _RecordingStore(folder, limit)
    return found, KernelCache(found, version)


@cache
def source_digest() -> str:
    """Of our own files rather than of a version number, so that an edited checkout never meets stale code."""
    specs = (find_spec(name) for name in ("stridewise", *(f"stridewise_{part}" for part in _PARTS)))
    return digest_of_folders([Path(spec.origin).parent for spec in specs if spec and spec.origin])


def digest_of_folders(folders: list[Path]) -> str:
    digest = hashlib.sha256()
    for folder in folders:
        for path in sorted(folder.rglob("*.py")):
            digest.update(f"\0{path.relative_to(folder.parent).as_posix()}\0".encode() + path.read_bytes())
    return digest.hexdigest()
