"""The public `Plan`."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbasht._arrays import memory
from numbasht._arrays.door import admitted
from numbasht._arrays.holes import masked_entries
from numbasht._checks import flag, integer, warn
from numbasht._frameworks.dispatch import dispatch, dispatch_now
from numbasht._frameworks.host_copies import on_host
from numbasht._frameworks.labels import maps_and_weights_in_grid_order
from numbasht._geometry.layouts import degrees_and_orders
from numbasht._geometry.problem import make_problem
from numbasht._operators.base import FORWARD, FORWARD_ADJOINT, INVERSE, INVERSE_ADJOINT, Direction
from numbasht._operators.least_squares import SINGLE_TOLERANCE, LeastSquares, Outcome
from numbasht._operators.objective import Objective, check_prior, check_weights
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
from numbasht._runtime.program import reserve
from numbasht.grids import Grid


class Solution(NamedTuple):
    """What `Plan.solve` found.

    Attributes
    ----------
    flm : array
        The coefficients, as the input's kind of array. If several fit equally well, those of least norm.
    residual : numpy array of the batch's shape
        ``norm(f - inverse(flm)) / norm(f)``, worked out afresh at the end, in the plan's precision. Both
        norms have the weights, if there are any, and neither has the prior's term.
    iterations : int
        The most that any map of the batch took.
    converged : numpy array of the batch's shape
        Whether the residual, or that of the normal equations, fell below `tol`. Data that are not
        band-limited, or are fitted with a prior, converge with a large residual.
    """

    flm: Any
    residual: Any
    iterations: int
    converged: Any


@lru_cache(256, typed=True)
def _derived(token: str, direction: Direction, iterations: int, grid: str | None) -> Call:
    call = from_token(token)
    arguments = call.operator.problem.arguments | ({"grid": grid} if grid else {})
    call = replace(call, operator=Harmonic.checked(direction, iterations, **arguments))
    check_resolution(call)
    return call


@constant_when_compiled
def _method_call(token: str, direction: Direction, iterations: Any, grid: str | None = None) -> Call:
    """The call of one of a plan's methods, given the token of another."""
    return _derived(token, direction, integer("iter", iterations, 0), grid)


