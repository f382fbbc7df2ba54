"""Find out which kernels some calls need, by making those calls on devices that only note what is bound.

Listing them replaces the devices for good, so it is done in a worker process.
"""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np

from numbasht import grids, healpy, wigner
from numbasht._arrays.memory import View
from numbasht._arrays.namespace import narrowed_if
from numbasht._compiler import cpu, cuda
from numbasht._compiler.batch import Capability
from numbasht._compiler.binding import Build, Kernel, Memory, Parameter
from numbasht._devices.cpu import teams
from numbasht._devices.cuda import devices
from numbasht._devices.cuda.backend import limits_of
from numbasht._frameworks.dispatch import dispatch
from numbasht._geometry.problem import PRECISIONS, in_single, make_problem
from numbasht._operators import routes
from numbasht._operators.base import FORWARD, FORWARD_ADJOINT, Operator
from numbasht._operators.coupling import Coupling
from numbasht._operators.lensing import Lensing
from numbasht._operators.pixel_weights import PixelWeights
from numbasht._operators.pixels import Bilinear, Lookup, Regrade
from numbasht._operators.spherical import Harmonic
from numbasht._plan import Plan
from numbasht._planner import every_block_shape
from numbasht._runtime import strided
from numbasht._runtime.call import Call
from numbasht.healpy import _transforms
from numbasht.kernels import fitting
from numbasht.kernels.arrays import numbers
from numbasht.kernels.healpix.lookups import PIXEL_FUNCTIONS
from numbasht.kernels.points.common import RUN
from numbasht.kernels.ring_change.working_rings import cheapest
from numbasht.kernels.vectors import converter

_NSIDE = 8  # the smallest that has a ring whose FFT is a convolution
_L = 8
_SLOWEST_TO_COMPILE = "ring_ffts", "sweeps", "legendre"
# Every transform starts with kernels of these modules.
_FIRST_MODULES = "numbasht.kernels.sweeps.", "numbasht.kernels.legendre.recurrence"
# Kernels of these usually come just before one. But beside a GPU, the CPU runs them without its transforms.
_EARLIER_MODULES = "numbasht.kernels.philox", "numbasht.kernels.products"


def _both_ways(L: int, *sizes: Any, **options: Any) -> Plan:
    """Make a plan, and run its synthesis and its analysis with one refinement."""
    plan = Plan(L, *sizes, **options)
    flm = np.ones((L, 2 * L - 1))
    plan.forward_adjoint(flm, iter=1)
    plan.forward(np.ones(plan.inverse(flm).shape), iter=1)
    return plan


def _with_working_rings(**options: Any) -> None:
    """Only large transforms would choose working rings, so this lifts the limit on their cost."""
    vars(routes)["cheapest"] = lambda problem, pairs, costs, _: cheapest(problem, pairs, costs, np.inf)
    try:
        _both_ways(32, 0, 33, "healpix", **options)
    finally:
        vars(routes)["cheapest"] = cheapest


def notebook(**options: Any) -> None:
    """Make the calls that most users start with. A cold cache compiles all their kernels together."""
    maps = narrowed_if(in_single(options["precision"]), np.ones((3, 12 * _NSIDE**2)))
    healpy.synfast(np.ones((4, _L)) * [[2], [2], [2], [1]], _NSIDE, new=True, fwhm=0.1, **options)
    healpy.smoothing(maps, 0.1, **options)
    healpy.anafast(maps, **options)
    if options["method"] == "cpu":
        # A large result needs one more kernel, which touches its pages first.
        Plan(2, 0, 16, "healpix", **options).inverse(np.ones((400, 2, 3)))
    else:
        # A large transform has other launch configurations, and so other kernels.
        for reality in True, False:
            large = Plan(4096, 0, 2048, "healpix", reality=reality, **options).config
            _both_ways(_L, 0, _NSIDE, "healpix", config=large, **options)
        _with_working_rings(config=large, **options)


