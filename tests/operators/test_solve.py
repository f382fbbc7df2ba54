"""`Plan.solve`, and the warning that `iter` diverges."""

import sys

import numpy as np
import pytest

import numbasht
from tests.helpers import dense, references
from tests.helpers.emulated_streams import EmulatedArray, queued
from tests.helpers.references import error, mirrored, noise, random_flm, to_packed

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def healpix(L, nside, method, spin=0, **options):
    return numbasht.Plan(L, spin, nside, "healpix", method, **options)


def least_squares(f, L, spin, sampling, shape, L_lower=0, mmax=None):
    """The solution of least norm for complex maps, and its relative residual."""
    kept = dense.valid_entries(L, spin, L_lower, mmax)
    matrix, rows = dense.harmonics(L, spin, sampling, shape)[kept], f.reshape(-1, np.prod(shape))
    flm = np.zeros((len(rows), *kept.shape), complex)
    flm[:, kept] = np.linalg.lstsq(matrix.T, rows.T, rcond=1e-10)[0].T
    residual = np.linalg.norm(rows - flm[:, kept] @ matrix, axis=1) / np.linalg.norm(rows, axis=1)
    return flm.reshape(*f.shape[: -len(shape)], *kept.shape), residual.reshape(f.shape[: -len(shape)])


