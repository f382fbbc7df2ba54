"""Packing and the sweeps on a GPU, in one pass between a caller's coefficients and the amplitudes.

A block walks along its columns (`cuda_columns.py`): downwards, or upwards for the adjoint. In each sweep, a
tile's first segment takes the carry from the previous tile, and the others start from none. `cuda_scan.py`
then finds their true carries, whose effect is linear, and is added. A large batch has one segment, and needs
no scan.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate

from numbasht._compiler import simt
from numbasht._compiler.cuda import Bounds
from numbasht._compiler.language import (
    Complexes,
    Reals,
    advance,
    inline,
    load,
    local_complexes,
    local_reals,
    narrow,
    scaled,
    store,
)
from numbasht._devices.base import Launch
from numbasht._devices.cuda.backend import CudaBackend
from numbasht.kernels.arrays import Operand, numbers
from numbasht.kernels.legendre.common import PADDING_STEPS
from numbasht.kernels.sweeps import cuda_scan as scan
from numbasht.kernels.sweeps.common import Sweeps, order_rotation, rotated
from numbasht.kernels.sweeps.cuda_columns import (
    COLUMN_FIELDS,
    PITCH,
    SEGMENT,
    BlockShape,
    BlockSweeps,
    Shared,
    between,
    block_task,
    clear_entries,
    column_at,
    describe_column,
    finish_reading,
    own_column,
    own_segment,
    shared_array,
    start_reading,
    write_entries,
)
from numbasht.kernels.sweeps.packing import PackingLayout


@inline
def _root_of_ratio(a: float, b: float) -> float:
    """√(a / b) as a / √(a b), with neither a division nor a full square root, which are slow.

    If root² a b = 1 - error, the exact value is root (1 - error)^(-1/2). Its series,
    1 + error / 2 + 3 error² / 8, is a third-order refinement: it takes 22 good bits past 53 in one step.
    """
    product = a * b
    root = simt.rough_inverse_root(product)
    error = 1.0 - (product * root) * root
    rough = a * root
    return rough + (rough * error) * (0.5 + 0.375 * error) if a > 0 else 0.0


@inline
def _table(args: BlockSweeps, row: int, holder: int) -> Complexes:
    """One segment of one group. The rows are each order sweep's (C, S), the `factors`, and √(2 l + 1)."""
    holders_log2 = args.shape.segments_log2 + args.shape.paired
    return shared_array(args.shared.rotations + PITCH * ((row << holders_log2) + holder))


@inline
def _own_table(args: BlockSweeps, row: int) -> Complexes:
    paired = args.shape.paired
    return _table(args, row, (own_segment(args.shape) << paired) + (simt.thread() & paired))


@inline
def _last_slot(args: BlockSweeps) -> int:
    return narrow((1 << args.sweeps.groups.size_log2) - 1)


@inline
def _saved(args: BlockSweeps, exchange: int) -> Complexes:
    return shared_array(args.shared.saved + (exchange << (args.shape.columns_log2 + 1)))


@inline
def _rotate(value: complex, carry: complex, turn: complex) -> tuple[complex, complex, float, float]:
    """The output and the next carry, and how much of `carry` each of them has."""
    out, onward = rotated(value, carry, turn.real, turn.imag)
    return out, onward, turn.real, turn.imag


@inline
def _to_amplitude(value: complex, carry: complex, factors: complex) -> tuple[complex, complex, float, float]:
    """From λ_lm to the recurrence's p[k]: an even degree also draws on the next but one."""
    return scaled(value, factors.real) + scaled(carry, factors.imag), value, factors.imag, 0.0


@inline
def _to_degree(value: complex, carry: complex, factors: complex) -> tuple[complex, complex, float, float]:
    return scaled(value, factors.real) + carry, scaled(value, factors.imag), 1.0, 0.0


def _sweep(gap: int, step: Callable[..., tuple[complex, complex, float, float]]) -> Callable[..., None]:
    """A sweep that carries to the degree `gap` further on, and so is `gap` independent chains."""
    exchange = scan.exchange(gap)

    @inline
    def run(values: Complexes, turns: Complexes, carries: Complexes, shares: Reals, gains: Reals) -> None:
        for e in range(SEGMENT):
            chain = e & (gap - 1)
            values[e], carries[chain], share, gain = step(values[e], carries[chain], load(turns, e))
            shares[e] = share * gains[chain]
            gains[chain] *= gain

    @inline
    def sweep(
        args: BlockSweeps,
        values: Complexes,
        turns: Complexes,
        carries: Complexes,
        active: bool,
        saved: Complexes,
    ) -> None:
        shape, shares, gains = args.shape, local_reals(SEGMENT), local_reals(2)
        gains[0], gains[1] = 1.0, 1.0
        if shape.segments_log2 == 0:
            if active:
                run(values, turns, carries, shares, gains)
                for chain in range(gap):
                    store(saved, narrow(chain << shape.columns_log2) + simt.thread(), carries[chain])
            return
        if active:
            run(values, turns, carries, shares, gains)
        runs_log2 = shape.segments_log2 - 2
        post = scan.post_of(own_column(shape), own_segment(shape), runs_log2)
        exchange(carries, gains, shared_array(args.shared.links), post, runs_log2, saved)
        if active:
            for e in range(SEGMENT):
                values[e] += scaled(carries[e & (gap - 1)], shares[e])

    return sweep


