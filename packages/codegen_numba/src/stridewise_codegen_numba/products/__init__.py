"""Matrix products, convolutions and attention: drivers that all kernels share, and an epilogue for each."""

from stridewise_codegen_numba.products.jobs import Parts, split
from stridewise_codegen_numba.products.placement import place

__all__ = ["Parts", "place", "split"]
