"""The CUDA kernels' logic under configurations that reach every branch: emulated, and on a real GPU."""

import dataclasses

import numpy as np
import pytest

import numbasht
from numbasht._devices.cuda import devices
from numbasht._geometry.problem import make_problem
from numbasht._operators.base import FORWARD, INVERSE
from numbasht._operators.routes import SphereTables
from numbasht._operators.spherical import Harmonic
from numbasht._planner import tile_products
from numbasht._runtime import selection
from numbasht._runtime.apply import apply
from numbasht.kernels.legendre.cuda import Blocks
from tests.conftest import GPU
from tests.helpers import references
from tests.helpers.emulator import emulated
from tests.helpers.references import error, noise, random_flm

SMALL_TILES = {"synthesis": Blocks(16, 2, 2), "analysis": Blocks(8, 4, 2)}


@pytest.fixture(params=["emulated", GPU])
def configured(request):
    """Makes a CUDA plan with some fields of the planner's configuration replaced."""

    def make(changes, *args, **options):
        config = dataclasses.replace(numbasht.Plan(*args, method="cuda", **options).config, **changes)
        if config.tile_product not in tile_products(devices.open_device(None).capability):
            pytest.skip(f"this GPU lacks {config.tile_product}")
        return numbasht.Plan(*args, method="cuda", config=config, **options)

    if request.param == "emulated":
        with emulated():
            yield make
    else:
        yield make


def check_both_directions(plan, rng, L, spin, sampling, real, batch=1):
    flm = random_flm(rng, L, spin, real, batch=(batch,))
    f = plan.inverse(flm)
    assert error(f, np.array([references.inverse(one, spin, sampling, f.shape[1:]) for one in flm])) < 1e-13
    g = noise(rng, f.shape, real)
    expected = np.array([references.adjoint(one, L, spin, sampling) for one in g])
    assert error(plan.inverse_adjoint(g), expected) < 1e-13


@pytest.mark.parametrize("tile_product", ["m16n8k4", "m8n8k4", "shuffle"])
def test_each_tile_product(configured, rng, tile_product):
    plan = configured({"tile_product": tile_product, **SMALL_TILES}, 20, 0, 7, "healpix", reality=True)
    check_both_directions(plan, rng, 20, 0, "healpix", True)


@pytest.mark.parametrize(("group_size", "spin", "batch"), [(8, -3, 1), (4, 2, 1), (2, 1, 3), (1, 0, 5)])
def test_group_sizes_share_columns_between_channels(configured, rng, group_size, spin, batch):
    plan = configured({"group_size": group_size}, 9, spin, 2, "healpix")
    check_both_directions(plan, rng, 9, spin, "healpix", False, batch)


@pytest.mark.parametrize(("precision", "tolerance"), [("double", 1e-13), ("single", 3e-6)])
@pytest.mark.parametrize(
    ("blocks", "group_size", "batch"),
    [
        (Blocks(16, 4, 3, 2), 8, 3),
        (Blocks(32, 4, 2, 2), 8, 2),
        (Blocks(16, 2, 2, 2), 2, 9),
        (Blocks(16, 3, 2, 2), 4, 1),
    ],
    ids=str,
)
def test_two_sets_of_columns_share_a_recurrence(
    configured, rng, blocks, group_size, batch, precision, tolerance
):
    changes = {"synthesis": blocks, "group_size": group_size}
    plan = configured(changes, 40, 0, 2, "healpix", layout="packed", mmax=9, precision=precision)
    alm = references.random_alm(rng, 40, mmax=9, batch=(batch,))
    expected = np.array([references.ducc_synthesis(one, 40, 0, "healpix", (48,), 9) for one in alm])
    assert error(plan.inverse(alm), expected) < tolerance


@pytest.mark.parametrize(("precision", "tolerance"), [("double", 1e-13), ("single", 3e-6)])
@pytest.mark.parametrize("warps", [1, 3, 8])
def test_analysis_adds_the_sums_of_any_number_of_warps(configured, rng, warps, precision, tolerance):
    """Eight warps take turns. The tiles have from one round to three."""
    changes = {"analysis": Blocks(16, warps, 1), "group_size": 8, "slabs": 1}
    options = {"sampling": "f1", "shape": (270, 4), "layout": "packed", "mmax": 16, "precision": precision}
    maps = noise(rng, (1, 270, 4), real=True)
    expected = np.array([references.ducc_adjoint(one, 70, 0, "f1", 16) for one in maps])
    assert error(configured(changes, 70, **options).inverse_adjoint(maps), expected) < tolerance


def test_several_tiles_and_slabs(configured, rng):
    plan = configured({"slabs": 2, **SMALL_TILES}, 60, 0, 36, "healpix", reality=True)
    check_both_directions(plan, rng, 60, 0, "healpix", True)


