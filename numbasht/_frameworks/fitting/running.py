"""Runs a fit on arrays whose memory is at hand, and says how it went."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from numbasht._arrays import memory
from numbasht._arrays.namespace import Array
from numbasht._checks import warn
from numbasht._geometry.problem import Space
from numbasht._geometry.rings import Floats
from numbasht._operators.fitting.equations import FitTerms
from numbasht._operators.fitting.least_squares import Fit, LeastSquares, MapOutcome
from numbasht._operators.routes import SphereTables
from numbasht._runtime import plans, selection
from numbasht._runtime.apply import apply
from numbasht._runtime.call import Call

_QUIET_SECONDS = 2.0
_TYPICAL_TRANSFORMS = 40  # in a fit, for the choice between the CPU and a GPU


class Solution(NamedTuple):
    """What `Plan.solve` found. While JAX or `torch.func` traces the call, all four are that library's arrays.

    Attributes
    ----------
    flm : array
        The coefficients, as the input's kind of array. If several fit equally well, those of least norm.
    residual : numpy array of the batch's shape
        ``norm(f - inverse(flm)) / norm(f)``, worked out afresh at the end, in the plan's precision. Both
        norms have the weights, if there are any, and neither has the prior's term. It has no gradient.
    iterations : int
        The most that any map of the batch took.
    converged : numpy array of the batch's shape
        Whether the map met `tol`. It can be False only if `maxiter` was given. Data that are not
        band-limited, or are fitted with a prior, converge with a large residual.
    """

    flm: Any
    residual: Any
    iterations: int
    converged: Any


class ConvergenceError(RuntimeError):
    """A fit that was given no `maxiter` could not converge. The message says what to change.

    Attributes
    ----------
    solution : Solution
        The last iterate. Its `converged` says which maps of a batch are right all the same.

    Examples
    --------
    >>> import numpy as np, numbasht
    >>> try:
    ...     numbasht.Plan(2, reality=True).solve(np.full((2, 3), np.nan))
    ... except numbasht.ConvergenceError as error:
    ...     print(error.solution.converged)
    False
    """

    def __init__(self, message: str, solution: Any = None) -> None:
        super().__init__(message)
        self.solution = solution


Solution.__module__ = ConvergenceError.__module__ = "numbasht"  # for their pickles


class FitCall(NamedTuple):
    """A fit, with where to run it. `synthesis` finds its tables, and has the precision of its results."""

    fit: Fit
    synthesis: Call
    synthesise: Callable[[Array], Array] | None = None  # all the fields, in a way that frameworks can follow
    progress: bool | None = None
    title: str = "solve"


def outcomes_of(report: Any) -> Any:
    """Return a `MapOutcome` of arrays, from a report that has its fields on the last axis."""
    return MapOutcome(*(report[..., column] for column in range(len(MapOutcome._fields))))


def solution_of(flm: Any, report: Any) -> Solution:
    outcome = outcomes_of(report)
    converged = outcome.converged != 0
    if isinstance(report, np.ndarray):
        iterations = int(np.max(outcome.iterations, initial=0))
        return Solution(flm, np.array(outcome.residual)[()], iterations, converged)
    most = outcome.iterations.max() if math.prod(report.shape) else report.sum()
    return Solution(
        flm, outcome.residual, most.int() if memory.is_tensor(most) else most.astype(int), converged
    )


def _complaint(call: FitCall, report: Floats) -> str:
    fit = call.fit
    rows = report.reshape(-1, len(MapOutcome._fields))
    failed = [outcome for row in rows if not (outcome := MapOutcome(*row)).converged]
    subject = call.title + (f" of {len(failed)} of the {len(rows)} maps" if len(rows) > 1 else "")
    if any(math.isnan(outcome.residual) for outcome in failed):
        return (
            f"{subject} did not converge, as its input holds NaN or infinity; give such pixels weights of "
            "zero, or mark them UNSEEN"
        )
    worst = max(failed, key=lambda outcome: outcome.error)
    error = f"about {worst.error:.0e}" if worst.error < 0.1 else "large"
    cures = ['use precision="double"'] * fit.problem.single
    if fit.most_iterations is not None and not worst.stalled:
        cause = "It ran out of iterations"
        cures = ["raise maxiter", "leave it None"]
    elif not worst.is_bounded:
        cause = "The data barely fix some combinations of harmonics, such as those inside a wide hole"
        cures += ["lower the band limit", "give a finite prior", "narrow the range of the weights"]
        cures += ["give maxiter to accept an approximation"] * (fit.most_iterations is None)
    else:
        cause = "The weights, or their products with the prior, span too wide a range"
        cures += ["cap the largest weights", "fit more degrees, up to where the noise exceeds the signal"]
        cures += ["raise tol", "give a larger maxiter"] * (not worst.stalled)
    return (
        f"{subject} did not converge to tol={fit.tolerance:g} in {worst.iterations:.0f} iterations, and its "
        f"relative error may be {error}. {cause}: {', '.join(cures[:-1])}, or {cures[-1]}"
    )


def check_convergence(call: FitCall, flm: Any, report: Floats) -> None:
    """Raise if a map has not converged, or only warn if the caller limited the iterations."""
    solution = solution_of(flm, report)
    if not solution.converged.all():
        if call.fit.most_iterations is None:
            raise ConvergenceError(_complaint(call, report), solution)
        warn(_complaint(call, report))


@contextmanager
def _progress_bar(call: FitCall) -> Iterator[Callable[[float], None]]:
    """Give a function to call after each iteration. By default a bar appears only if the fit is slow."""
    began = time.monotonic()
    count = 0
    bar: Any = None
    waits = call.progress is None

    def new_bar() -> Any:
        from tqdm.auto import tqdm

        return stack.enter_context(
            tqdm(desc=call.title, initial=count, disable=False if call.progress else None)
        )

    def report(error: float) -> None:
        nonlocal count, bar, waits
        if waits and time.monotonic() - began > _QUIET_SECONDS:
            waits = False
            bar = new_bar() if find_spec("tqdm") else None
        count += 1
        if bar is not None:
            bar.set_postfix_str(f"estimated error {error:.1e}", refresh=False)
            bar.update()

    with ExitStack() as stack:
        if call.progress:
            try:
                bar = new_bar()
            except ImportError:
                raise ImportError("progress=True needs tqdm; run `pip install tqdm`") from None
        yield report


def term_shapes(fit: Fit) -> FitTerms:
    """Return the shape that each term broadcasts to, after the axes of the batch."""
    by_degree = (*fit.field_axis, fit.problem.L)
    coefficients = fit.coefficients.shape
    return FitTerms(
        fit.maps.shape, by_degree, (fit.problem.L,), by_degree, coefficients, coefficients, fit.maps.shape
    )


def spread(array: Any, shape: tuple[int, ...]) -> Any:
    """Broadcast an array without a copy, or drop leading axes of size 1. The caller keeps `array` alive."""
    given = memory.shape_of(array)
    if given == shape:
        return array
    if (library := memory.device_library(array)) is None:
        kept = given[max(0, len(given) - len(shape)) :]
        return np.broadcast_to(np.reshape(array, kept), shape)
    view = library.view(array)
    strides = view.strides or [
        view.dtype.itemsize * math.prod(given[axis + 1 :]) for axis in range(len(given))
    ]
    steps = [0] * len(shape) + [0 if size == 1 else step for size, step in zip(given, strides, strict=True)]
    is_whole = view.strides is None and math.prod(given) == math.prod(shape)
    view = view._replace(shape=shape, strides=None if is_whole else tuple(steps[-len(shape) :]))
    return memory.InternalArray(view, library.ordinal(array))


def _as_operand(fit: Fit, name: str, array: Any, batch: tuple[int, ...]) -> tuple[Space, Any]:
    """An operand serves all the maps, or has the whole batch's axes. Weights may also repeat within a map."""
    shape = getattr(term_shapes(fit), name)
    given = ((1,) * (len(batch) + len(shape)) + memory.shape_of(array))[-len(batch) - len(shape) :]
    if name == "weights" and math.prod(given[len(batch) :]) == 1:
        shape = given[len(batch) :]
    elif name == "weights" and fit.field_axis:
        shape = given[len(batch)], *shape[1:]
    is_complex = name in ("start", "forcing") or (name == "noise" and fit.maps.is_complex)
    is_shared = math.prod(given[: len(batch)]) == 1
    return Space(name, shape, is_complex, keeps_digits=True), spread(
        array, shape if is_shared else batch + shape
    )


