"""A run's state: in memory as snapshots, and on disk as the run's folder. It fires no hooks."""
