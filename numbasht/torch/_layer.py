"""A layer is a transform in the packed layout, and a gather and a product that lead to or from [l, m]."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch

from numbasht._arrays.door import plain_tensor
from numbasht._checks import MAX_GRID_SIDE, MAX_L, choice, flag, integer
from numbasht._geometry.problem import Space
from numbasht._geometry.rings import Floats, Integers
from numbasht._operators.base import FORWARD, FORWARD_ADJOINT, INVERSE
from numbasht._transforms import _transform
from numbasht.grids import Grid
from numbasht.torch._named_grids import RULES, named_grid

_ARGUMENTS = "nlat", "nlon", "lmax", "mmax", "grid", "norm", "csphase"
_DERIVED = "_rings", "_direction", "_orders", "_source", "_places", "_factors"
# Unlike FORWARD it takes UNSEEN for a number, so its gradient needs no input. It doubles every m > 0.
_WEIGHTED_SUM = FORWARD_ADJOINT.transposed


def _count(name: str, value: Any) -> int | None:
    """To torch-harmonics, 0 means the default too."""
    return None if value is None else integer(name, value, 0) or None


def _sides(grid: Grid, nlat: Any, nlon: Any) -> tuple[int | None, ...]:
    sides = grid.shape if len(grid.shape) == 2 else (None, None)
    for name, given, own in zip(("nlat", "nlon"), (nlat, nlon), sides, strict=True):
        if given is not None and integer(name, given) != own:
            raise ValueError(f"{name} must be left out for a grid of shape {grid.shape}; got {given}")
    return sides


class Layer(torch.nn.Module):
    _analyses: ClassVar[bool]
    _spin: ClassVar[int]

    def __init__(
        self,
        nlat: int | None = None,
        nlon: int | None = None,
        lmax: int | None = None,
        mmax: int | None = None,
        grid: str | Grid = "equiangular",
        norm: str | None = "ortho",
        csphase: bool = True,
    ) -> None:
        super().__init__()
        lmax, mmax, largest = _count("lmax", lmax), _count("mmax", mmax), None
        if isinstance(grid, Grid):
            nlat, nlon = _sides(grid, nlat, nlon)
            if lmax is None:
                raise ValueError("lmax must be given with a Grid")
            lmax = min(lmax, mmax or lmax)
            if self._analyses:
                if grid._geometry.weights is None:
                    raise ValueError(f"grid must have quadrature weights for analysis; got {grid}")
                largest = grid._geometry.largest_band_limit(lmax - 1)
        else:
            rule = RULES[grid := choice("grid", grid, tuple(RULES))]
            nlat = integer("nlat", nlat, rule.fewest_rings, MAX_GRID_SIDE)
            nlon = integer("nlon", nlon, 1, MAX_GRID_SIDE)
            lmax = min(lmax or rule.default_lmax(nlat), mmax or nlon // 2 + 1)
        if not isinstance(norm, str | None):
            raise TypeError(f"norm must be a name, such as ortho, four-pi or schmidt; got {norm!r}")
        if lmax <= self._spin:
            raise NotImplementedError("lmax and mmax must be at least 2, as a tangent field has no degree 0")
        self.nlat, self.nlon, self.grid, self.norm = nlat, nlon, grid, norm
        self.lmax = self.mmax = integer("lmax", lmax, 1, largest or MAX_L)
        self.csphase = flag("csphase", csphase)
        self._derive(None)

    def _derive(self, device: torch.device | None) -> None:
        """The tables are not buffers, which `half` would round, `to_empty` wipe and DDP broadcast."""
        L, components = self.lmax, (2,) * self._spin
        if isinstance(self.grid, Grid):
            self._rings, self._orders, analysis = self.grid, L, FORWARD
        else:
            assert self.nlat and self.nlon
            self._rings = named_grid(self.grid, self.nlat, self.nlon)
            self._orders, analysis = min(L, self.nlon // 2 + 1), _WEIGHTED_SUM  # higher ones count as zero
        self._direction = analysis if self._analyses else INVERSE
        shape = self._rings.shape if self._analyses else (L, L)
        self._source = Space("x", components + shape, not self._analyses, f"this {type(self).__name__}")
        places, factors = self._from_packed() if self._analyses else self._to_packed()
        self._places = torch.as_tensor(places, device=device)
        self._factors = None if (factors == 1).all() else torch.as_tensor(factors, device=device)

    def _scales(self) -> tuple[Floats, Floats]:
        """Their product is torch-harmonics' coefficient over numbasht's: by [component,] degree and order."""
        l = np.arange(self.lmax)
        squares = np.full(self.lmax, 1.0 if self.norm == "ortho" else 4 * np.pi)
        by_degree = np.sqrt(squares / (2 * l + 1 if self.norm == "schmidt" else 1))
        if self._spin:  # the transform has no l = 0
            by_degree = np.outer([1, -1], by_degree / np.sqrt((l * (l + 1)).clip(1)))
        return by_degree, np.where(l % 2, 1.0 if self.csphase else -1.0, 1.0)

    def _from_packed(self) -> tuple[Integers, Floats]:
        """For each [l, m]. One that is zero reads its mirror image, so no place has many gradients to add."""
        (by_degree, by_order), L = self._scales(), self.lmax
        l, m = np.ogrid[:L, :L]
        if self._direction.plain:
            by_order[1:] /= 2
        low, high = np.minimum(l, m).clip(max=self._orders - 1), np.maximum(l, m)
        factors = by_degree[..., None] * by_order * ((m <= l) & (m < self._orders))
        return (low * (2 * L - 1 - low) // 2 + high).ravel(), factors.reshape(*by_degree.shape[:-1], -1)

    def _to_packed(self) -> tuple[Integers, Floats]:
        (by_degree, by_order), L = self._scales(), self.lmax
        m, l = np.triu_indices(self._orders, m=L)
        if not isinstance(self.grid, Grid) and 2 * (self._orders - 1) == self.nlon:
            by_order[self._orders - 1] *= 2  # an inverse real FFT counts the Nyquist order once, not as ±m
        return l * L + m, 1 / (by_degree.take(l, -1) * by_order[m])

    def _admitted(self, x: Any) -> torch.Tensor:
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"x must be a tensor; got a {type(x).__name__}")
        x = plain_tensor("x", x)
        self._source.batch_of(tuple(x.shape))
        is_double = x.dtype in (torch.float64, torch.complex128)
        if not self._analyses:
            return x.to(torch.complex128 if is_double else torch.complex64)
        if x.is_complex():
            raise TypeError(f"x must hold real maps; got dtype {x.dtype}")
        return x if is_double else x.float()

    def _rearranged(self, values: torch.Tensor) -> torch.Tensor:
        values = values.gather(-1, self._places.to(values.device).expand(*values.shape[:-1], -1))
        return values if self._factors is None else values * self._factors.to(values.device, values.dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x, L = self._admitted(x), self.lmax
        result = _transform(
            x if self._analyses else self._rearranged(x.flatten(-2)), "auto", self._rings, False,
            direction=self._direction, L=L, spin=self._spin, layout="packed", mmax=self._orders - 1,
        )  # fmt: skip
        return self._rearranged(result).unflatten(-1, (L, L)) if self._analyses else result

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Layer:
        """`to`, `cuda` and the like all come here."""
        if (device := fn(self._places.new_empty(0)).device) != self._places.device:
            self._derive(device)
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        # The arguments and PyTorch's own state, so that any later release can load it. The device goes as an
        # empty tensor, for `map_location` to move.
        state = {name: value for name, value in super().__getstate__().items() if name not in _DERIVED}
        return state | {"on_device": self._places.new_empty(0)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name != "on_device"})
        self._derive(state["on_device"].device)

    def extra_repr(self) -> str:
        values = {name: getattr(self, name) for name in _ARGUMENTS}
        return ", ".join(f"{name}={value!r}" for name, value in values.items() if value is not None)
