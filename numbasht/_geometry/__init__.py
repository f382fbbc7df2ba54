"""Describes grids, and the checked parameters of a transform on one, as immutable values."""
