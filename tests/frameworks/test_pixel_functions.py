"""The pixel functions on other libraries' arrays: under tracing, with gradients, and on a GPU."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import numbasht.healpy as hp
from numbasht._frameworks.dispatch import dispatch
from numbasht._runtime.call import cached_call
from numbasht.kernels.healpix import bilinear

healpy = pytest.importorskip("healpy")

RNG = np.random.default_rng(1)
THETA, PHI = np.r_[0.01, 3.13, RNG.uniform(0, np.pi, 38)].reshape(2, 20), RNG.uniform(-7, 7, (2, 20))
PIXELS = RNG.integers(0, 192, (2, 20))
MAPS = RNG.normal(size=(2, 3, 48))
HOLED = np.where(RNG.random(MAPS.shape) < 0.6, hp.UNSEEN, MAPS)

# Each takes a module like healpy, and arrays whose first axis is mapped over.
CASES = {
    "ang2pix": (lambda hp, a, b: hp.ang2pix(4, a, b, nest=True), THETA, PHI),
    "ang2pix of one longitude": (lambda hp, a: hp.ang2pix(5, 10.0, 100 * a, False, True, True), THETA),
    "vec2pix": (lambda hp, a, b: hp.vec2pix(3, a, b, 0.5), THETA, PHI),
    "pix2ang": (lambda hp, p: hp.pix2ang(4, p, lonlat=True), PIXELS),
    "pix2vec": (lambda hp, p: hp.pix2vec(4, p, True), PIXELS.astype(np.uint8)),
    "ring2nest": (lambda hp, p: hp.ring2nest(4, p), PIXELS),
    "nest2ring of one index": (lambda hp, p: hp.nest2ring(4, p), PIXELS[:, 0]),
    "get_interp_weights": (lambda hp, a, b: hp.get_interp_weights(4, a, b), THETA, PHI),
    "get_interp_val": (lambda hp, m, a: hp.get_interp_val(m, 50 * a, 20.0, True, True), MAPS, THETA),
    "get_interp_val of one map": (lambda hp, a, b: hp.get_interp_val(MAPS[0], a, b), THETA, PHI),
    "reorder": (lambda hp, m: hp.reorder(m, r2n=True), MAPS),
    "reorder of a mask": (lambda hp, m: hp.reorder(m, n2r=True), MAPS > 0),
    "degrade": (lambda hp, m: hp.ud_grade(m, 1, power=-2, order_out="NEST"), HOLED),
    "degrade with pess": (lambda hp, m: hp.ud_grade(m, 1, True), np.where(MAPS > 1.5, np.nan, MAPS)),
    "upgrade of counts": (lambda hp, m: hp.ud_grade(m, 4), (10 * MAPS).astype(np.int32)),
    "rotate_map_pixel": (lambda hp, m: ROTATORS[hp is healpy].rotate_map_pixel(m), MAPS),
}
ROTATORS = [module.Rotator(rot=[10, 20, 30]) for module in (hp, healpy)]
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def check(results, case, item=None, to_host=np.asarray, tolerance=1e-13):
    """Against healpy, for one item of the mapped axis or for them all."""
    function, *arrays = case
    by_item = [as_tuple(function(healpy, *inputs)) for inputs in zip(*arrays, strict=True)]
    for ours, *theirs in zip(as_tuple(results), *by_item, strict=True):
        expected = np.stack(theirs) if item is None else theirs[item]
        assert_allclose(to_host(ours), expected, tolerance, tolerance, strict=tolerance == 1e-13)


@each_case
def test_jax_jit_and_vmap(jax, case):
    function, *arrays = case
    check(jax.jit(jax.vmap(lambda *inputs: function(hp, *inputs)))(*arrays), case)


@pytest.mark.parametrize("name", ["ang2pix", "pix2ang", "get_interp_weights", "reorder of a mask", "degrade"])
def test_jax_without_64_bits(jax, name):
    function, *arrays = CASES[name]
    jax.config.update("jax_enable_x64", False)
    results = function(hp, *(jax.numpy.asarray(array[0]) for array in arrays))
    assert all(result.dtype.itemsize <= 4 for result in as_tuple(results))
    check(results, CASES[name], 0, tolerance=1e-5)
    with pytest.raises(ValueError, match="jax_enable_x64"):
        hp.ang2pix(2**14, jax.numpy.ones(3), 1.0)


@each_case
def test_torch_eager_and_vmap(torch, case):
    function, *arrays = case
    tensors = [torch.from_numpy(array) for array in arrays]
    check(function(hp, *(tensor[1] for tensor in tensors)), case, 1)
    check(torch.vmap(lambda *inputs: function(hp, *inputs))(*tensors), case)


@pytest.mark.parametrize("name", ["pix2vec", "get_interp_val of one map"])
def test_torch_compile(torch, name):
    function, *arrays = case = CASES[name]
    compiled = torch.compile(function, fullgraph=True, backend="eager")
    check(compiled(hp, *(torch.as_tensor(array[1]) for array in arrays)), case, 1)


@pytest.mark.gpu
@each_case
@pytest.mark.parametrize("library", ["cupy", "torch", "jax"])
def test_device_arrays_stay_on_the_device(request, case, library):
    function, *arrays = case
    if library == "jax":
        jax = request.getfixturevalue("jax")
        inputs = jax.device_put([array[0] for array in arrays], jax.devices("gpu")[0])
        results, to_host = jax.jit(lambda *inputs: function(hp, *inputs))(*inputs), np.asarray
    else:
        xp = pytest.importorskip(library)
        options = {"device": "cuda"} if library == "torch" else {}
        results = function(hp, *(xp.asarray(np.array(array[0]), **options) for array in arrays))
        to_host = (lambda tensor: tensor.cpu().numpy()) if library == "torch" else xp.asnumpy
    assert all("cuda" in str(result.device).lower() for result in as_tuple(results))
    check(results, case, 0, to_host)


def test_a_bad_entry_is_marked_under_tracing_and_an_error_outside(jax, torch):
    def marks(angles, pixels):
        return (
            hp.ang2pix(4, angles, 1.0),
            hp.ring2nest(4, pixels),
            hp.get_interp_weights(4, 1.0, angles)[0][0],
            hp.pix2vec(4, pixels)[2],
            hp.get_interp_val(MAPS[0, 0], angles, 1.0),
        )

    angles, pixels = np.array([1, np.nan, -np.inf]), np.array([5, -1, 2**40])
    for results in (
        jax.jit(marks)(angles, pixels),
        torch.vmap(marks)(torch.tensor(angles), torch.tensor(pixels)),
    ):
        assert_array_equal(np.array(results[:3]) == -1, 3 * [[False, True, True]])
        assert_array_equal(np.isnan(results[3:]), 2 * [[False, True, True]])
    for convert in jax.numpy.asarray, torch.tensor:
        with pytest.raises(ValueError, match="THETA is out of range"):
            marks(convert(angles), convert(pixels))
        assert hp.pix2ang(4, convert(pixels[:0]))[0].shape == (0,)


MAP_FUNCTIONS = {
    "reorder": lambda hp, m: hp.reorder(m, n2r=True),
    "degrade": lambda hp, m: hp.ud_grade(m + np.where(HOLED[0] == hp.UNSEEN, hp.UNSEEN, 0), 1, power=1),
    "upgrade": lambda hp, m: hp.ud_grade(m, 32, order_out="NEST", power=-1),
    "get_interp_val": lambda hp, m: hp.get_interp_val(m, THETA, PHI),
    "rotate_map_pixel": lambda hp, m: ROTATORS[hp is healpy].rotate_map_pixel(m)[1],
}


@pytest.mark.parametrize("function", MAP_FUNCTIONS.values(), ids=MAP_FUNCTIONS)
def test_the_gradient_in_the_map_is_healpys_transpose(jax, rng, function):
    offset = function(healpy, 0 * MAPS[0])
    cotangent = rng.normal(size=offset.shape)
    changes = rng.normal(size=(3, *MAPS[0].shape))
    expected = [((function(healpy, change) - offset) * cotangent).sum() for change in changes]
    (gradient,) = jax.jit(lambda m: jax.vjp(lambda m: function(hp, m), m)[1](cotangent))(MAPS[0])
    assert_allclose(np.tensordot(changes, gradient), expected, rtol=1e-11)


def test_torch_derivatives_in_the_map_and_the_angles(torch):
    inputs = [torch.tensor(array, requires_grad=True) for array in (MAPS[0], THETA - 0.5, PHI)]
    options = {"fast_mode": True, "rtol": 1e-6, "atol": 1e-7}
    assert torch.autograd.gradcheck(hp.get_interp_val, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(hp.get_interp_val, inputs, **options)
    assert torch.autograd.gradcheck(lambda m: hp.reorder(hp.ud_grade(m, 1), r2n=True), inputs[0], **options)
    assert not hp.ang2pix(4, abs(inputs[1]), inputs[2]).requires_grad


def test_mapping_over_directions_does_not_copy_the_map(jax, torch, runs):
    def at(theta):
        return hp.get_interp_val(MAPS[0, 0], theta, 1.0)

    expected = healpy.get_interp_val(MAPS[0, 0], THETA, 1.0)
    assert_allclose(jax.vmap(jax.vmap(at))(THETA), expected, rtol=0, atol=1e-13)
    assert_allclose(torch.vmap(at, 1, 1)(torch.tensor(THETA)), expected, rtol=0, atol=1e-13)
    assert runs == 2 * [(1, (48,))]


def test_interpolation_weights_refuse_a_gradient(jax, torch):
    with pytest.raises(TypeError, match="no derivative in theta"):
        jax.grad(lambda theta: hp.get_interp_weights(4, theta, 1.0)[1][0])(1.0)
    with pytest.raises(TypeError, match="no derivative in phi"):
        hp.get_interp_weights(4, 1.0, torch.ones(2, requires_grad=True))


@pytest.mark.parametrize("shared", [True, False])
def test_the_transpose_adds_each_pixels_terms_in_one_order(any_method, rng, monkeypatch, empty_cache, shared):
    # The points crowd round a pole, so a pixel's terms run on from one block into the next.
    size = 600
    monkeypatch.setattr(bilinear, "_CHUNK_POINTS", 400)
    theta, phi = rng.uniform(0, 0.5, (2, size) if shared else (2, 2, size))
    values = rng.normal(size=(2, size))
    pixels, weights = healpy.get_interp_weights(2, *np.broadcast_arrays(theta, phi, values)[:2])
    expected = np.zeros((2, 48))
    np.add.at(expected, (np.arange(2)[:, None], pixels), weights * values)
    call = cached_call("bilinear", any_method, size=size, nside=2, nest=False, adjoint=True)
    first, second = (dispatch(call, values, theta, phi) for _ in range(2))
    assert_allclose(first, expected, rtol=0, atol=1e-12)
    assert_array_equal(first, second)


@pytest.mark.filterwarnings("ignore:.*MaskedTensor")
def test_a_masked_map_is_refused_where_the_result_could_not_be_masked():
    torch = pytest.importorskip("torch")
    masked, angles = np.ma.MaskedArray(np.ones(48), np.arange(48) < 4), torch.tensor([0.1, 2.0])
    masked_tensor = torch.masked.masked_tensor(torch.ones(48), torch.arange(48) >= 4)
    objects = np.fromiter([np.ones(48), masked], object)
    for maps in masked, [torch.ones(48), masked], masked_tensor, objects:
        with pytest.raises(ValueError, match=r"^m has masked entries"):
            hp.get_interp_val(maps, angles, 0.3)
    np.testing.assert_allclose(hp.get_interp_val(np.ma.MaskedArray(np.ones(48)), angles, 0.3), 1, rtol=1e-14)
