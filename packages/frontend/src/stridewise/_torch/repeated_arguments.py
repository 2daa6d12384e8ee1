"""Notes which tensors an `autograd.Function` is given twice.

Before torch 2.14, Dynamo keeps one of their gradients, and its graph shows no sign of the other.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

import torch
from torch._dynamo.variables.misc import AutogradFunctionVariable
from torch._dynamo.variables.tensor import TensorVariable
from torch._guards import TracingContext
from torch.fx import GraphModule, Node

from .fakes import all_nodes

_GIVEN_TWICE = "stridewise_given_twice_to"
_LOSES_REPEATS = torch.__version__ < "2.14"
_UNWATCHED = WeakSet(filter(None, [TracingContext.try_get()] if _LOSES_REPEATS else []))
"""The frame that has been traced already, if another backend imports this one only when it is called."""


def repeats_among(arguments: Iterable[object]) -> list[Node]:
    """Those that require a gradient."""
    counts = Counter(x.as_proxy().node for x in arguments if isinstance(x, TensorVariable))
    return [node for node, count in counts.items() if count > 1 and node.meta["example_value"].requires_grad]


def functions_given_a_repeat(graph: GraphModule) -> list[str]:
    return [node.meta[_GIVEN_TWICE] for node in all_nodes(graph) if _GIVEN_TWICE in node.meta]


def was_traced_unwatched() -> bool:
    return TracingContext.try_get() in _UNWATCHED


def may_have_lost_a_gradient(graph: GraphModule) -> bool:
    return was_traced_unwatched() or bool(functions_given_a_repeat(graph))


def _note_repeats() -> None:
    """It changes no trace. It cannot wait for the backend's first call, since `aot_compile` traces only once."""
    call_apply = AutogradFunctionVariable.call_apply

    def call_apply_noted(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        for node in repeats_among([*args, *kwargs.values()]) if torch.is_grad_enabled() else ():
            node.meta[_GIVEN_TWICE] = self.fn_cls.__qualname__
        return call_apply(self, tx, args, kwargs)

    AutogradFunctionVariable.call_apply = call_apply_noted  # type: ignore[method-assign]


if _LOSES_REPEATS:
    _note_repeats()
