"""Ordinary input on which other libraries fail, and input that must be refused."""

import numpy as np
import pytest

import numbasht
from numbasht._geometry.samplings import make_grid
from tests.helpers import references
from tests.helpers.references import error, noise, random_flm

UNSEEN = -1.6375e30
A00, A00_WITH_A_HOLE = 3.5449077018, 3.5402919366
HEALPIX = {"nside": 8, "sampling": "healpix"}


def monopole(f, method, **options):
    return numbasht.forward(f, 8, method=method, dtype=np.float64, **HEALPIX, **options)[..., 0, 7]


def with_hole(value, dtype=float):
    f = np.ones(768, dtype)
    f[300] = value
    return f


HOLES = {
    "float64": lambda: with_hole(UNSEEN),
    "float32": lambda: with_hole(UNSEEN, np.float32),
    "big-endian": lambda: with_hole(UNSEEN, ">f4"),
    "after arithmetic": lambda: with_hole(UNSEEN * (1 + 5e-6)),
    "list": lambda: with_hole(UNSEEN).tolist(),
    "masked": lambda: np.ma.masked_equal(with_hole(7), 7),
    "masked NaN": lambda: np.ma.masked_invalid(with_hole(np.nan)),
    "masked integers": lambda: np.ma.masked_equal(with_hole(7, int), 7),
    "list of masked": lambda: [np.ma.masked_equal(with_hole(7), 7)],
}


@pytest.mark.parametrize("reality", [True, False])
@pytest.mark.parametrize("hole", HOLES)
def test_sentinels_count_as_zero(method, hole, reality):
    np.testing.assert_allclose(monopole(HOLES[hole](), method, reality=reality), A00_WITH_A_HOLE, rtol=1e-10)


@pytest.mark.parametrize("nest", [False, True])
def test_sentinels_are_zeroed_once_before_iterating(method, nest):
    plan = numbasht.Plan(16, method=method, reality=True, nest=nest, **HEALPIX)
    np.testing.assert_array_equal(plan.forward(with_hole(UNSEEN), iter=3), plan.forward(with_hole(0), iter=3))


def test_the_adjoint_stays_linear_at_the_sentinel(method):
    plan = numbasht.Plan(8, method=method, reality=True, **HEALPIX)
    spike = with_hole(2) - 1
    assert error(plan.inverse_adjoint(UNSEEN * spike), UNSEEN * plan.inverse_adjoint(spike)) < 1e-14


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("reality", [True, False])
@pytest.mark.parametrize("grid", [HEALPIX, {"sampling": "mw"}, {"sampling": "gl"}], ids=str)
def test_nan_reaches_its_own_result_and_no_other(method, rng, grid, reality, bad):
    plan = numbasht.Plan(8, method=method, reality=reality, **grid)
    flm = random_flm(rng, 8, real=reality, batch=(3,))
    f = plan.inverse(flm)
    for function, clean in (plan.inverse, flm), (lambda f: plan.forward(f, iter=1), f):
        expected, spoilt = function(clean), clean.copy()
        spoilt[1].flat[3 * 15 + 9] = bad
        result = function(spoilt)
        assert not np.isfinite(result[1].flat[0 if clean is flm else 7])
        np.testing.assert_array_equal(result[::2], expected[::2])
        np.testing.assert_array_equal(function(clean), expected)


@pytest.mark.parametrize("dtype", [">f4", ">f8", ">c8", ">i2", "?", "u1", "i8", "f2", np.longdouble, list])
def test_any_type_of_number(method, dtype):
    ones = [1] * 768 if dtype is list else np.ones(768, dtype)
    np.testing.assert_allclose(monopole(ones, method), A00, rtol=1e-10)


def test_short_floats_of_other_packages():
    ones = np.ones(768, pytest.importorskip("ml_dtypes").bfloat16)
    np.testing.assert_allclose(monopole(ones, "cpu"), A00, rtol=1e-10)


@pytest.mark.parametrize(
    ("given", "asked", "expected"),
    [
        ("f4", None, "c8"),
        (">f4", None, "c8"),
        ("c8", None, "c8"),
        ("f2", None, "c16"),
        ("i4", None, "c16"),
        ("f4", np.float64, "c16"),
        ("f8", "float32", "c8"),
    ],
)
def test_precision_of_the_result(method, rng, given, asked, expected):
    f = (10 * noise(rng, 768, real=True)).astype(given)
    result = numbasht.forward(f, 8, method=method, dtype=asked, **HEALPIX)
    assert result.dtype == expected
    # Arithmetic is in double precision, so single precision costs one rounding.
    exact = numbasht.forward(f.astype(complex), 8, method=method, **HEALPIX)
    np.testing.assert_array_equal(result, exact.astype(expected))


