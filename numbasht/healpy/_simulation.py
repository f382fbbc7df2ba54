"""Gaussian random skies with given spectra: `synalm` and `synfast`.

At each degree, the spectra of n fields form an n x n covariance matrix. The coefficients are that matrix's
lower Cholesky factor times independent standard normal numbers.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from numbasht._arrays.conversion import check_same_unit
from numbasht._arrays.memory import is_cupy
from numbasht._arrays.namespace import Array, as_double, constant, device_of, namespace, narrowed_if, zeros
from numbasht._checks import Unsupported, has_complex_dtype
from numbasht._frameworks.dispatch import dispatch
from numbasht._frameworks.random import (
    Key,
    fill_with_normals,
    is_numpy_generator,
    key_numbers,
    normal_source,
)
from numbasht._memo import memoised
from numbasht._operators.base import INVERSE
from numbasht.healpy._coefficients import Triangle, requested
from numbasht.healpy._filters import beam_and_pixel_window, multiply_windows
from numbasht.healpy._inputs import alike, as_array, first_foreign, resized, truth, whole
from numbasht.healpy._transforms import (
    make_setting,
    new_fields,
    product,
    repeated,
    run_on_one_device,
    transform_fields,
)
from numbasht.kernels.arithmetic import integer_root

# An array [..., l] for each pair of fields.
ByPair = dict[tuple[int, int], Array]

# A drawn sky's spectra may miss the given ones by this share, which allows for rounded tables. A variance
# is measured against its own size, or against this share of its spectrum's peak if that is larger.
_SPECTRUM_TOLERANCE = 1e-3
_NEGLIGIBLE_POWER = 1e-7

# Spectra as covariance matrices


def by_diagonals(field_count: int) -> list[tuple[int, int]]:
    """List the pairs of fields in healpy's order of spectra. For T, E, B that is TT, EE, BB, TE, EB, TB."""
    return [(i, i + offset) for offset in range(field_count) for i in range(field_count - offset)]


def _cholesky(spectra: ByPair, field_count: int, degrees: int) -> Array:
    """Return the lower Cholesky factor ``[..., pair, l]``, with its pairs by diagonals.

    Libraries' routines refuse a singular matrix, such as that of a sky with no B. Here, as in healpy, a
    field with no variance of its own left gets a column of zeros.
    """
    example = next(iter(spectra.values()))
    xp = namespace(example)
    absent = zeros((*example.shape[:-1], degrees), example)
    pairs = by_diagonals(field_count)
    given = {pair: resized(spectra[pair], degrees) if pair in spectra else absent for pair in pairs}
    factor = ByPair()
    dropped = ByPair()  # This is the part of each spectrum that the columns of zeros leave out.
    with device_of(absent):
        for j in range(field_count):
            for i in range(j, field_count):
                remainder: Array = given[j, i] - sum(factor[k, i] * factor[k, j] for k in range(j))
                if i == j:
                    is_spent = remainder <= 0
                    pivot = xp.sqrt(xp.where(is_spent, 1, remainder))
                factor[j, i] = xp.where(is_spent, 0, remainder / pivot)
                dropped[j, i] = xp.where(is_spent, remainder, 0)

        variances = abs(xp.stack([given[j, j] for j in range(field_count)]))
        scales = xp.sqrt(variances + _NEGLIGIBLE_POWER * xp.amax(variances, -1, keepdims=True))
        misses = [abs(dropped[j, i]) > _SPECTRUM_TOLERANCE * scales[i] * scales[j] for j, i in pairs]
        is_impossible = xp.stack(misses, -2)
        if xp is np and is_impossible.any():
            raise _impossible_spectra(int(is_impossible.nonzero()[-1].min()), field_count)
        # JAX's and PyTorch's spectra may be traced or on a GPU, where they cannot be inspected.
        return xp.where(is_impossible, math.nan, xp.stack([factor[pair] for pair in pairs], -2))


