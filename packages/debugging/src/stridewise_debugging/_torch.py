"""Every private name of torch that the tools use."""

import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import CodeType
from typing import Any
from unittest.mock import patch

import torch
import torch._dynamo
from torch._dynamo.eval_frame import OptimizedModule, innermost_fn
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.utils import guard_failures
from torch._guards import TracingContext
from torch._ops import HigherOrderOperator
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes


def uncompiled(function: Any) -> Any:
    return function._orig_mod if isinstance(function, OptimizedModule) else innermost_fn(function)


@contextmanager
def fresh_dynamo() -> Iterator[list[tuple[str, Sequence[traceback.FrameSummary]]]]:
    """Trace every frame anew, and collect the reason and the user's stack of each graph break.

    What is traced here is dropped afterwards, so that it counts against no function's limit of recompiles.
    """
    breaks: list[tuple[str, Sequence[traceback.FrameSummary]]] = []
    log = InstructionTranslatorBase.log_graph_break

    def collect(translator: Any, *args: Any, **kwargs: Any) -> None:
        error = kwargs.get("exc")
        if not getattr(error, "logged", False):
            stack = getattr(error, "real_stack", None) or TracingContext.extract_stack()
            breaks.append((str(error or kwargs.get("reason")), stack))
        log(translator, *args, **kwargs)

    torch._dynamo.reset_code_caches()
    try:
        with patch.object(InstructionTranslatorBase, "log_graph_break", collect):
            yield breaks
    finally:
        torch._dynamo.reset_code_caches()


def traced_code() -> CodeType:
    """That of the frame whose graph a backend is being asked to compile."""
    return InstructionTranslator.current_tx().f_code


@contextmanager
def failed_guards() -> Iterator[Callable[[CodeType], list[str]]]:
    """Gives a way to ask why Dynamo has compiled a frame again. What fails in here is forgotten afterwards."""
    before = {code: list(reasons) for code, reasons in guard_failures.items()}
    try:
        yield lambda code: [str(reason).partition(": ")[2] for reason in guard_failures.get(code, ())]
    finally:
        guard_failures.clear()
        guard_failures.update(before)


class Intercepting(TorchDispatchMode):
    """Hands each of ATen's operators to `around(name, call)`, which makes the call."""

    supports_higher_order_operators = True

    def __init__(self, around: Callable[[str, Callable[[], Any]], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._around = around

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = f"higher_order.{operator.name()}" if isinstance(operator, HigherOrderOperator) else str(operator)
        return self._around(name, partial(operator, *args, **kwargs or {}))


def without_dispatch_modes() -> AbstractContextManager[object]:
    """torch watches a graph's first run through one, which adds tens of microseconds to each call of ATen."""
    return _disable_current_modes()


def next_autograd_number() -> int:
    """Autograd numbers its functions in the order in which the forward pass makes them."""
    return torch._C._autograd._get_sequence_nr()


def running_autograd_number() -> int:
    node = torch._C._current_autograd_node()
    return -1 if node is None else node._sequence_nr()


def matmul_precision(device: str) -> str:
    backend: Any = torch.backends.mkldnn if device == "cpu" else torch.backends.cuda
    return str(backend.matmul.fp32_precision)


def unchanged_version(tensor: torch.Tensor) -> AbstractContextManager[None]:
    """Hide writes from autograd, which is sound only if they are undone."""
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor)


def hold_stream(device: str, cycles: int) -> None:
    with torch.cuda.device(device):
        torch.cuda._sleep(cycles)


def allowing_reentrant_checkpoints() -> AbstractContextManager[object]:
    """They refuse to run under `autograd.grad`, whose results would lack the gradients that they write to `.grad`."""
    return patch.object(torch.autograd, "_is_checkpoint_valid", lambda: True)


def keeps_graph() -> bool:
    """Whether the running backward pass may be run again."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def storage_key(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata  # type: ignore[no-any-return]


def symbols_in(traced: Iterable[Any], actual: Iterable[Any]) -> dict[Any, int]:
    pairs = ((size.node.expr, value) for size, value in zip(traced, actual) if isinstance(size, torch.SymInt))
    return {expr: value for expr, value in pairs if expr.is_Symbol}


def evaluated(size: Any, symbols: Mapping[Any, int]) -> int:
    return int(size.node.expr.xreplace(symbols) if isinstance(size, torch.SymInt) else size)
