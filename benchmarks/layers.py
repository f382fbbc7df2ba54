"""Time the layers of `numbasht.torch` beside torch-harmonics' own, which may use TF32, on float32 maps.

    python benchmarks/layers.py cuda
    python benchmarks/layers.py cpu

Times are medians of warm calls, in ms, inverse / forward.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import hardware
import numpy as np
import torch
import torch_harmonics
from suite.cases import median_seconds, synchronised

import numbasht.torch

# Maps, rings, their length, L and the grid.
BATCHES = {
    "cuda": [
        (64, 721, 1440, 720, "equiangular"),
        (384, 721, 1440, 240, "equiangular"),
        (384, 240, 480, 240, "legendre-gauss"),
        (1024, 180, 360, 180, "legendre-gauss"),
        (2048, 64, 128, 64, "legendre-gauss"),
    ],
    "cpu": [(256, 32, 64, 32, "legendre-gauss"), (32, 180, 360, 180, "legendre-gauss")],
}


def calls(library: ModuleType, batch: tuple[int, int, int, int, str], device: str) -> list[Callable[[], Any]]:
    maps, nlat, nlon, L, grid = batch
    inverse, forward = (
        kind(nlat, nlon, lmax=L, mmax=L, grid=grid).to(device, torch.float32)
        for kind in (library.InverseRealSHT, library.RealSHT)
    )
    x = torch.randn(maps, nlat, nlon, device=device)
    return [synchronised(call, device) for call in (partial(inverse, forward(x)), partial(forward, x))]


def report(batch: tuple[int, int, int, int, str], ours: list[Any], theirs: list[Any]) -> str:
    times = 1e3 * np.median(
        [[median_seconds(call, 0.05) for call in ours + theirs] for _ in range(5)], axis=0
    )
    text = "{} × {} × {}, L {}, {}: numbasht {:.3g} / {:.3g}; torch-harmonics {:.3g} / {:.3g}"
    return text.format(*batch, *times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("device", choices=BATCHES)
    device = parser.parse_args().device
    torch.backends.cuda.matmul.allow_tf32 = True
    print(f"Hardware: {hardware.description()}")
    for batch in BATCHES[device]:
        ours, theirs = (calls(library, batch, device) for library in (numbasht.torch, torch_harmonics))
        print(report(batch, ours, theirs), flush=True)


if __name__ == "__main__":
    main()
