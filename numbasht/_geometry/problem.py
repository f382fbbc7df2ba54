"""What a transform is asked to do, and the shapes of the arrays on either side."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from numbasht._checks import MAX_L, MAX_NSIDE, check_nest, choice, flag, integer
from numbasht._geometry.grids import RingGrid
from numbasht._geometry.points import Scattered
from numbasht._geometry.ring_weights import EXACT_DEGREES
from numbasht._geometry.samplings import SAMPLINGS, arguments_of, described, grid_shape, make_grid

_LAYOUTS = "2d", "packed"
PRECISIONS = {False: "double", True: "single"}  # older `torch.compile`s cannot index a tuple with a bool
_LATLON_ADVICE = ". For a latitude-longitude array, pass sampling=numbasht.grids.latlon(lat, lon)"
_DTYPES = tuple(map(np.dtype, "dfDF"))


@dataclass(frozen=True)
class Space:
    """The arrays on one side of an operator, leading batch axes apart."""

    name: str  # of the argument, for messages
    shape: tuple[int, ...]
    is_complex: bool
    origin: str = ""  # what fixes the shape, for messages
    takes_grids: bool = False
    keeps_digits: bool = False  # whether an operand stays as it is for a call in single precision

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def parts(self) -> int:
        """The number of real numbers."""
        return self.size * (1 + self.is_complex)

    def dtype(self, single: bool) -> np.dtype[Any]:
        return _DTYPES[2 * self.is_complex + single]

    def batch_of(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The leading axes of such arrays, or a ValueError."""
        axes = len(self.shape)
        if shape[-axes:] != self.shape:
            expected = ", ".join(map(str, self.shape))
            message = f"{self.name} must have shape (..., {expected}) for {self.origin}; got {shape}"
            is_rectangle = self.takes_grids and len(shape) > 1 and 3 < shape[-2] <= shape[-1] <= 4 * shape[-2]
            raise ValueError(message + _LATLON_ADVICE * is_rectangle)
        return shape[:-axes]


@dataclass(frozen=True)
class Problem:
    """Checked parameters. `real` means one real map, so that orders m < 0 follow from m > 0."""

    L: int
    spin: int
    grid: RingGrid
    real: bool
    L_lower: int
    mmax: int
    packed: bool
    nest: bool
    single: bool = False  # the precision of the arithmetic
    spin_count: int = 1

    @property
    def arguments(self) -> dict[str, Any]:
        """Those of `make_problem` that give this problem."""
        options = {
            "L_lower": self.L_lower,
            "mmax": self.mmax,
            "layout": _LAYOUTS[self.packed],
            "nest": self.nest,
        }
        options |= {"precision": "single"} if self.single else {}
        grid = arguments_of(self.grid, self.L)
        return {"L": self.L, "spin": self.spin, **grid, "reality": self.real, **options}

    @property
    def signs(self) -> int:
        """The channels of one map: m >= 0, and unless it is real, m <= 0 as well."""
        return 1 if self.real else 2

    @property
    def interleaved(self) -> bool:
        """Whether the ring FFTs' pixels are complex numbers. Points are read from each part's own array."""
        return self.maps.is_complex and self.grid.sampling != "points"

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
        grid, is_complex = self.grid, not (self.real or self.packed)
        by_L = grid.sampling in ("mw", "mwss", "dh") or grid.shape == (self.L, 2 * self.L - 1)
        size = f"nside={grid.nside}" if grid.nside else f"L={self.L}" if by_L else f"shape={grid.shape}"
        origin = f"sampling {grid.sampling} with {size}" if grid.sampling in SAMPLINGS else "this grid"
        return Space("f", self.components + grid.shape, is_complex, origin, takes_grids=True)

    @cached_property
    def pixel_work(self) -> int:
        """The real numbers in a map, or in the oversampled one behind a few points."""
        return max(self.maps.parts, self.signs * self.grid.extent)

    @cached_property
    def coefficients(self) -> Space:
        if not self.packed:
            return Space("flm", (self.L, 2 * self.L - 1), True, f"L={self.L}")
        size = (self.mmax + 1) * (2 * self.L - self.mmax) // 2
        return Space(
            "flm", (*self.components, size), True, f"the packed layout with L={self.L}, mmax={self.mmax}"
        )

    @property
    def no_analysis(self) -> str | None:
        """Why the grid has no quadrature for this problem, if it has none."""
        grid, largest = self.grid, self.grid.largest_band_limit(self.mmax)
        if largest is not None and largest < self.L:
            which = f"a {grid.sampling}" if grid.sampling in SAMPLINGS else "this"
            return (
                f"L must be at most {largest} to analyse {which} grid of shape {grid.shape}; got {self.L}. "
                "Plan.solve takes any L"
            )
        if grid.sampling in ("rings", "points") and grid.weights is None:
            return (
                f"forward needs quadrature weights, and these {grid.sampling} have none; "
                "use Plan.solve for a fit, or Plan.inverse_adjoint for the plain sum"
            )
        return None

    def check_analysis(self) -> None:
        if reason := self.no_analysis:
            raise ValueError(reason)


def in_single(precision: Any) -> bool:
    return choice("precision", precision, tuple(PRECISIONS.values())) == "single"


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
    ring_weights: Any = False,
    grid: Any = None,
    precision: Any = "double",
) -> Problem:
    """`grid`, a description or its JSON text, stands for `sampling` and `shape`."""
    L, spin = integer("L", L, 1, MAX_L), integer("spin", spin)
    if abs(spin) >= L:
        raise ValueError(f"abs(spin) must be less than L={L}; got spin={spin}")
    packed, reality = choice("layout", layout, _LAYOUTS) == "packed", flag("reality", reality)
    if packed and spin < 0:
        raise ValueError(f"spin must be at least 0 for the packed layout; got {spin}")
    if reality and spin and not packed:
        raise ValueError(f"reality=True needs spin 0, as a spin field is complex; got spin={spin}")
    nside = None if nside is None else integer("nside", nside, 0, MAX_NSIDE)
    if grid is None:
        shape = None if shape is None else grid_shape(shape)
        grid = make_grid(sampling, L, nside, shape, flag("ring_weights", ring_weights))
    else:
        grid = described(L, **(json.loads(grid) if isinstance(grid, str) else grid))
        if nside is not None and grid.nside not in (None, nside):
            raise ValueError(f"nside must be None or the grid's own, {grid.nside}; got {nside}")
        if shape is not None and grid_shape(shape) != grid.shape:
            raise ValueError(f"shape must be None or the grid's own, {grid.shape}; got {shape}")
    nside = None if grid.nside is None else integer("nside", grid.nside, 1)
    nest = flag("nest", nest)
    if nside is not None:
        check_nest(nest, nside)
    elif nest:
        raise ValueError(f"nest=True needs HEALPix; got {grid.sampling}")
    if ring_weights and nside not in EXACT_DEGREES:
        raise ValueError(f"use_weights=True needs nside to be a power of 2 from 2 to 8192; got nside={nside}")
    mmax = L - 1 if mmax is None else integer("mmax", mmax, 0, L - 1)
    real = spin == 0 if packed else reality
    L_lower, single = integer("L_lower", L_lower, 0, L - 1), in_single(precision)
    grid = replace(grid, single=single) if isinstance(grid, Scattered) else grid
    return Problem(L, spin, grid, real, L_lower, mmax, packed, nest, single)
