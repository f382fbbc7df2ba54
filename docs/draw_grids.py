"""Redraws grids.png. It needs matplotlib."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from numbasht.sampling import s2_samples

L, NSIDE = 6, 3

figure, panels = plt.subplots(1, 5, figsize=(11, 2.7), sharey=True, layout="constrained")
for panel, sampling in zip(panels, ("mw", "mwss", "dh", "gl", "healpix"), strict=True):
    for pole in (0, np.pi):
        panel.axhline(pole, color="0.8", linewidth=1)
    for ring, theta in enumerate(s2_samples.thetas(L, sampling, NSIDE)):
        if sampling == "healpix":
            phis = s2_samples.phis_ring(ring, NSIDE)
        else:
            phis = s2_samples.phis_equiang(L, sampling)
        panel.plot(phis, np.full_like(phis, theta), "o", color="tab:blue", markersize=3.5)
    size = f"nside = {NSIDE}" if sampling == "healpix" else f"L = {L}"
    panel.set(title=f"{sampling}, {size}", xlabel="φ", xlim=(-0.3, 2 * np.pi + 0.3), ylim=(3.3, -0.16))
    panel.set_xticks([0, np.pi, 2 * np.pi], ["0", "π", "2π"])
panels[0].set_yticks([0, np.pi / 2, np.pi], ["0 (north)", "π/2", "π (south)"])
panels[0].set_ylabel("θ")
figure.savefig(Path(__file__).with_name("grids.png"), dpi=110)
