"""Grids that no sampling names. Give one as `sampling` to `Plan`, `forward` or `inverse`."""

from numbasht.grids._grid import Grid
from numbasht.grids._latlon import latlon
from numbasht.grids._points import points
from numbasht.grids._rings import healpix, octahedral, reduced_gaussian, rings

__all__ = ["Grid", "healpix", "latlon", "octahedral", "points", "reduced_gaussian", "rings"]

for _name in __all__:  # for their pickles
    globals()[_name].__module__ = __name__
