"""A `torch.compile` backend that generates Numba kernels for CPUs and Triton kernels for GPUs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .launching import is_launcher

if not is_launcher():
    from stridewise_decomp import register_decomposition

    from .entry import backend
    from .replacing import replace_inductor

if TYPE_CHECKING:
    from .debugging import Report, VerificationError, explain
    from .exporting import ExportError, export

__all__ = [
    "ExportError",
    "Report",
    "VerificationError",
    "backend",
    "explain",
    "export",
    "register_decomposition",
    "replace_inductor",
]


def __getattr__(name: str) -> Any:
    """Export and the debugging tools are imported on first use, so that they add nothing to start-up."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".exporting" if name in ("ExportError", "export") else ".debugging", __name__), name)
