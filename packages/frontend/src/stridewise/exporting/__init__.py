"""Writes a model as one file, which `stridewise_deploy` runs without torch."""

from .errors import ExportError
from .writing import export

__all__ = ["ExportError", "export"]
