"""Looking inside a run, and comparing runs."""
