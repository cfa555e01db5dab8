"""From the arguments and settings to the `Parts` of a run, and to new ones when the user changes something."""
