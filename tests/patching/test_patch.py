"""What `patch` replaces, how it restores it, and the fall-back."""

import pickle
import sys
import threading
import warnings
from importlib import import_module
from unittest import mock

import numpy as np
import pytest

import numbasht
from numbasht._patching.libraries import LIBRARIES
from numbasht._patching.stand_ins import stand_in
from tests.helpers.healpy_inputs import NSIDE, assert_same, random_alms, spectra
from tests.helpers.references import error, random_alm, random_flm
from tests.helpers.scripts import run_script

healpy, ducc0 = pytest.importorskip("healpy"), pytest.importorskip("ducc0")


def attributes(library):
    """Everything but submodules, of which patching may load more."""
    owners = {name: module for name, module in sys.modules.items() if name.partition(".")[0] == library}
    return {
        (path, name): id(value)
        for path, owner in (owners | {"Rotator": healpy.Rotator}).items()
        for name, value in vars(owner).items()
        if callable(value)
    }


def falling_back(function, *args, **kwargs):
    """Its result, and the one warning that it gave."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function(*args, **kwargs)
    (warning,) = [each for each in caught if "numbasht" in str(each.message)]
    assert (warning.category, warning.filename) == (RuntimeWarning, __file__)
    return result, str(warning.message)


@pytest.mark.parametrize("library", LIBRARIES)
def test_every_name_is_replaced_and_comes_back_after_an_error(library):
    pytest.importorskip(library)
    places = [(owner, name) for owner, names in LIBRARIES[library]().items() for name in names]
    before, originals = attributes(library), [getattr(*place) for place in places]
    with pytest.raises(ZeroDivisionError), numbasht.patch(library):
        assert not set(map(id, originals)) & set(attributes(library).values())
        for place in places:
            assert pickle.loads(pickle.dumps(getattr(*place))) is getattr(*place)
        raise ZeroDivisionError
    assert attributes(library) == before


def test_it_acts_at_once_and_only_on_what_is_named():
    originals = healpy.map2alm, ducc0.sht.synthesis
    patched = numbasht.patch("healpy", "healpy")
    during = healpy.map2alm, healpy.sphtfunc.map2alm, ducc0.sht.synthesis, repr(patched)
    patched.undo()
    assert during[0] is during[1] is not originals[0]
    assert during[2:] == (originals[1], "<numbasht.patch of healpy>")
    assert healpy.map2alm is originals[0]


@pytest.mark.parametrize("order", [(0, 0, 1), (1, 1, 0)])
def test_a_library_stays_patched_until_its_last_patch_is_undone(order):
    original, patches = healpy.map2alm, [numbasht.patch("healpy"), numbasht.patch("ducc0", "healpy")]
    restored = [patches[each].undo() or healpy.map2alm is original for each in order]
    assert restored == [False, False, True]


@pytest.mark.parametrize(
    ("library", "kind", "message"),
    [
        ("glass", ValueError, "libraries must be one of healpy, ducc0, s2fft, torch_harmonics; got 'glass'"),
        (["ducc0"], TypeError, "libraries must be one of"),
        ("s2fft", ImportError, "s2fft"),
    ],
)
def test_a_refusal_changes_nothing(library, kind, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "s2fft", None)
    before = attributes("healpy")
    with pytest.raises(kind, match=message):
        numbasht.patch("healpy", library)
    assert attributes("healpy") == before


def test_by_default_it_takes_the_libraries_that_are_installed():
    script = """
        import sys
        sys.modules.update(healpy=None, s2fft=None, torch_harmonics=None)
        import numbasht
        print("ducc0" in sys.modules, numbasht.patch())
    """
    assert run_script(script) == "False <numbasht.patch of ducc0>\n"


def test_a_name_that_a_release_lacks_is_not_added(monkeypatch):
    monkeypatch.delattr(healpy.sphtfunc, "harmonic_ud_grade")
    with numbasht.patch("healpy"):
        assert not hasattr(healpy.sphtfunc, "harmonic_ud_grade")


def test_healpy_gives_its_own_results(rng, runs):
    rotator, alm = healpy.Rotator(coord="GC"), random_alm(rng, 9)

    def work():
        np.random.seed(1)  # noqa: NPY002
        sky, turned = healpy.synfast(spectra(4), NSIDE, new=True), alm.copy()
        healpy.rotate_alm(turned, 0.1, 0.2, 0.3)
        yield from (sky, turned, healpy.sphtfunc.anafast(sky), healpy.smoothing(list(sky), 0.2))
        yield from (rotator.rotate_alm(alm), rotator.rotate_map_alms(sky, use_pixel_weights=False))

    expected = list(work())
    with numbasht.patch("healpy"), mock.patch.multiple(healpy.sphtfunc, sphtlib=None, _sphtools=None):
        assert_same(list(work()), expected, 1e-11)
    assert runs


def test_healpy_still_answers_jax_and_pytorch_in_numpy(rng, jax):
    torch, alm = pytest.importorskip("torch"), random_alms(rng, 3)

    def work():
        for convert in jax.numpy.asarray, torch.as_tensor:
            yield healpy.almxfl(alm[0], fl=convert(np.arange(9.0)))
            yield healpy.alm2map(convert(alm[0]), NSIDE)
            yield healpy.alm2map(list(map(convert, alm)), NSIDE)

    expected = list(work())
    with numbasht.patch("healpy"):
        assert_same(list(work()), expected)
        assert healpy.alm2map(torch.tensor(alm, requires_grad=True), NSIDE).requires_grad
        assert error(np.asarray(jax.jit(healpy.alm2map, static_argnums=1)(alm, NSIDE)), expected[2]) < 1e-12


def test_ducc0_falls_back_with_its_output_array(rng, runs):
    call = {"alm": random_alm(rng, 5)[None], "lmax": 4, "spin": 0, "geometry": "DH"}
    expected, out = ducc0.sht.synthesis_2d(ntheta=1, nphi=9, **call), np.zeros((1, 1, 9))
    with numbasht.patch("ducc0"):
        _, message = falling_back(ducc0.sht.experimental.synthesis_2d, map=out, **call)
        assert message.startswith("numbasht falls back on ducc0.sht.experimental.synthesis_2d: ntheta must")
        assert not runs
        with pytest.raises(RuntimeWarning, match="numbasht falls back"):  # as conftest.py asks
            ducc0.sht.synthesis_2d(map=out, **call)
        ducc0.sht.synthesis_2d(ntheta=2, nphi=9, **call)
    assert runs
    np.testing.assert_array_equal(out, expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning:s2fft")
def test_s2fft_falls_back_with_one_warning_though_it_calls_itself(rng, jax, runs):
    s2fft = pytest.importorskip("s2fft")
    call = {"f": s2fft.inverse(random_flm(rng, 4), 4), "L": 4, "iter": -1}
    expected = s2fft.forward(**call)
    with numbasht.patch("s2fft"):
        found, message = falling_back(s2fft.forward, **call)
    assert "a negative iter" in message and not runs
    np.testing.assert_array_equal(found, expected)


def test_only_the_thread_that_falls_back_gets_originals():
    inner, seen = stand_in(lambda: "ours", lambda: "theirs", "library", "inner"), []

    def original(novelty):
        (thread := threading.Thread(target=lambda: seen.append(inner()))).start()
        thread.join()
        return inner()

    result, message = falling_back(stand_in(lambda: None, original, "library", "outer"), novelty=1)
    assert (result, seen, inner()) == ("theirs", ["ours"], "ours")
    assert "library.outer" in message and "novelty" in message


def test_bad_input_is_an_error_and_no_fall_back():
    with numbasht.patch("healpy"):
        with pytest.raises(TypeError, match="iter"):
            healpy.map2alm(np.ones(48), iter="3")
        with pytest.raises(ValueError, match="maps"):
            healpy.map2alm(np.ones(47))


@pytest.mark.filterwarnings("ignore:Default SHT truncation")
class TestTorchHarmonics:
    @pytest.fixture(autouse=True)
    def libraries(self):
        self.torch, self.th = pytest.importorskip("torch"), pytest.importorskip("torch_harmonics")

    def test_its_own_modules_give_the_same_results(self, runs):
        fields = import_module("torch_harmonics.random_fields")

        def draw():
            self.torch.manual_seed(0)
            return fields.GaussianRandomFieldS2(9)(2).numpy()

        expected = draw()
        with numbasht.patch("torch_harmonics"):
            assert error(draw(), expected) < 1e-6
        assert runs

    def test_a_class_stays_a_class(self, runs):
        earlier, x = self.th.RealSHT(9, 16), self.torch.rand(9, 16, dtype=self.torch.float64)
        with numbasht.patch("torch_harmonics"):

            class Doubled(self.th.RealSHT):
                def __init__(self, nlat):
                    super().__init__(nlat, 16)

                def forward(self, x):
                    return 2 * super().forward(x)

            layers = earlier, self.th.RealSHT(9, 16), Doubled(9)
            assert all(isinstance(layer, self.th.sht.RealSHT) for layer in layers)
            assert [isinstance(layer, Doubled) for layer in layers] == [False, False, True]
            assert not isinstance(layers[1], self.th.InverseRealSHT)
        assert error(layers[2](x).numpy(), 2 * earlier(x).numpy()) < 1e-13
        assert runs

    def test_pickles_keep_their_own_kind_of_layer(self):
        earlier, x = self.th.RealSHT(9, 16), self.torch.rand(9, 16, dtype=self.torch.float64)
        theirs = pickle.dumps(earlier)
        with numbasht.patch("torch_harmonics"):
            loaded, ours = pickle.loads(theirs), pickle.dumps(self.th.RealSHT(9, 16))
        assert (type(loaded), type(pickle.loads(ours))) == (type(earlier), numbasht.torch.RealSHT)
        assert self.torch.equal(loaded(x), earlier(x))

    def test_a_layer_falls_back_when_it_is_made(self):
        original = self.th.RealVectorSHT
        with numbasht.patch("torch_harmonics"):
            layer, message = falling_back(self.th.RealVectorSHT, 4, 8, lmax=1)
        assert type(layer) is original and "torch_harmonics.sht.RealVectorSHT" in message
