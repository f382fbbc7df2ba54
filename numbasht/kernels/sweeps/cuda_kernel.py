"""The GPU's kernel for packing and the sweeps, in one pass over global memory. `cuda.py` launches it.

A block moves down its columns one tile of degrees at a time, or up them for the adjoint, and each thread
holds one segment of one column (`cuda_columns.py`). For each tile, the block

1. loads the caller's entries into registers, and meanwhile tabulates the tile's rotations in shared memory;
2. runs the spin sweeps, the order sweeps, and the change of basis to the Legendre recurrence's functions;
3. stores the amplitudes.

The adjoint takes the same steps in the opposite order. In a step of `iter`, it applies the `Correction`
before it stores.

A sweep is serial, but linear in its carry. So all the segments run at once: the first takes the carry that
left the previous tile, and the others start from zero. A scan (`cuda_scan.py`) then finds the carry that
should have entered each segment, and its effect is added. A large batch fills the card with one segment for
each column, and needs no scan.
"""

from collections.abc import Callable

from numbasht._compiler import simt
from numbasht._compiler.language import (
    Complexes,
    Reals,
    advance,
    as_uint32,
    inline,
    load,
    local_complexes,
    local_reals,
    scaled,
    store,
)
from numbasht.kernels.sweeps.common import order_rotation, rotated
from numbasht.kernels.sweeps.cuda_columns import (
    PITCH,
    SEGMENT,
    BlockSweeps,
    add_slabs,
    clear_entries,
    clear_padding,
    column_at,
    correct_segment,
    describe_column,
    finish_reading,
    first_group_and_channel,
    read_slab,
    shared_array,
    start_reading,
    thread_column,
    thread_segment,
    write_amplitudes,
    write_entries,
)
from numbasht.kernels.sweeps.cuda_scan import ALL_COLUMNS, buffer_index, carry_scan, shift_carries

# One step of a sweep takes a value, a carry and two factors. It returns the output, the next carry, and how
# much of the incoming carry each of those two contains.
StepResult = tuple[complex, complex, float, float]
Step = Callable[[complex, complex, complex], StepResult]


@inline
def _rotation_step(value: complex, carry: complex, cos_and_sin: complex) -> StepResult:
    output, next_carry = rotated(value, carry, cos_and_sin.real, cos_and_sin.imag)
    return output, next_carry, cos_and_sin.real, cos_and_sin.imag


@inline
def _basis_step(value: complex, carry: complex, factors: complex) -> StepResult:
    """Go from multiples of λ_lm to those of the recurrence's p[k]. The carry is the value at degree l + 2."""
    return scaled(value, factors.real) + scaled(carry, factors.imag), value, factors.imag, 0.0


@inline
def _adjoint_basis_step(value: complex, carry: complex, factors: complex) -> StepResult:
    return scaled(value, factors.real) + carry, scaled(value, factors.imag), 1.0, 0.0


@inline
def _root_of_ratio(a: float, b: float) -> float:
    """Return √(a / b) as a / √(a b), with neither a division nor a full square root, which are slow.

    If root² a b = 1 - error, the exact inverse root is root (1 - error)^(-1/2). Its series,
    1 + error / 2 + 3 error² / 8, is a third-order refinement: it takes 22 good bits past 53 in one step.
    """
    product = a * b
    root = simt.rough_inverse_root(product)
    error = 1.0 - (product * root) * root
    rough = a * root
    return rough + (rough * error) * (0.5 + 0.375 * error) if a > 0 else 0.0


@inline
def _order_sweep_count(args: BlockSweeps) -> int:
    """Return one less than the size of a group. This is also the number of the change of basis's table."""
    return as_uint32((1 << args.sweeps.groups.size_log2) - 1)


@inline
def _table_row(args: BlockSweeps, table: int, row: int) -> Complexes:
    """Return the 8 entries of a table that serve one segment of one group. Its rows are [segment, group]."""
    rows_log2 = args.shape.segments_log2 + args.shape.groups_log2
    return shared_array(args.shared.rotations + PITCH * ((table << rows_log2) + row))


@inline
def _thread_table_row(args: BlockSweeps, table: int) -> Complexes:
    groups_log2 = args.shape.groups_log2
    row = (thread_segment(args.shape) << groups_log2) + (simt.thread() & groups_log2)
    return _table_row(args, table, row)


