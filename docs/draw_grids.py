"""Redraws grids.png. It needs matplotlib."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import numbasht
from numbasht import grids

rng = np.random.default_rng(0)
GRIDS = {
    **{f"{name}, L = 6": numbasht.Plan(6, sampling=name).grid for name in ("mw", "mwss", "dh", "gl")},
    "healpix, nside = 3": grids.healpix(3),
    "healpix(4, rings=range(6))": grids.healpix(4, rings=range(6)),
    "latlon: a band": grids.latlon(np.arange(-50, 30, 15), np.arange(-180, 180, 24)),
    "octahedral(3)": grids.octahedral(3),
    "rings": grids.rings([0.3, 1.0, 1.3, 2.6], [4, 18, 7, 11], [1.0, 0.0, 0.5, 0.2]),
    "points": grids.points(np.arccos(rng.uniform(-1, 1, 90)), rng.uniform(0, 2 * np.pi, 90)),
}

figure, panels = plt.subplots(2, 5, figsize=(11, 4.8), sharex=True, sharey=True, layout="constrained")
for panel, (title, grid) in zip(panels.flat, GRIDS.items(), strict=True):
    for pole in (0, np.pi):
        panel.axhline(pole, color="0.8", linewidth=1)
    phi, theta = np.broadcast_arrays(grid.phi % (2 * np.pi), grid.theta)
    panel.plot(phi.ravel(), theta.ravel(), "o", color="tab:blue", markersize=2.8)
    panel.set(xlim=(-0.3, 2 * np.pi + 0.3), ylim=(3.3, -0.16))
    panel.set_title(title, fontsize=10)
    panel.set_xticks([0, np.pi, 2 * np.pi], ["0", "φ = π", "2π"])
    panel.set_yticks([0, np.pi / 2, np.pi], ["north", "θ = π/2", "south"])
figure.savefig(Path(__file__).with_name("grids.png"), dpi=110)
