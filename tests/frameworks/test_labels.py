"""A DataArray is read by its latitudes and longitudes, and stays lazy if it is."""

import tracemalloc

import numpy as np
import pytest
import xarray

import numbasht
from numbasht import grids
from tests.grids.test_coordinates_in_files import HALF_CELLS, gauss, packed, true_map
from tests.helpers.peers import healpy
from tests.helpers.references import error, random_alm

L = 6
LAT, LON = gauss(12), 360 / 14 * np.arange(14)
GRID = grids.latlon(LAT, LON)
NAMES = [
    ("lat", "lon", {}, {}),
    ("Latitude", "Longitude", {}, {}),
    ("grid_yt", "grid_xt", {"units": "degrees_N"}, {"units": "degrees_E"}),
    ("y", "x", {"standard_name": "latitude"}, {"standard_name": "longitude"}),
    ("g0_lat_1", "g0_lon_2", {}, {}),
    ("TLAT", "TLONG", {}, {}),
    ("j", "i", {"long_name": "Latitude"}, {"long_name": "Longitude"}),
]


def labelled(values, lat=LAT, lon=LON):
    dims = ("time", "lat", "lon")[-values.ndim :]
    return xarray.DataArray(values, {"lat": lat, "lon": lon}, dims)


def scrambled(rng, array):
    """The same data, as some other file might hold them."""
    for dimension in sorted({"lat", "lon"} & {*array.dims}):
        size = array.sizes[dimension]
        orders = np.arange(size), np.arange(size)[::-1], np.roll(range(size), 5), rng.permutation(size)
        array = array.isel({dimension: orders[rng.integers(4)]})
        values = array[dimension].data
        values = (values + 180) % 360 - 180 if rng.integers(2) else values
        array = array.assign_coords(
            {dimension: values.round(rng.choice([1, 2, 9])).astype(rng.choice(["f4", "f8"]))}
        )
    lat, lon, of_lat, of_lon = NAMES[rng.integers(len(NAMES))]
    for old, new, attributes in ("lat", lat, of_lat), ("lon", lon, of_lon):
        if old in array.dims:
            array = array.assign_coords({old: array[old].assign_attrs(attributes)}).rename({old: new})
    return array.transpose(*(array.dims[axis] for axis in rng.permutation(array.ndim)))


@pytest.mark.parametrize("seed", range(30))
def test_any_order_gives_the_right_coefficients(seed):
    rng = np.random.default_rng(seed)
    lat = [LAT, LAT[::-1], HALF_CELLS][seed % 3]
    grid = "gl" if seed % 6 == 1 else grids.latlon(lat, np.roll(LON, seed)[:: rng.choice([1, -1])])
    plan, alm = packed(L, grid, shape=(len(lat), 14)), random_alm(rng, L, batch=(2,))
    f = scrambled(rng, labelled(np.stack([true_map(one, L, 0, lat, 14) for one in alm]), lat))
    assert error(plan.forward(f), alm) < 1e-13


@pytest.mark.parametrize("axis", ["time", "plev", "isobaricInhPa", "when"])
@pytest.mark.parametrize("flat", [False, True])
def test_two_times_are_not_taken_for_the_components_of_a_spin_field(rng, axis, flat):
    plan, values = numbasht.Plan(L, 1, sampling=GRID, layout="packed"), rng.normal(size=(2, 2, 12, 14))
    u, v = (labelled(part).rename(time=axis) for part in values)
    if axis == "when":
        u, v = (part.assign_coords(when=np.arange(2).astype("M8[D]").astype("M8[ns]")) for part in (u, v))
    if flat:
        u, v = (part.stack(point=("lon", "lat")) for part in (u, v))
    joined = xarray.concat([u, v], "part")
    for winds in [u, v], joined:
        for call in plan.forward, plan.solve:
            with pytest.raises(ValueError, match=f"two components.*got '{axis}'"):
                call(winds)
    expected = plan.forward(values.swapaxes(0, 1))
    np.testing.assert_array_equal(plan.forward(joined.transpose(..., "part")), expected)
    np.testing.assert_array_equal(plan.forward([u[0], v[0]]), expected[0])


