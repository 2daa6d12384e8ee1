"""Notes in the joint graph for which tangents autograd runs each of its nodes.

What the graph's nodes read does not show that. A formula may give zeros without reading its gradient, as that of
`w ** 0` does. A `backward` that is written in Python is called whole if any of its gradients arrives, with zeros for
the rest, and not at all otherwise: it may add a penalty to a gradient, or ignore one.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from typing import Any
from unittest.mock import patch

import torch
from torch._functorch._aot_autograd import graph_capture_wrappers
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd.function import BackwardCFunction
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import _get_proxies, get_proxy_mode

_BEFORE_BACKWARD = "setup_stacktrace_preservation_hooks"
"""Torch calls this with the roots of each backward pass that it is about to trace."""


@contextmanager
def noting_autograd_nodes() -> Iterator[None]:
    """The note is `meta["runs_for"]`, the names of the tangents."""
    original = getattr(graph_capture_wrappers, _BEFORE_BACKWARD)

    def add_hooks(roots: Sequence[Any]) -> None:
        if mode := get_proxy_mode():
            notes = _Notes(mode.tracer.graph)
            for function in _reachable(roots):
                function.register_prehook(notes.before)
                function.register_hook(partial(notes.after, isinstance(function, BackwardCFunction)))
        original(roots)

    with patch.object(graph_capture_wrappers, _BEFORE_BACKWARD, add_hooks):
        yield


def _reachable(roots: Sequence[Any]) -> set[Any]:
    found, pending = set(), list(roots)
    while pending:
        if (function := pending.pop()) is not None and function not in found:
            found.add(function)
            pending += [earlier for earlier, _ in function.next_functions]
    return found


class _Notes:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._tangents: dict[Node, frozenset[str]] = {}

    def before(self, gradients: Sequence[Any]) -> None:
        self._follow_tangents()

    def after(self, runs_whole: bool, results: Sequence[Any], gradients: Sequence[Any]) -> tuple[Any, ...]:
        new, arriving = self._follow_tangents(), self._reaching(gradients)
        for node in new if runs_whole else ():
            if self._tangents[node]:
                self._note(node, arriving)
        return tuple(self._own(x, arriving) if runs_whole or not self._reaching([x]) else x for x in results)

    def _own(self, result: Any, arriving: frozenset[str]) -> Any:
        """Give a node of its own to a result that is a constant, a saved tensor or just one of the gradients."""
        if type(result) is not FunctionalTensor or self._reaching([result]) >= arriving:
            return result
        result = result.clone()
        *_, copy = self._follow_tangents()
        self._note(copy, arriving)
        copy.meta["partitioner_tag"] = "must_be_in_backward"
        return result

    def _note(self, node: Node, arriving: frozenset[str]) -> None:
        node.meta["runs_for"] = self._tangents[node] = self._tangents[node] | arriving

    def _reaching(self, values: Iterable[Any]) -> frozenset[str]:
        proxies = (proxy for x in values if isinstance(x, torch.Tensor) for proxy in _get_proxies(x))
        return frozenset().union(*(self._tangents.get(proxy.node, ()) for proxy in proxies))

    def _follow_tangents(self) -> list[Node]:
        """Find the tangents whose values each new node depends on, and return those nodes."""
        tangents = self._tangents
        new = list(takewhile(lambda node: node not in tangents, reversed(self._graph.nodes)))[::-1]
        for node in new:
            is_tangent = node.op == "placeholder" and node.name.startswith("tangents") and "token" not in node.name
            sources = () if isinstance(node.meta.get("val"), torch.SymInt) else node.all_input_nodes
            own = frozenset([node.name] if is_tangent else ())
            tangents[node] = own.union(*(tangents.get(x, ()) for x in sources))
        return new
