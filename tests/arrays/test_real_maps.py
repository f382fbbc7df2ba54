"""Imaginary parts and units are never dropped where that would change a result."""

import numpy as np
import pytest

from numbasht._arrays.real_maps import check_same_unit, real_maps

SKY = np.arange(1.0, 13)


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("first", [1.0, np.nan, -1.6375e30])
def test_only_rounding_is_dropped_whatever_the_other_pixels_hold(library, first):
    asarray, sky = pytest.importorskip(library).asarray, np.r_[first, SKY]
    np.testing.assert_array_equal(real_maps("f", asarray(sky + 1e-14j)), sky, strict=True)
    with pytest.raises(TypeError, match="f must hold real maps"):
        real_maps("f", asarray(sky + 1e-6j))


def test_what_cannot_be_read_is_refused(jax):
    with pytest.raises(TypeError, match="f must hold real maps"):
        jax.jit(lambda f: real_maps("f", f))(SKY + 0j)


def test_a_list_may_hold_different_quantities_but_not_one_in_two_units():
    units = pytest.importorskip("astropy.units")
    check_same_unit("f", [SKY * units.K, SKY * units.K**2, SKY, None])
    with pytest.raises(ValueError, match="f must be in one unit; got K and mK"):
        check_same_unit("f", [SKY * units.K, SKY * units.mK])