def test_the_advice_on_components_names_the_axes_of_the_grid():
    u = xarray.DataArray(np.ones((2, 12)), dims=("time", "cell"))
    with pytest.raises(ValueError, match=r"transpose\(\.\.\., 'part', 'cell'\)"):
        numbasht.Plan(3, 1, 1, "healpix", layout="packed").forward([u, u])


def test_other_ways_to_hold_the_same_points(method, rng):
    plan, alm = packed(L, GRID, method=method), random_alm(rng, L)
    f = labelled(true_map(alm, L, 0, LAT, 14))[::-1].roll(lon=3, roll_coords=True)
    lat, lon = xarray.broadcast(f.lat, f.lon)
    for held in (
        f.swap_dims(lat="j", lon="i").T,
        f.rename(lat="y", lon="x"),
        f.rename(lat="y", lon="x").T,
        f.rename(lat="y"),
        f.assign_coords(lat=np.radians(f.lat).assign_attrs(units="radians")),
        xarray.DataArray(
            f.data, {"XLAT": (("j", "i"), lat.data), "XLONG": (("j", "i"), lon.data)}, ("j", "i")
        ),
        f.stack(point=("lon", "lat")),
        f[::-1].drop_vars("lat"),
        f.sortby(["lat", "lon"]).drop_vars(["lat", "lon"]).T,
        f.rename(lat="rlat", lon="rlon").assign_coords(lat=(("rlat", "rlon"), lat.data / 2)),
    ):
        assert error(plan.forward(held), alm) < 1e-13
    assert error(plan.forward([f, f.T]), np.stack([alm, alm])) < 1e-13
    assert error(plan.inverse_adjoint(f * GRID.weights), alm) < 1e-13


@pytest.mark.gpu
def test_labels_on_device_arrays(rng):
    cupy = pytest.importorskip("cupy")
    plan, (values, depth) = packed(3, GRID, method="cuda"), rng.uniform(size=(2, 12, 14))
    f, weights = labelled(cupy.asarray(values))[::-1].T, labelled(cupy.asarray(depth))
    for held in f, f.stack(point=("lon", "lat")):
        assert error(plan.forward(held).get(), plan.forward(values)) < 1e-14
    assert error(plan.solve(f, weights=weights).flm.get(), plan.solve(values, weights=depth).flm) < 1e-9
    with pytest.raises(ValueError, match="weights must be a DataArray"):
        plan.solve(f, weights=weights[::-1].T.data)


def test_a_wind_keeps_its_labels_in_a_list_or_along_an_axis(rng):
    plan, eb = packed(L, "gl", 1, shape=(12, 14)), random_alm(rng, L, 1)
    south, east = map(labelled, true_map(eb, L, 1, LAT, 14))
    assert error(plan.forward([south, east]), eb) < 1e-13
    assert error(plan.forward(xarray.concat([south, east], "component")), eb) < 1e-13


@pytest.mark.parametrize(
    "grid",
    [
        grids.octahedral(4),
        grids.healpix(2),
        grids.healpix(2, nest=True),
        grids.rings([0.5, 0.5, 2.0], 6, [0.0, 0.0, 0.3]),
        grids.points([[0.0], [0.0], [1.0], [3.0]], [0.0, 2.0, -1.0]),
    ],
    ids=repr,
)
def test_points_with_labels_of_their_own(rng, grid):
    plan = packed(3, grid)
    f = plan.inverse(random_alm(rng, 3))
    lat, lon = (
        np.broadcast_to(np.degrees(angle), grid.shape).ravel() for angle in (np.pi / 2 - grid.theta, grid.phi)
    )
    coords = {"latitude": ("values", lat.astype("f4")), "longitude": ("values", lon.round(2))}
    array = xarray.DataArray(f.ravel(), coords, "values")
    for held in array, array[rng.permutation(f.size)]:
        assert error(plan.inverse_adjoint(held), plan.inverse_adjoint(f)) < 1e-14
    with pytest.raises(ValueError, match="its longitudes"):
        plan.inverse_adjoint(array.assign_coords(longitude=array.longitude + 3))


