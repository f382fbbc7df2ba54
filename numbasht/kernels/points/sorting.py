"""A stable radix sort of 64-bit keys, on either device.

Each pass is a counting sort on one digit, lowest digit first. It counts the digit's values in each block of
keys, turns those counts into the places where each block's keys go, and moves the keys. Every block has
counts of its own, so no step needs atomic operations, and the order is the same on every run.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from numbasht._compiler import simt
from numbasht._compiler.binding import Kernel, Memory
from numbasht._compiler.cuda import Bounds
from numbasht._compiler.language import Ints, Longs, advance, as_uint32, inline
from numbasht._devices.base import Backend, Launch
from numbasht._devices.cuda.backend import CudaBackend

BLOCK_KEYS = 2048
_LANES = 32
_CPU_DIGIT_BITS = 14
_GPU_DIGIT_BITS = 9  # a warp keeps a counter for each value of a digit in shared memory


class Digit(NamedTuple):
    first_bit: int
    bits: int
    values: int  # at most 2**bits


class SortingPass(NamedTuple):
    source: Longs
    target: Longs
    counts: Ints  # [block, value]; then the number of keys with that value in earlier blocks
    totals: Ints  # [value + 1]; then the number of keys with lower values
    size: int
    blocks: int
    digit: Digit


def _pass_over_totals(args: SortingPass) -> SortingPass:
    """Return arguments with which the kernel that accumulates counts accumulates the totals instead."""
    values = args.digit.values
    grand_total = Memory(args.totals.address + 4 * values, 0, args.totals)
    one_value = args.digit._replace(values=1)
    return args._replace(counts=args.totals, totals=grand_total, blocks=values, digit=one_value)


@inline
def _digit_of(args: SortingPass, key: int) -> int:
    return (key >> args.digit.first_bit) & ((1 << args.digit.bits) - 1)


@inline
def _exclusive_scan(counts: Ints, size: int, stride: int, total: int) -> int:
    """Replace each count by `total` plus the counts before it, and return the sum of them all."""
    for index in range(size):
        count = counts[index * stride]
        counts[index * stride] = total
        total += count
    return total


# On a CPU, a task takes whole blocks.


@inline
def count_block(args: SortingPass, block: int, _row: int, _layer: int) -> None:
    counts = advance(args.counts, block * args.digit.values)
    for value in range(args.digit.values):
        counts[value] = 0
    for index in range(block * BLOCK_KEYS, min((block + 1) * BLOCK_KEYS, args.size)):
        counts[_digit_of(args, args.source[index])] += 1


@inline
def scan_blocks(args: SortingPass, value: int, _row: int, _layer: int) -> None:
    args.totals[value] = _exclusive_scan(advance(args.counts, value), args.blocks, args.digit.values, 0)


@inline
def move_block(args: SortingPass, block: int, _row: int, _layer: int) -> None:
    counts = advance(args.counts, block * args.digit.values)
    for index in range(block * BLOCK_KEYS, min((block + 1) * BLOCK_KEYS, args.size)):
        key = args.source[index]
        value = _digit_of(args, key)
        args.target[args.totals[value] + counts[value]] = key
        counts[value] += 1


def _cpu_pass(backend: Backend, args: SortingPass) -> list[Launch]:
    return [
        backend.each(count_block, args, (args.blocks, 1, 1), slow=True, double=True),
        backend.each(scan_blocks, args, (args.digit.values, 1, 1), slow=True, double=True),
        backend.each(scan_blocks, _pass_over_totals(args), (1, 1, 1), slow=True, double=True),
        backend.each(move_block, args, (args.blocks, 1, 1), slow=True, double=True),
    ]


# On a GPU, a thread block is one warp, which takes a block of keys 32 at a time.


@inline
def _lanes_with_value(value: int, has_key: bool) -> int:
    """Return a mask of the lanes whose key has the same value of the digit as this lane's."""
    lanes = simt.ballot(has_key)
    for bit in range(_GPU_DIGIT_BITS):
        ones = simt.ballot(value >> bit & 1 != 0)
        lanes &= ones if value >> bit & 1 else ~ones
    return lanes


