"""The same loosely typed arguments for healpy and for us: whatever it answers, we answer alike.

Nothing is drawn that the docs list as a deliberate difference, as healpy aborts or corrupts memory on some.
"""

import copy
import warnings

import numpy as np
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import numbasht.healpy as ours
from tests.helpers.healpy_inputs import random_alms, spectra

healpy, u = pytest.importorskip("healpy"), pytest.importorskip("astropy.units")

NSIDE, NPIX, LMAX = 2, 48, 4
EXAMPLES = 120


def objects(values):
    holder = np.empty(len(values), object)
    holder[:] = list(values)
    return holder


def strided(values):
    return np.repeat(values, 2, axis=-1)[..., ::2]


def swapped(values):
    return values.astype(values.dtype.newbyteorder())


def rounded(values):
    return values.real.astype(int)


def single(values):
    return values.astype(np.complex64 if values.dtype.kind == "c" else np.float32)


def loosely(values, forms):
    odd = st.builds(lambda value, form: form(value), values, st.sampled_from(forms))
    return odd | values


SCALAR_FORMS = [np.array, lambda x: np.array(x)[()], lambda x: np.array([x]), lambda x: x * u.one, float]
ARRAY_FORMS = [
    *(list, tuple, objects, strided, single, np.asfortranarray, np.ndarray.tolist),
    swapped,
    lambda a: a.astype(object),
    rounded,
    lambda a: a * u.uK,
    lambda a: list(a * u.uK),
]


def integers(*values):
    return loosely(st.sampled_from(values), [*SCALAR_FORMS, np.int16, np.uint8, lambda x: x == 1 or x])


def limits(*values):
    return integers(*values) | st.sampled_from([None, *(value + 0.5 for value in values)])


def reals(*values):
    return loosely(st.sampled_from(values), [*SCALAR_FORMS, np.float32, lambda x: [x], lambda x: x * u.rad])


def arrays(make, *leading, without=()):
    values = st.builds(
        lambda shape: make(np.random.default_rng(len(shape)), *shape), st.sampled_from(leading)
    )
    return loosely(values, [form for form in ARRAY_FORMS if form not in without])


def make_maps(rng, *leading):
    return 5 * rng.normal(size=(*leading, NPIX))


def make_alms(rng, *leading, lmax=LMAX):
    alms = 5 * random_alms(rng, *leading, lmax=lmax)
    alms[..., : lmax + 1].imag = 0
    return alms


def ragged(*limits):
    return st.builds(
        lambda each, form: form([make_alms(np.random.default_rng(lmax), lmax=lmax) for lmax in each]),
        st.sampled_from([(4, 2), (2, 4), *limits]),
        st.sampled_from([list, tuple, objects]),
    )


OFF = st.sampled_from([False, None, 0, 0.0, np.False_, np.array(False), np.float32(0)])
FLAG = OFF | st.sampled_from([True, 1, 2, -1, 1.0, np.True_, np.array(True), np.array([1])])
MAPS = arrays(make_maps, (), (1,), (2,), (3,)) | st.builds(
    lambda maps: healpy.ma(np.where(maps > 5, healpy.UNSEEN, maps)),
    st.sampled_from([make_maps(np.random.default_rng(0), *leading) for leading in [(), (3,)]]),
)
ALM, ALMS = arrays(make_alms, ()), arrays(make_alms, (), (1,), (2,), (3,))
PAIR = arrays(make_alms, (2,), without=[swapped])
# healpy aborts if asked to rotate a list of numbers, or three sets of different sizes.
ROTATED = arrays(make_alms, (1,), (2,), (3,)) | loosely(
    st.just(make_alms(np.random.default_rng(0))), [strided]
)
WINDOW = arrays(lambda rng, size: 3 * rng.random(size), (3,), (LMAX + 1,), (9,))
CLS = arrays(
    lambda rng, *count: 99 * (spectra(*count, 5) if count else spectra(1, 5)[0]), (), (3,), (4,), (6,)
)
MATRIX = arrays(lambda _: Rotation.from_euler("ZYZ", [0.3, 1.1, -2.0]).as_matrix(), (), without=[rounded])

