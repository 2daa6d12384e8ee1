"""Decides what is stored, what is fused, in which order loops run, and where buffers live."""

from .pipeline import schedule
from .unfused_attention import stored_scores

__all__ = ["schedule", "stored_scores"]
