"""ATen graphs to smaller ATen graphs: decompositions, clean-up, partitioning and freezing."""

from stridewise_decomp.aliases import written_inputs
from stridewise_decomp.attention import lift_query_masks
from stridewise_decomp.calls import bodies_of
from stridewise_decomp.cleanup import simplify
from stridewise_decomp.complex_pairs import split_complex
from stridewise_decomp.effects import has_effect, is_barrier
from stridewise_decomp.freezing import fold_frozen
from stridewise_decomp.in_place import repair_writes
from stridewise_decomp.partitioning import partition
from stridewise_decomp.python_floats import widen_python_floats
from stridewise_decomp.refusals import is_refused
from stridewise_decomp.single_calls import repair_calls
from stridewise_decomp.strides import (
    corrected,
    corrected_calls,
    may_have_been_misled,
    settle_strides,
    views_after_a_departure,
)
from stridewise_decomp.table import decomposition_table, register_decomposition, user_decompositions
from stridewise_decomp.tracing import faithful_tracing
from stridewise_decomp.writes import may_overlap_itself, untraceable_nodes

__all__ = [
    "bodies_of",
    "corrected",
    "corrected_calls",
    "decomposition_table",
    "faithful_tracing",
    "fold_frozen",
    "has_effect",
    "is_barrier",
    "is_refused",
    "lift_query_masks",
    "may_have_been_misled",
    "may_overlap_itself",
    "partition",
    "register_decomposition",
    "repair_calls",
    "repair_writes",
    "settle_strides",
    "simplify",
    "split_complex",
    "untraceable_nodes",
    "user_decompositions",
    "views_after_a_departure",
    "widen_python_floats",
    "written_inputs",
]
