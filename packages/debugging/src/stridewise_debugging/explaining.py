"""Compiles and runs a function once, and records what became of it."""

import os
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from . import _torch
from .observing import Boxed, Compiler, Stages
from .report import Graph, GraphBreak, Line, Report, describe_graph, headline
from .snapshot import Snapshot, restoring, tensors_in
from .timing import bandwidth, device_of, measure_steps


def explain(compiler: Compiler, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Report:
    """Report on `function(*args, **kwargs)`, and on its backward pass if a result requires a gradient."""
    if not callable(function):
        raise TypeError(f"explain takes a function or a module, not {type(function).__name__}")
    function = _torch.uncompiled(function)
    graphs: list[Graph] = []
    with restoring() as snapshot, _torch.fresh_dynamo() as breaks:
        snapshot.keep(function, args, kwargs)
        backend = partial(_observed_backend, compiler, snapshot, graphs)
        backend.__name__ = "stridewise"  # type: ignore[attr-defined]  # or Dynamo's errors print every graph so far
        result = torch.compile(function, backend=backend, dynamic=False)(*args, **kwargs)
        if not any(graph.role == "backward" for graph in graphs):  # a training step has run its own
            _run_backward(result, snapshot)
    name = getattr(function, "__qualname__", type(function).__name__)
    return Report(name, tuple(graphs), _distinct(breaks, compiler))


def _observed_backend(
    compiler: Compiler, snapshot: Snapshot, graphs: list[Graph], graph: GraphModule, inputs: Sequence[Any]
) -> Callable[..., Any]:
    compiled = compiler.compile(graph, inputs, partial(_measured, graphs))

    def run(*args: Any) -> Any:
        snapshot.keep(*args)  # globals, and whatever else only Dynamo could find
        return compiled(*args)

    return run


def _measured(graphs: list[Graph], stages: Stages, compiled: Boxed) -> Boxed:
    is_first = True

    def run(args: list[Any]) -> Any:
        nonlocal is_first
        if is_first:
            is_first = False
            measured = measure_steps(stages, args)
            graphs.append(describe_graph(stages, measured, bandwidth(device_of(stages), torch.get_num_threads())))
        return compiled(args)

    return run


def _run_backward(result: Any, snapshot: Snapshot) -> None:
    outputs = [x for x in tensors_in(result) if x.grad_fn is not None]
    if outputs and snapshot.edges:
        tangents = list(map(torch.ones_like, outputs))
        # The graph is kept because it may reach into the caller's own.
        torch.autograd.grad(outputs, snapshot.edges, tangents, retain_graph=True, allow_unused=True)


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
