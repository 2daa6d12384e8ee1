"""Whole traced graphs in the store: a hit skips AOTAutograd's tracing and every stage of ours."""

from __future__ import annotations

import logging
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from stridewise_decomp import corrected_calls
from stridewise_ir import Target

from ._torch import fakes
from ._torch.pinning import Unpinned
from .caches import store
from .compiled import StaleEntry, Storable
from .keys import describe_graph, describe_inputs, describe_setting, key_of
from .options import Options

_log = logging.getLogger("stridewise.cache")
_MOST_VARIANTS = 8


class StoredGraphs:
    """Our side of AOTAutograd's cache, for one graph. A key holds one variant for each set of shape guards."""

    compiled_type = Storable

    def __init__(self, description: list[Any], on_miss: Callable[[], None]) -> None:
        self._description = description
        self._on_miss = on_miss

    @staticmethod
    def of(
        graph: GraphModule, options: Options, targets: Mapping[str, Target], on_miss: Callable[[], None]
    ) -> StoredGraphs | None:
        """None if no key can pin this graph down."""
        try:
            description = [describe_graph(graph), bool(corrected_calls(graph)), describe_setting(options, targets)]
            return StoredGraphs(description, on_miss)
        except Unpinned as reason:
            _log.info("the graph is not stored: %s", reason)
            return None

    def key(self, inputs: Sequence[Any], static: Sequence[int]) -> str:
        return key_of([self._description, describe_inputs(inputs), static])

    def find(self, key: str, holds: Callable[[str], bool]) -> tuple[Any, bytes] | None:
        """An entry whose guards hold, loaded, and its pickle."""
        for guards, pickled in self._variants(key).items():
            if not guards or holds(guards):
                try:
                    with fakes.real_tensors():
                        entry = pickle.loads(pickled)
                except StaleEntry:
                    continue
                _log.info("hit for %s", key)
                return entry, pickled
        _log.info("miss for %s", key)
        self._on_miss()
        return None

    def keep(self, key: str, guards: str | None, entry: Any) -> None:
        try:
            with fakes.real_tensors():
                pickled = pickle.dumps(entry)
        except (pickle.PicklingError, TypeError, AttributeError) as reason:
            _log.info("the graph is not stored: %s", reason)
            return
        variants = self._variants(key) | {guards: pickled}
        store().put(key, pickle.dumps(dict(list(variants.items())[-_MOST_VARIANTS:])))

    def _variants(self, key: str) -> dict[str | None, bytes]:
        found = store().get(key)
        return {} if found is None else pickle.loads(found)


class Unstored:
    """For a graph that must be in the form of an entry, though no key pins it down."""

    compiled_type = Storable

    def key(self, *_: object) -> str:
        return "unstored"

    def find(self, *_: object) -> None:
        return None

    def keep(self, *_: object) -> None:
        pass
