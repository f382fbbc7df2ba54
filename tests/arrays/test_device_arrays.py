"""Device arrays and their streams: emulated, and from each library on a real GPU."""

import ctypes
import gc
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import numbasht
from numbasht._arrays.memory import stream_handle
from numbasht._devices.cuda import devices
from tests.helpers import array_libraries, references, wigner_matrices
from tests.helpers.array_libraries import CuPy, Emulated, Numba, Torch
from tests.helpers.emulated_streams import EmulatedArray, QueuedDevice, queued
from tests.helpers.references import error, noise, random_flm

L, PIXELS = 3, 12
GRID = {"nside": 1, "sampling": "healpix"}


@pytest.fixture(
    params=["Emulated", *(pytest.param(n, marks=pytest.mark.gpu) for n in ("CuPy", "Torch", "Numba"))]
)
def library(request):
    if request.param == "Emulated":
        with queued() as device:
            yield Emulated(device)
    else:
        yield getattr(array_libraries, request.param)()


@pytest.fixture
def plan(library):
    return numbasht.Plan(L, method="cuda", reality=True, **GRID)


def analysed(f):
    f = np.asarray(f.real, float)
    flm = [references.adjoint(one, L, 0, "healpix", weighted=True) for one in f.reshape(-1, PIXELS)]
    return np.reshape(flm, (*f.shape[:-1], L, 2 * L - 1))


def test_the_same_kind_of_array_comes_back(library, plan, rng):
    f = noise(rng, PIXELS, real=True)
    array = library.put(f)
    flm = numbasht.forward(array, L, reality=True, **GRID)
    assert type(flm) is type(array) and error(library.get(flm), analysed(f)) < 1e-14
    np.testing.assert_array_equal(library.get(flm), plan.forward(f))
    back = library.get(plan.inverse(flm))
    assert error(back, references.inverse(analysed(f), 0, "healpix", (PIXELS,)).real) < 1e-14
    np.testing.assert_array_equal(library.get(array), f)


VIEWS = {
    "every other pixel": ((2, 24), lambda xp, a: a[:, 1::2]),
    "transposed": ((12, 2), lambda xp, a: a.swapaxes(0, 1)),
    "broadcast": ((12,), lambda xp, a: xp.broadcast_to(a, (2, 12))),
    "offset": ((13,), lambda xp, a: a[1:]),
    "reversed": ((2, 12), lambda xp, a: a[::-1, ::-1]),
}


@pytest.mark.parametrize("name", VIEWS)
def test_views(library, plan, rng, name):
    if name == "reversed" and isinstance(library, Torch | Numba):
        pytest.skip("this library has no negative strides")
    shape, view = VIEWS[name]
    f = noise(rng, shape, real=True)
    assert error(library.get(plan.forward(library.put(f, view))), analysed(view(np, f))) < 1e-14


@pytest.mark.parametrize("dtype", ["f4", "c8", "c16", "f2", "i2", "i8", "u1", "?"])
def test_dtypes(library, plan, rng, dtype):
    f = 50 * noise(rng, PIXELS, real=dtype[0] != "c")
    f = (f > 0 if dtype == "?" else abs(f) if dtype == "u1" else f).astype(dtype)
    single, flm = dtype in ("f4", "c8"), library.get(plan.forward(library.put(f)))
    assert flm.dtype == (np.complex64 if single else np.complex128)
    assert error(flm, analysed(f)) < (1e-7 if single else 1e-14)


def test_sentinels_and_nan_in_a_strided_batch_that_goes_in_chunks(library, plan, rng):
    f = noise(rng, (3, 24), real=True).astype(np.float32)
    expected = analysed(f[:, ::2] * (np.arange(PIXELS) != 3))
    f[:, 6], f[1, 0] = -1.6375e30, np.nan
    plan._tables.backend.batch_bytes = 1
    flm = library.get(plan.forward(library.put(f, lambda xp, a: a[:, ::2])))
    assert error(flm[::2], expected[::2]) < 1e-7 and np.isnan(flm[1, 0, L - 1])


def test_an_empty_batch(library, plan):
    array = library.put(np.empty((0, PIXELS)))
    for flm in plan.forward(array), numbasht.forward(array, L, **GRID):
        assert (type(flm), tuple(flm.shape)) == (type(array), (0, L, 2 * L - 1))


def test_out(library, plan, rng):
    f = noise(rng, PIXELS, real=True)
    array, out = library.put(f), library.put(np.full((L, 2 * L - 1), np.nan, complex))
    assert plan.forward(array, out=out) is out
    assert error(library.get(out), analysed(f)) < 1e-14
    for unsuitable, message in [
        (library.put(np.zeros((L, 2 * L), complex)), "shape"),
        (library.put(np.zeros((L, 2 * L - 1), np.complex64)), "dtype"),
        (library.put(np.zeros((2 * L - 1, L), complex), lambda xp, a: a.swapaxes(0, 1)), "contiguous"),
    ]:
        with pytest.raises(ValueError, match=f"out must .*{message}"):
            plan.forward(array, out=unsuitable)
    with pytest.raises(ValueError, match="overlap"):
        numbasht.Plan(L, method="cuda").forward(out, out=out)
    for given, unsuitable in (array, analysed(f)), (f, out):
        with pytest.raises(TypeError, match="kind of array"):
            plan.forward(given, out=unsuitable)


