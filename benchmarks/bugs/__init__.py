"""Planted bugs and sound set-ups, on which `check` and `inspect` are measured: python -m benchmarks.bugs."""
