"""The two places where torch looks Inductor up. Each function puts stridewise there, and returns how to undo that.

`startup/sitecustomize.py` loads this file alone, so it imports nothing of ours, and finds the backend by its name.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

_torch: Any = torch


def take_in_compile() -> Callable[[], None]:
    """`torch.compile` makes an object of this class for the name "inductor", which is also its default."""
    original = _torch._TorchCompileInductorWrapper

    class StandIn(original):  # type: ignore[misc, valid-type]
        def __new__(cls, mode: Any = None, options: Any = None, dynamic: Any = None, *_: Any, **__: Any) -> Any:
            if cls is not StandIn:  # a library's own extension of Inductor
                return object.__new__(cls)
            return _torch._TorchCompileWrapper("stridewise", mode, options, dynamic)

    _torch._TorchCompileInductorWrapper = StandIn
    return partial(setattr, torch, "_TorchCompileInductorWrapper", original)


def take_in_registry() -> Callable[[], None]:
    """Dynamo's own entries, such as `optimize` and `set_stance`, look the name up. It must be registered by now."""
    registry = sys.modules["torch._dynamo.backends.registry"]
    backends = registry._COMPILER_FNS

    def stridewise(*args: Any, config_patches: Any = None, **kwargs: Any) -> Any:
        kwargs["options"] = (kwargs.get("options") or {}) | (config_patches or {})
        return registry.lookup_backend("stridewise")(*args, **kwargs)

    original, backends["inductor"] = backends["inductor"], stridewise
    return partial(backends.update, inductor=original)
