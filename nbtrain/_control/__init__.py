"""What is running, and what has been asked of it: calls, commands and signals."""
