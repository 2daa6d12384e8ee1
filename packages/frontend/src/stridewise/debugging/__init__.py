"""Seeing into compiled graphs: `explain`, and the option `verify`."""

from .explaining import explain
from .report import Report
from .verifying import VerificationError

__all__ = ["Report", "VerificationError", "explain"]
