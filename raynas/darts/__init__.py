"""Differentiable search: DARTS, PC-DARTS and MAP-DARTS."""