def _impossible_spectra(degree: int, field_count: int) -> Exception:
    if field_count == 1:
        return Unsupported(
            f"cls must not be negative, as it is at l={degree}; to draw no power there, pass "
            "np.maximum(cls, 0)"
        )
    return Unsupported(
        f"cls must be the spectra of a possible sky, but at l={degree} a power is negative, or a cross "
        "spectrum is larger than its two powers allow. Check their order: new=True takes TT, EE, BB, TE, "
        "and new=False takes TT, TE, EE, BB"
    )


@memoised(4)
def _memoised_cholesky(
    spectra: tuple[tuple[tuple[int, int], bytes], ...], field_count: int, degrees: int
) -> Array:
    """Keep the last few factors, since simulations draw from the same spectra again and again."""
    return _cholesky({pair: np.frombuffer(values) for pair, values in spectra}, field_count, degrees)


class Covariance(NamedTuple):
    """A caller's spectra, once they are read."""

    spectra: ByPair  # for fields i <= j, in the caller's order; the pairs that are left out are zero
    fields: int  # how many there are
    lone: bool  # whether the caller gave one bare spectrum
    like: Array  # an array of the library and device that the spectra came in

    @property
    def first(self) -> Array:
        return next(iter(self.spectra.values()))

    def cholesky(self, degrees: int) -> Array:
        """Return the lower factor ``[..., pair, l]``, which later calls may share."""
        spectra = self.spectra
        if self.fields <= 3 and all(type(cl) is np.ndarray and cl.ndim == 1 for cl in spectra.values()):
            hashable = tuple((pair, cl.tobytes()) for pair, cl in spectra.items())
            return _memoised_cholesky(hashable, self.fields, degrees)
        return _cholesky(spectra, self.fields, degrees)


def _split_spectra(cls: Any) -> tuple[list[Array | None], bool]:
    """Return the spectra one by one, and whether `cls` is one bare spectrum."""
    if isinstance(cls, np.ndarray) and cls.dtype == object:
        cls = list(cls)
    if isinstance(cls, list | tuple) and any(row is None or not np.isscalar(row) for row in cls):
        check_same_unit("cls", cls)
        beside = first_foreign(cls)
        rows = [None if row is None else alike("cls", row, beside) for row in cls]
        if all(row is None or row.ndim == 1 for row in rows):
            return rows, False
    array = as_array("cls", cls)
    if array.ndim == 0:
        raise ValueError(f"cls must be a spectrum or a list of spectra; got {cls!r}")
    if array.ndim == 1:
        return [array], True
    return [array[..., row, :] for row in range(array.shape[-2])], False


def _cupy_to_host(cls: Any) -> Any:
    if isinstance(cls, list | tuple):
        return [_cupy_to_host(item) for item in cls]
    return cls.get() if is_cupy(cls) else cls


def read_covariance(cls: Any, by_diagonal: bool) -> Covariance:
    """Read the spectra of `synalm`, which come by diagonals of their matrix or by its rows."""
    like = first_foreign(cls)
    if is_cupy(like):
        # CuPy would take longer to launch the factor's dozens of operations than a small sky takes to draw.
        cls = _cupy_to_host(cls)
    rows, lone = _split_spectra(cls)
    field_count = 3 if len(rows) == 4 else (integer_root(8 * len(rows) + 1) - 1) // 2
    pairs = by_diagonals(field_count)[: len(rows)]  # Four spectra leave out EB and TB.
    if len(pairs) != len(rows):
        raise ValueError(f"cls must hold 4 spectra, or n (n + 1) / 2 for n fields; got {len(rows)}")
    labelled = zip(pairs if by_diagonal else sorted(pairs), rows, strict=True)
    spectra = {pair: as_double(row) for pair, row in labelled if row is not None and row.shape[-1]}
    if not spectra:
        raise ValueError("cls must hold a spectrum that is neither None nor empty; got none")
    if any(map(has_complex_dtype, spectra.values())):
        raise TypeError("cls must be real; got complex spectra")
    return Covariance(spectra, field_count, lone, next(iter(spectra.values())) if like is None else like)


def _with_window(factor: Array, field_count: int, window: Array | None) -> Array:
    """Return the Cholesky factor of the fields once each is multiplied by its window."""
    if window is None:
        return factor
    if len(window) > 1:
        with device_of(window):
            window = window[constant([row for _, row in by_diagonals(field_count)], window)]
    return multiply_windows(factor, window)


