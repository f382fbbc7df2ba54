"""Grids as values: any table of rings, and HEALPix."""

from __future__ import annotations

import hashlib
import math
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from numbasht._checks import MAX_GRID_SIDE, MAX_RINGS
from numbasht._geometry.ring_weights import ring_weights
from numbasht._geometry.rings import Colatitudes, Floats, Integers, Quadrature


@dataclass(frozen=True)
class RingGrid:
    """A table of rings of equally spaced pixels, and a quadrature.

    Its fields say which grid it is, and so does its `repr`. The table is only worked out when it is needed.
    """

    sampling: str
    shape: tuple[int, ...]
    _: KW_ONLY
    westward: bool = False  # whether longitude falls along a ring

    exact = False  # whether analysis inverts synthesis, so that iterating changes nothing

    @property
    def nside(self) -> int | None:
        return None

    @property
    def description(self) -> dict[str, Any]:
        """The plain data from which `samplings.described` makes it. Pickles and saved graphs hold them."""
        raise NotImplementedError

    @cached_property
    def rings(self) -> Colatitudes:
        raise NotImplementedError

    @cached_property
    def lengths(self) -> Integers:
        raise NotImplementedError

    @cached_property
    def phi0(self) -> Floats:
        """The longitude of each ring's first pixel."""
        return np.zeros(len(self.lengths))

    @cached_property
    def weights(self) -> Floats | None:
        """Of a pixel on each ring, in the plain sum that stands for an integral."""
        return None

    @property
    def turns(self) -> Floats:
        """φ₀ in the direction in which the pixels run."""
        return -self.phi0 if self.westward else self.phi0

    @cached_property
    def shifted(self) -> Integers:
        """1 where that is half a step, which the ring FFTs allow for at no cost."""
        return (self.turns == np.pi / self.lengths).astype(np.int64)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        """The pixels in the array that the ring FFTs write."""
        return self.size

    @cached_property
    def offsets(self) -> Integers:
        """Where each ring starts in that array."""
        return np.cumsum(self.lengths) - self.lengths

    @property
    def thetas(self) -> Floats:
        return np.arctan2(self.rings.sin, self.rings.cos)

    def largest_band_limit(self, mmax: int) -> int | None:
        """The largest L that analysis of orders up to `mmax` supports, or None if any L will do."""
        return None

    def quadrature(self, L: int) -> Quadrature:
        assert self.weights is not None
        return Quadrature(self.rings, self.weights)


@dataclass(frozen=True)
class Tabulated(RingGrid):
    """Any rings. A row holds one's cos θ, sin θ, length and φ₀, and the weight of a pixel if it has one."""

    digest: str
    rows: Floats = field(compare=False, repr=False)

    @classmethod
    def of(cls, rings: Any, flat: bool = True, westward: bool = False) -> Tabulated:
        rows = np.array(rings, float) + 0.0  # no -0.0, so that equal tables have equal bytes
        cos, sin, lengths = rows.T[:3]
        on_sphere = (sin >= 0) & (abs(cos**2 + sin**2 - 1) < 1e-14)
        whole = np.array_equal(lengths, lengths.clip(1, MAX_GRID_SIDE).round())
        if not (rows.shape[1] in (4, 5) and np.isfinite(rows).all() and on_sphere.all() and whole):
            raise ValueError("each ring must have cos θ, sin θ, a whole number of pixels, φ₀ and any weight")
        if len(rows) > MAX_RINGS or not (flat or np.ptp(lengths) == 0):
            raise ValueError(f"a grid must have at most {MAX_RINGS} rings, of one length unless it is flat")
        shape = (int(lengths.sum()),) if flat else (len(rows), int(lengths[0]))
        digest = hashlib.sha256(repr(rows.shape).encode() + rows.tobytes()).hexdigest()
        return cls("rings", shape, digest, rows, westward=westward)

    @cached_property
    def description(self) -> dict[str, Any]:
        rows, flat = self.rows.tolist(), len(self.shape) == 1
        return {"kind": self.sampling, "rings": rows, "flat": flat, "westward": self.westward}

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


@dataclass(frozen=True)
class Healpix(RingGrid):
    weighted: bool = False  # analysed with ring weights, as healpy's `use_weights` asks

    @property
    def nside(self) -> int:
        return math.isqrt(self.size // 12)

    @property
    def description(self) -> dict[str, Any]:
        return {"kind": self.sampling, "nside": self.nside}

    @property
    def _from_pole(self) -> Integers:
        ring = np.arange(1, 4 * self.nside)
        return np.minimum(ring, ring[::-1])

    @cached_property
    def rings(self) -> Colatitudes:
        nside, i = self.nside, self._from_pole
        # cos θ is the ratio of two whole numbers, so neither it nor sin θ suffers cancellation.
        whole = np.where(i < nside, 3 * nside * nside, 3 * nside)
        part = np.where(i < nside, whole - i * i, 4 * nside - 2 * i)
        sin = np.sqrt((whole - part) * (whole + part)) / whole
        return Colatitudes(np.sign(2 * nside - np.arange(1, 4 * nside)) * part / whole, sin)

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
