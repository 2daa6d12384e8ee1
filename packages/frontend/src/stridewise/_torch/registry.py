"""Dynamo's table of backends."""

from collections import ChainMap
from typing import Any

from torch._dynamo.backends import registry

_registry: Any = registry


def allow_racing_lookups(backend: object) -> None:
    """Each thread that has waited for our import goes on to register `backend`, and torch refuses a name twice.

    So the table never owns to having it, and every lookup registers it anew.
    """

    class Backends(ChainMap[str, Any]):
        def __contains__(self, name: Any) -> bool:
            return self.maps[0].get(name, backend) is not backend

    _registry._COMPILER_FNS = Backends(_registry._COMPILER_FNS)
