"""Seeing into compiled graphs: `explain`, and the option `verify`."""

from .explaining import explain
from .observing import Compiler, Observer, Stages
from .report import Report
from .snapshot import restoring
from .verifying import VerificationError, Verifier

__all__ = ["Compiler", "Observer", "Report", "Stages", "VerificationError", "Verifier", "explain", "restoring"]