def _tile_sweep(chains: int, step: Step, scan: Callable[..., None]) -> Callable[..., None]:
    """Return a sweep over a tile. With two chains, each carry goes to the next degree but one."""

    @inline
    def sweep_segment(
        values: Complexes, factors: Complexes, carries: Complexes, carry_weights: Reals, gains: Reals
    ) -> None:
        for i in range(SEGMENT):
            chain = i & (chains - 1)
            values[i], carries[chain], weight, gain = step(values[i], carries[chain], load(factors, i))
            carry_weights[i] = weight * gains[chain]
            gains[chain] *= gain

    @inline
    def sweep_tile(
        args: BlockSweeps,
        values: Complexes,  # [SEGMENT]
        factors: Complexes,  # [SEGMENT]: those of each step
        carries: Complexes,  # [chain]: from the previous tile for the first segment, and zero for the others
        active: bool,  # whether this thread's column takes part; all must call, for the barriers
        scanned: int,  # as `scan` takes it
        tile_carries: Complexes,  # [chain, column]: it receives the carries that leave this tile
    ) -> None:
        shape = args.shape
        carry_weights = local_reals(SEGMENT)  # how much of a carry into the segment each output would get
        gains = local_reals(2)  # and how much of it would leave the segment
        gains[0], gains[1] = 1.0, 1.0
        if shape.segments_log2 == 0:
            if active:
                sweep_segment(values, factors, carries, carry_weights, gains)
                for chain in range(chains):
                    store(
                        tile_carries, as_uint32(chain << shape.columns_log2) + simt.thread(), carries[chain]
                    )
            return
        if active:
            sweep_segment(values, factors, carries, carry_weights, gains)
        runs_log2 = shape.segments_log2 - 2
        index = buffer_index(thread_column(shape), thread_segment(shape), runs_log2)
        scan(carries, gains, shared_array(args.shared.scan_buffer), index, runs_log2, scanned, tile_carries)
        if active:
            for i in range(SEGMENT):
                values[i] += scaled(carries[i & (chains - 1)], carry_weights[i])

    return sweep_tile


def _tabulated_sweep(step: Step, scan: Callable[..., None]) -> Callable[..., None]:
    """Return a sweep of two chains whose factors, and whose carries between tiles, are in shared memory."""
    sweep_tile = _tile_sweep(2, step, scan)

    @inline
    def sweep(args: BlockSweeps, values: Complexes, table: int, active: bool) -> None:
        """A column that is not `active` takes the identity, which costs less than a branch within a warp."""
        factors = _thread_table_row(args, table) if active else shared_array(args.shared.identity)
        carries = local_complexes(2)
        tile_carries = shared_array(args.shared.tile_carries + (table << (args.shape.columns_log2 + 1)))
        columns = as_uint32(1 << args.shape.columns_log2)
        for chain in range(2):
            is_first_segment = simt.thread() < columns
            carries[chain] = load(tile_carries, chain * columns + simt.thread()) if is_first_segment else 0j
        sweep_tile(args, values, factors, carries, True, simt.ballot(active), tile_carries)

    return sweep


_spin_sweep = _tile_sweep(1, _rotation_step, carry_scan(1))
_order_sweep = _tabulated_sweep(_rotation_step, carry_scan(2))


@inline
def _spin_sweep_count(args: BlockSweeps) -> int:
    """Return the most spin sweeps that any of the block's columns needs."""
    count = 0
    if args.with_sweeps:
        for index in range(1 << args.shape.columns_log2):
            simt.keep_rolled()
            count = max(count, abs(column_at(index).spin_sweeps))
    return as_uint32(count)


@inline
def _lower_root(degree: int, mu: float, sign: float) -> float:
    """Return ±√(n (n - μ)) for n = `degree`, or 0 if n is not above μ."""
    n = float(as_uint32(max(degree, 0)))
    return sign * _root_of_ratio(n * (n - mu), 1.0) if n > mu else 0.0


@inline
def _upper_root(degree: int, mu: float) -> float:
    """Return 1 / √((n + 1) (n + 1 + μ)) for n = `degree`."""
    n = float(as_uint32(max(degree, 0)))
    return _root_of_ratio(1.0, (n + 1.0) * (n + 1.0 + mu))


