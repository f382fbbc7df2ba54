"""The transforms of a set of fields: this package's one way into the cached plans."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbasht._arrays import memory
from numbasht._arrays.namespace import Array, device_of, join, narrowed_if, zeros
from numbasht._checks import Unsupported, check_nest, choice, has_complex_dtype, warn
from numbasht._devices.recycling import new_result
from numbasht._frameworks.dispatch import dispatch, is_concrete
from numbasht._geometry.problem import PRECISIONS, in_single
from numbasht._geometry.ring_weights import EXACT_DEGREES
from numbasht._operators.base import Direction
from numbasht._runtime import selection
from numbasht._runtime.call import DTYPES, cached_call
from numbasht._runtime.crossing import leave_early
from numbasht.healpy._arguments import checked_nside, truth, whole
from numbasht.healpy._fields import check_count
from numbasht.healpy._products import filtered, repeated, weighted
from numbasht.healpy._triangle import Triangle


class Setting(NamedTuple):
    """What the transforms of one call share."""

    nside: int
    triangle: Triangle
    nest: bool
    method: str
    single: bool
    iterations: int
    ring_weights: bool
    cut: tuple[int, int] = (0, 0)  # the range of rings that count as zero
    weights: Any = None  # of the pixels, by orbits


def make_setting(
    nside: Any,
    triangle: Triangle,
    nest: Any,
    method: Any,
    precision: Any,
    iterations: Any = 0,
    use_weights: Any = False,
) -> Setting:
    nside, iterations = checked_nside("nside", nside), whole("iter", iterations, 0)
    nest, use_weights = truth("nest", nest), truth("use_weights", use_weights)
    check_nest(nest, nside)
    if use_weights and nside not in EXACT_DEGREES:
        raise Unsupported(
            f"use_weights=True needs nside to be a power of 2 from 2 to 8192; got nside={nside}"
        )
    if iterations and triangle.lmax >= 3 * nside:
        warn(
            f"iter diverges for lmax above 3 * nside - 1 (lmax={triangle.lmax}, nside={nside}); "
            "use iter=0, a lower lmax, or map2alm_lsq"
        )
    method = choice("method", method, selection.METHODS)
    return Setting(nside, triangle, nest, method, in_single(precision), iterations, use_weights)


def transform(
    setting: Setting,
    direction: Direction,
    fields: Array,
    spin: int = 0,
    window: Array | None = None,
    into: Any = None,
) -> Array:
    """With spin there are two fields, or E alone. ``window[1 or field, l]`` multiplies coefficients."""
    nside, (lmax, mmax), nest, method, single, iterations, ring_weights, (cut_start, cut_stop), weights = (
        setting
    )
    window = None if window is None else narrowed_if(single, window)
    if weights is not None and direction.analyses:
        fields = weighted(fields, weights, nside, nest, single)
    if window is None:
        operands: list[Array] = []
    elif has_complex_dtype(window) or not is_concrete(window):  # no analysis has such a window
        operands, fields = [], filtered(fields, setting.triangle, window, single)
    elif spin:
        operands = [repeated(window, (fields.shape[-2],))]
    else:
        operands = [window[0] if len(window) == 1 else repeated(window, tuple(fields.shape[:-1]))]
    sizes = {"L": lmax + 1, "mmax": mmax, "spin": spin, "sampling": "healpix", "nside": nside}
    options = {"iter": iterations, "nest": nest, "ring_weights": ring_weights, "layout": "packed"}
    if operands or cut_stop:
        curl = not spin or fields.shape[-2] != 1
        options |= {"window": bool(operands), "curl": curl, "cut_start": cut_start, "cut_stop": cut_stop}
    options |= {"dtype": DTYPES[single], "precision": PRECISIONS[single]}
    call = cached_call("harmonic", method, warns=False, direction=direction, **sizes, **options)
    return dispatch(call, fields, *operands, into=into)


def new_fields(like: Array, shape: tuple[int, ...], dtype: np.dtype[Any], zeroed: bool = False) -> Array:
    """Of a concrete array's library and device."""
    if library := memory.device_library(like):
        result = library.empty(like, shape, dtype, library.stream(like))
    else:
        result = new_result(shape, dtype, math.prod(shape) * dtype.itemsize, None)
        result = sys.modules["torch"].from_numpy(result) if memory.is_tensor(like) else result
    if zeroed:
        with device_of(result):
            result[...] = 0
    return result


def scalar_and_spin(
    setting: Setting,
    direction: Direction,
    scalar: Array,
    others: Array,
    spin: int,
    windows: tuple[Any, Any],
    step: Callable[..., Array] = transform,
) -> Array:
    """The transforms of one scalar field and of one with spin, as three fields. Maps are final."""
    absent = setting.triangle.lmax < spin
    if not is_concrete(scalar, *windows):
        first = step(setting, direction, scalar, 0, windows[0])
        if absent:
            return join([first, zeros((*first.shape[:-2], 2, first.shape[-1]), first)])
        return join([first, step(setting, direction, others, spin, windows[1])])
    size, kinds = (setting.triangle.size, "DF") if direction.analyses else (12 * setting.nside**2, "df")
    result = new_fields(scalar, (*scalar.shape[:-2], 3, size), np.dtype(kinds[int(setting.single)]), absent)
    first, rest = result[..., :1, :], result[..., 1:, :]
    # In analysis the shorter transform comes last, since no copy is left to hide it.
    if direction.analyses and not absent:
        step(setting, direction, others, spin, windows[1], rest)
    step(setting, direction, scalar, 0, windows[0], first)
    if not direction.analyses and not absent:
        leave_early(first)
        step(setting, direction, others, spin, windows[1], rest)
    return result


def transform_fields(
    setting: Setting,
    direction: Direction,
    fields: Array,
    polarised: bool,
    window: Array | None = None,
    step: Callable[..., Array] = transform,
) -> Array:
    """Scalar fields, or temperature and polarisation."""
    if not polarised:
        return step(setting, direction, fields, 0, window)
    windows = (window, window) if window is None or len(window) == 1 else (window[:1], window[1:])
    return scalar_and_spin(setting, direction, fields[..., :1, :], fields[..., 1:, :], 2, windows, step)


def transform_pair(setting: Setting, direction: Direction, fields: Array, spin: int) -> Array:
    """By the convention for spin fields, which at spin 0 has the opposite sign to that for scalar ones."""
    return transform(
        setting, direction, fields, spin, None if spin else np.full((1, setting.triangle.lmax + 1), -1.0)
    )


def checked_spin(name: str, fields: Array, spin: Any, triangle: Triangle) -> int:
    if checked := whole("spin", spin, 0):
        check_count(name, fields, 2)
    if checked > triangle.lmax:
        raise ValueError(f"spin must be at most lmax={triangle.lmax}; got {checked}")
    return checked
