"""Decides what is stored, what is fused, in which order loops run, and where buffers live."""

from .pipeline import schedule

__all__ = ["schedule"]
