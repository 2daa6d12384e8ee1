"""Kernels to Numba source to machine code. Importing this package does not import Numba."""

from stridewise_codegen_numba.machine import Machine
from stridewise_codegen_numba.target import NumbaTarget

__all__ = ["Machine", "NumbaTarget"]
