"""How Dynamo represents streams and events, and what it takes to call Dynamo again from a graph that it made."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch._dynamo import graph_bytecode_inputs
from torch._dynamo.exc import SkipFrame
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

_frames: Any = torch._C._dynamo.eval_frame
_objects: dict[int, Any] = graph_bytecode_inputs.index_to_external_object_weakref

external_object: Callable[[int], Any] = graph_bytecode_inputs.get_external_object_by_index
"""Streams and events are not inputs of a graph. Its nodes name them by their places in a global table."""
has_storage: Callable[[torch.Tensor], bool] = torch._C._has_storage


def stream_of(node: Node) -> int | None:
    """The place of the stream whose `with` block the node stands in. Dynamo leaves no other trace of the block."""
    return node.meta.get("custom", {}).get("stream")  # type: ignore[no-any-return]


def examples_of(node: Node) -> list[Any]:
    return tree_leaves(node.meta.get("example_value"))


def may_write_inputs(module: GraphModule) -> bool:
    examples = (x for node in module.graph.find_nodes(op="placeholder") for x in examples_of(node))
    return any(isinstance(x, torch.Tensor) and (x.is_inference() or x._version) for x in examples)


def uses_streams(node: Node) -> bool:
    """Torch 2.11 leaves some methods of streams and events as they are. Later versions have operators for them."""
    given = (x for source in node.all_input_nodes for x in examples_of(source))
    return str(node.target).startswith("streams.") or any(isinstance(x, torch.Stream | torch.Event) for x in given)


def can_compile_again(node: Node) -> bool:
    """Not what reads the table of external objects, nor `flex_attention`: Dynamo cannot trace its own form of that.

    Nor the start of a `vmap`, whose end may be in another piece.
    """
    name = getattr(node.target, "__name__", "")
    if node.target is external_object or name in ("invoke_leaf_function", "_vmap_increment_nesting"):
        return False
    return node.target is not torch.ops.higher_order.flex_attention


def compile_again(module: GraphModule, backend: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile` for a part of a graph of Dynamo's. Its nodes keep the user's lines, and lose their streams."""
    forward = type(module).forward
    forward.__code__ = forward.__code__.replace()  # Dynamo has marked the code as its own, to be skipped
    for node in module.graph.nodes:
        node.meta["custom"] = {key: x for key, x in node.meta.get("custom", {}).items() if key != "stream"}
    compiled = torch.compile(module, backend=backend)
    if not any(node.meta.get("unbacked_bindings") or node.target == "item" for node in module.graph.nodes):
        return compiled

    def without_breaks(*args: Any) -> Any:
        with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
            return compiled(*args)

    return without_breaks


def skip_frame(reason: str) -> NoReturn:
    """Have Dynamo run the function's own Python, and compile the functions that it calls."""
    raise SkipFrame(reason)


@contextmanager
def nested_compilation() -> Iterator[None]:
    """Under `fullgraph`, Dynamo would skip what the graph calls."""
    if hasattr(_frames, "set_eval_frame_override"):
        switch, off = _frames.set_eval_frame_override, _frames._EvalFrameOverride.NONE
    else:
        switch, off = _frames.set_fullgraph_compiled_frame_count, -1
    before = switch(off)
    try:
        yield
    finally:
        switch(before)


@contextmanager
def external_objects() -> Iterator[Callable[[], None]]:
    """Every compiled function overwrites the table. What this yields puts the running graph's objects back."""
    given = dict(_objects)
    objects = {place: _for_its_device(x) for place, reference in given.items() if (x := reference()) is not None}
    try:
        yield partial(_objects.update, {place: weakref.ref(x) for place, x in objects.items()})
    finally:
        _objects.update(given)


def _for_its_device(value: Any) -> Any:
    """Dynamo passes the current stream as a `torch.Stream`, which in 2.11 does not wait for a `torch.cuda.Event`."""
    if type(value) is not torch.Stream or value.device.type != "cuda":
        return value
    return torch.cuda.Stream(stream_id=value.stream_id, device_index=value.device_index, device_type=value.device_type)
