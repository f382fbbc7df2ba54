"""Other libraries' objects as arrays and as arguments: the right result, or a TypeError."""

import pickle
import tracemalloc
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import sparse

import numbasht
from numbasht._operators import wigner
from tests.helpers import references
from tests.helpers.references import error, noise
from tests.helpers.scripts import run_script

GRID = {"L": 8, "nside": 4, "sampling": "healpix", "reality": True}
F, HIDDEN = np.random.default_rng(0).integers(-9, 9, 192).astype(float), np.arange(192) < 96
need = pytest.importorskip


def analysed(f):
    return references.adjoint(f, 8, 0, "healpix", weighted=True)


class OnlyDLPack:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def kelvin():
    return F * need("astropy.units").K


def masked(values=F):
    return need("astropy.utils.masked").Masked(values, HIDDEN)


def nullable(dtype):
    return need("pandas").Series(F).astype(dtype).mask(HIDDEN)


WHOLE = {
    "matrix": lambda: F[None].view(np.matrix),
    "long double": lambda: F.astype(np.longdouble),
    "record field": lambda: np.rec.fromarrays([HIDDEN, F.astype(">f8")]).f1,
    "buffer": lambda: memoryview(F),
    "DLPack": lambda: OnlyDLPack(np.repeat(F, 2)[::2]),
    "Quantity": kelvin,
    "Column": lambda: need("astropy.table").Column(F, unit="K"),
    "Series": lambda: need("pandas").Series(F, index=np.arange(192)[::-1]),
    "categories": lambda: need("pandas").Categorical(F),
    "sparse Series": lambda: need("pandas").arrays.SparseArray(F, fill_value=0),
    "DataFrame": lambda: need("pandas").DataFrame(F[None]),
    "DataArray": lambda: need("xarray").DataArray(F),
    "lazy DataArray": lambda: need("xarray").DataArray(need("dask.array").from_array(F, 50)),
    "list of tensors": lambda: [need("torch").tensor(F)],
}
HALF_MASKED = {
    "Masked": masked,
    "Masked NaN": lambda: masked(np.where(HIDDEN, np.nan, F)),
    "Masked Quantity": lambda: masked(kelvin()),
    "list of Masked": lambda: [masked()],
    "MaskedColumn": lambda: need("astropy.table").MaskedColumn(F, mask=HIDDEN),
    "QTable": lambda: need("astropy.table").QTable(
        [need("astropy.table").MaskedColumn(F, mask=HIDDEN, unit="K")]
    )["col0"],
    "NDData": lambda: need("astropy.nddata").NDDataArray(F, mask=HIDDEN),
    "masked scalars": lambda: list(np.ma.MaskedArray(F, HIDDEN)),
    "Float64": lambda: nullable("Float64"),
    "Int16": lambda: nullable("Int16").array,
    "Dask of Masked": lambda: need("dask.array").from_array(F, -1).map_blocks(masked, meta=F[:0]),
    "DataArray of Masked": lambda: need("xarray").DataArray(masked()),
}
REFUSED = {
    "sparse matrix": lambda: sparse.csr_array(F[None]),
    "dates": lambda: F.astype(int).astype("M8[s]"),
    "durations": lambda: F.astype(int).astype("m8[s]"),
    "Table": lambda: need("astropy.table").Table([F]),
    "strings": lambda: need("pandas").Series(F).astype("string"),
    "Dataset": lambda: need("xarray").DataArray(F).to_dataset(name="f"),
    "generator": lambda: iter(F),
    "list of None": lambda: [None] * 192,
    "list of text": lambda: ["1.5"] * 192,
}


@pytest.mark.parametrize("name", WHOLE | HALF_MASKED)
def test_each_kind_gives_what_its_values_give(method, name):
    value, expected = (WHOLE | HALF_MASKED)[name](), np.where(HIDDEN & (name in HALF_MASKED), 0, F)
    for function in (
        partial(numbasht.forward, **GRID, method=method),
        numbasht.Plan(**GRID, method=method).forward,
    ):
        assert error(np.asarray(function(value)).squeeze(), analysed(expected)) < 1e-14


@pytest.mark.parametrize("name", REFUSED)
def test_what_holds_no_numbers_is_a_type_error(method, name):
    with pytest.raises(TypeError, match=r"^f must"):
        numbasht.forward(REFUSED[name](), **GRID, method=method)
    assert error(numbasht.forward(F, **GRID, method=method), analysed(F)) < 1e-14


def test_every_way_in_sees_a_mask(method):
    zeroed, plan = np.where(HIDDEN, 0, F), numbasht.Plan(**GRID, method=method)
    for function in (
        lambda f: numbasht.healpy.map2alm(f, 7, method=method),
        lambda f: numbasht.wigner.forward(f[None], 8, 1, 4, "healpix", method),
        lambda f: numbasht.sampling.s2_samples.flm_1d_to_2d(f[:100], 10),
    ):
        np.testing.assert_array_equal(function(masked()), function(zeroed))
    with pytest.raises(TypeError, match="out must be the input's kind"):
        plan.inverse(np.ones((8, 15)), out=masked())


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_device_array_that_offers_only_dlpack(library):
    doubled, cupy = np.repeat(F, 2), need("cupy")
    array = cupy.asarray(doubled) if library == "cupy" else need("torch").tensor(doubled, device="cuda")
    plan, side = numbasht.Plan(**GRID, method="cuda"), cupy.cuda.Stream(non_blocking=True)
    results = [
        numbasht.forward(OnlyDLPack(array[::2]), **GRID),
        plan.forward(OnlyDLPack(array[::2]), stream=side),
    ]
    side.synchronize()
    assert max(error(flm.copy_to_host(), analysed(F)) for flm in results) < 1e-14


