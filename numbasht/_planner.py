"""Launch configurations, as a pure function of a problem's sizes and a device's limits.

The constants were measured on an H100 80GB HBM3 with `benchmarks/calibrate.py`. Other cards get the same
shapes within their own limits.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from numbasht._devices.cuda.backend import Limits
from numbasht.kernels.legendre.cuda import Blocks, analysis_buffer, slabs_to_fill
from numbasht.kernels.ring_fft.cuda_tables import FEWEST_CELLS

_DENSE_RINGS = 1100  # beyond this the host takes too long to make the matrices
_MOST_SLABS = 4  # the sweeps add them up one after another
_TILE_PRODUCTS = {"m16n8k4": (9, 0), "m8n8k4": (8, 0), "shuffle": (0, 0)}  # the capability that each needs
_HALF_PRODUCTS = {"m16n8k16": (8, 0), "m16n8k8": (0, 0)}
_ALLOWED: dict[str, range | tuple[int, ...]] = {
    "group_size": (1, 2, 4, 8),
    "slabs": range(1, 1 << 16),
    "sweep_threads": (32, 64, 128, 256, 512),
    "fft_cells": range(FEWEST_CELLS, 1 << 16),
    "fft_threads": range(128, 1025, 32),  # see `fft_classes`
    "dense_rings": range(_DENSE_RINGS + 1),
}


class Sizes(NamedTuple):
    L: int
    orders: int
    pairs: int  # of rings
    channels: int  # maps in a batch, twice that if they are complex
    single: bool = False


@dataclass(frozen=True)
class CudaConfig:
    """Opaque: print it, or pass it to another plan. Its fields may change in any release."""

    tile_product: str
    half_product: str  # which takes its place in single precision
    group_size: int
    synthesis: Blocks
    analysis: Blocks
    slabs: int  # separate sums in analysis, at most; a batch that fills the card needs fewer
    sweep_threads: int  # at most
    fft_cells: int  # complex numbers that a block may hold, within the card's limit
    fft_threads: int  # on a multiprocessor
    dense_rings: int  # grids of up to this many rings are resampled in θ by a matrix product, not by FFTs


def tile_products(capability: tuple[int, int]) -> list[str]:
    """Those that a card can run, fastest first."""
    return [name for name, lowest in _TILE_PRODUCTS.items() if capability >= lowest]


def half_products(capability: tuple[int, int]) -> list[str]:
    return [name for name, lowest in _HALF_PRODUCTS.items() if capability >= lowest]


def analysis_shared_bytes(warps: int) -> int:
    return 2 * 16 * analysis_buffer(False, warps)


def _sweep_threads(L: int, blocks_per_multiprocessor: float) -> int:
    """Wide blocks shorten each serial chain; narrow ones do less work, given enough to fill a card."""
    threads = 128 if blocks_per_multiprocessor >= 6 else 256 if blocks_per_multiprocessor >= 1.5 else 512
    return threads if threads == 128 else min(threads, max(32, 1 << (L - 1).bit_length()))


def _legendre_blocks(sizes: Sizes, capability: tuple[int, int], is_batch: bool) -> tuple[Blocks, Blocks]:
    """Larger tiles add to memory less often, but waste more at the ends of the rings."""
    tile_product = tile_products(capability)[0]
    if sizes.single:
        is_hopper = capability == (9, 0)  # the assemblers for other cards need more registers
        resident_warps = 12 if is_hopper else 8
        synthesis = Blocks(64, 2, resident_warps // 2)
        if is_batch and sizes.pairs <= 128:
            warps = -(-sizes.pairs // 32)
            analysis = Blocks(32, warps, resident_warps // warps)
            return analysis if warps == 1 else synthesis, analysis
        return synthesis, Blocks(48 if is_hopper else 32, 4, resident_warps // 4)
    if tile_product == "shuffle":  # the most that fits in the registers
        return Blocks(16, 4, 2), Blocks(4, 4, 2)
    return Blocks(32, 2, 6), Blocks(40 if sizes.pairs >= 1536 and tile_product == "m16n8k4" else 32, 4, 2)


def _group_size(sizes: Sizes) -> int:
    """A small transform waits for its chain of sweeps, which smaller groups shorten, not for its products."""
    products = sizes.pairs * sizes.L * sizes.orders * sizes.channels
    if sizes.L < 64 or products >= 1 << 27:
        return 8
    return 2 if sizes.L > 128 and products < 1 << 24 else 4


def configure(sizes: Sizes, limits: Limits) -> CudaConfig:
    tile_product, group_size = tile_products(limits.capability)[0], _group_size(sizes)
    column_sets = -(-sizes.orders // group_size) * -(-sizes.channels * group_size // 8)
    crowding = column_sets / limits.multiprocessors
    synthesis, analysis = _legendre_blocks(sizes, limits.capability, crowding >= 8)
    slabs = min(slabs_to_fill(limits, analysis, column_sets), -(-sizes.pairs // analysis.pairs), _MOST_SLABS)
    return CudaConfig(
        tile_product=tile_product,
        half_product=half_products(limits.capability)[0],
        group_size=group_size,
        synthesis=synthesis,
        analysis=analysis,
        slabs=slabs,
        sweep_threads=_sweep_threads(sizes.L, crowding),
        fft_cells=28000,
        fft_threads=512 if sizes.single else 384,
        dense_rings=_DENSE_RINGS if limits.float64_slowdown == 1 or sizes.single else 0,
    )


def candidates(limits: Limits) -> dict[str, list[Any]]:
    """The values that the tuner tries for each field."""
    analysis = Blocks(24, 4, 2), Blocks(32, 4, 2), Blocks(40, 4, 2), Blocks(40, 8, 1)
    return {
        "analysis": [
            blocks for blocks in analysis if analysis_shared_bytes(blocks.warps) <= limits.shared_bytes
        ],
        "synthesis": [Blocks(32, 1, 12), Blocks(32, 2, 6), Blocks(32, 4, 3), Blocks(48, 4, 2)],
        "group_size": [8, 4, 2],
        "slabs": [1, 2, 4, 8],
        "sweep_threads": [64, 128, 256, 512],
        "fft_threads": [256, 384, 512],
        "fft_cells": [1200, 2400, 4700, 7200, 14000, 28000],
        "dense_rings": [0, _DENSE_RINGS],
    }


def _check_field(name: str, value: Any, allowed: range | tuple[int, ...]) -> None:
    if type(value) is not int or value not in allowed:
        if isinstance(allowed, tuple):
            wanted = f"one of {allowed}"
        else:
            kind = "an int" if allowed.step == 1 else f"a multiple of {allowed.step}"
            wanted = f"{kind} from {allowed[0]} to {allowed[-1]}"
        raise ValueError(f"config.{name} must be {wanted}; got {value!r}")


def _check_blocks(name: str, blocks: Any, pairs_at_once: int, warps: range) -> None:
    """The upper bounds leave a thread 64 registers at least, and the compiler a loop that it can unroll."""
    if not isinstance(blocks, Blocks):
        raise ValueError(f"config.{name} must be a Blocks; got {blocks!r}")
    _check_field(f"{name}.warp_pairs", blocks.warp_pairs, range(pairs_at_once, 129, pairs_at_once))
    _check_field(f"{name}.warps", blocks.warps, warps)
    _check_field(f"{name}.resident", blocks.resident, range(1, 32 // blocks.warps + 1))


def _check_fields(config: CudaConfig) -> None:
    """What the kernels assume on any card."""
    for name, known in ("tile_product", _TILE_PRODUCTS), ("half_product", _HALF_PRODUCTS):
        if not isinstance(product := getattr(config, name), str) or product not in known:
            raise ValueError(f"config.{name} must be one of {tuple(known)}; got {product!r}")
    _check_blocks("synthesis", config.synthesis, 16, range(1, 17))
    _check_blocks("analysis", config.analysis, 4, range(1, 9))
    for name, allowed in _ALLOWED.items():
        _check_field(name, getattr(config, name), allowed)


def check_config(config: CudaConfig, limits: Limits) -> None:
    """A configuration may have been edited, and one made for one card may ask too much of another."""
    _check_fields(config)
    for product in config.tile_product, config.half_product:
        if product not in tile_products(limits.capability) + half_products(limits.capability):
            raise ValueError(
                f"config uses the tile product {product}, which compute capability "
                f"{limits.capability[0]}.{limits.capability[1]} lacks"
            )
    needed = analysis_shared_bytes(config.analysis.warps)
    if needed > limits.shared_bytes:
        raise ValueError(f"config needs {needed} bytes of shared memory; this GPU has {limits.shared_bytes}")
