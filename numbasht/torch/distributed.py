"""torch-harmonics' four distributed layers, for maps and coefficients that are sharded over ranks.

Latitudes and degrees are split over the polar group, and longitudes and orders over the azimuth group. A
layer trades its shard of every channel for the whole of a few channels, with one all-to-all in each group. It
then applies the serial transform, and trades back.
"""

from __future__ import annotations

import copy
import math
import sys
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from scipy.fft import next_fast_len

from numbasht._geometry.problem import Space
from numbasht.grids import Grid
from numbasht.torch._layer import Layer
from numbasht.torch._named_grids import named_grid

__all__ = [
    "DistributedInverseRealSHT",
    "DistributedInverseRealVectorSHT",
    "DistributedRealSHT",
    "DistributedRealVectorSHT",
]

Group: TypeAlias = dist.ProcessGroup | None
_GROUP_NAMES = "polar_group", "azimuth_group"
# These are the axes of a tensor whose leading axes have been flattened into channels.
_CHANNELS, _ROWS, _COLUMNS = 0, -2, -1


def _size(group: Group) -> int:
    return 1 if group is None else group.size()


def _rank(group: Group) -> int:
    return 0 if group is None else group.rank()


def _block_sizes(length: int, group: Group) -> list[int]:
    """Return how many of `length` entries each rank of the group holds. The first ranks take any rest."""
    quotient, rest = divmod(length, _size(group))
    return [quotient + (rank < rest) for rank in range(_size(group))]


class _Axis(NamedTuple):
    """An axis of a tensor, and its whole length over all the ranks of a group."""

    dim: int
    length: int


class _Exchange(torch.autograd.Function):
    """Shard one axis over a group, and gather another that was sharded.

    This only moves entries between ranks, so its gradient is the exchange the other way.
    """

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, group: Any, sharded: _Axis, gathered: _Axis) -> torch.Tensor:
        ctx.reverse = group, gathered, sharded
        sent = x.split(_block_sizes(sharded.length, group), sharded.dim)
        shape = list(sent[group.rank()].shape)
        shape[gathered.dim] = gathered.length
        result = x.new_empty(shape)
        received = result.split(_block_sizes(gathered.length, group), gathered.dim)
        sent_sizes = [block.numel() for block in sent]
        received_sizes = [block.numel() for block in received]

        # Blocks of channels lie end to end already. Blocks of rows or columns pass through a flat buffer.
        outgoing = (
            x.resolve_conj().contiguous().view(-1) if sharded.dim == _CHANNELS else x.new_empty(x.numel())
        )
        incoming = result.view(-1) if gathered.dim == _CHANNELS else x.new_empty(result.numel())
        if sharded.dim != _CHANNELS:
            for flat, block in zip(outgoing.split(sent_sizes), sent, strict=True):
                flat.view(block.shape).copy_(block)
        dist.all_to_all_single(incoming, outgoing, received_sizes, sent_sizes, group)
        if gathered.dim != _CHANNELS:
            for flat, block in zip(incoming.split(received_sizes), received, strict=True):
                block.copy_(flat.view(block.shape))
        return result

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _Exchange.apply(gradient, *ctx.reverse), None, None, None


def _exchanged(x: torch.Tensor, group: Group, *, sharded: _Axis, gathered: _Axis) -> torch.Tensor:
    return x if _size(group) == 1 else _Exchange.apply(x, group, sharded, gathered)


def _ring_modes(maps: torch.Tensor, orders: int) -> torch.Tensor:
    """Return the first `orders` Fourier coefficients of each ring."""
    # PyTorch's FFTs refuse a rank that has no channel. It must stay in the graph, to join the exchanges back.
    if not maps.numel():
        return maps[..., :orders].to(maps.dtype.to_complex())
    return torch.fft.rfft(maps, norm="forward")[..., :orders]


def _ring_pixels(modes: torch.Tensor, nlon: int) -> torch.Tensor:
    """Undo `_ring_modes`, on rings of `nlon` pixels."""
    if not modes.numel():
        return modes.real.reshape(*modes.shape[:-1], nlon)
    return torch.fft.irfft(modes, nlon, norm="forward")


def _groups_of_torch_harmonics() -> tuple[Group, Group]:
    module = sys.modules.get("torch_harmonics.distributed")
    return (module.polar_group(), module.azimuth_group()) if module else (None, None)


