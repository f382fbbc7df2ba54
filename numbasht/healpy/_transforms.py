"""The transforms of a set of fields: this package's one way into the cached plans."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from numbasht._arrays.namespace import Array, join, zeros
from numbasht._checks import MAX_NSIDE, choice, warn
from numbasht._frameworks.dispatch import dispatch
from numbasht._geometry.ring_weights import EXACT_DEGREES
from numbasht._operators.base import Direction
from numbasht._runtime import selection
from numbasht._runtime.call import Call, cached_call
from numbasht.healpy._arguments import truth, whole
from numbasht.healpy._fields import check_count
from numbasht.healpy._triangle import Triangle


class Setting(NamedTuple):
    """What the transforms of one call share."""

    nside: int
    triangle: Triangle
    nest: bool
    method: str
    iterations: int
    ring_weights: bool


def make_setting(
    nside: Any, triangle: Triangle, nest: Any, method: Any, iterations: Any = 0, use_weights: Any = False
) -> Setting:
    nside, iterations = whole("nside", nside, 1, MAX_NSIDE), whole("iter", iterations, 0)
    nest, use_weights = truth("nest", nest), truth("use_weights", use_weights)
    if nest and nside & (nside - 1):
        raise ValueError(f"nest=True needs nside to be a power of 2; got nside={nside}")
    if use_weights and nside not in EXACT_DEGREES:
        raise ValueError(f"use_weights=True needs nside to be a power of 2 from 2 to 8192; got nside={nside}")
    if iterations and triangle.lmax >= 3 * nside:
        warn(
            f"iter diverges for lmax above 3 * nside - 1 (lmax={triangle.lmax}, nside={nside}); "
            "use iter=0, a lower lmax, or map2alm_lsq"
        )
    method = choice("method", method, selection.METHODS)
    return Setting(nside, triangle, nest, method, iterations, use_weights)


def _call(setting: Setting, direction: Direction, spin: int) -> Call:
    nside, (lmax, mmax), nest, method, iterations, ring_weights = setting
    sizes = {"L": lmax + 1, "mmax": mmax, "spin": spin, "sampling": "healpix", "nside": nside}
    options = {"iter": iterations, "nest": nest, "ring_weights": ring_weights, "layout": "packed"}
    return cached_call(
        "harmonic", method, warns=False, direction=direction, dtype="float64", **sizes, **options
    )


def transform(setting: Setting, direction: Direction, fields: Array, spin: int = 0, out: Any = None) -> Array:
    """With spin, there are two fields."""
    return dispatch(_call(setting, direction, spin), fields, out=out)


def transform_fields(setting: Setting, direction: Direction, fields: Array, polarised: bool) -> Array:
    """Scalar fields, or temperature and polarisation."""
    if not polarised:
        return transform(setting, direction, fields)
    temperature, polarisation = fields[..., :1, :], fields[..., 1:, :]
    if setting.triangle.lmax < 2:  # below the lowest degree of spin 2
        first = transform(setting, direction, temperature)
        return join([first, zeros((*first.shape[:-2], 2, first.shape[-1]), first)])
    if not isinstance(fields, np.ndarray) or fields.ndim > 2:
        return join(
            [transform(setting, direction, temperature), transform(setting, direction, polarisation, 2)]
        )
    # On the host, joining the two results would take longer than a GPU takes to compute them.
    target = _call(setting, direction, 0).operator.target
    result = np.empty((3, target.size), complex if target.is_complex else float)
    transform(setting, direction, temperature, 0, result[:1])
    transform(setting, direction, polarisation, 2, result[1:])
    return result


def checked_spin(name: str, fields: Array, spin: Any, triangle: Triangle) -> int:
    if checked := whole("spin", spin, 0):
        check_count(name, fields, 2)
    if checked > triangle.lmax:
        raise ValueError(f"spin must be at most lmax={triangle.lmax}; got {checked}")
    return checked
