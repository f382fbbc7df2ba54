"""Conversions between directions and HEALPix's pixel indices, for arrays of any library."""

from __future__ import annotations

import math
import sys
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbasht._arrays.conversion import is_masked
from numbasht._arrays.holes import masked_entries
from numbasht._arrays.memory import is_instance, is_tensor
from numbasht._arrays.namespace import Array, as_double, device_of, namespace, without_gradient
from numbasht._checks import has_complex_dtype
from numbasht._frameworks.dispatch import dispatch
from numbasht._frameworks.tracking import is_watched, needs_gradient
from numbasht._operators.pixels import LARGEST_NSIDE
from numbasht._runtime.call import cached_call
from numbasht.healpy._inputs import alike, first_foreign, has_unit, is_nested, truth, whole
from numbasht.kernels.healpix.lookups import PIXEL_FUNCTIONS, look_up_uncompiled

# Up to this many entries on the host, the kernels run as plain Python, so that nothing has to be compiled.
MOST_UNCOMPILED = 16

_COMPLAINTS = {
    "ang2pix": "THETA is out of range [0,pi], or an angle is not finite. With lonlat=True, "
    "the latitude must be from -90 to 90",
    "vec2pix": "x, y and z must be finite, and not all zero",
    "interp_weights": "theta and phi must be finite",
}


def checked_resolution(name: str, nside: Any, power_of_two: bool) -> int:
    """Read an nside. Whatever is wrong with it is a ValueError, as in healpy."""
    try:
        nside = whole(name, 1 if nside is True else nside, 1, LARGEST_NSIDE)
    except TypeError as error:
        raise ValueError(f"{error}. It must not be traced") from None
    if power_of_two and nside & (nside - 1):
        raise ValueError(f"{name} must be a power of 2 for this call, which uses NESTED order; got {nside}")
    return nside


def in_library_of(name: str, value: Any, beside: Array) -> Array:
    """Return an argument as an array of the library and the device of `beside`."""
    if is_tensor(beside):
        # `torch.compile` cannot trace what `alike` does with numbers and NumPy arrays.
        torch = sys.modules["torch"]
        if isinstance(value, int | float):
            return beside.new_full((), value, dtype=torch.float64)
        if isinstance(value, np.ndarray) and torch.compiler.is_dynamo_compiling():
            return torch.as_tensor(value, device=beside.device)
    return alike(name, value, beside)


def foreign_argument(name: str, value: Any, beside: Array) -> Array:
    array = in_library_of(name, value, beside)
    if has_complex_dtype(array):
        raise TypeError(f"{name} must hold real numbers; got dtype {array.dtype}")
    return array


def broadcast_together(arrays: list[Array]) -> list[Array]:
    if all(array.shape == arrays[0].shape for array in arrays):
        return arrays
    xp = namespace(arrays[0])
    return list(xp.broadcast_tensors(*arrays) if is_tensor(arrays[0]) else xp.broadcast_arrays(*arrays))


def host_argument(name: str, value: Any, lonlat: bool) -> NDArray[Any]:
    if has_unit(value) and name in ("theta", "phi"):
        value = value.to_value("deg" if lonlat else "rad")
    array = np.asarray(value)
    kinds, meaning = ("biu", "integers") if name == "ipix" else ("biuf", "real numbers")
    if array.dtype.kind not in kinds and array.size:
        raise TypeError(f"{name} must hold {meaning}; got dtype {array.dtype}")
    return array


def refuse_masked(name: str, value: Any) -> None:
    """Refuse masked entries in a call whose result is not NumPy's, and so could not be masked in turn."""
    torch = sys.modules.get("torch")
    is_compiling = torch is not None and torch.compiler.is_dynamo_compiling()
    if is_compiling and isinstance(value, np.ndarray) and not is_masked(value):
        return  # `torch.compile` cannot read a NumPy array's dtype, and traces only arrays of numbers.
    if is_nested(value):
        for item in value:
            refuse_masked(name, item)
        return
    may_have_mask = first_foreign([value]) is None or is_instance(value, "torch.masked", "MaskedTensor")
    if may_have_mask and masked_entries(name, value) is not None:
        raise ValueError(f"{name} has masked entries, which only a NumPy result can carry; drop or fill them")


def without_masks(arguments: dict[str, Any], lonlat: bool, beside: Array | None) -> tuple[list[Any], Any]:
    """Return the arguments with a valid value in each masked entry, and their joint mask or None."""
    values = []
    joint_mask = None
    for name, value in arguments.items():
        if beside is not None:
            refuse_masked(name, value)
        elif (mask := masked_entries(name, value)) is not None:
            value = np.where(mask, 1, host_argument(name, value, lonlat))
            joint_mask = mask if joint_mask is None else joint_mask | mask
        values.append(value)
    return values, joint_mask


