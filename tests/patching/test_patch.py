"""What `patch` replaces, how it restores it, and the fall-back."""

import json
import os
import pickle
import sys
import threading
import warnings
from importlib import import_module
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import numbasht
from numbasht._patching.libraries import LIBRARIES
from numbasht._patching.stand_ins import stand_in
from tests.helpers.emulator import emulated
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
    places = [(owner, name) for owner, names in LIBRARIES[library].counterparts().items() for name in names]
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


@pytest.mark.parametrize(
    ("version", "is_patched"),
    [("0.30.0", False), ("0.32.0", True), ("0.100.1.dev3+g1a2b", True), ("1.0.0", False), ("unknown", False)],
)
def test_a_release_that_is_not_matched_is_left_alone(version, is_patched, monkeypatch):
    monkeypatch.setattr(ducc0, "__version__", version)
    original = ducc0.sht.synthesis
    if is_patched:
        patched = numbasht.patch("healpy", "ducc0")
    else:
        patched, message = falling_back(numbasht.patch, "healpy", "ducc0")
        assert f"ducc0 {version}, and leaves it unpatched" in message
    with patched:
        assert (ducc0.sht.synthesis is not original) == is_patched == ("ducc0" in repr(patched))
        assert "healpy" in repr(patched)


def test_old_releases_give_their_own_results():
    folder = os.environ.get("NUMBASHT_OLD_RELEASES", Path(sys.prefix, "old-releases"))
    if not Path(folder).is_dir():
        pytest.skip("`make test` installs the old releases, or NUMBASHT_OLD_RELEASES names their folder")
    pytest.importorskip("torch"), pytest.importorskip("jax")
    script = "from tests.patching.installed_release import main; main()"
    reports = json.loads(run_script(script, *LIBRARIES, PYTHONPATH=str(folder)))
    fewest_calls = {"healpy": 28, "ducc0": 117, "s2fft": 23, "torch_harmonics": 48}
    for library, report in reports.items():
        assert report["file"].startswith(str(folder)) and len(report["differences"]) >= fewest_calls[library]
        assert {call: size for call, size in report["differences"].items() if not size < 1e-11} == {}
        is_patched = library != "torch_harmonics"
        assert (library in report["patch"], len(report["warnings"])) == (is_patched, 1 - is_patched)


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


def check_who_serves(calls, runs, tolerance):
    """Each call gives healpy's result under the patch, and runs on numbasht only if it is marked so."""
    for is_ours, call in calls:
        expected = call()
        runs.clear()
        with numbasht.patch("healpy"):
            assert_same(call(), expected, tolerance)
        assert bool(runs) == is_ours


def test_only_large_calls_of_the_pixel_functions_leave_healpy(rng, runs):
    coarse, fine = rng.normal(size=48), rng.normal(size=12 * 128**2)
    theta, phi = rng.uniform(0, 3, (2, 100_000))
    rotator = healpy.Rotator(coord="GC")
    calls = [
        (False, lambda: healpy.ang2pix(4, 1.0, 2.0)),
        (False, lambda: healpy.ang2pix(4, theta[1:], phi[1:])),
        (True, lambda: healpy.pixelfunc.ang2pix(4, theta=list(theta), phi=1.0)),
        (False, lambda: healpy.get_interp_val(fine, theta[:9], phi[:9])),
        (True, lambda: healpy.get_interp_val(coarse, theta, phi)),
        (False, lambda: healpy.ud_grade(coarse, 4)),
        (True, lambda: healpy.ud_grade(coarse, nside_out=128)),
        (True, lambda: healpy.reorder([fine, fine], n2r=True)),
        (False, lambda: rotator.rotate_map_pixel(coarse)),
        (True, lambda: rotator.rotate_map_pixel(fine)),
    ]
    check_who_serves(calls, runs, 1e-11)


