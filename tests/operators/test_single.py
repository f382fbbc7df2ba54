"""Transforms with `precision="single"`, against ducc0 and against double precision."""

import pickle

import numpy as np
import pytest

import numbasht
from numbasht import Plan, grids
from numbasht._frameworks.dispatch import dispatch
from numbasht._operators.base import FORWARD, INVERSE
from numbasht._operators.spherical import Harmonic
from numbasht._runtime.call import Call
from numbasht.healpy import UNSEEN
from tests.conftest import GPU
from tests.helpers import references
from tests.helpers.references import error, noise, random_alm, random_flm

SINGLE, BOUND = {"precision": "single"}, 5e-6
HEALPIX = {"L": 24, "nside": 12, "sampling": "healpix", "layout": "packed"}
_RINGS = np.linspace(0.1, 3.0, 9), np.arange(20, 29)

OPTIONS = {
    "healpix": HEALPIX,
    "nest and spin": HEALPIX | {"nside": 16, "nest": True, "spin": 2},
    "mmax and L_lower": HEALPIX | {"mmax": 9, "L_lower": 3},
    "high spin": {"L": 40, "spin": -31, "sampling": "gl"},
    "real": {"L": 21, "sampling": "dh", "reality": True},
    "mw": {"L": 19, "spin": 1},
    "cc": {"L": 16, "sampling": "cc", "shape": (21, 40), "layout": "packed"},
    "one degree": {"L": 1, "sampling": "mwss"},
    "westward": {"L": 8, "sampling": grids.latlon(np.linspace(-90, 90, 13), 170 - 20.0 * np.arange(18))},
    "turned rings": {"L": 8, "sampling": grids.rings(*_RINGS, phi0=np.arange(9.0), weights=np.full(9, 0.05))},
}


def narrowed(values):
    return values.astype(np.complex64 if values.dtype.kind == "c" else np.float32)


def widened(values):
    return values.astype(np.result_type(values, float))


def inputs(rng, plan, *batch):
    """Coefficients and maps that single precision holds exactly."""
    spaces = plan._problem.coefficients, plan._problem.maps
    return [narrowed(noise(rng, (*batch, *each.shape), not each.is_complex)) for each in spaces]


def both(method, **options):
    return Plan(**options, method=method, **SINGLE), Plan(**options, method=method, dtype=np.float64)


@pytest.mark.parametrize("name", OPTIONS)
def test_every_direction_is_that_of_double_precision(method, rng, name):
    single, double = both(method, **OPTIONS[name])
    flm, f = inputs(rng, single, 3)
    for direction, given, options in [
        ("inverse", flm, {}),
        ("inverse_adjoint", f, {}),
        *(
            (each, given, {"iter": n})
            for each, given in (("forward", f), ("forward_adjoint", flm))
            for n in (0, 2)
        ),
    ]:
        if name == "turned rings" and options.get("iter"):
            continue
        found, expected = (getattr(plan, direction)(given, **options) for plan in (single, double))
        assert found.dtype == narrowed(expected).dtype and error(found, expected) < BOUND, direction
        np.testing.assert_array_equal(getattr(single, direction)(given, **options), found)


@pytest.mark.parametrize("sampling", ["mw", "mwss", "dh", "gl", "healpix"])
def test_the_functions_against_ducc0(method, rng, sampling):
    L, spin = 48, -2
    options = {"nside": 24, "sampling": sampling, "method": method, **SINGLE}
    f = numbasht.inverse(flm := random_flm(rng, L, spin), L, spin, **options)
    assert f.dtype == np.complex64 and error(f, references.inverse(flm, spin, sampling, f.shape)) < BOUND
    found = numbasht.forward(f, L, spin, iter=1, **options)
    assert error(found, references.forward(widened(f), L, spin, sampling, iterations=1)) < BOUND


@pytest.mark.parametrize("reality", [False, True])
def test_wigner(method, rng, reality):
    L, N = 9, 3
    options = {"sampling": "mwss", "reality": reality, "method": method}
    flmn = noise(rng, (2 * N - 1, L, 2 * L - 1))
    f, expected = (numbasht.wigner.inverse(flmn, L, N, **options, **each) for each in (SINGLE, {}))
    assert f.dtype == narrowed(expected).dtype and error(f, expected) < BOUND
    found = numbasht.wigner.forward(f, L, N, **options, **SINGLE)
    assert (
        found.dtype == np.complex64
        and error(found, numbasht.wigner.forward(expected, L, N, **options)) < BOUND
    )


def test_bands(method, rng):
    single, double = both(method, **HEALPIX)
    flm, f = inputs(rng, single, 2)
    for direction, given, expected in (
        (INVERSE, flm, double.inverse(flm)),
        (FORWARD, f, double.forward(f, iter=1)),
    ):
        banded = Harmonic(single._problem, direction, int(direction.weighted), banded=True)
        assert error(dispatch(Call(banded, method, True), given), expected) < BOUND


