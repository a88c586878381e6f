"""Choices, paths, costs and limits, with no reference to any network."""