@pytest.mark.parametrize(
    ("threads", "L", "spin", "mmax", "tolerance"), [(64, 150, 2, 19, 1e-13), (512, 530, 0, 4, 3e-13)]
)
def test_sweeps_carry_from_tile_to_tile(configured, rng, threads, L, spin, mmax, tolerance):
    changes = {"sweep_threads": threads, "group_size": 8, **SMALL_TILES}
    plan = configured(changes, L, spin, 2, "healpix", layout="packed", mmax=mmax)
    alm = references.random_alm(rng, L, spin, mmax=mmax)
    assert (
        error(plan.inverse(alm), references.ducc_synthesis(alm, L, spin, "healpix", (48,), mmax)) < tolerance
    )
    maps = noise(rng, (2, 48) if spin else 48, real=True)
    assert (
        error(plan.inverse_adjoint(maps), references.ducc_adjoint(maps, L, spin, "healpix", mmax)) < tolerance
    )


@pytest.mark.parametrize("real", [False, True])
def test_a_block_of_the_ffts_prefetches_for_the_next(configured, monkeypatch, rng, real):
    monkeypatch.setattr("numbasht.kernels.ring_fft.cuda._pieces_ahead", lambda kind, limits: 1)
    plan = configured(SMALL_TILES, 5, sampling="f1", shape=(5, 14), reality=real)
    check_both_directions(plan, rng, 5, 0, "f1", real)


@pytest.mark.parametrize("nphi", [1, 2, 7, 30, 64, 77, 96, 101, 160, 236])
@pytest.mark.parametrize(
    "limits",
    [{}, {"fft_cells": 70}, {"fft_cells": 24}],
    ids=["whole", "split", "in parts"],
)
def test_ffts_of_any_length(configured, rng, nphi, limits):
    plan = configured(limits | SMALL_TILES, 6, sampling="f1", shape=(3, nphi), reality=True)
    check_both_directions(plan, rng, 6, 0, "f1", True)


@pytest.mark.parametrize(
    ("sampling", "L", "spin", "shape", "dense_rings"),
    [
        ("mw", 5, 0, None, 0),
        ("mw", 4, 1, None, 0),
        ("mwss", 4, -2, None, 0),
        ("mwss", 4, 0, None, 99),
        ("mwss", 5, -1, None, 99),
        ("cc", 6, 0, (11, 12), 99),
        ("f1", 3, 2, (21, 5), 99),
    ],
)
def test_resampling_matches_the_cpu(configured, rng, sampling, L, spin, shape, dense_rings):
    options = {"sampling": sampling, "shape": shape, "reality": spin == 0}
    plan = configured({"dense_rings": dense_rings, **SMALL_TILES}, L, spin, **options)
    cpu = numbasht.Plan(L, spin, method="cpu", **options)
    flm = random_flm(rng, L, spin, spin == 0)
    f = noise(rng, cpu.inverse(flm).shape, spin == 0)
    assert error(plan.forward(f), cpu.forward(f)) < 1e-14
    assert error(plan.forward_adjoint(flm), cpu.forward_adjoint(flm)) < 1e-14


def test_iteration_nested_order_and_single_precision_match_the_cpu(configured, rng):
    options = {"nest": True, "reality": True, "dtype": np.float64}
    f = noise(rng, 192, real=True).astype(np.float32)
    result = configured(SMALL_TILES, 11, 0, 4, "healpix", **options).forward(f, iter=2)
    assert error(result, numbasht.Plan(11, 0, 4, "healpix", "cpu", **options).forward(f, iter=2)) < 1e-14


@pytest.mark.parametrize(("sampling", "nside"), [("healpix", 2), ("mw", None)])
def test_maps_of_several_spins_share_launches(any_method, rng, sampling, nside):
    problem = dataclasses.replace(make_problem(5, 2, nside, sampling), spin_count=4)
    ordinal = selection.choose_ordinal(any_method, None)
    sphere = SphereTables(
        problem, selection.make_backend(ordinal, selection.default_config(problem, ordinal, 4))
    )
    flm, f = noise(rng, (4, 5, 9)), noise(rng, (4, *problem.maps.shape))
    for name, direction, values in ("inverse", INVERSE, flm), ("forward", FORWARD, f):
        plans = [numbasht.Plan(5, spin, nside, sampling, "cpu") for spin in (2, 1, 0, -1)]
        expected = np.array([getattr(plan, name)(one) for plan, one in zip(plans, values, strict=True)])
        assert (
            error(apply(Harmonic(problem, direction), [values], None, None, None, sphere), expected) < 1e-14
        )
