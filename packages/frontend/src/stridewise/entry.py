"""What `torch.compile` calls."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from torch.fx import GraphModule

from stridewise_decomp import (
    decomposition_table,
    faithful_tracing,
    lift_query_masks,
    partition,
    repair_calls,
    repair_writes,
    settle_strides,
    widen_python_floats,
)
from stridewise_ir import Preparing
from stridewise_runtime import release_memory

from ._torch import aot, aot_cache, custom_derivatives, overhead, registry, saving
from .ahead import Saveable
from .boundary import Role, devices_of
from .denormals import keeping_denormals
from .finishing import Observer, is_logging
from .freezing import thaw_unwatchable_weights
from .guarding import compile_guarded, insist_on_a_faithful_trace
from .options import Options
from .pipeline import compile_graph
from .progress import showing
from .stored import StoredGraphs, Unstored
from .targets import fuses_scores, targets_for


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """The backend of `torch.compile(model, backend="stridewise")`. It takes that call's `mode` or `options`."""
    parsed = Options.parse(mode, options)
    overhead.skip_profiling_of_arguments()
    if saving.is_compiling_ahead():
        if parsed.verify:
            raise ValueError("a function with the option 'verify' cannot be compiled ahead of time")
        custom_derivatives.refuse_lost_derivatives(graph)
        return Saveable(compile_traced(graph, example_inputs, parsed))
    if not parsed.verify:
        return compile_traced(graph, example_inputs, parsed)
    from stridewise_debugging import Verifier

    changed = {name: value for name, value in vars(parsed).items() if value != getattr(Options, name)}
    return compile_traced(graph, example_inputs, parsed, partial(Verifier, changed))


backend.reset = release_memory  # type: ignore[attr-defined]
registry.allow_racing_lookups(backend)


def compile_traced(
    graph: GraphModule, example_inputs: Sequence[Any], options: Options, observer: Observer | None = None
) -> Callable[..., Any]:
    """Compile a graph of Dynamo's, or load it. One that is observed is always compiled."""
    compile_whole = partial(_compile_whole, options=options, observer=observer)
    example_inputs = widen_python_floats(graph, example_inputs)
    if aot.is_boxed(example_inputs):
        insist_on_a_faithful_trace(graph)
        return compile_whole(graph, example_inputs)
    # An effect between two pieces may change a weight unseen, so nothing is frozen.
    compile_piece = partial(compile_whole, options=replace(options, freezing=False), piece=True)
    return compile_guarded(graph, example_inputs, compile_whole, compile_piece)


@keeping_denormals()
@showing("tracing")
def _compile_whole(
    graph: GraphModule, example_inputs: Sequence[Any], options: Options, observer: Observer | None, piece: bool = False
) -> Callable[..., Any]:
    targets = targets_for(devices_of(graph), options)

    def expect_kernels() -> None:
        """Let targets start their workers while AOTAutograd traces."""
        for target in targets.values():
            if isinstance(target, Preparing):
                target.prepare(len(graph.graph.nodes))

    def compile_aten(aten: GraphModule, inputs: Sequence[Any], role: Role, **named: Any) -> Any:
        with showing(f"planning the {role} graph"):
            return compile_graph(aten, inputs, role, options, observer, **named)

    if options.freezing:
        thaw_unwatchable_weights(graph, example_inputs)
    stored = None if observer or piece or is_logging() else StoredGraphs.of(graph, options, targets, expect_kernels)
    if stored is None and observer is None:  # a worker that is still starting would spoil `explain`'s times
        expect_kernels()
    entries = stored or (Unstored() if saving.is_compiling_ahead() else None)
    repair_writes(graph)
    lift_query_masks(graph)
    repair_calls(graph)
    settle_strides(graph)
    with faithful_tracing(), aot_cache.autograd_cache(entries) if entries else nullcontext():
        return aot.aot_autograd(
            graph,
            example_inputs,
            compile_aten,
            partial(
                partition,
                fallback_random=options.fallback_random,
                recomputes=not piece,
                fuses_scores=partial(fuses_scores, targets),
            ),
            decomposition_table(fallback_random=options.fallback_random),
        )
