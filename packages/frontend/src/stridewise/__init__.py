"""A `torch.compile` backend that generates Numba kernels for CPUs and Triton kernels for GPUs."""

from typing import TYPE_CHECKING, Any

from stridewise_decomp import register_decomposition

from .entry import backend

if TYPE_CHECKING:
    from .debugging import Report, VerificationError, explain

__all__ = ["Report", "VerificationError", "backend", "explain", "register_decomposition"]


def __getattr__(name: str) -> Any:
    """The debugging tools are imported on first use, so that they add nothing to start-up."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import debugging

    return getattr(debugging, name)