def _apply_to_ones(operator: Operator, method: str) -> None:
    arrays = [np.ones(space.shape) for space in (operator.source, *operator.operands)]
    dispatch(Call(operator, method), *arrays)


def pixel_functions(method: str) -> None:
    """Apply the operators behind HEALPix's pixel functions, which always work in double precision."""
    for function in PIXEL_FUNCTIONS:
        for nest in False, True:
            _apply_to_ones(Lookup(function, 1, _NSIDE, nest, False), method)
    for operator in Regrade(2, False, 1, False), Bilinear(1, _NSIDE, False):
        _apply_to_ones(operator, method)
        _apply_to_ones(operator.transposed, method)


def lensing(method: str, precision: str) -> None:
    """Lens polarisation on rings and at points, and apply the adjoints."""
    for grid in {"kind": "healpix", "nside": _NSIDE}, {"kind": "points", "shape": [1], "epsilon": 1e-10}:
        operator = Lensing.checked(_L, 1e-7, grid, _L, False, 2, [(0, [2])], precision=precision)
        _apply_to_ones(operator, method)
        _apply_to_ones(operator.transposed, method)


def _healpix_options(**options: Any) -> None:
    """Reach the kernels behind keys, galactic cuts, pixel weights, and transforms in bands."""
    method = options["method"]
    skies = healpy.synfast(np.ones((4, _L)), _NSIDE, rng=healpy.Key(0), batch=2, **options)
    healpy.map2alm(skies, gal_cut=10, **options)
    # `use_pixel_weights` would store weights that no kernel has computed, so this applies the operator.
    weighting = PixelWeights(_NSIDE, False, single=in_single(options["precision"]))
    dispatch(Call(weighting, method), skies, np.zeros(weighting.operands[0].shape))
    problem = make_problem(_L, 0, _NSIDE, "healpix", layout="packed", precision=options["precision"])
    _apply_to_ones(Harmonic(problem, FORWARD_ADJOINT, cut=range(2, 4)), method)
    _apply_to_ones(Harmonic(problem, FORWARD, banded=True), method)


def _other_grids(**options: Any) -> None:
    """Transform on each kind of grid that has kernels of its own."""
    _both_ways(_L, sampling="mw", **options)
    plan = _both_ways(_L, sampling="mwss", **options)
    if options["method"] == "cuda":  # a large grid is resampled by FFTs, and not by a dense matrix
        _both_ways(_L, sampling="mwss", config=dataclasses.replace(plan.config, dense_rings=0), **options)
    _both_ways(_L, sampling="gl", mmax=1, **options)
    _both_ways(_L, sampling=grids.latlon([10, 20], [10, -110, 130]), **options)
    crowded_points = Plan(_L, sampling=grids.points(np.ones(RUN), 0.0), **options)
    crowded_points.inverse_adjoint(crowded_points.inverse(np.ones((_L, 2 * _L - 1))))


def _rotations(**options: Any) -> None:
    healpy.rotate_alm(np.ones(10, complex), 0.1, 0.2, 0.3, **options)
    f = wigner.inverse(np.ones((3, _L, 2 * _L - 1)), _L, 2, **options)
    wigner.forward(np.ones(f.shape), _L, 2, **options)


def _conversions(plan: Plan) -> None:
    """Bind the kernels that copy an array of another precision, dtype or layout."""
    backend = plan._tables.backend
    converter(backend, numbers(Parameter()), numbers(Parameter()), 1)
    scratch = backend.allocate(1 << 12)
    for dtype in "i2", "f8":
        view = View(scratch.address, (5,), np.dtype(dtype), None)
        strided.gatherer(backend, plan._problem.maps, view)(scratch, 0, 1, 0)