def test_healpix_is_read_by_its_pixel_numbers_and_its_stated_order(rng):
    plan, f = packed(4, grids.healpix(2, nest=True)), rng.normal(size=(3, 48))
    crs = xarray.DataArray(0, attrs={"healpix_order": "nest"})
    array = xarray.DataArray(f, {"cell": np.arange(48), "crs": crs}, ("time", "cell"))
    expected = healpy.map2alm(healpy.reorder(f, n2r=True), 3, iter=0, pol=False)
    assert error(plan.forward(array[:, rng.permutation(48)].T), expected) < 1e-14
    with pytest.raises(ValueError, match="nest order, so it needs nest=True"):
        packed(4, grids.healpix(2)).forward(array)


@pytest.mark.parametrize(
    ("grid", "lat", "lon"),
    [
        (grids.latlon(np.arange(-89, 90, 2), LON), gauss(90), LON),
        (grids.latlon(np.arange(-89, 90, 2), LON), gauss(90).round(1), LON),
        (grids.latlon(gauss(90), LON), np.arange(-89, 90, 2), LON),
        ("cc", gauss(90)[::-1], LON),
        (GRID, np.r_[LAT[1], LAT[1:]], LON),
        (GRID, np.r_[np.nan, LAT[1:]], LON),
        (GRID, LAT, LON + 180 / 14),
        (grids.latlon(LAT, np.arange(360) + 0.04), LAT, np.arange(360)),
    ],
)
def test_other_points_are_refused(grid, lat, lon):
    f = labelled(np.ones((len(lat), len(lon))), lat, lon)
    plan = packed(L, grid, shape=f.shape)
    for function in plan.forward, plan.solve, lambda f: plan.forward(f.chunk()):
        with pytest.raises(ValueError, match=r"f must be on the grid's points.*grids\.latlon"):
            function(f)


def test_labels_that_are_not_the_spheres_are_left_alone(rng):
    plan, f = packed(L, GRID), rng.normal(size=(2, 12, 14))
    stations = {"lat": ("station", [10.0, 20.0]), "lon": ("station", [3.0, 4.0])}
    for array in (
        xarray.DataArray(f, stations, ("station", "j", "i")),
        xarray.DataArray(f, {"latent": [0, 1], "colatitude": LAT + 90}, ("latent", "colatitude", "i")),
    ):
        np.testing.assert_array_equal(plan.forward(array), plan.forward(f))


@pytest.mark.parametrize("seed", range(12))
def test_weights_in_any_order_give_the_fit(seed):
    rng = np.random.default_rng(seed)
    plan, values, depth = packed(3, GRID), rng.normal(size=(2, 12, 14)), rng.uniform(size=(2, 12, 14))
    f = labelled(values).assign_coords(time=[0.1, 0.2])
    weights = labelled(depth).assign_coords(time=np.float32([0.1, 0.2]))[::-1]
    kept = [{}, {"time": 1}, {"lon": 0}, {"time": 1, "lat": 0}][seed % 4]
    plain = [depth, depth[:1], depth[..., :1], depth[:1, :1]][seed % 4]
    found = plan.solve(scrambled(rng, f), weights=scrambled(rng, weights.isel(kept, drop=True)))
    assert error(found.flm, plan.solve(values, weights=plain).flm) < 1e-9


def test_weights_with_fewer_labels_or_more(rng):
    band = grids.latlon(LAT[2:], LON)
    plan, values, depth = packed(3, band), rng.normal(size=(10, 14)), rng.uniform(size=(12, 14))
    expected, f = plan.solve(values, weights=depth[2:]).flm, labelled(values, LAT[2:])
    for maps, weights in (
        (f, labelled(depth, LAT.astype("f4"))),
        (values, labelled(depth)),
        (f[::-1].T, f[::-1].T.copy(data=depth[2:][::-1].T)),
        (f[::-1].rename(lat="y", lon="x"), labelled(depth[2:], LAT[2:]).rename(lat="y", lon="x")),
        (f.rename(lat="y", lon="x"), labelled(depth[2:], LAT[2:])[::-1].rename(lat="y", lon="x")),
        (f[::-1], xarray.DataArray(depth[2:][::-1].T, dims=("lon", "lat"))),
    ):
        assert error(plan.solve(maps, weights=weights).flm, expected) < 1e-9
    by_row = plan.solve(values, weights=labelled(depth)[:, 0]).flm
    assert error(by_row, plan.solve(values, weights=depth[2:, :1]).flm) < 1e-9