def rank_keys(moves: bool) -> Callable[[SortingPass], None]:
    """Return the kernel that counts a block's keys, or the one that `moves` them.

    Both number the keys of each value in order. The first starts from zero and keeps the last numbers as
    the counts. The second starts from where the block's keys go, so that a key's number is its place.
    """

    def kernel(args: SortingPass) -> None:
        lane = simt.thread()
        next_ranks = simt.shared_longs()
        counts = advance(args.counts, simt.block() * args.digit.values)
        for value in range(lane, args.digit.values, _LANES):
            next_ranks[value] = args.totals[value] + counts[value] if moves else 0

        first = simt.block() * BLOCK_KEYS
        stop = min(first + BLOCK_KEYS, args.size)
        key = args.source[min(first + lane, stop - 1)]
        while first < stop:
            next_key = args.source[min(first + _LANES + lane, stop - 1)]  # it loads during the work below
            has_key = first + lane < stop
            value = as_uint32(_digit_of(args, key))
            peers = _lanes_with_value(value, has_key)
            simt.barrier()
            rank = next_ranks[value] + simt.count_bits(peers & ((1 << lane) - 1))
            simt.barrier()
            if peers >> lane == 1:  # this lane is the last of its peers
                next_ranks[value] = rank + 1
            if moves and has_key:
                args.target[rank] = key
            key = next_key
            first += _LANES

        if not moves:
            simt.barrier()
            for value in range(lane, args.digit.values, _LANES):
                counts[value] = next_ranks[value]

    return kernel


def scan_counts() -> Callable[[SortingPass], None]:
    def kernel(args: SortingPass) -> None:
        """A warp accumulates the counts of one value, and each lane takes a 32nd of the blocks."""
        lane = simt.thread()
        stride = args.digit.values
        blocks_per_lane = (args.blocks + _LANES - 1) // _LANES
        first = min(lane * blocks_per_lane, args.blocks)
        size = min(blocks_per_lane, args.blocks - first)
        counts = advance(args.counts, first * stride + simt.block())

        total = 0
        for index in range(size):
            total += counts[index * stride]
        lane_totals = simt.shared_longs()
        lane_totals[lane] = total
        simt.barrier()

        before = 0
        for other in range(lane):
            before += lane_totals[other]
        total = _exclusive_scan(counts, size, stride, before)
        if lane == _LANES - 1:
            args.totals[simt.block()] = total

    return kernel


def _gpu_pass(backend: CudaBackend, args: SortingPass) -> list[Launch]:
    def bind(kernel: Kernel, arguments: SortingPass, warps: int) -> Launch:
        shared_bytes = 8 * max(args.digit.values, _LANES)
        return backend.device.bind(kernel, arguments, Bounds(_LANES, 1), warps, _LANES, shared_bytes)

    return [
        bind(Kernel(rank_keys, (False,)), args, args.blocks),
        bind(Kernel(scan_counts), args, args.digit.values),
        bind(Kernel(scan_counts), _pass_over_totals(args), 1),
        bind(Kernel(rank_keys, (True,)), args, args.blocks),
    ]


def _split_into_digits(first_bit: int, values: int, most_bits: int) -> list[Digit]:
    """Split a field of the keys into the fewest digits, of about equal length."""
    field_bits = (values - 1).bit_length()
    passes = -(-field_bits // most_bits)
    bits = -(-field_bits // passes)
    return [
        Digit(first_bit + shift, bits, min(1 << bits, ((values - 1) >> shift) + 1))
        for shift in range(0, field_bits, bits)
    ]


class RadixSort:
    """Sorts keys by some of their `fields`, lowest first. Each is its first bit and its number of values."""

    def __init__(self, backend: Backend, fields: list[tuple[int, int]]) -> None:
        self._backend = backend
        most_bits = _CPU_DIGIT_BITS if backend.ordinal is None else _GPU_DIGIT_BITS
        self._digits = [digit for field in fields for digit in _split_into_digits(*field, most_bits)]

    def count_bytes(self, size: int) -> int:
        """Return the size of the buffer for the counts and the totals."""
        blocks = -(-size // BLOCK_KEYS)
        return 4 * (max(digit.values for digit in self._digits) * (blocks + 1) + 1)

    def input_buffer(self, keys: Memory, spare: Memory) -> Memory:
        """Return where the unsorted keys must be. The passes go to and fro, and end in `keys`."""
        return spare if len(self._digits) % 2 else keys

    def launches(self, keys: Memory, spare: Memory, count_buffer: Memory, size: int) -> list[Launch]:
        backend = self._backend
        source = self.input_buffer(keys, spare)
        target = spare if source is keys else keys
        launches = []
        for digit in self._digits:
            counts = Memory(count_buffer.address + 4 * (digit.values + 1), 0, count_buffer)
            args = SortingPass(source, target, counts, count_buffer, size, -(-size // BLOCK_KEYS), digit)
            launches += (
                _gpu_pass(backend, args) if isinstance(backend, CudaBackend) else _cpu_pass(backend, args)
            )
            source, target = target, source
        return launches
