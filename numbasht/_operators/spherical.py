"""The operator of the spherical harmonic transforms, which chains their stages together.

    coefficients --[sweeps]--> amplitudes --[Legendre product]--> ring modes --[ring FFT]--> map

`inverse` is that chain, and `inverse_adjoint` its adjoint. `forward` is the adjoint with quadrature
weights, on finer rings where the grid needs them, and `forward_adjoint` is the adjoint of that.
Scattered points are interpolated from a map on oversampled rings.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from numbasht._checks import flag, integer
from numbasht._compiler.binding import Memory
from numbasht._devices.base import Backend, Launch
from numbasht._devices.cpu.backend import CpuBackend, default_config
from numbasht._geometry.layouts import Square
from numbasht._geometry.points import Scattered
from numbasht._geometry.problem import Problem, Space, make_problem
from numbasht._geometry.rings import Floats
from numbasht._memo import memoised
from numbasht._operators import damping
from numbasht._operators.base import FORWARD, INVERSE, Direction, Ends, Operator, Repeated
from numbasht._operators.round_trips import RoundTrip, WorkingRoundTrip
from numbasht._operators.routes import Route, SphereTables, in_order
from numbasht.kernels import ring_fft
from numbasht.kernels.arrays import Numbers, numbers
from numbasht.kernels.legendre import BOTH_DIRECTIONS
from numbasht.kernels.sweeps.common import Correction
from numbasht.kernels.sweeps.packing import PackingLayout


@dataclass(frozen=True)
class Harmonic(Operator):
    """One direction of a spherical harmonic transform.

    `window`, `curl`, `cut` and `square` are for the packed layout. They do within the transform what would
    otherwise take another pass over memory.
    """

    name = "harmonic"
    problem: Problem
    direction: Direction
    iterations: int = 0
    window: bool = False  # whether an operand [..., l], never differentiated, multiplies the coefficients
    curl: bool = True  # whether a spin field's coefficients have B as well as E
    cut: range = range(0)  # the rings that count as zero
    slopes: tuple[int, int] = 0, 0  # the orders of the derivatives in θ and φ, at scattered points
    banded: bool = False  # whether it goes through the rings in bands, for want of memory
    square: Square | None = None  # the conventions of an array [l, m] that takes the packed one's place
    knows_unseen: bool = True  # If False, UNSEEN is a number like any other, as it is to ducc0.

    @classmethod
    def checked(
        cls,
        direction: Any,
        iter: Any = 0,
        window: Any = False,
        curl: Any = True,
        cut_start: Any = 0,
        cut_stop: Any = 0,
        slopes: Any = (0, 0),
        square: Any = None,
        knows_unseen: Any = True,
        **arguments: Any,
    ) -> Harmonic:
        problem = make_problem(**arguments)
        direction = Direction(*(flag("direction", field) for field in direction))
        iterations = integer("iter", iter, 0)
        if direction.weighted:
            problem.check_analysis()
        iterations = iterations if direction.weighted and not problem.grid.exact else 0
        cut_stop = integer("cut_stop", cut_stop, 0, len(problem.grid.lengths))
        window = flag("window", window)
        curl = flag("curl", curl)
        cut = range(integer("cut_start", cut_start, 0, cut_stop), cut_stop)
        if (window or cut or not curl) and not problem.packed:
            raise ValueError("window, curl and a cut need the packed layout; got the 2d layout")
        in_theta, in_phi = (integer("slopes", order, 0) for order in slopes)
        if (window or cut) if isinstance(problem.grid, Scattered) else (in_theta or in_phi):
            raise ValueError("slopes are for points, and a window or a cut for rings")
        square = None if square is None else Square.checked(*square)
        if square and (window or not curl or not problem.packed or problem.spin > 1):
            raise ValueError("square needs the packed layout at spin 0 or 1, with its curl and no window")
        return cls(
            problem,
            direction,
            iterations,
            window,
            curl,
            cut,
            (in_theta, in_phi),
            square=square,
            knows_unseen=flag("knows_unseen", knows_unseen),
        )

    @property
    def arguments(self) -> dict[str, Any]:
        # A field with its default value is left out, so that adding a field changes no saved token.
        fields: dict[str, Any] = {"direction": self.direction, "iter": self.iterations}
        fields |= {"window": True} if self.window else {}
        fields |= {} if self.curl else {"curl": False}
        fields |= {"cut_start": self.cut.start, "cut_stop": self.cut.stop} if self.cut else {}
        fields |= {"slopes": self.slopes} if any(self.slopes) else {}
        fields |= {"square": self.square} if self.square else {}
        fields |= {} if self.knows_unseen else {"knows_unseen": False}
        return fields | self.problem.arguments

    @cached_property
    def _coefficients(self) -> Space:
        space = self.problem.coefficients
        if self.square:
            return replace(space, shape=(*self.problem.components, self.problem.L, self.problem.L))
        return space if self.curl else replace(space, shape=(1, space.shape[-1]))

    @cached_property
    def operands(self) -> tuple[Space, ...]:  # type: ignore[override]
        if isinstance(grid := self.problem.grid, Scattered) and not grid.held:
            return tuple(
                Space(name, grid.shape, grid.split, "these points", keeps_digits=True)
                for name in ("theta", "phi")
            )
        shape = *self._coefficients.shape[:-1], self.problem.L
        return (Space("window", shape, False, f"L={self.problem.L}"),) * self.window

    @cached_property
    def source(self) -> Space:
        return self.problem.maps if self.direction.analyses else self._coefficients

    @cached_property
    def target(self) -> Space:
        return self._coefficients if self.direction.analyses else self.problem.maps

    @property
    def skips_unseen(self) -> bool:  # type: ignore[override]
        return self.knows_unseen and self.direction == FORWARD

    @property
    def transposed(self) -> Harmonic:
        return replace(self, direction=self.direction.transposed)

    @property
    def leaner(self) -> Harmonic | None:
        return None if self.banded else replace(self, banded=True)

    @cached_property
    def key(self) -> str:
        return repr((self.name, self.arguments, self.banded))

    @property
    def sloped(self) -> tuple[Harmonic, ...]:
        in_theta, in_phi = self.slopes
        orders = ((in_theta + 1, in_phi), (in_theta, in_phi + 1)) if len(self.operands) == 2 else ()
        return tuple(replace(self, slopes=slopes) for slopes in orders)

    @property
    def tables_key(self) -> Hashable:
        if isinstance(grid := self.problem.grid, Scattered) and not grid.held:
            # The points are operands, so the tables serve any number of them.
            return replace(self.problem, grid=replace(grid, shape=(), split=False)), grid.beta, grid.circle
        return self.problem

    def make_tables(self, backend: Backend) -> SphereTables:
        return SphereTables(self.problem, backend)

    def _routes(self, tables: SphereTables) -> list[Route]:
        return tables.routes(self.direction.weighted, self.banded)

    def _round_trips(self, tables: SphereTables) -> Sequence[RoundTrip | WorkingRoundTrip]:
        return tables.round_trips(self.banded) if self.iterations else []

    def _buffer_bytes(self, tables: SphereTables, maps: int) -> dict[str, int]:
        """Return the size of each buffer of the workspace."""
        routes = self._routes(tables)
        trips = self._round_trips(tables)
        coefficient_bytes = tables.groups.map_bytes * maps
        sizes: Counter[str] = Counter()  # Its `|=` keeps the larger of two sizes.
        for route in routes:
            sizes |= Counter(route.buffer_bytes(maps))
        for trip in trips:
            sizes |= Counter(trip.buffer_bytes(maps))

        products = [(route.legendre, self.direction.analyses) for route in routes]
        products += [(trip.rings, adjoint) for trip in trips for adjoint in BOTH_DIRECTIONS]
        slabs = max(rings.slabs(maps) if adjoint else 1 for rings, adjoint in products)
        # The working modes come between the amplitudes and the modes, so those two can share a buffer.
        sizes |= Counter({"modes" if routes[0].changer else "amplitudes": coefficient_bytes * slabs})
        if trips:
            sizes["first estimate"] = sizes["estimate"] = coefficient_bytes
        if routes[0].legendre.is_band:
            sizes["starts"] = max(rings.start_bytes(adjoint) for rings, adjoint in products)
            if self.direction.analyses or trips:
                sizes["one band"] = coefficient_bytes
            if trips:
                sizes["all bands"] = coefficient_bytes
        if self.problem.nest:
            sizes["ring order"] = tables.backend.real_bytes * self.problem.maps.real_size * maps
        if tables.interpolator:
            sizes["cells"] = tables.interpolator.cell_bytes * maps
        return sizes

    def workspace_bytes(self, tables: SphereTables, maps: int) -> int:
        longest_line = int(self.problem.grid.lengths.max())
        total = sum(self._buffer_bytes(tables, maps).values()) + tables.coefficients.scratch_bytes(maps)
        if resampler := self._routes(tables)[0].resampler:
            longest_line = max(longest_line, resampler.longest_line)
            total += resampler.map_bytes * maps
        if tables.interpolator:
            total += tables.interpolator.at(self.problem).workspace_bytes(maps, self.direction.analyses)
        return total + ring_fft.scratch_bytes(tables.backend, longest_line)

    def missing_table_bytes(self, tables: SphereTables) -> int:
        total = sum(stage.missing_table_bytes() for stage in (tables.groups, tables.interpolator) if stage)
        total += sum(route.missing_table_bytes(self.direction.analyses) for route in self._routes(tables))
        return total + sum(trip.missing_table_bytes() for trip in self._round_trips(tables))

    def _refinement(
        self, tables: SphereTables, buffers: dict[str, Memory], layout: PackingLayout, maps: int
    ) -> list[Launch]:
        """Repeat a += step * (first - forward(inverse(a))), starting from the "first estimate".

        The result goes to the caller's array in analysis, and otherwise to the "estimate".
        forward(inverse(·)) is its own adjoint, so the adjoint of `forward` refines in the same way.
        """
        coefficients = tables.coefficients
        trips = self._round_trips(tables)
        amplitudes = buffers["amplitudes"]
        first = buffers["first estimate"]
        estimate = buffers["estimate"]
        total = buffers.get("all bands", amplitudes)
        shares = [partial(trip.launches, amplitudes, buffers=buffers, maps=maps) for trip in trips]
        round_trip = _summed(tables, shares, total, buffers, maps)
        slabs = trips[0].rings.slabs(maps)
        step = refinement_step(self.problem, self.iterations)

        def improve(current: Memory, is_last: bool) -> list[Launch]:
            launches = [coefficients.sweep(current, amplitudes, maps, 1, adjoint=False), *round_trip]
            if trips[0].rings.table.aliases_only:  # Reading `first` twice costs less than a second array.
                correction = Correction(first, first, estimate_share=0.0, step=1.0)
            else:
                correction = Correction(first, current, estimate_share=1.0, step=step)
            if is_last and self.direction.analyses:
                return launches + coefficients.pack(layout, total, maps, True, slabs, correction)
            return [*launches, coefficients.sweep(estimate, total, maps, slabs, True, correction)]

        if self.iterations == 1:
            return improve(first, is_last=True)
        middle = Repeated(tables.backend.fused(improve(estimate, is_last=False)), self.iterations - 2)
        return [*improve(first, is_last=False), middle, *improve(estimate, is_last=True)]

    def _through_rings(
        self, tables: SphereTables, buffers: dict[str, Memory], pixels: Numbers, maps: int
    ) -> list[Launch]:
        """Return the launches between the amplitudes and the pixels, in RING order."""
        adjoint = self.direction.analyses
        amplitudes = buffers["amplitudes"]
        pixel_modes = buffers.get("coarse modes", buffers["modes"])

        def through(route: Route, route_amplitudes: Memory) -> list[Launch]:
            ffts = route.pixels.fft(pixel_modes, pixels, maps, adjoint, self.skips_unseen, self.cut)
            return in_order([route.launches(route_amplitudes, buffers, maps, adjoint), ffts], adjoint)

        if adjoint:
            shares = [partial(through, route) for route in self._routes(tables)]
            return _summed(tables, shares, amplitudes, buffers, maps)
        return [launch for route in self._routes(tables) for launch in through(route, amplitudes)]

    def _to_callers_map(
        self, tables: SphereTables, buffers: dict[str, Memory], f: Numbers, ends: Ends
    ) -> tuple[Numbers, list[Launch]]:
        """Return the pixels that the ring FFTs use, and any launches between those and the caller's `f`."""
        adjoint = self.direction.analyses
        if tables.interpolator:
            at_points = tables.interpolator.at(self.problem)
            launches = at_points.launches(buffers["cells"], f, ends.operands, self.slopes, ends.maps, adjoint)
            return numbers(buffers["cells"]), launches
        if self.problem.nest:
            pixels = numbers(buffers["ring order"])
            source, target = (f, pixels) if adjoint else (pixels, f)
            return pixels, [self._routes(tables)[0].pixels.reorder(source, target, ends.maps, adjoint)]
        return f, []

    def launches(self, tables: SphereTables, ends: Ends) -> list[Launch]:
        adjoint = self.direction.analyses
        maps = ends.maps
        coefficients = tables.coefficients
        sizes = self._buffer_bytes(tables, maps)
        buffers = {name: tables.backend.workspace(name, size) for name, size in sizes.items()}
        amplitudes = buffers.setdefault("amplitudes", buffers["modes"])
        flm, f = (ends.target, ends.source) if adjoint else (ends.source, ends.target)
        pixels, to_callers_map = self._to_callers_map(tables, buffers, f, ends)
        window = ends.operands[0] if self.window else None
        layout = coefficients.layout(flm, self.direction, window, self.curl, self.square)
        slabs = self._routes(tables)[0].legendre.slabs(maps) if adjoint else 1

        if not self.iterations:
            stages = [coefficients.pack(layout, amplitudes, maps, adjoint, slabs)]
        elif adjoint:
            first_sweep = coefficients.sweep(buffers["first estimate"], amplitudes, maps, slabs, adjoint)
            stages = [self._refinement(tables, buffers, layout, maps), [first_sweep]]
        else:
            stages = [
                coefficients.pack(layout, buffers["first estimate"], maps, adjoint),
                self._refinement(tables, buffers, layout, maps),
                [coefficients.sweep(buffers["estimate"], amplitudes, maps, slabs, adjoint)],
            ]
        stages += [self._through_rings(tables, buffers, pixels, maps), to_callers_map]
        return in_order(stages, adjoint)