def test_healpy_decides_what_a_pixel_function_refuses(jax):
    theta, phi = np.ones(100_000), np.r_[np.nan, np.ones(99_999)]
    expected = healpy.ang2pix(4, theta, phi)
    with numbasht.patch("healpy"):
        assert np.array_equal(healpy.ang2pix(4, theta, phi), expected)
        with pytest.raises(ValueError, match="THETA is out of range"):
            healpy.ang2pix(4, 4 * theta, theta)
        assert jax.jit(lambda angle: healpy.ang2pix(4, angle, angle))(1.0) == expected[1]


def test_a_list_with_one_traced_map_comes_to_numbasht(jax):
    with numbasht.patch("healpy"):
        found = jax.jit(lambda traced: healpy.ud_grade([np.ones(48), traced], 1))(np.full(48, 2.0))
    np.testing.assert_array_equal(found, np.outer([1, 2], np.ones(12)))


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


def test_healpy_keeps_plain_calls_on_few_coefficients(rng, runs):
    few, many, window = random_alm(rng, 9), random_alm(rng, 775), np.arange(7.0)
    calls = [
        (False, lambda: healpy.almxfl(few, window)),
        (False, lambda: healpy.almxfl(few.copy(), window, inplace=True)),
        (False, lambda: healpy.alm2cl(few, 2 * few)),
        (True, lambda: healpy.almxfl(many, window)),
        (True, lambda: healpy.alm2cl(many)),
        (True, lambda: healpy.alm2cl(few, lmax=8)),
    ]
    check_who_serves(calls, runs, 1e-13)
    with numbasht.patch("healpy"):
        assert healpy.almxfl(np.stack([few, few]), window).shape == (2, few.size)


