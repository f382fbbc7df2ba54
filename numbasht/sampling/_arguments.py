"""Checks of the arguments that s2fft's helper functions share."""

from __future__ import annotations

from numbasht._arrays.conversion import host_array
from numbasht._arrays.namespace import Array, as_complex
from numbasht._checks import MAX_L, MAX_NSIDE, integer
from numbasht._geometry.rings import Floats
from numbasht._geometry.samplings import make_grid


def band_limit(value: object, name: str = "L") -> int:
    return integer(name, value, 1, MAX_L)


def grid_arguments(sampling: str, L: int | None, nside: int | None) -> tuple[str, int, int | None]:
    """Return checked arguments for `make_grid`. HEALPix is sized by nside, so it alone needs no L."""
    if nside is not None:
        nside = integer("nside", nside, 1, MAX_NSIDE)
    if L is None:
        L = 1
        if len(make_grid(sampling, L, nside).shape) > 1:
            raise ValueError(f"L must be given for sampling {sampling}; got None")
    return sampling, band_limit(L), nside


def real_numbers(name: str, value: object) -> Floats:
    """Return a number or an array of them in double precision on the host."""
    array = host_array(name, value)
    if array.dtype.kind == "c":
        raise TypeError(f"{name} must be real; got dtype {array.dtype}")
    return array.astype(float)


def coefficients(name: str, value: object, shape: tuple[int, ...]) -> Array:
    """Return `value` as a complex array, after checking that its last axes have this shape."""
    array = as_complex(name, value)
    if tuple(array.shape[-len(shape) :]) != shape:
        expected = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape (..., {expected}); got {tuple(array.shape)}")
    return array
