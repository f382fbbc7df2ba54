"""Putting numbasht's transforms in the place of other libraries' own, and taking them out again."""

from __future__ import annotations

from collections import Counter
from importlib.util import find_spec

from numbasht._checks import choice
from numbasht._patching.libraries import LIBRARIES, Change, changes_to
from numbasht._threads import new_lock

_lock = new_lock()
_holders: Counter[str] = Counter()  # how many patches are in force on each library
_changes: dict[str, list[Change]] = {}


class Patch:
    """What `patch` returns."""

    def __init__(self, libraries: tuple[str, ...]) -> None:
        with _lock:
            # All are imported before any is changed, so that a failure leaves no trace.
            fresh = {library: changes_to(library) for library in libraries if not _holders[library]}
            for changes in fresh.values():
                for change in changes:
                    setattr(change.owner, change.name, change.replacement)
            _changes.update(fresh)
            _holders.update(libraries)
            self._libraries = libraries

    def undo(self) -> None:
        """Restore the libraries that no other patch holds. A second call does nothing."""
        with _lock:
            libraries, self._libraries = self._libraries, ()
            _holders.subtract(libraries)
            for library in libraries:
                if not _holders[library]:
                    for change in _changes.pop(library):
                        setattr(change.owner, change.name, change.original)

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return f"<numbasht.patch of {', '.join(self._libraries) or 'nothing'}>"


def patch(*libraries: str) -> Patch:
    """Replace other libraries' transforms with numbasht's, so that the packages built on them run on it.

    Call it before importing those packages: names already imported elsewhere, and compiled JAX code, keep
    what they had. A call that numbasht cannot serve goes to the original, with a RuntimeWarning.

    Parameters
    ----------
    *libraries : {"healpy", "ducc0", "s2fft", "torch_harmonics"}
        By default, all of these that are installed. Each is imported, and is changed at once.

    Returns
    -------
    context manager
        The originals come back at the end of its ``with`` block, or on its ``undo()``.

    Examples
    --------
    >>> import healpy, numpy as np, numbasht
    >>> with numbasht.patch("healpy"):
    ...     alm = healpy.map2alm(np.ones(192), lmax=4, use_pixel_weights=True)
    >>> print(alm[0].real.round(4))
    3.5449
    """
    names = [choice("libraries", library, tuple(LIBRARIES)) for library in libraries]
    return Patch(tuple(dict.fromkeys(names or filter(find_spec, LIBRARIES))))
