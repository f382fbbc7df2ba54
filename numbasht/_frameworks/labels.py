"""Puts an xarray's values in the order of a grid's points, by its latitudes and longitudes.

An array whose labels are those of other points is refused. One without such labels is taken as it lies.
xarray is never imported here: a DataArray can only come from a program that has loaded it.
"""

from __future__ import annotations

import math
import operator
import re
import sys
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from numbasht._arrays.memory import is_instance
from numbasht._geometry.latitudes import TOLERANCE, longitude_tolerance, rounding_tolerance
from numbasht._geometry.points import Positions, Scattered
from numbasht._geometry.problem import Problem
from numbasht._geometry.rings import Floats, Integers
from numbasht._runtime.coordinates import by_pixel, longitudes

DataArray = Any

# A name may start with other words, as g0_lat_1 does, or with the letter of a staggered grid, as TLAT does.
_PREFIX = r"((?!co[_-]).*[_\d-])?[crstuvx]?"
_NAMES = {
    "latitude": re.compile(_PREFIX + r"lat(s|itudes?)?([_\d].*)?", re.IGNORECASE),
    "longitude": re.compile(_PREFIX + r"lon(g|s|gitudes?)?([_\d].*)?", re.IGNORECASE),
}
_UNITS = {  # The CF conventions allow these spellings.
    "latitude": re.compile(r"degrees?[_ ]?n(orth)?", re.IGNORECASE),
    "longitude": re.compile(r"degrees?[_ ]?e(ast)?", re.IGNORECASE),
}
# Files give these names to their axes of times, levels and members of an ensemble.
_SERIES = re.compile(
    r"(.*_)?(t|time|date|step|day|month|year|z|[np]?lev(el)?|isobaric\w*|pressure|depth|height|altitude"
    r"|member|number|realization|ensemble)s?(_.*|\d*)",
    re.IGNORECASE,
)
_HEALPIX_INDICES = "cell", "cells", "cell_ids", "healpix_index"
_HEALPIX_ORDERS = "healpix_order", "indexing_scheme"


def is_labelled(array: Any) -> bool:
    return is_instance(array, "xarray", "DataArray")


def _is_coordinate_of(kind: str, name: Hashable, coordinate: Any) -> bool:
    if coordinate.ndim == 0 or coordinate.dtype.kind not in "iuf":
        return False
    return bool(
        _NAMES[kind].fullmatch(str(name))
        or _NAMES[kind].fullmatch(str(coordinate.attrs.get("long_name")).strip())
        or _UNITS[kind].fullmatch(str(coordinate.attrs.get("units")))
        or coordinate.attrs.get("standard_name") in (kind, f"grid_{kind}")
    )


def geographic_coordinates(array: DataArray) -> dict[str, DataArray]:
    """Return the array's "latitude" and "longitude", as far as it has them.

    A rotated grid has two of each, and those along its own axes are taken. Failing that, the later
    axis and the plainer name win.
    """
    variables = array.coords.variables

    def rank(name: Hashable) -> tuple[Any, ...]:
        last_axis = max(array.get_axis_num(variables[name].dims))
        return name not in array.dims, variables[name].ndim, -last_axis, len(str(name)), str(name)

    found = {}
    for kind in _NAMES:
        if names := [name for name in variables if _is_coordinate_of(kind, name, variables[name])]:
            found[kind] = array[min(names, key=rank)]
    return found


def _degrees(coordinate: DataArray) -> Floats:
    values = np.asarray(coordinate, float)
    return np.degrees(values) if "rad" in str(coordinate.attrs.get("units")).lower() else values


def _grid_degrees(problem: Problem, positions: Sequence[Floats]) -> dict[str, Floats]:
    """Return the grid's "latitude" and "longitude" in degrees, as arrays that broadcast to its shape."""
    grid = problem.grid
    if not isinstance(grid, Scattered):
        theta, phi = by_pixel(grid, problem.nest, grid.thetas), longitudes(grid, problem.nest)
    elif grid.held:
        held = Positions.named(grid.held)
        theta, phi = held.theta, held.phi
    else:
        theta, phi = positions
    return {"latitude": 90 - np.degrees(theta), "longitude": np.degrees(phi)}


def _are_close(labels: Floats, expected: Floats, tolerance: Floats | float) -> bool:
    return bool((abs((labels - expected + 180) % 360 - 180) <= tolerance).all())


def _matching(labels: Floats, expected: Floats, tolerance: Floats) -> Integers | None:
    """Return the index of the label at each expected point, or None if some point has none.

    The arrays are ``[point, coordinate]``, in degrees.
    """
    from scipy.spatial import KDTree

    if len(labels) < len(expected) or not np.isfinite(labels).all():
        return None
    tree = KDTree(labels % 360 % 360, boxsize=360)  # One `%` can round a tiny negative number up to 360.
    order = tree.query(expected)[1]
    if len(labels) == len(expected):
        # Labels may repeat. Those of one point go to the grid's copies of it in the order that they come.
        groups = tree.query(labels)[1]
        order[np.argsort(order, kind="stable")] = np.argsort(groups, kind="stable")
    return order if _are_close(labels[order], expected, tolerance[order]) else None