def test_the_order_of_a_plain_array_is_never_guessed(rng):
    plan, (values, depth) = packed(3, GRID), rng.uniform(size=(2, 12, 14))
    f, weights = labelled(values), labelled(depth)
    for maps, plain in (f[::-1], depth), (f[::-1], depth[:, :1]), (f.T, depth.T), (f[:, ::-1], depth[0]):
        with pytest.raises(ValueError, match=r"weights must be a DataArray.*f\.copy\(data=weights\)"):
            plan.solve(maps, weights=plain)
    for maps in values, xarray.DataArray(values, dims=f.dims):
        with pytest.raises(ValueError, match=r"f must be a DataArray.*weights\.copy\(data=f\)"):
            plan.solve(maps, weights=weights[::-1])
    for plain in depth[0], GRID.weights, np.ones((12, 14)):  # These are the same from either pole.
        expected = plan.solve(values, weights=plain).flm
        assert error(plan.solve(f[::-1], weights=plain).flm, expected) < 1e-9
        assert error(plan.solve(values, weights=labelled(plain + 0 * depth)[::-1]).flm, expected) < 1e-9


def test_a_stated_order_counts_beside_latitudes_and_longitudes(rng):
    lon, lat = healpy.pix2ang(2, np.arange(48), nest=True, lonlat=True)
    coords = {"lat": ("cell", lat), "lon": ("cell", lon)}
    f = xarray.DataArray(rng.normal(size=48), coords, "cell", attrs={"healpix_order": "nest"})
    with pytest.raises(ValueError, match="needs nest=True"):
        numbasht.healpy.smoothing(f, 0.3)
    assert (
        error(numbasht.healpy.smoothing(f, 0.3, nest=True), healpy.smoothing(f.data, 0.3, nest=True)) < 1e-12
    )


def test_reorder_sorts_by_labels_even_within_one_order(rng):
    f = xarray.DataArray(rng.normal(size=48), {"cell": np.arange(48)})
    np.testing.assert_array_equal(numbasht.healpy.reorder(f[::-1], inp="NEST", out="NEST"), f.data)


@pytest.mark.parametrize(("name", "_", "attributes", "__"), NAMES)
def test_every_name_for_a_latitude_is_checked(name, _, attributes, __):
    f = xarray.DataArray(np.ones((12, 14)), {name: (name, LAT + 2, attributes)}, (name, "column"))
    with pytest.raises(ValueError, match="its latitudes"):
        packed(L, GRID).forward(f)


def test_weights_follow_the_pixel_numbers_of_healpix(rng):
    plan, (values, depth), order = packed(3, grids.healpix(2)), rng.uniform(size=(2, 48)), rng.permutation(48)
    f, weights = (xarray.DataArray(array, {"cell": np.arange(48)}) for array in (values, depth))
    for held in weights, weights[::-1], xarray.DataArray(depth[order], dims="cell"):
        assert error(plan.solve(f[order], weights=held).flm, plan.solve(values, weights=depth).flm) < 1e-9


def test_weights_that_do_not_fit_the_maps_are_named():
    plan, f = packed(3, GRID), labelled(np.ones((2, 12, 14))).assign_coords(time=[0, 6])
    for maps, weights, message in (
        (f, f.assign_coords(lat=LAT + 2), r"weights must be on the grid's points.*grids\.latlon"),
        (f, f[:1], "weights must have every time of f; 6 is missing"),
        (f[:, ::-1], np.ones((5, 14)), "weights must broadcast to"),
        ([f[0, ::-1]], np.ones((12, 14)), "weights must be a DataArray"),
    ):
        with pytest.raises(ValueError, match=message):
            plan.solve(maps, weights=weights)


def never_read(chunk):
    raise AssertionError("the array was computed")


