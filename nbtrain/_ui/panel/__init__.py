"""The panel: its widgets, its words, and its outputs in a notebook."""
