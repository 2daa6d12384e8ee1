"""Has Dynamo trace a frame again, with other fake results than its own kernels give."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch._dynamo import symbolic_convert, utils
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.variables.misc import AutogradFunctionVariable
from torch._functorch.autograd_function import AutogradFunctionApply
from torch.fx import GraphModule, Node

from .custom_derivatives import Surroundings, is_in_control_flow, trace_faithfully
from .pull_backs import break_at_a_foreign_pull_back


def trace_again(graph: GraphModule, correct: Callable[[Node | GraphModule, Callable[[], Any]], Any]) -> None:
    """`correct` will run each call. Returns only if no frame is being traced, or if it already has."""
    if (log := _speculation_log()) is None or hasattr(log, "stridewise_correct"):
        return
    _let_results_be_corrected()
    log.clear()  # the program may take other branches now
    log.stridewise_correct, log.stridewise_surroundings = correct, Surroundings.of(graph)
    raise TensorifyScalarRestartAnalysis  # the only restart that a backend may ask for


def _speculation_log() -> Any:
    """It outlives each attempt at a frame, but not the frame's compilation. So other backends see no change."""
    return getattr(getattr(symbolic_convert.tls, "current_tx", None), "speculation_log", None)


def _output() -> Any:
    return symbolic_convert.tls.current_tx.output


def _corrected(traced: Node | GraphModule, run: Callable[[], Any]) -> Any:
    correct = getattr(_speculation_log(), "stridewise_correct", None)
    return run() if correct is None or is_in_control_flow(_output()) else correct(traced, run)


@cache
def _let_results_be_corrected() -> None:
    run_node, apply, call_apply = utils.run_node, AutogradFunctionApply.__call__, AutogradFunctionVariable.call_apply

    def run_corrected(tracer: Any, node: Node, *args: Any) -> Any:
        if hasattr(_speculation_log(), "stridewise_correct"):
            break_at_a_foreign_pull_back(node, _output().current_tracer)
        return _corrected(node, partial(run_node, tracer, node, *args))

    def apply_corrected(self: Any, forward: GraphModule, *args: Any, **kwargs: Any) -> Any:
        """Dynamo runs the traced body once more for the results, and not by `run_node`."""
        return _corrected(forward, partial(apply, self, forward, *args, **kwargs))

    def call_apply_checked(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        trace = partial(call_apply, self, tx, args, kwargs)
        if not hasattr(log := _speculation_log(), "stridewise_correct"):
            return trace()
        return trace_faithfully(self.fn_cls, [*args, *kwargs.values()], trace, tx.output, log.stridewise_surroundings)

    AutogradFunctionVariable.call_apply = call_apply_checked  # type: ignore[method-assign]
    utils.run_node = run_corrected  # type: ignore[assignment]
    AutogradFunctionApply.__call__ = apply_corrected  # type: ignore[assignment, method-assign]