def sweeps(adjoint: bool, with_spin: bool) -> Callable[[BlockSweeps], None]:
    """Return the kernel. The spin sweeps take so many registers that spin 0 is compiled without them."""
    direction = 1 if adjoint else -1  # along the degrees
    change_basis = _tabulated_sweep(_adjoint_basis_step if adjoint else _basis_step, shift_carries)

    @inline
    def fill_tables(args: BlockSweeps, first_group: int, tile_start: int) -> None:
        """Tabulate what all the slots and channels of a group share, for each degree of the tile.

        There is a table of (C, S) for each order sweep, then one of the change of basis's factors, and with
        spin one of √(2 l + 1). A thread serves one degree of one group, in every few tables.
        """
        shape = args.shape
        groups = args.sweeps.groups
        sweep_count = _order_sweep_count(args)
        table_size_log2 = 3 + shape.segments_log2 + shape.groups_log2
        i = simt.thread() & 7
        row = (simt.thread() & ((1 << table_size_log2) - 1)) >> 3
        l = simt.opaque(tile_start + direction * (SEGMENT * (row >> shape.groups_log2) + i))
        base = column_at(row & shape.groups_log2).base
        table = as_uint32(simt.thread()) >> table_size_log2
        # The block's last threads have the fewest tables of rotations, so they fill the other two.
        is_last = simt.thread() >> table_size_log2 == (simt.threads() - 1) >> table_size_log2
        factors = 0j
        if is_last and base <= l < args.sweeps.L:
            first_step = groups.offsets[first_group + (row & shape.groups_log2)]
            factors = load(groups.factors, 2 * first_step + l - base)
        while table < sweep_count:
            simt.keep_rolled()
            c, s, d = order_rotation(l, as_uint32(base + 2 * table))
            cos_and_sin = complex(_root_of_ratio(c, d) if s > 0 else 1.0, _root_of_ratio(s, d))
            store(_table_row(args, table, row), i, cos_and_sin)
            table = as_uint32(table + (simt.threads() >> table_size_log2))
        if is_last:
            store(_table_row(args, sweep_count, row), i, factors)
            if with_spin:
                root = _root_of_ratio(2.0 * float(l) + 1.0, 1.0)
                store(_table_row(args, sweep_count + 1, row), i, complex(root, 0.0))

    @inline
    def sweep_orders(args: BlockSweeps, values: Complexes) -> None:
        """Run the order sweeps. Sweep j leads from slot j + 1 to slot j, and takes all the slots above j."""
        sweep_count = _order_sweep_count(args)
        slot = as_uint32((simt.thread() >> args.shape.groups_log2) & sweep_count)
        done = 0
        while as_uint32(done) < sweep_count:
            simt.keep_rolled()
            sweep = as_uint32(done if adjoint else sweep_count - 1 - done)
            _order_sweep(args, values, sweep, sweep < slot)
            done = as_uint32(done + 1)

    @inline
    def sweep_spin(args: BlockSweeps, values: Complexes, l: int, sweep_count: int, resumes: bool) -> None:
        """Run the spin sweeps on the segment from degree l on. With `resumes`, there was an earlier tile.

        With k counting a column's sweeps from its last, and μ for its scalar order, `spin_rotation` becomes

            C = √((μ + 2k + 1) (2l + 1)) upper_root(l + k)        S = lower_root(l - k) upper_root(l + k)

        Each sweep needs the same roots as the one before, a degree further on. So they are shifted through
        the registers, and only two are new. The carries between tiles wait in global memory.
        """
        shape = args.shape
        column = column_at(thread_column(shape))
        column_sweeps = as_uint32(abs(column.spin_sweeps))
        sign = -1.0 if column.spin_sweeps < 0 else 1.0
        mu = float(column.scalar_order)
        k = 0 if adjoint else as_uint32(sweep_count - 1)
        lower = local_reals(SEGMENT)
        upper = local_reals(SEGMENT)
        rotations = local_complexes(SEGMENT)
        for i in range(1, SEGMENT):  # as a sweep before the first would have left them
            lower[i - 1] = _lower_root(l + direction * i - k, mu, sign)
            upper[i] = _upper_root(l + direction * (i - 1) + k, mu)

        first_carry = (simt.block() * args.sweeps.groups.spins.largest) << shape.columns_log2
        tile_carries = advance(args.sweeps.carries, first_carry)
        carries = local_complexes(2)
        has_carry = resumes and thread_segment(shape) == 0
        next_carry = load(tile_carries, simt.thread()) if has_carry else 0j
        remaining = sweep_count
        while remaining:
            simt.keep_rolled()
            carries[0] = next_carry
            remaining = as_uint32(remaining - 1)
            if has_carry and remaining:  # loaded a sweep ahead, to hide the latency
                next_carry = load(tile_carries, (1 << shape.columns_log2) + simt.thread())
            k = as_uint32(sweep_count - 1 - remaining if adjoint else remaining)
            for i in range(1, SEGMENT):
                lower[SEGMENT - i] = lower[SEGMENT - 1 - i]
                upper[i - 1] = upper[i]
            lower[0] = _lower_root(l - k, mu, sign)
            upper[SEGMENT - 1] = _upper_root(l + direction * (SEGMENT - 1) + k, mu)
            order_root = _root_of_ratio(mu + 2.0 * float(k) + 1.0, 1.0)
            degree_roots = _thread_table_row(args, _order_sweep_count(args) + 1)
            for i in range(SEGMENT):
                cos = order_root * degree_roots[i].real * upper[i]
                store(rotations, i, complex(cos, lower[i] * upper[i]))
            _spin_sweep(args, values, rotations, carries, k < column_sweeps, ALL_COLUMNS, tile_carries)
            tile_carries = advance(tile_carries, 1 << shape.columns_log2)

    def kernel(args: BlockSweeps) -> None:
        shape = args.shape
        L = args.sweeps.L
        if thread_segment(shape) == 0:
            describe_column(args, adjoint)
            for chain in range(2 << args.sweeps.groups.size_log2):  # no carry enters the first tile
                store(
                    shared_array(args.shared.tile_carries), (chain << shape.columns_log2) + simt.thread(), 0j
                )
        if simt.thread() < SEGMENT:  # C = 0 and S = -1 pass each value on, and leave a carry of zero.
            store(shared_array(args.shared.identity), simt.thread(), complex(0.0, -1.0))
        simt.barrier()
        base = column_at(0).base
        values = local_complexes(SEGMENT)
        spin_sweeps = _spin_sweep_count(args) if with_spin else 0
        first_group = as_uint32(first_group_and_channel(args)[0])
        if adjoint:
            clear_entries(args, base)
        else:
            clear_padding(args)

        degrees_done = 0
        while as_uint32(base + degrees_done) < as_uint32(L):
            tile_start = base + degrees_done if adjoint else L - 1 - degrees_done
            # `opaque` stops the optimiser from keeping the addresses that follow from l in registers.
            l = simt.opaque(tile_start + direction * SEGMENT * thread_segment(shape))
            if adjoint:
                read_slab(args, values, l, 0)
                if args.sweeps.slabs > 1:  # The tables are filled while the first two slabs arrive.
                    terms = local_complexes(SEGMENT)
                    read_slab(args, terms, l, 1)
                    fill_tables(args, first_group, tile_start)
                    add_slabs(args, values, terms, l)
                else:  # To add a slab of zeros in the same code would slow a large batch by up to a tenth.
                    fill_tables(args, first_group, tile_start)
                simt.barrier()
                if args.with_sweeps:
                    change_basis(args, values, _order_sweep_count(args), True)
                    sweep_orders(args, values)
                if with_spin and spin_sweeps:
                    sweep_spin(args, values, l, spin_sweeps, degrees_done > 0)
                if args.sweeps.correction.step:
                    correct_segment(args, values, simt.opaque(l))
                write_entries(args, values, simt.opaque(l))
            else:
                start_reading(args, values, l)
                fill_tables(args, first_group, tile_start)
                finish_reading(args, values, l)
                if with_spin and spin_sweeps:
                    sweep_spin(args, values, l, spin_sweeps, degrees_done > 0)
                if args.with_sweeps:
                    sweep_orders(args, values)
                    change_basis(args, values, _order_sweep_count(args), True)
                write_amplitudes(args, values, simt.opaque(l))
                simt.barrier()
            degrees_done = as_uint32(degrees_done + (SEGMENT << shape.segments_log2))

    return kernel
