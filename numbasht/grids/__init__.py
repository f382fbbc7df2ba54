"""Grids beyond those that have a name. Give one as `sampling` to `Plan`, `forward` or `inverse`."""

from numbasht.grids._grid import Grid
from numbasht.grids._latlon import latlon
from numbasht.grids._points import points
from numbasht.grids._rings import healpix, octahedral, reduced_gaussian, rings

__all__ = ["Grid", "healpix", "latlon", "octahedral", "points", "reduced_gaussian", "rings"]

# Pickles then name this package, and not a private module.
for _name in __all__:
    globals()[_name].__module__ = __name__
