"""Grids that no sampling names, against ducc0: any order, any φ₀, and only some rings mirrored."""

import pickle

import ducc0
import numpy as np
import pytest

import numbasht
from numbasht._geometry.grids import Tabulated, make_grid
from tests.helpers.references import error, noise, random_alm, to_2d

L = 9
# θ, whether it is measured from the south, the length, and φ₀.
RINGS = [
    (0.7, False, 12, 0.3), (1.2, True, 7, np.pi / 7), (0.7, True, 12, 0.3), (0.0, False, 1, 0.0),
    (1.0, False, 20, -5.0), (1.0, True, 20, 0.0), (0.4, False, 5, 2.0), (0.4, True, 6, 2.0),
    (1.2, False, 7, np.pi / 7), (0.7, False, 12, 0.3), (1.5, True, 19, 100.0),
]  # fmt: skip
POLAR, SOUTHERN, LENGTHS, PHI0 = map(np.array, zip(*RINGS, strict=True))
WEIGHTS = np.sin(POLAR + 0.1) / LENGTHS
TABLE = {
    "theta": np.where(SOUTHERN, np.pi - POLAR, POLAR),
    "nphi": LENGTHS.astype(np.uint64),
    "phi0": PHI0,
    "ringstart": (np.cumsum(LENGTHS) - LENGTHS).astype(np.uint64),
}


def grid():
    return Tabulated.of(np.c_[np.cos(POLAR) * (-1.0) ** SOUTHERN, np.sin(POLAR), LENGTHS, PHI0, WEIGHTS])


def synthesis(alm, spin):
    return ducc0.sht.synthesis(alm=np.atleast_2d(alm), lmax=L - 1, spin=spin, **TABLE).squeeze()


def analysis(f, spin):
    weighted = np.atleast_2d(f) * np.repeat(WEIGHTS, LENGTHS)
    return ducc0.sht.adjoint_synthesis(map=weighted, lmax=L - 1, spin=spin, **TABLE).squeeze()


def test_only_rings_that_are_alike_share_their_work():
    assert grid().rings.partners.tolist() == [2, 8, 0, -1, -1, -1, -1, -1, 1, -1, -1]


@pytest.mark.parametrize("spin", [0, 2])
def test_both_directions_and_iterations(any_method, rng, spin):
    plan, alm = (
        numbasht.Plan(L, spin, sampling=grid(), method=any_method, layout="packed"),
        random_alm(rng, L, spin),
    )
    f = plan.inverse(alm)
    assert error(f, synthesis(alm, spin)) < 1e-13
    first = analysis(f := noise(rng, f.shape, real=True), spin)
    assert error(plan.forward(f, iter=1), first + analysis(f - synthesis(first, spin), spin)) < 1e-13


def test_a_complex_map(method, rng):
    alms = random_alm(rng, L, batch=(2,))
    real, imaginary = to_2d(alms, L)
    f = numbasht.inverse(real + 1j * imaginary, L, sampling=grid(), method=method)
    assert error(f, synthesis(alms[0], 0) + 1j * synthesis(alms[1], 0)) < 1e-13


def test_grids_are_equal_by_content():
    assert len({grid(), grid(), pickle.loads(pickle.dumps(grid()))}) == 1
    assert make_grid("GL", 4) == make_grid("gl", 2, shape=(4, 7)) != make_grid("mw", 4)
    assert make_grid("healpix", 4, 2) == make_grid("healpix", 9, 2) != make_grid("healpix", 4, 2, None, True)


@pytest.mark.parametrize(
    "ring", [(0, -1, 5, 0, 1), (0.5, 0.5, 5, 0, 1), (0, 1, 0, 0, 1), (0, 1, 2.5, 0, 1), (0, 1, 5, np.nan, 1)]
)
def test_a_table_that_is_no_grid_is_refused(ring):
    with pytest.raises(ValueError, match="each ring must have"):
        Tabulated.of([ring])
