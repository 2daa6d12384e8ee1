"""Calls AOTAutograd, and reads what it knows about the graph that it hands over."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch._dynamo
import torch._functorch.config
from torch._dynamo.utils import GmWrapper, counters, flatten_graph_inputs
from torch._functorch._aot_autograd import collect_metadata_analysis
from torch._functorch._aot_autograd.runtime_wrappers import AOTSyntheticBaseWrapper
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node

from stridewise_decomp import may_overlap_itself

from .attachment import reached_inputs_attached
from .autograd_function import mended_functions
from .autograd_nodes import noting_autograd_nodes
from .overhead import direct_inference

_C: Any = torch._C
_config: Any = torch._functorch.config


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
    if is_boxed(example_inputs):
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
    settings: dict[str, Any] = {"guess_tangent_strides_as_outputs": _tangents_may_follow_outputs(graph)}
    if _config.backward_pass_autocast == "same_as_forward":
        settings["backward_pass_autocast"] = "off"  # eager's backward pass keeps the dtypes of its forward pass
    with (
        _config.patch(settings),
        _inputs_apart(),
        _twins_by_layout(),
        reached_inputs_attached(graph),
        mended_functions(),
        noting_autograd_nodes(),
        direct_inference(),
    ):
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


def _inputs_apart() -> AbstractContextManager[Any]:
    """Torch would merge inputs that seem to overlap, and keep their first offsets. We check each call instead."""

    def unchanged(wrapper: Any, function: Any, args: Any, descriptions: Any, _: Any, *, fw_metadata: Any) -> Any:
        wrapper.needs_post_compile = False
        return function, args, descriptions, fw_metadata

    return patch.object(AOTSyntheticBaseWrapper, "pre_compile", unchanged)


def _twins_by_layout() -> AbstractContextManager[Any]:
    """Torch makes `y.detach()` again from the result `y`, and would take on that the views that led to `y`."""
    describe: Any = vars(collect_metadata_analysis)["OutputAliasInfo"]

    def without_views(**facts: Any) -> Any:
        if facts["output_type"].name == "alias_of_intermediate_base_is_user_output" and not facts["requires_grad"]:
            facts["view_meta_sequence"] = None
        return describe(**facts)

    return patch.object(collect_metadata_analysis, "OutputAliasInfo", without_views)


def is_boxed(example_inputs: Sequence[Any]) -> bool:
    """Compiled autograd passes its inputs in a list, which the call empties."""
    return any(isinstance(x, list | tuple | dict) for x in example_inputs)


def _tangents_may_follow_outputs(graph: GraphModule) -> bool:
    """That spares copies. But torch would also squeeze a tangent into strides under which its elements overlap."""
    output = (graph.gm if isinstance(graph, GmWrapper) else graph).graph.output_node()
    values = (node.meta.get("example_value") for node in output.all_input_nodes)
    outputs = (x for x in values if isinstance(x, torch.Tensor) and x.requires_grad)
    return all(type(x) is FakeTensor and x.layout is torch.strided and not may_overlap_itself(x) for x in outputs)


def boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """`function`, marked as taking its arguments in one list."""
    marked = partial(function)
    marked._boxed_call = True  # type: ignore[attr-defined]
    return marked


def keeps_graph() -> bool:
    """Whether the running backward pass may be run again."""
    return _C._autograd._get_current_graph_task_keep_graph()  # type: ignore[no-any-return]


def _plain_metadata() -> Any:
    """AOTAutograd's facts about the forward graph, unless effect tokens shift the positions in them."""
    context = TracingContext.try_get()
    metadata = context.fw_metadata if context else None
    return None if metadata is None or metadata.tokens else metadata


def is_static(placeholder: Node) -> bool:
    """Whether Dynamo takes an input for a parameter or a buffer."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def make_ordinary(placeholder: Node) -> None:
    placeholder.meta["tensor_dict"] = placeholder.meta["tensor_dict"] | {"_dynamo_static_input_type": None}


def static_inputs() -> Sequence[int]:
    metadata = _plain_metadata()
    return metadata.static_input_indices if metadata else ()


def inputs_written_after() -> Sequence[int]:
    metadata = _plain_metadata()
    return (
        [at for at in metadata.mutated_inp_runtime_indices if metadata.input_info[at].mutates_data] if metadata else ()
    )


def changes_layouts() -> bool:
    """Whether the graph changes an input's shape, strides or storage, which AOTAutograd does after it has run."""
    metadata = TracingContext.get().fw_metadata
    return metadata is not None and any(x.mutates_metadata for x in metadata.input_info)


def outputs_in_inputs() -> dict[int, int]:
    """For each output that is an input or a view of one, which input. AOTAutograd reads only its layout."""
    if (metadata := _plain_metadata()) is None:
        return {}
    outputs = enumerate(metadata.output_info, metadata.num_mutated_inp_runtime_indices)
    return {at: x.base_idx for at, x in outputs if x.output_type.name in ("is_input", "alias_of_input")}


def visible_outputs(count: int) -> range:
    """The outputs of a forward graph that the caller gets."""
    context = TracingContext.try_get()
    metadata = context.fw_metadata if context else None
    return range(metadata.num_forward + len(metadata.tokens) if metadata else 0)[:count]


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
