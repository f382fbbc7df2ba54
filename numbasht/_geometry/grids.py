"""Grids as immutable values: what every grid of rings offers, a table of any rings, and HEALPix."""

from __future__ import annotations

import bisect
import hashlib
import math
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from numbasht._checks import MAX_GRID_SIDE, MAX_NSIDE, MAX_RINGS, integer
from numbasht._geometry.gauss import gauss_legendre
from numbasht._geometry.latitudes import cell_areas
from numbasht._geometry.ring_weights import ring_weights
from numbasht._geometry.rings import Colatitudes, Floats, Integers, Quadrature


@dataclass(frozen=True)
class RingGrid:
    """Rings of equally spaced pixels, with a quadrature.

    The fields identify the grid, and so does its `repr`. The arrays that describe its rings are worked out
    only when they are needed.
    """

    sampling: str
    shape: tuple[int, ...]
    _: KW_ONLY
    westward: bool = False  # Whether longitude falls along a ring.

    exact = False  # Whether analysis inverts synthesis, so that `iter` changes nothing.

    @property
    def nside(self) -> int | None:
        return None

    @property
    def is_healpix(self) -> bool:
        """Whether the pixels are HEALPix's, on all of its rings or on some."""
        return self.nside is not None

    @property
    def description(self) -> dict[str, Any]:
        """The plain data from which `samplings.described` makes this grid. Pickles and tokens hold them."""
        raise NotImplementedError

    @cached_property
    def rings(self) -> Colatitudes:
        raise NotImplementedError

    @cached_property
    def lengths(self) -> Integers:
        """The number of pixels in each ring."""
        raise NotImplementedError

    @cached_property
    def phi0(self) -> Floats:
        """The longitude of each ring's first pixel."""
        return np.zeros(len(self.lengths))

    @cached_property
    def weights(self) -> Floats | None:
        """The weight of one pixel on each ring, in the sum that stands for an integral."""
        return None

    @property
    def phases(self) -> Floats:
        """Each ring's φ₀, measured in the direction in which its pixels run."""
        return -self.phi0 if self.westward else self.phi0

    @cached_property
    def shifted(self) -> Integers:
        """1 for each ring that starts half a step from longitude 0, which costs the ring FFTs nothing."""
        return (self.phases == np.pi / self.lengths).astype(np.int64)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        """The number of pixels in the array that the ring FFTs write."""
        return self.size

    @cached_property
    def offsets(self) -> Integers:
        """The index at which each ring starts in the array that the ring FFTs write."""
        return np.cumsum(self.lengths) - self.lengths

    @property
    def thetas(self) -> Floats:
        return np.arctan2(self.rings.sin, self.rings.cos)

    def largest_band_limit(self, mmax: int, spin: int = 0, refined: bool = False) -> int | None:
        """Return the largest L at which analysis of the orders up to `mmax` gives a field's coefficients.

        `refined` says that `iter` follows. The result is None if analysis is only a weighted sum, which is
        defined at any L.
        """
        return None

    def quadrature(self, L: int) -> Quadrature:
        assert self.weights is not None
        return Quadrature(self.rings, self.weights)


# On a ring, the harmonics of degree l die away above the order l sin θ, over the width of an Airy function.
# A ring is short if orders this many widths further on alias. The octahedral grid's error is then 1e-3.
_SHORT_RING_WIDTHS = 1.0
_SHORT_RING_AREA = 0.02  # Classic reduced grids have a few short rings near the poles, with no harm.
_HOPELESS_RING_WIDTHS = -1.5  # Once these orders alias on any ring, `iter` stalls.
_HOPELESS_HALF_WAVES = 3  # It also stalls once this many half waves fit between two rings.


