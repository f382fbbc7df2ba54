"""The operator that multiplies HEALPix maps by their pixel weights."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numbasht._checks import MAX_NSIDE, check_nest, flag, integer
from numbasht._devices.base import Launch
from numbasht._geometry.problem import Space, in_single
from numbasht._operators.base import Ends, Light, Tables
from numbasht.kernels.healpix import pixel_weights


@dataclass(frozen=True)
class PixelWeights(Light):
    """Multiplies each pixel by 1 + w, with UNSEEN as zero.

    The operand holds w for each orbit of the grid's symmetries, and is never differentiated.
    """

    name = "pixel_weights"
    nside: int
    nest: bool
    skips_unseen = True

    @classmethod
    def checked(cls, nside: Any, nest: Any, precision: Any = "double") -> PixelWeights:
        nside = integer("nside", nside, 1, MAX_NSIDE)
        nest = flag("nest", nest)
        check_nest(nest, nside)
        return cls(nside, nest, single=in_single(precision))

    @cached_property
    def source(self) -> Space:
        return Space("f", (12 * self.nside**2,), False, f"nside={self.nside}")

    @cached_property
    def target(self) -> Space:
        return self.source

    @cached_property
    def operands(self) -> tuple[Space, ...]:  # type: ignore[override]
        orbits = pixel_weights.first_orbit(self.nside, 2 * self.nside + 1)
        return (Space("weights", (orbits,), False, f"nside={self.nside}"),)

    @property
    def transposed(self) -> PixelWeights:
        return self

    def workspace_bytes(self, tables: Tables, maps: int) -> int:
        return 0

    def launches(self, tables: Tables, ends: Ends) -> list[Launch]:
        source, target, maps, (weights,) = ends
        args = pixel_weights.Weighting(source, weights, target, self.nside, self.nest)
        return [tables.backend.each(pixel_weights.weigh, args, (self.source.size, 1, maps))]
