"""Reordering, regrading, interpolating and rotating HEALPix maps pixel by pixel, in any array library."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from numbasht._arrays.holes import masked_entries
from numbasht._arrays.memory import as_torch, is_instance, is_tensor
from numbasht._arrays.namespace import Array, as_double, constant, device_of, indices, namespace, take
from numbasht._checks import has_complex_dtype
from numbasht._frameworks.dispatch import dispatch, is_concrete
from numbasht._runtime.call import cached_call
from numbasht.healpy._inputs import (
    as_array,
    first_foreign,
    has_unit,
    in_pixel_order,
    is_numpy_masked,
    real,
    truth,
    unseen,
)
from numbasht.healpy._pixel_lookups import (
    MOST_UNCOMPILED,
    broadcast_together,
    checked_resolution,
    foreign_argument,
    host_argument,
    in_library_of,
    in_radians,
    is_readable,
    look_up,
    refuse_masked,
    with_mask,
    without_masks,
)
from numbasht.kernels.arithmetic import integer_root
from numbasht.kernels.arrays import UNSEEN

_NEGLIGIBLE_WEIGHT = 1e-10  # rounding leaves less than this on the neighbours of a pixel's centre


class PixelCountError(ValueError, TypeError):
    """A map's size fits no nside. Some of healpy's functions raise one of these, and some the other."""


def _nside_of(name: str, maps: Array) -> int:
    pixels = maps.shape[-1] if maps.ndim else 0
    nside = integer_root(pixels // 12)
    if not pixels or 12 * nside * nside != pixels:
        raise PixelCountError(
            f"{name} must have 12 * nside**2 pixels on its last axis; got shape {tuple(maps.shape)}"
        )
    return nside


def _is_nested_order(name: str, order: Any) -> bool:
    start = str(order).upper()[:4]
    if start not in ("RING", "NEST"):
        raise ValueError(f"{name} must be RING or NEST; got {order!r}")
    return start == "NEST"


def _is_float(maps: Array) -> bool:
    """Return whether the kernels read and write this dtype without changing any value."""
    xp = namespace(maps)
    return maps.dtype in (xp.float32, xp.float64) if is_tensor(maps) else maps.dtype.char in "fd"


def _cast(array: Array, dtype: Any) -> Array:
    if is_tensor(array):
        return array.to(dtype if is_instance(dtype, "torch", "dtype") else as_torch(np.dtype(dtype)))
    with device_of(array):
        return array.astype(np.dtype(dtype).newbyteorder("="), copy=False)


def _by_parts(linear: Callable[[Array], Array], maps: Array) -> Array:
    """Apply a linear function of real maps to maps that may be complex."""
    if not has_complex_dtype(maps):
        return linear(maps)
    with device_of(maps):
        return linear(maps.real) + 1j * linear(maps.imag)


def _read_maps(name: str, value: Any, nest: bool) -> tuple[Array, Any]:
    """Return the maps with UNSEEN for any masked entries, and the dtype in which they came."""
    value = in_pixel_order(name, value, nest)
    maps = as_array(name, value)
    dtype = maps.dtype
    mask = masked_entries(name, value) if isinstance(maps, np.ndarray) else None
    if mask is not None:
        maps = np.where(
            mask, UNSEEN, maps if _is_float(maps) or has_complex_dtype(maps) else maps.astype(float)
        )
    return maps, dtype


def _like_input(value: Any, maps: Array, dtype: Any, marked: Array | None = None) -> Any:
    """Return `maps` in `dtype`, and with the unit of the argument `value` if it has one.

    If `value` is a masked array, so is the result. Its mask is where `marked`, or else `maps`, is UNSEEN.
    """
    if not is_numpy_masked(value):
        maps = _cast(maps, dtype)
        return maps << value.unit if has_unit(value) else maps
    mask = unseen(maps if marked is None else marked)
    fill = UNSEEN if np.dtype(dtype).char in "fdFD" else 0
    filled = _cast(np.where(mask, fill, maps), dtype)
    return np.ma.MaskedArray(filled, mask, fill_value=fill or None).shrink_mask()


def regraded(
    maps: Array,
    nside_in: int,
    nest_in: bool,
    nside_out: int,
    nest_out: bool,
    scale: float = 1.0,
    **options: Any,
) -> Array:
    """Apply a `Regrade` to real maps."""
    orders = {"nside_in": nside_in, "nest_in": nest_in, "nside_out": nside_out, "nest_out": nest_out}
    return dispatch(cached_call("regrade", "auto", **orders, scale=scale, **options), maps)


def reorder(map_in: Any, inp: Any = None, out: Any = None, r2n: Any = None, n2r: Any = None) -> Any:
    """Return maps in the other order of pixels. They keep their dtype, and any mask.

    Parameters
    ----------
    map_in : array
        Pixels on the last axis, and any axes before it.
    inp, out : "RING" or "NEST"
        The order of `map_in`, and that of the result.
    r2n, n2r : bool
        Shorthand for RING to NESTED, and for NESTED to RING. They override `inp` and `out`.

    Examples
    --------
    >>> import numpy as np, numbasht.healpy as hp
    >>> hp.reorder(np.arange(48.0), r2n=True)[:4]
    array([13.,  5.,  4.,  0.])
    """
    if truth("n2r", n2r):
        inp, out = "NEST", "RING"
    elif truth("r2n", r2n):
        inp, out = "RING", "NEST"
    nest_in = _is_nested_order("inp", inp)
    nest_out = _is_nested_order("out", out)
    map_in = in_pixel_order("map_in", map_in, nest_in)
    maps, dtype = _read_maps("map_in", map_in, nest_in)
    nside = checked_resolution("the nside of map_in", _nside_of("map_in", maps), nest_in != nest_out)
    if nest_in == nest_out:
        if maps.ndim == 1 and not is_numpy_masked(map_in):
            return map_in  # healpy makes no copy of one map either
        with device_of(maps):
            maps = maps.clone() if is_tensor(maps) else maps.copy()
    elif _is_float(maps):
        maps = regraded(maps, nside, nest_in, nside, nest_out)
    else:
        with device_of(maps):
            sources, _ = look_up("other_order", nside, [indices(0, maps.shape[-1], maps)], nest_out, False)
            maps = take(maps, sources[0])
    return _like_input(map_in, maps, dtype)


def _mean_of_seen(
    maps: Array, sum_children: Callable[[Array], Array], children: int, fewest_seen: int
) -> tuple[Array, Array]:
    """Return the means and where they count. Unlike `Regrade`'s own, these steps can be differentiated."""
    xp = namespace(maps)
    with device_of(maps):
        is_seen = xp.isfinite(maps) & ~unseen(maps)
        # An infinity or a NaN is not seen, and still makes the sum NaN, as it does in healpy.
        totals = _by_parts(sum_children, xp.where(is_seen, maps, maps - maps))
        missing = sum_children(_cast(~is_seen, maps.real.dtype))
        is_kept = missing <= children - fewest_seen
        return totals / xp.where(is_kept, children - missing, 1), is_kept


