"""Random tensor programs, on which eager and every target must agree. Run `python -m fuzz --help`."""
