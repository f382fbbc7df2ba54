"""Host arrays through several calls on a GPU, and results written into some of a batch's fields."""

import ctypes
import weakref
from contextlib import nullcontext

import numpy as np
import pytest

import numbasht
from numbasht._devices import recycling
from numbasht._devices.cuda import devices, transfers
from numbasht._frameworks.dispatch import dispatch
from numbasht._operators.base import FORWARD, INVERSE
from numbasht._runtime import pipeline
from numbasht._runtime.call import cached_call
from tests.conftest import GPU
from tests.helpers.array_libraries import CuPy, Emulated
from tests.helpers.emulated_streams import queued
from tests.helpers.references import error, noise

SIZES = {"L": 3, "nside": 1, "sampling": "healpix", "layout": "packed", "dtype": "f8"}


@pytest.fixture(params=["emulated", GPU])
def device(request, monkeypatch):
    """Even tiny arrays go through the staging buffers, and into recycled blocks."""
    monkeypatch.setattr(recycling, "WORTH_KEEPING", 1)
    monkeypatch.setattr(transfers, "_DIRECT_BYTES", 64)
    monkeypatch.setattr(transfers, "_BUFFER_BYTES", 128)
    numbasht.clear_cache()
    if request.param == "emulated":
        monkeypatch.setattr("numbasht._threads._chosen", 1)
        with queued() as emulated:
            yield emulated
    else:
        yield devices.open_device(None)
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
    for _ in range(2):  # the second time, into recycled blocks
        moved.clear()
        results = pipeline.run_pipelined(there_and_back, [maps], device.ordinal, pipeline._PART_BYTES // 2)
        assert max(map(error, results, wanted)) < 1e-14
        down = sum(nbytes for nbytes, stream in moved if stream == device.download_stream)
        assert down == sum(each.nbytes for each in results)
        del results
    assert {stream for _, stream in moved} == {device.upload_stream, device.download_stream}
    up = sum(nbytes for nbytes, stream in moved if stream == device.upload_stream)
    up //= 1 + hasattr(device, "queues")  # the emulator's `copy_in` calls its `copy_out`
    assert up == maps.size * (4 if dtype == ">f4" else 8)


def test_a_failure_frees_the_memory_once_its_work_is_done(device, rng, monkeypatch):
    def fail(maps):
        there_and_back(maps)
        raise KeyboardInterrupt

    def watched(*arguments):
        blocks.append(weakref.ref(block := allocate(*arguments)))
        return block

    allocate, blocks, maps = pipeline._allocate, [], noise(rng, (3, 12), real=True)
    monkeypatch.setattr(pipeline, "_allocate", watched)
    with pytest.raises(KeyboardInterrupt) as _traceback_is_kept:
        pipeline.run_pipelined(fail, [maps], device.ordinal, 1)
    assert len(blocks) == 3 and not any(block() for block in blocks)
    results = pipeline.run_pipelined(there_and_back, [maps], device.ordinal, 1)
    assert error(results[0], expected(maps)[0]) < 1e-14


def test_an_input_that_no_call_reads_can_be_a_result(device, rng):
    maps = noise(rng, (3, 3, 12), real=True)
    (result,) = pipeline.run_pipelined(lambda fields: [fields], [maps], device.ordinal, pipeline._PART_BYTES)
    np.testing.assert_array_equal(result, maps)


def test_a_batch_in_chunks_goes_through_the_staging_buffers(device, rng):
    flm = noise(rng, (3, 3, 5))
    plan = numbasht.Plan(3, 0, 1, "healpix", "cuda")
    plan._tables.backend.batch_bytes = 1
    assert error(plan.inverse(flm), numbasht.inverse(flm, 3, 0, 1, "healpix", "cpu")) < 1e-14
    buffers = [weakref.ref(buffer) for buffer, _ in transfers._idle_buffers[device]]
    numbasht.clear_cache()
    assert buffers and not any(buffer() for buffer in buffers)


@pytest.mark.parametrize("count", [4, 100])
def test_a_host_operand_that_the_user_pinned_is_read_at_once(device, count):
    library = Emulated(device) if hasattr(device, "queues") else CuPy()
    stream, received = library.new_stream(), np.zeros(count)
    with device:
        pinned, on_gpu = device.allocate_pinned(8 * count), device.allocate(8 * count)
        values = np.ctypeslib.as_array((ctypes.c_double * count).from_address(pinned.address))
        values[:] = 1
        with library.held_up(stream) if count == 4 else nullcontext():
            transfers.to_device(device, on_gpu.address, pinned.address, 8 * count, library.handle(stream))
            values[:] = 2
        transfers.to_host(device, received.ctypes.data, on_gpu.address, 8 * count, library.handle(stream))
    assert (received == 1).all()


def test_results_go_into_some_fields_of_a_host_batch(any_method, rng):
    maps = noise(rng, (2, 2, 3, 12), real=True)
    assert (
        error(polarised(FORWARD, maps, np.full((2, 2, 3, 6), np.nan, complex), any_method), expected(maps)[1])
        < 1e-14
    )
