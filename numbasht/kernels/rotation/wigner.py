"""The element kernels that make spin transforms into a Wigner transform: a scaling, and the sums over γ.

A signal on the rotation group is a Fourier series in its third Euler angle, γ. The term of frequency n is
*slice* n, which is a field of spin -n on the sphere. A real signal needs only the slices n >= 0, as the
others are their mirror images.
"""

from __future__ import annotations

from typing import NamedTuple

from numbasht._compiler.language import Complexes, Reals, conj, divide, inline, load, scaled, store, times_i
from numbasht.kernels.arithmetic import alternating
from numbasht.kernels.arrays import Numbers, read_complex, read_real, seen_part, write_complex, write_real


class Slices(NamedTuple):
    """The coefficients or the maps of the slices: N of them for a real signal, and otherwise 2 N - 1."""

    values: Complexes  # [signal, slice, size]
    size: int
    N: int
    real: int


class Scaling(NamedTuple):
    flmn: Numbers  # complex [signal, 2 N - 1, L, 2 L - 1]: the caller's
    slices: Slices  # of coefficients
    scales: Reals  # [l]
    L: int
    plain: int  # as in `sweeps/packing.py`; here half of a real signal's coefficients stand for two


class GammaSums(NamedTuple):
    f: Numbers  # [signal, 2 N - 1, pixel]: the caller's samples
    slices: Slices  # of maps
    roots: Complexes  # [j]: exp(2πi j / (2 N - 1))
    skip_unseen: int


@inline
def _slice_start(slices: Slices, signal: int, n: int) -> int:
    N = slices.N
    return (signal * N + n if slices.real else signal * (2 * N - 1) + N - 1 + n) * slices.size


@inline
def _locate_entry(args: Scaling, entry: int, n: int) -> tuple[int, int, int]:
    """Return an entry's degree and order, and the entry of slice -n whose mirror image it is, or -1.

    In a real signal, the entries with n < 0, or with n = 0 and m < 0, are mirror images.
    """
    l, column = divide(entry, 2 * args.L - 1)
    m = column - (args.L - 1)
    return l, m, entry - 2 * m if args.slices.real and (n < 0 or (n == 0 and m < 0)) else -1


@inline
def _scale_entry(args: Scaling, value: complex, l: int, m: int, n: int, mirrored: bool) -> complex:
    """Apply the degree's scale and the slice's sign. With `mirrored`, `value` is that of (-m, -n)."""
    if mirrored:
        return scaled(conj(value), alternating(m) * args.scales[l])
    if args.slices.real and m == 0 and n == 0:
        value = complex(value.real, 0.0)
    return scaled(value, alternating(n) * args.scales[l])


@inline
def to_slices(args: Scaling, entry: int, _row: int, layer: int) -> None:
    """Copy one of the caller's coefficients to its slice. `layer` counts the slices of all the signals."""
    slices = args.slices
    N = slices.N
    signal, slice_number = divide(layer, N if slices.real else 2 * N - 1)
    n = slice_number if slices.real else slice_number - (N - 1)
    l, m, original = _locate_entry(args, entry, n)
    slice_zero = (signal * (2 * N - 1) + N - 1) * slices.size
    value = read_complex(args.flmn, slice_zero + n * slices.size + (entry if original < 0 else original))
    if args.plain and slices.real:
        opposite_slice = slice_zero - n * slices.size
        mirror = read_complex(args.flmn, opposite_slice + (entry - 2 * m if original < 0 else entry))
        value = scaled(value + scaled(conj(mirror), alternating(m + n)), 0.5)
    store(slices.values, layer * slices.size + entry, _scale_entry(args, value, l, m, n, original >= 0))


@inline
def from_slices(args: Scaling, entry: int, _row: int, layer: int) -> None:
    """Apply the adjoint of `to_slices`. Here `layer` counts 2 N - 1 slices even for a real signal."""
    slices = args.slices
    signal, slice_number = divide(layer, 2 * slices.N - 1)
    n = slice_number - (slices.N - 1)
    l, m, original = _locate_entry(args, entry, n)
    if original < 0:
        index = _slice_start(slices, signal, n) + entry
    else:
        index = _slice_start(slices, signal, -n) + original
    value = _scale_entry(args, load(slices.values, index), l, m, n, original >= 0)
    if args.plain and slices.real and (m or n):
        value = value + value if original < 0 else 0j
    write_complex(args.flmn, layer * slices.size + entry, value)


@inline
def _sample_index(args: GammaSums, signal: int, g: int, pixel: int) -> int:
    """Return the index of a sample at γ = 2π g / (2 N - 1), where g may be negative."""
    count = 2 * args.slices.N - 1
    return (signal * count + (g if g >= 0 else g + count)) * args.slices.size + pixel


@inline
def _read_sample(args: GammaSums, index: int) -> complex:
    value = complex(read_real(args.f, index), 0.0) if args.slices.real else read_complex(args.f, index)
    return complex(seen_part(value.real), seen_part(value.imag)) if args.skip_unseen else value


@inline
def _read_terms(args: GammaSums, adjoint: bool, signal: int, k: int, pixel: int) -> tuple[complex, complex]:
    """Return a pixel's values in the slices k and -k, or for the adjoint, its samples k and -k."""
    if adjoint:
        here, opposite = _sample_index(args, signal, k, pixel), _sample_index(args, signal, -k, pixel)
        return _read_sample(args, here), _read_sample(args, opposite)
    slices = args.slices
    plus = load(slices.values, _slice_start(slices, signal, k) + pixel)
    return plus, conj(plus) if slices.real else load(slices.values, _slice_start(slices, signal, -k) + pixel)


@inline
def _fourier_sums(args: GammaSums, adjoint: bool, signal: int, j: int, pixel: int) -> tuple[complex, complex]:
    """Return the sums of x_k exp(2πi jk / (2 N - 1)) over a pixel's terms, for j and for -j.

    Direct sums cost N² for each pixel. So do the sweeps of N spins, so an FFT would gain little.
    """
    N = args.slices.N
    root_index = 0
    sines = 0j
    cosines = _read_terms(args, adjoint, signal, 0, pixel)[0]
    for k in range(1, N):
        plus, minus = _read_terms(args, adjoint, signal, k, pixel)
        root_index += j if root_index + j < 2 * N - 1 else j - (2 * N - 1)
        root = load(args.roots, root_index)
        cosines += scaled(plus + minus, root.real)
        sines += scaled(plus - minus, root.imag)
    return cosines + times_i(sines), cosines - times_i(sines)


@inline
def synthesise_gamma(args: GammaSums, pixel: int, g: int, signal: int) -> None:
    """Write a pixel's samples g and -g, from its slices."""
    plus, minus = _fourier_sums(args, False, signal, g, pixel)
    here, opposite = _sample_index(args, signal, g, pixel), _sample_index(args, signal, -g, pixel)
    if args.slices.real:
        write_real(args.f, opposite, minus.real)
        write_real(args.f, here, plus.real)
    else:
        write_complex(args.f, opposite, minus)
        write_complex(args.f, here, plus)


@inline
def analyse_gamma(args: GammaSums, pixel: int, n: int, signal: int) -> None:
    """Write a pixel's slices n and -n, from its samples. This is the adjoint of `synthesise_gamma`."""
    slices = args.slices
    minus, plus = _fourier_sums(args, True, signal, n, pixel)
    if not slices.real:
        store(slices.values, _slice_start(slices, signal, -n) + pixel, minus)
    store(slices.values, _slice_start(slices, signal, n) + pixel, plus)