def worst_ring(found, expected, offsets):
    squares = [np.add.reduceat(each.reshape(-1) ** 2, offsets) for each in (found - expected, expected)]
    return np.sqrt(np.max(squares[0] / squares[1]))


@pytest.mark.parametrize("sampling", ["healpix", "gl"])
@pytest.mark.parametrize("spin", [0, 2])
@pytest.mark.parametrize(
    ("method", "L", "overall", "on_a_ring"),
    [
        ("cpu", 512, 5e-6, 5e-5),
        pytest.param("cuda", 1024, 5e-6, 5e-5, marks=GPU.marks),
        pytest.param("cuda", 4096, 2e-5, 3e-4, marks=GPU.marks),
    ],
)
def test_errors_at_large_sizes(rng, method, L, overall, on_a_ring, spin, sampling):
    single, double = both(method, L=L, spin=spin, nside=L // 2, sampling=sampling, layout="packed")
    alm = narrowed(random_alm(rng, L, spin))
    found, expected = single.inverse(alm), double.inverse(alm)
    assert error(found, expected) < overall
    first = (lambda maps: maps[0]) if spin else (lambda maps: maps)
    assert worst_ring(first(found), first(expected), single._problem.grid.offsets) < on_a_ring
    assert error(single.forward(found), double.forward(found)) < overall


@pytest.mark.parametrize("name", ["nest and spin", "mw"])
def test_each_map_has_its_own_scale_and_its_own_nan(method, rng, name):
    single, double = both(method, **OPTIONS[name])
    scales = np.array([1e-34, 1.0, np.nan, 1e34, 0.0, np.inf, 1.0])
    flm, f = inputs(rng, single)
    for direction, given in (
        ("inverse", flm),
        ("inverse_adjoint", f),
        ("forward", f),
        ("forward_adjoint", flm),
    ):
        with np.errstate(invalid="ignore"):
            found = getattr(single, direction)(narrowed(np.multiply.outer(scales, given)))
        for scale, own in zip(scales, found, strict=True):
            if not np.isfinite(scale):
                assert not np.isfinite(own).all()
            elif scale:
                assert error(widened(own) / scale, getattr(double, direction)(given)) < BOUND
            else:
                assert not own.any()


def test_a_sum_that_overflows_shows(method):
    plan = Plan(**HEALPIX, method=method, **SINGLE)
    fitting, too_large = plan.forward(np.outer([1e36, 1e38], np.ones(1728)).astype(np.float32))
    np.testing.assert_allclose(fitting[0], 1e36 * np.sqrt(4 * np.pi), rtol=BOUND)
    assert not np.isfinite(too_large[0])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_unseen_counts_as_zero(method, rng, dtype):
    plan = Plan(**HEALPIX, method=method, **SINGLE)
    f, holes = inputs(rng, plan)[1].astype(dtype), rng.random(1728) < 0.2
    found, expected = (plan.forward(np.where(holes, dtype(each), f), iter=1) for each in (UNSEEN, 0))
    np.testing.assert_array_equal(found, expected)


def test_arrays_of_any_type_and_form(method, rng):
    plan, wide = (Plan(**HEALPIX, method=method, dtype=dtype, **SINGLE) for dtype in (None, np.float64))
    f = rng.integers(-100, 100, (2, 1728)).astype(np.float32)
    expected = plan.forward(f)
    for given in *map(f.astype, ("f2", "f8", "i2", "i8", ">f4")), np.asfortranarray(f), f.tolist():
        np.testing.assert_array_equal(plan.forward(given), expected, strict=True)
        np.testing.assert_array_equal(wide.forward(given), widened(expected), strict=True)
    for each, out in (plan, np.empty_like(expected)), (wide, np.empty_like(expected, complex)):
        assert each.forward(f, out=out) is out and (out == expected).all()
    with pytest.raises(ValueError, match=r"out must have shape .* and dtype complex64"):
        plan.forward(f, out=out)


def test_tensors_of_any_type_and_form(method, rng):
    torch = pytest.importorskip("torch")
    plan = Plan(**HEALPIX, method=method, **SINGLE)
    f = torch.tensor(rng.integers(-100, 100, (2, 1728)), dtype=torch.float32, device=method)
    expected = plan.forward(f)
    for dtype in torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32:
        for given in f.to(dtype), f.to(dtype).T.contiguous().T:
            torch.testing.assert_close(plan.forward(given), expected, rtol=0, atol=0)
    weights = 1 + f[0] ** 2
    fits = [plan.solve(f, weights=each).flm for each in (weights, weights.double(), weights.cpu().numpy())]
    assert all(torch.equal(each, fits[0]) for each in fits[1:])


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e28])
def test_solve_with_weights_and_a_prior(method, rng, scale):
    single, double = both(method, **HEALPIX, spin=2)
    f, weights, prior = inputs(rng, single, 2)[1], rng.random(1728), 1 / (1 + np.arange(24.0)) ** 2
    found = single.solve(f * np.float32(scale), weights=weights, prior=prior)
    expected = double.solve(f, weights=weights, prior=prior)
    assert found.converged.all() and found.iterations < expected.iterations
    assert found.flm.dtype == np.complex64 and error(widened(found.flm) / scale, expected.flm) < 5e-5
    np.testing.assert_allclose(found.residual, expected.residual, rtol=1e-5)


