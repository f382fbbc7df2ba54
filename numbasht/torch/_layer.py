"""What the four layers share. Each is one transform, whose packing knows torch-harmonics' layout."""

from __future__ import annotations

from typing import Any, ClassVar

import torch

from numbasht._arrays.conversion import plain_tensor
from numbasht._checks import MAX_GRID_SIDE, MAX_L, Unsupported, choice, flag, integer
from numbasht._geometry.layouts import NORMS, Square
from numbasht._geometry.problem import Space
from numbasht._operators.base import FORWARD, FORWARD_ADJOINT, INVERSE
from numbasht._transforms import _transform
from numbasht.grids import Grid
from numbasht.torch._named_grids import RULES, named_grid

_ARGUMENTS = "nlat", "nlon", "lmax", "mmax", "grid", "norm", "csphase"
_DERIVED = "_rings", "_direction", "_orders", "_square", "_source"
# torch-harmonics' own docs and models use these names, which to it mean the same as "four-pi".
_OTHER_NORMS = "unnorm", "backward", None
# Unlike FORWARD, this takes UNSEEN for a number, so its gradient needs no input.
_WEIGHTED_SUM = FORWARD_ADJOINT.transposed


def _count_or_default(name: str, value: Any) -> int | None:
    """Check `lmax` or `mmax`, and return None for the default, which torch-harmonics also takes 0 for."""
    return None if value is None else integer(name, value, 0) or None


def _sides(grid: Grid, nlat: Any, nlon: Any) -> tuple[int | None, ...]:
    """Return the grid's nlat and nlon, which are None unless it has two axes, and check those given."""
    sides = grid.shape if len(grid.shape) == 2 else (None, None)
    for name, given, side in zip(("nlat", "nlon"), (nlat, nlon), sides, strict=True):
        if given is not None and integer(name, given) != side:
            raise ValueError(f"{name} must be left out for a grid of shape {grid.shape}; got {given}")
    return sides


def _checked_norm(norm: Any) -> str | None:
    if not isinstance(norm, str | None):
        raise TypeError(f"norm must be a name, such as ortho, four-pi or schmidt; got {norm!r}")
    if norm not in (*NORMS, *_OTHER_NORMS):
        raise Unsupported(
            f"norm must be one of {', '.join(NORMS)}; got {norm!r}, which torch-harmonics takes for four-pi"
        )
    return norm


class Layer(torch.nn.Module):
    """The base of every layer. A subclass says whether it analyses or synthesises, and at what spin."""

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
        lmax = _count_or_default("lmax", lmax)
        mmax = _count_or_default("mmax", mmax)
        largest_lmax = None
        if isinstance(grid, Grid):
            nlat, nlon = _sides(grid, nlat, nlon)
            if lmax is None:
                raise ValueError("lmax must be given with a Grid")
            lmax = min(lmax, mmax or lmax)
            if self._analyses:
                if grid._geometry.weights is None:
                    raise ValueError(f"grid must have quadrature weights for analysis; got {grid}")
                largest_lmax = grid._geometry.largest_band_limit(lmax - 1, self._spin)
        else:
            grid = choice("grid", grid, tuple(RULES))
            nlat = integer("nlat", nlat, RULES[grid].fewest_rings, MAX_GRID_SIDE)
            nlon = integer("nlon", nlon, 1, MAX_GRID_SIDE)
            lmax = min(lmax or RULES[grid].default_lmax(nlat), mmax or nlon // 2 + 1)
        self.norm = _checked_norm(norm)
        if lmax <= self._spin:
            raise NotImplementedError("lmax and mmax must be at least 2, as a tangent field has no degree 0")
        self.nlat, self.nlon = nlat, nlon
        self.grid = grid
        self.lmax = self.mmax = integer("lmax", lmax, 1, largest_lmax or MAX_L)
        self.csphase = flag("csphase", csphase)
        self._derive()

    def _derive(self) -> None:
        """Set the attributes that follow from the arguments, and that a pickle therefore leaves out."""
        L = self.lmax
        if isinstance(self.grid, Grid):
            self._rings = self.grid
            self._orders = L
            analysis = FORWARD
        else:
            assert self.nlat and self.nlon
            self._rings = named_grid(self.grid, self.nlat, self.nlon)
            # torch-harmonics' real FFT has no orders above nlon / 2, so they are zero in both directions.
            self._orders = min(L, self.nlon // 2 + 1)
            analysis = _WEIGHTED_SUM
        self._direction = analysis if self._analyses else INVERSE
        # A stored layer may have any name as its norm.
        norm = self.norm if self.norm in NORMS else "four-pi"
        self._square = Square(norm, self.csphase, by_fft=not isinstance(self.grid, Grid))
        shape = (2,) * self._spin + (self._rings.shape if self._analyses else (L, L))
        self._source = Space("x", shape, not self._analyses, f"this {type(self).__name__}")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._transformed(self._checked_input(x, self._source), self._rings)

    def _checked_input(self, x: torch.Tensor, space: Space) -> torch.Tensor:
        """Check that `x` has the shape of `space`, and return it in the dtype that the transform takes."""
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"x must be a tensor; got a {type(x).__name__}")
        # Only on HEALPix is it a convention that masked pixels count as zero.
        has_mask = isinstance(x, torch.masked.MaskedTensor) and not x.get_mask().all()
        if has_mask and self._analyses and not self._rings._geometry.is_healpix:
            raise ValueError(
                "x must have no masked pixels on this grid; to count them as zero, pass x.to_tensor(0)"
            )
        x = plain_tensor("x", x)
        space.batch_of(tuple(x.shape))
        if self._analyses and x.is_complex():
            raise TypeError(f"x must hold real maps; got dtype {x.dtype}")
        is_double = x.dtype in (torch.float64, torch.complex128)
        real, complex_ = (torch.float64, torch.complex128) if is_double else (torch.float32, torch.complex64)
        dtype = real if self._analyses else complex_
        return x if x.dtype == dtype else x.to(dtype)

    def _transformed(self, x: torch.Tensor, rings: Grid) -> torch.Tensor:
        return _transform(
            x,
            "auto",
            rings,
            nest=False,
            direction=self._direction,
            L=self.lmax,
            spin=self._spin,
            layout="packed",
            mmax=self._orders - 1,
            square=self._square,
            precision="double" if x.dtype in (torch.float64, torch.complex128) else "single",
        )

    def __getstate__(self) -> dict[str, Any]:
        # Store only the arguments and PyTorch's own state, so that any later release can load the layer.
        return {name: value for name, value in super().__getstate__().items() if name not in _DERIVED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state.pop("on_device", None)  # Some stored layers have it.
        super().__setstate__(state)
        self._derive()

    def extra_repr(self) -> str:
        values = {name: getattr(self, name) for name in _ARGUMENTS}
        return ", ".join(f"{name}={value!r}" for name, value in values.items() if value is not None)