# Drawing


def _batch_shape(batch: Any) -> tuple[int, ...]:
    if batch is None:
        return ()
    sizes = batch if isinstance(batch, list | tuple) else (batch,)
    return tuple(whole("batch", size, 0) for size in sizes)


def _draw(
    covariance: Covariance,
    factor: Array,
    triangle: Triangle,
    rng: Any,
    batch: Any,
    single: bool,
    save_memory: bool = False,
) -> tuple[Array, Array, str]:
    """Draw the normal numbers, and return the `source`, `operand` and `storage` that `coloured` takes.

    With `save_memory`, NumPy draws straight into the array of the result, which is slower. A generator
    always draws in double precision, since in single it would give another sky.
    """
    shape = *_batch_shape(batch), *covariance.first.shape[:-1]
    factor = narrowed_if(single, factor)
    if isinstance(rng, Key):
        factors = repeated(factor, (*shape, factor.shape[-2]))
        return alike("cls", factors, covariance.like), narrowed_if(single, key_numbers(rng, shape)), "key"
    if factor.ndim > 2:
        factor = repeated(factor, (*shape, factor.shape[-2]))
    rows = *shape, covariance.fields
    if save_memory and is_numpy_generator(rng) and namespace(covariance.like) is np:
        normals = new_fields(factor, (*rows, triangle.size), np.dtype(complex))
        fill_with_normals(normals, rng)
        return normals, factor, "complex"
    # healpy draws field by field: first all the real parts, and then all the imaginary parts.
    normals = normal_source(rng)((*rows, 2, triangle.size)).reshape(*rows, 2 * triangle.size)
    normals = narrowed_if(single, normals)
    if namespace(normals) is np:
        normals = alike("rng", normals, covariance.like)
    if namespace(factor) is not np:
        factor = alike("cls", factor, normals)
    return normals, factor, "planar"


def coloured(
    source: Array, operand: Array, triangle: Triangle, field_count: int, storage: str, single: bool
) -> Array:
    """Multiply normal numbers by a lower Cholesky factor, on the device of `source`.

    `storage` says what the two arrays are:

    - "planar": `source` has each field's real parts and then its imaginary parts. `operand` is the factor.
    - "complex": the same with complex numbers, which the result overwrites.
    - "key": `source` is the factor, and `operand` is a `Key`'s numbers, from which the kernel draws.
    """
    factor = source if storage == "key" else operand
    in_place = storage == "complex"
    call = product(
        triangle,
        single,
        given="matrix" if storage == "key" else "right",
        wanted="left",
        weights="noise",
        fields=field_count,
        pairs=factor.shape[-2],
        degrees=triangle.lmax + 1,
        complex_matrix=has_complex_dtype(factor),
        storage=storage,
        in_place=in_place,
    )
    return dispatch(call, source, operand, into=source if in_place else None)


