"""Linearity, adjointness and round trips, over seeded draws of all the options."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import numbasht
from tests.helpers.references import degrees_and_orders, error, inner_product, noise, random_alm, random_flm

EXACT_SAMPLINGS = ["mw", "mwss", "dh", "gl", "cc", "f1"]

seeded = settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


@st.composite
def plan_options(draw, samplings=("healpix", "healpix", *EXACT_SAMPLINGS)):
    L, sampling = draw(st.integers(1, 40)), draw(st.sampled_from(samplings))
    layout = draw(st.sampled_from(["2d", "packed"]))
    spin = draw(st.just(0) | st.integers(0 if layout == "packed" else 1 - L, L - 1))
    options = {
        "L": L,
        "spin": spin,
        "sampling": sampling,
        "layout": layout,
        "reality": spin == 0 and draw(st.booleans()),
        "L_lower": draw(st.just(0) | st.integers(0, L - 1)),
        "mmax": draw(st.just(L - 1) | st.integers(0, L - 1)),
    }
    if sampling == "healpix":
        nside = draw(st.integers(-(-L // 3), 16))
        return options | {"nside": nside, "nest": nside.bit_count() == 1 and draw(st.booleans())}
    if sampling in ("cc", "f1") or (sampling == "gl" and draw(st.booleans())):
        ntheta, nphi = st.integers(L + (sampling == "cc"), 3 * L), st.integers(2 * L - 1, 3 * L)
        return options | {"shape": (draw(ntheta), draw(nphi))}
    return options


def coefficients(rng, options, batch=()):
    """Random, and zero wherever the options leave a coefficient out."""
    L, spin, L_lower, mmax = (options[name] for name in ("L", "spin", "L_lower", "mmax"))
    if options["layout"] == "packed":
        return random_alm(rng, L, spin, mmax, batch) * (degrees_and_orders(L, mmax)[0] >= L_lower)
    return random_flm(rng, L, spin, options["reality"], L_lower, batch) * (abs(np.arange(1 - L, L)) <= mmax)


def noise_like(rng, array):
    return noise(rng, array.shape, np.isrealobj(array))


def assert_adjoint(rng, method, options, iterations):
    plan, flm = numbasht.Plan(method=method, **options), coefficients(rng, options)
    f = noise_like(rng, plan.inverse(flm))
    packed = options["layout"] == "packed"
    counts = 1 + (degrees_and_orders(options["L"], options["mmax"])[1] > 0) if packed else 1
    for synthesised, analysed in [
        (plan.inverse(flm), plan.inverse_adjoint(f)),
        (plan.forward_adjoint(flm, iter=iterations), plan.forward(f, iter=iterations)),
    ]:
        on_the_sphere, by_degree = inner_product(f, synthesised), inner_product(analysed, flm, counts)
        scale = np.linalg.norm(f) * np.linalg.norm(synthesised) + np.linalg.norm(analysed) * np.linalg.norm(
            flm
        )
        assert abs(on_the_sphere - (by_degree.real if packed else by_degree)) <= 1e-14 * scale


@pytest.mark.parametrize(
    "grid",
    [
        *({"sampling": sampling} for sampling in ("mw", "mwss", "dh", "gl")),
        {"sampling": "healpix", "nside": 4, "nest": True},
        {"sampling": "healpix", "nside": 7},
        {"sampling": "cc", "shape": (14, 24)},
        {"sampling": "cc", "shape": (31, 23)},
        {"sampling": "f1", "shape": (12, 23)},
        {"sampling": "f1", "shape": (50, 30)},
    ],
    ids=lambda grid: "-".join(map(str, grid.values())),
)
def test_dot_products_on_every_grid(method, rng, grid):
    for spin, real, layout in [(0, 1, "2d"), (0, 0, "2d"), (-1, 0, "2d"), (0, 1, "packed"), (2, 0, "packed")]:
        options = {"L": 12, "spin": spin, "reality": real, "layout": layout, "L_lower": 0, "mmax": 11} | grid
        for iterations in (0, 3):
            assert_adjoint(rng, method, options, iterations)


@seeded
@given(plan_options(), st.integers(0, 3))
def test_adjointness(method, options, iterations):
    assert_adjoint(np.random.default_rng(1), method, options, iterations)


@seeded
@given(plan_options(), st.complex_numbers(min_magnitude=0.1, max_magnitude=10))
def test_linearity(method, options, factor):
    rng, plan = np.random.default_rng(2), numbasht.Plan(method=method, **options)
    flm = coefficients(rng, options, batch=(2,))
    f = noise_like(rng, plan.inverse(flm))
    factor = abs(factor) if np.isrealobj(f) else factor
    for transform, (x, y) in [(plan.inverse, flm), (lambda maps: plan.forward(maps, iter=1), f)]:
        of_x, of_y = transform(np.stack([x, y]))
        scale = np.linalg.norm(of_x) + abs(factor) * np.linalg.norm(of_y)
        assert np.linalg.norm(transform(x + factor * y) - (of_x + factor * of_y)) <= 1e-13 * scale


@seeded
@given(plan_options(EXACT_SAMPLINGS), st.sampled_from([(), (3,), (2, 1)]))
def test_round_trips(method, options, batch):
    plan, flm = (
        numbasht.Plan(method=method, **options),
        coefficients(np.random.default_rng(3), options, batch),
    )
    assert error(plan.forward(plan.inverse(flm)), flm) < 3e-14
