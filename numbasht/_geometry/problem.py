"""The checked parameters of a transform, and the shapes of the arrays on either side of it."""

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
PRECISIONS = {False: "double", True: "single"}  # An older `torch.compile` cannot index a tuple with a bool.
_LATLON_ADVICE = ". For a latitude-longitude array, pass sampling=numbasht.grids.latlon(lat, lon)"
_DTYPES = tuple(map(np.dtype, "dfDF"))


@dataclass(frozen=True)
class Space:
    """The shape and the kind of number of one input or result of an operator, without its batch axes."""

    name: str  # Messages call the argument this.
    shape: tuple[int, ...]
    is_complex: bool
    origin: str = ""  # Messages say that this fixes the shape.
    takes_grids: bool = False  # Whether these are maps whose points a `Grid` can give.
    keeps_digits: bool = False  # Whether an operand keeps its precision in a call in single precision.
    must_be_real: bool = False  # Whether a complex array is refused, where `reality` takes its real part.

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def real_size(self) -> int:
        """The number of real numbers in one array."""
        return self.size * (1 + self.is_complex)

    def dtype(self, single: bool) -> np.dtype[Any]:
        return _DTYPES[2 * self.is_complex + single]

    def batch_of(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the batch axes of an array of this shape, or raise a ValueError if it does not fit."""
        axes = len(self.shape)
        if shape[-axes:] != self.shape:
            expected = ", ".join(map(str, self.shape))
            message = f"{self.name} must have shape (..., {expected}) for {self.origin}; got {shape}"
            looks_like_latlon = len(shape) > 1 and 3 < shape[-2] <= shape[-1] <= 4 * shape[-2]
            raise ValueError(message + _LATLON_ADVICE if self.takes_grids and looks_like_latlon else message)
        return shape[:-axes]


@dataclass(frozen=True)
class Problem:
    """The checked parameters of a transform."""

    L: int
    spin: int
    grid: RingGrid
    real: bool  # Whether the field is one real map, so that the orders m < 0 follow from m > 0.
    L_lower: int
    mmax: int
    packed: bool
    nest: bool
    single: bool = False  # Whether the arithmetic is in single precision.
    spin_count: int = 1

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments from which `make_problem` makes this problem."""
        arguments = {
            "L": self.L,
            "spin": self.spin,
            **arguments_of(self.grid, self.L),
            "reality": self.real,
            "L_lower": self.L_lower,
            "mmax": self.mmax,
            "layout": _LAYOUTS[self.packed],
            "nest": self.nest,
        }
        return arguments | {"precision": "single"} if self.single else arguments

    @property
    def signs(self) -> int:
        """Count the signs of m that are computed. A real field needs only m >= 0."""
        return 1 if self.real else 2

    @property
    def interleaved(self) -> bool:
        """Say whether the ring FFTs' pixels are complex. For points, each part has an array to itself."""
        return self.maps.is_complex and self.grid.sampling != "points"

    @property
    def components(self) -> tuple[int, ...]:
        """The shape of the axis that holds E and B, or Q and U. It is empty if there is no such axis."""
        return (2,) if self.packed and self.spin else ()

    @property
    def spins(self) -> tuple[int, ...]:
        """The spins of successive maps in a batch, which then repeat. Only a Wigner transform has several."""
        return tuple(range(self.spin, self.spin - self.spin_count, -1))

    @cached_property
    def maps(self) -> Space:
        grid = self.grid
        if grid.sampling not in SAMPLINGS:
            origin = "this grid"
        elif grid.nside:
            origin = f"sampling {grid.sampling} with nside={grid.nside}"
        elif grid.sampling in ("mw", "mwss", "dh") or grid.shape == (self.L, 2 * self.L - 1):
            origin = f"sampling {grid.sampling} with L={self.L}"
        else:
            origin = f"sampling {grid.sampling} with shape={grid.shape}"
        return Space(
            "f",
            self.components + grid.shape,
            is_complex=not (self.real or self.packed),
            origin=origin,
            takes_grids=True,
            must_be_real=self.packed,
        )

    @cached_property
    def pixel_work(self) -> int:
        """The number of real numbers in a map, or in the oversampled map behind a few points."""
        return max(self.maps.real_size, self.signs * self.grid.extent)

    @cached_property
    def coefficients(self) -> Space:
        if not self.packed:
            return Space("flm", (self.L, 2 * self.L - 1), True, f"L={self.L}")
        size = (self.mmax + 1) * (2 * self.L - self.mmax) // 2
        origin = f"the packed layout with L={self.L}, mmax={self.mmax}"
        return Space("flm", (*self.components, size), True, origin)

    def _excess_band_limit(self, refined: bool) -> str | None:
        """Return the message for an L that analysis on the grid cannot hold, or None if it can."""
        grid = self.grid
        largest = grid.largest_band_limit(self.mmax, self.spin, refined)
        if largest is None or largest >= self.L:
            return None
        which = f"a {grid.sampling}" if grid.sampling in SAMPLINGS else "this"
        return (
            f"L must be at most {largest} to analyse {which} grid of shape {grid.shape}; got {self.L}. "
            "Plan.solve takes any L"
        )

    @property
    def no_analysis(self) -> str | None:
        """The reason why the grid has no quadrature for this problem, or None if it has one."""
        grid = self.grid
        if grid.sampling in ("rings", "points") and grid.weights is None:
            return (
                f"forward needs quadrature weights, and these {grid.sampling} have none; "
                "use Plan.solve for a fit, or Plan.inverse_adjoint for the plain sum"
            )
        return self._excess_band_limit(False) if grid.exact else None

    def check_analysis(self) -> None:
        if reason := self.no_analysis:
            raise ValueError(reason)

    def check_resolution(self, refined: bool) -> None:
        """Refuse an L at which a reduced or irregular grid's weighted sum is not the field's coefficients."""
        if message := self._excess_band_limit(refined):
            with_iter = self.grid.largest_band_limit(self.mmax, self.spin, True)
            if with_iter is not None and with_iter >= self.L:
                message += ", iter converges at this one"
            raise ValueError(
                f"{message}, and plan.inverse_adjoint(grid.weights * f) is the plain weighted sum"
            )


def in_single(precision: Any) -> bool:
    """Check a `precision` argument, and return whether it is "single"."""
    return choice("precision", precision, tuple(PRECISIONS.values())) == "single"


def _described_grid(description: Any, L: int, nside: int | None, shape: Any) -> RingGrid:
    """Return the grid of a description or its JSON text, after checking that no argument contradicts it."""
    grid = described(L, **(json.loads(description) if isinstance(description, str) else description))
    if nside is not None and grid.nside not in (None, nside):
        raise ValueError(f"nside must be None or the grid's own, {grid.nside}; got {nside}")
    if shape is not None and grid_shape(shape) != grid.shape:
        raise ValueError(f"shape must be None or the grid's own, {grid.shape}; got {shape}")
    return grid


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
    """Check a caller's arguments. `grid`, a description or its JSON text, replaces `sampling` and `shape`."""
    L = integer("L", L, 1, MAX_L)
    spin = integer("spin", spin)
    if abs(spin) >= L:
        raise ValueError(f"abs(spin) must be less than L={L}; got spin={spin}")
    packed = choice("layout", layout, _LAYOUTS) == "packed"
    reality = flag("reality", reality)
    if packed and spin < 0:
        raise ValueError(f"spin must be at least 0 for the packed layout; got {spin}")
    if reality and spin and not packed:
        raise ValueError(f"reality=True needs spin 0, as a spin field is complex; got spin={spin}")

    nside = None if nside is None else integer("nside", nside, 0, MAX_NSIDE)
    if grid is None:
        shape = None if shape is None else grid_shape(shape)
        grid = make_grid(sampling, L, nside, shape, flag("ring_weights", ring_weights))
    else:
        grid = _described_grid(grid, L, nside, shape)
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
    L_lower = integer("L_lower", L_lower, 0, L - 1)
    single = in_single(precision)
    if isinstance(grid, Scattered):
        grid = replace(grid, single=single)
    return Problem(L, spin, grid, real, L_lower, mmax, packed, nest, single)