def with_mask(result: Array, mask: Any) -> Array:
    """Add the mask from `without_masks` to a result whose last axes are those of the arguments."""
    if mask is None:
        return result
    return np.ma.MaskedArray(result, np.broadcast_to(mask, result.shape).copy())


def in_radians(longitude: Array, latitude: Array) -> tuple[Array, Array]:
    """Return θ and φ. NumPy arrays keep their precision for this, as they do in healpy."""
    xp = namespace(longitude)
    with device_of(longitude):
        if xp is not np:
            longitude, latitude = as_double(longitude), as_double(latitude)
        return math.pi / 2 - xp.deg2rad(latitude), xp.deg2rad(longitude)


def _indices_as_floats(ipix: Array) -> Array:
    """Return floats with the same bits as the indices, which is how a `Lookup` takes them."""
    xp = namespace(ipix)
    is_float = ipix.is_floating_point() if is_tensor(ipix) else ipix.dtype.kind not in "biu"
    if is_float and 0 not in ipix.shape:
        raise TypeError(f"ipix must hold integers; got dtype {ipix.dtype}")
    ipix = ipix.to(xp.int64) if is_tensor(ipix) else ipix.astype(int, copy=False)  # JAX may give 32 bits
    return ipix.view(xp.float64 if ipix.dtype.itemsize == 8 else xp.float32)


def _launch(function: str, nside: int, arrays: list[Array], nest: bool, lonlat: bool) -> tuple[Array, Array]:
    """Return the results that are indices and those that are numbers, each as ``[result, entry]``."""
    kernel = PIXEL_FUNCTIONS[function]
    xp = namespace(arrays[0])
    size = math.prod(arrays[0].shape)
    if xp is np and size <= MOST_UNCOMPILED:
        return look_up_uncompiled(kernel, nside, arrays, nest, lonlat)

    with device_of(arrays[0]):
        # A call needs at least one entry, so an empty array goes in as an empty batch.
        flat = [without_gradient(array).reshape((size,) if size else (0, 1)) for array in arrays]
        if kernel.arguments == ("ipix",):
            flat = [_indices_as_floats(flat[0])]
    options = {"nside": nside, "nest": nest, "lonlat": lonlat, "dtype": "float64"}
    results = dispatch(cached_call("lookup", "auto", function=function, size=max(size, 1), **options), *flat)
    is_narrow = results.dtype.itemsize == 4
    if is_narrow and 12 * nside**2 > 2**31:
        raise ValueError(f"the indices of nside={nside} need 64 bits, so JAX must have jax_enable_x64 set")
    results = results.reshape(kernel.index_results + kernel.number_results, size)
    indices = results[: kernel.index_results].view(xp.int32 if is_narrow else xp.int64)
    return indices, results[kernel.index_results :]


def is_readable(array: Array) -> bool:
    """Return whether the array's values are on the host now, so that checking them makes nothing wait."""
    if is_tensor(array):
        return not is_watched(array) and array.is_cpu
    if is_instance(array, "jax", "Array"):
        is_traced = is_instance(array, "jax.core", "Tracer")
        return not is_traced and all(device.platform == "cpu" for device in array.devices())
    return isinstance(array, np.ndarray)


def _run(function: str, nside: Any, arrays: list[Array], nest: bool, lonlat: bool) -> tuple[Array, Array]:
    """Return what `_launch` does, in the arguments' shape, or raise if an entry is seen to be invalid."""
    nside = checked_resolution("nside", nside, nest or function == "other_order")
    arrays = broadcast_together(arrays)
    indices, numbers = _launch(function, nside, arrays, nest, lonlat)
    # The kernels mark an invalid entry, and one pass over a result is quicker than several over the input.
    first = indices if len(indices) else numbers
    if 0 not in first.shape and is_readable(first):
        lowest = np.asarray(first)[0].min()
        if lowest < 0 if len(indices) else np.isnan(lowest):
            complaint = f"ipix must be from 0 to {12 * nside**2 - 1} for nside={nside}"
            raise ValueError(_COMPLAINTS.get(function, complaint))
    shape = arrays[0].shape
    return indices.reshape((len(indices), *shape)), numbers.reshape((len(numbers), *shape))


