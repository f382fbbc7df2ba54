"""The operators behind HEALPix's pixel functions: lookups, changes of resolution, and interpolation."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from numbasht._checks import MAX_POINTS, angle, check_nest, choice, flag, integer
from numbasht._devices.base import Launch
from numbasht._geometry.problem import Problem, Space, make_problem
from numbasht._operators.base import Ends, Light, Tables
from numbasht.kernels.arrays import Operand
from numbasht.kernels.healpix import bilinear, regrading
from numbasht.kernels.healpix.geometry import pixelisation
from numbasht.kernels.healpix.lookups import PIXEL_FUNCTIONS, LookupArguments, LookupArray, lookup_launch

LARGEST_NSIDE = 1 << 29  # the largest power of 2 whose indices fit in 64 bits


def _checked_pixels(nside: Any, nest: Any) -> tuple[int, bool]:
    nside = integer("nside", nside, 1, LARGEST_NSIDE)
    nest = flag("nest", nest)
    check_nest(nest, nside)
    return nside, nest


def _map_space(nside: int) -> Space:
    return Space("m", (12 * nside**2,), False, f"nside={nside}")


@dataclass(frozen=True)
class Lookup(Light):
    """One of `PIXEL_FUNCTIONS`, at `size` entries. The target holds its results, one after the other.

    Calls carry only floating-point arrays, so an index comes and goes as the float that has the same bits.
    Nothing here is linear: the caller must keep gradients away.
    """

    name = "lookup"
    function: str
    size: int
    nside: int
    nest: bool
    lonlat: bool

    @classmethod
    def checked(cls, function: Any, size: Any, nside: Any, nest: Any, lonlat: Any) -> Lookup:
        function = choice("function", function, tuple(PIXEL_FUNCTIONS))
        nside, nest = _checked_pixels(nside, nest)
        most = 12 * nside**2 if function == "rotated_pixels" else MAX_POINTS
        return cls(function, integer("size", size, 1, most), nside, nest, flag("lonlat", lonlat))

    @cached_property
    def _inputs(self) -> list[Space]:
        names = PIXEL_FUNCTIONS[self.function].arguments
        return [Space(name, (9 if name == "matrix" else self.size,), False, "this call") for name in names]

    @property
    def source(self) -> Space:
        return self._inputs[0]

    @cached_property
    def operands(self) -> tuple[Space, ...]:  # type: ignore[override]
        return tuple(self._inputs[1:])

    @cached_property
    def target(self) -> Space:
        function = PIXEL_FUNCTIONS[self.function]
        return Space("results", (function.index_results + function.number_results, self.size), False)

    def workspace_bytes(self, tables: Tables, maps: int) -> int:
        return 0

    def launches(self, tables: Tables, ends: Ends) -> list[Launch]:
        source = Operand(ends.source, self.source.size)
        unused = [source] * (2 - len(ends.operands))
        arrays = source, *ends.operands, *unused, Operand(ends.target, self.target.size)
        first, second, third, results = (
            LookupArray(numbers, numbers.reals, numbers.reals, stride) for numbers, stride in arrays
        )
        pixels = pixelisation(self.nside, self.nest)
        args = LookupArguments(pixels, first, second, third, results, self.size, self.lonlat)
        return [lookup_launch(tables.backend, PIXEL_FUNCTIONS[self.function], args, ends.maps)]


@dataclass(frozen=True)
class Regrade(Light):
    """Each pixel of the target is `scale` times its parent in the source, or times the sum of its children.

    With `fewest_seen` it takes the mean of the children that are not UNSEEN, and is UNSEEN itself if fewer
    remain. That is not linear, so it is never traced.
    """

    name = "regrade"
    nside_in: int
    nest_in: bool
    nside_out: int
    nest_out: bool
    scale: float = 1.0
    fewest_seen: int = 0

    @classmethod
    def checked(
        cls,
        nside_in: Any,
        nest_in: Any,
        nside_out: Any,
        nest_out: Any,
        scale: Any = 1.0,
        fewest_seen: Any = 0,
    ) -> Regrade:
        # The kernels go through NESTED order, whatever the order of the maps.
        nside_in, _ = _checked_pixels(nside_in, True)
        nside_out, _ = _checked_pixels(nside_out, True)
        nest_in = flag("nest_in", nest_in)
        nest_out = flag("nest_out", nest_out)
        fewest_seen = integer("fewest_seen", fewest_seen, 0)
        return cls(nside_in, nest_in, nside_out, nest_out, angle("scale", scale), fewest_seen)

    @cached_property
    def source(self) -> Space:
        return _map_space(self.nside_in)

    @cached_property
    def target(self) -> Space:
        return _map_space(self.nside_out)

    @property
    def transposed(self) -> Regrade:
        assert not self.fewest_seen
        return Regrade(self.nside_out, self.nest_out, self.nside_in, self.nest_in, self.scale)

    def workspace_bytes(self, tables: Tables, maps: int) -> int:
        return sum(regrading.partial_sum_bytes(self.nside_in, self.nside_out, maps).values())

    def launches(self, tables: Tables, ends: Ends) -> list[Launch]:
        source = regrading.PixelMaps(ends.source, pixelisation(self.nside_in, self.nest_in))
        target = regrading.PixelMaps(ends.target, pixelisation(self.nside_out, self.nest_out))
        if self.nside_out >= self.nside_in:
            return [regrading.copy_launch(tables.backend, source, target, ends.maps, scale=self.scale)]
        return regrading.sum_launches(tables.backend, source, target, ends.maps, self.fewest_seen, self.scale)


@dataclass(frozen=True)
class Bilinear(Light):
    """Interpolates a map at `size` directions, whose θ and φ are the operands."""

    name = "bilinear"
    size: int
    nside: int
    nest: bool
    adjoint: bool = False
    slopes: tuple[int, int] = 0, 0  # the orders of derivatives in θ and φ

    @classmethod
    def checked(
        cls, size: Any, nside: Any, nest: Any, adjoint: Any = False, slopes: Any = (0, 0)
    ) -> Bilinear:
        nside, nest = _checked_pixels(nside, nest)
        in_theta, in_phi = (integer("slopes", order, 0) for order in slopes)
        size = integer("size", size, 1, MAX_POINTS)
        return cls(size, nside, nest, flag("adjoint", adjoint), (in_theta, in_phi))

    @cached_property
    def problem(self) -> Problem:  # type: ignore[override]
        """The rules for derivatives in the positions read the shape of the values from here."""
        return make_problem(1, reality=True, grid={"kind": "points", "shape": [self.size], "epsilon": 1e-3})

    @cached_property
    def source(self) -> Space:
        return self.problem.maps if self.adjoint else _map_space(self.nside)

    @cached_property
    def target(self) -> Space:
        return _map_space(self.nside) if self.adjoint else self.problem.maps

    @cached_property
    def operands(self) -> tuple[Space, ...]:  # type: ignore[override]
        return tuple(Space(name, (self.size,), False, "these points") for name in ("theta", "phi"))

    @property
    def transposed(self) -> Bilinear:
        return replace(self, adjoint=not self.adjoint)

    @property
    def sloped(self) -> tuple[Bilinear, ...]:
        in_theta, in_phi = self.slopes
        return replace(self, slopes=(in_theta + 1, in_phi)), replace(self, slopes=(in_theta, in_phi + 1))

    def workspace_bytes(self, tables: Tables, maps: int) -> int:
        if not self.adjoint:
            return 0
        return sum(bilinear.transpose_buffer_bytes(tables.backend, self.nside, self.size, maps).values())

    def launches(self, tables: Tables, ends: Ends) -> list[Launch]:
        maps, values = (ends.target, ends.source) if self.adjoint else (ends.source, ends.target)
        theta, phi = ends.operands
        pixels = pixelisation(self.nside, self.nest)
        args = bilinear.Sampling(pixels, maps, values, theta, phi, self.size, ends.maps, *self.slopes)
        if self.adjoint:
            return bilinear.transpose_launches(tables.backend, args)
        return [bilinear.interpolation_launch(tables.backend, args)]
