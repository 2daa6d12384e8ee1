"""Decides, call by call, between running a host program and replaying a CUDA graph of it."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from .workload import Workload

Capture: TypeAlias = Literal["never", "auto", "always"]


def with_cuda_graphs(run: Callable[..., Any], workload: Workload, always: bool) -> Callable[..., Any]:
    return run