def _run_on_host(
    function: str, nside: Any, values: list[Any], nest: bool, lonlat: bool
) -> tuple[Array, Array]:
    kernel = PIXEL_FUNCTIONS[function]
    arrays = [
        host_argument(name, value, lonlat) for name, value in zip(kernel.arguments, values, strict=True)
    ]
    if lonlat and len(arrays) == 2 and any(array.dtype.itemsize < 8 for array in arrays):
        arrays = list(map(np.asarray, in_radians(*arrays)))
        lonlat = False
    if type(nside) is int or np.ndim(nside) == 0:
        return _run(function, nside, arrays, nest, lonlat)

    nsides, *arrays = np.broadcast_arrays(nside, *arrays)
    indices = np.empty((kernel.index_results, *nsides.shape), np.int64)
    numbers = np.empty((kernel.number_results, *nsides.shape))
    for value in np.unique(nsides):
        chosen = nsides == value
        indices[:, chosen], numbers[:, chosen] = _run(
            function, value, [a[chosen] for a in arrays], nest, lonlat
        )
    return indices, numbers


def look_up(function: str, nside: Any, values: list[Any], nest: Any, lonlat: Any) -> tuple[Array, Array]:
    """Apply one of `PIXEL_FUNCTIONS`, and return its indices and its numbers, each as ``[result, ...]``."""
    nest = truth("nest", nest)
    lonlat = truth("lonlat", lonlat)
    beside = first_foreign(values)
    if beside is None:
        return _run_on_host(function, nside, values, nest, lonlat)
    names = PIXEL_FUNCTIONS[function].arguments
    arrays = [foreign_argument(name, value, beside) for name, value in zip(names, values, strict=True)]
    return _run(function, nside, arrays, nest, lonlat)


def _is_container(value: Any) -> bool:
    """Return whether NumPy's functions would keep the value's labels or mask."""
    return hasattr(value, "__array_ufunc__") and type(value) is not np.ndarray and not has_unit(value)


def _elementwise(function: str, nside: Any, values: list[Any], nest: Any, lonlat: Any = False) -> list[Any]:
    """Return the results of `look_up` one by one.

    healpy's functions are ufuncs, so masked arrays and those of pandas and xarray come out as they went in.
    Adding an array of zeros of that kind aligns the arguments, and then labels the results.
    """
    zeros = None
    if first_foreign(values) is None and any(map(_is_container, values)):
        in_healpys_order = values[::-1] if lonlat else values  # which sets the order of an xarray's axes
        zeros = reduce(np.logical_or, [np.logical_and(value, False) for value in in_healpys_order])
        values = [np.ma.filled(np.add(zeros, value), 1) for value in values]  # 1 is valid for any argument
    results = [
        part[row] for part in look_up(function, nside, values, nest, lonlat) for row in range(len(part))
    ]
    return results if zeros is None else [np.add(zeros, result) for result in results]


