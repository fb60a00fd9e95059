"""The benchmark: `python -m bench --help`. Its method is in docs/benchmarks.md."""
