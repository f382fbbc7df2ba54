"""Grids, and the checked parameters of a transform on one."""
