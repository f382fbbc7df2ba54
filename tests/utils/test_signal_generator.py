import numpy as np
import pytest
from numpy.testing import assert_array_equal

from numbasht.utils.signal_generator import generate_flm, generate_flmn


def assert_same_draws(function, *arguments):
    reference = getattr(pytest.importorskip("s2fft.utils.signal_generator"), function.__name__)
    ours, theirs = np.random.default_rng(7), np.random.default_rng(7)
    assert_array_equal(function(ours, *arguments), reference(theirs, *arguments), strict=True)
    assert ours.bit_generator.state == theirs.bit_generator.state


@pytest.mark.parametrize("reality", [False, True])
@pytest.mark.parametrize(
    ("L", "L_lower", "spin"),
    [(1, 0, 0), (2, 0, 0), (2, 2, 0), (7, 0, 0), (8, 3, 0), (8, 0, 2), (7, 1, -3), (8, 4, 1), (65, 0, 0)],
)
def test_flm_are_those_of_s2fft(L, L_lower, spin, reality):
    assert_same_draws(generate_flm, L, L_lower, spin, reality)


@pytest.mark.parametrize("reality", [False, True])
@pytest.mark.parametrize(
    ("L", "N", "L_lower"), [(1, 1, 0), (5, 1, 0), (5, 2, 0), (6, 3, 1), (6, 6, 0), (7, 4, 5), (3, 4, 0)]
)
def test_flmn_are_those_of_s2fft(L, N, L_lower, reality):
    assert_same_draws(generate_flmn, L, N, L_lower, reality)


def test_real_flmn_have_the_symmetry_of_a_real_signal():
    flmn = generate_flmn(np.random.default_rng(0), 5, 3, reality=True)
    n, l, m = np.ogrid[-2:3, :5, -4:5]
    assert_array_equal(flmn[::-1, :, ::-1], (-1.0) ** (m + n) * flmn.conj())
    assert_array_equal(flmn != 0, (abs(m) <= l) & (abs(n) <= l))


@pytest.mark.parametrize(
    ("function", "bad", "error"),
    [
        (generate_flm, {"rng": 0}, TypeError),
        (generate_flm, {"L": 0}, ValueError),
        (generate_flm, {"L": 4.0}, TypeError),
        (generate_flm, {"L_lower": -1}, ValueError),
        (generate_flm, {"spin": -5}, ValueError),
        (generate_flm, {"reality": "yes"}, TypeError),
        (generate_flmn, {"N": 0}, ValueError),
        (generate_flmn, {"L_lower": 5}, ValueError),
    ],
)
def test_errors_name_the_argument(function, bad, error):
    with pytest.raises(error, match=f"^{next(iter(bad))} must"):
        function(**{"rng": np.random.default_rng(0), "L": 4, **bad})
