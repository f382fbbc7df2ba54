"""Copy coefficients between a caller's layout and the groups' own, one (m, l) at a time.

A real field's m > 0 stands for -m too, so the adjoint under the sum over all m is not the plain transpose
that gradients need. With `plain`, each function here is the plain transpose of the other one without it.
"""

from __future__ import annotations

from typing import NamedTuple

from numbasht.kernels.arithmetic import alternating, conj, scaled, times_i
from numbasht.kernels.language import Complexes, Longs, inline, load, store
from numbasht.kernels.pixels import read_complex, read_real, write_complex
from numbasht.kernels.records import Numbers, Operand, Spins, spin_number


class Packing(NamedTuple):
    flm: Numbers
    coefficients: Complexes
    spins: Spins
    origins: Longs  # [spin, m]: where degree 0 would be
    channel_stride: int
    group_size: int
    L: int
    mmax: int
    L_lower: int
    packed: int
    component_size: int  # of one array in the caller's layout
    components: int  # packed spin fields have E and B, or E alone
    plain: int
    windowed: int
    window: Operand  # [component, l], which multiplies packed coefficients


@inline
def _signs(m: int, spin: int) -> tuple[float, float]:
    """What ₛY_lm and ₛY_l,-m are multiplied by on their way to a scalar order."""
    return alternating(max(m + spin, 0) + m), alternating(max(m - spin, 0) + spin)


@inline
def _position(args: Packing, m: int, l: int, map_index: int) -> int:
    if args.packed:
        return map_index * args.components * args.component_size + ((m * (2 * args.L - 1 - m)) >> 1) + l
    return map_index * args.component_size + l * (2 * args.L - 1) + args.L - 1 + m


@inline
def _own_place(args: Packing, m: int, l: int, map_index: int) -> tuple[int, int]:
    """The map's spin, and the index among the groups' coefficients, or -1 if they lack this one."""
    channel = map_index * args.spins.signs
    number = spin_number(args.spins, channel)
    spin, origin = args.spins.values[number], args.origins[number * (args.mmax + 1) + min(m, args.mmax)]
    held = m <= args.mmax and l >= max(abs(spin), args.L_lower)
    return spin, channel * args.channel_stride + origin + l * args.group_size if held else -1


@inline
def _read(args: Packing, at: int, m: int) -> complex:
    """A real field's coefficient, which has no imaginary part at m = 0."""
    value = read_complex(args.flm, at)
    if args.plain and m:
        mirror = 0j if args.packed else scaled(conj(read_complex(args.flm, at - 2 * m)), alternating(m))
        value = scaled(value + mirror, 0.5)
    return value if m else complex(value.real, 0.0)


@inline
def _windowed(args: Packing, value: complex, component: int, l: int, map_index: int) -> complex:
    if not args.windowed:
        return value
    return scaled(
        value, read_real(args.window.numbers, map_index * args.window.stride + component * args.L + l)
    )


@inline
def pack(args: Packing, m: int, l: int, map_index: int) -> None:
    spin, own = _own_place(args, m, l, map_index) if l >= m else (0, -1)
    if own < 0:
        return
    at = _position(args, m, l, map_index)
    if args.spins.signs == 1:
        store(args.coefficients, own, _windowed(args, _read(args, at, m), 0, l, map_index))
        return
    if args.packed:
        e, b = _windowed(args, _read(args, at, m), 0, l, map_index), 0j
        if args.components == 2:
            b = _windowed(args, _read(args, at + args.component_size, m), 1, l, map_index)
        plus, minus = -(e + times_i(b)), scaled(conj(e - times_i(b)), -alternating(m))
    else:
        plus, minus = read_complex(args.flm, at), read_complex(args.flm, at - 2 * m)
    plus_sign, minus_sign = _signs(m, spin)
    store(args.coefficients, own, scaled(plus, plus_sign))
    store(args.coefficients, own + args.channel_stride, scaled(minus, minus_sign))


@inline
def unpack(args: Packing, m: int, l: int, map_index: int) -> None:
    """The adjoint of `pack`. It also writes the zeros of the caller's layout."""
    plus, minus = 0j, 0j
    spin, own = _own_place(args, m, l, map_index) if l >= m else (0, -1)
    if own >= 0:
        plus = load(args.coefficients, own)
        if args.spins.signs == 1:
            plus = plus if m else complex(plus.real, 0.0)
            minus = scaled(conj(plus), alternating(m))
        else:
            plus_sign, minus_sign = _signs(m, spin)
            plus = scaled(plus, plus_sign)
            minus = scaled(load(args.coefficients, own + args.channel_stride), minus_sign) if m else plus
    if args.plain and m and (args.packed or args.spins.signs == 1):
        plus, minus = plus + plus, minus + minus if args.packed else 0j
    at = _position(args, m, l, map_index)
    if not args.packed:
        write_complex(args.flm, at, plus)
        if m:
            write_complex(args.flm, at - 2 * m, minus)
    elif l >= m and args.spins.signs == 1:
        write_complex(args.flm, at, _windowed(args, plus, 0, l, map_index))
    elif l >= m:
        mirror = scaled(conj(minus), alternating(m))
        write_complex(args.flm, at, _windowed(args, scaled(plus + mirror, -0.5), 0, l, map_index))
        if args.components == 2:
            b = _windowed(args, scaled(times_i(plus - mirror), 0.5), 1, l, map_index)
            write_complex(args.flm, at + args.component_size, b)
