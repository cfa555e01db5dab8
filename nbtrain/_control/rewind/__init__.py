"""Moving along a run's lines: replays, changes by hand, branches and the best model."""
