"""Where a caller keeps one component's coefficients or pixels, and the copies to and from the kernels' order.

Packages such as lenspyx pass strided views of hundreds of megabytes. On one thread, copying those takes many
times as long as a GPU's transform, so large copies are shared among threads.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from numbasht._checks import MAX_L, integer, supported
from numbasht._geometry.rings import Floats, Integers
from numbasht._memo import memoised
from numbasht._threads import num_threads, share
from numbasht.ducc0._arguments import Values, indices
from numbasht.healpy._coefficients import Triangle

PIECE = 1 << 17  # A thread copies this many entries of a component at a time.


class CallerLayout(NamedTuple):
    """The places of one component's entries in the caller's array. The kernels hold them end to end."""

    shape: tuple[int, ...]
    # These index the component's first axis. What lies between or after them is never touched.
    runs: tuple[range, ...]
    may_be_longer: bool

    def fits(self, shape: tuple[int, ...]) -> bool:
        return shape >= self.shape if self.may_be_longer else shape == self.shape

    @property
    def shape_in_words(self) -> str:
        return ", ".join(map(str, self.shape)) + " or more" * self.may_be_longer

    @property
    def packed_shape(self) -> tuple[int, ...]:
        return sum(map(len, self.runs)), *self.shape[1:]

    @property
    def is_dense(self) -> bool:
        """Say whether the kernels' own array has the caller's layout."""
        return self.runs == (range(self.shape[0]),)

    def contiguous_view(self, array: Values) -> Values | None:
        """Return the entries as the kernels take them, or None if that needs a copy."""
        if len(self.runs) > 1:
            return None
        view = array[..., _as_slice(self.runs[0])] if self.may_be_longer else array
        return view if view.flags.c_contiguous and view.flags.aligned else None


def whole_array(shape: tuple[int, ...]) -> CallerLayout:
    """Return the layout of a component that has exactly this shape, in the kernels' order."""
    return CallerLayout(shape, (range(shape[0]),), may_be_longer=False)


def strided_runs(starts: Integers, lengths: Integers, stride: int, names: tuple[str, str]) -> CallerLayout:
    """Return the layout of orders or rings. `names` are the caller's for `starts` and `stride`."""
    if stride == 0:
        raise NotImplementedError(f"{names[1]} must not be 0")
    runs: list[range] = []
    for start, length in zip(starts.tolist(), lengths.tolist(), strict=True):
        stop = start + stride * length
        if runs and start == runs[-1].stop:
            start = runs.pop().start
        runs.append(range(start, stop, stride))
    ends = [end for run in runs for end in (run[0], run[-1])]
    if min(ends) < 0:
        raise ValueError(f"{names[0]} and {names[1]} must give no negative index; got {min(ends)}")
    return CallerLayout((max(ends) + 1,), tuple(runs), may_be_longer=True)


def _as_slice(run: range) -> slice:
    return slice(run.start, None if run.stop < 0 else run.stop, run.step)


def _pieces(layout: CallerLayout) -> list[tuple[slice, slice]]:
    """Cut the runs into pieces, and return the slice of each in the caller's array and in the kernels'."""
    step = max(1, PIECE // math.prod(layout.shape[1:]))
    pieces = []
    done = 0
    for run in layout.runs:
        for offset in range(0, len(run), step):
            piece = run[offset : offset + step]
            pieces.append((_as_slice(piece), slice(done, done + len(piece))))
            done += len(piece)
    return pieces


def copy_entries(
    layout: CallerLayout, callers: Values, packed: Values, factors: Floats | None, *, to_caller: bool
) -> None:
    """Copy between the caller's array and the kernels', times `factors`, which are in the kernels' order."""
    later_axes = (slice(None),) * (len(layout.shape) - 1)
    components = packed.shape[-len(layout.shape) - 1]

    def part(array: Values, component: int, piece: slice) -> Values:
        index: Any = (..., component, piece, *later_axes)
        return array[index]

    def copy(pieces: Iterator[tuple[slice, slice]]) -> None:
        for in_callers, in_packed in pieces:
            # Given interleaved components together, NumPy would make them its inner loop, of length 2.
            for component in range(components):
                ends = part(callers, component, in_callers), part(packed, component, in_packed)
                target, source = ends if to_caller else ends[::-1]
                if factors is None:
                    target[...] = source
                else:
                    np.multiply(source, factors[in_packed], out=target)

    pieces = _pieces(layout)
    # Threads that copy short pieces would only wait for the GIL.
    share(copy, pieces, num_threads() if packed.size > len(pieces) * PIECE // 8 else 1)


@memoised(16)
def _layout_of_orders(lmax: int, mmax: int, mstart: bytes | None, lstride: int) -> CallerLayout:
    m = np.arange(mmax + 1)
    origins = Triangle(lmax, mmax).origin(m) if mstart is None else np.frombuffer(mstart, np.int64)
    return strided_runs(origins + m * lstride, lmax + 1 - m, lstride, ("mstart", "lstride"))


def checked_lmax(lmax: Any) -> int:
    return supported("lmax", integer("lmax", lmax, 0), MAX_L - 1)


def coefficient_layout(lmax: Any, mmax: Any, mstart: Any, lstride: Any) -> tuple[int, int, CallerLayout]:
    """Return the checked `lmax` and `mmax`, and the layout with (l, m) at ``mstart[m] + l * lstride``."""
    lmax = checked_lmax(lmax)
    mmax = None if mmax is None else integer("mmax", mmax, 0, lmax)
    if mstart is not None:
        mstart = indices("mstart", mstart)
        count = len(mstart)
        if not 1 <= count <= lmax + 1 or mmax not in (None, count - 1):
            wanted = f"1 to lmax + 1 = {lmax + 1}" if mmax is None else f"mmax + 1 = {mmax + 1}"
            raise ValueError(f"mstart must have {wanted} entries; got {count}")
        mmax = count - 1
        mstart = mstart.tobytes()
    mmax = lmax if mmax is None else mmax
    return lmax, mmax, _layout_of_orders(lmax, mmax, mstart, integer("lstride", lstride))