@pytest.mark.parametrize(("method", "L"), [("cpu", 64), pytest.param("cuda", 4096, marks=GPU.marks)])
def test_solve_stops_at_what_single_precision_can_reach(rng, method, L):
    single, double = both(method, L=L, nside=L // 2, sampling="healpix", layout="packed")
    alm = random_alm(rng, L)
    found = single.solve(double.inverse(alm), tol=0)
    assert found.converged and found.iterations < 10 and error(found.flm, alm) < 3e-5


def test_the_workspace_halves(method, rng):
    workspaces = []
    for plan in both(method, L=128, nside=64, sampling="healpix", layout="packed"):
        f = inputs(rng, plan, 4)[1]
        plan.forward(f if plan._problem.single else widened(f), iter=1)
        workspaces.append(plan._tables.backend.workspace_bytes)
    assert workspaces[0] < 0.6 * workspaces[1]


def test_a_plan_keeps_its_precision(method, rng):
    single, double = both(method, **HEALPIX)
    assert single != Plan(**HEALPIX, method=method, dtype=np.float32)
    assert "in single precision" in repr(single) and "precision" not in repr(double)
    copy, flm = pickle.loads(pickle.dumps(single)), inputs(rng, single)[0]
    assert copy == single == Plan(**HEALPIX, method=method, precision="Single")
    np.testing.assert_array_equal(copy.inverse(flm), single.inverse(flm), strict=True)


def test_a_config_for_the_other_precision_works_or_is_refused(method, rng):
    single, double = both(method, **HEALPIX)
    flm = inputs(rng, single)[0]
    for precision, config, bound in ("single", double.config, BOUND), ("double", single.config, 1e-13):
        try:
            plan = Plan(**HEALPIX, method=method, precision=precision, config=config, dtype=np.float64)
        except ValueError as refusal:
            assert "config" in str(refusal)
        else:
            assert error(plan.inverse(flm), double.inverse(flm)) < bound


@pytest.mark.parametrize(("bad", "kind"), [("float32", ValueError), (32, TypeError), (None, TypeError)])
def test_bad_precisions_are_refused(bad, kind):
    for attempt in (
        lambda: Plan(4, precision=bad),
        lambda: numbasht.forward(np.ones((4, 7)), 4, precision=bad),
        lambda: numbasht.wigner.inverse(np.ones((3, 4, 7)), 4, 2, precision=bad),
    ):
        with pytest.raises(kind, match="precision must be one of double, single"):
            attempt()


def test_pytorch_differentiates_and_exports(method, rng):
    torch = pytest.importorskip("torch")
    single, double = both(method, **HEALPIX)
    flm, f = inputs(rng, single)

    class Analysis(torch.nn.Module):
        def forward(self, maps):
            return single.forward(maps, iter=1)

    maps = torch.tensor(f, device=method, requires_grad=True)
    program = torch.export.export(Analysis(), (maps,))
    assert '"precision": "single"' in str(program.graph)
    cotangent = torch.tensor(flm, device=method)
    found, expected = (
        torch.autograd.grad((each * cotangent).real.sum(), maps)[0].cpu().numpy()
        for each in (program.module()(maps), double.forward(maps, iter=1))
    )
    assert error(found, expected) < BOUND


def test_jax_differentiates(jax, rng):
    single, double = both("cpu", **HEALPIX)
    flm = jax.numpy.asarray(inputs(rng, single, 2)[0], complex)
    assert jax.eval_shape(single.inverse, flm).dtype == np.float32
    found, expected = (
        jax.jit(jax.vmap(jax.grad(lambda alm, plan=plan: (plan.inverse(alm) ** 2).sum())))(flm)
        for plan in (single, double)
    )
    assert found.dtype == np.complex128 and 1e-9 < error(found, expected) < BOUND


def test_dask_is_lazy_in_single(rng):
    dask_array = pytest.importorskip("dask.array")
    plan = Plan(**HEALPIX, method="cpu", **SINGLE)
    f = widened(inputs(rng, plan, 4)[1])
    lazy = plan.forward(dask_array.from_array(f, (2, -1)))
    assert lazy.dtype == np.complex64
    np.testing.assert_array_equal(lazy.compute(scheduler="synchronous"), plan.forward(f), strict=True)
