"""A transform whose workspace does not fit goes through its rings in bands."""

import re
from dataclasses import replace

import numpy as np
import pytest

import numbasht
from numbasht._devices.cpu.backend import CpuBackend
from numbasht._frameworks.dispatch import dispatch
from numbasht._operators.base import FORWARD, FORWARD_ADJOINT, INVERSE, INVERSE_ADJOINT
from numbasht._runtime import plans
from numbasht._runtime.call import checked_call
from tests.helpers.peers import healpy
from tests.helpers.references import error, noise, random_alm

CASES = {
    "nested": {"L": 7, "spin": -1, "nside": 2, "sampling": "healpix", "nest": True},
    "cut": {
        "L": 30,
        "spin": 2,
        "nside": 13,
        "sampling": "healpix",
        "layout": "packed",
        "cut_start": 9,
        "cut_stop": 40,
    },
    "westward": {"L": 5, "grid": numbasht.grids.latlon([80, 10, -10, -20], [10, -110, 130])._text},
    "resampled": {"L": 40, "sampling": "mw", "reality": True},
}


def compare(rng, method, direction, iterations, arguments):
    call = checked_call("harmonic", method, direction=direction, iter=iterations, **arguments)
    source = call.operator.source
    array = noise(rng, (2, *source.shape), real=not source.is_complex)
    in_bands = dispatch(replace(call, operator=call.operator.leaner), array)
    assert error(in_bands, dispatch(replace(call, placement="cpu"), array)) < 1e-13


@pytest.mark.parametrize("direction", [INVERSE, INVERSE_ADJOINT, FORWARD, FORWARD_ADJOINT])
@pytest.mark.parametrize("arguments", CASES.values(), ids=CASES)
def test_bands_give_what_the_whole_grid_gives(method, rng, direction, arguments):
    compare(rng, method, direction, 2, arguments)


def test_both_directions_and_a_refinement_on_any_device(any_method, rng):
    compare(rng, any_method, FORWARD, 1, {"L": 3, "nside": 1, "sampling": "healpix", "layout": "packed"})


@pytest.mark.parametrize("name", ["inverse", "forward"])
def test_bands_take_over_when_memory_is_short(rng, monkeypatch, name):
    L, nside, alm = 256, 128, random_alm(rng, 256)
    f = healpy.alm2map(alm, nside)
    array, expected = (alm, f) if name == "inverse" else (f, healpy.map2alm(f, L - 1, iter=0))
    whole, lean = (numbasht.Plan(L, 0, nside, "healpix", "cpu", layout="packed") for _ in range(2))
    getattr(whole, name)(array)
    backend, free = lean._tables.backend, 0
    monkeypatch.setattr(backend, "free_bytes", lambda: free)
    with pytest.raises(MemoryError) as refusal:
        getattr(lean, name)(array)
    free = int(re.search(r"needs (\d+) bytes", str(refusal.value))[1])
    assert error(getattr(lean, name)(array), expected) < 1e-12
    assert backend.workspace_bytes < whole._tables.backend.workspace_bytes - 0.7 * f.nbytes
    np.testing.assert_array_less(lean.nbytes, 1.1 * free)


def test_bands_take_over_when_an_allocation_fails(rng, monkeypatch):
    plan, alm = numbasht.Plan(64, 0, 32, "healpix", "cpu", layout="packed"), random_alm(rng, 64)
    allocate, refused = plan._tables.backend.allocate, []

    def small_blocks_only(nbytes):
        if nbytes > 100_000:
            refused.append(nbytes)
            raise MemoryError
        return allocate(nbytes)

    monkeypatch.setattr(plan._tables.backend, "allocate", small_blocks_only)
    for _ in range(2):
        assert error(plan.inverse(alm), healpy.alm2map(alm, 32)) < 1e-13 and refused


def test_the_cache_makes_room_before_bands_are_tried(rng, monkeypatch, empty_cache):
    numbasht.inverse(np.ones((3, 5)), 3, method="cpu")
    monkeypatch.setattr(
        CpuBackend, "free_bytes", lambda self: 1 << 30 if len(plans._entries) == 1 else 1_500_000
    )
    numbasht.inverse(np.ones((128, 255)), 128, 0, 64, "healpix", "cpu")
    (tables,) = plans._entries.values()
    assert list(tables._routes) == [(False, False)]
