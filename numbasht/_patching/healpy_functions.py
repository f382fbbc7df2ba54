"""The functions that replace healpy's inside healpy, for callers that expect NumPy arrays back."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

import numbasht.healpy as ours
from numbasht._arrays.memory import is_instance, is_tensor
from numbasht._arrays.namespace import namespace
from numbasht._patching.stand_ins import Function
from numbasht.healpy import sphtfunc
from numbasht.healpy._inputs import is_nested

# With fewer entries than this, healpy's own pixel functions are the quicker, and they compile nothing.
_FEWEST_ENTRIES = 100_000
_FEWEST_COEFFICIENTS = 300_000  # This is the same limit for `almxfl` and `alm2cl`.


def _as_healpy_reads(value: Any) -> Any:
    """Convert the JAX arrays and tensors that healpy itself would read as NumPy arrays."""
    if type(value) in (list, tuple) and value and not np.isscalar(value[0]):
        items = [_as_healpy_reads(item) for item in value]
        # Keep the caller's list if nothing was converted, as healpy's functions may change it in place.
        return value if all(new is old for new, old in zip(items, value, strict=True)) else type(value)(items)
    if is_instance(value, "jax", "Array") and not is_instance(value, "jax.core", "Tracer"):
        return np.array(value)
    return value.numpy(force=True) if is_tensor(value) and value.is_cpu and not value.requires_grad else value


def _answering_in_numpy(function: Function) -> Function:
    """Make `function` return NumPy arrays for JAX arrays and plain tensors, as healpy's callers expect."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        keywords = {
            name: value if name == "rng" else _as_healpy_reads(value) for name, value in kwargs.items()
        }
        return function(*map(_as_healpy_reads, args), **keywords)

    return call


def _entries(value: Any) -> int:
    """Count the entries of an array or a regular nested list, without converting it."""
    if isinstance(value, list | tuple):
        return len(value) and len(value) * _entries(value[0])
    return math.prod(getattr(value, "shape", ()))


def _largest_argument(*args: Any, **kwargs: Any) -> int:
    return max(map(_entries, (*args, *kwargs.values())), default=0)


def _number_of_points(m: Any, theta: Any, phi: Any, *_args: Any, **_kwargs: Any) -> int:
    return _largest_argument(theta, phi)


def _larger_map(map_in: Any, nside_out: Any, *_args: Any, **_kwargs: Any) -> int:
    return max(_entries(map_in), 12 * int(nside_out) ** 2)


# For each pixel function, this counts the entries that a call works on.
_PIXEL_FUNCTIONS: dict[str, Function] = {
    "ang2pix": _largest_argument,
    "pix2ang": _largest_argument,
    "vec2pix": _largest_argument,
    "pix2vec": _largest_argument,
    "ring2nest": _largest_argument,
    "nest2ring": _largest_argument,
    "reorder": _largest_argument,
    "ud_grade": _larger_map,
    "get_interp_weights": _largest_argument,
    "get_interp_val": _number_of_points,
}


def _needs_numbasht(value: Any) -> bool:
    """Say whether this is, or lists, an array that `_as_healpy_reads` had to leave in another library."""
    if isinstance(value, list | tuple):
        return is_nested(value) and any(map(_needs_numbasht, value))
    return namespace(value) is not np


def _where_it_pays(function: Function, count_entries: Function) -> Function:
    """Make a pixel function leave small calls on host arrays to healpy, by returning NotImplemented."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if any(map(_needs_numbasht, (*args, *kwargs.values()))):
            return function(*args, **kwargs)
        if count_entries(*args, **kwargs) < _FEWEST_ENTRIES:
            return NotImplemented
        try:
            return function(*args, **kwargs)
        except (TypeError, ValueError):
            # healpy lets some bad entries through, such as a longitude of NaN, and its callers mask them
            # afterwards. So it decides what is an error, as it does in small calls.
            return NotImplemented

    return call


def _is_short_vector(value: Any, dtypes: str) -> bool:
    return (
        type(value) is np.ndarray
        and value.ndim == 1
        and value.size < _FEWEST_COEFFICIENTS
        and value.dtype.isnative
        and value.dtype.char in dtypes
    )


def _unless_short(function: Function, *dtypes: str) -> Function:
    """Make a function of coefficients leave to healpy the calls on short arrays of these `dtypes`.

    Those must be the only arguments but for `inplace`, as the libraries differ on some of the others.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        is_plain = 0 < len(args) <= len(dtypes) and kwargs.keys() <= {"inplace"}
        if is_plain and all(map(_is_short_vector, args, dtypes)):
            return NotImplemented
        return function(*args, **kwargs)

    return call


@functools.wraps(sphtfunc.map2alm_lsq)
def _map2alm_lsq_with_healpys_limit(*args: Any, **kwargs: Any) -> Any:
    """healpy's callers expect an answer after 20 iterations, and judge it by the residual that it returns."""
    defaults: dict[str, Any] = {"maxiter": 20} if len(args) < 6 else {}
    return sphtfunc.map2alm_lsq(*args, **defaults | kwargs)


def replacements() -> dict[Any, dict[str, Function]]:
    """Return the replacements by name, for each of healpy's modules and for its `Rotator`."""
    import healpy

    from numbasht.healpy.rotator import Rotator

    counterparts: dict[Any, dict[str, Function]] = {
        healpy.sphtfunc: {name: getattr(sphtfunc, name) for name in sphtfunc.__all__}
        | {
            "map2alm_lsq": _map2alm_lsq_with_healpys_limit,
            "almxfl": _unless_short(sphtfunc.almxfl, "D", "dD"),
            "alm2cl": _unless_short(sphtfunc.alm2cl, "D", "D"),
        },
        healpy.pixelfunc: {
            name: _where_it_pays(getattr(ours, name), count) for name, count in _PIXEL_FUNCTIONS.items()
        },
        healpy: {"rotate_alm": ours.rotate_alm},
        healpy.Rotator: {
            "rotate_alm": Rotator.rotate_alm,
            "rotate_map_alms": Rotator.rotate_map_alms,
            "rotate_map_pixel": _where_it_pays(Rotator.rotate_map_pixel, _largest_argument),
        },
    }
    return {
        owner: {name: _answering_in_numpy(function) for name, function in functions.items()}
        for owner, functions in counterparts.items()
    }
