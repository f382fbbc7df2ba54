import os
import pickle
import time
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
import pytest

import numbasht
from numbasht import _threads
from numbasht._runtime import plans
from tests.helpers import references
from tests.helpers.jacobians import HEALPIX, METHODS, PLANS, bound, random_input
from tests.helpers.references import error, noise
from tests.helpers.scripts import run_script

da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")

forward = partial(numbasht.forward, **HEALPIX, reality=True, method="cpu")


def test_the_result_is_lazy_and_keeps_the_batch_chunks(rng):
    flm = references.random_flm(rng, 4, spin=1, batch=(5, 2))
    numbasht.clear_cache()
    f = numbasht.inverse(da.from_array(flm, (2, 1, 4, 7)), spin=1, **HEALPIX)
    assert f.chunks == ((2, 2, 1), (1, 1), (48,)) and plans.cached_bytes() == 0
    assert error(f.compute()[4, 1], references.inverse(flm[4, 1], 1, "healpix", (48,))) < 1e-13


@pytest.mark.parametrize("options", PLANS[:4])
@pytest.mark.parametrize("batch", [(), (3,)])
def test_an_array_chunked_along_the_sphere_is_rechunked(rng, options, batch):
    plan = numbasht.Plan(**options, method="cpu")
    for name in METHODS:
        x = random_input(rng, options, name, batch)
        lazy, expected = bound(plan, name)(da.from_array(x, 3)), bound(plan, name)(x)
        assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
        assert error(lazy.compute(), expected) < 1e-14


@pytest.mark.parametrize(("given", "dtype"), [("f4", None), (">f4", None), ("i4", None), ("f8", "float32")])
def test_the_declared_dtype_is_the_computed_one(given, dtype):
    f = np.ones((2, 48), given)
    lazy = forward(da.from_array(f, (1, 48)), dtype=dtype)
    assert lazy.dtype == lazy.compute().dtype == forward(f, dtype=dtype).dtype


def test_masked_chunks_and_unknown_batch_sizes(rng):
    f = np.ma.masked_greater(noise(rng, (4, 48), real=True), 1)
    chosen = da.from_array(f, (2, 48))[da.arange(4, chunks=2) > 0]
    result = forward(chosen).compute()
    assert type(result) is np.ndarray and error(result, forward(f.filled(0)[1:])) < 1e-14


def test_the_graph_is_small_and_named_by_its_arguments():
    f = da.ones((2, 12 * 512**2), chunks=(1, -1))
    large = partial(forward, f, L=1024, nside=512)
    assert large().name == large().name != large(iter=1).name
    assert len(pickle.dumps(large())) < 10_000


def test_tasks_take_turns_with_the_threads_of_the_scheduler():
    running, seen = [], []

    def record(call, chunks):
        running.append(chunk := chunks[0])
        time.sleep(0.01)  # lets the other threads in, if they can
        seen.append((len(running), _threads.num_threads()))
        running.pop()
        return forward(chunk)

    with (
        mock.patch("numbasht._frameworks.dask.run", record),
        mock.patch.object(_threads, "_chosen", 8),
        mock.patch("multiprocessing.parent_process", lambda: None),
        da.core.config.set(scheduler="threads", num_workers=3),
    ):
        forward(da.ones((6, 48), chunks=(1, 48))).compute()
    assert seen == [(1, 3)] * 6


def test_errors_come_before_any_computation():
    plan = numbasht.Plan(**HEALPIX, method="cpu")
    with pytest.raises(ValueError, match=r"f must have shape \(\.\.\., 48\)"):
        plan.forward(da.ones((2, 47)))
    with pytest.raises(TypeError, match="f must hold numbers"):
        plan.forward(da.zeros(48, dtype="U1"))
    with pytest.raises(ValueError, match="out must be None for a Dask array"):
        plan.forward(da.ones(48), out=np.zeros((4, 7), complex))
    with pytest.raises(TypeError, match=r"f must be a concrete array.*Dask"):
        plan.solve(da.ones(48))


def _die_once(chunk, folder, block_id=None):
    """The worker that first meets the fifth chunk ends there, with the results that it holds."""
    if block_id[0] == 4 and not (folder / "died").exists():
        (folder / "died").touch()
        os._exit(1)
    return chunk


def _cached_plans():
    return len(plans._entries)


@contextmanager
def local_client(folder, workers):
    loopback = {
        "host": "127.0.0.1",
        "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    }
    with (
        distributed.LocalCluster(
            n_workers=workers, threads_per_worker=2, local_directory=str(folder), **loopback
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def test_a_cluster_gives_the_serial_result_even_if_a_worker_dies(rng, tmp_path):
    f = noise(rng, (16, 48), real=True)
    expected, lazy = forward(f, iter=2), da.from_array(f, (2, 48))
    with local_client(tmp_path, 2) as client:
        for iterations, worker in enumerate(client.nthreads()):  # equal work would be done only once
            result = client.compute(forward(lazy, iter=iterations), workers=[worker]).result(120)
            assert error(result, forward(f, iter=iterations)) < 1e-14
        assert list(client.run(_cached_plans).values()) == [1, 1]
        before = set(client.run(os.getpid).values())
        fragile = lazy.map_blocks(_die_once, tmp_path, meta=lazy._meta)
        assert error(client.compute(forward(fragile, iter=2)).result(120), expected) < 1e-14
        assert (tmp_path / "died").exists() and not before <= set(client.run(os.getpid).values())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_a_child_works_though_another_thread_was_in_a_task():
    script = """
        import os, signal, threading, dask.array as da, numbasht
        from numbasht._frameworks import dask

        def transform():
            return numbasht.forward(da.ones(12), 1, 0, 1, "healpix", "cpu").compute(scheduler="sync")

        def stall(*arguments):
            inside.set()
            threading.Event().wait()

        transform()
        run, dask.run, inside = dask.run, stall, threading.Event()
        threading.Thread(target=transform, daemon=True).start()
        inside.wait()
        dask.run = run
        if os.fork() == 0:
            signal.alarm(60)
            print(transform()[0, 0].real.round(6), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_script(script).split() == ["3.544908"]


def _backends():
    return [entry.backend.name for entry in plans._entries.values()]


@pytest.mark.gpu
def test_a_worker_with_a_gpu_takes_numpy_and_cupy_chunks(rng, tmp_path):
    cupy, f = pytest.importorskip("cupy"), noise(rng, (6, 48), real=True)
    on_host, expected = da.from_array(f, (2, 24)), forward(f, iter=2)
    with local_client(tmp_path, 1) as client:
        assert error(client.compute(forward(on_host, iter=2, method="cuda")).result(120), expected) < 1e-14
        on_gpu = forward(on_host.map_blocks(cupy.asarray), iter=2, method="auto")
        for result in client.compute(on_gpu).result(120), on_gpu.compute(scheduler="threads"):
            assert isinstance(result, cupy.ndarray) and error(result.get(), expected) < 1e-14
        assert [set(names) for names in client.run(_backends).values()] == [{"cuda"}]