def _summed(
    tables: SphereTables,
    shares: Sequence[Callable[[Memory], list[Launch]]],
    total: Memory,
    buffers: dict[str, Memory],
    maps: int,
) -> list[Launch]:
    """Add up the bands' amplitudes in `total`. Each of `shares` gives the launches that write one band's."""
    launches = shares[0](total)
    for share in shares[1:]:
        launches += [*share(buffers["one band"]), tables.coefficients.add(total, buffers["one band"], maps)]
    return launches


def excess_launches(tables: SphereTables, source: Numbers, target: Numbers, maps: int) -> list[Launch]:
    """Return the launches for forward(inverse(source)) - source, or none unless a few rings make it cheap."""
    if not tables.problem.grid.nside:
        return []
    (trip,) = tables.round_trips(banded=False)
    if not trip.rings.table.aliases_only:
        return []
    sizes = Harmonic(tables.problem, FORWARD, iterations=1)._buffer_bytes(tables, maps)
    buffers = {name: tables.backend.workspace(name, sizes[name]) for name in sizes if "estimate" not in name}
    amplitudes = buffers.get("amplitudes", buffers["modes"])
    coefficients = tables.coefficients
    reading = coefficients.layout(source, INVERSE, None, True, None)
    writing = coefficients.layout(target, FORWARD, None, True, None)
    return [
        *coefficients.pack(reading, amplitudes, maps, adjoint=False, slabs=1),
        *trip.launches(amplitudes, amplitudes, buffers, maps),
        *coefficients.pack(writing, amplitudes, maps, adjoint=True, slabs=trip.rings.slabs(maps)),
    ]


