"""Pairs a fit's weights with its maps, where either has an xarray's labels.

`labels.py` then puts each of the two in the grid's order.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable
from typing import Any

import numpy as np

from numbasht._arrays.conversion import host_array
from numbasht._arrays.memory import is_cupy
from numbasht._arrays.namespace import namespace
from numbasht._frameworks.labels import (
    DataArray,
    geographic_coordinates,
    in_grid_order,
    is_labelled,
    pixel_numbers,
    with_indexes_named,
)
from numbasht._geometry.problem import Problem


def _aligned_along(weights: DataArray, f: DataArray, dimension: Hashable) -> DataArray:
    """Return the weights at the maps' labels along a dimension that is no latitude or longitude."""
    labels, wanted = weights.indexes[dimension], f.indexes[dimension]
    if labels.equals(wanted):
        return weights
    if labels.dtype != wanted.dtype and labels.dtype.kind == wanted.dtype.kind == "f":
        labels, wanted = labels.astype(np.float32), wanted.astype(np.float32)
    order = labels.get_indexer(wanted)
    if (order < 0).any():
        raise ValueError(f"weights must have every {dimension} of f; {wanted[order.argmin()]} is missing")
    return weights.isel({dimension: order})


def _with_axes_of(f: DataArray, weights: DataArray) -> DataArray:
    """Return the weights with the maps' axes, and with the maps' coordinates where they have none."""
    of_maps, of_weights = geographic_coordinates(f), geographic_coordinates(weights)
    for kind in of_maps.keys() & of_weights.keys():
        old, new = of_weights[kind].dims, of_maps[kind].dims
        if len(old) == len(new) == 1 and old[0] not in f.dims and new[0] not in weights.dims:
            # The new name may not say what the coordinate is, so a copy keeps that.
            copy = of_weights[kind].variable.to_base_variable()
            weights = weights.assign_coords({f"{kind}_label": copy}).rename({old[0]: new[0]})
    if not {*weights.dims} <= {*f.dims}:
        return weights  # Its batch axes broadcast by position, as NumPy's do.

    of_weights = geographic_coordinates(weights)
    located = {dimension for coordinate in of_weights.values() for dimension in coordinate.dims}
    for dimension in weights.dims:
        if dimension in weights.indexes and dimension in f.indexes and dimension not in located:
            weights = _aligned_along(weights, f, dimension)

    # These names are recognised, and are not those of a dimension, whose coordinate would need an index.
    labels = {f"{kind}_label": coordinate for kind, coordinate in (of_maps | of_weights).items()}
    if (index := pixel_numbers(f)) is not None and index.dims[0] not in located:
        labels[index.name] = index
    sizes = {dimension: weights.sizes.get(dimension, 1) for dimension in f.dims}
    for coordinate in labels.values():
        sizes |= coordinate.sizes
    values = _broadcast(weights.variable.set_dims(f.dims).data, tuple(sizes.values()))
    coords = {key: coordinate.variable.to_base_variable() for key, coordinate in labels.items()}
    return sys.modules["xarray"].DataArray(values, coords, f.dims)


def _broadcast(weights: Any, shape: tuple[int, ...]) -> Any:
    try:
        return namespace(weights).broadcast_to(weights, shape)
    except ValueError:
        raise ValueError(
            f"weights must broadcast to {shape}, the shape of the maps; got {weights.shape}"
        ) from None


def _values(weights: Any) -> Any:
    values = weights.data if is_labelled(weights) else weights
    return values if is_cupy(values) else host_array("weights", values)


def _are_same_weights(first: Any, second: Any) -> bool:
    return bool(namespace(first).allclose(first, second, rtol=1e-12, atol=0, equal_nan=True))


def _check_plain_weights(problem: Problem, f: Any, weights: Any) -> None:
    """Refuse plain weights of maps that had to move, unless moving with them would change nothing."""
    if is_labelled(f):
        values = _values(weights)
        if values.ndim > f.ndim:
            return  # The check of its shape will refuse it.
        labelled = sys.modules["xarray"].DataArray(values, dims=f.dims[-values.ndim :])
        moved = _values(in_grid_order("weights", _with_axes_of(f, labelled), problem, exact_size=False))
        sizes = zip(values.shape[::-1], moved.shape[::-1], strict=False)
        fits = values.ndim <= moved.ndim and all(1 in pair or pair[0] == pair[1] for pair in sizes)
        if fits and _are_same_weights(values, moved):
            return
    raise ValueError(
        "weights must be a DataArray, as the labelled maps in f are not in the grid's order, and a plain "
        "array could be in either. Label weights that lie as f does with f.copy(data=weights), or put f in "
        "the grid's order"
    )


def _check_plain_maps(problem: Problem, f: Any, weights: Any) -> None:
    """Refuse labelled weights that change as they move, if the maps have no such labels to follow."""
    if isinstance(weights, list | tuple) and weights and not np.isscalar(weights[0]):
        for item in weights:
            _check_plain_maps(problem, f, item)
    if isinstance(f, list | tuple) and f and is_labelled(weights):
        return _check_plain_maps(problem, f[0], weights)
    if not is_labelled(weights):
        return
    if is_labelled(f):
        kinds = geographic_coordinates(with_indexes_named(f, problem)).keys()
        if pixel_numbers(f) is not None or (kinds and kinds >= geographic_coordinates(weights).keys()):
            return
        if not geographic_coordinates(weights) and pixel_numbers(weights) is None:
            return
    places = weights.copy(deep=False, data=np.arange(weights.size).reshape(weights.shape))
    order = in_grid_order("weights", places, problem, exact_size=False).data.reshape(-1)
    if (order[1:] >= order[:-1]).all():
        return
    values = _values(weights).reshape(-1)
    if not _are_same_weights(values[order], values[np.sort(order)]):
        raise ValueError(
            "f must be a DataArray with coordinates, as the labelled weights are not in the grid's order, "
            "and plain maps could be in either. Label maps that lie as the weights do with "
            "weights.copy(data=f), or put the weights in the grid's order"
        )


def maps_and_weights_in_grid_order(problem: Problem, f: Any, weights: Any) -> tuple[Any, Any]:
    """Return the arguments of a fit in the grid's order, with weights that broadcast to the maps.

    Labelled weights go with labelled maps by their axes' names and labels, as in xarray. If only one of the
    two has labels and it has to move, the other's order is a guess, which is refused where it matters.
    """
    f, weights = with_indexes_named(f, problem), with_indexes_named(weights, problem)
    maps = in_grid_order("f", f, problem)
    if maps is not f and not is_labelled(weights) and np.ndim(weights):
        _check_plain_weights(problem, f, weights)
        return maps, weights
    _check_plain_maps(problem, f, weights)
    if is_labelled(weights) and is_labelled(f):
        weights = _with_axes_of(f, weights)
    return maps, in_grid_order("weights", weights, problem, exact_size=False)
