"""`patch` puts numbasht's transforms in the place of other libraries' own, and takes them out again."""

from __future__ import annotations

from collections import Counter
from importlib.util import find_spec

from numbasht._checks import choice
from numbasht._patching.libraries import LIBRARIES, Change, changes_to, is_matched
from numbasht._threads import new_lock

_lock = new_lock()
_patches_in_force: Counter[str] = Counter()  # The keys are the libraries' names.
_changes: dict[str, list[Change]] = {}


class Patch:
    """A patch that is in force until `undo()`, or the end of its ``with`` block."""

    def __init__(self, libraries: tuple[str, ...]) -> None:
        with _lock:
            # All are imported before any is changed, so that a failure leaves no trace.
            libraries = tuple(filter(is_matched, libraries))
            fresh = {name: changes_to(name) for name in libraries if not _patches_in_force[name]}
            for changes in fresh.values():
                for change in changes:
                    setattr(change.owner, change.name, change.replacement)
            _changes.update(fresh)
            _patches_in_force.update(libraries)
            self._libraries = libraries

    def undo(self) -> None:
        """Restore the libraries that no other patch holds. A second call does nothing."""
        with _lock:
            libraries, self._libraries = self._libraries, ()
            _patches_in_force.subtract(libraries)
            for library in libraries:
                if not _patches_in_force[library]:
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
    what they had. A call that the original does faster stays with it. So does one that numbasht cannot
    serve, with a RuntimeWarning.
    A library whose installed release gives other results than numbasht is left alone, with one too.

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
    >>> import ducc0, numpy as np, numbasht
    >>> with numbasht.patch("ducc0"):
    ...     alm = ducc0.sht.analysis_2d(map=np.ones((1, 256, 512)), spin=0, lmax=255, geometry="GL")
    >>> print(alm[0, 0].real.round(4))
    3.5449
    """
    names = [choice("libraries", library, tuple(LIBRARIES)) for library in libraries]
    return Patch(tuple(dict.fromkeys(names or filter(find_spec, LIBRARIES))))