def _from_table(step: Callable[..., tuple[complex, complex, float, float]]) -> Callable[..., None]:
    sweep = _sweep(2, step)

    @inline
    def sweep_row(args: BlockSweeps, values: Complexes, row: int, active: bool) -> None:
        carries, saved, columns = local_complexes(2), _saved(args, row), narrow(1 << args.shape.columns_log2)
        for chain in range(2):
            carries[chain] = load(saved, chain * columns + simt.thread()) if simt.thread() < columns else 0j
        sweep(args, values, _own_table(args, row), carries, active, saved)

    return sweep_row


_sweep_neighbours, _sweep_alternate = _sweep(1, _rotate), _from_table(_rotate)


@inline
def _most_spin_sweeps(args: BlockSweeps) -> int:
    most = 0
    if args.rotates:
        for index in range(1 << args.shape.columns_log2):
            simt.keep_rolled()
            most = max(most, abs(column_at(index).spin_sweeps))
    return narrow(most)


@inline
def _read_amplitudes(args: BlockSweeps, values: Complexes, l: int) -> None:
    """The first slab's, from degree l up."""
    sweeps, column = args.sweeps, column_at(own_column(args.shape))
    held, size = _up(l, column.base, sweeps.L), narrow(1 << sweeps.groups.size_log2)
    source = advance(sweeps.amplitudes, column.amplitudes + l * size)
    for e in range(SEGMENT):
        values[e] = load(source, e * size) if held & (1 << e) else 0j


@inline
def _add_slabs(args: BlockSweeps, values: Complexes, l: int) -> None:
    """Analysis leaves a partial sum for each."""
    sweeps, column = args.sweeps, column_at(own_column(args.shape))
    held, size = _up(l, column.base, sweeps.L), narrow(1 << sweeps.groups.size_log2)
    source, terms = advance(sweeps.amplitudes, column.amplitudes + l * size), local_complexes(SEGMENT)
    for _ in range(1, sweeps.slabs):
        simt.keep_rolled()
        source = advance(source, 2 * size * sweeps.channels * sweeps.groups.steps)
        for e in range(SEGMENT):
            terms[e] = load(source, e * size) if held & (1 << e) else 0j
        for e in range(SEGMENT):
            values[e] += terms[e]


@inline
def _write_amplitudes(args: BlockSweeps, values: Complexes, l: int) -> None:
    """From degree l down."""
    sweeps, column = args.sweeps, column_at(own_column(args.shape))
    held, size = _down(l, column.base, sweeps.L), narrow(1 << sweeps.groups.size_log2)
    target = advance(sweeps.amplitudes, column.amplitudes + l * size)
    for e in range(SEGMENT):
        if held & (1 << e):
            store(target, -e * size, values[e])


@inline
def _clear_padding(args: BlockSweeps) -> None:
    """The Legendre product runs into it."""
    sweeps, column = args.sweeps, column_at(own_column(args.shape))
    l, stop = (
        sweeps.L + own_segment(args.shape),
        sweeps.L + ((sweeps.L - column.base) & 1) + 2 * PADDING_STEPS,
    )
    while column.base < sweeps.L and l < stop:
        store(sweeps.amplitudes, column.amplitudes + (l << sweeps.groups.size_log2), 0j)
        l += 1 << args.shape.segments_log2


_down, _up = between(-1), between(1)


