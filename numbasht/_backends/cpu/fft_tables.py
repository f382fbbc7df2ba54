"""How the CPU bundles lines into vectors of four transforms, and the constants of each kind of bundle."""

from __future__ import annotations

import numpy as np

from numbasht._geometry.rings import Integers
from numbasht._tables.lines import column
from numbasht._tables.passes import Schedules, Store, fft_size, half_turns, scrambled_positions
from numbasht.kernels.cpu.rings import Bundle


class BundleTable:
    """`bundles` has a `Bundle` in each row. The rows of `lines` must have equal lengths side by side."""

    def __init__(self, lines: Integers) -> None:
        self._schedules, self._positions = Schedules(every_power=True), Store(np.int32)
        self._constants, self._positions_at = self._schedules.roots, dict[int, tuple[int, Integers]]()
        kinds: dict[tuple[int, int], Bundle] = {}
        bundles: list[Bundle] = []
        before = None
        for number, kind in enumerate(
            zip(*(column(lines, name).tolist() for name in ("length", "shifted")), strict=True)
        ):
            if kind == before and kind[0] % 4 and bundles[-1].lines < 4:
                bundles[-1] = bundles[-1]._replace(lines=bundles[-1].lines + 1)
            else:
                kinds[kind] = kinds.get(kind) or self._bundle(*kind)
                bundles.append(kinds[kind]._replace(first_line=number))
            before = kind
        self.bundles = np.array(bundles, np.int64)
        self.capacity = max(bundle.size for bundle in kinds.values())
        self.points = sum(bundle.size * (1 + (bundle.size != bundle.bins)) for bundle in bundles)
        self.passes, self.constants, self.positions = (
            self._schedules.table(),
            self._constants.joined(),
            self._positions.joined(),
        )

    def _bundle(self, length: int, shifted: int) -> Bundle:
        """Lane r of a split line makes the pixels r, r + 4, …, so it starts 2 r half steps further on."""
        split = length % 4 == 0
        bins, half_steps = length // 4 if split else length, 2 * np.arange(4) * split + shifted
        size, k = fft_size(bins), np.arange(bins)
        matrix = half_turns(np.outer(np.arange(4), half_steps), 4) if split else np.eye(4)
        numerators = np.outer(k, half_steps) + (length // bins * k * k * (size != bins))[:, None]
        phases = self._constants.add(matrix, matrix.T, half_turns(numerators, length))
        if size not in self._positions_at:
            self._positions_at[size] = self._positions.add(positions := scrambled_positions(size)), positions
        table, positions = self._positions_at[size]
        if size != bins:
            chirp, lags, spectrum = half_turns(k * k, bins), np.zeros(size, complex), np.empty(size, complex)
            lags[k] = lags[-k] = chirp.conj()
            spectrum[positions] = np.fft.ifft(lags)
            table = self._constants.add(chirp, spectrum)
        return Bundle(0, 1, bins, size, self._schedules.offset(size, size != bins), phases, table)
