"""Angular power spectra of real fields, from coefficients in the packed layout."""

from __future__ import annotations

from typing import NamedTuple

from numbasht.kernels.language import Complexes, Doubles, Longs, inline, load


class CrossSpectra(NamedTuple):
    first: Complexes  # [set, field, coefficient]
    second: Complexes
    pairs: Longs  # [spectrum, 2]: a field of `first` and one of `second`
    spectra: Doubles  # [set, spectrum, degree]
    fields: int
    size: int  # of one field
    L: int
    mmax: int
    spectrum_count: int
    degrees: int


@inline
def cross_spectrum(args: CrossSpectra, l: int, spectrum: int, layer: int) -> None:
    """Neighbouring degrees read neighbouring coefficients, one order after another."""
    first = (layer * args.fields + args.pairs[2 * spectrum]) * args.size + l
    second = (layer * args.fields + args.pairs[2 * spectrum + 1]) * args.size + l
    total, origin = 0.5 * load(args.first, first).real * load(args.second, second).real, 0
    for m in range(1, min(l, args.mmax) + 1):
        origin += args.L - m
        a, b = load(args.first, first + origin), load(args.second, second + origin)
        total += a.real * b.real + a.imag * b.imag
    args.spectra[(layer * args.spectrum_count + spectrum) * args.degrees + l] = total / (l + 0.5)