@dataclass(frozen=True)
class Tabulated(RingGrid):
    """Any rings, as a table whose columns are cos θ, sin θ, length, φ₀ and, optionally, a pixel's weight.

    `band_limit` is the largest L for which the weights were made to be exact in θ, if they were.
    """

    digest: str
    rows: Floats = field(compare=False, repr=False)
    band_limit: int | None = None

    @classmethod
    def of(cls, rings: Any, flat: bool = True, westward: bool = False, band_limit: Any = None) -> Tabulated:
        """Check and copy a table. A map on it has one axis if `flat`, and else one row for each ring."""
        rows = np.array(rings, float) + 0.0  # Adding zero removes -0.0, so equal tables have equal bytes.
        cos, sin, lengths = rows.T[:3]
        on_sphere = (sin >= 0) & (abs(cos**2 + sin**2 - 1) < 1e-14)
        are_whole = np.array_equal(lengths, lengths.clip(1, MAX_GRID_SIDE).round())
        if not (rows.shape[1] in (4, 5) and np.isfinite(rows).all() and on_sphere.all() and are_whole):
            raise ValueError("each ring must have cos θ, sin θ, a whole number of pixels, φ₀ and any weight")
        if len(rows) > MAX_RINGS or not (flat or np.ptp(lengths) == 0):
            raise ValueError(f"a grid must have at most {MAX_RINGS} rings, of one length unless it is flat")
        if band_limit is not None:
            band_limit = integer("band_limit", band_limit, 1, len(rows))
        shape = (int(lengths.sum()),) if flat else (len(rows), int(lengths[0]))
        digest = hashlib.sha256(repr(rows.shape).encode() + rows.tobytes()).hexdigest()
        return cls("rings", shape, digest, rows, band_limit, westward=westward)

    @property
    def description(self) -> dict[str, Any]:
        # This is not kept, as its Python floats take five times the table's memory.
        fields = {
            "kind": self.sampling,
            "rings": self.rows.tolist(),
            "flat": len(self.shape) == 1,
            "westward": self.westward,
        }
        return fields if self.band_limit is None else fields | {"band_limit": self.band_limit}

    @cached_property
    def rings(self) -> Colatitudes:
        cos, sin, *traits = self.rows.T
        return Colatitudes(cos, sin, tuple(traits))

    @cached_property
    def lengths(self) -> Integers:
        return self.rows[:, 2].astype(np.int64)

    @cached_property
    def phi0(self) -> Floats:
        return self.rows[:, 3]

    @cached_property
    def weights(self) -> Floats | None:
        return self.rows[:, 4] if self.rows.shape[1] == 5 else None

    @cached_property
    def is_healpix(self) -> bool:
        if self.weights is None or not self.weights[0] >= np.pi / (3 * MAX_NSIDE**2):
            return False
        nside = max(1, round(math.sqrt(np.pi / (3 * self.weights[0]))))
        whole = Healpix("healpix", (12 * nside**2,))
        return bool(
            np.isin(self.weights, whole.weights).all() and np.isin(self.rings.cos, whole.rings.cos).all()
        )

    @cached_property
    def _is_gaussian(self) -> bool:
        """Whether the rings and their weights are Gauss's, whatever their lengths and their order."""
        if self.weights is None or len(self.rows) > MAX_GRID_SIDE:
            return False
        cos, _, weights = gauss_legendre(len(self.rows))
        from_north = np.argsort(self.thetas)
        ring_areas = (self.weights * self.lengths)[from_north]
        return np.allclose(self.rings.cos[from_north], cos, rtol=0, atol=1e-12) and np.allclose(
            ring_areas, 2 * np.pi * weights, rtol=1e-9, atol=0
        )

    def _largest_in_theta(self, refined: bool) -> int | None:
        if self.band_limit is None:
            return len(self.rows) if self._is_gaussian else None
        if not refined:
            return self.band_limit
        theta = np.sort(self.thetas)
        widest_step = np.diff(np.r_[-theta[0], theta, 2 * np.pi - theta[-1]]).max()
        return max(self.band_limit, min(len(theta), int(_HOPELESS_HALF_WAVES * np.pi / widest_step)))

    def _are_too_short(self, L: int, mmax: int, spin: int, refined: bool) -> bool:
        """Return whether the rings have too few pixels to keep the orders of this band limit apart."""
        assert self.weights is not None
        highest_order = min(mmax, L - 1)
        cos, sin = abs(self.rings.cos), self.rings.sin
        width = np.cbrt((L - 1) * sin * cos**2)
        # Spin moves the harmonics towards the poles. The margin of one width has room for spins up to 2.
        last_order = (L - 1) * sin + max(abs(spin) - 2, 0) * cos

        def aliases(widths: float) -> Any:
            return 2 * np.minimum(last_order + widths * width, highest_order) >= self.lengths

        if 2 * highest_order >= self.lengths.max() or aliases(_HOPELESS_RING_WIDTHS).any():
            return True
        short_area = (self.weights * self.lengths)[aliases(_SHORT_RING_WIDTHS)].sum()
        return not refined and bool(short_area > _SHORT_RING_AREA * 4 * np.pi)

    def largest_band_limit(self, mmax: int, spin: int = 0, refined: bool = False) -> int | None:
        if (in_theta := self._largest_in_theta(refined)) is None:
            return None
        band_limits = range(1, in_theta + 1)
        return bisect.bisect_left(
            band_limits, True, key=lambda L: self._are_too_short(L, mmax, spin, refined)
        )

    def quadrature(self, L: int) -> Quadrature:
        """Return the table's weights, or the cells' areas where `iter` converges faster with those.

        That is so past the `band_limit`, if exactness took the weights far from the areas.
        """
        assert self.weights is not None
        if self.band_limit is not None and self.band_limit < L:
            theta = self.thetas
            areas = np.empty_like(theta)
            areas[np.argsort(theta)] = cell_areas(np.sort(theta))
            areas *= 2 * np.pi / self.lengths
            if abs(self.weights / areas - 1).max() > 0.5:
                # Mirror images share their work, and so must have the same weight to the last bit.
                partners = self.rings.partners
                return Quadrature(self.rings, np.where(partners < 0, areas, (areas + areas[partners]) / 2))
        return Quadrature(self.rings, self.weights)


