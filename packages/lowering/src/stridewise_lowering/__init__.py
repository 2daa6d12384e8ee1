"""Lowers ATen graphs to stridewise programs: views, strides, indexing, symbols and assertions."""

from . import rules  # noqa: F401
from .graph import lower, lower_graph
from .registry import lowered_operators

__all__ = ["lower", "lower_graph", "lowered_operators"]