def ud_grade(
    map_in: Any,
    nside_out: int,
    pess: bool = False,
    order_in: str = "RING",
    order_out: str | None = None,
    power: float | None = None,
    dtype: Any = None,
) -> Any:
    """Return maps at another resolution. A coarser pixel is the mean of its children, and a finer one a copy.

    The mean leaves out UNSEEN and masked pixels, and is UNSEEN if none remain. `harmonic_ud_grade` changes
    the resolution without aliasing.

    Parameters
    ----------
    map_in : array
        Pixels on the last axis, and any axes before it.
    nside_out : int
        It and the nside of `map_in` must be powers of 2.
    pess : bool
        Make a coarser pixel UNSEEN if any of its children is.
    order_in, order_out : "RING" or "NEST"
        By default the order does not change.
    power : float, optional
        Multiply by ``(nside_out / nside_in) ** power``. With -2 the sum of the map stays the same.
    dtype : dtype, optional
        That of the result. By default it is that of `map_in`.

    Examples
    --------
    >>> import numpy as np, numbasht.healpy as hp
    >>> hp.ud_grade(np.arange(48.0), 1, order_in="NEST")[:3]
    array([1.5, 5.5, 9.5])
    """
    nside_out = checked_resolution("nside_out", nside_out, True)
    nest_in = _is_nested_order("order_in", order_in)
    nest_out = nest_in if order_out is None else _is_nested_order("order_out", order_out)
    maps, given_dtype = _read_maps("map_in", map_in, nest_in)
    nside_in = checked_resolution("the nside of map_in", _nside_of("map_in", maps), True)
    scale = (nside_out / nside_in) ** real("power", power or 0)
    children = (nside_in // nside_out) ** 2
    fewest_seen = children if truth("pess", pess) else 1
    precision = "float64" if dtype is not None else None

    def regrade(real_maps: Array, scale: float = 1.0, **options: Any) -> Array:
        return regraded(real_maps, nside_in, nest_in, nside_out, nest_out, scale, dtype=precision, **options)

    marked = None
    if nside_out >= nside_in:
        result = _by_parts(lambda part: regrade(part, scale), maps)
        if scale != 1 and is_numpy_masked(map_in):
            marked = regrade(maps.real)
    elif is_concrete(maps) and not has_complex_dtype(maps):
        result = regrade(maps, scale, fewest_seen=fewest_seen)
    else:
        maps = maps if _is_float(maps) or has_complex_dtype(maps) else as_double(maps)
        means, is_kept = _mean_of_seen(maps, regrade, children, fewest_seen)
        with device_of(means):
            result = namespace(means).where(is_kept, scale * means, UNSEEN)
    return _like_input(map_in, result, given_dtype if dtype is None else dtype, marked)


def _host_maps(value: Any) -> Any:
    """Return maps as one NumPy array that keeps any mask or unit, and without a copy if they are one."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return value
    maps = as_array("m", value)
    if not is_numpy_masked(value):
        return maps
    mask = masked_entries("m", value)
    return np.ma.MaskedArray(maps, np.ma.nomask if mask is None else mask)


def _interpolated(maps: Array, nside: int, nest: bool, theta: Array, phi: Array) -> Array:
    """Return ``[maps' batch..., point]``, for flat angles in radians."""
    size = theta.shape[0]
    is_plain = type(maps) is np.ndarray and maps.dtype in (np.float32, np.float64)
    if size == 0 or (namespace(maps) is np and (size <= MOST_UNCOMPILED or not is_plain)):
        # Indexing keeps a mask or a unit, and does not convert the whole of a map in another dtype.
        pixels, weights = look_up("interp_weights", nside, [theta, phi], nest, False)
        with device_of(maps):
            terms = maps[..., pixels] * weights
            values = terms.sum(-2)
        if np.ma.is_masked(terms):  # healpy would count a masked pixel as zero, unless all four are masked
            values.mask |= (terms.mask & (weights > _NEGLIGIBLE_WEIGHT)).any(-2)
        return values
    call = cached_call("bilinear", "auto", size=size, nside=nside, nest=nest, dtype="float64")
    return _by_parts(lambda part: dispatch(call, part, theta, phi), maps)


def _check_finite(name: str, angles: Array) -> None:
    if (
        is_readable(angles)
        and not np.isfinite(np.asarray(angles.detach() if is_tensor(angles) else angles)).all()
    ):
        raise ValueError(f"{name} must be finite")


def get_interp_val(m: Any, theta: Any, phi: Any, nest: bool = False, lonlat: bool = False) -> Any:
    """Interpolate maps bilinearly between the four pixels round each direction.

    The result is differentiable in the maps and in the angles. It is masked wherever an angle is masked or a
    masked pixel would contribute. As in healpy, UNSEEN is a number like any other here, so mask it with
    ``hp.ma`` first. `numbasht.evaluate` is exact for a sky with a band limit.

    Parameters
    ----------
    m : array
        Pixels on the last axis, and any axes before it.
    theta, phi, nest, lonlat
        As for `ang2pix`, but any finite θ will do. Other angles are a ValueError on the host, and otherwise
        give NaN.

    Returns
    -------
    float64 array
        The axes of `m` before its last, unless there is only one map, and then those of the angles.

    Examples
    --------
    >>> import numpy as np, numbasht.healpy as hp
    >>> hp.get_interp_val(np.arange(12.0), [0.0, 45.0], 0.0, lonlat=True)
    array([4. , 4.5])
    """
    nest = truth("nest", nest)
    lonlat = truth("lonlat", lonlat)
    m = in_pixel_order("m", m, nest)
    beside = first_foreign([m, theta, phi])
    (theta, phi), mask = without_masks({"theta": theta, "phi": phi}, lonlat, beside)
    if beside is None:
        maps = _host_maps(m)
        angles = [host_argument("theta", theta, lonlat), host_argument("phi", phi, lonlat)]
    else:
        refuse_masked("m", m)
        maps = in_library_of("m", m, beside)
        angles = [foreign_argument("theta", theta, beside), foreign_argument("phi", phi, beside)]
    nside = checked_resolution("the nside of m", _nside_of("m", maps), nest)
    _check_finite("theta", angles[0])
    _check_finite("phi", angles[1])

    theta, phi = broadcast_together(list(in_radians(*angles)) if lonlat else angles)
    with device_of(theta):
        values = _interpolated(maps, nside, nest, theta.reshape(-1), phi.reshape(-1))
    batch = () if tuple(maps.shape[:-1]) == (1,) else maps.shape[:-1]
    return with_mask(values.reshape((*batch, *theta.shape)), mask)[()]


def rotated_by_pixels(m: Any, matrix: Any) -> Any:
    """Return RING maps as seen after a rotation. Of several fields, the last two are Q and U."""
    m = in_pixel_order("m", m, False)
    if first_foreign(m) is None:
        maps = _host_maps(m)
    else:
        refuse_masked("m", m)
        maps = as_array("m", m)
    nside = _nside_of("m", maps)
    to_old_frame = constant(np.asarray(matrix, float).T.reshape(9), maps)
    options = {"size": maps.shape[-1], "nside": nside, "nest": False, "lonlat": False, "dtype": "float64"}
    theta, phi, cos, sin = dispatch(
        cached_call("lookup", "auto", function="rotated_pixels", **options), to_old_frame
    )
    values = _interpolated(maps, nside, False, theta, phi)
    if maps.ndim == 1 or maps.shape[-2] == 1:
        return values[0] if maps.ndim == 2 else values

    *fields, q, u = (values[..., field, :] for field in range(maps.shape[-2]))
    with device_of(values):
        fields += cos * q + sin * u, cos * u - sin * q
        stack = np.ma.stack if isinstance(values, np.ma.MaskedArray) else namespace(values).stack
        return fields if maps.ndim == 2 else stack(fields, -2)
