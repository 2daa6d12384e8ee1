"""A `torch.compile` backend that generates Numba kernels for CPUs and Triton kernels for GPUs."""

from stridewise_decomp import register_decomposition

from .entry import backend

__all__ = ["backend", "register_decomposition"]
