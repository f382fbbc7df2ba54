"""The arguments and mathematics of a rotation that both devices share. docs/mathematics.md derives them.

A rotation by π/2 about y multiplies each degree l by the matrix Δ_km = d^l_km(π/2), which is never stored.
With W_j = (j-1)!! / j!! and s_m² = W_(l-m) W_(l+m), its row k is Δ_km = (-1)^(l-m) s_m q_m, where

    q_(m-1) = 2 k s_m² q_m - q_(m+1)

Downwards this recurrence is stable, and it may start from any positive value where the row is still
negligible. The row's known value or slope at m = 0 normalises it at the end. The kernels leave out the sign
(-1)^(l-m), which makes their matrix Q its own inverse and adjoint. With Z(a) = exp(-ima) for a rotation about
z, the rotation by the Euler angles (α, β, γ) is Z(α + π/2) Q Z(β) Q Z(γ - π/2).

The kernels work on *channels*, which are real fields; a complex field is two. A channel is stored as its
*scaled coefficients* s_m a_lm for m >= 0, halved at m = 0. As Δ_k,-m = (-1)^(l+k) Δ_km, the orders m and -m
together give row k the real part of one of those where l + k + m is even, and its imaginary part elsewhere.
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
from numbasht.kernels.angles import UNITS_IN_PI, exact_angle, phase_of, rounded_angle
from numbasht.kernels.arithmetic import alternating
from numbasht.kernels.arrays import Numbers, Operand, read_complex, read_real, write_complex

ANGLES = 3
# The recurrence starts from this. Up to 128 rows may share a starting order, and the last of them then grows
# by less than SEED**-2, so nothing overflows.
SEED = 2.0**-200
# Single precision starts from 1 instead, and divides a row by this whenever it is larger. Two steps cannot
# grow by as much.
_CEILING = 1024.0


class ZAngles(NamedTuple):
    """The angles of the three rotations about z, in the order in which they act, from `exact_angle`."""

    units: Longs  # [field, ANGLES]
    remainders: Reals  # [field, ANGLES]


class AngleReduction(NamedTuple):
    euler: Operand  # [field, 3, 2]: α, β and γ, each as the sum of two numbers
    angles: ZAngles
    backwards: int  # whether the rotation is the inverse one


class ScaledCoefficients(NamedTuple):
    values: Complexes  # [channel, l (l + 1) / 2 + m]
    ratios: Reals  # [2 L]: W_j
    L: int


class Conversion(NamedTuple):
    """The arguments of the copy between a caller's coefficients and the scaled ones."""

    flm: Numbers  # complex [field, L, 2 L - 1], or [field, coefficient] if packed
    coefficients: ScaledCoefficients
    angles: ZAngles  # the first is applied on the way to the scaled coefficients
    packed: int  # whether `flm` holds real fields in healpy's order
    plain: int  # whether this is a plain transpose, as `sweeps/packing.py` explains


class DeltaProduct(NamedTuple):
    """The arguments of a product with Q that is followed by a rotation about z."""

    source: ScaledCoefficients
    target: ScaledCoefficients
    angles: ZAngles
    angle_number: int  # which of the three follows
    channels_per_field: int
    channels: int


@inline
def _euler_angle(args: AngleReduction, angle_number: int, field: int) -> tuple[float, float, int]:
    """Return the two numbers of the Euler angle for a rotation about z, and the right angles to add to it."""
    euler_number = angle_number if args.backwards else ANGLES - 1 - angle_number
    index = field * args.euler.stride + 2 * euler_number
    return read_real(args.euler.numbers, index), read_real(args.euler.numbers, index + 1), 1 - euler_number


@inline
def _store_angle(args: AngleReduction, index: int, units: int, remainder: float) -> None:
    args.angles.units[index] = -units if args.backwards else units
    args.angles.remainders[index] = -remainder if args.backwards else remainder


@inline
def reduce_angles(args: AngleReduction, angle_number: int, _row: int, field: int) -> None:
    """Convert one Euler angle to fixed point, in double precision."""
    high, low, right_angles = _euler_angle(args, angle_number, field)
    angle = exact_angle(high, low, right_angles)
    _store_angle(args, ANGLES * field + angle_number, int(angle.real), angle.imag)


@inline
def round_angles(args: AngleReduction, angle_number: int, _row: int, field: int) -> None:
    """Convert one Euler angle to fixed point, in single precision. The caller has reduced it modulo 2π."""
    high, low, right_angles = _euler_angle(args, angle_number, field)
    units = rounded_angle(high, low) + right_angles * (UNITS_IN_PI >> 1)
    _store_angle(args, ANGLES * field + angle_number, units, 0.0)


@inline
def _phase(angles: ZAngles, index: int, m: int) -> complex:
    return phase_of(angles.units[index], angles.remainders[index], m)