def _check_groups(polar_group: Any, azimuth_group: Any) -> None:
    for name, group in zip(_GROUP_NAMES, (polar_group, azimuth_group), strict=True):
        if group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(f"{name} must be a group that this rank, {dist.get_rank()}, belongs to")
        if not isinstance(group, Group):
            raise TypeError(f"{name} must be a torch.distributed.ProcessGroup or None; got {group!r}")
    if polar_group is not None and azimuth_group is not None:
        shared = set(dist.get_process_group_ranks(polar_group))
        shared &= set(dist.get_process_group_ranks(azimuth_group))
        if len(shared) > 1:
            raise ValueError(
                f"polar_group and azimuth_group must share only this rank; both hold {sorted(shared)}"
            )


class DistributedLayer(Layer):
    """The base of the distributed layers. Its properties are the attributes of torch-harmonics' own."""

    nlat: int
    nlon: int

    def __init__(
        self,
        nlat: int | None = None,
        nlon: int | None = None,
        lmax: int | None = None,
        mmax: int | None = None,
        grid: str | Grid = "equiangular",
        norm: str | None = "ortho",
        csphase: bool = True,
        *,
        polar_group: Group = None,
        azimuth_group: Group = None,
    ) -> None:
        if isinstance(grid, Grid) and len(grid.shape) != 2:
            raise ValueError(f"grid must have the two axes (nlat, nlon) to be sharded; got {grid}")
        super().__init__(nlat, nlon, lmax, mmax, grid, norm, csphase)
        if polar_group is None and azimuth_group is None:
            polar_group, azimuth_group = _groups_of_torch_harmonics()
        _check_groups(polar_group, azimuth_group)
        self.polar_group = polar_group
        self.azimuth_group = azimuth_group

    comm_size_polar = property(lambda self: _size(self.polar_group))
    comm_rank_polar = property(lambda self: _rank(self.polar_group))
    comm_size_azimuth = property(lambda self: _size(self.azimuth_group))
    comm_rank_azimuth = property(lambda self: _rank(self.azimuth_group))

    lat_shapes = property(lambda self: _block_sizes(self.nlat, self.polar_group))
    lon_shapes = property(lambda self: _block_sizes(self.nlon, self.azimuth_group))
    l_shapes = property(lambda self: _block_sizes(self.lmax, self.polar_group))
    m_shapes = property(lambda self: _block_sizes(self.mmax, self.azimuth_group))

    nlat_local = property(lambda self: self.lat_shapes[self.comm_rank_polar])
    nlon_local = property(lambda self: self.lon_shapes[self.comm_rank_azimuth])
    lmax_local = property(lambda self: self.l_shapes[self.comm_rank_polar])
    mmax_local = property(lambda self: self.m_shapes[self.comm_rank_azimuth])

    lat_offset = property(lambda self: sum(self.lat_shapes[: self.comm_rank_polar]))
    lmax_offset = property(lambda self: sum(self.l_shapes[: self.comm_rank_polar]))
    mmax_offset = property(lambda self: sum(self.m_shapes[: self.comm_rank_azimuth]))

    def _shard_space(self) -> Space:
        """Return this rank's shard of the input, with words for an error that say how it is split."""
        sides = (self.nlat_local, self.nlon_local) if self._analyses else (self.lmax_local, self.mmax_local)
        splits = [
            f"no {name}" if group is None else f"rank {group.rank()} of {group.size()} in {name}"
            for name, group in zip(_GROUP_NAMES, (self.polar_group, self.azimuth_group), strict=True)
        ]
        owner = f"this {type(self).__name__}'s shard, with {' and '.join(splits)}"
        return Space("x", (2,) * self._spin + sides, not self._analyses, owner)

    def _shorter_rings(self) -> Grid | None:
        """Return the grid with just enough longitudes for `mmax`, if the layer transforms on that.

        The polar group then exchanges each ring's first `mmax` Fourier coefficients, and not all its pixels.
        """
        nlon = next_fast_len(2 * self.mmax - 1, real=True)
        if self.comm_size_polar == 1 or isinstance(self.grid, Grid) or nlon >= self.nlon:
            return None
        return named_grid(self.grid, self.nlat, nlon)

    def _across_polar_group(self, x: torch.Tensor) -> torch.Tensor:
        """Transform a tensor that has all its columns, and whose rows are sharded."""
        channels = _Axis(_CHANNELS, len(x))
        latitudes = _Axis(_ROWS, self.nlat)
        degrees = _Axis(_ROWS, self.lmax)
        shorter = self._shorter_rings()
        if self._analyses:
            x = _ring_modes(x, self.mmax) if shorter else x
            x = _exchanged(x, self.polar_group, sharded=channels, gathered=latitudes)
            x = _ring_pixels(x, shorter.shape[1]) if shorter else x
            x = self._transformed(x, shorter or self._rings)
            return _exchanged(x, self.polar_group, sharded=degrees, gathered=channels)
        x = _exchanged(x, self.polar_group, sharded=channels, gathered=degrees)
        x = self._transformed(x, shorter or self._rings)
        x = _ring_modes(x, self.mmax) if shorter else x
        x = _exchanged(x, self.polar_group, sharded=latitudes, gathered=channels)
        return _ring_pixels(x, self.nlon) if shorter else x

    # The exchanges would break a compiled graph anyway, and leave nothing between them to fuse.
    @torch.compiler.disable
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        shard = self._shard_space()
        x = self._checked_input(x, shard)
        batch = x.shape[: -len(shard.shape)]
        channels = _Axis(_CHANNELS, math.prod(batch))
        longitudes = _Axis(_COLUMNS, self.nlon)
        orders = _Axis(_COLUMNS, self.mmax)
        columns_in, columns_out = (longitudes, orders) if self._analyses else (orders, longitudes)

        x = x.reshape(channels.length, *shard.shape)
        x = _exchanged(x, self.azimuth_group, sharded=channels, gathered=columns_in)
        x = self._across_polar_group(x)
        x = _exchanged(x, self.azimuth_group, sharded=columns_out, gathered=channels)
        return x.reshape(*batch, *x.shape[1:])

    def __getstate__(self) -> dict[str, Any]:
        # A group belongs to one run of a program, so it cannot be stored.
        return {name: value for name, value in super().__getstate__().items() if name not in _GROUP_NAMES}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.polar_group, self.azimuth_group = _groups_of_torch_harmonics()

    def __deepcopy__(self, memo: dict[int, Any]) -> DistributedLayer:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        twin.polar_group = self.polar_group
        twin.azimuth_group = self.azimuth_group
        return twin