@dataclass(frozen=True)
class Healpix(RingGrid):
    weighted: bool = False  # Whether analysis takes ring weights, as healpy's `use_weights` asks.

    @property
    def nside(self) -> int:
        return round(math.sqrt(self.size // 12))

    @property
    def description(self) -> dict[str, Any]:
        return {"kind": self.sampling, "nside": self.nside}

    @property
    def _from_pole(self) -> Integers:
        """Each ring's number, counted from 1 at the nearer pole."""
        ring = np.arange(1, 4 * self.nside)
        return np.minimum(ring, ring[::-1])

    @cached_property
    def rings(self) -> Colatitudes:
        nside = self.nside
        ring = self._from_pole
        # cos θ is the ratio of two whole numbers, so neither it nor sin θ suffers cancellation.
        denominator = np.where(ring < nside, 3 * nside * nside, 3 * nside)
        numerator = np.where(ring < nside, denominator - ring * ring, 4 * nside - 2 * ring)
        sin = np.sqrt((denominator - numerator) * (denominator + numerator)) / denominator
        hemisphere = np.sign(2 * nside - np.arange(1, 4 * nside))
        return Colatitudes(hemisphere * numerator / denominator, sin)

    @cached_property
    def lengths(self) -> Integers:
        return 4 * np.minimum(self._from_pole, self.nside)

    @cached_property
    def phi0(self) -> Floats:
        into_belt = self._from_pole - self.nside
        return np.where((into_belt < 0) | (into_belt % 2 == 0), np.pi / self.lengths, 0.0)

    @cached_property
    def weights(self) -> Floats:
        factors = ring_weights(self.rings.cos, self.lengths) if self.weighted else np.ones(len(self.rings))
        return 4 * np.pi / self.size * factors