@inline
def orders_of_degree(coefficients: ScaledCoefficients, channel: int, l: int) -> Complexes:
    """Return the address of order 0 of one degree. The higher orders follow it."""
    return advance(coefficients.values, (channel * coefficients.L * (coefficients.L + 1) + l * (l + 1)) >> 1)


@inline
def scale_squared(coefficients: ScaledCoefficients, l: int, m: int) -> float:
    """Return s_m²."""
    return coefficients.ratios[l - m] * coefficients.ratios[l + m]


@inline
def turning_point(l: int, k: int) -> float:
    """Return the order down to which row k grows. Below it, the row oscillates."""
    return math.sqrt((l - k) * (l + k) + l + 0.25)


@inline
def rescaling(q: float) -> float:
    """Return the factor that keeps a growing row, and its sums, within the range of single precision."""
    return 1 / _CEILING if abs(q) > _CEILING else 1.0


@inline
def starting_order(l: int, k: int) -> int:
    """Return an order with the parity of l at which the rows from k on are below 1e-18, or else l."""
    edge = turning_point(l, k)
    decay_width = 4.0 + 13.0 * (k * k / edge) ** (1 / 3)
    return l - (max(l - int(edge + decay_width), 0) & ~1)


@inline
def finish_row(
    args: DeltaProduct, channel: int, l: int, k: int, q: tuple[float, float], sums: tuple[float, float]
) -> None:
    """Normalise the sums of row k, rotate about z, and store the result as the target's order k.

    The recurrence has taken two steps at a time from the starting order, for as long as m > 0. `q` holds its
    last two values, the latest second. `sums` holds the sums over even and over odd l + m.
    """
    at_zero, beside_zero = q if l & 1 else (q[1], q[0])
    even, odd = sums
    if (l | k) & 1 == 0:  # for even l, the steps stopped short of order 0
        even += at_zero * load(orders_of_degree(args.source, channel, l), 0).real
    scale = args.source.ratios[l]  # s_0
    if (l + k) & 1:  # the row is zero at m = 0, so its slope there is used
        norm = scale / abs(beside_zero - k * scale * scale * at_zero)
    else:
        norm = scale_squared(args.source, l, k) / abs(scale * at_zero)
    field = channel >> (args.channels_per_field - 1)
    phase = _phase(args.angles, ANGLES * field + args.angle_number, k)
    result = scaled(complex(odd, even) if k & 1 else complex(even, odd), 2.0 * norm) * phase
    store(orders_of_degree(args.target, channel, l), k, result if k else complex(0.5 * result.real, 0.0))


@inline
def _caller_index(args: Conversion, m: int, l: int, field: int) -> int:
    L = args.coefficients.L
    if args.packed:
        return ((field * L * (L + 1) + m * (2 * L - 1 - m)) >> 1) + l
    return (field * L + l) * (2 * L - 1) + L - 1 + m


@inline
def _scale(args: Conversion, l: int, m: int) -> float:
    root = math.sqrt(scale_squared(args.coefficients, l, m))
    return root * (0.5 if m == 0 or (args.plain and args.packed) else 1.0)


@inline
def scale_coefficients(args: Conversion, m: int, l: int, field: int) -> None:
    """Copy the orders m and -m of one degree to the scaled coefficients, with the first rotation about z."""
    if m > l:
        return
    target = args.coefficients
    index = _caller_index(args, m, l, field)
    factor = scaled(_phase(args.angles, ANGLES * field, m), _scale(args, l, m))
    plus = read_complex(args.flm, index)
    if args.packed:
        store(orders_of_degree(target, field, l), m, (plus if m else complex(plus.real, 0.0)) * factor)
    else:  # the two channels are the field's real and imaginary parts
        mirror = scaled(conj(read_complex(args.flm, index - 2 * m)), alternating(m))
        store(orders_of_degree(target, 2 * field, l), m, scaled(plus + mirror, 0.5) * factor)
        store(orders_of_degree(target, 2 * field + 1, l), m, scaled(times_i(mirror - plus), 0.5) * factor)


@inline
def unscale_coefficients(args: Conversion, m: int, l: int, field: int) -> None:
    """Copy the orders m and -m of one degree back to the caller. In the 2d layout, m > l gets zeros."""
    source = args.coefficients
    index = _caller_index(args, m, l, field)
    real = imaginary = 0j
    if m <= l:
        factor = 1.0 / _scale(args, l, m)
        if args.packed:
            write_complex(args.flm, index, scaled(load(orders_of_degree(source, field, l), m), factor))
        else:
            real = scaled(load(orders_of_degree(source, 2 * field, l), m), factor)
            imaginary = scaled(load(orders_of_degree(source, 2 * field + 1, l), m), factor)
    if not args.packed:
        write_complex(args.flm, index - 2 * m, scaled(conj(real - times_i(imaginary)), alternating(m)))
        write_complex(args.flm, index, real + times_i(imaginary))
