"""What a Wigner transform adds to the spin transforms of its slices: a scaling, and the sums over γ.

Slice n is a field of spin -n. A real signal has only the slices n >= 0, as the others mirror them.
"""

from __future__ import annotations

from typing import NamedTuple

from numbasht._compiler.language import Complexes, Reals, conj, divide, inline, load, scaled, store, times_i
from numbasht.kernels.arithmetic import alternating
from numbasht.kernels.arrays import Numbers, read_complex, read_real, seen_part, write_complex, write_real


class Slices(NamedTuple):
    values: Complexes  # [signal, slice, entry]
    size: int  # of one slice
    N: int
    real: int


class Scaling(NamedTuple):
    flmn: Numbers
    slices: Slices
    scales: Reals  # [l]
    L: int
    plain: int  # see `packing.py`; here it is half of a real signal's coefficients that stand for two


class GammaSums(NamedTuple):
    f: Numbers
    slices: Slices
    roots: Complexes  # exp(2πi j / (2N - 1))
    skip_unseen: int


@inline
def _slice_start(slices: Slices, signal: int, n: int) -> int:
    N = slices.N
    return (signal * N + n if slices.real else signal * (2 * N - 1) + N - 1 + n) * slices.size


@inline
def _leader(args: Scaling, entry: int, n: int) -> tuple[int, int, int]:
    """An entry's degree and order, and the entry that a real signal's mirrors, or -1 if it is its own."""
    l, column = divide(entry, 2 * args.L - 1)
    m = column - (args.L - 1)
    return l, m, entry - 2 * m if args.slices.real and (n < 0 or (n == 0 and m < 0)) else -1


@inline
def _signed_scaled(args: Scaling, value: complex, l: int, m: int, n: int, mirrored: bool) -> complex:
    if mirrored:
        return scaled(conj(value), alternating(m) * args.scales[l])
    if args.slices.real and m == 0 and n == 0:
        value = complex(value.real, 0.0)
    return scaled(value, alternating(n) * args.scales[l])


@inline
def to_slices(args: Scaling, entry: int, _row: int, layer: int) -> None:
    """A layer is one of the slices held."""
    slices, N = args.slices, args.slices.N
    signal, held = divide(layer, N if slices.real else 2 * N - 1)
    n = held if slices.real else held - (N - 1)
    l, m, leader = _leader(args, entry, n)
    centre = (signal * (2 * N - 1) + N - 1) * slices.size
    value = read_complex(args.flmn, centre + n * slices.size + (entry if leader < 0 else leader))
    if args.plain and slices.real:
        mirror = read_complex(args.flmn, centre - n * slices.size + (entry - 2 * m if leader < 0 else entry))
        value = scaled(value + scaled(conj(mirror), alternating(m + n)), 0.5)
    store(slices.values, layer * slices.size + entry, _signed_scaled(args, value, l, m, n, leader >= 0))


@inline
def from_slices(args: Scaling, entry: int, _row: int, layer: int) -> None:
    """The adjoint of `to_slices`. A layer is one of the 2N - 1 slices of the result."""
    slices = args.slices
    signal, index = divide(layer, 2 * slices.N - 1)
    n = index - (slices.N - 1)
    l, m, leader = _leader(args, entry, n)
    at = _slice_start(slices, signal, n) + entry if leader < 0 else _slice_start(slices, signal, -n) + leader
    value = _signed_scaled(args, load(slices.values, at), l, m, n, leader >= 0)
    if args.plain and slices.real and (m or n):
        value = value + value if leader < 0 else 0j
    write_complex(args.flmn, layer * slices.size + entry, value)


@inline
def _read_slices(args: GammaSums, signal: int, n: int, pixel: int) -> tuple[complex, complex]:
    slices = args.slices
    plus = load(slices.values, _slice_start(slices, signal, n) + pixel)
    return plus, conj(plus) if slices.real else load(slices.values, _slice_start(slices, signal, -n) + pixel)


@inline
def _sample_index(args: GammaSums, signal: int, g: int, pixel: int) -> int:
    count = 2 * args.slices.N - 1
    return (signal * count + (g if g >= 0 else g + count)) * args.slices.size + pixel


@inline
def _read_sample(args: GammaSums, at: int) -> complex:
    value = complex(read_real(args.f, at), 0.0) if args.slices.real else read_complex(args.f, at)
    return complex(seen_part(value.real), seen_part(value.imag)) if args.skip_unseen else value


@inline
def _read_samples(args: GammaSums, signal: int, g: int, pixel: int) -> tuple[complex, complex]:
    here, opposite = _sample_index(args, signal, g, pixel), _sample_index(args, signal, -g, pixel)
    return _read_sample(args, here), _read_sample(args, opposite)


@inline
def _fourier_sums(args: GammaSums, adjoint: bool, signal: int, j: int, pixel: int) -> tuple[complex, complex]:
    """The sums of x_i exp(2πi ij / (2N - 1)) over all i, for j and for -j.

    A direct sum costs N² for each pixel. So do the sweeps of N spins, and an FFT would not be noticed.
    """
    N, root_index, sines = args.slices.N, 0, 0j
    cosines = (_read_samples(args, signal, 0, pixel) if adjoint else _read_slices(args, signal, 0, pixel))[0]
    for i in range(1, N):
        plus, minus = (
            _read_samples(args, signal, i, pixel) if adjoint else _read_slices(args, signal, i, pixel)
        )
        root_index += j if root_index + j < 2 * N - 1 else j - (2 * N - 1)
        root = load(args.roots, root_index)
        cosines += scaled(plus + minus, root.real)
        sines += scaled(plus - minus, root.imag)
    return cosines + times_i(sines), cosines - times_i(sines)


@inline
def synthesise_gamma(args: GammaSums, pixel: int, g: int, signal: int) -> None:
    """The samples at γ_g and -γ_g."""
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
    """The adjoint of `synthesise_gamma`: the slices n and -n."""
    slices = args.slices
    minus, plus = _fourier_sums(args, True, signal, n, pixel)
    if not slices.real:
        store(slices.values, _slice_start(slices, signal, -n) + pixel, minus)
    store(slices.values, _slice_start(slices, signal, n) + pixel, plus)
