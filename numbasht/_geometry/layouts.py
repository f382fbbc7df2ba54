"""Says which harmonic each entry of an array of coefficients stands for."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from numbasht._checks import choice, flag
from numbasht._geometry.problem import Problem
from numbasht._geometry.rings import Floats, Integers

NORMS = "ortho", "four-pi", "schmidt"


class Square(NamedTuple):
    """Options for torch-harmonics' layout, a square ``[l, m]``. At spin 1 it holds S and T for E and B."""

    norm: str
    csphase: bool
    # Whether orders count as in a real FFT and its inverse. Synthesis then has the Nyquist order once, not as
    # ±m; and analysis is the plain transpose of `forward_adjoint`, without its doubling of m > 0.
    by_fft: bool

    @classmethod
    def checked(cls, norm: Any, csphase: Any, by_fft: Any) -> Square:
        return cls(choice("norm", norm, NORMS), flag("csphase", csphase), flag("by_fft", by_fft))

    def by_degree(self, problem: Problem) -> Floats:
        """Return the ratio of these coefficients to numbasht's, but for the phase, by [component,] l."""
        l = np.arange(problem.L)
        squares = np.full(problem.L, 1.0 if self.norm == "ortho" else 4 * np.pi)
        factors = np.sqrt(squares / (2 * l + 1 if self.norm == "schmidt" else 1))
        return np.outer([1, -1], factors / np.sqrt((l * (l + 1)).clip(1))) if problem.spin else factors


def degrees_and_orders(problem: Problem) -> tuple[Integers, Integers]:
    """Return the l and the m of each entry, as new arrays in the shape of one component."""
    L = problem.L
    if problem.packed:
        orders, degrees = np.triu_indices(problem.mmax + 1, m=L)
        return degrees, orders
    m, l = np.meshgrid(np.arange(1 - L, L), np.arange(L))
    return l, m
