"""`Plan.solve` with weights and a prior, against dense algebra on ducc0's harmonics."""

import numpy as np
import pytest

import numbasht
from numbasht.kernels.arrays import UNSEEN
from tests.arrays.test_conversion import GRID, HALF_MASKED, HIDDEN, F
from tests.helpers import array_libraries, dense, references
from tests.helpers.emulated_streams import queued
from tests.helpers.references import error, noise, random_alm, to_packed

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
need = pytest.importorskip


def healpix(L, nside, method, spin=0, **options):
    return numbasht.Plan(L, spin, nside, "healpix", method, **options)


def minimiser(matrix, f, weights, prior):
    """Of least norm, for a matrix [unknown, pixel] and each unknown's prior; and the relative residual."""
    roots, free = np.sqrt(np.broadcast_to(weights, f.shape)).ravel(), prior > 0
    design, data = (matrix[free] * roots).T, np.where(roots > 0, f.ravel(), 0) * roots
    stacked = np.vstack([design, np.diag(prior[free] ** -0.5)])
    x = np.zeros(len(matrix), matrix.dtype)
    x[free] = np.linalg.lstsq(stacked, np.pad(data, (0, free.sum())), rcond=1e-10)[0]
    return x, error(design @ x[free], data)


def fit_2d(f, weights, prior, L, spin=0, sampling="healpix", L_lower=0, mmax=None):
    kept, flm = dense.valid_entries(L, spin, L_lower, mmax), np.zeros((L, 2 * L - 1), complex)
    matrix = dense.harmonics(L, spin, sampling, f.shape)[kept]
    flm[kept], residual = minimiser(matrix, f, weights, np.broadcast_to(prior, L)[kept.nonzero()[0]])
    return flm, residual


def fit_polarisation(qu, weights, prior, L, spin, sampling, mmax=None):
    """The unknowns are the real and imaginary parts of E and B. Those of m > 0 count twice in a norm."""
    l, m = references.degrees_and_orders(L, mmax)
    units = np.eye(2 * l.size).reshape(-1, 2, l.size) / np.sqrt(1 + (m > 0))
    units = np.concatenate([units * (l >= spin), 1j * units * (l >= spin) * (m > 0)])
    matrix = [
        references.ducc_synthesis(each, L, spin, sampling, qu.shape[1:], mmax).ravel() for each in units
    ]
    variances = np.broadcast_to(prior, (2, L))[:, l]
    x, residual = minimiser(np.array(matrix), qu, weights, np.tile(variances.ravel(), 2))
    return np.tensordot(x, units, 1), residual


def uneven_weights(rng, shape):
    return rng.uniform(0.2, 5, shape) * (rng.random(shape) > 0.2)


GRIDS = [
    ("healpix", {"nside": 3}),
    ("healpix", {"nside": 1}),  # more unknowns than pixels
    ("mwss", {}),
    ("dh", {}),
    ("f1", {"shape": (9, 7)}),  # too few longitudes for `forward`
]
GIVEN = ["weights", "prior", "weights and prior"]


