"""HEALPix's pixel functions against healpy's, on each backend and for each kind of argument."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import numbasht.healpy as hp
from numbasht.healpy._pixel_lookups import MOST_UNCOMPILED
from tests.helpers.scripts import run_script

healpy = pytest.importorskip("healpy")

PIXELISATIONS = [(nside, False) for nside in (1, 3, 100, 2**29 - 1, 2**29)] + [
    (n, True) for n in (1, 64, 2**29)
]
CAP_EDGE = np.arccos(2 / 3)


@pytest.fixture
def count(any_method, request, monkeypatch):
    """Run the pixel functions on each backend, and give the number of points that it can afford."""
    monkeypatch.setenv("NUMBASHT_METHOD", any_method)
    return 40 if request.node.callspec.params["any_method"] == "emulated" else 4000


def directions(rng, count, nside):
    """Anywhere, and within a few pixels of the poles, the seam, the quadrants' sides and the caps' edges."""
    near = rng.uniform(-3, 3, (2, count)) / max(nside, 6)
    special = np.abs(rng.choice([0, CAP_EDGE, np.pi / 2], count) + near[0])
    theta = np.concatenate([np.arccos(rng.uniform(-1, 1, count)), special, np.pi - special, [0, np.pi]])
    phi = np.concatenate([rng.uniform(-7, 14, count), rng.integers(0, 5, count) * np.pi / 2 + near[1]])
    return theta, rng.choice(phi, len(theta))


def pixel_indices(rng, count, nside):
    """Anywhere, and at the ends of rings, of caps and of faces."""
    total = 12 * nside**2
    rings = rng.integers(1, nside + 1, count)
    ends = np.r_[
        2 * rings * (rings - 1), 2 * nside * (nside - 1) + 4 * nside * rings, np.arange(12) * nside**2
    ]
    ends = (ends + rng.integers(-1, 1, len(ends))) % total
    return np.r_[rng.integers(0, total, count), ends, total - 1 - ends]


def assert_same_pixels(ours, nside, theta, phi, nest):
    """A point within rounding of an edge may lie in either pixel."""
    shifts = np.array([0, -1, 1]) * 4e-15
    nearby = [
        healpy.ang2pix(nside, np.clip(theta + a, 0, np.pi), phi + b, nest) for a in shifts for b in shifts
    ]
    assert ours.dtype == np.int64
    assert (ours == nearby).any(axis=0).all()
    assert (ours != nearby[0]).sum() <= (2 if nside > 2**20 else 0)


@pytest.mark.parametrize(("nside", "nest"), PIXELISATIONS)
def test_directions_fall_in_healpys_pixels(rng, count, nside, nest):
    theta, phi = directions(rng, count, nside)
    assert_same_pixels(hp.ang2pix(nside, theta, phi, nest), nside, theta, phi, nest)
    lon, lat = np.degrees(phi), 90 - np.degrees(theta)
    assert_same_pixels(hp.ang2pix(nside, lon, lat, nest, True), nside, theta, phi, nest)
    theta, phi = theta[:-2], phi[:-2]
    vectors = healpy.ang2vec(theta, phi).T * 10.0 ** rng.integers(-250, 250, len(theta))
    assert_same_pixels(hp.vec2pix(nside, *vectors, nest), nside, theta, phi, nest)


@pytest.mark.parametrize(("nside", "nest"), PIXELISATIONS)
def test_pixel_centres_are_healpys(rng, count, nside, nest):
    pixels = pixel_indices(rng, count, nside)
    theta, phi = hp.pix2ang(nside, pixels, nest)
    assert_allclose([theta, phi], healpy.pix2ang(nside, pixels, nest), rtol=1e-13, atol=0)
    assert_allclose(
        hp.pix2ang(nside, pixels, nest, True), healpy.pix2ang(nside, pixels, nest, True), 1e-13, 1e-13
    )
    assert_allclose(hp.pix2vec(nside, pixels, nest), healpy.pix2vec(nside, pixels, nest), rtol=0, atol=1e-14)
    assert_array_equal(hp.ang2pix(nside, theta, phi, nest), pixels)


@pytest.mark.parametrize("nside", [1, 2, 1024, 2**29])
def test_the_two_orders_are_healpys(rng, count, nside):
    pixels = pixel_indices(rng, count, nside)
    assert_array_equal(hp.ring2nest(nside, pixels), healpy.ring2nest(nside, pixels), strict=True)
    assert_array_equal(hp.nest2ring(nside, pixels), healpy.nest2ring(nside, pixels), strict=True)


@pytest.mark.parametrize(("nside", "nest"), PIXELISATIONS)
def test_interpolation_weights_are_healpys(rng, count, nside, nest):
    theta, phi = directions(rng, count, nside)
    theta[:8] = rng.uniform(-7, 7, 8)  # past the poles
    pixels, weights = hp.get_interp_weights(nside, theta, phi, nest)
    expected_pixels, expected_weights = healpy.get_interp_weights(nside, theta, phi, nest)
    differ = (pixels != expected_pixels).any(axis=0)
    if nside > 2**20:  # healpy finds the ring from cos θ, which near a pole has too few digits
        differ |= np.sin(theta) ** 2 < 1e-4
        assert not (pixels != expected_pixels)[:, np.sin(theta) ** 2 > 1e-4].any()
    else:
        assert not differ.any()
    # A weight is an angle, rounded like any other, over the pixels' spacing.
    assert_allclose(weights[:, ~differ], expected_weights[:, ~differ], rtol=0, atol=max(1e-13, 1e-14 * nside))
    assert_allclose(weights.sum(axis=0), 1, rtol=1e-15)
    assert weights.min() >= 0


@pytest.mark.parametrize(("nside", "nest"), PIXELISATIONS)
def test_a_pixels_centre_is_interpolated_from_that_pixel(rng, nside, nest):
    centres = pixel_indices(rng, 1000, nside)
    pixels, weights = hp.get_interp_weights(nside, centres, nest=nest)
    assert_array_equal(pixels[0], centres)
    assert_allclose(weights[0], 1, rtol=4e-15 * nside)


@pytest.mark.parametrize(("nside", "nest"), [(1, False), (3, False), (4, True)])
def test_interpolated_values_are_healpys(rng, count, nside, nest):
    maps = rng.normal(size=(9, 12 * nside**2))
    theta, phi = directions(rng, count, nside)
    expected = healpy.get_interp_val(maps, theta, phi, nest)
    assert_allclose(hp.get_interp_val(maps, theta, phi, nest), expected, rtol=0, atol=1e-13, strict=True)
    singles = maps[0].astype(np.float32), np.degrees(phi), 90 - np.degrees(theta), nest, True
    assert_allclose(
        hp.get_interp_val(*singles), healpy.get_interp_val(*singles), rtol=0, atol=1e-13, strict=True
    )


@pytest.mark.parametrize("fields", [(), (1,), (2,), (3,), (4,)])
def test_rotation_by_pixels_is_healpys(rng, count, fields):
    maps = rng.normal(size=(*fields, 108))
    options = {"rot": [10, 20, 30], "coord": "GC", "inv": len(maps) == 2}
    ours, expected = (
        hp.Rotator(**options).rotate_map_pixel(maps),
        healpy.Rotator(**options).rotate_map_pixel(maps),
    )
    assert type(ours) is type(expected)
    assert_allclose(ours, expected, rtol=0, atol=1e-13, strict=True)


@pytest.mark.parametrize("dtype", ["f8", "f4", ">f4", "c16", "i8", "u1", "?"])
def test_reordering_is_healpys(rng, count, dtype):
    maps = rng.integers(0, 2**62, (2, 192)).astype(dtype)
    for direction in {"r2n": True}, {"inp": "nested", "out": "ring"}, {"inp": "RING", "out": "RING"}:
        assert_array_equal(hp.reorder(maps, **direction), healpy.reorder(maps, **direction), strict=True)


@pytest.mark.parametrize(("nside_in", "nside_out"), [(4, 2), (16, 1), (2, 2), (1, 4)])
@pytest.mark.parametrize(("order_in", "order_out"), [("RING", None), ("NEST", "RING"), ("RING", "NESTED")])
def test_regrading_is_healpys(rng, count, nside_in, nside_out, order_in, order_out):
    maps = rng.normal(size=(2, 12 * nside_in**2))
    maps[0, rng.random(maps.shape[1]) < 0.7] = hp.UNSEEN
    maps[0, : maps.shape[1] // 3] = hp.UNSEEN
    maps[1, [3, 7, -1]] = np.nan, np.inf, hp.UNSEEN
    for options in {}, {"pess": True, "power": -2}:
        options |= {"order_in": order_in, "order_out": order_out}
        with np.errstate(invalid="ignore"):
            expected = healpy.ud_grade(maps, nside_out, **options)
        assert_allclose(
            hp.ud_grade(maps, nside_out, **options), expected, rtol=1e-13, atol=1e-13, strict=True
        )


def assert_alike(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, tuple | list):
        for pair in zip(ours, theirs, strict=True):
            assert_alike(*pair)
        return
    assert_array_equal(np.ma.getmaskarray(ours), np.ma.getmaskarray(theirs))
    values = (np.asarray(np.ma.filled(each, 0)) for each in (ours, theirs))
    assert_allclose(*values, rtol=1e-13, atol=1e-13, strict=True)


RAMP = np.arange(48.0)
HOLED = np.where(np.isin(RAMP, [0, 1, 4, 5, 12, 13]), hp.UNSEEN, RAMP)
CALLS = [
    lambda hp: hp.ang2pix(4, 1, 2.0),
    lambda hp: hp.ang2pix(16, [np.pi / 2, np.pi / 4, np.pi / 2, 0, np.pi], [0, np.pi / 4, np.pi / 2, 0, 0]),
    lambda hp: hp.ang2pix(4, [1, 0.1, np.pi / 2], [[-1e-30], [2 * np.pi]]),
    lambda hp: hp.ang2pix([[1], [2], [8]], [1, 2, 3], 2, nest=True),
    lambda hp: hp.ang2pix(4, [], []),
    lambda hp: hp.ang2pix(2**25, np.float32([10.3]), np.float32([20.1]), lonlat=True),
    lambda hp: hp.ang2pix(4, np.ma.array([1.0, 2.0], mask=[0, 1]), 1),
    lambda hp: hp.ang2pix(4, 10, np.array([100, 190, 280, -100, -200, 370.0, 90]), lonlat=True, latauto=True),
    lambda hp: hp.ang2pix(4, np.full(8, 10.0), np.r_[100, 190, 280, -100, -200, 370, 90, -90.0], 0, 1, 1, 0),
    lambda hp: hp.pix2ang(4, 5),
    lambda hp: hp.pix2ang([1, 2], np.uint8(5), lonlat=True),
    lambda hp: hp.pix2vec(4, np.arange(40, dtype=">i4").reshape(4, 10).T),
    lambda hp: hp.vec2pix(4, [0.0, -0.0, 1], [0, 0, 1], 1),
    lambda hp: hp.nest2ring(4, range(30)),
    lambda hp: hp.get_interp_weights(1, 0, lonlat=True),
    lambda hp: hp.get_interp_weights([1, 2], [[0], [np.pi / 2], [np.pi]], 0),
    lambda hp: hp.get_interp_val([RAMP], 1, 1),
    lambda hp: hp.get_interp_val(RAMP, [], []),
    lambda hp: hp.get_interp_val([RAMP + 1j, RAMP], [[1], [2]], np.arange(20)),
    lambda hp: hp.get_interp_val(HOLED.astype(">f4"), np.linspace(0.1, 3, 20), 1),
    lambda hp: hp.get_interp_val(healpy.ma(HOLED), [0.5, 2], 1),
    lambda hp: hp.reorder(list(RAMP), r2n=True, n2r=True),
    lambda hp: hp.reorder([healpy.ma(HOLED), healpy.ma(RAMP)], r2n=True),
    lambda hp: hp.ud_grade(healpy.ma(HOLED), 1),
    lambda hp: hp.ud_grade(RAMP.astype(int), 1),
    lambda hp: hp.ud_grade(RAMP.astype(int), 4, power=-1, dtype=float),
    lambda hp: hp.ud_grade(RAMP > 13, 1),
    lambda hp: hp.ud_grade([RAMP.astype(">f4")], 1),
    lambda hp: hp.ud_grade(np.where(HOLED < 0, HOLED, RAMP * (1 + 2j)), 1),
    lambda hp: hp.Rotator(rot=[10, 20, 30]).rotate_map_pixel(3 * [healpy.ma(RAMP)]),
]


@pytest.mark.parametrize("call", CALLS)
def test_what_healpy_accepts_gives_the_same_values_and_types(call):
    assert_alike(call(hp), call(healpy))


def test_labels_and_units_are_kept():
    pandas, xarray = pytest.importorskip("pandas"), pytest.importorskip("xarray")
    units = pytest.importorskip("astropy.units")
    theta = pandas.Series([1.0, 2.0], index=[7, 5])
    assert hp.ang2pix(4, theta, theta[::-1]).equals(healpy.ang2pix(4, theta.sort_index(), theta.sort_index()))
    lon, lat = xarray.DataArray([10.0, 50, 200], dims="lon"), xarray.DataArray([-30.0, 70], dims="lat")
    expected = healpy.ang2pix(4, lon, lat, lonlat=True)
    assert hp.ang2pix(4, lon, lat, lonlat=True).equals(expected)
    assert hp.ang2pix(4, 100 * units.deg, 1 * units.rad) == healpy.ang2pix(4, np.radians(100), 1)
    for function in lambda m: hp.get_interp_val(m, 1, [1, 2]), lambda m: hp.ud_grade(m, 1):
        assert_array_equal(function(RAMP * units.K).to_value(units.K), function(RAMP))


def test_a_plain_masked_array_keeps_its_mask():
    """healpy would drop it, and average the fill value of 1e20."""
    masked = np.ma.MaskedArray(RAMP, HOLED < 0)
    assert_alike(hp.ud_grade(masked, 1), healpy.ud_grade(healpy.ma(HOLED), 1))
    assert_alike(hp.reorder(masked, r2n=True), healpy.reorder(healpy.ma(HOLED), r2n=True))
    assert_array_equal(hp.ud_grade(masked, 4, power=2).mask, healpy.ud_grade(HOLED, 4) < 0)
    assert_array_equal(hp.reorder(masked.astype(np.int8), r2n=True).mask, healpy.reorder(HOLED, r2n=True) < 0)


def test_interpolation_is_masked_wherever_a_masked_pixel_contributes(rng):
    """healpy would count such a pixel as zero."""
    constant = np.ma.MaskedArray(np.full(48, 288.0), HOLED < 0)
    theta, phi = directions(rng, 100, 2)
    values = hp.get_interp_val(constant, theta, phi)
    assert_array_equal(values.mask, healpy.get_interp_val(constant.mask, theta, phi) > 0)
    assert_allclose(values.compressed(), 288, rtol=1e-14)
    assert_array_equal(hp.Rotator().rotate_map_pixel(constant).mask, constant.mask)


@pytest.mark.parametrize("size", [1, MOST_UNCOMPILED + 1])
def test_a_bad_entry_is_an_error_on_the_host(count, size):
    def last(bad, good=1):
        return np.append(np.full(size - 1, good), bad)

    for theta, phi in (-1e-9, 1), (3.1417, 1), (np.nan, 1), (1, np.nan), (1, -np.inf):
        with pytest.raises(ValueError, match="THETA is out of range"):
            hp.ang2pix(4, last(theta), last(phi))
    for function in hp.pix2ang, hp.pix2vec, hp.ring2nest, hp.nest2ring, hp.get_interp_weights:
        for index in -1, 192, 2**63 - 1, -(2**63):
            with pytest.raises(ValueError, match="ipix must be from 0 to 191"):
                function(4, last(index))
    for z in 0, np.nan, np.inf:
        with pytest.raises(ValueError, match="x, y and z must be finite"):
            hp.vec2pix(4, 0, 0, last(z))
    with pytest.raises(ValueError, match="must be finite"):
        hp.get_interp_weights(4, last(np.inf), 1)
    with pytest.raises(ValueError, match="phi must be finite"):
        hp.get_interp_val(RAMP, 1, last(np.nan))
    # Any finite angle is valid here, and must not lead to a read outside the map.
    assert_allclose(hp.get_interp_val(np.ones(48), last(1e300), last(-1e18)), 1, rtol=1e-15)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: hp.ang2pix(3, 1, 1, nest=True), ValueError, "nside must be a power of 2"),
        (lambda: hp.ring2nest([2, 3], 1), ValueError, "nside must be a power of 2"),
        (lambda: hp.pix2ang(2**29 + 1, 1), ValueError, "nside must be at most"),
        (lambda: hp.pix2ang(4.5, 1), ValueError, "nside must be an integer"),
        (lambda: hp.pix2ang(4, 1.0), TypeError, "ipix must hold integers"),
        (lambda: hp.ang2pix(4, 1j, 1), TypeError, "theta must hold real numbers"),
        (lambda: hp.reorder(RAMP), ValueError, "inp must be RING or NEST"),
        (lambda: hp.reorder(RAMP[1:], r2n=True), TypeError, "map_in must have 12"),
        (lambda: hp.reorder(np.ones(108), r2n=True), ValueError, "nside of map_in must be a power of 2"),
        (lambda: hp.ud_grade(RAMP, 3), ValueError, "nside_out must be a power of 2"),
        (lambda: hp.ud_grade(RAMP, 1, order_in="R"), ValueError, "order_in must be RING or NEST"),
        (lambda: hp.get_interp_val(RAMP[1:], 1, 1), ValueError, "m must have 12"),
    ],
)
def test_a_bad_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_compiled_and_uncompiled_calls_give_the_same_bits(rng):
    theta, phi = directions(rng, 20, 100)
    pixels = pixel_indices(rng, 10, 100)
    for function, arguments in (
        (hp.get_interp_weights, (theta, phi)),
        (hp.pix2ang, [pixels]),
        (hp.pix2vec, [pixels]),
    ):
        one_by_one = [function(100, *entry) for entry in zip(*arguments, strict=True)]
        assert_array_equal(np.stack(one_by_one, -1), function(100, *arguments))


def test_scalar_calls_need_neither_a_compiler_nor_healpy():
    run_script(
        "import sys, numpy as np, numbasht.healpy as hp\n"
        "from numbasht._compiler import cpu\n"
        "hp.ang2pix(4, *hp.pix2ang(4, hp.ring2nest(4, hp.vec2pix(4, *hp.pix2vec(4, 5)))))\n"
        "hp.get_interp_val(np.ones(48), 1, 1), hp.get_interp_weights(4, 5)\n"
        "assert not cpu._compiled and 'healpy' not in sys.modules"
    )


@pytest.mark.parametrize("size", [5, 40])
def test_interpolation_carries_the_mask_of_its_angles(rng, size):
    maps, lon, lat = rng.normal(size=(2, 48)), rng.uniform(0, 360, size), rng.uniform(-90, 90, size)
    index = np.arange(size)
    masked = np.ma.masked_invalid(np.where(index == 1, np.nan, lon)), np.ma.array(lat, mask=index == 3)
    is_hidden = np.isin(index, [1, 3])
    ours = hp.get_interp_val(maps, *masked, lonlat=True), *hp.get_interp_weights(2, *masked, lonlat=True)
    theirs = (
        healpy.get_interp_val(maps, lon, lat, lonlat=True),
        *healpy.get_interp_weights(2, lon, lat, lonlat=True),
    )
    for found, expected in zip(ours, theirs, strict=True):
        assert_array_equal(found.mask, np.broadcast_to(is_hidden, expected.shape))
        assert_allclose(found.data[:, ~is_hidden], expected[:, ~is_hidden], rtol=0, atol=1e-13)
    pixels, _ = hp.get_interp_weights(2, np.ma.masked_less([-1, 7], 0))
    assert pixels[0].tolist() == [None, 7]
    assert hp.get_interp_val(maps[0], np.ma.masked, 1.0) is np.ma.masked
    assert hp.get_interp_val(np.ma.masked_all(48), *masked, lonlat=True).mask.all()