def sweeps(adjoint: bool, with_spin: bool) -> Callable[[BlockSweeps], None]:
    """The spin sweeps take so many registers that a transform without them is compiled without them."""
    travel = 1 if adjoint else -1
    change_basis = _from_table(_to_degree if adjoint else _to_amplitude)

    @inline
    def fill_table(args: BlockSweeps, first_group: int, start: int) -> None:
        """A thread serves one degree of one group, in every few rows."""
        shape, groups, last_slot = args.shape, args.sweeps.groups, _last_slot(args)
        spots_log2 = 3 + shape.segments_log2 + shape.paired
        e, holder = simt.thread() & 7, (simt.thread() & ((1 << spots_log2) - 1)) >> 3
        l = simt.opaque(start + travel * (SEGMENT * (holder >> shape.paired) + e))
        base, row = column_at(holder & shape.paired).base, narrow(simt.thread()) >> spots_log2
        is_last, factors = simt.thread() >> spots_log2 == (simt.threads() - 1) >> spots_log2, 0j
        if is_last and base <= l < args.sweeps.L:
            factors = load(
                groups.factors, 2 * groups.offsets[first_group + (holder & shape.paired)] + l - base
            )
        while row < last_slot:
            simt.keep_rolled()
            c, s, d = order_rotation(l, narrow(base + 2 * row))
            turn = complex(_root_of_ratio(c, d) if s > 0 else 1.0, _root_of_ratio(s, d))
            store(_table(args, row, holder), e, turn)
            row = narrow(row + (simt.threads() >> spots_log2))
        if is_last:
            store(_table(args, last_slot, holder), e, factors)
            if with_spin:
                root = _root_of_ratio(2.0 * float(l) + 1.0, 1.0)
                store(_table(args, last_slot + 1, holder), e, complex(root, 0.0))

    @inline
    def sweep_orders(args: BlockSweeps, values: Complexes) -> None:
        last_slot, done = _last_slot(args), 0
        slot = narrow((simt.thread() >> args.shape.paired) & last_slot)
        while narrow(done) < last_slot:
            simt.keep_rolled()
            row = narrow(done if adjoint else last_slot - 1 - done)
            _sweep_alternate(args, values, row, row < slot)  # slot j lies j sweeps above the base order
            done = narrow(done + 1)

    @inline
    def lower_root(degree: int, mu: float, sign: float) -> float:
        n = float(narrow(max(degree, 0)))
        return sign * _root_of_ratio(n * (n - mu), 1.0) if n > mu else 0.0

    @inline
    def upper_root(degree: int, mu: float) -> float:
        n = float(narrow(max(degree, 0)))
        return _root_of_ratio(1.0, (n + 1.0) * (n + 1.0 + mu))

    @inline
    def sweep_spin(args: BlockSweeps, values: Complexes, first: int, most: int, resumes: bool) -> None:
        """`spin_rotation`, with k counted from a column's last sweep.

        S is a root of l - k times one of l + k, and the next sweep needs the same ones, a degree further on.
        """
        shape, column = args.shape, column_at(own_column(args.shape))
        count, sign = narrow(abs(column.spin_sweeps)), -1.0 if column.spin_sweeps < 0 else 1.0
        mu, k = float(column.scalar_order), 0 if adjoint else narrow(most - 1)
        lower, upper, turns = local_reals(SEGMENT), local_reals(SEGMENT), local_complexes(SEGMENT)
        for e in range(1, SEGMENT):  # as the sweep before the first would have left them
            lower[e - 1] = lower_root(first + travel * e - k, mu, sign)
            upper[e] = upper_root(first + travel * (e - 1) + k, mu)
        saved = advance(
            args.sweeps.carries, (simt.block() * args.sweeps.groups.spins.largest) << shape.columns_log2
        )
        carries, resumes = local_complexes(2), resumes and own_segment(shape) == 0
        upcoming, left = load(saved, simt.thread()) if resumes else 0j, most
        while left:
            simt.keep_rolled()
            carries[0], left = upcoming, narrow(left - 1)
            if resumes and left:
                upcoming = load(saved, (1 << shape.columns_log2) + simt.thread())
            k = narrow(most - 1 - left if adjoint else left)
            for e in range(1, SEGMENT):
                lower[SEGMENT - e], upper[e - 1] = lower[SEGMENT - 1 - e], upper[e]
            lower[0] = lower_root(first - k, mu, sign)
            upper[SEGMENT - 1] = upper_root(first + travel * (SEGMENT - 1) + k, mu)
            width, roots = (
                _root_of_ratio(mu + 2.0 * float(k) + 1.0, 1.0),
                _own_table(args, _last_slot(args) + 1),
            )
            for e in range(SEGMENT):
                store(turns, e, complex(width * roots[e].real * upper[e], lower[e] * upper[e]))
            _sweep_neighbours(args, values, turns, carries, k < count, saved)
            saved = advance(saved, 1 << shape.columns_log2)

    def kernel(args: BlockSweeps) -> None:
        shape, L = args.shape, args.sweeps.L
        if own_segment(shape) == 0:
            describe_column(args, adjoint)
            for chain in range(2 << args.sweeps.groups.size_log2):
                store(shared_array(args.shared.saved), (chain << shape.columns_log2) + simt.thread(), 0j)
        simt.barrier()
        base, values = column_at(0).base, local_complexes(SEGMENT)
        most = _most_spin_sweeps(args) if with_spin else 0
        first_group, travelled = narrow(block_task(args)[0]), 0
        if adjoint:
            clear_entries(args, base)
        else:
            _clear_padding(args)
        while narrow(base + travelled) < narrow(L):
            start = base + travelled if adjoint else L - 1 - travelled
            l = simt.opaque(start + travel * SEGMENT * own_segment(shape))
            if adjoint:
                _read_amplitudes(args, values, l)
                fill_table(args, first_group, start)
                _add_slabs(args, values, l)
                simt.barrier()
                if args.rotates:
                    change_basis(args, values, _last_slot(args), True)
                    sweep_orders(args, values)
                if with_spin and most:
                    sweep_spin(args, values, l, most, travelled > 0)
                write_entries(args, values, simt.opaque(l))
            else:
                start_reading(args, values, l)
                fill_table(args, first_group, start)
                finish_reading(args, values, l)
                if with_spin and most:
                    sweep_spin(args, values, l, most, travelled > 0)
                if args.rotates:
                    sweep_orders(args, values)
                    change_basis(args, values, _last_slot(args), True)
                _write_amplitudes(args, values, simt.opaque(l))
                simt.barrier()
            travelled = narrow(travelled + (SEGMENT << shape.segments_log2))

    return kernel


