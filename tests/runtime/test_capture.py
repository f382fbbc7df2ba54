"""Calls captured in a CUDA graph, on the emulated card and by CuPy and PyTorch."""

import gc
import time
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

import numbasht
from numbasht._devices.cuda import queued_work
from tests.helpers import references
from tests.helpers.array_libraries import CuPy, Emulated, Torch
from tests.helpers.emulated_streams import queued
from tests.helpers.references import error, noise

L, PIXELS = 3, 12
GRID = {"nside": 1, "sampling": "healpix", "reality": True}
REAL = [pytest.param(name, marks=pytest.mark.gpu) for name in ("CuPy", "Torch")]


@pytest.fixture(params=["Emulated", *REAL])
def library(request, empty_cache):
    if request.param == "Emulated":
        with queued() as device:
            yield Emulated(device)
    else:
        yield CuPy() if request.param == "CuPy" else Torch()


@contextmanager
def capturing(library, stream, array):
    """`graph.array` is for use in the block, and `graph.launch()` for after it."""
    graph = SimpleNamespace()
    with library.on(stream, array) as graph.array:
        if isinstance(library, Emulated):
            with library.device.capture(handle := library.handle(stream)) as own:
                yield graph
            graph.launch = lambda: own.launch(handle)
        elif isinstance(library, CuPy):
            stream.begin_capture()  # relaxed, or CuPy itself could not allocate
            try:
                yield graph
            finally:
                own = stream.end_capture()
            graph.launch = lambda: own.launch(stream)
        else:
            with library.xp.cuda.graph(own := library.xp.cuda.CUDAGraph(), stream=stream):
                yield graph
            graph.launch = own.replay


def replayed(library, graph, stream, f, result):
    library.copy_later(graph.array, source := library.put(f), stream)
    with library.on(stream, source):
        graph.launch()
    return library.get(result, stream)


def analysed(f):
    return references.adjoint(f, L, 0, "healpix", weighted=True)


@pytest.mark.parametrize("earlier_calls", [0, 4])
def test_replays_outlive_the_workspace_the_plan_and_the_cache(library, rng, earlier_calls):
    plan, stream = numbasht.Plan(L, method="cuda", **GRID), library.new_stream()
    array, f = library.put(np.zeros(PIXELS)), noise(rng, (3, PIXELS), real=True)
    for _ in range(earlier_calls):
        library.get(plan.forward(array))
    with capturing(library, stream, array) as graph:
        flm = plan.forward(graph.array)
        back = numbasht.inverse(flm, L, **GRID)
    assert error(replayed(library, graph, stream, f[0], flm), analysed(f[0])) < 1e-14
    assert error(library.get(plan.forward(library.put(f)))[1], analysed(f[1])) < 1e-14
    assert error(replayed(library, graph, stream, f[1], flm), analysed(f[1])) < 1e-14
    backend = weakref.ref(plan._tables.backend)
    del plan
    numbasht.clear_cache()
    gc.collect()
    assert backend() is None
    expected = references.inverse(analysed(f[2]), 0, "healpix", (PIXELS,)).real
    assert error(replayed(library, graph, stream, f[2], back), expected) < 1e-14


def test_a_graph_shares_no_workspace_and_gives_its_own_back(library, rng):
    plan, stream = numbasht.Plan(L, method="cuda", **GRID), library.new_stream()
    array, f = library.put(np.zeros(PIXELS)), noise(rng, PIXELS, real=True)
    library.get(plan.forward(array))
    held = plan.nbytes
    with capturing(library, stream, array) as graph:
        flm = plan.forward(graph.array)
    capture, own = weakref.ref(queued_work._captures[-1]), plan._tables.backend._workspace
    assert capture().workspace[0].keys() == own.keys() and plan.nbytes == held
    assert all(buffer.address != own[name].address for name, buffer in capture().workspace[0].items())
    numbasht.clear_cache()
    assert capture() and error(replayed(library, graph, stream, f, flm), analysed(f)) < 1e-14
    del graph
    gc.collect()
    deadline = time.monotonic() + 5
    while capture() and time.monotonic() < deadline:  # the driver tells us from a thread of its own
        numbasht.clear_cache()
    assert capture() is None


def test_a_graph_keeps_the_values_of_host_operands(library, rng):
    flm, angles, stream = noise(rng, (3, 5)), np.array([0.2, 0.3, 0.5]), library.new_stream()
    expected = [numbasht.rotate_flms(flm, 3, each, method="cpu") for each in (angles, 2 * angles)]
    with capturing(library, stream, library.put(np.zeros_like(flm))) as graph:
        first = numbasht.rotate_flms(graph.array, 3, angles)
        angles *= 2
        second = numbasht.rotate_flms(graph.array, 3, angles)
    angles[:] = np.nan
    for _ in range(2):
        assert error(replayed(library, graph, stream, flm, first), expected[0]) < 1e-15
        assert error(library.get(second, stream), expected[1]) < 1e-15


