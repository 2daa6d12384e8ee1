"""Pins down tensor subclasses by what they do, since their code may depend on anything.

Each distinct call that takes one is run on fake tensors, with its backward pass, and the operators that come of it
enter the key. That is a handful of calls, however many layers a model has.
"""

import dataclasses
import enum
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass, transform_subclass
from torch.utils._pytree import tree_leaves, tree_map_only

from . import fakes
from .calls import plain_tensors
from .pinning import Unpinned, is_builtin_operator

_C: Any = torch._C
_PLAIN = (
    bool,
    int,
    str,
    type(None),
    type(...),
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
    torch.SymInt,
)
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

DescribeTensor = Callable[[torch.Tensor], Any]


def describe(value: Any, describe_tensor: DescribeTensor) -> Any:
    """Of an argument or a result. A subclass is its type, its attributes and its inner tensors."""

    def inner(value: Any) -> Any:
        if is_traceable_wrapper_subclass(value):
            names, attributes = value.__tensor_flatten__()
            parts = [(name, inner(getattr(value, name))) for name in names]
            outside = tuple(value.shape), value.stride(), value.dtype, value.requires_grad  # type: ignore[attr-defined]
            return inner(type(value)), outside, parts, inner(attributes)
        if isinstance(value, torch.Tensor):
            return describe_tensor(value)
        if isinstance(value, type):  # its pickle is the name by which an entry finds it again
            package = sys.modules.get(value.__module__.partition(".")[0])
            return pickle.dumps(value), str(getattr(package, "__version__", ""))
        if isinstance(value, enum.Enum):
            return inner(type(value)), value.name
        if isinstance(value, list | tuple | dict):
            return type(value).__name__, [*map(inner, value.items() if isinstance(value, dict) else value)]
        if isinstance(value, slice):
            return "slice", inner((value.start, value.stop, value.step))
        if dataclasses.is_dataclass(value):
            return inner(type(value)), inner(vars(value))
        if type(value) in (float, complex):
            return pickle.dumps(value)
        if type(value) in _PLAIN or isinstance(value, OpOverload):
            return repr(value)
        raise Unpinned(f"a tensor subclass holds or passes a {type(value).__name__}")

    return inner(value)


def describe_calls(graph: GraphModule, describe_fake: DescribeTensor, describe_real: DescribeTensor) -> list[Any]:
    """What each distinct call with a subclass does."""
    traces: dict[Any, Any] = {}
    inputs = [x.meta.get("example_value") for x in graph.graph.find_nodes(op="placeholder")]
    if not (subclasses := list(filter(is_traceable_wrapper_subclass, inputs))):
        return []
    try:
        describe(subclasses, describe_fake)  # as the key will, where it is too late to refuse
        for node, grad, autocasts in _calls_with_subclasses(graph):
            call = map_arg((node.args, node.kwargs), lambda x: x.meta["example_value"])
            key = node.target, repr((grad, autocasts, _Recorder(describe_fake, describe_real).given(call)))
            if key not in traces:
                traces[key] = _trace(node, call, grad, autocasts, _Recorder(describe_fake, describe_real))
    except Unpinned:
        raise
    except Exception as error:  # if the fault is real, tracing meets it too
        raise Unpinned(f"a tensor subclass cannot be described: {error!r}") from None
    return list(traces.values())


def _calls_with_subclasses(graph: GraphModule) -> Iterator[tuple[Node, bool, list[Any]]]:
    """Each with the grad mode and the regions of autocast that it is in."""
    grad, autocasts, switched = torch.is_grad_enabled(), [], None
    for node in graph.graph.nodes:
        values = tree_leaves([x.meta.get("example_value") for x in node.all_input_nodes])
        if node.target is _C._set_grad_enabled:
            grad = bool(node.args[0])
        elif node.target is _enter_autocast:
            autocasts.append(node.args[:3])
        elif node.target is _exit_autocast:
            autocasts.pop()
        elif node.op == "call_function" and not values and node.meta.get("example_value") is None:
            switched = switched if node.target is _C._log_api_usage_once else node.target
        elif node.op != "output" and (subclasses := list(filter(is_traceable_wrapper_subclass, values))):
            if switched or isinstance(node.target, HigherOrderOperator):
                raise Unpinned(f"a tensor subclass is used under {switched or node.target}")
            if grad and any(isinstance(x, torch.Tensor) and x.requires_grad for x in subclasses):
                raise Unpinned("a tensor subclass needs a gradient")
            yield node, grad, list(autocasts)


