"""A grid as a value."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest

import numbasht
from numbasht import grids
from tests.helpers.peers import healpy
from tests.helpers.references import error, random_flm

MAKERS = {
    "rings": lambda: grids.rings([2.0, 0.5], 5, [0.1, 0.2], [1.0, 2.0]),
    "flat rings": lambda: grids.rings([2.0, 0.5], [5, 3]),
    "latlon": lambda: grids.latlon(np.linspace(-90, 90, 7), 180 - 40 * np.arange(9)),
    "band": lambda: grids.latlon([10, 20], -40 * np.arange(9)),
    "octahedral": lambda: grids.octahedral(4),
    "healpix": lambda: grids.healpix(2),
    "nested": lambda: grids.healpix(2, nest=True),
    "cap": lambda: grids.healpix(2, rings=range(2)),
    "points": lambda: grids.points([[0.3], [2.0]], [0.0, 1.0, 9.0], epsilon=1e-13),
    **{name: lambda name=name: numbasht.Plan(6, sampling=name).grid for name in ("mw", "mwss", "dh", "gl")},
}
each_grid = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


def test_grids_are_equal_by_content():
    made = [
        (make(), make(), pickle.loads(pickle.dumps(make())), copy.deepcopy(make()))
        for make in MAKERS.values()
    ]
    assert [len(set(alike)) for alike in made] == [1] * len(MAKERS)
    assert len({alike[0] for alike in made}) == len(MAKERS)
    assert max(len(repr(alike[0])) for alike in made) < 50


@each_grid
def test_values_lie_at_theta_and_phi(rng, make):
    grid, flm = make(), random_flm(rng, 4, 1)
    expected = numbasht.evaluate(flm, grid.theta, grid.phi, 4, 1, epsilon=1e-13)
    assert (
        expected.shape == grid.shape and error(numbasht.inverse(flm, 4, 1, sampling=grid), expected) < 1e-12
    )


@each_grid
def test_a_plan_keeps_its_grid(rng, make):
    plan, flm = numbasht.Plan(4, sampling=make()), random_flm(rng, 4)
    stored = pickle.dumps(plan)
    assert b"numbasht._" not in stored and b"grids._" not in stored
    again = pickle.loads(stored)
    assert again == plan and again.grid == make() and (again.inverse(flm) == plan.inverse(flm)).all()


@pytest.mark.parametrize("name", ["latlon", "octahedral", "mw", "mwss", "dh", "gl"])
def test_a_whole_sphere_serves_a_lower_band_limit(rng, name):
    grid, flm = MAKERS[name](), random_flm(rng, 3)
    f = numbasht.inverse(flm, 3, sampling=grid)
    assert error(numbasht.forward(f, 3, sampling=grid), flm) < 1e-13
    np.testing.assert_allclose((grid.weights * abs(f) ** 2).sum(), (abs(flm) ** 2).sum(), rtol=1e-13)


@pytest.mark.parametrize("nest", [False, True])
def test_healpix_is_its_name(nest):
    grid = grids.healpix(4, nest=nest)
    assert numbasht.Plan(5, sampling=grid) == numbasht.Plan(5, 0, 4, "healpix", nest=nest)
    assert numbasht.Plan(5, 0, 4, "healpix", nest=nest).grid == grid == grids.healpix(4, nest=nest)
    np.testing.assert_allclose([grid.theta, grid.phi], healpy.pix2ang(4, np.arange(192), nest), rtol=1e-14)


@pytest.mark.parametrize("option", [{"nside": 4}, {"nest": True}, {"shape": (3, 4)}], ids=str)
def test_arguments_that_contradict_the_grid_are_refused(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        numbasht.Plan(4, sampling=grids.healpix(2), **option)


def test_a_grid_never_changes():
    theta = np.array([1.0, 2.0])
    for grid in grids.points(theta, 0.0), grids.rings(theta, [1, 1], 0.0, theta):
        with pytest.raises(ValueError, match="read-only"):
            grid.theta[0] = 0
        with pytest.raises(AttributeError):
            grid.extra = 1
    theta[0] = 3
    np.testing.assert_allclose([grid.theta, grid.weights], [[1, 2], [1, 2]], rtol=1e-15)
    with pytest.raises(TypeError, match=r"a function of numbasht\.grids"):
        grids.Grid()


def test_no_cache_keeps_a_grids_points_alive():
    grid = grids.points([0.123, 2.0], 0.0)
    numbasht.inverse(np.ones((2, 3)), 2, sampling=grid)
    numbasht.Plan(2, sampling=grid).inverse(np.ones((2, 3)))
    theta = weakref.ref(grid._positions.theta)
    del grid
    gc.collect()
    assert theta() is None
