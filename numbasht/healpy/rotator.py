"""healpy's `Rotator`, with numbasht's methods for rotating skies. Importing this module loads healpy."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

from numbasht._arrays.namespace import Array
from numbasht._geometry.problem import in_single
from numbasht._operators.base import FORWARD, INVERSE
from numbasht.healpy import _rotation
from numbasht.healpy._analysis import analysis_setting
from numbasht.healpy._coefficients import analysis_limits
from numbasht.healpy._inputs import as_maps, in_pixel_order, is_polarised, nside_of, truth, without_lone_field
from numbasht.healpy._pixel_maps import rotated_by_pixels
from numbasht.healpy._transforms import transform_fields, transform_on_one_device
from numbasht.healpy.sphtfunc import _from_healpy, _import_healpy

__all__ = ["Rotator"]

_HealpyRotator: Any = _import_healpy("healpy.rotator", "numbasht.healpy.Rotator", ImportError).Rotator


def _copy_as(rotator: Any, kind: type) -> Any:
    """Return a shallow copy of the rotator that is an instance of the class `kind`."""
    rotator = copy.copy(rotator)
    rotator.__class__ = kind
    return rotator


class Rotator(_HealpyRotator):
    """healpy's class, whose methods for maps and coefficients run on numbasht, in any array library.

    Products and inverses are of this class too.

    Examples
    --------
    >>> import numpy as np, numbasht.healpy as hp
    >>> hp.Rotator(coord="GE").rotate_map_alms(np.ones(48), lmax=3).round(12)[:4]
    array([1., 1., 1., 1.])
    """

    # The next three methods read only `self.mat`, so `numbasht.patch` can put them on healpy's own class.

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
        triangle = analysis_limits(nside_of("m", fields), lmax, mmax)
        rotate = _rotation.prepare_rotation(
            triangle, _rotation.euler_angles(self.mat), method, in_single(precision)
        )
        iterations = 3  # these two are the defaults of `map2alm`
        use_weights = False
        options = iterations, use_weights, use_pixel_weights, datapath
        setting = analysis_setting("m", fields, lmax, mmax, nest, method, precision, *options)

        def work(maps: Array) -> Array:
            alms = rotate(transform_fields(setting, FORWARD, maps, polarised))
            return transform_fields(setting._replace(iterations=0), INVERSE, alms, polarised)

        return without_lone_field(transform_on_one_device(setting, work, fields))

    def rotate_map_pixel(self, m: Any) -> Any:
        """Rotate RING maps by bilinear interpolation, which smooths them a little.

        Of two or more maps, the last two are Q and U, and the result is a list. A batch
        ``(..., fields, npix)`` gives one array. The result is differentiable in `m`.
        """
        return rotated_by_pixels(m, self.mat)

    def get_inverse(self) -> Rotator:
        return _copy_as(_HealpyRotator.get_inverse(self), Rotator)

    def __mul__(self, other: Any) -> Rotator:
        # healpy looks its class up by name, which may have been set to this one.
        other = _copy_as(other, Rotator) if isinstance(other, _HealpyRotator) else other
        return _copy_as(_HealpyRotator.__mul__(self, other), Rotator)

    def __rmul__(self, other: Any) -> Rotator:
        return _copy_as(other, Rotator) * self if isinstance(other, _HealpyRotator) else NotImplemented

    def __eq__(self, other: object) -> Any:
        # healpy's own test fails for rotators of different classes.
        return isinstance(other, _HealpyRotator) and _copy_as(self, _HealpyRotator) == _copy_as(
            other, _HealpyRotator
        )


__getattr__ = partial(_from_healpy, "healpy.rotator")
