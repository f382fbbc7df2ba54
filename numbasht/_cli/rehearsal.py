"""Which kernels some calls need, found by making them with devices that only note what is bound.

It replaces parts of the package while it runs, so it is for a process of its own.
"""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np

from numbasht import grids, healpy, wigner
from numbasht._arrays.memory import View
from numbasht._arrays.namespace import narrowed_if
from numbasht._backends.building.batch import Capability, Workload
from numbasht._backends.cpu import teams
from numbasht._backends.cuda import devices
from numbasht._frameworks.dispatch import dispatch
from numbasht._geometry.problem import PRECISIONS, in_single, make_problem
from numbasht._operators import routes
from numbasht._operators.base import FORWARD, FORWARD_ADJOINT
from numbasht._operators.coupling import Coupling
from numbasht._operators.pixel_weights import PixelWeights
from numbasht._operators.spherical import Harmonic
from numbasht._plan import Plan
from numbasht._runtime import strided
from numbasht._runtime.call import Call
from numbasht._tables.working_rings import cheapest
from numbasht.healpy import _placement
from numbasht.kernels.binding import Build, Kernel, Memory
from numbasht.kernels.cpu import compiler as cpu
from numbasht.kernels.cuda import compiler as cuda
from numbasht.kernels.points import RUN

_NSIDE, _L = 8, 8  # the smallest nside that has a ring whose FFT is a convolution


def _both_ways(L: int, *sizes: Any, **options: Any) -> Plan:
    plan = Plan(L, *sizes, **options)
    flm = np.ones((L, 2 * L - 1))
    plan.forward_adjoint(flm, iter=1)
    plan.forward(np.ones(plan.inverse(flm).shape), iter=1)
    return plan


def _with_working_rings(**own: Any) -> None:
    """Only large transforms would choose them."""
    with mock.patch.object(
        routes, "cheapest", lambda problem, pairs, costs, _: cheapest(problem, pairs, costs, np.inf)
    ):
        _both_ways(32, 0, 33, "healpix", **own)


def notebook(**own: Any) -> None:
    """What nearly every user calls first. Its kernels are compiled together, as soon as one is needed."""
    maps = narrowed_if(in_single(own["precision"]), np.ones((3, 12 * _NSIDE**2)))
    healpy.synfast(np.ones((4, _L)) * [[2], [2], [2], [1]], _NSIDE, new=True, fwhm=0.1, **own)
    healpy.smoothing(maps, 0.1, **own)
    healpy.anafast(maps, **own)
    if own["method"] == "cpu":
        Plan(2, 0, 16, "healpix", **own).inverse(np.ones((400, 2, 3)))  # a large result has a kernel more
    else:
        large = Plan(4096, 0, 2048, "healpix", **own).config
        _both_ways(_L, 0, _NSIDE, "healpix", config=large, **own)
        _with_working_rings(config=large, **own)


