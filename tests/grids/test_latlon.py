"""Latitude-longitude grids as files hold them, against ducc0's values at their true points."""

from itertools import product

import astropy.units as u
import ducc0
import numpy as np
import pytest
import xarray

import numbasht
from numbasht import grids
from numbasht._operators.spherical import refinement_step
from tests.helpers.references import error, noise, random_alm, random_flm

STEP = 7.2  # which float32 cannot hold
LATITUDES = {  # from the north, with the largest L
    "both poles, as ERA5 and CAR": (np.linspace(90, -90, 26), 25),
    "neither, as CMIP": (90 - STEP * (np.arange(25) + 0.5), 25),
    "Gauss": (np.degrees(np.arcsin(-np.polynomial.legendre.leggauss(24)[0])), 24),
    "south pole": (90 - 360 / 45 * (np.arange(23) + 0.5), 23),
    "north pole": (90 - 360 / 45 * np.arange(23), 23),
    "less the south pole": (np.linspace(90, -90, 26)[:-1], 12),
    "less the north pole": (np.linspace(90, -90, 25)[1:], 12),
    "less both poles": (np.linspace(90, -90, 25)[1:-1], 12),
}
EAST = STEP * np.arange(50)
LONGITUDES = [EAST, EAST - 180, EAST + STEP / 2, 180 - EAST, -EAST - STEP / 2, (EAST + 20 * STEP) % 360]


def values(alm, L, spin, lat, lon):
    points = np.stack(np.meshgrid(np.radians(90 - lat), np.radians(lon % 360), indexing="ij"), -1)
    loc = points.reshape(-1, 2).clip(0, [np.pi, 7])
    f = ducc0.sht.synthesis_general(alm=np.atleast_2d(alm), spin=spin, lmax=L - 1, loc=loc, epsilon=3e-13)
    return f.reshape(*alm.shape[:-1], len(lat), len(lon))


@pytest.mark.parametrize("spin", [0, 1, 2])
@pytest.mark.parametrize("rule", LATITUDES)
def test_every_orientation_gives_the_same_coefficients(method, rng, rule, spin):
    from_north, largest = LATITUDES[rule]
    for L, lat, lon in product((largest, 7), (from_north, from_north[::-1]), LONGITUDES):
        grid = grids.latlon(lat.astype("f4"), lon.astype(">f4"))
        plan = numbasht.Plan(L, spin, sampling=grid, method=method, layout="packed")
        f = values(alm := random_alm(rng, L, spin), L, spin, lat, lon)
        assert error(plan.inverse(alm), f) < 2e-12 and error(plan.forward(f), alm) < 2e-12
    with pytest.raises(ValueError, match=f"L must be at most {largest}"):
        numbasht.forward(np.ones(grid.shape), largest + 1, sampling=grid)


@pytest.mark.parametrize("spin", [0, -1])
@pytest.mark.parametrize("lat", [np.linspace(-90, 90, 6), 90 - 40 * np.arange(5), np.array([-10, 0, 25.0])])
def test_complex_maps_from_any_longitude(any_method, rng, lat, spin):
    grid, flm = grids.latlon(lat, 1.234 - 40 * np.arange(9)), random_flm(rng, 4, spin)
    plan = numbasht.Plan(4, spin, sampling=grid, method=any_method)
    theta, phi = np.radians(90 - lat)[:, None], np.radians(1.234 - 40 * np.arange(9))
    assert (
        error(plan.inverse(flm), numbasht.evaluate(flm, theta, phi, 4, spin, epsilon=1e-13, method="cpu"))
        < 1e-12
    )
    f = noise(rng, grid.shape)
    if len(lat) == 3:  # a band, whose rings alias
        short = numbasht.Plan(4, spin, sampling=grids.latlon(lat, [10, -110, 130]), method=any_method)
        first = short.forward(f[:, :3])
        correction = refinement_step(short._problem) * short.forward(f[:, :3] - short.inverse(first))
        assert error(short.forward(f[:, :3], iter=1), first + correction) < 1e-13
    for there, back in (plan.inverse, plan.inverse_adjoint), (plan.forward_adjoint, plan.forward):
        np.testing.assert_allclose(np.vdot(f, there(flm)), np.vdot(back(f), flm), rtol=1e-12)


@pytest.mark.parametrize("order", [1, -1])
def test_a_band_has_its_cells_areas(method, rng, order):
    lat, lon = np.arange(-20.0, 50, 10)[::order], EAST[::order]
    grid = grids.latlon(lat, lon)
    areas = (np.sin(np.radians(lat + 5)) - np.sin(np.radians(lat - 5)))[:, None] * np.radians(STEP)
    np.testing.assert_allclose(grid.weights, areas, rtol=1e-14)
    assert np.count_nonzero(grid._geometry.rings.partners >= 0) == 4
    plan = numbasht.Plan(8, sampling=grid, method=method, layout="packed")
    f = values(alm := random_alm(rng, 8), 8, 0, lat, lon)
    assert error(plan.inverse(alm), f) < 2e-12
    first = plan.inverse_adjoint(areas * f)
    assert error(plan.forward(f, iter=1), first + plan.forward(f - plan.inverse(first))) < 1e-13


def test_coordinates_as_users_hold_them():
    lat, lon = np.arange(90, -91, -30), np.arange(0, 360, 30)
    array = xarray.DataArray(np.ones((7, 12)), {"lat": lat, "lon": lon})
    expected = numbasht.Plan(4, sampling="cc", shape=(7, 12)).grid
    for own in (
        (array.lat, array.lon),
        (list(lat), array.indexes["lon"]),
        (np.radians(lat) * u.rad, lon * u.deg),
    ):
        assert grids.latlon(*own) == expected
    assert grids.latlon(lat + 9e-4, lon - 9e-4) == expected
    assert grids.latlon(0.999 * lat, lon) != expected


@pytest.mark.parametrize(
    ("lat", "lon", "message"),
    [
        ([10, 0], np.arange(0, 361, 30), "last column repeats its first"),
        ([10, 0], np.arange(0, 180, 30), "covers 180°"),
        ([10, 0], [0, 90, 200, 270], "steps are uneven"),
        ([1, 0], np.radians(EAST), "seems to be in radians"),
        (np.radians([-60, 0, 60]), EAST, "lat must be in degrees"),
        ([10, 0], np.arange(-180, 180, 0.1, dtype="f4"), "rebuild it with np.linspace"),
        ([0, 90, 180], EAST, "lat must be from -90 to 90"),
        ([0, 10, 5], EAST, "lat must rise or fall"),
        (np.ones((2, 50)), EAST, "lat must have one axis"),
        ([0, np.nan], EAST, "lat must be finite"),
        ([0, 1] * u.m, EAST, "lat must be in a unit like deg"),
    ],
)
def test_other_coordinates_are_refused_with_the_cause(lat, lon, message):
    with pytest.raises(ValueError, match=message):
        grids.latlon(lat, lon)


def test_an_array_of_the_wrong_shape_is_pointed_here():
    with pytest.raises(ValueError, match=r"grids\.latlon"):
        numbasht.forward(np.ones((181, 360)), 180)
