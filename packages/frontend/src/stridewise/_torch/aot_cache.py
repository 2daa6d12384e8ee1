"""AOTAutograd's cache, under our key and in our store."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol
from unittest.mock import patch

import torch
import torch._dynamo
import torch._functorch.config
from torch._functorch._aot_autograd import autograd_cache as _cache
from torch._guards import TracingContext
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .fakes import shape_env

_log = logging.getLogger("stridewise.cache")
_config: Any = torch._functorch.config
_Cache: Any = _cache.AOTAutogradCache


class Entries(Protocol):
    compiled_type: Any

    def key(self, inputs: Sequence[Any], static: Sequence[int]) -> str: ...

    def find(self, key: str, holds: Callable[[str], bool]) -> tuple[Any, bytes] | None: ...

    def keep(self, key: str, guards: str | None, entry: Any) -> None: ...


@contextmanager
def autograd_cache(entries: Entries) -> Iterator[None]:
    """Let AOTAutograd save and restore its work, under our key and in our store. Dynamo's lock is held meanwhile."""
    shapes = shape_env()
    context = TracingContext.get().guards_context

    def other_guards() -> tuple[int, int]:
        return len(context.aotautograd_guards), len(context.dynamo_guards)

    known_others, known_guards = other_guards(), len(shapes.guards)
    restorable: set[Any] = set()
    subclasses: set[int] = set()

    def key(_: Any, inputs: Sequence[Any], config: Any, *rest: Any, **named: Any) -> tuple[str, list[str]]:
        restorable.update(symbol.node._expr for symbol in _Cache._filter_backed_symints(inputs))
        subclasses.update(at for at, x in enumerate(inputs) if is_traceable_wrapper_subclass(x))
        return entries.key(inputs, config.static_input_indices or ()), []

    def lookup(key: str, _local: bool, _remote: bool, inputs: Sequence[Any], *rest: Any) -> Any:
        hints = [symbol.node.hint for symbol in _Cache._filter_backed_symints(inputs)]
        return entries.find(key, lambda guards: bool(shapes.evaluate_guards_expression(guards, hints)))

    def save(key: str, entry: Any, remote: bool) -> None:
        # A hit restores the guards on the integers among the inputs, and no others.
        symbols = {symbol for guard in shapes.guards[known_guards:] for symbol in guard.expr.free_symbols}
        inputs = entry.runtime_metadata.input_info
        if other_guards() != known_others or not symbols <= restorable:
            _log.info("the graph is not stored: a hit could not restore its guards")
        elif entry.runtime_metadata.tokens or entry.runtime_metadata.num_backward_tokens:
            _log.info("the graph is not stored: a hit would not pass the tokens that order its effects")
        elif any(x.mutates_data or x.mutates_metadata for at, x in enumerate(inputs) if at in subclasses):
            _log.info("the graph is not stored: it writes a tensor subclass")  # by code that the key has not seen
        else:
            entries.keep(key, entry.guards_expr, entry)

    forced = ("force_autograd_cache", "enable_autograd_cache", "bundled_autograd_cache")
    with (
        _config.patch(dict.fromkeys([*forced, "force_non_lazy_backward_lowering"], True)),
        patch.multiple(_cache, OutputCode=entries.compiled_type, autograd_cache_key=key),
        patch.multiple(_Cache, _lookup=staticmethod(lookup), save=staticmethod(save)),
    ):
        yield