def everything(**own: Any) -> None:
    """For `numbasht compile`. A kernel that no call here reaches is compiled when it is first needed."""
    notebook(**own)
    _with_working_rings(**own)
    method, single = own["method"], in_single(own["precision"])
    skies = healpy.synfast(np.ones((4, _L)), _NSIDE, rng=healpy.Key(0), batch=2, **own)
    healpy.map2alm(skies, gal_cut=10, **own)
    # Not through `use_pixel_weights`, which would store weights that no kernel has computed.
    weighing = PixelWeights(_NSIDE, False, single=single)
    dispatch(Call(weighing, method), skies, np.zeros(weighing.operands[0].shape))
    problem = make_problem(_L, 0, _NSIDE, "healpix", layout="packed", precision=own["precision"])
    gradient_of_a_cut = Harmonic(problem, FORWARD_ADJOINT, cut=range(2, 4))
    dispatch(Call(gradient_of_a_cut, method), np.ones(problem.coefficients.shape))
    dispatch(Call(Harmonic(problem, FORWARD, banded=True), method), np.ones(problem.maps.shape))
    for sampling in "mw", "mwss":
        _both_ways(_L, sampling=sampling, **own)
    _both_ways(_L, sampling="gl", mmax=1, **own)
    plan = _both_ways(_L, 0, _NSIDE, "healpix", nest=True, **own)
    plan.solve(np.ones(12 * _NSIDE**2), weights=1, maxiter=1)
    flm = np.ones((_L, 2 * _L - 1))
    _both_ways(_L, sampling=grids.latlon([10, 20], [10, -110, 130]), **own)
    points = Plan(_L, sampling=grids.points(np.ones(RUN), 0.0), **own)
    points.inverse_adjoint(points.inverse(flm))
    healpy.rotate_alm(np.ones(10, complex), 0.1, 0.2, 0.3, **own)
    f = wigner.inverse(np.stack(3 * [flm]), _L, 2, **own)
    wigner.forward(np.ones(f.shape), _L, 2, **own)
    for coupling in () if single else (Coupling(_L, _L, 2, 2), Coupling(_L, _L, 2, 2).transposed):
        dispatch(Call(coupling, "cpu"), np.ones(coupling.source.shape))
    backend = plan._tables.backend
    spare = backend.allocate(1 << 12)
    for dtype in "i2", "f8":
        view = View(spare.address, (5,), np.dtype(dtype), None)
        strided.gatherer(backend, plan._problem.maps, view)(spare, 0, 1, 0)
    if method == "cuda":
        _both_ways(_L, sampling="mwss", config=dataclasses.replace(plan.config, dense_rings=0), **own)


def _absent_gpu(capability: tuple[int, int], builds: list[Build]) -> Any:
    """Of a card's limits, only its capability decides which kernels it has."""

    def allocate(nbytes: int) -> Memory:
        block = np.zeros(max(nbytes, 16), np.uint8)
        return Memory(block.ctypes.data, nbytes, block)

    def bind(kernel: Kernel, args: Any, bounds: cuda.Bounds, *shape: int) -> Any:
        builds.append(cuda.build(kernel, args, bounds, capability))
        return device.launch

    limits = {
        "multiprocessors": 100,
        "shared_bytes": 64 << 10,
        "float64_slowdown": 1,
        "memory_bytes": 1 << 34,
    }
    methods: dict[str, Any] = {
        "allocate": allocate,
        "allocate_pinned": allocate,
        "bind": bind,
        "free_bytes": lambda: 1 << 34,
    }
    methods |= {"chained": list, "is_capturing": lambda stream: False}
    device = mock.MagicMock(ordinal=0, capability=capability, **limits, **methods)
    device.__exit__.return_value = False
    return device


@contextmanager
def _noting(capability: Capability) -> Iterator[list[Build]]:
    builds: list[Build] = []
    gpu = capability and _absent_gpu(capability, builds)
    with ExitStack() as patches:
        for owner, name, stand_in in (
            (teams, "compiled", lambda kernel, args: builds.append(cpu.build(kernel, args))),
            (teams._Team, "run", lambda *arguments: None),
            (devices, "_obstacle", lambda: (None if capability else "this rehearses the CPU", False)),
            (devices, "open_device", lambda ordinal: gpu),
            (_placement, "_WORTH_STAYING", 0),  # or the products of these small maps would stay on the CPU
        ):
            patches.enter_context(mock.patch.object(owner, name, stand_in))
        yield builds


def builds_of(capability: Capability, workload: Workload) -> list[Build]:
    """For `notebook` or `everything`. Calls on a GPU may need kernels of the CPU too."""
    with _noting(capability) as builds, warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        calls = {"notebook": notebook, "everything": everything}[workload[0]]
        calls(method="cuda" if capability else "cpu", precision=PRECISIONS[workload[1]])
    return list({repr(build.key): build for build in builds}.values())
