"""`rotate_flms` on the packed layout, with its derivatives."""

import numpy as np
import pytest

import numbasht
from tests.helpers.references import error, noise, random_alm
from tests.operators.test_rotation import by_ducc

L, ANGLES = 5, np.array([0.3, 1.1, -2.0])


def rotated(alm, angles, L=L, **options):
    return numbasht.rotate_flms(alm, L, angles, layout="packed", **options)


def test_against_ducc(any_method, rng):
    alms = random_alm(rng, L, batch=(2,))
    expected = np.array([by_ducc(alm, L, *ANGLES) for alm in alms])
    assert error(rotated(alms, ANGLES, method=any_method), expected) < 1e-14


@pytest.mark.parametrize("L", [1, L])
def test_jax_differentiates_coefficients_and_angles(jax, rng, L):
    from jax.test_util import check_grads

    alms, compiled = noise(rng, (2, L * (L + 1) // 2)), jax.jit(lambda *both: rotated(*both, L))
    arguments = jax.numpy.asarray(alms), jax.numpy.asarray(ANGLES)
    assert error(np.asarray(compiled(*arguments)), rotated(alms, ANGLES, L)) < 1e-14
    check_grads(compiled, arguments, order=1, eps=1e-5)


def test_torch_differentiates_coefficients_and_angles_twice(rng):
    torch = pytest.importorskip("torch")
    leaves = [torch.tensor(each, requires_grad=True) for each in (noise(rng, (2, 15)), ANGLES)]
    assert torch.autograd.gradcheck(rotated, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(rotated, leaves, fast_mode=True)


def test_refusals():
    with pytest.raises(ValueError, match=r"flm must have shape \(..., 15\)"):
        rotated(np.ones((5, 9)), ANGLES)
    with pytest.raises(ValueError, match="layout must be one of"):
        numbasht.rotate_flms(np.ones(15), L, ANGLES, layout="healpy")