@pytest.mark.parametrize("grid", [GRID, grids.points(GRID.theta, GRID.phi)], ids=repr)
def test_a_lazy_array_stays_lazy_and_gives_what_its_dask_array_gives(rng, grid):
    da = pytest.importorskip("dask.array")
    plan, f = packed(L, grid), labelled(rng.normal(size=(4, 12, 14))).chunk(time=2, lat=5)
    for held in f, f[:, ::-1].transpose("lon", "time", "lat"):
        unreadable = held.copy(data=held.data.map_blocks(never_read, meta=held.data._meta))
        assert isinstance(plan.inverse_adjoint(unreadable), da.Array)
        assert error(plan.inverse_adjoint(held).compute(), plan.inverse_adjoint(f.data).compute()) < 1e-14
    alm = xarray.DataArray(plan.inverse_adjoint(f))
    assert plan.inverse(alm).name == plan.inverse(alm.data).name


def test_the_one_call_functions_keep_it_lazy_and_out_reads_it(rng):
    pytest.importorskip("dask.array")
    f = labelled(rng.normal(size=(4, 12, 14))).chunk(time=2)
    flm = numbasht.forward(f, L, sampling=GRID)
    assert flm.name == numbasht.forward(f.data, L, sampling=GRID).name
    assert numbasht.inverse(xarray.DataArray(flm), L, sampling=GRID).chunks == f.chunks
    out = numbasht.Plan(L, sampling=GRID).forward(f, out=np.empty(flm.shape, complex))
    assert error(out, flm.compute()) < 1e-14


def test_peak_memory_does_not_grow_with_the_archive(tmp_path):
    pytest.importorskip("dask.array")
    lat, lon, days_in_a_file = np.linspace(-90, 90, 181), np.arange(360.0), 6
    plan = packed(16, grids.latlon(lat[::-1], lon))
    month = labelled(np.full((days_in_a_file, 181, 360), 288.0), lat, lon)
    month.to_dataset(name="t").to_netcdf(tmp_path / "month.nc", engine="scipy")
    paths = [tmp_path / f"{number}.nc" for number in range(30)]
    for path in paths:
        path.hardlink_to(tmp_path / "month.nc")

    def peak(files):
        with xarray.open_mfdataset(
            paths[:files], engine="scipy", combine="nested", concat_dim="time"
        ) as archive:
            tracemalloc.start()
            try:
                mean = plan.forward(archive.t).mean(axis=0).compute(scheduler="synchronous")
                np.testing.assert_allclose(mean[0], 288 * np.sqrt(4 * np.pi), rtol=1e-13)
                return tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()

    peak(1)  # This builds the tables.
    short, long = peak(3), peak(30)
    assert long < short + month.nbytes / 2 and long < 5 * month.nbytes


MASKED = np.ma.masked_less(np.arange(168.0).reshape(12, 14), 30)


@pytest.mark.parametrize(
    "hold",
    [
        lambda f: f,
        lambda f: [f.data, f],
        lambda f: pytest.importorskip("astropy.utils.masked").Masked(f),
        lambda f: pytest.importorskip("dask.array").from_array(f),
        lambda f: pytest.importorskip("torch.masked").masked_tensor(
            *map(pytest.importorskip("torch").tensor, (f.data, ~f.mask))
        ),
    ],
    ids=["NumPy", "list", "astropy", "Dask", "PyTorch"],
)
@pytest.mark.filterwarnings("ignore:.*MaskedTensor")
def test_masked_pixels_are_no_zeros_off_healpix(hold):
    with pytest.raises(ValueError, match=r"got 30\. .*f\.filled.*Plan\.solve"):
        np.asarray(packed(L, GRID).forward(hold(MASKED)))


def test_masks_where_zero_is_right(rng):
    plan = packed(L, GRID)
    np.testing.assert_array_equal(
        plan.forward(np.ma.array(MASKED.data, mask=False)), plan.forward(MASKED.data)
    )
    np.testing.assert_array_equal(plan.inverse_adjoint(MASKED), plan.inverse_adjoint(MASKED.filled(0)))
    cap, f = packed(L, grids.healpix(3, rings=range(4))), MASKED.ravel()[:36]
    np.testing.assert_array_equal(cap.forward(f), cap.forward(f.filled(0)))
    with pytest.raises(ValueError, match="no masked pixels"):
        numbasht.wigner.forward(MASKED[None, :4, :7], 4, 1)
