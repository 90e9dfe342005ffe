"""The simulation studies and timings that the docs quote. Run `python -m benchmarks --help`."""
