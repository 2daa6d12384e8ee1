"""Lowers ATen graphs to stridewise programs: views, strides, indexing, symbols and assertions."""

from . import rules  # noqa: F401
from ._torch import convolutions_allow_tf32
from .gradients import Backward
from .graph import lower, lower_backward, lower_graph
from .origins import origin_of
from .registry import lowered_operators
from .sizes import lower_condition

__all__ = [
    "Backward",
    "convolutions_allow_tf32",
    "lower",
    "lower_backward",
    "lower_condition",
    "lower_graph",
    "lowered_operators",
    "origin_of",
]
