"""Facts about traced graphs and their fake tensors."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
from torch._guards import TracingContext
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import _disable_current_modes


def real_tensors() -> AbstractContextManager[Any]:
    """Compilers are called in a mode that makes every tensor fake."""
    return _disable_current_modes()


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def is_wrapped(value: object) -> bool:
    """By a transform of `torch.func`."""
    return isinstance(value, torch.Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(value)


def all_nodes(graph: GraphModule) -> Iterator[Node]:
    """Those of its subgraphs too."""
    return (node for module in graph.modules() if isinstance(module, GraphModule) for node in module.graph.nodes)


def is_view(target: Any) -> bool:
    return isinstance(target, OpOverload) and target.is_view


def storage_key(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata  # type: ignore[no-any-return]


def device_of(tensor: torch.Tensor) -> torch.device:
    return tensor.fake_device if isinstance(tensor, FakeTensor) else tensor.device


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def example_of(size: Any) -> int | None:
    """The value that a size had when it was traced, unless it depends on data. Asking adds no guard."""
    return size.node.hint if isinstance(size, torch.SymInt) else size  # type: ignore[return-value]


def written_nodes(graph: GraphModule) -> set[Any]:
    mutations = (n for n in graph.graph.nodes if isinstance(n.target, OpOverload) and n.target._schema.is_mutable)
    return {node.args[0] for node in mutations if node.args and isinstance(node.args[0], Node)}


def shape_env() -> Any:
    return TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]
