"""Devices, dtypes, precision, and the other processes of a run."""
