"""Labelled images, decoded into memory and split."""
