"""What the tools are handed of the compiler, which they never import."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch.fx import GraphModule, Node

from stridewise_ir import Origin, Program, Target

Boxed: TypeAlias = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Stages:
    """One ATen graph at each stage."""

    role: str
    """ "inference", "forward" or "backward"."""
    graph: GraphModule
    lowered: Program
    scheduled: Program
    host_program: str
    targets: Mapping[str, Target]
    """By device."""
    frozen: Collection[int]
    """Positions among the inputs."""
    absent: Collection[str]
    """The names of the nodes that are not computed, since their gradients did not arrive."""
    load: Callable[[Program], Boxed]
    """Builds a variant of the scheduled program, without CUDA graphs."""
    stored_scores: Callable[[], Mapping[str, str]]
    """For the nodes of attention that is not fused, why not."""


Observer: TypeAlias = Callable[[Stages, Boxed], Boxed]
"""Is shown each graph and its compiled function, and returns the function to use in its place."""


@dataclass(frozen=True)
class Compiler:
    compile: Callable[[GraphModule, Sequence[Any], Observer], Callable[..., Any]]
    """A backend for Dynamo that also takes an observer."""
    options: Mapping[str, Any]
    origin_of: Callable[[Node], Origin]
    folder: str
    """Of its own source, where a graph break is not the user's."""
