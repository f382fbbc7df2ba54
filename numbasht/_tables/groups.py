"""Which orders share a recurrence, and where their coefficients lie."""

from __future__ import annotations

import numpy as np

from numbasht._geometry.problem import Problem
from numbasht._geometry.rings import Floats, Integers
from numbasht.kernels.records import NO_ORDER, PADDING_STEPS


class GroupTable:
    """Order m becomes the scalar order μ = |m - |spin||, and `size` values of μ, two apart, form a group.

    Orders below |spin| repeat the μ of those above it, so they form groups of their own. Several spins
    use the same groups, each with its own orders in the slots.
    """

    def __init__(self, problem: Problem, size: int) -> None:
        m, s = np.arange(problem.mmax + 1), np.abs(problem.spins)[:, None]
        scalar_order = np.abs(m - s)
        slot = scalar_order // 2 % size
        keys, group = np.unique(2 * (scalar_order - 2 * slot) + (m < s), return_inverse=True)
        group = group.reshape(slot.shape)
        self.size = size
        self.bases: Integers = keys // 2
        self.orders: Integers = np.full((len(s), keys.size, size), NO_ORDER)
        self.orders[np.arange(len(s))[:, None], group, slot] = m
        self.steps: Integers = (problem.L - self.bases + 1) // 2
        self.offsets: Integers = np.concatenate([[0], np.cumsum(self.steps + PADDING_STEPS)])

    def __len__(self) -> int:
        return self.bases.size

    @property
    def channel_size(self) -> int:
        """Complex numbers in one channel's coefficients or amplitudes."""
        return 2 * self.size * int(self.offsets[-1])

    @property
    def norms(self) -> Floats:
        """λ_mm / sin^m θ for each base order."""
        j = np.arange(1, self.bases[-1] + 1)
        squares = np.cumprod(np.concatenate([[1.0], (2 * j + 1) / (2 * j)])) / (4 * np.pi)
        return (-1.0) ** self.bases * np.sqrt(squares[self.bases])
