"""The native sources that all products share. Sizes and strides reach them at run time."""

from __future__ import annotations

import functools
from importlib import resources

import jinja2

from stridewise_codegen_numba.products import geometry as sizes
from stridewise_codegen_numba.products.geometry import Geometry
from stridewise_codegen_numba.products.records import Block, length

IMPORTS = """\
from stridewise_codegen_numba.vectors import *
from stridewise_codegen_numba.products.primitives import *
"""


@functools.cache
def native_source(name: str, geometry: Geometry, element: str = "") -> str:
    """A file of `native`, under the constants that it may use."""
    constants = {
        "LANES": geometry.lanes,
        "PANEL": geometry.panel,
        "WIDEST": geometry.widest * geometry.lanes,
        "FEW": geometry.few,
        "PANEL_FLOATS": geometry.panel_floats,
        "PREFETCHES": geometry.prefetches,
        "BLOCK_WORDS": length(Block),
        **{name: value for name, value in vars(sizes).items() if name.isupper()},
    }
    text = resources.files(__package__).joinpath("native", f"{name}.py.in").read_text()
    body = jinja2.Template(text).render(tiles=geometry.tiles, lanes=geometry.lanes, element=element)
    return "\n".join([IMPORTS, *(f"{name} = {value}" for name, value in constants.items()), "", body, ""])
