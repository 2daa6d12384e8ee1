"""Kernels to Numba source to machine code."""