def test_the_cpu_refuses_device_arrays_and_streams(library):
    array, on_cpu = library.put(np.ones(PIXELS)), numbasht.Plan(L, method="cpu", **GRID)
    for call in on_cpu.forward, on_cpu.solve, lambda f: numbasht.forward(f, L, method="cpu", **GRID):
        with pytest.raises(ValueError, match="f must be a host array"):
            call(array)
    with pytest.raises(ValueError, match="stream must be None"):
        on_cpu.forward(np.ones(PIXELS), stream=library.new_stream())


@pytest.mark.parametrize("given_as", ["current", "object", "handle"])
def test_a_side_stream_is_followed_and_never_waited_for(library, plan, rng, given_as):
    f, stream = noise(rng, PIXELS, real=True), library.new_stream()
    fresh, stale = library.put(f), library.put(np.zeros(PIXELS))

    def transform():
        if given_as == "current":
            with library.on(stream, stale) as array:
                return plan.forward(array)
        return plan.forward(stale, stream=stream if given_as == "object" else library.handle(stream))

    assert not library.get(transform(), stream).any()
    with library.held_up(stream):
        library.copy_later(stale, fresh, stream)
        flm = transform()
    assert error(library.get(flm, stream), analysed(f)) < 1e-14


def test_the_stream_that_out_names_is_ordered_before_and_after(library, plan, rng):
    f, spoilt = noise(rng, PIXELS, real=True), np.full((L, 2 * L - 1), np.nan, complex)
    array, earlier, out, stream = (
        library.put(f),
        library.put(spoilt),
        library.put(spoilt),
        library.new_stream(),
    )
    library.get(plan.forward(array))
    with library.on(stream, out) as named, library.held_up(stream):
        library.copy_later(out, earlier, stream)
        plan.forward(array, out=named)
    assert error(library.get(named, stream), analysed(f)) < 1e-14


def test_queued_rotations_keep_their_own_angles(library, rng):
    flm, angles, stream = random_flm(rng, L), rng.normal(size=(2, 3)), library.new_stream()
    with library.on(stream, library.put(flm)) as array:
        library.get(numbasht.rotate_flms(array, L, (0, 0, 0)), stream)
        with library.held_up(stream):
            results = [numbasht.rotate_flms(array, L, own) for own in angles]
    for result, own in zip(results, angles, strict=True):
        assert error(library.get(result, stream), wigner_matrices.rotated(flm, *own)) < 1e-14


def test_streams_take_turns_at_a_plans_workspace(library, plan, rng):
    """The second stream's result must wait for the first stream, which is held up with work in hand."""
    f = noise(rng, (2, PIXELS), real=True)
    arrays, streams = [library.put(one) for one in f], [library.new_stream() for _ in f]

    def transform():
        return [plan.forward(array, stream=stream) for array, stream in zip(arrays, streams, strict=True)]

    assert all(library.get(*pair).any() for pair in zip(transform(), streams, strict=True))
    library.copy_later(arrays[1], arrays[0], streams[1])
    with library.held_up(streams[0]):
        results = transform()
    last = library.get(results[1], streams[1])
    first = results[0].values if isinstance(library, Emulated) else library.get(results[0], streams[0])
    assert error(last, analysed(f[0])) < 1e-14 and error(first, analysed(f[0])) < 1e-14


def test_a_host_array_waits_for_the_stream_that_fills_it(rng):
    f, pinned, stream = noise(rng, PIXELS, real=True), np.zeros(PIXELS), 0x30000
    with queued() as device:
        device.copy_out(pinned.ctypes.data, f.ctypes.data, f.nbytes, stream)
        flm = numbasht.Plan(L, method="cuda", reality=True, **GRID).forward(pinned, stream=stream)
    assert error(flm, analysed(f)) < 1e-14


def test_an_array_on_another_gpu_is_refused():
    with queued() as device:
        plan = numbasht.Plan(L, method="cuda", device=device.ordinal, **GRID)
        here, elsewhere = (EmulatedArray.empty(each, (PIXELS,), complex) for each in (device, QueuedDevice()))
        with pytest.raises(
            ValueError, match=f"plan's GPU, {device.ordinal}; got .* {elsewhere.device.ordinal}"
        ):
            plan.forward(elsewhere)
        with pytest.raises(TypeError, match="on its device"):
            plan.inverse(EmulatedArray.empty(device, (L, 2 * L - 1), complex), out=elsewhere)
        assert plan.forward(here).device is device


