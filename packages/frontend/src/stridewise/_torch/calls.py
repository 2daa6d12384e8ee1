"""What can be asked of a call's arguments, and of the backward pass that is under way."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad
from torch.autograd.graph import GradientEdge, _engine_run_backward
from torch.fx import Graph
from torch.utils._python_dispatch import is_traceable_wrapper_subclass as is_traceable_wrapper_subclass

_C: Any = torch._C

fake_mode_in_force: Callable[[], Any] = partial(_C._get_dispatch_mode, _C._TorchDispatchModeKey.FAKE)
current_backward: Callable[[], int] = _C._current_graph_task_id


def has_tangents(args: tuple[Any, ...]) -> bool:
    """Those of forward-mode differentiation."""
    if forward_ad._current_level < 0:
        return False
    return any(isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in args)


def lacks_memory(value: Any) -> bool:
    return any(isinstance(x, FakeTensor) or x._is_zerotensor() for x in plain_tensors(value))


def is_first_call_fake() -> bool:
    """DDP makes that call itself, and AOTAutograd answers it without running anything."""
    context = TracingContext.try_get()
    return bool(context and context.fakify_first_call)


def forget_example_inputs(graph: Graph) -> None:
    """As Dynamo does with its own graph. `swap_tensors` refuses a tensor that is referred to, even weakly."""
    for node in graph.find_nodes(op="placeholder"):
        node.meta.pop("grapharg", None)


def plain_tensors(value: Any) -> Iterator[torch.Tensor]:
    """The value, or the tensors that it wraps."""
    if is_traceable_wrapper_subclass(value):
        for name in value.__tensor_flatten__()[0]:
            yield from plain_tensors(getattr(value, name))
    elif isinstance(value, torch.Tensor):
        yield value


def intercept_hooks(tensor: Any, hook: Callable[[Any], Any]) -> dict[int, Any]:
    """Have autograd call `hook` in place of the hooks that the tensor will be given. Those collect in the result."""
    tensor._backward_hooks = {0: hook}
    tensor.grad_fn._register_hook_dict(tensor)
    tensor._backward_hooks = hooks = _Hooks()
    return hooks


class _Hooks(dict[int, Any]):
    """A hook's handle refers to it weakly, which a plain dict does not allow."""


def requested_gradients() -> Iterator[tuple[list[Any], list[Any]]]:
    """The outputs and the inputs of each running `torch.autograd.grad`. The engine itself does not tell."""
    stacks = sys._current_frames()  # a GPU's backward pass runs on another thread
    while stacks:  # left in a variable, this very frame would keep its callers' tensors alive in a cycle
        frame: Any = stacks.popitem()[1]
        while frame is not None:
            if frame.f_code is _engine_run_backward.__code__:
                names = frame.f_locals
                inputs = names["args"][3] if len(names["args"]) > 3 else names["kwargs"].get("inputs", ())
                yield _edges(names["t_outputs"]), _edges(inputs)
            frame = frame.f_back


def identity_of(node: Any) -> tuple[int, str]:
    """Tells a node of autograd's graph from the others, without keeping it alive."""
    return node._sequence_nr(), node.name()


def _edges(values: Any) -> list[tuple[Any, int]]:
    return [(x.node if isinstance(x, GradientEdge) else x.grad_fn, x.output_nr) for x in values]
