"""The public `Plan`, which keeps the tables and workspace of one transform, and fits maps with them."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbasht._arrays.conversion import as_supported_array
from numbasht._checks import flag, integer
from numbasht._frameworks.dispatch import dispatch
from numbasht._frameworks.fitting.arguments import (
    checked_limits,
    checked_terms,
    fit_arrays,
    outside_torch_compile,
    with_holes_marked,
)
from numbasht._frameworks.fitting.running import FitCall, Solution, solution_of
from numbasht._frameworks.labelled_weights import maps_and_weights_in_grid_order
from numbasht._geometry.layouts import degrees_and_orders
from numbasht._geometry.problem import make_problem
from numbasht._memo import memoised
from numbasht._operators.base import FORWARD, FORWARD_ADJOINT, INVERSE, INVERSE_ADJOINT, Direction
from numbasht._operators.fitting.least_squares import Fit
from numbasht._operators.routes import SphereTables
from numbasht._operators.spherical import Harmonic
from numbasht._runtime import plans, selection
from numbasht._runtime.apply import or_leaner
from numbasht._runtime.call import (
    DTYPES,
    Call,
    check_resolution,
    constant_when_compiled,
    from_token,
    single_results,
)
from numbasht._runtime.program import choose_chunk
from numbasht.grids import Grid


@memoised(256, typed=True)
def _checked_method_call(token: str, direction: Direction, iterations: int, grid: str | None) -> Call:
    call = from_token(token)
    arguments = call.operator.problem.arguments | ({"grid": grid} if grid else {})
    call = replace(call, operator=Harmonic.checked(direction, iterations, **arguments))
    check_resolution(call)
    return call


@constant_when_compiled
def _method_call(token: str, direction: Direction, iterations: Any, grid: str | None = None) -> Call:
    """Return the call of one of a plan's methods, given the token of its `inverse`."""
    return _checked_method_call(token, direction, integer("iter", iterations, 0), grid)


def _call_and_operands(
    token: str, grid: Grid | None, direction: Direction, iterations: Any, array: Any
) -> tuple[Call, tuple[Any, ...]]:
    """A traced call at points takes their positions as operands, so that its graph holds them."""
    description, positions = (None, ()) if grid is None else grid._for(array)
    return _method_call(token, direction, iterations, description if positions else None), positions


def _synthesise(token: str, grid: Grid | None, flm: Any) -> Any:
    """Do what `Plan.inverse` does, without keeping the plan alive."""
    call, positions = _call_and_operands(token, grid, INVERSE, 0, flm)
    return dispatch(call, flm, *positions)


