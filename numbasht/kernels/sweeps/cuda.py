"""The launches of packing and the sweeps on a GPU: the shape of a block, and its shared memory.

The kernel is in `cuda_kernel.py`.
"""

from __future__ import annotations

from itertools import accumulate

from numbasht._compiler.cuda import Bounds
from numbasht._devices.base import Launch
from numbasht._devices.cuda.backend import CudaBackend
from numbasht.kernels.arrays import Operand, numbers
from numbasht.kernels.sweeps import cuda_scan
from numbasht.kernels.sweeps.common import Sweeps
from numbasht.kernels.sweeps.cuda_columns import (
    COLUMN_FIELDS,
    PITCH,
    SEGMENT,
    BlockShape,
    BlockSweeps,
    SharedOffsets,
)
from numbasht.kernels.sweeps.cuda_kernel import sweeps
from numbasht.kernels.sweeps.packing import PackingLayout

_BUSY_THREADS = 1024  # for each multiprocessor: with so many, more segments would only add work


def _ceil_log2(count: int) -> int:
    return (count - 1).bit_length()


def scratch_bytes(backend: CudaBackend, groups: int, channels: int, spin: int) -> int:
    """Estimate the size of the carries that the spin sweeps keep from one tile to the next."""
    columns = max(8, backend.config.group_size << _ceil_log2(channels))
    return backend.complex_bytes * spin * (groups + 1) * columns


def _most_threads(backend: CudaBackend, with_spin: bool) -> int:
    """Return the largest block whose threads have enough registers."""
    if backend.limits.capability < (9, 0):  # there, shuffles take more registers, for a fallback
        return 256
    return 384 if with_spin and not backend.single else 512


def _block_shape(
    backend: CudaBackend, args: Sweeps, layout: PackingLayout, groups_log2: int, threads: int
) -> BlockShape:
    """Choose as many segments as fill the card, and then as many channels as fill the block."""
    groups = args.groups
    # The transpose needs 8 columns, and E and B must be in one block.
    fewest_columns_log2 = max(3, groups.size_log2 + layout.has_e_and_b) + groups_log2
    all_columns = (groups.total * args.channels) << groups.size_log2
    filling_log2 = _ceil_log2(_BUSY_THREADS * backend.limits.multiprocessors // all_columns + 1) - 1
    segments_log2 = min(
        filling_log2 + (filling_log2 == 1),
        _ceil_log2(-(-args.L // SEGMENT)),
        _ceil_log2(threads) - fewest_columns_log2,
    )
    if segments_log2 < 2:  # the scan takes the segments in fours
        segments_log2 = 0
    every_channel_log2 = _ceil_log2(args.channels) + groups.size_log2 + groups_log2
    columns_log2 = max(
        fewest_columns_log2,
        5 - segments_log2,  # for a whole warp
        min(_ceil_log2(threads) - segments_log2, every_channel_log2),
    )
    channel_sets = -(-args.channels >> (columns_log2 - groups.size_log2 - groups_log2))
    return BlockShape(columns_log2, segments_log2, groups_log2, channel_sets)


def _shared_offsets(
    backend: CudaBackend, shape: BlockShape, layout: PackingLayout
) -> tuple[SharedOffsets, int]:
    """Lay out a block's arrays in shared memory. Return their offsets, and the bytes that they take."""
    columns = 1 << shape.columns_log2
    threads = columns << shape.segments_log2
    group_size = backend.config.group_size
    sizes = [
        8 * COLUMN_FIELDS * columns // backend.complex_bytes,
        columns,
        2 * group_size * columns,
        PITCH * (group_size + 1) << (shape.segments_log2 + shape.groups_log2),
        SEGMENT,
        cuda_scan.buffer_size(threads) if shape.segments_log2 else 0,
        PITCH * threads * layout.packed,
    ]
    *offsets, end = accumulate(sizes)
    return SharedOffsets(*offsets), end * backend.complex_bytes


def _launch(
    backend: CudaBackend,
    args: Sweeps,
    layout: PackingLayout,
    adjoint: bool,
    with_packing: bool,
    with_sweeps: bool,
) -> Launch:
    with_spin = args.groups.spins.largest > 0
    groups_log2 = int(with_packing and not layout.packed)
    most_threads = _most_threads(backend, with_spin)
    thread_limit = min(backend.config.sweep_threads, 1 << (most_threads.bit_length() - 1))
    while True:
        shape = _block_shape(backend, args, layout, groups_log2, thread_limit)
        offsets, shared_bytes = _shared_offsets(backend, shape, layout)
        if shared_bytes <= backend.limits.shared_bytes:
            break
        thread_limit //= 2
    blocks = -(-args.groups.total >> groups_log2) * shape.channel_sets
    threads = 1 << (shape.columns_log2 + shape.segments_log2)
    if with_spin:
        carry_bytes = backend.complex_bytes * args.groups.spins.largest * blocks << shape.columns_log2
        args = args._replace(carries=backend.workspace("carries", carry_bytes))
    kernel = backend.kernel(sweeps, adjoint, with_spin)
    block_args = BlockSweeps(args, layout, shape, offsets, with_packing, with_sweeps)
    return backend.device.bind(kernel, block_args, Bounds(most_threads, 1), blocks, threads, shared_bytes)


def upload_roots(backend: CudaBackend, L: int) -> None:
    """Return None: a GPU works out its square roots as it goes, and needs no table."""


def sweep(backend: CudaBackend, args: Sweeps, roots: None, adjoint: bool) -> Launch:
    """Return the launch between the groups' coefficients and their amplitudes."""
    coefficients = numbers(args.coefficients)
    layout = PackingLayout(coefficients, Operand(coefficients, 0), stride=backend.config.group_size)
    return _launch(backend, args, layout, adjoint, with_packing=False, with_sweeps=True)


def pack(
    backend: CudaBackend, args: Sweeps, roots: None, layout: PackingLayout, adjoint: bool, with_sweeps: bool
) -> list[Launch]:
    """Return the launches between the caller's array and the groups' coefficients, or their amplitudes."""
    return [_launch(backend, args, layout, adjoint, with_packing=True, with_sweeps=with_sweeps)]
