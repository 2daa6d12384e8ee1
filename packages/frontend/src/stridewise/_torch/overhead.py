"""Spares each call some of torch's steps. After a large kernel, each of them runs from cold caches."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import update_wrapper
from typing import Any, TypeAlias
from unittest.mock import patch

import torch
from torch._dynamo import config, symbolic_convert
from torch._functorch._aot_autograd import runtime_wrappers

_Boxed: TypeAlias = Callable[[list[Any]], Any]

_names = vars(runtime_wrappers)
_mark_dynamic = _names.get("mark_dynamo_propagated_dynamic_indices") or _names["maybe_mark_dynamic_helper"]
_set_grad_enabled = torch._C._set_grad_enabled


def skip_profiling_of_arguments() -> None:
    """Dynamo would mark their fetching for the profiler, even while none runs. The setting returns after this frame."""
    tracer = getattr(symbolic_convert.tls, "current_tx", None)
    if tracer is not None and config.record_runtime_overhead:
        config.record_runtime_overhead = False
        tracer.output.add_cleanup_hook(lambda: setattr(config, "record_runtime_overhead", True))


def direct_inference() -> AbstractContextManager[Any]:
    """AOTAutograd wraps a graph in all that any graph may need. Most of those for inference need little of it."""
    create = _names["_create_runtime_wrapper"]

    def wrap(compiled: Any, **named: Any) -> Any:
        general, facts = create(compiled, **named), named["runtime_metadata"]
        rebuilds = facts.num_mutated_inp_runtime_indices or facts.num_outputs_aliased or facts.num_intermediate_bases
        changes_modes = named["disable_amp"] or facts.grad_enabled_mutation is not None
        if named["trace_joint"] or rebuilds or changes_modes or not getattr(compiled, "_boxed_call", False):
            return general
        return _without_gradients(compiled, facts, general)

    return patch.object(runtime_wrappers, "_create_runtime_wrapper", wrap)


def _without_gradients(compiled: _Boxed, facts: Any, general: _Boxed) -> _Boxed:
    is_first_call = True
    written = list(facts.mutated_graph_handled_indices_seen_by_autograd)
    dynamic = [(at, x.dynamic_dims) for at, x in enumerate(facts.output_info) if x.dynamic_dims is not None]
    dynamic = dynamic if facts.dynamic_outputs else []

    graph = compiled.compiled_fn if isinstance(compiled, runtime_wrappers.SerializableCompiledFunction) else compiled

    def run(args: list[Any]) -> Any:
        nonlocal is_first_call
        if is_first_call:  # in which torch checks that custom operators return no aliases
            is_first_call = False
            return general(args)
        if written:
            torch.autograd.graph.increment_version([args[at] for at in written])
        if torch.is_grad_enabled():
            _set_grad_enabled(False)
            try:
                results = graph(args)
            finally:
                _set_grad_enabled(True)
        else:
            results = graph(args)
        for at, dims in dynamic:
            _mark_dynamic(results[at], dims)
        return results

    return update_wrapper(run, compiled, assigned=())
