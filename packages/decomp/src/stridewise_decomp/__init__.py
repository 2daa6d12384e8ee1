"""ATen graphs to smaller ATen graphs: decompositions, clean-up, partitioning and freezing."""

from stridewise_decomp.attention import lift_query_masks
from stridewise_decomp.cleanup import simplify
from stridewise_decomp.freezing import fold_frozen
from stridewise_decomp.in_place import keep_strides_in_place
from stridewise_decomp.partitioning import partition
from stridewise_decomp.table import decomposition_table, register_decomposition, user_decompositions

__all__ = [
    "decomposition_table",
    "fold_frozen",
    "keep_strides_in_place",
    "lift_query_masks",
    "partition",
    "register_decomposition",
    "simplify",
    "user_decompositions",
]