class Plan:
    """Transforms of one size on one device, with their tables and workspace kept between calls.

    Its methods take arrays with any leading batch axes, and return the same kind of array on the same
    device. Plans that compute the same thing in the same way are equal, so `jax.jit` compiles once for
    all of them. A plan may be shared by threads and streams, and pickles as its parameters.

    Parameters
    ----------
    L : int
        The band limit: degrees run from 0 to ``L - 1``.
    spin : int
        Of either sign, with ``abs(spin) < L``.
    nside : int, optional
        The HEALPix resolution, which need not be a power of 2.
    sampling : {"mw", "mwss", "dh", "gl", "healpix", "cc", "f1"} or Grid
        A name, or one of `numbasht.grids`.
    method : {"auto", "cuda", "cpu"}
        "auto" takes a GPU if one is usable. s2fft's names are accepted too.
    reality : bool
        Whether maps are real. It needs spin 0, and the packed layout ignores it.
    L_lower : int
        Degrees below this count as zero.
    nest : bool
        Whether HEALPix maps are in NESTED order.
    shape : (int, int), optional
        ``(ntheta, nphi)`` of a "gl", "cc" or "f1" grid, which is then free of `L`.
    layout : {"2d", "packed"}
        "2d" is ``flm[l, L - 1 + m]``. "packed" is healpy's order for real maps; with spin it takes
        (E, B) and gives (Q, U), along the axis before the coefficients' or the map's own. It needs
        ``spin >= 0``.
    mmax : int, optional
        Orders above this count as zero. The default is ``L - 1``.
    dtype : {float32, float64}, optional
        The precision of results. By default it is single for float32 and complex64 input or with
        ``precision="single"``, and otherwise double.
    device : int, optional
        A CUDA ordinal. The default is the current device.
    batch : int
        The number of maps that the planner should expect. The plan takes any number.
    config : optional
        Another plan's `config`, in place of the planner's.
    tune : bool
        Time the candidate configurations on this GPU, and remember the fastest.
    precision : {"double", "single"}
        That of the arithmetic, whatever the arrays hold. "single" has a relative error of about 1e-5 or
        less, and needs half the workspace. On most GPUs it is many times as fast.

    Examples
    --------
    >>> import numpy as np, numbasht
    >>> plan = numbasht.Plan(16, nside=8, sampling="healpix", layout="packed")
    >>> alm = plan.forward(np.ones(768), iter=3)
    >>> print(alm.shape, round(alm[0].real, 4))
    (136,) 3.5449
    """

    def __init__(
        self,
        L: int,
        spin: int = 0,
        nside: int | None = None,
        sampling: str | Grid = "mw",
        method: str = "auto",
        reality: bool = False,
        *,
        L_lower: int = 0,
        nest: bool = False,
        shape: tuple[int, int] | None = None,
        layout: str = "2d",
        mmax: int | None = None,
        dtype: Any = None,
        device: int | None = None,
        batch: int = 1,
        config: Any = None,
        tune: bool = False,
        precision: str = "double",
    ) -> None:
        placement = selection.placement_of(method)
        options: dict[str, Any] = {
            "L_lower": L_lower,
            "nest": nest,
            "shape": shape,
            "layout": layout,
            "mmax": mmax,
            "precision": precision,
        }
        self._grid = grid = sampling if isinstance(sampling, Grid) else None
        from_grid = {} if grid is None else {"grid": grid._text, "nest": grid._is_nested(nest)}
        self._problem = problem = make_problem(L, spin, nside, sampling, reality, **options | from_grid)
        single = single_results(dtype, problem)
        batch = integer("batch", batch, 1)
        tune = flag("tune", tune)
        device = None if device is None else integer("device", device, 0)
        if tune and config is not None:
            raise ValueError("tune=True chooses the configuration, so config must be None")

        # The pickle takes checked values, since the caller's objects may change later.
        checked: dict[str, Any] = {"nside": None, "shape": None, "sampling": grid} | problem.arguments
        checked["method"] = method.lower()
        positional = "L", "spin", "nside", "sampling", "method", "reality"
        self._arguments = tuple(checked[name] for name in positional)
        self._options = {name: checked[name] for name in options if name in checked}
        self._options |= {"dtype": DTYPES[single], "device": device, "batch": batch, "tune": tune}

        ordinal = selection.choose_ordinal(placement, device)
        if config is None:
            config = (selection.tuned_config if tune else selection.default_config)(problem, ordinal, batch)
        backend = selection.make_backend(ordinal, config, problem.single)
        self._tables = SphereTables(problem, backend)
        call = Call(Harmonic(problem, INVERSE), self.backend, single, ordinal, selection.name_of(config))

        # A plan that cannot fit fails now. The answer is not kept, as the caller's arrays are yet to come.
        or_leaner(
            lambda trial: choose_chunk(trial.operator, self._tables, 1, False, backend.host_stream), call
        )
        backend.programs.clear()
        plans.offer(call, self._tables)
        self._token = call.token

    # These are not plain properties, since a subclass may have attributes of the same names.

    @cached_property
    def grid(self) -> Grid:
        """The grid says where a map's values lie."""
        return self._grid or Grid._of(self._problem.grid, self._problem.nest)

    @cached_property
    def L(self) -> int:
        """The band limit."""
        return self._problem.L

    @cached_property
    def spin(self) -> int:
        """The spin of the maps."""
        return self._problem.spin

    @cached_property
    def degrees(self) -> NDArray[np.int64]:
        """The degree l of each entry of the layout, as a NumPy array that broadcasts to the coefficients.

        Examples
        --------
        >>> import numbasht
        >>> plan = numbasht.Plan(3, layout="packed")
        >>> print(plan.degrees, plan.orders)
        [0 1 2 1 2 2] [0 0 0 1 1 2]
        """
        return degrees_and_orders(self._problem)[0]

    @cached_property
    def orders(self) -> NDArray[np.int64]:
        """The order m of each entry of the layout. In the 2d layout, those with ``abs(m) > l`` are unused."""
        return degrees_and_orders(self._problem)[1]

    @property
    def backend(self) -> str:
        """Where the plan runs, which is "cuda" or "cpu"."""
        return self._tables.backend.name

    @property
    def config(self) -> Any:
        """The launch configuration. Print it or pass it to another plan; its fields may change."""
        return self._tables.backend.config

    @property
    def nbytes(self) -> int:
        """The memory held on the plan's device. Each direction adds its tables when first used."""
        return self._tables.backend.nbytes

    def __repr__(self) -> str:
        problem = self._problem
        ordinal = self._tables.backend.ordinal
        grid = f"nside={problem.grid.nside}" if problem.grid.nside else f"shape={problem.grid.shape}"
        place = "cpu" if ordinal is None else f"cuda:{ordinal}"
        precision = "in single precision " * problem.single
        return (
            f"<numbasht.Plan L={problem.L} spin={problem.spin} {problem.grid.sampling} {grid} {precision}"
            f"on {place}, {self.nbytes / 1e6:.1f} MB, {self.config}>"
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self._token == other._token

    def __hash__(self) -> int:
        return hash(self._token)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle holds only public arguments, so that any later release can load it. A config is left out,
        # as it belongs to one release.
        return partial(Plan, **self._options), self._arguments

    def _apply(self, direction: Direction, array: Any, iterations: Any, out: Any, stream: Any) -> Any:
        call, positions = _call_and_operands(self._token, self._grid, direction, iterations, array)
        tables = None if positions else self._tables
        return dispatch(call, array, *positions, out=out, stream=stream, tables=tables)

    def inverse(self, flm: Any, *, out: Any = None, stream: Any = None) -> Any:
        """Synthesise maps: the sum of ``flm * sYlm``.

        Parameters
        ----------
        flm : array
        out : array, optional
            Receives the result. It must match it exactly, be contiguous and not overlap the input.
        stream : optional
            A CuPy, PyTorch or Numba stream, or a raw handle. The default is the input's current stream.

        Examples
        --------
        >>> import numpy as np, numbasht
        >>> numbasht.Plan(4, sampling="gl").inverse(np.zeros((5, 4, 7))).shape
        (5, 4, 7)
        """
        return self._apply(INVERSE, flm, 0, out, stream)

    def forward(self, f: Any, *, iter: int = 0, out: Any = None, stream: Any = None) -> Any:
        """Analyse maps by quadrature. UNSEEN pixels count as zero, and so do masked ones on HEALPix.

        On other grids masked pixels are an error.

        `iter` refinements ``flm += forward(f - inverse(flm))`` follow, unless the quadrature is exact.
        `out` and `stream` are as for `inverse`.

        Examples
        --------
        >>> import numpy as np, numbasht
        >>> print(numbasht.Plan(4, sampling="gl").forward(np.ones((4, 7)))[0, 3].real.round(6))
        3.544908
        """
        return self._apply(FORWARD, f, iter, out, stream)

    def inverse_adjoint(self, f: Any, *, out: Any = None, stream: Any = None) -> Any:
        """The adjoint of `inverse`: the sum over pixels of ``conj(sYlm) * f``, with no weights.

        Adjoints are taken under the sum over all orders. For real maps the 2d layout therefore has its
        orders m < 0 filled, and in the packed layout m > 0 counts twice.

        Examples
        --------
        >>> import numpy as np, numbasht
        >>> print(numbasht.Plan(1, nside=1, sampling="healpix").inverse_adjoint(np.ones(12)).real.round(4))
        [[3.3851]]
        """
        return self._apply(INVERSE_ADJOINT, f, 0, out, stream)

    def forward_adjoint(self, flm: Any, *, iter: int = 0, out: Any = None, stream: Any = None) -> Any:
        """The adjoint of `forward` with the same `iter`.

        Examples
        --------
        >>> import numpy as np, numbasht
        >>> numbasht.Plan(4, nside=2, sampling="healpix").forward_adjoint(np.ones((4, 7)), iter=2).shape
        (48,)
        """
        return self._apply(FORWARD_ADJOINT, flm, iter, out, stream)

    @outside_torch_compile
    def solve(
        self,
        f: Any,
        *,
        weights: Any = None,
        prior: Any = None,
        start: Any = None,
        rng: Any = None,
        tol: float = 1e-10,
        maxiter: int | None = None,
        progress: bool | None = None,
    ) -> Solution:
        """Fit coefficients to maps by conjugate gradients: least squares, or with a prior a Wiener filter.

        It minimises ``sum(weights * abs(f - inverse(flm))**2) + sum(abs(flm)**2 / prior[l])``. The second sum
        is over all orders, so in the packed layout m > 0 counts twice. Unlike `iter`, this works at any L. It
        waits for the device. JAX and PyTorch can differentiate `flm` in `f`, `weights` and `prior`.

        Parameters
        ----------
        f : array
            UNSEEN and masked pixels are left out.
        weights : array, optional
            Such as a mask, or the inverse of the noise's variance. They are finite, at least 0, and broadcast
            to the shape of `f`. A pixel whose weight is zero is left out, whatever it holds.
        prior : array, optional
            The power spectrum of the coefficients. It broadcasts to their shape with one axis of L degrees in
            place of the layout's: with spin in the packed layout, ``(2, L)`` is E and B. Zero holds a degree
            at zero, and infinity leaves it free.
        start : array, optional
            Coefficients to begin from. They change the cost, and not the answer.
        rng : optional
            A seed, a `numbasht.healpy.Key`, a NumPy, CuPy or PyTorch generator, or a JAX key. Each map's
            result is then a constrained realisation: a draw from the posterior. It needs a finite `prior`.
        tol : float
            With weights, holes or a prior, `flm` is within ``10 * tol`` of the exact minimiser, in the
            relative L2 norm. Where rounding forbids that, it is within 1e-6, or 1e-3 in single precision. In
            a plain fit, `tol` is for the fitted maps.
        maxiter : int, optional
            With a number, a fit that has not converged by then is returned as it is, with a warning.
        progress : bool, optional
            Whether to show a progress bar, which needs tqdm. By default one appears in a terminal or a
            notebook after two seconds.

        Raises
        ------
        ConvergenceError
            If `maxiter` is None, and the fit stalls or passes 20,000 iterations.

        Examples
        --------
        >>> import numpy as np, numbasht
        >>> plan = numbasht.Plan(8, nside=8, sampling="healpix", reality=True)
        >>> seen = np.arange(768) >= 40
        >>> solution = plan.solve(np.where(seen, 1, np.nan), weights=seen)
        >>> print(solution.converged, solution.flm[0, 7].real.round(6))
        True 3.544908
        """
        fit = Fit(self._problem, *checked_limits(tol, maxiter))
        progress = None if progress is None else flag("progress", progress)
        f, weights = maps_and_weights_in_grid_order(self._problem, f, weights)
        maps = with_holes_marked("f", f, as_supported_array("f", f))
        terms = checked_terms(fit, maps, weights, prior, start, draws=rng is not None)
        call = FitCall(fit, from_token(self._token), partial(_synthesise, self._token, self._grid), progress)
        return solution_of(*fit_arrays(call, maps, terms, rng, self._tables))


Plan.__module__ = "numbasht"  # for its pickles
