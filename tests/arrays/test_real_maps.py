"""Imaginary parts and units are never dropped where that would change a result."""

import warnings

import numpy as np
import pytest

import numbasht
from numbasht._arrays.conversion import check_same_unit, real_part

SKY = np.arange(1.0, 13)


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("first", [1.0, np.nan, -1.6375e30])
def test_only_rounding_is_dropped_whatever_the_other_pixels_hold(library, first):
    asarray, sky = pytest.importorskip(library).asarray, np.r_[first, SKY]
    np.testing.assert_array_equal(real_part("f", asarray(sky + 1e-14j)), sky, strict=True)
    with pytest.raises(TypeError, match="f must be real"):
        real_part("f", asarray(sky + 1e-6j))


def test_what_cannot_be_read_is_refused(jax):
    with pytest.raises(TypeError, match="f must be real"):
        jax.jit(lambda f: real_part("f", f))(SKY + 0j)


def test_a_list_may_hold_different_quantities_but_not_one_in_two_units():
    units = pytest.importorskip("astropy.units")
    check_same_unit("f", [SKY * units.K, SKY * units.K**2, SKY, None])
    with pytest.raises(ValueError, match=r"^f must be in one unit; got K and mK"):
        numbasht.forward([SKY * units.K, SKY * units.mK], 2, 0, 1, "healpix")


@pytest.mark.parametrize("spin", [0, 2])
def test_the_packed_layout_refuses_a_complex_map(method, spin):
    plan = numbasht.Plan(3, spin, 1, "healpix", method, layout="packed")
    f = np.stack([SKY, SKY[::-1]])
    for function in plan.forward, plan.inverse_adjoint, lambda maps: plan.solve(maps).flm:
        np.testing.assert_array_equal(function(f + 1e-14j), function(f))
        with pytest.raises(TypeError, match="f must be real"):
            function(f + 1j * f[::-1])


@pytest.mark.parametrize(
    "library", ["jax.numpy", "torch", "dask.array", pytest.param("cupy", marks=pytest.mark.gpu)]
)
def test_other_libraries_drop_an_imaginary_part_only_when_asked(jax, library):
    f = pytest.importorskip(library).asarray(SKY + 1j)
    plan = numbasht.Plan(3, 0, 1, "healpix", layout="packed")
    for function in [plan.forward] if library == "dask.array" else [plan.forward, plan.solve]:
        with pytest.raises(TypeError, match="f must be real"):
            np.asarray(function(f))
    with warnings.catch_warnings(action="ignore"):
        monopole = complex(numbasht.forward(f, 3, 0, 1, "healpix", reality=True)[0, 2])
    np.testing.assert_allclose(monopole, np.sqrt(4 * np.pi) * SKY.mean(), rtol=1e-14)
