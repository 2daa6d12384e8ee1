"""The private names of torch that this package needs, and the differences between its versions."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any, TypeGuard
from unittest.mock import patch

import torch
from torch import Tensor
from torch._dispatch.python import no_python_dispatcher
from torch._functorch import config as functorch_config
from torch._functorch import partitioners
from torch._higher_order_ops.scan import scan_op as scan
from torch._library import simple_registry
from torch._library.custom_ops import CustomOpDef
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._prims_common import is_contiguous_or_false, make_contiguous_strides_for
from torch._prims_common import suggest_memory_format as memory_format_of
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import StrictMinMaxConstraint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as real_tensors

__all__ = [
    "OpOverload",
    "Operator",
    "TorchDispatchMode",
    "arguments_by_name",
    "assume",
    "aten",
    "bound_above",
    "contiguous_strides",
    "early_expansion",
    "example_of",
    "expanded_early",
    "fake_mode",
    "has_cpu_kernel",
    "is_backward",
    "is_called_for_effect",
    "is_channels_last",
    "is_higher_order",
    "is_known_contiguous",
    "is_mutating",
    "is_permuted",
    "is_plain_fake",
    "is_view",
    "memory_format_of",
    "min_cut",
    "never_dead",
    "overloads",
    "overloads_called",
    "packet",
    "parameters",
    "plain_eager",
    "real_tensors",
    "scan",
    "set_argument",
    "untraced",
    "with_fake_kernel",
    "without_onednn",
    "written_arguments",
]

assume: Callable[[Any], None] = torch._check
"""Tracing may rely on the condition, and the graph checks it."""
aten: Any = torch.ops.aten

Operator = OpOverload | OpOverloadPacket | CustomOpDef

# These share their argument's memory, though their schemas do not say so.
_UNDECLARED_VIEWS = (aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes)
_EARLY_KEYS = (torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd)


def overloads(operator: Operator) -> list[OpOverload]:
    """The overloads that `operator` stands for: of a whole packet, those that mutate nothing."""
    if isinstance(operator, CustomOpDef):
        return [operator._opoverload]
    if isinstance(operator, OpOverload):
        return [operator]
    if not isinstance(operator, OpOverloadPacket):
        raise TypeError(f"expected an operator of torch.ops or of torch.library.custom_op, not {operator!r}")
    every = (getattr(operator, name) for name in operator.overloads())
    return [op for op in every if torch._C._dispatch_has_kernel(op.name()) and not is_mutating(op)]


def packet(target: object) -> object:
    """What all overloads of a node's target have in common."""
    return target.overloadpacket if isinstance(target, OpOverload) else target


def is_higher_order(target: object) -> bool:
    return isinstance(target, HigherOrderOperator)


def is_mutating(target: object) -> bool:
    return isinstance(target, OpOverload) and target._schema.is_mutable


def overloads_called(target: object) -> list[OpOverload]:
    """Those that a node may stand for. Dynamo's graphs hold packets too."""
    if isinstance(target, OpOverloadPacket):
        return [getattr(target, name) for name in target.overloads()]
    return [target] if isinstance(target, OpOverload) else []


def is_called_for_effect(operator: OpOverload) -> bool:
    """Whether it was registered as having one, or could serve no other purpose."""
    marked = not torch.fx.node._side_effectful_functions.isdisjoint((operator, operator.overloadpacket))
    is_ordered = simple_registry.singleton.find(operator.name()).effect.effect is not None
    return marked or is_ordered or not (operator._schema.returns or operator._schema.is_mutable)


def is_view(target: object) -> bool:
    return isinstance(target, OpOverload) and (target.is_view or target.overloadpacket in _UNDECLARED_VIEWS)


def arguments_by_name(node: Any) -> dict[str, Any]:
    """Those that the call of an operator spells out."""
    return dict(zip((argument.name for argument in node.target._schema.arguments), node.args)) | dict(node.kwargs)


@cache
def parameters(operator: OpOverload) -> dict[str, str]:
    """The name and the type, as its schema spells it, of each."""
    return {argument.name: str(argument.real_type) for argument in operator._schema.arguments}


def has_cpu_kernel(operator: OpOverload) -> bool:
    return bool(torch._C._dispatch_has_computed_kernel_for_dispatch_key(operator.name(), "CPU"))


def example_of(number: Any) -> Any:
    """What a symbol was when it was traced, or None if that depends on data. Asking adds no guard."""
    if not isinstance(number, torch.SymInt | torch.SymFloat):
        return number
    hint = number.node.hint
    return hint if isinstance(hint, int | float) and not number.node.is_nested_int() else None