_BUSY_THREADS = 1024  # for each multiprocessor: with so many, more segments would only add work


def _log2(count: int) -> int:
    """Rounded up."""
    return (count - 1).bit_length()


def scratch_bytes(backend: CudaBackend, groups: int, channels: int, spin: int) -> int:
    return backend.complex_bytes * spin * (groups + 1) * max(8, backend.config.group_size << _log2(channels))


def _most_threads(backend: CudaBackend, with_spin: bool) -> int:
    """That have registers enough. Before compute capability 9, shuffles take some for a fallback."""
    if backend.limits.capability < (9, 0):
        return 256
    return 384 if with_spin and not backend.single else 512


def _shape(
    backend: CudaBackend, args: Sweeps, layout: PackingLayout, paired: bool, threads: int
) -> BlockShape:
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
    return BlockShape(width, segments, paired, sets)


def _shared_layout(backend: CudaBackend, shape: BlockShape, layout: PackingLayout) -> tuple[Shared, int]:
    """With the bytes that they take together."""
    columns, threads = 1 << shape.columns_log2, 1 << (shape.columns_log2 + shape.segments_log2)
    *starts, end = accumulate(
        [
            8 * COLUMN_FIELDS * columns // backend.complex_bytes,
            columns,
            2 * backend.config.group_size * columns,
            PITCH * (backend.config.group_size + 1) << (shape.segments_log2 + shape.paired),
            scan.link_count(threads) if shape.segments_log2 else 0,
            PITCH * threads * layout.packed,
        ]
    )
    return Shared(*starts), end * backend.complex_bytes


def _launch(
    backend: CudaBackend, args: Sweeps, layout: PackingLayout | None, adjoint: bool, rotates: bool
) -> Launch:
    """With no `layout`, it takes the groups' own coefficients."""
    if not (packs := layout is not None):
        own = numbers(args.coefficients)
        layout = PackingLayout(own, Operand(own, 0), stride=backend.config.group_size)
    assert layout is not None
    with_spin = args.groups.spins.largest > 0
    most = _most_threads(backend, with_spin)
    threads = min(backend.config.sweep_threads, 1 << (most.bit_length() - 1))
    while True:
        shape = _shape(backend, args, layout, packs and not layout.packed, threads)
        shared, nbytes = _shared_layout(backend, shape, layout)
        if nbytes <= backend.limits.shared_bytes:
            break
        threads //= 2
    blocks = -(-args.groups.total >> shape.paired) * shape.channel_sets
    carries = backend.complex_bytes * args.groups.spins.largest * blocks << shape.columns_log2
    args = args._replace(carries=backend.workspace("carries", carries) if carries else None)
    kernel, bounds = backend.kernel(sweeps, adjoint, with_spin), Bounds(most, 1)
    threads = 1 << (shape.columns_log2 + shape.segments_log2)
    walk = BlockSweeps(args, layout, shape, shared, packs, rotates)
    return backend.device.bind(kernel, walk, bounds, blocks, threads, nbytes)


def upload_roots(backend: CudaBackend, L: int) -> None:
    """A GPU works out its square roots as it goes, so it needs no table."""


def sweep(backend: CudaBackend, args: Sweeps, roots: None, adjoint: bool) -> Launch:
    return _launch(backend, args, None, adjoint, True)


def pack(
    backend: CudaBackend, args: Sweeps, roots: None, layout: PackingLayout, adjoint: bool, swept: bool
) -> list[Launch]:
    """Copy between the caller's layout and the groups' coefficients, or if `swept`, their amplitudes."""
    return [_launch(backend, args, layout, adjoint, swept)]
