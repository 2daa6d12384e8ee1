"""Matmuls of many rows, convolutions and attention: routines that all kernels share, and a little code for each."""

from stridewise_codegen_numba.machine import Machine
from stridewise_codegen_numba.products import attention, convolutions, deep, matmuls
from stridewise_codegen_numba.products.deep import workspace
from stridewise_codegen_numba.products.direct import direct
from stridewise_codegen_numba.products.entry import Entry, Parts
from stridewise_codegen_numba.products.geometry import Geometry
from stridewise_codegen_numba.products.operands import accepts
from stridewise_codegen_numba.products.placement import attends, fuses_scores, place
from stridewise_ir import Kernel

__all__ = ["Parts", "accepts", "attends", "fuses_scores", "place", "split", "workspace"]


def split(kernel: Kernel, machine: Machine, cores: int = 1) -> Parts:
    """A kernel that holds a product as a few lines of its own, and code that it shares with others."""
    if parts := direct(kernel, Geometry.of(machine), cores):
        return parts
    entry = Entry(kernel, Geometry.of(machine))
    if kernel.attends:
        return attention.describe(entry)
    if kernel.head is None:
        return deep.matmul(entry, cores) or matmuls.matmul(entry, machine)
    first, second = kernel.head.operands
    if kernel.head.form.kind == "weight_gradient":
        return deep.weight_gradient(entry, kernel.head.form, first, second, cores)
    return convolutions.convolution(entry, kernel.head.form, first, second)