def is_read_from_data(number: Any) -> bool:
    """Dynamo has an example of an input's `item()`, but AOTAutograd has none."""
    if not isinstance(number, torch.SymInt):
        return False
    node: Any = number.node
    sources = (x for symbol in node.expr.free_symbols for x in node.shape_env.var_to_sources.get(symbol, ()))
    return example_of(number) is None or any(x.name.endswith(".item()") for x in sources)


def bound_above(size: Any, limit: int) -> None:
    """Guard that a dynamic size stays within the limit, unless the user has given it a range."""
    if isinstance(size, torch.SymInt):
        environment: Any = size.node.shape_env
        contexts = (x.symbolic_context for x in environment.tracked_fakes or ())
        constraints = (x for context in contexts for x in getattr(context, "constraint_sizes", None) or ())
        ranges = [x.vr for x in constraints if isinstance(x, StrictMinMaxConstraint)]
        known = environment.bound_sympy(size.node.expr)
        if not any(known.upper == given.upper and known.lower >= given.lower for given in ranges):
            bool(size <= limit)


@contextmanager
def plain_eager() -> Iterator[None]:
    """Run ATen's own kernels on real tensors of the CPU, whatever is being traced."""
    functionalize = torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize)
    with (
        real_tensors(),
        no_python_dispatcher(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        torch._C._DisableAutocast(),
        torch._C._ExcludeDispatchKeyGuard(functionalize),
    ):
        yield


def set_argument(node: Any, name: str, value: object) -> None:
    given = list(arguments_by_name(node))
    if name in given[: len(node.args)]:
        node.update_arg(given.index(name), value)
    else:
        node.update_kwarg(name, value)


def written_arguments(node: Any) -> list[Any]:
    """Those that the schema of a node's operator marks as written."""
    target = node.target
    if isinstance(target, OpOverloadPacket) and target.overloads() == ["default"]:
        target = target.default
    if not is_mutating(target) or torch.Tag.inplace_view in target.tags:
        return []
    parameters = target._schema.arguments
    given = dict(zip((p.name for p in parameters), node.args)) | dict(node.kwargs)
    return [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]


def is_backward(node: Node) -> bool:
    """Whether autograd made this node of a joint graph."""
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def is_known_contiguous(x: Tensor) -> bool:
    """Like `is_contiguous`, but false where the answer would depend on data."""
    return bool(is_contiguous_or_false(x)) if x._has_symbolic_sizes_strides else x.is_contiguous()


def is_plain_fake(value: object) -> TypeGuard[Tensor]:
    """Whether a traced value stands for a strided tensor of no subclass."""
    return type(value) is torch._subclasses.FakeTensor and value.layout is torch.strided and not value.is_nested


def is_plain_traced(value: object) -> TypeGuard[Tensor]:
    """Like `is_plain_fake`, also while AOTAutograd traces."""
    return is_plain_fake(torch._from_functional_tensor(value.elem) if type(value) is FunctionalTensor else value)


def makes_new_memory(operator: OpOverload) -> bool:
    return all(result.alias_info is None for result in operator._schema.returns)


def is_python_number(node: Node) -> bool:
    """Whether it is an input that Dynamo wraps in a tensor for each call."""
    return bool(getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False))


