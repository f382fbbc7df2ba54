"""Rotation of coefficients by Euler angles: three turns about z, with a quarter turn about y between each.

A turn about z is a phase. A quarter turn multiplies each degree l by Δ_km = d^l_km(π/2), which is never
stored. With W_j = (j-1)!! / j!! and s_m² = W_(l-m) W_(l+m), row k is Δ_km = (-1)^(l-m) s_m q_m, where

    q_(m-1) = 2 k s_m² q_m - q_(m+1)

Downwards this is stable, and it may start from any positive value where the row is still negligible. So
nothing needs rescaling on the way, and the row's known value or slope at m = 0 normalises it at the end.
The kernels leave out the sign (-1)^(l-m). That makes their quarter turn Q its own inverse and adjoint, and
with Z(a) = exp(-ima), the rotation by (α, β, γ) is Z(α + π/2) Q Z(β) Q Z(γ - π/2).

A *channel* is a real field, and a complex field is two. Its *terms* are s_m a_lm for m >= 0, halved at
m = 0, in the order complex [channel, l (l + 1) / 2 + m]. As Δ_k,-m = (-1)^(l+k) Δ_km, a row takes a term's
real part where l + k + m is even, and its imaginary part elsewhere.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from numbasht._compiler.language import (
    Complexes,
    Longs,
    Reals,
    advance,
    conj,
    inline,
    load,
    scaled,
    store,
    times_i,
)
from numbasht.kernels.angles import TICKS, exact_angle, phase_of, rounded_ticks
from numbasht.kernels.arithmetic import alternating
from numbasht.kernels.arrays import Numbers, Operand, read_complex, read_real, write_complex

# Up to 128 rows may share a starting order. The last of them then grows by less than SEED**-2.
SEED = 2.0**-200
# Single precision starts from 1 instead, and divides by this, which two steps cannot outgrow.
_CEILING = 1024.0
TURNS = 3


class Turns(NamedTuple):
    """[field, turn]: the angles about z, in the order in which they act, as the parts of an `exact_angle`."""

    ticks: Longs
    rests: Reals


class Reduction(NamedTuple):
    euler: Operand  # [3, 2]: α, β and γ, each as the sum of two numbers
    turns: Turns
    backwards: int


class Terms(NamedTuple):
    values: Complexes
    ratios: Reals  # W_j for j < 2 L
    L: int


class Conversion(NamedTuple):
    """Between a caller's coefficients and terms."""

    flm: Numbers
    terms: Terms
    turns: Turns  # the first is on the way to terms
    packed: int  # healpy's order, for a real field
    plain: int  # see `packing.py`


class QuarterTurn(NamedTuple):
    """From terms to terms, with a turn about z afterwards."""

    source: Terms
    target: Terms
    turns: Turns
    turn: int
    signs: int  # channels for each field
    channels: int


@inline
def _euler_angle(args: Reduction, turn: int, field: int) -> tuple[float, float, int]:
    """Its two numbers, and the right angles that go with it."""
    which = turn if args.backwards else TURNS - 1 - turn
    numbers, at = args.euler.numbers, field * args.euler.stride + 2 * which
    return read_real(numbers, at), read_real(numbers, at + 1), 1 - which


@inline
def _store_turn(args: Reduction, at: int, ticks: int, rest: float) -> None:
    args.turns.ticks[at] = -ticks if args.backwards else ticks
    args.turns.rests[at] = -rest if args.backwards else rest


@inline
def reduce_angles(args: Reduction, turn: int, _row: int, field: int) -> None:
    high, low, right_angles = _euler_angle(args, turn, field)
    angle = exact_angle(high, low, right_angles)
    _store_turn(args, TURNS * field + turn, int(angle.real), angle.imag)


@inline
def round_angles(args: Reduction, turn: int, _row: int, field: int) -> None:
    """For single precision, whose caller has taken the whole turns out."""
    high, low, right_angles = _euler_angle(args, turn, field)
    _store_turn(args, TURNS * field + turn, rounded_ticks(high, low) + right_angles * (TICKS >> 1), 0.0)


@inline
def phase(turns: Turns, at: int, m: int) -> complex:
    return phase_of(turns.ticks[at], turns.rests[at], m)