@pytest.mark.parametrize(
    ("spin", "options"),
    [
        (0, {}),
        (0, {"reality": True}),
        (-3, {"L_lower": 4}),
        (1, {"mmax": 3}),
        (0, {"layout": "packed"}),
        (2, {"layout": "packed"}),
        (1, {"layout": "packed", "mmax": 0}),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("sampling", "grid"),
    [
        ("healpix", {"nside": 3}),
        ("healpix", {"nside": 1}),  # more unknowns than pixels
        ("mw", {}),
        ("mwss", {}),
        ("dh", {}),
        ("gl", {}),
        ("cc", {"shape": (11, 16)}),
        ("f1", {"shape": (9, 11)}),  # too few longitudes for `forward`
    ],
    ids=str,
)
def test_noise_against_dense_least_squares(method, rng, sampling, grid, spin, options):
    L, batch, packed = 7, (2, 2), "layout" in options
    shape = grid.get("shape") or dense.map_shape(sampling, L, grid.get("nside"))
    f = noise(rng, batch + shape, real=spin == 0 and bool(options))
    flm, residual = least_squares(f, L, spin, sampling, shape, options.get("L_lower", 0), options.get("mmax"))
    if packed and spin:
        f = np.stack([f.real, f.imag], axis=2)
        flm = -np.stack([flm + mirrored(flm), (flm - mirrored(flm)) / 1j], axis=2) / 2
    if packed:
        flm = to_packed(flm)[..., : references.degrees_and_orders(L, options.get("mmax"))[0].size]
    solution = numbasht.Plan(L, spin, sampling=sampling, method=method, **grid, **options).solve(f, tol=1e-13)
    assert solution.converged.shape == batch and solution.converged.all()
    assert error(solution.flm, flm) < 1e-10
    np.testing.assert_allclose(solution.residual, residual, rtol=1e-12, atol=1e-12)


def test_it_reaches_the_tolerance_where_iter_stalls(method, rng):
    plan, flm = healpix(48, 16, method), random_flm(rng, 48)
    f = references.inverse(flm, 0, "healpix", (3072,))
    assert error(plan.forward(f, iter=50), flm) > 1e-3
    solution = plan.solve(f)
    assert solution.converged and solution.residual < 1e-10 and 10 < solution.iterations < 100
    assert error(solution.flm, flm) < 1e-8
    np.testing.assert_allclose(solution.residual, error(plan.inverse(solution.flm), f), rtol=1e-4)


@pytest.mark.parametrize("tol", [1e-3, 1e-6, 1e-10, 1e-13])
@pytest.mark.parametrize("L", [2, 4, 12, 40])
def test_noise_converges_by_the_normal_equations(method, rng, L, tol):
    plan, f = healpix(L, 16, method, reality=True), noise(rng, (8, 3072), real=True)
    solution = plan.solve(f, tol=tol)
    assert solution.converged.all() and (solution.residual > 0.5).all()
    left, right = (plan.inverse_adjoint(each) for each in (f - plan.inverse(solution.flm), f))
    assert (np.linalg.norm(left, axis=(1, 2)) < (tol + 1e-14) * np.linalg.norm(right, axis=(1, 2))).all()


def test_data_at_right_angles_to_every_harmonic(method):
    solution = healpix(2, 4, method, reality=True).solve((-1.0) ** np.arange(192) * (np.arange(192) >= 4))
    assert solution.converged and abs(solution.flm).max() < 1e-14
    np.testing.assert_allclose(solution.residual, 1, rtol=1e-14)


def test_each_map_of_a_batch_has_its_own_course(method, rng):
    plan, flm = healpix(10, 4, method, 2), random_flm(rng, 10, 2)
    f, rough = plan.inverse(flm), noise(rng, 192)
    batch = np.stack([f, 1e-290 * f, 1e290 * f, rough, 0 * f, f])
    batch[-1, 5] = np.nan
    with pytest.raises(numbasht.ConvergenceError, match="solve of 1 of the 6 maps") as caught:
        plan.solve(batch)
    solution = caught.value.solution
    assert solution.converged.tolist() == [True] * 5 + [False]
    for found, scale in zip(solution.flm, [1, 1e-290, 1e290], strict=False):
        assert error(found / scale, flm) < 1e-9
    assert error(solution.flm[3], plan.solve(rough).flm) < 1e-13
    assert not solution.flm[4].any() and solution.residual[4] == 0
    assert np.isnan(solution.flm[5, 2, 9]) and np.isnan(solution.residual[5])


def test_chunks_nested_order_and_single_precision(method, rng):
    plan, flm = healpix(8, 4, method, nest=True, reality=True), random_flm(rng, 8, real=True, batch=(5,))
    f = plan.inverse(flm).astype(np.float32)
    plan._tables.backend.batch_bytes = 1
    solution = plan.solve(f)
    assert solution.flm.dtype == np.complex64 and solution.converged.tolist() == [True] * 5
    assert error(solution.flm, flm) < 1e-7


def test_the_emulated_gpu_agrees(rng):
    f = noise(rng, 12, real=True)
    with queued() as device:
        array = EmulatedArray.empty(device, (12,), float, stream=0x30000)
        array.values[:] = f
        solution = healpix(2, 1, "cuda", layout="packed").solve(array)
        device.wait(solution.flm.stream)
    assert solution.converged
    assert error(solution.flm.values, to_packed(least_squares(f, 2, 0, "healpix", (12,))[0])) < 1e-10


def test_running_out_of_iterations_warns(method, rng):
    plan, f = healpix(24, 8, method), noise(rng, 768)
    with pytest.warns(RuntimeWarning, match="did not converge to tol=1e-10 in 3 iterations") as caught:
        solution = plan.solve(f, maxiter=3)
    assert caught[0].filename == __file__
    assert (solution.iterations, solution.converged) == (3, False)
    np.testing.assert_allclose(solution.residual, error(plan.inverse(solution.flm), f), rtol=1e-13)


def test_a_tolerance_below_rounding_stops_at_the_best_answer(method, rng):
    f = noise(rng, 108)
    solution = healpix(7, 3, method).solve(f, tol=0)
    assert solution.converged and solution.iterations < 50
    assert error(solution.flm, least_squares(f, 7, 0, "healpix", (108,))[0]) < 1e-13


@pytest.mark.parametrize(
    "options", [{"tol": -1}, {"tol": np.nan}, {"tol": "0"}, {"maxiter": 0}, {"maxiter": 1.5}, {"progress": 2}]
)
def test_wrong_arguments_are_named(options):
    with pytest.raises((ValueError, TypeError), match=f"^{next(iter(options))} must"):
        healpix(2, 1, "cpu").solve(np.ones(12), **options)


def test_the_progress_bar(rng, capsys, monkeypatch):
    pytest.importorskip("tqdm")
    plan, f = healpix(8, 4, "cpu"), noise(rng, 192)
    quiet = plan.solve(f)
    assert capsys.readouterr() == ("", "")
    np.testing.assert_array_equal(plan.solve(f, progress=True).flm, quiet.flm)
    shown = capsys.readouterr().err
    assert f"{quiet.iterations}it" in shown and "estimated error" in shown
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    with pytest.raises(ImportError, match="pip install tqdm"):
        plan.solve(f, progress=True)
