"""Kernels for HEALPix's pixels: their two orderings, and their quadrature weights."""
