"""Compiles and runs a function once, and records what became of it."""

import os
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import CodeType
from typing import Any
from unittest.mock import patch

import torch
from torch.autograd.graph import get_gradient_edge
from torch.fx import GraphModule

from . import _torch
from .advice import advise
from .describing import describe_graph
from .eager import Times, copy_of, measure_eager
from .findings import Graph, GraphBreak, Line, Recompile
from .observing import Boxed, Compiler, Stages
from .reaching import tensors_in
from .report import Report
from .snapshot import Snapshot, restoring
from .text import headline
from .timing import measure_steps
from .totals import totals


def explain(compiler: Compiler, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Report:
    """Report on `function(*args, **kwargs)`, and on its backward pass if a result requires a gradient."""
    if not callable(function):
        raise TypeError(f"explain takes a function or a module, not {type(function).__name__}")
    function = _torch.uncompiled(function)
    graphs: list[Graph] = []
    frames: list[_Frame] = []
    with restoring(with_trainers=True) as snapshot, _torch.fresh_dynamo() as breaks, _torch.failed_guards() as failures:

        def stridewise(graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:  # Dynamo's errors name it
            frames.append(frame := _Frame(compiler, snapshot, graphs, graph, inputs))
            return frame.run

        snapshot.keep(function, args, kwargs)
        with torch.compiler.set_stance("default", force_backend=stridewise):  # for parts that are compiled already
            result = torch.compile(function, backend=stridewise)(*args, **kwargs)
        has_own_backward = any(graph.role == "backward" for graph in graphs)
        if not has_own_backward:
            _run_backward(result, snapshot)
        recompiles = tuple(_recompiles([frame.code for frame in frames], failures))
    failure = next((frame.failure for frame in frames if frame.failure), "")
    eager = None if failure else _eager_times(frames)
    report = Report(
        getattr(function, "__qualname__", type(function).__name__),
        tuple(graphs),
        _distinct(breaks, compiler),
        recompiles,
        *totals(graphs, eager),
        eager_seconds=None if eager is None else sum(eager.values()),
        eager_failure=failure,
    )
    is_evaluating = isinstance(function, torch.nn.Module) and not function.training and not has_own_backward
    saves = any(graph.role == "forward" for graph in graphs)
    return replace(report, advice=advise(report, compiler.options, is_evaluating and saves))


class _Frame:
    """One graph of Dynamo's. Each ATen graph that comes of it is added to `graphs` when it first runs."""

    def __init__(
        self, compiler: Compiler, snapshot: Snapshot, graphs: list[Graph], graph: GraphModule, inputs: Sequence[Any]
    ) -> None:
        self.code = _torch.traced_code()
        self.calls = 0
        self.backward_calls: Counter[int] = Counter()
        self.eager: tuple[Times, Times] = {}, {}
        self.failure = ""
        self._snapshot, self._graphs = snapshot, graphs
        self._measure_eager = partial(measure_eager, copy_of(graph), origin_of=compiler.origin_of)
        self._compiled = compiler.compile(graph, inputs, self._observe)

    def run(self, *args: Any) -> Any:
        self._snapshot.keep(*args)  # globals, and whatever else only Dynamo could find
        self.calls += 1
        if self.calls == 1:
            try:
                self.eager = self._measure_eager(args)
            except Exception as error:  # eager may need more memory, or lack a kernel. The report says so
                self.failure = f"{type(error).__name__}: {error}"
        return self._compiled(*args)

    def _observe(self, stages: Stages, compiled: Boxed) -> Boxed:
        graphs, at = self._graphs, -1

        def run(args: list[Any]) -> Any:
            nonlocal at
            if at < 0:
                parameters = [n for n, x in enumerate(args) if isinstance(x, torch.nn.Parameter)]
                with restoring():  # the function then draws what it would have drawn
                    graphs.append(describe_graph(stages, measure_steps(stages, args), parameters))
                at = len(graphs) - 1
            else:
                graphs[at] = replace(graphs[at], calls=graphs[at].calls + 1)
            self.backward_calls[at] += stages.role == "backward"
            return compiled(args)

        return run


def _eager_times(frames: Sequence[_Frame]) -> Times:
    """Eager's passes count as often as ours ran."""
    found: Times = defaultdict(float)
    for frame in frames:
        for times, calls in zip(frame.eager, (frame.calls, max(frame.backward_calls.values(), default=0))):
            for work, seconds in times.items() if calls else ():
                found[work] += seconds * calls
    return found


def _recompiles(codes: Sequence[CodeType], failures: Callable[[CodeType], list[str]]) -> Iterator[Recompile]:
    """Also those of the user's earlier calls, unless the frame is torch's, which other models may share."""
    for code, count in Counter(codes).items():
        is_torchs = code.co_filename.startswith(os.path.dirname(torch.__file__) + os.sep)
        if (reasons := failures(code)) and (count > 1 or not is_torchs):
            yield Recompile(Line(code.co_filename, code.co_firstlineno, code.co_name), tuple(dict.fromkeys(reasons)))


def _run_backward(result: Any, snapshot: Snapshot) -> None:
    outputs = [x for x in tensors_in(result) if x.grad_fn is not None]
    if outputs and (edges := snapshot.edges()):
        tangents = list(map(torch.ones_like, outputs))
        inner = patch.object(torch.autograd, "backward", partial(_inner_backward, snapshot))
        with _torch.allowing_reentrant_checkpoints(), inner:
            # The graph is kept because it may reach into the caller's own.
            torch.autograd.grad(outputs, edges, tangents, retain_graph=True, allow_unused=True)


def _inner_backward(snapshot: Snapshot, tensors: Any, grad_tensors: Any = None, *_: Any, **__: Any) -> None:
    """What a reentrant checkpoint calls. Its writes to `.grad` are undone, and run no hook that steps an optimizer."""
    tensors = [tensors] if isinstance(tensors, torch.Tensor) else tensors
    pending, nodes = [get_gradient_edge(x).node for x in tensors], set()
    while pending:
        if (node := pending.pop()) not in nodes:
            nodes.add(node)
            pending += [source for source, _ in node.next_functions if source is not None]
    leaves = [node.variable for node in nodes if hasattr(node, "variable")]
    gradients = torch.autograd.grad(tensors, leaves, grad_tensors, retain_graph=True, allow_unused=True)
    for leaf, gradient in zip(leaves, gradients):
        snapshot.keep_gradient(leaf)
        leaf.grad = gradient


def _distinct(
    breaks: Sequence[tuple[str, Sequence[traceback.FrameSummary]]], compiler: Compiler
) -> tuple[GraphBreak, ...]:
    """Dynamo meets one break again in each frame that leads to it. Breaks in our own code are not the user's."""
    ours = compiler.folder + os.sep, os.path.dirname(__file__) + os.sep
    found: dict[object, GraphBreak] = {}
    for reason, stack in breaks:
        line = Line(stack[-1].filename, stack[-1].lineno or 0, stack[-1].line or "") if stack else None
        if line is None or not line.file.startswith(ours):
            found.setdefault((line, headline(reason)), GraphBreak(line, reason.strip()))
    return tuple(found.values())