def test_calls_that_wait_are_refused_and_spoil_nothing(library, rng):
    plan, stream = numbasht.Plan(L, method="cuda", **GRID), library.new_stream()
    f = noise(rng, PIXELS, real=True)
    with capturing(library, stream, library.put(np.zeros(PIXELS))) as graph:
        with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
            plan.solve(graph.array)
        with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
            plan.forward(f, stream=stream)
        flm = plan.forward(graph.array)
    assert error(replayed(library, graph, stream, f, flm), analysed(f)) < 1e-14


def _constant_map(method="cuda", nside=512):
    return numbasht.inverse([[np.sqrt(4 * np.pi)]], 1, 0, nside, "healpix", method, True)


HOST_WORK = {
    "dropping a result": lambda kept: kept.clear(),
    "a call that recycles a result": lambda kept: (kept.clear(), _constant_map(), _constant_map()),
    "a call on the CPU": lambda kept: (kept.clear(), _constant_map("cpu")),
    "a call on a result": lambda kept: numbasht.forward(kept[0], 1, 0, 512, "healpix", "cuda", True),
    "a healpy function": lambda kept: numbasht.healpy.smoothing(kept[0], 0.1, lmax=2, iter=0, method="cuda"),
    "clearing the cache": lambda kept: (kept.clear(), numbasht.clear_cache()),
    "a first call": lambda kept: (numbasht.clear_cache(), _constant_map()),
}


@pytest.mark.gpu
@pytest.mark.parametrize("work", HOST_WORK.values(), ids=HOST_WORK)
@pytest.mark.parametrize("name", ["CuPy", "Torch"])
def test_another_streams_capture_survives_work_on_host_arrays(empty_cache, name, work):
    """PyTorch captures in the driver's strictest mode, and CuPy in its most relaxed."""
    library = CuPy() if name == "CuPy" else Torch()
    for _ in range(2):
        _constant_map()
    kept, stream = [_constant_map()], library.new_stream()
    with capturing(library, stream, library.put(np.zeros(5))) as graph:
        doubled = 2 * graph.array
        work(kept)
        result = doubled + 1
    assert replayed(library, graph, stream, np.arange(5.0), result).tolist() == [1, 3, 5, 7, 9]


@pytest.mark.gpu
def test_replays_and_calls_on_one_plan_may_overlap(rng):
    library, plan = CuPy(), numbasht.Plan(512, 0, 256, "healpix", "cuda", layout="packed")
    f, stream = noise(rng, (2, 12 * 256**2), real=True), library.new_stream()
    expected, other = [plan.forward(each) for each in f], library.put(f[1])
    with capturing(library, stream, library.put(f[0])) as graph:
        alm = plan.forward(graph.array)
    for _ in range(20):
        graph.launch()
        beside = plan.forward(other)
        np.testing.assert_array_equal(library.get(alm, stream), expected[0])
        np.testing.assert_array_equal(library.get(beside), expected[1])


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["by hand", "reduce-overhead"])
def test_a_training_step(how):
    torch, layers = Torch().xp, pytest.importorskip("numbasht.torch")
    plan = numbasht.Plan(8, nside=4, sampling="healpix", reality=True, method="cuda")
    analysis, synthesis = (kind(8, 24).cuda() for kind in (layers.RealSHT, layers.InverseRealSHT))

    def loss(x):
        flm = numbasht.forward(x, 8, nside=4, sampling="healpix", reality=True, iter=1)
        return synthesis(analysis(plan.inverse(flm).view(-1, 8, 24))).square().sum()

    def step(function, x):
        return (value := function(x)).detach(), torch.autograd.grad(value, x)[0]

    inputs = torch.randn(5, 2, 192, dtype=torch.float64, device="cuda")
    expected = [step(loss, x.clone().requires_grad_()) for x in inputs]
    held, before = inputs[0].clone().requires_grad_(), set(queued_work._captures)
    if how == "by hand":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = step(loss, held)
    else:
        compiled = torch.compile(loss, mode="reduce-overhead", fullgraph=True)
    for x, wanted in zip(inputs, expected, strict=True):
        held.detach().copy_(x)
        if how == "by hand":
            graph.replay()
        else:
            torch.compiler.cudagraph_mark_step_begin()
            results = step(compiled, held)
        torch.testing.assert_close(results, wanted, rtol=1e-12, atol=1e-12)
        plan.inverse(torch.ones(7, 8, 15, device="cuda"))
        numbasht.clear_cache()
    assert set(queued_work._captures) - before
