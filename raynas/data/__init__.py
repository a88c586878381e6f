"""Labelled images: found, split, and decoded into memory or as they are needed."""