def _other_points(name: str, kind: str, labels: Floats, expected: Floats) -> ValueError:
    def summary(degrees: Floats) -> str:
        if not degrees.size:
            return "none"
        return f"{degrees.size} from {degrees[0]:.6g}° to {degrees[-1]:.6g}°"

    return ValueError(
        f"{name} must be on the grid's points, but its {kind}s ({summary(labels)}) are not the grid's "
        f"({summary(expected)}) in any order. Pass sampling=numbasht.grids.latlon(lat, lon) or grids.points "
        f"with its coordinates, or pass {name}.data if the labels are wrong"
    )


def _has_columns(problem: Problem) -> bool:
    grid = problem.grid
    return len(grid.shape) == 2 and not isinstance(grid, Scattered) and not np.ptp(grid.phi0)


def _axis_order(kind: str, labels: Floats, wanted: Floats) -> Integers | None:
    """Return where each of the grid's latitudes or longitudes is among the labels, if all are there."""
    tolerance = rounding_tolerance(labels) if kind == "latitude" else longitude_tolerance(labels)
    return _matching(labels[:, None], wanted[:, None], tolerance[:, None])


def with_indexes_named(array: Any, problem: Problem) -> Any:
    """Give a standard name to any unrecognised index that holds the grid's latitudes or longitudes."""
    if not (is_labelled(array) and _has_columns(problem)):
        return array
    for kind in _NAMES:
        if kind in (coordinates := geographic_coordinates(array)):
            continue
        located = {dimension for coordinate in coordinates.values() for dimension in coordinate.dims}
        for dimension in array.dims[-2:]:
            if dimension in located or dimension not in array.indexes:
                continue
            index, wanted = array[dimension], _grid_degrees(problem, ())[kind].reshape(-1)
            if index.dtype.kind not in "iuf" or index.size != wanted.size or index.size < 2:
                continue
            is_count = index.dtype.kind in "iu" and index.data[0] in (0, 1) and (np.diff(index) == 1).all()
            if not is_count and _axis_order(kind, _degrees(index), wanted) is not None:
                array = array.assign_coords({dimension: index.variable.copy()})
                array[dimension].attrs["standard_name"] = kind
                break
    return array


def _dimension(array: DataArray, kind: str, coordinates: dict[str, DataArray]) -> Hashable | None:
    """Return the dimension along which this kind of coordinate runs, or failing that, the one of its name."""
    if kind in coordinates:
        return coordinates[kind].dims[0]
    return next((dimension for dimension in array.dims if _NAMES[kind].fullmatch(str(dimension))), None)


def _by_rows_and_columns(
    name: str,
    array: DataArray,
    coordinates: dict[str, DataArray],
    expected: dict[str, Floats],
    exact_size: bool,
) -> DataArray:
    """Return the array with the grid's rows and columns as its last two axes."""
    axes = {kind: _dimension(array, kind, coordinates) for kind in _NAMES}
    unnamed = [dimension for dimension in array.dims if dimension not in axes.values()]
    if all(axis is None for axis in axes.values()):
        return array
    for kind, axis in axes.items():
        if axis is not None:
            continue
        if unnamed and array.sizes[unnamed[-1]] in (1, expected[kind].size):
            axes[kind] = unnamed[-1]
        elif exact_size:
            return array  # The check of its shape will refuse it.
        else:
            axes[kind] = kind
            array = array.expand_dims(kind)
    if array.dims[-2:] != tuple(axes.values()):
        array = array.transpose(..., *axes.values())

    for kind, coordinate in coordinates.items():
        labels, wanted = _degrees(coordinate), expected[kind].reshape(-1)
        same_size = len(labels) == len(wanted)
        if same_size and _are_close(labels, wanted, TOLERANCE):
            continue
        order = None
        if same_size or (len(labels) > len(wanted) and not exact_size):
            order = _axis_order(kind, labels, wanted)
        if order is None:
            raise _other_points(name, kind, labels, wanted)
        if not np.array_equal(order, np.arange(len(labels))):
            array = array.isel({axes[kind]: order})
    return array


def _reordered(array: DataArray, dimensions: list[Hashable], order: Any, shape: tuple[int, ...]) -> DataArray:
    """Flatten `dimensions`, take the points in `order`, and give them `shape` as the last axes."""
    array = array.transpose(..., *dimensions)
    batch = array.shape[: -len(dimensions)]
    values = array.data.reshape(*batch, math.prod(shape))[..., order].reshape(*batch, *shape)
    point_axes = [f"point_axis_{axis}" for axis in range(len(shape))]
    return sys.modules["xarray"].DataArray(values, dims=[*array.dims[: len(batch)], *point_axes])


