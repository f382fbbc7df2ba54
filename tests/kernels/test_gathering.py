"""The kernel that reads any strided array of numbers: compiled for the CPU, emulated, and on a GPU."""

import numpy as np
import pytest

import numbasht
from numbasht._arrays.memory import BFLOAT16, View, host_view
from numbasht._geometry.problem import Space
from numbasht._runtime.strided import gatherer, may_overlap
from tests.helpers.references import noise


@pytest.fixture
def backend(any_method):
    return numbasht.Plan(1, method=any_method)._tables.backend


def gathered(backend, base, array=None, is_complex=True, first=0, **changes):
    """`array`, a view of `base`, from its row `first` on."""
    array = base if array is None else array
    result = np.empty(array.shape, complex if is_complex else float).reshape(-1, array.shape[-1])[first:]
    with backend.exclusive(backend.host_stream):
        source, target = backend.upload(base), backend.allocate(result.nbytes)
        address = source.address + array.ctypes.data - base.ctypes.data
        view = host_view(array)._replace(address=address, **changes)
        gather = gatherer(backend, Space("f", array.shape[-1:], is_complex), view)
        gather(target, first, len(result), backend.host_stream)
        backend.copy_out(result.ctypes.data, target, result.nbytes, backend.host_stream)
    return result.ravel()


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"])
def test_integers(backend, rng, dtype):
    limits = np.iinfo(dtype)
    values = rng.integers(limits.min, limits.max, 40, dtype, endpoint=True)
    values[:5] = limits.min, limits.max, 0, 1, max(limits.min, -1)
    rtol = 2.3e-16 if dtype == "u8" else 0  # its top byte is added to the rest after rounding
    np.testing.assert_allclose(gathered(backend, values), values.astype(float), rtol=rtol)


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("dtype", ["?", "f4", "f8", "c8", "c16"])
def test_other_numbers(backend, rng, dtype, is_complex):
    values = noise(rng, 9, real=dtype[0] != "c").astype(dtype)
    values[:3] = 0, np.inf, np.nan
    expected = values if is_complex else values.real
    np.testing.assert_array_equal(gathered(backend, values, is_complex=is_complex), expected)


def test_short_floats_of_every_exponent(backend):
    every = np.arange(1 << 16, dtype=np.uint16)
    bits = every if backend.name == "cpu" else np.concatenate([every[::127], every[::128]])
    with np.errstate(invalid="ignore"):
        halves, brains = bits.view("f2").astype(float), (bits.astype("u4") << 16).view("f4").astype(float)
    np.testing.assert_array_equal(gathered(backend, bits.view("f2"), is_complex=False), halves)
    np.testing.assert_array_equal(gathered(backend, bits, is_complex=False, dtype=BFLOAT16), brains)


@pytest.mark.parametrize("dtype", ["c16", "c8", "i2"])
@pytest.mark.parametrize(
    "view",
    [
        lambda a: a.T,
        lambda a: a[::-1, 1:, ::-2],
        lambda a: a[:, None, :1, ::3],
        lambda a: a.transpose(1, 0, 2)[1:],
        lambda a: a.real,
        lambda a: np.broadcast_to(a[:, :1, :1], (2, 3, 4, 5)),
        lambda a: np.lib.stride_tricks.sliding_window_view(a[0], 3, axis=1),
        lambda a: np.lib.stride_tricks.as_strided(a, (2,) * 8, a.itemsize * np.arange(3, 11)),
    ],
)
def test_views_from_any_row_on(backend, rng, view, dtype):
    base = (100 * noise(rng, (3, 4, 5), real=dtype[0] != "c")).astype(dtype)
    array = view(base)
    np.testing.assert_array_equal(gathered(backend, base, array, first=1), array.ravel()[array.shape[-1] :])


@pytest.mark.parametrize("negated", [False, True])
@pytest.mark.parametrize("conjugated", [False, True])
def test_lazy_signs(backend, rng, negated, conjugated):
    values = noise(rng, 5)
    expected = (-1) ** negated * (values.conj() if conjugated else values)
    np.testing.assert_array_equal(gathered(backend, values, negated=negated, conjugated=conjugated), expected)


@pytest.mark.parametrize(
    ("view", "kind", "message"),
    [
        (View(64, (2,), np.dtype(">f8"), None), TypeError, "native byte order"),
        (View(64, (2,), np.dtype("V2"), None), TypeError, "got dtype"),
        (View(64, (2,), np.dtype("M8[s]"), None), TypeError, "got dtype"),
        (View(68, (2,), np.dtype("f8"), None), ValueError, "aligned to 8"),
        (View(64, (2,), np.dtype("f8"), (12,)), ValueError, "aligned to 8"),
        (View(64, (2,) * 9, np.dtype("u1"), tuple(range(3, 12))), ValueError, "at most 8"),
    ],
)
def test_what_it_cannot_read_is_refused(view, kind, message):
    with pytest.raises(kind, match=message):
        gatherer(None, Space("f", (2,), False), view)


def test_overlap_is_judged_as_numpy_does():
    base = np.empty(12)
    views = [base[:6], base[6:], base[5:7], base[5::-1], base[:5:-2], base[3:3], base.reshape(3, 4)[:2].T]
    for first in views:
        for second in views:
            assert may_overlap(host_view(first), host_view(second)) == np.may_share_memory(first, second)