def _ordinal(call: Call, arrays: list[Any], count: int) -> int | None:
    if call.ordinal is not None or call.placement == "cpu":
        return call.ordinal
    for array in arrays:
        if library := memory.device_library(array):
            return library.ordinal(array)
    pays = call.placement != "auto" or selection.gpu_pays(call.operator.problem, count * _TYPICAL_TRANSFORMS)
    return selection.choose_ordinal(call.placement, None) if pays else None


def run_fit(
    call: FitCall,
    f: Any,
    terms: FitTerms,
    single: bool | None,
    out: Any = None,
    stream: int | None = None,
    tables: SphereTables | None = None,
) -> tuple[Any, Floats]:
    """Return the coefficients, and a report with the fields of a `MapOutcome` on its last axis.

    The terms are NumPy's arrays or device arrays, and broadcast to the batch of `f`.
    """
    batch = call.fit.maps.batch_of(memory.shape_of(f))
    given = {name: array for name, array in terms._asdict().items() if array is not None}
    operands = {name: _as_operand(call.fit, name, array, batch) for name, array in given.items()}
    spaces = FitTerms(**{name: space for name, (space, _) in operands.items()})
    arrays = f, *(array for _, array in operands.values())

    def work(tables: Any) -> tuple[Any, Floats]:
        for array in given.values():
            if tables.backend.ordinal is not None and (library := memory.device_library(array)):
                with tables.backend.exclusive(library.stream(array)):  # The fit then waits for that stream.
                    pass
        with _progress_bar(call) as report:
            operator = LeastSquares(call.fit, spaces, report)
            flm = apply(operator, arrays, single, out, stream, tables)
        return flm, np.array(operator.outcomes, float).reshape(*batch, len(MapOutcome._fields))

    if tables is not None:
        return work(tables)
    ordinal = _ordinal(call.synthesis, [f, *given.values()], math.prod(batch))
    return plans.with_tables(call.synthesis, ordinal, math.prod(batch), work)