def is_transformed(value: object) -> bool:
    """Whether it is the wrapper that a transform of `torch.func` puts around a tensor."""
    return isinstance(value, Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(value)


def is_in_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def elements_of(node: Node) -> int:
    """At the sizes that were traced. 0 if it is no plain tensor, or if that depends on data."""
    value = node.meta.get("val")
    return (example_of(value.numel()) or 0) if is_plain_fake(value) else 0


def call_beside(beside: Node, operator: OpOverload, source: Node, **settings: Any) -> Node:
    """A new call on `source`, in the same pass of the joint graph as `beside`, and from the same line."""
    node = source.graph.call_function(operator, (source,), settings)
    with fake_mode(source.meta["val"]):
        node.meta = {**beside.meta, "val": operator(source.meta["val"], **settings)}
    node.meta.pop("tensor_meta", None)
    return node


def is_permuted(x: Tensor) -> bool:
    """Whether the traced strides are out of row-major order. Asking adds no guard."""
    steps = [step for n, step in zip(x.shape, x.stride()) if not isinstance(n, int) or n != 1]
    examples = [step.node.hint or 0 if isinstance(step, torch.SymInt) else step for step in steps]
    return examples != sorted(examples, reverse=True)


def is_expanded(x: Tensor) -> bool:
    return any(type(stride) is int and stride == 0 for stride in x.stride())


def is_channels_last(x: Tensor) -> bool:
    """Whether ATen's kernels take `x` for channels last, gaps or not."""
    return bool(memory_format_of(x) != torch.contiguous_format)


def contiguous_strides(shape: list[int]) -> tuple[int, ...]:
    return tuple(make_contiguous_strides_for(shape))


def untraced(operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The operator's result, with no node added to the graph that is being traced."""
    with disable_proxy_modes_tracing():
        return operator(*args, **kwargs)


def fake_mode(value: Tensor) -> Any:
    """The mode in which to make more values like this `meta["val"]`."""
    return getattr(value, "fake_mode", None) or torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)


def early_expansion(operator: OpOverload) -> Callable[..., Any]:
    """The Python kernel by which tracers expand `operator` ahead of autograd."""
    return operator.py_kernels[_EARLY_KEYS[0]]


def expanded_early(operator: OpOverload, expansion: Callable[..., Any] | None) -> AbstractContextManager[None]:
    """Replace that kernel, or with None set it aside."""
    return _with_python_kernel(operator, _EARLY_KEYS, expansion)


def in_composite_kernel(operator: OpOverload, *args: Any) -> Any:
    """Call the kernel of ATen's that such an expansion stands in front of."""
    return operator._op_dk(_EARLY_KEYS[1], *args)


def may_be_differentiated() -> bool:
    """Whether what is computed now is recorded for autograd, or for a transform of `torch.func`."""
    return torch.is_grad_enabled() or is_in_transform()


def with_fake_kernel(operator: OpOverload, kernel: Callable[..., Any]) -> AbstractContextManager[None]:
    return _with_python_kernel(operator, [torch._C.DispatchKey.Meta], kernel)


@contextmanager
def _with_python_kernel(operator: OpOverload, keys: Iterable[Any], kernel: Callable[..., Any] | None) -> Iterator[None]:
    with patch.dict(operator.py_kernels), patch.dict(operator._dispatch_cache, clear=True):
        for key in keys:
            operator.py_kernels.pop(key, None)
            if kernel:
                operator.py_kernels[key] = kernel
        yield


@contextmanager
def without_onednn() -> Iterator[None]:
    """For torch's Python code alone: the switch itself is shared with other threads."""
    with patch.object(torch._C, "_get_mkldnn_enabled", lambda: False):
        yield


@contextmanager
def never_dead(operator: OpOverload) -> Iterator[None]:
    """Have FX keep the calls of `operator`, as it keeps assertions, and not by a token, which `cond` loses."""
    kept = torch.fx.node._side_effectful_functions
    added = {operator} - kept
    kept |= added
    try:
        with patch.object(simple_registry.singleton.find(operator.name()).effect, "_effect", None):
            yield
    finally:
        kept -= added


def min_cut(
    joint: GraphModule,
    inputs: object,
    *,
    views: Iterable[object],
    recomputable: Iterable[object],
    fusible: Iterable[object],
    eager_stream: bool,
    in_order: bool,
    **settings: Any,
) -> tuple[GraphModule, GraphModule]:
    """Torch's min-cut partitioner, told about more operators than the ones Inductor leaves in a graph.

    Unless `in_order` is set, it delays the backward pass's nodes until they are needed, or drops them.
    """
    default_kinds = partitioners.get_default_op_list
    kinds: Any = default_kinds()
    kinds.view_ops.update(views)
    kinds.recomputable_ops.update([*views, *recomputable])
    kinds.fusible_ops.update([*kinds.recomputable_ops, *fusible])
    partitioners.get_default_op_list = lambda: kinds
    try:
        # Torch's own elimination of common subexpressions imports all of Inductor's lowerings.
        # On a GPU it would also give the draws of a checkpoint generators of their own.
        own_generators = functorch_config.graphsafe_rng_functionalization and not eager_stream
        reorder = (lambda module: module) if in_order else partitioners.reordering_to_mimic_autograd_engine
        with (
            functorch_config.patch(cse=False, graphsafe_rng_functionalization=own_generators),
            patch.object(partitioners, "reordering_to_mimic_autograd_engine", reorder),
        ):
            return partitioners.min_cut_rematerialization_partition(joint, inputs, **settings)
    finally:
        partitioners.get_default_op_list = default_kinds


def base_has_history(x: Tensor) -> bool:
    """Asking a view itself for its `grad_fn` can raise."""
    return x._base is not None and x._base.grad_fn is not None
