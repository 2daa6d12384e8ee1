"""Times what eager would do for a graph of Dynamo's. It runs on copies, and runs none of the user's Python again."""

import statistics
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node

from stridewise_ir import Origin, leaves, map_leaves

from . import _torch
from .describing import line_of
from .findings import Line, Work, work_of
from .probes import with_copies
from .snapshot import restoring
from .timing import Clock

_RUNS = 3

Times = dict[Work, float]


def copy_of(graph: GraphModule) -> GraphModule:
    """With nodes of its own, since compiling rewrites a graph and its subgraphs. It shares their tensors."""
    nodes = Graph()
    nodes.output(nodes.graph_copy(graph.graph, {}))
    copy = GraphModule(graph, nodes)
    for name, child in list(copy.named_children()):
        if isinstance(child, GraphModule):
            setattr(copy, name, copy_of(child))
    return copy


def measure_eager(graph: GraphModule, args: Sequence[Any], origin_of: Callable[[Node], Origin]) -> tuple[Times, Times]:
    """The median seconds of each of ATen's operators, in the forward pass and in the backward pass."""
    runs = []
    for _ in range(1 + _RUNS):
        with restoring() as snapshot:
            snapshot.keep(*graph.parameters(), *graph.buffers(), *(x for x in args if isinstance(x, torch.Generator)))
            runs.append(_TimedRun(graph, origin_of).times(args))
    forward, backward = (
        {work: statistics.median(times.get(work, 0) for times in each) for work in each[0]} for each in zip(*runs[1:])
    )
    return forward, backward


class _TimedRun(Interpreter):
    def __init__(self, graph: GraphModule, origin_of: Callable[[Node], Origin]) -> None:
        super().__init__(graph)
        self.extra_traceback = False
        self._origin_of = origin_of
        self._starts: list[int] = []
        self._lines: list[Line | None] = []
        """For each node: the number that autograd would give its next function, and the node's line."""
        self._timed: list[tuple[bool, Work]] = []

    def times(self, args: Sequence[Any]) -> tuple[Times, Times]:
        tensors = [x for x in leaves(args) if isinstance(x, Tensor)]
        self._clock = Clock(next((str(x.device) for x in tensors if x.is_cuda), "cpu"))
        has_gradients = torch.is_grad_enabled()
        # In inference mode, the operators would be seen before torch takes them apart. Leaving it also restores the
        # grad mode, which a graph may change.
        with torch.inference_mode(False):
            inputs, sources = _copied(args)
            torch.set_grad_enabled(has_gradients)
            try:
                with _torch.Intercepting(self._time):
                    results = self.run(*inputs)
                outputs = [x for x in leaves(results) if isinstance(x, Tensor) and x.grad_fn is not None]
                if outputs and sources:
                    tangents = list(map(torch.ones_like, outputs))
                    with torch.autocast(outputs[0].device.type, enabled=False), _torch.Intercepting(self._time):
                        torch.autograd.grad(outputs, sources, tangents, allow_unused=True)
            finally:
                for value in reversed(self.env.values()):  # what an error left open
                    if isinstance(value, torch.autocast | torch.inference_mode):
                        value.__exit__(None, None, None)
                self.env.clear()
                torch.clear_autocast_cache()
        found: tuple[Times, Times] = defaultdict(float), defaultdict(float)
        for (is_backward, work), seconds in zip(self._timed, self._clock.intervals()):
            found[is_backward][work] += seconds
        return found

    def run_node(self, node: Node) -> Any:
        self._starts.append(_torch.next_autograd_number())
        self._lines.append(line_of(self._origin_of(node)))
        return super().run_node(node)

    def _time(self, operator: str, call: Callable[[], Any]) -> Any:
        is_backward = len(self._starts) == len(self.graph.nodes)
        made_by = bisect_right(self._starts, _torch.running_autograd_number()) - 1 if is_backward else -1
        self._timed.append((is_backward, work_of(self._lines[made_by], operator)))
        self._clock.mark()
        try:
            return call()
        finally:
            self._clock.mark()


def _copied(args: Sequence[Any]) -> tuple[list[Any], list[Tensor]]:
    """Inputs with memory and a history of their own, and the leaves that their gradients go to."""
    flat = list(leaves(args))
    copies = with_copies([x.detach() if isinstance(x, Tensor) else x for x in flat], range(len(flat)))
    sources = []
    for at, given in enumerate(flat):
        if isinstance(given, Tensor) and given.requires_grad:
            sources.append(copies[at].requires_grad_())
            if not given.is_leaf:  # so it may be written to
                copies[at] = copies[at].clone()
    ordered = iter(copies)
    return map_leaves(lambda _: next(ordered), list(args)), sources