def ducc0_call(rng, kind, L, spin=0, rings=None):
    """A function's name with its arguments, by position and by keyword."""
    alm, rings = random_alm(rng, L, batch=(2 if spin else 1,)), rings or L
    field = {"lmax": L - 1, "spin": spin}
    if kind == "rotation":
        return "rotate_alm", (alm[0], L - 1, 0.1, 0.2, 0.3), {}
    if kind == "points":
        return (
            "synthesis_general",
            (),
            field | {"alm": alm, "loc": rng.uniform(0, 3, (9, 2)), "epsilon": 1e-12},
        )
    if kind == "HEALPix":
        return (
            "synthesis",
            (),
            field | {"alm": alm} | ducc0.healpix.Healpix_Base(rings // 4, "RING").sht_info(),
        )
    maps = rng.normal(size=(len(alm), rings, 2 * L))
    return "adjoint_synthesis_2d", (), field | {"map": maps, "geometry": "F1"}


@pytest.mark.parametrize(
    ("is_ours", "call"),
    [
        (False, ("rectangle", 255)),
        (True, ("rectangle", 256)),
        (True, ("rectangle", 256, 16)),
        (False, ("rectangle", 256, 17)),
        (False, ("rectangle", 256, 0, 127)),
        (False, ("HEALPix", 256, 0, 128)),
        (True, ("HEALPix", 256, 0, 132)),
        (False, ("rotation", 255)),
        (True, ("rotation", 256)),
        (False, ("points", 400)),
    ],
    ids=str,
)
def test_on_a_cpu_ducc0_keeps_the_calls_that_it_does_faster(rng, runs, monkeypatch, is_ours, call):
    monkeypatch.setenv("NUMBASHT_METHOD", "cpu")
    name, args, kwargs = ducc0_call(rng, *call)
    expected = getattr(ducc0.sht, name)(*args, **kwargs)
    with numbasht.patch("ducc0"):
        assert error(getattr(ducc0.sht, name)(*args, **kwargs), expected) < 1e-12
    assert bool(runs) == is_ours


@pytest.mark.parametrize(
    ("card", "method", "L", "is_ours"),
    [
        ("H100", "auto", 400, True),
        ("H100", "auto", 300, False),
        ("RTX 4090", "auto", 400, False),
        ("H100", "cuda", 4, True),
        ("H100", "cpu", 400, False),
    ],
)
def test_points_leave_ducc0_where_a_gpu_would_take_them(rng, monkeypatch, card, method, L, is_ours):
    monkeypatch.setenv("NUMBASHT_METHOD", method)
    name, _, kwargs = ducc0_call(rng, "points", L)
    with (
        emulated(card, run=False),
        mock.patch("numbasht.ducc0._general.transform") as ours,
        numbasht.patch("ducc0"),
    ):
        getattr(ducc0.sht, name)(**kwargs)
    assert ours.called == is_ours


def test_arguments_that_ducc0_would_refuse_come_to_numbasht():
    with numbasht.patch("ducc0"):
        alm = ducc0.sht.analysis_2d(map=[[[1.0]]], lmax=0, spin=0, geometry="GL")
        with pytest.raises(TypeError, match="lmax"):
            ducc0.sht.rotate_alm(alm[0], "0", 0.1, 0.2, 0.3)
    np.testing.assert_allclose(alm, np.sqrt(4 * np.pi), rtol=1e-14)


def test_ducc0_falls_back_with_its_output_array(rng, runs, at_any_size):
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


@pytest.mark.parametrize("geometry", ["CC", "GL"])
def test_ducc0_knows_no_unseen_and_no_mask(rng, runs, at_any_size, geometry):
    call = {"map": 1e30 * rng.normal(size=(1, 8, 16)), "lmax": 6, "spin": 0, "geometry": geometry}
    call["map"][0, 3, 5] = numbasht.healpy.UNSEEN
    masked = call | {"map": np.ma.masked_less(call["map"], 0)}
    expected = ducc0.sht.analysis_2d(**call)
    with numbasht.patch("ducc0"):
        assert error(ducc0.sht.analysis_2d(**call), expected) < 1e-14 and runs
        found, message = falling_back(ducc0.sht.analysis_2d, **masked)
    assert np.array_equal(found, expected) and "masked" in message


@pytest.mark.parametrize("path", ["spherical", "wigner"])
def test_a_trained_kernel_gives_s2ffts_result_and_gradient(rng, jax, path):
    construct = pytest.importorskip("s2fft.precompute_transforms.construct")
    theirs, ours = (import_module(f"{name}.precompute_transforms.{path}") for name in ("s2fft", "numbasht"))
    if path == "wigner":
        arguments, kernel = (random_flm(rng, 3)[None], 3, 1), construct.wigner_kernel(3, 1)
    else:
        arguments, kernel = (random_flm(rng, 3), 3), construct.spin_spherical_kernel(3, forward=False)
    kernel = kernel * rng.uniform(0.5, 1.5, kernel.shape)

    def value_and_gradient(module):
        return jax.value_and_grad(lambda table: abs(module.inverse(*arguments, kernel=table)).sum())(kernel)

    expected = value_and_gradient(theirs)
    with numbasht.patch("s2fft"):
        found, message = falling_back(value_and_gradient, theirs)
    assert found[0] == expected[0] and np.array_equal(found[1], expected[1]) and expected[1].any()
    assert "kernel" in message
    with pytest.raises(ValueError, match="kernel must be None"):
        value_and_gradient(ours)


def test_s2ffts_table_of_d_matrices_takes_the_place_of_beta(rng, jax):
    s2fft, flm = pytest.importorskip("s2fft"), random_flm(rng, 2)
    arguments = flm, 2, (0.1, 0.0, 0.3), s2fft.generate_rotate_dls(2, 0.2)
    with numbasht.patch("s2fft"):
        found, _ = falling_back(s2fft.rotate_flms, *arguments)
    assert error(np.asarray(found), numbasht.rotate_flms(flm, 2, (0.1, 0.2, 0.3))) < 1e-14
    with pytest.raises(ValueError, match="dl_array must be None"):
        numbasht.rotate_flms(*arguments)
    with pytest.raises(ValueError, match="betas must be None"):
        numbasht.generate_precomputes_jax(2, betas=np.ones(2))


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


def test_map2alm_lsq_keeps_healpys_limit_of_iterations(rng):
    noise = rng.normal(size=12 * 16**2)
    with numbasht.patch("healpy"), pytest.warns(RuntimeWarning, match="did not converge"):
        iterations = healpy.map2alm_lsq(noise, 47, 47)[2]
    assert iterations == healpy.map2alm_lsq(noise, 47, 47)[2] == 20