@inline
def degree_of(terms: Terms, channel: int, l: int) -> Complexes:
    return advance(terms.values, (channel * terms.L * (terms.L + 1) + l * (l + 1)) >> 1)


@inline
def scale_squared(terms: Terms, l: int, m: int) -> float:
    return terms.ratios[l - m] * terms.ratios[l + m]


@inline
def turning_point(l: int, k: int) -> float:
    """The order down to which row k grows."""
    return math.sqrt((l - k) * (l + k) + l + 0.25)


@inline
def shrinkage(q: float) -> float:
    """The factor for a growing row and its sums, in single precision."""
    return 1 / _CEILING if abs(q) > _CEILING else 1.0


@inline
def starting_order(l: int, k: int) -> int:
    """Where rows from k on are below 1e-18, or else l. It has the parity of l."""
    edge = turning_point(l, k)
    skirt = 4.0 + 13.0 * (k * k / edge) ** (1 / 3)
    return l - (max(l - int(edge + skirt), 0) & ~1)


@inline
def finish_row(
    args: QuarterTurn, channel: int, l: int, k: int, q: tuple[float, float], sums: tuple[float, float]
) -> None:
    """Store row k's term, after pairs of steps from the starting order for as long as m > 0.

    `q` holds the last two values, the latest second, and `sums` those over even and over odd l + m.
    """
    centre, beside = q if l & 1 else (q[1], q[0])
    even, odd = sums
    if (l | k) & 1 == 0:
        even += centre * load(degree_of(args.source, channel, l), 0).real
    scale = args.source.ratios[l]
    if (l + k) & 1:
        factor = scale / abs(beside - k * scale * scale * centre)
    else:
        factor = scale_squared(args.source, l, k) / abs(scale * centre)
    turn = phase(args.turns, TURNS * (channel >> (args.signs - 1)) + args.turn, k)
    term = scaled(complex(odd, even) if k & 1 else complex(even, odd), 2.0 * factor) * turn
    store(degree_of(args.target, channel, l), k, term if k else complex(0.5 * term.real, 0.0))


@inline
def _position(args: Conversion, m: int, l: int, field: int) -> int:
    L = args.terms.L
    if args.packed:
        return ((field * L * (L + 1) + m * (2 * L - 1 - m)) >> 1) + l
    return (field * L + l) * (2 * L - 1) + L - 1 + m


@inline
def _term_scale(args: Conversion, l: int, m: int) -> float:
    return math.sqrt(scale_squared(args.terms, l, m)) * (
        0.5 if m == 0 or (args.plain and args.packed) else 1.0
    )


@inline
def to_terms(args: Conversion, m: int, l: int, field: int) -> None:
    if m > l:
        return
    terms, at = args.terms, _position(args, m, l, field)
    factor, plus = (
        scaled(phase(args.turns, TURNS * field, m), _term_scale(args, l, m)),
        read_complex(args.flm, at),
    )
    if args.packed:
        store(degree_of(terms, field, l), m, (plus if m else complex(plus.real, 0.0)) * factor)
    else:
        mirror = scaled(conj(read_complex(args.flm, at - 2 * m)), alternating(m))
        store(degree_of(terms, 2 * field, l), m, scaled(plus + mirror, 0.5) * factor)
        store(degree_of(terms, 2 * field + 1, l), m, scaled(times_i(mirror - plus), 0.5) * factor)


@inline
def from_terms(args: Conversion, m: int, l: int, field: int) -> None:
    """It also writes the zeros of the 2d layout."""
    terms, at, real, imaginary = args.terms, _position(args, m, l, field), 0j, 0j
    if m <= l:
        factor = 1.0 / _term_scale(args, l, m)
        if args.packed:
            write_complex(args.flm, at, scaled(load(degree_of(terms, field, l), m), factor))
        else:
            real = scaled(load(degree_of(terms, 2 * field, l), m), factor)
            imaginary = scaled(load(degree_of(terms, 2 * field + 1, l), m), factor)
    if not args.packed:
        write_complex(args.flm, at - 2 * m, scaled(conj(real - times_i(imaginary)), alternating(m)))
        write_complex(args.flm, at, real + times_i(imaginary))