def _trace(node: Node, call: Any, grad: bool, autocasts: list[Any], recorder: "_Recorder") -> list[Any]:
    mode = next(part for x in tree_leaves(call) for part in plain_tensors(x)).fake_mode  # type: ignore[attr-defined]
    with ExitStack() as stack:
        for context in mode, enable_python_dispatcher(), _disable_saved_tensors_hooks_during_tracing():
            stack.enter_context(context)
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(torch.set_grad_enabled(grad))
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        args, kwargs = tree_map_only(FakeTensor, lambda x: x.detach().requires_grad_(x.requires_grad), call)
        recorder.given((args, kwargs))
        with recorder, ExitStack() as regions:
            args, kwargs = tree_map_only(torch.Tensor, _rebuilt, (args, kwargs))
            for settings in autocasts:
                regions.enter_context(torch.autocast(*settings))
            function = getattr(type(args[0]), node.target) if isinstance(node.target, str) else node.target
            results = function(*args, **kwargs)
        recorder.note(results)
        inputs, outputs = (
            [x for x in tree_leaves(each) if isinstance(x, torch.Tensor) and x.requires_grad]
            for each in ((args, kwargs), results)
        )
        if grad and outputs:
            if any(map(is_traceable_wrapper_subclass, outputs)):
                raise Unpinned("a tensor subclass needs a gradient")
            with recorder:
                recorder.note(
                    torch.autograd.grad(outputs, inputs, [*map(torch.empty_like, outputs)], allow_unused=True)
                )
    return recorder.trace


def _rebuilt(tensor: Any) -> Any:
    """AOTAutograd too makes each subclass anew, and so traces its constructor."""
    if not is_traceable_wrapper_subclass(tensor):
        return tensor
    return transform_subclass(tensor, lambda _, inner: _rebuilt(inner))


class _Recorder(TorchDispatchMode):
    """Lists the operators of torch's own that run on plain tensors, which it numbers as they appear."""

    supports_higher_order_operators = True

    def __init__(self, describe_fake: DescribeTensor, describe_real: DescribeTensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._describe_fake, self._describe_real = describe_fake, describe_real
        self._tensors: dict[int, tuple[int, torch.Tensor]] = {}
        self._given: set[int] = set()
        self.trace: list[Any] = []

    def given(self, arguments: Any) -> Any:
        self._given = {fakes.storage_key(part) for x in tree_leaves(arguments) for part in plain_tensors(x)}
        return describe(arguments, self._number)

    def note(self, used: Any) -> None:
        self.trace.append(describe(used, self._find))

    def _number(self, tensor: torch.Tensor) -> Any:
        return self._tensors.setdefault(id(tensor), (len(self._tensors), tensor))[0], self._describe_fake(tensor)

    def _find(self, tensor: torch.Tensor) -> Any:
        if not isinstance(tensor, FakeTensor):
            return self._describe_real(tensor)
        if id(tensor) not in self._tensors:
            raise Unpinned("a tensor subclass uses a tensor that it was not given")
        return self._tensors[id(tensor)][0]

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(map(is_traceable_wrapper_subclass, tree_leaves((args, kwargs)))):
            return NotImplemented  # the subclass comes next
        if isinstance(operator, HigherOrderOperator):
            if operator.name() != "out_dtype":
                raise Unpinned(f"a tensor subclass calls {operator}")
        elif operator.namespace == "prim":  # questions, such as for a device
            return operator(*args, **kwargs)
        elif not is_builtin_operator(operator):
            with self:
                results = operator.decompose(*args, **kwargs)
            if results is NotImplemented:
                raise Unpinned(f"a tensor subclass calls {operator}")
            return results
        elif _DATA_DEPENDENT.intersection(operator.tags) or self._writes_an_argument(operator, args, kwargs):
            raise Unpinned(f"a tensor subclass reads values or writes its arguments, in {operator}")
        self.note((str(operator), args, kwargs))
        results = operator(*args, **kwargs)
        self.trace.append(describe(results, self._number))
        return results

    def _writes_an_argument(self, operator: OpOverload, args: Any, kwargs: Any) -> bool:
        named = dict(zip((x.name for x in operator._schema.arguments), args)) | kwargs
        written = tree_leaves([named.get(x.name) for x in operator._schema.arguments if x.is_write])
        return any(fakes.storage_key(x) in self._given for x in written if x is not None)
