"""Host arrays cross the bus once each way, and give what the CPU gives."""

import numpy as np
import pytest

import numbasht.healpy as hp
from numbasht._runtime import pipeline
from numbasht.healpy import _transforms
from tests.helpers.references import error, noise
from tests.runtime.test_pipeline import device  # noqa: F401

LMAX, NALM, NPIX = 2, 6, 12
CLS = np.outer([2, 1, 1, 0.5], np.ones(LMAX + 1))
# The function, and its input's number of fields and of entries.
CASES = {
    "map2alm": (lambda f, **how: hp.map2alm(f, iter=1, gal_cut=10, **how), 3, NPIX),
    "map2alm_spin": (lambda f, **how: hp.map2alm_spin(f, 0, **how), 2, NPIX),
    "anafast": (lambda f, **how: hp.anafast(f, alm=True, iter=0, **how), 3, NPIX),
    "smoothing": (lambda f, **how: hp.smoothing(np.where(f > 1, hp.UNSEEN, f), 0.5, iter=0, **how), 3, NPIX),
    "harmonic_ud_grade": (lambda f, **how: hp.harmonic_ud_grade(f, 2, fwhm_in=0.3, **how), 3, NPIX),
    "rotate_map_alms": (
        lambda f, **how: hp.Rotator(coord="GE").rotate_map_alms(f, nest=True, **how),
        3,
        NPIX,
    ),
    "alm2map": (lambda alm, **how: hp.alm2map(alm, 1, fwhm=0.5, **how), 3, NALM),
    "alm2map_spin": (lambda alm, **how: hp.alm2map_spin(alm, 1, 1, LMAX, **how), 2, NALM),
    "alm2map_der1": (lambda alm, **how: hp.alm2map_der1(alm, 1, **how), 1, NALM),
    "synfast": (
        lambda x, **how: hp.synfast(CLS, 1, new=True, rng=1, batch=x.shape[:-2], alm=True, **how),
        3,
        0,
    ),
    "synfast with a key": (
        lambda x, **how: hp.synfast(CLS, 1, new=True, rng=hp.Key(1), batch=x.shape[:-2], **how),
        3,
        0,
    ),
}


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(_transforms, "_SMALLEST_BYTES_TO_KEEP_ON_GPU", 1)
    monkeypatch.setattr(pipeline, "_PART_BYTES", 2 * 8 * 3 * NPIX)


def as_arrays(result):
    arrays = result if isinstance(result, tuple) else [result]
    return [np.where(np.asarray(each) == hp.UNSEEN, 9, each) for each in arrays]


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("name", CASES)
def test_only_results_come_down(device, rng, monkeypatch, name, batch):  # noqa: F811
    if name == "rotate_map_alms":
        pytest.importorskip("healpy")
    function, fields, size = CASES[name]
    values, down, to_host = (
        noise(rng, (*batch, fields, size), real=size == NPIX),
        [],
        pipeline.transfers.to_host,
    )
    expected = as_arrays(function(values, method="cpu"))
    monkeypatch.setattr(pipeline.transfers, "to_host", lambda *args: down.append(args[3]) or to_host(*args))
    results = as_arrays(function(values, method="cuda"))
    assert max(map(error, results, expected)) < 1e-14
    assert sum(down) == sum(each.nbytes for each in results)


def test_tensors_complex_maps_and_a_full_card(device, rng, monkeypatch):  # noqa: F811
    torch, f = pytest.importorskip("torch"), noise(rng, (3, NPIX))
    expected = hp.map2alm(f.real, iter=0, method="cpu")
    assert error(hp.map2alm(torch.tensor(f.real), iter=0, method="cuda").numpy(), expected) < 1e-14
    assert error(hp.map2alm(f.real + 1e-15j, iter=0, method="cuda"), expected) < 1e-14

    def refuse(device, nbytes):
        raise MemoryError

    monkeypatch.setattr(pipeline, "_allocate", refuse)
    assert error(hp.map2alm(f.real, iter=0, method="cuda"), expected) < 1e-14