def test_read_only_input_is_left_as_it_was(method):
    stored = with_hole(UNSEEN).tobytes()
    f = np.frombuffer(bytes(bytearray(stored)))
    np.testing.assert_allclose(monopole(f, method, reality=True), A00_WITH_A_HOLE, rtol=1e-10)
    numbasht.Plan(8, method=method, reality=True, **HEALPIX).solve(f)
    assert f.tobytes() == stored


def test_nested_order(method):
    healpy = pytest.importorskip("healpy")
    f = np.sqrt(3 / (4 * np.pi)) * healpy.pix2vec(8, np.arange(768), nest=True)[2]
    flm = numbasht.forward(f, 16, method=method, reality=True, nest=True, iter=3, **HEALPIX)
    np.testing.assert_allclose(flm[1, 15], 1, rtol=1e-4)


@pytest.mark.parametrize("maps", [2, 3, 4])
def test_stacks_are_scalar_transforms(method, maps):
    scales = np.arange(1, maps + 1)
    np.testing.assert_allclose(monopole(np.outer(scales, np.ones(768)), method), scales * A00, rtol=1e-10)


@pytest.mark.parametrize("batch", [(0,), (2, 0), (0, 3)])
def test_empty_batches(method, batch):
    plan = numbasht.Plan(4, method=method, reality=True, **HEALPIX)
    assert plan.inverse(np.empty((*batch, 4, 7))).shape == (*batch, 768)
    assert numbasht.forward(np.empty((*batch, 768)), 4, method=method, **HEALPIX).shape == (*batch, 4, 7)
    solution = plan.solve(np.empty((*batch, 768)))
    assert solution.residual.shape == solution.converged.shape == solution.flm.shape[:-2] == batch


@pytest.mark.parametrize(("sampling", "shape"), [("MWSS", (9, 16)), ("HEALPix", (768,))])
def test_letter_case(method, rng, sampling, shape):
    flm = random_flm(rng, 8)
    f = numbasht.inverse(flm, 8, nside=8, sampling=sampling, method=method.upper())
    assert error(f, references.inverse(flm, 0, sampling.lower(), shape)) < 1e-13


def test_numpy_integers_as_sizes(method):
    flm = numbasht.forward(np.ones(768), np.int8(8), np.int64(0), np.uint8(8), "healpix", method, np.True_)
    np.testing.assert_allclose(flm[0, 7], A00, rtol=1e-10)


def test_the_wrong_size_is_refused_with_both_sizes(method):
    with pytest.raises(ValueError, match=r"f must have shape \(\.\.\., 768\).*nside=8.*3072"):
        monopole(np.ones(3072), method)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reality": True, "spin": 2}, "reality=True needs spin 0"),
        ({"iter": -1}, "iter must be at least 0; got -1"),
        ({"L": 0}, "L must be at least 1; got 0"),
        ({"spin": 8}, "abs.spin. must be less than L=8"),
        ({"spin": -8}, "abs.spin. must be less than L=8"),
        ({"L": 65537}, "L must be at most 65536"),
        ({"nside": 16385}, "nside must be at most 16384"),
        ({"nside": 6, "nest": True}, "power of 2"),
    ],
)
def test_contradictions_and_sizes_beyond_the_limits(method, options, message):
    with pytest.raises(ValueError, match=message):
        numbasht.forward(np.ones(768), **{"L": 8, "method": method, **HEALPIX, **options})


def test_the_ring_table_holds_large_indices():
    grid = make_grid("healpix", 65536, 16384)
    assert (grid.offsets[-1], grid.size) == (3221225468, 3221225472)


