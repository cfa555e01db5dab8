"""The panel of a run in another process: the run has a `Feed`, and each notebook a `Mirror`."""