def test_forms_of_stream():
    def stream(**attributes):
        return type("SomeStream", (), attributes)()

    for form in [
        1 << 40,
        np.int64(1 << 40),
        stream(ptr=1 << 40),
        stream(cuda_stream=1 << 40),
        stream(handle=ctypes.c_void_p(1 << 40)),
        stream(__int__=lambda self: 1 << 40),
        SimpleNamespace(__cuda_stream__=lambda: (0, 1 << 40)),
    ]:
        assert stream_handle(form) == 1 << 40
    assert [stream_handle(form) for form in (0, 1, 2, stream(handle=ctypes.c_void_p()))] == [0, 0, 2, 0]
    for wrong in -1, 3, 2**64, 1.0, True, "0", SimpleNamespace(ptr=1 << 40), type(stream(ptr=0)):
        with pytest.raises((TypeError, ValueError), match="stream must be"):
            stream_handle(wrong)


@pytest.mark.gpu
def test_lazy_conjugates_negatives_and_bfloat16(rng):
    library, f = Torch(), noise(rng, PIXELS)
    plan, tensor = numbasht.Plan(L, 1, method="cuda", **GRID), library.put(f)
    short = tensor.real.to(library.xp.bfloat16)
    for view, values in (
        (tensor.conj(), f.conj()),
        (tensor.conj().imag, -f.imag),
        (short, short.double().cpu().numpy()),
    ):
        expected = references.adjoint(values + 0j, L, 1, "healpix", weighted=True)
        assert error(library.get(plan.forward(view)), expected) < 1e-14


@pytest.mark.gpu
def test_any_librarys_stream_serves_any_librarys_array(rng):
    libraries, f = (CuPy(), Torch(), Numba()), noise(rng, PIXELS, real=True)
    plan = numbasht.Plan(L, method="cuda", reality=True, **GRID)
    for lender in libraries:
        stream = lender.new_stream()
        for library in libraries:
            array = library.put(f)
            for given, handle in (stream, lender.handle(stream)), (0, 0), (2, 2):
                flm = plan.forward(array, stream=given)
                with library.device:
                    library.device.wait(handle)
                assert error(library.get(flm), analysed(f)) < 1e-14
        assert error(plan.forward(f, stream=stream), analysed(f)) < 1e-14


@pytest.mark.gpu
def test_a_numba_result_keeps_its_stream_alive(rng):
    library, f = Numba(), noise(rng, PIXELS, real=True)
    plan = numbasht.Plan(L, method="cuda", reality=True, **GRID)
    flm = plan.forward(library.put(f), stream=library.new_stream())
    gc.collect()
    library.cuda.current_context().deallocations.clear()
    assert error(library.get(flm), analysed(f)) < 1e-14


@pytest.mark.gpu
def test_threads_with_streams_of_their_own_share_a_plan(rng):
    libraries, flm = (CuPy(), Torch(), CuPy(), Numba()), references.random_flm(rng, 128, batch=(4,))
    plan, failures = numbasht.Plan(128, 0, 64, "healpix", "cuda"), []
    expected = [plan.inverse(one) for one in flm]

    def work(library, stream, array, f):
        try:
            with library.on(stream, array) as array:
                for result in [plan.inverse(array) for _ in range(20)]:
                    np.testing.assert_array_equal(library.get(result, stream), f)
        except BaseException as failure:
            failures.append(failure)

    threads = [
        threading.Thread(target=work, args=(library, library.new_stream(), library.put(one), f))
        for library, one, f in zip(libraries, flm, expected, strict=True)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures


@pytest.mark.gpu
def test_the_current_context_is_left_as_it_was_found():
    from cuda.bindings import driver

    def current():
        return int(driver.cuCtxGetCurrent()[1])

    def work():
        seen.append(current())
        plan = numbasht.Plan(L, method="cuda", device=0, **GRID)
        plan.solve(plan.inverse(plan.forward(np.ones(PIXELS))))
        del plan
        seen.append(current())

    seen = []
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    with devices.open_device(0):
        work()
    primary = int(driver.cuDevicePrimaryCtxRetain(driver.cuDeviceGet(0)[1])[1])
    assert seen == [0, 0, primary, primary]
    with pytest.raises(ValueError, match="device must be less than"):
        numbasht.Plan(L, device=999)


@pytest.mark.gpu
def test_solve_stays_on_the_device(rng):
    plan, f = numbasht.Plan(8, 2, 4, "healpix", "cuda"), noise(rng, (2, 192))
    expected = plan.solve(f)
    for library in CuPy(), Torch(), Numba():
        stream = library.new_stream()
        with library.on(stream, library.put(f)) as array:
            solution = plan.solve(array)
        assert type(solution.flm) is type(array) and solution.converged.all()
        np.testing.assert_array_equal(library.get(solution.flm, stream), expected.flm)


@pytest.mark.gpu
def test_a_result_too_large_for_the_gpu():
    plan = numbasht.Plan(64, 0, 256, "healpix", "cuda")
    flm = np.zeros((64, 127), complex)
    flm[0, 63] = np.sqrt(4 * np.pi)
    for library in CuPy(), Torch(), Numba():
        with pytest.raises(MemoryError):
            plan.inverse(library.put(flm, lambda xp, a: xp.broadcast_to(a, (100_000, 64, 127))))
        np.testing.assert_allclose(library.get(plan.inverse(library.put(flm))), 1, rtol=1e-14)
