"""The launches of the GPU's packing and sweeps."""

from __future__ import annotations

from itertools import accumulate
from typing import TYPE_CHECKING

from numbasht._backends.base import Launch
from numbasht.kernels.cuda import scan, sweeps
from numbasht.kernels.cuda.columns import COLUMN_FIELDS, PITCH, SEGMENT, Shape, Shared, Walk
from numbasht.kernels.cuda.compiler import Bounds
from numbasht.kernels.packing import Layout
from numbasht.kernels.records import Operand, Sweeps, numbers

if TYPE_CHECKING:
    from numbasht._backends.cuda.backend import CudaBackend

_BUSY_THREADS = 1024  # for each multiprocessor: with so many, more segments would only add work


def _log2(count: int) -> int:
    """Rounded up."""
    return (count - 1).bit_length()


def scratch_bytes(backend: CudaBackend, groups: int, channels: int, spin: int) -> int:
    return backend.complex_bytes * spin * (groups + 1) * max(8, backend.group_size << _log2(channels))


def _most_threads(backend: CudaBackend, with_spin: bool) -> int:
    """That have registers enough. Before compute capability 9, shuffles take some for a fallback."""
    if backend.limits.capability < (9, 0):
        return 256
    return 384 if with_spin and not backend.single else 512


def _shape(backend: CudaBackend, args: Sweeps, layout: Layout, paired: bool, threads: int) -> Shape:
    """As many segments as fill the card, and then as many channels as fill the block."""
    groups = args.groups
    narrowest = max(3, groups.size_log2 + layout.mixed) + paired
    columns = (groups.total * args.channels) << groups.size_log2
    wanted = _log2(_BUSY_THREADS * backend.limits.multiprocessors // columns + 1) - 1
    segments = min(wanted + (wanted == 1), _log2(-(-args.L // SEGMENT)), _log2(threads) - narrowest)
    segments = segments if segments > 1 else 0  # a scan takes them in fours
    every_channel = _log2(args.channels) + groups.size_log2 + paired
    width = max(narrowest, 5 - segments, min(_log2(threads) - segments, every_channel))
    sets = -(-args.channels >> (width - groups.size_log2 - paired))
    return Shape(width, segments, paired, sets)


def _shared(backend: CudaBackend, shape: Shape, layout: Layout) -> tuple[Shared, int]:
    """With the bytes that they take together."""
    columns, threads = 1 << shape.columns_log2, 1 << (shape.columns_log2 + shape.segments_log2)
    *starts, end = accumulate(
        [
            8 * COLUMN_FIELDS * columns // backend.complex_bytes,
            columns,
            2 * backend.group_size * columns,
            PITCH * (backend.group_size + 1) << (shape.segments_log2 + shape.paired),
            scan.link_count(threads) if shape.segments_log2 else 0,
            PITCH * threads * layout.packed,
        ]
    )
    return Shared(*starts), end * backend.complex_bytes


def launch(backend: CudaBackend, args: Sweeps, layout: Layout | None, adjoint: bool, rotates: bool) -> Launch:
    """With no `layout`, it takes the groups' own coefficients."""
    if not (packs := layout is not None):
        own = numbers(args.coefficients)
        layout = Layout(own, Operand(own, 0), stride=backend.group_size)
    assert layout is not None
    with_spin = args.groups.spins.largest > 0
    most = _most_threads(backend, with_spin)
    threads = min(backend.config.sweep_threads, 1 << (most.bit_length() - 1))
    while True:
        shape = _shape(backend, args, layout, packs and not layout.packed, threads)
        shared, nbytes = _shared(backend, shape, layout)
        if nbytes <= backend.limits.shared_bytes:
            break
        threads //= 2
    blocks = -(-args.groups.total >> shape.paired) * shape.channel_sets
    carries = backend.complex_bytes * args.groups.spins.largest * blocks << shape.columns_log2
    args = args._replace(carries=backend.workspace("carries", carries) if carries else None)
    kernel, bounds = backend.kernel(sweeps.sweeps, adjoint, with_spin), Bounds(most, 1)
    threads = 1 << (shape.columns_log2 + shape.segments_log2)
    walk = Walk(args, layout, shape, shared, packs, rotates)
    return backend.device.bind(kernel, walk, bounds, blocks, threads, nbytes)
