"""A layer is one transform, whose packing knows torch-harmonics' layout and factors."""

from __future__ import annotations

from typing import Any, ClassVar

import torch

from numbasht._arrays.door import plain_tensor
from numbasht._checks import MAX_GRID_SIDE, MAX_L, choice, flag, integer
from numbasht._geometry.layouts import NORMS, Square
from numbasht._geometry.problem import Space
from numbasht._operators.base import FORWARD, FORWARD_ADJOINT, INVERSE
from numbasht._transforms import _transform
from numbasht.grids import Grid
from numbasht.torch._named_grids import RULES, named_grid

_ARGUMENTS = "nlat", "nlon", "lmax", "mmax", "grid", "norm", "csphase"
_DERIVED = "_rings", "_direction", "_orders", "_square", "_source"
# Unlike FORWARD it takes UNSEEN for a number, so its gradient needs no input.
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
        self._derive()

    def _derive(self) -> None:
        L, is_named = self.lmax, not isinstance(self.grid, Grid)
        if isinstance(self.grid, Grid):
            self._rings, self._orders, analysis = self.grid, L, FORWARD
        else:
            assert self.nlat and self.nlon
            self._rings = named_grid(self.grid, self.nlat, self.nlon)
            self._orders, analysis = min(L, self.nlon // 2 + 1), _WEIGHTED_SUM  # higher ones count as zero
        self._direction = analysis if self._analyses else INVERSE
        self._square = Square(self.norm if self.norm in NORMS else "four-pi", self.csphase, is_named)
        shape = (2,) * self._spin + (self._rings.shape if self._analyses else (L, L))
        self._source = Space("x", shape, not self._analyses, f"this {type(self).__name__}")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"x must be a tensor; got a {type(x).__name__}")
        x = plain_tensor("x", x)
        self._source.batch_of(tuple(x.shape))
        if self._analyses and x.is_complex():
            raise TypeError(f"x must hold real maps; got dtype {x.dtype}")
        is_double = x.dtype in (torch.float64, torch.complex128)
        real, complex_ = (torch.float64, torch.complex128) if is_double else (torch.float32, torch.complex64)
        dtype = real if self._analyses else complex_
        return _transform(
            x if x.dtype == dtype else x.to(dtype), "auto", self._rings, False,
            direction=self._direction, L=self.lmax, spin=self._spin, layout="packed", mmax=self._orders - 1,
            square=self._square, precision="double" if is_double else "single",
        )  # fmt: skip

    def __getstate__(self) -> dict[str, Any]:
        # The arguments and PyTorch's own state, so that any later release can load it.
        return {name: value for name, value in super().__getstate__().items() if name not in _DERIVED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state.pop("on_device", None)  # older pickles have it
        super().__setstate__(state)
        self._derive()

    def extra_repr(self) -> str:
        values = {name: getattr(self, name) for name in _ARGUMENTS}
        return ", ".join(f"{name}={value!r}" for name, value in values.items() if value is not None)
