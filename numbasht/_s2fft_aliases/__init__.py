"""Names that s2fft scripts call. The array, not the name, decides which library's array comes back."""

from __future__ import annotations

from typing import Any

from numbasht._transforms import forward, inverse


def forward_numpy(
    f: Any,
    L: int,
    spin: int = 0,
    nside: int | None = None,
    sampling: str = "mw",
    reality: bool = False,
    precomps: Any = None,
    L_lower: int = 0,
) -> Any:
    """`forward` with ``method="cpu"``."""
    return forward(f, L, spin, nside, sampling, "numpy", reality, L_lower=L_lower)


def inverse_numpy(
    flm: Any,
    L: int,
    spin: int = 0,
    nside: int | None = None,
    sampling: str = "mw",
    reality: bool = False,
    precomps: Any = None,
    L_lower: int = 0,
) -> Any:
    """`inverse` with ``method="cpu"``."""
    return inverse(flm, L, spin, nside, sampling, "numpy", reality, L_lower=L_lower)


def forward_jax(
    f: Any,
    L: int,
    spin: int = 0,
    nside: int | None = None,
    sampling: str = "mw",
    reality: bool = False,
    precomps: Any = None,
    spmd: bool = False,
    L_lower: int = 0,
    use_healpix_custom_primitive: bool = False,
) -> Any:
    """`forward` with ``method="auto"``."""
    return forward(f, L, spin, nside, sampling, "jax", reality, L_lower=L_lower)


def inverse_jax(
    flm: Any,
    L: int,
    spin: int = 0,
    nside: int | None = None,
    sampling: str = "mw",
    reality: bool = False,
    precomps: Any = None,
    spmd: bool = False,
    L_lower: int = 0,
    use_healpix_custom_primitive: bool = False,
) -> Any:
    """`inverse` with ``method="auto"``."""
    return inverse(flm, L, spin, nside, sampling, "jax", reality, L_lower=L_lower)


def generate_precomputes(*args: Any, **kwargs: Any) -> None:
    """Return None: tables are built and cached on first use, and `precomps` has no effect."""


generate_precomputes_jax = generate_precomputes
generate_precomputes_wigner = generate_precomputes
generate_precomputes_wigner_jax = generate_precomputes
generate_rotate_dls = generate_precomputes
