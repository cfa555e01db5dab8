"""Where a run stands, the transitions that move it, and the record of what has happened."""
