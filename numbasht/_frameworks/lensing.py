"""The derivatives of lensing with respect to the deflection, in array code that any framework can trace.

Let the deflection d, of length α, change by δd. In the frame that is transported along the geodesic, the
geodesic's end moves by δd along d, and by (sin α / α) δd across it. The frame itself rotates by the area that
the geodesic sweeps out, which is (1 - cos α) / α² times d × δd. So the change of a lensed field is

    (the shift of the end) · (the field's gradient) + (the area) (the field's change under a rotation)

The gradients are lensed fields too, with the spin raised or lowered by one. Nothing here is singular at a
pole, and the same rule gives derivatives of any order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from numbasht._arrays.namespace import Array, namespace
from numbasht._operators.lensing import Lensing
from numbasht._runtime.call import Call

_SERIES_BELOW = 1e-3  # in α², where four terms reach rounding, and the closed forms start to lose digits


def _mixing_matrices(operator: Lensing) -> NDArray[np.float64]:
    """Return ``[southward gradient, eastward gradient or rotation, map, map of operator.sloped]``."""
    (sloped,) = operator.sloped
    first_column = {}
    columns = 0
    for field in sloped.fields:
        first_column[field] = columns
        columns += field.parts

    blocks = []
    for field in operator.fields:
        # Each block is a sum of terms: three complex factors, times a lensed scalar or a lensed Q + iU.
        spin = field.spins[-1]
        terms = [(field.raised, np.array([1, -1j, 0]))]
        if spin:
            terms = [(field.raised, np.array([-0.5, 0.5j, 0])), (field, np.array([0, 0, 1j * spin]))]
            # At spin 0 the two scalars make up -(E + iB).
            weights = (-1, -1j) if spin == 1 else (1,)
            for lowered, weight in zip(field.lowered, weights, strict=False):
                terms.append((lowered, weight * np.array([0.5, 0.5j, 0])))
        block = np.zeros((3, columns), complex)
        for term, factors in terms:
            for part in range(term.parts if term in first_column else 0):
                block[:, first_column[term] + part] = factors * 1j**part
        blocks += [block.real, block.imag][: field.parts]
    return np.stack(blocks, axis=1)


def _mixed(matrix: NDArray[np.float64], maps: Array) -> Array:
    """Multiply ``maps[..., map, pixel]`` by a sparse matrix. A framework's own product may round to TF32."""
    rows = []
    for row in matrix.tolist():
        terms = [factor * maps[..., column, :] for column, factor in enumerate(row) if factor]
        rows.append(sum(terms[1:], terms[0]) if terms else 0 * maps[..., 0, :])
    return namespace(maps).stack(rows, -2)


def _deflection(
    call: Call, run: Callable[..., Array], dlm: Array, positions: Sequence[Array]
) -> tuple[Array, Array]:
    """Return the southward and the eastward components, each as ``[..., 1, pixel]``."""
    assert isinstance(call.operator, Lensing)
    field = run(replace(call, operator=call.operator.deflection), dlm, *positions)
    field = field.reshape(*dlm.shape[:-2], 2, call.operator.problem.grid.size)
    return field[..., :1, :], field[..., 1:, :]


def _geodesic_factors(south: Array, east: Array) -> tuple[Array, Array, Array]:
    """Return sin α / α, (1 - sin α / α) / α² and (1 - cos α) / α², in forms that are smooth at α = 0."""
    xp = namespace(south)
    square = south * south + east * east
    is_short = square < _SERIES_BELOW
    length = xp.sqrt(xp.where(is_short, 1.0, square))
    excess_series = 1 / 6 - square * (1 / 120 - square * (1 / 5040 - square / 362880))
    versine_series = 1 / 2 - square * (1 / 24 - square * (1 / 720 - square / 40320))
    excess = xp.where(is_short, excess_series, (length - xp.sin(length)) / length**3)
    versine = xp.where(is_short, versine_series, (1 - xp.cos(length)) / length**2)
    return 1 - square * excess, excess, versine


def change_with_deflection(
    call: Call, run: Callable[..., Array], arrays: Sequence[Array], change: Array
) -> Array:
    """Return what a small `change` of dlm adds to the result of ``run(call, *arrays)``."""
    operator = call.operator
    assert isinstance(operator, Lensing)
    source, dlm, *positions = arrays
    south, east = _deflection(call, run, dlm, positions)
    south_change, east_change = _deflection(call, run, change, positions)
    sinc, excess, versine = _geodesic_factors(south, east)
    lengthening = excess * (south * south_change + east * east_change)
    motions = (
        sinc * south_change + lengthening * south,
        sinc * east_change + lengthening * east,
        versine * (south * east_change - east * south_change),
    )

    sloped = replace(call, operator=operator.sloped[0])
    pairs = zip(_mixing_matrices(operator), motions, strict=True)
    if operator.adjoint:
        return run(
            sloped, sum(_mixed(matrix.T, motion * source) for matrix, motion in pairs), dlm, *positions
        )
    gradients = run(sloped, *arrays)
    return sum(motion * _mixed(matrix, gradients) for matrix, motion in pairs)


def deflection_gradient(
    call: Call, run: Callable[..., Array], arrays: Sequence[Array], cotangent: Array
) -> Array:
    """Return the gradient with respect to dlm. Only PyTorch needs it, as JAX transposes the change."""
    operator = call.operator
    assert isinstance(operator, Lensing)
    source, dlm, *positions = arrays
    alm, maps = (cotangent, source) if operator.adjoint else (source, cotangent)
    gradients = run(replace(call, operator=replace(operator.sloped[0], adjoint=False)), alm, dlm, *positions)
    south, east = _deflection(call, run, dlm, positions)
    to_south, to_east, to_rotation = (
        (maps * _mixed(matrix, gradients)).sum(-2)[..., None, :].sum_to_size(south.shape)
        for matrix in _mixing_matrices(operator)
    )

    sinc, excess, versine = _geodesic_factors(south, east)
    lengthening = excess * (south * to_south + east * to_east)
    components = (
        sinc * to_south + lengthening * south - versine * east * to_rotation,
        sinc * to_east + lengthening * east + versine * south * to_rotation,
    )
    field = namespace(south).concatenate(components, axis=-2)
    field = field.reshape(*dlm.shape[:-2], *operator.deflection.target.shape)
    return run(replace(call, operator=operator.deflection.transposed), field, *positions)
