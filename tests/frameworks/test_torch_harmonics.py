"""The layers of `numbasht.torch` against torch-harmonics' own, alone and in its examples."""

import itertools
from unittest import mock

import numpy as np
import pytest

from tests.helpers.references import error

torch = pytest.importorskip("torch")
ours = pytest.importorskip("numbasht.torch")
theirs = pytest.importorskip("torch_harmonics")
pytestmark = pytest.mark.filterwarnings("ignore:Default SHT truncation")

GRIDS = "equiangular", "legendre-gauss", "lobatto", "equiangular-trapezoidal"


def assert_alike(rng, name, *sizes, device="cpu", **options):
    """In attributes, values and gradients, on noise in every entry."""
    layer, reference = (getattr(library, name)(*sizes, **options) for library in (ours, theirs))
    for attribute in "nlat", "nlon", "lmax", "mmax", "grid", "norm", "csphase":
        assert getattr(layer, attribute) == getattr(reference, attribute)
    layer.to(device)
    synthesises = name.startswith("Inverse")
    sides = (layer.lmax, layer.mmax) if synthesises else (layer.nlat, layer.nlon)
    shape = (3, *[2] * ("Vector" in name), *sides)
    x = torch.tensor(rng.normal(size=shape) + (1j * rng.normal(size=shape) if synthesises else 0))
    # torch-harmonics holds the 1 / (l (l + 1)) of RealVectorSHT in float32.
    precisions = {x.dtype: 1e-6 if name == "RealVectorSHT" else 1e-12}
    precisions[torch.complex64 if synthesises else torch.float32] = 1e-5
    for dtype, tolerance in precisions.items():
        leaf = x.to(dtype, copy=True).requires_grad_()
        result, expected = layer(leaf.to(device)).cpu(), reference(leaf)
        cotangent = torch.randn_like(expected)
        gradients = [torch.autograd.grad(each, leaf, cotangent)[0] for each in (result, expected)]
        assert result.is_contiguous()
        for found, wanted in (result, expected), gradients:
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
            assert error(found.detach().numpy(), wanted.detach().numpy()) < tolerance, (sizes, options)


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    """PyTorch's idle threads spin, which slows these small transforms on a busy machine."""
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("name", ours.__all__)
def test_every_grid_norm_and_phase(rng, name, grid, method):
    if method == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    for norm, csphase in itertools.product(("ortho", "four-pi", "schmidt", "backward"), (True, False)):
        assert_alike(rng, name, 17, 32, device=method, grid=grid, norm=norm, csphase=csphase)


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("name", ours.__all__)
def test_sizes_and_truncations(rng, name, grid):
    for sizes in [
        (64, 128),
        (12, 24, 12, 7),  # the smaller count wins
        (12, 24, 0, 0),  # the defaults
        (12, 8, 10, 10),  # the Nyquist order, and some above it
        (8, 7, 10, 10),  # more degrees than rings, and no Nyquist order
        (2, 4, 3),
        (3, 2, 2, 2),
        (5, 1, 3, 3),
    ]:
        assert_alike(rng, name, *sizes, grid=grid, norm="schmidt", csphase=False)


@pytest.mark.parametrize("name", ["RealSHT", "InverseRealSHT"])
def test_one_pixel(rng, name):
    assert_alike(rng, name, 1, 1, grid="legendre-gauss")


def test_unseen_is_a_number_on_a_named_grid():
    x = torch.full((5, 8), -1.6375e30, dtype=torch.float64)
    assert error(ours.RealSHT(5, 8)(x).numpy(), theirs.RealSHT(5, 8)(x).numpy()) < 1e-12


def with_our_layers(module):
    return mock.patch.multiple(
        module, **{name: getattr(ours, name) for name in ours.__all__ if hasattr(module, name)}
    )


def test_the_sfno_example_loads_its_weights_and_trains_alike():
    sfno = pytest.importorskip("torch_harmonics.examples.models.sfno")
    options = {"img_size": (17, 32), "scale_factor": 2, "embed_dim": 8, "num_layers": 3}
    reference = sfno.SphericalFourierNeuralOperator(**options)
    with with_our_layers(sfno):
        model = sfno.SphericalFourierNeuralOperator(**options)
    assert (type(model.trans), type(model.itrans_up)) == (ours.RealSHT, ours.InverseRealSHT)
    model.load_state_dict(reference.state_dict())
    x = torch.randn(4, 3, 17, 32)

    def losses(network):
        optimiser = torch.optim.Adam(network.parameters(), 1e-2)
        for _ in range(5):
            optimiser.zero_grad()
            (loss := (network(x) - x.roll(1, -1)).square().mean()).backward()
            optimiser.step()
            yield loss.item()

    found, expected = list(losses(model)), list(losses(reference))
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    assert expected[-1] < 0.9 * expected[0]


def test_the_shallow_water_example_steps_alike():
    solver = pytest.importorskip("torch_harmonics.examples").ShallowWaterSolver
    reference = solver(16, 32, dt=300, lmax=10, mmax=10)
    with with_our_layers(theirs):
        model = solver(16, 32, dt=300, lmax=10, mmax=10)
    assert type(model.ivsht) is ours.InverseRealVectorSHT
    start = reference.random_initial_condition()
    changes = [(each.timestep(start.clone(), 5) - start).numpy() for each in (model, reference)]
    assert max(map(error, *changes)) < 1e-6