@pytest.mark.gpu
def test_cupy_inside_xarray_and_in_managed_memory():
    cupy = need("cupy")
    managed = cupy.ndarray(192, float, cupy.cuda.malloc_managed(F.nbytes))
    managed.set(F)
    for value in need("xarray").DataArray(cupy.asarray(F)), managed:
        assert error(numbasht.forward(value, **GRID).get(), analysed(F)) < 1e-14
    with pytest.raises(TypeError, match=r"^f must"):
        numbasht.forward(need("cupyx.scipy.sparse").csr_matrix(cupy.asarray(F[None])), **GRID)


def test_no_kernel_gets_address_zero(any_method):
    if any_method == "cpu":
        pytest.skip("a host array always has memory")
    plan = numbasht.Plan(1, 0, 1, "healpix", "cuda", True)
    nowhere = SimpleNamespace(__cuda_array_interface__={"data": (0, False), "shape": (12,), "typestr": "<f8"})
    with pytest.raises(TypeError, match="f must have memory of its own"):
        plan.forward(nowhere)
    np.testing.assert_allclose(plan.forward(np.ones(12)), np.sqrt(4 * np.pi), rtol=1e-14)


@pytest.mark.parametrize("holder", [np.array, lambda n: need("torch").tensor(n)], ids=["numpy", "torch"])
def test_arguments_are_read_when_they_are_passed(method, rng, holder):
    flm, spin, mmax = noise(rng, (8, 15)), holder(0), holder(3)
    plan, first = (
        numbasht.Plan(8, spin, method=method, mmax=mmax),
        numbasht.inverse(flm, 8, spin, method=method),
    )
    spin += 2
    mmax += 2
    assert error(first, references.inverse(flm, 0, "mw", (8, 15))) < 1e-13
    assert (
        error(numbasht.inverse(flm, 8, spin, method=method), references.inverse(flm, 2, "mw", (8, 15)))
        < 1e-13
    )
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(plan)).inverse(flm), plan.inverse(flm))


def peak_of(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", ["memmap", "broadcast", "masked", "bfloat16"])
def test_a_batch_is_converted_a_chunk_at_a_time(method, rng, tmp_path, kind):
    f, plan = rng.integers(-9, 9, 12 * 32**2).astype(float), numbasht.Plan(2, 0, 32, "healpix", method, True)
    batch, expected = np.broadcast_to(f, (20, 20, f.size)), plan.forward(f)
    if kind == "memmap":
        batch.astype(">f8").tofile(tmp_path / "maps")
        batch = np.memmap(tmp_path / "maps", ">f8", "r", shape=batch.shape)
    elif kind == "masked":
        batch = np.ma.MaskedArray(batch.copy(), np.broadcast_to(f == 0, batch.shape).copy())
    elif kind == "bfloat16":
        batch = batch.astype(need("ml_dtypes").bfloat16)
    plan._tables.backend.batch_bytes = 2 << 20
    flm, peak = peak_of(lambda: plan.forward(batch))
    assert error(flm, np.broadcast_to(expected, flm.shape)) < 1e-14
    assert peak < 8 * batch.size / 5


def test_a_wrong_shape_is_refused_before_any_table_is_made(method, monkeypatch):
    monkeypatch.delattr(wigner.Wigner, "make_tables")
    with pytest.raises(ValueError, match=r"flmn must have shape \(\.\.\., 5999, 3000, 5999\)"):
        numbasht.wigner.inverse(np.ones((3, 4, 7)), 3000, 3000, method=method)


def test_another_librarys_flush_to_zero_changes_no_bit():
    need("jax.experimental.buffer_callback"), need("torch")
    script = """
        import sys, hashlib, numpy as np, numbasht
        numbasht.set_num_threads(2)
        f = (1e-36 * np.random.default_rng(0).normal(size=12 * 64**2)).astype(np.float32)
        transform = lambda f: numbasht.forward(f, 128, 0, 64, "healpix", "cpu", True)
        digest = lambda flm: print(hashlib.sha256(flm).hexdigest())
        if sys.argv[1] == "alone":
            digest(flm := transform(f))
            assert np.count_nonzero(flm) > 0.99 * 128**2
        else:
            import jax, torch
            digest(np.asarray(jax.jit(transform)(f)))
            digest(transform(f))
            torch.set_flush_denormal(True)
            digest(transform(f))
            assert not (torch.tensor(1e-30) * 1e-10).item(), "the caller's mode must be put back"
    """
    assert (
        run_script(script, "with others", JAX_PLATFORMS="cpu").split()
        == 3 * run_script(script, "alone").split()
    )
