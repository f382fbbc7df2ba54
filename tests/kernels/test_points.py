"""The GPU's sorting, interpolation and spreading alone, against the Kaiser–Bessel kernel as a matrix."""

import numpy as np
import pytest

import numbasht
from numbasht._geometry.problem import make_problem
from numbasht._planner import configure
from numbasht._runtime import selection
from numbasht.kernels.arrays import numbers
from numbasht.kernels.points import Interpolator
from tests.helpers.emulator import CARDS, emulated
from tests.helpers.references import error


def kernel_matrix(grid, theta, phi):
    """[point, ring, column], for an even spin."""
    rings, width = grid.circle.ring_count, grid.width

    def taps(position):
        distance = (position[:, None] - np.arange(2 * rings) + rings) % (2 * rings) - rings
        inside = 1 - (2 * distance / width) ** 2
        return np.where(inside > 0, np.i0(grid.beta * np.sqrt(abs(inside))) / np.i0(grid.beta), 0)

    doubled = taps(theta * rings / np.pi - 0.5)[:, :, None] * taps(phi * rings / np.pi)[:, None]
    return doubled[:, :rings] + np.roll(doubled[:, : rings - 1 : -1], rings, axis=2)


@pytest.mark.parametrize(("epsilon", "precision"), [(1e-10, "double"), (1e-5, "single")])
def test_crowded_and_sparse_tiles_in_both_directions(rng, monkeypatch, epsilon, precision):
    for module in "points", "points.cuda", "points.common":
        monkeypatch.setattr(f"numbasht.kernels.{module}.RUN", 32)
    for name in "sorting.BLOCK_KEYS", "cuda.BLOCK_POINTS":
        monkeypatch.setattr(f"numbasht.kernels.points.{name}", 64)
    theta, phi = rng.uniform(0.001, 3.14, 170), rng.uniform(0, 2 * np.pi, 170)
    theta[::2], phi[::2] = rng.uniform(2.8, 3.14, 85), rng.uniform(0.3, 1.9, 85)
    held = numbasht.grids.points(theta, phi, epsilon=epsilon)
    problem = make_problem(24, reality=True, grid=held._text, precision=precision)
    grid, real = problem.grid, np.float32 if problem.single else float
    matrix, rings = kernel_matrix(grid, theta, phi), grid.circle.ring_count
    with emulated() as device:
        config = configure(selection.sizes_of(problem, 1), CARDS["H100"])
        backend = selection.make_backend(device.ordinal, config, problem.single)
        stage, ends = (
            Interpolator(problem, grid, backend),
            [backend.upload(np.zeros(n)) for n in (grid.extent, 170)],
        )
        cells, values = np.full(grid.extent, np.nan, real), np.zeros(170, real)
        on_rings = cells[grid.offsets[0] :].reshape(-1, grid.stride)[:rings, : 2 * rings]

        def run(adjoint):
            for memory, array in zip(ends, (cells, values), strict=True):
                backend.copy_in(memory, array.ctypes.data, array.nbytes, 0)
            backend.fill_tables(stage.launches(ends[0], numbers(ends[1]), (), (0, 0), 1, adjoint))
            for memory, array in zip(ends, (cells, values), strict=True):
                backend.copy_out(array.ctypes.data, memory, array.nbytes, 0)

        on_rings[:] = rng.normal(size=on_rings.shape)
        run(adjoint=False)
        assert error(values, np.tensordot(matrix, on_rings)) < epsilon / 10
        run(adjoint=True)
        assert error(on_rings, np.tensordot(values, matrix, 1)) < epsilon / 10