@contextmanager
def _progress_bar(wanted: bool) -> Iterator[Callable[[float], None]]:
    if not wanted:
        yield lambda residual: None
        return
    try:
        from tqdm.auto import tqdm
    except ImportError:
        raise ImportError("progress=True needs tqdm; run `pip install tqdm`") from None
    with tqdm(desc="solve") as bar:

        def report(residual: float) -> None:
            bar.set_postfix_str(f"residual {residual:.1e}", refresh=False)
            bar.update()

        yield report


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
        self._grid = given = sampling if isinstance(sampling, Grid) else None
        own = {} if given is None else {"grid": given._text, "nest": given._is_nested(nest)}
        self._problem = problem = make_problem(L, spin, nside, sampling, reality, **options | own)
        self._single, batch, tune = (
            single_results(dtype, problem),
            integer("batch", batch, 1),
            flag("tune", tune),
        )
        device = None if device is None else integer("device", device, 0)
        if tune and config is not None:
            raise ValueError("tune=True chooses the configuration, so config must be None")
        # For its pickle: what the arguments held when they were passed.
        held: dict[str, Any] = {"nside": None, "shape": None, "sampling": given} | problem.arguments
        held["method"] = method.lower()
        self._arguments = tuple(
            held[name] for name in ("L", "spin", "nside", "sampling", "method", "reality")
        )
        self._options = {name: held[name] for name in options if name in held}
        self._options |= {"dtype": DTYPES[self._single], "device": device, "batch": batch, "tune": tune}
        ordinal = selection.choose_ordinal(placement, device)
        if config is None:
            config = (selection.tuned_config if tune else selection.default_config)(problem, ordinal, batch)
        self._tables = SphereTables(
            problem, backend := selection.make_backend(ordinal, config, problem.single)
        )
        call = Call(
            Harmonic(problem, INVERSE), self.backend, self._single, ordinal, selection.name_of(config)
        )
        or_leaner(lambda own: reserve(own.operator, self._tables, 1, False, backend.host_stream), call)
        backend.programs.clear()  # the caller's arrays are yet to take their share
        plans.offer(call, self._tables)
        self._token = call.token

    # Not plain properties, since a subclass may have attributes of these names.

    @cached_property
    def grid(self) -> Grid:
        """Where a map's values lie."""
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
        """The order m of each entry, likewise. In the 2d layout, entries with ``abs(m) > l`` are unused."""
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
        problem, ordinal = self._problem, self._tables.backend.ordinal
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
        # Only public arguments, so that any later release can load it. A config belongs to one release.
        return partial(Plan, **self._options), self._arguments

    def _apply(self, direction: Direction, array: Any, iterations: Any, out: Any, stream: Any) -> Any:
        grid, positions = (None, ()) if self._grid is None else self._grid._for(array)
        if positions:
            call = _method_call(self._token, direction, iterations, grid)
            return dispatch(call, array, *positions, out=out, stream=stream)
        call = _method_call(self._token, direction, iterations)
        return dispatch(call, array, out=out, stream=stream, tables=self._tables)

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
        """Analyse maps by quadrature. UNSEEN and masked pixels count as zero.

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

    def _objective(self, maps: Any, masked: Any, weights: Any, prior: Any) -> Objective:
        problem, backend, shape = self._problem, self._tables.backend, memory.shape_of(maps)
        batch = problem.maps.batch_of(shape)
        if weights is not None:
            check_weights(weights := on_host("weights", weights, backend), shape)
            weights = np.broadcast_to(weights, shape)
        if prior is not None:
            check_prior(
                prior := on_host("prior", prior, backend), shape := (*batch, *problem.components, problem.L)
            )
            prior = np.broadcast_to(prior, shape)
        return Objective(batch, weights, masked, prior)

    def solve(
        self,
        f: Any,
        *,
        weights: Any = None,
        prior: Any = None,
        tol: float = 1e-10,
        maxiter: int = 500,
        progress: bool = False,
    ) -> Solution:
        """Fit coefficients to maps by conjugate gradients: least squares, or with a prior a Wiener filter.

        It minimises ``sum(weights * abs(f - inverse(flm))**2) + sum(abs(flm)**2 / prior[l])``. The second sum
        is over all orders, so in the packed layout m > 0 counts twice. Unlike `iter`, this converges at any
        L. It waits for the device, and warns if it runs out of iterations.

        Parameters
        ----------
        f : array
        weights : array, optional
            Such as a mask, or the inverse of the noise's variance. They are finite, at least 0, and broadcast
            to the shape of `f`. A pixel is left out if its weight is zero, whatever it holds, and if it is
            UNSEEN or masked. With no `weights`, UNSEEN and masked pixels count as zeros, with a warning.
        prior : array, optional
            The power spectrum of the coefficients. It broadcasts to their shape with one axis of L degrees in
            place of the layout's: with spin in the packed layout, ``(2, L)`` is E and B. Zero holds a degree
            at zero, and infinity leaves it free.
        tol : float
            For the relative residual, or that of the normal equations. In single precision, anything below
            1e-5 counts as 1e-5.
        maxiter : int
        progress : bool
            Show a progress bar, which needs tqdm.

        Examples
        --------
        >>> import numpy as np, numbasht
        >>> plan = numbasht.Plan(8, nside=8, sampling="healpix", reality=True)
        >>> seen = np.arange(768) >= 40
        >>> solution = plan.solve(np.where(seen, 1, np.nan), weights=seen)
        >>> print(solution.converged, solution.flm[0, 7].real.round(6))
        True 3.544908
        """
        if isinstance(tol, bool) or not isinstance(tol, numbers.Real):
            raise TypeError(f"tol must be a number; got {tol!r}")
        if not 0 <= float(tol) < 1:
            raise ValueError(f"tol must be at least 0 and less than 1; got {tol}")
        maxiter = integer("maxiter", maxiter, 1)
        tol = max(tol, SINGLE_TOLERANCE) if self._problem.single else tol
        f, weights = maps_and_weights_in_grid_order(self._problem, f, weights)
        masked = masked_entries("f", f, maps := admitted("f", f))
        objective, outcome = self._objective(maps, masked, weights, prior), Outcome()
        with _progress_bar(flag("progress", progress)) as report:
            solver = LeastSquares(self._problem, objective, float(tol), maxiter, report, outcome)
            flm = dispatch_now(solver, self._tables, maps, self._single)
        residual = np.reshape(outcome.residuals, objective.batch)
        converged = np.array(outcome.converged, bool).reshape(objective.batch)
        if weights is None and (masked is not None or outcome.zeroes_unseen):
            warn(
                "UNSEEN or masked pixels were fitted as zeros; to leave them out, pass weights=1, or each "
                "pixel's own weight"
            )
        if np.isnan(residual).any():
            warn("Plan.solve did not converge, as f holds NaN or infinity; give such pixels weights of zero")
        elif not converged.all():
            warn(
                f"Plan.solve did not converge to tol={tol} in {outcome.iterations} iterations; the largest "
                f"residual is {residual[~converged].max():.1e}"
            )
        return Solution(flm, residual[()], outcome.iterations, converged[()])


Plan.__module__ = Solution.__module__ = "numbasht"
