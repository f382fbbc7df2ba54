"""The launches of the GPU's sweeps."""

from __future__ import annotations

from typing import TYPE_CHECKING

from numbasht._backends.base import Launch
from numbasht._backends.cuda.config import most_sweep_threads
from numbasht.kernels.cuda import sweeps
from numbasht.kernels.cuda.compiler import Bounds
from numbasht.kernels.records import Sweeps

if TYPE_CHECKING:
    from numbasht._backends.cuda.backend import CudaBackend


def scratch_bytes(backend: CudaBackend, groups: int, channels: int, spin: int) -> int:
    exchanges = (backend.group_size + spin) * backend.column_sets(groups, channels)
    return backend.complex_bytes * sweeps.CARRIES * exchanges


def launch(backend: CudaBackend, args: Sweeps, adjoint: bool) -> Launch:
    blocks, threads = backend.column_sets(args.groups.total, args.channels), backend.config.sweep_threads
    nbytes = backend.complex_bytes * sweeps.CARRIES * sweeps.exchanges(args) * blocks
    args, bounds = (
        args._replace(carries=backend.workspace("carries", nbytes)),
        Bounds(most_sweep_threads(backend.limits), 1),
    )
    kernel = backend.kernel(sweeps.sweeps, adjoint)
    return backend.device.bind(kernel, args, bounds, blocks, threads, sweeps.shared_bytes(threads))