BEAM = {"fwhm": reals(0, 0.2, -0.3, 1), "sigma": st.none() | reals(0, 0.1)}
ANALYSIS = {
    "lmax": limits(3, 4),
    "mmax": limits(2, 3),
    "iter": integers(0, 1),
    "pol": FLAG,
    "use_weights": FLAG,
    "use_pixel_weights": OFF,
}
CUT = {"gal_cut": reals(0, 25, 25.5, -5) | st.sampled_from([None, False, True])}
HELD = {"lmax": limits(LMAX), "mmax": limits(LMAX)}
DRAWN = {"lmax": limits(2, 4, 5) | st.just(-1), "mmax": st.sampled_from([None, -1, 9, 9.0]), "new": FLAG}
ANGLE = reals(0, 1, -2.5)
NSIDES = integers(1, NSIDE)

# The arguments that are always passed, the data first, and those that may be.
ARGUMENTS = {
    "map2alm": ({"maps": MAPS}, ANALYSIS | CUT | {"verbose": FLAG}),
    "map2alm_spin": (
        {"maps": arrays(make_maps, (2,)), "spin": integers(0, 1, 2)},
        {"lmax": limits(3, 4), "mmax": limits(2, 3)},
    ),
    "map2alm_lsq": (
        {"maps": arrays(make_maps, (), (2,), (3,)), "lmax": limits(2, 3), "mmax": limits(5, 9)},
        {"pol": FLAG, "tol": reals(0, 1e-12), "maxiter": limits(30)},
    ),
    "alm2map": (
        {"alms": ALMS | ragged((3, 4, 2)), "nside": NSIDES},
        BEAM | {"pol": FLAG, "inplace": FLAG, "pixwin": OFF, "lmax": st.none(), "mmax": st.none()},
    ),
    "alm2map_spin": (
        {"alms": PAIR, "nside": NSIDES, "spin": integers(0, 1, 2), "lmax": limits(LMAX)},
        {"mmax": limits(LMAX)},
    ),
    "alm2map_der1": ({"alm": ALM, "nside": NSIDES}, HELD),
    "anafast": ({"map1": MAPS}, ANALYSIS | CUT | {"map2": MAPS, "alm": FLAG, "nspec": integers(6, 7)}),
    "alm2cl": ({"alms1": ALMS}, HELD | {"alms2": ALMS, "lmax_out": limits(1, 7), "nspec": integers(8)}),
    "synalm": ({"cls": CLS}, DRAWN),
    "synfast": ({"cls": CLS, "nside": NSIDES}, DRAWN | BEAM | {"alm": FLAG, "pol": FLAG, "pixwin": OFF}),
    "smoothing": (
        {"map_in": MAPS},
        ANALYSIS | BEAM | {"mmax": limits(3), "beam_window": WINDOW, "nest": OFF},
    ),
    "smoothalm": (
        {"alms": ALMS | ragged((3, 4, 2))},
        BEAM | {"beam_window": WINDOW, "pol": FLAG, "mmax": limits(LMAX), "inplace": FLAG},
    ),
    "almxfl": ({"alm": ALM, "fl": WINDOW}, {"mmax": limits(LMAX), "inplace": FLAG}),
    "resize_alm": (
        {
            "alm": ALMS,
            "lmax": integers(LMAX),
            "mmax": integers(LMAX, 9),
            "lmax_out": integers(2, 7),
            "mmax_out": integers(1, 9),
        },
        {"mmax_out": integers(0)},
    ),
    "harmonic_ud_grade": (
        {"map_in": MAPS, "nside_out": NSIDES, "pixwin": OFF, "use_pixel_weights": OFF},
        ANALYSIS
        | {
            "mmax": st.none(),
            "fwhm_in": reals(0, 0.2),
            "fwhm_out": st.none() | reals(0, 1),
            "beam_window_out": WINDOW,
        },
    ),
    "rotate_alm": (
        {"alm": ROTATED | ragged()},
        {"psi": ANGLE, "theta": ANGLE, "phi": ANGLE, "matrix": st.none() | MATRIX},
    ),
}


