"""Has Dynamo trace a frame again, with other fake results than its own kernels give."""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch._dynamo import symbolic_convert, utils
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch.fx import Node

# Dynamo traces their bodies in eager too, and holds the traced layouts of their results against each other.
_CONTROL_FLOW = "cond", "while_loop", "scan", "associative_scan", "map"


def trace_again(correct: Callable[[Node, Any, Any], Any]) -> None:
    """Each result will pass through `correct`. Returns only if no frame is being traced, or if it already has."""
    if (log := _speculation_log()) is None or hasattr(log, "stridewise_correct"):
        return
    _let_results_be_corrected()
    log.clear()  # the program may take other branches now
    log.stridewise_correct = correct
    raise TensorifyScalarRestartAnalysis  # the only restart that a backend may ask for


def _speculation_log() -> Any:
    """It outlives each attempt at a frame, but not the frame's compilation. So other backends see no change."""
    return getattr(getattr(symbolic_convert.tls, "current_tx", None), "speculation_log", None)


def _is_in_control_flow() -> bool:
    tracers = symbolic_convert.tls.current_tx.output.tracers
    return any(getattr(tracer.source_target, "__name__", "").startswith(_CONTROL_FLOW) for tracer in tracers)


@cache
def _let_results_be_corrected() -> None:
    run_node = utils.run_node

    def run_and_correct(tracer: Any, node: Node, args: Any, kwargs: Any, nnmodule: Any) -> Any:
        result = run_node(tracer, node, args, kwargs, nnmodule)
        correct = getattr(_speculation_log(), "stridewise_correct", None)
        return result if correct is None or _is_in_control_flow() else correct(node, args, result)

    utils.run_node = run_and_correct
