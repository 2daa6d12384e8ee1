"""Mends the `autograd.Function` in which AOTAutograd wraps a forward and a backward graph."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo.compiled_autograd import AutogradCompilerInstance
from torch._functorch._aot_autograd.runtime_wrappers import RuntimeWrapper
from torch._functorch._aot_autograd.schemas import SubclassCreationMeta

from .fakes import storage_key

_C: Any = torch._C


@contextmanager
def mended_functions() -> Iterator[None]:
    """Mend each that is made meanwhile, whether its graphs are compiled or loaded."""
    wrap = RuntimeWrapper.post_compile

    def post_compile(wrapper: RuntimeWrapper, function: Any, *args: Any, **kwargs: Any) -> Any:
        if wrapper.trace_joint:
            _Mending(function.__self__)
        return wrap(wrapper, function, *args, **kwargs)

    with patch.object(RuntimeWrapper, "post_compile", post_compile):
        yield


class _Mending:
    """A gradient that does not arrive stays None, and a write to what was saved is noticed through any view."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._forward, self._backward = function.forward, function._backward_impl
        self._key = function._compiled_autograd_key
        self._aliases_of_saved: list[int] | None = None
        """Positions among the inputs and then the results."""
        self._is_jagged = False
        """The backward graph takes offsets from a jagged result's gradient, so it cannot do without one."""
        function.forward, function._backward_impl = staticmethod(self.forward), staticmethod(self.backward)
        function._compiled_autograd_key = staticmethod(self.compiled_autograd_key)
        if function.maybe_subclass_metadata:
            _let_subclasses_be_absent(function)

    def forward(self, context: Any, *args: Any) -> Any:
        results = self._forward(context, *args)
        if self._aliases_of_saved is None:
            self._is_jagged = any(isinstance(x, torch.Tensor) and x.is_nested for x in results)
            self._aliases_of_saved = _aliases_of(context.to_save, (*args, *results))
        context.set_materialize_grads(self._is_jagged)
        context.watched = ()
        # Hooks may keep something else than the tensor, and then autograd checks nothing either.
        if self._aliases_of_saved and _C._autograd._top_saved_tensors_default_hooks(False) is None:
            tensors = (
                args[at] if at < len(args) else results[at - len(args)].detach() for at in self._aliases_of_saved
            )
            context.watched = [(x, x._version) for x in tensors if not x.is_inference()]
        return results

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # a backward pass may start in a compiled function
    def backward(self, context: Any, args: list[Any]) -> Any:
        if torch.is_grad_enabled():  # under `create_graph`, 2.11 would give gradients that count as constants
            refusing = self._function._double_backward
            return refusing(context, lambda _: tuple(self.backward(context, args)), [torch.empty(0).requires_grad_()])
        _require_unchanged(context.watched)
        if not _C._autograd._get_current_graph_task_keep_graph():
            context.watched = ()
        if self._function.maybe_subclass_metadata:
            _expand_absent_subclasses(args, self._function.metadata)
        with _C._DisableAutocast():  # the graph has its casts
            return self._backward(context, args)

    def compiled_autograd_key(self, context: Any) -> Any:
        context.set_materialize_grads(True)  # compiled autograd runs the backward graph as it was traced
        AutogradCompilerInstance.tensor_pre_hook = _hook_if_present  # type: ignore[method-assign, assignment]
        return self._key(context)


def _hook_if_present(
    compiler: Any, inputs: list[Any], hook_id: int, i: int, hook: Any = AutogradCompilerInstance.tensor_pre_hook
) -> Any:
    """Compiled autograd fails on the hook of a result that got no gradient, and we put hooks on results."""
    return inputs if inputs[i] is None else hook(compiler, inputs, hook_id, i)


def _aliases_of(saved: Sequence[Any], tensors: Sequence[Any]) -> list[int]:
    """The tensors whose memory was saved as another object, which has a count of writes of its own."""
    visible = {id(x) for x in tensors}
    storages = {storage_key(x) for x in saved if _has_storage(x) and id(x) not in visible}
    return [at for at, x in enumerate(tensors) if _has_storage(x) and storage_key(x) in storages]


def _has_storage(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and bool(_C._has_storage(x))


def _require_unchanged(watched: Sequence[tuple[torch.Tensor, int]]) -> None:
    for tensor, version in watched:
        if tensor._version != version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: an "
                f"input or a result of a compiled graph, of shape {list(tensor.shape)}. Modify a clone of it instead."
            )


def _expand_absent_subclasses(args: list[Any], metadata: Any) -> None:
    """Torch passes one None where the graph takes each tensor that the subclass holds."""
    end = len(args) - metadata.num_backward_tokens - 2 * metadata.is_rng_op_functionalized
    for tangent in reversed(metadata.subclass_tangent_meta):
        count = tangent.arg_count if isinstance(tangent, SubclassCreationMeta) else 1
        if args[end - 1] is None:
            args[end - 1 : end] = [None] * count
            end -= 1
        else:
            end -= count


def _let_subclasses_be_absent(function: Any) -> None:
    """A subclass whose values the backward graph did not give has no gradient."""

    def make(meta: Any, is_runtime: bool, parts: Sequence[Any]) -> Any:
        own = parts[meta.flat_tensor_start_idx : meta.flat_tensor_start_idx + meta.arg_count]
        if own[0] is None:
            return None
        return SubclassCreationMeta.creation_fn(meta, parts, is_runtime=is_runtime)

    if epilogue := getattr(function, "_bw_epilogue_fn", None):  # torch 2.11 has one for all functions
        function._bw_epilogue_fn = partial(epilogue, make_subclass_override=make)
        return
    for meta in function.maybe_subclass_metadata.grad_input_metas:
        if isinstance(meta, SubclassCreationMeta):
            meta.creation_fn = lambda parts, is_runtime, meta=meta: make(meta, is_runtime, parts)  # type: ignore
