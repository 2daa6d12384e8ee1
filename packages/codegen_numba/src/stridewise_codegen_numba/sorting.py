"""A kernel that sorts: a few lines that call the routine of `products/native/sorting.py`."""

from stridewise_codegen_numba.machine import Machine
from stridewise_codegen_numba.products.entry import Entry, Field, Parts
from stridewise_codegen_numba.products.geometry import Geometry
from stridewise_ir import Index, Kernel, Sort, hint, product, smaller

_SHARED_BY_LIBRARY = 1 << 15
"""ATen shares a single row of this many integers among its threads. Here a row has one thread."""


def is_faster_than_library(step: Sort) -> bool:
    *rows, length = step.keys.shape
    return hint(product(rows)) > 1 or hint(length) < _SHARED_BY_LIBRARY


def _slot_words(kernel: Kernel) -> Index:
    """What one thread needs: two lists of positions, and for a selection the candidates with their keys."""
    (_, wanted), [length] = kernel.outer, kernel.inner
    return (2 if wanted.extent == length.extent else 4) * length.extent + 16  # a line apart from the next


def workspace(kernel: Kernel, cores: int) -> Index:
    return 8 * smaller(kernel.outer[0].extent, cores) * _slot_words(kernel)


def split(kernel: Kernel, machine: Machine, cores: int) -> Parts:
    entry = Entry(kernel, Geometry.of(machine))
    keys, order, scratch = kernel.pointers
    sizes = [axis.extent for axis in kernel.outer + kernel.inner]
    words = [f"pointer({entry.text(x)}, int64)" for x in (order, scratch)]
    arguments: list[Field] = [
        "pool",
        f"min(threads, {cores})",
        entry.address(keys),
        *words,
        _slot_words(kernel),
        *sizes,
    ]
    return entry.parts(f"{entry.link('sorting', 'sort', keys.dtype)}({', '.join(map(entry.text, arguments))})")
