"""`numbasht.lens` against direct sums and lenspyx, and its derivatives against finite differences."""

import pickle
from unittest import mock

import numpy as np
import pytest

import numbasht
from numbasht import grids, lens
from numbasht._operators.lensing import Lensing
from tests.helpers.lensing import lensed
from tests.helpers.references import error, noise, random_alm

GRIDS = {
    "healpix": grids.healpix(3),
    "nested": grids.healpix(2, nest=True),
    "with poles": grids.latlon(np.linspace(-90, 90, 5), np.arange(170, -190, -60)),
    "rings": grids.rings([2.0, 0.3, 1.0], [1, 7, 4], [0.1, -2, 3]),
    "points": grids.points([[0, 1.0, 2.5], [np.pi, 0.2, 1.5]], [0.3, -4, 9], epsilon=1e-13),
}


def sky(rng, L, fields=3, batch=()):
    parts = [random_alm(rng, L, batch=batch)[..., None, :], random_alm(rng, L, 2, batch=batch)]
    return np.concatenate(parts, -2)[..., {1: slice(1), 2: slice(1, 3), 3: slice(3)}[fields], :]


def deflection(rng, L, size, curl=True, batch=()):
    return size / L * random_alm(rng, L, 1, batch=batch)[..., : 1 + curl, :]


@pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
@pytest.mark.parametrize(("fields", "curl", "size"), [(3, True, 3.0), (2, False, 0.01), (1, True, 0.0)])
def test_it_is_the_direct_sum(method, rng, grid, fields, curl, size):
    alm, dlm = sky(rng, 9, fields), deflection(rng, 5, size, curl)
    assert error(lens(alm, dlm, grid, epsilon=1e-12, method=method), lensed(alm, dlm, grid)) < 1e-12


@pytest.mark.parametrize(("epsilon", "precision"), [(1e-4, "double"), (1e-7, "double"), (1e-5, "single")])
def test_epsilon_bounds_the_error(method, rng, epsilon, precision):
    alm, dlm, grid = sky(rng, 24), deflection(rng, 30, 0.05), grids.healpix(6)
    maps = lens(alm, dlm, grid, epsilon=epsilon, method=method, precision=precision)
    assert maps.dtype == {"double": np.float64, "single": np.float32}[precision]
    assert max(map(error, maps, lensed(alm, dlm, grid))) < epsilon


def test_the_gpus_kernels_in_both_directions(any_method, rng):
    alm, dlm, grid = sky(rng, 3, 2), deflection(rng, 2, 1.0), GRIDS["rings"]
    with mock.patch("numbasht.grids._lens.dispatch", wraps=numbasht.grids._lens.dispatch) as dispatch:
        maps = lens(alm, dlm, grid, method=any_method)
    assert error(maps, lensed(alm, dlm, grid)) < 1e-7
    transposed = numbasht._frameworks.rules.transposed(dispatch.call_args.args[0], False)
    cotangent = noise(rng, maps.shape, real=True)
    gradient = numbasht.grids._lens.dispatch(transposed, cotangent, dlm)
    assert np.vdot(gradient, alm).real == pytest.approx(np.vdot(cotangent, maps), rel=1e-12)


@pytest.mark.parametrize("curl", [False, True])
def test_it_is_lenspyxs(method, rng, curl):
    lenspyx = pytest.importorskip("lenspyx")
    alm, dlm = sky(rng, 96), deflection(rng, 128, 0.01, curl)
    expected = lenspyx.alm2lenmap(alm, dlm if curl else dlm[0], ("healpix", {"nside": 48}), 1e-11, nthreads=1)
    assert max(map(error, lens(alm, dlm, grids.healpix(48), method=method), expected)) < 1e-7


def test_batches_broadcast_and_lists_are_fields(method, rng):
    grid = GRIDS["with poles"]
    alms, dlms = sky(rng, 4, batch=(2, 1)), deflection(rng, 3, 0.5, batch=(3,))
    expected = np.array([[lensed(alm, dlm, grid) for dlm in dlms] for alm in alms[:, 0]])
    assert error(lens(alms, dlms, grid, method=method), expected) < 1e-7
    assert error(lens(alms, dlms[1], grid, method=method), expected[:, 1:2]) < 1e-7
    assert error(lens(list(alms[1, 0]), list(dlms[2]), grid, method=method), expected[1, 2]) < 1e-7
    assert error(lens(alms[0, 0, 0], dlms[0], grid, method=method), expected[0, 0, 0]) < 1e-7
    assert error(lens(alms[0, 0, 0], dlms, grid, method=method), expected[0, :, :1]) < 1e-7
    assert lens(alms[:0], dlms[0], grid, method=method).shape == (0, 1, 3, *grid.shape)


