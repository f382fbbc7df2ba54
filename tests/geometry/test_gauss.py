import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from numbasht._geometry.gauss import gauss_legendre

EPS = np.finfo(float).eps
LARGE = [255, 1024, 4097, 16384, 131073]


def exact_node(n, cos, sin):
    """Polish a node by Newton's method, on Bonnet's recurrence in 200-bit fixed point."""
    mp = pytest.importorskip("mpmath")
    with mp.workprec(200):
        x = mp.cos(mp.atan2(sin, cos))
        for _ in range(2):
            fixed, below, value = int(mp.ldexp(x, 200)), 0, 1 << 200
            for l in range(n):
                below, value = value, ((2 * l + 1) * (fixed * value >> 200) - l * below) // (l + 1)
            slope = n * mp.ldexp(below - x * value, -200) / (1 - x * x)
            x -= mp.ldexp(value, -200) / slope
        return float(x), float(mp.sqrt(1 - x * x)), float(2 / ((1 - x * x) * slope**2))


def assert_last_bits(n, indices):
    cos, sin, weights = (values[indices] for values in gauss_legendre(n))
    exact = np.transpose([exact_node(n, *node) for node in zip(cos, sin, strict=True)])
    assert_allclose(cos, exact[0], rtol=2 * EPS, atol=1e-50)
    assert_allclose(sin, exact[1], rtol=2 * EPS)
    assert_allclose(weights, exact[2], rtol=3 * EPS)


@pytest.mark.parametrize("n", [*range(1, 27), 40, 63, 100, 255])
def test_every_node_of_small_rules_is_right_to_the_last_bits(n):
    assert_last_bits(n, np.arange((n + 1) // 2))


@pytest.mark.parametrize("n", LARGE)
def test_large_rules_are_right_at_the_pole_the_change_of_method_and_the_equator(n):
    assert_last_bits(n, [0, 9, 10, 11, n // 5, n // 2 - 1])


@pytest.mark.parametrize("n", [1, 2, 20, 21, 22, *LARGE])
def test_agrees_with_ducc0(n):
    ducc0 = pytest.importorskip("ducc0")
    if n < 100 and np.finfo(np.longdouble).eps == EPS:
        pytest.skip("ducc0's small rules lose digits where a long double is a double")
    cos, sin, weights = gauss_legendre(n)
    assert_allclose(np.arctan2(sin, cos), ducc0.misc.GL_thetas(n), rtol=2e-15)
    assert_allclose(2 * np.pi * weights, ducc0.misc.GL_weights(n, 1), rtol=1e-14)


@pytest.mark.parametrize("n", [1, 2, 3, 20, 21, 22, *LARGE])
def test_runs_from_north_to_south_and_mirrors_exactly(n):
    cos, sin, weights = gauss_legendre(n)
    assert cos.shape == (n,)
    assert (np.diff(cos) < 0).all()
    assert_array_equal([cos, sin, weights], [-cos[::-1], sin[::-1], weights[::-1]])
    assert all(values.flags.c_contiguous for values in (cos, sin, weights))