def everything(**options: Any) -> None:
    """Make the calls for `numbasht compile`. A kernel that they miss is compiled when it is first needed."""
    notebook(**options)
    _with_working_rings(**options)
    _healpix_options(**options)
    _other_grids(**options)
    _rotations(**options)
    lensing(**options)
    nested_plan = _both_ways(_L, 0, _NSIDE, "healpix", nest=True, **options)
    fitting.bind_all(nested_plan._tables.backend)
    _conversions(nested_plan)
    single = in_single(options["precision"])
    if options["method"] == "cuda":
        for config in every_block_shape(limits_of(devices.open_device(None)), single):
            _both_ways(_L, 0, _NSIDE, "healpix", config=config, **options)
    if not single:  # the rest has no kernels for single precision
        pixel_functions(options["method"])
        coupling = Coupling(_L, _L, 2, 2)
        _apply_to_ones(coupling, "cpu")
        _apply_to_ones(coupling.transposed, "cpu")


def _do_nothing(*arguments: Any) -> None:
    pass


class _AbsentGpu(nullcontext[None]):
    """A card that runs nothing, and notes each kernel that is bound. It also stands in for its events."""

    ordinal = table_stream = host_stream = upload_stream = download_stream = 0
    # Only the capability decides which kernels a card has, so the other limits are arbitrary.
    multiprocessors = 100
    shared_bytes = 227 << 10  # enough for the blocks of any card
    float64_slowdown = 1
    memory_bytes = 1 << 34

    def __init__(self, capability: tuple[int, int], builds: list[Build]) -> None:
        super().__init__()
        self.capability = capability
        self._builds = builds

    def __getattr__(self, name: str) -> Callable[..., None]:
        """Copies, waits and events do nothing, and no stream is ever being captured."""
        return _do_nothing

    def allocate(self, nbytes: int) -> Memory:
        block = np.zeros(max(nbytes, 16), np.uint8)
        return Memory(block.ctypes.data, nbytes, block)

    allocate_pinned = allocate

    def bind(self, kernel: Kernel, args: Any, bounds: cuda.Bounds, *launch_shape: int) -> Callable[..., None]:
        self._builds.append(cuda.build(kernel, args, bounds, self.capability))
        return _do_nothing

    def chained(self, launches: list[Any]) -> list[Any]:
        return launches

    def free_bytes(self) -> int:
        return self.memory_bytes

    def is_current(self) -> bool:
        return True

    def new_event(self, timing: bool = False) -> _AbsentGpu:
        return self


def _builds_of(calls: Callable[..., None], capability: Capability, single: bool) -> list[Build]:
    """List the kernels that `calls` bind. Calls on a GPU may need kernels of the CPU too."""
    builds: list[Build] = []
    gpu = capability and _AbsentGpu(capability, builds)
    for owner, name, stand_in in (
        (teams, "compiled", lambda kernel, args: builds.append(cpu.build(kernel, args))),
        (teams._Team, "run", _do_nothing),
        (devices, "_obstacle", lambda: (None if capability else "this rehearses the CPU", False)),
        (devices, "open_device", lambda ordinal: gpu),
        # Otherwise the products of these small maps would stay on the CPU.
        (_transforms, "_SMALLEST_BYTES_TO_KEEP_ON_GPU", 0),
    ):
        setattr(owner, name, stand_in)
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        calls(method="cuda" if capability else "cpu", precision=PRECISIONS[single])
    distinct = {repr(build.key): build for build in builds}.values()
    # A stage's kernels stay together, as a process translates the helpers that they share only once.
    return sorted(
        distinct, key=lambda build: [not build.kernel.name.startswith(name) for name in _SLOWEST_TO_COMPILE]
    )


def first_builds(capability: Capability, single: bool) -> list[Build]:
    """List the kernels that a cold cache compiles together."""
    return _builds_of(notebook, capability, single)


def all_builds(capability: Capability, single: bool) -> list[Build]:
    """List the kernels that `numbasht compile` compiles."""
    return _builds_of(everything, capability, single)


def shows_a_cold_cache(kernel: Kernel, beside_a_gpu: bool) -> bool:
    """Return whether a cache that lacks this kernel is likely to lack all those of `notebook`."""
    telling = _FIRST_MODULES if beside_a_gpu else _FIRST_MODULES + _EARLIER_MODULES
    return any(str(module).startswith(telling) for module in kernel.identity[1:])