def _point_by_point(
    name: str,
    array: DataArray,
    coordinates: dict[str, DataArray],
    expected: dict[str, Floats],
    shape: tuple[int, ...],
) -> DataArray:
    """Return the array with the grid's points on its last axes, where each point has its own labels."""
    used = {dimension for coordinate in coordinates.values() for dimension in coordinate.dims}
    sizes = {dimension: size for dimension, size in array.sizes.items() if dimension in used}
    count = math.prod(shape)
    if math.prod(sizes.values()) != count or len(sizes) > max(2, len(shape)) or not count:
        return array  # These label the batch, or else the check of the array's shape will refuse it.
    labels = np.column_stack(
        [_degrees(coordinate.variable.set_dims(sizes)).reshape(-1) for coordinate in coordinates.values()]
    )
    wanted = np.column_stack([np.broadcast_to(expected[kind], shape).reshape(-1) for kind in coordinates])
    order = None
    if not _are_close(labels, wanted, TOLERANCE):
        tolerance = rounding_tolerance(labels, step=180 / math.sqrt(count))
        if not _are_close(labels, wanted, tolerance):
            order = _matching(labels, wanted, tolerance)
            if order is None:
                latitudes_match = _matching(labels[:, :1], wanted[:, :1], tolerance[:, :1]) is not None
                column = -1 if latitudes_match else 0
                raise _other_points(name, list(coordinates)[column], labels[:, column], wanted[:, column])
    axes_are_last = array.dims[-len(shape) :] == tuple(sizes) and array.shape[-len(shape) :] == shape
    if order is None and axes_are_last:
        return array
    return _reordered(array, list(sizes), slice(None) if order is None else order, shape)


def pixel_numbers(array: DataArray) -> DataArray | None:
    """Return the coordinate that holds each pixel's number in HEALPix, if there is one."""
    found = (array[name] for name in _HEALPIX_INDICES if name in array.coords)
    return next((index for index in found if index.ndim == 1 and index.dtype.kind in "iu"), None)


def _check_healpix_order(name: str, array: DataArray, problem: Problem) -> None:
    for attributes in array.attrs, *(variable.attrs for variable in array.coords.variables.values()):
        for order in (str(attributes.get(key)).lower() for key in _HEALPIX_ORDERS):
            if order in ("nest", "nested", "ring") and (order != "ring") != problem.nest:
                raise ValueError(
                    f"{name} is labelled as in {order} order, so it needs nest={not problem.nest}"
                )


def _by_healpix_index(array: DataArray, problem: Problem) -> DataArray:
    """Return the array sorted by its pixels' numbers, if it has them."""
    if (index := pixel_numbers(array)) is None or index.shape != problem.grid.shape:
        return array
    numbers = np.asarray(index)
    if index.dims == array.dims[-1:] and (numbers[1:] >= numbers[:-1]).all():
        return array
    return _reordered(array, list(index.dims), np.argsort(numbers), index.shape)


def in_grid_order(
    name: str, array: Any, problem: Problem, positions: Sequence[Floats] = (), exact_size: bool = True
) -> Any:
    """Return a DataArray, or a list of them, with the grid's points in the grid's order on the last axes.

    The result is `array` itself if it has no labels or nothing had to move. `positions` are θ and φ of
    scattered points that are a call's operands. Without `exact_size`, the array may lack an axis, or have
    more rows or columns than the grid.
    """
    if isinstance(array, list | tuple) and array and not np.isscalar(array[0]):
        items = [in_grid_order(name, item, problem, positions, exact_size) for item in array]
        return array if all(map(operator.is_, items, array)) else items
    if not is_labelled(array):
        return array
    ordered = _points_in_order(name, array, problem, positions, exact_size)
    if problem.components and exact_size and ordered.ndim > len(problem.grid.shape):
        _check_components(name, array, ordered.dims[: -len(problem.grid.shape)])
    return ordered


def _check_components(name: str, array: DataArray, other_axes: tuple[Hashable, ...]) -> None:
    """Refuse times or levels in the place of a spin field's components. Two of them would fit its shape."""
    dimension = other_axes[-1]
    is_dates = dimension in array.coords and array[dimension].dtype.kind in "mM"
    if is_dates or _SERIES.fullmatch(str(dimension)):
        grid_axes = ", ".join(repr(axis) for axis in array.dims if axis not in other_axes)
        raise ValueError(
            f"{name} must have the field's two components on the last axis before the grid's; got "
            f"{dimension!r} there. Join them as in "
            f"xarray.concat([u, v], 'part').transpose(..., 'part', {grid_axes})"
        )


def _points_in_order(
    name: str, array: DataArray, problem: Problem, positions: Sequence[Floats], exact_size: bool
) -> DataArray:
    grid = problem.grid
    named = with_indexes_named(array, problem)
    coordinates = geographic_coordinates(named)
    if grid.nside:
        _check_healpix_order(name, array, problem)
        if len(coordinates) < 2:
            return _by_healpix_index(array, problem)
    dimensions = [dimension for coordinate in coordinates.values() for dimension in coordinate.dims]
    lie_along_axes = len(set(dimensions)) == len(dimensions) == len(coordinates)
    if lie_along_axes and _has_columns(problem):
        ordered = _by_rows_and_columns(
            name, named, coordinates, _grid_degrees(problem, positions), exact_size
        )
        return array if ordered is named else ordered
    if not coordinates:
        return array
    return _point_by_point(name, array, coordinates, _grid_degrees(problem, positions), grid.shape)
