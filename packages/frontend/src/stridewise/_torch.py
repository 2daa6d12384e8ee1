"""Every private name of torch that the frontend uses, and the differences between its versions."""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Protocol
from unittest.mock import patch

import torch
import torch._dynamo
import torch._functorch.config
from torch._dynamo.eval_frame import OptimizedModule, innermost_fn
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.utils import counters, flatten_graph_inputs
from torch._functorch._aot_autograd import autograd_cache as _cache
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import _disable_current_modes

_C: Any = torch._C
_config: Any = torch._functorch.config
_Cache: Any = _cache.AOTAutogradCache


# AOTAutograd


def aot_autograd(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    compiler: Callable[..., Any],
    partition: Callable[..., Any],
    decompositions: Mapping[Any, Any],
) -> Callable[..., Any]:
    """Trace, and hand each ATen graph to `compiler(graph, inputs, role)`, a backward one with `donated` too.

    Dynamo's own wrapper for this imports much of Inductor, and adds a layer to every call.
    """
    if any(isinstance(x, list | tuple | dict) for x in example_inputs):  # compiled autograd boxes its inputs
        again = partial(aot_autograd, compiler=compiler, partition=partition, decompositions=decompositions)
        return flatten_graph_inputs(graph, example_inputs, again)

    untraced: Any = torch._dynamo.disable  # a backward pass may start inside a compiled function

    donated: list[int] = []

    def compile_forward(graph: GraphModule, inputs: Sequence[Any]) -> Any:
        # Torch refuses retain_graph=True if it knows of donated tensors, so we take that case over.
        context = TracingContext.try_get()
        if context and context.fw_metadata and (offered := context.fw_metadata.bw_donated_idxs):
            donated.extend(offered)
            offered.clear()
        return compiler(graph, inputs, role="forward")

    def compile_backward(graph: GraphModule, inputs: Sequence[Any]) -> Any:
        return untraced(untraced(compiler)(graph, inputs, role="backward", donated=donated))

    counters["aot_autograd"]["total"] += 1  # by this, DDP knows to make the first call, which returns fake tensors
    with _config.patch(guess_tangent_strides_as_outputs=_tangents_may_follow_outputs(graph)):
        return aot_module_simplified(
            graph,
            example_inputs,
            fw_compiler=compile_forward,  # type: ignore[arg-type]
            bw_compiler=compile_backward,  # type: ignore[arg-type]
            inference_compiler=partial(compiler, role="inference"),
            partition_fn=partition,
            decompositions=dict(decompositions),
            keep_inference_input_mutations=True,
        )


def _tangents_may_follow_outputs(graph: GraphModule) -> bool:
    """That spares copies. But torch would also squeeze a tangent into strides under which its elements overlap."""
    values = (node.meta.get("example_value") for node in graph.graph.output_node().all_input_nodes)
    outputs = (x for x in values if isinstance(x, torch.Tensor) and x.requires_grad)
    return all(type(x) is FakeTensor and x.layout is torch.strided and not _may_overlap_itself(x) for x in outputs)


def _may_overlap_itself(tensor: torch.Tensor) -> bool:
    """At the sizes that were traced."""
    dims: list[Any] = [(example_of(stride), example_of(size)) for stride, size in zip(tensor.stride(), tensor.shape)]
    if any(None in dim for dim in dims):
        return True
    reach = 0
    for stride, size in sorted(dim for dim in dims if dim[1] > 1):
        if stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """`function`, marked as taking its arguments in one list."""
    marked = partial(function)
    marked._boxed_call = True  # type: ignore[attr-defined]
    return marked


def real_tensors() -> AbstractContextManager[Any]:
    """Compilers are called in a mode that makes every tensor fake."""
    return _disable_current_modes()


def keeps_graph() -> bool:
    """Whether the running backward pass may be run again."""
    return _C._autograd._get_current_graph_task_keep_graph()  # type: ignore[no-any-return]


def _plain_metadata() -> Any:
    """AOTAutograd's facts about the forward graph, unless effect tokens shift the positions in them."""
    context = TracingContext.try_get()
    metadata = context.fw_metadata if context else None
    return None if metadata is None or metadata.tokens else metadata


def static_inputs() -> Sequence[int]:
    metadata = _plain_metadata()
    return metadata.static_input_indices if metadata else ()