class DistributedRealSHT(DistributedLayer):
    """Analyses this rank's shard of real maps into its shard of the coefficients, as `RealSHT` would.

    Every rank of both groups must call it, with the same leading axes, and must take part in the backward
    pass. The other parameters are those of `numbasht.torch.RealSHT`, and give the whole grid's sizes.

    Parameters
    ----------
    polar_group, azimuth_group : torch.distributed.ProcessGroup, optional
        The ranks over which latitudes and degrees are split, and those over which longitudes and orders are.
        If neither is given, they are the groups of ``torch_harmonics.distributed.init``, if that was called.

    Attributes
    ----------
    lat_shapes, lon_shapes, l_shapes, m_shapes : list of int
        The size of each rank's block along each axis, in the order of the ranks.

    Examples
    --------
    With no group, one rank holds everything:

    >>> import torch
    >>> from numbasht.torch.distributed import DistributedRealSHT
    >>> layer = DistributedRealSHT(17, 32)
    >>> print(layer.lat_shapes, tuple(layer(torch.ones(3, 17, 32)).shape))
    [17] (3, 9, 9)
    """

    _analyses = True
    _spin = 0


class DistributedInverseRealSHT(DistributedLayer):
    """Synthesises shards of real maps, as `InverseRealSHT` would. See `DistributedRealSHT`."""

    _analyses = False
    _spin = 0


class DistributedRealVectorSHT(DistributedLayer):
    """Analyses shards of tangent fields, as `RealVectorSHT` would. See `DistributedRealSHT`."""

    _analyses = True
    _spin = 1


class DistributedInverseRealVectorSHT(DistributedLayer):
    """Synthesises shards of tangent fields, as `InverseRealVectorSHT` would. See `DistributedRealSHT`."""

    _analyses = False
    _spin = 1
