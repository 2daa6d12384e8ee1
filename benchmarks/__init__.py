"""Times eager, Inductor and stridewise side by side. Run `python -m benchmarks --help`."""