def _folded_at_poles(longitude: Any, latitude: Any, bounces: bool) -> tuple[Any, Any]:
    """Bring latitudes within ±90°. Unless they bounce off a pole, they pass over it to the far meridian."""
    if first_foreign([longitude, latitude]) is None:
        longitude, latitude = (
            np.array(v) if isinstance(v, list | tuple) else v for v in (longitude, latitude)
        )
    with device_of(latitude):
        if not bounces:
            longitude = longitude + 180 * (abs(latitude) > 90)
        latitude = latitude - 360 * ((latitude + 90) // 360)  # from -90 up to 270
        return longitude, latitude + (latitude > 90) * (180 - 2 * latitude)


def ang2pix(
    nside: Any,
    theta: Any,
    phi: Any,
    nest: bool = False,
    lonlat: bool = False,
    latauto: bool = False,
    latbounce: bool = True,
) -> Any:
    """Return the index of the pixel that contains each direction.

    An invalid direction is a ValueError on the host. On a GPU or under tracing its index is -1.

    Parameters
    ----------
    nside : int
        Up to 2**29, and a power of 2 for NESTED order. With NumPy arrays it may be an array too.
    theta, phi : array
        The colatitude from 0 to π and the longitude, in radians. They broadcast against each other.
    nest : bool
        Whether the indices are in NESTED order, and not RING.
    lonlat : bool
        Whether the two angles are instead longitude and latitude, in degrees.
    latauto, latbounce : bool
        With `lonlat`, `latauto` folds latitudes back at ±90°. Without `latbounce` that also moves them to
        the opposite meridian.

    Examples
    --------
    >>> import numbasht.healpy as hp
    >>> hp.ang2pix(16, [10.0, 200.0], [45.0, -89.0], lonlat=True)
    array([ 421, 3070])
    """
    if truth("lonlat", lonlat) and truth("latauto", latauto):
        theta, phi = _folded_at_poles(theta, phi, truth("latbounce", latbounce))
    return _elementwise("ang2pix", nside, [theta, phi], nest, lonlat)[0]


def pix2ang(nside: Any, ipix: Any, nest: bool = False, lonlat: bool = False) -> tuple[Any, Any]:
    """Return θ and φ of the pixels' centres, or with `lonlat` their longitude and latitude in degrees.

    The parameters are as for `ang2pix`. An invalid index is a ValueError on the host, or else gives NaN.

    Examples
    --------
    >>> import numbasht.healpy as hp
    >>> hp.pix2ang(1, [4, 5], lonlat=True)
    (array([ 0., 90.]), array([0., 0.]))
    """
    first, second = _elementwise("pix2ang", nside, [ipix], nest, lonlat)
    return first, second


def vec2pix(nside: Any, x: Any, y: Any, z: Any, nest: bool = False) -> Any:
    """Return the index of the pixel at which each vector points. It may have any length but zero.

    The parameters and the errors are as for `ang2pix`.

    Examples
    --------
    >>> import numbasht.healpy as hp
    >>> hp.vec2pix(1, [1.0, 0.0], [0.0, 2.0], 0.1)
    array([4, 5])
    """
    return _elementwise("vec2pix", nside, [x, y, z], nest)[0]


def pix2vec(nside: Any, ipix: Any, nest: bool = False) -> tuple[Any, Any, Any]:
    """Return x, y and z of the unit vectors to the pixels' centres. The rest is as for `pix2ang`.

    Examples
    --------
    >>> import numpy as np, numbasht.healpy as hp
    >>> np.round(hp.pix2vec(1, 0), 4)
    array([0.527 , 0.527 , 0.6667])
    """
    x, y, z = _elementwise("pix2vec", nside, [ipix], nest)
    return x, y, z


def ring2nest(nside: Any, ipix: Any) -> Any:
    """Convert indices from RING to NESTED order. An invalid one is a ValueError on the host, or else -1.

    Examples
    --------
    >>> import numbasht.healpy as hp
    >>> hp.ring2nest(2, [0, 1, 13])
    array([3, 7, 0])
    """
    return _elementwise("other_order", nside, [ipix], False)[0]


def nest2ring(nside: Any, ipix: Any) -> Any:
    """Convert indices from NESTED to RING order. An invalid one is a ValueError on the host, or else -1.

    Examples
    --------
    >>> import numbasht.healpy as hp
    >>> hp.nest2ring(2, [3, 7, 0])
    array([ 0,  1, 13])
    """
    return _elementwise("other_order", nside, [ipix], True)[0]


def _refusing_gradients(name: str, angles: Any) -> Any:
    """The weights do depend on the angles, so a derivative of zero would be wrong."""
    message = f"get_interp_weights has no derivative in {name}; use get_interp_val, which has, or detach it"
    if is_tensor(angles):
        unpack_dual = sys.modules["torch"].autograd.forward_ad.unpack_dual
        if needs_gradient((angles,)) or unpack_dual(angles).tangent is not None:
            raise TypeError(message)
    elif is_instance(angles, "jax.core", "Tracer"):

        def refuse(*_: Any) -> None:
            raise TypeError(message)

        identity = sys.modules["jax"].custom_jvp(lambda array: array)
        identity.defjvp(refuse)
        return identity(angles)
    return angles


def get_interp_weights(
    nside: Any, theta: Any, phi: Any = None, nest: bool = False, lonlat: bool = False
) -> tuple[Any, Any]:
    """Return the four pixels round each direction, and their weights in bilinear interpolation.

    The parameters are as for `ang2pix`, but any finite θ will do. Without `phi`, `theta` holds pixel indices.

    Returns
    -------
    pixels, weights : array
        Each has a first axis of 4: two pixels on the ring above, and then two on the ring below. An invalid
        direction is a ValueError on the host, and otherwise gives -1 and NaN. A masked one gives masks.

    Examples
    --------
    >>> import numbasht.healpy as hp
    >>> pixels, weights = hp.get_interp_weights(2, 1.0, 1.0)
    >>> print(pixels, weights.round(3))
    [ 4  5 13 14] [0.134 0.458 0.296 0.111]
    """
    arguments = {"ipix": theta} if phi is None else {"theta": theta, "phi": phi}
    values, mask = without_masks(arguments, truth("lonlat", lonlat), first_foreign(list(arguments.values())))
    if phi is None:
        values = look_up("pix2ang", nside, values, nest, False)[1]
        lonlat = False
    angles = [_refusing_gradients("theta", values[0]), _refusing_gradients("phi", values[1])]
    pixels, weights = look_up("interp_weights", nside, angles, nest, lonlat)
    return with_mask(pixels, mask), with_mask(weights, mask)