def test_a_complex_map_in_a_real_transform(method):
    assert monopole(np.ones(768) + 1e-15j, method, reality=True) == monopole(
        np.ones(768), method, reality=True
    )
    with pytest.warns(RuntimeWarning, match="imaginary part is ignored") as caught:
        np.testing.assert_allclose(monopole(np.ones(768) - 1j, method, reality=True), A00, rtol=1e-10)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_large_out_is_filled_and_its_neighbours_are_kept(rng, dtype):
    """At this size the CPU touches the result's pages first."""
    nside, margin = 300, 1 << 20
    flm, block = random_flm(rng, 4, real=True), np.full(12 * nside**2 + 2 * margin + 3, 1 / 3, dtype)
    before, out, after = np.split(block, [margin + 3, -margin])
    numbasht.Plan(4, 0, nside, "healpix", "cpu", True, dtype=dtype).inverse(flm, out=out)
    expected = references.inverse(flm, 0, "healpix", out.shape).real
    np.testing.assert_allclose(out, expected, rtol=0, atol=1e-6 if dtype is np.float32 else 1e-13)
    assert (before == dtype(1 / 3)).all() and (after == dtype(1 / 3)).all()


def test_out_receives_the_result(method, rng):
    plan = numbasht.Plan(8, method=method, **HEALPIX)
    flm, f = random_flm(rng, 8, batch=(2,)), noise(rng, (2, 768))
    for function, given in [
        (plan.inverse, flm),
        (plan.forward_adjoint, flm.astype(np.complex64)),
        (plan.forward, f.real),
        (plan.inverse_adjoint, f.tolist()),
    ]:
        expected = function(given)
        padded = np.full((4, *expected.shape[1:]), np.nan, expected.dtype)
        out = padded[1:3]
        assert function(given, out=out) is out
        np.testing.assert_array_equal(out, expected)
        assert np.isnan(padded[[0, 3]]).all()


@pytest.mark.parametrize(
    ("out", "kind", "message"),
    [
        (lambda f: np.empty((1, 4, 7), complex), ValueError, r"shape \(4, 7\).*got \(1, 4, 7\)"),
        (lambda f: np.empty((4, 7), np.complex64), ValueError, "complex128; got .* complex64"),
        (lambda f: np.empty((4, 7), ">c16"), ValueError, "dtype"),
        (lambda f: np.empty((7, 4), complex).T, ValueError, "contiguous"),
        (lambda f: np.empty(449, "u1")[1:].view(complex).reshape(4, 7), ValueError, "aligned"),
        (lambda f: np.frombuffer(bytes(448), complex).reshape(4, 7), ValueError, "read-only"),
        (lambda f: f[0], ValueError, "overlap"),
        (lambda f: f.ravel()[27:55].reshape(4, 7), ValueError, "overlap"),
        (lambda f: f[1].tolist(), TypeError, "kind of array"),
        (lambda f: np.ma.array(f[1]), TypeError, "kind of array"),
    ],
)
@pytest.mark.parametrize("form", [np.asarray, np.ma.array, np.flipud, np.real])
def test_an_unsuitable_out_is_refused(out, kind, message, form):
    f = np.ones((2, 4, 7), complex)
    with pytest.raises(kind, match=message):
        numbasht.Plan(4, method="cpu").forward(form(f[0]), out=out(f))
    assert (f == 1).all()


def test_cpu_tensors_and_their_lazy_views(method, rng):
    torch = pytest.importorskip("torch")
    plan, f = numbasht.Plan(8, method=method, **HEALPIX), noise(rng, (768, 2)).T
    tensor = torch.from_numpy(f)
    short = tensor.real.to(torch.bfloat16)
    for view, values in [
        (tensor, f),
        (tensor.conj(), f.conj()),
        (tensor.conj().imag, -f.imag),
        (short, short.double().numpy()),
    ]:
        result = plan.forward(view)
        assert (type(result), result.device) == (torch.Tensor, tensor.device)
        np.testing.assert_array_equal(result.numpy(), plan.forward(values))


def test_cpu_tensors_as_out():
    torch = pytest.importorskip("torch")
    plan, (f, out) = numbasht.Plan(4, method="cpu"), torch.ones(2, 4, 7, dtype=torch.complex128)
    product = (torch.ones(1, requires_grad=True) * out).real.sum()
    assert plan.forward(f, out=out) is out
    np.testing.assert_allclose(out[0, 3].item(), A00, rtol=1e-10)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
    for given, unsuitable in (f, out.conj()), (f.conj().imag, f), (f, out.clone().requires_grad_()):
        with pytest.raises(ValueError, match="out must"):
            plan.forward(given, out=unsuitable)
    for given, unsuitable in (f, out.numpy()), (f.numpy(), out):
        with pytest.raises(TypeError, match="kind of array"):
            plan.forward(given, out=unsuitable)
    with pytest.raises(TypeError, match="dense"):
        plan.forward(f.to_sparse())
