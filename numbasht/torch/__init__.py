"""torch-harmonics' four layers, with its arguments, layout and numbers. `distributed` has the sharded ones.

Importing this also registers numbasht's PyTorch operators, which a saved program needs before it is loaded.
"""

from numbasht._frameworks import format_1  # noqa: F401
from numbasht.torch import _layer

__all__ = ["InverseRealSHT", "InverseRealVectorSHT", "RealSHT", "RealVectorSHT"]


class RealSHT(_layer.Layer):
    """Analyses real maps ``(..., nlat, nlon)`` into complex coefficients ``[..., l, m]``, with m ≥ 0.

    Arithmetic and results are in double precision for float64 and complex128 input, and in single for all
    else. Each argument is an attribute too.

    Parameters
    ----------
    nlat, nlon : int
        The rings, from north to south, and the pixels in each, from longitude 0. A `Grid` needs neither.
    lmax, mmax : int, optional
        Counts: degrees run up to ``lmax - 1``. Both become the smaller of the two. `mmax` defaults to
        ``nlon // 2 + 1``, and `lmax` to ``nlat`` on "legendre-gauss", ``nlat - 1`` on "lobatto" and
        ``(nlat + 1) // 2`` on the other two. A `Grid` needs `lmax`.
    grid : {"equiangular", "legendre-gauss", "lobatto", "equiangular-trapezoidal"} or Grid
        On a named grid, analysis is the plain weighted sum. On a `Grid` it is that of `numbasht.forward`,
        and maps have the grid's shape.
    norm : {"ortho", "four-pi", "schmidt"}
        Coefficients are 1, √(4π) or √(4π / (2l + 1)) times the orthonormal ones. torch-harmonics'
        "unnorm" and "backward" mean "four-pi".
    csphase : bool
        Whether the harmonics have the Condon–Shortley phase.

    Examples
    --------
    >>> import torch
    >>> from numbasht.torch import RealSHT
    >>> coefficients = RealSHT(16, 32, grid="legendre-gauss")(torch.ones(3, 16, 32))
    >>> print(tuple(coefficients.shape), round(coefficients[0, 0, 0].real.item(), 4))
    (3, 16, 16) 3.5449
    """

    _analyses = True
    _spin = 0


class InverseRealSHT(_layer.Layer):
    """Synthesises real maps from coefficients ``[..., l, m]``. It takes the arguments of `RealSHT`.

    Entries with m > l are ignored, and so are the imaginary parts at m = 0.
    """

    _analyses = False
    _spin = 0


class RealVectorSHT(_layer.Layer):
    """Analyses tangent fields ``(..., 2, nlat, nlon)``. It takes the arguments of `RealSHT`.

    A field's components are southward and eastward. The result ``[..., 2, l, m]`` holds the coefficients of
    S and T, where the field is ∇S − r̂ × ∇T on the unit sphere. Those of l = 0 are zero.
    """

    _analyses = True
    _spin = 1


class InverseRealVectorSHT(_layer.Layer):
    """Synthesises tangent fields from the coefficients of `RealVectorSHT`, whose arguments it takes."""

    _analyses = False
    _spin = 1
