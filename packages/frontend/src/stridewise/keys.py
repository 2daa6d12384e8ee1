"""The key of a stored graph: a description of everything that its compiled form depends on."""

import hashlib
import struct
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from stridewise_decomp import user_decompositions
from stridewise_ir import Target

from ._torch import fakes, pinning, replacements, settings, subclasses
from ._torch.pinning import Unpinned
from .caches import source_digest
from .options import Options

_SPELLED_OUT = (
    *(Node, bool, int, float, complex, str, range, type(None), type(...)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
"""The arguments whose text in a graph's code says all there is to know of them."""


def key_of(description: object) -> str:
    return "graph-" + hashlib.sha256(repr(description).encode()).hexdigest()


def describe_graph(graph: GraphModule) -> list[Any]:
    """The code and the constants of a graph and of its subgraphs, and the functions that they call."""
    description: list[Any] = []
    called: dict[Any, None] = {}

    def describe_argument(argument: Any) -> Any:
        if not isinstance(argument, _SPELLED_OUT):
            raise Unpinned(f"it has an argument of type {type(argument).__name__}")
        if isinstance(argument, float | complex):  # the code shows neither a NaN's sign nor a flushed denormal
            description.append(struct.pack("dd", argument.real, argument.imag))
        return argument

    for name, module in graph.named_modules():
        if not isinstance(module, GraphModule) or pinning.has_checkpoint_policy(module):
            raise Unpinned(f"{name} is a module of the user's, or has a checkpointing policy")
        description += [name, module.code]
        for node in module.graph.nodes:
            if not pinning.is_pinned_by_name(node):
                raise Unpinned(f"it calls {node.target}")
            map_aggregate((node.args, node.kwargs), describe_argument)
            if node.op in ("call_function", "call_method"):
                called[node.target if callable(node.target) else getattr(torch.Tensor, node.target, None)] = None
            if node.op == "placeholder" and module is graph:
                if not pinning.is_plain_input(node):
                    raise Unpinned(f"its input {node.name} is neither a plain tensor nor a number")
                description.append(pinning.describe_flags(node))
            if node.op == "get_attr":
                description.append(_describe_constant(getattr(module, str(node.target), None)))
            if annotations := node.meta.get("custom"):
                description.append((node.name, annotations))
    description.append(subclasses.describe_calls(graph, _describe_tensor, _describe_constant))
    return [*description, replacements.describe_functions(filter(None, called)), replacements.describe_kernels()]


def _describe_constant(value: Any) -> Any:
    if isinstance(value, GraphModule):
        return None
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout is not torch.strided or value.is_meta:
        raise Unpinned(f"it holds a {type(value).__name__}")
    with fakes.real_tensors():
        elements = value.detach().resolve_conj().resolve_neg().cpu().clone(memory_format=torch.contiguous_format)
        content = hashlib.sha256(elements.view(-1).view(torch.uint8).numpy().tobytes()).hexdigest()
    return _describe_tensor(value), content


def describe_inputs(inputs: Sequence[Any]) -> list[Any]:
    """Of the fake inputs that AOTAutograd traces: their symbols stand for every size that the guards admit."""
    storages: dict[int, int] = {}
    description: list[Any] = [pinning.describe_symbols()]

    def describe_plain(tensor: torch.Tensor) -> tuple[Any, ...]:
        storage, base = storages.setdefault(fakes.storage_key(tensor), len(storages)), fakes.base_of(tensor)
        return _describe_tensor(tensor), storage, base is not None and _describe_tensor(base)

    for value in inputs:
        if isinstance(value, torch.Tensor):
            description.append(subclasses.describe(value, describe_plain))
        else:
            description.append((type(value).__name__, value))
    return description


def _describe_tensor(tensor: torch.Tensor) -> tuple[Any, ...]:
    return (
        *(tensor.dtype, fakes.device_of(tensor), tuple(tensor.shape), tensor.stride(), tensor.storage_offset()),
        *(tensor.requires_grad, tensor.is_leaf, tensor.is_inference(), tensor.is_conj(), tensor.is_neg()),
    )


def describe_setting(options: Options, targets: Mapping[str, Target]) -> list[Any]:
    """The options, the machine, the code of the compiler and its libraries, and torch's settings."""
    if callable(options.target):
        raise Unpinned("its target has no entry point")
    if any(map(pinning.is_builtin_operator, user_decompositions())):
        raise Unpinned("a decomposition of the user's replaces one of torch's operators")
    return [
        options,
        [(device, target.fingerprint, target.traits) for device, target in targets.items()],
        (source_digest(), sys.version_info[:2], torch.__version__, torch.version.git_version, torch.version.cuda),
        settings.describe_settings(),
    ]
