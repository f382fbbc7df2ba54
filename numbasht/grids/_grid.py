"""The public `Grid`."""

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
from numbasht._runtime import selection
from numbasht.kernels.arrays import numbers
from numbasht.kernels.healpix import nested


def _read_only(compute: Callable[[Grid], Floats | None]) -> Any:
    @wraps(compute)
    def view(grid: Grid) -> Floats | None:
        values = compute(grid)
        return None if values is None else np.broadcast_to(values, values.shape)

    return property(view)


def _nested(in_ring_order: Floats, nside: int) -> Floats:
    backend, result = (
        selection.make_backend(None, selection.cpu.default_config()),
        np.empty_like(in_ring_order),
    )
    ends = (numbers(backend.upload(each)) for each in (in_ring_order, result))  # which copies nothing
    args = nested.Reordering._make([*ends, nside.bit_length() - 1, 1, False])
    backend.fill_tables([backend.each(nested.reorder, args, (nside * nside, 1, 12))])
    return result


def needs_split(array: Any) -> bool:
    """Whether its library would round positions to single precision."""
    return is_instance(array, "jax", "Array") and not sys.modules["jax"].config.jax_enable_x64


def in_two_parts(angles: Any) -> Any:
    """As a `split` grid's operand."""
    if not isinstance(angles, np.ndarray):
        return sys.modules["jax"].lax.complex(angles.astype(np.float32), np.float32(0))
    high = angles.astype(np.float32)
    return high + 1j * (angles - high).astype(np.float32)


class Grid:
    """Where a map's values lie. The functions of `numbasht.grids` make one, and so does `Plan.grid`.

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
    _text: str  # `torch.compile` can tell texts apart, and a cache of calls keeps no points alive
    _free_texts: tuple[str, ...]

    def __init__(self, *arguments: Any, **options: Any) -> None:
        raise TypeError("a Grid comes from a function of numbasht.grids, such as rings, latlon or points")

    @classmethod
    def _of(cls, geometry: RingGrid, nest: bool = False, positions: Positions | None = None) -> Grid:
        grid = cls.__new__(cls)
        grid._hold(geometry, nest, positions)
        return grid

    def _hold(self, geometry: RingGrid, nest: bool, positions: Positions | None) -> None:
        free = []
        if isinstance(geometry, Scattered):  # its rings depend on L, which is no part of a grid
            assert positions is not None
            free = [replace(geometry, held=None, split=split) for split in (False, True)]
            geometry = replace(geometry, L=1, held=positions.digest)
        text, *free_texts = (json.dumps(each.description) for each in (geometry, *free))
        vars(self).update(
            _geometry=geometry, _nest=nest, _positions=positions, _text=text, _free_texts=tuple(free_texts)
        )

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"a Grid cannot be changed; got an assignment to {name}")

    @property
    def shape(self) -> tuple[int, ...]:
        """That of one map."""
        return self._geometry.shape

    def _by_pixel(self, by_ring: Floats) -> Floats:
        geometry = self._geometry
        if len(self.shape) == 2:
            return by_ring[np.argsort(geometry.offsets), None]
        return self._in_order(np.repeat(by_ring, geometry.lengths))

    def _in_order(self, by_pixel: Floats) -> Floats:
        return _nested(by_pixel, self._geometry.nside or 1) if self._nest else by_pixel

    @_read_only
    def theta(self) -> Floats:
        """Each value's colatitude in radians. It broadcasts to `shape`."""
        return self._positions.theta if self._positions else self._by_pixel(self._geometry.thetas)

    @_read_only
    def phi(self) -> Floats:
        """Each value's longitude in radians. It broadcasts to `shape`."""
        if self._positions:
            return self._positions.phi
        geometry = self._geometry
        turn, phi0, lengths = -2 * np.pi if geometry.westward else 2 * np.pi, geometry.phi0, geometry.lengths
        if len(self.shape) == 2:
            return (phi0[:, None] if np.ptp(phi0) else phi0[0]) + turn * np.arange(lengths[0]) / lengths[0]
        along = np.arange(geometry.size) - np.repeat(geometry.offsets, lengths)
        return self._in_order(np.repeat(phi0, lengths) + turn * along / np.repeat(lengths, lengths))

    @_read_only
    def weights(self) -> Floats | None:
        """Each value's share of an integral, in steradians, or None. It broadcasts to `shape`."""
        weights = self._geometry.weights
        return None if weights is None else self._by_pixel(weights)

    def _is_nested(self, nest: Any) -> bool:
        if flag("nest", nest) and not self._nest:
            raise ValueError(
                "nest must be False unless the grid is grids.healpix(nside, nest=True); got True"
            )
        return self._nest

    def _for(self, array: Any) -> tuple[str, tuple[Floats, ...]]:
        """`make_problem`'s `grid`, and the operands of a call on `array`. A graph holds its own points."""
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
        # Only plain data, so that any later release can load it.
        state = self._geometry.description | {"nest": self._nest}
        if self._positions:
            del state["held"], state["split"]
            state |= {"theta": self._positions.theta, "phi": self._positions.phi}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = dict(state)
        angles = [np.array(fields.pop(name), float, order="C") for name in ("theta", "phi") if name in fields]
        nest = fields.pop("nest")
        self._hold(described(1, **fields), nest, Positions.of(*angles) if angles else None)
