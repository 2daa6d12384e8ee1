"""The source that has the compiler specialise a module of `native`. Equal sources are compiled once."""

from __future__ import annotations

from stridewise_codegen_numba.products.geometry import Geometry
from stridewise_ir import DType

NATIVE = "stridewise_codegen_numba.products.native"
_EXPORTS = {
    "attention": ["attention"],
    "attention_backward": ["attention_backward"],
    "convolution": ["find_spans", "multiply_patches", "gather_panels"],
    "decoding": ["decode"],
    "depthwise": ["multiply_lines"],
    "matmul": ["matmul", "multiply_part"],
    "packing": ["copy", "pack", "dots"],
    "packing_tiles": ["pack_and_multiply"],
    "patch_tiles": ["multiply_tiles"],
    "sorting": ["sort"],
    "threads": ["share", "share_tasks"],
    "tiles": ["multiply"],
    "weight_gradient": ["weight_gradient"],
    "winograd": ["convolve"],
}


def native_source(module: str, geometry: Geometry, dtype: DType | None = None, **settings: int) -> str:
    """It gives the values of `native/settings.py`. `dtype` is that of the operand that the module reads."""
    values: dict[str, object] = {
        "lanes": geometry.lanes,
        "panel": geometry.panel,
        "widest_panel": geometry.widest * geometry.lanes,
        "few_columns": geometry.few,
        "panel_floats": geometry.panel_floats,
        "channel_span": geometry.channel_span,
        **({"element": f"values.{dtype}", "element_size": dtype.itemsize} if dtype else {}),
        **{name: int(value) for name, value in settings.items()},
    }
    lines = [
        f"from {NATIVE}.{module} import {', '.join(_EXPORTS[module])}",
        "from stridewise_codegen_numba.vectors import values",
        f"__all__ = {_EXPORTS[module]}",
        *(f"{name.upper()} = {value}" for name, value in values.items()),
    ]
    return "\n".join(lines) + "\n"
