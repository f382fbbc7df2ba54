"""What least squares minimises: Σ weights |f - inverse(flm)|² + Σ |flm|² / prior[l]."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbasht._arrays.namespace import Array
from numbasht._checks import has_complex_dtype
from numbasht._geometry.rings import Floats


def _check(name: str, values: Array, shape: tuple[int, ...], meaning: str) -> None:
    if has_complex_dtype(values):
        raise TypeError(f"{name} must be real; got dtype {values.dtype}")
    own = tuple(values.shape)
    if len(own) > len(shape) or any(a not in (1, b) for a, b in zip(own[::-1], shape[::-1], strict=False)):
        raise ValueError(f"{name} must broadcast to {shape}, {meaning}; got shape {own}")
    if 0 not in own and not values.min() >= 0:
        raise ValueError(f"{name} must not be negative or NaN; got {float(values.min())}")


def check_weights(weights: Array, shape: tuple[int, ...]) -> None:
    _check("weights", weights, shape, "the shape of the maps")
    if 0 not in weights.shape and not math.isfinite(weights.max()):
        raise ValueError("weights must be finite; got inf")


def check_prior(prior: Array, shape: tuple[int, ...]) -> None:
    _check("prior", prior, shape, f"whose last axis is the L={shape[-1]} degrees")


class Objective(NamedTuple):
    """Host arrays, each broadcast to have the axes of `batch` first."""

    batch: tuple[int, ...] = ()
    weights: NDArray[Any] | None = None
    masked: NDArray[np.bool_] | None = None
    prior: NDArray[Any] | None = None

    def _rows(self, array: NDArray[Any], maps: range) -> Floats:
        """A copy."""
        return np.asarray(array[None][np.unravel_index(maps, (1, *self.batch))], float, "C")

    def of_maps(self, maps: range) -> tuple[Floats | None, Floats | None]:
        """The roots of the weights `[map, pixel]`, and the prior `[map, component, l]`.

        Each map's objective is divided by its largest weight, so that their unit cannot overflow a sum.
        """
        roots, largest = None, np.ones((len(maps), 1))
        if self.weights is not None:
            weights = self._rows(self.weights, maps).reshape(len(maps), -1)
            if self.masked is not None:
                weights *= 1 - self._rows(self.masked, maps).reshape(weights.shape)
            largest = weights.max(axis=1, keepdims=True)
            largest[largest == 0] = 1
            roots = np.sqrt(np.divide(weights, largest, out=weights), out=weights)
        if self.prior is None:
            return roots, None
        return roots, self._rows(self.prior, maps).reshape(len(maps), -1, self.prior.shape[-1]) * largest[
            ..., None
        ]


def preconditioner(prior: Floats, total_weight: Floats) -> tuple[Floats, Floats]:
    """The scales of flm = scale * x, and the dampings, with which the prior's term is |damping * x|².

    A degree's |sYlm|² average 1 / 4π at every point. So wherever the pixels lie, the diagonal of the normal
    matrix averages total_weight / 4π + 1 / prior over each degree, and these scales make that 1.
    """
    density = total_weight[:, None, None] / (4 * np.pi)
    diagonal = density + 1 / prior
    scales, dampings = diagonal**-0.5, (1 + density * prior) ** -0.5
    return np.where(diagonal > 0, scales, 0), np.where(
        diagonal > 0, dampings, 0
    )  # 0 with no data and no prior
