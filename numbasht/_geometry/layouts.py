"""Which harmonic each entry of an array of coefficients stands for."""

from __future__ import annotations

import numpy as np

from numbasht._geometry.problem import Problem
from numbasht._geometry.rings import Integers


def degrees_and_orders(problem: Problem) -> tuple[Integers, Integers]:
    """New arrays, of the shape of one component."""
    L, rows = problem.L, problem.mmax + 1
    m, l = np.triu_indices(rows, m=L) if problem.packed else np.meshgrid(np.arange(1 - L, L), np.arange(L))
    return l, m