@pytest.mark.parametrize("given", GIVEN)
@pytest.mark.parametrize(("sampling", "grid"), GRIDS, ids=str)
@pytest.mark.parametrize(
    ("spin", "options"),
    [(0, {}), (0, {"reality": True}), (-2, {"L_lower": 3}), (1, {"mmax": 3}), (0, {"layout": "packed"})],
    ids=str,
)
def test_against_dense_algebra(method, rng, sampling, grid, spin, options, given):
    L, limits = 6, {name: options[name] for name in ("L_lower", "mmax") if name in options}
    shape = grid.get("shape") or dense.map_shape(sampling, L, grid.get("nside"))
    f = noise(rng, (2, *shape), real=spin == 0 and bool(options))
    weights = uneven_weights(rng, f.shape) if "weights" in given else np.ones(f.shape)
    prior = rng.uniform(0.01, 1, (2, L)) if "prior" in given else np.full((2, L), np.inf)
    arguments = {name: value for name, value in {"weights": weights, "prior": prior}.items() if name in given}
    plan = numbasht.Plan(L, spin, sampling=sampling, method=method, **grid, **options)
    solution = plan.solve(np.where(weights > 0, f, np.nan), tol=1e-13, **arguments)
    for row in range(2):
        flm, residual = fit_2d(f[row], weights[row], prior[row], L, spin, sampling, **limits)
        assert error(solution.flm[row], to_packed(flm) if "layout" in options else flm) < 1e-10
        np.testing.assert_allclose(solution.residual[row], residual, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("given", GIVEN)
@pytest.mark.parametrize(("sampling", "grid"), GRIDS, ids=str)
@pytest.mark.parametrize(("spin", "mmax"), [(2, None), (1, 2)])
def test_a_polarised_wiener_filter(method, rng, sampling, grid, spin, mmax, given):
    """Q and U have their own noise, and E and B their own spectra."""
    L = 6
    qu = noise(rng, (2, *(grid.get("shape") or dense.map_shape(sampling, L, grid.get("nside")))), real=True)
    both = {"weights": uneven_weights(rng, qu.shape), "prior": [[1], [0.01]] / (1.0 + np.arange(L)) ** 2}
    arguments = {name: value for name, value in both.items() if name in given}
    plan = numbasht.Plan(L, spin, sampling=sampling, method=method, layout="packed", mmax=mmax, **grid)
    solution = plan.solve(qu, tol=1e-13, **arguments)
    weights, prior = arguments.get("weights", 1), arguments.get("prior", np.inf)
    alm, residual = fit_polarisation(qu, weights, prior, L, spin, sampling, mmax)
    assert error(solution.flm, alm) < 1e-10
    np.testing.assert_allclose(solution.residual, residual, rtol=1e-10, atol=1e-12)


def test_a_prior_of_zero_holds_and_one_of_infinity_frees(method, rng):
    qu, weights = noise(rng, (2, 108), real=True), uneven_weights(rng, 108)
    prior = np.array([[1, 1, np.inf, 0, 1e-3, 0.1], [0] * 6])
    plan = healpix(6, 3, method, 2, layout="packed")
    alm = plan.solve(qu, weights=weights, prior=prior, tol=1e-13).flm
    assert not alm[1].any() and not alm[0, plan.degrees == 3].any()
    assert error(alm, fit_polarisation(qu, weights, prior, 6, 2, "healpix")[0]) < 1e-11


def test_a_steep_prior_is_preconditioned(method, rng):
    """With even weights the normal matrix is nearly diagonal in l, however many decades it spans."""
    f, prior = noise(rng, 768, real=True), np.logspace(2, -10, 12)
    solution = healpix(12, 8, method, reality=True).solve(f, weights=3.0, prior=prior)
    assert solution.iterations <= 5 and error(solution.flm, fit_2d(f, 3.0, prior, 12)[0]) < 1e-9


@pytest.fixture
def masked_sky(data_folder, rng):
    healpy = need("healpy")
    alm = random_alm(rng, 17)
    return alm, healpy.alm2map(alm, 32), healpy.read_map(data_folder / "wmap_mask.fits")


def test_a_sky_under_the_wmap_mask_is_recovered(method, masked_sky):
    (alm, sky, mask), plan = masked_sky, healpix(17, 32, method, layout="packed")
    assert error(plan.solve(sky * mask, weights=mask).flm, alm) < 1e-9
    assert error(plan.solve(np.where(mask, sky, UNSEEN)).flm, alm) < 1e-9


def masked_tensor():
    torch = need("torch")
    with pytest.warns(UserWarning, match="prototype"):
        return need("torch.masked").masked_tensor(torch.tensor(F), torch.tensor(~HIDDEN))


WITH_HOLES = {name: make for name, make in HALF_MASKED.items() if "Dask" not in name} | {
    "UNSEEN": lambda: np.where(HIDDEN, UNSEEN, F),
    "big-endian UNSEEN": lambda: np.where(HIDDEN, UNSEEN, F).astype(">f4"),
    "UNSEEN in a tensor": lambda: need("torch").tensor(np.where(HIDDEN, UNSEEN, F)),
    "MaskedTensor": masked_tensor,
}


@pytest.mark.filterwarnings("ignore:.*MaskedTensor")
@pytest.mark.parametrize("reality", [True, False])
@pytest.mark.parametrize("name", WITH_HOLES)
def test_every_kind_of_hole_is_left_out(method, name, reality):
    plan, prior = numbasht.Plan(**GRID | {"reality": reality}, method=method, dtype=float), np.full(8, 0.1)
    left_out = plan.solve(WITH_HOLES[name](), weights=2, prior=prior)
    assert error(np.asarray(left_out.flm).squeeze(), fit_2d(F, 2.0 * ~HIDDEN, prior, 8)[0]) < 1e-9
    unweighted = plan.solve(WITH_HOLES[name](), prior=prior)
    assert error(np.asarray(unweighted.flm).squeeze(), fit_2d(F, 1.0 * ~HIDDEN, prior, 8)[0]) < 1e-9


def test_a_mask_that_hides_nothing_changes_nothing(method):
    plan = numbasht.Plan(**GRID, method=method)
    np.testing.assert_array_equal(plan.solve(np.ma.MaskedArray(F, False)).flm, plan.solve(F).flm)


@pytest.mark.parametrize("batch_bytes", [1, 1 << 24])
def test_arguments_broadcast_over_a_batch_in_any_chunks(method, rng, batch_bytes):
    f = np.ma.MaskedArray(noise(rng, (2, 3, 48), real=True), rng.random((2, 3, 48)) < 0.1)
    weights, prior = uneven_weights(rng, (3, 48)), rng.uniform(0.1, 1, (2, 1, 4))
    plan = healpix(4, 2, method, reality=True)
    plan._tables.backend.batch_bytes = batch_bytes
    solution = plan.solve(f, weights=weights, prior=prior, tol=1e-13)
    for i, j in np.ndindex(2, 3):
        expected, _ = fit_2d(f.data[i, j], weights[j] * ~f.mask[i, j], prior[i, 0], 4)
        assert error(solution.flm[i, j], expected) < 1e-11
    assert plan.solve(f[:0], weights=weights, prior=prior[:0]).flm.shape == (0, 3, 4, 7)


def test_weights_follow_nested_order(method, rng):
    f, weights, order = noise(rng, 48), uneven_weights(rng, 48), need("healpy").nest2ring(2, np.arange(48))
    solution = healpix(4, 2, method, nest=True).solve(f[order], weights=weights[order], tol=1e-13)
    assert error(solution.flm, fit_2d(f, weights, np.inf, 4)[0]) < 1e-11


def test_each_map_has_its_own_units(method, rng):
    f, weights, prior = noise(rng, 48), uneven_weights(rng, 48), rng.uniform(0.1, 1, 4)
    units = np.array([[1.0], [1e-153], [1e153]])
    solution = healpix(4, 2, method).solve(f * units, weights=weights / units**2, prior=prior * units**2)
    for flm, unit in zip(solution.flm, units, strict=True):
        assert error(flm / unit, fit_2d(f, weights, prior, 4)[0]) < 1e-9


@pytest.mark.parametrize("prior", [None, 1, 0, np.inf])
def test_with_no_data_the_answer_is_zero(method, prior):
    solution = healpix(4, 2, method).solve(np.full(48, np.nan), weights=0, prior=prior)
    assert solution.converged and solution.residual == 0 and not solution.flm.any()


def test_a_nan_that_has_weight_spoils_only_its_own_call(method, rng):
    plan, f = healpix(4, 2, method), noise(rng, 48)
    with pytest.raises(numbasht.ConvergenceError, match=r"NaN.*weights of zero") as caught:
        plan.solve(np.append(f[1:], np.nan), weights=1, prior=1)
    assert np.isnan(caught.value.solution.flm[0, 3])
    assert error(plan.solve(f, weights=1, prior=1).flm, fit_2d(f, 1.0, 1.0, 4)[0]) < 1e-9


KINDS = {
    "list": lambda a: a.tolist(),
    "integers": lambda a: a.astype(np.uint8),
    "big-endian": lambda a: a.astype(">f4"),
    "half": lambda a: a.astype(np.float16),
    "strided": lambda a: a[::-1].copy()[::-1],
    "masked": lambda a: np.ma.MaskedArray(np.where(a == 0, np.nan, a), a == 0),
    "Quantity": lambda a: a * need("astropy.units").K,
    "DataArray": lambda a: need("xarray").DataArray(a),
    "tensor": lambda a: need("torch").tensor(a).bfloat16(),
    "JAX": lambda a: need("jax.numpy").asarray(a, "bfloat16"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_weights_and_priors_of_every_kind(method, rng, kind):
    weights, prior = rng.integers(0, 7, 192).astype(float), np.arange(8.0)
    plan, given = numbasht.Plan(**GRID, method=method), (weights.copy(), prior.copy())
    expected = plan.solve(F, weights=weights, prior=prior).flm
    held = prior if kind == "masked" else KINDS[kind](prior)
    np.testing.assert_array_equal(plan.solve(F, weights=KINDS[kind](weights), prior=held).flm, expected)
    assert (weights == given[0]).all() and (prior == given[1]).all()


@pytest.mark.parametrize("module", ["torch", "jax.numpy"])
def test_the_result_is_of_the_maps_library(module):
    f = need(module).asarray(F.astype(np.float32))
    flm = numbasht.Plan(**GRID, method="cpu").solve(f, weights=f > -5, prior=np.ones(8)).flm
    assert type(flm) is type(f) and str(flm.dtype).endswith("complex64")
    assert error(np.asarray(flm), fit_2d(F, 1.0 * (F > -5), 1.0, 8)[0]) < 1e-6


@pytest.fixture(
    params=["Emulated", *(pytest.param(n, marks=pytest.mark.gpu) for n in ("CuPy", "Torch", "Numba"))]
)
def library(request):
    if request.param == "Emulated":
        with queued() as device:
            yield array_libraries.Emulated(device)
    else:
        yield getattr(array_libraries, request.param)()


def test_device_arrays(library, rng):
    f, weights, prior = noise(rng, 12, real=True), np.arange(24, dtype=np.int16), np.array([0.0, 0.1])
    f[[0, 5]] = np.nan, UNSEEN
    plan, strided = healpix(2, 1, "cuda", layout="packed"), library.put(weights, lambda xp, a: a[::2])
    solution = plan.solve(array := library.put(f), weights=strided, prior=library.put(prior))
    expected, _ = fit_2d(f, 1.0 * weights[::2] * (f != UNSEEN), prior, 2)
    assert type(solution.flm) is type(array) and error(library.get(solution.flm), to_packed(expected)) < 1e-9
    with pytest.raises(ValueError, match=r"^weights must not be negative"):
        plan.solve(array, weights=library.put(-weights[:12]))
    with pytest.raises(ValueError, match=r"^weights must be a host array"):
        healpix(2, 1, "cpu").solve(f, weights=strided)


@pytest.mark.parametrize(
    ("name", "value", "kind", "words"),
    [
        ("weights", np.arange(12) - 1, ValueError, "negative or NaN; got -1"),
        ("weights", [1] * 11 + [np.nan], ValueError, "negative or NaN; got nan"),
        ("weights", [1] * 11 + [np.inf], ValueError, "finite"),
        ("weights", np.ones(11), ValueError, r"broadcast to \(2, 12\)"),
        ("weights", np.ones((3, 2, 12)), ValueError, r"got shape \(3, 2, 12\)"),
        ("weights", [], ValueError, "broadcast"),
        ("weights", np.ones(12, complex), TypeError, "real"),
        ("weights", "mask.fits", TypeError, "numbers"),
        ("prior", [1, 1, -1], ValueError, "negative"),
        ("prior", np.nan, ValueError, "NaN"),
        ("prior", np.ones(4), ValueError, r"\(2, 3\), whose last axis is the L=3 degrees"),
        ("prior", np.ones((3, 3)), ValueError, "broadcast"),
        ("prior", 1j, TypeError, "real"),
        ("prior", np.ma.MaskedArray(np.ones(3), [0, 1, 0]), ValueError, "no masked entries"),
        ("start", np.ones(5), ValueError, r"broadcast to \(2, 6\)"),
        ("start", np.full((2, 6), np.nan), ValueError, "finite"),
    ],
)
def test_wrong_arguments_are_named(runs, name, value, kind, words):
    with pytest.raises(kind, match=f"^{name} must .*{words}"):
        healpix(3, 1, "cpu", 2, layout="packed").solve(np.ones((2, 12)), **{name: value})
    assert runs == []


@pytest.mark.parametrize("name", ["weights", "prior"])
def test_lazy_arrays_are_refused(name):
    with pytest.raises(TypeError, match=f"^{name} must be a concrete array"):
        healpix(2, 1, "cpu").solve(np.ones(12), **{name: need("dask.array").ones(1)})


@pytest.mark.parametrize("mmax", [None, 0, 2])
def test_degrees_and_orders_of_the_packed_layout(mmax):
    plan, alm = numbasht.Plan(5, 2, method="cpu", layout="packed", mmax=mmax), need("healpy").Alm
    assert (plan.L, plan.spin) == (5, 2) and plan.degrees.shape == (alm.getsize(4, mmax),)
    np.testing.assert_array_equal([plan.degrees, plan.orders], alm.getlm(4, np.arange(plan.degrees.size)))


def test_a_subclass_may_have_attributes_of_these_names():
    class Labelled(numbasht.Plan):
        def __init__(self):
            self.L = self.spin = self.grid = self.degrees = self.orders = "mine"
            super().__init__(2, reality=True)

    solution = Labelled().solve(np.ones((2, 3)), prior=np.inf)
    np.testing.assert_allclose(solution.flm[0, 1], np.sqrt(4 * np.pi), rtol=1e-9)


def test_degrees_and_orders_of_the_2d_layout():
    plan = numbasht.Plan(2, -1, method="cpu", mmax=0)
    assert (plan.L, plan.spin) == (2, -1)
    assert (plan.degrees.tolist(), plan.orders.tolist()) == ([[0] * 3, [1] * 3], [[-1, 0, 1]] * 2)
