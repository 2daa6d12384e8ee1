"""Compiles stridewise kernels to Triton, and launches them on a GPU or in Triton's interpreter."""

from .target import TritonTarget

__all__ = ["TritonTarget"]
