"""Wigner transforms and rotations under JAX and PyTorch, against gradients from their dense matrices."""

import os
from functools import partial

import numpy as np
import pytest

import numbasht.healpy as hp
from numbasht import rotate_flms, wigner
from tests.helpers import wigner_matrices
from tests.helpers.jacobians import dense_gradient, noise_like
from tests.helpers.references import error, noise

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # other libraries' tests share the GPU
ANGLES = 0.3, 1.1, -2.0
MW, HEALPIX = {"L": 3, "N": 3, "L_lower": 1}, {"L": 3, "N": 2, "nside": 2, "sampling": "healpix"}

# The function, and the shape of its input and whether that is real.
CASES = {
    "inverse": (partial(wigner.inverse, **MW), (5, 3, 5), False),
    "forward": (partial(wigner.forward, **MW), (5, 3, 5), False),
    "real inverse": (partial(wigner.inverse, **HEALPIX, reality=True), (3, 3, 5), False),
    "real forward": (partial(wigner.forward, **HEALPIX, reality=True, iter=2), (3, 48), True),
    "real forward mwss": (partial(wigner.forward, **MW, sampling="mwss", reality=True), (5, 4, 6), True),
    "rotation": (partial(rotate_flms, L=4, rotation=ANGLES), (4, 7), False),
}


@pytest.fixture(params=CASES.values(), ids=CASES.keys())
def case(request, rng):
    """A function, an input, a cotangent, and the result and gradient that they must give."""
    function, shape, real = request.param
    x = noise(rng, shape, real)
    cotangent = noise_like(rng, result := function(x, method="cpu"))
    return function, x, cotangent, result, dense_gradient(partial(function, method="cpu"), x, cotangent)


def angle_gradient(flm, cotangent):
    """Of Re <cotangent, rotated flm>, by central differences of the D-matrices."""

    def loss(angles):
        return np.vdot(cotangent, wigner_matrices.rotated(flm, *angles)).real

    return np.array([(loss(ANGLES + step) - loss(ANGLES - step)) / 2e-6 for step in 1e-6 * np.eye(3)])


def test_jax_gradients(jax, case):
    function, x, cotangent, result, expected = case
    gradient = jax.jit(jax.grad(lambda x: jax.numpy.vdot(cotangent, function(x)).real))(x)
    assert error(np.conj(gradient), expected) < 1e-13
    assert error(np.asarray(function(jax.numpy.asarray(x))), result) < 1e-14


def test_jax_traces_and_differentiates_angles(jax, rng):
    flm, cotangent = noise(rng, (2, 4, 7))
    rotate, angles = partial(rotate_flms, jax.numpy.asarray(flm), 4), np.array([ANGLES, (1, 2, 3)])
    expected = np.array([wigner_matrices.rotated(flm, *each) for each in angles])
    assert error(np.asarray(jax.jit(jax.vmap(rotate))(angles)), expected) < 1e-14
    gradient = jax.grad(lambda angles: jax.numpy.vdot(cotangent, rotate(angles)).real)(angles[0])
    assert error(np.asarray(gradient), angle_gradient(flm, cotangent)) < 1e-8


def test_jax_compiles_nothing_for_a_new_angle(jax, rng, caplog):
    flm = jax.numpy.asarray(noise(rng, (6, 11)), np.complex64)
    with jax.log_compiles():
        assert rotate_flms(flm, 6, ANGLES).dtype == np.complex64
        assert "Compiling" in caplog.text
        caplog.clear()
        rotate_flms(flm, 6, (1.0, 2.0, 3.0))
    assert "Compiling" not in caplog.text


def test_what_jax_cannot_do(jax):
    with pytest.raises(TypeError, match="rotated in place"):
        hp.rotate_alm(jax.numpy.ones(3, complex))
    with pytest.raises(TypeError, match="angle of rotation must be a concrete real number"):
        jax.jit(partial(rotate_flms, np.ones((2, 3)), 2))(ANGLES)
    with pytest.raises(TypeError, match="angle of rotation must be a real number"):
        rotate_flms(jax.numpy.ones((2, 3)), 2, jax.numpy.eye(3))
    with pytest.raises(ValueError, match=r"flm must have shape \(..., 3, 5\)"):
        rotate_flms(jax.numpy.ones((2, 3)), 3, ANGLES)


def torch_gradient(function, x, cotangent):
    torch = pytest.importorskip("torch")
    leaf = torch.tensor(x, requires_grad=True)
    (function(leaf) * torch.tensor(cotangent.conj())).real.sum().backward()
    return leaf.grad.numpy(force=True)


def test_torch_gradients(case):
    function, x, cotangent, _, expected = case
    assert error(torch_gradient(function, x, cotangent), expected) < 1e-13


def test_torch_differentiates_angles(rng):
    torch, (flm, cotangent) = pytest.importorskip("torch"), noise(rng, (2, 4, 7))
    gradient = torch_gradient(partial(rotate_flms, torch.tensor(flm), 4), np.array(ANGLES), cotangent)
    assert error(gradient, angle_gradient(flm, cotangent)) < 1e-8
    with pytest.raises(TypeError, match="angle of rotation must be a concrete real number"):
        rotate_flms(flm, 4, torch.ones(3, requires_grad=True))


def test_torch_compiles_a_rotation_by_tensor_angles_whole(rng):
    torch, flm = pytest.importorskip("torch"), noise(rng, (4, 7))
    rotate = torch.compile(lambda flm, angles: rotate_flms(flm, 4, angles), fullgraph=True, backend="eager")
    result = rotate(torch.tensor(flm), torch.tensor(ANGLES, dtype=torch.float64))
    assert error(result.numpy(), wigner_matrices.rotated(flm, *ANGLES)) < 1e-14


def test_torch_follows_a_rotation_in_place(rng):
    def rotated(alm):
        hp.rotate_alm(copy := alm + 0j, *ANGLES)
        return copy

    alm, cotangent = noise(rng, (2, 10))
    assert error(torch_gradient(rotated, alm, cotangent), dense_gradient(rotated, alm, cotangent)) < 1e-13


@pytest.mark.gpu
def test_torch_differentiates_on_the_device(rng):
    torch, (flm, cotangent) = pytest.importorskip("torch"), noise(rng, (2, 4, 7))
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    rotate = partial(rotate_flms, torch.tensor(flm, device="cuda"), 4)
    gradient = torch_gradient(lambda angles: rotate(angles).cpu(), np.array(ANGLES), cotangent)
    assert error(gradient, angle_gradient(flm, cotangent)) < 1e-8
    inverse, shape, _ = CASES["real inverse"]
    flmn, f = noise(rng, shape), noise(rng, (3, 48), real=True)
    gradient = torch_gradient(lambda flmn: inverse(flmn.cuda()).cpu(), flmn, f)
    assert error(gradient, dense_gradient(partial(inverse, method="cuda"), flmn, f)) < 1e-13
