"""healpy's `Rotator`, with numbasht's transforms. Importing this module loads healpy."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

from numbasht._arrays.namespace import Array
from numbasht._geometry.problem import in_single
from numbasht._operators.base import FORWARD, INVERSE
from numbasht.healpy import _rotation
from numbasht.healpy._analysis import analysis_setting
from numbasht.healpy._coefficients import to_analyse
from numbasht.healpy._inputs import as_maps, in_pixel_order, is_polarised, nside_of, truth, without_lone_field
from numbasht.healpy._transforms import transform_fields, transform_on_one_device
from numbasht.healpy.sphtfunc import _from_healpy, _import_healpy

__all__ = ["Rotator"]

_Original: Any = _import_healpy("healpy.rotator", "numbasht.healpy.Rotator", ImportError).Rotator


def _recast(rotator: Any, kind: type) -> Any:
    (rotator := copy.copy(rotator)).__class__ = kind
    return rotator


class Rotator(_Original):
    """healpy's class, whose two harmonic methods run on numbasht and take any of its array libraries.

    Products and inverses are of this class too.

    Examples
    --------
    >>> import numpy as np, numbasht.healpy as hp
    >>> hp.Rotator(coord="GE").rotate_map_alms(np.ones(48), lmax=3).round(12)[:4]
    array([1., 1., 1., 1.])
    """

    # These two read only `self.mat`, so they serve as methods of healpy's own class as well.

    def rotate_alm(
        self,
        alm: Any,
        lmax: int | None = None,
        mmax: int | None = None,
        inplace: bool = False,
        *,
        method: str = "auto",
        precision: str = "double",
    ) -> Any:
        """Return rotated coefficients, or with `inplace` change `alm` and return None.

        The other parameters are those of `numbasht.healpy.rotate_alm`. JAX arrays need ``inplace=False``.
        """
        if truth("inplace", inplace):
            return _rotation.rotate_alm(
                alm, matrix=self.mat, lmax=lmax, mmax=mmax, method=method, precision=precision
            )
        return _rotation.rotated_copy(alm, self.mat, lmax, mmax, method, precision)

    def rotate_map_alms(
        self,
        m: Any,
        use_pixel_weights: bool = True,
        lmax: int | None = None,
        mmax: int | None = None,
        datapath: Any = None,
        verbose: bool | None = None,
        *,
        nest: bool = False,
        method: str = "auto",
        precision: str = "double",
    ) -> Any:
        """Rotate a map, or I, Q, U: `map2alm`, `rotate_alm` and `alm2map`, with their parameters."""
        fields, _ = as_maps("m", in_pixel_order("m", m, nest))
        polarised = is_polarised("m", fields, True)
        triangle = to_analyse(nside_of("m", fields), lmax, mmax)
        turn = _rotation.prepare_rotation(
            triangle, _rotation.euler_angles(self.mat), method, in_single(precision)
        )
        options = 3, False, use_pixel_weights, datapath
        setting = analysis_setting("m", fields, lmax, mmax, nest, method, precision, *options)

        def work(own: Array) -> Array:
            alms = turn(transform_fields(setting, FORWARD, own, polarised))
            return transform_fields(setting._replace(iterations=0), INVERSE, alms, polarised)

        return without_lone_field(transform_on_one_device(setting, work, fields))

    def get_inverse(self) -> Rotator:
        return _recast(_Original.get_inverse(self), Rotator)

    def __mul__(self, other: Any) -> Rotator:
        # healpy looks its class up by name, which may have been set to this one.
        other = _recast(other, Rotator) if isinstance(other, _Original) else other
        return _recast(_Original.__mul__(self, other), Rotator)

    def __rmul__(self, other: Any) -> Rotator:
        return _recast(other, Rotator) * self if isinstance(other, _Original) else NotImplemented

    def __eq__(self, other: object) -> Any:
        # healpy's own test fails for rotators of different classes.
        return isinstance(other, _Original) and _recast(self, _Original) == _recast(other, _Original)


__getattr__ = partial(_from_healpy, "healpy.rotator")