def synalm(
    cls: Any,
    lmax: int | None = None,
    mmax: int | None = None,
    new: bool = False,
    verbose: bool = True,
    *,
    rng: Any = None,
    batch: int | tuple[int, ...] | None = None,
) -> Any:
    """Draw the coefficients of Gaussian fields with the given spectra.

    Parameters
    ----------
    cls : array or list of arrays
        One spectrum, ``n (n + 1) / 2`` for n fields, or four for T, E, B with no EB or TB. None stands for
        zeros, as does whatever is past a spectrum's end. A batch ``(..., spectra, degrees)`` gives one
        realisation for each. Spectra that no sky can have, such as negative ones, are a ValueError, or give
        NaN if they are JAX's or PyTorch's.
    lmax, mmax : int, optional
        By default the longest spectrum's last degree, and all orders.
    new : bool
        True takes spectra by diagonals, as `anafast` returns them: TT, EE, BB, TE, EB, TB. False takes
        them by rows: TT, TE, TB, EE, EB, BB.
    verbose
        Accepted for healpy's sake, with no effect.
    rng : optional
        A seed, a `Key`, a NumPy, CuPy or PyTorch generator, or a JAX key. The default is NumPy's global
        state, so that after ``np.random.seed`` the realisation is healpy's. Under ``jit``, ``vmap`` or
        ``export`` it must be that framework's key or generator, or a fixed seed or `Key`.
    batch : int or tuple of ints, optional
        The shape of a batch of realisations.

    Returns
    -------
    complex128 array
        ``(..., fields, nalm)``, or ``(nalm,)`` for one 1-D spectrum outside a batch. It belongs to the
        library and device of `rng`, or if that is NumPy's or a `Key`, to those of `cls`.

    Examples
    --------
    >>> import numpy as np, numbasht.healpy as hp
    >>> hp.synalm(np.ones(9), rng=0).shape, hp.synalm(np.ones(9), rng=0, batch=5).shape
    ((45,), (5, 1, 45))
    """
    covariance = read_covariance(cls, truth("new", new))
    longest = max(spectrum.shape[-1] for spectrum in covariance.spectra.values())
    triangle = requested(lmax, mmax, longest - 1)
    factor = covariance.cholesky(triangle.lmax + 1)
    source, operand, storage = _draw(covariance, factor, triangle, rng, batch, single=False, save_memory=True)
    alms = coloured(source, operand, triangle, covariance.fields, storage, single=False)
    return alms[0] if covariance.lone and alms.ndim == 2 else alms


def synfast(
    cls: Any,
    nside: int,
    lmax: int | None = None,
    mmax: int | None = None,
    alm: bool = False,
    pol: bool = True,
    pixwin: Any = False,
    fwhm: float = 0.0,
    sigma: float | None = None,
    new: bool = False,
    verbose: bool = True,
    *,
    rng: Any = None,
    batch: int | tuple[int, ...] | None = None,
    nest: bool = False,
    method: str = "auto",
    precision: str = "double",
) -> Any:
    """Draw Gaussian maps with the given spectra: `synalm` and `alm2map`, with their parameters.

    By default `lmax` is the first spectrum's last degree, or ``3 * nside - 1`` if that is lower.

    Returns
    -------
    maps : float64 array
        ``(..., fields, npix)``, or ``(npix,)`` for one 1-D spectrum outside a batch.
    alms : complex128 array
        Only with ``alm=True``. They include the beam and the pixel window.

    Examples
    --------
    >>> import numpy as np, numbasht.healpy as hp
    >>> hp.synfast(np.ones((4, 17)), 8, new=True, rng=0, batch=10).shape
    (10, 3, 768)
    """
    covariance = read_covariance(cls, truth("new", new))
    field_count = covariance.fields
    returns_alms = truth("alm", alm)
    pol = truth("pol", pol)
    if pol and field_count not in (1, 3):
        raise ValueError(f"cls must be of 1 field or of 3, unless pol=False; got {field_count} fields")
    polarised = pol and field_count == 3
    nside = whole("nside", nside, 1)
    triangle = requested(lmax, mmax, min(covariance.first.shape[-1], 3 * nside) - 1)
    setting = make_setting(nside, triangle, nest, method, precision)

    # The window goes into the factor, which is far smaller than the coefficients.
    result_follows_cls = isinstance(rng, Key) or is_numpy_generator(rng)
    beside = covariance.like if result_follows_cls else first_foreign(pixwin)
    window = beam_and_pixel_window(setting, field_count, polarised, pixwin, fwhm, sigma, beside)
    factor = _with_window(covariance.cholesky(triangle.lmax + 1), field_count, window)
    source, operand, storage = _draw(covariance, factor, triangle, rng, batch, setting.single)

    def synthesise(source: Array, operand: Array) -> list[Array]:
        alms = coloured(source, operand, triangle, field_count, storage, setting.single)
        maps = transform_fields(setting, INVERSE, alms, polarised)
        return [maps, alms] if returns_alms else [maps]

    results = run_on_one_device(setting, synthesise, source, operand)
    results = [result[0] if covariance.lone and result.ndim == 2 else result for result in results]
    return tuple(results) if returns_alms else results[0]