def refinement_step(problem: Problem, iterations: int = 1) -> float:
    """Return the step length of `iter`. It is the same for every layout, precision and device."""
    if problem.grid.nside and not damping.is_borderline(problem, iterations):
        return damping.healpix_step(problem)
    packed = replace(problem, packed=True, single=False, spin_count=1)
    spins = {abs(spin) for spin in problem.spins}
    return min(_measured_step(replace(packed, spin=spin, real=spin == 0)) for spin in spins)


@memoised(256)
def _measured_step(problem: Problem) -> float:
    """Run round trips of a packed problem on the CPU, with tables of their own, to find its step."""
    backend = CpuBackend(default_config())
    tables = SphereTables(problem, backend)
    flm = np.zeros(problem.coefficients.shape, complex)
    flm_numbers = numbers(Memory(flm.ctypes.data, flm.nbytes, flm))
    pixels = numbers(backend.allocate(8 * problem.maps.real_size))
    launches = [
        *Harmonic(problem, INVERSE).launches(tables, Ends(flm_numbers, pixels, 1)),
        *Harmonic(problem, FORWARD, knows_unseen=False).launches(tables, Ends(pixels, flm_numbers, 1)),
    ]
    # An order m > 0 also stands for -m, so the matrix is symmetric only with this scaling.
    scales = np.where(np.arange(flm.shape[-1]) < problem.L, 1.0, np.sqrt(2))

    def multiply(vector: Floats) -> Floats:
        flm[...] = vector.view(complex).reshape(flm.shape) / scales
        for launch in launches:
            launch(backend.host_stream)
        return (flm * scales).ravel().view(float)

    return damping.measured_step(
        multiply, problem.coefficients.real_size, borderline=bool(problem.grid.nside)
    )
