"""The public `Grid`, which wraps the geometry of a map's points and says how a call names them."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any

import numpy as np

from numbasht._arrays.memory import is_instance
from numbasht._checks import flag
from numbasht._frameworks.dispatch import is_concrete
from numbasht._geometry.grids import RingGrid
from numbasht._geometry.points import Positions, Scattered
from numbasht._geometry.rings import Floats
from numbasht._geometry.samplings import described
from numbasht._runtime.coordinates import by_pixel, longitudes


def _read_only(compute: Callable[[Grid], Floats | None]) -> Any:
    """Make a property whose array cannot be written to."""

    @wraps(compute)
    def view(grid: Grid) -> Floats | None:
        values = compute(grid)
        return None if values is None else np.broadcast_to(values, values.shape)

    return property(view)


def needs_split(array: Any) -> bool:
    """Return whether the array's library would round positions to single precision."""
    return is_instance(array, "jax", "Array") and not sys.modules["jax"].config.jax_enable_x64


def in_two_parts(angles: Any) -> Any:
    """Return each angle as a complex64 whose two parts add up to it, which keeps its digits under JAX."""
    if not isinstance(angles, np.ndarray):
        return sys.modules["jax"].lax.complex(angles.astype(np.float32), np.float32(0))
    high = angles.astype(np.float32)
    return high + 1j * (angles - high).astype(np.float32)


class Grid:
    """The points of a map. The functions of `numbasht.grids` make one, as does `Plan.grid`.

    Grids never change, are equal if their contents are, and can be hashed and pickled.

    Examples
    --------
    >>> import numpy as np, numbasht
    >>> grid = numbasht.grids.latlon([90, 45, 0, -45, -90], np.arange(0, 360, 45))
    >>> print(grid, (grid.weights * np.cos(grid.theta) ** 2 * np.ones(grid.shape)).sum().round(6))
    <numbasht.grids.Grid cc (5, 8)> 4.18879
    """

    _geometry: RingGrid
    _nest: bool
    _positions: Positions | None
    # Calls name a grid by its description as JSON. `torch.compile` can tell such texts apart, and a cache of
    # calls that holds one keeps no points alive.
    _text: str
    _free_texts: tuple[str, ...]  # These describe points that a call takes as operands, whole and split.

    def __init__(self, *arguments: Any, **options: Any) -> None:
        raise TypeError("a Grid comes from a function of numbasht.grids, such as rings, latlon or points")

    @classmethod
    def _of(cls, geometry: RingGrid, nest: bool = False, positions: Positions | None = None) -> Grid:
        grid = cls.__new__(cls)
        grid._hold(geometry, nest, positions)
        return grid

    def _hold(self, geometry: RingGrid, nest: bool, positions: Positions | None) -> None:
        free = []
        if isinstance(geometry, Scattered):
            assert positions is not None
            free = [replace(geometry, held=None, split=split) for split in (False, True)]
            # The oversampled rings depend on L, which is no part of a grid.
            geometry = replace(geometry, L=1, held=positions.digest)
        vars(self).update(
            _geometry=geometry,
            _nest=nest,
            _positions=positions,
            _text=json.dumps(geometry.description),
            _free_texts=tuple(json.dumps(variant.description) for variant in free),
        )

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"a Grid cannot be changed; got an assignment to {name}")

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one map."""
        return self._geometry.shape

    @_read_only
    def theta(self) -> Floats:
        """Each value's colatitude in radians, as an array that broadcasts to `shape`."""
        if self._positions:
            return self._positions.theta
        return by_pixel(self._geometry, self._nest, self._geometry.thetas)

    @_read_only
    def phi(self) -> Floats:
        """Each value's longitude in radians, as an array that broadcasts to `shape`."""
        return self._positions.phi if self._positions else longitudes(self._geometry, self._nest)

    @_read_only
    def weights(self) -> Floats | None:
        """Each value's share of an integral in steradians, which broadcasts to `shape`, or None."""
        weights = self._geometry.weights
        return None if weights is None else by_pixel(self._geometry, self._nest, weights)

    def _is_nested(self, nest: Any) -> bool:
        """Return whether maps are in NESTED order, after checking that a caller's `nest` agrees."""
        if flag("nest", nest) and not self._nest:
            raise ValueError(
                "nest must be False unless the grid is grids.healpix(nside, nest=True); got True"
            )
        return self._nest

    def _for(self, array: Any) -> tuple[str, tuple[Floats, ...]]:
        """Return `make_problem`'s `grid` and the operands, for a call on `array`.

        A traced or lazy graph may outlive this grid, so it takes any scattered points as operands.
        """
        if self._positions is None or is_concrete(array):
            return self._text, ()
        theta, phi = self._positions.theta, self._positions.phi
        if needs_split(array):
            return self._free_texts[1], (in_two_parts(theta), in_two_parts(phi))
        return self._free_texts[0], (theta, phi)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Grid) and (self._text, self._nest) == (other._text, other._nest)

    def __hash__(self) -> int:
        return hash((self._text, self._nest))

    def __repr__(self) -> str:
        geometry = self._geometry
        size = f"nside={geometry.nside}{' nested' * self._nest}" if geometry.nside else self.shape
        return f"<numbasht.grids.Grid {geometry.sampling} {size}>"

    def __getstate__(self) -> dict[str, Any]:
        # A pickle holds only plain data, so that any later release can load it.
        state = self._geometry.description | {"nest": self._nest}
        if self._positions:
            del state["held"], state["split"]
            state |= {"theta": self._positions.theta, "phi": self._positions.phi}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = dict(state)
        angles = [np.array(fields.pop(name), float, order="C") for name in ("theta", "phi") if name in fields]
        nest = fields.pop("nest")
        positions = Positions.of(*angles) if angles else None
        self._hold(described(1, **fields), nest, positions)
