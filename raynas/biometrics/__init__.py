"""Identification and verification: their measures, and the hand-crafted matchers."""
