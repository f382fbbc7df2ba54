"""Host arrays through several calls on a GPU, and results written into some of a batch's fields."""

import numpy as np
import pytest

import numbasht
from numbasht._devices import recycling
from numbasht._devices.cuda import devices, transfers
from numbasht._frameworks.dispatch import dispatch
from numbasht._operators.base import FORWARD, INVERSE
from numbasht._runtime import crossing
from numbasht._runtime.call import cached_call
from tests.conftest import GPU
from tests.helpers.emulated_streams import queued
from tests.helpers.references import error, noise

SIZES = {"L": 3, "nside": 1, "sampling": "healpix", "layout": "packed", "dtype": "f8"}


@pytest.fixture(params=["emulated", GPU])
def device(request, monkeypatch):
    """Even tiny arrays go through the staging buffers, or into pinned blocks."""
    monkeypatch.setattr(recycling, "WORTH_KEEPING", 1)
    monkeypatch.setattr(transfers, "_SLICE_BYTES", 64)
    transfers._stagers.cache_clear()
    numbasht.clear_cache()
    if request.param == "emulated":
        monkeypatch.setattr("numbasht._threads._chosen", 1)
        with queued() as emulated:
            yield emulated
    else:
        yield devices.open_device(None)
    transfers._stagers.cache_clear()
    numbasht.clear_cache()


def polarised(direction, fields, result, method="cuda"):
    for spin, chosen in (0, slice(1)), (2, slice(1, 3)):
        call = cached_call("harmonic", method, direction=direction, spin=spin, **SIZES)
        dispatch(call, fields[..., chosen, :], into=result[..., chosen, :])
    return result


def there_and_back(maps):
    alms = polarised(FORWARD, maps, maps.library.empty(maps, (*maps.shape[:-1], 6), complex))
    return polarised(INVERSE, alms, maps.library.empty(maps, maps.shape, float)), alms


def expected(maps):
    plans = [numbasht.Plan(**SIZES, spin=spin, method="cpu") for spin in (0, 2)]
    alms = [plans[0].forward(maps[..., :1, :]), plans[1].forward(maps[..., 1:, :])]
    return np.concatenate(
        [plan.inverse(alm) for plan, alm in zip(plans, alms, strict=True)], -2
    ), np.concatenate(alms, -2)


@pytest.mark.parametrize(("batch", "dtype"), [((), "f8"), ((), ">f4"), ((3, 1), "i2")])
def test_each_array_crosses_once(device, rng, monkeypatch, batch, dtype):
    maps = np.asfortranarray(10 * noise(rng, (*batch, 3, 12), real=True)).astype(dtype)
    wanted, moved = [each.copy() for each in expected(maps)], []
    for name in "copy_in", "copy_out":
        copy = getattr(device, name)
        monkeypatch.setattr(device, name, lambda *args, copy=copy: (moved.append(args[2:]), copy(*args)))
    for _ in range(2):  # the second time, into pinned blocks
        moved.clear()
        results = crossing.crossing(there_and_back, [maps], device.ordinal, crossing._PART_BYTES // 2)
        assert max(map(error, results, wanted)) < 1e-14
        down = sum(nbytes for nbytes, stream in moved if stream == device.download_stream)
        assert down == sum(each.nbytes for each in results)
        del results
    assert {stream for _, stream in moved} == {device.upload_stream, device.download_stream}
    up = sum(nbytes for nbytes, stream in moved if stream == device.upload_stream)
    up //= 1 + hasattr(device, "queues")  # the emulator's `copy_in` calls its `copy_out`
    assert up == maps.size * (4 if dtype == ">f4" else 8)


def test_a_failure_leaves_no_work_behind(device, rng):
    def fail(maps):
        there_and_back(maps)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        crossing.crossing(fail, [maps := noise(rng, (3, 12), real=True)], device.ordinal, 1)
    assert recycling.idle_bytes() > 0
    numbasht.clear_cache()
    assert error(crossing.crossing(there_and_back, [maps], device.ordinal, 1)[0], expected(maps)[0]) < 1e-14


def test_results_go_into_some_fields_of_a_host_batch(any_method, rng):
    maps = noise(rng, (2, 2, 3, 12), real=True)
    assert (
        error(polarised(FORWARD, maps, np.full((2, 2, 3, 6), np.nan, complex), any_method), expected(maps)[1])
        < 1e-14
    )


def test_ctrl_c_in_the_last_wait_leaves_no_copy_running(device, rng, monkeypatch):
    finish, calls = crossing._Trip.finish, []

    def interrupted_once(trip):
        calls.append(trip)
        if len(calls) == 1:
            raise KeyboardInterrupt
        finish(trip)

    monkeypatch.setattr(crossing._Trip, "finish", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        crossing.crossing(there_and_back, [noise(rng, (3, 12), real=True)], device.ordinal, 1)
    assert len(calls) == 2 and not calls[0]._memory
