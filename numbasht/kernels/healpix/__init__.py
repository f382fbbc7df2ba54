"""Kernels for HEALPix's pixels.

`geometry.py` relates indices, rings and directions. `lookups.py` applies that to arrays of them,
`regrading.py` changes a map's order or resolution, and `bilinear.py` interpolates a map. `pixel_weights.py`
applies quadrature weights.
"""
