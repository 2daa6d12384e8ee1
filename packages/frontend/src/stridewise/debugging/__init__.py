"""Seeing into compiled graphs: `explain`, and the option `verify`."""
