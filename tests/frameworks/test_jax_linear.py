"""Every linear function can be transposed by JAX, as its iterative solvers require."""

from functools import partial

import numpy as np
import pytest

import numbasht
import numbasht.healpy as hp
from numbasht.sampling import s2_samples, so3_samples
from tests.frameworks.test_jax import device, double_precision_on_the_cpu, jax, jnp, traces  # noqa: F401
from tests.helpers.jacobians import HEALPIX, UNSEEN, noise_like
from tests.helpers.references import error, noise

pytestmark = traces
WINDOW, ALM = np.array([1.0, 0.8, 0.5, 0.3]), np.arange(10) + 1j
smooth = partial(hp.smoothing, fwhm=0.4, lmax=3)

# The function, the shape of its input, and whether that is real.
CASES = {
    "smoothing": (smooth, (48,), True),
    "smoothing of a polarised batch": (partial(smooth, nest=True, use_weights=True), (2, 3, 48), True),
    "smoothing of a list": (lambda maps: smooth(list(maps), pol=False, beam_window=WINDOW), (2, 48), True),
    "map2alm": (partial(hp.map2alm, lmax=3, gal_cut=20), (3, 48), True),
    "map2alm_spin": (partial(hp.map2alm_spin, spin=1, lmax=3), (2, 48), True),
    "alm2map": (partial(hp.alm2map, nside=2, fwhm=0.3, pixwin=WINDOW), (3, 10), False),
    "alm2map below spin 2": (partial(hp.alm2map, nside=1), (3, 3), False),
    "alm2map_spin": (partial(hp.alm2map_spin, nside=2, spin=2, lmax=3), (2, 10), False),
    "alm2map_der1": (partial(hp.alm2map_der1, nside=2), (10,), False),
    "almxfl": (partial(hp.almxfl, fl=WINDOW[:3]), (10,), False),
    "almxfl in its window": (lambda fl: hp.almxfl(like(fl, ALM), fl), (3,), True),
    "smoothalm": (partial(hp.smoothalm, fwhm=0.3, inplace=False), (3, 10), False),
    "alm2cl in one argument": (lambda alm: hp.alm2cl(alm, ALM), (10,), False),
    "anafast in one argument": (lambda f: hp.anafast(f, np.arange(48.0), lmax=3), (48,), True),
    "forward": (partial(numbasht.forward, **HEALPIX, spin=1, iter=1), (48,), False),
    "rotate_flms": (partial(numbasht.rotate_flms, L=3, rotation=(0.3, 1.1, -2.0)), (3, 5), False),
    "wigner.forward": (partial(numbasht.wigner.forward, L=2, N=2), (3, 2, 3), False),
    "wigner.inverse": (partial(numbasht.wigner.inverse, L=2, N=2, reality=True), (3, 2, 3), False),
    "flm_2d_to_1d": (partial(s2_samples.flm_2d_to_1d, L=3), (3, 5), False),
    "flm_1d_to_2d": (partial(s2_samples.flm_1d_to_2d, L=3), (9,), False),
    "flm_2d_to_hp": (partial(s2_samples.flm_2d_to_hp, L=3), (3, 5), False),
    "flm_hp_to_2d": (partial(s2_samples.flm_hp_to_2d, L=3), (6,), False),
    "flmn_3d_to_1d": (partial(so3_samples.flmn_3d_to_1d, L=2, N=2), (3, 2, 3), False),
    "flmn_1d_to_3d": (partial(so3_samples.flmn_1d_to_3d, L=2, N=2), (12,), False),
}


def like(array, values):
    return values if isinstance(array, np.ndarray) else jnp.asarray(values)


def transposed_by_matrix(function, x, cotangent):
    """In JAX's convention, from the function's values on NumPy arrays."""

    def slopes(unit):
        steps = unit * np.eye(x.size).reshape(-1, *x.shape)
        return np.reshape([(np.asarray(function(step)) * cotangent).real.sum() for step in steps], x.shape)

    return slopes(1) - 1j * slopes(1j) if np.iscomplexobj(x) else slopes(1)


@pytest.mark.parametrize(("function", "shape", "real"), CASES.values(), ids=CASES.keys())
def test_the_transpose(rng, function, shape, real):
    cotangent = noise_like(rng, np.asarray(function(x := noise(rng, shape, real))))
    (result,) = jax.jit(jax.linear_transpose(lambda x: jnp.asarray(function(x)), x))(cotangent)
    assert error(np.asarray(result), transposed_by_matrix(function, x, cotangent)) < 1e-13


@pytest.mark.parametrize("solver", ["gmres", "bicgstab"])
def test_solvers_and_their_gradients(rng, device, solver):  # noqa: F811
    b, weights = noise(rng, (2, 48), real=True)
    matrix = np.eye(48) + smooth(np.eye(48), pol=False, method="cpu").T

    def loss(b):
        x, _ = getattr(jax.scipy.sparse.linalg, solver)(lambda x: x + smooth(x), b, tol=1e-13)
        return x @ weights, x

    gradient, x = jax.jit(jax.grad(loss, has_aux=True))(b)
    assert error(np.asarray(x), np.linalg.solve(matrix, b)) < 1e-11
    assert error(np.asarray(gradient), np.linalg.solve(matrix.T, weights)) < 1e-11


def test_smoothing_still_marks_missing_pixels_and_gives_them_no_derivative(rng, device):  # noqa: F811
    maps, seen = noise(rng, (2, 48), real=True), np.arange(48) % 7 > 0
    maps[1, ~seen] = UNSEEN
    mapped = jax.vmap(smooth, 1)(maps.T)
    np.testing.assert_allclose(mapped, smooth(maps, pol=False, method="cpu"), rtol=1e-13, atol=1e-14)
    expected = seen[:, None] * smooth(np.eye(48), pol=False, method="cpu").T * seen
    for jacobian in jax.jacfwd, jax.jacrev:
        assert error(np.asarray(jax.jit(jacobian(smooth))(maps[1])), expected) < 1e-13


def test_smoothing_of_a_map_with_holes_as_a_function_of_its_beam(rng):
    f, cotangent = noise(rng, (2, 48), real=True)
    f[5] = UNSEEN

    def blurred(window):
        return smooth(like(window, f), beam_window=window)

    windows, seen = np.array([WINDOW, WINDOW**2]), f != UNSEEN
    np.testing.assert_allclose(jax.vmap(blurred)(windows), [*map(blurred, windows)], rtol=1e-13, atol=1e-14)
    (result,) = jax.linear_transpose(blurred, WINDOW)(cotangent)
    assert error(np.asarray(result), transposed_by_matrix(blurred, WINDOW, seen * cotangent)) < 1e-13