@pytest.mark.parametrize("grid", ["healpix", "points"])
def test_chunks_and_a_shortage_of_memory_change_nothing(method, rng, monkeypatch, empty_cache, grid):
    alm, dlm, grid = sky(rng, 6), deflection(rng, 4, 0.5), GRIDS[grid]
    expected = lens(alm, dlm, grid, method=method)
    numbasht.clear_cache()
    for module in "kernels.points", "kernels.points.lensing", "_operators.lensing":
        monkeypatch.setattr(f"numbasht.{module}.CHUNK", 4 if grid is GRIDS["points"] else 25)
    needed = Lensing.workspace_bytes
    monkeypatch.setattr(
        Lensing, "workspace_bytes", lambda self, *args: needed(self, *args) if self.one_at_a_time else 2**60
    )
    assert error(lens(alm, dlm, grid, method=method), expected) < 1e-14


def test_a_nan_in_the_deflection_gives_nans(method, rng):
    assert np.isnan(lens(sky(rng, 3), [0, np.nan, 0], grids.healpix(1), method=method)).all()


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"grid": "healpix"}, TypeError, "grid must be a Grid"),
        ({"alm": np.ones((4, 6))}, ValueError, "alm must have T, or E and B"),
        ({"alm": np.ones(7)}, ValueError, "alm has 7 coefficients"),
        ({"alm": np.ones((2, 3))}, ValueError, "alm must have lmax of at least 2"),
        ({"dlm": np.ones((3, 6))}, ValueError, "dlm must have the gradient"),
        ({"dlm": np.ones(1)}, ValueError, "dlm must have lmax of at least 1"),
        ({"alm": np.ones((2, 1, 6)), "dlm": np.ones((3, 1, 6))}, ValueError, "must broadcast together"),
        ({"epsilon": 0.1}, ValueError, "epsilon must be from"),
    ],
)
def test_a_bad_argument_is_named(runs, changes, kind, message):
    with pytest.raises(kind, match=message):
        lens(**{"alm": np.ones(6), "dlm": np.ones(6), "grid": grids.healpix(1)} | changes)
    assert not runs


def test_it_pickles_by_its_public_name():
    assert pickle.loads(pickle.dumps(lens)) is lens
    assert b"_lens" not in pickle.dumps(lens)


def central_difference(function, step=1e-5):
    return (function(step) - function(-step)) / (2 * step)


@pytest.mark.parametrize(("grid", "size"), [("nested", 2.0), ("with poles", 0.0), ("points", 0.03)])
def test_jax_derivatives_are_finite_differences_of_the_direct_sum(jax, rng, grid, size):
    grid, inputs = GRIDS[grid], (sky(rng, 5), deflection(rng, 3, size))
    changes = sky(rng, 5), deflection(rng, 3, 1.0)
    expected = central_difference(
        lambda t: lensed(inputs[0] + t * changes[0], inputs[1] + t * changes[1], grid)
    )

    def function(alm, dlm):
        return lens(alm, dlm, grid, epsilon=1e-12)

    assert error(jax.jit(lambda *pair: jax.jvp(function, *pair)[1])(inputs, changes), expected) < 1e-8
    cotangent = noise(rng, expected.shape, real=True)
    gradients = jax.jit(lambda *pair: jax.vjp(function, *pair)[1](cotangent))(*inputs)
    slope = sum((gradient * change).real.sum() for gradient, change in zip(gradients, changes, strict=True))
    assert slope == pytest.approx((cotangent * expected).sum(), rel=1e-8)


def test_jax_maps_over_deflections_and_works_without_64_bits(jax, rng):
    alm, dlms, grid = sky(rng, 4), deflection(rng, 3, 0.5, batch=(2,)), GRIDS["points"]
    expected = np.array([lensed(alm, dlm, grid) for dlm in dlms])
    jax.config.update("jax_enable_x64", False)
    maps = jax.vmap(lambda dlm: lens(alm, dlm, grid))(jax.numpy.asarray(dlms))
    assert maps.dtype == np.float32
    assert error(np.asarray(maps), expected) < 1e-6


@pytest.mark.parametrize(
    ("grid", "L", "curl", "batch"), [("with poles", 5, True, ()), ("points", 3, False, (2,))]
)
def test_torch_derivatives_to_second_order(rng, grid, L, curl, batch):
    torch = pytest.importorskip("torch")
    inputs = [
        torch.tensor(array, requires_grad=True)
        for array in (sky(rng, L, 3, batch), deflection(rng, 3, 0.7, curl))
    ]

    def function(alm, dlm):
        return lens(alm, dlm, GRIDS[grid], epsilon=1e-12)

    options = {"fast_mode": True, "rtol": 1e-6, "atol": 1e-7}
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, **options)


def test_torch_compiles_it_with_its_gradient(rng):
    torch = pytest.importorskip("torch")
    inputs = [torch.tensor(array, requires_grad=True) for array in (sky(rng, 4, 1), deflection(rng, 3, 0.7))]
    grid = GRIDS["nested"]

    def loss(alm, dlm):
        return (lens(alm, dlm, grid) ** 3).sum()

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for ours, expected in zip(
        *(torch.autograd.grad(f(*inputs), inputs) for f in (compiled, loss)), strict=True
    ):
        assert error(ours.numpy(), expected.numpy()) < 1e-13
