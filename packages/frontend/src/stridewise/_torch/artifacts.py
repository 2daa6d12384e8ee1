"""Lets `torch.compiler.save_cache_artifacts` carry the entries of our store."""

from collections.abc import Callable
from typing import Any

from torch.compiler._cache import CacheArtifact, CacheArtifactFactory, CacheArtifactManager

_manager: Any = CacheArtifactManager
_TYPE = "stridewise"


def register(put: Callable[[str, bytes], None]) -> None:
    """Have `load_cache_artifacts` call `put` with each entry."""

    @CacheArtifactFactory.register
    class Entry(CacheArtifact):
        def populate_cache(self) -> None:
            put(self.key, self.content)

        @staticmethod
        def type() -> str:
            return _TYPE


def record(key: str, content: bytes) -> None:
    # Each save appends what is new, and loading keeps only the last batch of a type. So every batch is whole.
    if _TYPE not in _manager._new_cache_artifacts:
        _manager._new_cache_artifacts[_TYPE] = [x for x in list(_manager._seen_artifacts) if x.type() == _TYPE]
    _manager.record_artifact(_TYPE, key, content)