def inputs_written_after() -> Sequence[int]:
    metadata = _plain_metadata()
    return (
        [at for at in metadata.mutated_inp_runtime_indices if metadata.input_info[at].mutates_data] if metadata else ()
    )


def outputs_in_inputs() -> dict[int, int]:
    """For each output that is an input or a view of one, which input. AOTAutograd reads only its layout."""
    if (metadata := _plain_metadata()) is None:
        return {}
    outputs = enumerate(metadata.output_info, metadata.num_mutated_inp_runtime_indices)
    return {at: x.base_idx for at, x in outputs if x.output_type.name in ("is_input", "alias_of_input")}


def is_view(target: Any) -> bool:
    return isinstance(target, OpOverload) and target.is_view


def saved_outputs(count: int) -> range:
    """The outputs of a forward graph whose strides we may report."""
    metadata = _plain_metadata()
    if metadata is None or TracingContext.get().fakify_first_call or TracingContext.get().output_strides is None:
        return range(0)
    return range(metadata.num_forward, count)


def report_output_strides(strides: Sequence[Any]) -> None:
    reported = TracingContext.get().output_strides
    assert reported is not None
    reported.extend(strides)


# Graphs and fake tensors


def storage_key(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata  # type: ignore[no-any-return]


def device_of(tensor: torch.Tensor) -> torch.device:
    return tensor.fake_device if isinstance(tensor, FakeTensor) else tensor.device


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def is_symbol(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and bool(size.node.expr.is_Symbol)


def example_of(size: Any) -> int | None:
    """The value that a size had when it was traced, unless it depends on data. Asking adds no guard."""
    return size.node.hint if isinstance(size, torch.SymInt) else size  # type: ignore[return-value]


def written_nodes(graph: GraphModule) -> set[Any]:
    mutations = (n for n in graph.graph.nodes if isinstance(n.target, OpOverload) and n.target._schema.is_mutable)
    return {node.args[0] for node in mutations if node.args and isinstance(node.args[0], Node)}


def traced_as_overlapping(first: torch.Tensor, second: torch.Tensor) -> bool:
    """AOTAutograd's own test, for static layouts: it would put guards on others."""
    layout = [n for x in (first, second) for n in (*x.shape, *x.stride(), x.storage_offset())]
    if not all(isinstance(n, int) for n in layout):
        return False
    return bool(_C._dynamo.guards.compute_overlapping_tensors([first, second], symbolic=False))


# What a key must hold

_BUILTIN_NAMESPACES = ("aten", "prims", "_c10d_functional")
_BUILTIN_MODULES = ("torch", "_operator", "math", "builtins", "einops")
_PINNED_HIGHER_ORDER = {
    *("cond", "while_loop", "scan", "map_impl", "invoke_subgraph", "autograd_function_apply"),
    *("tag_activation_checkpoint", "wrap_with_autocast", "wrap_with_set_grad_enabled"),
}
_SWITCHES = (
    *("_get_deterministic_algorithms", "_get_deterministic_algorithms_warn_only", "_get_mkldnn_enabled"),
    *("_get_cudnn_enabled", "_get_cudnn_deterministic", "_get_cudnn_benchmark", "_get_cpu_capability"),
    *("_get_flash_sdp_enabled", "_get_mem_efficient_sdp_enabled", "_get_cudnn_sdp_enabled"),
    *("_get_math_sdp_enabled", "_get_math_sdp_allow_fp16_bf16_reduction", "_get_sdp_priority_order"),
    *("_get_cublas_allow_fp16_reduced_precision_reduction", "_get_cublas_allow_bf16_reduced_precision_reduction"),
    *("is_grad_enabled", "is_inference_mode_enabled", "is_autocast_cache_enabled", "get_default_dtype"),
    *("is_anomaly_enabled", "_is_view_replay_enabled"),
)
_PRECISIONS = (("generic", "all"), ("cuda", "matmul"), ("cuda", "conv"), ("mkldnn", "matmul"), ("mkldnn", "conv"))


def is_builtin_operator(operator: OpOverload | OpOverloadPacket) -> bool:
    name = operator._qualified_op_name if isinstance(operator, OpOverloadPacket) else operator._name
    return name.partition("::")[0] in _BUILTIN_NAMESPACES


def is_pinned_by_name(node: Node) -> bool:
    """Whether the name of what a node calls, with torch's version, settles what it does."""
    target = node.target
    if isinstance(target, HigherOrderOperator):
        return target.name() in _PINNED_HIGHER_ORDER
    if isinstance(target, OpOverload | OpOverloadPacket):
        return is_builtin_operator(target)
    if callable(target) and (getattr(target, "__module__", None) or "torch").split(".")[0] not in _BUILTIN_MODULES:
        return False
    try:
        _cache.check_node_safe(node)
    except _cache.BypassAOTAutogradCache:
        return False
    return True


def is_plain_input(placeholder: Node) -> bool:
    value = placeholder.meta.get("example_value")
    if type(value) is FakeTensor:
        return value.layout is torch.strided and not value.is_quantized
    return isinstance(value, torch.SymInt) and not value.node.is_nested_int()


def has_checkpoint_policy(graph: GraphModule) -> bool:
    return "_checkpoint_context_fn" in graph.meta


def _shape_env() -> Any:
    return TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]


def describe_symbols() -> list[Any]:
    shapes = _shape_env()
    return [shapes.settings, sorted((str(symbol), str(bounds)) for symbol, bounds in shapes.var_to_range.items())]


def describe_switches() -> list[Any] | None:
    """The state of torch that tracing reads, or None if it is one under which nothing may be stored."""
    context = TracingContext.try_get()
    settings = repr(sorted(_config.get_config_copy().items()))
    if (
        context is None
        or context.fakify_first_call
        or torch.compiler.config.force_disable_caches
        or torch._dynamo.config.caching_precompile
        or _C._functorch.peek_interpreter_stack() is not None
        or torch.autograd.forward_ad._current_level >= 0
        or " at 0x" in settings  # a function of the user's
    ):
        return None
    autocast = [kind for kind in _C._autocast_supported_devices() if torch.is_autocast_enabled(kind)]
    return [
        settings,
        torch.compiler.config.cache_key_tag,
        [getattr(_C, switch)() for switch in _SWITCHES],
        [_C._get_fp32_precision_getter(*precision) for precision in _PRECISIONS],
        [(kind, torch.get_autocast_dtype(kind)) for kind in autocast],
    ]


# AOTAutograd's cache


class Entries(Protocol):
    compiled_type: Any

    def key(self, inputs: Sequence[Any], static: Sequence[int]) -> str: ...

    def find(self, key: str, holds: Callable[[str], bool]) -> tuple[Any, bytes] | None: ...

    def keep(self, key: str, guards: str | None, entry: Any) -> None: ...


@contextmanager
def autograd_cache(entries: Entries) -> Iterator[None]:
    """Let AOTAutograd save and restore its work, under our key and in our store. Dynamo's lock is held meanwhile."""
    shapes = _shape_env()
    alias_guards = TracingContext.get().guards_context.aotautograd_guards
    known_aliases, known_guards = len(alias_guards), len(shapes.guards)

    def key(_: Any, inputs: Sequence[Any], config: Any, *rest: Any, **named: Any) -> tuple[str, list[str]]:
        return entries.key(inputs, config.static_input_indices or ()), []

    def lookup(key: str, _local: bool, _remote: bool, inputs: Sequence[Any], *rest: Any) -> Any:
        hints = [symbol.node.hint for symbol in _Cache._filter_backed_symints(inputs)]
        return entries.find(key, lambda guards: bool(shapes.evaluate_guards_expression(guards, hints)))

    def save(key: str, entry: Any, remote: bool) -> None:
        # A hit restores the guards on integers, and no others.
        symbols = (symbol for guard in shapes.guards[known_guards:] for symbol in guard.expr.free_symbols)
        if len(alias_guards) == known_aliases and all(symbol.is_integer for symbol in symbols):
            entries.keep(key, entry.guards_expr, entry)

    forced = ("force_autograd_cache", "enable_autograd_cache", "bundled_autograd_cache")
    with (
        _config.patch(dict.fromkeys([*forced, "force_non_lazy_backward_lowering"], True)),
        patch.multiple(_cache, OutputCode=entries.compiled_type, autograd_cache_key=key),
        patch.multiple(_Cache, _lookup=staticmethod(lookup), save=staticmethod(save)),
    ):
        yield


# For explain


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


def unchanged_version(tensor: torch.Tensor) -> AbstractContextManager[None]:
    """Hide writes from autograd, which is sound only if they are undone."""
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor)


def hold_stream(device: str, cycles: int) -> None:
    with torch.cuda.device(device):
        torch.cuda._sleep(cycles)