def outcome(module, name, arguments):
    """The result, and the data as the call leaves them."""
    data, *_ = (arguments := copy.deepcopy(arguments)).values()
    np.random.seed(3)  # noqa: NPY002
    with warnings.catch_warnings(action="ignore"):
        result = getattr(module, name)(**arguments)
    return result[:2] if name == "map2alm_lsq" else result, data


def is_possible(cls, new):
    """`CLS` come by diagonals. Read by rows they are no covariance, which healpy does not notice."""
    return bool(np.any(new)) or np.ndim(cls[0]) == 0


def assert_alike(own, theirs, tolerance):
    if isinstance(theirs, list | tuple) or getattr(theirs, "dtype", None) == np.dtype(object):
        for our_part, their_part in zip(own, theirs, strict=True):
            assert_alike(our_part, their_part, tolerance)
    elif theirs is None:
        assert own is None
    else:
        assert np.shape(own) == np.shape(theirs)
        np.testing.assert_array_equal(np.ma.getmaskarray(own), np.ma.getmaskarray(theirs))
        np.testing.assert_allclose(np.asarray(own), np.asarray(theirs), rtol=tolerance, atol=tolerance)


def test_every_function_is_drawn():
    # healpy would download `pixwin`, and lacks `wiener_filter`. The pixel functions have tests of their own.
    left_out = {"UNSEEN", "Key", "pixwin", "wiener_filter", *vars(healpy.pixelfunc)}
    assert ARGUMENTS.keys() == set(ours.__all__) - left_out


@pytest.mark.parametrize("name", ARGUMENTS)
def test_what_healpy_accepts_gives_its_answer(name):
    required, optional = ARGUMENTS[name]
    answered = []

    @seed(13)
    @settings(max_examples=EXAMPLES, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(st.data())
    def compare(data):
        chosen = data.draw(st.lists(st.sampled_from(sorted(optional)), max_size=3, unique=True))
        arguments = {key: data.draw((required | optional)[key], key) for key in [*required, *chosen]}
        try:
            expected, their_data = outcome(healpy, name, arguments)
        except Exception:
            return
        if "cls" in arguments and not is_possible(arguments["cls"], arguments.get("new")):
            with pytest.raises(ValueError, match="cls must be the spectra of a possible sky"):
                outcome(ours, name, arguments)
            return
        answered.append(arguments)
        result, our_data = outcome(ours, name, arguments)
        # healpy does some of its arithmetic in the precision of the arguments.
        is_single = any(getattr(value, "dtype", None) in ("f4", "c8") for value in arguments.values())
        tolerance = 1e-5 if is_single else 1e-8 if name == "map2alm_lsq" else 1e-11
        assert_alike(result, expected, tolerance)
        is_flat_list = isinstance(their_data, list) and np.ndim(their_data[0]) == 0
        if not is_flat_list and getattr(their_data, "dtype", None) not in ("c8", ">c16"):  # it leaves these
            assert_alike(our_data, their_data, tolerance)

    compare()
    assert len(answered) > EXAMPLES / 10


@pytest.mark.parametrize("fields", [1, 3])
def test_any_number_of_fields_at_spin_0(rng, fields):
    maps, alms = make_maps(rng, fields), make_alms(rng, fields)
    assert_alike(ours.map2alm_spin(maps, 0), healpy.map2alm_spin(maps, 0), 1e-11)
    assert_alike(ours.alm2map_spin(alms, NSIDE, 0, LMAX), healpy.alm2map_spin(alms, NSIDE, 0, LMAX), 1e-11)


def test_read_only_data_is_accepted_where_nothing_would_be_written(rng):
    alm = np.broadcast_to(make_alms(rng), 15)
    assert_alike(ours.alm2map(alm, NSIDE, inplace=True), healpy.alm2map(alm, NSIDE, inplace=True), 1e-11)
    assert_alike(ours.smoothalm(alm.real, 0.2), healpy.smoothalm(alm.real, 0.2), 1e-11)


def test_arguments_are_read_at_each_call(rng):
    maps, spin, lmax = make_maps(rng, 2), np.array(0), np.array([3.0])
    for _ in range(2):
        expected = healpy.map2alm_spin(maps, int(spin), int(lmax[0]))
        assert_alike(ours.map2alm_spin(maps, spin, lmax), expected, 1e-11)
        spin += 2
        lmax += 1
