"""Gravitational lensing of a sky in one call."""

from __future__ import annotations

from typing import Any

from numbasht._arrays.namespace import Array, device_of, namespace
from numbasht._frameworks.dispatch import dispatch
from numbasht._geometry.problem import in_single
from numbasht._runtime.call import DTYPES, cached_call
from numbasht.grids._grid import Grid, in_two_parts, needs_split
from numbasht.healpy._coefficients import read_alms
from numbasht.healpy._inputs import alike, first_foreign
from numbasht.healpy._pixel_maps import regraded

# For T alone, for E and B, and for all three: where each lensed field starts in alm, and its spin.
_FIELDS = {1: "[[0, [0]]]", 2: "[[0, [2]]]", 3: "[[0, [0]], [1, [2]]]"}


def _coefficients(name: str, value: Any, meanings: dict[int, str], beside: Any) -> tuple[Array, int, bool]:
    """Return the argument as ``[batch..., field, coefficient]``, its lmax, and whether it had that axis."""
    fields, triangle, form = read_alms(name, value, None, None)
    if fields.shape[-2] not in meanings:
        raise ValueError(
            f"{name} must have {', or '.join(meanings.values())} on the axis before its last; got shape "
            f"{tuple(fields.shape)}. Pass a batch of single fields as (N, 1, coefficients)"
        )
    return alike(name, fields, beside), triangle.lmax, form != 1


def _with_batch(array: Array, batch: tuple[int, ...]) -> Array:
    if tuple(array.shape[:-2]) == batch:
        return array
    with device_of(array):
        return namespace(array).broadcast_to(array, (*batch, *array.shape[-2:]))


def _common_batch(alm: Array, dlm: Array) -> tuple[int, ...]:
    first, second = tuple(alm.shape[:-2]), tuple(dlm.shape[:-2])
    padded = (1,) * (len(second) - len(first)) + first, (1,) * (len(first) - len(second)) + second
    if any(a != b and 1 not in (a, b) for a, b in zip(*padded, strict=True)):
        raise ValueError(f"the batch axes of alm and dlm must broadcast together; got {first} and {second}")
    return tuple(b if a == 1 else a for a, b in zip(*padded, strict=True))


def _grid_arguments(grid: Grid, alm: Array) -> tuple[str, tuple[Array, ...]]:
    """Return the grid's description, and the further operands that a grid of points needs."""
    if grid._positions is None:
        return grid._text, ()
    angles = grid._positions.theta, grid._positions.phi
    if needs_split(alm):
        return grid._free_texts[1], tuple(map(in_two_parts, angles))
    return grid._free_texts[0], angles


def lens(
    alm: Any,
    dlm: Any,
    grid: Grid,
    *,
    epsilon: float = 1e-7,
    method: str = "auto",
    precision: str = "double",
) -> Any:
    """Synthesise a lensed sky: at each pixel, the unlensed field where the deflection leads.

    Q and U are carried back along the geodesic. The result is differentiable in `alm` and `dlm`, under JAX
    and PyTorch.

    Parameters
    ----------
    alm : array
        Coefficients in healpy's order, with ``mmax = lmax``. They are T as ``(nalm,)``, or else
        ``(..., fields, nalm)`` with T alone, E and B, or T, E and B.
    dlm : array
        √(l (l + 1)) times the lensing potential's coefficients, with an lmax of its own. A second field is
        the same for the curl potential. Any batch axes broadcast against those of `alm`.
    grid : numbasht.grids.Grid
        Where the lensed sky is sampled.
    epsilon : float
        Bounds the interpolation's relative L2 error. From 1e-13 to 1e-3.
    method, precision
        As for `Plan`.

    Returns
    -------
    array
        The batch's axes; T, or Q and U, or all three, unless `alm` has one axis; and then ``grid.shape``.
        It is float64, or float32 in single precision.

    Examples
    --------
    A dipole of the potential moves every line of sight towards the north, here by 0.1 sin θ.

    >>> import numpy as np, numbasht
    >>> cos_theta = np.array([0, np.sqrt(4 * np.pi / 3), 0])
    >>> equator = numbasht.grids.points([np.pi / 2], [0.0])
    >>> print(numbasht.lens(cos_theta, 0.1 * np.sqrt(2) * cos_theta, equator).round(5), np.sin(0.1).round(5))
    [0.09983] 0.09983
    """
    if not isinstance(grid, Grid):
        raise TypeError(
            f"grid must be a Grid, such as numbasht.grids.healpix(nside); got {type(grid).__name__}"
        )
    beside = first_foreign([alm, dlm])
    alm, lmax, has_field_axis = _coefficients("alm", alm, {1: "T", 2: "E and B", 3: "T, E and B"}, beside)
    dlm, deflection_lmax, _ = _coefficients(
        "dlm", dlm, {1: "the gradient", 2: "the gradient and the curl"}, beside
    )
    fields = alm.shape[-2]
    if fields > 1 and lmax < 2:
        raise ValueError(f"alm must have lmax of at least 2 for polarisation; got {lmax}")
    if deflection_lmax < 1:
        raise ValueError(f"dlm must have lmax of at least 1; got {deflection_lmax}")
    batch = _common_batch(alm, dlm)
    alm = _with_batch(alm, batch)
    # One deflection for the whole batch is synthesised and sorted only once.
    is_shared = all(size == 1 for size in dlm.shape[:-2])
    dlm = dlm.reshape(*dlm.shape[-2:]) if is_shared else _with_batch(dlm, batch)

    description, positions = _grid_arguments(grid, alm)
    single = in_single(precision)
    call = cached_call(
        "lensing",
        method,
        L=lmax + 1,
        epsilon=epsilon,
        grid=description,
        deflection_L=deflection_lmax + 1,
        curl=dlm.shape[-2] == 2,
        source_fields=fields,
        fields=_FIELDS[fields],
        precision=precision,
        dtype=DTYPES[single],
    )
    maps = dispatch(call, alm, dlm, *positions)
    nside = grid._geometry.nside
    if nside and grid._nest:
        maps = regraded(maps, nside, False, nside, True)
    return maps.reshape(*batch, *[fields] * bool(has_field_axis or batch), *grid.shape)


lens.__module__ = "numbasht"  # for its pickles
