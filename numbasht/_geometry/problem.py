"""What a transform is asked to do, and the shapes of the arrays on either side."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numbasht._checks import MAX_GRID_SIDE, MAX_L, MAX_NSIDE, choice, flag, integer
from numbasht._geometry.grids import Grid, WeightedHealpix, make_grid, map_shape, sampling_name


@dataclass(frozen=True)
class Space:
    """The arrays on one side of an operator, leading batch axes apart."""

    name: str  # of the argument, for messages
    shape: tuple[int, ...]
    is_complex: bool
    origin: str = ""  # what fixes the shape, for messages

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def parts(self) -> int:
        """The number of real numbers."""
        return self.size * (1 + self.is_complex)


@dataclass(frozen=True)
class Problem:
    """Checked parameters. `real` means one real map, so that orders m < 0 follow from m > 0."""

    L: int
    spin: int
    sampling: str
    nside: int | None
    shape: tuple[int, int] | None
    real: bool
    L_lower: int
    mmax: int
    packed: bool
    nest: bool
    spin_count: int = 1
    ring_weights: bool = False

    @cached_property
    def grid(self) -> Grid:
        if self.ring_weights and self.nside:
            return WeightedHealpix(self.nside)
        return make_grid(self.sampling, self.L, self.nside, self.shape)

    @property
    def signs(self) -> int:
        """The channels of one map: m >= 0, and unless it is real, m <= 0 as well."""
        return 1 if self.real else 2

    @property
    def components(self) -> tuple[int, ...]:
        """The axis that holds E and B, or Q and U, if there is one."""
        return (2,) if self.packed and self.spin else ()

    @property
    def spins(self) -> tuple[int, ...]:
        """Those that the maps of a batch take in turn."""
        return tuple(range(self.spin, self.spin - self.spin_count, -1))

    @cached_property
    def maps(self) -> Space:
        shape = self.components + map_shape(self.sampling, self.L, self.nside, self.shape)
        size = f"nside={self.nside}" if self.nside else f"shape={self.shape}" if self.shape else f"L={self.L}"
        return Space("f", shape, not (self.real or self.packed), f"sampling {self.sampling} with {size}")

    @cached_property
    def coefficients(self) -> Space:
        if not self.packed:
            return Space("flm", (self.L, 2 * self.L - 1), True, f"L={self.L}")
        size = (self.mmax + 1) * (2 * self.L - self.mmax) // 2
        return Space(
            "flm", (*self.components, size), True, f"the packed layout with L={self.L}, mmax={self.mmax}"
        )

    def check_analysis(self) -> None:
        largest = self.grid.largest_band_limit(self.mmax)
        if largest is not None and largest < self.L:
            raise ValueError(
                f"L must be at most {largest} to analyse a {self.sampling} grid of shape {self.grid.shape}; "
                f"got {self.L}"
            )


def _grid_shape(shape: Any) -> tuple[int, int] | None:
    if shape is None:
        return None
    try:
        ntheta, nphi = shape
    except (TypeError, ValueError):
        raise TypeError(f"shape must be a pair (ntheta, nphi); got {shape!r}") from None
    return integer("shape[0]", ntheta, 1, MAX_GRID_SIDE), integer("shape[1]", nphi, 1, MAX_GRID_SIDE)


def make_problem(
    L: Any,
    spin: Any = 0,
    nside: Any = None,
    sampling: Any = "mw",
    reality: Any = False,
    *,
    L_lower: Any = 0,
    nest: Any = False,
    shape: Any = None,
    layout: Any = "2d",
    mmax: Any = None,
) -> Problem:
    L, spin, sampling = integer("L", L, 1, MAX_L), integer("spin", spin), sampling_name(sampling)
    if abs(spin) >= L:
        raise ValueError(f"abs(spin) must be less than L={L}; got spin={spin}")
    packed, reality = choice("layout", layout, ("2d", "packed")) == "packed", flag("reality", reality)
    if packed and spin < 0:
        raise ValueError(f"spin must be at least 0 for the packed layout; got {spin}")
    if reality and spin and not packed:
        raise ValueError(f"reality=True needs spin 0, as a spin field is complex; got spin={spin}")
    nside = None if nside is None else integer("nside", nside, 0, MAX_NSIDE)
    shape = _grid_shape(shape)
    on_healpix = len(map_shape(sampling, L, nside, shape)) == 1
    nside = integer("nside", nside, 1) if on_healpix else None
    nest = flag("nest", nest)
    if nest and (nside is None or nside & (nside - 1)):
        raise ValueError(
            f"nest=True needs HEALPix with nside a power of 2; got {sampling} with nside={nside}"
        )
    mmax = L - 1 if mmax is None else integer("mmax", mmax, 0, L - 1)
    real = spin == 0 if packed else reality
    return Problem(
        L, spin, sampling, nside, shape, real, integer("L_lower", L_lower, 0, L - 1), mmax, packed, nest
    )
