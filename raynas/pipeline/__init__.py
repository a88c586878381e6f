"""A search from start to finish: its settings, its stages, and its result."""
