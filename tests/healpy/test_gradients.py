"""Derivatives of filters, spectra and simulations in all their arrays, to second order."""

import numpy as np
import pytest

import numbasht.healpy as hp
from tests.helpers.healpy_inputs import spectra
from tests.helpers.references import noise

RNG = np.random.default_rng(0)
ALMS, OTHERS, MAPS = noise(RNG, (2, 2, 6)), noise(RNG, (2, 2, 6)), noise(RNG, (3, 12), real=True)
WINDOW, CLS = RNG.random(3), spectra(3, 3)
CASES = {
    "a complex filter": (hp.almxfl, ALMS, noise(RNG, (2,))),
    "a filter for each set": (hp.almxfl, ALMS.real, RNG.random((2, 1, 3))),
    "cross spectra": (lambda a, b: hp.alm2cl(a, b, lmax_out=1), ALMS, OTHERS),
    "spectra": (hp.alm2cl, ALMS[0]),
    "a beam": (lambda f, beam: hp.smoothing(f, beam_window=beam, iter=0), MAPS, WINDOW),
    "a cut": (lambda f: hp.anafast(f, gal_cut=20, iter=1, nspec=4), MAPS),
    "pixel weights": (lambda f: hp.map2alm(f, use_pixel_weights=True), MAPS),
    "a new resolution": (
        lambda f, beam: hp.harmonic_ud_grade(f, 2, pol=False, beam_window_in=beam),
        MAPS,
        1 + WINDOW,
    ),
    "a gradient": (lambda alm: hp.alm2map_der1(alm, 1), ALMS[0, 0]),
    "a seed": (lambda cls: hp.synalm(cls, new=True, rng=0, batch=2), CLS),
    "a key": (
        lambda cls, pixwin: hp.synfast(
            cls, 1, pol=False, new=True, fwhm=0.3, pixwin=pixwin, rng=hp.Key(1), batch=2
        ),
        CLS,
        WINDOW,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_jax(jax, name):
    from jax.test_util import check_grads

    function, *arrays = CASES[name]
    own, compiled = tuple(map(jax.numpy.asarray, arrays)), jax.jit(function)
    np.testing.assert_allclose(compiled(*own), function(*arrays), rtol=1e-13, atol=1e-14)
    check_grads(compiled, own, order=2 if name in ("a complex filter", "spectra", "a key") else 1, eps=1e-5)


def leaves(name, method):
    torch = pytest.importorskip("torch")
    if method == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    return torch, [torch.tensor(each, device=method, requires_grad=True) for each in CASES[name][1:]]


@pytest.mark.parametrize("name", CASES)
def test_torch(method, name):
    (torch, own), (function, *arrays) = leaves(name, method), CASES[name]
    np.testing.assert_allclose(function(*own).numpy(force=True), function(*arrays), rtol=1e-13, atol=1e-14)
    assert torch.autograd.gradcheck(
        function, own, check_forward_ad=True, check_batched_grad=True, fast_mode=True
    )
    assert torch.autograd.gradgradcheck(function, own, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("name", ["a complex filter", "spectra", "a beam", "pixel weights"])
def test_torch_compiles_and_maps_them(method, name):
    torch, own = leaves(name, method)

    def loss(*arrays):
        return CASES[name][0](*arrays).real.sin().sum()

    expected = torch.autograd.grad(loss(*own), own)
    compiled = torch.autograd.grad(torch.compile(loss, backend="aot_eager")(*own), own)
    axes = *[None] * (len(own) - 1), 0
    mapped = torch.func.vmap(torch.func.grad(loss, len(own) - 1), axes)(
        *own[:-1], torch.stack([2 * own[-1], own[-1]])
    )
    for found, wanted in zip((*compiled, mapped[1]), (*expected, expected[-1]), strict=True):
        torch.testing.assert_close(found, wanted, rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("fl", lambda tracked: hp.almxfl(np.ones(6, complex), tracked[:3])),
        ("beam_window", lambda tracked: hp.smoothing(np.ones(12), beam_window=tracked)),
        ("pixwin", lambda tracked: hp.alm2map(np.ones(6, complex), 1, pixwin=tracked)),
        ("alms2", lambda tracked: hp.alm2cl(np.ones(6, complex), tracked[:6] + 0j)),
        ("map2", lambda tracked: hp.anafast(np.ones(12), tracked)),
    ],
)
def test_a_gradient_is_never_dropped_beside_numpys_data(name, call):
    torch = pytest.importorskip("torch")
    tracked = torch.ones(12, dtype=torch.float64, requires_grad=True)
    with pytest.raises(TypeError, match=f"^{name} needs a gradient"):
        call(tracked)
    with torch.no_grad():
        np.testing.assert_array_equal(call(tracked), call(np.ones(12)))


def test_a_compiled_function_takes_a_second_size(rng):
    torch = pytest.importorskip("torch")
    compiled = torch.compile(lambda maps: hp.map2alm(maps, iter=0), fullgraph=True, backend="eager")
    for pixels in 12, 48:
        maps = rng.normal(size=pixels)
        np.testing.assert_array_equal(compiled(torch.tensor(maps)), hp.map2alm(maps, iter=0))


def test_synthesis_compiles_with_symbolic_floats(rng):
    torch = pytest.importorskip("torch")
    compiled = torch.compile(lambda alm: hp.alm2map(alm, 2), dynamic=True, fullgraph=True, backend="eager")
    alm = rng.normal(size=10) + 0j
    np.testing.assert_array_equal(compiled(torch.tensor(alm)), hp.alm2map(alm, 2))
