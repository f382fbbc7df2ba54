"""The planner, which chooses a GPU's launch configuration from a problem's sizes and the card's limits alone.

The constants were measured on an H100 80GB HBM3 with `benchmarks/calibrate.py`. Other cards get the same
shapes within their own limits.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

from numbasht._devices.cuda.backend import Limits
from numbasht.kernels.legendre import cuda_analysis
from numbasht.kernels.legendre.cuda import Blocks, slabs_to_fill
from numbasht.kernels.ring_fft.cuda_tables import FEWEST_CELLS

_DENSE_RINGS = 1100  # With more, the host takes too long to make the matrices.
_MOST_SLABS = 4  # The sweeps add them up one after another, so more would slow those.
# The versions of a warp's matrix product, fastest first, with the compute capability that each needs.
_TILE_PRODUCTS = {"m16n8k4": (9, 0), "m8n8k4": (8, 0), "shuffle": (0, 0)}
_HALF_PRODUCTS = {"m16n8k16": (8, 0), "m16n8k8": (0, 0)}
_ALLOWED: dict[str, range | tuple[int, ...]] = {
    "group_size": (1, 2, 4, 8),
    "slabs": range(1, 1 << 16),
    "sweep_threads": (32, 64, 128, 256, 512),
    "fft_cells": range(FEWEST_CELLS, 1 << 16),
    "fft_threads": range(128, 1025, 32),
    "dense_rings": range(_DENSE_RINGS + 1),
}


class Sizes(NamedTuple):
    """All that the planner knows of a problem."""

    L: int
    orders: int
    pairs: int  # of rings
    channels: int  # the maps in a batch, or twice that if they are complex
    single: bool = False


@dataclass(frozen=True)
class CudaConfig:
    """Opaque: print it, or pass it to another plan. Its fields may change in any release."""

    tile_product: str  # the version of a warp's matrix product
    half_product: str  # the same for single precision, which multiplies float16 numbers
    group_size: int  # the orders that share a recurrence
    synthesis: Blocks  # of the Legendre product
    analysis: Blocks
    analysis_of_few: Blocks  # the same on one band of rings, or on the few rings of `iter`
    slabs: int  # the most separate sums over the rings in analysis. A batch that fills the card needs fewer.
    sweep_threads: int  # the most threads in a block of the sweeps
    fft_cells: int  # the complex numbers that a block of the FFTs may hold, within the card's limit
    fft_threads: int  # on a multiprocessor
    dense_rings: int  # Grids of up to this many rings are resampled in θ by a matrix product, not by FFTs.


def tile_products(capability: tuple[int, int]) -> list[str]:
    """Return the products in double precision that a card can run, fastest first."""
    return [name for name, lowest in _TILE_PRODUCTS.items() if capability >= lowest]


def half_products(capability: tuple[int, int]) -> list[str]:
    """Return the products for single precision that a card can run, fastest first."""
    return [name for name, lowest in _HALF_PRODUCTS.items() if capability >= lowest]


def analysis_shared_bytes(warps: int) -> int:
    """Return the shared memory that a block of analysis takes in double precision, for its two buffers."""
    return 2 * 16 * cuda_analysis.buffer_size(warps)


def _sweep_threads(L: int, blocks_per_multiprocessor: float) -> int:
    """Wide blocks shorten each serial chain. Narrow ones do less work, if there are enough to fill a card."""
    if blocks_per_multiprocessor >= 6:
        return 128
    widest = 256 if blocks_per_multiprocessor >= 1.5 else 512
    return min(widest, max(32, 1 << (L - 1).bit_length()))


def _legendre_blocks(sizes: Sizes, capability: tuple[int, int], is_full: bool) -> tuple[Blocks, Blocks]:
    """Return the shapes of the blocks of synthesis and of analysis. `is_full` says that they fill the card.

    Larger tiles of rings add to memory less often, but compute more terms that are negligible. Two channels
    share a recurrence in synthesis, unless that would leave many columns empty.
    """
    is_hopper = capability == (9, 0)  # The assemblers for other cards need more registers.
    shares = is_hopper and is_full and sizes.pairs > 128 and (sizes.channels % 2 == 0 or sizes.channels > 16)
    if sizes.single:
        resident_warps = 12 if is_hopper else 8
        synthesis = Blocks(32, 4, 3, column_sets=2) if shares else Blocks(64, 2, resident_warps // 2)
        if is_full and sizes.pairs <= 128:
            warps = -(-sizes.pairs // 32)
            analysis = Blocks(32, warps, resident_warps // warps)
            return analysis if warps == 1 else synthesis, analysis
        return synthesis, Blocks(48 if is_hopper else 32, 4, resident_warps // 4)
    if tile_products(capability)[0] == "shuffle":  # Larger tiles would not fit in the registers.
        return Blocks(16, 4, 2), Blocks(8, 4, 2)
    if is_hopper and sizes.L > 3072 and sizes.pairs >= 1536:
        synthesis = Blocks(32, 4, 2, column_sets=2) if shares else Blocks(48, 2, 4)
    else:
        synthesis = Blocks(16, 4, 3, column_sets=2) if shares else Blocks(32, 2, 6)
    return synthesis, Blocks(32, 4, 2)


def _group_size(sizes: Sizes) -> int:
    """A small transform waits for its chain of sweeps, which smaller groups shorten, not for its products.

    In a batch, other channels fill the columns that a smaller group leaves, so fewer sweeps cost no more
    products. But with hundreds of channels, the groups' narrower writes cost more than that saves.
    """
    products = sizes.pairs * sizes.L * sizes.orders * sizes.channels
    is_moderate_batch = 32 <= sizes.channels <= 128 and sizes.L <= 1024
    if sizes.L < 64 or (products >= 1 << 27 and not is_moderate_batch):
        return 8
    return 2 if sizes.L > 128 and products < 1 << 24 else 4


def _fft_threads(sizes: Sizes, capability: tuple[int, int]) -> int:
    """Take as many as leave each thread enough registers. The assembler for capability 12 needs more."""
    if sizes.single:
        return 512
    return 256 if capability >= (12, 0) else 384


def configure(sizes: Sizes, limits: Limits) -> CudaConfig:
    group_size = _group_size(sizes)
    # A block of the Legendre product or of the sweeps takes 8 columns. A column is one order of a channel.
    column_sets = -(-sizes.orders // group_size) * -(-sizes.channels * group_size // 8)
    sets_per_multiprocessor = column_sets / limits.multiprocessors
    synthesis, analysis = _legendre_blocks(sizes, limits.capability, sets_per_multiprocessor >= 7)
    slabs = min(slabs_to_fill(limits, analysis, column_sets), -(-sizes.pairs // analysis.pairs), _MOST_SLABS)
    # Eight warps take turns on the tensor cores, and add to memory half as often. That needs many rings.
    takes_turns = limits.capability == (9, 0) and not sizes.single and sizes.pairs >= 1024
    return CudaConfig(
        tile_product=tile_products(limits.capability)[0],
        half_product=half_products(limits.capability)[0],
        group_size=group_size,
        synthesis=synthesis,
        analysis=Blocks(32, 8, 1) if takes_turns else analysis,
        analysis_of_few=analysis,
        slabs=slabs,
        sweep_threads=_sweep_threads(sizes.L, sets_per_multiprocessor),
        fft_cells=28000,
        fft_threads=_fft_threads(sizes, limits.capability),
        dense_rings=_DENSE_RINGS if limits.float64_slowdown == 1 or sizes.single else 0,
    )


def every_block_shape(limits: Limits, single: bool) -> list[CudaConfig]:
    """Return a configuration for each pair of Legendre kernels that `configure` may choose on a card."""
    sizes = itertools.product((128, 4096), (32, 64, 96, 128, 256, 4096), (1, 4096))
    configs = (configure(Sizes(L, L, pairs, channels, single), limits) for L, pairs, channels in sizes)
    return list({(config.synthesis, config.analysis): config for config in configs}.values())


def candidates(limits: Limits) -> dict[str, list[Any]]:
    """Return the values that the tuner tries for each field."""
    analysis = Blocks(24, 4, 2), Blocks(32, 2, 4), Blocks(32, 4, 2), Blocks(32, 8, 1)
    return {
        "analysis": [
            blocks for blocks in analysis if analysis_shared_bytes(blocks.warps) <= limits.shared_bytes
        ],
        "synthesis": [
            Blocks(16, 4, 4),
            Blocks(32, 2, 6),
            Blocks(48, 2, 4),
            Blocks(16, 4, 3, column_sets=2),
            Blocks(32, 4, 2, column_sets=2),
        ],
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
    """Check what the kernels assume on any card."""
    for name, known in ("tile_product", _TILE_PRODUCTS), ("half_product", _HALF_PRODUCTS):
        if not isinstance(product := getattr(config, name), str) or product not in known:
            raise ValueError(f"config.{name} must be one of {tuple(known)}; got {product!r}")
    _check_blocks("synthesis", config.synthesis, 16, range(1, 17))
    for name in "analysis", "analysis_of_few":
        _check_blocks(name, blocks := getattr(config, name), 4, range(1, 9))
        _check_field(f"{name}.column_sets", blocks.column_sets, (1,))
    can_share = config.synthesis.warps > 1  # Each set of columns needs a warp to load it.
    _check_field("synthesis.column_sets", config.synthesis.column_sets, (1, 2) if can_share else (1,))
    for name, allowed in _ALLOWED.items():
        _check_field(name, getattr(config, name), allowed)


def check_config(config: CudaConfig, limits: Limits) -> None:
    """Raise a ValueError if a configuration was edited wrongly, or asks too much of this card."""
    _check_fields(config)
    for product in config.tile_product, config.half_product:
        if product not in tile_products(limits.capability) + half_products(limits.capability):
            raise ValueError(
                f"config uses the tile product {product}, which compute capability "
                f"{limits.capability[0]}.{limits.capability[1]} lacks"
            )
    needed = analysis_shared_bytes(max(config.analysis.warps, config.analysis_of_few.warps))
    if needed > limits.shared_bytes:
        raise ValueError(f"config needs {needed} bytes of shared memory; this GPU has {limits.shared_bytes}")
