"""The further arrays of a call, through each framework. A rotation's angles are one."""

from fractions import Fraction

import mpmath
import numpy as np
import pytest

from numbasht import rotate_flms
from numbasht._frameworks.dispatch import dispatch
from numbasht._runtime.call import cached_call
from numbasht.kernels.angles import UNITS_IN_PI, exact_angle
from tests.frameworks.test_so3_gradients import ANGLES
from tests.helpers import wigner_matrices
from tests.helpers.references import error, noise, random_flm

ROTATION = cached_call("rotation", "auto", L=3)


def each_rotated(flm, angles):
    return np.array([wigner_matrices.rotated(one, *own) for one, own in zip(flm, angles, strict=True)])


@pytest.mark.parametrize("radians", [0.0, 1e-300, -1e-20, 0.3, np.pi, -np.pi / 2, 2 * np.pi, 8.1, -1e6, 1e15])
def test_angles_are_reduced_without_loss(radians):
    angle = exact_angle(radians, 0.0, 1)
    with mpmath.workdps(60):
        unit = mpmath.pi / UNITS_IN_PI
        turns = (int(angle.real) * unit + angle.imag - mpmath.pi / 2 - radians) / (2 * mpmath.pi)
        assert 0 <= angle.imag <= float(unit) and abs(turns - mpmath.nint(turns)) < 1e-29 + 1e-32 * abs(
            radians
        )
    assert Fraction(angle.real).denominator == 1


def test_the_largest_angle_is_still_a_rotation(method, rng):
    flm = random_flm(rng, 3)
    norm = np.linalg.norm(rotate_flms(flm, 3, (1.7e308, -1e200, 1e30), method=method))
    np.testing.assert_allclose(norm, np.linalg.norm(flm), rtol=1e-14)


def test_each_map_may_have_its_own(any_method, rng):
    flm, angles = random_flm(rng, 3, batch=(4,)), rng.normal(size=(4, 3, 2))
    call = cached_call("rotation", any_method, L=3)
    assert error(dispatch(call, flm, angles), each_rotated(flm, angles.sum(-1))) < 1e-14
    with pytest.raises(ValueError, match=r"rotation must have no batch axes, or those of the input, \(4,\)"):
        dispatch(call, flm, angles[:2])


def test_dask_keeps_them_beside_their_chunks(rng):
    da, flm, angles = (
        pytest.importorskip("dask.array"),
        random_flm(rng, 3, batch=(5,)),
        rng.normal(size=(5, 3, 2)),
    )
    lazy = da.from_array(flm, 2)
    for own in angles, da.from_array(angles, (3, 1, 2)):
        assert error(dispatch(ROTATION, lazy, own).compute(), each_rotated(flm, angles.sum(-1))) < 1e-14
    assert error(rotate_flms(lazy, 3, ANGLES).compute(), wigner_matrices.rotated(flm, *ANGLES)) < 1e-14


def test_jax_maps_over_them_in_one_call(jax, rng, runs):
    flm, angles = random_flm(rng, 3, batch=(2, 4)), rng.normal(size=(4, 3))
    result = jax.vmap(lambda flm, angles: rotate_flms(flm, 3, angles), (1, 0), 1)(flm, angles)
    assert error(np.asarray(result[1]), each_rotated(flm[1], angles)) < 1e-14 and runs == [(8, (3, 5))]


def test_jax_differentiates_them_to_second_order(jax, rng):
    from jax.test_util import check_grads

    arguments = jax.numpy.asarray(noise(rng, (2, 3, 5))), jax.numpy.asarray(ANGLES)
    check_grads(jax.jit(lambda flm, angles: rotate_flms(flm, 3, angles)), arguments, order=2)


def test_jax_in_single_precision_keeps_the_digits_of_concrete_angles(jax, rng):
    flm, angles = random_flm(rng, 64).astype(np.complex64), (1000.1, 1.1, -2000.2)
    jax.config.update("jax_enable_x64", False)
    assert (
        error(np.asarray(rotate_flms(jax.numpy.asarray(flm), 64, angles)), rotate_flms(flm, 64, angles))
        < 1e-7
    )


@pytest.fixture
def leaves(rng, method):
    torch = pytest.importorskip("torch")
    if method == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    return [
        torch.tensor(each, device=method, requires_grad=True)
        for each in (noise(rng, (2, 2, 3)), np.array(ANGLES))
    ]


def rotate(flm, angles):
    return rotate_flms(flm, 2, (angles[0], 0.7, angles[2])) + rotate_flms(flm, 2, angles)


def test_torch_differentiates_them_to_second_order(leaves):
    import torch

    assert torch.autograd.gradcheck(rotate, leaves, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(rotate, leaves, check_fwd_over_rev=True)


def test_torch_transforms_and_compiles_their_gradients(leaves):
    import torch

    def loss(flm, angles):
        return rotate(flm, angles).real.sin().sum() + rotate_flms(flm, 2, ANGLES).imag.sum()

    (flm, angles), expected = leaves, torch.autograd.grad(loss(*leaves), leaves)
    compiled = torch.autograd.grad(torch.compile(loss, fullgraph=True, backend="aot_eager")(*leaves), leaves)
    mapped = torch.func.vmap(torch.func.grad(loss, 1), (None, 0))(flm, torch.stack([2 * angles, angles]))
    for found, wanted in zip((*compiled, mapped[1]), (*expected, expected[1]), strict=True):
        torch.testing.assert_close(found, wanted, rtol=1e-13, atol=1e-13)


def test_an_angle_that_is_not_finite_on_its_device_gives_nan(leaves):
    flm, angles = leaves
    assert rotate_flms(flm, 2, angles / 0)[:, 1].isnan().all()


def test_torch_transforms_nest_in_any_order(leaves):
    from torch.func import grad, jacfwd, jacrev, vmap

    flm, angles = (leaf.detach() for leaf in leaves)

    def loss(angles):
        return rotate(flm, angles).real.sin().sum()

    many = angles.new_tensor([[1.0], [2.0]]) * angles
    pairs = (
        (grad(lambda many: vmap(loss)(many).sum())(many), vmap(grad(loss))(many)),
        (jacfwd(jacfwd(loss))(angles), jacrev(jacrev(loss))(angles)),
    )
    for found, expected in pairs:
        assert expected.abs().max() > 0.1 and error(found.cpu().numpy(), expected.cpu().numpy()) < 1e-13


def test_torch_compiles_and_exports_concrete_angles_whole(rng):
    torch, flm = pytest.importorskip("torch"), random_flm(rng, 3)
    module = type("Rotate", (torch.nn.Module,), {"forward": lambda self, flm: rotate_flms(flm, 3, ANGLES)})()
    exported = torch.export.export(module, (tensor := torch.tensor(flm),), strict=True).module()
    for function in torch.compile(module, fullgraph=True, backend="eager"), exported:
        assert error(function(tensor).numpy(), wigner_matrices.rotated(flm, *ANGLES)) < 1e-14
