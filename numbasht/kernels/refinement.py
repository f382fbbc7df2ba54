"""The kernel that updates the estimate of the coefficients in each step of `iter`."""

from __future__ import annotations

from typing import NamedTuple

from numbasht._compiler.language import Complexes, inline, load, scaled, store


class Correction(NamedTuple):
    """The arguments of `correct`. Each array is [channel, index]."""

    out: Complexes
    estimate: Complexes
    first_estimate: Complexes
    round_trip: Complexes  # forward(inverse(estimate))
    step: float
    channel_size: int


@inline
def correct(args: Correction, index: int, _row: int, channel: int) -> None:
    """Add a multiple of the analysed residual to one coefficient of the estimate."""
    at = channel * args.channel_size + index
    residual = load(args.first_estimate, at) - load(args.round_trip, at)
    store(args.out, at, load(args.estimate, at) + scaled(residual, args.step))
