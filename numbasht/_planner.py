"""Launch configurations, as a pure function of a problem's sizes and a device's limits.

The constants were measured on an H100 80GB HBM3 with `benchmarks/calibrate.py`. Other cards get the same
shapes within their own limits.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from numbasht.kernels.cuda.legendre import analysis_shared_bytes


class Limits(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # that one block may ask for


class Sizes(NamedTuple):
    L: int
    orders: int
    pairs: int  # of rings
    channels: int  # maps in a batch, twice that if they are complex


class Blocks(NamedTuple):
    """The shape of a Legendre kernel's blocks."""

    warp_pairs: int
    warps: int
    resident: int  # blocks on a multiprocessor, which sets the registers of a thread

    @property
    def pairs(self) -> int:
        return self.warp_pairs * self.warps


@dataclass(frozen=True)
class CudaConfig:
    """Opaque: print it, or pass it to another plan. Its fields may change in any release."""

    tile_product: str
    group_size: int
    synthesis: Blocks
    analysis: Blocks
    slabs: int  # separate sums in analysis, at most; a batch that fills the card needs fewer
    sweep_threads: int
    fft_points: int  # lines are cut into pieces of this size where their lengths allow
    fft_shared_points: int  # longer FFTs make their passes through global memory
    fft_threads: int  # on a multiprocessor


@dataclass(frozen=True)
class CpuConfig:
    """Opaque: print it, or pass it to another plan. Its fields may change in any release."""

    vector_lanes: int
    vector_registers: int


Config = CudaConfig | CpuConfig


def tile_products(capability: tuple[int, int]) -> list[str]:
    """Those that a card can run, fastest first."""
    needs = {"m16n8k4": (9, 0), "m8n8k4": (8, 0), "shuffle": (0, 0)}
    return [name for name, lowest in needs.items() if capability >= lowest]


def slabs_to_fill(limits: Limits, analysis: Blocks, blocks: int) -> int:
    """Enough for about four rounds of blocks, as the longest takes three times the mean."""
    return -(-4 * limits.multiprocessors * analysis.resident // blocks)


def configure(sizes: Sizes, limits: Limits) -> CudaConfig:
    analysis = Blocks(40, 4, 2)
    groups = -(-sizes.orders // 8)
    return CudaConfig(
        tile_product=tile_products(limits.capability)[0],
        group_size=8,
        synthesis=Blocks(32, 4, 3),
        analysis=analysis,
        slabs=min(
            slabs_to_fill(limits, analysis, groups * sizes.channels), -(-sizes.pairs // analysis.pairs)
        ),
        sweep_threads=128 if sizes.L <= 88 else 256,
        fft_points=min(4096, limits.shared_bytes // 16),
        fft_shared_points=limits.shared_bytes // 16,
        fft_threads=768,
    )


def check_config(config: CudaConfig, limits: Limits) -> None:
    """A configuration made for one card may ask too much of another."""
    if config.tile_product not in tile_products(limits.capability):
        raise ValueError(
            f"config uses the tile product {config.tile_product}, which compute capability "
            f"{limits.capability[0]}.{limits.capability[1]} lacks"
        )
    needed = max(16 * config.fft_shared_points, analysis_shared_bytes(config.analysis.warps))
    if needed > limits.shared_bytes:
        raise ValueError(f"config needs {needed} bytes of shared memory; this GPU has {limits.shared_bytes}")


class FftLaunch(NamedTuple):
    points: int  # the largest FFT that it takes
    threads: int


def fft_launches(config: CudaConfig, limits: Limits, largest: int, pieces: int) -> list[FftLaunch]:
    """Size classes for shared memory, largest first, so that short FFTs do not hold a long one's share."""
    launches = []
    points = min(largest, config.fft_shared_points)
    while True:
        resident = max(1, (limits.shared_bytes + 1024) // (16 * points + 1024))
        threads = max(32, min(config.fft_threads // resident, points // 8))
        threads = max(threads, min(points // 8, 128))
        launches.append(FftLaunch(points, 1 << (threads.bit_length() - 1)))
        if points <= 1024 or pieces <= limits.multiprocessors * resident:
            return launches
        points = 1 << ((points - 1).bit_length() - 1)
